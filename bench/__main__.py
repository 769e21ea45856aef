"""The command line behind `make bench`."""

import argparse
import os
import sys
from pathlib import Path

from bench import fashion_mnist, machine, report, runner
from bench.measure import measure
from bench.workload import ROOT, BenchError, Settings
from bench.workloads import WORKLOADS


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench")
    parser.add_argument("--library", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True, help="the full Fashion-MNIST")
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--peers", choices=("all", "eager"), default="all")
    parser.add_argument("--threads", type=positive, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=positive, default=7)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    library = arguments.library.resolve()
    settings = Settings(library, arguments.data, arguments.threads, arguments.rounds)
    workloads = [WORKLOADS[name] for name in arguments.only]
    if not library.is_file():
        raise BenchError(f"there is no library at {library}")
    if any(workload.needs_data for workload in workloads):
        fashion_mnist.require_full_set(settings.data)
    runner.share_threads(settings.threads)

    ceilings = machine.measure_ceilings(settings.threads)
    print(
        f"{machine.processor()}, {settings.threads} threads, f32:",
        f"FMA peak {ceilings.flops_per_second / 1e9:.0f} GFLOP/s,",
        f"read {ceilings.read_bytes_per_second / 1e9:.1f} GB/s",
    )
    print(", ".join(f"{name} {version}" for name, version in machine.versions(settings).items()))
    print(
        f"A ratio is a peer's time over ours: the median of {settings.rounds} rounds (and range)."
    )

    measurements = []
    for workload in workloads:
        print(f"\n{workload.name}: {workload.description}", flush=True)
        peers = [peer for peer in workload.peers if peer.eager or arguments.peers == "all"]
        measurements.append(measure(workload, peers, settings))
        report.print_details(measurements[-1], ceilings)
    print()
    report.print_summary(measurements, ceilings)
    report.write_json(measurements, ROOT / "build" / "bench.json")


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(f"bench: {error}")
