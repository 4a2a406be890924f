from django.contrib.auth.models import User
from django.test import Client
from oscar.core.loading import get_model

StockRecord = get_model("partner", "StockRecord")


def open_shop(units, buyers):
    """Return the cookies of buyers who each have a unit in their basket."""
    kind = get_model("catalogue", "ProductClass").objects.create(name="a", requires_shipping=False)
    product = get_model("catalogue", "Product").objects.create(title="Ticket", product_class=kind)
    partner = get_model("partner", "Partner").objects.create(name="Venue")
    StockRecord.objects.create(product=product, partner=partner, price=5, num_in_stock=units)
    cookies = []
    for number in range(buyers):
        client = Client()
        client.force_login(User.objects.create_user(f"buyer{number}", f"{number}@example.com"))
        client.post(f"/basket/add/{product.pk}/", {"quantity": 1})
        client.get("/checkout/shipping-method/")
        cookies.append(f"sessionid={client.cookies['sessionid'].value}")
    return cookies


def orders_and_allocations():
    return get_model("order", "Order").objects.count(), StockRecord.objects.get().num_allocated
