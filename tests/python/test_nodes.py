"""Nodes as objects: their operators, indices, names and messages."""

import copy
import gc
import re

import numpy as np
import pytest

import pulsatrix as px
from pulsatrix import errors

X = np.arange(24.0).reshape(2, 3, 4) - 7.5


@pytest.fixture
def model(device):
    return px.Model(device=device, dtype="f64")


def value_of(node, *inputs):
    node.model.set_outputs([node])
    return node.model.predict(inputs)


@pytest.mark.parametrize(
    "expression",
    [
        lambda x: 2 * x[:, 0] - x[:, -1] / 4 + 1,
        lambda x: 3 / (abs(x) + 1) - 2 ** -x[..., None, 1] * x**2,
        lambda x: x[0] @ x[1, 0],
        lambda x: np.arange(6.0).reshape(2, 3) @ x + np.ones(4),
        lambda x: x[:, [2, 0, -1], ::-2],
        lambda x: x[None, ..., [[0], [1]]][:, 1:100, -100:2],
        lambda x: x[..., 1:3] >= x[..., :1] * -1,
        lambda x: (0 < x) * x,  # noqa: SIM300
        lambda x: ((x > 0) + 2) / 2,
    ],
)
def test_expressions_equal_those_of_numpy(model, expression):
    found, expected = value_of(expression(model.input([3, 4])), X), expression(X)
    np.testing.assert_allclose(found, expected, 1e-15, strict=True)


def test_a_number_beside_a_node_is_no_node(model):
    x = model.input([3, 4])
    chosen = model.where(x > 0, model.binary(x, 3, "max"), 0)
    np.testing.assert_equal(value_of(chosen, X), np.where(X > 0, np.maximum(X, 3), 0))


def test_integers_come_out_as_integers(model):
    best = model.reduce(model.input([3, 4]), "argmax", [1, 2])
    assert best.dtype == "i64"
    np.testing.assert_equal(value_of(best, -X), [0, 0])
    large = model.typed_input(["batch"], "i64")
    assert value_of(large + 1, X, np.array([2**60, -5])).tolist() == [2**60 + 1, -4]


def test_a_product_with_zeros_has_the_gradient_of_the_other_factors(model):
    model.reduce(model.input([3]), "prod", 1)
    x = np.array([[2.0, 3, 5], [2, 0, 5], [0, 3, 0]])
    gradient = px.Tensor.zeros(x.shape, "f64", device=model.device)
    model.backward(np.ones_like(model.forward(x)), gradient)
    np.testing.assert_array_equal(gradient.numpy(), [[15, 10, 6], [0, 10, 0], [0, 0, 0]])


def test_an_integer_is_compared_with_a_float_without_rounding(device):
    model, integers = px.Model(device=device), 2**24 + np.arange(-1, 2, dtype=np.int32)
    is_greater = model.typed_input([3], "i32") > model.typed_input([3])
    assert value_of(is_greater, integers, np.full(3, 2.0**24)).tolist() == [False, False, True]


def test_a_node_still_serves_as_its_number(model):
    x = model.input([2])
    assert (int(x), {0: "found"}[x], x == px.types.Node(0), copy.deepcopy(x)) == (
        0,
        "found",
        True,
        x,
    )
    assert model.dense(0, 3).shape == (None, 3)
    clone = model.clone()
    assert clone.dense(x, 5).model is clone


def test_misuse_is_refused(model, device):
    x, other = model.input([3, 4]), px.Model(device=device)
    foreign = other.input([3, 4])
    for work, kind, words in [
        (lambda: max(x, x), TypeError, "neither true nor false"),
        (lambda: list(x), TypeError, "not iterable"),
        (lambda: x[True], TypeError, "bool"),
        (lambda: x[:x], TypeError, "bounds"),
        (lambda: x[0, 0, 0, 0], errors.ShapeError, "4 indices"),
        (lambda: x[:, 3], errors.ShapeError, "index 3 is out of range"),
        (lambda: x[[0], [0]], errors.ArgumentError, "at most one"),
        (lambda: x[x > 0], errors.DtypeError, "bool, expected an integer dtype"),
        (lambda: x[::0], errors.ArgumentError, "step is 0"),
        (lambda: x + foreign, errors.ArgumentError, "another model"),
    ]:
        with pytest.raises(kind, match=words):
            work()
    del other, work
    gc.collect()
    with pytest.raises(errors.ArgumentError, match="model is gone"):
        foreign + 1


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda m, x, y: x + y,
            "node 2 (add): a has shape [batch, length, 8] and b has shape [batch, 5], "
            "which do not broadcast",
        ),
        (
            lambda m, x, y: m.concat([x, x[:, 1:]], 2),
            "input 1 has shape [batch, length - 1, 8] and input 0 has shape [batch, length, 8]",
        ),
        (lambda m, x, y: x @ m.constant(np.ones((5, 2))), "inner sizes 8 and 5 differ"),
        (
            lambda m, x, y: m.reshape(y, [0, 2, -1]),
            "[batch, 5], which cannot be reshaped to [batch, 2, -1]",
        ),
        (
            lambda m, x, y: m.reshape(y, ["width", -1]),
            'no input of the model has an axis named "width"',
        ),
        (
            lambda m, x, y: m.dense(m.flatten(x), 2, name="head"),
            'the layer "head": the input has shape [batch, 8 * length], but the layer needs',
        ),
        (
            lambda m, x, y: m.conv2d(y, 2, kernel=1, name="stem"),
            'the layer "stem" (node 4): the input has shape [batch, 5], expected',
        ),
    ],
)
def test_a_shape_error_names_the_layer_the_operands_and_their_shapes(model, build, message):
    with pytest.raises(px.Error, match=re.escape(message)):
        build(model, model.typed_input(["batch", "length", 8]), model.input([5]))


