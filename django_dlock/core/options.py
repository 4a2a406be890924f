"""The arguments of a lock, checked where they are written."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from http import HTTPMethod
from typing import Any

from asgiref.sync import iscoroutinefunction

from django_dlock.backends.rules import UNLIMITED

Duration = float | timedelta
OnBusy = str | Callable[..., Any] | None

SHORTEST_TTL = 0.01
LONGEST_DURATION = 366 * 86400
MOST_HOLDERS = 1000


class _Default:
    def __repr__(self) -> str:
        return "<default>"


#: For `wait`, where None has a meaning of its own.
DEFAULT: Any = _Default()


@dataclass(frozen=True, slots=True)
class Options:
    using: str
    #: None where the caller or the alias decides; infinite to wait for ever.
    wait: float | None
    ttl: float | None
    max_hold: float
    min_hold: float
    limit: int
    shared: bool
    #: The database of the guarded transaction.
    atomic: str | None
    on_busy: OnBusy
    raises_if_lost: bool
    #: The function that is told of a loss.
    on_lost: Callable[..., object] | None
    methods: frozenset[str] | None


def seconds(argument: str, value: object, least: float = 0) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        raise TypeError(f"{argument} must be a number of seconds or a timedelta, not {value!r}.")
    if not least <= float(value) <= LONGEST_DURATION:
        raise ValueError(f"{argument} must be from {least} seconds to a year, not {value!r}.")
    return float(value)


def waiting_time(argument: str, value: object) -> float:
    return math.inf if value in (None, math.inf) else seconds(argument, value)


@functools.lru_cache(maxsize=256, typed=True)
def check_options(
    using: object,
    wait: object,
    ttl: object,
    max_hold: object,
    min_hold: object,
    limit: object,
    shared: object,
    atomic: object,
    on_busy: Any,
    on_lost: Any,
    methods: object,
) -> Options:
    if not isinstance(using, str):
        raise TypeError(f"using must be the name of a DLOCK alias, not {using!r}.")
    if isinstance(limit, bool) or not isinstance(limit, int):
        raise TypeError(f"limit must be a whole number, not {limit!r}.")
    if not 1 <= limit <= MOST_HOLDERS:
        raise ValueError(f"limit must be from 1 to {MOST_HOLDERS}, not {limit}.")
    if not isinstance(shared, bool):
        raise TypeError(f"shared must be True or False, not {shared!r}.")
    if not isinstance(atomic, bool | str) or atomic == "":
        raise TypeError(f"atomic must be True, False or a database alias, not {atomic!r}.")
    if not callable(on_busy) and on_busy not in (None, "raise", "skip", "retry"):
        raise ValueError(
            f'on_busy must be "raise", "skip", "retry" or a function, not {on_busy!r}.'
        )
    if iscoroutinefunction(on_lost) or not (callable(on_lost) or on_lost in ("raise", "log")):
        raise ValueError(f'on_lost must be "raise", "log" or a plain function, not {on_lost!r}.')
    if atomic and (shared or limit > 1):
        raise ValueError("atomic guards one holder at a time: it cannot go with limit or shared.")
    if atomic and on_lost == "log":
        raise ValueError('atomic rolls back a lost holder: it cannot go with on_lost="log".')
    options = Options(
        using=using,
        wait=None if wait is DEFAULT else waiting_time("wait", wait),
        ttl=None if ttl is DEFAULT else seconds("ttl", ttl, SHORTEST_TTL),
        max_hold=math.inf if max_hold is None else seconds("max_hold", max_hold, SHORTEST_TTL),
        min_hold=seconds("min_hold", min_hold),
        limit=UNLIMITED if shared and limit == 1 else limit,
        shared=shared,
        atomic="default" if atomic is True else atomic or None,
        on_busy=on_busy,
        raises_if_lost=on_lost != "log",
        on_lost=on_lost if callable(on_lost) else None,
        methods=None if methods is None else _methods(methods),
    )
    if options.min_hold > options.max_hold:
        raise ValueError("min_hold cannot be longer than max_hold.")
    return options


def _methods(methods: object) -> frozenset[str]:
    listed = methods.replace(",", " ").split() if isinstance(methods, str) else methods
    if not isinstance(listed, Iterable):
        raise TypeError(f'methods must be a list such as ["POST"], not {methods!r}.')
    names = frozenset(str(method).strip().upper() for method in listed)
    if not names or not names <= {*HTTPMethod, "QUERY"}:
        raise ValueError(f'methods must be HTTP methods such as ["POST"], not {methods!r}.')
    # Django answers HEAD by running the handler of GET.
    return names | {"HEAD"} if "GET" in names else names
