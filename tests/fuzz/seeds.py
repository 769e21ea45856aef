"""Writes the inputs that the fuzzers start from. Usage: seeds.py FOLDER"""

import gzip
import io
import json
import runpy
import struct
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"
TIMM = {
    "architecture": "resnet18",
    "pretrained_cfg": {
        "input_size": [3, 4, 4],
        "crop_pct": 0.875,
        "crop_mode": "center",
        "interpolation": "bicubic",
        "mean": [0.5] * 3,
        "std": [0.25] * 3,
    },
}


def checkpoint() -> Iterator[bytes]:
    for path in sorted(DATA.glob("format-*/*.safetensors")):
        content = path.read_bytes()
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        description = json.loads(header["__metadata__"]["pulsatrix"])
        # No custom op is registered.
        for node in (node for node in description["nodes"] if node["kind"] == "custom"):
            node.update(kind="unary", op="tanh", inputs=node["inputs"][:1])
        description["origin"] = description["origin"] or {"config": TIMM}
        yield json.dumps(description).encode()
        last = len(description["nodes"]) - 1
        for other in [
            {"dtype": "f64"},
            {"dtype": "bf16"},
            {"precision": "bf16"},
            {"outputs": [last // 2]},
        ]:
            yield json.dumps(description | other | {"optimizer": None}).encode()


def config() -> Iterator[bytes]:
    patterns = "*/config.json", "*/older_config.json", "encoders/*/config.json"
    for path in sorted(path for pattern in patterns for path in DATA.glob(pattern)):
        yield json.dumps(json.loads(path.read_text()) | {"vocab_size": 8}).encode()
    yield json.dumps(TIMM).encode("utf-16")


def gguf() -> Iterator[bytes]:
    """The least Llama, with its matrices in each of a few types, and both kinds of tokenizer."""

    def text(own: str) -> bytes:
        return struct.pack("<Q", len(own.encode())) + own.encode()

    def value(own: object) -> tuple[int, bytes]:
        if isinstance(own, list):
            items = b"".join(value(item)[1] for item in own)
            return 9, struct.pack("<IQ", value(own[0])[0], len(own)) + items
        if isinstance(own, str):
            return 8, text(own)
        return (
            (6, struct.pack("<f", own)) if isinstance(own, float) else (4, struct.pack("<I", own))
        )

    sizes = {"context_length": 8, "embedding_length": 32, "feed_forward_length": 32}
    sizes |= {
        "block_count": 1,
        "attention.head_count": 2,
        "rope.scaling.original_context_length": 8,
    }
    reals = {"attention.layer_norm_rms_epsilon": 1e-5, "rope.scaling.factor": 2.0}
    layers = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    shapes = {"token_embd": [32, 4]} | {f"blk.0.{name}": [32, 32] for name in layers}
    shapes |= {name: [32] for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]}
    for kind, block_bytes, model, stretch in [(8, 34, "gpt2", "yarn"), (7, 24, "llama", "linear")]:
        words = {"model": model, "pre": "qwen2", "tokens": ["a", "b", "ab", "<s>"]}
        numbers = {"merges": ["a b"], "token_type": [1, 1, 1, 3], "bos_token_id": 3}
        fields = {"general.architecture": "llama", "llama.rope.scaling.type": stretch}
        metadata: dict[str, object] = {f"llama.{key}": own for key, own in (sizes | reals).items()}
        metadata |= fields | {
            f"tokenizer.ggml.{key}": own for key, own in (words | numbers).items()
        }
        header, offset = b"GGUF" + struct.pack("<IQQ", 3, len(shapes), len(metadata)), 0
        for key, own in metadata.items():
            header += text(key) + struct.pack("<I", value(own)[0]) + value(own)[1]
        for name, shape in shapes.items():
            header += text(f"{name}.weight") + struct.pack(f"<I{len(shape)}Q", len(shape), *shape)
            header += struct.pack("<IQ", kind * (len(shape) - 1), offset)
            offset += block_bytes * shape[1] if shape[1:] else 128
        yield header + bytes(-len(header) % 32) + b"\x11" * offset


def onnx() -> Iterator[bytes]:
    samples = runpy.run_path(str(ROOT / "tests" / "python" / "onnx_samples.py"))["SAMPLES"]
    for build in samples.values():
        model = build()
        # A variable axis would be 1 in the runs that follow.
        model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 4
        yield from [model.SerializeToString(), build().SerializeToString()]


def picture() -> Iterator[bytes]:
    def chunk(content: bytes) -> bytes:
        return (len(content) - 4).to_bytes(4) + content + zlib.crc32(content).to_bytes(4)

    for name in ("orange.jpg", "ramp-lossless.webp", "ramp-lossy.webp"):
        yield (DATA / name).read_bytes()
    yield struct.pack("<2sI4xIIiiHH24x", b"BM", 70, 54, 40, 2, 2, 1, 24) + bytes(16)
    for color, samples in {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}.items():
        for depth in [2, 8] if color == 3 else [8, 16]:
            rows = b"".join(bytes([kind]) + bytes(depth * samples // 2) for kind in range(5))
            parts = [b"IHDR" + struct.pack(">IIBBBBB", 4, 5, depth, color, 0, 0, 0)]
            parts += [b"PLTE" + bytes(range(12)), b"tRNS\1"] if color == 3 else []
            parts += [b"IDAT" + zlib.compress(rows, 0), b"IEND"]
            yield b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts))


def table() -> Iterator[bytes]:
    texts = [
        "\n".join((ROOT / "data" / "tables" / "parcels.csv").read_text().splitlines()[:8]),
        'Sales of May\r\n\r\na;b;c;\r\n1.234,5;"x; ""y""";NA;\r\n-2e3;Käse;7 %;\r\n;;;\r\n',
        "sep=|\n# a note\na|b\n[kg]|[m]\n1|yes\n2|No\n|no\n",
        "  1  2.5 inf\n -3  .5  nan\n",
        '\ta\tb\n0\t"two\nlines"\t$1,200.00\n1\t2024-05-01\t(3)\n',
    ]
    for index, text in enumerate(texts):
        for choices in [0, 2, 7, 27 + index]:
            yield choices.to_bytes(2, "little") + text.encode()
        yield b"\2\0" + text.encode(
            ["utf-8-sig", "cp1252", "utf-16", "utf-16-be", "utf-16-le"][index]
        )
    yield b"\0\0" + gzip.compress(texts[0].encode(), 0)


def tensor() -> Iterator[bytes]:
    values = np.arange(6).reshape(2, 3)
    for code in ["<f4", ">f8", "<f2", "|u1", ">i2", "<u2", "<u4", "<i8", "|b1"]:
        for array, version in [(values, (1, 0)), (values.T, (2, 0)), (values[:0], (3, 0))]:
            np.lib.format.write_array(file := io.BytesIO(), array.astype(code), version)
            yield file.getvalue()
    for kind, code in {0x08: "u1", 0x0B: ">i2", 0x0D: ">f4", 0x0E: ">f8"}.items():
        idx = struct.pack(">HBBII", 0, kind, 2, 2, 3) + values.astype(code).tobytes()
        yield from [idx, gzip.compress(idx, 0)]
    first = {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}
    second = {"dtype": "BF16", "shape": [0, 9], "data_offsets": [24, 24]}
    for entries in [{"a": first}, {"a": second, "b": first, "__metadata__": {"k": "v"}}]:
        header = json.dumps(entries).encode().ljust(200)
        yield len(header).to_bytes(8, "little") + header + bytes(range(24))


if __name__ == "__main__":
    for target in [checkpoint, config, gguf, onnx, picture, table, tensor]:
        folder = Path(sys.argv[1]) / target.__name__
        folder.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(target()):
            (folder / f"seed-{number}").write_bytes(seed)
