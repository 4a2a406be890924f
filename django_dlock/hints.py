"""For type checkers: what a decorated function returns once `on_busy` can answer in its place."""

from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from typing import Any, Literal, Protocol, TypedDict, overload

from django.http.response import HttpResponse, HttpResponseBase

from django_dlock.core.lease import Lease
from django_dlock.core.options import Duration

type Async[T] = Coroutine[Any, Any, T]
type OnLost = Literal["raise", "log"] | Callable[[Lease], object]


class Terms(TypedDict, total=False):
    """The arguments of `distributed_lock` that leave a function's type as it is."""

    using: str
    wait: Duration | None
    ttl: Duration
    max_hold: Duration | None
    min_hold: Duration
    limit: int
    shared: bool
    atomic: bool | str
    on_lost: OnLost
    methods: Iterable[str] | None


class Answering[Answer, ViewAnswer](Protocol):
    """A function that returns a response is taken for a view."""

    @overload
    def __call__[Class: type](self, target: Class, /) -> Class: ...
    @overload
    def __call__[**P, Response: HttpResponseBase](
        self, target: Callable[P, Async[Response]], /
    ) -> Callable[P, Async[Response | ViewAnswer]]: ...
    @overload
    def __call__[**P, T](
        self, target: Callable[P, Async[T]], /
    ) -> Callable[P, Async[T | Answer]]: ...
    @overload
    def __call__[**P, Response: HttpResponseBase](
        self, target: Callable[P, Response], /
    ) -> Callable[P, Response | ViewAnswer]: ...
    @overload
    def __call__[**P, Items: Iterator[Any] | AsyncIterator[Any]](
        self, target: Callable[P, Items], /
    ) -> Callable[P, Items]: ...
    @overload
    def __call__[**P, T](self, target: Callable[P, T], /) -> Callable[P, T | Answer]: ...


type Skipping = Answering[None, HttpResponse]
