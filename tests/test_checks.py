import pytest
from django.core import checks
from django.test import override_settings
from psycopg import IsolationLevel

from django_dlock.core.settings import DATABASE, MEMORY, QUORUM, REDIS
from tests.support.marks import as_if_long_in_use
from tests.support.servers import set_database
from tests.support.stores import redis_alias


def found(deploy=False, **options):
    messages = checks.run_checks(include_deployment_checks=deploy, **options)
    ours = [each.id for each in messages if str(each.id).startswith("django_dlock.")]
    return sorted(each.removeprefix("django_dlock.") for each in ours)


def quorum(*members):
    return {"BACKEND": QUORUM, "OPTIONS": {"members": members}}


def test_sound_settings_pass_every_check_and_it_leaves_nothing(shared_store):
    assert found(deploy=True, databases=list(shared_store.databases)) == []
    assert shared_store.size() == 0


@pytest.mark.parametrize(
    ("dlock", "advice"),
    [
        ({"BACKEND": MEMORY}, "must map aliases"),
        ({"default": {"BACKEND": MEMORY, "TLL": 5}}, "Did you mean 'TTL'"),
        ({"default": {"BACKEND": MEMORY, "TTL": "5"}}, "number of seconds"),
        ({"default": {"BACKEND": REDIS.lower()}}, f"Did you mean {REDIS!r}"),
        ({"default": {"BACKEND": DATABASE, "OPTIONS": {"database": "x"}}}, "must be one of"),
        ({"default": {"BACKEND": REDIS, "OPTIONS": {"cache": "default"}}}, "is not one of"),
        ({"default": quorum("a", "b"), "a": {}, "b": {"BACKEND": MEMORY}}, "not a lock backend"),
    ],
)
def test_a_mistyped_setting_is_one_error_with_the_fix(dlock, advice):
    with override_settings(DLOCK=dlock):
        [error] = checks.run_checks(tags=["dlock"])
        assert "E001" in found(deploy=True)
    assert (error.id, error.is_serious()) == ("django_dlock.E001", True)
    assert advice in error.msg


def test_a_cache_that_its_driver_cannot_read_is_an_error_and_no_crash(aliases):
    aliases(default={"BACKEND": REDIS, "OPTIONS": {"cache": "default"}})
    cache = {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": 6379}
    with override_settings(CACHES={"default": cache}):
        assert found(deploy=True, tags=["dlock"]) == ["E001"]


def test_a_missing_default_alias_is_a_warning(aliases, memory):
    aliases(defualt=memory)
    assert found() == ["W001"]


@pytest.mark.parametrize(
    ("name", "expected"), [("DLOCKS", ["W002"]), ("DLOCK_BACKEND", ["W002"]), ("REDLOCK", [])]
)
def test_a_setting_with_nearly_the_right_name_is_a_warning(name, expected):
    with override_settings(**{name: {}}):
        assert found() == []
        with override_settings(DLOCK=None):
            assert found() == expected


@pytest.mark.parametrize(
    ("engine", "options", "stale"),
    [
        ("postgresql", {}, False),
        ("postgresql", {"isolation_level": IsolationLevel.READ_COMMITTED}, False),
        ("postgresql", {"isolation_level": IsolationLevel.REPEATABLE_READ}, True),
        ("postgresql", {"isolation_level": 4}, True),
        ("postgresql", {"isolation_level": "nonsense"}, False),
        ("postgresql", {"options": "-c default_transaction_isolation=serializable"}, True),
        ("mysql", {}, False),
        ("mysql", {"isolation_level": "REPEATABLE READ"}, True),
        ("mysql", {"isolation_level": None}, True),
    ],
)
def test_a_snapshot_that_can_predate_the_lock_is_a_warning(stack, engine, options, stale):
    entry = {"ENGINE": f"django.db.backends.{engine}", "OPTIONS": options}
    stack.callback(set_database, "strict", None)
    for atomic in (False, True):
        set_database("strict", {**entry, "ATOMIC_REQUESTS": atomic})
        assert found(tags=["dlock"]) == (["W003"] if stale and atomic else [])


def test_memory_is_an_error_only_in_a_deployment(memory_store):
    assert (found(), found(deploy=True)) == ([], ["E002"])
    with override_settings(DEBUG=True):
        assert found(deploy=True) == []


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"allow_unsafe_storage": True}, ["W004"]),
        ({"replicas": 0}, ["W005"]),
        ({"replicas": 1}, ["W007"]),  # It has none.
    ],
)
def test_an_accepted_risk_is_recalled_at_deployment(servers, aliases, options, expected):
    as_if_long_in_use(servers.redis.client(1))
    aliases(default=redis_alias(servers.redis.url(1), **options))
    assert (found(), found(deploy=True)) == ([], expected)


@override_settings(DEBUG=True)
def test_a_quorum_of_two_is_a_warning(aliases, memory):
    aliases(default=quorum("a", "b", "c"), a=memory, b=memory, c=memory)
    assert found(deploy=True) == []
    aliases(default=quorum("a", "b"), a=memory, b=memory)
    assert found(deploy=True) == ["W006"]


def test_a_server_is_asked_only_at_deployment(aliases, dead_alias):
    aliases(default=dead_alias)
    assert (found(), found(deploy=True)) == ([], ["W007"])


def test_a_missing_table_is_reported_except_to_migrate(servers, aliases, stack, monkeypatch):
    set_database("bare", servers.postgres.database("unmigrated"))
    stack.callback(set_database, "bare", None)
    aliases(default={"BACKEND": DATABASE, "OPTIONS": {"database": "bare"}})
    assert found() == found(databases=["default"]) == []
    assert found(databases=["bare"]) == found(deploy=True) == ["W008"]
    monkeypatch.setattr("sys.argv", ["manage.py", "migrate"])
    assert found(databases=["bare"]) == []
