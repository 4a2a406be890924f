"""Questions about the history: which incidents, how many when, and which names cost most."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from django_dlock.backends.database.sql import escaped, unescaped
from django_dlock.backends.rules import SECOND, micros
from django_dlock.core.holder import Holder
from django_dlock.history.incident import Incident
from django_dlock.history.recorder import write_now
from django_dlock.history.table import TABLE, is_current, prune, query

MOST_WORDS = COSTLIEST = 10


class Cost(NamedTuple):
    """A name's contention, summed up."""

    lock_id: str
    name: str
    scope: str
    events: int
    refusals: int
    waited: float


@dataclass(frozen=True)
class Selection:
    """Some of the incidents. An empty field selects all."""

    since: float = 0
    kind: str = ""
    using: str = ""
    lock_ids: list[str] = field(default_factory=list)
    search: str = ""
    #: The reader's tenant on each alias, and under django-tenants its schema.
    scopes: dict[str, str] = field(default_factory=dict)
    schema: str = ""

    def incidents(self, most: int, skip: int = 0) -> list[Incident]:
        """The newest first."""
        texts = "alias, name, scope, tenant, detail"
        columns = f"at, kind, who, events, refusals, waited, lock_id, {texts}"
        found = self._ask(columns, f"ORDER BY at DESC LIMIT {most:d} OFFSET {skip:d}")
        incidents = []
        for at, kind, who, events, refusals, waited, lock_id, *stored in found:
            using, name, scope, tenant, detail = map(unescaped, stored)
            if who and self.schema and not scope and Holder.parse(who).tenant != self.schema:
                who = ""  # noqa: PLW2901
            where, sums = (using, name, scope, tenant), (events, refusals, waited / SECOND)
            incidents.append(Incident(at / SECOND, kind, *where, who, detail, *sums, "", lock_id))
        return incidents

    def counts(self, step: float) -> dict[str, dict[int, int]]:
        """For each kind, its events in each `step` after `since`."""
        offset = f"(at - {micros(self.since)})"
        start = f"{offset} - {offset} {{modulo}} {micros(step)}"
        counts: dict[str, dict[int, int]] = {}
        for kind, began, events in self._ask(f"kind, {start}, sum(events)", "GROUP BY 1, 2"):
            counts.setdefault(kind, {})[int(began) // micros(step)] = int(events)
        return counts

    def costliest(self, most: int) -> list[Cost]:
        if self.kind not in ("", "contention"):
            return []
        contention = replace(self, kind="contention")
        order = f"AND lock_id <> '' GROUP BY lock_id ORDER BY 4 DESC, 3 DESC LIMIT {most:d}"
        sums = contention._ask("lock_id, sum(events), sum(refusals), sum(waited)", order)
        costs = []
        for lock_id, events, refusals, waited in sums:
            for last in replace(contention, lock_ids=[lock_id]).incidents(1):
                totals = int(events), int(refusals), int(waited) / SECOND
                costs.append(Cost(lock_id, last.name, last.scope, *totals))
        return costs

    def _ask(self, columns: str, rest: str) -> list[Any]:
        current, values = is_current()
        conditions = ["at >= %(since)s", f"(at >= %(newest_cut)s OR {current})"]
        values |= {"since": micros(self.since), "kind": self.kind, "using": escaped(self.using)}
        conditions += ["kind = %(kind)s"] if self.kind else []
        conditions += ["alias = %(using)s"] if self.using else []
        conditions += ["lock_id IN %(lock_ids)s"] if self.lock_ids else []
        for n, word in enumerate(self.search.replace("␣", " ").casefold().split()[:MOST_WORDS]):
            conditions.append(
                f"(words LIKE %(word{n})s ESCAPE '!' OR words LIKE %(shown{n})s ESCAPE '!')"
            )
            # A name that cannot be printed is shown with the escapes that it is stored with.
            shown = escaped(word).replace("\\\\", "\\")
            values |= {f"word{n}": _containing(escaped(word)), f"shown{n}": _containing(shown)}
        if self.schema or any(self.scopes.values()):
            conditions.append(self._is_tenants_own(values))
        statement = f"SELECT {columns} FROM {TABLE} WHERE {' AND '.join(conditions)} {rest}"
        return query(statement, values, lock_ids=self.lock_ids)

    def _is_tenants_own(self, values: dict[str, Any]) -> str:
        """As for locks. What happens to a whole store concerns every tenant."""
        own = ["kind IN ('outage', 'grace')"]
        for n, (alias, scope) in enumerate(self.scopes.items()):
            if scope or self.schema:
                column = "scope" if scope else "tenant"
                own.append(f"alias = %(its_alias{n})s AND {column} {{equals}} %(own{n})s")
                values |= {
                    f"its_alias{n}": escaped(alias),
                    f"own{n}": escaped(scope or self.schema),
                }
        return f"({' OR '.join(own)})"


def bring_up_to_date() -> None:
    """Before a page or a command reads: add this process's incidents, and drop the old."""
    write_now()
    prune()


def _containing(text: str) -> str:
    return "%" + re.sub("[!%_]", r"!\g<0>", text) + "%"
