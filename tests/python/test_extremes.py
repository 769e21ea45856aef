"""Ops on very long, very sparse and degenerate operands."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pulsatrix as px
from pulsatrix import ops

MEGABYTE = 1 << 20


def full(value, *shape):
    return np.full(shape, value, np.float32)


def test_one_query_keeps_the_small_weights_of_a_long_context(rng):
    keys = 1 << 16
    k, v = (rng.normal(mean, 1, (1, keys, 1, 16)).astype("f") for mean in (0, 1))
    q, out = full(0, 1, 1, 1, 16), full(np.nan, 1, 1, 1, 16)
    q[..., 0], k[0, 0, 0, 0] = 1, 72
    ops.attention(q, k, v, out=out, device=px.Device("cpu"))
    weights = np.exp(k[0, :, 0, 0].astype(float) / 4)
    assert_allclose(out.ravel(), weights @ v[0, :, 0] / weights.sum(), rtol=0, atol=2e-5)


def test_the_average_of_a_large_image_is_accurate():
    out = full(np.nan, 1, 1, 1, 1)
    ops.pool2d("global_average", full(0.1, 1, 1, 1024, 1024), out=out, device=px.Device("cpu"))
    assert_allclose(out, 0.1, rtol=3e-6)


def test_a_long_signal_takes_little_memory_and_sums_accurately():
    device, length = px.Device("cpu", threads=2), 1 << 20
    x, dy, weight = full(1, 1, 1, 1, length), full(0.1, 1, 1, 1, length), full(1, 1, 1, 1, 1)
    dx, dweight, dbias = np.empty_like(x), np.empty_like(weight), full(np.nan, 1)
    ops.conv2d_backward(x, weight, dy, dx, dweight, dbias, device=device)
    assert_array_equal(dx, dy)
    assert_allclose([dweight.item(), dbias.item()], length / 10, rtol=1e-5)
    assert device.memory_stats().peak_bytes < 2 * MEGABYTE


@pytest.mark.parametrize("spread", ["dilation", "stride"])
def test_what_a_convolution_skips_takes_no_memory(spread):
    device, side = px.Device("cpu", threads=1), {"dilation": 8, "stride": 3}[spread]
    x, weight, out = full(1, 1, 1, 8, 8), full(1, 1, 1, 3, 3), full(np.nan, 1, 1, side, side)
    ops.conv2d(x, weight, out=out, padding=8000, device=device, **{spread: 8000})
    assert_array_equal(out[0, 0], 1 if spread == "dilation" else np.diag([0, 9, 0]))
    assert device.memory_stats().peak_bytes < MEGABYTE


def test_threads_without_a_task_take_no_workspace():
    peaks, x = [], full(1, 2, 1 << 18)
    for threads in (2, 32):
        device = px.Device("cpu", threads=threads)
        ops.layer_norm(x, None, None, 1e-5, out=x, device=device)
        peaks.append(device.memory_stats().peak_bytes)
    assert peaks[0] == peaks[1]


def test_a_spoilt_channel_changes_the_others_alike_at_any_thread_count(rng):
    x, weight = (rng.normal(size=own).astype("f") for own in [(1, 128, 24, 24), (128, 128, 3, 3)])
    weight[0, 0, 0, 0] = np.nan
    results = [np.empty_like(x) for _ in range(2)]
    for threads, out in zip((1, 8), results, strict=True):
        ops.conv2d(x, weight, out=out, padding=1, device=px.Device("cpu", threads=threads))
    assert np.isnan(results[0][0, 0]).all()
    assert np.isfinite(results[0][0, 1:]).all()
    assert_array_equal(*results)


def test_a_convolution_does_not_overflow_on_the_way():
    x, weight, out = full(0, 1, 64, 24, 24), full(0, 64, 64, 3, 3), full(np.nan, 1, 64, 24, 24)
    x[0, 0, 4, 4], weight[0, 0] = 3e38, np.outer([1, 0, 1], [1, 0, 1])
    weight[1, 0] = np.outer([-1, 1, 1], [-1, 1, 1])
    ops.conv2d(x, weight, out=out, padding=1, device=px.Device("cpu"))
    assert_allclose(out[0, :, 3:6, 3:6], 3e38 * weight[:, 0, ::-1, ::-1], rtol=1e-6)


def test_a_kernel_as_tall_as_its_image_is_folded_in_linear_time(rng):
    """In quadratic time this would take a quarter of an hour."""
    columns, x = rng.normal(size=(1, 300_000, 1)).astype("f"), full(0, 1, 1, 300_000, 1)
    ops.col2im_add(columns, x, kernel=(300_000, 1), device=px.Device("cpu"))
    assert_array_equal(x.ravel(), columns.ravel())


def test_attention_does_not_count_through_an_empty_batch():
    device, q, lse = px.Device("cpu"), full(0, 1 << 40, 0, 1, 1), full(0, 1 << 40, 1, 0)
    ops.attention_backward(q, q, q, None, q, lse, q, q.copy(), device=device)
    assert device.memory_stats().peak_bytes == 0


def on(device, array):
    return px.Tensor(array, device=device)


def test_a_product_of_no_terms_ignores_alpha(device):
    a, b, c = (on(device, own) for own in [full(0, 2, 0), full(0, 0, 2), full(1, 2, 2)])
    px.Blas(device=device).gemm(1e300, a, b, 2.0, c)
    assert_array_equal(c, 2)


def test_without_noise_the_deviation_may_overflow(device):
    mean, log_std, actions = (on(device, full(value, 1, 1)) for value in (0.5, 89, np.nan))
    ops.tanh_gaussian(mean, log_std, None, actions, device=device)
    assert_allclose(actions, np.tanh(0.5), rtol=1e-6)


def test_an_output_of_zero_passes_no_relevance_through_a_scan(device):
    def sequence(*values):
        return on(device, np.array(values, "f").reshape(1, 3, 1))

    x, z, b, c = sequence(0, 1, 2), sequence(0, 0, 0), sequence(1, 1, 1), sequence(1, 1, 0)
    a, y, out = on(device, full(-1, 1, 1)), sequence(9, 9, 9), sequence(9, 9, 9)
    ops.mamba_forward(x, z, a, b, c, None, None, y, device=device)
    ops.mamba_lrp(x, z, a, b, c, None, y, y, 0.0, out=out, device=device)
    assert_allclose(out, sequence(0, np.log(2), 0), rtol=1e-6)


def test_threads_share_the_columns_of_a_tall_softmax_without_changing_a_bit(rng):
    x = rng.normal(size=(3001, 101)).astype("f")
    results = [np.empty_like(x) for _ in range(3)]
    for threads, out in zip((1, 2, 7), results, strict=True):
        ops.softmax(x, 0, out=out, device=px.Device("cpu", threads=threads))
        assert_array_equal(out, results[0])
    terms = np.exp(x.astype(float))
    assert_allclose(results[0], terms / terms.sum(0), rtol=2e-6)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_few_rows_times_a_very_wide_matrix_are_exact(rng, rows):
    a, b = (rng.integers(-4, 5, own, np.int8).astype("f") for own in [(rows, 131), (131, 70_001)])
    for threads in (1, 3):
        c = full(np.nan, rows, 70_001)
        px.Blas(device=px.Device("cpu", threads=threads)).gemm(1, a, b, 0, c)
        assert_array_equal(c, a @ b)


def test_each_slab_of_a_tall_product_keeps_its_own_preactivations(rng):
    """The CPU packs an `x` that is stored by columns in slabs of at most 6 MiB."""
    x, weight = (rng.integers(-4, 5, (400, own), np.int8).astype("f").T for own in (4000, 384))
    out, preactivation = full(np.nan, 2, 4000, 384)
    options = {"activation": "relu", "out": out, "preactivation": preactivation}
    ops.linear(x, weight, **options, device=px.Device("cpu"))
    assert_array_equal(preactivation, x @ weight.T)
    assert_array_equal(out, np.maximum(preactivation, 0))
