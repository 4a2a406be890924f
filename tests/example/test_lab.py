"""The throwaway servers fail and recover the way that other tests count on."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import redis

import lab
from lab.processes import is_alive
from lab.web import REPOSITORY


@pytest.fixture
def store(start):
    return start(lab.Redis)


@pytest.mark.parametrize(
    "options", [{"password": 'p@ss "word'}, {"tls": True}, {"unix_socket": True}], ids=str
)
def test_redis_restarts_empty_at_the_same_address(start, options):
    server = start(lab.Redis, **options)
    client = server.client()
    client.set("key", 1)
    server.kill()
    with pytest.raises(redis.ConnectionError):
        client.ping()
    server.start()
    assert client.get("key") is None


@pytest.mark.parametrize("kind", [lab.Postgres, lab.MariaDB])
def test_a_database_keeps_its_commits_over_a_crash(start, kind):
    server = start(kind, durable=False)
    name = server.database("kept")["NAME"]
    with server.connect(name) as connection:
        connection.cursor().execute("CREATE TABLE answer AS SELECT 42 AS n")
    server.kill()
    server.start()
    with server.connect(name) as connection, connection.cursor() as cursor:
        cursor.execute("SELECT n FROM answer")
        assert cursor.fetchone() == (42,)


def test_a_frozen_server_answers_only_once_thawed(store):
    client = store.client(socket_timeout=0.1)
    store.freeze()
    with pytest.raises(redis.TimeoutError):
        client.ping()
    store.thaw()
    assert store.client().ping()


@pytest.mark.parametrize(
    ("fault", "error", "arrives"),
    [
        ("cut", redis.ConnectionError, False),
        ("blackhole", redis.TimeoutError, False),
        ("drop_replies", redis.TimeoutError, True),
    ],
)
def test_a_proxy_fails_until_healed(start, store, fault, error, arrives):
    proxy = start(lab.Proxy, store.port)
    url = f"redis://{proxy.host}:{proxy.port}"
    client = redis.Redis.from_url(url, socket_timeout=20, single_connection_client=True)
    client.ping()
    getattr(proxy, fault)()
    client.connection._sock.settimeout(0.5)  # Impatient only for the call that has to fail.
    with pytest.raises(error):
        client.set("key", 1)
    if arrives:
        lab.wait_until(lambda: store.client().exists("key"), "the request to arrive", 20)
    assert store.client().exists("key") == arrives
    proxy.heal()
    assert client.ping()


def test_a_missing_program_says_what_to_install(monkeypatch):
    monkeypatch.setenv("DLOCK_REDIS_SERVER", "no-such-server")
    with pytest.raises(lab.MissingServer, match="apt install redis-server"):
        lab.Redis()


def test_a_server_that_cannot_start_shows_its_log(start):
    with pytest.raises(lab.ServerFailed, match="no-such-option"):
        start(lab.Redis, "--no-such-option", "1")


@pytest.mark.usefixtures("store")
def test_a_server_does_not_outlive_a_killed_parent():
    script = (
        "import os; from lab import Redis; server = Redis().start();"
        "print(server.pid, server.directory, flush=True); os.kill(os.getpid(), 9)"
    )
    parent = subprocess.run(
        [sys.executable, "-c", script], cwd=REPOSITORY, capture_output=True, text=True, check=False
    )
    assert parent.returncode == -signal.SIGKILL
    pid, directory = parent.stdout.split()
    lab.wait_until(lambda: not Path(directory).exists(), "its directory to go", timeout=20)
    assert not is_alive(int(pid))
