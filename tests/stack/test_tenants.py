"""docs/tenants.md, word for word, with django-tenants."""

import re
from collections import Counter

import pytest

from tests.admin.support import LIST, cells, detail_url, ticks
from tests.support.children import in_thread
from tests.support.stores import make_store

STOCK = {"north": 20, "south": 30}
CSRF = "x" * 32


@pytest.fixture
def open_site(make_project, new_database):
    def open_site(broker=None, **alias):
        site = make_project(
            "tenants", "docs/tenants.md", DATABASE=new_database, ALIAS=alias, BROKER=broker
        )
        site.manage("makemigrations", "customers", "shop")
        site.manage("migrate_schemas")
        site.cookies = site.call("till.open_shops", STOCK)
        site.serve()
        return site

    return open_site


def as_admin(site, tenant, method, path, data=None):
    headers = {"Cookie": f"{site.cookies[tenant]}; csrftoken={CSRF}", "X-CSRFToken": CSRF}
    return site.request(method, path, data, Host=tenant, **headers)


def names_seen_by(site, tenant):
    return [cell.split()[0] for cell in cells(as_admin(site, tenant, "GET", LIST), "lock")]


def check_that_admins_keep_to_their_own(site):
    for tenant in STOCK:
        assert site.request("POST", f"/reserve/{tenant}-job", Host=tenant).status == 200
    assert names_seen_by(site, "north") == ["north-job"]
    theirs = as_admin(site, "south", "GET", LIST)
    assert "south-job" not in as_admin(site, "north", "GET", detail_url(theirs)).text
    release = {"_selected_action": ticks(theirs)[0], "post": "yes"}
    assert as_admin(site, "north", "POST", f"{LIST}release/", release).status == 302
    assert names_seen_by(site, "south") == ["south-job"]
    as_admin(site, "south", "POST", f"{LIST}release/", release)
    assert names_seen_by(site, "south") == []


@pytest.mark.parametrize("backend", ["database", "redis"])
def test_each_tenant_sells_exactly_its_stock_under_its_own_names(
    open_site, backend, servers, use_store
):
    on_redis = use_store(make_store("redis", servers)).dlock["default"]
    site = open_site(**on_redis) if backend == "redis" else open_site()

    def buyer(tenant):
        return [(tenant, site.request("POST", "/buy/1", Host=tenant).status) for _ in range(10)]

    buyers = [in_thread(buyer, tenant) for tenant in STOCK for _ in range(4)]
    answers = Counter(answer for each in buyers for answer in each.result(90))
    assert answers == {
        ("north", 201): 20,
        ("north", 410): 20,
        ("south", 201): 30,
        ("south", 410): 10,
    }
    check_that_admins_keep_to_their_own(site)

    # An async view has another thread, whose connection knows nothing of the tenant.
    assert site.request("GET", "/look/north-job", Host="north").status == 409
    assert site.request("GET", "/look/north-job", Host="south").status == 200
    assert re.search(rb"^north +north-job ", site.manage("dlock", "list"), re.MULTILINE)


def test_without_a_scope_names_are_shared_but_admins_are_not(open_site):
    site = open_site(SCOPE=None)
    check_that_admins_keep_to_their_own(site)
    assert site.request("GET", "/look/north-job", Host="south").status == 409


@pytest.mark.parametrize("alias", [{}, {"SCOPE": None}], ids=["with a scope", "without"])
def test_equal_unique_calls_of_two_tenants_are_parked_and_run_each_in_its_schema(
    open_site, servers, alias
):
    servers.redis.client(3).flushdb()
    site = open_site(servers.redis.url(3), **alias)
    site.start("shell", "--command", "import jobs; jobs.work()")
    assert site.call("jobs.restock_everywhere", list(STOCK)) == {"north": 31, "south": 41}
