"""Writes the licences of the crates that are compiled into the library and the command."""

import argparse
import json
import re
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
LICENCE_FILE = re.compile("(un)?licen[cs]e|copying|copyright|notice", re.IGNORECASE)
RULE = "=" * 79
OPENING = """\
Pulsatrix contains the Rust standard library, which is under the licence MIT OR Apache-2.0 with
copyright of the Rust Project Contributors, and the crates below. Their licence files follow.
"""


def cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked"], cwd=ROOT, encoding="utf-8")


def linked_crates(target: str) -> list[dict[str, Any]]:
    tree = cargo("tree", "--edges=normal,no-proc-macro", "--prefix=none", f"--target={target}")
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    known = json.loads(cargo("metadata", "--format-version=1", f"--filter-platform={target}"))
    crates = (own for own in known["packages"] if own["source"])
    return [own for own in crates if (own["name"], f"v{own['version']}") in linked]


def notices(target: str) -> str:
    lines, users = [OPENING], defaultdict(list)
    for crate in linked_crates(target):
        name, folder = f"{crate['name']} {crate['version']}", Path(crate["manifest_path"]).parent
        facts = [crate["license"], *crate["authors"], crate["repository"]]
        lines.append(f"{name}: {', '.join(filter(None, facts))}")
        for path in sorted(folder.iterdir()):
            if path.is_file() and LICENCE_FILE.match(path.name):
                users[path.read_text("utf-8", "replace").strip()].append(name)
    lines += [f"\n{RULE}\n{', '.join(names)}\n{RULE}\n\n{text}" for text, names in users.items()]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("built", type=Path, help="the folder of the build, which gets NOTICES.txt")
    parser.add_argument("--target", help="the system that it was built for, if not this one")
    arguments = parser.parse_args()
    host = ["rustc", "--print", "host-tuple"]
    target = arguments.target or subprocess.check_output(host, text=True).strip()
    (arguments.built / "NOTICES.txt").write_text(notices(target), "utf-8")


if __name__ == "__main__":
    main()
