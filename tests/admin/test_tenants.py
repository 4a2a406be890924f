import pytest

from django_dlock import held_locks
from tests.admin.support import LIST, cells, detail_url, ticks
from tests.support.tenants import add_scope, tenant


@pytest.fixture(autouse=True)
def _locks(memory_store, settings, take, memory):
    settings.DLOCK = {"default": memory, "shared": memory}
    add_scope(settings)
    take("rate limit", using="shared")
    for scope in ("a", "<b>"):
        with tenant(scope):
            take("invoice:7")


def test_outside_any_tenant_all_are_shown(operator):
    shown = cells(operator.get(LIST), "lock")
    assert sorted(shown) == ["invoice:7 Tenant <b>", "invoice:7 Tenant a", "rate limit"]


def test_the_name_in_a_url_opens_a_tenants_lock_only_to_those_who_may_see_it(operator):
    with tenant("<b>"):
        theirs = detail_url(operator.get(LIST))
    assert cells(operator.get(theirs), "lock") == ["invoice:7 Tenant <b>"]
    with tenant("a"):
        assert cells(operator.get(theirs), "lock") == []
    assert len(cells(operator.get(theirs.split("?")[0], {"name": "\\x"}), "lock")) == 1


def test_a_tenant_neither_sees_nor_frees_anothers_lock(operator):
    with tenant("<b>"):
        theirs = operator.get(LIST)
        operator.post(f"{LIST}revoke/", {"_selected_action": ticks(theirs), "post": "yes"})
        assert "Revoked" in operator.get(detail_url(theirs)).text
    with tenant("a"):
        assert cells(operator.get(LIST), "lock") == ["invoice:7 Tenant a"]
        assert "Revoked" not in operator.get(detail_url(theirs)).text
        operator.post(f"{LIST}release/", {"_selected_action": ticks(theirs), "post": "yes"})
    assert len(held_locks()) == 3
