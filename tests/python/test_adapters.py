"""Low-rank adapters, against a stored one of peft and against their formula."""

import json
import shutil

import numpy as np
import pytest
from encoders import FOLDER, expected_of, inputs_of, load, train
from onnx_samples import on_sequences

import pulsatrix as px
from pulsatrix import errors


def network(device, **options):
    model = px.Model(device=device, seed=3, **options)
    x = model.dense(model.input([32]), 32, activation="tanh", name="block.first")
    model.dense(model.dense(x, 6, name="block.second"), 3, name="head")
    return model


def adapted(device, rng, quantization=None, **options):
    model = network(device, **options)
    if quantization:
        model.quantize(quantization)
    model.add_lora(["first", "block.second"], rank=2, alpha=3)
    for layer, outputs in [("first", 32), ("second", 6)]:
        model.parameters(f"block.{layer}.lora_B.weight")[:] = rng.normal(0, 0.3, (outputs, 2))
    return model


def test_an_adapter_of_peft_predicts_and_trains_as_there(device, tmp_path):
    model, expected = load("distilbert", device), expected_of("adapter")
    inputs = inputs_of("distilbert", model)
    model.load_adapter(FOLDER / "adapter")
    np.testing.assert_allclose(model.predict(inputs), expected["output"], 2e-5, 2e-5)
    np.testing.assert_allclose(
        train(model, inputs, expected_of("distilbert")["targets"]), expected["losses"], 1e-4
    )

    trained, other = model.predict(inputs), load("distilbert", device)
    model.save_adapter(tmp_path / "adapter")
    other.load_adapter(FOLDER / "adapter")
    other.load_adapter(tmp_path / "adapter")
    assert np.array_equal(other.predict(inputs), trained)
    with pytest.raises(errors.StateError, match="merge it"):
        model.save_pretrained(tmp_path / "whole")
    model.merge_adapter()
    model.save_pretrained(tmp_path / "whole")
    merged = px.Model.load_pretrained(tmp_path / "whole", device=device)
    np.testing.assert_allclose(merged.predict(inputs), trained, 2e-5, 2e-5)


def test_a_new_adapter_changes_nothing_and_trains_alone_with_the_new_head(device):
    model = load("sentences", device, classes=2)
    inputs = inputs_of("sentences", model)
    output, before = (
        model.predict(inputs),
        {name: model.read_parameter(name) for name in model.parameter_names()},
    )
    model.add_lora(["query", "value"], rank=2)
    assert np.array_equal(model.predict(inputs), output)
    assert len(model.parameter_names()) == len(before) + 8
    losses = train(model, inputs, [0, 1, 1, 0])
    changed = {
        name for name, old in before.items() if not np.array_equal(model.read_parameter(name), old)
    }
    assert changed == {"classifier.weight", "classifier.bias"}
    assert losses[-1] < losses[0]


def test_the_gradient_is_that_of_finite_differences(device, rng):
    model, x, y = (
        adapted(device, rng, dtype="f64"),
        rng.normal(size=(5, 32)),
        rng.normal(size=(5, 3)),
    )
    model.loss_and_gradient("mse", x, y)
    for name in [name for name in model.parameter_names() if "lora" in name]:
        start, gradient = model.read_parameter(name), model.gradient(name).numpy().copy()
        direction, losses = rng.normal(size=start.shape), []
        for step in (1e-6, -1e-6, 0):
            model.parameters(name)[:] = start + step * direction
            losses.append(model.evaluate("mse", x, y).loss)
        assert (losses[0] - losses[1]) / 2e-6 == pytest.approx((gradient * direction).sum(), 1e-6)


