"""Checks that train_mlp follows the CPU's loss curve on other devices, with each optimizer.

Usage: check_loss_curves.py TRAIN_MLP DATA_FOLDER DEVICE...
"""

import gzip
import json
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path

OPTIMIZERS = ("gd", "sgd", "adam", "lbfgs")
EPOCHS = 3
# Few enough for the emulator: two whole batches and a short one.
ROWS = 300
# The loss of an epoch is printed with four decimals.
TOLERANCE = 2e-4


def write_first_rows(source: Path, target: Path) -> None:
    for path in source.glob("*-ubyte.gz"):
        content = gzip.decompress(path.read_bytes())
        start = 4 + 4 * content[3]
        row_bytes = (len(content) - start) // int.from_bytes(content[4:8], "big")
        rest = content[8 : start + ROWS * row_bytes]
        (target / path.stem).write_bytes(content[:4] + ROWS.to_bytes(4, "big") + rest)


def loss_curve(train_mlp: str, data: str, optimizer: str, device: str) -> list[float]:
    """The loss of each epoch, and then that of the final weights."""
    flags = f"--json --optimizer {optimizer} --epochs {EPOCHS} --device {device}".split()
    output = subprocess.check_output([train_mlp, "--data", data, *flags], text=True)
    epochs = [float(loss) for loss in re.findall(r"(?m)^epoch \S+  loss (\S+)", output)]
    return [*epochs, json.loads(output.splitlines()[-1])["loss"]]


def main(train_mlp: str, source: str, *devices: str) -> int:
    strayed = 0
    with tempfile.TemporaryDirectory() as data:
        write_first_rows(Path(source), Path(data))
        for optimizer in OPTIMIZERS:
            expected = loss_curve(train_mlp, data, optimizer, "cpu")
            print(f"{optimizer} on cpu: {expected}")
            if len(expected) != EPOCHS + 1 or not expected[-1] < expected[0]:
                sys.exit("that is not the curve of a model that learns")
            for device in devices:
                found = loss_curve(train_mlp, data, optimizer, device)
                pairs = zip(found, expected, strict=True)
                follows = all(math.isclose(*pair, abs_tol=TOLERANCE) for pair in pairs)
                print(f"  on {device}: {found} {'ok' if follows else 'FAILED'}", flush=True)
                strayed += not follows
    return strayed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 3 else __doc__)
