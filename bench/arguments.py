"""The flags that `make bench` and `make bench-compare` share."""

import argparse
import os
import re
from pathlib import Path

from bench import fashion_mnist, runner
from bench.workload import BenchError, Settings, Workload
from bench.workloads import ON_REQUEST, WORKLOADS, gpu_workloads


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def device(text: str) -> str:
    if not re.fullmatch(r"cpu|(cuda|hip):\d+", text):
        raise ValueError(text)
    return text


def common_parser(program: str, default_rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=program)
    parser.add_argument("--library", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True, help="Fashion-MNIST")
    parser.add_argument("--only", nargs="+", metavar="WORKLOAD")
    parser.add_argument("--threads", type=positive, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=positive, default=default_rounds)
    parser.add_argument("--device", type=device, default="cpu", help="cpu, cuda:N or hip:N")
    parser.add_argument("--quick", action="store_true", help="tiny sizes for an emulated GPU")
    return parser


def require_library(path: Path) -> Path:
    if not path.is_file():
        raise BenchError(f"there is no library at {path}")
    return path.resolve()


def set_up(arguments: argparse.Namespace) -> tuple[Settings, list[Workload]]:
    """Checks the flags before anything is timed, and returns the workloads that they ask for."""
    settings = Settings(
        require_library(arguments.library),
        arguments.data,
        arguments.threads,
        arguments.rounds,
        arguments.device,
        arguments.quick,
    )
    usual = gpu_workloads(settings) if settings.on_gpu else WORKLOADS
    known = usual if settings.on_gpu else usual | ON_REQUEST
    if unknown := [name for name in arguments.only or () if name not in known]:
        raise BenchError(
            f"{settings.device} has no workload {', '.join(unknown)}; it has {', '.join(known)}"
        )
    workloads = [known[name] for name in arguments.only or usual]
    if any(workload.needs_data for workload in workloads):
        fashion_mnist.require(settings.data, full=not settings.on_gpu)
    runner.share_threads(settings.threads)
    return settings, workloads
