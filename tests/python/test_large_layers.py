"""Layers at sizes that take a processor's quicker products, and the fusions of a residual block."""

import numpy as np
import pytest

import pulsatrix as px
from pulsatrix.constants import MODEL_NO_FUSION


def passes(model, x):
    """Returns the output of a training pass, and the gradients of the input and the parameters."""
    y = model.forward(x)
    dx = px.Tensor.zeros(x.shape, "f64", device=model.device)
    model.backward(np.cos(np.arange(y.size)).reshape(y.shape), dx)
    return y, dx.numpy(), model.gradient().numpy()


def expect_near(found, expected, tolerance):
    for own, exact in zip(found, expected, strict=True):
        assert np.linalg.norm(own - exact) <= tolerance * np.linalg.norm(exact)


def test_dense_layers_of_f32_are_near_those_of_f64(rng):
    """The second layer has two blocks of the depth, and its bias must be added only once."""

    def build(dtype):
        model = px.Model(device=px.Device("cpu", threads=2), dtype=dtype, seed=1)
        x = model.input([200])
        model.activation(
            model.dense(model.activation(model.dense(x, 850), "gelu"), 200) + x, "tanh"
        )
        return model

    model, wide = build("f32"), build("f64")
    model.parameters()[:] = wide.parameters()[:] = np.float32(
        rng.normal(0, 0.03, model.read_parameter().shape)
    )
    x = rng.normal(size=(211, 200)).astype(np.float32)
    expect_near(passes(model, x), passes(wide, x), 2e-6)


@pytest.mark.parametrize("target", [0, 4321, 8999])
def test_one_output_of_a_large_head_is_explained_by_its_own_weights(rng, target):
    model = px.Model(device=px.Device("cpu", threads=2), seed=1)
    model.dense(model.input([96]), 9000, name="head")
    weight = model.read_parameter("head.weight")
    x = rng.normal(size=(1, 96)).astype(np.float32)
    # The first call leaves other sums in the memory that the second one reuses.
    model.explain(x, method="gradient", output_seed=np.ones((1, 9000)))
    gradient = model.explain(x, method="gradient", target=target).relevance
    np.testing.assert_array_equal(gradient[0], weight[target])


@pytest.mark.parametrize("stride", [1, 2])
def test_a_residual_block_trains_without_separate_additions(device, rng, stride):
    def run(flags):
        model = px.Model(device=device, dtype="f64", seed=1, flags=flags)

        def layer(node, **window):
            return model.batch_norm(model.conv2d(node, 19, **window))

        first = model.activation(layer(model.input(x.shape[1:]), kernel=1), "relu")
        branch = model.activation(layer(first, kernel=3, padding=1, stride=stride), "relu")
        bypass = first if stride == 1 else layer(first, kernel=1, stride=stride)
        model.activation(layer(branch, kernel=1) + bypass, "relu")
        with px.Profile(device) as profile:
            results = passes(model, x)
        return results, {row.op for row in profile.rows()} & {"add", "relu"}

    x = rng.normal(size=(3, 5, 13, 11))
    (fused, fused_ops), (plain, plain_ops) = run(0), run(MODEL_NO_FUSION)
    expect_near(fused, plain, 1e-13)
    if device.name == "cpu":
        assert (fused_ops, plain_ops) == (set(), {"add", "relu"})
