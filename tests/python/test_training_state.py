"""Updates that must count the right steps and weigh the right rows. The references are in NumPy."""

import numpy as np
import pytest

import pulsatrix as px
from pulsatrix.errors import DataError, StateError

IGNORED = -100
FIRST_ORDER = ["gd", "sgd", "adam", "adamw"]


def values(model, name=None):
    return model.parameters(name).numpy().astype(np.float64)


def two_layers(device, **options):
    model = px.Model(device=device, seed=1, **options)
    hidden = model.dense(model.input([2]), 3, activation="tanh", name="first")
    model.dense(hidden, 3, name="second")
    return model


def normed(device, momentum=0.1, **options):
    model = px.Model(device=device, seed=1, **options)
    model.dense(model.batch_norm(model.input([2]), name="norm", momentum=momentum), 3)
    return model


def cross_entropies(logits, targets):
    """Of the rows that count."""
    logits, targets = logits[targets != IGNORED], targets[targets != IGNORED]
    return np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(targets)), targets]


def reloaded(model, optimizer, folder):
    model.save(folder / "checkpoint", optimizer)
    return px.Model.load_with_optimizer(folder / "checkpoint", device=model.device)


@pytest.mark.parametrize("method", ["adam", "adamw"])
def test_adam_corrects_each_parameter_by_its_own_steps(device, rng, tmp_path, method):
    model, rate = two_layers(device, dtype="f64"), 1e-3
    optimizer = px.Optimizer(method, device=device, learning_rate=rate, weight_decay=0)
    x, y = rng.normal(size=(4, 2)), np.array([0, 1, 2, 0])
    names = model.parameter_names()
    states = dict.fromkeys(names, (0, 0.0, 0.0))
    schedule = [["first"]] * 6 + [[], ["second.bias"], ["second", "first.weight"], ["first"], []]
    for frozen in schedule:
        model.freeze(frozen=False)
        for name in frozen:
            model.freeze(name)
        model, optimizer = reloaded(model, optimizer, tmp_path)
        expected = {name: values(model, name) for name in names}
        model.train_step(optimizer, "cross_entropy", x, y)
        for name in names:
            if not name.startswith(tuple(frozen)):
                slope, (steps, first, second) = model.gradient(name).numpy(), states[name]
                states[name] = (
                    steps + 1,
                    0.9 * first + 0.1 * slope,
                    0.999 * second + 0.001 * slope**2,
                )
                steps, first, second = states[name]
                size = np.sqrt(second / (1 - 0.999**steps)) + 1e-8
                expected[name] -= rate * first / (1 - 0.9**steps) / size
            np.testing.assert_allclose(values(model, name), expected[name], 0, 1e-12, err_msg=name)


def by_steps(model, optimizer, loss, batches, _folder):
    for x, y in batches:
        model.train_step(optimizer, loss, x, y)
    return model


def by_updates(model, optimizer, loss, batches, _folder):
    for x, y in batches:
        model.loss_and_gradient(loss, x, y)
        model.evaluate(loss, x[:1], y[:1])
        model.update(optimizer)
    return model


def across_checkpoints(model, optimizer, loss, batches, folder):
    for x, y in batches:
        model.train_step(optimizer, loss, x, y)
        model, optimizer = reloaded(model, optimizer, folder)
    return model


@pytest.mark.parametrize("train", [by_steps, by_updates, across_checkpoints])
@pytest.mark.parametrize("loss", ["cross_entropy", "mse", "bce_with_logits"])
def test_accumulated_batches_give_the_update_of_one_large_batch(device, rng, tmp_path, train, loss):
    x = rng.normal(size=(10, 2))
    classes = np.array([IGNORED, IGNORED, 0, IGNORED, IGNORED, 1, 2, 0, 1, 1])
    y = classes if loss == "cross_entropy" else rng.uniform(size=(10, 3))
    batches = [(x[rows], y[rows]) for rows in [slice(0, 2), slice(2, 5), slice(5, 10)]]
    whole, model = (two_layers(device, dtype="f64") for _ in range(2))
    settings = {"device": device, "learning_rate": 0.5, "max_gradient_norm": 0.3}
    optimizer = px.Optimizer("sgd", **settings)
    for _ in range(2):
        whole.train_step(optimizer, loss, x, y)
    optimizer = px.Optimizer("sgd", accumulation_steps=3, **settings)
    model = train(model, optimizer, loss, 2 * batches, tmp_path)
    np.testing.assert_allclose(values(model), values(whole), 0, 1e-12)


