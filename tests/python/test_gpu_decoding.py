"""Generating on a GPU, where one launch does a norm, several products and the ops after them."""

import json

import numpy as np
import pytest

import pulsatrix as px
from pulsatrix.constants import PRETRAINED_FROM_SCRATCH

LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
CONFIGS = {
    "llama": LLAMA,
    # The last tile of the gate is partial, and the projections have biases.
    "qwen2": LLAMA | {"intermediate_size": 88},
    # Norms lie between the projections and their rotary embeddings.
    "qwen3": LLAMA,
    "gpt2": {"n_embd": 64, "n_head": 2, "n_positions": 32},
}
FORMS = {
    "f32": {},
    "bf16": {"dtype": "bf16"},
    "quantized": {"quantization": "q4_k"},
    "quantized bf16": {"quantization": "q8_0", "dtype": "bf16"},
}
TOKENS = np.random.default_rng(0).integers(21, size=(5, 12))


@pytest.fixture
def gpu(device):
    if device.kind == "cpu":
        pytest.skip("needs a GPU or the emulator: `make test-emulated`")
    return device


def save(folder, kind, blocks=2):
    config = {"model_type": kind, "vocab_size": 21, "initializer_range": 0.1} | CONFIGS[kind]
    config["n_layer" if kind == "gpt2" else "num_hidden_layers"] = blocks
    (folder / "config.json").write_text(json.dumps(config))
    model = px.Model.load_pretrained(folder, flags=PRETRAINED_FROM_SCRATCH)
    # The biases and the norms' weights would otherwise all be alike.
    values = model.read_parameter()
    noise = np.random.default_rng(1).normal(0, 0.05, values.shape)
    model.parameters()[:] = (values + noise).astype(np.float32)
    model.save_pretrained(folder)
    return folder


def decode(model, batch):
    """The logits of the last four tokens, each fed alone. The last ones replay a graph."""
    state, tokens = px.State(32, device=model.device), TOKENS[:batch]
    model.feed(state, tokens[:, :8])
    return np.stack([model.feed(state, tokens[:, at : at + 1]) for at in range(8, 12)])


def expect_the_bits_of_single_ops(model, batch):
    fused = decode(model, batch)
    # A profile runs every op on its own.
    with px.Profile(model.device):
        np.testing.assert_array_equal(fused, decode(model, batch))
    return fused.astype(np.float64)


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize(("form", "batch"), list(zip(FORMS, (3, 1, 1, 5), strict=True)))
def test_fused_launches_give_the_bits_of_single_ops(gpu, tmp_path, kind, form, batch):
    model = px.Model.load_pretrained(save(tmp_path, kind), device=gpu, **FORMS[form])
    found = expect_the_bits_of_single_ops(model, batch)

    exact = px.Model.load_pretrained(tmp_path, device=px.Device("cpu"))
    exact.parameters()[:] = model.read_parameter().astype(np.float32)
    expected = decode(exact, batch)
    # A quantized model in f32 keeps its keys and values in f16.
    unit = {"f32": 2**-22, "quantized": 2**-11}.get(form, 2**-8)
    assert np.linalg.norm(found - expected) < 8 * unit * np.linalg.norm(expected)


@pytest.mark.parametrize("pairing", ["halves", "neighbours"])
@pytest.mark.parametrize("channels", [16, 48, 128])
def test_every_rotary_embedding_is_fused_rightly(gpu, pairing, channels):
    def build(device):
        model = px.Model(device=device, seed=1)
        x = model.rms_norm(model.embedding(model.tokens(32), 21, 16))
        q, k = (model.rope(model.dense(x, n * channels), n, pairing=pairing) for n in (2, 1))
        v = model.dense(x, channels)
        model.dense(model.attention(q, k, v, heads=2, key_heads=1, causal=True), 21)
        return model

    found = expect_the_bits_of_single_ops(build(gpu), 2)
    np.testing.assert_allclose(found, decode(build(px.Device("cpu")), 2), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "form", "launches_in_a_block"),
    [
        ("llama", "bf16", 5),
        ("llama", "quantized bf16", 5),
        # The result of attention is converted from the cache's f16.
        ("llama", "quantized", 6),
        # The keys and the values are slices of one product, and are stored separately.
        ("gpt2", "bf16", 7),
    ],
)
def test_a_token_takes_few_launches(gpu, counted, tmp_path, kind, form, launches_in_a_block):
    def costs(blocks):
        model = px.Model.load_pretrained(save(tmp_path, kind, blocks), device=gpu, **FORMS[form])
        state = px.State(32, device=gpu)
        model.feed(state, TOKENS[:1, :8])
        token = px.Tensor(TOKENS[:1, 8:9], device=gpu)
        return np.array(counted(lambda: model.feed(state, token), "launches", "vendor_products"))

    assert list(costs(3) - costs(2)) == [launches_in_a_block, 0]
