"""The tables. They are written with plain SQL; the models give them migrations."""

from typing import Any, ClassVar

from django.db import models
from django.utils.translation import gettext_lazy as _


class Hidden(models.Manager[Any]):
    """Keeps the rows out of dumpdata: a lock in a fixture would belong to nobody."""

    def get_queryset(self) -> models.QuerySet[Any]:
        return super().get_queryset().none()


class Lock(models.Model):
    """A name that is held. It also carries the admin page and its permissions."""

    digest = models.CharField(primary_key=True, max_length=64)
    name = models.TextField()
    version = models.SmallIntegerField()
    owner = models.CharField(max_length=32)
    fence = models.BigIntegerField()
    expires = models.BigIntegerField()
    entries = models.TextField()

    objects: ClassVar[Hidden] = Hidden()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ("view",)
        permissions = (("release_lock", "Can revoke or release lock"),)
        verbose_name = _("lock")
        verbose_name_plural = _("locks")

    def __str__(self) -> str:
        return self.name


class Entry(models.Model):
    """A waiter, or one of the holders that share a name."""

    token = models.CharField(primary_key=True, max_length=32)
    digest = models.CharField(max_length=64)
    state = models.CharField(max_length=1)
    expires = models.BigIntegerField()
    since = models.BigIntegerField()
    fence = models.BigIntegerField()
    shared = models.SmallIntegerField()
    places = models.IntegerField()
    ttl = models.BigIntegerField()
    inbox = models.CharField(max_length=12)
    holder = models.TextField()

    objects: ClassVar[Hidden] = Hidden()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()
        indexes = (models.Index(fields=["digest", "since"], name="django_dlock_entry_queue"),)

    def __str__(self) -> str:
        return self.digest


class Mark(models.Model):
    """The PostgreSQL timeline on which the locks were last used."""

    timeline = models.BigIntegerField(primary_key=True)
    grace_ends = models.FloatField()

    objects: ClassVar[Hidden] = Hidden()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.timeline)


class Claim(models.Model):
    """The holder that may commit a guarded transaction."""

    digest = models.CharField(primary_key=True, max_length=64)
    token = models.CharField(max_length=32)
    staked = models.BigIntegerField()

    objects: ClassVar[Hidden] = Hidden()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()

    def __str__(self) -> str:
        return self.digest


class ParkedTask(models.Model):
    """A Celery task's message while it waits, and a receipt for it once it has started."""

    id = models.BigAutoField(primary_key=True)
    token = models.CharField(max_length=32, unique=True)
    app = models.CharField(max_length=64)
    task_id = models.CharField(max_length=64)
    fingerprint = models.CharField(max_length=64)
    debounced = models.CharField(max_length=64, null=True, unique=True)  # noqa: DJ001
    state = models.CharField(max_length=1)
    since = models.BigIntegerField()
    due = models.BigIntegerField()
    latest = models.BigIntegerField()
    expires = models.BigIntegerField()
    sends = models.IntegerField()
    version = models.BigIntegerField()
    runner = models.CharField(max_length=64)
    message = models.BinaryField()

    objects: ClassVar[Hidden] = Hidden()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()
        indexes = (
            models.Index(fields=["task_id"], name="django_dlock_parked_id"),
            models.Index(fields=["app", "due"], name="django_dlock_parked_due"),
        )

    def __str__(self) -> str:
        return self.token


class Place(models.Model):
    """A parked task's place in the line behind one name."""

    pk = models.CompositePrimaryKey("line", "task")
    line = models.CharField(max_length=64)
    task = models.BigIntegerField()
    alias = models.TextField()
    name = models.TextField()
    tenant = models.TextField()
    shared = models.SmallIntegerField()
    places = models.IntegerField()

    objects: ClassVar[Hidden] = Hidden()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()
        indexes = (models.Index(fields=["task"], name="django_dlock_place_task"),)

    def __str__(self) -> str:
        return self.line


class Incident(models.Model):
    """One event of the history, or a minute's events of one kind. It also carries their page."""

    id = models.CharField(primary_key=True, max_length=32)
    at = models.BigIntegerField()
    kind = models.CharField(max_length=12)
    alias = models.TextField()
    lock_id = models.CharField(max_length=64)
    name = models.TextField()
    scope = models.TextField()
    tenant = models.TextField()
    who = models.TextField()
    detail = models.TextField()
    words = models.TextField()
    events = models.BigIntegerField()
    refusals = models.BigIntegerField()
    waited = models.BigIntegerField()

    objects: ClassVar[Hidden] = Hidden()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()
        indexes = (
            models.Index(fields=["at"], name="django_dlock_incident_at"),
            models.Index(fields=["lock_id", "at"], name="django_dlock_incident_lock"),
        )
        verbose_name = _("incident")
        verbose_name_plural = _("incidents")

    def __str__(self) -> str:
        return self.id
