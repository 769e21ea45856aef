"""The options of losses and the scores of classes, against their formulas in NumPy."""

import numpy as np
import pytest

import pulsatrix as px
from pulsatrix import errors

WEIGHTS, CLASSES = [0.02, 0.5, 0.0], np.array([0, 1, -100, 2, 1])


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def formula(loss, x, targets, reduction="default", class_weights=1, label_smoothing=0, **options):
    weights, divisor = np.asarray(class_weights), x.size
    if loss == "cross_entropy":
        is_soft = targets.shape == x.shape
        q = targets if is_soft else targets[..., None] == np.arange(x.shape[-1])
        smoothed = (1 - label_smoothing) * q + label_smoothing * q.sum(-1, keepdims=True) / x.shape[
            -1
        ]
        terms, divisor = (
            -weights * smoothed * log_softmax(x),
            len(x) if is_soft else (weights * q).sum(),
        )
    elif loss == "bce_with_logits":
        positive = options.get("positive_weight", 1) * np.asarray(
            options.get("positive_weights", 1)
        )
        terms = weights * (
            positive * targets * np.logaddexp(0, -x) + (1 - targets) * np.logaddexp(0, x)
        )
    else:
        error, delta = np.abs(x - targets), options.get("huber_delta", 1)
        huber = np.where(error < delta, error**2 / 2, delta * (error - delta / 2))
        terms = {"mse": error**2, "l1": error, "huber": huber}[loss]
        divisor = 2 * len(x) if (loss, reduction) == ("mse", "default") else divisor
    return terms.sum() / (1 if reduction == "sum" else divisor)


def shifted(device, shape=(3,), **options):
    """Its output is its input plus a parameter of zeros."""
    model = px.Model(device=device, **options)
    model.name_node(model.input(shape) + model.custom_parameter(shape, 0, 0, name="shift"), "sum")
    return model


def slopes(function):
    return [(function(step) - function(-step)) / 2e-6 for step in 1e-6 * np.eye(3)]


@pytest.mark.parametrize(
    ("loss", "is_soft", "options"),
    [
        ("cross_entropy", False, {"class_weights": WEIGHTS}),
        ("cross_entropy", False, {"class_weights": WEIGHTS, "label_smoothing": 0.2}),
        ("cross_entropy", False, {"label_smoothing": 0.1, "reduction": "sum"}),
        ("cross_entropy", True, {}),
        ("cross_entropy", True, {"class_weights": WEIGHTS, "label_smoothing": 0.2}),
        ("bce_with_logits", True, {"positive_weight": 3, "class_weights": WEIGHTS}),
        ("bce_with_logits", True, {"positive_weights": [1, 2, 5], "reduction": "sum"}),
        ("mse", True, {"reduction": "mean"}),
        ("l1", True, {}),
        ("huber", True, {"huber_delta": 0.7}),
    ],
)
def test_a_loss_and_its_gradient_follow_the_formula(device, rng, loss, is_soft, options):
    model, x = shifted(device, dtype="f64"), rng.normal(size=(5, 3))
    targets = rng.dirichlet(np.ones(3), 5) if is_soft else CLASSES
    model.set_loss_options(**options)
    expected, score = formula(loss, x, targets, **options), model.evaluate(loss, x, targets)
    assert [model.loss_and_gradient(loss, x, targets), score.loss] == pytest.approx(
        [expected] * 2, 1e-12
    )
    gradient = slopes(lambda step: formula(loss, x + step, targets, **options))
    np.testing.assert_allclose(model.gradient().numpy(), gradient, 0, 1e-8)
    if loss == "cross_entropy":
        classes = targets.argmax(1) if is_soft else targets
        assert score.accuracy == (x.argmax(1) == classes)[classes >= 0].mean()


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_an_evaluation_in_parts_gives_the_loss_of_the_whole(device, rng, reduction):
    model, x, targets = shifted(device), rng.normal(size=(1030, 3)), rng.integers(3, size=1030)
    options = {"class_weights": [1e-5, 3e-5, 2e-6], "reduction": reduction}
    model.set_loss_options(**options)
    assert model.evaluate("cross_entropy", x, targets).loss == pytest.approx(
        formula("cross_entropy", x, targets, **options), 1e-5
    )


