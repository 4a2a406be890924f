from django.http import JsonResponse
from django.urls import path
from shop import orders, rates, webhooks
from shop.models import Customer, Order


def books(request):
    customer, _ = Customer.objects.get_or_create(pk=1)
    return JsonResponse({"credit": customer.credit, "orders": Order.objects.count()})


urlpatterns = [
    path("webhook", webhooks.payment_received),
    path("order", orders.place_order),
    path("order/<int:pk>", lambda request, pk: JsonResponse({"order": pk}), name="order"),
    path("rates", lambda request: JsonResponse({"rates": rates.exchange_rates()})),
    path("books", books),
]
