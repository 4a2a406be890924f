"""Managed servers, which forbid some commands or lack them."""

import re
from pathlib import Path

import pytest
from django.core import checks
from django.core.exceptions import ImproperlyConfigured

from django_dlock import distributed_lock, held_locks, resume_lease, revoke
from lab import Cluster, Redis
from tests.faults.operations import Migration, ask
from tests.faults.topologies import key_of
from tests.support.locks import is_free
from tests.support.looking import take_and_release, until_renewed
from tests.support.marks import as_if_long_in_use
from tests.support.stores import redis_alias

MANUAL = Path(__file__).parents[3] / "docs" / "backends.md"


def deployment_check():
    return checks.run_checks(tags=["dlock"], include_deployment_checks=True)


@pytest.fixture
def without(stack, use):
    def without(command, how="forbidden", **options):
        renamed = ("--rename-command", command, "") if how == "missing" else ()
        server = stack.enter_context(Redis(*renamed))
        with server.client(1) as client:
            stack.enter_context(Redis(replica_of=server)) if command == "wait" else None
            if how == "forbidden":
                as_if_long_in_use(client)
                client.execute_command("ACL", "SETUSER", "default", f"-{command}")
        use(default=redis_alias(server.url(1), **options))
        return server

    return without


@pytest.mark.parametrize(
    ("command", "how"),
    [
        *((each, "forbidden") for each in ("evalsha", "script", "select", "time", "hrandfield")),
        ("script", "missing"),
        ("hmget", "missing"),
    ],
)
def test_the_deployment_check_finds_a_command_that_locks_need(without, command, how):
    without(command, how)
    assert checks.run_checks(tags=["dlock"]) == []
    [error] = deployment_check()
    assert error.id == "django_dlock.E003"
    assert "withholds" in error.msg


@pytest.mark.parametrize("command", ["publish", "subscribe"])
def test_without_messages_locks_work_and_the_check_warns(without, command):
    without(command)
    assert [each.id for each in deployment_check()] == ["django_dlock.W009"]


@pytest.mark.parametrize("how", ["forbidden", "missing"])
def test_without_wait_replicas_are_not_waited_for_unless_a_number_is_set(without, use, how):
    server = without("wait", how)
    with distributed_lock("a") as lease:
        until_renewed(lease, at_once=True)
    assert server.info("errorstats")
    assert deployment_check() == []
    use(default=redis_alias(server.url(1), replicas=1))
    with pytest.raises(ImproperlyConfigured, match=r'no WAIT.*Remove "replicas"'):
        take_and_release("a")


def test_a_server_that_hides_its_run_has_to_be_accepted_and_still_notices_a_flush(without, use):
    server = without("info")
    with pytest.raises(ImproperlyConfigured, match=r"which run it is.*allow_unsafe_storage"):
        take_and_release("a")
    use(default=redis_alias(server.url(1), allow_unsafe_storage=True))
    with distributed_lock("a"):
        ask(server, "FLUSHALL")
        assert not is_free("a")


@pytest.mark.parametrize("clustered", [False, True])
def test_the_acl_in_the_manual_is_enough(stack, use, clustered):
    [line] = re.findall(r"^ACL SETUSER .*", MANUAL.read_text(), re.MULTILINE)
    if clustered:
        cluster = stack.enter_context(Cluster())
        nodes, database = cluster.nodes, 0
    else:
        nodes, database = [stack.enter_context(Redis())], 1
        stack.enter_context(Redis(replica_of=nodes[0]))
    for node in nodes:
        ask(node, *line.split())
    url = f"redis://locks:PASSWORD@127.0.0.1:{nodes[0].port}/{database}"
    use(default=redis_alias(url, prefix="shop", cluster=clustered))
    assert deployment_check() == []
    with resume_lease(distributed_lock("a").acquire().detach(60)) as lease:
        if clustered:
            Migration(cluster, f"shop:{key_of('a')}").move_key()
        until_renewed(lease, at_once=True)
        assert revoke(*held_locks())
    refused = {each["object"] for node in nodes for each in node.client().acl_log()}
    assert all(command.startswith("client") for command in refused)  # redis-py's own greeting.
