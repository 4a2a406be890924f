"""Handing a lock to another process.

Detaching gives each name to a fresh token, which only the ticket knows. Resuming gives it to
another, so a ticket works once and the name is never free in between.
"""

import json
import re
from collections.abc import Sequence

from django.utils.http import urlsafe_base64_decode, urlsafe_base64_encode

from django_dlock.backends.base import Backend
from django_dlock.backends.rules import Bid
from django_dlock.errors import LockLost
from django_dlock.policy.conf import get_backend
from django_dlock.policy.hold import Hold
from django_dlock.policy.holder import with_kind
from django_dlock.policy.keeper import keeper
from django_dlock.policy.keys import literal_names
from django_dlock.policy.terms import SHORTEST_TTL, seconds
from django_dlock.runtime.flows import Flow
from django_dlock.runtime.process import new_token, now

PREFIX = "dlock1."


def issue(holds: Sequence[Hold], ttl: float) -> Flow[str]:
    backend, holder = holds[0].backend, with_kind(holds[0].bid.holder, "ticket")
    for hold in holds:
        hold.end()
    heirs = yield from _hand_over(backend, [hold.bid for hold in holds], ttl, holder)
    content = {
        "using": backend.alias.name,
        "ttl": min(hold.ttl for hold in holds),
        "holds": [[bid.name, bid.token, bid.fence, bid.shared, bid.limit] for bid in heirs],
    }
    return PREFIX + urlsafe_base64_encode(json.dumps(content).encode())


def redeem(ticket: str, holder: str) -> Flow[tuple[Hold, ...]]:
    using, ttl, bids = _read(ticket)
    backend, sent = get_backend(using), now()
    heirs = yield from _hand_over(backend, bids, ttl, holder, free_on_failure=False)
    return tuple(Hold(backend, heir, ttl, sent) for heir in heirs)


def _hand_over(
    backend: Backend, bids: list[Bid], ttl: float, holder: str, free_on_failure: bool = True
) -> Flow[list[Bid]]:
    heirs: list[Bid] = []
    try:
        for bid in bids:
            heirs.append(heir := Bid(bid.name, new_token(), ttl, holder, bid.shared, bid.limit))
            heir.fence = bid.fence
            if not (yield from backend.transfer(bid, heir)):
                message = f"The lock {bid.name!r} was lost, or its ticket has expired or been used."
                raise LockLost(message, bid.name)
    except BaseException:
        # A ticket whose first name did not move may be in use elsewhere, or be tried again.
        for bid in heirs + (bids if free_on_failure or len(heirs) > 1 else []):
            keeper().abandon(backend, bid)
        raise
    return heirs


def _read(ticket: str) -> tuple[str, float, list[Bid]]:
    try:
        if not ticket.strip().startswith(PREFIX):
            raise ValueError
        content = json.loads(urlsafe_base64_decode(ticket.strip().removeprefix(PREFIX)))
        bids = []
        for name, token, fence, shared, limit in content["holds"]:
            if not (isinstance(name, str) and re.fullmatch("[0-9a-f]{32}", token)):
                raise ValueError
            bids.append(bid := Bid(name, token, 0, "", bool(shared), int(limit)))
            bid.fence = int(fence)
        literal_names([bid.name for bid in bids])
        return str(content["using"]), seconds("ttl", content["ttl"], SHORTEST_TTL), bids
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ValueError("ticket is not one that Lease.detach() returned.") from None
