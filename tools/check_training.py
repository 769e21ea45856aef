"""Checks that the examples reach the promised figures on the full Fashion-MNIST.

Usage: check_training.py EXAMPLES_FOLDER FULL_SET_FOLDER
"""

import json
import subprocess
import sys

# The command, a figure of the JSON line, and the range that it must be in.
PROMISES = [
    ("train_mlp --optimizer adam --epochs 10", "test_accuracy", 0.875, 1.0),
    (
        "train_mlp --optimizer gd --loss mse --lr 0.02 --momentum 0.9 --epochs 500",
        "loss",
        0.0,
        0.15,
    ),
    ("train_mlp --optimizer lbfgs --loss mse --history 10 --epochs 100", "loss", 0.0, 0.151),
    ("train_cnn --epochs 3", "test_accuracy", 0.87, 1.0),
]


def main(examples: str, data: str) -> int:
    broken = 0
    for flags, figure, lowest, highest in PROMISES:
        program, *rest = flags.split()
        command = [f"{examples}/{program}", "--data", data, "--json", *rest]
        last_line = subprocess.check_output(command, text=True).splitlines()[-1]
        kept = lowest <= json.loads(last_line)[figure] <= highest
        print(f"{flags}\n  {last_line}")
        print(f"  {figure} from {lowest} to {highest}: {'ok' if kept else 'FAILED'}", flush=True)
        broken += not kept
    return broken


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 3 else __doc__)
