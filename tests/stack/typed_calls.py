"""For mypy. It reports an ignore that is not needed, so each one here has to be an error."""

from collections.abc import Iterator
from typing import assert_type

from django.http import HttpRequest, HttpResponse, JsonResponse

from django_dlock import Lease, distributed_lock


def count(year: int) -> int:
    return year


async def count_async(year: int) -> int:
    return year


def years() -> Iterator[int]:
    yield 2030


def view(request: HttpRequest) -> JsonResponse:
    return JsonResponse({})


def excuse(error: Exception, year: int) -> str:
    return "busy"


def stop(lease: Lease) -> None: ...


async def main(request: HttpRequest) -> None:
    skipping = distributed_lock("a", on_busy="skip")
    assert_type(distributed_lock("a")(count)(1), int)
    assert_type(distributed_lock("a", on_busy="raise", on_lost=stop)(count)(1), int)
    assert_type(skipping(count)(1), int | None)
    assert_type(await skipping(count_async)(1), int | None)
    assert_type(skipping(years)(), Iterator[int])
    assert_type(distributed_lock("a", on_busy=excuse)(count)(1), int | str)
    response: HttpResponse = skipping(view)(request)
    response.close()
    async with distributed_lock("a") as lease:
        assert_type(lease, Lease)

    distributed_lock("a", on_busy="skipp")  # type: ignore[call-overload]
    distributed_lock("a", on_lost="ignore")  # type: ignore[call-overload]
    distributed_lock("a", wiat=1)  # type: ignore[call-overload]
    skipping(count)("one")  # type: ignore[arg-type]
