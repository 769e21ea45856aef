"""Figures and tables as text."""

from collections.abc import Sequence


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= scale:
            return f"{seconds / scale:#.3g}".rstrip(".") + f" {unit}"
    return f"{seconds / 1e-9:.0f} ns"


def megabytes(byte_count: int) -> str:
    return f"{byte_count / 1e6:.0f}"


def percent(share: float) -> str:
    return f"{share:.0%}" if share else "-"


def print_table(rows: Sequence[Sequence[str]]) -> None:
    columns = range(max(map(len, rows)))
    widths = [max(len(row[column]) for row in rows if column < len(row)) for column in columns]
    for label, *cells in rows:
        padded = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=False))
        print(label.ljust(widths[0]), *padded, sep="  ", flush=True)


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