def test_a_fit_weighs_its_batches_by_the_targets_that_count(device, rng):
    x, y = rng.normal(size=(10, 2)), np.array([0, 1, 2, 0, *4 * [IGNORED], 1, IGNORED])
    whole, model = (two_layers(device, dtype="f64") for _ in range(2))
    expected = cross_entropies(model.predict(x), y).mean()
    whole.train_step(px.Optimizer("sgd", device=device), "cross_entropy", x, y)
    optimizer = px.Optimizer("sgd", device=device, accumulation_steps=3)
    result = model.fit(optimizer, "cross_entropy", x, y, batch_size=4, shuffle=False)
    assert result.loss == pytest.approx(expected, rel=1e-12)
    np.testing.assert_allclose(values(model), values(whole), 0, 1e-12)


def test_an_accumulated_sum_that_overflows_is_no_step(device):
    optimizer = px.Optimizer("adam", device=device, accumulation_steps=2)
    weights, gradient = px.Tensor.zeros([1], "f64", device=device), np.array([1e308])
    optimizer.step(gradient, weights)
    with pytest.raises(DataError, match="not finite"):
        optimizer.step(gradient, weights)
        device.synchronize()
    for _ in range(2):
        optimizer.step(np.ones(1), weights)
    # Only Adam's first step is as long as its rate.
    assert (optimizer.summarize().steps, weights.numpy()[0]) == (1, pytest.approx(-0.001))


def test_what_was_accumulated_before_a_freeze_is_not_applied_after_the_thaw(device, rng):
    model, x, y = two_layers(device, dtype="f64"), rng.normal(size=(4, 2)), rng.normal(size=(4, 3))
    optimizer = px.Optimizer("sgd", device=device, momentum=0, accumulation_steps=2)
    for is_frozen in (False, True, True):
        model.freeze("first", frozen=is_frozen)
        model.train_step(optimizer, "mse", x, y)
    model.freeze("first", frozen=False)
    model.loss_and_gradient("mse", x, y)
    # It takes part in one of this update's two batches.
    expected = values(model, "first.weight") - 0.01 * model.gradient("first.weight").numpy() / 2
    model.train_step(optimizer, "mse", x, y)
    np.testing.assert_allclose(values(model, "first.weight"), expected, 0, 1e-12)


@pytest.mark.parametrize("method", ["adam", "lbfgs"])
@pytest.mark.parametrize("loss", ["cross_entropy", "mse"])
def test_a_refused_step_leaves_the_running_statistics(device, rng, method, loss):
    model, optimizer = normed(device), px.Optimizer(method, device=device)
    x, before = rng.normal(9, 1, (4, 2)), values(model)
    y = np.array([0, 1, 7, 0]) if loss == "cross_entropy" else np.full((4, 3), np.nan)
    with pytest.raises(DataError):
        model.train_step(optimizer, loss, x, y)
    if loss == "cross_entropy":
        with pytest.raises(DataError):
            model.loss_and_gradient(loss, x, y)
    np.testing.assert_array_equal(values(model), before)


def test_every_training_pass_moves_the_running_statistics_once(device, rng):
    model, x, y = normed(device), rng.normal(9, 2, (4, 2)), np.array([0, 1, 2, 0])
    mean, variance = np.zeros(2), np.ones(2)
    for run in [
        lambda: model.train_step(px.Optimizer(device=device), "cross_entropy", x, y),
        lambda: model.loss_and_gradient("cross_entropy", x, y),
        lambda: model.backward(np.ones_like(model.forward(x))),
    ]:
        run()
        mean, variance = 0.9 * mean + 0.1 * x.mean(0), 0.9 * variance + 0.1 * x.var(0, ddof=1)
        np.testing.assert_allclose(values(model, "norm.running_mean"), mean, 1e-5)
        np.testing.assert_allclose(values(model, "norm.running_var"), variance, 1e-5)


