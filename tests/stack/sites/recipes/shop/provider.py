"""The world outside the shop. Each call reports to the test, and ends as the test decides."""

import json
import os

from django.conf import settings
from django.dispatch import receiver
from redis import Redis

from django_dlock.signals import lock_busy

board = Redis.from_url(settings.REDIS_URL, socket_timeout=None)


def outside_call(*_):
    board.rpush("begun", os.getpid())
    if board.blpop("verdicts")[1] == b"fail":
        raise ConnectionError("The provider is down.")
    return board.incr("done")


fulfil = charge = fetch_rates = synchronise = outside_call


def verified_event(request):
    return json.loads(request.POST["event"])


def poll_suppliers(fence):
    board.rpush("polls", json.dumps([os.getpid(), fence]))


@receiver(lock_busy)
def count_refusal(**_):
    board.incr("refused")
