"""Asking several members at once, without waiting for the slow ones."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from django_dlock.backends.quorum.member import STUCK, Member, Vote
from django_dlock.backends.server import TIMEOUT
from django_dlock.runtime.events import Event, Wait
from django_dlock.runtime.process import now

GIVE_UP = 2 * TIMEOUT


class Poll[T: (Member, Vote)]:
    """One question for several members, or for their votes on one bid."""

    def __init__(
        self,
        name: str,
        asked: Iterable[T],
        question: Callable[[T], Any],
        on_failure: Callable[[T], None] | None = None,
    ) -> None:
        self._give_up = now() + GIVE_UP
        self._event = Event()
        self._on_failure: Callable[[T], None] | None = on_failure
        self._outcomes: dict[T, Any] = {}
        self._members: dict[T, Member] = {}
        for each in asked:
            self._members[each] = member = each.member if isinstance(each, Vote) else each
            member.ask(name, partial(question, each), partial(self._note, each))

    def until(self, settled: Callable[[list[Any]], bool], enough: int) -> dict[T, Any]:
        """Wait until the answers are `settled`, or `enough` are in and the rest are stuck."""
        while True:
            outcomes = self._outcomes.copy()
            answers = {k: v for k, v in outcomes.items() if not isinstance(v, Exception)}
            silent = [member for each, member in self._members.items() if each not in outcomes]
            if not silent or settled(list(answers.values())) or now() > self._give_up:
                return answers
            if len(answers) >= enough and all(member.stuck for member in silent):
                return answers
            Wait(self._event, STUCK / 5).run()

    def everything(self, enough: int = 0) -> dict[T, Any]:
        return self.until(lambda _: False, enough)

    def problems(self) -> str:
        outcomes = [
            self._outcomes.get(
                each, TimeoutError(f"{member.backend.alias.name!r} does not answer.")
            )
            for each, member in self._members.items()
        ]
        return " ".join(str(outcome) for outcome in outcomes if isinstance(outcome, Exception))

    def _note(self, each: T, outcome: object) -> None:
        if self._on_failure and isinstance(outcome, Exception):
            self._on_failure(each)
        self._outcomes[each] = outcome
        self._event.set()
