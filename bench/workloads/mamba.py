"""Mamba's selective scan, forward and backward."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bench import torch_ways
from bench.abi import pulsatrix
from bench.arrays import Floats, empty, normal
from bench.workload import Case, Contender, Settings, Trial, Workload, repeating

# Batch, length, channels, states.
Shape = tuple[int, int, int, int]
CPU_SHAPE, GPU_SHAPE, QUICK_SHAPE = (2, 512, 768, 16), (16, 1024, 768, 16), (1, 20, 8, 16)


def shape(settings: Settings) -> Shape:
    return QUICK_SHAPE if settings.quick else GPU_SHAPE if settings.on_gpu else CPU_SHAPE


def operands(sizes: Shape) -> list[Floats]:
    """x, z, a, b, c, d and the output's gradient. Steps and rates are those of a new model."""
    batch, length, channels, states = sizes
    x, z, dy = (normal(batch, length, channels, seed=seed) for seed in range(3))
    b, c = (normal(batch, length, states, seed=seed) for seed in (3, 4))
    a = empty(channels, states)
    a[:] = -np.arange(1, states + 1)
    z -= 4
    return [x, z, a, b, c, normal(channels, seed=5), dy]


def joined(results: Sequence[Floats]) -> Floats:
    """Sums of many terms are scaled down, so that one tolerance serves all."""
    terms = (max(1, results[0].size / each.size) for each in results)
    parts = [each.ravel() / math.sqrt(count) for each, count in zip(results, terms, strict=True)]
    return np.concatenate(parts, dtype=np.float32)


def both_passes(sizes: Shape) -> Case:
    """For each state and step, an exponential of 16 operations in each pass, and 20 besides."""
    return Case("both passes", flops=52 * math.prod(sizes))


def through_abi(settings: Settings, sizes: Shape) -> Trial:
    px = pulsatrix(settings)
    lib, null = px.lib, px.null
    arrays = operands(sizes)
    *inputs, dy = (px.place(array) for array in arrays)
    y, *gradients = (px.place(empty(*array.shape)) for array in (arrays[0], *arrays[:-1]))
    start = (px.device, *inputs, null)

    def both() -> None:
        px.check(lib.px_mamba_forward(*start, y, null))
        px.check(lib.px_mamba_backward(*start, dy, null, lib.PX_OVERWRITE, *gradients, null))

    def result() -> Floats:
        both()
        return joined([px.read(tensor) for tensor in (y, *gradients)])

    return Trial(repeating(both), result, wait=px.wait)


def ours(settings: Settings, _: Case) -> Trial:
    return through_abi(settings, shape(settings))


def ours_on_the_cpu(settings: Settings, _: Case) -> Trial:
    return through_abi(replace(settings, device="cpu"), shape(settings))


def mambapy(settings: Settings, _: Case) -> Trial:
    import torch
    from mambapy.mamba import MambaBlock

    *inputs, dy = (torch.from_numpy(each) for each in operands(shape(settings)))
    x, z, *rest = inputs = [tensor.requires_grad_() for tensor in inputs]

    def both() -> tuple[Any, ...]:
        # Its parallel scan, which reads nothing of the block.
        y = MambaBlock.selective_scan(None, x, torch.nn.functional.softplus(z), *rest)
        return y, *torch.autograd.grad(y, inputs, dy)

    return Trial(repeating(both), lambda: joined([each.detach().numpy() for each in both()]))


WORKLOAD = Workload(
    name="mamba",
    description="Mamba's scan, batch 2, length 512, 768 channels, 16 states; forward and backward",
    cases=(both_passes(CPU_SHAPE),),
    ours=ours,
    peers=(torch_ways.contender("mambapy", mambapy, ("mambapy.mamba",)),),
    must=15,
    goal=40,
    caveat="The peer is written in plain PyTorch ops, with no fused kernel.",
)


def on_gpu(settings: Settings) -> Workload:
    sizes = shape(settings)
    return replace(
        WORKLOAD,
        description=f"the scan of {sizes} as (batch, length, channels, states)",
        cases=(both_passes(sizes),),
        peers=(Contender("our CPU path", ours_on_the_cpu),),
        must=10,
        goal=50,
        caveat="",
    )
