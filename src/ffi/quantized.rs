use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::*;
use super::device::open_device;
use super::guard::guard;
use super::model::open_model;
use super::operands::Holder;
use super::{handles, px_device, px_model, px_status, px_tensor, px_tokenizer, px_write_mode};
use crate::base::{Named, Result, ensure, error};
use crate::memory::View;
use crate::ops::matmul::MathMode;
use crate::ops::quantized::*;
use crate::ops::{Operand, bind, expect_float};

/// One of the formats in which GGUF files store weights: a PX_QUANTIZATION_ constant. A format
/// stores blocks of consecutive weights of a row. Blocks have 256 weights in the formats that end in
/// K, and 32 in the others.
pub type px_quantization = u32;

pub const PX_QUANTIZATION_NONE: px_quantization = 0;
/// 8.5 bits per weight, with almost no loss of accuracy.
pub const PX_QUANTIZATION_Q8_0: px_quantization = 1;
/// 4.5 bits per weight. This is the fastest and least accurate format.
pub const PX_QUANTIZATION_Q4_0: px_quantization = 2;
/// 5 bits per weight.
pub const PX_QUANTIZATION_Q4_1: px_quantization = 3;
/// 5.5 bits per weight.
pub const PX_QUANTIZATION_Q5_0: px_quantization = 4;
/// 6 bits per weight.
pub const PX_QUANTIZATION_Q5_1: px_quantization = 5;
/// 4.5 bits per weight, and more accurate than Q4_0.
pub const PX_QUANTIZATION_Q4_K: px_quantization = 6;
/// 5.5 bits per weight.
pub const PX_QUANTIZATION_Q5_K: px_quantization = 7;
/// 6.56 bits per weight.
pub const PX_QUANTIZATION_Q6_K: px_quantization = 8;

pub(super) fn optional_format(quantization: px_quantization) -> Result<Option<Format>> {
    let Some(index) = quantization.checked_sub(1) else { return Ok(None) };
    let format = Format::ALL.get(index as usize).copied().map(Some);
    format.ok_or_else(|| {
        error!(Argument, "quantization is {quantization}, expected 0 to {}", Format::ALL.len())
    })
}

fn format(quantization: px_quantization) -> Result<Format> {
    optional_format(quantization)?
        .ok_or_else(|| error!(Argument, "quantization is PX_QUANTIZATION_NONE, expected a format"))
}

fn sizes_of(name: &str, matrix: &View) -> Result<[usize; 2]> {
    let shape = matrix.shape();
    ensure!(shape.len() == 2, Shape, "{name} has shape {shape}, expected a matrix");
    Ok([shape[0], shape[1]])
}

/// Returns the length of the u8 vector that holds a quantized matrix of `rows` by `cols` weights.
/// `cols` must be a multiple of the format's block size.
#[unsafe(no_mangle)]
pub extern "C" fn px_quantized_bytes(
    quantization: px_quantization,
    rows: i64,
    cols: i64,
    out: Option<&mut MaybeUninit<usize>>,
) -> px_status {
    guard("px_quantized_bytes", || {
        let shape = [extent("rows", rows)?, extent("cols", cols)?];
        produce("out", out, || format(quantization)?.bytes(shape))
    })
}

/// Quantizes the float matrix `x` into `blocks`, a contiguous u8 vector with the length that
/// px_quantized_bytes returns. The layout of `blocks` is internal to the library, so do not store
/// it. Quantization runs on the CPU, and gives the same blocks on every device. Fails with
/// PX_ERROR_DATA if a value is not finite, or if its scale is too large for an f16.
#[unsafe(no_mangle)]
pub extern "C" fn px_quantize(
    device: *mut px_device,
    quantization: px_quantization,
    x: Option<&px_tensor>,
    blocks: Option<&px_tensor>,
) -> px_status {
    guard("px_quantize", || {
        let held = &mut Holder::default();
        let (device, x, blocks) =
            (open_device(device)?, held.operand("x", x)?, held.operand("blocks", blocks)?);
        let out = Quantized { format: format(quantization)?, shape: sizes_of("x", &x)?, blocks };
        bind(&[Operand::input("x", &x), Operand::output("blocks", &blocks)], device.id())?;
        expect_float("x", &x).and_then(|()| out.check())?;
        let kind = device.kind();
        ensure!(!kind.is_portable(), Unsupported, "a {kind} device cannot use quantized weights");
        device.quantize_matrix(&x, &out)
    })
}

