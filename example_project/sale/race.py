"""A crowd of buyers, each making one purchase over HTTP."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException

from django.urls import reverse
from django.utils.crypto import get_random_string

from example_project.shop.models import Product
from example_project.shop.stock import tally
from lab import WebServer


@dataclass(frozen=True)
class Visit:
    status: int | None  # None: the connection failed.
    began: float
    ended: float


@dataclass(frozen=True)
class RaceResult:
    stock: int
    sold: int
    oversold: int
    sales_per_second: float
    median_wait: float
    p99_wait: float
    worst_wait: float
    busy: int
    errors: int


def post(server: WebServer, path: str) -> Visit:
    token = get_random_string(32)  # CSRF asks only that the cookie and the header agree.
    headers = {"Cookie": f"csrftoken={token}", "X-CSRFToken": token}
    began = time.monotonic()
    try:
        with closing(HTTPConnection(server.host, server.port, timeout=60)) as connection:
            connection.request("POST", path, headers=headers)
            response = connection.getresponse()
            response.read()
    except OSError, HTTPException:
        return Visit(None, began, time.monotonic())
    return Visit(response.status, began, time.monotonic())


def race(server: WebServer, view: str, product: Product, buyers: int, at_once: int) -> RaceResult:
    path = reverse(view, args=[product.pk])
    with ThreadPoolExecutor(at_once) as crowd:
        visits = list(crowd.map(lambda _: post(server, path), range(buyers)))

    counted = tally(product.pk)
    opened = min(visit.began for visit in visits)
    sales = [visit.ended for visit in visits if visit.status == HTTPStatus.CREATED]
    waits = sorted(visit.ended - visit.began for visit in visits)
    expected = {HTTPStatus.CREATED, HTTPStatus.GONE, HTTPStatus.CONFLICT}
    return RaceResult(
        stock=counted.supplied,
        sold=counted.sold,
        oversold=counted.oversold,
        sales_per_second=counted.sold / (max(sales) - opened) if sales else 0,
        median_wait=statistics.median(waits),
        p99_wait=waits[len(waits) * 99 // 100],
        worst_wait=waits[-1],
        busy=sum(visit.status == HTTPStatus.CONFLICT for visit in visits),
        errors=sum(visit.status not in expected for visit in visits),
    )
