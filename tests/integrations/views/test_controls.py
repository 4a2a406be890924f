"""The runs of sale.py go wrong once the mechanism that each is about is taken out."""

import pytest

from tests.integrations.views.sale import Shop


@pytest.fixture
def shop_without(servers, stack, use_database, use_store):
    def shop_without(mechanism):
        shop = stack.enter_context(Shop(servers, "gunicorn", "postgres", "redis", mechanism))
        use_database(shop.vendor)
        use_store(shop.store)
        return shop

    return shop_without


def test_a_lock_that_ends_before_the_commit_oversells(shop_without):
    oversold, _statuses = shop_without("outliving").sell_out("buy", 200)
    assert oversold > 0


def test_a_stopped_holder_commits_without_the_sql_guard(shop_without, tmp_path):
    shop = shop_without("sql guard")
    for view in ("freeze_before_write", "freeze_before_commit"):
        _status, sold = shop.buy_while_frozen(view, tmp_path / view)
        assert sold == 1


def test_wiping_the_store_oversells_without_the_claims(shop_without):
    shop = shop_without("claims")

    def oversold(view):
        with shop.wiped_ten_times_a_second():
            return shop.sell_out(view, 12)[0]

    for view in ("buy_guarded", "buy_guarded_alone"):
        assert any(oversold(view) > 0 for _attempt in range(5))
