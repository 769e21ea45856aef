import os
import signal
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pulsatrix as px
from pulsatrix import errors
from pulsatrix.c import ffi, lib

FOREVER = 2**62


@pytest.fixture
def adam(device):
    return px.Optimizer("adam", device=device, learning_rate=0.05)


def test_a_fit_learns_reports_and_validates(classifier, adam, quadrants):
    seen = []
    result = classifier.fit(
        adam, "cross_entropy", *quadrants, epochs=60, validation=quadrants, progress=seen.append
    )
    assert [each.epochs for each in seen] == list(range(1, 61))
    assert vars(seen[-1]).items() <= vars(result).items()
    assert result.stop_reason == "iterations"
    points, labels = quadrants
    accuracy = (classifier.predict(points).argmax(1) == labels).mean()
    assert accuracy == result.validation_accuracy > 0.9
    assert adam.summarize().steps == 60


def test_progress_comes_as_often_as_asked_and_can_stop(classifier, adam, quadrants, monkeypatch):
    # So that the library reports every batch.
    monkeypatch.setattr("pulsatrix._model._SIGNAL_SECONDS", 1e-12)
    for options, expected in [
        ({}, [64]),
        ({"progress_batches": 3}, [24, 48, 64]),
        ({"progress_seconds": 1e9}, [64]),
        ({"progress_seconds": 1e-12}, list(range(8, 65, 8))),
    ]:
        seen = []
        classifier.fit(
            adam, "cross_entropy", *quadrants, batch_size=8, progress=seen.append, **options
        )
        assert [each.rows_done for each in seen] == expected

    def third(now):
        return px.STOP if now.epochs == 3 else "anything else"

    result = classifier.fit(adam, "cross_entropy", *quadrants, epochs=FOREVER, progress=third)
    assert (result.epochs, result.stop_reason) == (3, "callback")


def test_an_exception_ends_a_fit_that_then_resumes_to_the_same_bits(
    classifier, adam, quadrants, tmp_path
):
    whole, device = classifier.clone(), classifier.device
    options = {"batch_size": 8, "progress_batches": 3}
    twin = px.Optimizer(device=device, learning_rate=0.05)
    whole.fit(twin, "cross_entropy", *quadrants, **options)
    with pytest.raises(ZeroDivisionError):
        classifier.fit(adam, "cross_entropy", *quadrants, progress=lambda _: 1 / 0, **options)
    classifier.save(tmp_path / "half", adam)

    model, optimizer = px.Model.load_with_optimizer(tmp_path / "half", device=device)
    assert model.fit(optimizer, "cross_entropy", *quadrants, **options).evaluations == 5
    assert_array_equal(model.parameters(), whole.parameters())
    model.save(tmp_path / "plain")
    assert px.Model.load_with_optimizer(tmp_path / "plain")[1] is None
    assert_array_equal(px.Model.load(tmp_path / "plain").parameters(), whole.parameters())


def test_other_threads_run_during_a_fit_and_ctrl_c_ends_it_within_an_epoch():
    """An epoch would take minutes, and the thread that interrupts it needs the GIL."""
    model, sgd = px.Model(), px.Optimizer("sgd")
    model.dense(model.input([1]), 1)
    rows = np.broadcast_to(np.float32(1), (10**9, 1))

    def interrupt():
        while sgd.summarize().steps == 0:
            pass
        os.kill(os.getpid(), signal.SIGINT)

    # A process that was started in the background ignores the signal.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        model.fit(sgd, "mse", rows, rows, batch_size=1, shuffle=False)
    signal.signal(signal.SIGINT, handler)
    assert sgd.summarize().epochs == 0
    assert model.train_step(sgd, "mse", rows[:1], rows[:1]) >= 0


def test_outputs_get_the_shapes_of_these_inputs(device):
    model = px.Model(device=device, dtype="f64")
    maps = model.conv2d(model.images(3, 8, 8), 4, kernel=3, stride=2, activation="relu")
    steps = model.recurrent(model.sequences(2), "gru", 5, bidirectional=True)
    model.set_outputs([maps, steps, model.last_step(steps)])
    outputs = model.predict_all((np.ones((2, 3, 11, 5)), np.ones((2, 7, 2))))
    assert [each.shape for each in outputs] == [(2, 4, 5, 2), (2, 7, 10), (2, 10)]
    assert outputs[0].dtype == np.float64
    assert (model.input_shape(), model.output_shape()) == ((1, 3, 8, 8), (1, 4, 3, 3))


