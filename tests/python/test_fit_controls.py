"""Groups of parameters, patience, recomputed activations, batches by length, and resuming."""

import numpy as np
import pytest
from encoders import FOLDER, expected_of, inputs_of

import pulsatrix as px
from pulsatrix import errors


def test_groups_have_their_own_rate_and_decay(device, classifier, quadrants):
    optimizer = px.Optimizer("sgd", device=device, learning_rate=0.1, momentum=0, weight_decay=0.5)
    optimizer.set_group("hid*", 3, 0.25)
    optimizer.set_group("bias", 2, 0)
    classifier.parameters("hidden.bias")[:] = 0.5
    classifier.loss_and_gradient("cross_entropy", *quadrants)
    settings = {
        "hidden.weight": (0.3, 0.25),
        "hidden.bias": (0.2, 0),
        "output.weight": (0.1, 0.5),
        "output.bias": (0.2, 0),
    }
    before = {
        name: (classifier.read_parameter(name), classifier.gradient(name).numpy().copy())
        for name in settings
    }
    classifier.update(optimizer)
    for name, (rate, decay) in settings.items():
        weight, gradient = before[name]
        np.testing.assert_allclose(
            classifier.read_parameter(name), weight - rate * (gradient + decay * weight), 0, 1e-6
        )


def test_a_pattern_that_matches_nothing_is_named(device, classifier, quadrants):
    optimizer, before = px.Optimizer(device=device), classifier.read_parameter()
    optimizer.set_group("hid", 1, 0)
    with pytest.raises(errors.NotFoundError, match='"hid" matches no parameter'):
        classifier.fit(optimizer, "cross_entropy", *quadrants)
    with pytest.raises(errors.StateError, match='"hid"'):
        optimizer.step(np.ones(2), px.Tensor(np.ones(2), device=device))
    assert np.array_equal(classifier.read_parameter(), before)
    optimizer.clear_groups()
    assert classifier.fit(optimizer, "cross_entropy", *quadrants).epochs == 1


@pytest.mark.parametrize("method", ["adamw", "lbfgs"])
def test_an_optimizer_is_saved_without_a_model(device, method, tmp_path):
    def minimize(optimizer, point):
        optimizer.minimize(
            lambda x: (((x - [1, 2]) ** 4).sum(), 4 * (x - [1, 2]) ** 3), point, max_iterations=2
        )
        return point.numpy()

    optimizer, point = px.Optimizer(method, device=device), px.Tensor(np.zeros(2), device=device)
    start = minimize(optimizer, point).copy()
    optimizer.save(tmp_path / "optimizer")
    loaded = px.Optimizer.load(tmp_path / "optimizer", device=device)
    assert np.array_equal(
        minimize(loaded, px.Tensor(start.copy(), device=device)), minimize(optimizer, point)
    )
    assert loaded.summarize().steps == 4
    with pytest.raises(errors.FormatError, match="px_optimizer_load"):
        px.Model.load(tmp_path / "optimizer", device=device)


def line(device):
    """Training moves its parameter from 0 toward 1, past the validation's best value of 0.5."""
    model = px.Model(device=device, dtype="f64")
    model.name_node(model.input([1]) * model.custom_parameter([1], 0, 0), "product")
    optimizer = px.Optimizer("sgd", device=device, learning_rate=0.2, momentum=0)

    def fit(best=0.5, loss="mse", **options):
        return model.fit(
            optimizer, loss, [[1.0]], [[1.0]], validation=([[1.0]], [[best]]), **options
        )

    return model, fit


@pytest.mark.parametrize(("epochs", "reason", "done"), [(20, "patience", 6), (5, "iterations", 5)])
def test_patience_ends_with_the_best_weights(device, epochs, reason, done):
    model, fit = line(device)
    result = fit(epochs=epochs, patience=3)
    assert (result.stop_reason, result.epochs, result.best_epoch) == (reason, done, 3)
    assert model.read_parameter()[0] == pytest.approx(1 - 0.8**3)
    assert result.best_validation_loss == pytest.approx((0.8**3 - 0.5) ** 2 / 2)


def test_patience_goes_on_from_the_latest_weights_unless_the_data_differ(device):
    model, fit = line(device)
    fit(epochs=4, patience=3)
    result = fit(epochs=20, patience=3)
    assert (result.epochs, result.validation_loss) == (2, pytest.approx((0.8**6 - 0.5) ** 2 / 2))
    model, fit = line(device)
    fit(epochs=4, patience=3)
    assert fit(best=5.0, epochs=1, patience=3).best_epoch == 5
    assert model.read_parameter()[0] == pytest.approx(1 - 0.8**4)
    assert line(device)[1](epochs=9, patience=1, min_improvement=1).best_epoch == 1
    with pytest.raises(errors.ArgumentError, match="no validation data"):
        model.fit(px.Optimizer(device=device), "mse", [[1.0]], [[1.0]], patience=1)


def test_patience_starts_afresh_under_another_loss(device):
    """The absolute error never gets as low as the best squared one."""
    model, fit = line(device)
    fit(epochs=4, patience=3)
    assert fit(loss="l1", epochs=1, patience=3).best_epoch == 5
    assert model.read_parameter()[0] == pytest.approx(1 - 0.8**3 + 0.2)


