"""What a process knows about its holders, in a store that may forget them."""

from dataclasses import dataclass
from math import inf

from django_dlock.runtime.process import now


@dataclass(slots=True)
class Mark:
    """One reading of a store's mark: any value that changes when the store forgets."""

    value: object
    #: On our clock: after it was first read, and before it was last read.
    since: float
    seen: float


@dataclass(eq=False)
class Watch:
    """One place for a mark. It is looked at for as long as a holder refers to this."""

    #: One of the names that are kept there.
    name: str
    mark: Mark | None = None
    answers: bool = True


@dataclass(slots=True, eq=False)
class Proof:
    """What the store has last said about one of this process's holders."""

    #: From before the request that confirmed the holder, and the server's state at the time.
    confirmed: float = -inf
    run_id: str = ""
    flushes: int = 0
    #: The mark of that time. While it stays, the holder has not been forgotten.
    mark: Mark | None = None
    watch: Watch | None = None

    @property
    def heard(self) -> float:
        mark = self.mark
        return max(self.confirmed, mark.seen) if mark else self.confirmed


#: In place of the proof of a holder that has been released or passed on. It proves nothing.
LEFT = Proof()


class Pulse:
    """Tells whether this process has stood still for longer than `stall`, as a frozen one does."""

    def __init__(self, stall: float) -> None:
        self._stall = stall
        self._last_beat, self._steady_since = now(), -inf

    def beat(self) -> None:
        self._steady_since = self.steady_since()
        self._last_beat = now()

    def steady_since(self) -> float:
        return now() if now() > self._last_beat + self._stall else self._steady_since
