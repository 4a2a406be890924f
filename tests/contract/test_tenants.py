"""SCOPE keeps tenants' names apart."""

import pytest

from django_dlock import LockBusy, distributed_lock, force_release, held_locks, resume_lease
from tests.support.looking import until_settled
from tests.support.tenants import add_scope, tenant


@pytest.fixture(autouse=True)
def _scoped(store, settings):
    add_scope(settings)


def listed(**filters):
    until_settled()
    return [(info.scope, info.name) for info in held_locks(**filters)]


def test_each_tenant_has_its_own_names_and_sees_only_those(take):
    # Joined without care, the last two would be one name.
    held = [("", "invoice:7"), ("a", "invoice:7"), ("a", "锁:x"), ("a锁", ":x")]
    for scope, name in held:
        with tenant(scope):
            assert take(name).name == name
            until_settled()
            with pytest.raises(LockBusy) as busy:
                take(name)
            assert busy.value.name == name
    assert listed() == held
    with tenant("a"):
        assert listed() == held[1:3]
        assert force_release(*held_locks(name="invoice:7"))
    assert listed(name="invoice:7") == held[:1]
    assert listed() == [held[0], *held[2:]]


def test_a_ticket_stays_with_its_tenant(take):
    with tenant("a"):
        ticket = distributed_lock("export").acquire().detach(60)
    with tenant("b"), resume_lease(ticket) as lease, distributed_lock("export", wait=0) as own:
        assert (lease.name, own.name) == ("export", "export")
        with tenant(""):
            assert listed(using="default") == [("a", "export"), ("b", "export")]
    assert listed(using="default") == []
