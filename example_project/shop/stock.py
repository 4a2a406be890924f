"""The shop's business: read the stock, work, write it back. Only safe under a lock."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from django.db import transaction

from .models import Order, Product


def call_payment_provider(product: Product) -> None:
    time.sleep(product.work_ms / 1000)


def purchase(
    product_id: int, work: Callable[[Product], None] = call_payment_provider
) -> Order | None:
    """Sell one unit, or return None if none is left."""
    product = Product.objects.get(pk=product_id)
    if product.stock == 0:
        return None
    work(product)
    product.stock -= 1
    with transaction.atomic():
        product.save(update_fields=["stock"])
        return Order.objects.create(product=product, process=os.getpid())


def receive_delivery(product_id: int, units: int) -> None:
    product = Product.objects.get(pk=product_id)
    call_payment_provider(product)
    product.supplied += units
    product.stock += units
    product.save(update_fields=["supplied", "stock"])


@dataclass(frozen=True)
class Tally:
    supplied: int
    stock: int
    sold: int
    oversold: int


def tally(product_id: int) -> Tally:
    """Count the orders. The product's own stock figure is the thing that a race corrupts."""
    product = Product.objects.get(pk=product_id)
    sold = product.orders.count()
    return Tally(product.supplied, product.stock, sold, max(0, sold - product.supplied))
