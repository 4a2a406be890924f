"""Which locks a request may see. A tenant's admin has that tenant's, and any other has all."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from django_dlock.backends.database.sql import escaped, unescaped
from django_dlock.core.listing import Listing, LockInfo, Unheld, current_scopes, list_locks
from django_dlock.core.scopes import lock_id, scope_and_name, stored_name, tenant_schema
from django_dlock.history.reading import Selection
from django_dlock.parking.listing import ParkedInfo, list_parked

LONGEST_IN_URL = 300


def listing_for(request: Any, name: str | None = None, scope: str | None = None) -> Listing:
    """The stores are read once for each request."""
    if not hasattr(request, "_dlock_listing"):
        listing = list_locks(None, name, scope)
        if _is_in_tenant(listing):
            listing = _tenants_own(listing)
        request._dlock_listing = listing
    found: Listing = request._dlock_listing
    return found


def name_in_url(info: LockInfo) -> dict[str, str]:
    """Between two holders a database has no row with the name, so a lock's page is told it."""
    stored = escaped(stored_name(info.scope, info.name))
    return {"name": stored} if len(stored) <= LONGEST_IN_URL else {}


def read_named_lock(request: Any, its_id: str) -> list[str]:
    """Make the request's listing that of the name in its URL, if that is the lock's. Return it."""
    with suppress(UnicodeError, ImproperlyConfigured):
        scope, name = scope_and_name(unescaped(request.GET.get("name", "")))
        scopes = current_scopes()
        if its_id in [lock_id(alias, scope, name) for alias in scopes]:
            is_tenant = tenant_schema() or any(scopes.values())
            listing_for(request, name, None if is_tenant else scope)
            return [] if is_tenant else [name]  # To a tenant it may be another's.
    return []


def parked_for(request: Any) -> list[ParkedInfo]:
    listing, schema = listing_for(request), tenant_schema()
    broken = set(listing.aliases) - set(listing.scopes)  # Whose they are cannot be told.
    parked = [each for each in list_parked(listing.scopes) if each.using not in broken]
    if _is_in_tenant(listing):
        return [
            each
            for each in parked
            if listing.scopes.get(each.using) or (schema and each.tenant == schema)
        ]
    return parked


def own_history(**which: Any) -> Selection:
    """It asks no lock store, since the history is wanted most while one is down."""
    return Selection(scopes=current_scopes(), schema=tenant_schema(), **which)


def object_id(info: LockInfo | ParkedInfo | Unheld) -> str:
    return lock_id(info.using, info.scope, info.name)


def _is_in_tenant(listing: Listing) -> bool:
    return bool(tenant_schema() or any(listing.scopes.values()))


def _tenants_own(listing: Listing) -> Listing:
    """Of a name that all tenants share, only the tenant's own holders and waiters."""
    schema, scopes = tenant_schema(), listing.scopes

    def own[T: (LockInfo, Unheld)](info: T) -> T:
        queue = tuple(each for each in info.queue if schema and each.holder.tenant == schema)
        return info if scopes[info.using] else replace(info, queue=queue)

    locks = [i for i in listing.locks if scopes[i.using] or (schema and i.holder.tenant == schema)]
    unheld = [info for info in map(own, listing.unheld) if info.queue]
    return listing._replace(locks=list(map(own, locks)), unheld=unheld)
