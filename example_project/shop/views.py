from dataclasses import asdict
from http import HTTPStatus
from typing import Any
from uuid import uuid4

from django.conf import settings
from django.db import connection, transaction
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404, render
from django.urls import reverse
from django.views.decorators.csrf import ensure_csrf_cookie
from django.views.decorators.http import require_POST, require_safe
from kombu.exceptions import OperationalError

from django_dlock import LockUnavailable, distributed_lock, held_locks

from .models import Order, Product
from .stock import purchase, tally
from .tasks import restock

SHELF: dict[str, Any] = {"name": "Brass padlock", "supplied": 20, "stock": 20, "work_ms": 120}
DELIVERY = 10
RUSHES_KEPT = 20


@require_POST
@distributed_lock("stock:{product_id}")
def checkout(request: HttpRequest, product_id: int) -> HttpResponse:
    return _sell(product_id)


@require_POST
def unlocked_checkout(request: HttpRequest, product_id: int) -> HttpResponse:
    """The same view less one line. It oversells."""
    return _sell(product_id)


def _sell(product_id: int) -> HttpResponse:
    try:
        order = purchase(product_id)
    except Product.DoesNotExist:
        return JsonResponse({"detail": "No such product."}, status=HTTPStatus.NOT_FOUND)
    if order is None:
        return JsonResponse({"detail": "Sold out."}, status=HTTPStatus.GONE)
    return JsonResponse({"order": order.pk}, status=HTTPStatus.CREATED)


@require_POST
def order_restock(request: HttpRequest, product_id: int) -> HttpResponse:
    try:
        restock.delay(get_object_or_404(Product, pk=product_id).pk, DELIVERY)
    except OperationalError:
        return JsonResponse({"detail": "No broker."}, status=HTTPStatus.SERVICE_UNAVAILABLE)
    return JsonResponse({"units": DELIVERY}, status=HTTPStatus.ACCEPTED)


@require_POST
@distributed_lock("stock:{product_id}")
@transaction.atomic
def start_over(request: HttpRequest, product_id: int) -> HttpResponse:
    Order.objects.filter(product=product_id).delete()
    Product.objects.filter(pk=product_id).update(supplied=SHELF["supplied"], stock=SHELF["stock"])
    return JsonResponse({})


@require_POST
def open_rush(request: HttpRequest) -> HttpResponse:
    """Each rush has a full shelf of its own, so that nothing else shows in its result."""
    earlier = Product.objects.filter(slug__startswith="rush-").order_by("-pk")
    Product.objects.filter(pk__in=[each.pk for each in earlier[RUSHES_KEPT:]]).delete()
    shelf = SHELF | {"name": "Rush", "slug": f"rush-{uuid4().hex}"}
    pages = "status", "checkout", "unlocked_checkout"
    product = Product.objects.create(**shelf)
    return JsonResponse({page: reverse(page, args=[product.pk]) for page in pages})


@require_safe
@ensure_csrf_cookie
def storefront(request: HttpRequest) -> HttpResponse:
    product, _ = Product.objects.get_or_create(slug="padlock", defaults=SHELF)
    context = {
        "product": product,
        "delivery": DELIVERY,
        "rush": SHELF | {"buyers": 2 * SHELF["stock"]},
        "database": connection.display_name,
        "lock_store": "Redis" if hasattr(settings, "DLOCK") else "the database",
    }
    return render(request, "shop/storefront.html", context)


@require_safe
def status(request: HttpRequest, product_id: int) -> HttpResponse:
    """What the page polls. A real shop would leave the list of locks to the admin."""
    product = get_object_or_404(Product, pk=product_id)
    try:
        locks = [
            {"name": lock.name, "process": lock.holder.pid, "waiters": lock.waiters}
            for lock in held_locks()
        ]
    except LockUnavailable:
        locks = None
    return JsonResponse({**asdict(tally(product.pk)), "locks": locks})
