"""What a holder has in its hands, and which leases the running code is inside of.

A context variable carries the leases into everything that their holder starts or awaits. All of
that is stopped when a lease is lost. Only the holder itself may re-enter.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from math import inf
from types import TracebackType
from typing import Any, Self
from weakref import ref

from django_dlock.core import tickets
from django_dlock.core.grant import Grant, release_unused
from django_dlock.core.options import SHORTEST_TTL, Duration, seconds
from django_dlock.core.ownership import actor, acts_for, outlast_threads, running_loop
from django_dlock.core.transactions import begun, open_transactions
from django_dlock.errors import LockLost
from django_dlock.runtime.flows import Flow, arun, run
from django_dlock.runtime.process import now, spawn
from django_dlock.runtime.workers import BACKGROUND, caller
from django_dlock.signals import logger

#: For how long check() may block an event loop.
LOOP_PATIENCE = 1.0

#: Outermost first. It may still name leases that were left from another context.
entered: ContextVar[tuple[ref[Lease], ...]] = ContextVar("dlock_entered", default=())


class Lease:
    """One acquisition of any number of names."""

    #: The function to tell of a loss, until it is told. One call's leases share the list.
    on_lost: list[Callable[[Lease], object]] | None = None

    def __init__(self, raises_if_lost: bool = True) -> None:
        self.grants: tuple[Grant, ...] = ()
        self.guards_sql = self.raises_if_lost = raises_if_lost
        self.released = False
        #: The thread or task that is inside it.
        self.owner: object = None
        #: The guarded transaction of atomic=True, which leaving has to end.
        self.guard: AbstractContextManager[None] | None = None
        #: Whether it only waits for its owner to render a response, and stands around no code.
        self.parked = False
        self._block: ref[Any] | None = None

    def __repr__(self) -> str:
        return f"<Lease {self.name!r} fence={self.fence}>"

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(sorted(grant.name for grant in self.grants))

    @property
    def name(self) -> str:
        """The lock's name. Several are joined by ", "."""
        return ", ".join(self.names)

    @property
    def fence(self) -> int:
        """A number that is higher for every later grant of the name."""
        return max((grant.bid.fence for grant in self.grants), default=0)

    @property
    def lost(self) -> bool:
        return any(grant.lost for grant in self.grants)

    @property
    def remaining(self) -> float:
        """Seconds for which the lock is ours even if it is never renewed again."""
        if self.released or self.lost:
            return 0.0
        return max(0.0, min((grant.deadline for grant in self.grants), default=inf) - now())

    def check(self) -> None:
        """Raise LockLost unless the lock is still ours. If the store has been silent, ask it."""
        self._raise_if_over()
        for grant in self.grants:
            if not grant.inherited:  # A forked child has nobody to ask.
                grant.make_sure(patience=LOOP_PATIENCE if running_loop() else inf)

    def release(self) -> None:
        """Let go: now, or when the open transaction ends. Raise LockLost if it was lost."""
        run(self.leave())

    async def arelease(self) -> None:
        await arun(self.leave())

    def detach(self, ttl: Duration) -> str:
        """Give up the lease for a ticket that `resume_lease` accepts once, within `ttl`."""
        return run(self._detach(ttl))

    async def adetach(self, ttl: Duration) -> str:
        return await arun(self._detach(ttl))

    def __enter__(self) -> Self:
        if self.owner is not None:
            raise RuntimeError(f"{self!r} has been entered already.")
        if self.released or (self.raises_if_lost and self.lost):
            self.release()
            self._raise_if_over()
        self.step_in()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        tb: TracebackType | None,
    ) -> None:
        guard, self.guard = self.guard, None
        try:
            if guard:
                guard.__exit__(kind, error, tb)
        except BaseException:
            run(self.leave(quietly=True))
            raise
        run(self.leave(error is not None))

    async def __aenter__(self) -> Self:
        if self.raises_if_lost and self.lost:
            await self.arelease()
        return self.__enter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        tb: TracebackType | None,
    ) -> None:
        if error is None:
            await arun(self.leave())
        elif isinstance(error, GeneratorExit):
            run(self.leave(quietly=True, in_background=True))  # It may not be able to await.
        else:
            await self.leave_after(error)

    # The rest is for the package's own use.

    @property
    def active(self) -> bool:
        return not self.released and (self._block is None or self._block() is not None)

    @property
    def inherited(self) -> bool:
        return self.grants[0].inherited if self.grants else False

    def notice_loss(self) -> None:
        with suppress(IndexError):  # Another thread was first.
            if self.on_lost and caller() == BACKGROUND:
                # It may wait for the work to stop, and other leases' upkeep must not.
                spawn("on-lost", self._tell, self.on_lost.pop())
            elif self.on_lost:
                unguarded(self._tell, self.on_lost.pop())

    def _tell(self, on_lost: Callable[[Lease], object]) -> None:
        try:
            on_lost(self)
        except Exception:
            logger.exception("The on_lost function of the lock %r failed.", self.name)

    def end_with(self, block: object) -> None:
        """Once nothing refers to `block`, the lease is over, even if it was never left."""
        self._block = ref(block)

    def share(self, grants: Iterable[Grant]) -> None:
        for grant in grants:
            grant.add_user(self)
            self.grants += (grant,)

    def hand_to_caller(self) -> Self:
        """No block stands around it, so dropping it only ends its renewal."""
        for grant in self.grants:
            grant.expire_if_dropped()
        return self

    def withdraw(self, in_background: bool) -> Flow[None]:
        """Undo an acquisition that failed."""
        self.released = True
        for grant in self.grants:
            if not grant.in_use():
                grant.limit_to(0, inf)  # No work was done that must not be repeated.
        yield from release_unused(self.grants, in_background)

    def step_in(self) -> None:
        self.owner = actor()
        outer = entered.get() and [ref(each) for each in entered_leases()]
        entered.set((*outer, ref(self)))

    def step_out(self) -> None:
        self.owner = None
        references = entered.get()
        if references and references[-1]() is self:
            entered.set(references[:-1])
        elif references:
            entered.set(tuple(each for each in references if each() is not self))

    def outlive_transactions(self) -> None:
        for transaction in open_transactions():
            transaction.keep(self.grants, self.guards_sql)

    def leave(self, quietly: bool = False, in_background: bool = False) -> Flow[None]:
        if self.released:
            return
        inherited = self.inherited
        if begun.get() and not inherited:
            self.outlive_transactions()
        self.end()
        if not inherited:
            yield from release_unused(self.grants, in_background)
            if self.on_lost and self.lost:
                self.notice_loss()
            if self.raises_if_lost and not quietly:
                self.raise_if_lost()

    async def leave_after(self, error: BaseException) -> None:
        try:
            await outlast_threads(error)
        finally:
            await arun(self.leave(quietly=True))

    def end(self) -> None:
        self.released, self.guards_sql, self._block = True, False, None
        self.step_out()

    def raise_if_lost(self) -> None:
        for grant in self.grants:
            if grant.lost:
                raise grant.error()

    def _raise_if_over(self) -> None:
        self.raise_if_lost()
        if self.released:
            raise LockLost(f"The lock {self.name!r} has been released.", self.name)

    def _detach(self, ttl: Duration) -> Flow[str]:
        term = seconds("ttl", ttl, SHORTEST_TTL)
        self._raise_if_over()
        if not self.grants:
            raise RuntimeError("This lease has no names, so there is nothing to hand on.")
        if self.guard or any(grant.users() != [self] or grant.inherited for grant in self.grants):
            raise RuntimeError(
                f"{self!r} cannot be detached while an outer block, a transaction or a parent "
                "process relies on it."
            )
        bids = [grant.hand_on() for grant in self.grants]
        self.end()
        ttl = min(grant.ttl for grant in self.grants)
        return (yield from tickets.issue(self.grants[0].backend, bids, term, ttl))


def entered_leases() -> list[Lease]:
    return [lease for each in entered.get() if (lease := each()) and lease.active]


def own_leases() -> list[Lease]:
    if not entered.get():
        return []
    return [each for each in entered_leases() if acts_for(each.owner) and not each.inherited]


def current_lease() -> Lease | None:
    """The innermost lease that the calling thread or task is inside of."""
    return next((lease for lease in reversed(own_leases()) if not lease.parked), None)


def guarding_grants() -> list[Grant]:
    """The grants whose loss stops the running code's SQL."""
    grants: list[Grant] = []
    for lease in entered_leases():
        if lease.guards_sql and not lease.parked and not lease.inherited:
            grants += lease.grants
    return grants


def unguarded[T](function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """For statements that set up or clean up, which a lost holder still has to make."""
    if not entered.get():
        return function(*args, **kwargs)
    token = entered.set(())
    try:
        return function(*args, **kwargs)
    finally:
        entered.reset(token)
