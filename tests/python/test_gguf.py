"""GGUF files against the format's own package. `tests/parity` compares them with llama.cpp."""

import json
import shutil

import gguf
import numpy as np
import pytest
from folders import change
from gguf_files import HEADS, QUANTIZED, TYPES, VOCABULARY, WIDTH, tensors, write

import pulsatrix as px
from pulsatrix import errors

IDS = np.array([[3, 1, 4, 1, 5, 9, 2, 6]])


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", *QUANTIZED])
def test_every_type_has_exactly_the_packages_values_and_is_written_back(
    device, rng, tmp_path, kind
):
    entries = tensors(rng, kind)
    model = px.Model.load_pretrained(write(tmp_path / "in.gguf", entries), device=device)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    for own in ["embed_tokens", "norm", "layers.0.self_attn.q_proj", "layers.0.mlp.down_proj"]:
        name = f"model.{own}.weight"
        expected = gguf.dequantize(*entries[names.get_name(name, try_suffixes=(".weight",))])
        if "q_proj" in own:
            expected = expected.reshape(HEADS, -1, 2, WIDTH).swapaxes(1, 2).reshape(WIDTH, WIDTH)
        np.testing.assert_array_equal(model.read_parameter(name), expected)

    model.save_gguf(tmp_path / "out.gguf")
    written = {own.name: own for own in gguf.GGUFReader(tmp_path / "out.gguf").tensors}
    assert written.keys() == entries.keys()
    for name, (data, stored) in entries.items():
        is_kept = stored.name in QUANTIZED
        assert written[name].tensor_type == (stored if is_kept else TYPES.F32)
        np.testing.assert_array_equal(
            written[name].data, data if is_kept else gguf.dequantize(data, stored)
        )


@pytest.mark.parametrize("kind", QUANTIZED)
def test_products_with_any_blocks_are_those_with_the_packages_values(device, rng, tmp_path, kind):
    """Random blocks have negative scales and other fields that our quantizer never writes."""
    entries = tensors(rng, kind)
    floats = {name: (gguf.dequantize(*entry), TYPES.F32) for name, entry in entries.items()}
    model = px.Model.load_pretrained(write(tmp_path / "blocks.gguf", entries), device=device)
    twin = px.Model.load_pretrained(write(tmp_path / "floats.gguf", floats))
    # Each length takes another kernel on the CPU or on a GPU.
    for length in (1, 5, 40):
        ids = rng.integers(VOCABULARY, size=(1, length))
        found, expected = np.array(model.predict(ids)), np.array(twin.predict(ids))
        # The CPU rounds the inputs of each product to 8 bits.
        assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize("kind", QUANTIZED)
def test_the_package_reads_the_blocks_that_we_quantize(rng, tmp_path, kind):
    entries, name = tensors(rng, "F32"), "blk.0.ffn_gate.weight"
    path = write(tmp_path / "in.gguf", entries)
    model = px.Model.load_pretrained(path, quantization=kind.lower())
    model.save_gguf(tmp_path / "out.gguf")
    (written,) = (own for own in gguf.GGUFReader(tmp_path / "out.gguf").tensors if own.name == name)
    values, exact = gguf.dequantize(written.data, TYPES[kind]), entries[name][0]
    assert written.tensor_type == TYPES[kind]
    np.testing.assert_array_equal(
        values, model.read_parameter("model.layers.0.mlp.gate_proj.weight")
    )
    # A group of normal values spans less than five deviations, which its codes divide into steps.
    step = 5 * exact.std() / 2 ** int(kind[1])
    assert (values - exact).std() < step / np.sqrt(12)


