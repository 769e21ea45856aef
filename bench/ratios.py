"""Turns timings into ratios: a peer's time over ours, so more is better for us."""

from collections.abc import Sequence
from statistics import geometric_mean, median

from bench import instructions
from bench.limits import Limits
from bench.measure import Measurement, Timings
from bench.results import Entry, Ratio
from bench.workload import library_of


def fastest(timings: Timings, names: Sequence[str]) -> str:
    return min(names, key=lambda name: median(timings.seconds[name]))


def by_round(cases: Sequence[Timings], ours: Sequence[str], peers: Sequence[str]) -> list[float]:
    """Pairs the fastest of each side in every round, and takes the geometric mean of the cases."""
    by_case = []
    for timings in cases:
        own, theirs = (timings.seconds[fastest(timings, side)] for side in (ours, peers))
        by_case.append([peer / our for peer, our in zip(theirs, own, strict=True)])
    return [geometric_mean(ratios) for ratios in zip(*by_case, strict=True)]


def ratio(cases: Sequence[Timings], ours: Sequence[str], peers: Sequence[str]) -> Ratio:
    ratios = by_round(cases, ours, peers)
    return Ratio(median(ratios), min(ratios), max(ratios))


def entry(measurement: Measurement, names: Sequence[str], limits: Limits) -> Entry:
    """Sums up the fastest of the named contenders in each case."""
    cases = measurement.timings
    chosen = [(timings, fastest(timings, names)) for timings in cases]
    winners = list(dict.fromkeys(name for _, name in chosen))
    seconds = geometric_mean(median(timings.seconds[name]) for timings, name in chosen)
    least = [limits.least_seconds(timings.case) for timings in cases]
    shares: dict[str, float] = {}
    for timings, name in chosen:
        for key, share in timings.instructions[name].items():
            shares[key] = max(share, shares.get(key, 0))
    memory = min(measurement.memory[name] for name in winners)
    return Entry(
        name=winners[0] if len(winners) == 1 else " / ".join(sorted({*map(library_of, winners)})),
        seconds=seconds,
        ratio=ratio(cases, measurement.ours, names),
        share_of_limit=geometric_mean(least) / seconds if all(least) else 0,
        peak_bytes=memory.whole,
        instruction_sets=instructions.in_use(shares),
        bytes_beyond_imports=memory.beyond_imports,
    )
