"""Runs the command."""

import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent.parent
DATA = ROOT / "tests" / "data"
ENCODERS = DATA / "encoders"
PICTURE = ENCODERS / "picture.png"
PARCELS = ROOT / "data" / "tables" / "parcels.csv"
COMMAND = Path(os.environ["PULSATRIX_LIBRARY"]).resolve().with_name("pulsatrix")


def attempt(*arguments, stdin=""):
    line = [COMMAND, *map(str, arguments)]
    return subprocess.run(line, input=stdin, capture_output=True, text=True, timeout=120)


def run(*arguments, stdin=""):
    done = attempt(*arguments, stdin=stdin)
    assert done.returncode == 0, done.stderr
    return done


def results(*arguments, stdin=""):
    """One for each line of JSON."""
    return [json.loads(own) for own in run(*arguments, "--json", stdin=stdin).stdout.splitlines()]


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def refusal(*arguments):
    """The one line that a failure prints. It must leave every file as it was."""
    before, done = files(), attempt(*arguments)
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    (line,) = done.stderr.splitlines()
    assert line.startswith("error: ") and "px_" not in line
    assert files() == before
    return line
