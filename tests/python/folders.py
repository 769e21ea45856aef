"""Edits to copies of the stored folders."""

import json

import numpy as np


def change(path, **options):
    """Sets options in a JSON file, which is created if necessary."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | options))


def write_safetensors(path, arrays):
    header, content = {}, b""
    for name, array in arrays.items():
        start, content = len(content), content + np.float32(array).tobytes()
        header[name] = {"dtype": "F32", "shape": array.shape, "data_offsets": [start, len(content)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + content)


def add_pooling(folder, normalizes=False, **options):
    """Makes it a folder of sentence-transformers, with these options for the Pooling module."""
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    entries = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (path, kind) in enumerate(modules[: 2 + normalizes])
    ]
    (folder / "modules.json").write_text(json.dumps(entries))
    (folder / "1_Pooling" / "config.json").unlink(missing_ok=True)
    change(folder / "1_Pooling" / "config.json", **options)
    return folder
