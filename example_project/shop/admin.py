"""The list of held locks needs no code here: django_dlock adds it to the admin."""

from django.contrib import admin

from .models import Order, Product


@admin.register(Product)
class ProductAdmin(admin.ModelAdmin):
    list_display = ["name", "supplied", "stock", "work_ms"]


@admin.register(Order)
class OrderAdmin(admin.ModelAdmin):
    list_display = ["id", "product", "placed_at", "process"]
    list_filter = ["product"]
