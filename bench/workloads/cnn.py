"""An epoch of a network with two convolutions, each with relu and a max pool, and a dense layer."""

import math
from functools import partial
from typing import Any

import numpy as np

from bench import torch_ways
from bench.abi import Pulsatrix
from bench.arrays import Floats, normal
from bench.epoch import BATCH, Network, ours, pytorch
from bench.fashion_mnist import CLASSES, TRAINING_ROWS
from bench.torch_ways import FOR_IMAGES
from bench.workload import Case, Workload

SIDE, FIRST, SECOND = 28, 16, 32
FEATURES = SECOND * (SIDE // 4) ** 2
WEIGHT_SHAPES = ((FIRST, 1, 3, 3), (SECOND, FIRST, 3, 3), (CLASSES, FEATURES))
# Each layer has a product forward and one for its weights, and all but the first one for its input.
PRODUCTS = (
    2 * SIDE**2 * 9 * FIRST + 3 * (SIDE // 2) ** 2 * 9 * FIRST * SECOND + 3 * FEATURES * CLASSES
)


def first_weights() -> Floats:
    parts: list[Floats] = []
    for seed, shape in enumerate(WEIGHT_SHAPES):
        weight = normal(math.prod(shape), seed=seed, deviation=math.prod(shape[1:]) ** -0.5)
        parts += [weight, np.zeros(shape[0], np.float32)]
    return np.concatenate(parts)


def our_layers(px: Pulsatrix, model: Any, node: int) -> None:
    lib, add = px.lib, partial(px.create, "px_node")
    padded = px.options("px_window_options", kernel=[3, 3], padding=[1, 1])
    halving = px.options("px_window_options", kernel=[2, 2])
    for outputs in (FIRST, SECOND):
        node = add(
            lib.px_model_conv2d, model, px.null, node, outputs, padded, 1, lib.PX_UNARY_RELU, 0
        )
        node = add(lib.px_model_pool2d, model, node, lib.PX_POOL_MAX, halving, 0)
    node = add(lib.px_model_flatten, model, node)
    add(lib.px_model_dense, model, px.null, node, CLASSES, lib.PX_UNARY_IDENTITY, 0)


def pytorch_layers() -> Any:
    from torch import nn

    def block(inputs: int, outputs: int) -> list[Any]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)]

    return nn.Sequential(
        *block(1, FIRST), *block(FIRST, SECOND), nn.Flatten(), nn.Linear(FEATURES, CLASSES)
    )


NETWORK = Network((1, SIDE, SIDE), our_layers, pytorch_layers, first_weights)

WORKLOAD = Workload(
    name="cnn",
    description=(
        f"An epoch of Adam on Fashion-MNIST, batch {BATCH}, with 3 x 3 convolutions of {FIRST} "
        f"and {SECOND} channels, each with relu and a max pool, and a dense layer"
    ),
    cases=(Case("an epoch", flops=2 * TRAINING_ROWS * PRODUCTS),),
    ours=partial(ours, NETWORK),
    peers=torch_ways.contenders("PyTorch", partial(pytorch, NETWORK), FOR_IMAGES),
    must=2,
    goal=3.5,
    tolerance=1e-3,
    outcome_tolerance=0.03,
    repeats=1,
    needs_data=True,
    slow_peer_reason=(
        "With so few channels, PyTorch spends about as long on separate passes for relu, pooling "
        "and copies as in its convolutions."
    ),
)
