"""Ops that allocate and return their results.

The library checks the shape and dtype of each output, so it is the judge of those.
"""

import inspect
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pulsatrix as px
from pulsatrix import errors, ops
from tools.codegen.python_results import RULES

# The outputs of these are also inputs, or no argument tells their shapes.
WITHOUT_RESULT = """col2im_add copy dequantize encoder_backward fill heatmap_write op_call
philox_fill polyak_blend random_normal random_uniform scatter_add_rows tensor_save
token_heatmap_write""".split()  # noqa: SIM905


def arguments(device, rng, dtype):
    """The positional arguments of a valid call of each op. No two axes have the same size."""

    def f(*shape, dtype=dtype):
        return px.Tensor(rng.uniform(0.1, 0.9, shape), dtype, device=device)

    def wide(*shape):
        return f(*shape, dtype="f32")

    def ids(*shape):
        return px.Tensor(rng.integers(0, 2, shape), device=device)

    x, rows, sequence, image = f(3, 4), f(3), f(2, 5, 4), f(2, 4, 7, 9)
    q, k, v = f(2, 5, 4, 8), f(2, 6, 2, 8), f(2, 5, 4, 3)
    kernel, features, gates, triple = f(6, 4, 3, 2), f(2, 6, 5, 8), f(3, 16), f(3, 12)
    scan = sequence, sequence, -f(4, 3), f(2, 5, 3), f(2, 5, 3), f(4)
    mixing = sequence, sequence, sequence, f(4), f(4), wide(2, 3, 4)
    cell = "lstm", False, sequence, None, f(12, 4), f(12, 3)
    backward = *cell, wide(2, 5, 18), f(2, 5, 3), f(2, 3), f(2, 3)
    blocks, cells = ops.quantize("q4_0", f(5, 64)), px.Tensor(ids(2, 3, 4), "u8")
    return {
        "transpose": (sequence, 0, -1),
        "unary": ("exp", x),
        "unary_backward": ("exp", x, None, x),
        "binary": ("add", f(3, 1), f(2, 1, 4)),
        "binary_scalar": ("mul", x, 2),
        "compare": ("lt", f(3, 1), f(4)),
        "where": (f(2, 1, 1) > 0.5, f(3, 1), f(4)),
        "reduce": ("sum", sequence, -2),
        "top_k": (sequence, 3, 1),
        "gather_rows": (sequence, ids(3, 6)),
        "encoder": (ids(2, 5), None, x, f(5, 4)),
        "resample": (sequence, 1, ids(7, 2), wide(7, 2)),
        "linear": (sequence, x, wide(3)),
        "linear_backward": (sequence, x, None, None, f(2, 5, 3)),
        "softmax": (x, 0),
        "softmax_backward": (x, 0, x),
        "logsumexp": (sequence, 1),
        "layer_norm": (x, f(4), f(4), 1e-5),
        "layer_norm_backward": (x, wide(4), rows, rows, x),
        "rms_norm": (x, None, 1e-5),
        "rms_norm_backward": (x, None, rows, x),
        "add_layer_norm": (x, x, None, None, 1e-5),
        "add_rms_norm": (x, x, None, 1e-5),
        "swiglu": (x, x),
        "swiglu_backward": (x, x, x),
        "rope": (q,),
        "attention": (q, k, k),
        "attention_backward": (q, k, k, None, q, wide(2, 4, 5), q),
        "conv2d": (image, kernel),
        "conv2d_fused": (image, kernel, f(6), f(6), features),
        "conv2d_backward": (image, kernel, features),
        "im2col": (image,),
        "pool2d": ("max", image),
        "pool2d_backward": ("max", image, f(2, 4, 2, 4)),
        "batch_norm": (image, None, None, 1e-5, True, 0.1),
        "batch_norm_backward": (image, wide(4), True, wide(4), wide(4), image),
        "group_norm": (image, 1, None, None, 1e-5),
        "group_norm_backward": (image, 1, f(4), f(2, 1), f(2, 1), image),
        "rnn_cell": ("tanh", x, x),
        "rnn_cell_backward": ("tanh", x, x, wide(3, 4)),
        "lstm_cell": (gates, gates, wide(3, 4)),
        "lstm_cell_backward": (gates, gates, x, x, x),
        "lstm_cell_lrp": (gates, gates, x, x, x, 1e-6),
        "gru_cell": (triple, triple, wide(3, 4)),
        "gru_cell_backward": (triple, triple, x, x),
        "gru_cell_lrp": (triple, triple, x, x, 1e-6),
        "recurrent_forward": cell,
        "recurrent_backward": backward,
        "recurrent_lrp": (*backward, 1e-6),
        "retnet_forward": (q, q, v),
        "retnet_backward": (q, q, v, wide(2, 4, 8, 3), v),
        "retnet_lrp": (q, q, v, None, v, v, 1e-6),
        "retnet_scores": (q, q),
        "retnet_readout": (f(2, 4, 5, 5), v),
        "mamba_forward": scan,
        "mamba_backward": (*scan, wide(2, 4, 3), sequence),
        "mamba_lrp": (*scan, sequence, wide(2, 5, 4), 1e-6),
        "causal_conv1d": (sequence, f(4, 7)),
        "causal_conv1d_backward": (sequence, wide(4, 7), wide(2, 6, 4), sequence),
        "rwkv_token_shift": (sequence, x),
        "rwkv_token_shift_backward": (sequence, x, wide(2, 1, 4), f(3, 2, 5, 4)),
        "rwkv_token_shift_lrp": (sequence, x, f(3, 2, 5, 4), f(3, 2, 5, 4), 1e-6),
        "rwkv_forward": mixing,
        "rwkv_backward": (*mixing, sequence),
        "rwkv_lrp": (*mixing, sequence, wide(2, 5, 4), 1e-6),
        "mse_loss": (x, f(3, 4)),
        "bce_with_logits": (x, x),
        "cross_entropy": (x, ids(3), -100),
        "cross_entropy_backward": (x, ids(3), -100, rows),
        "lrp_stabilized_divide": (wide(3, 4), x, 1e-6, "none"),
        "lrp_linear": (sequence, x, None, wide(2, 5, 3)),
        "lrp_conv2d": (image, kernel, None, {}, features),
        "lrp_residual": (x, x, wide(3, 4), 1e-6),
        "lrp_bilinear": (x, x, wide(3, 4), 1e-6),
        "lrp_softmax": (x, x, 1, wide(3, 4)),
        "lrp_pool2d": ("max", image, f(2, 4, 2, 4), 1e-6),
        "quantize": ("q6_k", f(3, 256)),
        "quantized_linear": ("q4_0", f(3, 64), blocks, f(5)),
        "quantized_linear_backward": ("q4_0", blocks, f(3, 5)),
        "dropout": (1, 2, 3, 0, x, 0.5),
        "field_solve": (cells, None, cells, 10, 14, 50),
        "dqn_loss": (x, ids(3), rows),
        "dqn_target": (rows, None, None, x, 0.9),
        "policy_gradient_loss": (x, ids(3), rows),
        "ppo_loss": (x, ids(3), rows, rows),
        "gae": (x, x, x, None, None, 0, 0.9, 0.8),
        "sample_categorical": (1, 2, 3, 0, sequence),
        "tanh_gaussian": (x, x),
        "tanh_gaussian_backward": (x, x, x, x, rows),
        "logic": ("and", "product", x, x),
        "logic_backward": ("and", "product", x, x, x),
        "logic_lrp": ("and", "product", x, x, wide(3, 4), 1e-6),
        "power_mean": (sequence, 1, 2.0),
        "power_mean_backward": (sequence, 1, 2.0, f(2, 4)),
        "power_mean_lrp": (sequence, 1, 2.0, wide(2, 4)),
    }


