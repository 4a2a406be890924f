"""Which locks a request may see. A tenant's admin has that tenant's, and any other has all."""

from dataclasses import replace
from typing import Any

from django_dlock.backends.database.sql import digest
from django_dlock.core.listing import Listing, LockInfo, list_locks
from django_dlock.core.scopes import tenant_schema
from django_dlock.parking.listing import ParkedInfo, list_parked

NAME_DIGITS = 32


def listing_for(request: Any) -> Listing:
    """The stores are read once for each request."""
    if not hasattr(request, "_dlock_listing"):
        listing = list_locks()
        if _is_in_tenant(listing):
            listing = listing._replace(locks=_tenants_own(listing))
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


def object_id(info: LockInfo | ParkedInfo) -> str:
    """Names the lock in URLs and in the admin's log. The name itself may be too long for either."""
    return digest(f"{info.using}\0{info.name}")[:NAME_DIGITS] + _scope_digits(info.scope)


def may_see_history(request: Any, lock_id: str) -> bool:
    """Tenants may share the admin's log, and can work out each other's ids."""
    listing = listing_for(request)
    own = [_scope_digits(scope) for scope in listing.scopes.values() if scope]
    return not _is_in_tenant(listing) or lock_id[NAME_DIGITS:] in own


def _is_in_tenant(listing: Listing) -> bool:
    return bool(tenant_schema() or any(listing.scopes.values()))


def _tenants_own(listing: Listing) -> list[LockInfo]:
    """Of a name that all tenants share, only the tenant's own holders and waiters."""
    schema, locks = tenant_schema(), []
    for info in listing.locks:
        if listing.scopes[info.using]:
            locks.append(info)
        elif schema and info.holder.tenant == schema:
            queue = tuple(each for each in info.queue if each.holder.tenant == schema)
            locks.append(replace(info, queue=queue))
    return locks


def _scope_digits(scope: str) -> str:
    return digest(scope)[:NAME_DIGITS] if scope else ""
