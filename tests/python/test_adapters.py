"""Low-rank adapters, against a stored one of peft and against their formula."""

import json
import shutil

import numpy as np
import pytest
from encoders import FOLDER, expected_of, inputs_of, load, train
from folders import change, write_safetensors
from onnx_samples import on_sequences

import pulsatrix as px
from pulsatrix import errors

IDS = [[3, 1, 4, 1, 5]]
QUERIES = "model.layers.0.self_attn.q_proj"
TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"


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


def write_adapter(folder, whole=None, layer=QUERIES, width=8, **options):
    """As peft writes one of rank 2 for a square layer, with the entries of `whole` beside it."""
    a, b = np.random.default_rng(1).normal(size=(2, 2, width))
    entries = {f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b.T} | (whole or {})
    change(folder / "adapter_config.json", peft_type="LORA", r=2, **options)
    entries = {f"base_model.model.{name}": own for name, own in entries.items()}
    write_safetensors(folder / "adapter_model.safetensors", entries)
    return folder


def with_adapter(base, adapter, device):
    model = px.Model.load_pretrained(base, device=device)
    model.load_adapter(adapter)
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


def test_dropout_acts_on_the_adapters_input_in_training_only(device):
    model, x = px.Model(device=device), np.ones((250, 4))
    model.dense(model.input([4]), 4, name="layer")
    model.add_lora(["layer"], rank=4, alpha=4, dropout=0.2)
    for name, value in [("weight", 1), ("bias", 0)]:
        model.parameters(f"layer.{name}")[:] = value
    for factor in "AB":
        model.parameters(f"layer.lora_{factor}.weight")[:] = np.eye(4)
    np.testing.assert_array_equal(model.predict(x), 5)
    found, counts = np.unique(model.forward(x), return_counts=True)
    assert found.tolist() == [4, 4 + 1 / 0.8] and 150 < counts[0] < 250


def test_the_loss_of_a_large_head_includes_its_adapter(rng):
    """Without the adapter, a frozen head of this size is taken in chunks on the CPU."""
    rows, classes, model = 320, 27000, px.Model(device=px.Device("cpu"))
    model.dense(model.input([2]), classes, name="head")
    model.add_lora(["head"], rank=1, alpha=1)
    model.parameters("head.lora_B.weight")[:] = rng.normal(0, 3, (classes, 1))
    names = ["weight", "bias", "lora_A.weight", "lora_B.weight"]
    weight, bias, a, b = (model.read_parameter(f"head.{name}") for name in names)
    x, targets = rng.normal(size=(rows, 2)), np.array([7] + [-100] * (rows - 1))
    logits = (weight + b @ a) @ x[0] + bias
    expected = np.log(np.exp(logits).sum()) - logits[7]
    assert model.loss_and_gradient("cross_entropy", x, targets) == pytest.approx(expected, 1e-5)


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


