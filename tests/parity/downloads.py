from pathlib import Path

import pytest
from huggingface_hub import snapshot_download


def download(name):
    """A model's folder with its tokenizer. Without it the test is skipped."""
    patterns = {
        "allow_patterns": ["*.json", "*.txt", "model.safetensors"],
        "ignore_patterns": ["onnx/*", "openvino/*"],
    }
    try:
        return Path(snapshot_download(name, **patterns))
    except OSError as error:
        pytest.skip(f"{name} is neither cached nor within reach: {error}")
