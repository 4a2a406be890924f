"""A run's results, as tables and a chart."""

import os
import platform
import re
from dataclasses import dataclass, field
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"


@dataclass
class Comparison:
    case: str
    ours: float
    peer_name: str
    peer: float
    #: The least that ours should be, as a multiple of the peer's.
    target: float | None = None
    unit: str = "/s"

    @property
    def ratio(self) -> float:
        return self.ours / self.peer if self.unit == "/s" else self.peer / self.ours

    def cells(self) -> list[str]:
        verdict = ""
        if self.target:
            verdict = f"{self.target:g}x: {'met' if self.ratio >= self.target else '**missed**'}"
        if self.ratio < 1 and not self.peer_name.startswith("our "):
            verdict += "; the peer is ahead" if verdict else "the peer is ahead"
        digits = 0 if self.unit == "/s" else 1
        ours, peer = (f"{each:,.{digits}f}{self.unit}" for each in (self.ours, self.peer))
        return [self.case, ours, self.peer_name, peer, f"{self.ratio:.2f}x", verdict]


@dataclass
class Fact:
    case: str
    result: str
    target: str = ""
    met: bool = True

    def cells(self) -> list[str]:
        verdict = f"{self.target}: {'met' if self.met else '**missed**'}" if self.target else ""
        return [self.case, self.result, verdict]


@dataclass
class Report:
    rows: list[Comparison | Fact] = field(default_factory=list)

    def add(self, row: Comparison | Fact) -> None:
        self.rows.append(row)
        print(" | ".join(row.cells()).replace("**", ""), flush=True)

    def write(self, section: str, versions: str) -> None:
        comparisons = [row for row in self.rows if isinstance(row, Comparison)]
        facts = [row for row in self.rows if isinstance(row, Fact)]
        machine = f"{os.cpu_count()} cores ({platform.machine()}, {platform.system()})"
        parts = [f"Measured on {machine} with Python {platform.python_version()}, {versions}.\n"]
        if comparisons:
            heads = ["case", "ours", "beside", "theirs", "ratio", "target"]
            parts.append(_table(heads, comparisons))
            _chart([r for r in comparisons if r.target and not r.peer_name.startswith("our ")])
        parts.append(_table(["case", "result", "target"], facts))
        page = DOCS / "benchmarks.md"
        marked = re.compile(rf"(?<=<!-- {section} -->\n).*?(?=<!-- end -->)", re.DOTALL)
        page.write_text(marked.sub(lambda _: "\n".join(parts), page.read_text(), count=1))


def _table(head: list[str], rows: list[Comparison] | list[Fact]) -> str:
    lines = [head, ["---"] * len(head), *(row.cells() for row in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _chart(rows: list[Comparison]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 0.45 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    labels = [f"{row.case}\nbeside {row.peer_name}" for row in rows]
    colours = ["#2e7d5b" if row.ratio >= (row.target or 0) else "#c77d1a" for row in rows]
    bars = axes.barh(labels, [row.ratio for row in rows], color=colours, height=0.6)
    axes.bar_label(bars, fmt="%.2fx", label_type="center", color="white")
    axes.scatter([row.target for row in rows], labels, marker="|", s=400, color="black", zorder=3)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.invert_yaxis()
    axes.tick_params(axis="y", labelsize=8)
    axes.set_xlabel("django_dlock as a multiple of the peer. Black marks are targets.")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / "benchmarks.png", dpi=110)