@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
def test_a_tied_table_is_saved_and_loaded_under_both_names(data, device, tmp_path, name):
    model = px.Model.load_pretrained(data / name, device=device)
    table = model.parameter_names()[0]
    model.add_lora(["all-linear"], rank=2)
    model.freeze(table, frozen=False)
    train(model, IDS, IDS)
    model.save_adapter(tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert config["ensure_weight_tying"] and "lm_head" in config["modules_to_save"]
    head = px.ops.tensor_load(tmp_path / "adapter_model.safetensors", f"base_model.model.{HEAD}")
    np.testing.assert_array_equal(head.numpy(), model.read_parameter(table))
    again = with_adapter(data / name, tmp_path, device)
    np.testing.assert_array_equal(again.predict(IDS), model.predict(IDS))


@pytest.mark.parametrize(
    ("entries", "options", "message"),
    [
        ([TABLE], {}, "gives the two different values"),
        ([HEAD], {}, "gives the two different values"),
        ([TABLE, HEAD], {}, "gives the two different values"),
        (["lm_head.base_layer.weight", "lm_head.lora_A.weight"], {}, "the head is tied"),
        (["model.embed_tokens.lora_embedding_A"], {}, "adapts an embedding"),
        (["score.weight"], {}, r'no parameter for ".*score.weight"$'),
        *(([], {"init_lora_weights": own}, own) for own in ["OLoRA", "astra", "lora_ga", "pissa"]),
        *(([], {f"{own}_config": {"any": 1}}, own) for own in ["kasa", "velora", "monteclora"]),
    ],
)
def test_an_adapter_that_would_compute_something_else_is_refused(
    data, device, rng, tmp_path, entries, options, message
):
    write_adapter(tmp_path, {name: rng.normal(size=(23, 8)) for name in entries}, **options)
    with pytest.raises((errors.UnsupportedError, errors.NotFoundError), match=message):
        with_adapter(data / "qwen2", tmp_path, device)


@pytest.mark.parametrize("quantization", [None, "before", "between"])
def test_switching_adapters_restores_the_layers_that_the_first_has_set(
    device, rng, tmp_path, quantization
):
    whole = {"head.bias": rng.normal(size=3), "block.second.weight": rng.normal(size=(6, 32))}
    first = write_adapter(tmp_path / "first", whole, "block.first", 32)
    second = write_adapter(tmp_path / "second", None, "block.first", 32, lora_alpha=3)
    model, fresh, x = network(device), network(device), rng.normal(size=(2, 32))
    if quantization == "before":
        model.quantize("q8_0")
    model.load_adapter(first)
    model.load_adapter(first)
    if quantization == "between":
        model.quantize("q8_0")
    if quantization:
        fresh.quantize("q8_0")
    model.save(tmp_path / "checkpoint")
    fresh.load_adapter(second)
    for each in (model.clone(), model):
        each.load_adapter(second)
        np.testing.assert_array_equal(each.predict(x), fresh.predict(x))
    model.save_adapter(tmp_path / "saved")
    assert b"head" not in (tmp_path / "saved" / "adapter_model.safetensors").read_bytes()

    resumed = px.Model.load(tmp_path / "checkpoint", device=device)
    resumed.load_adapter(first)
    with pytest.raises(errors.StateError, match=r"overwritten .* load the model again"):
        resumed.load_adapter(second)


def test_an_adapter_in_a_models_folder_is_applied_once(data, device, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", init_lora_weights="Gaussian")
    expected = with_adapter(data / "qwen2", adapter, device).predict(IDS)
    folder = write_adapter(shutil.copytree(data / "qwen2", tmp_path / "both"))
    model = px.Model.load_pretrained(folder, device=device)
    np.testing.assert_array_equal(model.predict(IDS), expected)
    model.load_adapter(folder)
    np.testing.assert_array_equal(model.predict(IDS), expected)
    model.merge_adapter()
    for own in (folder, adapter):
        with pytest.raises(errors.StateError, match="into another folder"):
            model.save_pretrained(own)
    with pytest.raises(errors.FormatError, match="an adapter but no model"):
        px.Model.load_pretrained(adapter)


@pytest.mark.parametrize(
    ("pattern", "alpha"),
    [("query", 64), ("^query", 8), ("uery", 8), ("bert.{}", 64), ("^bert.{}", 64), ("^{}", 8)],
)
def test_an_alpha_pattern_is_matched_against_the_files_names(device, tmp_path, pattern, alpha):
    layer = "encoder.layer.0.attention.self.query"
    patterns = {pattern.format(layer): 64}
    found = write_adapter(tmp_path / "found", None, f"bert.{layer}", alpha_pattern=patterns)
    expected = write_adapter(tmp_path / "expected", None, layer, lora_alpha=alpha)
    models = [with_adapter(FOLDER / "sentences", own, device) for own in (found, expected)]
    inputs = inputs_of("sentences", models[0])
    np.testing.assert_array_equal(*(own.predict(inputs) for own in models))


def test_a_saved_alpha_does_not_reach_a_layer_with_a_longer_name(device, rng, tmp_path):
    model, x = px.Model(device=device), rng.normal(size=(2, 4))
    model.dense(model.dense(model.input([4]), 4, name="a.b"), 4, name="b")
    fresh, factors = model.clone(), {"a.b.lora_A.weight": x, "a.b.lora_B.weight": x.T}
    model.load_adapter(write_adapter(tmp_path, factors, "b", 4, alpha_pattern={"^b": 1}))
    model.save_adapter(tmp_path)
    fresh.load_adapter(tmp_path)
    np.testing.assert_array_equal(fresh.predict(x), model.predict(x))
