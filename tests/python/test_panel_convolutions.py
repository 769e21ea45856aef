"""A model's convolutions with whole panels of 32 channels, which have their own kernels."""

import numpy as np
import pytest
from test_convolutions import passes

import pulsatrix as px
from pulsatrix.constants import LAYER_NO_BIAS

SAME = {"kernel": 3, "padding": 1}
CASES = {
    "tiles with ragged edges": ((3, 96, 7, 11), 160, SAME),
    "tiles in short bands": ((1, 32, 13, 10), 32, SAME),
    "tiles without padding": ((2, 64, 8, 41), 32, {"kernel": 3}),
    "tiles with much padding": ((2, 32, 6, 7), 64, {"kernel": 3, "padding": 3}),
    "tiles in several parts": ((3, 32, 45, 47), 32, SAME),
    "too few tiles": ((1, 64, 7, 7), 96, SAME),
    "pointwise in uneven blocks": ((3, 288, 5, 7), 352, {"kernel": 1}),
    "pointwise in several parts": ((5, 32, 37, 35), 64, {"kernel": 1}),
    "pointwise with a long chain": ((1, 1088, 3, 7), 32, {"kernel": 1}),
    "pointwise with a stride": ((3, 64, 9, 8), 96, {"kernel": 1, "stride": 2}),
    "taps with a stride": ((2, 160, 9, 12), 192, {**SAME, "stride": 2}),
    "sixteen dilated taps": ((2, 32, 9, 12), 64, {"kernel": 4, "padding": 5, "dilation": 2}),
    "more taps than lanes": ((1, 32, 6, 7), 32, {"kernel": 5, "padding": 2}),
    "a stem": ((3, 3, 37, 30), 64, {"kernel": 7, "padding": 3, "stride": 2}),
    "a stem of one channel": ((1, 1, 45, 40), 20, SAME),
}
# In f32, Winograd's large tiles have fractions that are not exact.
EXACT = [(case, "bf16") for case in CASES]
EXACT += [(case, "full") for case in CASES if "tiles" not in case]
LARGE_TILES = (
    "without instructions for bf16, that type takes the large tiles of f32: `make test-twin`"
)


@pytest.fixture(scope="module")
def multiplies_bf16():
    """Whether the processor's instructions for bf16 are used, which take subnormals as zero."""
    a, b, c = (px.Tensor(np.full((256, 256), 2.0**power), "bf16") for power in [-130, 100, 0])
    px.Blas().gemm(1, a, b, 0, c)
    return not px.Tensor(c, "f32").numpy().any()


def build(case, threads=2, activation="identity", **options):
    """The input has two readers, so each pass adds to the result of another convolution. ReLU
    also comes before them, so that they apply its gradient."""
    shape, outputs, window = CASES[case]
    model = px.Model(device=px.Device("cpu", threads=threads), **options)
    x = model.pool2d(model.input(shape[1:]), "max", kernel=1)
    x = model.activation(x, activation) if activation == "relu" else x
    y = model.conv2d(x, outputs, name="tried", flags=LAYER_NO_BIAS, **window)
    other = model.conv2d(x, outputs, name="other", **window)
    model.activation(other + y, activation)
    return model


def with_weights(weights, *arguments, **options):
    model = build(*arguments, **options)
    model.parameters()[:] = weights
    return model


def signs(rng, shape):
    """Half are zero, which keeps every sum within the whole numbers that bf16 holds."""
    return rng.choice([-1.0, 0.0, 0.0, 1.0], size=shape).astype(np.float32)


def exact_problem(rng, case, **options):
    wide, x = build(case, dtype="f64", **options), signs(rng, CASES[case][0])
    weights = signs(rng, wide.read_parameter().size)
    wide.parameters()[:] = weights
    return wide, weights, x, signs(rng, wide.predict(x).shape)


