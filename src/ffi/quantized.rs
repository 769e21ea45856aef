use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::*;
use super::device::open_device;
use super::guard::guard;
use super::model::open_model;
use super::operands::Holder;
use super::{handles, px_device, px_model, px_status, px_tensor, px_tokenizer};
use crate::base::{Named, Result, ensure, error};
use crate::memory::View;
use crate::ops::matmul::MathMode;
use crate::ops::quantized::*;
use crate::ops::{Operand, bind, expect_float};

/// A PX_QUANTIZATION_ constant: one of the formats in which GGUF files hold weights. Those that end in K
/// have blocks of 256 neighbouring weights of a row, and the others of 32.
pub type px_quantization = u32;

pub const PX_QUANTIZATION_NONE: px_quantization = 0;
/// 8.5 bits for each weight, with next to no loss.
pub const PX_QUANTIZATION_Q8_0: px_quantization = 1;
/// 4.5 bits. It is the quickest, and loses the most.
pub const PX_QUANTIZATION_Q4_0: px_quantization = 2;
/// 5 bits.
pub const PX_QUANTIZATION_Q4_1: px_quantization = 3;
/// 5.5 bits.
pub const PX_QUANTIZATION_Q5_0: px_quantization = 4;
/// 6 bits.
pub const PX_QUANTIZATION_Q5_1: px_quantization = 5;
/// 4.5 bits, and more accurate than Q4_0.
pub const PX_QUANTIZATION_Q4_K: px_quantization = 6;
/// 5.5 bits.
pub const PX_QUANTIZATION_Q5_K: px_quantization = 7;
/// 6.56 bits.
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

/// Gives the length of the vector of u8 that holds a quantized matrix. `cols` is a multiple of the
/// format's block.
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

/// Quantizes a matrix of floats into `blocks`, a contiguous vector of u8 with the length that
/// px_quantized_bytes gives. Its layout is the library's own, and is not to be stored. The work is done on
/// the CPU, and gives the same blocks everywhere. A value that is not finite, or whose scale is too large for
/// an f16, is PX_ERROR_DATA.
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
        device.quantize_matrix(&x, &out)
    })
}

/// Writes the values of px_quantize's `blocks` to `out`, a matrix of f32, f16 or bf16 in their shape.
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

/// Computes `out = x weight' + bias` for a weight of (outputs, inputs) in px_quantize's `blocks`. `x` is
/// (rows, inputs) of f32, f16 or bf16. `out` is (rows, outputs) and `bias` NULL or (outputs), each of the dtype
/// of `x` or of f32. On the CPU each 32 inputs, or for Q8_0 and Q6_K each 16, are rounded to 8 bits
/// relative to their largest. A GPU may round both factors to tf32, or to the half type of `x`.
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

/// Computes the gradient of px_quantized_linear's input, `dx = dy weight`. Both have one dtype, to which
/// the weight is rounded.
#[unsafe(no_mangle)]
pub extern "C" fn px_quantized_linear_backward(
    device: *mut px_device,
    quantization: px_quantization,
    blocks: Option<&px_tensor>,
    dy: Option<&px_tensor>,
    dx: Option<&px_tensor>,
) -> px_status {
    guard("px_quantized_linear_backward", || {
        let held = &mut Holder::default();
        let (device, blocks) = (open_device(device)?, held.operand("blocks", blocks)?);
        let (dy, dx) = (held.operand("dy", dy)?, held.operand("dx", dx)?);
        let shape = [sizes_of("dy", &dy)?[1], sizes_of("dx", &dx)?[1]];
        let weight = Quantized { format: format(quantization)?, shape, blocks };
        device.run(QuantizedLinearBackward { dy, weight, math: MathMode::Exact, dx })
    })
}

/// Quantizes the weights of the model's dense layers and its tables of tokens. A language model gets the mix
/// of formats that llama.cpp would give it, with more bits where they matter most. A matrix whose rows are
/// not a multiple of 32 weights stays as it is, and so does one that is quantized already.
///
/// Quantized weights are frozen, and px_model_read_parameter gives their values. Gradients and relevance pass
/// through them. The gradient is cleared, and views from px_model_parameters no longer belong to the model.
/// After an error the model is as it was.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_quantize(
    model: *mut px_model,
    quantization: px_quantization,
) -> px_status {
    guard("px_model_quantize", || open_model(model)?.quantize(format(quantization)?))
}

/// Writes a GGUF file that llama.cpp runs. The model is a llama, mistral, qwen2 or qwen3 from
/// px_model_load_pretrained, and its matrices are written in the format or dtype that they have. The file gets
/// the tokenizer with its chat template; with NULL it has no vocabulary. llama.cpp has no sliding window for
/// these models, so the file's context is at most the window.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_save_gguf(
    model: *mut px_model,
    path: *const c_char,
    tokenizer: *mut px_tokenizer,
) -> px_status {
    guard("px_model_save_gguf", || {
        // SAFETY: a string, as documented.
        let (model, path) = (open_model(model)?, unsafe { file_path(path) }?);
        let tokenizer = (!tokenizer.is_null()).then(|| handles::get("tokenizer", tokenizer));
        model.save_gguf(tokenizer.transpose()?.as_deref(), path)
    })
}
