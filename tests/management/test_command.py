import json
import os
import subprocess
from io import StringIO

import pytest
from django.core.management import CommandError, call_command

from django_dlock import distributed_lock, held_locks
from tests.admin.support import NASTY, NASTY_SHOWN
from tests.support.children import in_thread
from tests.support.locks import is_free, until_waiting


def dlock(*arguments, status=0):
    """Return all that the command says, having checked its exit status."""
    said, actual = StringIO(), 0
    try:
        call_command("dlock", *arguments, stdout=said, stderr=said)
    except CommandError as error:
        said.write(str(error))
        actual = error.returncode
    except SystemExit as exited:
        actual = exited.code
    assert actual == status, said.getvalue()
    return said.getvalue()


def test_list_prints_a_line_for_each_holder(main_store, take):
    assert dlock("list") == "No locks are held.\n"
    lease = take("api", limit=3)
    take("prices", shared=True)
    heading, api, prices = dlock("list").splitlines()
    assert api.split()[:4] == ["api", "default", "semaphore", "1/3"]
    assert api.index(str(lease.fence)) == heading.index("FENCE")
    assert prices.split()[:3] == ["prices", "default", "shared"]
    assert f":{os.getpid()} " in prices


def test_json_has_the_queue_and_no_token(memory_store, take):
    lease = take("job")
    waiter = in_thread(lambda: distributed_lock("job", shared=True).acquire().release())
    until_waiting("job", 1)
    printed = dlock("list", "--json")
    lease.release()
    waiter.result(30)
    [lock] = json.loads(printed)
    assert (lock["name"], lock["fence"], lock["waiters"]) == ("job", lease.fence, 1)
    assert (lock["holder"]["pid"], lock["queue"][0]["mode"]) == (os.getpid(), "shared")
    assert lease.grants[0].bid.token not in printed


def test_a_name_cannot_drive_the_terminal(memory_store, take):
    take(NASTY)
    as_json = dlock("list", "--json")
    assert as_json.isascii()
    assert json.loads(as_json)[0]["name"] == NASTY
    for arguments, status in [
        (["list"], 0),
        (["run", NASTY, "--wait=0", "--", "true"], 75),
        (["release", NASTY], 0),
        (["revoke", NASTY], 1),
    ]:
        assert NASTY_SHOWN in dlock(*arguments, status=status)


def test_revoke_leaves_the_name_taken_and_release_frees_it(main_store, take):
    take("job")
    assert "Revoked 'job' from" in dlock("revoke", "job")
    assert "revoked" in dlock("list")
    assert not is_free("job")
    assert "may work on" in dlock("release", "job")
    assert is_free("job")


def test_a_fence_picks_one_holder(memory_store, take):
    first, second = take("api", limit=2), take("api", limit=2)
    dlock("release", "api", f"--fence={first.fence}")
    assert "with fence" in dlock("release", "api", f"--fence={first.fence}", status=1)
    assert [info.fence for info in held_locks()] == [second.fence]


def test_a_name_on_two_aliases_needs_using(aliases, memory, take):
    aliases(default=memory, other=memory)
    take("job")
    take("job", using="other")
    assert "--using" in dlock("release", "job", status=1)
    dlock("release", "job", "--using=other")
    assert [info.using for info in held_locks()] == ["default"]


def test_dead_aliases_are_reported_after_the_others_locks(aliases, memory, dead_alias, take):
    aliases(default=memory, dead=dead_alias, gone=dead_alias)
    assert "No locks" not in dlock("list", status=69)
    take("job")
    assert all(word in dlock("list", status=69) for word in ("job", "'dead'", "'gone'"))
    assert "Nobody" not in dlock("revoke", "elsewhere", status=69)


def test_run_does_not_start_the_command_without_the_lock(
    aliases, memory, dead_alias, take, tmp_path
):
    aliases(default=memory, dead=dead_alias)
    take("job")
    for option, status in [("--wait=0", 75), ("--using=dead", 69), ("--using=x", 78)]:
        dlock("run", "job", option, "--", "touch", tmp_path / "ran", status=status)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("arguments", [["job"], ["job", "--ttl=-1", "--", "true"], ["", "--", "x"]])
def test_run_refuses_bad_arguments(memory_store, arguments):
    dlock("run", *arguments, status=2)


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["true"], 0),
        (["sh", "-c", "exit 3"], 3),
        (["sh", "-c", "kill -PIPE $$"], 141),
        (["sh", "-c", "kill -KILL 0"], 137),
        (["no-such-program"], 127),
        ([os.devnull], 126),
    ],
)
def test_run_passes_on_the_exit_status_and_frees_the_lock(memory_store, command, status):
    dlock("run", "job", "--", *command, status=status)
    assert is_free("job")


def test_run_passes_the_arguments_as_they_are_and_the_fence(memory_store, capfd):
    script = 'echo "$DLOCK_FENCE" "$@"'
    dlock("run", "job", "--min-hold=60", "--", "sh", "-c", script, "sh", "--", "--wait", "-h")
    [info] = held_locks()
    assert capfd.readouterr().out == f"{info.fence} -- --wait -h\n"
    assert (info.holder.source, info.holder.detail) == ("dlock run", "sh")


def test_run_works_from_another_thread_and_beside_other_readers(memory_store, take):
    take("job", shared=True)
    in_thread(dlock, "run", "job", "--shared", "--wait=0", "--", "true").result(30)


def test_max_hold_ends_the_command(memory_store):
    assert "was lost" in dlock("run", "job", "--max-hold=1.5", "--", "sleep", "100", status=70)


def test_a_command_that_the_watchdog_ends_first_is_reported_as_lost(memory_store, monkeypatch):
    wait = subprocess.Popen.wait
    monkeypatch.setattr(subprocess.Popen, "wait", lambda child, timeout=None: wait(child, 30))
    assert "was lost" in dlock("run", "job", "--max-hold=1.5", "--", "sleep", "100", status=70)
