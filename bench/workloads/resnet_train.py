"""A step of AdamW on ResNet-50."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import resnets, torch_device, torch_ways, training
from bench.abi import pulsatrix
from bench.arrays import Floats
from bench.torch_ways import FOR_IMAGES, Way
from bench.workload import BF16_TOLERANCE, Case, Settings, Trial, Workload

ARCHITECTURE, BATCH = "resnet50", 8
GPU_BATCH = 128
# Each product has two more in the backward pass, but the images get no gradient.
IMAGE_FLOPS = 2 * (3 * resnets.PRODUCTS[ARCHITECTURE] - resnets.STEM_PRODUCTS)
STEP = Case("a step", flops=BATCH * IMAGE_FLOPS)


def labels(batch: int = BATCH) -> NDArray[np.int64]:
    return np.random.default_rng(0).integers(resnets.CLASSES, size=batch)


def ours(settings: Settings, case: Case) -> Trial:
    px = pulsatrix(settings)
    model = resnets.our_model(px, ARCHITECTURE, precision=training.precision(px, case))
    return training.our_trial(px, model, resnets.images(BATCH), labels())


def timm(settings: Settings, case: Case, way: Way) -> Trial:
    model = resnets.timm_model(ARCHITECTURE)
    return peer_trial(settings, case, way, model, (resnets.images(BATCH), labels()))


def peer_trial(
    settings: Settings, case: Case, way: Way, model: Any, batch: tuple[Floats, NDArray[np.int64]]
) -> Trial:
    import torch

    model.train().requires_grad_()
    model.to(torch_device.name(settings), memory_format=torch.channels_last)
    images, targets = (torch_device.place(settings, each) for each in batch)
    images = images.to(memory_format=torch.channels_last)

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
    peers=torch_ways.contenders("timm", timm, FOR_IMAGES, ("timm",)),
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
    tolerance=BF16_TOLERANCE,
    needs_bf16_instructions=True,
    headline="ResNet-50, training; bf16",
)


def gpu_architecture(settings: Settings) -> str:
    return "resnet18" if settings.quick else ARCHITECTURE


def gpu_batch(settings: Settings) -> tuple[Floats, NDArray[np.int64]]:
    if settings.quick:
        # The last layers have one pixel, and a batch norm over fewer values would magnify rounding.
        return resnets.images(32, (3, 8, 8)), labels(32)
    return resnets.images(GPU_BATCH), labels(GPU_BATCH)


def ours_on_gpu(settings: Settings, case: Case) -> Trial:
    px = pulsatrix(settings)
    folder = resnets.folder_without_onnx(gpu_architecture(settings))
    model = px.load_pretrained(folder, precision=training.precision(px, case))
    return training.our_trial(px, model, *gpu_batch(settings))


def torchvision_on_gpu(settings: Settings, case: Case, way: Way) -> Trial:
    import torch

    torch.backends.cudnn.benchmark = True
    model = resnets.torchvision_model(gpu_architecture(settings))
    return peer_trial(settings, case, way, model, gpu_batch(settings))


def on_gpu(settings: Settings) -> Workload:
    return replace(
        WORKLOAD,
        description=f"ResNet-50 in bf16 with f32 weights, batch {GPU_BATCH}, AdamW",
        cases=(replace(STEP, flops=GPU_BATCH * IMAGE_FLOPS, arithmetic="bf16"),),
        ours=ours_on_gpu,
        peers=torch_ways.contenders("PyTorch", torchvision_on_gpu, FOR_IMAGES, ("torchvision",)),
        must=0.9,
        goal=1.2,
        tolerance=BF16_TOLERANCE,
        repeats=1 if settings.quick else 5,
        write_files=partial(resnets.folder_without_onnx, gpu_architecture(settings)),
    )
