//! The names of the library's own ops, and the dtypes that each takes.

use crate::base::{Dtype, Named};
use crate::ops::elementwise::{BinaryOp, CompareOp, UnaryOp};
use crate::ops::expect::is_narrow_float;
use crate::ops::reduce::ReduceOp;

/// All that Metal and Vulkan have.
pub const PORTABLE: [&str; 5] = ["copy", "transpose", "fill", "philox_fill", "field_solve"];

type Accepts<'a> = &'a dyn Fn(Dtype) -> bool;

const GROUPS: [(&str, Accepts); 8] = [
    ("copy fill transpose gather_rows", &|_| true),
    ("where", &Dtype::is_ordered),
    ("blas_gemm blas_dot blas_axpy blas_scal", &Dtype::is_number),
    ("linear", &|dtype| dtype.is_float() || dtype == Dtype::F8E4m3),
    (
        "blas_nrm2 linear_backward softmax softmax_backward layer_norm layer_norm_backward \
        mse_loss bce_with_logits cross_entropy cross_entropy_backward \
        random_uniform random_normal dropout optimizer_step polyak_blend \
        encoder encoder_backward scatter_add_rows top_k logsumexp resample \
        rms_norm rms_norm_backward add_layer_norm add_rms_norm \
        rope swiglu swiglu_backward attention attention_backward \
        rnn_cell rnn_cell_backward lstm_cell lstm_cell_backward lstm_cell_lrp \
        gru_cell gru_cell_backward gru_cell_lrp recurrent_forward recurrent_backward recurrent_lrp \
        retnet_forward retnet_backward retnet_lrp retnet_scores retnet_readout \
        im2col col2im_add conv2d conv2d_fused conv2d_backward pool2d pool2d_backward \
        batch_norm batch_norm_backward group_norm group_norm_backward \
        quantize lrp_stabilized_divide lrp_linear lrp_conv2d lrp_residual lrp_bilinear lrp_softmax lrp_pool2d",
        &Dtype::is_float,
    ),
    (
        "mamba_forward mamba_backward mamba_lrp causal_conv1d causal_conv1d_backward \
        rwkv_token_shift rwkv_token_shift_backward rwkv_token_shift_lrp \
        rwkv_forward rwkv_backward rwkv_lrp \
        dqn_loss dqn_target policy_gradient_loss ppo_loss gae sample_categorical \
        tanh_gaussian tanh_gaussian_backward logic logic_backward logic_lrp \
        power_mean power_mean_backward power_mean_lrp \
        dequantize quantized_linear quantized_linear_backward",
        &is_narrow_float,
    ),
    ("field_solve", &|dtype| dtype == Dtype::I32),
    ("philox_fill", &|dtype| dtype == Dtype::U64),
];

pub fn list(add: &mut dyn FnMut(&str, Accepts)) {
    for (names, accepts) in GROUPS {
        names.split(' ').for_each(|name| add(name, accepts));
    }
    for op in UnaryOp::ALL {
        add(&format!("unary.{op}"), &|dtype| op.accepts(dtype));
        add(&format!("unary_backward.{op}"), &Dtype::is_float);
    }
    for op in BinaryOp::ALL {
        add(&format!("binary.{op}"), &|dtype| op.accepts(dtype));
        add(&format!("binary_scalar.{op}"), &|dtype| op.accepts(dtype));
    }
    CompareOp::ALL.iter().for_each(|op| add(&format!("compare.{op}"), &Dtype::is_ordered));
    ReduceOp::ALL.iter().for_each(|op| add(&format!("reduce.{op}"), &Dtype::is_ordered));
}
