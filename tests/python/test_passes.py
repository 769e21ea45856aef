"""Graphs that fusion, padded rows and shared memory could spoil. The references are in NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pulsatrix as px


@pytest.fixture
def model(device):
    return px.Model(device=device, dtype="f64")


def weights(model, *layers):
    return [model.read_parameter(f"{layer}.weight") for layer in layers]


def dense(model, x, width, name, **options):
    return model.dense(x, width, name=name, flags=px.constants.LAYER_NO_BIAS, **options)


def input_gradient(model, x, seed):
    model.forward(x)
    model.backward(seed, gradient := px.Tensor.zeros(x.shape, "f64", device=model.device))
    return gradient.numpy()


def test_an_output_survives_the_fusion_with_its_only_reader(model, rng):
    convolved = model.conv2d(model.input([2, 3, 3]), 2, kernel=1, name="conv")
    model.set_outputs([convolved, model.activation(convolved, "relu")])
    x, (weight,) = rng.normal(size=(2, 2, 3, 3)), weights(model, "conv")
    expected = np.einsum("oi,nihw->nohw", weight[..., 0, 0], x)
    expected += model.read_parameter("conv.bias")[:, None, None]
    assert_allclose(model.predict_all(x), [expected, np.maximum(expected, 0)], 0, 1e-12)


@pytest.mark.parametrize(
    "reader",
    [lambda x: x, lambda x: x[:, 3:], lambda x: x[::-1], lambda x: x[:, [7, 500]]],
    ids=["whole", "columns", "reversed", "gathered"],
)
def test_rows_of_4096_bytes_reach_every_kind_of_reader(model, rng, reader):
    """The CPU pads such rows, but only where all readers follow their strides."""
    wide = dense(model, model.input([3]), 512, "wide")
    dense(model, reader(wide), 2, "narrow")
    x, seed = rng.normal(size=(16, 3)), rng.normal(size=(16, 2))
    wide, narrow = weights(model, "wide", "narrow")
    assert_allclose(model.predict(x), reader(x @ wide.T) @ narrow.T, 0, 1e-12)
    steps = np.eye(x.size).reshape(-1, *x.shape)
    expected = [(reader(step @ wide.T) @ narrow.T * seed).sum() for step in steps]
    assert_allclose(input_gradient(model, x, seed).ravel(), expected, 0, 1e-12)


def test_rows_of_4096_bytes_may_be_reshaped(model, rng):
    wide = dense(model, model.input([3]), 512, "wide")
    dense(model, model.reshape(wide, [-1, 1024]), 2, "narrow")
    x, (wide, narrow) = rng.normal(size=(32, 3)), weights(model, "wide", "narrow")
    assert_allclose(model.predict(x), (x @ wide.T).reshape(-1, 1024) @ narrow.T, 0, 1e-12)


def test_packed_rows_do_not_take_over_the_memory_of_padded_ones(model, rng):
    """An adapter adds to its layer's result in place, but only that result may be padded here."""
    model.reshape(dense(model, model.input([3]), 512, "wide"), [-1, 1024])
    model.add_lora(["wide"], rank=2, alpha=2)
    model.parameters("wide.lora_B.weight")[:] = rng.normal(size=(512, 2))
    x, (wide, a, b) = rng.normal(size=(32, 3)), weights(model, "wide", "wide.lora_A", "wide.lora_B")
    assert_allclose(model.predict(x), (x @ (wide + b @ a).T).reshape(-1, 1024), 0, 1e-12)
