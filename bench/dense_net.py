"""The 784-128-10 network of `mlp`, with the same first weights for every contender."""

from typing import Any

import numpy as np

from bench.abi import Pulsatrix
from bench.arrays import Floats, normal
from bench.epoch import Network
from bench.fashion_mnist import CLASSES, PIXELS, TRAINING_ROWS

HIDDEN = 128
# Each layer has a product forward and one for its weights; only the second has one for its input.
FLOPS_PER_PASS = 2 * TRAINING_ROWS * (2 * PIXELS * HIDDEN + 3 * HIDDEN * CLASSES)


def first_weights() -> Floats:
    """All parameters end to end, in the order that both libraries list them."""
    return np.concatenate(
        [
            normal(HIDDEN * PIXELS, seed=1, deviation=(2 / PIXELS) ** 0.5),
            np.zeros(HIDDEN, np.float32),
            normal(CLASSES * HIDDEN, seed=2, deviation=(1 / HIDDEN) ** 0.5),
            np.zeros(CLASSES, np.float32),
        ]
    )


def our_layers(px: Pulsatrix, model: Any, node: int) -> None:
    lib = px.lib
    for units, activation in ((HIDDEN, lib.PX_UNARY_RELU), (CLASSES, lib.PX_UNARY_IDENTITY)):
        node = px.create("px_node", lib.px_model_dense, model, px.null, node, units, activation, 0)


def pytorch_layers() -> Any:
    from torch import nn

    return nn.Sequential(
        nn.Linear(PIXELS, HIDDEN), nn.ReLU(inplace=True), nn.Linear(HIDDEN, CLASSES)
    )


NETWORK = Network((PIXELS,), our_layers, pytorch_layers, first_weights)
