"""Keeps each contender in a process of its own, with its own threads and its own peak memory."""

import importlib
import math
import multiprocessing
import os
import re
import time
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from bench import instructions
from bench.arrays import Floats
from bench.workload import BenchError, Case, Contender, Settings, Trial

TIMING_SECONDS = 0.1
# The system samples a busy thread a few hundred times a second.
SAMPLED_TIMINGS = 3
NAP_SECONDS = 0.02
MAX_NAPS = 250
# A larger result is sampled, because it travels between processes.
MAX_COMPARED = 1 << 24
SAMPLE_STEP = 61


@dataclass(frozen=True, order=True)
class Memory:
    """Peak resident bytes."""

    whole: int
    beyond_imports: int


def share_threads(threads: int) -> None:
    """Gives all libraries in the processes started from now on the same thread count."""
    for library in ("OMP", "MKL", "OPENBLAS", "RAYON", "MATMUL"):
        os.environ[f"{library}_NUM_THREADS"] = str(threads)
    os.environ["POLARS_MAX_THREADS"] = str(threads)
    # These would keep OpenBLAS from choosing its best kernels.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)


class Runner:
    """The driver's end. Each method returns only once the contender's threads sleep."""

    def __init__(self, contender: Contender) -> None:
        self.name = contender.name
        self._contender = contender
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._imports_bytes = self._process.submit(_import, contender).result()
        self._repeats = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.shutdown()

    def prepare(self, settings: Settings, case: Case) -> Floats:
        """Sets a case up, and returns its result."""
        return self._process.submit(_prepare, self._contender, settings, case).result()

    def warm_up(self, repeats: int | None) -> instructions.Shares:
        """Runs the case untimed, and returns the instructions that it was seen to use."""
        self._repeats, shares = self._process.submit(_warm_up, repeats).result()
        return shares

    def seconds_per_unit(self) -> float:
        return self._process.submit(_time, self._repeats).result()

    def outcome(self) -> Mapping[str, float]:
        return self._process.submit(_outcome).result()

    def memory(self) -> Memory:
        peak = self._process.submit(_status_bytes, "VmHWM").result()
        return Memory(peak, peak - self._imports_bytes)


# All below runs in the contender's process.

_trial: Trial
_on_gpu = False


def _import(contender: Contender) -> int:
    for module in contender.imports:
        importlib.import_module(module)
    if contender.setup:
        contender.setup()
    return _status_bytes("VmRSS")


def _prepare(contender: Contender, settings: Settings, case: Case) -> Floats:
    global _trial, _on_gpu
    _on_gpu = settings.on_gpu
    globals().pop("_trial", None)  # The last case's operands must not add to this one's peak.
    _trial = contender.prepare(settings, case)
    result = _trial.result()
    _wait_until_idle()
    return result if result.size <= MAX_COMPARED else result.ravel()[::SAMPLE_STEP].copy()


def _warm_up(repeats: int | None) -> tuple[int, instructions.Shares]:
    """Returns the repeats for one timing, and the instructions that were sampled."""
    if repeats is None:
        repeats = 1
        while (seconds := _run(repeats)[0]) < TIMING_SECONDS / 4:
            repeats *= 4
        repeats = math.ceil(repeats * TIMING_SECONDS / seconds)
        sampled_repeats = SAMPLED_TIMINGS * repeats
    else:
        sampled_repeats = repeats
    if _on_gpu:
        _run(repeats)
        return repeats, {}
    with instructions.sampled() as shares:
        _run(sampled_repeats)
    _wait_until_idle()
    return repeats, shares


def _time(repeats: int) -> float:
    seconds, units = _run(repeats)
    _wait_until_idle()
    return seconds / units


def _outcome() -> Mapping[str, float]:
    outcome = _trial.outcome()
    _wait_until_idle()
    return outcome


def _run(repeats: int) -> tuple[float, int]:
    start = time.perf_counter()
    units = _trial.run(repeats)
    _trial.wait()
    return time.perf_counter() - start, units


def _wait_until_idle() -> None:
    """Pools spin for a while after their work, and would take cores from the next contender."""
    if _on_gpu:  # A driver's threads need not sleep, and the work is not on these cores.
        return
    for _ in range(MAX_NAPS):
        before = time.process_time()
        time.sleep(NAP_SECONDS)
        if time.process_time() - before < NAP_SECONDS / 20:
            return
    raise BenchError("a contender's threads never sleep: unset OMP_WAIT_POLICY and its like")


def _status_bytes(field: str) -> int:
    # Unlike getrusage, this does not inherit the parent's peak.
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)
