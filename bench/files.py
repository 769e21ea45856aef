"""Models and tables that the benchmark generates once, and keeps for later runs."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from bench.workload import COMPILED

# The Makefile empties it when the code that writes these files changes.
FOLDER = COMPILED / "files"
# torch.compile keeps its kernels here, which saves minutes in every run after the first.
COMPILER_CACHE = COMPILED / "inductor"


def generated(name: str, write: Callable[[Path], object]) -> Path:
    """Returns the path of a file or folder, which `write` creates if it does not exist yet."""
    path = FOLDER / name
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            draft = Path(scratch) / name
            write(draft)
            draft.rename(path)
    return path
