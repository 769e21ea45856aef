"""Checks that train_mlp reaches the promised figures on the full Fashion-MNIST.

Usage: check_training.py TRAIN_MLP FULL_SET_FOLDER
"""

import json
import subprocess
import sys

# The flags, a figure of the JSON line, and the range that it must be in.
PROMISES = [
    ("--optimizer adam --epochs 10", "test_accuracy", 0.875, 1.0),
    ("--optimizer gd --loss mse --lr 0.02 --momentum 0.9 --epochs 500", "loss", 0.0, 0.15),
    ("--optimizer lbfgs --loss mse --history 10 --epochs 100", "loss", 0.0, 0.151),
]


def main(train_mlp: str, data: str) -> int:
    broken = 0
    for flags, figure, lowest, highest in PROMISES:
        command = [train_mlp, "--data", data, "--json", *flags.split()]
        last_line = subprocess.check_output(command, text=True).splitlines()[-1]
        kept = lowest <= json.loads(last_line)[figure] <= highest
        print(f"{flags}\n  {last_line}")
        print(f"  {figure} from {lowest} to {highest}: {'ok' if kept else 'FAILED'}", flush=True)
        broken += not kept
    return broken


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 3 else __doc__)
