"""Turns timings into ratios: a peer's time over ours, so more is better for us."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median

from bench.measure import OURS, Measurement, Timings

BEST = "best per shape"


@dataclass(frozen=True)
class Ratio:
    """Over the rounds."""

    median: float
    lowest: float
    highest: float

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.lowest:.2f} to {self.highest:.2f})"


def rivals(measurement: Measurement) -> list[str]:
    """The peers, beginning with the one that the targets refer to."""
    return [BEST] * measurement.workload.against_best + list(measurement.peers)


def ratio(cases: Sequence[Timings], peer: str) -> Ratio:
    """Pairs the timings of each round, and takes the geometric mean of the cases."""
    by_case = [_by_round(timings, peer) for timings in cases]
    by_round = [geometric_mean(ratios) for ratios in zip(*by_case, strict=True)]
    return Ratio(median(by_round), min(by_round), max(by_round))


def _by_round(timings: Timings, peer: str) -> list[float]:
    seconds = timings.seconds
    if peer == BEST:
        peer = min(seconds.keys() - {OURS}, key=lambda name: median(seconds[name]))
    return [theirs / ours for theirs, ours in zip(seconds[peer], seconds[OURS], strict=True)]
