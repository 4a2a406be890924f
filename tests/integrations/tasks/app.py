"""The Celery app that workers and their senders share."""

import json
import os

from celery import Celery

from django_dlock.parking import rows

SETTINGS_VARIABLE, RESEND_VARIABLE = "DLOCK_TEST_CELERY", "DLOCK_TEST_RESEND"

app = Celery("tests.integrations.tasks", set_as_current=False)
app.conf.update(accept_content=["json", "application/x-python-serialize"], worker_lost_wait=0.1)
app.conf.update(json.loads(os.environ.get(SETTINGS_VARIABLE, "{}")))
rows.FIRST_RESEND = float(os.environ.get(RESEND_VARIABLE) or rows.FIRST_RESEND)


def task(**options):
    """Unlike `app.task`, it keeps the task out of the process's other apps."""
    return app.task(shared=False, **options)
