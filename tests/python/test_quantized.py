"""Models with quantized weights, against their twins that have the same values as floats."""

import json

import numpy as np
import pytest

import pulsatrix as px
from pulsatrix import errors
from pulsatrix.constants import PRETRAINED_FROM_SCRATCH

IDS = np.array([[3, 1, 4, 1, 5, 9, 2, 6, 5, 3], [2, 7, 1, 8, 2, 8, 1, 8, 2, 8]])
CONFIGS = {
    "qwen2": {
        "hidden_size": 64,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "tie_word_embeddings": True,
    },
    "gpt2": {"n_embd": 32, "n_layer": 1, "n_head": 1, "n_positions": 32},
}


def cosine(a, b):
    return np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.fixture(params=CONFIGS)
def folder(request, tmp_path):
    config = {"model_type": request.param, "vocab_size": 21, "initializer_range": 0.1}
    (tmp_path / "config.json").write_text(json.dumps(config | CONFIGS[request.param]))
    px.Model.load_pretrained(tmp_path, flags=PRETRAINED_FROM_SCRATCH).save_pretrained(tmp_path)
    return tmp_path


def with_twin(folder, device, **options):
    model = px.Model.load_pretrained(folder, device=device, quantization="q4_k", **options)
    twin = px.Model.load_pretrained(folder, device=device)
    twin.parameters()[:] = model.read_parameter()
    return model, twin


def network(device, **options):
    model = px.Model(device=device, seed=1, **options)
    x = model.dense(model.input([64]), 32, activation="relu", name="first")
    x = model.dense(x, 33, activation="relu", name="second")
    model.dense(x, 3, name="odd")
    return model


@pytest.mark.parametrize("options", [{}, {"dtype": "bf16"}, {"precision": "f16"}], ids=str)
def test_it_predicts_and_streams_as_its_twin(folder, device, options):
    model, twin = with_twin(folder, device, **options)
    expected, state = twin.predict(IDS), px.State(16, device=device)
    assert cosine(model.predict(IDS), expected) > 0.999
    pieces = [model.feed(state, IDS[:1, part]) for part in np.s_[:7, 7:8, 8:]]
    assert cosine(np.concatenate(pieces, 1), expected[:1]) > 0.999


def test_quantizing_while_loading_equals_quantizing_afterwards_and_frees_memory(folder, device):
    model = px.Model.load_pretrained(folder, device=device)
    before = device.memory_stats().bytes_in_use
    model.quantize("q4_k")
    assert device.memory_stats().bytes_in_use < before / 2
    loaded = px.Model.load_pretrained(folder, device=device, quantization="q4_k")
    np.testing.assert_array_equal(model.predict(IDS), loaded.predict(IDS))
    assert "embedding q8_0" in model.describe()
    assert "dense q5_0" in model.describe()


def test_checkpoints_clones_and_copies_keep_the_blocks(folder, device, tmp_path):
    model, twin = with_twin(folder, device)
    model.save(tmp_path / "quantized")
    twin.save(tmp_path / "floats")
    assert (tmp_path / "quantized").stat().st_size < (tmp_path / "floats").stat().st_size / 2
    copied, reloaded = (
        px.Model.load_pretrained(
            folder, device=device, quantization="q4_k", flags=PRETRAINED_FROM_SCRATCH, seed=1
        )
        for _ in range(2)
    )
    copied.copy_parameters(model)
    px.Model.load_pretrained(folder).save(tmp_path / "original")
    reloaded.load_weights(tmp_path / "original")
    for other in [
        px.Model.load(tmp_path / "quantized", device=device),
        model.clone(),
        copied,
        reloaded,
    ]:
        np.testing.assert_array_equal(other.predict(IDS), model.predict(IDS))
    model.save_pretrained(tmp_path / "out")
    saved = px.Model.load_pretrained(tmp_path / "out", device=device)
    np.testing.assert_array_equal(saved.read_parameter(), twin.read_parameter())


def test_its_explanation_is_that_of_its_twin(folder, device):
    found, expected = (own.explain(IDS).relevance for own in with_twin(folder, device))
    np.testing.assert_allclose(found, expected, 0, 1e-4 * np.abs(expected).max())


def test_rules_that_change_the_weights_get_their_values(device, rng):
    model, twin, x = network(device), network(device), rng.normal(size=(2, 64))
    model.quantize("q5_1")
    twin.parameters()[:] = model.read_parameter()
    found, expected = (own.explain(x, method="epsilon_plus").relevance for own in (model, twin))
    np.testing.assert_allclose(found, expected, 0, 1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("method", ["adam", "lbfgs"])
def test_the_other_parameters_train_through_it(device, rng, tmp_path, method):
    model, twin = network(device), network(device)
    x, y, optimizer = (
        rng.normal(size=(8, 64)),
        rng.normal(size=(8, 3)),
        px.Optimizer(method, device=device),
    )
    # The optimizer keeps its state for the weights that are then quantized.
    model.train_step(optimizer, "mse", x, y)
    model.quantize("q8_0")
    twin.parameters()[:] = model.read_parameter()
    losses = [own.loss_and_gradient("mse", x, y) for own in (model, twin)]
    assert cosine(*(own.gradient("first.bias").numpy() for own in (model, twin))) > 0.99
    for _ in range(3):
        model.train_step(optimizer, "mse", x, y)
    assert model.loss_and_gradient("mse", x, y) < losses[0]
    np.testing.assert_array_equal(*(own.read_parameter("first.weight") for own in (model, twin)))
    model.save(tmp_path / "file", optimizer)
    again, resumed = px.Model.load_with_optimizer(tmp_path / "file", device=device)
    assert again.train_step(resumed, "mse", x, y) == model.train_step(optimizer, "mse", x, y)


def test_any_other_layer_reads_its_values(device, rng):
    model, x = network(device), rng.normal(size=(2, 64))
    model.quantize("q4_0")
    model.find_node("odd")[:, :1] * 0 + model.find_node("first.weight")[5]
    np.testing.assert_array_equal(model.predict(x)[1], model.read_parameter("first.weight")[5])


def test_what_would_change_its_values_is_refused(device):
    model, floats = network(device), network(device)
    model.quantize("q8_0")
    for refused in [
        model.parameters,
        lambda: model.parameters("first.weight"),
        lambda: model.freeze("second.weight", frozen=False),
        lambda: model.polyak_blend(model.clone(), 0.5),
    ]:
        with pytest.raises(errors.StateError, match="is quantized"):
            refused()
    with pytest.raises(errors.DtypeError, match="quantized differently"):
        floats.copy_parameters(model)
    model.freeze(frozen=False)
    assert model.parameters("odd.weight").shape == (3, 33)
    assert f"of which {32 + 33 + 3 * 34} are trained" in model.describe()


def test_a_model_that_cannot_be_quantized_stays_as_it_was(device, classifier):
    with pytest.raises(errors.UnsupportedError, match="multiple of 32"):
        classifier.quantize("q8_0")
    with pytest.raises(errors.DtypeError, match="f64"):
        network(device, dtype="f64").quantize("q8_0")
    model = network(device)
    model.parameters("second.weight")[0, 0] = np.inf
    before = model.read_parameter()
    with pytest.raises(errors.DataError, match=r"second\.weight.*not finite"):
        model.quantize("q8_0")
    np.testing.assert_array_equal(model.parameters().numpy(), before)


def test_a_token_out_of_range_is_an_error(folder, device):
    with pytest.raises(errors.DataError, match="token id 21 is out of range for 21 rows"):
        with_twin(folder, device)[0].predict([[1, 21]])
