"""Finds the files of a model that is named as on Hugging Face."""

import glob
import json
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, Literal, TypeAlias

from pulsatrix.errors import FormatError, IoError
from pulsatrix.types import FilePath

Part: TypeAlias = Literal["config", "weights", "tokenizer"]

_WORD = r"\w[\w.-]*"
_FILE_ENDINGS = (".gguf", ".json", ".safetensors", ".onnx", ".txt")
_INDEX = "model.safetensors.index.json"
_SENTENCE_CONFIGS = ["sentence_bert_config.json", "config_sentence_transformers.json"]
_FILES: dict[Part, list[str]] = {
    "config": [
        "config.json",
        "generation_config.json",
        "preprocessor_config.json",
        "modules.json",
        *_SENTENCE_CONFIGS,
    ],
    "weights": ["model.safetensors", _INDEX, "adapter_config.json", "adapter_model.safetensors"],
    "tokenizer": [
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "chat_template.jinja",
        "chat_template.json",
        "additional_chat_templates/tool_use.jinja",
        *_SENTENCE_CONFIGS,
    ],
}
_VOCABULARIES = ["vocab.json", "merges.txt", "vocab.txt"]


def resolve(path: FilePath, parts: Collection[Part] = tuple(_FILES)) -> FilePath:
    """Returns a local path for a path, a name such as "owner/model", or "owner/model/file.gguf".

    Only a string that is no existing path is taken for a name. The files that the library reads
    for `parts` are then downloaded to the cache of `huggingface_hub`, unless they are there.
    """
    if not isinstance(path, str) or os.path.lexists(path):
        return path
    if found := re.fullmatch(rf"({_WORD}/{_WORD})/((?:{_WORD}/)*{_WORD}\.gguf)", path, re.ASCII):
        name, file = found.groups()
        local = _download(path, name, _gguf_pieces(file)) / file
        if not local.exists():
            raise IoError(f"{name} on Hugging Face has no file {file}")
        return local
    if not re.fullmatch(rf"({_WORD}/)?{_WORD}", path, re.ASCII) or path.endswith(_FILE_ENDINGS):
        return path
    folder = _download(path, path, [file for part in parts for file in _FILES[part]])
    try:
        further = _further_files(folder, parts)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise FormatError(f"{path}: {_INDEX} or modules.json is damaged: {error!r}") from None
    folder = _download(path, path, further) if further else folder
    if not folder.is_dir():
        raise IoError(f"{path} on Hugging Face has no {' or '.join(parts)}")
    return folder


def _gguf_pieces(file: str) -> list[str]:
    if not (found := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", file)):
        return [file]
    return [f"{found[1]}-{piece + 1:05}-of-{found[2]}.gguf" for piece in range(int(found[2]))]


def _further_files(folder: Path, parts: Collection[Part]) -> list[str]:
    """The files that the first ones name, or that stand in for missing ones."""
    files = []
    if "config" in parts:
        modules = _read(folder / "modules.json") or []
        files += [f"{own['path']}/config.json" for own in modules if "Pooling" in own["type"]]
    needs_shards = "weights" in parts and not (folder / "model.safetensors").exists()
    if needs_shards and (index := _read(folder / _INDEX)):
        files += sorted(set(map(str, index["weight_map"].values())))
    if "tokenizer" in parts and not (folder / "tokenizer.json").exists():
        files += _VOCABULARIES
    return files


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else None


def _download(path: str, name: str, files: Iterable[str]) -> Path:
    """Returns the model's folder in the cache. A file that the model lacks is no error."""
    try:
        import huggingface_hub
    except ImportError:
        raise IoError(
            f"{path}: there is no such file or folder. To download a model of that name from "
            "Hugging Face, run `pip install huggingface_hub`"
        ) from None
    patterns = [glob.escape(file) for file in files]
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    # Its errors, and those of its HTTP client, have no common base.
    except Exception as error:
        raise IoError(
            f"{path}: there is no such file or folder, and downloading it from Hugging Face "
            f"failed: {error}"
        ) from error