/// Converts the `blocks` from px_quantize back to floats. `out` is an f32, f16 or bf16 matrix with
/// the shape of the original matrix.
#[unsafe(no_mangle)]
pub extern "C" fn px_dequantize(
    device: *mut px_device,
    quantization: px_quantization,
    blocks: Option<&px_tensor>,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_dequantize", || {
        let held = &mut Holder::default();
        let (device, blocks, out) =
            (open_device(device)?, held.operand("blocks", blocks)?, held.operand("out", out)?);
        let weight =
            Quantized { format: format(quantization)?, shape: sizes_of("out", &out)?, blocks };
        device.run(Dequantize { weight, indices: None, out })
    })
}

/// Computes `out = x weight^T + bias` with a quantized weight. `blocks` comes from px_quantize, and
/// holds a weight of shape (outputs, inputs). `x` has shape (rows, inputs), and is f32, f16 or bf16.
/// `out` has shape (rows, outputs), and `bias` has shape (outputs) or is NULL. Each of those two is
/// f32 or has the dtype of `x`.
///
/// The CPU rounds each group of 32 inputs, or of 16 for Q8_0 and Q6_K, to 8 bits relative to the
/// group's largest magnitude. A GPU may round both factors to TF32, or to the half-precision dtype
/// of `x`.
#[unsafe(no_mangle)]
pub extern "C" fn px_quantized_linear(
    device: *mut px_device,
    quantization: px_quantization,
    x: Option<&px_tensor>,
    blocks: Option<&px_tensor>,
    bias: Option<&px_tensor>,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_quantized_linear", || {
        let held = &mut Holder::default();
        let (device, x, blocks) =
            (open_device(device)?, held.operand("x", x)?, held.operand("blocks", blocks)?);
        let (bias, out) = (held.optional("bias", bias)?, held.operand("out", out)?);
        let shape = [sizes_of("out", &out)?[1], sizes_of("x", &x)?[1]];
        let weight = Quantized { format: format(quantization)?, shape, blocks };
        device.run(QuantizedLinear { x, weight, forms: None, bias, is_exact: false, out })
    })
}

/// Computes the gradient of px_quantized_linear with respect to its input: `dx = dy weight`. `dx`
/// and `dy` have the same dtype, and the weight is rounded to that dtype.
#[unsafe(no_mangle)]
pub extern "C" fn px_quantized_linear_backward(
    device: *mut px_device,
    quantization: px_quantization,
    blocks: Option<&px_tensor>,
    dy: Option<&px_tensor>,
    mode: px_write_mode,
    dx: Option<&px_tensor>,
) -> px_status {
    guard("px_quantized_linear_backward", || {
        let held = &mut Holder::default();
        let (device, blocks) = (open_device(device)?, held.operand("blocks", blocks)?);
        let (dy, dx) = (held.operand("dy", dy)?, held.operand("dx", dx)?);
        let shape = [sizes_of("dy", &dy)?[1], sizes_of("dx", &dx)?[1]];
        let weight = Quantized { format: format(quantization)?, shape, blocks };
        let mode = decode("mode", mode)?;
        device.run(QuantizedLinearBackward { dy, weight, math: MathMode::Exact, mode, dx })
    })
}

/// Quantizes the weights of the model's dense layers and token embeddings. A language model gets the
/// mix of formats that llama.cpp would choose, with more bits where they matter most. A matrix is
/// left unchanged if its row length is not a multiple of 32, or if it is already quantized.
///
/// Quantized weights are frozen, and px_model_read_parameter returns their values. Gradients and
/// relevance pass through them. The call clears the model's gradient, and detaches earlier views
/// from px_model_parameters from the model. If the call fails, the model is unchanged.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_quantize(
    model: *mut px_model,
    quantization: px_quantization,
) -> px_status {
    guard("px_model_quantize", || open_model(model)?.quantize(format(quantization)?))
}

/// Writes the model to a GGUF file that llama.cpp can run. The model must be a llama, mistral, qwen2
/// or qwen3 from px_model_load_pretrained. Its matrices are written in their current format or
/// dtype. The file includes `tokenizer` and its chat template, and has no vocabulary if `tokenizer`
/// is NULL. llama.cpp has no sliding window for these models, so the file's context length is
/// limited to the model's window.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_save_gguf(
    model: *mut px_model,
    tokenizer: *mut px_tokenizer,
    path: *const c_char,
) -> px_status {
    guard("px_model_save_gguf", || {
        // SAFETY: a string, as documented.
        let (model, path) = (open_model(model)?, unsafe { file_path(path) }?);
        let tokenizer = (!tokenizer.is_null()).then(|| handles::get("tokenizer", tokenizer));
        model.save_gguf(tokenizer.transpose()?.as_deref(), path)
    })
}
