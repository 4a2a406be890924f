from contextlib import ExitStack

from customers.models import Tenant
from django.conf import settings
from django.db.models import F
from shop.models import Product
from tenant_schemas_celery.app import CeleryApp

from django_dlock import distributed_lock
from django_dlock.celery import UniqueTask
from django_dlock.parking.listing import list_parked
from lab import wait_until

app = CeleryApp("tenants", broker=settings.BROKER)


def add(units):
    Product.objects.update(stock=F("stock") + units)


locked = app.task(base=UniqueTask, name="locked")(distributed_lock("stock")(add))
debounced = app.task(base=UniqueTask, name="debounced", debounce=0.1)(add)


def work():
    app.worker_main(["worker", "--concurrency=2", "--without-mingle", "--without-gossip"])


def restock_everywhere(names):
    """Return each tenant's stock once its two tasks have run."""
    tenants, before, stock = Tenant.objects.filter(schema_name__in=names), {}, {}
    with ExitStack() as held:
        for tenant in tenants:
            with tenant:
                before[tenant] = Product.objects.get().stock
                held.enter_context(distributed_lock("stock"))
                locked.delay(1)
                debounced.delay(10)
        wait_until(lambda: len(list_parked()) == len(names), "the tasks to be parked")
    for tenant in tenants:
        with tenant:
            restocked = Product.objects.filter(stock__gt=before[tenant] + 10)
            stock[tenant.schema_name] = wait_until(restocked.first, "both tasks").stock
    return stock
