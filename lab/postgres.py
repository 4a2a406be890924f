"""PostgreSQL, and PgBouncer in front of it."""

import signal
from pathlib import Path
from types import ModuleType
from typing import Any

from .server import Server, find_program, import_driver

_USER = "postgres"


def _versioned_directories() -> list[Path]:
    """Where distributions keep the server's programs, off the PATH; newest first."""
    found = [*Path("/usr/lib/postgresql").glob("*/bin"), *Path("/usr").glob("pgsql-*/bin")]
    return sorted(found, reverse=True)


def _connect(driver: ModuleType, server: Server, name: str) -> Any:
    return driver.connect(
        host=server.host,
        port=server.port,
        user=_USER,
        dbname=name,
        autocommit=True,
        connect_timeout=10,
    )


def _accepts_connections(driver: ModuleType, server: Server) -> bool:
    try:
        _connect(driver, server, "postgres").close()
    except driver.OperationalError:
        return False
    return True


class Postgres(Server):
    """`Postgres("-c", "log_statement=all")`: arguments go to the server as they are.

    Commits wait for the disk, as they do in production, unless `durable` is false. `standby_of` is
    the port of a primary to follow asynchronously.
    """

    unprivileged = True
    stop_signal = signal.SIGQUIT  # SIGKILL would leak its System V shared memory.

    def __init__(self, *arguments: str, durable: bool = True, standby_of: int = 0) -> None:
        initdb = find_program("initdb", "postgresql", also_in=_versioned_directories())
        self._programs = Path(initdb).resolve().parent
        self._driver = import_driver("psycopg", "psycopg[binary]")
        super().__init__()
        self._arguments = arguments
        self._durable = durable
        self._primary_port = standby_of

    def connect(self, name: str = "postgres") -> Any:
        """A new psycopg connection in autocommit mode."""
        return _connect(self._driver, self, name)

    def database(self, name: str) -> dict[str, Any]:
        """Create the database unless it exists, and return its entry for DATABASES."""
        sql = self._driver.sql
        with self.connect() as connection:
            if not connection.execute(
                "SELECT FROM pg_database WHERE datname = %s", [name]
            ).rowcount:
                connection.execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(name)))
        return {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": name,
            "USER": _USER,
            "HOST": self.host,
            "PORT": self.port,
        }

    def promote(self) -> None:
        with self.connect() as connection:
            connection.execute("SELECT pg_promote()")

    def _prepare(self) -> None:
        if self._primary_port:
            self._run_tool(
                self._programs / "pg_basebackup",
                *("--pgdata", "data", "--username", _USER, "--write-recovery-conf", "--no-sync"),
                *("--host", self.host, "--port", str(self._primary_port), "--checkpoint", "fast"),
            )
            return
        self._run_tool(
            self._programs / "initdb",
            *("--pgdata", "data", "--username", _USER, "--auth", "trust"),
            *("--encoding", "UTF8", "--no-locale", "--no-sync"),
        )

    def _command(self) -> list[str]:
        settings = {
            "listen_addresses": self.host,
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": 300,
            "dynamic_shared_memory_type": "mmap",  # In our directory, so a kill leaks none.
        }
        if not self._durable:
            settings.update(fsync="off", full_page_writes="off")
        options = [f"--{name}={value}" for name, value in settings.items()]
        return [str(self._programs / "postgres"), "-D", "data", *options, *self._arguments]

    def _is_ready(self) -> bool:
        return _accepts_connections(self._driver, self)


class PgBouncer(Server):
    """A pooler in transaction mode. Keywords are further lines of its `[pgbouncer]` section."""

    unprivileged = True

    def __init__(self, postgres: Postgres, **settings: object) -> None:
        self._program = find_program("pgbouncer", "pgbouncer")
        self._driver = import_driver("psycopg", "psycopg[binary]")
        super().__init__()
        self.postgres = postgres
        self._settings = settings

    def connect(self, name: str = "postgres") -> Any:
        return _connect(self._driver, self, name)

    def database(self, name: str) -> dict[str, Any]:
        """Create the database unless it exists, and return a DATABASES entry that is pooled."""
        direct = self.postgres.database(name)
        return {**direct, "PORT": self.port, "DISABLE_SERVER_SIDE_CURSORS": True}

    def _prepare(self) -> None:
        settings = {
            "listen_addr": self.host,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "any",
            "pool_mode": "transaction",
            "max_client_conn": 500,
            "server_login_retry": 1,
            # Take turns among the server connections, so that reliance on session state shows.
            "server_round_robin": 1,
            **self._settings,
        }
        lines = [
            "[databases]",
            f"* = host={self.postgres.host} port={self.postgres.port} user={_USER}",
            "[pgbouncer]",
            *(f"{name} = {value}" for name, value in settings.items()),
        ]
        config = self.directory / "pgbouncer.ini"
        config.write_text("\n".join(lines) + "\n")
        config.chmod(0o644)

    def _command(self) -> list[str]:
        return [self._program, "pgbouncer.ini"]

    def _is_ready(self) -> bool:
        return _accepts_connections(self._driver, self)
