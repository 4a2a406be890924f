"""One Redis server. Set DLOCK_REDIS_SERVER to run another binary, such as valkey-server."""

import os
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote, urlencode

from .server import Server, find_program, import_driver
from .waiting import wait_until

if TYPE_CHECKING:
    import redis

    from .proxy import Proxy


class Redis(Server):
    """`Redis("--maxmemory-policy", "allkeys-lru")`: arguments go to the server as they are.

    Nothing is saved unless they ask for it. With `tls`, `port` speaks only TLS, under the
    self-signed `certificate`. With `unix_socket`, `url()` names `socket_path`; `port` still works.
    `replica_of` is the primary, a `Proxy` in front of it, or its port.
    """

    def __init__(
        self,
        *arguments: str,
        password: str | None = None,
        tls: bool = False,
        unix_socket: bool = False,
        replica_of: Redis | Proxy | int | None = None,
    ) -> None:
        program = os.environ.get("DLOCK_REDIS_SERVER", "redis-server")
        self._program = find_program(program, "redis-server")
        self._openssl = find_program("openssl", "openssl") if tls else None
        self._driver = import_driver("redis", "redis")
        super().__init__()
        self.password = password
        self.certificate = self.directory / "certificate.pem" if tls else None
        self.socket_path = self.directory / "redis.sock" if unix_socket else None
        self._arguments = arguments
        self._primary_port = getattr(replica_of, "port", replica_of)
        # A file rather than arguments, so that a role given by Sentinel survives a restart.
        self._config = self.directory / "redis.conf"

    def url(self, db: int = 0) -> str:
        credentials = f":{quote(self.password, safe='')}@" if self.password else ""
        if self.socket_path:
            return f"unix://{credentials}{self.socket_path}?db={db}"
        address = f"{credentials}{self.host}:{self.port}/{db}"
        if self.certificate:
            return f"rediss://{address}?{urlencode({'ssl_ca_certs': self.certificate})}"
        return f"redis://{address}"

    def client(self, db: int = 0, **options: Any) -> redis.Redis:
        """A new redis-py client that never re-sends a command."""
        if self._driver.VERSION < (5,):  # It speaks only protocol 2.
            options.pop("protocol", None)
        return self._driver.Redis.from_url(self.url(db), **{"socket_timeout": 10, **options})

    def info(self, section: str) -> dict[str, Any]:
        """One section of INFO, or nothing if the server does not answer."""
        patience = 0.5 if self._frozen else 10  # A busy machine is no outage.
        try:
            with self.client(socket_timeout=patience, socket_connect_timeout=patience) as client:
                return client.info(section)
        except self._driver.ConnectionError, self._driver.TimeoutError:
            return {}

    def restart_empty(self) -> None:
        self.kill()
        (self.directory / "dump.rdb").unlink(missing_ok=True)  # Replication leaves one.
        self.start()

    def is_in_sync(self) -> bool:
        return self.info("replication").get("master_link_status") == "up"

    def __enter__(self) -> Self:
        super().__enter__()
        try:
            # Only at first: a replica may well be restarted while its primary is down.
            if self._primary_port:
                wait_until(self.is_in_sync, f"{self} to copy its primary")
        except BaseException:
            self.close()
            raise
        return self

    def _settings(self) -> list[str]:
        settings = [
            'save ""',
            # A diskless copy starts late, and its replica acknowledges nothing for a second.
            "repl-diskless-sync no",
        ]
        if self.password:
            escaped = "".join(f"\\x{byte:02x}" for byte in self.password.encode())
            settings += [f'requirepass "{escaped}"', f'masterauth "{escaped}"']
        if self.socket_path:
            settings.append(f'unixsocket "{self.socket_path}"')
        if self._primary_port:
            settings.append(f"replicaof {self.host} {self._primary_port}")
        if self.certificate:
            settings += [
                "port 0",
                f"tls-port {self.port}",
                "tls-cert-file certificate.pem",
                "tls-ca-cert-file certificate.pem",
                "tls-key-file key.pem",
                "tls-auth-clients no",
                "tls-replication yes",
            ]
        return settings

    def _prepare(self) -> None:
        if self._openssl:
            self._run_tool(
                self._openssl,
                *("req", "-x509", "-nodes", "-days", "2", "-subj", "/CN=localhost"),
                *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"),
                *("-addext", f"subjectAltName=DNS:localhost,IP:{self.host}"),
                *("-keyout", "key.pem", "-out", "certificate.pem"),
            )
        lines = [f"bind {self.host}", f"port {self.port}", *self._settings(), ""]
        self._config.write_text("\n".join(lines))

    def _command(self) -> list[str]:
        return [self._program, str(self._config), *map(str, self._arguments)]

    def _is_ready(self) -> bool:
        try:
            with self.client() as client:
                client.ping()
        except self._driver.AuthenticationError, self._driver.ResponseError:
            pass  # It is up; the arguments have restricted what we may ask.
        except self._driver.ConnectionError, self._driver.TimeoutError:
            return False
        return True