@pytest.mark.parametrize(("quantization", "tolerance"), [(None, 1e-5), ("q4_0", 2e-2)])
def test_merging_keeps_outputs_and_explanations(device, rng, quantization, tolerance):
    """A quantized layer also rounds its input to 8 bits, which the merged one does not."""
    model, x = adapted(device, rng, quantization), rng.normal(size=(4, 32))
    weight, a, b = (
        model.read_parameter(f"block.first.{part}weight") for part in ["", "lora_A.", "lora_B."]
    )
    output, relevance = model.predict(x), model.explain(x, target=0).relevance
    assert model.parameter_names()[-1] == "block.second.lora_B.weight"
    late = model.dense(model.find_node("head"), 2, name="late")
    model.set_outputs([model.find_node("head")])
    model.merge_adapter()
    assert not any("lora" in name for name in model.parameter_names())
    assert int(model.find_node("late")) == int(late)
    np.testing.assert_allclose(
        model.read_parameter("block.first.weight"), weight + 1.5 * b @ a, 0, 1e-6
    )
    np.testing.assert_allclose(model.predict(x), output, 0, tolerance * np.abs(output).max())
    np.testing.assert_allclose(model.explain(x, target=0).relevance, relevance, 0, 1e-4)


@pytest.mark.parametrize(
    "options", [{"quantization": "q4_0"}, {"precision": "bf16"}, {"dtype": "bf16"}]
)
def test_it_learns_on_quantized_weights_and_in_half_precision(device, rng, options):
    model, x, y = adapted(device, rng, **options), rng.normal(size=(6, 32)), rng.integers(3, size=6)
    optimizer = px.Optimizer("adam", device=device, learning_rate=0.05)
    losses = [model.train_step(optimizer, "cross_entropy", x, y) for _ in range(10)]
    assert losses[-1] < losses[0] / 3


def test_generation_uses_the_adapter(device, data, rng):
    model = px.Model.load_pretrained(data / "gpt2", device=device)
    plain = model.generate([5, 6, 7], 4).tokens
    model.add_lora(["all-linear"], rank=2, dropout=0.1)
    for name in [name for name in model.parameter_names() if "lora_B" in name]:
        model.parameters(name)[:] = rng.normal(size=model.parameters(name).shape)
    tokens = model.generate([5, 6, 7], 4).tokens
    assert tokens != plain
    assert model.predict([[5, 6, 7, *tokens[:-1]]])[0, 2:].argmax(1).tolist() == tokens


def test_a_refusal_names_its_cause_and_changes_nothing(device, tmp_path):
    model = load("distilbert", device)
    names, inputs = model.parameter_names(), inputs_of("distilbert", model)
    output = model.predict(inputs)
    with pytest.raises(errors.NotFoundError, match=r'"q_proj" matches no dense layer.*"q_lin"'):
        model.add_lora(["v_lin", "q_proj"])
    with pytest.raises(errors.ArgumentError, match="dropout is 1"):
        model.add_lora(["v_lin"], dropout=1)
    with pytest.raises(errors.StateError, match="no adapter"):
        model.merge_adapter()
    folder = shutil.copytree(FOLDER / "adapter", tmp_path / "adapter")
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {"use_dora": True}))
    with pytest.raises(errors.UnsupportedError, match="use_dora"):
        model.load_adapter(folder)
    assert model.parameter_names() == names
    assert np.array_equal(model.predict(inputs), output)
    assert "of which 0 are" not in model.describe()

    other = load("distilbert", device, classes=2)
    with pytest.raises(errors.ShapeError, match=r"classifier\.\w+\" has shape"):
        other.load_adapter(FOLDER / "adapter")
    assert other.parameter_names() == names
    model.add_lora(["k_lin"])
    with pytest.raises(errors.StateError, match="already has an adapter"):
        model.load_adapter(FOLDER / "adapter")