@pytest.mark.parametrize("activation", ["neg", "relu"])
@pytest.mark.parametrize(("case", "precision"), EXACT)
def test_small_whole_numbers_give_exact_results(rng, case, precision, activation, multiplies_bf16):
    if "tiles" in case and not multiplies_bf16:
        pytest.skip(LARGE_TILES)
    wide, weights, x, dy = exact_problem(rng, case, activation=activation)
    model = with_weights(weights, case, activation=activation, precision=precision)
    expected = passes(wide, x, dy)
    np.testing.assert_equal(passes(model, x, dy), expected)
    gradient = wide.gradient().numpy()
    np.testing.assert_equal(model.gradient().numpy(), gradient)
    model.forward(x)
    model.backward(dy, mode="accumulate")
    np.testing.assert_equal(model.gradient().numpy(), 2 * gradient)


def rounded(values):
    """To the eight bits of bf16."""
    fractions, exponents = np.frexp(values)
    return np.ldexp(np.round(256 * fractions) / 256, exponents).astype(np.float32)


@pytest.mark.parametrize("case", CASES)
def test_errors_are_those_of_a_few_roundings_and_alike_at_any_thread_count(rng, case):
    wide = build(case, dtype="f64", activation="neg", seed=1)
    weights = rounded(wide.read_parameter())
    wide.parameters()[:] = weights
    x = rounded(np.maximum(rng.normal(size=CASES[case][0]), 0))
    dy = rounded(rng.normal(size=wide.predict(x).shape))
    found, *others = (
        passes(with_weights(weights, case, threads, "neg", precision="bf16"), x, dy)
        for threads in [2, 1, 3, 8]
    )
    for own, exact in zip(found, passes(wide, x, dy), strict=True):
        one_rounding = np.linalg.norm(rounded(exact) - exact)
        assert np.linalg.norm(own - exact) < 3.5 * one_rounding
    np.testing.assert_equal(others, [found] * 3)
    # A prediction keeps its packed weights, and a training pass does not.
    np.testing.assert_equal(found[0], found[1])


def test_any_activation_follows_the_tiles(rng, multiplies_bf16):
    if not multiplies_bf16:
        pytest.skip(LARGE_TILES)
    case = "tiles with ragged edges"
    wide, weights, x, _ = exact_problem(rng, case, activation="silu")
    model = with_weights(weights, case, activation="silu", precision="bf16")
    np.testing.assert_allclose(model.predict(x), wide.predict(x), 2**-8, 1e-30)


@pytest.mark.parametrize("value", [np.nan, np.inf, 2.0**127])
@pytest.mark.parametrize("case", ["tiles with ragged edges", "tiles in several parts", "a stem"])
def test_a_value_that_is_not_finite_reaches_only_what_reads_it(rng, case, value, multiplies_bf16):
    """The transforms would make a NaN of an infinity, and would overflow on the largest numbers."""
    wide, weights, x, dy = exact_problem(rng, case, activation="neg")
    wide.parameters()[:] = weights = weights / 16
    x[-1, 2, 3, 5:7] = dy[0, 7, 4, 6] = value
    model = with_weights(weights, case, activation="neg", precision="bf16")
    found = passes(model, x, dy)
    alone = passes(with_weights(weights, case, 1, "neg", precision="bf16"), x, dy)
    assert [own.tobytes() for own in found] == [own.tobytes() for own in alone]
    for own, exact in zip(found, passes(wide, x, dy), strict=True):
        if np.isfinite(value):
            assert np.isfinite(own[np.abs(exact) < 2.0**126]).all()
        elif "tiles" in case and not multiplies_bf16:
            # The large tiles are not exact, but their errors are far below the sums' step of 1/16.
            np.testing.assert_equal(np.round(own * 4096) / 4096, exact)
        else:
            np.testing.assert_equal(own, exact)


@pytest.mark.parametrize("shape", [(64, 32, 5, 5), (64, 3, 7, 7), (32, 32, 3, 3), (32, 64, 2, 8)])
def test_a_weight_may_have_the_columns_of_its_kernels_together(rng, shape):
    images = px.Tensor(signs(rng, (1, 9, 10, shape[1])), "bf16").transpose(1, 3).transpose(2, 3)
    weight = px.Tensor(signs(rng, shape), "bf16").transpose(2, 3)
    found, expected = (px.ops.conv2d(images, own) for own in [weight, px.Tensor(weight)])
    np.testing.assert_equal(px.Tensor(found, "f32").numpy(), px.Tensor(expected, "f32").numpy())
