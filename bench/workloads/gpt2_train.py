"""A step of AdamW on GPT-2, without dropout."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import gpt2, torch_device, torch_ways, training
from bench.abi import pulsatrix
from bench.torch_ways import COMPILED, EAGER, Way
from bench.workload import BF16_TOLERANCE, Case, Settings, Trial, Workload

CPU_SHAPE, GPU_SHAPE, QUICK_SHAPE = (4, 64), (32, 1024), (2, 8)


def batch_shape(settings: Settings) -> tuple[int, int]:
    return QUICK_SHAPE if settings.quick else GPU_SHAPE if settings.on_gpu else CPU_SHAPE


def batch(settings: Settings) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    rows, length = batch_shape(settings)
    tokens = gpt2.sizes(settings).tokens(rows, length + 1)
    return tokens[:, :-1].copy(), tokens[:, 1:].copy()


def step_case(sizes: gpt2.Sizes, rows: int, length: int) -> Case:
    attention = sizes.n_layer * length * sizes.n_embd
    return Case("a step", flops=6 * rows * length * (sizes.multiplied_weights + attention))


def ours(settings: Settings, case: Case) -> Trial:
    px = pulsatrix(settings)
    model = gpt2.our_model(px, gpt2.sizes(settings), precision=training.precision(px, case))
    return training.our_trial(px, model, *batch(settings))


def pytorch(settings: Settings, case: Case, way: Way) -> Trial:
    import torch

    sizes = gpt2.sizes(settings)
    inputs, targets = (torch_device.place(settings, tokens) for tokens in batch(settings))
    parameters = gpt2.pytorch_parameters(sizes, torch_device.name(settings))

    def batch_loss() -> Any:
        return training.next_token_loss(gpt2.pytorch_logits(sizes, parameters, inputs), targets)

    loss = torch.compile(batch_loss, fullgraph=True) if way.compiled else batch_loss
    return training.pytorch_trial(settings, case, parameters.values(), loss)


WORKLOAD = Workload(
    name="gpt2-train",
    description=(
        "A step of AdamW on GPT-2 124M, batch 4, length 64. The peer's model is written on "
        "PyTorch's fused attention and GELU, which is faster than transformers' own"
    ),
    cases=(step_case(gpt2.Sizes(), *CPU_SHAPE),),
    ours=ours,
    peers=torch_ways.contenders("PyTorch", pytorch, torch_ways.FOR_TRANSFORMERS),
    must=1.8,
    goal=2.1,
    repeats=1,
)


def on_gpu(settings: Settings) -> Workload:
    rows, length = batch_shape(settings)
    return replace(
        WORKLOAD,
        description=f"GPT-2 124M in bf16 with f32 weights, batch {rows}, length {length}, AdamW",
        cases=(replace(step_case(gpt2.sizes(settings), rows, length), arithmetic="bf16"),),
        peers=torch_ways.contenders("PyTorch", pytorch, (EAGER, COMPILED)),
        must=1.0,
        goal=1.1,
        tolerance=BF16_TOLERANCE,
        repeats=3,
    )
