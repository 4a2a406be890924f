"""Looking at the history, and making one up."""

import time

from django_dlock.core.holder import describe
from django_dlock.core.scopes import lock_id
from django_dlock.history import table
from django_dlock.history.incident import Incident
from django_dlock.history.reading import Selection
from django_dlock.history.recorder import write_now


def forget_incidents():
    write_now()
    table.query(f"DELETE FROM {table.TABLE}", {})


def incidents(**which):
    write_now()
    return Selection(**which).incidents(10_000)


def incident(kind="contention", name="job", ago=0, scope="", using="default", **more):
    more = {"who": describe("view", "shop.views.checkout", "/buy/"), **more}
    its_id = lock_id(using, scope, name) if name else ""
    return Incident(time.time() - ago, kind, using, name, scope, lock_id=its_id, **more)


def record(*args, **details):
    table.write([incident(*args, **details)])
