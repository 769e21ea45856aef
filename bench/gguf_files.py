"""Writes a Llama without a tokenizer as a GGUF file."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray


@dataclass(frozen=True)
class Sizes:
    vocabulary: int
    width: int
    inner: int
    blocks: int
    heads: int
    key_heads: int
    context: int
    rope_theta: float
    eps: float


def write(path: Path, sizes: Sizes, tensors: Iterable[tuple[str, NDArray[Any], str]]) -> None:
    """Each tensor has its name, its stored values, and the name of their type."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(sizes.blocks)
    writer.add_context_length(sizes.context)
    writer.add_embedding_length(sizes.width)
    writer.add_feed_forward_length(sizes.inner)
    writer.add_head_count(sizes.heads)
    writer.add_head_count_kv(sizes.key_heads)
    writer.add_layer_norm_rms_eps(sizes.eps)
    writer.add_rope_freq_base(sizes.rope_theta)
    writer.add_vocab_size(sizes.vocabulary)
    writer.add_tokenizer_model("none")
    for name, values, kind in tensors:
        writer.add_tensor(name, values, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
