"""Who the primary is, according to the Sentinels."""

import math
from typing import Any

from redis import RedisError
from redis.utils import str_if_bytes

from django_dlock.runtime.process import now

Address = tuple[str, int]

#: For so long, a Sentinel that did not answer is asked only if there is reason to doubt.
REST = 10.0


class Sentinels:
    """redis-py believes the first Sentinel that answers, which may not have heard the news."""

    def __init__(self, pool: Any) -> None:
        #: Each Sentinel's client, and when it last failed.
        self._failed_at = dict.fromkeys(pool.sentinel_manager.sentinels, -math.inf)
        self._service = pool.service_name

    def primary(self, presumed: Address | None = None) -> tuple[Address | None, str]:
        """The primary of the latest election, and the reason to doubt it, if there is one.

        Silence is no reason to doubt the `presumed` one.
        """
        views, errors = [], []
        for client, failed_at in self._failed_at.items():
            try:
                if not presumed or now() > failed_at + REST:
                    views.append(self._view(client))
            except RedisError as error:
                self._failed_at[client] = now()
                errors.append(error)
        if not views and presumed:
            return presumed, ""
        if not views:
            return None, f"no Sentinel names a primary for {self._service!r}: {errors[-1]}"
        _epoch, address, _electing = max(views)
        if len(views) < len(errors) and address != presumed:
            return address, "most Sentinels do not answer"
        if any(electing for _epoch, _address, electing in views):
            return address, "a failover is in progress"
        return address, ""

    def _view(self, client: Any) -> tuple[int, Address, bool]:
        fields = self._ask(client, "MASTER")
        state = dict(zip(fields[::2], fields[1::2], strict=True))
        epoch, address = int(state["config-epoch"]), (state["ip"], int(state["port"]))
        if "failover_in_progress" not in state["flags"]:
            return epoch, address, False
        # The leader's state changes only once every replica follows, which can take minutes.
        host, port = self._ask(client, "GET-MASTER-ADDR-BY-NAME")
        promoted = host, int(port)
        return (epoch, address, True) if promoted == address else (epoch + 1, promoted, False)

    def _ask(self, client: Any, question: str) -> list[str]:
        """redis-py's own methods for these raise TypeError from 6.3 to 7.0."""
        reply = client.execute_command("SENTINEL", question, self._service)
        return [str_if_bytes(each) for each in reply]
