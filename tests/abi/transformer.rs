//! Operands of the transformer ops that are well formed, but do not fit each other.

use crate::prelude::*;

type Spec<'a> = (Dtype, &'a [usize]);

/// Calls with valid operands, and then with each change, which must be refused in those words.
fn expect_refusals<const N: usize>(
    valid: [Spec; N],
    run: impl Fn(*mut px_device, [Option<&px_tensor>; N]) -> px_status,
    changes: &[(usize, Spec, px_status, &str)],
) {
    let device = Device::open();
    let attempt = |specs: [Spec; N]| {
        let tensors = specs.map(|(dtype, shape)| device.uniform(dtype, shape, Packed, 1.0, 1.0));
        run(device.handle, tensors.each_ref().map(Tensor::arg))
    };
    ok(attempt(valid));
    for &(index, spec, status, cause) in changes {
        let mut specs = valid;
        specs[index] = spec;
        refused(attempt(specs), status, &[cause]);
    }
}

const QUERIES: Spec = (F16, &[2, 3, 4, 8]);
const KEYS: Spec = (F16, &[2, 5, 2, 8]);
const MASK: Spec = (I32, &[2, 5]);
const LSE: Spec = (F32, &[2, 4, 3]);

#[test]
fn attention() {
    expect_refusals(
        [QUERIES, KEYS, KEYS, MASK, QUERIES, LSE, (F32, &[2, 4, 3, 5])],
        // SAFETY: options may be NULL.
        |device, [q, k, v, mask, out, lse, weights]| unsafe {
            px_attention(device, q, k, v, mask, null(), out, lse, weights)
        },
        &[
            (0, (F16, &[2, 3, 32]), PX_ERROR_SHAPE, "expected [batch, length, heads, channels]"),
            (0, (F16, &[2, 3, 4, 257]), PX_ERROR_SHAPE, "257 channels"),
            (0, (F16, &[2, 3, 4, 0]), PX_ERROR_SHAPE, "0 channels"),
            (
                0,
                (F16, &[2, 3, 3, 8]),
                PX_ERROR_SHAPE,
                "3 query heads, expected a positive multiple of the 2",
            ),
            (0, (F16, &[2, 3, 0, 8]), PX_ERROR_SHAPE, "0 query heads"),
            (1, (F16, &[1, 5, 2, 8]), PX_ERROR_SHAPE, "k has shape [1, 5, 2, 8]"),
            (1, (F16, &[2, 5, 2, 4]), PX_ERROR_SHAPE, "k has shape [2, 5, 2, 4]"),
            (1, (Bf16, KEYS.1), PX_ERROR_DTYPE, "k has dtype bf16"),
            (2, (F16, &[2, 4, 2, 8]), PX_ERROR_SHAPE, "v has shape [2, 4, 2, 8]"),
            (3, (I32, &[2, 3]), PX_ERROR_SHAPE, "key_mask has shape [2, 3]"),
            (3, (F32, MASK.1), PX_ERROR_DTYPE, "key_mask has dtype f32"),
            (4, (F32, QUERIES.1), PX_ERROR_DTYPE, "out has dtype f32"),
            (5, (F16, LSE.1), PX_ERROR_DTYPE, "lse has dtype f16, expected f32"),
            (5, (F32, &[2, 3, 4]), PX_ERROR_SHAPE, "lse has shape [2, 3, 4]"),
            (6, (F64, &[2, 4, 3, 5]), PX_ERROR_DTYPE, "weights has dtype f64"),
            (6, (F32, &[2, 4, 5, 3]), PX_ERROR_SHAPE, "weights has shape [2, 4, 5, 3]"),
        ],
    );
}

#[test]
fn attention_backward() {
    expect_refusals(
        [QUERIES, KEYS, KEYS, MASK, QUERIES, LSE, QUERIES, QUERIES, KEYS, KEYS],
        // SAFETY: options may be NULL.
        |device, [q, k, v, mask, y, lse, dy, dq, dk, dv]| unsafe {
            px_attention_backward(device, q, k, v, mask, null(), y, lse, dy, 0, dq, dk, dv)
        },
        &[
            (4, KEYS, PX_ERROR_SHAPE, "y has shape"),
            (5, (F64, LSE.1), PX_ERROR_DTYPE, "lse has dtype f64"),
            (6, (F32, QUERIES.1), PX_ERROR_DTYPE, "dy has dtype f32"),
            (7, KEYS, PX_ERROR_SHAPE, "dq has shape"),
            (8, (F16, &[2, 5, 4, 8]), PX_ERROR_SHAPE, "dk has shape [2, 5, 4, 8]"),
            (9, (F32, KEYS.1), PX_ERROR_DTYPE, "dv has dtype f32"),
        ],
    );
}

#[test]
fn rope() {
    expect_refusals(
        [QUERIES, (I32, &[3]), QUERIES],
        // SAFETY: options may be NULL.
        |device, [x, positions, out]| unsafe { px_rope(device, x, positions, null(), 0, out) },
        &[
            (0, (F16, &[2, 3, 4, 7]), PX_ERROR_SHAPE, "7 channels"),
            (0, (F16, &[2, 3, 4, 258]), PX_ERROR_SHAPE, "258 channels"),
            (1, (I32, &[2]), PX_ERROR_SHAPE, "does not broadcast to [2, 3]"),
            (1, (I32, &[1, 2, 3]), PX_ERROR_SHAPE, "does not broadcast to [2, 3]"),
            (1, (F32, &[3]), PX_ERROR_DTYPE, "positions has dtype f32"),
        ],
    );
}

