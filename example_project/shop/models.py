from django.db import models


class Product(models.Model):
    name = models.CharField(max_length=100)
    slug = models.SlugField(unique=True, null=True, editable=False)  # noqa: DJ001
    supplied = models.PositiveIntegerField(help_text="Units ever put on sale.")
    stock = models.PositiveIntegerField(help_text="Units that the shop believes are left.")
    work_ms = models.PositiveIntegerField(
        "work (ms)", default=5, help_text="Time between reading the stock and writing it."
    )

    def __str__(self) -> str:
        return self.name


class Order(models.Model):
    product = models.ForeignKey(Product, models.CASCADE, related_name="orders")
    placed_at = models.DateTimeField(auto_now_add=True)
    process = models.PositiveIntegerField(help_text="The id of the process that took the order.")

    def __str__(self) -> str:
        return f"Order {self.pk}"