def test_a_sequence_can_be_fed_in_pieces(device, rng):
    model, state = px.Model(device=device), px.State(device=device)
    model.recurrent(model.sequences(2), "lstm", 3)
    x = rng.normal(size=(1, 5, 2))
    pieces = [model.feed(state, x[:, :2]), model.feed(state, x[:, 2:])]
    assert_allclose(np.concatenate(pieces, 1), model.predict(x), atol=1e-6)
    assert state.length() == 5


def test_a_loss_of_ones_own(classifier, quadrants):
    points, _ = quadrants
    classifier.loss_and_gradient("mse", points, np.zeros((64, 2)))
    expected = classifier.gradient().numpy()
    classifier.freeze("output")
    classifier.backward(classifier.forward(points) / len(points))
    assert classifier.parameter_names()[:2] == ["hidden.weight", "hidden.bias"]
    assert_allclose(classifier.gradient()[:48], expected[:48], atol=1e-6)
    assert not classifier.gradient("output.weight").numpy().any()


def test_too_few_tensors_are_errors_and_not_overruns(classifier, adam, quadrants):
    points, labels = quadrants
    assert np.isfinite(classifier.train_step(adam, "dqn", points, (labels, points[:, 0])))
    with pytest.raises(errors.ArgumentError, match="target_count is 1, expected 3"):
        classifier.train_step(adam, "ppo", points, labels)
    with pytest.raises(errors.ArgumentError, match="there are 0 validation inputs"):
        classifier.fit(adam, "cross_entropy", points, labels, validation=((), labels))
    with pytest.raises(errors.ArgumentError, match="input_count is 0"):
        classifier.explain(())


def test_explanations(device):
    model = px.Model(device=device)
    hidden = model.dense(model.input([2]), 3, name="a", flags=px.constants.LAYER_NO_BIAS)
    model.dense(hidden, 2, name="b", flags=px.constants.LAYER_NO_BIAS)
    model.parameters("a.weight")[:] = [[1, 0], [0, 1], [1, 1]]
    model.parameters("b.weight")[:] = [[1, 2, 3], [-1, 0, 0]]
    x = [[1.0, 2.0], [-1.0, -1.0]]

    why = model.explain(x)
    assert [(each.target, each.score) for each in why.samples] == [(0, 14), (1, 1)]
    for found, expected in [
        (why, [[4, 10], [1, 0]]),
        (model.explain(x, nodes=[hidden], targets=[0, 0]), [[1, 4, 9], [-1, -2, -6]]),
        (model.explain(x[:1], rules={"a": {"rule": "flat"}}), [[7, 7]]),
        (model.explain(x[:1], method="integrated_gradients", baselines=[[1.0, 0]]), [[0, 10]]),
    ]:
        assert_allclose(found.relevance, expected, atol=1e-4)


def test_minimizing(device):
    def rosenbrock(point):
        x, y = point
        gradient = [2 * (x - 1) - 400 * x * (y - x * x), 200 * (y - x * x)]
        return (1 - x) ** 2 + 100 * (y - x * x) ** 2, gradient

    point, lbfgs = px.Tensor([-1.2, 1], device=device), px.Optimizer("lbfgs", device=device)
    with pytest.raises(errors.ShapeError):
        lbfgs.minimize(lambda _: (0, [1.0]), point)
    assert lbfgs.minimize(rosenbrock, point).stop_reason == "gradient_tolerance"
    assert_allclose(point, [1, 1], atol=1e-6)


def test_the_strong_wolfe_search_does_not_stop_far_up_the_other_side(device):
    """The first trial is -0.49, which is lower, but nearly as steep."""
    optimizer = px.Optimizer("lbfgs", device=device, line_search="strong_wolfe")
    point = px.Tensor(np.array([0.51]), device=device)
    optimizer.minimize(lambda x: (x @ x, 2 * x), point, max_iterations=1)
    assert abs(point.numpy()[0]) <= 0.9 * 0.51


def test_a_failed_piece_spoils_the_state_until_it_is_reset():
    device = px.Device("cpu")
    model, state = px.Model(device=device), px.State(device=device, max_length=0)
    model.recurrent(model.embedding(model.tokens(16), 5, 4), "gru", 4)
    for _ in range(2):
        with pytest.raises(errors.DataError):
            model.feed(state, np.array([[9]]))
    model.feed(state, np.array([[1]]))
    with pytest.raises(errors.DataError):
        model.feed(state, np.array([[9]]))
    with pytest.raises(errors.StateError, match="must be reset"):
        model.feed(state, np.array([[3]]))
    state.reset()
    assert_allclose(model.feed(state, np.array([[3]])), model.predict(np.array([[3]])), atol=1e-6)


