"""The command line behind `make bench-compare`, which times two builds of the library by turns."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

from bench import ratios
from bench.arguments import common_parser, require_library, set_up
from bench.formats import duration, megabytes, print_table
from bench.measure import Measurement, measure
from bench.workload import BenchError, Case, Contender, Prepare, Settings, Trial

DEFAULT_ROUNDS = 9
# Together they cover products, convolution, attention and updates, in a few minutes.
DEFAULT_WORKLOADS = [
    "gemm",
    "mlp",
    "resnet50",
    "resnet50-train",
    "llm-decode-bf16",
    "llm-prompt-bf16",
    "llm-train",
    "lrp-gpt2",
]
BASE = "base"


def with_library(path: Path, prepare: Prepare, settings: Settings, case: Case) -> Trial:
    return prepare(replace(settings, library=path), case)


def verdict(speedups: Sequence[float]) -> str:
    """Applies the two-sided sign test at 5% to the rounds. It needs at least six of them."""
    wins, losses = sum(each > 1 for each in speedups), sum(each < 1 for each in speedups)
    as_rare = sum(math.comb(wins + losses, count) for count in range(min(wins, losses) + 1))
    if 2 * as_rare > 0.05 * 2 ** (wins + losses):
        return "no clear change"
    return "faster" if wins > losses else "slower"


def lines(measurement: Measurement, label: str) -> list[list[str]]:
    """Makes a line for the workload, and if it has several cases one for each of them."""
    (new,), all_cases = measurement.ours, measurement.timings
    parts = [(label, all_cases)]
    if len(all_cases) > 1:
        parts += [(f"  {timings.case.name}", [timings]) for timings in all_cases]
    table = [
        [
            name,
            *(
                duration(geometric_mean(median(timings.seconds[build]) for timings in cases))
                for build in (BASE, new)
            ),
            str(ratios.ratio(cases, [new], [BASE])),
            verdict(ratios.by_round(cases, [new], [BASE])),
            "differ" if any(timings.differences[BASE] for timings in cases) else "equal",
        ]
        for name, cases in parts
    ]
    table[0] += [megabytes(measurement.memory[build].whole) for build in (BASE, new)]
    return table


def main() -> None:
    parser = common_parser("bench.compare", DEFAULT_ROUNDS)
    parser.add_argument("--base", type=Path, required=True, help="the other build's library")
    arguments = parser.parse_args()
    base_library = require_library(arguments.base)
    if arguments.device == "cpu":
        arguments.only = arguments.only or DEFAULT_WORKLOADS
    settings, workloads = set_up(arguments)

    table = [["", "base", "new", "speed-up", "verdict", "results", "base MB", "new MB"]]
    for workload in workloads:
        ways = workload.our_contenders()
        for new in ways:
            label = f"{workload.name} ({new.name})" if len(ways) > 1 else workload.name
            print(f"Timing {label}", flush=True)
            base = Contender(BASE, partial(with_library, base_library, new.prepare))
            table += lines(measure(workload, [new], [base], settings), label)
    print(f"\nA speed-up is the base's time over the new build's, in {settings.rounds} rounds.")
    print_table(table)


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(f"bench: {error}")
