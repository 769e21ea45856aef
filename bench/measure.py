"""Times a workload's contenders by turns, and checks that they compute the same."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing import get_context

import numpy as np
from numpy.typing import ArrayLike

from bench.instructions import Shares
from bench.runner import Memory, Runner
from bench.workload import BenchError, Case, Contender, Settings, Workload


@dataclass(frozen=True)
class Timings:
    """Of one case, by contender."""

    case: Case
    # For a unit of work, in each round.
    seconds: Mapping[str, Sequence[float]]
    outcomes: Mapping[str, Mapping[str, float]]
    instructions: Mapping[str, Shares]
    # Between each result and the first contender's, as a share of the largest value.
    differences: Mapping[str, float]


@dataclass(frozen=True)
class Measurement:
    workload: Workload
    ours: Sequence[str]
    peers: Sequence[str]
    timings: Sequence[Timings]
    memory: Mapping[str, Memory]


def measure(
    workload: Workload, ours: Sequence[Contender], peers: Sequence[Contender], settings: Settings
) -> Measurement:
    if workload.write_files:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            process.submit(workload.write_files).result()
    singly = [(case,) for case in workload.cases]
    timings, peaks = [], []
    for cases in singly if workload.process_per_case else [workload.cases]:
        with ExitStack() as stack:
            runners = [stack.enter_context(Runner(contender)) for contender in (*ours, *peers)]
            timings += [_time_case(workload, case, runners, settings) for case in cases]
            peaks.append({runner.name: runner.memory() for runner in runners})
    memory = {name: max(own[name] for own in peaks) for name in peaks[0]}
    our_names, peer_names = ([each.name for each in side] for side in (ours, peers))
    return Measurement(workload, our_names, peer_names, timings, memory)


def _time_case(
    workload: Workload, case: Case, runners: list[Runner], settings: Settings
) -> Timings:
    label = f"{workload.name}, {case.name}"
    results = {runner.name: runner.prepare(settings, case) for runner in runners}
    tolerance = case.tolerance or workload.tolerance
    differences = _require_agreement(f"{label}: the result", results, tolerance)
    instructions = {runner.name: runner.warm_up(workload.repeats) for runner in runners}

    seconds: dict[str, list[float]] = {runner.name: [] for runner in runners}
    for round_index in range(settings.rounds):
        first = round_index % len(runners)  # Nobody always goes first.
        for runner in runners[first:] + runners[:first]:
            seconds[runner.name].append(runner.seconds_per_unit())

    outcomes = {runner.name: runner.outcome() for runner in runners}
    for key in outcomes[runners[0].name]:
        values = {name: outcome[key] for name, outcome in outcomes.items()}
        _require_agreement(f"{label}: the {key}", values, workload.outcome_tolerance)
    return Timings(case, seconds, outcomes, instructions, differences)


def _require_agreement(
    what: str, values: Mapping[str, ArrayLike], tolerance: float
) -> dict[str, float]:
    """Compares all values with the first, and returns their differences."""
    ours, differences = np.asarray(next(iter(values.values()))), {}
    for name, value in values.items():
        theirs = np.asarray(value)
        if ours.shape != theirs.shape:
            raise BenchError(f"{what} has shape {ours.shape}, but that of {name} {theirs.shape}")
        difference = differences[name] = float(np.abs(ours - theirs).max() / np.abs(theirs).max())
        if not difference <= tolerance:  # NaN fails too.
            raise BenchError(
                f"{what} differs from that of {name} by {difference:.2g}; {tolerance:g} is allowed"
            )
    return differences
