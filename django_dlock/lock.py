"""`distributed_lock`: a description of a lock, and the ways to use it."""

import functools
import inspect
import os
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any, Literal, TypeVar

from django.db.models import Model
from django.views import View

from django_dlock.adapters.decorator import decorate
from django_dlock.adapters.tasks import is_task_object, running_task
from django_dlock.policy import claims, tickets
from django_dlock.policy.acquire import take
from django_dlock.policy.holder import describe
from django_dlock.policy.keys import lists_keys, literal_names
from django_dlock.policy.lease import Lease
from django_dlock.policy.ownership import actor
from django_dlock.policy.terms import DEFAULT, Duration, OnBusy, Terms, check_terms
from django_dlock.runtime.flows import Flow, arun, run

Target = TypeVar("Target")


class DistributedLock:
    """What `distributed_lock` returns. Threads and tasks can share one."""

    __slots__ = ("_blocks", "_key", "_terms")

    def __init__(self, key: object, terms: Terms) -> None:
        self._key = key
        self._terms = terms
        #: The leases of the `with` blocks that are open, with the frame and the owner of each.
        self._blocks: dict[Lease, tuple[FrameType, object]] = {}

    def __repr__(self) -> str:
        return f"distributed_lock({self._key!r}, using={self._terms.using!r})"

    def __call__(self, target: Target) -> Target:
        return decorate(target, self._key, self._terms)  # type: ignore[no-any-return]

    def acquire(self) -> Lease:
        """Take the lock. The lease belongs to no thread; release it, or use it in `with`."""
        return run(self._take(sys._getframe(1), "acquire()", reenter=False))

    async def aacquire(self) -> Lease:
        return await arun(self._take(sys._getframe(1), "aacquire()", reenter=False))

    def __enter__(self) -> Lease:
        frame = sys._getframe(1)
        lease = run(self._take(frame))
        lease.step_in()
        if self._terms.atomic:
            claims.guard(lease, self._terms.atomic)
        self._blocks[lease] = frame, lease.owner
        return lease

    def __exit__(self, *exc_info: Any) -> None:
        self._close_block().__exit__(*exc_info)

    async def __aenter__(self) -> Lease:
        frame = sys._getframe(1)
        lease = await arun(self._take(frame, "async with"))
        lease.step_in()
        self._blocks[lease] = frame, lease.owner
        return lease

    async def __aexit__(self, *exc_info: Any) -> None:
        await self._close_block().__aexit__(*exc_info)

    def _take(self, frame: FrameType, use: str = "", reenter: bool = True) -> Flow[Lease]:
        terms = self._terms
        if terms.atomic and use:
            raise TypeError(f"atomic needs a sync function or a plain `with` block, not {use}.")
        if terms.methods or terms.on_busy not in (None, "raise"):
            argument = "methods" if terms.methods else "on_busy"
            raise TypeError(f"{argument} is for decorators only. Catch LockBusy around a block.")
        return take(terms, literal_names(self._key), _describe(frame), None, reenter)

    def _close_block(self) -> Lease:
        """Find the block that is being left. A generator's may end on another thread."""
        blocks = self._blocks
        try:
            [lease] = blocks
        except ValueError:
            frame, me = sys._getframe(2), actor()
            # The newest from the caller's frame, or else, as with ExitStack, from the caller.
            newest_first = reversed(blocks.copy().items())
            lease = max(newest_first, key=lambda each: (each[1][0] is frame, each[1][1] == me))[0]
        del blocks[lease]
        return lease


def distributed_lock(
    key: object = None,
    *,
    using: str = "default",
    wait: Duration | None = DEFAULT,
    ttl: Duration = DEFAULT,
    max_hold: Duration | None = None,
    min_hold: Duration = 0,
    limit: int = 1,
    shared: bool = False,
    atomic: bool | str = False,
    on_busy: OnBusy = None,
    on_lost: Literal["raise", "log"] = "raise",
    methods: Iterable[str] | None = None,
) -> DistributedLock:
    """Describe a lock, for use as a decorator, in `with` or `async with`, or by `acquire()`.

    key: a name; in a decorator, a template over the function's arguments or a function of them.
        A saved model instance names itself, and a list means all of those locks.
    using: the DLOCK alias.
    wait: the longest wait. 0 tries once and None waits for ever. By default 10 s; 0 in a task.
    ttl: how long a dead holder blocks others. A live one is renewed. By default 30 s.
    max_hold: the lease ends this long after the grant, even if the holder hangs.
    min_hold: the name stays taken this long after the grant. The caller does not wait for it.
    limit: how many may hold at once.
    shared: hold as a reader, together with other readers only.
    atomic: True or a database alias, to run in a transaction that a stale holder cannot commit.
    on_busy: for a decorator: "raise", "skip", "retry" or `f(error, *args, **kwargs)`.
    on_lost: "log" for a lock that only saves duplicate work.
    methods: for a view: the HTTP methods to lock.
    """
    arguments = using, wait, ttl, max_hold, min_hold, limit, shared, atomic, on_busy, on_lost
    try:
        terms = check_terms(*arguments, methods)  # type: ignore[arg-type]
    except TypeError:  # An argument is bad, or cannot be a key of the cache.
        terms = check_terms.__wrapped__(*arguments, methods)
    if type(key) is not str or not key:
        if is_task_object(key) or _is_being_decorated(key, sys._getframe(1)):
            return decorate(key, None, terms)  # type: ignore[no-any-return]
        if key is not None and (not callable(key) or isinstance(key, Model)):
            key = tuple(key) if lists_keys(key) else key  # type: ignore[arg-type]
            literal_names(key)
    return DistributedLock(key, terms)


def resume_lease(ticket: str) -> Lease:
    """Take up a lease that `Lease.detach` gave away. A ticket works once."""
    return Lease(run(tickets.redeem(ticket, _describe(sys._getframe(1)))), raises_if_lost=True)


async def aresume_lease(ticket: str) -> Lease:
    holds = await arun(tickets.redeem(ticket, _describe(sys._getframe(1))))
    return Lease(holds, raises_if_lost=True)


def _describe(frame: FrameType) -> str:
    if task := running_task():
        return describe("task", task.name, task.request.id)
    return _describe_function(
        os.getpid(), frame.f_globals.get("__name__"), frame.f_code.co_qualname
    )


@functools.lru_cache(maxsize=1024)
def _describe_function(_pid: int, module: str, name: str) -> str:
    return describe("function", f"{module}.{name}")


def _is_being_decorated(key: Any, caller: FrameType) -> bool:
    """Tell a bare `@distributed_lock` from a key function: it stands in that function's lines."""
    if isinstance(key, type):
        return issubclass(key, View)
    code = getattr(inspect.unwrap(key), "__code__", None) if callable(key) else None
    if code is None or code.co_name == "<lambda>" or code not in caller.f_code.co_consts:
        return False
    last_line = max(line or 0 for _start, _end, line in code.co_lines())
    return bool(code.co_firstlineno <= caller.f_lineno < last_line)
