"""Run every chosen rung under every condition that applies to it, and lay out the results."""

from collections.abc import Callable, Sequence

from example_project.sale.tables import format_table, milliseconds

from .cell import Outcome, Terms, run_cell
from .conditions import CONDITIONS, Condition
from .naive import create_table
from .rungs import RUNGS, Rung


def compare(
    rungs: Sequence[Rung],
    conditions: Sequence[Condition],
    terms: Terms,
    progress: Callable[[str], None],
) -> list[Outcome]:
    create_table()
    cells = [(rung, each) for rung in rungs for each in conditions if each.applies_to(rung)]
    outcomes = []
    for number, (rung, condition) in enumerate(cells, 1):
        outcome = run_cell(rung, condition, terms)
        outcomes.append(outcome)
        progress(
            f"[{number:2}/{len(cells)}] {rung.title:26} {condition.key:9}"
            f" sold {outcome.sold:4} of {outcome.stock} {outcome.sales_per_second:5.0f}/s"
            f"  {verdict(outcome)}"
        )
    return outcomes


def verdict(outcome: Outcome) -> str:
    if outcome.stalled:
        return "stalled"
    return f"+{outcome.oversold}" if outcome.oversold else "ok"


def ladder_table(outcomes: Sequence[Outcome]) -> str:
    cells = {(outcome.rung, outcome.condition): outcome for outcome in outcomes}
    columns = [key for key in CONDITIONS if any(key == condition for _, condition in cells)]
    rows = []
    for rung in dict.fromkeys(outcome.rung for outcome in outcomes):
        row = [RUNGS[rung].title]
        row += [verdict(cells[rung, key]) if (rung, key) in cells else "n/a" for key in columns]
        if calm := cells.get((rung, "calm")):
            row += [f"{calm.sales_per_second:.0f}", milliseconds(calm.worst_wait)]
        rows.append(row)
    speeds = ["sales/s", "worst wait"] if "calm" in columns else []
    legend = [
        "ok: sold exactly the stock. +N: oversold by N. stalled: stopped with units unsold.",
        *(["sales/s and worst wait are those of the calm sale."] if speeds else []),
        *(f"{key}: {CONDITIONS[key].description}." for key in columns),
    ]
    return "\n".join([format_table(["lock", *columns, *speeds], rows), "", *legend])
