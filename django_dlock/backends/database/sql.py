"""The statements that all vendors share. Each commits by itself."""

import hashlib
import re

#: How most drivers write a named parameter.
PLACEHOLDER = "%({})s"
LOCKS, ENTRIES = "django_dlock_lock", "django_dlock_entry"
LOCK_COLUMNS = "version, owner, fence, expires, entries"
ENTRY_COLUMNS = "token, state, expires, since, fence, shared, places, ttl, inbox, holder"
#: The versions of a lock's row: its holders are in the row itself, or in the table of entries.
IN_ROW, SHARED = 1, 2

#: As PostgreSQL has them.
WORDS = {
    "locks": LOCKS,
    "entries": ENTRIES,
    "greatest": "greatest",
    "least": "least",
    "modulo": "%%",
    #: For texts, whatever their collation.
    "equals": "=",
    # These two surround an insert that may find its row there already.
    "insert_new": "INSERT",
    "or_skip": "ON CONFLICT DO NOTHING",
    # Or this begins the changes to that row, in which `new` names a value of the insert.
    "or_add": "ON CONFLICT (id) DO UPDATE SET",
    "new": "excluded.{}",
}

#: Readers without a limit that hold the name, other than the caller. They can be many.
CROWD = (
    "e.state = 'H' AND e.places = 0 AND e.expires > {now} "
    "AND e.token <> %(token)s AND e.token <> %(successor)s"
)
#: A lock's row beside each of its entries, and how many entries that one stands for.
SELECT = (
    "SELECT l.name, {now}, l.version, l.owner, l.fence, l.expires, l.entries, e.token, e.state, "
    "e.expires, e.since, e.fence, e.shared, e.places, e.ttl, e.inbox, e.holder, 1 "
)
READ_ALL = SELECT + "FROM {locks} l LEFT JOIN {entries} e ON e.digest = l.digest"
READ_ONE = (
    SELECT + "FROM (SELECT 1 AS one) o LEFT JOIN {locks} l ON l.digest = %(digest)s "
    "LEFT JOIN {entries} e ON e.digest = %(digest)s"
)
#: The same columns for one entry without a token, which stands for the whole crowd.
READ_CROWD = (
    f"SELECT {'NULL, ' * 7}'', 'H', min(expires), 0, 0, 1, 0, 0, '', min(holder), count(*) "
    f"FROM {{entries}} e WHERE digest = %(digest)s AND {CROWD}"
)

NOBODY_AHEAD = (
    "NOT EXISTS (SELECT 1 FROM {entries} WHERE digest = %(digest)s AND state = 'W' "
    "AND since < %(since)s AND expires > {now} AND token <> %(token)s)"
)
LOCK_UNCHANGED = (
    "digest = %(digest)s AND owner = %(old_owner)s AND fence = %(old_fence)s "
    "AND expires = %(old_expires)s AND entries = %(old_entries)s"
)
ENTRY_UNCHANGED = "token = %(old_token)s AND state = %(old_state)s AND expires = %(old_expires)s"
#: The parts of "join_sharers", which each vendor has its own way to make one statement.
JOINABLE = (
    f"l.digest = %(digest)s AND l.version = {SHARED} AND l.owner = %(old_owner)s "
    "AND l.fence <= %(highest)s"
)
STILL_WAITING = "e.token = %(token)s AND e.state = 'W'"
PROMOTION = "state = 'H', expires = %(expires)s, since = %(since)s, fence = %(fence)s"


def _assignments(columns: str) -> str:
    return ", ".join(f"{column} = %({column})s" for column in columns.split(", "))


