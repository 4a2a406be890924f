"""What happened in a run. Times are `time.monotonic()`, which all its processes share."""

import json
import math
import os
from dataclasses import dataclass, field


@dataclass
class Attempt:
    client: int
    name: str
    asked: float
    #: "held", "lost", "busy", "unavailable", "database error" or "killed".
    outcome: str = "killed"
    ended: float = math.inf
    fence: int = 0
    #: The time during which its lease said that the lock was its own.
    valid_from: float = math.inf
    valid_until: float = -math.inf


@dataclass
class Fault:
    kind: str
    began: float
    ended: float
    #: None for a server's fault, which concerns every client.
    client: int | None = None


@dataclass
class History:
    attempts: list[Attempt] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    #: For each name, how many increments committed and what they came to.
    tallies: dict[str, tuple[int, int]] = field(default_factory=dict)
    #: Records still stored at the end.
    leftovers: int = 0
    #: Tracebacks of anything but the three lock errors and a broken connection.
    crashes: list[str] = field(default_factory=list)


class Journal:
    """One thread's attempts. Each note is one write, so a kill loses none and tears none."""

    def __init__(self, path):
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def note(self, **facts):
        os.write(self._file, json.dumps(facts).encode() + b"\n")


def read_journal(path, history):
    for line in path.read_text().splitlines():
        facts = json.loads(line)
        if "crash" in facts:
            history.crashes.append(facts["crash"])
        elif "asked" in facts:
            history.attempts.append(Attempt(**facts))
        else:
            vars(history.attempts[-1]).update(facts)
