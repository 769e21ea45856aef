"""Generates the speed tables of the README and the manual, and the chart, from `results`.

--record first adds the last run of `make bench` to the results. --check changes nothing, and fails
if a page differs from what would be generated.
"""

import argparse
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from bench import chart, checks, results
from bench.formats import duration, markdown_table, megabytes, percent
from bench.limits import Limits
from bench.results import Entry, Row, Run
from bench.workload import OURS, ROOT, BenchError, library_of
from bench.workloads import ON_REQUEST, WORKLOADS

ALL_WORKLOADS = WORKLOADS | ON_REQUEST


def rows_of(runs: Sequence[Run]) -> list[Row]:
    """Returns a machine's rows in the benchmark's order, without those of retired workloads."""
    by_name = {row.workload: row for run in runs for row in run.rows}
    return [
        checks.reconsider(by_name[name], workload)
        for name, workload in ALL_WORKLOADS.items()
        if name in by_name
    ]


def fastest_peers(runs: Sequence[Run]) -> dict[str, Entry]:
    return {row.workload: row.fastest for row in rows_of(runs) if row.fastest and not row.objection}


def headlines(machines: Sequence[Sequence[Run]]) -> str:
    def cell(peer: Entry | None) -> str:
        if not peer:
            return "Not measured"
        ratio = f"{peer.ratio.median:.2f}"
        return f"{ratio} of {library_of(peer.name)}{' (slower)' * (float(ratio) < 1)}"

    columns = [fastest_peers(runs) for runs in machines]
    return markdown_table(
        ["Work", *(runs[0].machine for runs in machines)],
        [
            [workload.headline, *(cell(column.get(name)) for column in columns)]
            for name, workload in WORKLOADS.items()
            if workload.headline
        ],
    )


def workloads_table() -> str:
    rows = [[f"`{name}`", workload.description] for name, workload in ALL_WORKLOADS.items()]
    return markdown_table(["Workload", "Work"], rows)


def runs_table(runs: Sequence[Run]) -> str:
    """Describes the runs that a machine's rows come from."""
    limits = [Limits.of(run) for run in runs]
    kinds = list(dict.fromkeys(kind for own in limits for kind in own.operations_per_second))
    table = []
    for run, own in zip(runs, limits, strict=True):
        names = ", ".join(f"`{row.workload}`" for row in run.rows)
        peaks = (own.operations_per_second.get(kind) for kind in kinds)
        table.append(
            [
                "All" + " others" * (len(runs) > 1) if run is runs[0] else names,
                run.date,
                run.versions.get(OURS, "-"),
                str(run.rounds),
                " / ".join(f"{peak / 1e9:.0f}" if peak else "-" for peak in peaks),
                f"{own.bytes_per_second / 1e9:.0f}",
                duration(run.load_seconds),
            ]
        )
    header = ["Workloads", "Date", OURS, "Rounds", f"Limit in GOP/s, {' / '.join(kinds)}"]
    header += ["Limit in GB/s", "Time to load the library and open the CPU"]
    return markdown_table(header, table[1:] + table[:1])


def peer_versions(runs: Sequence[Run]) -> str:
    versions: dict[str, dict[str, None]] = {}
    for run in runs:
        for name, version in run.versions.items():
            versions.setdefault(name, {})[version] = None
    listed = (f"{name} {' or '.join(own)}" for name, own in versions.items() if name != OURS)
    return f"The peers' versions: {', '.join(listed)}."


def figures(runs: Sequence[Run]) -> str:
    """Makes one machine's section."""
    table, notes = [], dict[str, list[str]]()
    for row in rows_of(runs):
        workload, label = ALL_WORKLOADS[row.workload], f"`{row.workload}`"
        note = row.objection or workload.caveat or workload.slow_peer_reason * row.has_slow_peer
        if note:
            notes.setdefault(note, []).append(label)
        if row.ours and row.fastest and not row.objection:
            ours, peer = row.ours, row.fastest
            table.append(
                [
                    label + " (see below)" * bool(note),
                    duration(ours.seconds),
                    peer.name,
                    ", ".join(peer.instruction_sets) or "-",
                    str(peer.ratio),
                    f"{percent(ours.share_of_limit)} / {percent(peer.share_of_limit)}",
                    f"{megabytes(ours.peak_bytes)} / {megabytes(peer.peak_bytes)}",
                    " / ".join(
                        megabytes(own.bytes_beyond_imports) if own.bytes_beyond_imports else "-"
                        for own in (ours, peer)
                    ),
                ]
            )
    header = [
        "Workload",
        "Our time",
        "Fastest peer",
        "Its instructions",
        "Ratio (range)",
        "Share of the limit, ours / the peer's",
        "Peak MB, ours / the peer's",
        "The same without imports",
    ]
    parts = [
        f"### {runs[0].machine}",
        markdown_table(header, table),
        "\n".join(f"- {', '.join(labels)}: {note}" for note, labels in notes.items()),
        runs_table(runs),
        peer_versions(runs),
    ]
    return "\n\n".join(filter(None, parts))


def with_blocks(path: Path, blocks: Mapping[str, str]) -> str:
    """Returns a page with new text between each pair of `<!-- NAME -->` and `<!-- /NAME -->`."""
    text = path.read_text()
    for name, block in blocks.items():
        found = re.search(f"<!-- {name} -->(.*?)<!-- /{name} -->", text, re.DOTALL)
        if not found:
            raise BenchError(f"{path} has no place marked <!-- {name} --> and <!-- /{name} -->")
        text = f"{text[: found.start(1)]}\n\n{block}\n\n{text[found.end(1) :]}"
    return text


def pages(root: Path, machines: Sequence[Sequence[Run]]) -> dict[Path, str]:
    charted = {
        runs[0].machine: {
            name: peer
            for name, peer in fastest_peers(runs).items()
            if name in WORKLOADS and not WORKLOADS[name].caveat
        }
        for runs in machines
    }
    readme, manual = root / "README.md", root / "docs" / "performance.md"
    blocks = {
        "generated workloads": workloads_table(),
        "generated figures": "\n\n".join(map(figures, machines)),
    }
    return {
        readme: with_blocks(readme, {"generated speed": headlines(machines)}),
        manual: with_blocks(manual, blocks),
        root / "docs" / "pictures" / "speed.svg": chart.draw(charted),
    }


def record(details: Path, folder: Path) -> None:
    if not details.exists():
        raise BenchError(f"{details} is missing: run `make bench` first")
    (run,) = results.read(details)
    if run.objection:
        raise BenchError(f"the last run is not published: {run.objection}")
    results.record(run, folder)


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench.publish", description=__doc__)
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--record", action="store_true")
    modes.add_argument("--check", action="store_true")
    arguments = parser.parse_args()
    if arguments.record:
        record(results.details_beside(results.LAST_RATIOS), results.FOLDER)
    for path, text in pages(ROOT, results.recorded(results.FOLDER)).items():
        if not arguments.check:
            path.write_text(text)
        elif path.read_text() != text:
            raise BenchError(f"{path} is out of date: run `python -m bench.publish`")


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(f"bench: {error}")
