from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_dlock", "0004_parked"),
    ]

    operations = [
        migrations.CreateModel(
            name="Incident",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("at", models.BigIntegerField()),
                ("kind", models.CharField(max_length=12)),
                ("alias", models.TextField()),
                ("lock_id", models.CharField(max_length=64)),
                ("name", models.TextField()),
                ("scope", models.TextField()),
                ("tenant", models.TextField()),
                ("who", models.TextField()),
                ("detail", models.TextField()),
                ("words", models.TextField()),
                ("events", models.BigIntegerField()),
                ("refusals", models.BigIntegerField()),
                ("waited", models.BigIntegerField()),
            ],
            options={
                "verbose_name": "incident",
                "verbose_name_plural": "incidents",
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(fields=["at"], name="django_dlock_incident_at"),
                    models.Index(fields=["lock_id", "at"], name="django_dlock_incident_lock"),
                ],
            },
        ),
    ]
