import pytest

import lab

SMALL = "--stock 20 --workers 2"


def assert_only_the_lock_prevents_overselling(results):
    assert results["no lock"]["oversold"] > 0
    assert results["locked"]["sold"] == 20


def test_with_no_settings_the_sale_runs_on_sqlite(flash_sale):
    printed, results = flash_sale(SMALL)
    assert "orders in SQLite, locks in the same database" in printed
    assert_only_the_lock_prevents_overselling(results)


def test_one_variable_moves_the_locks_to_redis(flash_sale, start):
    redis = start(lab.Redis)
    _, results = flash_sale(SMALL, SHOP_LOCKS=redis.url())
    assert_only_the_lock_prevents_overselling(results)
    assert redis.info("commandstats")["cmdstat_evalsha"]["calls"] >= 20


@pytest.mark.parametrize(("option", "name"), [("postgres", "PostgreSQL"), ("mariadb", "MariaDB")])
def test_the_sale_starts_a_database_server_on_request(flash_sale, option, name):
    printed, results = flash_sale(f"{SMALL} --database {option}")
    assert f"orders in {name}" in printed
    assert_only_the_lock_prevents_overselling(results)


def test_a_wrong_variable_says_what_to_write(manage):
    assert "redis://HOST:PORT/DB" in manage("check", fails=True, SHOP_LOCKS="redis")


def test_the_migrations_match_the_models(manage):
    manage("makemigrations", "shop", "--check", "--dry-run")
