import contextlib
import os
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download


@contextlib.contextmanager
def skipping_without(name, error=OSError):
    """Skips the test if something cannot be fetched or imported. In CI, that is a failure."""
    try:
        yield
    except error as cause:
        if "CI" in os.environ:
            raise
        pytest.skip(f"{name} is not available: {cause}", allow_module_level=True)


def download(name, files=("*.json", "*.txt", "model.safetensors")):
    """A model's folder, by default with its tokenizer."""
    patterns = {"allow_patterns": list(files), "ignore_patterns": ["onnx/*", "openvino/*"]}
    with skipping_without(name):
        return Path(snapshot_download(name, **patterns))
