"""timm's ResNets with random weights, the same in every contender."""

import json
import math
import zlib
from pathlib import Path
from typing import Any

from bench import files
from bench.abi import Pulsatrix
from bench.arrays import Floats, normal

IMAGE_SHAPE, CLASSES = (3, 224, 224), 1000
# The multiply-adds for one image.
PRODUCTS = {"resnet18": 1_814_073_344, "resnet50": 4_089_184_256}
# Those of the first convolution, which is the same in both.
STEM_PRODUCTS = 112**2 * 64 * 3 * 7**2


def images(count: int, shape: tuple[int, ...] = IMAGE_SHAPE) -> Floats:
    return normal(count, *shape, seed=0)


def _weight(name: str, shape: tuple[int, ...]) -> Floats:
    deviation = math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1
    values = normal(*shape, seed=zlib.crc32(name.encode()), deviation=deviation)
    if len(shape) == 1 and name.endswith(("weight", "running_var")):
        values += 1
    # With large residual branches a random network is chaotic in training, and no two libraries'
    # losses would agree.
    if name.endswith("bn3.weight"):
        values /= 8
    return values


def timm_model(architecture: str) -> Any:
    import timm

    return with_our_weights(timm.create_model(architecture))


def torchvision_model(architecture: str) -> Any:
    """It has timm's layers and names, and comes with more installations of PyTorch."""
    import torchvision

    return with_our_weights(torchvision.models.get_model(architecture))


def with_our_weights(model: Any) -> Any:
    import torch

    model.eval().requires_grad_(False)
    for name, values in model.state_dict().items():
        if values.is_floating_point():
            values.copy_(torch.from_numpy(_weight(name, tuple(values.shape))))
    return model


def _save(model: Any, architecture: str, path: Path) -> None:
    from safetensors.torch import save_file

    path.mkdir()
    (path / "config.json").write_text(json.dumps({"architecture": architecture}))
    save_file(model.state_dict(), path / "model.safetensors")


def folder_without_onnx(architecture: str) -> Path:
    def write(path: Path) -> None:
        _save(torchvision_model(architecture), architecture, path)

    return files.generated(f"{architecture}-weights", write)


def folder(architecture: str) -> Path:
    """Returns the model as a timm folder, with its ONNX file beside the weights."""

    def write(path: Path) -> None:
        import torch

        model = timm_model(architecture)
        _save(model, architecture, path)
        names = {"input_names": ["input0"], "output_names": ["out"]}
        example = (torch.from_numpy(images(1)),)
        torch.onnx.export(model, example, path / "model.onnx", dynamo=False, **names)

    return files.generated(architecture, write)


def our_model(px: Pulsatrix, architecture: str, **options: int) -> Any:
    return px.load_pretrained(folder(architecture), **options)
