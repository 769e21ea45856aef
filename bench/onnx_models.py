"""The benchmark's ONNX files: a published sentence encoder, and exports with random weights."""

import shutil
from pathlib import Path
from typing import Any

from bench import files, resnets

SENTENCE_ENCODER = "Xenova/all-MiniLM-L6-v2"
UNET_WIDTHS, UNET_SIDE, UNET_CLASSES = (32, 64, 128, 256), 256, 2


def published(name: str) -> Path:
    def write(path: Path) -> None:
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(SENTENCE_ENCODER, f"onnx/{name}"), path)

    return files.generated(f"minilm-{name}", write)


def _unet() -> Any:
    import torch
    from torch import nn

    def block(inputs: int, outputs: int) -> Any:
        layers: list[Any] = []
        for channels in (inputs, outputs):
            convolution = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
        return nn.Sequential(*layers)

    class UNet(nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            narrow = UNET_WIDTHS[-2::-1]
            self.down = nn.ModuleList(map(block, (3, *UNET_WIDTHS), UNET_WIDTHS))
            self.spread = nn.ModuleList(nn.ConvTranspose2d(2 * own, own, 2, 2) for own in narrow)
            self.up = nn.ModuleList(block(2 * own, own) for own in narrow)
            self.head = nn.Conv2d(UNET_WIDTHS[0], UNET_CLASSES, 1)

        def forward(self, x: Any) -> Any:
            levels = [self.down[0](x)]
            for down in self.down[1:]:
                levels.append(down(nn.functional.max_pool2d(levels[-1], 2)))
            x = levels.pop()
            for spread, up in zip(self.spread, self.up, strict=True):
                x = up(torch.cat([spread(x), levels.pop()], 1))
            return self.head(x)

    return resnets.with_our_weights(UNet())


def exported(architecture: str, shape: tuple[int, ...]) -> Path:
    """The architecture is "unet", or one of timm's."""

    def write(path: Path) -> None:
        import torch

        model = _unet() if architecture == "unet" else resnets.timm_model(architecture)
        example = (torch.from_numpy(resnets.images(1, shape)),)
        torch.onnx.export(model, example, path, dynamo=False, input_names=["input0"])

    return files.generated(f"{architecture}.onnx", write)
