"""A small project for real servers to run: its URLconf and its WSGI and ASGI applications."""

import asyncio
import os
import signal
import time
import uuid
from pathlib import Path

import django
from asgiref.sync import sync_to_async
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.db.transaction import non_atomic_requests
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path

from django_dlock import distributed_lock
from django_dlock.core import transactions
from django_dlock.core.lease import Lease
from django_dlock.db import atomic, patches

django.setup()

from tests.app.models import Account, Event  # noqa: E402

#: Long enough for a sale on a loaded machine.
PATIENT = 60


def sell(between_read_and_write=lambda: None):
    stock = Account.objects.get()
    if stock.balance <= 0:
        return HttpResponse(status=410)
    between_read_and_write()
    Account.objects.update(balance=stock.balance - 1)
    Event.objects.create(label=uuid.uuid4().hex)
    return HttpResponse(status=201)


def buy(request):
    with distributed_lock("stock", wait=PATIENT):
        response = sell()
    time.sleep(0.005)
    return response


# Its buyers keep coming back, so that one of them finds the store empty while another sells.
@distributed_lock("stock", atomic=True, wait=0.03)
def buy_guarded(request):
    return sell(lambda: time.sleep(0.04))


@non_atomic_requests
def buy_guarded_alone(request):
    return buy_guarded(request)


def freeze(request):
    """Once. A holder that a busy machine has stalled past its lease too early still gets here."""
    note = Path(request.GET["note"])
    if not note.exists():
        note.write_text(str(os.getpid()))
        signal.raise_signal(signal.SIGSTOP)


@non_atomic_requests
@distributed_lock("stock", ttl=1)
def freeze_before_write(request):
    try:
        return sell(lambda: freeze(request))
    finally:
        freeze(request)


def freeze_before_commit(request):
    try:
        with distributed_lock("stock", ttl=1):
            return sell()
    finally:
        freeze(request)


@non_atomic_requests
@distributed_lock("export")
def export(request):
    def rows():
        while True:
            yield "row\n"
            time.sleep(0.01)

    async def async_rows():
        while True:
            yield "row\n"
            await asyncio.sleep(0.01)

    return StreamingHttpResponse(async_rows() if hasattr(request, "scope") else rows())


def wait_for_the_note(request):
    Path(request.GET["note"] + ".began").touch()
    while not Path(request.GET["note"]).exists():
        time.sleep(0.01)


@non_atomic_requests
@distributed_lock("export")
async def slow(request):
    try:
        await sync_to_async(wait_for_the_note)(request)
    except asyncio.CancelledError:
        Path(request.GET["note"] + ".cancelled").touch()  # noqa: ASYNC240
        raise
    return HttpResponse()


urlpatterns = [
    path(view.__name__, view)
    for view in (
        *(buy, buy_guarded, buy_guarded_alone),
        *(freeze_before_write, freeze_before_commit, export, slow),
    )
]

# For the tests which show that the others can fail.
match os.environ.get("SHOP_WITHOUT"):
    case "outliving":
        Lease.outlive_transactions = lambda lease: None
    case "sql guard":
        patches.guarding_grants = list
        transactions.Transaction.guarding_grants = lambda transaction: []
    case "claims":
        atomic._stake = lambda connection, staked: None
        atomic._delete = lambda connection, staked: len(staked)

wsgi, asgi = WSGIHandler(), ASGIHandler()
