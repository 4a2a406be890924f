"""A lock's row, and the SQL that all vendors share."""

import hashlib
from typing import NamedTuple

from django_dlock.backends.rules import NO_INBOX, WAITING, Bid, Entry, Record, parse_entries

TABLE = "django_dlock_lock"
BATCH = 400

COLUMNS = "digest, name, version, owner, fence, expires, entries"
STANDARD = {"greatest": "greatest", "concat": "", "plus": "||"}
UNCHANGED = "digest = %s AND fence = %s AND expires = %s AND entries = %s"
STATEMENTS = {
    "read": "SELECT version, owner, fence, expires, entries, {now} FROM {table} WHERE digest = %s",
    "read_all": "SELECT name, version, owner, fence, expires, entries, {now} FROM {table}",
    "rewrite": "UPDATE {table} SET owner = %s, fence = %s, expires = %s, entries = %s {turn}WHERE "
    + UNCHANGED,
    "rewrite_front": "UPDATE {table} SET fence = %s, expires = {greatest}(expires, %s), "
    "entries = {concat}(%s {plus} substr(entries, %s)) {turn}"
    "WHERE digest = %s AND owner = '' AND fence = %s AND substr(entries, 1, %s) = %s",
    "append": "UPDATE {table} SET expires = {greatest}(expires, %s), "
    "entries = {concat}(entries {plus} %s) "
    "WHERE digest = %s AND owner = '' AND entries NOT LIKE %s",
    "splice": "UPDATE {table} SET expires = {greatest}(expires, %s), "
    "entries = replace(entries, %s, %s) WHERE digest = %s AND owner = ''",
    "delete": "DELETE FROM {table} WHERE " + UNCHANGED,
    "release": "DELETE FROM {table} WHERE digest = %s AND owner = %s AND expires > {now} "
    "AND fence <= {now} AND %s <= {now}",
    "owners": "SELECT owner FROM {table} WHERE digest {among}",
    "renew": "UPDATE {table} SET expires = {now} + %s WHERE expires > {now} "
    "AND digest {among} AND owner {among}",
    "expired": f"SELECT digest FROM {{table}} WHERE expires < {{now}} LIMIT {BATCH}",
    "sweep": "DELETE FROM {table} WHERE expires < {now} AND digest {among}",
}


class Unread(Entry):
    """Waiters too far back to matter to an operation. They stay text, which keeps it cheap."""

    def __str__(self) -> str:
        return self.holder


class Row(NamedTuple):
    version: int
    #: The token of a holder that is alone. Its expiry is then the row's, and so is its fence
    #: until the row is first rewritten. That lets plain SQL take, renew and release it.
    owner: str
    fence: int
    expires: int
    entries: str
    now: int

    def record(self) -> Record:
        entries = parse_entries(self.version, self.entries)
        if self.owner:
            [holder] = entries
            holder.expires = self.expires
            holder.fence = holder.fence or self.fence
            holder.since = holder.since or self.fence
        return Record(self.now, self.fence, entries)

    def excerpt(self, bid: Bid | None) -> tuple[list[str], Record]:
        """The record as far as it can matter to a bid, and the text of each of its parts."""
        if self.owner:
            record = self.record()
            return [str(entry) for entry in record.entries], record
        text, parts, entries, start = self.entries, [], [], 0
        mine = text.find(f"\n{bid.token} ") + 1 if bid else 0
        # Nobody behind a second exclusive entry can be let in. A latecomer needs every place.
        placed = not (bid and bid.since)
        if bid and not placed and text:
            [own] = parse_entries(self.version, text[mine : text.index("\n", mine)])
            placed = own.token == bid.token and own.since == bid.since and own.expires > self.now
        exclusive = 0
        while start < len(text):
            if exclusive < 2 or start == mine or not placed:
                end = text.index("\n", start) + 1
                [entry] = parse_entries(self.version, text[start:end])
                exclusive += entry.limit == 1 and not entry.shared and entry.expires > self.now
            else:
                end = mine if start < mine else len(text)
                entry = Unread(
                    "", WAITING, self.expires, 0, 0, False, 1, 0, NO_INBOX, text[start:end]
                )
            parts.append(text[start:end])
            entries.append(entry)
            start = end
        return parts, Record(self.now, self.fence, entries)

    def position(self, token: str) -> int:
        return self.entries.count("\n", 0, self.entries.find(token))


def digest(name: str) -> str:
    """What the unique constraint sees: collations would take different names for one."""
    return hashlib.sha256(name.encode("utf-8", "surrogatepass")).hexdigest()


def prepare(dialect: dict[str, str], **own: str) -> dict[str, str]:
    """The statements in a vendor's dialect, with its own added."""
    words = {"table": TABLE, "columns": COLUMNS, "turn": "", **STANDARD, **dialect}
    return {name: sql.format(**words) for name, sql in {**STATEMENTS, **own}.items()}
