"""The machine's peak arithmetic and memory bandwidth, which bound every contender's time."""

import math
import re
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self, get_args

from bench import torch_device
from bench.results import Run
from bench.runner import Runner
from bench.workload import COMPILED, Arithmetic, Case, Contender, Settings, Trial


@dataclass(frozen=True)
class Limits:
    # A multiply-add counts as two. It is empty for a GPU, whose peaks are not measured.
    operations_per_second: Mapping[Arithmetic, float]
    bytes_per_second: float

    def __str__(self) -> str:
        bandwidth = f"{self.bytes_per_second / 1e9:.0f} GB/s"
        if not self.operations_per_second:
            return f"a copy reads and writes {bandwidth}"
        peaks = (f"{peak / 1e9:.0f} in {name}" for name, peak in self.operations_per_second.items())
        return f"billions of operations a second: {', '.join(peaks)}; {bandwidth} from memory"

    @classmethod
    def of(cls, run: Run) -> Self:
        """Reads the limits back from the text in which a run records them."""
        peaks = {name: 1e9 * int(own) for own, name in re.findall(r"(\d+) in (\w+)", run.limits)}
        (bandwidth,) = re.findall(r"(\d+) GB/s", run.limits)
        return cls(peaks, 1e9 * int(bandwidth))

    def with_best_bandwidth(self, runs: Iterable[Run]) -> Self:
        """Neighbours on a shared machine can hold the bandwidth down for a whole run."""
        recorded = (self.of(run).bytes_per_second for run in runs)
        return replace(self, bytes_per_second=max([self.bytes_per_second, *recorded]))

    def _arithmetic_seconds(self, case: Case) -> float:
        peaks = self.operations_per_second
        seconds = case.flops / peaks.get(case.arithmetic, math.inf)
        return seconds + case.float_flops / peaks.get("f32", math.inf)

    def least_seconds(self, case: Case) -> float:
        """Returns the least time in which this machine could do a case, or 0 if it has no limit."""
        return max(self._arithmetic_seconds(case), case.traffic_bytes / self.bytes_per_second)

    def is_compute_bound(self, case: Case) -> bool:
        return self._arithmetic_seconds(case) > case.traffic_bytes / self.bytes_per_second


def measure_limits(settings: Settings, earlier: Limits | None = None) -> Limits:
    """Keeps the best seen: a probe at a slow moment would flatter our share of the limit."""
    if settings.on_gpu:
        return earlier or _gpu_limits(settings)
    output = subprocess.check_output([COMPILED / "probe", str(settings.threads)], text=True)
    *measured, bandwidth = map(float, output.split())
    peaks = dict(zip(get_args(Arithmetic), measured, strict=True))
    # The probe gives 0 for a type without instructions of its own, which is then widened.
    for narrow, wide in (("bf16", "f32"), ("int8", "f32"), ("int4", "int8")):
        peaks[narrow] = max(peaks[narrow], peaks[wide])
    if earlier:
        peaks = {name: max(peaks[name], earlier.operations_per_second[name]) for name in peaks}
        bandwidth = max(bandwidth, earlier.bytes_per_second)
    return Limits(peaks, bandwidth)


def _copy(settings: Settings, case: Case) -> Trial:
    import torch

    source = torch.rand(int(case.traffic_bytes) // 8, device=torch_device.name(settings))
    target = torch.empty_like(source)
    return torch_device.trial(settings, lambda: target.copy_(source), lambda: source[:1])


def _gpu_limits(settings: Settings) -> Limits:
    case = Case("copy", traffic_bytes=1 << (20 if settings.quick else 31))
    with Runner(Contender("PyTorch", _copy)) as runner:
        runner.prepare(settings, case)
        runner.warm_up(None)
        seconds = min(runner.seconds_per_unit() for _ in range(settings.rounds))
    return Limits({}, case.traffic_bytes / seconds)
