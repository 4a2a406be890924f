"""Holding a lock for a generator or a coroutine, which does its work in steps."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any

from django_dlock.core.lease import Lease
from django_dlock.core.ownership import running_loop
from django_dlock.runtime.flows import run

#: From a call's arguments to its lease, if it needs one, and its async generator.
Begin = Callable[..., Awaitable[tuple[Lease | None, AsyncGenerator[Any, Any]]]]


def prolong(lease: Lease) -> Lease:
    """A lease for the work that a function's result has left. Losing the result ends it."""
    rest = Lease(lease.raises_if_lost)
    rest.on_lost = lease.on_lost
    rest.share(lease.grants)
    if lease.guard:  # Once the database has accepted the commit, the response has to say so.
        rest.raises_if_lost = False
    return rest


def drop(lease: Lease) -> None:
    """Release without raising, and without blocking an event loop."""
    run(lease.leave(quietly=True, in_background=running_loop() is not None))


class Inside:
    """Be the holder for one step. Between steps the consumer is a stranger."""

    __slots__ = ("_lease",)

    def __init__(self, lease: Lease | None) -> None:
        self._lease = lease

    def __enter__(self) -> None:
        if (lease := self._lease) and not lease.released:
            lease.step_in()

    def __exit__(self, *exc_info: object) -> None:
        if (lease := self._lease) and not lease.released:
            lease.step_out()
            lease.outlive_transactions()  # The step may have written in one.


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
