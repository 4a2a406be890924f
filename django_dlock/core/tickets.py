"""Handing a lock to another process.

Detaching gives each name to a fresh token, which only the ticket knows. Resuming gives it to
another, so a ticket works once and the name is never free in between.
"""

import json
import re

from django.utils.http import urlsafe_base64_decode, urlsafe_base64_encode

from django_dlock.backends.base import Backend, Call
from django_dlock.backends.rules import Bid
from django_dlock.core.grant import Grant, User
from django_dlock.core.holder import with_kind
from django_dlock.core.keys import literal_names
from django_dlock.core.options import SHORTEST_TTL, seconds
from django_dlock.core.scopes import plain_name
from django_dlock.core.settings import get_backend
from django_dlock.errors import LockLost
from django_dlock.runtime.events import Event, Wait
from django_dlock.runtime.flows import Flow, run
from django_dlock.runtime.process import new_token

PREFIX = "dlock1."


def issue(backend: Backend, bids: list[Bid], valid_for: float, ttl: float) -> Flow[str]:
    """`ttl` is that of the lease that the ticket will give."""
    holder = with_kind(bids[0].holder, "ticket")
    successors = [bid.successor(new_token(), valid_for, holder) for bid in bids]
    try:
        for bid, successor in zip(bids, successors, strict=True):
            if not (yield Call(backend, bid.name, backend.transfer, bid, successor)):
                name = plain_name(bid.name)
                raise LockLost(f"The lock {name!r} was lost.", name)
    except BaseException:
        for bid in bids + successors:
            backend.release_later(bid)
        raise
    content = {
        "using": backend.alias.name,
        "ttl": ttl,
        "holds": [[bid.name, bid.token, bid.fence, bid.shared, bid.limit] for bid in successors],
    }
    return PREFIX + urlsafe_base64_encode(json.dumps(content).encode())


def redeem(ticket: str, holder: str, user: User) -> Flow[tuple[Grant, ...]]:
    using, ttl, bids = _read(ticket)
    backend, grants = get_backend(using), []
    try:
        for bid in bids:
            # An old copy of the store may have a ticket that is used, and whose user comes back.
            if grace := (yield Call(backend, bid.name, backend.grace_left, bid.name)):
                yield Wait(Event(), grace)
        for bid in bids:
            grants.append(grant := Grant(backend, bid.successor(new_token(), ttl, holder), user))
            if not (yield Call(backend, bid.name, grant.take_over, bid)):
                message = (
                    f"The lock {grant.name!r} was lost, or its ticket has expired or been used."
                )
                raise LockLost(message, grant.name)
    except BaseException:
        for grant in grants:
            run(grant.release(in_background=True))
        # A ticket whose first name did not move may be in use elsewhere, or be tried again.
        for bid in bids if len(grants) > 1 else ():
            backend.release_later(bid)
        raise
    for grant in grants:
        grant.begin()
    return tuple(grants)


def _read(ticket: str) -> tuple[str, float, list[Bid]]:
    try:
        if not ticket.strip().startswith(PREFIX):
            raise ValueError
        content = json.loads(urlsafe_base64_decode(ticket.strip().removeprefix(PREFIX)))
        bids = []
        for name, token, fence, shared, limit in content["holds"]:
            if not (isinstance(name, str) and re.fullmatch("[0-9a-f]{32}", token)):
                raise ValueError
            bids.append(Bid(name, token, 0, "", bool(shared), int(limit), int(fence)))
        if not literal_names([plain_name(bid.name) for bid in bids]):
            raise ValueError
        return str(content["using"]), seconds("ttl", content["ttl"], SHORTEST_TTL), bids
    except ValueError, TypeError, KeyError, AttributeError:
        raise ValueError("ticket is not one that Lease.detach() returned.") from None
