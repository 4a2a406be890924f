"""What we rely on in Django, asgiref and asyncio that they do not promise. Start here when a new
version breaks something."""

import asyncio
import contextvars
import dis
import inspect
import threading

import pytest
from asgiref.sync import SyncToAsync, async_to_sync, sync_to_async
from django import test
from django.contrib.auth.middleware import AuthenticationMiddleware
from django.contrib.sessions.backends.cache import SessionStore
from django.core.handlers.wsgi import WSGIHandler
from django.db import connection, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.http import HttpResponse, StreamingHttpResponse
from django.utils.decorators import method_decorator
from rest_framework.request import Request
from rest_framework.views import APIView

from django_dlock.core import transactions
from django_dlock.core.ownership import contexts_in, running_loop
from django_dlock.db import patches
from django_dlock.integrations.layers import bound_method
from django_dlock.integrations.requests import USER_ATTRIBUTES

PASS_THROUGH = ("destroy_test_db", "clone_test_db")
WRAPPED = vars(patches.originals)
OF_CONNECTIONS = {
    name for name, (cls, _) in patches.replacements.items() if cls is BaseDatabaseWrapper
}


@pytest.fixture
def calls(monkeypatch):
    """The names of the wrapped methods, in the order in which Django calls them."""
    names, ours = [], threading.current_thread()
    for name in (*OF_CONNECTIONS, "__exit__"):
        original = WRAPPED[name]

        def spy(*args, name=name, original=original):
            if threading.current_thread() is ours:  # An earlier test's release may still connect.
                names.append(name)
            return original(*args)

        monkeypatch.setitem(WRAPPED, name, spy)
    return names


@pytest.mark.parametrize("name", sorted(set(WRAPPED) - {"__exit__", *PASS_THROUGH}))
def test_each_wrapper_takes_the_arguments_of_djangos_method(name):
    wrapper = getattr(patches, name)
    ours = inspect.signature(wrapper, follow_wrapped=False).parameters
    assert list(ours) == list(inspect.signature(WRAPPED[name]).parameters)


def test_no_vendor_goes_round_the_wrappers(database):
    overridden = {
        name
        for cls in type(database).__mro__[: type(database).__mro__.index(BaseDatabaseWrapper)]
        for name in OF_CONNECTIONS & set(vars(cls))
    }
    assert overridden <= {"close"}  # SQLite's calls the base, unless the database is in memory.


def test_atomic_commits_and_then_turns_autocommit_on_which_runs_the_hooks(database, calls):
    with transaction.atomic():
        assert database._dlock_transaction.by_atomic
    assert calls == [
        *("set_autocommit", "__exit__", "commit"),
        *("set_autocommit", "run_and_clear_commit_hooks"),
    ]
    assert transactions.begun.get() == ()


@pytest.mark.parametrize("logged", [False, True])
def test_every_statement_passes_a_wrapper(database, monkeypatch, logged):
    monkeypatch.setattr(database, "force_debug_cursor", logged)
    monkeypatch.setattr(database.ops, "last_executed_query", lambda *args: "")
    with database.cursor() as cursor, monkeypatch.context() as patch:
        for name in ("_execute", "_executemany", "callproc"):
            patch.setitem(WRAPPED, name, lambda *args: 1 / 0)
        for send in (cursor.execute, cursor.executemany, cursor.callproc):
            with pytest.raises(ZeroDivisionError):
                send("SELECT 1", [])


def test_a_connection_lists_its_blocks_and_savepoints_and_notes_a_close(sqlite):
    outer, inner = transaction.atomic(), transaction.atomic()
    with outer, inner:
        assert (sqlite.atomic_blocks, len(sqlite.savepoint_ids)) == ([outer, inner], 1)
        assert not inner._from_testcase
        sqlite.close()
        assert sqlite.closed_in_transaction
        assert sqlite.needs_rollback


def test_a_test_case_marks_its_own_transaction(sqlite):
    blocks = test.TestCase._enter_atomics()
    try:
        assert connection.atomic_blocks[-1]._from_testcase
    finally:
        test.TestCase._rollback_atomics(blocks)


def test_a_session_keeps_its_key_and_its_loaded_data():
    session = SessionStore("a-session-key")
    assert not hasattr(session, "_session_cache")
    session._session_key, session._session_cache = "another-key", {"cart": 1}
    assert (session.session_key, session["cart"]) == ("another-key", 1)


def test_a_request_keeps_its_loaded_user(rf):
    request = rf.get("/")
    request.session = SessionStore()
    AuthenticationMiddleware(HttpResponse).process_request(request)
    assert request.user.is_anonymous
    assert request.user._wrapped is request._cached_user
    async_to_sync(request.auser)()
    assert {name for name in vars(request) if name.endswith("user")} == {"auser", *USER_ATTRIBUTES}


def test_a_response_reads_its_iterator_and_runs_its_closers():
    response, closed = StreamingHttpResponse(["old"]), []
    response._iterator = iter(["new"])
    response._resource_closers.append(lambda: closed.append(True))
    assert list(response) == [b"new"]
    response.close()
    assert closed == [True]


def test_the_response_that_is_sent_closes_the_request(rf):
    request, closed = rf.get("/nowhere"), []
    request.close = lambda: closed.append(True)
    WSGIHandler().get_response(request).close()
    assert closed == [True]


def test_method_decorator_tries_a_dummy_and_then_passes_a_partial_of_the_bound_method():
    given = []

    class Shelf:
        @method_decorator(lambda function: given.append(function) or function)
        def count(self):
            pass

    shelf = Shelf()
    shelf.count()
    assert given[0].__module__ == "django.utils.decorators"
    assert bound_method(given[1]).__self__ is shelf


def test_drf_keeps_djangos_request_and_looks_the_handler_up_after_initial(rf):
    class Api(APIView):
        def initial(self, request):
            self.get = lambda request: HttpResponse("late")

    request = rf.get("/")
    assert Request(request)._request is request
    assert Api.as_view()(request).content == b"late"


def test_asyncio_names_the_running_loop_without_raising():
    async def main():
        assert running_loop() is asyncio.get_running_loop()

    asyncio.run(main())
    assert running_loop() is None


def test_sync_to_async_names_the_task_that_awaits_it():
    async def main():
        caller = await sync_to_async(lambda: SyncToAsync.threadlocal.current_task)()
        assert caller is asyncio.current_task()

    asyncio.run(main())


@pytest.mark.parametrize("in_a_thread", [asyncio.to_thread, lambda work: sync_to_async(work)()])
def test_the_frame_that_awaits_a_thread_has_that_threads_context(in_a_thread):
    mark, seen = contextvars.ContextVar("mark"), threading.Event()

    async def main():
        call = in_a_thread(lambda: mark.set(seen.wait(20)))
        task = asyncio.create_task(call)
        await asyncio.sleep(0)
        [context] = contexts_in([call.cr_frame])
        seen.set()
        await task
        assert context[mark]

    asyncio.run(main())


def test_a_with_statement_looks_its_exit_up_before_it_enters():
    events = []

    class Lookup:
        def __get__(self, *_):
            events.append("looked up")
            return lambda *_: events.append("left")

    class Block:
        __exit__ = Lookup()

        def __enter__(self):
            events.append("entered")

    with Block():
        pass
    assert events == ["looked up", "entered", "left"]


def test_a_decorator_is_compiled_as_a_call_with_no_arguments():
    def calls(source):
        return [each.arg for each in dis.get_instructions(source) if each.opname == "CALL"]

    assert (calls("@lock\ndef f(): pass"), calls("lock(f)")) == ([0], [1])
