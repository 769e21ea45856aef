"""Text in any encoding, and files of the wrong kind. Python's codecs are the reference."""

import json
import re
import struct

import numpy as np
import pytest

import pulsatrix as px
from pulsatrix.errors import ArgumentError, FormatError, UnsupportedError

LABELS = {
    "cp1251": ("windows-1251", ["сова", "филин", "неясыть"]),
    "cp1252": ("windows-1252", ["Möwe", "Bläßhuhn", "héron"]),
    "cp1250": ("windows-1250", ["čáp černý", "jeřáb", "výr velký"]),
    "cp1253": ("windows-1253", ["Άσπρος πελαργός", "κουκουβάγια", "ερωδιός"]),
    "shift_jis": ("Shift_JIS", ["ふくろう", "みみずく", "青鷺"]),
    "gbk": ("GBK", ["猫头鹰", "苍鹭", "海鸥"]),
    "euc_kr": ("EUC-KR", ["올빼미", "부엉이", "왜가리"]),
    "utf-8": ("UTF-8", ["сова", "héron", "🦉"]),
    "utf-8-sig": ("UTF-8", ["сова", "héron", "🦉"]),
    "utf-16": ("UTF-16LE", ["сова", "héron", "🦉"]),
}


def rows(labels):
    return "span,bird\n" + "".join(f"{index},{label}\n" for index, label in enumerate(labels))


def read_labels(path, device, **options):
    table = px.Table(path, target="bird", device=device, **options)
    return table.encoding, [table.target.classes[index] for index in table.targets.numpy()]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


@pytest.mark.parametrize("codec", LABELS)
def test_the_encoding_is_detected(device, path, codec):
    name, labels = LABELS[codec]
    path.write_bytes(rows(labels).replace("\n", "\r\n").encode(codec))
    assert read_labels(path, device) == (name, labels)
    assert px.read_text(path) == rows(labels)


@pytest.mark.parametrize("codec", ["cp1251", "shift_jis", "utf-8", "utf-16"])
@pytest.mark.parametrize("shift", [0, 1])
def test_text_far_into_a_file_and_across_its_pieces(device, path, codec, shift):
    name, labels = LABELS[codec]
    labels = ["x" * (1 + shift)] + ["owl" * 300] * 5000 + [" ".join(labels * 30)] * 12_000
    path.write_bytes(rows(labels).encode(codec))
    assert read_labels(path, device) == (name, labels)


def test_the_option_goes_before_detection_and_a_byte_order_mark(device, path):
    path.write_bytes(rows(["сова"]).encode("koi8_r"))
    assert read_labels(path, device, encoding="koi8-r") == ("KOI8-R", ["сова"])
    path.write_bytes("яю".encode("cp1251"))
    assert px.read_text(path, encoding="cp1251") == "яю"
    with pytest.raises(ArgumentError, match="klingon"):
        px.read_text(path, encoding="klingon")


@pytest.mark.parametrize("order", ["le", "be"])
def test_utf16_without_a_mark_needs_the_option(device, path, order):
    path.write_bytes(rows(["сова"]).encode(f"utf-16-{order}"))
    with pytest.raises(FormatError, match=r"UTF-16.*`encoding`"):
        read_labels(path, device)
    assert read_labels(path, device, encoding=f"utf-16{order}")[1] == ["сова"]


def test_a_stray_byte_in_utf8_is_an_error_and_no_other_encoding(device, path):
    clean = rows(["héron", "Möwe"]).encode()
    path.write_bytes(clean + b"2,caf\xe9\n")
    with pytest.raises(FormatError, match=f'UTF-8 at byte {len(clean) + 5}, after "2,caf"'):
        read_labels(path, device)


@pytest.mark.parametrize(
    ("start", "kind"),
    [
        (b"\x08\x0a\x12\x07pytorch", "ONNX"),
        (b"GGUF\x03\0\0\0", "GGUF"),
        (b"PK\x03\x04" + bytes(26) + b"model/data.pkl", "torch.save"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "web page"),
        (b"GIF89a", "GIF"),
    ],
)
def test_every_reader_names_a_file_of_another_kind(device, path, start, kind):
    path.write_bytes(start + bytes(range(100)))
    for read, accepted in [
        (lambda: px.Model.load(path, device=device), "safetensors"),
        (lambda: px.Model.load_pretrained(path, device=device), "a folder"),
        (lambda: px.Model(device=device).load_weights(path), "safetensors"),
        (lambda: px.ops.tensor_load(path, device=device), "NPY"),
        (lambda: px.ops.picture_load(path, device=device), "a PNG"),
        (lambda: px.Table(path, device=device), "a table"),
        (lambda: px.Tokenizer(path), "JSON"),
        (lambda: px.read_text(path), "plain text"),
    ]:
        is_read = kind == "GGUF" and accepted in ("a folder", "JSON")
        with pytest.raises(FormatError) as raised:
            read()
        assert bool(re.search(f"{kind}.*, expected {accepted}", str(raised.value))) != is_read


@pytest.mark.parametrize("header", ["BMI", "GGUF", "RIFF", "BZh", "{a}"])
def test_a_header_that_begins_like_a_signature_is_a_header(device, path, header):
    path.write_text(f"{header},age\n1,2\n")
    assert px.Table(path, device=device).columns[0].name == header


@pytest.mark.parametrize(
    ("stored", "numbers", "dtype"),
    [
        ("U16", [1, 40000, 65535], "i32"),
        ("I16", [-32768, -1, 7], "i32"),
        ("U32", [1, 2**32 - 1], "i64"),
    ],
)
def test_safetensors_of_other_integers_are_widened(device, path, stored, numbers, dtype):
    array = np.tile(np.array(numbers, f"<{stored[0].lower()}{int(stored[1:]) // 8}"), 50_000)
    entry = {"dtype": stored, "shape": [len(array)], "data_offsets": [0, array.nbytes]}
    header = json.dumps({"a": entry}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + array.tobytes())
    tensor = px.ops.tensor_load(path, device=device)
    assert tensor.dtype == dtype and np.array_equal(tensor.numpy(), array)
    with pytest.raises(UnsupportedError, match=stored):
        px.ops.tensor_map(path, device=device)
