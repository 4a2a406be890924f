"""MariaDB, reached through PyMySQL."""

from typing import Any

from .server import Server, find_program, import_driver


class MariaDB(Server):
    """`MariaDB("--general-log")`: arguments go to the server as they are.

    Commits wait for the disk unless `durable` is false. There are no accounts or system tables:
    installing them takes several times as long as the start itself.
    """

    unprivileged = True

    def __init__(self, *arguments: str, durable: bool = True) -> None:
        self._program = find_program("mariadbd", "mariadb-server")
        self._driver = import_driver("pymysql", "pymysql")
        super().__init__()
        self._arguments = arguments
        self._durable = durable

    def connect(self, name: str | None = None) -> Any:
        """A new PyMySQL connection in autocommit mode."""
        return self._driver.connect(
            host=self.host,
            port=self.port,
            user="root",
            database=name,
            autocommit=True,
            ssl_disabled=True,
        )

    def database(self, name: str) -> dict[str, Any]:
        """Create the database unless it exists, and return its entry for DATABASES.

        Another process that uses the entry must call `pymysql.install_as_MySQLdb()` itself.
        """
        self._driver.install_as_MySQLdb()
        with self.connect() as connection, connection.cursor() as cursor:
            cursor.execute(f"CREATE DATABASE IF NOT EXISTS `{name.replace('`', '``')}`")
        return {
            "ENGINE": "django.db.backends.mysql",
            "NAME": name,
            "USER": "root",
            "HOST": self.host,
            "PORT": self.port,
            "OPTIONS": {"charset": "utf8mb4"},
        }

    def _prepare(self) -> None:
        # InnoDB cannot recover from a crash until it has shut down cleanly once.
        self._run_tool(*self._command(), "--bootstrap")

    def _command(self) -> list[str]:
        return [
            self._program,
            "--no-defaults",
            f"--datadir={self.directory}",
            f"--tmpdir={self.directory}",
            f"--socket={self.directory / 'mariadb.sock'}",
            f"--bind-address={self.host}",
            f"--port={self.port}",
            "--skip-grant-tables",
            "--skip-name-resolve",
            "--max-connections=300",
            "--character-set-server=utf8mb4",
            "--innodb-log-file-size=16M",
            "--innodb-stats-persistent=0",  # They would live in the system tables.
            *([] if self._durable else ["--innodb-flush-log-at-trx-commit=2", "--debug-no-sync"]),
            *self._arguments,
        ]

    def _is_ready(self) -> bool:
        try:
            self.connect().close()
        except self._driver.OperationalError:
            return False
        return True
