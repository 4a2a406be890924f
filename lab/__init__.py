"""Real, throwaway servers for the example, the tests and the benchmarks.

Each is a context manager that listens on a free loopback port, keeps its files in a temporary
directory and never outlives the process that started it::

    with Redis() as redis, Proxy(redis.port) as link:
        ...                 # talk to link.port
        link.cut()          # the network fails
        redis.kill()        # the server crashes
        redis.start()       # and comes back on the same port
"""

from .mariadb import MariaDB
from .postgres import PgBouncer, Postgres
from .proxy import Proxy
from .rabbitmq import RabbitMQ
from .redis_groups import Cluster, SentinelGroup
from .redis_server import Redis
from .server import MissingServer, Server, ServerFailed
from .waiting import wait_until
from .web import WebServer

__all__ = [
    "Cluster",
    "MariaDB",
    "MissingServer",
    "PgBouncer",
    "Postgres",
    "Proxy",
    "RabbitMQ",
    "Redis",
    "SentinelGroup",
    "Server",
    "ServerFailed",
    "WebServer",
    "wait_until",
]
