"""Who the primary is, according to the Sentinels."""

from typing import Any

from redis import RedisError

Address = tuple[str, int]


class Sentinels:
    """redis-py believes the first Sentinel that answers, which may not have heard the news."""

    def __init__(self, pool: Any) -> None:
        self._clients = list(pool.sentinel_manager.sentinels)
        self._service = pool.service_name

    def primary(self) -> tuple[Address | None, str]:
        """The primary of the latest election, and the reason to doubt it, if there is one."""
        views, errors = [], []
        for client in self._clients:
            try:
                views.append(self._view(client))
            except RedisError as error:
                errors.append(error)
        if not views:
            return None, f"no Sentinel names a primary for {self._service!r}: {errors[-1]}"
        _epoch, address, _electing = max(views)
        if len(views) < len(errors):
            return address, "most Sentinels do not answer"
        if any(electing for _epoch, _address, electing in views):
            return address, "a failover is in progress"
        return address, ""

    def _view(self, client: Any) -> tuple[int, Address, bool]:
        state = client.sentinel_master(self._service)
        epoch, address = int(state["config-epoch"]), (state["ip"], state["port"])
        if "failover_in_progress" not in state["flags"]:
            return epoch, address, False
        # The leader's state changes only once every replica follows, which can take minutes.
        host, port = client.execute_command("SENTINEL GET-MASTER-ADDR-BY-NAME", self._service)
        promoted = host.decode() if isinstance(host, bytes) else host, port
        return (epoch, address, True) if promoted == address else (epoch + 1, promoted, False)
