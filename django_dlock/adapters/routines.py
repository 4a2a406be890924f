"""Holding a lock for a generator or a coroutine, which does its work in steps."""

import math
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextvars import Context
from typing import Any

from django_dlock.policy.lease import Lease
from django_dlock.policy.ownership import running_loop
from django_dlock.runtime.flows import run
from django_dlock.runtime.process import now

#: From a call's arguments to its lease, if it needs one, and its async generator.
Begin = Callable[..., Awaitable[tuple[Lease | None, AsyncGenerator[Any, Any]]]]


class Heir(Lease):
    """A lease for the work that a function's result has left. Losing the result ends it."""

    def __init__(self, lease: Lease) -> None:
        Lease.__init__(self, lease.holds, lease.raises_if_lost)
        if lease.guard:  # Once the database has accepted the commit, the response has to say so.
            self.raises_if_lost = False
        mark_idle(self, now())

    def forget(self) -> None:
        if not (self.released or sys.is_finalizing()):
            # The collector interrupts any code: keep out of its connections and transactions.
            Context().run(run, self.leave(quietly=True, in_background=True))

    __del__ = forget


def drop(lease: Lease) -> None:
    """Release without raising, and without blocking an event loop."""
    run(lease.leave(quietly=True, in_background=running_loop() is not None))


def mark_idle(lease: Lease, since: float) -> None:
    for hold in lease.holds:
        hold.idle_since = since


class Inside:
    """Be the holder for one step. Between steps the consumer is a stranger."""

    __slots__ = ("_lease",)

    def __init__(self, lease: Lease | None) -> None:
        self._lease = lease

    def __enter__(self) -> None:
        if (lease := self._lease) and not lease.released:
            mark_idle(lease, math.inf)
            lease.step_in()

    def __exit__(self, *exc_info: object) -> None:
        if (lease := self._lease) and not lease.released:
            lease.step_out()
            lease.outlive_transactions(lease.guards_sql)  # The step may have written in one.
            mark_idle(lease, now())


def iterate(lease: Lease, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """`yield from`, inside the lease, which ends with the generator."""
    resume: Any = generator.send
    value: Any = None
    inside = Inside(lease)
    try:
        while True:
            try:
                with inside:
                    item = resume(value)
            except StopIteration as end:
                result = end.value
                break
            try:
                resume, value = generator.send, (yield item)
            except BaseException as error:
                resume, value = generator.throw, error
    except BaseException:
        drop(lease)
        raise
    lease.release()
    return result


def async_generator_function(begin: Begin) -> Callable[..., AsyncGenerator[Any, Any]]:
    """`iterate` for async generators, which cannot delegate."""

    async def locked(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        lease, generator = await begin(*args, **kwargs)
        resume: Any = generator.asend
        value: Any = None
        inside = Inside(lease)
        try:
            while True:
                try:
                    with inside:
                        item = await resume(value)
                except StopAsyncIteration:
                    break
                try:
                    resume, value = generator.asend, (yield item)
                except BaseException as error:
                    resume, value = generator.athrow, error
        except BaseException as error:
            if lease:
                await lease.leave_after(error)
            raise
        if lease:
            await lease.arelease()

    return locked


async def _as_given(lease: Lease, generator: AsyncGenerator[Any, Any]) -> Any:
    return lease, generator


aiterate = async_generator_function(_as_given)
