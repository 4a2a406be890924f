import subprocess
import sys

import pytest

import lab
from example_project.sale.worker import CeleryWorker
from lab.web import REPOSITORY

SEND_TASKS_AND_HOLD_THEIR_LOCK = """
import sys
from django_dlock import distributed_lock
from lab import wait_until
from example_project.shop.models import Product
from example_project.shop.tasks import restock

product = Product.objects.create(name="Padlock", supplied=0, stock=0, work_ms=20)
stock = lambda: Product.objects.get().stock
with distributed_lock(f"stock:{product.pk}"):
    for _ in range(3):
        restock.delay(product.pk, 10)
    print("sent", flush=True)
    sys.stdin.readline()
    print(stock(), flush=True)
wait_until(lambda: stock() == 30, "all three deliveries")
"""


@pytest.mark.parametrize("broker", ["filesystem", "redis"])
def test_restocking_waits_for_the_lock_and_loses_no_delivery(broker, manage, start, monkeypatch):
    if broker == "redis":
        redis = start(lab.Redis)
        monkeypatch.setenv("SHOP_BROKER", redis.url(0))
        monkeypatch.setenv("SHOP_LOCKS", redis.url(1))
    manage("migrate")
    shell = [sys.executable, REPOSITORY / "example_project/manage.py", "shell", "--no-imports"]
    with subprocess.Popen(
        [*shell, "--command", SEND_TASKS_AND_HOLD_THEIR_LOCK],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as holder:
        assert holder.stdout.readline() == "sent\n"
        worker = start(CeleryWorker)
        lab.wait_until(lambda: worker.output().count("] retry: ") >= 3, "tasks to be put off")
        stock_while_locked, _ = holder.communicate("\n")
    assert stock_while_locked == "0\n"
    assert holder.returncode == 0, worker.output()
