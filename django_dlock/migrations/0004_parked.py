from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_dlock", "0003_mark"),
    ]

    operations = [
        migrations.CreateModel(
            name="ParkedTask",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("token", models.CharField(max_length=32, unique=True)),
                ("app", models.CharField(max_length=64)),
                ("task_id", models.CharField(max_length=64)),
                ("fingerprint", models.CharField(max_length=64)),
                ("debounced", models.CharField(max_length=64, null=True, unique=True)),
                ("state", models.CharField(max_length=1)),
                ("since", models.BigIntegerField()),
                ("due", models.BigIntegerField()),
                ("latest", models.BigIntegerField()),
                ("expires", models.BigIntegerField()),
                ("sends", models.IntegerField()),
                ("version", models.BigIntegerField()),
                ("runner", models.CharField(max_length=64)),
                ("message", models.BinaryField()),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(fields=["task_id"], name="django_dlock_parked_id"),
                    models.Index(fields=["app", "due"], name="django_dlock_parked_due"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Place",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "line",
                        "task",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("line", models.CharField(max_length=64)),
                ("task", models.BigIntegerField()),
                ("alias", models.TextField()),
                ("name", models.TextField()),
                ("tenant", models.TextField()),
                ("shared", models.SmallIntegerField()),
                ("places", models.IntegerField()),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [models.Index(fields=["task"], name="django_dlock_place_task")],
            },
        ),
    ]
