from tests.app.models import Event
from tests.support.children import in_thread


def write(label, using="default"):
    Event.objects.using(using).create(label=label)


def committed(using="default"):
    """The labels that another connection can see."""
    labels = Event.objects.using(using).order_by("label").values_list("label", flat=True)
    return in_thread(list, labels).result(30)


def expire(lease):
    """What a long pause does to a holder: its own deadline passes."""
    for grant in lease.grants:
        grant.deadline = 0


def claims(connection):
    with connection.cursor() as cursor:
        cursor.execute("SELECT count(*) FROM django_dlock_claim")
        return cursor.fetchone()[0]