@pytest.mark.parametrize("name", ["llama", "llama-options", "mistral", "qwen2", "qwen3"])
def test_a_model_comes_back_from_its_file(device, data, tmp_path, name):
    model = px.Model.load_pretrained(data / name, device=device)
    model.save_gguf(tmp_path / "model.gguf")
    again = px.Model.load_pretrained(tmp_path / "model.gguf", device=device)
    # A sliding window ends the file's context.
    ids = IDS[:, :3] if name in ("mistral", "qwen2") else IDS
    np.testing.assert_allclose(again.predict(ids), model.predict(ids), 0, 1e-5)
    again.save_pretrained(tmp_path / "folder")
    last = px.Model.load_pretrained(tmp_path / "folder", device=device)
    np.testing.assert_array_equal(last.predict(ids), again.predict(ids))
    if ids.size < IDS.size:
        with pytest.raises(errors.ShapeError):
            again.predict(IDS)


def test_the_options_of_llama_3_are_found_from_its_divisors(rng, tmp_path):
    wavelengths = 2 * np.pi * 500_000 ** (np.arange(32) / 32)
    kept = np.clip((8192 / wavelengths - 1) / 3, 0, 1)
    divisors = (1 / (kept + (1 - kept) / 32)).astype(np.float32)

    def load():
        def edit(writer):
            writer.kv_data[0].pop("llama.context_length")
            writer.add_context_length(131_072)
            writer.add_rope_freq_base(500_000)

        entries = tensors(rng, "Q8_0") | {"rope_freqs.weight": (divisors, TYPES.F32)}
        return px.Model.load_pretrained(write(tmp_path / "in.gguf", entries, edit=edit))

    load().save_pretrained(tmp_path / "folder")
    assert json.loads((tmp_path / "folder" / "config.json").read_text())["rope_scaling"] == {
        "rope_type": "llama3",
        "factor": 32,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        "original_max_position_embeddings": 8192,
    }
    divisors[3] = 2
    with pytest.raises(errors.UnsupportedError, match="scaling other than Llama 3"):
        load()


def test_a_split_model_loads_from_any_of_its_parts(rng, tmp_path):
    entries = tensors(rng, "Q4_K")
    expected = px.Model.load_pretrained(write(tmp_path / "whole.gguf", entries)).predict(IDS)
    write(tmp_path / "split.gguf", entries, split_max_tensors=4)
    parts = sorted(tmp_path.glob("split-*"))
    assert len(parts) == 3
    for part in parts:
        np.testing.assert_array_equal(px.Model.load_pretrained(part).predict(IDS), expected)
    with pytest.raises(errors.FormatError, match=r"must end in -00001-of-00003\.gguf"):
        px.Model.load_pretrained(shutil.copy(parts[0], tmp_path / "renamed.gguf"))
    parts[2].unlink()
    with pytest.raises(errors.IoError, match="00003-of-00003"):
        px.Model.load_pretrained(parts[0])


def test_floats_in_a_file_are_quantized_on_request(rng, tmp_path):
    path = write(tmp_path / "in.gguf", tensors(rng, "F16"))
    model = px.Model.load_pretrained(path)
    model.quantize("q4_k")
    found = px.Model.load_pretrained(path, quantization="q4_k")
    np.testing.assert_array_equal(found.read_parameter(), model.read_parameter())


def stretch(writer):
    writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
    writer.add_rope_scaling_factor(4)


def test_divisors_of_1_leave_the_scaling_of_the_metadata(rng, tmp_path):
    entries = tensors(rng, "F32")
    found, expected = (
        px.Model.load_pretrained(write(tmp_path / "in.gguf", own, edit=stretch)).predict(IDS)
        for own in (entries | {"rope_freqs.weight": filled(32, 1)}, entries)
    )
    np.testing.assert_array_equal(found, expected)


def filled(size, value):
    return np.full(size, value, np.float32), TYPES.F32


UP = "blk.0.ffn_up.weight"


