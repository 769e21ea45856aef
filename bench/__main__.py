"""The command line behind `make bench`."""

import argparse
import datetime
import sys
import time
import traceback
from pathlib import Path

from bench import checks, machine, processor, report, results
from bench.arguments import common_parser, set_up
from bench.limits import measure_limits
from bench.measure import Measurement, measure
from bench.results import Row, Run
from bench.workload import BenchError, Settings

DEFAULT_ROUNDS, LEAST_PUBLISHED_ROUNDS = 7, 5


def objection_to_run(arguments: argparse.Namespace, settings: Settings) -> str:
    if settings.on_gpu or settings.quick:
        return "only runs on the CPU, at full size, are published"
    if arguments.peers != "all":
        return "it left out the peers that compile a graph"
    if settings.rounds < LEAST_PUBLISHED_ROUNDS:
        return f"it had fewer than {LEAST_PUBLISHED_ROUNDS} rounds"
    return ""


def main() -> None:
    parser = common_parser("bench", DEFAULT_ROUNDS)
    parser.add_argument("--peers", choices=("all", "eager"), default="all")
    parser.add_argument("--json", type=Path, default=results.LAST_RATIOS)
    arguments = parser.parse_args()
    settings, workloads = set_up(arguments)
    offered = frozenset() if settings.on_gpu else processor.current().instruction_sets

    device_name, versions = machine.device_name(settings), machine.versions(settings)
    earlier = results.recorded_on(
        results.machine_name(device_name, settings.threads), results.FOLDER
    )
    limits, load_seconds = measure_limits(settings).with_best_bandwidth(earlier), 0.0
    print(f"{device_name}; {limits}")
    print(", ".join(f"{name} {version}" for name, version in versions.items()))
    if not settings.on_gpu:
        load_seconds = machine.load_seconds(settings)
        print(f"{settings.threads} threads. The processor has {', '.join(sorted(offered)) or '-'}.")
        print(f"Loading the library and opening the CPU takes {1e3 * load_seconds:.2f} ms.")
    print(
        f"A ratio is a peer's time over ours: the median of {settings.rounds} rounds (and range)."
    )

    measurements: list[Measurement] = []
    rows: dict[str, Row] = {}
    failed: list[str] = []
    for workload in workloads:
        print(f"\n{workload.name}: {workload.description}", flush=True)
        peers = [peer for peer in workload.peers if peer.eager or arguments.peers == "all"]
        reason = checks.reason_to_skip(workload, offered)
        if reason or not peers:
            reason = reason or "Skipped, because all of its peers compile a graph."
            rows[workload.name] = Row(workload.name, objection=reason)
            print(reason)
            continue
        started = time.monotonic()
        try:
            measurements.append(measure(workload, workload.our_contenders(), peers, settings))
        except Exception:
            # The other workloads' figures are still worth their half an hour.
            traceback.print_exc()
            rows[workload.name] = Row(workload.name, objection="Failed, so there is no figure.")
            failed.append(workload.name)
            continue
        limits = measure_limits(settings, limits)
        report.print_details(measurements[-1], limits)
        print(f"It took {time.monotonic() - started:.0f} s.", workload.caveat)

    rows |= {each.workload.name: checks.judge(each, limits, offered) for each in measurements}
    ordered = [rows[workload.name] for workload in workloads]
    print(f"\nAt best in this run, {limits}")
    report.print_summary(ordered, measurements)
    report.write_ratios(ordered, settings.device, arguments.json)
    run = Run(
        processor=device_name,
        threads=settings.threads,
        date=datetime.date.today().isoformat(),
        rounds=settings.rounds,
        limits=str(limits),
        load_seconds=load_seconds,
        versions=versions,
        rows=ordered,
        objection=objection_to_run(arguments, settings),
    )
    results.write([run], results.details_beside(arguments.json))
    if settings.quick:
        print("These figures mean nothing: the sizes are tiny, and PyTorch may have used the CPU.")
    if failed:
        raise BenchError(f"{', '.join(failed)} failed, as shown above")


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(f"bench: {error}")
