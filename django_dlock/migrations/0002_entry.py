from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_dlock", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Entry",
            fields=[
                ("token", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("digest", models.CharField(max_length=64)),
                ("state", models.CharField(max_length=1)),
                ("expires", models.BigIntegerField()),
                ("since", models.BigIntegerField()),
                ("fence", models.BigIntegerField()),
                ("shared", models.SmallIntegerField()),
                ("places", models.IntegerField()),
                ("ttl", models.BigIntegerField()),
                ("inbox", models.CharField(max_length=12)),
                ("holder", models.TextField()),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(fields=["digest", "since"], name="django_dlock_entry_queue")
                ],
            },
        ),
    ]
