"""Other processes and threads for a test to race, freeze and kill."""

import json
import multiprocessing
import os
import signal
import traceback
from concurrent.futures import Future
from threading import Thread

from coverage import Coverage

PATIENCE = 60

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["django.contrib.admin", "django.test", "psycopg", "pymysql", "pytest", "redis", "django_dlock"]
)
Barrier, Value = _context.Barrier, _context.Value


def environment(**overrides):
    """Variables that give another process this one's databases and lock stores."""
    from django.conf import settings
    from django.db import connections

    current = {"DATABASES": connections.settings, "CACHES": settings.CACHES}
    current["DLOCK"] = getattr(settings, "DLOCK", None)
    return {
        "DJANGO_SETTINGS_MODULE": "tests.settings",
        "DLOCK_TEST_SETTINGS": json.dumps({**current, **overrides}),
    }


class Child:
    """Runs `function(pipe, *args)`, which has to be at the top of a module, in a new process."""

    def __init__(self, function, *args, **settings):
        self._pipe, theirs = _context.Pipe()
        where = function.__module__, function.__name__
        self._process = _context.Process(
            target=_main, args=(environment(**settings), where, theirs, args), daemon=True
        )
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def send(self, message=None):
        self._pipe.send(message)

    def receive(self):
        """The next thing that it sends. The last is what it returns."""
        assert self._pipe.poll(PATIENCE), "The child process says nothing."
        message = self._pipe.recv()
        assert not isinstance(message, _Crash), message
        return message

    def freeze(self):
        os.kill(self.pid, signal.SIGSTOP)

    def thaw(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.join()

    def close(self):
        self._pipe.close()
        self._process.join(0.2)  # Time to write its coverage.
        self.kill()


class _Crash(str):
    __slots__ = ()


def _main(variables, where, pipe, args):
    import importlib

    import django

    os.environ.update(variables)
    try:
        django.setup()
        pipe.send(getattr(importlib.import_module(where[0]), where[1])(pipe, *args))
    except EOFError, BrokenPipeError:
        pass
    except BaseException:
        pipe.send(_Crash(traceback.format_exc()))


def stop_measuring_coverage():
    """For a child whose signal handlers raise, which can leave coverage's own mutex locked."""
    if measurement := Coverage.current():
        measurement.stop()


def in_thread(function, *args):
    """Start a thread, which is a stranger to every lock, and return the future of its result."""
    from django.db import connections

    future = Future()

    def main():
        try:
            try:
                result = function(*args)
            finally:
                connections.close_all()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    Thread(target=main, daemon=True).start()
    return future
