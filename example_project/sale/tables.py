"""Results as tables that read well in a terminal and are valid Markdown."""

from collections.abc import Mapping, Sequence

from .race import RaceResult


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    return "\n".join(
        "| "
        + " | ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True)])
        + " |"
        for label, *cells in lines
    )


def race_table(results: Mapping[str, RaceResult]) -> str:
    header = ["checkout", "stock", "sold", "oversold", "sales/s", "wait p50", "p99", "worst"]
    rows = [
        [
            *(label, result.stock, result.sold, result.oversold, round(result.sales_per_second)),
            *map(milliseconds, (result.median_wait, result.p99_wait, result.worst_wait)),
        ]
        for label, result in results.items()
    ]
    return format_table(header, rows)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms"
