"""A Llama with random weights, so that nothing is downloaded. By default it has the shapes of
SmolLM2-135M."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import files, gguf_files
from bench.abi import Pulsatrix
from bench.arrays import Floats, normal

VOCABULARY, WIDTH, INNER, BLOCKS = 49152, 576, 1536, 30
HEADS, KEY_HEADS, HEAD_SIZE = 9, 3, 64
CONTEXT, ROPE_THETA, EPS = 8192, 100_000.0, 1e-5
SIZES = gguf_files.Sizes(
    VOCABULARY, WIDTH, INNER, BLOCKS, HEADS, KEY_HEADS, CONTEXT, ROPE_THETA, EPS
)


def config(sizes: gguf_files.Sizes) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": sizes.vocabulary,
        "hidden_size": sizes.width,
        "intermediate_size": sizes.inner,
        "num_hidden_layers": sizes.blocks,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.key_heads,
        "max_position_embeddings": sizes.context,
        "rope_theta": sizes.rope_theta,
        "rms_norm_eps": sizes.eps,
        "tie_word_embeddings": True,
        "eos_token_id": None,
    }


def matrices(sizes: gguf_files.Sizes) -> dict[str, tuple[int, int]]:
    """Returns the shape of each matrix of a block."""
    width, keys = sizes.width, sizes.width // sizes.heads * sizes.key_heads
    return {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (sizes.inner, width),
        "mlp.up_proj": (sizes.inner, width),
        "mlp.down_proj": (width, sizes.inner),
    }


MATRICES = matrices(SIZES)
BLOCK_WEIGHTS = BLOCKS * sum(rows * columns for rows, columns in MATRICES.values())
HEAD_WEIGHTS = VOCABULARY * WIDTH
# So many neighbouring weights share a scale in Q4_0 and Q8_0.
GROUP = 32


def tokens(*shape: int) -> NDArray[np.int64]:
    return np.random.default_rng(0).integers(VOCABULARY, size=shape)


def attention_flops(length: int) -> int:
    return 2 * BLOCKS * length**2 * HEADS * HEAD_SIZE


def forward_flops(length: int, predicted: int) -> int:
    """Counts the arithmetic for one sequence, with logits for so many of its positions.

    The other positions are not needed after the last block's attention.
    """
    unneeded = (length - predicted) * WIDTH * (HEADS * HEAD_SIZE + 3 * INNER)
    products = length * BLOCK_WEIGHTS - unneeded + predicted * HEAD_WEIGHTS
    return 2 * products + attention_flops(length)


def _matrix(shape: tuple[int, int], seed: int) -> Floats:
    """Draws values that bf16 and Q4_0 hold exactly, so that one check serves every format."""
    random = np.random.default_rng(seed)
    steps = random.integers(-7, 8, shape, np.int8).reshape(-1, GROUP)
    # Q4_0 takes an eighth of a group's largest value as its scale.
    steps[:, 0] = random.choice([-8, 8], len(steps))
    return np.asarray(steps.reshape(shape) / np.float32(256), np.float32)


def weights(sizes: gguf_files.Sizes = SIZES) -> Iterator[tuple[str, Floats]]:
    """Yields each parameter under the name that transformers gives it."""
    row = (sizes.width,)
    shapes: dict[str, tuple[int, ...]] = {"embed_tokens": (sizes.vocabulary, *row), "norm": row}
    layers = matrices(sizes) | dict.fromkeys(("input_layernorm", "post_attention_layernorm"), row)
    for block in range(sizes.blocks):
        shapes |= {f"layers.{block}.{name}": shape for name, shape in layers.items()}
    for seed, (name, shape) in enumerate(shapes.items()):
        if len(shape) == 2:
            yield f"model.{name}.weight", _matrix(shape, seed)
        else:
            # In steps that bf16 holds exactly.
            gains = 1 + np.round(normal(*shape, seed=seed, deviation=4)) / np.float32(64)
            yield f"model.{name}.weight", gains


def folder(sizes: gguf_files.Sizes = SIZES) -> Path:
    def write(path: Path) -> None:
        from safetensors.numpy import save_file

        path.mkdir()
        (path / "config.json").write_text(json.dumps(config(sizes)))
        save_file(dict(weights(sizes)), path / "model.safetensors", {"format": "pt"})

    return files.generated(f"llm-{sizes.width}", write)


def our_model(px: Pulsatrix, **options: int) -> Any:
    return px.load_pretrained(folder(), **options)