@pytest.mark.parametrize("name", ["bert", "resnet"])
def test_recomputing_changes_no_bit(device, name):
    """With dropout, and with batch norm's statistics."""
    results = []
    for recomputes in (False, True):
        model = px.Model.load_pretrained(FOLDER / name, device=device)
        data = inputs_of(name, model), expected_of(name)["targets"]
        model.fit(px.Optimizer(device=device), "cross_entropy", *data, recompute=recomputes)
        results.append(model.read_parameter())
    assert np.array_equal(*results)


def test_recomputing_saves_memory(device):
    taken = []
    for recomputes in (False, True):
        model = px.Model(device=device)
        x = model.input([4])
        for _ in range(36):
            x = model.dense(x, 4, activation="tanh")
        model.set_recompute(recomputes)
        data, before = px.Tensor.zeros([512, 4], device=device), device.memory_stats().bytes_in_use
        model.loss_and_gradient("mse", data, data)
        taken.append(device.memory_stats().bytes_in_use - before)
        del model, x, data
    assert taken[1] < 0.6 * taken[0]


def padded_rows(rng, rows):
    mask = np.arange(32) < rng.permutation(np.resize([3, 7, 20, 30], rows))[:, None]
    return (rng.integers(5, 60, mask.shape) * mask, mask.astype(np.int32)), rng.integers(
        3, size=rows
    )


def test_batches_by_length_take_every_row_with_little_padding(device, rng):
    model, rows = px.Model(device=device), 64
    mask = model.typed_input(["batch", "length"], "f32", name="attention_mask")
    # The loss is the mean length of the padded rows, plus the mean of the rows' marks.
    marks = model.typed_input(["batch", 1], "f32") + model.custom_parameter([1], 0, 0)
    model.name_node(model.reduce(mask * 0 + 1, "sum", 1, keep_axes=True) + marks, "length")
    inputs = padded_rows(rng, rows)[0][1], np.arange(rows)[:, None] / 8

    def padded_length(**options):
        optimizer = px.Optimizer("sgd", device=device, learning_rate=0)
        return (
            model.fit(optimizer, "l1", inputs, np.zeros(rows), batch_size=8, **options).loss
            - inputs[1].mean()
        )

    # Alone, the rows would be cut to 8, 8, 24 and 32 positions.
    assert padded_length() == 32
    assert 18 <= padded_length(group_by_length=True) <= 21
    assert padded_length(group_by_length=True) % 1 == 0


def test_cutting_the_padding_of_a_causal_model_keeps_its_loss(device, data, rng):
    tokens = rng.integers(200, size=(2, 24))
    targets, losses = np.where(np.arange(24) < [[3], [6]], tokens, -100), []
    for cuts in (False, True):
        model = px.Model.load_pretrained(data / "llama", device=device)
        losses.append(
            model.fit(
                px.Optimizer(device=device), "cross_entropy", tokens, targets, group_by_length=cuts
            ).loss
        )
    assert losses[0] == pytest.approx(losses[1], 1e-6)


def test_grouping_needs_lengths(device, classifier, quadrants):
    with pytest.raises(errors.UnsupportedError, match="attention mask"):
        classifier.fit(
            px.Optimizer(device=device), "cross_entropy", *quadrants, group_by_length=True
        )


def test_a_stopped_run_resumes_to_the_same_bits(device, rng, tmp_path):
    inputs, targets = padded_rows(rng, 4)
    # The validation's labels contradict the training's, so that patience runs out.
    options = {
        "batch_size": 2,
        "patience": 2,
        "group_by_length": True,
        "validation": (inputs, (targets + 1) % 3),
    }

    def start():
        model = px.Model.load_pretrained(FOLDER / "distilbert", device=device, classes=3)
        model.add_lora(["q_lin", "lin2"], rank=2, dropout=0.1)
        model.set_loss_options(class_weights=[1, 2, 3], label_smoothing=0.1)
        optimizer = px.Optimizer("adamw", device=device, learning_rate=0.02)
        optimizer.set_group("lora_B", 4, 0)
        return model, optimizer

    def reload(model, optimizer):
        model.save(tmp_path / "run", optimizer)
        return px.Model.load(tmp_path / "run", device=device), px.Optimizer.load(
            tmp_path / "run", device=device
        )

    def fit(model, optimizer, **more):
        return model.fit(optimizer, "cross_entropy", inputs, targets, **options | more)

    whole, stopped = start(), start()
    expected = fit(*whole, epochs=9)
    assert expected.stop_reason == "patience"
    fit(*stopped, epochs=2)
    stopped = reload(*stopped)
    assert fit(*stopped, epochs=9, progress=lambda _: px.STOP, progress_batches=1).rows_done == 2
    stopped = reload(*stopped)
    found = fit(*stopped, epochs=9)
    assert (found.best_epoch, found.validation_loss) == (
        expected.best_epoch,
        expected.validation_loss,
    )
    assert np.array_equal(stopped[0].read_parameter(), whole[0].read_parameter())
