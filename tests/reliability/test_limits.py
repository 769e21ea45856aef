"""Past a limit a file is refused in little memory, and a folder's paths stay inside it."""

import gzip
import json
import os
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from faults import watch
from samples import cpu, folder, load_table, network, ramp, safetensors, split_checkpoint

import pulsatrix as px
from pulsatrix.c import check, lib
from pulsatrix.errors import FormatError, UnsupportedError

MIB = 1 << 20
DEEP = "[" * 100_000 + "]" * 100_000
LONG = "[" + "0," * (1 << 21) + "0]"


def tensor(content):
    Path("file").write_bytes(content)
    return lambda device: px.ops.tensor_load("file", device=device)


def table(content, **options):
    Path("file").write_bytes(content)
    return lambda device: load_table(device, "file", **options)


def bomb(start, repeated, mebibytes=4096):
    """Gzip files may be joined."""
    return gzip.compress(start) + gzip.compress(repeated * (MIB // len(repeated))) * mebibytes


def config(text=None, **options):
    path = folder("gpt2", **options)
    if text:
        (path / "config.json").write_text(text)
    return lambda device: px.Model.load_pretrained(path, device=device)


def huge(path, load):
    """Of zeros, which take no room on the disk."""
    folder("gpt2")
    Path(path).touch()
    os.truncate(path, 1 << 32)
    return load


def checkpoint(change):
    network(cpu()).save("file")
    description, write = split_checkpoint("file")
    write(change(json.loads(description)), "file")
    return lambda device: px.Model.load("file", device=device)


def with_nodes(*nodes):
    return lambda own: json.dumps(own | {"nodes": own["nodes"] + list(nodes)})


def png(side):
    chunk = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    Path("file").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\r" + chunk + zlib.crc32(chunk).to_bytes(4))
    return picture


def picture(device):
    return px.ops.picture_load("file", device=device)


def npy(head):
    return tensor(b"\x93NUMPY\2\0" + len(head).to_bytes(4, "little") + head.encode())


def header(value):
    return tensor(safetensors(f'{{"x": {value}}}'.encode()))


WIDE = ",".join(f"x{index}" for index in range(10_000)).encode() + b"\n"
GIANT = {"kind": "parameter", "name": "x", "shape": [2**40], "mean": 0, "deviation": 1}

# The words of the refusal, and the most memory in MiB that was asked for on the way to it.
CASES = {
    "idx bomb": (lambda: tensor(bomb(b"\0\0\x08\1\xff\xff\xff\xff", b"\0")), "compression", 1),
    "idx that goes on": (lambda: tensor(bomb(b"\0\0\x08\1\0\0\0\1", b"\0")), "more data", 1),
    "table bomb": (lambda: table(bomb(b"a\n", b"1234567\n")), "200 times", 64),
    "bomb of blank lines": (lambda: table(bomb(b"a\n1\n", b" " * 63 + b"\n")), "200 times", 16),
    "long line": (lambda: table(b"x" * 70 * MIB), "a line has more than", 80),
    "many columns": (lambda: table(b"," * 3 * MIB), "more than 1048576 fields", 32),
    "short rows": (
        lambda: table(WIDE + b"1\n" * 500_000, missing=lib.PX_MISSING_FILL, header_line=1),
        "lack nearly all",
        64,
    ),
    "deep npy header": (lambda: npy("(" * 60_000), "nested more than 64", 2),
    "long npy header": (lambda: npy(" " * MIB), "header is damaged", 1),
    "large npy shape": (
        lambda: npy("{'descr': '<f4', 'fortran_order': False, 'shape': (1099511627776,)}"),
        "too short",
        1,
    ),
    "deep header": (lambda: header(DEEP), "nested more than 64", 1),
    "long header": (lambda: header(LONG), "more than 2097152 values", 8),
    "deep config": (lambda: config(DEEP), "nested more than 64", 1),
    "long config": (lambda: config(LONG), "more than 2097152 values", 16),
    "huge config": (lambda: huge("folder/config.json", config()), "limit of 16777216", 1),
    "many layers": (lambda: config(n_layer=2**31 - 1), "at most 65536 nodes", 64),
    "wide layers": (lambda: config(vocab_size=2**31 - 1), "has shape", 2),
    "huge tokenizer": (lambda: huge("file", lambda _: px.Tokenizer("file")), "134217728", 1),
    "huge picture": (lambda: huge("file", picture), "limit of 268435456", 1),
    "many pixels": (lambda: png(100_000), "pixels, more than", 1),
    "deep description": (lambda: checkpoint(lambda _: DEEP), "nested more than 64", 4),
    "giant parameter": (lambda: checkpoint(with_nodes(GIANT)), "does not match its data", 1),
    "many nodes": (
        lambda: checkpoint(with_nodes(*[{"kind": "softmax", "inputs": [0]}] * 70_000)),
        "at most 65536 nodes",
        # Asked for, and not touched.
        512,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_past_a_limit(name):
    prepare, words, mebibytes = CASES[name]
    load, device, memory = prepare(), cpu(), watch()
    with pytest.raises((FormatError, UnsupportedError), match=words):
        load(device)
    assert memory.peak_bytes <= mebibytes * MIB, memory.peak_bytes / MIB


def test_blank_lines_do_not_count_as_short_rows():
    row = b",".join([b"1"] * 10_000) + b"\n"
    expected = table(WIDE + row + row)(cpu())
    assert table(WIDE + row + b"\n \r\n" * 100_000 + row)(cpu()) == expected


def test_what_could_not_be_loaded_is_not_saved():
    nested = json.loads("[" * 63 + "]" * 63)
    model = px.Model.load_pretrained(folder("gpt2", _notes=nested), device=cpu())
    with pytest.raises(UnsupportedError, match="nested"):
        model.save("file")
    assert not Path("file").exists()


def test_metadata_up_to_its_limit_is_saved():
    model = network(cpu())
    for _ in range(2):
        check(lib.px_model_set_metadata(model.c, b"a", b'"' * (16 * MIB - 1)))
    with pytest.raises(UnsupportedError, match="16777216"):
        check(lib.px_model_set_metadata(model.c, b"b", b""))
    model.save("file")
    px.Model.load("file", device=model.device)


def test_metadata_has_a_limit_on_its_keys():
    model = network(cpu())
    for key in [*range(4096), 0]:
        model.set_metadata(str(key), "")
    with pytest.raises(UnsupportedError, match="4096 keys"):
        model.set_metadata("another", "")


def test_the_deepest_graph_needs_no_deep_stack():
    def use():
        model = px.Model(device=cpu())
        node = model.dense(model.input([2]), 2)
        while int(node) < 65535:
            node = model.activation(node, "neg")
        model.save("file")
        x, model = ramp(1, 2), px.Model.load("file", device=model.device)
        return model.loss_and_gradient("mse", x, model.predict(x))

    threading.stack_size(256 << 10)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(use).result() == 0


def load_all(path):
    return px.Model.load_pretrained(path, device=cpu()), px.Tokenizer(path)


def move_behind_link(path, to):
    to.parent.mkdir(parents=True, exist_ok=True)
    path.rename(to)
    path.symlink_to(os.path.relpath(to, path.parent))


FILES = ["config", "generation_config", "tokenizer", "tokenizer_config"]


@pytest.mark.parametrize("name", [*(f"{name}.json" for name in FILES), "model.safetensors"])
def test_a_link_may_not_lead_outside(name):
    path = folder("gpt2")
    move_behind_link(path / name, path / "inner" / name)
    load_all(path)
    move_behind_link(path / "inner" / name, Path("folder-beside") / name)
    with pytest.raises(FormatError, match=f"{name}.* outside"):
        load_all(path)


def test_a_shard_may_not_lie_behind_a_linked_folder():
    path = folder("gpt2-options")
    index = path / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-', '"linked/model-'))
    (path / "linked").symlink_to(folder("gpt2-options", "elsewhere").resolve())
    with pytest.raises(FormatError, match="outside"):
        px.Model.load_pretrained(path, device=cpu())


@pytest.mark.parametrize("blobs", ["cache/models--a--b/blobs", "cache/blobs"])
def test_a_download_cache_may_link_to_its_blobs_alone(blobs):
    path = folder("gpt2", "cache/models--a--b/snapshots/1234")
    for file in list(path.iterdir()):
        move_behind_link(file, Path(blobs) / file.name)
    Path("shortcut").symlink_to(path)
    load_all("shortcut")
    move_behind_link(Path(blobs) / "tokenizer_config.json", Path("cache/token"))
    with pytest.raises(FormatError, match="outside"):
        load_all(path)
