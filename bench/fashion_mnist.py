"""Reads Fashion-MNIST, in the same way for every contender."""

import gzip
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bench.arrays import Floats, empty
from bench.workload import BenchError

TRAINING_ROWS = 60_000
PIXELS = 784
CLASSES = 10

IMAGES_HEADER_BYTES = 16
LABELS_HEADER_BYTES = 8


@dataclass(frozen=True)
class Split:
    images: Floats
    labels: NDArray[np.int64]


def require(folder: Path, *, full: bool) -> None:
    advice = "install Debian's dataset-fashion-mnist, or pass DATA=dir with its four .gz files"
    for split in ("train", "t10k"):
        for path in _paths(folder, split):
            if not path.is_file():
                raise BenchError(f"{path} is missing: {advice}")
    rows = len(_read(_paths(folder, "train")[1], LABELS_HEADER_BYTES))
    if full and rows != TRAINING_ROWS:
        raise BenchError(f"{folder} has {rows} training rows, not {TRAINING_ROWS}: {advice}")


def load(folder: Path, split: str, rows: int | None = None) -> Split:
    """Loads "train" or "t10k", with the pixels divided by 255, and cut or repeated to `rows`."""
    images_path, labels_path = _paths(folder, split)
    labels = _read(labels_path, LABELS_HEADER_BYTES).astype(np.int64)
    pixels = _read(images_path, IMAGES_HEADER_BYTES).reshape(len(labels), PIXELS)
    if rows is not None and rows != len(labels):
        picked = np.arange(rows) % len(labels)
        pixels, labels = pixels[picked], labels[picked]
    images = empty(*pixels.shape)
    np.divide(pixels, np.float32(255), out=images)
    return Split(images, labels)


def _paths(folder: Path, split: str) -> tuple[Path, Path]:
    return folder / f"{split}-images-idx3-ubyte.gz", folder / f"{split}-labels-idx1-ubyte.gz"


def _read(path: Path, header_bytes: int) -> NDArray[np.uint8]:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)
