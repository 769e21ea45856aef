"""What the benchmark runs on, and the versions of what it runs."""

import subprocess
import tomllib
from importlib import metadata
from statistics import median

from bench import lxt_peer, processor
from bench.abi import pulsatrix
from bench.workload import COMPILED, OURS, ROOT, Settings

LOADS = 21
PACKAGES = ("torch", "numpy")
CPU_PACKAGES = (
    "transformers",
    "peft",
    "timm",
    "onnxruntime",
    "openvino",
    "llama-cpp-python",
    "polars",
    "zennit",
)


def load_seconds(settings: Settings) -> float:
    """Returns the time to load the library and open the CPU, as a median over new processes."""
    command = [COMPILED / "load", settings.library]
    return median(float(subprocess.check_output(command)) for _ in range(LOADS))


def device_name(settings: Settings) -> str:
    if not settings.on_gpu:
        return processor.current().name
    px = pulsatrix(settings)
    card = px.results("px_device_properties")
    px.check(px.lib.px_device_describe(px.device, card))
    return f"{px.text(card.name)} as {settings.device}"


def versions(settings: Settings) -> dict[str, str]:
    px = pulsatrix(settings)
    found = {OURS: px.text(px.lib.px_version())}
    found |= {name: metadata.version(name) for name in PACKAGES}
    return found if settings.on_gpu else found | _cpu_peers()


def _cpu_peers() -> dict[str, str]:
    from threadpoolctl import threadpool_info

    found = {name: metadata.version(name) for name in CPU_PACKAGES}
    beside_lxt = {
        own.name: own.version for own in metadata.distributions(path=[str(lxt_peer.FOLDER)])
    }
    found |= {"lxt": beside_lxt["lxt"], "LXT's transformers": beside_lxt["transformers"]}
    found |= {pool["internal_api"]: pool["version"] for pool in threadpool_info()}  # NumPy's BLAS.
    lock = tomllib.loads((ROOT / "bench" / "crates" / "Cargo.lock").read_text())
    crates = {package["name"]: package["version"] for package in lock["package"]}
    return found | {f"the {name} crate": crates[name] for name in ("gemm", "matrixmultiply")}
