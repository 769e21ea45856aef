"""Prints measurements, and writes their ratios as JSON."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from bench import ratios
from bench.formats import duration, megabytes, percent, print_table
from bench.limits import Limits
from bench.measure import Measurement
from bench.results import Row


def print_details(measurement: Measurement, limits: Limits) -> None:
    ours, peers, cases = measurement.ours, measurement.peers, measurement.timings
    if len(cases) > 1:
        by_case = [["", *ours, *peers, "ratio to the fastest"]]
        for timings in cases:
            times = (duration(median(timings.seconds[name])) for name in (*ours, *peers))
            by_case.append([timings.case.name, *times, str(ratios.ratio([timings], ours, peers))])
        print_table(by_case)

    outcomes = cases[-1].outcomes
    header = ["", "time", "ratio", "of the limit", "peak MB", "beyond imports", "difference"]
    table = [[*header, *outcomes[ours[0]], "instructions"]]
    for name in (*ours, *peers):
        entry = ratios.entry(measurement, [name], limits)
        table.append(
            [
                name,
                duration(entry.seconds),
                str(entry.ratio) if name in peers else "",
                percent(entry.share_of_limit),
                megabytes(entry.peak_bytes),
                megabytes(entry.bytes_beyond_imports),
                f"{max(timings.differences[name] for timings in cases):.1g}",
                *(f"{value:.4f}" for value in outcomes[name].values()),
                ", ".join(entry.instruction_sets) or "-",
            ]
        )
    print_table(table)


def print_summary(rows: Sequence[Row], measurements: Sequence[Measurement]) -> None:
    by_name = {measurement.workload.name: measurement for measurement in measurements}
    table = [["", "fastest peer", "ratio", "must", "goal", "memory", "of the limit", "peak MB"]]
    for row in rows:
        if row.ours and row.fastest and not row.objection:
            sides = (row.ours, row.fastest)
            table.append(
                [
                    row.workload,
                    row.fastest.name,
                    str(row.fastest.ratio),
                    *_targets(by_name[row.workload], row.ours.share_of_limit),
                    "met" if row.ours.peak_bytes <= row.fastest.peak_bytes else "missed",
                    " / ".join(percent(side.share_of_limit) for side in sides),
                    " / ".join(megabytes(side.peak_bytes) for side in sides),
                ]
            )
    print_table(table)
    print("The target for memory is a peak no higher than the fastest peer's.")
    print("The last two columns give our figure, and then the fastest peer's.")
    for row in rows:
        if row.objection:
            print(f"{row.workload}: {row.objection}")


def _targets(measurement: Measurement, our_share: float) -> list[str]:
    workload, sides = measurement.workload, (measurement.ours, measurement.peers)
    reached, style = ratios.ratio(measurement.timings, *sides).median, "g"
    if workload.against_limit:
        reached, style = our_share, ".0%"
    worst_case = min(ratios.ratio([case], *sides).median for case in measurement.timings)
    has_no_cliff = worst_case >= workload.must_in_each_case
    return [
        f"{target:{style}} {'met' if has_no_cliff and reached >= target else 'missed'}"
        for target in (workload.must, workload.goal)
    ]


def write_ratios(rows: Sequence[Row], device: str, path: Path) -> None:
    """Writes a ratio for each peer, and with several cases one for the fastest peer of each."""
    ratios_by_peer = []
    for row in rows:
        if row.fastest and not row.objection:
            named = {peer.name: peer.ratio for peer in row.peers}
            if row.fastest.name not in named or named[row.fastest.name] != row.fastest.ratio:
                named["best per case"] = row.fastest.ratio
            ratios_by_peer += [
                {
                    "workload": row.workload,
                    "device": device,
                    "peer": peer,
                    "ratio": round(ratio.median, 3),
                }
                for peer, ratio in named.items()
            ]
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(ratios_by_peer, indent=2) + "\n")
