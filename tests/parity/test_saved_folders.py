"""Folders as transformers and timm save and read them."""

import json
import shutil

import numpy as np
import pytest
import timm
import tokenizers
import torch
from safetensors.torch import load_file, save_file
from timm.models._hub import save_for_hf
from transformers import AutoModelForCausalLM, AutoTokenizer

import pulsatrix
from bench.workload import ROOT

DATA = ROOT / "tests" / "data"
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def llama(path, **options):
    shutil.copytree(DATA / "llama", path, dirs_exist_ok=True)
    config = json.loads((path / "config.json").read_text()) | options
    (path / "config.json").write_text(json.dumps(config))
    return path


def expect_logits(path, length=24):
    ids = torch.arange(length)[None] * 7 % 100
    theirs = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    ours = pulsatrix.Model.load_pretrained(path)
    np.testing.assert_allclose(ours.predict(ids.numpy()), theirs(ids).logits.detach(), 0, 2e-5)
    return ours, theirs


@pytest.mark.parametrize(
    "options",
    [
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0}, "max_sequence_length": 16},
        {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_theta": 500.0},
        {"rope_scaling": {"rope_type": "linear", "type": "dynamic", "factor": 2.0}},
        {"rope_scaling": None, "rope_parameters": {"type": "linear", "factor": 3.0, "mscale": 2}},
        {"rope_scaling": LLAMA3},
        {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 16}},
        {
            "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8},
            "original_max_position_embeddings": 20,
        },
    ],
)
def test_each_spelling_of_a_stretched_rotation(tmp_path, options):
    expect_logits(llama(tmp_path, max_position_embeddings=16, **options))


@pytest.mark.parametrize("head", ["same", "same in f64", "rounded", "other"])
def test_a_tied_head_that_is_stored_too(tmp_path, head):
    path = llama(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    weights = load_file(path)
    table = weights["model.embed_tokens.weight"].float()
    table += torch.randn_like(table) / 1000
    heads = {"same": table.clone(), "same in f64": table.double(), "rounded": table.bfloat16()}
    head = heads.get(head, weights["lm_head.weight"])
    save_file(weights | {"model.embed_tokens.weight": table, "lm_head.weight": head}, path)
    ours, theirs = expect_logits(tmp_path)
    assert set(ours.parameter_names()) == dict(theirs.named_parameters()).keys()


@pytest.mark.parametrize(
    "options", [{}, {"legacy": False}, {"legacy": True}, {"add_prefix_space": False}]
)
def test_llamas_tokenizer_follows_its_config(tmp_path, options):
    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁ab",
        "▁a",
        "▁▁",
    ]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    model = tokenizers.models.BPE(vocabulary, [("▁", "a"), ("▁", "▁")], byte_fallback=True)
    stored, steps = tokenizers.Tokenizer(model), tokenizers.normalizers
    stored.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    stored.add_special_tokens(pieces[:3])
    stored.save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizer", **options}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))

    ours, theirs = pulsatrix.Tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text in ["a b", " a", "  a  b ", "a</s>a", "<s> a</s>b", "\na 🦉", ""]:
        ids = theirs.encode(text)
        assert ours.encode(text, parse_special=True) == ids, text
        assert ours.encode(text) == theirs.encode(text, split_special_tokens=True), text
        assert ours.decode(ids) == theirs.decode(ids), text


def test_transformers_finds_only_the_tokenizer_saved_last(tmp_path):
    pulsatrix.Tokenizer(DATA / "gpt2").save(tmp_path)
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": "<|im_end|>"}')
    pulsatrix.Tokenizer(DATA / "llama").save(tmp_path)
    expected = AutoTokenizer.from_pretrained(DATA / "llama").special_tokens_map
    assert AutoTokenizer.from_pretrained(tmp_path).special_tokens_map == expected


def expect_timms_logits(path, images):
    expected = timm.create_model(f"local-dir:{path}", pretrained=True).eval()(images).detach()
    found = pulsatrix.Model.load_pretrained(path).predict(images.numpy())
    np.testing.assert_allclose(found, expected, 0, 1e-4 * expected.abs().max().item())


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("resnet18", {}),
        ("resnet18", {"in_chans": 1, "num_classes": 0}),
        ("resnet34", {"layers": (1, 2, 1, 1), "channels": (8, 16, 16, 32), "drop_rate": 0.2}),
        ("resnet26", {"stem_type": "deep", "stem_width": 12, "cardinality": 4, "base_width": 6}),
        ("resnet26d", {"num_classes": 7}),
        ("resnet10t", {}),
    ],
)
def test_timms_exports(tmp_path, name, arguments):
    model = timm.create_model(name, zero_init_last=False, **arguments)
    save_for_hf(model, tmp_path, safe_serialization=True)
    images = torch.randn(2, arguments.get("in_chans", 3), 70, 67)
    expect_timms_logits(tmp_path, images)
    pulsatrix.Model.load_pretrained(tmp_path, classes=3).save_pretrained(tmp_path)
    expect_timms_logits(tmp_path, images)


def test_every_resnet_has_the_parameters_that_timm_gives_it(tmp_path):
    def load(name):
        (tmp_path / "config.json").write_text(json.dumps({"architecture": name}))
        flags = pulsatrix.c.lib.PX_PRETRAINED_FROM_SCRATCH
        return pulsatrix.Model.load_pretrained(tmp_path, flags=flags)

    with pytest.raises(NotImplementedError) as refusal:
        load("unknown")
    for name in str(refusal.value).partition("supported: ")[2].split(", "):
        with torch.device("meta"):
            state = timm.create_model(name).state_dict()
        expected = {key: own.shape for key, own in state.items() if own.is_floating_point()}
        model = load(name)
        assert {key: model.parameters(key).shape for key in model.parameter_names()} == expected
