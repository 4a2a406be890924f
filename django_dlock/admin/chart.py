"""Incidents over time. Each kind has its own scale, or one lost lease would vanish in a crowd."""

from datetime import datetime
from typing import Any, NamedTuple

from django.utils.timezone import get_current_timezone

from django_dlock import display

HEIGHT, LOWEST_BAR, LABELS = 100, 8, 4


class Bar(NamedTuple):
    x: int
    height: int
    began: datetime
    events: int


def draw(counts: dict[str, dict[int, int]], since: float, step: float, bars: int) -> dict[str, Any]:
    def moment(bar: float) -> datetime:
        return datetime.fromtimestamp(since + bar * step, get_current_timezone())

    strips = []
    for kind, label in display.INCIDENTS.items():
        if events := counts.get(kind):
            most = max(events.values())
            drawn = [
                Bar(x, max(HEIGHT * count // most, LOWEST_BAR), moment(x), count)
                for x, count in sorted(events.items())
            ]
            total = f"{sum(events.values()):,}"
            strips.append({"kind": kind, "label": label, "total": total, "bars": drawn})
    labels = [moment(bars * n / (LABELS - 1)) for n in range(LABELS)]
    return {"strips": strips, "width": bars, "labels": labels, "has_days": bars * step > 2 * 86400}