@pytest.mark.parametrize(
    ("name", "targets"), [("roberta", ["query", "output.dense"]), ("vit", ["value"])]
)
def test_an_imported_model_takes_the_same_adapter(device, name, targets, tmp_path):
    model, labels = load(name, device), expected_of(name)["targets"]
    inputs = inputs_of(name, model)
    model.save_onnx(tmp_path / "model.onnx")
    imported = px.Model.load_onnx(tmp_path / "model.onnx", device=device)
    for each in (model, imported):
        each.add_lora(targets, rank=2)
    for factor in [own for own in model.parameter_names() if "lora_A" in own]:
        imported.parameters(factor)[:] = model.read_parameter(factor)
    np.testing.assert_allclose(train(imported, inputs, labels), train(model, inputs, labels), 1e-5)

    with pytest.raises(errors.StateError, match="merge it"):
        imported.save_onnx(tmp_path / "model.onnx")
    imported.save_adapter(tmp_path / "adapter")
    imported.merge_adapter()
    fresh = load(name, device)
    fresh.load_adapter(tmp_path / "adapter")
    np.testing.assert_allclose(imported.predict(inputs), fresh.predict(inputs), 2e-5, 2e-5)


@pytest.mark.parametrize(
    ("quantization", "precision", "tolerance"),
    [(None, "full", 1e-5), ("q8_0", "full", 1e-5), (None, "f16", 2e-3)],
)
def test_a_frozen_head_never_holds_all_its_logits(device, rng, quantization, precision, tolerance):
    if device.describe().kind != "cpu":
        pytest.skip("only the CPU takes the head's rows in chunks")
    rows, classes, model = 482, 36000, px.Model(device=device, precision=precision)
    model.dense(model.dense(model.sequences(4), 32, name="body"), classes, name="head")
    model.parameters("head.bias")[:] = rng.normal(size=classes)
    if quantization:
        model.quantize(quantization)
    model.freeze("head")
    x, targets = rng.normal(size=(2, rows // 2, 4)), rng.integers(classes, size=(2, rows // 2))
    targets[0, :200] = -100
    before = device.memory_stats().bytes_in_use
    loss = model.loss_and_gradient("cross_entropy", x, targets)
    assert device.memory_stats().bytes_in_use - before < 0.7 * rows * classes * (
        2 if precision == "f16" else 4
    )

    # Each of the two samples is small enough to be taken whole.
    found, expected, total = model.gradient("body.weight").numpy().copy(), 0, 0
    for sample, share in enumerate([41 / 282, 241 / 282]):
        total += share * model.loss_and_gradient("cross_entropy", x[[sample]], targets[[sample]])
        expected = expected + share * model.gradient("body.weight").numpy()
    assert loss == pytest.approx(total, tolerance)
    np.testing.assert_allclose(found, expected, 0, tolerance * np.abs(expected).max())
    targets[1, -1] = classes
    with pytest.raises(errors.DataError, match=f"row {rows - 1} is {classes}"):
        model.loss_and_gradient("cross_entropy", x, targets)


def test_an_imported_weight_may_lie_transposed(device, rng, tmp_path):
    body = "h = MatMul(x, square) t = Tanh(h) y = MatMul(t, wide)"
    file = on_sequences(body, square=(4, 4), wide=(4, 6)).SerializeToString()
    model, x = px.Model.load_onnx(file, device=device), rng.normal(size=(2, 3, 4))
    model.add_lora(["square", "wide"], rank=2, alpha=2)
    merged = []
    for name, outputs in [("square", 4), ("wide", 6)]:
        model.parameters(f"{name}.lora_B.weight")[:] = b = rng.normal(size=(outputs, 2))
        merged.append(
            model.read_parameter(name) + (b @ model.read_parameter(f"{name}.lora_A.weight")).T
        )
    model.save(tmp_path / "model")
    model, expected = (
        px.Model.load(tmp_path / "model", device=device),
        np.tanh(x @ merged[0]) @ merged[1],
    )
    relevance = model.explain(x).relevance
    np.testing.assert_allclose(model.predict(x), expected, 0, 1e-5)
    model.merge_adapter()
    np.testing.assert_allclose(model.predict(x), expected, 0, 1e-5)
    np.testing.assert_allclose(model.explain(x).relevance, relevance, 0, 1e-4)
