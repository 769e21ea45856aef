"""A step of AdamW on ResNet-50."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import resnets, torch_ways, training
from bench.abi import pulsatrix
from bench.torch_ways import Way
from bench.workload import Case, Settings, Trial, Workload

ARCHITECTURE, BATCH = "resnet50", 8
# Each product has two more in the backward pass.
STEP = Case("a step", flops=6 * BATCH * resnets.PRODUCTS[ARCHITECTURE])
WAYS = (Way(channels_last=True), Way(compiled=True, channels_last=True))


def labels() -> NDArray[np.int64]:
    return np.random.default_rng(0).integers(resnets.CLASSES, size=BATCH)


def ours(settings: Settings, case: Case) -> Trial:
    px = pulsatrix(settings)
    model = resnets.our_model(px, ARCHITECTURE, precision=training.precision(px, case))
    return training.our_trial(px, model, resnets.images(BATCH), labels())


def timm(settings: Settings, case: Case, way: Way) -> Trial:
    import torch

    model = resnets.timm_model(ARCHITECTURE).train().requires_grad_()
    both = (model, torch.from_numpy(resnets.images(BATCH)))
    model, images = (each.to(memory_format=torch.channels_last) for each in both)
    targets = torch.from_numpy(labels())

    def batch_loss() -> Any:
        return torch.nn.functional.cross_entropy(model(images), targets)

    loss = torch.compile(batch_loss, fullgraph=True) if way.compiled else batch_loss
    return training.pytorch_trial(settings, case, model.parameters(), loss)


WORK = f"A step of AdamW on ResNet-50, batch {BATCH}"

WORKLOAD = Workload(
    name="resnet50-train",
    description=f"{WORK}; f32",
    cases=(STEP,),
    ours=ours,
    peers=torch_ways.contenders("timm", timm, WAYS, ("timm",)),
    must=1.6,
    goal=2,
    # Adam's first steps follow each gradient's sign, which rounding decides where it is near 0.
    tolerance=1e-3,
    repeats=1,
    write_files=partial(resnets.folder, ARCHITECTURE),
    headline="ResNet-50, training; f32",
)
BF16_WORKLOAD = replace(
    WORKLOAD,
    name="resnet50-train-bf16",
    description=f"{WORK}; bf16 with f32 weights",
    cases=(replace(STEP, arithmetic="bf16"),),
    tolerance=training.BF16_TOLERANCE,
    needs_bf16_instructions=True,
    headline="ResNet-50, training; bf16",
)