def test_sizes_that_only_a_call_decides_are_checked_then(model):
    a = model.typed_input(["batch", "left"], name="a")
    b = model.typed_input(["batch", "right"], name="b")
    model.name_node(a + b, "total")
    assert model.predict((np.ones((2, 3)), np.ones((2, 1)))).shape == (2, 3)
    message = (
        'the layer "total" (node 2): a has shape [2, 3] and b has shape [2, 4], '
        "which do not broadcast; "
        "in the model, a is [batch, left], b is [batch, right]"
    )
    with pytest.raises(errors.ShapeError, match=re.escape(message)):
        model.predict((np.ones((2, 3)), np.ones((2, 4))))
    with pytest.raises(errors.ShapeError, match=r'input "b" has shape \[3, 3\], expected \[2, 3\]'):
        model.predict((np.ones((2, 3)), np.ones((3, 3))))


def test_an_index_out_of_range_is_reported(model):
    picked = model.input([3, 4])[:, model.typed_input(["count"], "i32")]
    np.testing.assert_equal(value_of(picked, X, np.array([-3, 2])), X[:, [0, 2]])
    for index in [3, -4]:
        with pytest.raises(errors.DataError, match=str(index)):
            value_of(picked, X, np.array([index]))


def test_the_description_lists_layers_shapes_and_parameters(model):
    hidden = model.dense(model.sequences(4), 3, name="hidden", activation="relu")
    model.name_node(hidden[:, -1] * 0.5, "last")
    model.freeze("hidden.bias")
    assert model.find_node("hidden") == hidden
    assert model.find_node("hidden.weight").shape == (3, 4)
    assert model.describe().splitlines() == [
        "Node  Name    Layer         Reads  Output                  Parameters",
        "   0          input                f64 [batch, length, 4]",
        "   3          dense         0      f64 [batch, length, 3]          15",
        "   4  hidden  relu          3      f64 [batch, length, 3]",
        "   5          select        4      f64 [batch, 3]",
        "   6          constant 0.5         f64 []",
        "   7  last    mul           5, 6   f64 [batch, 3]",
        "Outputs: 7",
        "Parameters: 15, of which 12 are trained",
    ]
    with pytest.raises(errors.NotFoundError, match="px_model_describe"):
        model.find_node("first")
    with pytest.raises(errors.ArgumentError, match="already named"):
        model.name_node(hidden, "last")


def test_two_towers_of_different_lengths_share_a_weight(device, rng):
    model = px.Model(device=device)
    left, right = (model.typed_input(["batch", name, 3]) for name in ("left", "right"))
    weight = model.custom_parameter([3, 3], 0, 0.1, name="shared")
    a, b = (model.reduce(own @ weight, "mean", 1) for own in (left, right))
    model.reduce(a * b, "sum", 1, keep_axes=True)
    inputs = rng.normal(size=(32, 2, 3)), rng.normal(size=(32, 5, 3))
    targets = (inputs[0].mean(1) * inputs[1].mean(1)).sum(1, keepdims=True)
    optimizer = px.Optimizer("lbfgs", device=device)
    assert model.fit(optimizer, "mse", inputs, targets, epochs=60).loss < 1e-6


def test_general_layers_take_a_sequence_in_pieces_unless_they_mix_its_positions(device, rng):
    model, whole = px.Model(device=device), rng.normal(size=(2, 6, 4))
    x = model.recurrent(model.sequences(4), "gru", 4)
    pairs = model.transpose(model.reshape(x, [0, 0, 2, 2]), [0, 2, 1, 3])
    model.concat([model.reduce(pairs, "max", 1), x[..., ::2] * 2], -1)
    state = px.State(device=device)
    pieces = [model.feed(state, piece) for piece in np.split(whole, [1, 4], 1)]
    np.testing.assert_allclose(np.concatenate(pieces, 1), model.predict(whole), 0, 1e-6)
    model.name_node(model.softmax_along(x, 1), "over time")
    with pytest.raises(errors.UnsupportedError, match="over time"):
        model.feed(px.State(device=device), whole)