def test_the_classes_of_images_are_their_channels(device, rng):
    model, x = px.Model(device=device), rng.normal(size=(2, 3, 2, 4))
    model.activation(model.images(3, 2, 4), "neg")
    model.set_loss_options(class_weights=[1, 2, 3])
    rows, classes = -x.transpose(0, 2, 3, 1).reshape(-1, 3), rng.integers(3, size=(2, 2, 4))
    soft = rng.dirichlet(np.ones(3), (2, 2, 4))
    for given, flat in [
        (classes, classes.ravel()),
        (soft.transpose(0, 3, 1, 2), soft.reshape(-1, 3)),
    ]:
        expected = formula("cross_entropy", rows, flat, class_weights=[1, 2, 3])
        assert model.evaluate("cross_entropy", x, given).loss == pytest.approx(expected, 1e-5)
    assert (
        np.trace(model.evaluate_classes(x, classes).confusion)
        == (rows.argmax(1) == classes.ravel()).sum()
    )


def test_f16_scales_the_gradient_of_a_loss_with_options(device, rng):
    model, x = shifted(device, precision="f16"), rng.normal(size=(5, 3))
    model.set_loss_options(label_smoothing=0.1)
    model.loss_and_gradient("cross_entropy", x, CLASSES)
    gradient = slopes(lambda step: formula("cross_entropy", x + step, CLASSES, label_smoothing=0.1))
    np.testing.assert_allclose(model.gradient().numpy(), gradient, 0, 2e-3)


def test_several_outputs_have_a_weighted_sum_of_losses(device, rng, tmp_path):
    model, x, y = shifted(device, dtype="f64"), rng.normal(size=(5, 3)), rng.normal(size=(5, 3))
    first = model.find_node("sum")
    model.set_outputs([first, first * 7, first * first])
    model.set_output_loss(2, "mse", 0.25)
    model.set_output_loss(0, "cross_entropy", 2, label_smoothing=0.1)
    model.save(tmp_path / "model")
    model = px.Model.load(tmp_path / "model", device=device)

    def total(step):
        return 2 * formula(
            "cross_entropy", x + step, CLASSES, label_smoothing=0.1
        ) + 0.25 * formula("mse", (x + step) ** 2, y)

    assert model.loss_and_gradient("per_output", x, (CLASSES, y)) == pytest.approx(total(0), 1e-12)
    np.testing.assert_allclose(model.gradient().numpy(), slopes(total), 0, 1e-8)
    with pytest.raises(errors.ArgumentError, match="target_count is 1, but 2 outputs have a loss"):
        model.evaluate("per_output", x, CLASSES)
    with pytest.raises(errors.ShapeError, match="output 2: targets has shape"):
        model.evaluate("per_output", x, (CLASSES, y[:, :2]))
    model.set_output_loss(0, "mse", 0)
    assert model.evaluate("per_output", x, y).loss == pytest.approx(
        0.25 * formula("mse", x**2, y), 1e-12
    )


def test_bad_options_and_labels_are_named(device):
    model, x = shifted(device), np.zeros((2, 3))
    with pytest.raises(errors.ArgumentError, match=r"class_weights\[1\] is -1"):
        model.set_loss_options(class_weights=[1, -1, 1])
    model.set_loss_options(class_weights=[1, 2])
    with pytest.raises(errors.ShapeError, match="2 entries, but the output has 3 classes"):
        model.evaluate("cross_entropy", x, [0, 1])
    with pytest.raises(
        errors.ArgumentError, match="class_weights is set, but does not apply to l1"
    ):
        model.evaluate("l1", x, x)
    model.set_loss_options(class_weights=[1, 2, 3])
    assert model.loss_and_gradient("cross_entropy", x, [-100, -100]) == 0
    with pytest.raises(errors.DataError, match="is 3"):
        model.train_step(px.Optimizer(device=device), "cross_entropy", x, [0, 3])
    assert not model.read_parameter("shift").any()
    with pytest.raises(errors.DataError, match="row 1 is 3, out of range for 3 classes"):
        model.evaluate_classes(x, [0, 3])


def test_each_class_has_its_scores(device):
    predicted, targets = [0, 0, 1, 1, 1, 0, 1] * 150, [0, 0, 0, 1, 2, 2, -100] * 150
    scores = shifted(device).evaluate_classes(np.eye(3)[predicted], targets)
    assert (scores.confusion // 150).tolist() == [[2, 1, 0], [0, 1, 0], [1, 1, 0]]
    assert scores.precision.tolist() == [2 / 3, 1 / 3, 0]
    assert scores.recall.tolist() == [2 / 3, 1, 0]
    assert scores.f1.tolist() == [2 / 3, 1 / 2, 0]
    binary = shifted(device, (1,)).evaluate_classes([[2.0], [-1.0], [0.5]], [1.0, 1.0, 0.0])
    assert binary.confusion.tolist() == [[0, 1], [1, 1]]
