from django.contrib import admin
from django.contrib.staticfiles.views import serve
from django.urls import path

from .shop import views

urlpatterns = [
    path("", views.storefront, name="storefront"),
    path("products/<int:product_id>/", views.status, name="status"),
    path("products/<int:product_id>/checkout/", views.checkout, name="checkout"),
    path("products/<int:product_id>/unlocked/", views.unlocked_checkout, name="unlocked_checkout"),
    path("products/<int:product_id>/restock/", views.order_restock, name="restock"),
    path("products/<int:product_id>/reset/", views.start_over, name="start_over"),
    path("rushes/", views.open_rush, name="open_rush"),
    path("admin/", admin.site.urls),
    path("static/<path:path>", serve, {"insecure": True}),  # Spares a collectstatic step.
]