STATEMENTS = {
    # Each vendor adds "insert_lock" and "join_sharers". This is the short path out.
    "release_alone": "DELETE FROM {locks} WHERE digest = %(digest)s AND owner = %(token)s "
    "AND expires > {now} AND fence <= {now} AND %(fence)s <= {now} "
    f"AND version = {IN_ROW}",
    # Reading.
    "read_all": READ_ALL,
    "read_some": f"{READ_ALL} WHERE l.digest IN %(digests)s",
    "read_one": READ_ONE,
    "read_summary": f"{READ_ONE} AND NOT ({CROWD}) UNION ALL {READ_CROWD}",
    # Writing, on condition that what was read still stands.
    "update_lock": f"UPDATE {{locks}} SET {_assignments(LOCK_COLUMNS)} WHERE {LOCK_UNCHANGED}",
    "delete_lock": f"DELETE FROM {{locks}} WHERE {LOCK_UNCHANGED}",
    "extend_shared": "UPDATE {locks} SET fence = {greatest}(fence, %(fence)s), "
    "expires = {greatest}(expires, %(expires)s) "
    f"WHERE digest = %(digest)s AND version = {SHARED}",
    "insert_entry": f"INSERT INTO {{entries}} (digest, {ENTRY_COLUMNS}) VALUES (%(digest)s, "
    + ", ".join(f"%({column})s" for column in ENTRY_COLUMNS.split(", "))
    + ")",
    "update_entry": f"UPDATE {{entries}} SET {_assignments(ENTRY_COLUMNS)} WHERE {ENTRY_UNCHANGED}",
    "delete_entry": f"DELETE FROM {{entries}} WHERE {ENTRY_UNCHANGED}",
    "leave_queue": "DELETE FROM {entries} WHERE token = %(token)s",
    # Many rows at once.
    "owners": "SELECT digest, owner FROM {locks} WHERE digest IN %(digests)s",
    "renew_alone": "UPDATE {locks} SET expires = {now} + %(ttl)s WHERE expires > {now} "
    f"AND version = {IN_ROW} AND digest IN %(digests)s AND owner IN %(tokens)s",
    "renew_shared": "UPDATE {locks} SET expires = {greatest}(expires, {now} + %(ttl)s) "
    f"WHERE version = {SHARED} AND digest IN %(digests)s",
    "renew_entries": "UPDATE {entries} SET expires = {now} + %(ttl)s WHERE expires > {now} "
    "AND state = 'H' AND token IN %(tokens)s",
    "expired_locks": "SELECT digest, digest FROM {locks} WHERE expires < {now} LIMIT %(most)s",
    "sweep_locks": "DELETE FROM {locks} WHERE expires < {now} AND digest IN %(keys)s",
    "expired_entries": "SELECT token, digest FROM {entries} WHERE expires < {now} LIMIT %(most)s",
    "sweep_entries": "DELETE FROM {entries} WHERE expires < {now} AND token IN %(keys)s",
}


def insert_lock(fence: str, source: str) -> str:
    """Take a name that has no row, unless somebody who came before `since` is waiting for it."""
    return (
        f"{{insert_new}} INTO {{locks}} (digest, name, {LOCK_COLUMNS}) SELECT %(key)s, %(name)s, "
        f"%(version)s, %(owner)s, {fence}, {{now}} + %(ttl)s, %(entries)s {source} "
        f"WHERE {NOBODY_AHEAD} {{or_skip}}"
    )


def dialect(now: str, **own: str) -> dict[str, str]:
    """A vendor's words for the fields of a statement."""
    return WORDS | {"now": now, **own}


def in_words(template: str, words: dict[str, str], placeholder: str) -> str:
    sql = template.format_map(words)
    if placeholder == PLACEHOLDER:
        return sql
    return re.sub(r"%\((\w+)\)s", placeholder.format(r"\1"), sql)


def in_dialect(words: dict[str, str], placeholder: str = PLACEHOLDER, **own: str) -> dict[str, str]:
    """The statements for a vendor, with its own added."""
    return {name: in_words(sql, words, placeholder) for name, sql in (STATEMENTS | own).items()}


def escaped(name: str) -> str:
    return name.encode("unicode_escape").decode()


def unescaped(stored: str) -> str:
    return stored.encode().decode("unicode_escape")


def digest(name: str) -> str:
    """What the unique constraint sees: collations would take different names for one."""
    return hashlib.sha256(name.encode("utf-8", "surrogatepass")).hexdigest()
