"""What is known of an incident."""

from dataclasses import dataclass, replace

from django_dlock.backends.base import Kind
from django_dlock.backends.database.sql import digest

MINUTE = 60


@dataclass(slots=True)
class Incident:
    """One event, or the events of one minute that have a kind and a name in common."""

    #: When the first happened, in seconds since 1970.
    at: float
    kind: Kind
    using: str
    #: It is empty for a whole store, and for the sum of the names that there was no room for.
    name: str = ""
    scope: str = ""
    #: The schema in which django-tenants ran the code that it happened to.
    tenant: str = ""
    #: The holder's description. For contention, it is of one who was in the way.
    who: str = ""
    #: Who intervened, or what the store's error was.
    detail: str = ""
    events: int = 1
    #: Of contention, the events that ended in a refusal. The others are long waits.
    refusals: int = 0
    waited: float = 0
    #: Marks a single event that several processes may report.
    once: str = ""
    #: Of its lock. A stored name may be too short to work it out from.
    lock_id: str = ""

    @property
    def minute(self) -> int:
        return int(self.at // MINUTE)

    @property
    def key(self) -> str:
        """Incidents with one key are one row."""
        by = self.detail if self.kind == "discarded" else ""
        alike = self.once or (self.minute, self.lock_id, self.tenant, by)
        return digest(repr((self.kind, self.using, alike)))[:32]

    def add(self, other: Incident) -> None:
        if not self.once:
            self.events += other.events
            self.refusals += other.refusals
            self.waited += other.waited
            self.who = self.who or other.who

    def unnamed(self) -> Incident:
        """For adding it to the sum of the other names."""
        return replace(self, name="", scope="", tenant="", who="", detail="", once="", lock_id="")
