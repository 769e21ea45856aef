"""Causal attention, forward and backward."""

from dataclasses import replace
from typing import Any

import numpy as np

from bench import torch_device, torch_ways
from bench.abi import pulsatrix
from bench.arrays import Floats, empty, normal
from bench.workload import Case, Settings, Trial, Workload, repeating

# Batch, heads, length, channels: the layout that PyTorch takes, and that we view transposed.
Shape = tuple[int, int, int, int]
CPU_SHAPE, GPU_SHAPE, QUICK_SHAPE = (1, 12, 1024, 64), (32, 12, 1024, 64), (1, 2, 16, 64)


def shape(settings: Settings) -> Shape:
    return QUICK_SHAPE if settings.quick else GPU_SHAPE if settings.on_gpu else CPU_SHAPE


def operands(settings: Settings) -> list[Floats]:
    """q, k, v and the output's gradient."""
    return [normal(*shape(settings), seed=seed) for seed in range(4)]


def both_passes(sizes: Shape) -> Case:
    """Two products forward and five backward, each over the half of the scores that is seen."""
    batch, heads, length, channels = sizes
    return Case("both passes", flops=7 * batch * heads * length**2 * channels)


def ours(settings: Settings, _: Case) -> Trial:
    px, sizes = pulsatrix(settings), shape(settings)
    lib, null = px.lib, px.null
    dtype = lib.PX_DTYPE_BF16 if settings.on_gpu else None
    arrays = [*operands(settings), *(empty(*sizes) for _ in range(4))]
    q, k, v, dy, y, *gradients = tensors = [px.place(array, dtype) for array in arrays]
    for tensor in tensors:
        px.check(lib.px_view_transpose(tensor, 1, 2, tensor))
    lse, options = px.place(empty(*sizes[:3])), px.options("px_attention_options", causal=1)
    inputs = (px.device, q, k, v, null, options)

    def both() -> None:
        px.check(lib.px_attention(*inputs, y, lse, null))
        px.check(lib.px_attention_backward(*inputs, y, lse, dy, lib.PX_OVERWRITE, *gradients))

    def result() -> Floats:
        both()
        values = empty(4, *sizes)
        for tensor, part in zip((y, *gradients), values, strict=True):
            px.check(lib.px_copy(tensor, px.wrap(np.swapaxes(part, 1, 2))))
        return values

    return Trial(repeating(both), result, wait=px.wait)


def pytorch(settings: Settings, _: Case) -> Trial:
    import torch

    dtype = torch.bfloat16 if settings.on_gpu else torch.float32
    *inputs, dy = (torch_device.place(settings, each).to(dtype) for each in operands(settings))
    inputs = [tensor.requires_grad_() for tensor in inputs]

    def both() -> tuple[Any, ...]:
        y = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
        return y, *torch.autograd.grad(y, inputs, dy)

    return torch_device.trial(settings, both, lambda: torch.stack(both()))


WORKLOAD = Workload(
    name="attention",
    description="Causal attention, 12 heads of 64, length 1024; forward and backward",
    cases=(both_passes(CPU_SHAPE),),
    ours=ours,
    peers=(torch_ways.contender("PyTorch", pytorch),),
    must=1.2,
    goal=1.9,
    slow_peer_reason="PyTorch's fused attention multiplies through MKL, which on AMD's processors "
    "keeps to AVX2 and reaches less than half of the limit.",
)


def on_gpu(settings: Settings) -> Workload:
    sizes = shape(settings)
    description = f"bf16 of {sizes} as (batch, heads, length, channels), causal"
    cases = (both_passes(sizes),)
    # Two units in the last place of the largest result, since both sides round.
    return replace(WORKLOAD, description=description, cases=cases, must=1, goal=1, tolerance=2**-6)
