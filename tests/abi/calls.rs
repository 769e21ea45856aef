//! One valid call of each built-in op, for tests that spoil it in every way.

use crate::prelude::*;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Input,
    OptionalInput,
    Output,
    OptionalOutput,
}

use Role::*;

#[derive(Clone, Copy)]
pub struct Operand {
    pub role: Role,
    pub shape: &'static [usize],
    /// Given that of the call.
    pub dtype: fn(Dtype) -> Dtype,
    /// Of every element.
    pub value: f64,
}

type Run = Box<dyn Fn(&Device, &[Option<&px_tensor>]) -> px_status>;

pub struct Call {
    /// As the registry has it.
    pub name: String,
    pub operands: Vec<Operand>,
    pub run: Run,
}

impl Call {
    pub fn tensors(&self, device: &Device, dtype: Dtype) -> Vec<Tensor> {
        let make = |operand: &Operand| {
            device.uniform(
                (operand.dtype)(dtype),
                operand.shape,
                Packed,
                operand.value,
                operand.value,
            )
        };
        self.operands.iter().map(make).collect()
    }

    pub fn function(&self) -> String {
        format!("px_{}:", self.name.split('.').next().unwrap())
    }
}

pub fn calls() -> Vec<Call> {
    let of = |role, shape| Operand { role, shape, dtype: |dtype| dtype, value: 1.0 };
    let typed = |dtype: fn(Dtype) -> Dtype, operand| Operand { dtype, ..operand };
    let [x, maybe_x, out, maybe_out] =
        [Input, OptionalInput, Output, OptionalOutput].map(|role| of(role, &[2, 2][..]));
    let [line, maybe_line, line_out, maybe_line_out] =
        [Input, OptionalInput, Output, OptionalOutput].map(|role| of(role, &[2][..]));
    let (single, maybe_single, classes) =
        (of(Output, &[]), of(OptionalOutput, &[]), typed(|_| I64, line));

    let mut calls = Vec::new();
    macro_rules! add {
        ($name:expr, $operands:expr, |$device:pat_param, $tensors:ident| $call:expr) => {
            calls.push(Call {
                name: $name.to_string(),
                operands: $operands.to_vec(),
                run: Box::new(move |$device, $tensors| $call),
            })
        };
    }
    let numbered = |names: &'static str| (0u32..).zip(names.split(' '));
    for (op, name) in numbered(
        "identity neg abs square sqrt exp ln relu sigmoid tanh silu softplus gelu gelu_tanh erf \
        leaky_relu elu hard_sigmoid hard_swish sin cos",
    ) {
        add!(format!("unary.{name}"), [x, out], |d, t| px_unary(d.handle, op, t[0], t[1]));
        add!(format!("unary_backward.{name}"), [maybe_x, x, out], |d, t| px_unary_backward(
            d.handle, op, t[0], None, t[1], 0, t[2]
        ));
    }
    for (op, name) in numbered("add sub mul div min max pow") {
        add!(format!("binary.{name}"), [x, x, out], |d, t| px_binary(
            d.handle, op, t[0], t[1], t[2]
        ));
        add!(format!("binary_scalar.{name}"), [x, out], |d, t| px_binary_scalar(
            d.handle,
            op,
            t[0],
            px_scalar_i64(1),
            t[1]
        ));
    }
    for (op, name) in numbered("eq ne lt le gt ge") {
        add!(format!("compare.{name}"), [x, x, typed(|_| Bool, out)], |d, t| px_compare(
            d.handle, op, t[0], t[1], t[2]
        ));
    }
    for (op, name) in numbered("sum prod min max mean argmin argmax") {
        let result = match op {
            PX_REDUCE_MIN | PX_REDUCE_MAX => line_out,
            PX_REDUCE_ARGMIN | PX_REDUCE_ARGMAX => typed(|_| I64, line_out),
            _ => typed(|_| F64, line_out),
        };
        add!(format!("reduce.{name}"), [x, result], |d, t| px_reduce(d.handle, op, t[0], 0, t[1]));
    }
    add!("copy", [x, out], |_, t| px_copy(t[0], t[1]));
    add!("fill", [out], |d, t| px_fill(d.handle, px_scalar_i64(0), t[0]));
    add!("transpose", [x, out], |d, t| px_transpose(d.handle, t[0], 0, 1, t[1]));
    add!("where", [typed(|_| Bool, x), x, x, out], |d, t| px_where(
        d.handle, t[0], t[1], t[2], t[3]
    ));
    add!("resample", [x, typed(|_| I64, x), typed(Dtype::computed, x), out], |d, t| px_resample(
        d.handle, t[0], 0, t[1], t[2], t[3]
    ));
    add!("gather_rows", [x, classes, out], |d, t| px_gather_rows(d.handle, t[0], t[1], t[2]));
    add!("scatter_add_rows", [x, classes, out], |d, t| px_scatter_add_rows(
        d.handle, t[0], t[1], t[2]
    ));
    let positions = typed(|_| I64, maybe_line);
    add!("encoder", [classes, positions, x, maybe_x, out], |d, t| px_encoder(
        d.handle, t[0], t[1], t[2], t[3], t[4]
    ));
    add!("encoder_backward", [classes, positions, x, maybe_out, maybe_out], |d, t| {
        px_encoder_backward(d.handle, t[0], t[1], t[2], 0, t[3], t[4])
    });
    add!("top_k", [x, maybe_out, typed(|_| I64, maybe_out)], |d, t| px_top_k(
        d.handle, t[0], 2, 0, t[1], t[2]
    ));
    let [wide, wide_out] = [Input, Output].map(|role| of(role, &[2, 32][..]));
    let [blocks, blocks_out] = [Input, Output].map(|role| typed(|_| U8, of(role, &[544][..])));
    const Q8: px_quantization = PX_QUANTIZATION_Q8_0;
    add!("quantize", [of(Input, &[16, 32]), blocks_out], |d, t| px_quantize(
        d.handle, Q8, t[0], t[1]
    ));
    add!("dequantize", [blocks, wide_out], |d, t| px_dequantize(d.handle, Q8, t[0], t[1]));
    add!("quantized_linear", [wide, blocks, maybe_line, out], |d, t| {
        px_quantized_linear(d.handle, Q8, t[0], t[1], t[2], t[3])
    });
    let (dy, dx) = (of(Input, &[1, 16]), of(Output, &[1, 32]));
    add!("quantized_linear_backward", [blocks, dy, dx], |d, t| {
        px_quantized_linear_backward(d.handle, Q8, t[0], t[1], PX_OVERWRITE, t[2])
    });
    add!("blas_gemm", [x, x, out], |d, t| px_blas_gemm(d.blas, 1.0, t[0], t[1], 0.0, t[2]));
    add!("blas_dot", [x, x, single], |d, t| px_blas_dot(d.blas, t[0], t[1], t[2]));
    add!("blas_nrm2", [x, single], |d, t| px_blas_nrm2(d.blas, t[0], t[1]));
    add!("blas_axpy", [x, out], |d, t| px_blas_axpy(d.blas, 1.0, t[0], t[1]));
    add!("blas_scal", [out], |d, t| px_blas_scal(d.blas, 0.0, t[0]));
    let unscaled = |operand| typed(|dtype| if dtype == F8 { F32 } else { dtype }, operand);
    add!("linear", [x, x, unscaled(maybe_line), unscaled(out), unscaled(maybe_out)], |d, t| {
        px_linear(d.handle, t[0], t[1], t[2], None, None, PX_UNARY_RELU, t[3], t[4])
    });
    add!("linear_backward", [x, x, maybe_x, x, maybe_out, maybe_out, maybe_line_out], |d, t| {
        px_linear_backward(
            d.handle,
            t[0],
            t[1],
            PX_UNARY_RELU,
            t[2],
            None,
            t[3],
            0,
            t[4],
            t[5],
            t[6],
        )
    });
    add!("softmax", [x, out], |d, t| px_softmax(d.handle, t[0], 0, t[1]));
    add!("softmax_backward", [x, x, out], |d, t| px_softmax_backward(
        d.handle, t[0], 0, t[1], 0, t[2]
    ));
    add!("logsumexp", [x, line_out], |d, t| px_logsumexp(d.handle, t[0], 0, t[1]));
    add!("layer_norm", [x, maybe_line, maybe_line, out, maybe_line_out, maybe_line_out], |d, t| {
        px_layer_norm(d.handle, t[0], t[1], t[2], 1e-5, t[3], t[4], t[5])
    });
    add!(
        "layer_norm_backward",
        [x, maybe_line, line, line, x, maybe_out, maybe_line_out, maybe_line_out],
        |d, t| {
            px_layer_norm_backward(d.handle, t[0], t[1], t[2], t[3], t[4], 0, t[5], t[6], t[7])
        }
    );
    add!("rms_norm", [x, maybe_line, out, maybe_line_out], |d, t| px_rms_norm(
        d.handle, t[0], t[1], 1e-5, t[2], t[3]
    ));
    add!("rms_norm_backward", [x, maybe_line, line, x, maybe_out, maybe_line_out], |d, t| {
        px_rms_norm_backward(d.handle, t[0], t[1], t[2], t[3], 0, t[4], t[5])
    });
    add!(
        "add_layer_norm",
        [x, x, maybe_line, maybe_line, out, out, maybe_line_out, maybe_line_out],
        |d, t| {
            px_add_layer_norm(d.handle, t[0], t[1], t[2], t[3], 1e-5, t[4], t[5], t[6], t[7])
        }
    );
    add!("add_rms_norm", [x, x, maybe_line, out, out, maybe_line_out], |d, t| {
        px_add_rms_norm(d.handle, t[0], t[1], t[2], 1e-5, t[3], t[4], t[5])
    });
    add!("swiglu", [x, x, out], |d, t| px_swiglu(d.handle, t[0], t[1], t[2]));
    add!("swiglu_backward", [x, x, x, maybe_out, maybe_out], |d, t| {
        px_swiglu_backward(d.handle, t[0], t[1], t[2], 0, t[3], t[4])
    });
    let [heads, heads_out, maybe_heads_out] =
        [Input, Output, OptionalOutput].map(|role| of(role, &[1, 2, 1, 2][..]));
    let [lse, maybe_lse] =
        [Input, OptionalOutput].map(|role| typed(Dtype::computed, of(role, &[1, 1, 2])));
    let (mask, weights) =
        (typed(|_| Bool, of(OptionalInput, &[1, 2])), of(OptionalOutput, &[1, 1, 2, 2]));
    add!("rope", [heads, positions, heads_out], |d, t| {
        // SAFETY: options may be NULL.
        unsafe { px_rope(d.handle, t[0], t[1], null(), 0, t[2]) }
    });
    add!("attention", [heads, heads, heads, mask, heads_out, maybe_lse, weights], |d, t| {
        // SAFETY: options may be NULL.
        unsafe { px_attention(d.handle, t[0], t[1], t[2], t[3], null(), t[4], t[5], t[6]) }
    });
    let saved = [heads, heads, heads, mask, heads, lse, heads];
    add!("attention_backward", [&saved[..], &[maybe_heads_out; 3]].concat(), |d, t| {
        let (handle, [dq, dk, dv]) = (d.handle, [t[7], t[8], t[9]]);
        // SAFETY: options may be NULL.
        unsafe {
            px_attention_backward(
                handle,
                t[0],
                t[1],
                t[2],
                t[3],
                null(),
                t[4],
                t[5],
                t[6],
                0,
                dq,
                dk,
                dv,
            )
        }
    });
    let [image, maybe_image, image_out, maybe_image_out] =
        [Input, OptionalInput, Output, OptionalOutput].map(|role| of(role, &[2, 2, 1, 1][..]));
    let [columns, columns_out] = [Input, Output].map(|role| of(role, &[2, 2, 1][..]));
    let window = px_window_options { kernel: [1; 2], ..defaults(px_window_options_init) };
    add!("im2col", [image, columns_out], |d, t| {
        // SAFETY: the window is a struct.
        unsafe { px_im2col(d.handle, t[0], &window, t[1]) }
    });
    add!("col2im_add", [columns, image_out], |d, t| {
        // SAFETY: the window is a struct.
        unsafe { px_col2im_add(d.handle, t[0], &window, t[1]) }
    });
    add!("conv2d", [image, image, maybe_line, image_out], |d, t| {
        // SAFETY: the window is a struct.
        unsafe { px_conv2d(d.handle, t[0], t[1], t[2], &window, 1, t[3]) }
    });
    add!("conv2d_fused", [image, image, maybe_line, maybe_line, maybe_image, image_out], |d, t| {
        // SAFETY: the window is a struct.
        unsafe { px_conv2d_fused(d.handle, t[0], t[1], t[3], &window, 1, t[2], t[4], 0, t[5]) }
    });
    add!(
        "conv2d_backward",
        [image, image, image, maybe_image_out, maybe_image_out, maybe_line_out],
        |d, t| {
            // SAFETY: the window is a struct.
            unsafe {
                px_conv2d_backward(d.handle, t[0], t[1], &window, 1, t[2], 0, t[3], t[4], t[5])
            }
        }
    );
    add!("pool2d", [image, image_out], |d, t| {
        // SAFETY: the window is a struct.
        unsafe { px_pool2d(d.handle, PX_POOL_MAX, t[0], &window, 0, t[1]) }
    });
    add!("pool2d_backward", [image, image, image_out], |d, t| {
        // SAFETY: the window is a struct.
        unsafe { px_pool2d_backward(d.handle, PX_POOL_MAX, t[0], &window, 0, t[1], 0, t[2]) }
    });
    let [a, b] = [maybe_line, maybe_line_out];
    add!("batch_norm", [x, a, a, b, b, out, b, b], |d, t| {
        px_batch_norm(d.handle, t[0], t[1], t[2], 1e-5, 1, 0.1, t[3], t[4], t[5], t[6], t[7])
    });
    add!("batch_norm_backward", [x, a, line, line, x, maybe_out, b, b], |d, t| {
        px_batch_norm_backward(d.handle, t[0], t[1], 1, t[2], t[3], t[4], 0, t[5], t[6], t[7])
    });
    let [saved, maybe_saved] = [Input, OptionalOutput].map(|role| of(role, &[2, 1][..]));
    add!("group_norm", [x, a, a, out, maybe_saved, maybe_saved], |d, t| {
        px_group_norm(d.handle, t[0], 1, t[1], t[2], 1e-5, t[3], t[4], t[5])
    });
    add!("group_norm_backward", [x, a, saved, saved, x, maybe_out, b, b], |d, t| {
        px_group_norm_backward(d.handle, t[0], 1, t[1], t[2], t[3], t[4], 0, t[5], t[6], t[7])
    });
    add!("lrp_stabilized_divide", [x, x, out], |d, t| {
        px_lrp_stabilized_divide(d.handle, t[0], t[1], 1e-6, PX_LRP_GATE_NONE, None, t[2])
    });
    let rule = px_lrp_options { rule: PX_LRP_RULE_GAMMA, ..defaults(px_lrp_options_init) };
    add!("lrp_linear", [x, x, maybe_line, x, out], |d, t| {
        // SAFETY: the rule is a struct.
        unsafe { px_lrp_linear(d.handle, t[0], t[1], t[2], &rule, t[3], t[4]) }
    });
    add!("lrp_conv2d", [image, image, maybe_line, image, image_out], |d, t| {
        // SAFETY: two structs.
        unsafe { px_lrp_conv2d(d.handle, t[0], t[1], t[2], &window, 1, &rule, t[3], t[4]) }
    });
    add!("lrp_residual", [x, x, x, out], |d, t| px_lrp_residual(
        d.handle, t[0], t[1], t[2], 1e-6, t[3]
    ));
    add!("lrp_bilinear", [x, x, x, maybe_out, maybe_out], |d, t| {
        px_lrp_bilinear(d.handle, t[0], t[1], PX_LRP_MATRIX_PRODUCT, t[2], 1e-6, t[3], t[4])
    });
    add!("lrp_softmax", [x, x, x, out], |d, t| px_lrp_softmax(d.handle, t[0], t[1], 1, t[2], t[3]));
    add!("lrp_pool2d", [image, image, image_out], |d, t| {
        // SAFETY: the window is a struct.
        unsafe { px_lrp_pool2d(d.handle, PX_POOL_AVERAGE, t[0], &window, 0, t[1], 1e-6, t[2]) }
    });
    let [steps, maybe_steps, steps_out, maybe_steps_out] =
        [Input, OptionalInput, Output, OptionalOutput].map(|role| of(role, &[1, 2, 2][..]));
    let states =
        |shape| [OptionalInput, OptionalOutput].map(|role| typed(|_| F32, of(role, shape)));
    let ([past, next], [past_3, next_3], [past_1, next_1]) =
        (states(&[1, 2, 2]), states(&[1, 3, 2]), states(&[1, 1, 2]));
    let (mamba, g) =
        ([steps, steps, Operand { value: 0.0, ..x }, steps, steps, maybe_line], maybe_steps_out);
    add!("mamba_forward", [&mamba[..], &[past, steps_out, next]].concat(), |d, t| {
        px_mamba_forward(d.handle, t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7], t[8])
    });
    let rest = [past, steps, past, g, g, maybe_out, g, g, b, next];
    add!("mamba_backward", [&mamba[..], &rest].concat(), |d, t| {
        px_mamba_backward(
            d.handle, t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7], t[8], 0, t[9], t[10], t[11],
            t[12], t[13], t[14], t[15],
        )
    });
    add!("mamba_lrp", [&mamba[..], &[steps, steps, steps_out]].concat(), |d, t| {
        px_mamba_lrp(d.handle, t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7], 1e-6, t[8])
    });
    add!("causal_conv1d", [steps, x, a, past_1, steps_out, next_1], |d, t| {
        px_causal_conv1d(d.handle, t[0], t[1], t[2], t[3], t[4], t[5])
    });
    add!(
        "causal_conv1d_backward",
        [steps, x, past_1, steps, past_1, g, maybe_out, b, next_1],
        |d, t| {
            px_causal_conv1d_backward(
                d.handle, t[0], t[1], t[2], t[3], t[4], 0, t[5], t[6], t[7], t[8],
            )
        }
    );
    let [mixed, mixed_out] = [Input, Output].map(|role| of(role, &[2, 1, 2, 2][..]));
    add!("rwkv_token_shift", [steps, x, past_1, mixed_out, next_1], |d, t| {
        px_rwkv_token_shift(d.handle, t[0], t[1], t[2], t[3], t[4])
    });
    add!(
        "rwkv_token_shift_backward",
        [steps, x, past_1, mixed, past_1, g, maybe_out, next_1],
        |d, t| {
            px_rwkv_token_shift_backward(
                d.handle, t[0], t[1], t[2], t[3], t[4], 0, t[5], t[6], t[7],
            )
        }
    );
    add!("rwkv_token_shift_lrp", [steps, x, mixed, mixed, steps_out], |d, t| {
        px_rwkv_token_shift_lrp(d.handle, t[0], t[1], t[2], t[3], 1e-6, t[4])
    });
    let rwkv = [maybe_steps, steps, steps, line, line, past_3];
    add!("rwkv_forward", [&rwkv[..], &[steps_out, next_3]].concat(), |d, t| {
        px_rwkv_forward(d.handle, t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7])
    });
    add!("rwkv_backward", [&rwkv[..], &[steps, past, g, g, g, b, b, next]].concat(), |d, t| {
        px_rwkv_backward(
            d.handle, t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7], 0, t[8], t[9], t[10], t[11],
            t[12], t[13],
        )
    });
    add!("rwkv_lrp", [&rwkv[..], &[steps, steps, steps_out]].concat(), |d, t| {
        px_rwkv_lrp(d.handle, t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7], 1e-6, t[8])
    });
    add!("mse_loss", [x, x, maybe_single, maybe_out], |d, t| px_mse_loss(
        d.handle, t[0], t[1], t[2], t[3]
    ));
    add!("bce_with_logits", [x, x, maybe_single, maybe_out], |d, t| px_bce_with_logits(
        d.handle, t[0], t[1], t[2], t[3]
    ));
    add!(
        "cross_entropy",
        [x, classes, maybe_single, maybe_line_out, maybe_out, maybe_out],
        |d, t| { px_cross_entropy(d.handle, t[0], t[1], -1, t[2], t[3], t[4], t[5]) }
    );
    add!("cross_entropy_backward", [x, classes, line, out], |d, t| px_cross_entropy_backward(
        d.handle, t[0], t[1], -1, t[2], 0, t[3]
    ));
    let cells = typed(|_| U8, of(Input, &[1, 2, 2]));
    let (vias, costs) = (typed(|_| U8, maybe_x), of(Output, &[1, 2, 2]));
    add!("field_solve", [cells, vias, cells, costs], |d, t| px_field_solve(
        d.handle, t[0], t[1], t[2], 1, 1, 1, t[3], None
    ));
    add!("philox_fill", [out], |d, t| px_philox_fill(d.handle, 0, 0, 0, 0, t[0]));
    add!("random_uniform", [out], |d, t| px_random_uniform(d.handle, 0, 0, 0, 0, t[0]));
    add!("random_normal", [out], |d, t| px_random_normal(d.handle, 0, 0, 0, 0, 0.0, 1.0, t[0]));
    add!("dropout", [x, out], |d, t| px_dropout(d.handle, 0, 0, 0, 0, t[0], 0.5, t[1]));
    crate::agents::add_to(&mut calls);
    crate::recurrent_calls::add_to(&mut calls);
    calls
}
