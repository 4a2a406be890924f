from dataclasses import asdict
from http import HTTPStatus

from django.conf import settings
from django.db import connection, transaction
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404, render
from django.views.decorators.http import require_POST, require_safe

from django_dlock import distributed_lock, held_locks

from .models import Order, Product
from .stock import purchase, tally
from .tasks import restock

SHELF = {"name": "Brass padlock", "supplied": 40, "stock": 40, "work_ms": 120}
DELIVERY = 10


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
    restock.delay(get_object_or_404(Product, pk=product_id).pk, DELIVERY)
    return JsonResponse({"units": DELIVERY}, status=HTTPStatus.ACCEPTED)


@require_POST
@distributed_lock("stock:{product_id}")
@transaction.atomic
def start_over(request: HttpRequest, product_id: int) -> HttpResponse:
    Order.objects.filter(product=product_id).delete()
    Product.objects.filter(pk=product_id).update(supplied=SHELF["supplied"], stock=SHELF["stock"])
    return JsonResponse({})


@require_safe
def storefront(request: HttpRequest) -> HttpResponse:
    with distributed_lock("shelf"):  # Two first visitors must not each create the product.
        product, _ = Product.objects.get_or_create(name=SHELF["name"], defaults=SHELF)
    context = {
        "product": product,
        "delivery": DELIVERY,
        "database": connection.display_name,
        "lock_store": "Redis" if hasattr(settings, "DLOCK") else "the database",
    }
    return render(request, "shop/storefront.html", context)


@require_safe
def status(request: HttpRequest, product_id: int) -> HttpResponse:
    """What the page polls. A real shop would leave the list of locks to the admin."""
    product = get_object_or_404(Product, pk=product_id)
    locks = [
        {"name": lock.name, "process": lock.holder.pid, "waiters": lock.waiters}
        for lock in held_locks()
    ]
    return JsonResponse({**asdict(tally(product.pk)), "locks": locks})
