"""Running each kind of function inside its lock: plain, async, generator and async generator."""

import inspect
from collections.abc import AsyncGenerator, AsyncIterable, Callable
from functools import partial
from typing import Any

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.core.exceptions import SynchronousOnlyOperation
from django.db import transaction

from django_dlock.core.lease import Lease
from django_dlock.core.ownership import running_loop
from django_dlock.db.atomic import guard_transaction
from django_dlock.integrations import routines, views
from django_dlock.integrations.call import REFUSALS, Call, Locked
from django_dlock.integrations.requests import Serving
from django_dlock.integrations.results import extend
from django_dlock.runtime.flows import arun, run

#: Makes the wrapper, from the lock, the function and the `self` that is bound to it, if any.
Wrap = Callable[[Locked, Any, Any], Any]


def choose(function: Any) -> Wrap:
    for each in (function, type(function).__call__):
        if inspect.isasyncgenfunction(each):
            return wrap_async_generator
        if inspect.isgeneratorfunction(each):
            return wrap_generator
        if iscoroutinefunction(each):
            return wrap_coroutine
    if iscoroutinefunction(inspect.unwrap(function)):
        return wrap_disguised_coroutine
    return wrap_function


def wrap_function(locked: Locked, function: Any, bound: Any) -> Any:
    database, dispatches = locked.options.atomic, locked.name == "dispatch"

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = Call(locked, function, bound, args, kwargs)
        if dispatches and views.is_async_view(call.instance):
            return _run_async(call)  # Its dispatch() is sync, and returns a coroutine.
        try:
            names = call.names()
            lease = None if names is None else run(call.acquire(names))
        except REFUSALS as error:
            return call.refuse(error)
        if lease is None:
            return function(*args, **kwargs)
        # No variable holds the result, so a traceback cannot keep it, and its lock, alive.
        with lease, Serving(lease, call.request) as serving:
            if database:
                guard_transaction(lease, database)
            serving.read_again()
            if database:
                return extend(lease, _run_guarded(call, database), call.request)
            return extend(lease, function(*args, **kwargs), call.request)

    return wrapper


def _run_guarded(call: Call, database: str) -> Any:
    result = call.function(*call.args, **call.kwargs)
    if views.answers_an_exception(result):
        transaction.set_rollback(True, database)
    return result


def wrap_coroutine(locked: Locked, function: Any, bound: Any) -> Any:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        return await _run_async(Call(locked, function, bound, args, kwargs))

    return wrapper


def wrap_disguised_coroutine(locked: Locked, function: Any, bound: Any) -> Any:
    """A sync decorator over an async function. On an event loop it can only pass the call on."""
    blocking = wrap_function(locked, function, bound)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if running_loop():
            return _run_async(Call(locked, function, bound, args, kwargs))
        return blocking(*args, **kwargs)

    return wrapper


async def _run_async(call: Call) -> Any:
    if call.locked.options.atomic:
        raise TypeError(f"atomic needs a sync function or view, and {call.locked.source} is async.")
    try:
        lease = await _acquire_async(call)
    except REFUSALS as error:
        return await _settled(call.refuse(error))
    if lease is None:
        return await _settled(call.function(*call.args, **call.kwargs))
    async with lease:
        with Serving(lease, call.request) as serving:
            await serving.aread_again()
            body = partial(call.function, *call.args, **call.kwargs)
            return extend(lease, await _settled(body()), call.request)


async def _acquire_async(call: Call) -> Lease | None:
    try:
        names = call.names()
    except SynchronousOnlyOperation:  # The key reads the database, as request.user does.
        names = await sync_to_async(call.names)()
    return None if names is None else await arun(call.acquire(names))


async def _settled(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


def wrap_generator(locked: Locked, function: Any, bound: Any) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call, generator = Call(locked, function, bound, args, kwargs), function(*args, **kwargs)
        try:
            names = call.names()
            lease = None if names is None else run(call.acquire(names))
        except REFUSALS as error:
            return (yield from call.refuse(error) or ())
        return (yield from routines.iterate(lease, generator) if lease else generator)

    return wrapper


def wrap_async_generator(locked: Locked, function: Any, bound: Any) -> Any:
    async def begin(*args: Any, **kwargs: Any) -> tuple[Lease | None, AsyncGenerator[Any, Any]]:
        call, generator = Call(locked, function, bound, args, kwargs), function(*args, **kwargs)
        try:
            return await _acquire_async(call), generator
        except REFUSALS as error:
            return None, _items_of(await _settled(call.refuse(error)) or ())

    return routines.async_generator_function(begin)


async def _items_of(items: Any) -> AsyncGenerator[Any, Any]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item
