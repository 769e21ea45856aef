"""A model's convolutions, which take larger Winograd tiles or AMX, and keep packed weights."""

import numpy as np
import numpy_layers as layers
import pytest

import pulsatrix as px
from pulsatrix import errors
from pulsatrix.constants import MODEL_NO_FUSION, PASS_INFERENCE

# Shapes of the input, the outputs, and the window. They reach both sizes of tile with ragged edges
# and channels, pointwise layers read in place, and each way to the weight's gradient.
CASES = {
    "large tiles": ((3, 40, 13, 18), 70, {"kernel": 3, "padding": 1}),
    "large tiles, a long row": ((1, 32, 5, 300), 32, {"kernel": 3}),
    "large tiles in parts": ((67, 16, 14, 13), 30, {"kernel": 3, "padding": 1}),
    "small tiles": ((1, 300, 7, 8), 160, {"kernel": 3, "padding": 1}),
    "pointwise": ((2, 320, 9, 7), 96, {"kernel": 1}),
    "pointwise with a stride": ((3, 64, 9, 8), 70, {"kernel": 1, "stride": 2}),
    # The last vector of outputs is half full, and is the second, third or fifth.
    "24 outputs": ((2, 16, 9, 7), 24, {"kernel": 1}),
    "40 outputs": ((2, 24, 9, 7), 40, {"kernel": 1}),
    "72 outputs": ((2, 8, 9, 7), 72, {"kernel": 3, "stride": 2}),
    "patches": ((2, 64, 9, 12), 80, {"kernel": 3, "padding": 1, "stride": 2}),
    "whole panels": ((3, 96, 19, 14), 64, {"kernel": 3, "padding": 1, "stride": 2}),
    # These reach AMX in f32: rows where they lie, gathered taps, and whole rows of a kernel.
    "wide pointwise": ((2, 200, 13, 11), 230, {"kernel": 1}),
    "wide patches": ((3, 72, 21, 22), 190, {"kernel": 3, "padding": 1, "stride": 2}),
    "wide stem": ((2, 5, 37, 30), 160, {"kernel": 7, "padding": 3, "stride": 2}),
    # These take Winograd's inner product, and the weight's gradient comes from its transpose.
    "pointwise on many pixels": ((2, 170, 23, 23), 260, {"kernel": 1}),
    "copied pixels of a stride": ((2, 512, 24, 23), 200, {"kernel": 1, "stride": 2}),
    "patches of many pixels": ((2, 64, 47, 46), 200, {"kernel": 3, "padding": 1, "stride": 2}),
}


def build(device, shape, outputs, window, **options):
    """The first layer gives the second its channels last, and the last adds a residual."""
    model = px.Model(device=device, seed=1, **options)
    x = model.pool2d(model.input(shape[1:]), "max", kernel=1)
    y = model.conv2d(x, outputs, name="tried", **window)
    model.activation(model.conv2d(x, outputs, name="other", **window) + y, "neg")
    return model


def convolved(model, name, x, outputs, window, weight=None):
    """A given `weight` stands in for the layer's own."""

    def parameter(own, shape):
        is_given = weight is not None and own.endswith("weight")
        return (weight if is_given else model.read_parameter(own)).astype(float).reshape(shape)

    pairs = {key: [window.get(key, usual)] * 2 for key, usual in [("stride", 1), ("padding", 0)]}
    return layers.conv2d(parameter, name, x, outputs, 1, True, [window["kernel"]] * 2, **pairs)


def expect_adjoint(model, x, dx, dweight, outputs, window):
    """The output is affine in the input and in a weight. Along any direction, a gradient must
    therefore give exactly the change in the score of `passes`."""

    def change(name, moved, weight=None):
        """From an input, or else a weight, of zeros."""
        start = (0 * moved, None) if weight is None else (moved, 0 * weight)
        ends = [
            convolved(model, name, at, outputs, window, own) for at, own in [start, (moved, weight)]
        ]
        return (ends[0] - ends[1]).ravel() @ np.cos(np.arange(ends[0].size))

    along_x, along_weight = (
        np.random.default_rng(1).normal(size=own.shape) for own in (dx, dweight)
    )
    for terms, expected in [
        (dx * along_x, change("tried", along_x) + change("other", along_x)),
        (dweight * along_weight, change("tried", x, along_weight)),
    ]:
        assert abs(terms.sum() - expected) < 1e-10 * np.linalg.norm(terms)


def passes(model, x, dy=None):
    y, dx = model.forward(x), px.Tensor.zeros(x.shape, "f64", device=model.device)
    model.backward(np.cos(np.arange(y.size)).reshape(y.shape) if dy is None else dy, dx)
    return model.predict(x), y, dx.numpy(), model.gradient("tried.weight").numpy()


def cpu_or_skip(simd, threads=2):
    try:
        return px.Device("cpu", simd=simd, threads=threads)
    except errors.UnsupportedError:
        pytest.skip(f"this processor lacks the SIMD level {simd}")


