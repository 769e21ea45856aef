"""A ResNet's prediction for one image."""

from dataclasses import replace
from functools import partial
from typing import Any

from bench import onnx_runtime, openvino_peer, resnets, torch_device, torch_ways, training
from bench.abi import pulsatrix
from bench.arrays import empty
from bench.resnets import CLASSES
from bench.torch_ways import FOR_IMAGES, Way
from bench.workload import Arithmetic, Case, Contender, Settings, Trial, Workload, repeating


def ours(architecture: str, settings: Settings, _: Case, *, bf16_option: str = "") -> Trial:
    px = pulsatrix(settings)
    lib, logits = px.lib, empty(1, CLASSES)
    options = {"dtype": lib.PX_DTYPE_BF16, "precision": lib.PX_PRECISION_BF16}
    chosen = {bf16_option: options[bf16_option]} if bf16_option else {}
    model = resnets.our_model(px, architecture, **chosen)
    image, out = px.place(resnets.images(1)), px.place(logits)
    predict = repeating(lambda: px.check(lib.px_model_predict(model, image, 1, out, 1)))
    return px.writing_to(logits, out, predict)


def pytorch(architecture: str, settings: Settings, case: Case, way: Way) -> Trial:
    import torch

    both = (resnets.timm_model(architecture), torch.from_numpy(resnets.images(1)))
    model, image = (each.to(memory_format=torch.channels_last) for each in both)
    if way.compiled:
        # Freezing folds the batch norms, and packs the weights once.
        model = torch.compile(model, fullgraph=True, options={"freezing": True})

    def predict() -> Any:
        with torch.no_grad(), training.autocast(settings, case):
            return model(image)

    return torch_device.trial(settings, predict)


def onnx(architecture: str, settings: Settings, _: Case) -> Trial:
    path, inputs = resnets.folder(architecture) / "model.onnx", {"input0": resnets.images(1)}
    return onnx_runtime.model_trial(settings, path, inputs, empty(1, CLASSES))


def openvino(architecture: str, settings: Settings, case: Case) -> Trial:
    path, out = resnets.folder(architecture) / "model.onnx", empty(1, CLASSES)
    inputs = {"input0": resnets.images(1)}
    return openvino_peer.model_trial(settings, path, case.arithmetic, inputs, out)


def workload(name: str, architecture: str, arithmetic: Arithmetic = "f32") -> Workload:
    peers = [
        Contender("OpenVINO", partial(openvino, architecture), openvino_peer.IMPORTS, eager=False),
        *torch_ways.contenders("PyTorch", partial(pytorch, architecture), FOR_IMAGES, ("timm",)),
    ]
    if arithmetic == "f32":  # ONNX Runtime has no bf16 convolution for x86.
        prepare = partial(onnx, architecture)
        peers.insert(0, Contender("ONNX Runtime", prepare, ("onnxruntime",), eager=False))
    title = architecture.replace("resnet", "ResNet-")
    return Workload(
        name=name,
        description=f"{title} on one image of 224 x 224; {arithmetic}",
        cases=(Case("an image", 2 * resnets.PRODUCTS[architecture], arithmetic=arithmetic),),
        ours=partial(ours, architecture),
        peers=tuple(peers),
        must=1.1,
        goal=1.3,
        write_files=partial(resnets.folder, architecture),
        headline=f"{title}, one image; {arithmetic}" if architecture == "resnet50" else "",
    )


WORKLOADS = (
    workload("resnet", "resnet18"),
    workload("resnet50", "resnet50"),
    replace(
        workload("resnet50-bf16", "resnet50", "bf16"),
        ours={
            f"bf16 {option}": partial(ours, "resnet50", bf16_option=option)
            for option in ("dtype", "precision")
        },
        must=1.0,
        goal=1.2,
        # Each of the 53 layers rounds its result to eight bits.
        tolerance=0.03,
        needs_bf16_instructions=True,
    ),
)