def test_a_recurrence_along_a_fixed_input_is_not_fed(device):
    model, inputs = px.Model(device=device), (np.ones((1, 3, 2), "f"),) * 2
    ends = [model.recurrent(own, "gru", 2) for own in (model.sequences(2), model.input([3, 2]))]
    model.add(*map(model.last_step, ends))
    with pytest.raises(errors.UnsupportedError, match="fixed shape"):
        model.feed(px.State(device=device, max_length=0), inputs)


@pytest.mark.parametrize("kind", ["dropout", "activation"])
def test_a_layer_that_changes_nothing_has_only_the_relevance_of_its_branch(device, kind):
    model = px.Model(device=device)
    x = model.input([3])
    same = getattr(model, kind)(x, {"dropout": 0.1, "activation": "identity"}[kind])
    branch = model.dense(same, 3, flags=1)
    model.dense(model.add(branch, x), 1, flags=1)
    maps = model.explain(np.array([[1, -2, 3]], "f"), nodes=[same, branch, x]).maps
    before, after, whole = (float(np.sum(own)) for own in maps)
    assert before == pytest.approx(after, rel=1e-4)
    assert before != pytest.approx(whole, rel=1e-2)


def test_evaluation_normalizes_advantages_over_all_rows(device, rng):
    model, half = px.Model(device=device), 1024
    model.dense(model.input([4]), 3)
    model.set_rl_loss_options(normalize=True)
    x, actions = rng.normal(size=(2 * half, 4)).astype("f"), rng.integers(0, 3, 2 * half)
    targets = actions, *(np.repeat(own, half).astype("f") for own in ([5, -5], [-3, -0.5]))
    expected = model.loss_and_gradient("ppo", x, targets)
    assert model.evaluate("ppo", x, targets).loss == pytest.approx(expected, rel=1e-5)


def test_freezing_drops_the_gradient_that_was_accumulated(classifier, quadrants):
    classifier.loss_and_gradient("cross_entropy", *quadrants)
    classifier.freeze("hidden")
    classifier.loss_and_gradient("cross_entropy", *quadrants, mode="accumulate")
    assert_array_equal(classifier.gradient("hidden.weight"), 0)
    assert np.any(np.asarray(classifier.gradient("output.weight")))


def test_names_leave_the_working_copy_valid_and_a_bad_index_the_graph_open(device):
    model, x = px.Model(device=device, precision="bf16"), np.ones((1, 7), "f")
    hidden = model.dense(model.input([7]), 5, name="first")
    status = lib.px_model_parameter_name(model.c, 2, ffi.new("const char **"))
    assert status == lib.PX_ERROR_ARGUMENT
    model.dense(hidden, 3)

    def count_ops():
        model.predict(x)
        with px.Profile(device) as profile:
            model.predict(x)
        return sum(row.calls for row in profile.rows())

    before = count_ops()
    assert model.parameter_names()[0] == "first.weight"
    assert count_ops() == before


@pytest.mark.parametrize("method", ["epsilon", "cp_lrp"])
def test_asking_for_a_dropouts_relevance_leaves_that_of_the_input(device, rng, method):
    model = px.Model(device=device, seed=1)
    x = model.input([4])
    before_norm = model.dropout(model.dense(x, 4), 0.3)
    hidden = model.batch_norm(before_norm)
    gate = model.dense(hidden, 4, activation="sigmoid")
    shared = model.dropout(gate, 0.3)
    model.dense(model.add(model.multiply(model.dense(hidden, 4), shared), gate), 3)
    parameters, sample = model.parameters(), rng.normal(size=(2, 4)).astype("f")
    parameters[:] = parameters.numpy() + rng.uniform(0, 0.5, parameters.shape)
    alone = model.explain(sample, method=method, target=1).relevance
    together = model.explain(sample, method=method, target=1, nodes=[x, before_norm, shared])
    assert_allclose(together.relevance, alone, rtol=1e-4, atol=1e-6)


def test_a_callback_that_is_false_is_called(classifier, adam, quadrants):
    class History(list):
        __call__ = list.append

    history = History()
    classifier.fit(adam, "cross_entropy", *quadrants, epochs=3, progress=history)
    assert [now.epochs for now in history] == [1, 2, 3]
