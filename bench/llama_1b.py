"""A GGUF file with the shapes of Llama 3.2 1B, and random blocks in the mix of Q4_K_M."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bench import files, gguf_files

VOCABULARY, WIDTH, INNER, BLOCKS, HEADS, KEY_HEADS = 128_256, 2048, 8192, 16, 32, 8
SIZES = gguf_files.Sizes(
    VOCABULARY,
    WIDTH,
    INNER,
    BLOCKS,
    HEADS,
    KEY_HEADS,
    context=131_072,
    rope_theta=500_000,
    eps=1e-5,
)
KEYS = WIDTH // HEADS * KEY_HEADS
# The blocks in which llama.cpp's quantizer gives these two matrices six bits.
FINER_BLOCKS, FINER = (0, 1, 4, 7, 10, 13, 14, 15), ("attn_v", "ffn_down")
BLOCK_BYTES = {"Q4_K": 144, "Q6_K": 210}
SHAPES = {
    "attn_q": (WIDTH, WIDTH),
    "attn_k": (KEYS, WIDTH),
    "attn_v": (KEYS, WIDTH),
    "attn_output": (WIDTH, WIDTH),
    "ffn_gate": (INNER, WIDTH),
    "ffn_up": (INNER, WIDTH),
    "ffn_down": (WIDTH, INNER),
}
MATRICES = {"token_embd": ("Q6_K", VOCABULARY, WIDTH)} | {
    f"blk.{block}.{name}": ("Q6_K" if name in FINER and block in FINER_BLOCKS else "Q4_K", *shape)
    for block in range(BLOCKS)
    for name, shape in SHAPES.items()
}
HEAD_WEIGHTS = VOCABULARY * WIDTH
BLOCK_WEIGHTS = BLOCKS * sum(rows * cols for rows, cols in SHAPES.values())
BYTES = sum(rows * cols // 256 * BLOCK_BYTES[kind] for kind, rows, cols in MATRICES.values())
DEVIATION = 0.01


def _blocks(kind: str, rows: int, cols: int, seed: int) -> NDArray[np.uint8]:
    """Random codes, with scales that center the weights on 0."""
    shape = (rows, cols // 256, BLOCK_BYTES[kind])
    blocks = np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)
    halves = blocks.view(np.float16)
    if kind == "Q6_K":
        halves[..., -1] = DEVIATION / (74 * 18.5)
    else:
        # Each group's scale and offset have the factor 32.
        blocks[..., 4:12], blocks[..., 12:16] = 0xA0, 0
        halves[..., :2] = np.array([1, 7.5]) * DEVIATION / (32 * 4.6)
    return blocks.reshape(rows, -1)


def _write(path: Path) -> None:
    norms = [f"blk.{block}.{part}_norm" for block in range(BLOCKS) for part in ("attn", "ffn")]
    ones = np.ones(WIDTH, np.float32)
    vectors = [(f"{name}.weight", ones, "F32") for name in [*norms, "output_norm"]]
    matrices = [
        (f"{name}.weight", _blocks(kind, rows, cols, seed), kind)
        for seed, (name, (kind, rows, cols)) in enumerate(MATRICES.items())
    ]
    gguf_files.write(path, SIZES, [*vectors, *matrices])


def gguf_file() -> Path:
    return files.generated("llama-1b-Q4_K_M.gguf", _write)
