"""For type checkers: what a decorated function returns once `on_busy` can answer in its place."""

from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from typing import Any, Literal, ParamSpec, Protocol, TypedDict, TypeVar, overload

from django.http.response import HttpResponse, HttpResponseBase

from django_dlock.core.lease import Lease
from django_dlock.core.options import Duration

P = ParamSpec("P")
T = TypeVar("T")
Class = TypeVar("Class", bound=type)
Response = TypeVar("Response", bound=HttpResponseBase)
Items = TypeVar("Items", bound=Iterator[Any] | AsyncIterator[Any])
Answer_co = TypeVar("Answer_co", covariant=True)
ViewAnswer_co = TypeVar("ViewAnswer_co", covariant=True)

Async = Coroutine[Any, Any, T]
OnLost = Literal["raise", "log"] | Callable[[Lease], object]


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


class Answering(Protocol[Answer_co, ViewAnswer_co]):
    """A function that returns a response is taken for a view."""

    @overload
    def __call__(self, target: Class, /) -> Class: ...
    @overload
    def __call__(
        self, target: Callable[P, Async[Response]], /
    ) -> Callable[P, Async[Response | ViewAnswer_co]]: ...
    @overload
    def __call__(self, target: Callable[P, Async[T]], /) -> Callable[P, Async[T | Answer_co]]: ...
    @overload
    def __call__(
        self, target: Callable[P, Response], /
    ) -> Callable[P, Response | ViewAnswer_co]: ...
    @overload
    def __call__(self, target: Callable[P, Items], /) -> Callable[P, Items]: ...
    @overload
    def __call__(self, target: Callable[P, T], /) -> Callable[P, T | Answer_co]: ...


Skipping = Answering[None, HttpResponse]