@pytest.mark.parametrize("epochs", [1, 40])
def test_lbfgs_leaves_the_statistics_of_its_last_point(device, rng, epochs):
    model = px.Model(device=device, seed=1, dtype="f64")
    model.batch_norm(model.dense(model.input([2]), 2, name="first"), name="norm")
    x = rng.normal(9, 1, (16, 2))
    model.fit(px.Optimizer("lbfgs", device=device), "mse", x, x - 9, epochs=epochs)
    hidden = x @ values(model, "first.weight").T + values(model, "first.bias")
    np.testing.assert_allclose(values(model, "norm.running_mean"), hidden.mean(0), 1e-9)
    np.testing.assert_allclose(values(model, "norm.running_var"), hidden.var(0, ddof=1), 1e-9)


@pytest.mark.parametrize("method", FIRST_ORDER)
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_updates_below_a_half_types_precision_add_up(device, tmp_path, method, dtype):
    def train(dtype):
        model = px.Model(device=device, dtype=dtype)
        model.dense(model.input([1]), 1, flags=px.c.lib.PX_LAYER_NO_BIAS)
        model.parameters()[:] = np.ones(1)
        optimizer = px.Optimizer(method, device=device, learning_rate=2e-4, momentum=0)
        for step in range(100):
            model.train_step(optimizer, "mse", np.ones((1, 1)), np.zeros((1, 1)))
            if step % 10 == 0:
                model, optimizer = reloaded(model, optimizer, tmp_path)
        return model, optimizer

    (model, optimizer), (exact, _) = train(dtype), train("f32")
    # Each step is a tenth of bf16's spacing below 1, and half of f16's.
    assert abs(model.predict([[1.0]]) - exact.predict([[1.0]])) <= 2**-9
    assert exact.predict([[1.0]]) < 0.985

    model.parameters()[:] = np.zeros(1)
    optimizer.set_learning_rate(0)
    model.update(optimizer)
    assert model.predict([[1.0]]) == 0, "the master copy undid the host's write"


def test_small_blends_and_moves_of_statistics_add_up_in_bf16(device):
    source, target = normed(device, dtype="bf16"), normed(device, 0.002, dtype="bf16")
    for model, value in [(source, 1.5), (target, 1.0)]:
        model.parameters()[:] = np.full(len(model.parameters()), value)
    x = np.array([[1.0, 1.0], [2.0, 2.0]])
    for _ in range(50):
        target.polyak_blend(source, 0.002)
        target.forward(x)
    assert values(target, "norm.bias") == pytest.approx(1.5 - 0.5 * 0.998**50, abs=2**-8)
    assert values(target, "norm.running_mean") == pytest.approx(1.5 - 0.5 * 0.998**100, abs=2**-8)


@pytest.mark.parametrize("size", [100.0, 1e6])
def test_f16_gives_finite_gradients_without_an_update(device, rng, size):
    x, seeds = rng.normal(size=(4, 2)), np.full((4, 3), size, np.float32)
    found = []
    for precision in ["f16", "full"]:
        model, slopes = (
            two_layers(device, precision=precision),
            px.Tensor.zeros([4, 2], device=device),
        )
        model.loss_and_gradient("mse", x, seeds)
        for _ in range(2):
            model.forward(x)
            model.backward(-2 * seeds, slopes, mode="accumulate")
        found.append(np.concatenate([model.gradient().numpy(), slopes.numpy().ravel()]))
    np.testing.assert_allclose(found[0], found[1], 0, 4e-3 * np.abs(found[1]).max())


def test_f16_refuses_a_gradient_that_no_scale_can_hold(device):
    model, x = two_layers(device, precision="f16"), np.ones((1, 2))
    model.backward(model.forward(x))
    before = model.gradient().numpy().copy()
    model.forward(x)
    with pytest.raises(DataError, match="f16"):
        model.backward(np.full((1, 3), 1e20), mode="accumulate")
    np.testing.assert_array_equal(model.gradient().numpy(), before)


