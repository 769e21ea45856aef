"""Prints measurements, and writes them as JSON."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean, median

from bench.machine import Ceilings
from bench.measure import OURS, Measurement, Timings
from bench.ratios import ratio, rivals


def print_details(measurement: Measurement, ceilings: Ceilings) -> None:
    named = rivals(measurement)[0]
    names = [OURS, *measurement.peers]
    by_case = [["", *names, f"ratio to {named}", "our GFLOP/s", "of the limit"]]
    for timings in measurement.timings:
        flops = timings.case.flops / median(timings.seconds[OURS])
        by_case.append(
            [
                timings.case.name,
                *(_duration(median(timings.seconds[name])) for name in names),
                str(ratio([timings], named)),
                f"{flops / 1e9:.0f}" if flops else "-",
                _share_of_limit([timings], ceilings),
            ]
        )
        for key in timings.outcomes[OURS]:
            by_case.append([key, *(f"{timings.outcomes[name][key]:.4f}" for name in names)])
    memory = [measurement.memory[name] for name in names]
    _print_table(
        [
            *by_case,
            ["ratio", "", *(str(ratio(measurement.timings, peer)) for peer in measurement.peers)],
            ["peak host memory", *(_size(peak.whole) for peak in memory)],
            ["  beyond imports", *(_size(peak.beyond_imports) for peak in memory)],
        ]
    )


def print_summary(measurements: Sequence[Measurement], ceilings: Ceilings) -> None:
    rows = [["", "peer", "ratio", "must", "goal", "of the limit", "our peak", "first peer's"]]
    for measurement in measurements:
        workload, timings = measurement.workload, measurement.timings
        named = rivals(measurement)[0]
        overall = ratio(timings, named)
        worst_case = min(ratio([case], named).median for case in timings)
        must = overall.median >= workload.must and worst_case >= workload.must_in_each_case
        ahead_of_all = all(ratio(timings, peer).median > 1 for peer in measurement.peers)
        goal = must and overall.median >= workload.goal and ahead_of_all
        style = "g"
        if workload.against_limit:
            share = geometric_mean(_shares(timings, ceilings))
            must, goal, style = share >= workload.must, share >= workload.goal, ".0%"
        rows.append(
            [
                workload.name,
                named,
                str(overall),
                f"{workload.must:{style}} {'met' if must else 'missed'}",
                f"{workload.goal:{style}} {'met' if goal else 'missed'}",
                _share_of_limit(timings, ceilings),
                _size(measurement.memory[OURS].whole),
                _size(measurement.memory[measurement.peers[0]].whole),
            ]
        )
    _print_table(rows)


def write_json(measurements: Sequence[Measurement], device: str, path: Path) -> None:
    rows = [
        {
            "workload": measurement.workload.name,
            "device": device,
            "peer": peer,
            "ratio": round(ratio(measurement.timings, peer).median, 3),
        }
        for measurement in measurements
        for peer in rivals(measurement)
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(rows, indent=2) + "\n")


def _shares(cases: Sequence[Timings], ceilings: Ceilings) -> list[float]:
    return [ceilings.least_seconds(each.case) / median(each.seconds[OURS]) for each in cases]


def _share_of_limit(cases: Sequence[Timings], ceilings: Ceilings) -> str:
    shares = _shares(cases, ceilings)
    return f"{geometric_mean(shares):.0%}" if all(shares) else "-"


def _duration(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= scale:
            return f"{seconds / scale:.4g} {unit}"
    return f"{seconds / 1e-9:.4g} ns"


def _size(byte_count: int) -> str:
    return f"{byte_count / 1e6:.0f} MB"


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    columns = range(len(rows[0]))
    widths = [max(len(row[column]) for row in rows if column < len(row)) for column in columns]
    for label, *cells in rows:
        padded = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=False))
        print(label.ljust(widths[0]), *padded, sep="  ", flush=True)
