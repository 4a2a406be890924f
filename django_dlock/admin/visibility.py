"""Which locks a request may see. A tenant's admin has that tenant's, and any other has all."""

from dataclasses import replace
from typing import Any

from django_dlock.core.listing import Listing, LockInfo, Unheld, current_scopes, list_locks
from django_dlock.core.scopes import lock_id, tenant_schema
from django_dlock.history.reading import Selection
from django_dlock.parking.listing import ParkedInfo, list_parked


def listing_for(request: Any) -> Listing:
    """The stores are read once for each request."""
    if not hasattr(request, "_dlock_listing"):
        listing = list_locks()
        if _is_in_tenant(listing):
            listing = _tenants_own(listing)
        request._dlock_listing = listing
    found: Listing = request._dlock_listing
    return found


def parked_for(request: Any) -> list[ParkedInfo]:
    listing, schema = listing_for(request), tenant_schema()
    parked = list_parked(listing.scopes)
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
