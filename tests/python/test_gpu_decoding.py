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


def test_the_second_factor_of_a_gate_reaches_its_row_of_the_cache(gpu):
    model = px.Model(device=gpu, seed=1)
    x = model.embedding(model.tokens(32), 21, 16)
    gate, up = model.dense(x, 16), model.dense(x, 16)
    model.dense(model.attention(model.swiglu(gate, up), up, up, 1, 1, causal=True), 21)
    expect_the_bits_of_single_ops(model, 2)


def test_a_copy_in_the_memory_of_a_spent_norm_is_not_taken_for_it(gpu, rng):
    model = px.Model(device=gpu, seed=1)
    model.dense(model.concat([model.dense(model.rms_norm(model.input([16])), 16)], 1), 16)
    x = rng.normal(size=(2, 16)).astype(np.float32)
    fused = model.predict(x)
    with px.Profile(gpu):
        np.testing.assert_array_equal(fused, model.predict(x))


def test_recomputing_few_rows_changes_no_bit(gpu, rng):
    model = px.Model(device=gpu, seed=1)
    hidden = model.input([16])
    for _ in range(12):
        hidden = model.dense(hidden, 16, activation="gelu")
    x, gradients = rng.normal(size=(2, 16)).astype(np.float32), []
    for recomputes in (False, True):
        model.set_recompute(recomputes)
        model.loss_and_gradient("mse", x, x)
        gradients.append(np.array(model.gradient()))
    np.testing.assert_array_equal(*gradients)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_no_address_changes_the_bits_of_few_rows(gpu, rng, dtype):
    values = [rng.normal(size=shape).astype(np.float32) for shape in [(3, 520), (19, 520)]]

    def multiply(offset):
        memories = [px.Tensor.zeros([own.size + offset], dtype, device=gpu) for own in values]
        operands = [own[offset:].reshape(-1, 520) for own in memories]
        for operand, own in zip(operands, values, strict=True):
            operand[:] = own
        px.ops.copy(px.ops.linear(*operands), out := px.Tensor.zeros([3, 19], device=gpu))
        return out.numpy()

    np.testing.assert_array_equal(multiply(0), multiply(1))


def test_quantized_weights_meet_inputs_of_any_size(gpu, rng):
    """Each sixteen inputs share a scale, which must not reach the other rows."""
    blocks = px.ops.quantize("q8_0", rng.normal(size=(16, 64)).astype(np.float32), device=gpu)
    px.ops.dequantize("q8_0", blocks, out=(weight := px.Tensor.zeros([16, 64], device=gpu)))
    x = rng.normal(size=(5, 64)).astype(np.float32) * np.float32([[1], [1e-30], [1e30], [0], [1]])
    x[0, 0], x[4, 5] = np.nextafter(np.float32(4), 0), np.nan
    px.ops.quantized_linear("q8_0", x, blocks, out=(found := px.Tensor.zeros([5, 16], device=gpu)))
    found, weight = found.numpy(), weight.numpy().astype(np.float64)
    # An input is off by at most half a step, and the largest of its sixteen has 2^14 steps or more.
    bound = 2**-15 * np.abs(x[:4]).max(1, keepdims=True) * np.abs(weight).sum(1)
    assert (np.abs(found[:4] - x[:4] @ weight.T) <= bound).all()
    assert np.isnan(found[4]).all()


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
