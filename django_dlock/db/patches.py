"""Django has no hook for a rollback, or for the moment before a commit. So we wrap its methods."""

import functools
import operator
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from django.apps import apps
from django.conf import settings
from django.contrib.sessions.backends.base import SessionBase
from django.contrib.sessions.middleware import SessionMiddleware
from django.core.handlers.asgi import ASGIHandler
from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.base.creation import BaseDatabaseCreation
from django.db.backends.utils import CursorWrapper
from django.db.transaction import Atomic
from django.db.utils import ConnectionRouter
from django.http import HttpRequest

from django_dlock.backends.database.backend import close_all
from django_dlock.backends.database.sqlite import remove_lock_file
from django_dlock.core import transactions
from django_dlock.core.grant import Grant, drop_remainders
from django_dlock.core.lease import entered, guarding_grants, unguarded
from django_dlock.core.transactions import begun
from django_dlock.db import guard
from django_dlock.db.snapshots import note_session, track_user_model
from django_dlock.errors import LockLost
from django_dlock.history.recorder import recorder, write_now

#: The method of a request through which its session is saved. A lock can stand in for it.
SAVE_SESSION = "_dlock_save_session"

#: Done when the ASGI request that the running code serves has ended.
asgi_request: ContextVar[Future[None] | None] = ContextVar("dlock_asgi_request", default=None)

#: Django's own versions of the methods below, by name.
originals = SimpleNamespace()
replacements: dict[str, tuple[type, Callable[..., Any]]] = {}


def install() -> None:
    """Make every change to Django. It runs at import, and again once the models are loaded."""
    if not vars(originals):
        BaseDatabaseWrapper._dlock_transaction = None  # type: ignore[attr-defined]
        for name, (cls, method) in replacements.items():
            setattr(originals, name, getattr(cls, name))
            setattr(cls, name, functools.update_wrapper(method, getattr(cls, name)))
        setattr(HttpRequest, SAVE_SESSION, staticmethod(operator.call))
        SessionBase._session = property(_get_session)  # type: ignore[attr-defined]
    if apps.models_ready and apps.is_installed("django.contrib.auth"):
        track_user_model(apps.get_model(settings.AUTH_USER_MODEL))


def _replaces[Method: Callable[..., Any]](cls: type) -> Callable[[Method], Method]:
    def register(method: Method) -> Method:
        replacements[method.__name__] = cls, method
        return method

    return register


# Statements. These stand below Django's query log and execute wrappers.


@_replaces(CursorWrapper)
def _execute(self: Any, sql: Any, params: Any, *ignored_wrapper_args: Any) -> Any:
    if entered.get() and (grants := guarding_grants()):
        send = functools.partial(originals._execute, self, sql, params)
        return guard.execute(self, grants, send, sql, params, many=False)
    return originals._execute(self, sql, params)


@_replaces(CursorWrapper)
def _executemany(self: Any, sql: Any, param_list: Any, *ignored_wrapper_args: Any) -> Any:
    grants = guarding_grants()
    if grants and self.db.autocommit and isinstance(param_list, Iterator):
        param_list = list(param_list)  # Or the caller's code would run inside our transaction.
    send = functools.partial(originals._executemany, self, sql, param_list)
    return guard.execute(self, grants, send, sql, param_list, many=True) if grants else send()


@_replaces(CursorWrapper)
def callproc(self: Any, procname: str, params: Any = None, kparams: Any = None) -> Any:
    send = functools.partial(originals.callproc, self, procname, params, kparams)
    grants = guarding_grants()
    return guard.execute(self, grants, send, "CALL", params, many=False) if grants else send()


@_replaces(ConnectionRouter)
def db_for_read(self: Any, model: Any, **hints: Any) -> Any:
    if entered.get() and guarding_grants():
        try:
            return self.db_for_write(model, **hints)
        except Exception:  # The router keeps this model read-only.
            pass
    return originals.db_for_read(self, model, **hints)


# Transactions.


def _grants_at_commit(connection: Any) -> list[Grant]:
    """The locks that the caller is inside of, and those that it left during the transaction."""
    grants = guarding_grants() if entered.get() else []
    if transaction := connection._dlock_transaction:
        grants += transaction.guarding_grants()
    return grants


def _guarded_commit(connection: Any, grants: list[Grant], send: Callable[[], None]) -> None:
    connection.validate_thread_sharing()
    connection.validate_no_atomic_block()
    try:
        guard.commit(connection, grants, send)
    except LockLost:
        try:
            connection.rollback()
        except Error:
            connection.close()
        raise


@_replaces(BaseDatabaseWrapper)
def connect(self: Any) -> None:
    # Stopped half way, it would leave a connection without its isolation level.
    unguarded(originals.connect, self)