@pytest.mark.parametrize("simd", ["portable", "avx2", "avx512", "amx", "neon"])
@pytest.mark.parametrize("case", CASES)
def test_all_passes_are_near_those_in_f64_and_alike_at_any_thread_count(rng, case, simd):
    shape, outputs, window = CASES[case]
    x, model = rng.normal(size=shape).astype(np.float32), build(cpu_or_skip(simd), *CASES[case])
    found = passes(model, x)
    wide = build(model.device, *CASES[case], dtype="f64")
    wide.parameters()[:] = model.read_parameter()
    expected = passes(wide, x)
    both = [convolved(model, name, x, outputs, window) for name in ("tried", "other")]
    np.testing.assert_allclose(expected[0], -sum(both), 0, 1e-12)
    expect_adjoint(model, x, *expected[2:], outputs, window)
    for own, exact in zip(found, expected, strict=True):
        assert np.abs(own - exact).max() < 1e-5 * np.abs(exact).max()
        assert np.linalg.norm(own - exact) < 2e-6 * np.linalg.norm(exact)
    # A prediction keeps its packed weights, and a training pass does not.
    np.testing.assert_equal(found[0], found[1])
    for threads in [1, 3, 8]:
        np.testing.assert_equal(passes(build(cpu_or_skip(simd, threads), *CASES[case]), x), found)


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("case", ["large tiles", "large tiles in parts", "small tiles"])
def test_a_value_that_is_not_finite_reaches_only_what_reads_it(rng, case, value):
    """The transforms would spread it over a tile, and would overflow on the largest floats."""
    shape, outputs, window = CASES[case]
    model = px.Model(device=px.Device("cpu"))
    model.conv2d(model.input(shape[1:]), outputs, name="tried", **window)
    x, dy = rng.normal(size=shape), rng.normal(size=(shape[0], outputs, *shape[2:])) / 64
    x[0, 3, 0, 5] = dy[0, 7, 4, 6] = value
    wide = px.Model(dtype="f64")
    wide.conv2d(wide.input(shape[1:]), outputs, name="tried", **window)
    wide.parameters()[:] = model.read_parameter()
    for own, exact in zip(passes(model, x, dy), passes(wide, x, dy), strict=True):
        is_tame = np.abs(exact) < 1e37
        assert np.isfinite(own[is_tame]).all()
        np.testing.assert_equal(own[~np.isfinite(exact)], exact[~np.isfinite(exact)])


@pytest.mark.parametrize("case", ["large tiles", "small tiles"])
def test_a_blank_background_gives_exact_zeros_and_relu_passes_no_gradient_there(rng, case):
    shape, outputs, window = CASES[case]
    x, found = rng.normal(size=shape), []
    x[:, :, 2:, 3:] = 0
    for dtype in ["f32", "f64"]:
        model = px.Model(device=px.Device("cpu"), dtype=dtype)
        model.conv2d(model.input(shape[1:]), outputs, activation="relu", name="tried", **window)
        model.parameters("tried.weight")[:] = np.random.default_rng(0).normal(
            size=(outputs, shape[1], 3, 3)
        )
        model.parameters("tried.bias")[:] = 0
        predicted, _, dx, _ = passes(model, x)
        assert not predicted[:, :, 3:, 4:].any() and not dx[:, :, 4:, 5:].any()
        found.append(model.gradient("tried.bias").numpy())
    np.testing.assert_allclose(*found, 0, 1e-4)


@pytest.mark.parametrize("simd", ["avx2", "avx512", "amx", "neon"])
@pytest.mark.parametrize("case", CASES)
def test_the_gradient_of_relu_before_a_convolution_is_the_same_without_fusion(rng, case, simd):
    shape, outputs, window = CASES[case]
    x, found = rng.normal(size=shape).astype(np.float32), []
    for flags in [0, MODEL_NO_FUSION]:
        model = px.Model(device=cpu_or_skip(simd), flags=flags)
        node = model.activation(model.pool2d(model.input(shape[1:]), "max", kernel=1), "relu")
        model.conv2d(node, outputs, name="tried", **window)
        found.append(passes(model, x)[2])
    np.testing.assert_equal(*found)
    np.testing.assert_equal(found[0][x <= 0], 0)
    assert found[0].any()


def test_a_channel_of_zeros_changes_no_bit_of_a_large_layer(rng):
    """Only with whole panels of outputs is a large transform written past the caches."""
    x, dy = rng.normal(size=(2, 2, 257, 12, 11)).astype(np.float32)
    weight, found = rng.normal(size=(257, 257, 3, 3)), []
    weight[-1] = weight[:, -1] = 0
    for channels in [256, 257]:
        model = px.Model(device=px.Device("cpu"))
        model.conv2d(model.input([channels, 12, 11]), channels, name="tried", kernel=3, padding=1)
        model.parameters("tried.weight")[:] = weight[:channels, :channels]
        results = passes(model, x[:, :channels], dy[:, :channels])
        found.append([own[:, :256] for own in results[:3]])
    np.testing.assert_equal(*found)
    assert all(own.all() for own in found[0])


