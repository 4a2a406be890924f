"""The Celery app that workers and their senders share."""

import json
import os

from celery import Celery

SETTINGS_VARIABLE = "DLOCK_TEST_CELERY"

app = Celery("tests.integrations.tasks", set_as_current=False)
app.conf.update(accept_content=["json", "application/x-python-serialize"], worker_lost_wait=0.1)
app.conf.update(json.loads(os.environ.get(SETTINGS_VARIABLE, "{}")))


def task(**options):
    """Unlike `app.task`, it keeps the task out of the process's other apps."""
    return app.task(shared=False, **options)
