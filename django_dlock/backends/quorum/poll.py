"""Asking several backends at once, without waiting for the slow ones."""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import wait
from typing import Any, Generic, Self, TypeVar

from django.core.exceptions import ImproperlyConfigured

from django_dlock.backends.base import TIMEOUT
from django_dlock.backends.quorum.member import STUCK, Track
from django_dlock.errors import LockUnavailable
from django_dlock.runtime.flows import Flow, Step, run
from django_dlock.runtime.process import now
from django_dlock.runtime.waiting import Bell, Listen

#: Members that answer this fast are read on the caller's thread, which saves two thread switches.
INLINE = 0.002
GIVE_UP = 2 * TIMEOUT

T = TypeVar("T", bound=Track)


class Poll(Bell, Generic[T]):
    """One question for several members. It rings when an answer comes from another thread."""

    #: Those to ask only if the others do not settle it.
    reserve: Sequence[T] = ()

    def __init__(
        self, question: Callable[[T], Flow[Any]], on_failure: Callable[[T], None] | None = None
    ) -> None:
        super().__init__()
        self._question = question
        self._on_failure = on_failure
        self._started = now()
        self._asked: list[T] = []
        self._results: dict[T, Any] = {}
        self._errors: dict[T, Exception] = {}

    def ask(self, tracks: Iterable[T]) -> Self:
        sent = []
        for track in tracks:
            self._asked.append(track)
            track.involved = True
            if track.member.slow or (track.pending and not track.pending.done()):
                self._continue_aside(track)
            elif step := self._advance(track, flow := self._question(track), None):
                if type(step).ready is Step.ready:  # It would only ever block.
                    self._continue_aside(track, flow, step)
                else:
                    sent.append((track, flow, step))
        limit = now() + INLINE
        for track, flow, first in sent:
            step = first
            while step and step.ready(max(limit - now(), 0)):
                step = self._advance(track, flow, step)
            if step:
                self._continue_aside(track, flow, step)
        return self

    def until(self, settled: Callable[[list[Any]], bool], enough: int) -> dict[T, Any]:
        """Wait until the results are `settled`, or `enough` are in and the rest are stuck."""
        if len(self._results) == len(self._asked) and not self.reserve:
            return self._results
        while True:
            results = self._results.copy()
            if settled(list(results.values())) or now() > self._started + GIVE_UP:
                return results
            silent = [t for t in self._asked if t not in results and t not in self._errors]
            hopeless = all(track.member.stuck for track in silent)
            if hopeless and len(results) >= enough and all(t.member.stuck for t in self.reserve):
                return results
            if hopeless and self.reserve:
                reserve, self.reserve = self.reserve, ()
                self.ask(reserve)
            elif silent:
                Listen(self, STUCK / 5).run()
            else:
                return results

    def everything(self, enough: int = 0) -> dict[T, Any]:
        return self.until(lambda _: False, enough)

    def problems(self) -> str:
        return " ".join(
            str(self._errors.get(track) or f"{track.backend.alias.name!r} does not answer.")
            for track in self._asked
            if track not in self._results
        )

    def _advance(self, track: T, flow: Flow[Any], step: Step | None) -> Step | None:
        """Perform a step that is ready. Return the next one, or None once the answer is in."""
        try:
            try:
                result = step.run() if step else None
            except BaseException as error:
                return flow.throw(error)
            return flow.send(result)
        except StopIteration as end:
            track.answer = self._results[track] = end.value
        except (LockUnavailable, ImproperlyConfigured) as error:
            self._fail(track, error)
        return None

    def _continue_aside(
        self, track: T, flow: Flow[Any] | None = None, step: Step | None = None
    ) -> None:
        member, earlier = track.member, track.pending
        member.slow = True
        member.backlog[self] = now()

        def finish() -> None:
            if earlier:
                wait([earlier])
            began = now()
            try:
                if flow is None and began > self._started + GIVE_UP:
                    raise LockUnavailable(f"{track.backend.alias.name!r} is too far behind.")
                result = run(flow or self._question(track), step)
            except Exception as error:
                self._fail(track, error)
            else:
                member.slow = now() - began > INLINE
                member.failed_at, member.misconfigured = -math.inf, None
                track.answer = self._results[track] = result
            finally:
                del member.backlog[self]
                self.ring()

        track.pending = (member.finishers if flow else member.beginners).submit(finish)

    def _fail(self, track: T, error: Exception) -> None:
        member = track.member
        member.slow, member.failed_at = True, now()
        member.misconfigured = error if isinstance(error, ImproperlyConfigured) else None
        if self._on_failure:
            self._on_failure(track)
        track.answer = self._errors[track] = error