@pytest.mark.parametrize(
    ("changes", "options", "error", "message"),
    [
        ({UP: (np.zeros((512, 136), np.uint8), TYPES.IQ4_XS)}, {}, "Unsupported", "ffn_up.*IQ4_XS"),
        ({UP: (np.zeros((512, 110), np.uint8), TYPES.Q3_K)}, {}, "Unsupported", "type is Q3_K"),
        ({UP: None}, {}, "NotFound", "ffn_up.weight.* is missing"),
        ({UP: (np.zeros((3, 256), np.float32), TYPES.F32)}, {}, "Format", r"shape \[3, 256\]"),
        ({"extra": (np.zeros(3, np.float32), TYPES.F32)}, {}, "Format", "extra.* is not part of"),
        ({"blk.0.attn_q.bias": filled(WIDTH, 1)}, {}, "Unsupported", "the bias .*attn_q"),
        ({"rope_factors_long.weight": filled(32, 2)}, {}, "Unsupported", "LongRoPE"),
        ({"rope_freqs.weight": filled(32, 2)}, {"edit": stretch}, "Unsupported", "both rope_freqs"),
        (
            {},
            {"edit": lambda own: own.add_pooling_type(gguf.PoolingType.RANK)},
            "Unsupported",
            "pooling_type is 4",
        ),
        ({}, {"architecture": "gemma3"}, "Unsupported", "gemma3.*expected llama, qwen2"),
        ({}, {"edit": lambda own: own.add_expert_count(8)}, "Unsupported", "expert_count is 8"),
        (
            {},
            {"edit": lambda own: own.add_rope_dimension_count(8)},
            "Unsupported",
            "dimension_count",
        ),
        ({}, {"endianess": gguf.GGUFEndian.BIG}, "Unsupported", "big-endian"),
    ],
)
def test_an_error_names_what_cannot_be_loaded(rng, tmp_path, changes, options, error, message):
    entries = {name: own for name, own in (tensors(rng, "F32") | changes).items() if own}
    with pytest.raises(getattr(errors, f"{error}Error"), match=rf"in\.gguf.*{message}"):
        px.Model.load_pretrained(write(tmp_path / "in.gguf", entries, **options))


