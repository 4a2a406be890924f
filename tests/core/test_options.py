"""Bad arguments and bad settings are refused by name, with what to write."""

import pickle
import re
import sys
from datetime import timedelta

import pytest
from django.core.exceptions import ImproperlyConfigured

from django_dlock import LockBusy, LockLost, LockUnavailable, distributed_lock, held_locks
from django_dlock.core.settings import DATABASE, MEMORY, QUORUM, REDIS
from tests.support.locks import is_free


@pytest.mark.parametrize(
    "arguments",
    [
        {"key": ""},
        {"key": ["a", None]},
        {"key": [f"k{number}" for number in range(1001)]},
        {"using": None},
        {"wait": -1},
        {"wait": "5"},
        {"wait": True},
        {"wait": [1]},
        {"ttl": 0},
        {"ttl": None},
        {"ttl": float("nan")},
        {"ttl": float("inf")},
        {"max_hold": 0},
        {"min_hold": -1},
        {"min_hold": 5, "max_hold": 2},
        {"limit": 0},
        {"limit": 1.5},
        {"limit": 1001},
        {"shared": "yes"},
        {"atomic": 1},
        {"atomic": True, "limit": 2},
        {"atomic": True, "shared": True},
        {"atomic": True, "on_lost": "log"},
        {"on_busy": "wait"},
        {"on_lost": "ignore"},
        {"methods": ["PSOT"]},
        {"methods": 5},
    ],
    ids=lambda arguments: str(arguments)[:40],
)
def test_a_bad_argument_is_refused_by_name(arguments):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(arguments))} "):
        distributed_lock(**{"key": "a", **arguments})


def test_a_key_that_is_too_long_is_refused_where_it_is_used():
    with pytest.raises(ValueError, match="2000"), distributed_lock("x" * 2001):
        pass


@pytest.mark.parametrize("arguments", [{"on_busy": "skip"}, {"methods": "post"}])
def test_a_block_refuses_what_only_a_decorator_can_do(arguments):
    with pytest.raises(TypeError, match="decorators only"), distributed_lock("a", **arguments):
        pass


def test_durations_come_from_the_call_or_else_from_the_alias(settings):
    settings.DLOCK = {"default": {"BACKEND": MEMORY, "TTL": timedelta(minutes=2), "WAIT": 0}}
    with distributed_lock("a"), distributed_lock("b", ttl=timedelta(seconds=7), wait=float("inf")):
        assert [info.ttl for info in held_locks()] == [120, 7]
        with pytest.raises(LockBusy):
            distributed_lock("a").acquire()


def test_aliases_are_separate_and_follow_the_settings(settings):
    settings.DLOCK = {"default": {"BACKEND": MEMORY}, "other": {"BACKEND": MEMORY}}
    with distributed_lock("a", using="other"):
        assert is_free("a")
        assert [info.using for info in held_locks()] == ["other"]
        settings.DLOCK = {"default": {"BACKEND": MEMORY}}
        with pytest.raises(ImproperlyConfigured, match="no alias 'other'"):
            is_free("a", using="other")


def alias(backend, **options):
    return {"default": {"BACKEND": backend, "OPTIONS": options}}


URL = "redis://127.0.0.1:1/1"


@pytest.mark.parametrize(
    ("dlock", "advice"),
    [
        ({"BACKEND": MEMORY}, 'Write DLOCK = {"default"'),
        ({"default": MEMORY}, "must be a dict"),
        ({"defualt": {"BACKEND": MEMORY}}, "no alias 'default'"),
        ({"default": {}}, "is not a lock backend"),
        ({"default": {"BACKEND": REDIS.lower()}}, f"Did you mean {REDIS!r}?"),
        ({"default": {"BACKEND": "django_redis.cache.RedisCache"}}, "is not a lock backend"),
        ({"default": {"BACKEND": MEMORY, "ttl": 5}}, "Did you mean 'TTL'?"),
        ({"default": {"BACKEND": MEMORY, "TTL": "5"}}, "TTL must be a number of seconds"),
        ({"default": {"BACKEND": MEMORY, "OPTIONS": ["x"]}}, "OPTIONS must be a dict"),
        (alias(MEMORY, size=1), "It takes none."),
        (alias(DATABASE, database="other"), "must be one of 'default'"),
        (alias(REDIS), 'either "cache" or "url"'),
        (alias(REDIS, URL=URL), "Did you mean 'url'?"),
        (alias(REDIS, url="localhost:6379"), "Write one like 'redis://"),
        (alias(REDIS, cache="locks"), "CACHES has no alias 'locks'"),
        (alias(REDIS, url=URL, cluster="no"), "'cluster' must be bool"),
        (alias(REDIS, url=URL, cluster=True), "only database 0"),
        (alias(REDIS, url=URL, replicas=-1), '"auto" or a number'),
        (alias(QUORUM, members=["default", "default"]), "its own member"),
    ],
)
def test_a_wrong_setting_says_what_to_write(settings, dlock, advice):
    settings.DLOCK = dlock
    with pytest.raises(ImproperlyConfigured, match=re.escape(advice)):
        is_free("a")


def test_a_missing_extra_says_what_to_install(settings, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("django_dlock.backends.redis")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "hiredis", None)
    settings.DLOCK = alias(REDIS, url=URL)
    with pytest.raises(ImproperlyConfigured, match="pip install django-redis hiredis"):
        is_free("a")


@pytest.mark.parametrize("kind", [LockBusy, LockUnavailable, LockLost])
def test_errors_survive_pickle(kind):
    error = pickle.loads(pickle.dumps(kind("It went wrong.", "a")))
    assert (type(error), str(error), error.name) == (kind, "It went wrong.", "a")
