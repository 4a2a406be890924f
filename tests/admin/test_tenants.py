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