def ways_to_train(model, optimizer):
    x, y = np.ones((2, 2), np.float32), np.ones((2, 3), np.float32)
    specs = px.Spec([2, 2]), px.Spec([2, 3])
    model.loss_and_gradient("mse", x, y)
    return [
        lambda: model.train_step(optimizer, "mse", x, y),
        lambda: model.fit(optimizer, "mse", x, y),
        lambda: model.fit_batches(optimizer, "mse", *specs, lambda _: (x, y)),
        lambda: model.update(optimizer),
    ]


@pytest.mark.parametrize(
    ("schedule", "cause"),
    [({"cosine_steps": 1}, "cosine"), ({"decay_epochs": 1, "decay_factor": 0}, "decay_factor")],
)
def test_training_after_the_schedule_has_reached_zero_is_refused(device, schedule, cause):
    model, optimizer = two_layers(device), px.Optimizer(device=device, **schedule)
    ways = ways_to_train(model, optimizer)
    ways[1]()
    for train in ways:
        with pytest.raises(StateError, match=cause):
            train()
    assert optimizer.summarize().steps == 1


@pytest.mark.parametrize("method", ["adam", "lbfgs"])
def test_training_with_everything_frozen_is_refused(device, method):
    model, optimizer = two_layers(device), px.Optimizer(method, device=device)
    model.freeze()
    for train in ways_to_train(model, optimizer):
        with pytest.raises(StateError, match="frozen"):
            train()
    assert optimizer.summarize().steps == 0


def test_the_classes_of_a_pixel_are_its_channels(device, rng):
    model = px.Model(device=device, seed=1, dtype="f64")
    model.conv2d(model.input([2, 3, 3]), 3, kernel=1, activation="tanh")
    x, y = rng.normal(size=(2, 2, 3, 3)), rng.integers(3, size=(2, 3, 3))
    logits = np.moveaxis(model.forward(x), 1, -1)
    shares = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    model.backward(np.moveaxis(shares - np.eye(3)[y], -1, 1) / y.size)
    expected = model.gradient().numpy().copy()

    loss = model.loss_and_gradient("cross_entropy", x, y)
    assert loss == pytest.approx(cross_entropies(logits, y).mean(), rel=1e-12)
    np.testing.assert_allclose(model.gradient().numpy(), expected, 0, 1e-12)
    accuracy = model.evaluate("cross_entropy", x, y).accuracy
    assert accuracy == pytest.approx((logits.argmax(-1) == y).mean())


def test_a_dense_layer_on_images_keeps_its_classes_last(device, rng):
    model = px.Model(device=device, seed=1, dtype="f64")
    model.dense(model.conv2d(model.input([2, 3, 3]), 3, kernel=1), 3)
    x, y = rng.normal(size=(2, 2, 3, 3)), rng.integers(3, size=(2, 3, 3))
    expected = cross_entropies(model.predict(x), y).mean()
    assert model.evaluate("cross_entropy", x, y).loss == pytest.approx(expected, rel=1e-12)


def test_what_the_padding_holds_reaches_no_gradient(device, rng):
    model = px.Model(device=device, seed=1)
    steps, lengths = model.sequences(2), model.lengths()
    model.last_step(model.recurrent(steps, "lstm", 3, lengths=lengths), lengths=lengths)
    x, found = rng.normal(size=(2, 4, 2)), []
    for padding in [0, np.nan]:
        x[0, 1:] = padding
        model.loss_and_gradient("mse", (x, np.array([1, 4])), np.ones((2, 3)))
        found.append(model.gradient().numpy().copy())
    assert np.isfinite(found[1]).all() and np.array_equal(*found)


def test_freezing_a_layer_spares_those_whose_names_it_begins(device):
    model = px.Model(device=device)
    x, names = model.input([1]), ["a", "a.b", "a-b", "a0", "ab"]
    for name in names:
        x = model.dense(x, 1, name=name)
    model.freeze("a")
    model.loss_and_gradient("mse", [[1.0]], [[9.0]])
    assert [name for name in names if model.gradient(f"{name}.bias").numpy() == 0] == ["a", "a.b"]
