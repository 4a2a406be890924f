"""`distributed_lock`: a description of a lock, and the ways to use it."""

import dis
import sys
from collections.abc import Awaitable, Callable, Iterable
from types import FrameType
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

from django.db.models import Model
from django.views import View

from django_dlock.core import tickets
from django_dlock.core.acquire import acquire
from django_dlock.core.blocks import Exit, bind_to_statement
from django_dlock.core.holder import describe
from django_dlock.core.keys import lists_keys, literal_names
from django_dlock.core.lease import Lease
from django_dlock.core.options import DEFAULT, Duration, OnBusy, Options, check_options
from django_dlock.core.ownership import actor
from django_dlock.db.atomic import guard_transaction
from django_dlock.hints import Answering, Async, OnLost, Skipping, Terms
from django_dlock.integrations.decorator import decorate
from django_dlock.integrations.placement import task_decorator
from django_dlock.integrations.tasks.current import running_task
from django_dlock.runtime.flows import Flow, arun, run


class DistributedLock:
    """What `distributed_lock` returns. Threads and tasks can share one."""

    __slots__ = ("_by_hand", "_key", "_options")

    def __init__(self, key: object, options: Options) -> None:
        self._key = key
        self._options = options
        #: The blocks that were entered without a `with` statement, and who entered each.
        self._by_hand: dict[Lease, object] = {}

    def __repr__(self) -> str:
        return f"distributed_lock({self._key!r}, using={self._options.using!r})"

    def __call__[Target](self, target: Target) -> Target:
        return decorate(target, self._key, self._options)  # type: ignore[no-any-return]

    def acquire(self) -> Lease:
        """Take the lock. The lease belongs to no thread; release it, or use it in `with`."""
        flow = self._acquire(
            Lease(self._options.raises_if_lost), sys._getframe(1), "acquire()", reenter=False
        )
        return run(flow).hand_to_caller()

    async def aacquire(self) -> Lease:
        flow = self._acquire(
            Lease(self._options.raises_if_lost), sys._getframe(1), "aacquire()", reenter=False
        )
        return (await arun(flow)).hand_to_caller()

    def __enter__(self) -> Lease:
        in_statement = bind_to_statement(self, lease := Lease(self._options.raises_if_lost))
        run(self._acquire(lease, sys._getframe(1))).step_in()
        if self._options.atomic:
            guard_transaction(lease, self._options.atomic)
        if not in_statement:
            self._by_hand[lease] = lease.owner
        return lease

    async def __aenter__(self) -> Lease:
        in_statement = bind_to_statement(self, lease := Lease(self._options.raises_if_lost))
        (await arun(self._acquire(lease, sys._getframe(1), "async with"))).step_in()
        if not in_statement:
            self._by_hand[lease] = lease.owner
        return lease

    if TYPE_CHECKING:

        def __exit__(self, *exc_info: object) -> None: ...
        async def __aexit__(self, *exc_info: object) -> None: ...

    else:

        @Exit
        def __exit__(self, leases: list[Lease], *exc_info: Any) -> None:
            (leases[0] if leases else self._last_by_hand()).__exit__(*exc_info)

        @Exit
        def __aexit__(self, leases: list[Lease], *exc_info: Any) -> Awaitable[None]:
            lease = leases[0] if leases else self._last_by_hand()
            lease.end_with(leaving := lease.__aexit__(*exc_info))
            return leaving

    def _acquire(
        self, lease: Lease, frame: FrameType, use: str = "", reenter: bool = True
    ) -> Flow[Lease]:
        options = self._options
        if options.atomic and use:
            raise TypeError(f"atomic needs a sync function or a plain `with` block, not {use}.")
        if options.methods or options.on_busy not in (None, "raise"):
            argument = "methods" if options.methods else "on_busy"
            raise TypeError(f"{argument} is for decorators only. Catch LockBusy around a block.")
        return acquire(lease, options, literal_names(self._key), _describe(frame), None, reenter)

    def _last_by_hand(self) -> Lease:
        """The caller's newest block, or else the only one."""
        blocks = self._by_hand.copy()
        leases = [lease for lease, owner in blocks.items() if owner == actor()][-1:] or list(blocks)
        if len(leases) != 1:
            raise RuntimeError(
                f"{self!r} cannot tell which block to leave: this thread or task has entered none. "
                "Use acquire(), and release the lease that it returns."
            )
        del self._by_hand[leases[0]]
        return leases[0]


@overload
def distributed_lock(
    key: object = None, *, on_busy: Literal["raise", "retry"] | None = None, **terms: Unpack[Terms]
) -> DistributedLock: ...
@overload
def distributed_lock(
    key: object = None, *, on_busy: Literal["skip"], **terms: Unpack[Terms]
) -> Skipping: ...
@overload
def distributed_lock[T](
    key: object = None, *, on_busy: Callable[..., Async[T] | T], **terms: Unpack[Terms]
) -> Answering[T, T]: ...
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
    on_lost: OnLost = "raise",
    methods: Iterable[str] | None = None,
) -> Any:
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
    on_lost: "log" for a lock that only saves duplicate work, or `f(lease)` to be told at once.
    methods: for a view: the HTTP methods to lock.
    """
    arguments = using, wait, ttl, max_hold, min_hold, limit, shared, atomic, on_busy, on_lost
    try:
        options = check_options(*arguments, methods)  # type: ignore[arg-type]
    except TypeError:  # An argument is bad, or cannot be a key of the cache.
        options = check_options.__wrapped__(*arguments, methods)
    if type(key) is not str or not key:
        if task_decorator(key) or _is_bare_decorator(key, sys._getframe(1)):
            return decorate(key, None, options)
        if key is not None and (not callable(key) or isinstance(key, Model)):
            key = tuple(key) if lists_keys(key) else key  # type: ignore[arg-type]
            literal_names(key)
    return DistributedLock(key, options)


def resume_lease(ticket: str) -> Lease:
    """Take up a lease that `Lease.detach` gave away. A ticket works once."""
    return run(_resume(ticket, sys._getframe(1)))


async def aresume_lease(ticket: str) -> Lease:
    return await arun(_resume(ticket, sys._getframe(1)))


def _resume(ticket: str, frame: FrameType) -> Flow[Lease]:
    lease = Lease()
    lease.grants = yield from tickets.redeem(ticket, _describe(frame), lease)
    return lease.hand_to_caller()


def _describe(frame: FrameType) -> str:
    if task := running_task():
        return describe("task", task.name, task.request.id)
    return describe("function", f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}")


def _is_bare_decorator(key: object, caller: FrameType) -> bool:
    """Tell `@distributed_lock` from `distributed_lock(key_function)` by how the call is written."""
    if isinstance(key, type):
        return issubclass(key, View)
    if not (callable(key) or isinstance(key, classmethod)):
        return False
    # Python compiles a decorator as a call with no arguments. Zeros are its argument and padding.
    code = caller.f_code.co_code[: caller.f_lasti + 2].rstrip(b"\0")
    return len(code) % 2 == 1 and dis.opname[code[-1]] == "CALL"