#[test]
fn encoder() {
    let valid = [(I32, &[2, 3][..]), (F32, &[5, 4]), (F32, &[3, 4]), (F16, &[2, 3, 4])];
    expect_refusals(
        valid,
        |device, [tokens, table, places, out]| px_encoder(device, tokens, None, table, places, out),
        &[
            (0, (I32, &[1, 2, 3]), PX_ERROR_SHAPE, "tokens has shape [1, 2, 3]"),
            (0, (F32, &[2, 3]), PX_ERROR_DTYPE, "tokens has dtype f32"),
            (1, (F32, &[20]), PX_ERROR_SHAPE, "token_table has shape [20]"),
            (1, (Bf16, &[5, 4]), PX_ERROR_DTYPE, "token_table has dtype bf16"),
            (2, (F16, &[3, 4]), PX_ERROR_DTYPE, "position_table has dtype f16"),
            (2, (F32, &[2, 4]), PX_ERROR_SHAPE, "position_table has 2 positions"),
        ],
    );
    expect_refusals(
        valid,
        |device, [tokens, table, places, dy]| {
            px_encoder_backward(device, tokens, None, dy, 0, table, places)
        },
        &[
            (1, (F64, &[5, 4]), PX_ERROR_DTYPE, "dtoken_table has dtype f64"),
            (2, (F32, &[2, 4]), PX_ERROR_SHAPE, "dposition_table has 2 positions"),
        ],
    );
}

#[test]
fn scatter_add_rows() {
    expect_refusals(
        [(F16, &[3, 4]), (I32, &[3]), (F32, &[5, 4])],
        |device, [rows, indices, table]| px_scatter_add_rows(device, rows, indices, table),
        &[
            (0, (I32, &[3, 4]), PX_ERROR_DTYPE, "rows has dtype i32"),
            (1, (I32, &[2]), PX_ERROR_SHAPE, "rows has shape [3, 4], expected [2, 4]"),
            (2, (Bf16, &[5, 4]), PX_ERROR_DTYPE, "table has dtype bf16"),
            (2, (F32, &[]), PX_ERROR_SHAPE, "table has shape []"),
        ],
    );
}

#[test]
fn top_k() {
    expect_refusals(
        [(F16, &[2, 5]), (F16, &[2, 3]), (I64, &[2, 3])],
        |device, [x, values, indices]| px_top_k(device, x, 3, -1, values, indices),
        &[
            (0, (F16, &[2, 2]), PX_ERROR_SHAPE, "k is 3, but axis 1 of x has 2"),
            (0, (F16, &[]), PX_ERROR_SHAPE, "axis"),
            (1, (F32, &[2, 3]), PX_ERROR_DTYPE, "values has dtype f32"),
            (2, (I32, &[2, 3]), PX_ERROR_DTYPE, "indices has dtype i32, expected i64"),
            (2, (I64, &[2, 5]), PX_ERROR_SHAPE, "indices has shape [2, 5]"),
        ],
    );
}

#[test]
fn linear_with_scales() {
    let (x, weight, scale, out) = (&[2, 4][..], &[3, 4][..], (F32, &[][..]), &[2, 3][..]);
    expect_refusals(
        [(F8, x), (F8, weight), scale, scale, (F16, out)],
        |device, [x, weight, x_scale, weight_scale, out]| {
            px_linear(device, x, weight, None, x_scale, weight_scale, 0, out, None)
        },
        &[
            (0, (F16, x), PX_ERROR_ARGUMENT, "x_scale is given for an operand of dtype f16"),
            (
                1,
                (F16, weight),
                PX_ERROR_ARGUMENT,
                "weight_scale is given for an operand of dtype f16",
            ),
            (2, (F64, &[]), PX_ERROR_DTYPE, "x_scale has dtype f64"),
            (3, (F32, &[3]), PX_ERROR_SHAPE, "weight_scale has shape [3]"),
            (4, (F8, out), PX_ERROR_DTYPE, "out has dtype f8e4m3"),
            (4, (F64, out), PX_ERROR_DTYPE, "out has dtype f64"),
        ],
    );
    expect_refusals(
        [(F16, x), (F8, weight), (F16, out)],
        |device, [x, weight, out]| px_linear(device, x, weight, None, None, None, 0, out, None),
        &[
            (0, (F64, x), PX_ERROR_DTYPE, "weight has dtype f8e4m3"),
            (2, (F32, out), PX_ERROR_DTYPE, "out has dtype f32"),
        ],
    );
}

#[test]
fn outputs_that_may_not_take_the_place_of_another_operand() {
    let device = Device::open();
    let tensors = [(); 2].map(|_| device.random(F32, &[1, 2, 1, 2], Packed));
    let (handle, [x, y]) = (device.handle, tensors.each_ref().map(Tensor::arg));
    let bad = |status, cause| refused(status, PX_ERROR_OVERLAP, &[cause, "overlaps"]);
    // SAFETY: options may be NULL.
    bad(unsafe { px_attention(handle, y, x, x, None, null(), y, None, None) }, "out");
    bad(px_top_k(handle, x, 2, -1, x, None), "values");
    bad(px_add_rms_norm(handle, x, y, None, 1e-5, x, x, None), "sum");
    bad(px_swiglu_backward(handle, x, y, y, 0, x, x), "dgate");
}
