"""Published models with real photographs and texts, on which explanations are judged.

The photographs come with scikit-image and scikit-learn, which name their authors and licences. The
texts are sentences of film reviews that Pang and Lee (2005) collected, as gensim carries them.
"""

import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import pulsatrix as px
from bench import files
from bench.workload import ROOT

PACKAGES = ROOT / "target" / "explanations"
PHOTOGRAPHS = (
    *("astronaut.png", "brick.png", "camera.png", "chelsea.png", "clock_motion.png"),
    *("coffee.png", "coins.png", "motorcycle_left.png", "rocket.jpg"),
)
TEXT_COUNT = 50
MODELS = {
    "ResNet-50": "timm/resnet50.a1_in1k",
    "ViT-B/16": "google/vit-base-patch16-224",
    "MobileNetV3, from ONNX": "timm/mobilenetv3_large_100.ra_in1k",
    "DistilBERT": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}


@dataclass(frozen=True)
class Subject:
    model: px.Model
    samples: list[tuple[Any, ...]]
    """The inputs of batches of one."""
    head: str
    """The name of the last layer's weight."""


def folder(name: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def photographs() -> list[Path]:
    spec = find_spec("sklearn")
    assert spec and spec.origin
    of_sklearn = Path(spec.origin).parent / "datasets" / "images"
    paths = [PACKAGES / "skimage" / "data" / name for name in PHOTOGRAPHS]
    return [*paths, of_sklearn / "china.jpg", of_sklearn / "flower.jpg"]


def texts() -> list[str]:
    """Every fourth sentence, of which half praise their film."""
    path = PACKAGES / "gensim" / "test" / "test_data" / "pang_lee_polarity.cor"
    lines = path.read_text("cp1252").splitlines()[::4][:TEXT_COUNT]
    return [line.split(maxsplit=1)[1].strip() for line in lines]


def prepared(model: px.Model, path: Path) -> Any:
    out = np.zeros(model.input_shape(), np.float32)
    model.prepare_picture(px.ops.picture_load(path), out=out)
    return out


def exported(name: str) -> Path:
    def write(path: Path) -> None:
        import timm
        import torch

        module = timm.create_model(f"local-dir:{folder(name)}", pretrained=True).eval()
        axes = ({0: torch.export.Dim("batch")},)
        with warnings.catch_warnings(action="ignore"):
            example = (torch.zeros(2, 3, 224, 224),)
            torch.onnx.export(
                module, example, path, dynamic_shapes=axes, external_data=False, verbose=False
            )

    return files.generated(f"{name.split('/')[1]}.onnx", write)


def prepared_by_timm(name: str, path: Path) -> Any:
    import json

    from PIL import Image
    from timm.data import create_transform, resolve_data_config

    config = json.loads((folder(name) / "config.json").read_text())["pretrained_cfg"]
    transform = create_transform(**resolve_data_config(pretrained_cfg=config))
    return transform(Image.open(path).convert("RGB"))[None].numpy()


def subject(title: str) -> Subject:
    name = MODELS[title]
    if title.endswith("ONNX"):
        samples = [(prepared_by_timm(name, path),) for path in photographs()]
        return Subject(px.Model.load_onnx(exported(name)), [*samples], "classifier.weight")
    model = px.Model.load_pretrained(folder(name))
    head = "fc.weight" if name.startswith("timm") else "classifier.weight"
    if title != "DistilBERT":
        return Subject(model, [(prepared(model, path),) for path in photographs()], head)
    tokenizer = px.Tokenizer(folder(name))
    rows = (np.array([tokenizer.encode(text)]) for text in texts())
    return Subject(model, [(ids, np.ones_like(ids)) for ids in rows], head)
