"""Threads that do blocking work for event loops and for a quorum.

This is no ThreadPoolExecutor, because an exception from a signal handler can leave that one's
locks held, and because it takes no work once the main thread has ended.
"""

import queue
import threading
from collections import deque
from collections.abc import Callable, Hashable
from contextvars import ContextVar

from django_dlock.runtime.mutex import Mutex
from django_dlock.runtime.process import spawn

IDLE_TIMEOUT = 10.0

#: Stands for our own upkeep, which no thread of the user's is waiting for.
BACKGROUND = 0
#: The thread on whose behalf one of our own threads is working.
on_behalf_of: ContextVar[int] = ContextVar("dlock_on_behalf_of")
#: Set on the threads that others wait for. A finaliser may release a lock on any thread.
never_blocks = ContextVar("dlock_never_blocks", default=False)

Job = Callable[[], object]


def caller() -> int:
    return on_behalf_of.get(threading.get_ident())


class Workers:
    """Jobs with one key run in order and one at a time, so a crowd on one key delays no other."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._mutex = Mutex(reentrant=True)
        self._threads = self._idle = 0
        #: For each key that has work, its jobs. The first is running, or its key is in `_ready`.
        self._jobs: dict[Hashable, deque[tuple[int, Job]]] = {}
        self._ready: queue.SimpleQueue[Hashable] = queue.SimpleQueue()

    def submit(self, key: Hashable, job: Job) -> None:
        """The job must not raise."""
        item = caller(), job
        with self._mutex:
            if key in self._jobs:
                self._jobs[key].append(item)
            else:
                # No call stands between these two, so no signal handler can run there.
                self._jobs[key] = deque([item])
                self._ready.put(key)
            if self._ready.qsize() > self._idle and self._threads < self._size:
                spawn("worker", self._work)
                self._threads, self._idle = self._threads + 1, self._idle + 1

    def _work(self) -> None:
        while True:
            try:
                self._run_next(self._ready.get(timeout=IDLE_TIMEOUT))
            except queue.Empty:
                with self._mutex:
                    if self._ready.empty():
                        self._threads, self._idle = self._threads - 1, self._idle - 1
                        return

    def _run_next(self, key: Hashable) -> None:
        with self._mutex:
            self._idle -= 1
            jobs = self._jobs[key]
        thread, job = jobs[0]
        on_behalf_of.set(thread)
        job()
        with self._mutex:
            self._idle += 1
            jobs.popleft()
            if jobs:
                self._ready.put(key)
            else:
                del self._jobs[key]
