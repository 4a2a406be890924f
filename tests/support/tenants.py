"""Tenants that a context variable selects."""

from contextlib import contextmanager
from contextvars import ContextVar

_current = ContextVar("tenant", default="")
SCOPE = "tests.support.tenants.current"


def current():
    return _current.get()


@contextmanager
def tenant(name):
    token = _current.set(name)
    try:
        yield
    finally:
        _current.reset(token)


def add_scope(settings, scope=SCOPE):
    settings.DLOCK = {**settings.DLOCK, "default": {**settings.DLOCK["default"], "SCOPE": scope}}
