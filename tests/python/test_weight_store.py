"""Models that gain layers, frozen weights that cost nothing, and weights left in their file."""

import shutil

import numpy as np
import pytest

import pulsatrix as px
from pulsatrix import errors
from pulsatrix.constants import PRETRAINED_FROM_SCRATCH, PRETRAINED_KEEP_MAPPED

TOKENS = np.array([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])


def add_head(model):
    model.freeze()
    return model.dense(model.find_node("model.norm")[:, -1], 2, name="sentiment")


@pytest.mark.parametrize("precision", ["full", "bf16"])
@pytest.mark.parametrize("flags", [0, PRETRAINED_KEEP_MAPPED])
def test_a_loaded_model_takes_a_new_head(device, data, tmp_path, precision, flags):
    model = px.Model.load_pretrained(
        data / "llama", device=device, precision=precision, flags=flags
    )
    logits, body = model.predict(TOKENS), model.read_parameter()
    model.set_outputs([add_head(model)])
    optimizer, labels = px.Optimizer("adam", device=device, learning_rate=0.1), np.array([1, 0])
    assert model.fit(optimizer, "cross_entropy", TOKENS, labels, epochs=30).loss < 0.05
    np.testing.assert_equal(model.read_parameter()[: len(body)], body)
    assert np.abs(model.explain(TOKENS).relevance).sum() > 0

    model.save(tmp_path / "tuned", optimizer)
    loaded, resumed = px.Model.load_with_optimizer(tmp_path / "tuned", device=device)
    losses = [
        [own.train_step(its, "cross_entropy", TOKENS, labels) for _ in range(2)]
        for own, its in [(model, optimizer), (loaded, resumed)]
    ]
    assert losses[0] == losses[1]
    loaded.set_outputs([loaded.find_node("lm_head")])
    np.testing.assert_equal(loaded.predict(TOKENS), logits)
    with pytest.raises(px.Error, match="sentiment"):
        model.save_pretrained(tmp_path / "folder")


@pytest.mark.parametrize("method", ["sgd", "adam", "lbfgs"])
def test_a_model_that_grows_equals_one_that_was_built_whole(device, quadrants, method):
    points, labels = quadrants

    def train(is_used_first):
        model = px.Model(device=device, seed=3)
        hidden = model.dense(model.input([2]), 5, activation="tanh")
        if is_used_first:
            model.predict(points)
        model.dense(hidden, 2)
        optimizer = px.Optimizer(method, device=device)
        model.fit(optimizer, "cross_entropy", points, labels, epochs=3)
        return model.read_parameter()

    np.testing.assert_equal(train(is_used_first=True), train(is_used_first=False))


def test_a_model_that_has_grown_needs_a_fresh_optimizer(device, classifier, quadrants):
    optimizer = px.Optimizer("adam", device=device)
    classifier.train_step(optimizer, "cross_entropy", *quadrants)
    classifier.dense(classifier.find_node("hidden"), 3)
    with pytest.raises(errors.StateError, match="reset it, or make a new one"):
        classifier.train_step(optimizer, "cross_entropy", *quadrants)
    optimizer.reset()
    classifier.train_step(optimizer, "cross_entropy", *quadrants)


def test_views_of_values_outlast_new_layers_until_the_flat_vector_is_viewed(classifier, quadrants):
    bias, gradient = classifier.parameters("output.bias"), classifier.gradient("output.bias")
    before = classifier.predict(quadrants[0])
    classifier.dense(classifier.find_node("hidden"), 1)
    classifier.set_outputs([classifier.find_node("output")])
    bias[:] = 1
    np.testing.assert_allclose(classifier.predict(quadrants[0]), before + 1, 1e-6)
    flat = classifier.parameters()
    np.testing.assert_equal(flat.numpy(), classifier.read_parameter())
    for ended in [bias, gradient]:
        with pytest.raises(errors.HandleError):
            ended[:] = 0
    flat[:] = 0
    assert not classifier.predict(quadrants[0]).any()


@pytest.mark.parametrize(("precision", "solver"), [("bf16", "lbfgs"), ("f16", "adam")])
def test_no_change_of_a_weight_is_missed_by_its_half_copy(device, tmp_path, precision, solver):
    def line(weight):
        model = px.Model(device=device, precision=precision)
        model.dense(model.input([1]), 1, name="line")
        start = model.clone()
        start.parameters("line.weight")[:] = weight
        return model, start

    (model, two), (_, four), one = line(2), line(4), np.ones((1, 1))
    four.save(tmp_path / "four")
    optimizer = px.Optimizer("gd", device=device, learning_rate=0.1)
    for change in [
        lambda: model.copy_parameters(two),
        lambda: model.polyak_blend(four, 0.5),
        lambda: model.load_weights(tmp_path / "four"),
        lambda: model.fit(optimizer, "mse", one, one, epochs=20),
        lambda: model.fit(px.Optimizer(solver, device=device), "mse", one, 7 * one, epochs=50),
        lambda: model.parameters("line.weight").__setitem__(slice(None), 9),
    ]:
        before = model.predict(one).item()
        change()
        assert model.predict(one).item() == pytest.approx(model.read_parameter().sum(), 0.02, 0.02)
        assert model.predict(one).item() != before
    view = model.parameters("line.weight")
    for weight in [16, 32]:
        view[:] = weight - model.read_parameter("line.bias")
        assert model.predict(one).item() == pytest.approx(weight, 0.02)


