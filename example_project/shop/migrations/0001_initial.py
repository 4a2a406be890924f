import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Product",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=100)),
                ("supplied", models.PositiveIntegerField(help_text="Units ever put on sale.")),
                (
                    "stock",
                    models.PositiveIntegerField(help_text="Units that the shop believes are left."),
                ),
                (
                    "work_ms",
                    models.PositiveIntegerField(
                        default=5,
                        help_text="Time between reading the stock and writing it.",
                        verbose_name="work (ms)",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Order",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("placed_at", models.DateTimeField(auto_now_add=True)),
                (
                    "process",
                    models.PositiveIntegerField(
                        help_text="The id of the process that took the order."
                    ),
                ),
                (
                    "product",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="orders",
                        to="shop.product",
                    ),
                ),
            ],
        ),
    ]
