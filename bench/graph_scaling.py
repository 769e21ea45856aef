"""Prints the microseconds for each node that building and planning take, at growing sizes.

Run `python -m bench.graph_scaling` where the Python package can be imported.
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

import pulsatrix as px

BATCH = np.ones((2, 8), np.float32)
ROUNDS = 5


def build(model: px.Model, nodes: int) -> None:
    """Residual blocks, each with a norm, a dense layer, two slices and a concatenation."""
    x = model.input([8])
    while int(x) < nodes:
        y = model.dense(model.layer_norm(x), 8, activation="relu")
        x = x + model.concat([y[:, 4:], y[:, :4]], 1)


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure(nodes: int) -> list[float]:
    """Each call is the first of its kind, so it compiles a plan."""
    model = px.Model()
    steps: list[Callable[[], object]] = [
        partial(build, model, nodes),
        partial(model.predict, BATCH),
        partial(model.loss_and_gradient, "mse", BATCH, BATCH),
        partial(model.explain, BATCH),
    ]
    return [1e6 * seconds_of(step) / nodes for step in steps]


if __name__ == "__main__":
    print("   nodes    build  predict gradient  explain")
    for size in [100, 1000, 10_000]:
        medians = np.median([measure(size) for _ in range(ROUNDS)], 0)
        print(f"{size:8}", *(f"{own:8.1f}" for own in medians))