OPS = [name for name in ops.__all__ if f"px_{name}" in RULES]


def options_of(name):
    return {"kernel": (3, 2)} if "pool2d" in name or name == "im2col" else {}


def test_every_op_returns_its_result_unless_that_cannot_be_known():
    returns = {name: inspect.signature(vars(ops)[name]).return_annotation for name in ops.__all__}
    assert [name for name, own in returns.items() if own == "None"] == WITHOUT_RESULT


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_result_is_what_a_given_output_gets(device, rng, dtype):
    cases = arguments(device, rng, dtype)
    for name in OPS:
        op, options = vars(ops)[name], options_of(name)
        results = op(*cases[name], **options)
        results = results if isinstance(results, tuple) else (results,)
        outputs = {
            key: px.Tensor(np.ones(result.shape), result.dtype, device=device)
            for key, result in zip(RULES[f"px_{name}"], results, strict=True)
        }
        op(*cases[name], **outputs, **options)
        for result, output in zip(results, outputs.values(), strict=True):
            assert result.device is device
            assert_array_equal(result.numpy(), output.numpy(), name)


def test_an_operand_that_is_missing_or_misshapen_is_an_error_of_the_library(device, rng):
    cases, refused = arguments(device, rng, "f32"), 0
    for name in OPS:
        for at, given in enumerate(cases[name]):
            if not isinstance(given, px.Tensor):
                continue
            for wrong in (None, given[(0,) * given.ndim], given[None], given[:0]):
                try:
                    vars(ops)[name](
                        *cases[name][:at], wrong, *cases[name][at + 1 :], **options_of(name)
                    )
                except px.Error:
                    refused += 1
    assert refused > 800
    for call, error, words in [
        (lambda: ops.linear([[1.0]]), errors.ArgumentError, "weight is None"),
        (lambda: ops.binary("add", [1.0, 2], [1.0, 2, 3]), errors.ShapeError, r"\(2,\) and \(3,\)"),
        (lambda: ops.conv2d(np.ones((3, 3)), np.ones((1, 1, 2, 2))), errors.ShapeError, "x has"),
        (lambda: ops.reduce("sum", [1.0], 3), px.Error, "axis"),
        (lambda: ops.top_k([1.0], 2**60, 0), px.Error, "k is"),
        (lambda: ops.pool2d("max", np.ones((1, 1, 2, 2))), px.Error, "kernel"),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_results_agree_with_numpy(rng):
    x, weight = rng.normal(size=(3, 4)), rng.normal(size=(5, 4))
    assert_allclose(ops.linear(x, weight, activation="relu"), np.maximum(x @ weight.T, 0))
    assert_allclose(ops.softmax(x, -1), np.exp(x) / np.exp(x).sum(-1, keepdims=True))
    assert_allclose(float(ops.mse_loss(x, 0 * x)), (x**2).sum() / 6)
    values, indices = ops.top_k(x, 2, -1)
    assert_array_equal(indices, np.argsort(-x)[:, :2])
    assert_array_equal(values, -np.sort(-x)[:, :2])
    blas = px.Blas()
    assert_allclose([blas.dot(x, x), blas.nrm2(x)], [(x**2).sum(), np.linalg.norm(x)])


@pytest.mark.parametrize("code", ["f4", "f8", "i1", "u1", "i4", "i8", "u8", "?"])
@pytest.mark.parametrize("op", ["sum", "prod", "min", "max", "mean", "argmin", "argmax"])
def test_reductions_agree_with_numpy(device, rng, op, code):
    x = rng.integers(0, 120, (2, 3, 2)).astype(code)
    for axis in (0, -1, None):
        found = ops.reduce(op, x, px.constants.ALL_AXES if axis is None else axis, device=device)
        expected = getattr(np, op)(x, axis)
        if code == "u1" and op in ("sum", "prod"):
            expected = expected.astype("i8")
        assert found.numpy().dtype == expected.dtype
        assert_allclose(found.numpy() + 0.0, expected + 0.0, rtol=1e-6)


def test_windows_give_the_shapes_that_the_library_expects():
    image, weight = np.ones((1, 2, 8, 11)), np.ones((4, 1, 3, 2))
    for stride, padding, dilation in itertools.product([0, 1, (2, 3), 5], [0, 1], [1, (2, 1)]):
        window = {"stride": stride, "padding": padding, "dilation": dilation}
        *_, down, across = ops.conv2d(image, weight, groups=2, **window).shape
        assert ops.im2col(image, kernel=(3, 2), **window).shape == (1, 12, down * across)
        floor, ceiling = (
            ops.pool2d("max", image, kernel=(3, 2), flags=flags, **window).shape
            for flags in (0, px.constants.POOLING_ROUND_UP)
        )
        assert all(0 <= up - own <= 1 for up, own in zip(ceiling, floor, strict=True))
    assert ops.pool2d("global_average", image).shape == (1, 2, 1, 1)


@pytest.mark.parametrize("format", ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k"])
def test_the_shape_of_a_quantized_weight_follows_from_the_other_operands(rng, format):
    for rows, columns in [(1, 256), (7, 512), (33, 768)]:
        blocks = ops.quantize(format, rng.normal(size=(rows, columns)).astype("f4"))
        x = np.ones((2, columns), "f4")
        with pytest.raises(errors.ArgumentError, match="give `bias` or `out`"):
            ops.quantized_linear(format, x, blocks)
        y = ops.quantized_linear(format, x, blocks, np.zeros(rows, "f4"))
        assert y.shape == (2, rows)
        assert ops.quantized_linear_backward(format, blocks, y).shape == (2, columns)


def test_given_outputs_are_written_and_the_others_left_out(rng):
    x, weight, dy = rng.normal(size=(3, 4)), rng.normal(size=(5, 4)), rng.normal(size=(3, 5))
    dweight = np.ones((5, 4))
    dx, returned, dbias = ops.linear_backward(x, weight, dy=dy, dweight=dweight, mode="accumulate")
    assert (dx, dbias) == (None, None)
    assert np.shares_memory(np.from_dlpack(returned), dweight)
    assert_allclose(dweight, 1 + dy.T @ x)

    gradient = np.zeros((3, 4))
    assert_allclose(ops.mse_loss(x, 0 * x, gradient=gradient), (x**2).sum() / 6)
    assert_allclose(gradient, x / 3)

    tensor = px.Tensor(x)
    total, normalized = ops.add_rms_norm(tensor, x, None, 0, sum=tensor)
    assert total is tensor
    assert_allclose(normalized, x / np.sqrt((x**2).mean(-1, keepdims=True)))


def test_an_output_that_does_not_apply_is_none():
    x, weight = np.ones((1, 2, 3), "f4"), np.ones((9, 3), "f4")
    assert ops.recurrent_forward("gru", False, x, None, weight, weight)[2] is None
    assert ops.logic_backward("not", "product", x, None, x)[1] is None
