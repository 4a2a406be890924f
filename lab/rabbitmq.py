"""One RabbitMQ node, with an Erlang port mapper of its own."""

import os
import socket
from pathlib import Path
from typing import Any

from .ports import CLUSTER_BUS_OFFSET
from .server import Server, find_program

# Debian's wrapper in /usr/sbin insists on the system's user and directories.
UNWRAPPED = Path("/usr/lib/rabbitmq/bin")


class PortMapper(Server):
    """Erlang would otherwise start one that outlives the node."""

    def __init__(self) -> None:
        self._program = find_program("epmd", "rabbitmq-server")
        super().__init__()

    def _command(self) -> list[str]:
        return [self._program, "-address", self.host, "-port", str(self.port)]

    def _is_ready(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((self.host, self.port)) == 0


class RabbitMQ(Server):
    def __init__(self) -> None:
        unwrapped = UNWRAPPED / "rabbitmq-server"
        found = unwrapped if unwrapped.exists() else find_program(unwrapped.name, unwrapped.name)
        self._program = str(found)
        self._mapper = PortMapper()
        super().__init__()

    def url(self) -> str:
        return f"amqp://guest:guest@{self.host}:{self.port}//"

    def close(self) -> None:
        super().close()
        self._mapper.close()

    def _prepare(self) -> None:
        self._mapper.start()
        (self.directory / "plugins").write_text("[].")
        (self.directory / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = {self.host}:{self.port}\n"
            f"distribution.listener.interface = {self.host}\n"
        )

    def _process_options(self) -> dict[str, Any]:
        variables = {
            "HOME": self.directory,
            "ERL_EPMD_PORT": self._mapper.port,
            "RABBITMQ_NODENAME": f"dlock{self.port}@localhost",
            "RABBITMQ_DIST_PORT": self.port + CLUSTER_BUS_OFFSET,
            "RABBITMQ_CONFIG_FILE": self.directory / "rabbitmq.conf",
            "RABBITMQ_CONF_ENV_FILE": self.directory / "none.conf",
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.directory / "plugins",
            "RABBITMQ_MNESIA_BASE": self.directory / "data",
            "RABBITMQ_LOG_BASE": self.directory,
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-start_epmd false +sbwt none +S 1",
        }
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        return {"cwd": self.directory, "env": environment}

    def _command(self) -> list[str]:
        return [self._program]

    def _is_ready(self) -> bool:
        return "Server startup complete" in self.output()
