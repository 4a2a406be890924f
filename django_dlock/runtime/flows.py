"""Logic that is written once and runs from sync and async code.

A flow is a generator that yields a step wherever it would block. `run` performs each step on
the calling thread and `arun` on the event loop. Both send the result back, or throw in whatever
was raised, a cancellation included, so a flow cleans up with ordinary `try` blocks.
"""

from collections.abc import Generator
from typing import Any, Protocol


class Step(Protocol):
    def run(self) -> Any: ...

    async def arun(self) -> Any: ...


type Flow[T] = Generator[Step, Any, T]


def run[T](flow: Flow[T]) -> T:
    try:
        step = next(flow)
        while True:
            try:
                result = step.run()
            except BaseException as error:
                step = flow.throw(error)
            else:
                step = flow.send(result)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


async def arun[T](flow: Flow[T]) -> T:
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
