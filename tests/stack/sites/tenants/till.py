from customers.models import Domain, Tenant
from django.contrib.auth.models import User
from django.test import Client
from shop.models import Product


def open_shops(stock):
    """Return the cookie of each shop's administrator."""
    cookies = {}
    for name, units in stock.items():
        tenant = Tenant(schema_name=name)
        tenant.save(verbosity=0)
        Domain.objects.create(domain=name, tenant=tenant)
        with tenant:
            Product.objects.create(stock=units)
            client = Client()
            client.force_login(User.objects.create_superuser(name))
        cookies[name] = f"sessionid={client.cookies['sessionid'].value}"
    return cookies
