import pytest
from django.contrib.admin.models import LogEntry
from django.test import Client

from django_dlock import LockLost, LockUnavailable, distributed_lock, held_locks, resume_lease
from django_dlock.backends.locmem import LocMemBackend
from tests.admin.support import LIST, NASTY, NASTY_SHOWN, cells, detail_url, staff, ticks
from tests.support.locks import is_free

both_actions = pytest.mark.parametrize("action", ["revoke", "release"])


def confirm(client, action, selected):
    chosen = {"_selected_action": selected, "post": "yes"}
    return client.post(f"{LIST}{action}/", chosen, follow=True)


def untouched():
    return [info.fence for info in held_locks() if not info.revoked]


def test_revoking_keeps_the_name_taken_until_the_holder_lets_go(operator, main_store, take):
    lease = take("job")
    page = confirm(operator, "revoke", ticks(operator.get(LIST)))
    assert "Revoked 1 lock." in page.text
    assert cells(page, "lock") == ["job Revoked"]
    assert not is_free("job")
    lease.release()
    assert is_free("job")


def test_force_release_frees_only_the_chosen_holders(operator, main_store, take):
    leases = [take("api", limit=3) for _ in range(3)]
    page = confirm(operator, "release", ticks(operator.get(LIST))[:2])
    assert "Released 2 locks." in page.text
    assert untouched() == [leases[2].fence]


def test_a_revoked_ticket_cannot_be_resumed(operator, main_store):
    ticket = distributed_lock("export").acquire().detach(60)
    confirm(operator, "revoke", ticks(operator.get(LIST)))
    with pytest.raises(LockLost):
        resume_lease(ticket)


@both_actions
def test_nothing_happens_before_the_confirmation(operator, memory_store, take, action):
    lease = take("job")
    selected = ticks(operator.get(LIST))
    page = operator.post(f"{LIST}{action}/", {"_selected_action": selected})
    assert ticks(page) == selected
    assert ("at the same time" in page.text) == (action == "release")
    by_link = operator.get(f"{LIST}{action}/?post=yes&_selected_action={selected[0]}", follow=True)
    assert "Select a lock first." in by_link.text
    assert untouched() == [lease.fence]


@both_actions
def test_a_stale_page_is_refused(operator, main_store, take, action):
    first = take("job")
    selected = ticks(operator.get(LIST))
    first.release()
    second = take("job")
    asked = operator.post(f"{LIST}{action}/", {"_selected_action": selected}, follow=True)
    for page in (asked, confirm(operator, action, selected)):
        assert "the holder that you chose has gone" in page.text
    assert untouched() == [second.fence]
    assert not LogEntry.objects.exists()


def test_a_holder_that_leaves_during_the_action_is_reported(
    operator, memory_store, take, monkeypatch
):
    lease, revoke = take("job"), LocMemBackend.revoke
    monkeypatch.setattr(LocMemBackend, "revoke", lambda *args: lease.release() or revoke(*args))
    assert "has gone: “job”" in confirm(operator, "revoke", ticks(operator.get(LIST))).text
    assert not LogEntry.objects.exists()


def test_a_store_that_fails_during_the_action_gives_a_message(
    operator, memory_store, take, monkeypatch
):
    def fail_on_b(backend, bid):
        if bid.name == "b":
            raise LockUnavailable("It is down.")
        return revoke(backend, bid)

    revoke = LocMemBackend.revoke
    monkeypatch.setattr(LocMemBackend, "revoke", fail_on_b)
    take(["a", "b"])
    page = confirm(operator, "revoke", ticks(operator.get(LIST)))
    assert all(text in page.text for text in ("Stopped at “b”", "It is down.", "Revoked 1 lock."))
    assert [entry.object_repr for entry in LogEntry.objects.all()] == ["a"]


@both_actions
def test_acting_needs_the_permission_and_a_csrf_token(sqlite, memory_store, take, action):
    lease = take("job")
    viewer, forger = Client(), Client(enforce_csrf_checks=True)
    viewer.force_login(staff("viewer", "view_lock"))
    forger.force_login(staff("operator", "release_lock"))
    selected = ticks(forger.get(LIST))
    assert len(selected) == 1
    assert [confirm(each, action, selected).status_code for each in (viewer, forger)] == [403, 403]
    assert untouched() == [lease.fence]


def test_the_log_says_who_did_what_and_leads_back_to_the_lock(database, memory_store, take):
    client = Client()
    client.force_login(staff("operator", "release_lock"))
    lease = take(NASTY.ljust(2000, "x"))
    listing = client.get(LIST)
    confirm(client, "release", ticks(listing))
    [entry] = LogEntry.objects.all()
    assert (entry.user.username, entry.get_admin_url()) == (
        "operator",
        detail_url(listing).split("?")[0],
    )
    assert entry.object_repr.startswith(NASTY_SHOWN)
    assert entry.change_message.startswith("Force-released from ")
    assert str(lease.fence) in entry.change_message
    page = client.get(entry.get_admin_url())
    assert all(text in page.text for text in ("Nobody holds this lock now", "By operator (admin)"))


def test_an_action_returns_to_the_search_and_a_refresh_leaves_its_message(
    operator, memory_store, take
):
    take("job")
    listing = operator.get(LIST + "?q=job")
    url = f"{LIST}revoke/?_changelist_filters=q%3Djob"
    assert f'formaction="{url}"' in listing.text
    done = operator.post(url, {"_selected_action": ticks(listing), "post": "yes"})
    assert done.url == LIST + "?q=job"
    assert "Revoked 1" not in operator.get(LIST, headers={"Dlock-Refresh": "1"}).text
    assert "Revoked 1" in operator.get(done.url).text
