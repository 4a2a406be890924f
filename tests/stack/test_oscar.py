from collections import Counter

from django_dlock import distributed_lock
from tests.support.children import in_thread
from tests.support.locks import until_waiting

UNITS, BUYERS = 2, 6


def test_the_shop_sells_exactly_its_stock(make_project, new_database, main_store):
    databases = {"default": {**new_database, "ATOMIC_REQUESTS": True}, **main_store.databases}
    dlock = {"default": {**main_store.dlock["default"], "WAIT": 60}}
    shop = make_project("oscar", "docs/recipes.md", DATABASES=databases, DLOCK=dlock)
    shop.manage("migrate", "--run-syncdb")
    cookies = shop.call("till.open_shop", UNITS, BUYERS)
    shop.serve()

    def buy(cookie):
        return shop.request("POST", "/checkout/preview/", {"action": "place_order"}, Cookie=cookie)

    with distributed_lock("checkout"):  # So each does all that it does before the lock.
        buyers = [in_thread(buy, cookie) for cookie in cookies]
        until_waiting("checkout", BUYERS)
    sent_to = Counter(each.result(60).headers["Location"] for each in buyers)
    assert sent_to == {"/checkout/thank-you/": UNITS, "/basket/": BUYERS - UNITS}
    assert shop.call("till.orders_and_allocations") == [UNITS, UNITS]
