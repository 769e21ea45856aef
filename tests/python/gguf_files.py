"""Small GGUF files, written by the format's own package."""

import gguf
import numpy as np

TYPES = gguf.GGMLQuantizationType
QUANTIZED = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"]
VOCABULARY, WIDTH, HEADS = 37, 256, 4
SHAPES = {
    "token_embd": (VOCABULARY, WIDTH),
    "output_norm": (WIDTH,),
    "blk.0.attn_norm": (WIDTH,),
    "blk.0.attn_q": (WIDTH, WIDTH),
    "blk.0.attn_k": (WIDTH // 2, WIDTH),
    "blk.0.attn_v": (WIDTH // 2, WIDTH),
    "blk.0.attn_output": (WIDTH, WIDTH),
    "blk.0.ffn_norm": (WIDTH,),
    "blk.0.ffn_gate": (2 * WIDTH, WIDTH),
    "blk.0.ffn_up": (2 * WIDTH, WIDTH),
    "blk.0.ffn_down": (WIDTH, 2 * WIDTH),
}


def random_blocks(rng, kind, shape):
    """Any bits, but with f16 fields that keep the weights small."""
    length, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(256, size=(shape[0], shape[1] // length, size), dtype=np.uint8)
    halves = blocks.view(np.float16)
    fields = [-1] if kind == TYPES.Q6_K else [0] if kind.name.endswith("0") else [0, 1]
    spread = 1e-4 if kind.name.endswith("K") or kind == TYPES.Q8_0 else 1e-2
    halves[..., fields] = rng.normal(0, spread, (*halves.shape[:2], len(fields)))
    return blocks.reshape(shape[0], -1)


def tensors(rng, kind):
    """The bytes and the type of each tensor of a Llama whose matrices have that type."""
    found = {}
    for name, shape in SHAPES.items():
        own = TYPES[kind if len(shape) == 2 else "F32"]
        if gguf.GGML_QUANT_SIZES[own][0] > 1:
            found[f"{name}.weight"] = random_blocks(rng, own, shape), own
        else:
            values = rng.normal(len(shape) == 1, 0.1, shape).astype(np.float32)
            found[f"{name}.weight"] = gguf.quantize(values, own), own
    return found


def write(path, entries, architecture="llama", edit=lambda _: None, **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_block_count(1)
    writer.add_context_length(64)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(2 * WIDTH)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(HEADS // 2)
    writer.add_layer_norm_rms_eps(1e-5)
    edit(writer)
    for name, (data, kind) in entries.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
