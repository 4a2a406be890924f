"""What a holder has in its hands."""

from contextlib import AbstractContextManager
from types import TracebackType
from typing import Self
from weakref import ref

from django_dlock.errors import LockLost
from django_dlock.policy import tickets
from django_dlock.policy.hold import Hold, release_unused
from django_dlock.policy.ownership import (
    actor,
    entered,
    entered_leases,
    outlast_threads,
    own_leases,
)
from django_dlock.policy.terms import SHORTEST_TTL, Duration, seconds
from django_dlock.policy.transactions import begun, open_transactions
from django_dlock.runtime.flows import Flow, arun, run
from django_dlock.runtime.process import now


class Lease:
    """One acquisition of one name or several."""

    def __init__(self, holds: tuple[Hold, ...], raises_if_lost: bool) -> None:
        self.holds = holds
        self.guards_sql = self.raises_if_lost = raises_if_lost
        #: The thread or task that is inside it.
        self.owner: object = None
        #: The guarded transaction of atomic=True, which leaving has to end.
        self.guard: AbstractContextManager[None] | None = None
        self.released = False
        #: Whether it only waits for its owner to render a response, and stands around no code.
        self.parked = False
        for hold in holds:
            hold.leases += 1

    def __repr__(self) -> str:
        return f"<Lease {self.name!r} fence={self.fence}>"

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(hold.bid.name for hold in self.holds)

    @property
    def name(self) -> str:
        """The lock's name. Several are joined by ", "."""
        return ", ".join(self.names)

    @property
    def fence(self) -> int:
        """A number that is higher for every later grant of the name."""
        return max(hold.bid.fence for hold in self.holds)

    @property
    def lost(self) -> bool:
        for hold in self.holds:  # noqa: SIM110 (asked before every statement, and any() is slow)
            if hold.lost:
                return True
        return False

    @property
    def remaining(self) -> float:
        """Seconds for which the lock is ours even if it is never renewed again."""
        if self.released or self.lost:
            return 0.0
        return max(0.0, min(hold.deadline for hold in self.holds) - now())

    def check(self) -> None:
        """Raise LockLost unless the lock is still ours."""
        for hold in self.holds:
            if hold.lost:
                raise hold.error()
        if self.released:
            raise LockLost(f"The lock {self.name!r} has been released.", self.name)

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
            self.check()
        self.step_in()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        tb: TracebackType | None,
    ) -> None:
        guard, self.guard = self.guard, None
        if guard is None:
            run(self.leave(quietly=error is not None))
            return
        try:
            guard.__exit__(kind, error, tb)
        except BaseException:
            run(self.leave(quietly=True))
            raise
        run(self.leave(quietly=error is not None))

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

    async def leave_after(self, error: BaseException) -> None:
        try:
            await outlast_threads(error)
        finally:
            await arun(self.leave(quietly=True))

    def outlive_transactions(self, guarded: bool) -> None:
        for transaction in open_transactions():
            transaction.keep(self.holds, guarded)

    def step_in(self) -> None:
        self.owner = actor()
        outer = entered.get() and [ref(each) for each in entered_leases() if not each.released]
        entered.set((*outer, ref(self)))

    def step_out(self) -> None:
        self.owner = None
        references = entered.get()
        if references and references[-1]() is self:
            entered.set(references[:-1])
        elif references:
            entered.set(tuple(each for each in references if each() is not self))

    def leave(self, quietly: bool = False, in_background: bool = False) -> Flow[None]:
        if self.released:
            return
        guarded, holds = self.guards_sql, self.holds
        self.released, self.guards_sql = True, False
        self.step_out()
        if holds[0].inherited:
            return
        if begun.get():
            self.outlive_transactions(guarded)
        for hold in holds:
            hold.leases -= 1
        yield from release_unused(holds, in_background)
        if self.raises_if_lost and not quietly:
            for hold in holds:
                if hold.lost:
                    raise hold.error()

    def _detach(self, ttl: Duration) -> Flow[str]:
        term = seconds("ttl", ttl, SHORTEST_TTL)
        self.check()
        if self.guard or any(h.leases > 1 or h.transactions or h.inherited for h in self.holds):
            raise RuntimeError(
                f"{self!r} cannot be detached while an outer block, a transaction or a parent "
                "process relies on it."
            )
        self.released, self.guards_sql = True, False
        self.step_out()
        return (yield from tickets.issue(self.holds, term))


def current_lease() -> Lease | None:
    """The innermost lease that the calling thread or task is inside of."""
    return next((lease for lease in reversed(own_leases()) if not lease.parked), None)