@_replaces(BaseDatabaseWrapper)
def set_autocommit(
    self: Any, autocommit: bool, force_begin_transaction_with_broken_autocommit: bool = False
) -> None:
    by_atomic, transaction = force_begin_transaction_with_broken_autocommit, self._dlock_transaction
    try:
        # There, this commits whatever is open.
        if autocommit and transaction and not transaction.over and self.vendor != "postgresql":
            _commit_before_autocommit(self)
        originals.set_autocommit(self, autocommit, by_atomic)
    finally:
        if transaction and (transaction.over or self.autocommit):
            transactions.end(self)
    if not autocommit and not self._dlock_transaction:
        transactions.begin(self, by_atomic)


def _commit_before_autocommit(connection: Any) -> None:
    if connection.connection and (grants := _grants_at_commit(connection)):
        try:
            _guarded_commit(connection, grants, connection.connection.commit)
        except LockLost:
            if connection.connection:
                originals.set_autocommit(connection, True)
            raise


@_replaces(BaseDatabaseWrapper)
def run_and_clear_commit_hooks(self: Any) -> None:
    if self.autocommit:
        transactions.end(self)  # First, because a callback may send a task that needs the lock.
    originals.run_and_clear_commit_hooks(self)


@_replaces(BaseDatabaseWrapper)
def commit(self: Any) -> None:
    if self.connection and (grants := _grants_at_commit(self)):
        _guarded_commit(self, grants, functools.partial(originals.commit, self))
    else:
        originals.commit(self)
    transactions.settle(self)


@_replaces(BaseDatabaseWrapper)
def rollback(self: Any) -> None:
    originals.rollback(self)
    transactions.settle(self)


@_replaces(BaseDatabaseWrapper)
def close(self: Any) -> None:
    try:
        originals.close(self)
    finally:
        if self.connection is None or self.closed_in_transaction:
            transactions.end(self)


@_replaces(BaseDatabaseWrapper)
def savepoint_commit(self: Any, sid: str) -> None:
    unguarded(originals.savepoint_commit, self, sid)


@_replaces(BaseDatabaseWrapper)
def savepoint_rollback(self: Any, sid: str) -> None:
    unguarded(originals.savepoint_rollback, self, sid)
    if transaction := self._dlock_transaction:
        transaction.rolled_back_to(sid)


@_replaces(Atomic)
def __exit__(self: Any, kind: Any, error: Any, traceback: Any) -> Any:  # noqa: N807
    # In a TestCase, the savepoint just above the test's own stands for the transaction.
    for transaction in begun.get():
        blocks = transaction.connection.atomic_blocks
        if len(blocks) > 1 and blocks[-1] is self and blocks[-2]._from_testcase:
            break
    else:
        return originals.__exit__(self, kind, error, traceback)
    try:
        if kind is None and not transaction.connection.needs_rollback:
            guard.time_left(_grants_at_commit(transaction.connection))
    except LockLost as loss:
        kind, error = LockLost, loss
        raise
    finally:
        try:
            originals.__exit__(self, kind, error, traceback)
        finally:
            transaction.let_go()
    return None


# Sessions, which load their data when it is first used.


@_replaces(SessionBase)
def _get_session(self: Any, no_load: bool = False) -> Any:
    if not hasattr(self, "_session_cache"):
        note_session(self, originals._get_session(self, no_load))
    return originals._get_session(self, no_load)


@_replaces(SessionBase)
async def _aget_session(self: Any, no_load: bool = False) -> Any:
    if not hasattr(self, "_session_cache"):
        note_session(self, await originals._aget_session(self, no_load))
    return await originals._aget_session(self, no_load)


@_replaces(SessionMiddleware)
def process_response(self: Any, request: Any, response: Any) -> Any:
    through = getattr(request, SAVE_SESSION, operator.call)
    return through(originals.process_response, self, request, response)


# Requests.


@_replaces(ASGIHandler)
async def __call__(self: Any, scope: Any, receive: Any, send: Any) -> None:  # noqa: N807
    served: Future[None] = Future()
    asgi_request.set(served)
    try:
        await originals.__call__(self, scope, receive, send)
    finally:
        asgi_request.set(None)
        served.set_result(None)


# Test databases. PostgreSQL neither drops nor clones one that anyone is connected to.


@_replaces(BaseDatabaseCreation)
def destroy_test_db(self: Any, *args: Any, **kwargs: Any) -> Any:
    recorder().stop()  # What it wrote from now on would go to the real database.
    _close_lock_store(self.connection)
    return originals.destroy_test_db(self, *args, **kwargs)


@_replaces(BaseDatabaseCreation)
def clone_test_db(self: Any, *args: Any, **kwargs: Any) -> Any:
    _close_lock_store(self.connection)
    return originals.clone_test_db(self, *args, **kwargs)


def _close_lock_store(connection: Any) -> None:
    drop_remainders()
    write_now()
    close_all()
    if connection.vendor == "sqlite":
        remove_lock_file(connection.settings_dict["NAME"])
