"""Times a workload's contenders by turns, and checks that they compute the same."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from bench.runner import Memory, Runner
from bench.workload import BenchError, Case, Contender, Settings, Workload

OURS = "Pulsatrix"


@dataclass(frozen=True)
class Timings:
    """Of one case, by contender."""

    case: Case
    # For a unit of work, in each round.
    seconds: Mapping[str, Sequence[float]]
    outcomes: Mapping[str, Mapping[str, float]]


@dataclass(frozen=True)
class Measurement:
    workload: Workload
    peers: Sequence[str]
    timings: Sequence[Timings]
    memory: Mapping[str, Memory]


def measure(workload: Workload, peers: Sequence[Contender], settings: Settings) -> Measurement:
    with ExitStack() as stack:
        contenders = (Contender(OURS, workload.ours), *peers)
        runners = [stack.enter_context(Runner(contender)) for contender in contenders]
        timings = [_time_case(workload, case, runners, settings) for case in workload.cases]
        memory = {runner.name: runner.memory() for runner in runners}
    return Measurement(workload, [peer.name for peer in peers], timings, memory)


def _time_case(
    workload: Workload, case: Case, runners: list[Runner], settings: Settings
) -> Timings:
    label = f"{workload.name}, {case.name}"
    results = {runner.name: runner.prepare(settings, case) for runner in runners}
    _require_agreement(f"{label}: the result", results, case.tolerance or workload.tolerance)
    for runner in runners:
        runner.warm_up(workload.repeats)

    seconds: dict[str, list[float]] = {runner.name: [] for runner in runners}
    for round_index in range(settings.rounds):
        first = round_index % len(runners)  # Nobody always goes first.
        for runner in runners[first:] + runners[:first]:
            seconds[runner.name].append(runner.seconds_per_unit())

    outcomes = {runner.name: runner.outcome() for runner in runners}
    for key in outcomes[OURS]:
        values = {name: outcome[key] for name, outcome in outcomes.items()}
        _require_agreement(f"{label}: the {key}", values, workload.outcome_tolerance)
    return Timings(case, seconds, outcomes)


def _require_agreement(what: str, values: Mapping[str, ArrayLike], tolerance: float) -> None:
    ours = np.asarray(values[OURS])
    for name in values.keys() - {OURS}:
        theirs = np.asarray(values[name])
        if ours.shape != theirs.shape:
            raise BenchError(f"{what} has shape {ours.shape}, but that of {name} {theirs.shape}")
        difference = np.abs(ours - theirs).max() / np.abs(theirs).max()
        if not difference <= tolerance:  # NaN fails too.
            raise BenchError(
                f"{what} differs from that of {name} by {difference:.2g}; {tolerance:g} is allowed"
            )