def test_a_file_that_is_cut_or_claims_huge_sizes_takes_no_memory(rng, tmp_path):
    path, device = write(tmp_path / "in.gguf", tensors(rng, "Q4_0")), px.Device("cpu")
    whole = path.read_bytes()
    for length in [*range(4, 1000, 7), len(whole) // 2, len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(errors.FormatError, match="truncated"):
            px.Model.load_pretrained(path, device=device)
    # The two counts, the length of the first key, and the two sizes of the first tensor.
    first = whole.index(b"token_embd.weight") + len(b"token_embd.weight") + 4
    for place in [8, 16, 24, first, first + 8]:
        for size in [1 << 33, 1 << 62, (1 << 64) - 1]:
            path.write_bytes(whole[:place] + size.to_bytes(8, "little") + whole[place + 8 :])
            with pytest.raises(errors.FormatError):
                px.Model.load_pretrained(path, device=device)
    assert device.memory_stats().peak_bytes == 0


def test_a_model_that_the_format_cannot_describe_leaves_no_file(data, tmp_path):
    for name, message in [("gpt2", "only llama, mistral"), ("llama-linear", "other than silu")]:
        with pytest.raises(errors.UnsupportedError, match=message):
            px.Model.load_pretrained(data / name).save_gguf(tmp_path / "out.gguf")
    with pytest.raises(errors.ArgumentError, match=r"300 ids, but .* vocabulary has only 23"):
        px.Model.load_pretrained(data / "qwen3").save_gguf(
            tmp_path / "out.gguf", px.Tokenizer(data / "llama")
        )
    assert not list(tmp_path.iterdir())


def test_a_tokenizer_and_its_template_come_back_from_a_file(data, tmp_path):
    folder = shutil.copytree(data / "llama", tmp_path / "llama")
    (folder / "chat_template.jinja").write_text("{{ messages }} 鷺")
    before = px.Tokenizer(folder)
    px.Model.load_pretrained(folder).save_gguf(tmp_path / "out.gguf", before)
    px.Tokenizer(tmp_path / "out.gguf").save(tmp_path / "saved")
    options = json.loads((tmp_path / "saved" / "tokenizer_config.json").read_text())
    assert (options["chat_template"], options["eos_token"]) == ("{{ messages }} 鷺", "<|end|>")
    for tokenizer in map(px.Tokenizer, [tmp_path / "out.gguf", tmp_path / "saved"]):
        for text, ids in json.loads((folder / "expected.json").read_text())["encodings"].items():
            assert tokenizer.encode(text, parse_special=True) == ids
            assert tokenizer.encode(text) == before.encode(text)
            assert tokenizer.decode(ids) == before.decode(ids)


def test_sentence_piece_merges_by_score_and_falls_back_to_bytes(rng, tmp_path):
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3, "▁▁": -4}
    texts = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", *pieces]

    def edit(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(texts)
        writer.add_token_scores([0.0] * 5 + [float(score) for score in pieces.values()])
        writer.add_token_types([2, 3, 3, 6, 6] + [1] * len(pieces))
        writer.add_bos_token_id(1)
        writer.add_eos_token_id(2)

    path = write(tmp_path / "in.gguf", tensors(rng, "Q8_0"), edit=edit)
    px.Model.load_pretrained(path).save_gguf(tmp_path / "out.gguf", px.Tokenizer(path))
    for tokenizer in map(px.Tokenizer, [path, tmp_path / "out.gguf"]):
        ids = tokenizer.encode("abc  ab é")
        assert [texts[own] for own in ids] == [
            "<s>",
            "▁a",
            "bc",
            "▁▁",
            "ab",
            "▁",
            "<0xC3>",
            "<0xA9>",
        ]
        assert tokenizer.decode(ids[1:]) == "abc  ab é"
        assert tokenizer.encode("</s>a", parse_special=True) == [1, 2, texts.index("▁a")]
        assert 2 not in tokenizer.encode("</s>a")


def test_an_end_token_of_the_normal_type_is_a_control_token(rng, tmp_path):
    def edit(writer):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("qwen2")
        writer.add_token_list(["a", "<|im_end|>", "</s>"])
        writer.add_token_types([1, 1, 1])

    path = write(tmp_path / "in.gguf", tensors(rng, "Q8_0"), edit=edit)
    assert px.Tokenizer(path).encode("a<|im_end|>", parse_special=True) == [0, 1]
    px.Model.load_pretrained(path).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["eos_token_id"] == [1]


FLAGS = {"special": True, "single_word": False, "lstrip": False, "normalized": False}


@pytest.mark.parametrize(
    ("parts", "options", "message"),
    [
        ({"normalizer": {"type": "Lowercase"}}, {}, "normalizes text"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, {}, "splits text into words"),
        ({"added_tokens": [{"id": 0, "content": "</s>", "rstrip": True} | FLAGS]}, {}, "rstrip"),
        ({}, {"tokenizer_class": "LlamaTokenizer", "legacy": False}, 'set "legacy" to true'),
    ],
)
def test_a_tokenizer_that_would_give_other_ids_is_not_written(
    data, tmp_path, parts, options, message
):
    vocabulary = {"</s>": 0, "▁": 1, "a": 2, "▁a": 3}
    pieces = {"type": "BPE", "vocab": vocabulary, "merges": ["▁ a"], "byte_fallback": True}
    model, path = px.Model.load_pretrained(data / "qwen3"), tmp_path / "out.gguf"
    change(tmp_path / "tokenizer.json", model=pieces)
    change(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=True)
    model.save_gguf(path, px.Tokenizer(tmp_path))
    assert px.Tokenizer(path).encode("a a") == [3, 3]
    change(tmp_path / "tokenizer.json", **parts)
    change(tmp_path / "tokenizer_config.json", **{"tokenizer_class": None} | options)
    with pytest.raises(errors.UnsupportedError, match=message):
        model.save_gguf(path, px.Tokenizer(tmp_path))


def test_a_tokenizer_that_is_absent_or_unknown_is_named(rng, tmp_path):
    def edit(writer):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("heron")
        writer.add_token_list(["a"])

    with pytest.raises(errors.NotFoundError, match="has no tokenizer"):
        px.Tokenizer(write(tmp_path / "a.gguf", tensors(rng, "Q8_0")))
    with pytest.raises(errors.UnsupportedError, match=r"heron.*expected one of gpt-2"):
        px.Tokenizer(write(tmp_path / "b.gguf", {}, edit=edit))
