"""Every way to put a lock on a Django view. Each reports the locks that it runs inside."""

import asyncio
import functools

from django.utils.decorators import method_decorator
from django.views import View
from django.views.decorators.cache import never_cache
from django.views.decorators.csrf import csrf_exempt

from django_dlock import distributed_lock
from tests.integrations.views.support import report

lock = distributed_lock("item:{pk}")


def function(request, pk):
    return report()


async def coroutine(request, pk):
    await asyncio.sleep(0)
    return report()


class Plain(View):
    def get(self, request, pk):
        return report()

    post = get


class Async(View):
    async def get(self, request, pk):
        return await coroutine(request, pk)


class Callable:
    def __call__(self, request, pk):
        return report()


def subclass(base, **attributes):
    return type("Child", (base,), attributes)


def on(name, base, decorators=lock):
    return method_decorator(decorators, name=name)(subclass(base))


def own_dispatch(base):
    def dispatch(self, request, *args, **kwargs):
        return base.dispatch(self, request, *args, **kwargs)

    return dispatch


VIEWS = {
    "function": lock(function),
    "async function": lock(coroutine),
    "below decorators": never_cache(csrf_exempt(lock(function))),
    "above decorators": lock(never_cache(csrf_exempt(function))),
    "below another lock": distributed_lock("item:7", wait=0)(lock(function)),
    "partial": functools.partial(lock(function)),
    "callable object": lock(Callable()),
    "__call__": subclass(Callable, __call__=lock(Callable.__call__))(),
    "method_decorator on __call__": on("__call__", Callable)(),
    "as_view": lock(Plain.as_view()),
    "async as_view": lock(Async.as_view()),
    "class": lock(subclass(Plain)).as_view(),
    "async class": lock(subclass(Async)).as_view(),
    "subclass": subclass(lock(subclass(View)), get=Plain.get).as_view(),
    "async subclass": subclass(lock(subclass(View)), get=Async.get).as_view(),
    "locked subclass": lock(subclass(lock(subclass(Plain)))).as_view(),
    "method": subclass(View, get=lock(Plain.get)).as_view(),
    "async method": subclass(View, get=lock(Async.get)).as_view(),
    "method of another name": subclass(View, get=lock(Callable.__call__)).as_view(),
    "dispatch": subclass(Plain, dispatch=lock(own_dispatch(Plain))).as_view(),
    "async dispatch": subclass(Async, dispatch=lock(own_dispatch(Async))).as_view(),
    "method_decorator on get": on("get", Plain).as_view(),
    "method_decorator on async get": on("get", Async).as_view(),
    "method_decorator on dispatch": on("dispatch", Plain).as_view(),
    "method_decorator on async dispatch": on("dispatch", Async).as_view(),
    "method_decorator with a list": on("get", Plain, [never_cache, lock, csrf_exempt]).as_view(),
    "method_decorator with two locks": on("dispatch", Plain, [lock, lock]).as_view(),
}
