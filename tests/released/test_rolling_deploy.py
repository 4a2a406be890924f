"""Processes of release 0.1.0 and of this one, side by side on one store."""

import tarfile
from pathlib import Path

import pytest
from django.db import connections

from django_dlock import held_locks
from django_dlock.core.settings import DATABASE
from tests.released import steps
from tests.released.process import REPOSITORY, Process
from tests.support import stores
from tests.support.locks import is_free, until_waiting
from tests.support.servers import SQLITE


@pytest.fixture(scope="session")
def old_package(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).with_name("django_dlock-0.1.0.tar.xz")) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(params=["sqlite", "postgres", "mariadb", "redis"])
def new_store(request, servers, use_store, tmp_path):
    """A store that this release has never touched."""
    if request.param == "redis":
        store = stores.make_store("redis", servers)
        store.databases = {"locks": {"ENGINE": SQLITE, "NAME": ":memory:"}}
        return use_store(store)
    if request.param == "sqlite":
        entry = {"ENGINE": SQLITE, "NAME": str(tmp_path / "site.sqlite3")}
    else:
        entry = getattr(servers, request.param).database(tmp_path.name.lower())
    dlock = {"default": {"BACKEND": DATABASE, "OPTIONS": {"database": "locks"}}}
    return use_store(stores.Store(request.param, dlock, databases={"locks": entry}))


@pytest.fixture
def start(new_store, stack):
    def start(package):
        process = Process(package)
        stack.callback(process.kill)
        return process

    return start


@pytest.fixture
def old(start, old_package):
    process = start(old_package)
    process(steps.migrate)
    return process


def test_what_it_stored_opens_whole_and_its_holders_keep_their_leases(old, start, old_package):
    other = start(old_package)
    fences = {
        "alone": old(steps.take, "alone", ttl=3),
        "café 🎟": old(steps.take, "café 🎟"),
        "readers": max(each(steps.take, "readers", shared=True) for each in (old, other)),
        "seats": max(each(steps.take, "seats", limit=2) for each in (old, other)),
        "ticket": old(steps.take, "ticket"),
    }
    old(steps.take, "rested", min_hold=100)
    old(steps.release, "rested")
    ticket, task_id = old(steps.detach, "ticket"), old(steps.send_unique_task)
    other.start(steps.take, "alone", wait=60)
    assert "django_dlock_entry" not in connections["locks"].introspection.table_names()

    steps.migrate()

    assert old(steps.is_renewed, "alone")
    until_waiting("alone", 1)
    listed = held_locks()
    assert {name: max(i.fence for i in listed if i.name == name) for name in fences} == fences
    assert sorted(info.mode for info in listed if info.holders == 2) == [
        *["semaphore"] * 2,
        *["shared"] * 2,
    ]
    assert not any(is_free(name) for name in [*fences, "rested"])
    assert (is_free("readers", shared=True), is_free("seats", limit=2)) == (True, False)
    assert steps.send_unique_task() == task_id
    assert steps.resume(ticket) == fences["ticket"]
    steps.release("ticket")

    old(steps.release, "alone")
    assert other.result() > fences["alone"]
    for name in ("readers", "seats"):
        old(steps.release, name)
        assert not is_free(name)
        other(steps.release, name)
        assert is_free(name)


@pytest.mark.parametrize("mode", steps.MODES)
def test_each_waits_for_the_other(old, start, mode):
    steps.migrate()
    new, terms = start(REPOSITORY), steps.MODES[mode]
    first = old(steps.take, "a", **terms)
    new.start(steps.take, "a", wait=60)
    until_waiting("a", 1)
    old(steps.release, "a")
    second = new.result()
    old.start(steps.take, "a", wait=60, **terms)
    until_waiting("a", 1)
    new(steps.release, "a")
    assert first < second < old.result()
    old(steps.release, "a")
    new(steps.take, "a", **terms)
    assert old(steps.take, "a", wait=0) in ("LockBusy", "LockUnavailable")
    fence = new(steps.take, "b")
    assert old(steps.resume, new(steps.detach, "b")) == fence


def fit_together(modes):
    return len(modes) == 1 or set(modes) == {"reader"} or modes == ["one of two"] * 2


@pytest.mark.parametrize("modes", [["exclusive"], list(steps.MODES)], ids=["exclusive", "mixed"])
def test_they_never_both_hold_a_name(old, start, old_package, modes):
    steps.migrate()
    racers = [old, start(old_package), start(REPOSITORY), start(REPOSITORY)]
    for seed, racer in enumerate(racers):
        racer.start(steps.race, modes, 10, seed)
    history = [turn for racer in racers for turn in racer.result()]
    for mode, fence, moment, _ in history:
        assert fit_together([each for each, _, began, ended in history if began <= moment < ended])
        if mode == "exclusive":
            assert all(earlier < fence for _, earlier, _, ended in history if ended < moment)
