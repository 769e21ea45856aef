"""A step of AdamW on GPT-2, without dropout."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import gpt2, torch_device
from bench.abi import pulsatrix
from bench.arrays import Floats
from bench.workload import Case, Contender, Settings, Trial, Workload, repeating

CPU_SHAPE, GPU_SHAPE, QUICK_SHAPE = (4, 64), (32, 1024), (2, 8)
RATE, WEIGHT_DECAY = 1e-4, 0.01
# The losses of so many steps are compared, and so the updates between them.
COMPARED_STEPS = 3


def batch_shape(settings: Settings) -> tuple[int, int]:
    return QUICK_SHAPE if settings.quick else GPU_SHAPE if settings.on_gpu else CPU_SHAPE


def batch(settings: Settings) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    rows, length = batch_shape(settings)
    tokens = gpt2.sizes(settings).tokens(rows, length + 1)
    return tokens[:, :-1].copy(), tokens[:, 1:].copy()


def step_case(sizes: gpt2.Sizes, rows: int, length: int) -> Case:
    attention = sizes.n_layer * length * sizes.n_embd
    return Case("a step", flops=6 * rows * length * (sizes.multiplied_weights + attention))


def ours(settings: Settings, _: Case) -> Trial:
    px = pulsatrix(settings)
    lib = px.lib
    precision = lib.PX_PRECISION_BF16 if settings.on_gpu else lib.PX_PRECISION_FULL
    model = gpt2.our_model(px, gpt2.sizes(settings), precision=precision)
    fields = {"learning_rate": RATE, "weight_decay": WEIGHT_DECAY}
    adamw = px.options("px_optimizer_options", lib.PX_OPTIMIZER_ADAMW, **fields)
    optimizer = px.create("px_optimizer *", lib.px_optimizer_create, px.device, adamw)
    inputs, targets = map(px.place, batch(settings))
    loss = lib.PX_LOSS_CROSS_ENTROPY
    step = partial(lib.px_model_train_step, model, optimizer, loss, inputs, 1, targets, 1)

    def result() -> Floats:
        return np.array([px.create("double", step) for _ in range(COMPARED_STEPS)], np.float32)

    return Trial(repeating(lambda: px.check(step(px.null))), result, wait=px.wait)


def pytorch(settings: Settings, _: Case, *, kind: str = "eager") -> Trial:
    import torch

    sizes, device = gpt2.sizes(settings), torch_device.name(settings)
    inputs, targets = (torch_device.place(settings, tokens) for tokens in batch(settings))
    model = gpt2.transformers_model(sizes, device, torch.float32) if kind == "hub" else None
    parameters = dict(model.named_parameters()) if model else gpt2.pytorch_parameters(sizes, device)
    optimizer = torch.optim.AdamW(parameters.values(), RATE, weight_decay=WEIGHT_DECAY, fused=True)

    def batch_loss() -> Any:
        with torch.autocast(device.split(":")[0], torch.bfloat16, enabled=settings.on_gpu):
            if model:
                logits = model(inputs, use_cache=False).logits
            else:
                logits = gpt2.pytorch_logits(sizes, parameters, inputs)
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    compute = torch.compile(batch_loss, fullgraph=True) if kind == "compiled" else batch_loss

    def step() -> Any:
        optimizer.zero_grad()
        loss = compute()
        loss.backward()
        optimizer.step()
        return loss

    def result() -> Any:
        return torch.stack([step() for _ in range(COMPARED_STEPS)])

    return torch_device.trial(settings, step, result)


TRANSFORMERS = Contender("transformers", partial(pytorch, kind="hub"), ("torch", "transformers"))

WORKLOAD = Workload(
    name="gpt2-train",
    description="GPT-2 124M, batch 4, length 64, AdamW",
    cases=(step_case(gpt2.Sizes(), *CPU_SHAPE),),
    ours=ours,
    peers=(
        Contender("PyTorch", pytorch, ("torch",)),
        TRANSFORMERS,
        Contender("torch.compile", partial(pytorch, kind="compiled"), ("torch",), eager=False),
    ),
    must=1.5,
    goal=2.1,
    repeats=1,
)


def on_gpu(settings: Settings) -> Workload:
    rows, length = batch_shape(settings)
    return replace(
        WORKLOAD,
        description=f"GPT-2 124M in bf16 with f32 weights, batch {rows}, length {length}, AdamW",
        cases=(step_case(gpt2.sizes(settings), rows, length),),
        peers=tuple(peer for peer in WORKLOAD.peers if peer is not TRANSFORMERS),
        must=1.0,
        goal=1.1,
        # One unit in the last place of bf16.
        tolerance=2**-7,
        repeats=3,
    )
