"""Logic that is written once and runs from sync and async code.

A flow is a generator that yields a step wherever it would block. `run` performs each step on
the calling thread and `arun` on the event loop. Both send the result back, or throw in whatever
was raised, a cancellation included, so a flow cleans up with ordinary `try` blocks.
"""

import asyncio
from collections.abc import Callable, Generator
from concurrent.futures import Executor
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")


class Step:
    __slots__ = ()

    def run(self) -> Any:
        raise NotImplementedError

    async def arun(self) -> Any:
        raise NotImplementedError

    def ready(self, timeout: float) -> bool:
        """Wait up to `timeout` for `run` to be able to return at once, if the step can tell."""
        return False


Flow: TypeAlias = Generator[Step, Any, T]


def run(flow: Flow[T], step: Step | None = None) -> T:
    """Drive a flow to its end. `step` is the one it last yielded, if it has been started."""
    try:
        step = step or next(flow)
        while True:
            try:
                result = step.run()
            except BaseException as error:
                step = flow.throw(error)
            else:
                step = flow.send(result)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


async def arun(flow: Flow[T]) -> T:
    try:
        step = next(flow)
        while True:
            try:
                result = await step.arun()
            except BaseException as error:
                step = flow.throw(error)
            else:
                step = flow.send(result)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


class Blocking(Step):
    """A bounded blocking call, which an event loop hands to `executor`."""

    __slots__ = ("_args", "_executor", "_function")

    def __init__(self, executor: Executor, function: Callable[..., Any], *args: Any) -> None:
        self._executor = executor
        self._function = function
        self._args = args

    def run(self) -> Any:
        return self._function(*self._args)

    async def arun(self) -> Any:
        future = asyncio.get_running_loop().run_in_executor(self._executor, self.run)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            # A thread cannot be stopped, and the clean-up must not overtake what it undoes.
            while not future.done():
                try:
                    await asyncio.wait([future])
                except asyncio.CancelledError:
                    continue
            future.exception()
            raise


def settle(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
