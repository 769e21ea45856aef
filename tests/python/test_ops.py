"""Each kind of argument that the generated functions convert."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pulsatrix as px
from pulsatrix import errors, ops


def test_arrays_are_operands_as_they_lie(rng):
    x, weight, out = rng.normal(size=(3, 4)), rng.normal(size=(4, 5)), np.zeros((5, 3)).T
    ops.linear(x, weight.T, out=out, activation="relu")
    assert_allclose(out, np.maximum(x @ weight, 0))
    px.Blas().gemm(2, x, weight, 0, out)
    assert_allclose(out, 2 * x @ weight)


def test_an_output_that_would_be_a_copy_is_refused(device):
    x = px.Tensor([1.0, 2.0], device=device)
    lost = [[0.0, 0.0], np.zeros(2)[::-1], *([np.zeros(2)] if device.kind != "cpu" else [])]
    for out in lost:
        with pytest.raises(errors.ArgumentError, match="read-only"):
            ops.unary("neg", x, out=out)
    ops.binary("mul", np.array([3.0, 4.0]), x, out=x)
    assert x.numpy().tolist() == [3, 8]


def test_integer_scalars_are_exact():
    for value, code in [(2**64 - 1, "u8"), (-(2**63) + 1, "i8"), (np.int64(2**53 + 1), "i8")]:
        out = np.zeros((), code)
        ops.fill(value, out=out)
        assert out.item() == value


def test_options_are_keywords():
    image, out = np.arange(12.0).reshape(1, 1, 3, 4), np.zeros((1, 1, 2, 2))
    ops.pool2d("max", image, out=out, kernel=2, stride=(1, 2))
    assert_array_equal(out[0, 0], [[5, 7], [9, 11]])
    ops.pool2d("global_average", image, out=out[:, :, :1, :1])
    assert out[0, 0, 0, 0] == 5.5
    for options, error, words in [
        ({"kernal": 2}, TypeError, "'kernal' is not one of the options kernel, stride"),
        ({"kernel": (2,)}, ValueError, "one or two numbers"),
        ({"kernel": (2, 1.5)}, TypeError, "kernel is"),
    ]:
        with pytest.raises(error, match=words):
            ops.pool2d("max", image, out=out, **options)


def test_options_can_hold_tensors():
    x, weight, relevance, outs = [[0.5, 0.2]], [[1.0, -2.0]], [[1.0]], np.zeros((2, 1, 2))
    ops.lrp_linear(x, weight, None, relevance, out=outs[0], rule="z_box", low=0, high=1)
    ops.lrp_linear(x, weight, None, relevance, out=outs[1], rule="z_box", lows=0.0, highs=[1.0, 1])
    assert_allclose(outs, [[[0.5 / 2.1, 1.6 / 2.1]]] * 2, rtol=1e-5)


def test_too_few_decays_are_an_error_and_not_an_overrun():
    q, scores = np.ones((1, 2, 2, 1)), np.zeros((1, 2, 2, 2))
    ops.retnet_scores(q, q, scores, decays=[0.5, 0.25])
    assert scores[0, :, 1, 0].tolist() == [0.5, 0.25]
    with pytest.raises(errors.ArgumentError, match="decay_count is 1"):
        ops.retnet_scores(q, q, scores, decays=[0.5])


def test_paths_texts_and_results(data, tmp_path):
    assert ops.picture_load(data / "orange.jpg").numpy().shape[2] == 3
    ops.token_heatmap_write(["鷺", "b"], [1.0, -1.0], tmp_path / "map.html", title="Why so")
    page = (tmp_path / "map.html").read_text()
    assert "鷺" in page
    assert "Why so" in page
    with pytest.raises(OSError, match="nowhere"):
        ops.tensor_load(tmp_path / "nowhere")
    with pytest.raises(ValueError, match="NUL"):
        ops.picture_load(f"{data}/orange.jpg\0.png")

    cells, costs = np.ones((1, 1, 3), np.uint8), np.zeros((1, 1, 3), np.int32)
    assert ops.field_solve(cells, None, np.uint8([[[1, 0, 0]]]), 10, 14, 50, out=costs) >= 1
    assert costs.ravel().tolist() == [0, 10, 20]
