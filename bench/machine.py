"""What the benchmark runs on."""

import platform
import re
import subprocess
import tomllib
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from threadpoolctl import threadpool_info

from bench.abi import pulsatrix
from bench.workload import COMPILED, ROOT, Case, Settings


@dataclass(frozen=True)
class Ceilings:
    flops_per_second: float
    read_bytes_per_second: float

    def least_seconds(self, case: Case) -> float:
        """A case's limit; 0 if it has none."""
        arithmetic = case.flops / self.flops_per_second
        return max(arithmetic, case.traffic_bytes / self.read_bytes_per_second)


def measure_ceilings(threads: int) -> Ceilings:
    output = subprocess.check_output([COMPILED / "probe", str(threads)], text=True)
    return Ceilings(*map(float, output.split()))


def processor() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return str(names[0]) if names else platform.machine()


def versions(settings: Settings) -> dict[str, str]:
    px = pulsatrix(settings)
    found = {"Pulsatrix": px.text(px.lib.px_version())}
    found |= {name: metadata.version(name) for name in ("torch", "onnxruntime", "numpy")}
    for pool in threadpool_info():  # NumPy's BLAS.
        found[pool["internal_api"]] = f"{pool['version']} ({pool.get('architecture')})"
    lock = tomllib.loads((ROOT / "bench" / "crates" / "Cargo.lock").read_text())
    crates = {package["name"]: package["version"] for package in lock["package"]}
    return found | {name: crates[name] for name in ("gemm", "matrixmultiply")}
