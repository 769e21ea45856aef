"""What a file in `workloads` has to describe."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from bench.arrays import Floats

ROOT = Path(__file__).resolve().parent.parent
# Where the Makefile puts what it compiles from `native` and `crates`.
COMPILED = ROOT / "target" / "bench"
OURS = "Pulsatrix"

# The type in which products are multiplied. Each has its own peak on a processor. In int4, only the
# weights have four bits, and the other factors have eight.
Arithmetic = Literal["f32", "bf16", "int8", "int4"]
INTEGER_ARITHMETIC = ("int8", "int4")
# One unit in the last place of the largest value.
BF16_TOLERANCE = 2**-7


class BenchError(Exception):
    """The benchmark cannot go on; the message says why."""


@dataclass(frozen=True)
class Settings:
    library: Path
    data: Path
    threads: int
    rounds: int
    device: str = "cpu"
    # Tiny sizes, to try the benchmark itself on an emulated GPU.
    quick: bool = False

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"


@dataclass(frozen=True)
class Case:
    """One shape or op, with the arithmetic and the traffic that set its limit."""

    name: str
    flops: float = 0
    traffic_bytes: float = 0
    # Instead of the workload's, for a coarser dtype.
    tolerance: float | None = None
    arithmetic: Arithmetic = "f32"
    # Further arithmetic that stays in f32, as attention does in a quantized model.
    float_flops: float = 0


@dataclass(frozen=True)
class Trial:
    """A case as one contender runs it."""

    # Does the work so many times, and returns how many units of it (calls, evaluations) that was.
    run: Callable[[int], int]
    # Computes, before any timing, what all contenders must agree on.
    result: Callable[[], Floats]
    # What the timed runs achieved, such as an accuracy.
    outcome: Callable[[], Mapping[str, float]] = dict
    # Returns when a GPU has done the work that `run` queued.
    wait: Callable[[], object] = lambda: None


# It runs in the contender's own process, so it must be a module's function or a partial of one.
Prepare = Callable[[Settings, Case], Trial]


@dataclass(frozen=True)
class Contender:
    """One way to run one library."""

    # The library, and after a comma the way in which it is run: "PyTorch, compiled".
    name: str
    prepare: Prepare
    # Loaded ahead of `prepare`, to tell the memory of the work from that of the imports.
    imports: tuple[str, ...] = ()
    # False for those that compile a graph first, which PEERS=eager leaves out.
    eager: bool = True
    # A module's function that runs after those imports, and counts as one of them.
    setup: Callable[[], None] | None = None


def library_of(contender_name: str) -> str:
    return contender_name.partition(",")[0]


@dataclass(frozen=True)
class Workload:
    name: str
    # It is printed with the results, and goes into the manual.
    description: str
    cases: tuple[Case, ...]
    # If the library offers several ways to do the work, each has a name and the fastest counts.
    ours: Prepare | Mapping[str, Prepare]
    peers: tuple[Contender, ...]
    # The targets are ratios to the fastest peer of each case.
    must: float
    goal: float
    must_in_each_case: float = 0
    # The targets are then shares of the limit, not ratios to a peer.
    against_limit: bool = False
    # The largest difference between results, as a share of the largest value.
    tolerance: float = 1e-4
    # The same for outcomes, which rounding and shuffling drive apart.
    outcome_tolerance: float = 0
    # Of one timing; training fixes it so that all get equally far. None fits it to the speed.
    repeats: int | None = None
    needs_data: bool = False
    # Without them a peer would emulate bf16, which nobody does for speed, so the row is skipped.
    needs_bf16_instructions: bool = False
    # Writes the files that the contenders read. It runs first, in a process of its own.
    write_files: Callable[[], object] | None = None
    # Gives each case new processes. A model that one case loads then adds to no other's peak.
    process_per_case: bool = False
    # False where the peers' work is not vector arithmetic, as in parsing or a graph search.
    is_vectorized: bool = True
    # Why the fastest peer stays far below the limit. Without a reason such a row is withheld.
    slow_peer_reason: str = ""
    # Why the comparison is not between equals. It keeps the workload out of the chart.
    caveat: str = ""
    # The words for the work in the README's table, which lists only those that have them.
    headline: str = ""

    def our_contenders(self) -> list[Contender]:
        if callable(self.ours):
            return [Contender(OURS, self.ours)]
        return [Contender(f"{OURS}, {way}", prepare) for way, prepare in self.ours.items()]


def repeating(call: Callable[[], object], units: int = 1) -> Callable[[int], int]:
    """Makes a trial's `run` of a call that does so many units of work."""

    def run(repeats: int) -> int:
        for _ in range(repeats):
            call()
        return repeats * units

    return run


def writing_to(out: Floats, run: Callable[[int], int]) -> Trial:
    """Makes a trial whose result is what one run leaves in `out`."""

    def result() -> Floats:
        out.fill(float("nan"))
        run(1)
        return out

    return Trial(run, result)
