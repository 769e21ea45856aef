"""Predictions of models from ONNX files, which every contender loads itself."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import onnx_models, onnx_runtime, openvino_peer, resnets
from bench.abi import pulsatrix
from bench.arrays import empty
from bench.onnx_models import UNET_CLASSES, UNET_SIDE
from bench.workload import Arithmetic, Case, Contender, Settings, Trial, Workload, repeating

Inputs = dict[str, NDArray[Any]]
TEXTS = {"8 x 128 tokens": (8, 128), "1 x 16 tokens": (1, 16)}
ENCODER_LAYERS, ENCODER_WIDTH = 6, 384


@dataclass(frozen=True)
class Work:
    path: Callable[[], Path]
    # The inputs of a case by their names, and the shape of the output.
    operands: Callable[[Case], tuple[Inputs, tuple[int, ...]]]


def texts(case: Case) -> tuple[Inputs, tuple[int, ...]]:
    shape = TEXTS[case.name]
    ids = np.random.default_rng(0).integers(1000, 30000, shape)
    others = {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return {"input_ids": ids, **others}, (*shape, ENCODER_WIDTH)


def image(shape: tuple[int, ...], out: tuple[int, ...], _: Case) -> tuple[Inputs, tuple[int, ...]]:
    return {"input0": resnets.images(1, shape)}, (1, *out)


def ours(work: Work, settings: Settings, case: Case) -> Trial:
    px, (named, shape) = pulsatrix(settings), work.operands(case)
    model = px.create("px_model *", px.lib.px_model_load_onnx, px.device, bytes(work.path()))
    result, placed = empty(*shape), [px.place(own) for own in named.values()]
    inputs, out = px.ffi.new("px_tensor[]", [own[0] for own in placed]), px.place(result)
    predict = repeating(
        lambda: px.check(px.lib.px_model_predict(model, inputs, len(placed), out, 1))
    )
    return px.writing_to(result, out, predict)


def onnx(work: Work, settings: Settings, case: Case) -> Trial:
    named, shape = work.operands(case)
    return onnx_runtime.model_trial(settings, work.path(), named, empty(*shape))


def openvino(work: Work, settings: Settings, case: Case) -> Trial:
    named, shape = work.operands(case)
    return openvino_peer.model_trial(settings, work.path(), "f32", named, empty(*shape))


def workload(name: str, description: str, work: Work, cases: tuple[Case, ...]) -> Workload:
    return Workload(
        name=name,
        description=description,
        cases=cases,
        ours=partial(ours, work),
        peers=(
            Contender("ONNX Runtime", partial(onnx, work), ("onnxruntime",), eager=False),
            Contender("OpenVINO", partial(openvino, work), openvino_peer.IMPORTS, eager=False),
        ),
        must=0.95,
        goal=1.2,
        write_files=work.path,
        process_per_case=True,
    )


def encoder(name: str, file: str, arithmetic: Arithmetic) -> Workload:
    def flops(batch: int, length: int) -> int:
        return (
            2 * batch * length * ENCODER_LAYERS * ENCODER_WIDTH * (12 * ENCODER_WIDTH + 2 * length)
        )

    cases = tuple(Case(own, flops(*shape), arithmetic=arithmetic) for own, shape in TEXTS.items())
    description = f"all-MiniLM-L6-v2 from its published ONNX file; {arithmetic}"
    row = workload(name, description, Work(partial(onnx_models.published, file), texts), cases)
    return replace(row, must=1.0, goal=1.3)


def vision(
    name: str, title: str, architecture: str, products: int, side: int, out: tuple[int, ...]
) -> Workload:
    shape = (3, side, side)
    work = Work(partial(onnx_models.exported, architecture, shape), partial(image, shape, out))
    description = f"{title} from an ONNX file, on one image of {side} x {side}; f32"
    return workload(name, description, work, (Case("an image", 2 * products),))


_CLASSES, _MAP = (resnets.CLASSES,), (UNET_CLASSES, UNET_SIDE, UNET_SIDE)
WORKLOADS = (
    encoder("onnx-minilm", "model.onnx", "f32"),
    # Each contender rounds the inputs of the 36 products to eight bits in its own way.
    replace(encoder("onnx-minilm-int8", "model_quantized.onnx", "int8"), tolerance=0.15),
    vision("onnx-vit", "ViT-B/16", "vit_base_patch16_224", 17_563_828_224, 224, _CLASSES),
    vision("onnx-mobilenet", "MobileNetV3", "mobilenetv3_large_100", 216_589_760, 224, _CLASSES),
    vision("onnx-unet", "A U-Net", "unet", 9_187_622_912, UNET_SIDE, _MAP),
)
