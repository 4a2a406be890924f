"""PostgreSQL's mark: its timeline, which changes when a standby is promoted, and never otherwise.

A server on its first timeline has forgotten nothing, so the table is empty there.
"""

from contextlib import suppress
from typing import Any

from django.db import DatabaseError, connections, router, transaction
from django.db.migrations.loader import MigrationLoader

from django_dlock.backends.grace import GRACE

TIMELINE = "SELECT ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::bigint"
#: Returns the seconds of grace that are left. It is cut short if the clock has been set back.
READ_MARK = """
WITH others AS (DELETE FROM django_dlock_mark WHERE timeline <> %(timeline)s::bigint)
INSERT INTO django_dlock_mark AS mark (timeline, grace_ends)
SELECT %(timeline)s::bigint, date_part('epoch', clock_timestamp()) + %(grace)s::float8
WHERE %(timeline)s::bigint > 1
ON CONFLICT (timeline) DO UPDATE SET grace_ends = least(mark.grace_ends, excluded.grace_ends)
RETURNING grace_ends - date_part('epoch', clock_timestamp())
"""


def mark_values(timeline: int, grace: float = GRACE) -> dict[str, Any]:
    return {"timeline": timeline, "grace": grace}


def mark_new_tables(using: str, plan: Any = None, **_: Any) -> None:
    """After `migrate` or `flush`. Tables that were just made or emptied have no holder to wait for.

    This spares a test run the pause, on a server that was once a standby.
    """
    connection = connections[using]
    has_migrations = MigrationLoader.migrations_module("django_dlock")[0]
    made = [(migration.app_label, migration.name) for migration, _backwards in plan or ()]
    is_new = plan is None or not has_migrations or ("django_dlock", "0001_initial") in made
    # A router keeps the tables out of a new tenant's schema, whose plan has our migrations too.
    if connection.vendor == "postgresql" and is_new and router.allow_migrate(using, "django_dlock"):
        # The database may have no lock tables, and the server no timelines.
        with suppress(DatabaseError), transaction.atomic(using), connection.cursor() as cursor:
            cursor.execute(TIMELINE)
            cursor.execute(READ_MARK, mark_values(cursor.fetchone()[0], grace=0))