@pytest.mark.parametrize("precision", ["bf16", "f16"])
def test_a_step_keeps_the_half_copy_of_large_and_of_ragged_weights_current(rng, precision):
    """On a CPU the step writes the copy, in which odd sizes are padded. A clone makes it afresh."""
    device = px.Device("cpu")
    model = px.Model(device=device, precision=precision)
    node = model.input([5])
    for name, units in [("odd", 7), ("frozen", 801), ("large", 701), ("last", 3)]:
        node = model.dense(node, units, name=name)
    model.freeze("frozen")
    x, y = rng.normal(size=(2, 5)), rng.normal(size=(2, 3))
    optimizer = px.Optimizer("adam", device=device, learning_rate=0.01, accumulation_steps=2)
    before, start = model.predict(x), model.clone()
    for _ in range(6):
        # The weights change between the pass and the update, half of which write nothing.
        model.loss_and_gradient("mse", x, y)
        model.polyak_blend(start, 0.5)
        model.update(optimizer)
        np.testing.assert_equal(model.predict(x), model.clone().predict(x))
        model.train_step(optimizer, "mse", x, y)
        model.train_step(optimizer, "mse", x, y)
        np.testing.assert_equal(model.predict(x), model.clone().predict(x))
    assert not np.array_equal(model.predict(x), before)


def wide_llama(folder, device, **options):
    config = (
        '{"model_type": "llama", "vocab_size": 512, "hidden_size": 128, "intermediate_size": 512,'
        ' "num_hidden_layers": 10, "num_attention_heads": 2, "tie_word_embeddings": true}'
    )
    (folder / "config.json").write_text(config)
    return px.Model.load_pretrained(folder, device=device, flags=PRETRAINED_FROM_SCRATCH, **options)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("method", ["adamw", "lbfgs"])
def test_training_one_norm_takes_little_more_than_the_weights(tmp_path, dtype, method):
    device = px.Device("cpu", threads=1)
    model = wide_llama(tmp_path, device, dtype=dtype)
    model.freeze()
    model.freeze("model.layers.0.input_layernorm", frozen=False)
    before, tokens = model.read_parameter(), TOKENS[:1, :3]
    optimizer = px.Optimizer(method, device=device, learning_rate=0.1)
    model.fit(optimizer, "cross_entropy", tokens, tokens[:, ::-1], epochs=2)
    assert 0 < (model.read_parameter() != before).sum() <= 128
    weights = len(before) * (4 if dtype == "f32" else 2)
    assert device.memory_stats().peak_bytes < 1.15 * weights
    model.save(tmp_path / "tuned", optimizer)
    assert (tmp_path / "tuned").stat().st_size < 1.05 * weights


def test_the_backward_pass_stops_at_the_first_trained_layer(device, tmp_path):
    model, launches = wide_llama(tmp_path, device), []
    for name in ["model.layers.0.input_layernorm", "model.norm"]:
        model.freeze()
        model.freeze(name, frozen=False)
        with px.Profile(device) as profile:
            model.loss_and_gradient("cross_entropy", TOKENS, TOKENS)
        launches.append({own.op: own.calls for own in profile.rows()})
    assert launches[0]["attention_backward"] == 10
    assert "attention_backward" not in launches[1]


def test_a_mapped_folder_takes_no_memory_and_is_never_written(data, tmp_path):
    folder = shutil.copytree(data / "llama", tmp_path / "llama")
    stored, devices = (folder / "model.safetensors").read_bytes(), [px.Device("cpu") for _ in "ab"]
    copied = px.Model.load_pretrained(folder, device=devices[0])
    mapped = px.Model.load_pretrained(folder, device=devices[1], flags=PRETRAINED_KEEP_MAPPED)
    taken = [own.memory_stats().bytes_in_use for own in devices]
    assert taken[0] - taken[1] >= 4 * copied.summarize().weight_count
    for model in [copied, mapped]:
        optimizer = px.Optimizer("adam", device=model.device, max_gradient_norm=0.1)
        model.fit(optimizer, "cross_entropy", TOKENS, TOKENS, epochs=2)
    assert (folder / "model.safetensors").read_bytes() == stored
    # Saving replaces the file and does not write into it, so the mapping keeps the old one.
    mapped.save_pretrained(folder)
    for model in [mapped, px.Model.load_pretrained(folder)]:
        np.testing.assert_equal(model.read_parameter(), copied.read_parameter())
