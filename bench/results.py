"""The figures of a run, as they are printed, stored and published."""

import json
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from bench.workload import ROOT

# It has one file for each kind of processor and number of threads.
FOLDER = ROOT / "bench" / "results"
LAST_RATIOS = ROOT / "build" / "bench.json"


@dataclass(frozen=True)
class Ratio:
    """Another contender's time over ours, across the rounds. More is better for us."""

    median: float
    lowest: float
    highest: float

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.lowest:.2f} to {self.highest:.2f})"


@dataclass(frozen=True)
class Entry:
    """One contender's figures. With several cases they are geometric means."""

    name: str
    seconds: float
    ratio: Ratio
    # It is 0 if the work has no limit.
    share_of_limit: float
    peak_bytes: int
    instruction_sets: list[str]
    # The part of the peak that came after the imports. It is 0 if it was not recorded.
    bytes_beyond_imports: int = 0


@dataclass(frozen=True)
class Row:
    workload: str
    # Both are None if the workload was skipped.
    ours: Entry | None = None
    # It takes the fastest peer of each case, and is named after all that were.
    fastest: Entry | None = None
    peers: list[Entry] = field(default_factory=list)
    # Why no ratio is published, if none is.
    objection: str = ""
    # Whether the fastest peer is so far below the limit that the manual has to say why.
    has_slow_peer: bool = False


@dataclass(frozen=True)
class Run:
    processor: str
    threads: int
    date: str
    rounds: int
    limits: str
    load_seconds: float
    versions: dict[str, str]
    rows: list[Row]
    # Why the whole run cannot be published, if it cannot.
    objection: str = ""

    @property
    def machine(self) -> str:
        return machine_name(self.processor, self.threads)


def machine_name(processor: str, threads: int) -> str:
    return f"{processor}, {threads} thread{'s' * (threads != 1)}"


def details_beside(ratios: Path) -> Path:
    """Returns where a run keeps all its figures, given the file of its ratios."""
    return ratios.with_stem(f"{ratios.stem}-details")


def write(runs: list[Run], path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    # Four digits are more than any timing here can support.
    rounded = json.loads(json.dumps(list(map(asdict, runs))), parse_float=_four_digits)
    path.write_text(json.dumps(rounded, indent=1) + "\n")


def _four_digits(number: str) -> float:
    return float(f"{float(number):.4g}")


def read(path: Path) -> list[Run]:
    def build(fields: dict[str, Any]) -> object:
        """JSON's objects come innermost first, and each kind has a key of its own."""
        kinds = {"median": Ratio, "peak_bytes": Entry, "workload": Row, "processor": Run}
        return next((kind(**fields) for key, kind in kinds.items() if key in fields), fields)

    runs: list[Run] = json.loads(path.read_text(), object_hook=build)
    return runs


def _file_of(machine: str, folder: Path) -> Path:
    return folder / f"{re.sub('[^a-z0-9]+', '-', machine.lower())}.json"


def recorded_on(machine: str, folder: Path) -> list[Run]:
    path = _file_of(machine, folder)
    return read(path) if path.exists() else []


def record(run: Run, folder: Path) -> None:
    """Replaces the rows that `run` has measured on its kind of machine, and keeps all others."""
    renewed = {row.workload for row in run.rows}
    earlier = [
        replace(old, rows=[row for row in old.rows if row.workload not in renewed])
        for old in recorded_on(run.machine, folder)
    ]
    write([each for each in (*earlier, run) if each.rows], _file_of(run.machine, folder))


def recorded(folder: Path) -> list[list[Run]]:
    """Returns the runs of each kind of machine, oldest first."""
    return [read(path) for path in sorted(folder.glob("*.json"))]
