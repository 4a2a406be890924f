from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_dlock", "0002_entry"),
    ]

    operations = [
        migrations.CreateModel(
            name="Mark",
            fields=[
                ("timeline", models.BigIntegerField(primary_key=True, serialize=False)),
                ("grace_ends", models.FloatField()),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
    ]