def test_no_change_of_a_weight_is_missed_by_its_packed_forms(rng, tmp_path):
    def network(seed, **options):
        model = px.Model(device=device, seed=seed, **options)
        x = model.conv2d(model.input([32, 12, 12]), 32, name="wide", kernel=3, padding=1)
        model.conv_transpose2d(model.conv2d(x, 8, kernel=1), 2, kernel=2, stride=2)
        return model

    def expect_fresh():
        """Of all the forms: forward, and for a frozen layer also backward."""
        fresh = network(9, precision=model.summarize().precision)
        fresh.parameters()[:] = model.read_parameter()
        results = []
        for own in [model, fresh]:
            y, dx = own.predict(x), np.empty_like(x)
            own.backward(own.forward(x, flags=PASS_INFERENCE), dx)
            results.append((y, dx))
        np.testing.assert_equal(*results)
        return results[0][0]

    def train(method):
        model.freeze(frozen=False)
        model.fit(px.Optimizer(method, device=device), "mse", x, np.zeros((2, 2, 24, 24)))
        model.freeze()

    def write(view):
        view[:] = view.numpy() * 0.5

    device, x = px.Device("cpu"), rng.normal(size=(2, 32, 12, 12)).astype(np.float32)
    model, other = network(0), network(1)
    model.freeze()
    network(2).save(tmp_path / "weights")
    before, views = expect_fresh(), []
    for change in [
        lambda: train("adam"),
        lambda: train("lbfgs"),
        lambda: model.copy_parameters(other),
        lambda: model.polyak_blend(network(3), 0.5),
        lambda: model.set_precision("bf16"),
        lambda: model.load_weights(tmp_path / "weights"),
        lambda: model.set_precision("full"),
        lambda: views.append(model.parameters("wide.weight")) or write(views[0]),
        lambda: write(views[0]),
        lambda: write(model.parameters()),
    ]:
        change()
        after = expect_fresh()
        assert not np.array_equal(after, before)
        before = after


def test_weights_are_packed_once_and_freed_with_their_model(rng):
    device, (shape, *rest) = px.Device("cpu", threads=1), CASES["small tiles"]
    model, x = build(device, shape, *rest), rng.normal(size=shape).astype(np.float32)
    inputs, outputs = px.Tensor(x, device=device), px.Tensor(model.predict(x), device=device)
    warm = device.memory_stats()
    px.c.check(px.c.lib.px_model_predict(model.c, inputs.c, 1, outputs.c, 1))
    assert device.memory_stats().allocations == warm.allocations
    weights = 4 * model.summarize().weight_count
    model.close()
    # The small tile's transform has 16 numbers for every 9.
    assert warm.bytes_in_use - device.memory_stats().bytes_in_use > (1 + 16 / 9) * weights


@pytest.mark.parametrize("case", CASES)
def test_bf16_rounds_only_the_results_and_is_alike_at_any_thread_count(case, rng):
    """Inputs and weights are exact in bf16, so a term that is lost or paired wrongly shows."""

    def in_bf16(threads):
        model = build(px.Device("cpu", threads=threads), *CASES[case], precision="bf16")
        model.parameters()[:] = weights
        return passes(model, x, dy)

    wide = build(px.Device("cpu"), *CASES[case], dtype="f64")
    x = rng.integers(-8, 9, size=CASES[case][0]).astype(np.float32)
    weights = rng.integers(-8, 9, size=wide.read_parameter().size) / 64
    wide.parameters()[:] = weights
    dy = rng.integers(-8, 9, size=wide.predict(x).shape).astype(np.float32)
    found = in_bf16(2)
    for own, exact in zip(found, passes(wide, x, dy), strict=True):
        assert np.abs(own - exact).max() < 2**-7 * np.abs(exact).max()
    for threads in [1, 3]:
        np.testing.assert_equal(in_bf16(threads), found)


@pytest.mark.parametrize("simd", ["portable", "avx2", "avx512", "amx", "neon"])
@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "padding"), [(120, 5, 1, 2), (37, 3, 2, 1), (16, 3, 1, 4)]
)
def test_depthwise_layers_in_place_equal_those_on_copies(
    rng, simd, channels, kernel, stride, padding
):
    """A pooling of one pixel puts the channels together, so a layer reads them where they lie."""

    def run(x, is_in_place, threads):
        model = px.Model(device=cpu_or_skip(simd, threads), seed=1)
        node = model.input(x.shape[1:])
        node = model.pool2d(node, "max", kernel=1) if is_in_place else node
        window = {"kernel": kernel, "stride": stride, "padding": padding, "groups": channels}
        model.activation(model.conv2d(node, channels, name="tried", **window), "hard_swish")
        model.parameters("tried.bias")[:] = np.linspace(-1, 1, channels)
        return passes(model, x)

    x = rng.normal(size=(2, channels, 9, 14)).astype(np.float32)
    found = run(x, True, 2)
    for own, expected in zip(found, run(x, False, 1), strict=True):
        np.testing.assert_allclose(own, expected, 1e-5, 1e-5)
    np.testing.assert_equal(run(x, True, 3), found)
