use std::mem::MaybeUninit;

use super::arguments::*;
use super::device::open_device;
use super::guard::{guard, guard_inline};
use super::handles::{self, Handle};
use super::operands::{Holder, run_op};
use super::{px_device, px_status, px_tensor, px_unary_op, px_write_mode};
use crate::base::{Dtype, Scalar, ensure};
use crate::device::Blas;
use crate::ops::WriteMode;
use crate::ops::elementwise::{Axpy, BinaryOp, BinaryScalar, Derivative};
use crate::ops::matmul::{ChosenMath, Gemm, Linear, LinearBackward};
use crate::ops::reduce::{Dot, Norm};

/// A handle for matrix and vector products on one device, with a fixed math mode.
pub struct px_blas;

impl Handle for px_blas {
    type Object = Blas;
    const KIND: usize = 2;
}

/// The precision of matrix products: a PX_MATH_ constant.
pub type px_math_mode = u32;

pub const PX_MATH_EXACT: px_math_mode = 0;
/// Allows a device with tensor cores to round f32 inputs to TF32. The CPU keeps the precision of
/// f32, but then multiplies as a model does, which rounds differently with AMX, and on AMD's Zen 3
/// and Zen 5.
pub const PX_MATH_TF32: px_math_mode = 1;

/// The options of a new BLAS handle.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_blas_options {
    pub struct_size: usize,
    /// The precision of matrix products. Default: PX_MATH_EXACT.
    pub math_mode: px_math_mode,
    /// Reserved. Must be 0.
    pub reserved: u32,
}

growable!(px_blas_options: 16);

const DEFAULTS: px_blas_options =
    px_blas_options { struct_size: 0, math_mode: PX_MATH_EXACT, reserved: 0 };

/// Fills `options` with the default values. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_blas_options_init(
    options: *mut px_blas_options,
    size: usize,
) -> px_status {
    guard("px_blas_options_init", || {
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, DEFAULTS) }
    })
}

/// Creates a BLAS handle, whose calls run on the queue of `device`. Free it with px_blas_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_blas_create(
    device: *mut px_device,
    options: *const px_blas_options,
    out: Option<&mut MaybeUninit<*mut px_blas>>,
) -> px_status {
    guard("px_blas_create", || {
        // SAFETY: a struct, as documented.
        let options = unsafe { read_struct("options", options, DEFAULTS) }?;
        let math = decode::<ChosenMath>("math_mode", options.math_mode)?.into();
        known_flags("reserved", options.reserved.into(), 0)?;
        produce("out", out, || handles::insert(Blas { device: open_device(device)?, math }))
    })
}

/// Frees a BLAS handle.
#[unsafe(no_mangle)]
pub extern "C" fn px_blas_free(blas: *mut px_blas) -> px_status {
    guard("px_blas_free", || handles::free("blas", blas))
}

/// Computes the matrix product `c = alpha * a b + beta * c`. `a` has shape (..., m, k), `b` has
/// shape (..., k, n), and `c` has shape (..., m, n). The leading axes are batch axes, and broadcast.
/// To transpose a matrix, pass a transposed view. If `beta` is 0, `c` is not read. If `alpha` is 0,
/// `a` and `b` are not read.
///
/// The tensors hold floats or integers. For integers, the dtype of `c` must represent `alpha` and
/// `beta` exactly. `c` may be f32 if `a` and `b` are half precision, and i32 if they are 8-bit
/// integers.
#[unsafe(no_mangle)]
pub extern "C" fn px_blas_gemm(
    blas: *mut px_blas,
    alpha: f64,
    a: Option<&px_tensor>,
    b: Option<&px_tensor>,
    beta: f64,
    c: Option<&px_tensor>,
) -> px_status {
    guard_inline("px_blas_gemm", || {
        let held = &mut Holder::default();
        let (blas, a, b) =
            (handles::get("blas", blas)?, held.operand("a", a)?, held.operand("b", b)?);
        ensure!(
            b.dtype() != Dtype::F8E4m3,
            Dtype,
            "b has dtype f8e4m3, which only px_linear supports"
        );
        blas.device.run(Gemm {
            alpha,
            beta,
            math: blas.math,
            ..Gemm::product(a, b, WriteMode::Overwrite, held.operand("c", c)?)
        })
    })
}

/// Computes the dot product of `x` and `y`, which are float or integer tensors of the same shape.
/// `out` is a single element of their dtype, or of a wider dtype of the same category. Floats are
/// multiplied and summed in the precision in which the inputs' dtype is computed, whatever the dtype
/// of `out`. The same holds for px_blas_nrm2.
#[unsafe(no_mangle)]
pub extern "C" fn px_blas_dot(
    blas: *mut px_blas,
    x: Option<&px_tensor>,
    y: Option<&px_tensor>,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_blas_dot", || run_op!(blas.device, Dot {}, x, y, out))
}

/// Computes the Euclidean norm of all elements of the float tensor `x`. The result is correct even
/// if the squares overflow or underflow. `out` is a single element of the dtype of `x`, or of f32 or
/// f64 if that is wider.
#[unsafe(no_mangle)]
pub extern "C" fn px_blas_nrm2(
    blas: *mut px_blas,
    x: Option<&px_tensor>,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_blas_nrm2", || run_op!(blas.device, Norm {}, x, out))
}

/// Computes `y += alpha * x`, for the dtypes that px_blas_gemm accepts. Supports in-place operation.
#[unsafe(no_mangle)]
pub extern "C" fn px_blas_axpy(
    blas: *mut px_blas,
    alpha: f64,
    x: Option<&px_tensor>,
    y: Option<&px_tensor>,
) -> px_status {
    guard("px_blas_axpy", || run_op!(blas.device, Axpy { alpha: alpha, factor: None }, x, y))
}

/// Computes `x *= alpha`. `x` holds floats, or integers whose dtype represents `alpha` exactly.
#[unsafe(no_mangle)]
pub extern "C" fn px_blas_scal(blas: *mut px_blas, alpha: f64, x: Option<&px_tensor>) -> px_status {
    guard("px_blas_scal", || {
        let held = &mut Holder::default();
        let (blas, x) = (handles::get("blas", blas)?, held.operand("x", x)?);
        blas.device.run(BinaryScalar { op: BinaryOp::Mul, a: x, b: Scalar::Real(alpha), out: x })
    })
}

/// Computes a dense layer in one pass: `out = activation(x weight^T + bias)`. All tensors hold
/// floats. `x` has shape (..., inputs), `weight` (outputs, inputs), `bias` (outputs) and `out` (...,
/// outputs). `bias` may be NULL, and may be f32 if `x` is half precision. `preactivation` receives
/// the activation's input, and may be NULL.
///
/// `weight` may be f8e4m3 if `x` is f32, f16, bf16 or f8e4m3. If `x` is f8e4m3, `out` is f32, f16 or
/// bf16. The values of an f8e4m3 `x` or `weight` are multiplied by `x_scale` or `weight_scale`, each
/// a single f32. A scale of NULL means 1, and the scale must be NULL for every other dtype.
#[unsafe(no_mangle)]
pub extern "C" fn px_linear(
    device: *mut px_device,
    x: Option<&px_tensor>,
    weight: Option<&px_tensor>,
    bias: Option<&px_tensor>,
    x_scale: Option<&px_tensor>,
    weight_scale: Option<&px_tensor>,
    activation: px_unary_op,
    out: Option<&px_tensor>,
    preactivation: Option<&px_tensor>,
) -> px_status {
    guard("px_linear", || {
        let held = &mut Holder::default();
        open_device(device)?.linear(&Linear {
            x: held.operand("x", x)?,
            weight: held.operand("weight", weight)?,
            bias: held.optional("bias", bias)?,
            scales: [
                held.optional("x_scale", x_scale)?,
                held.optional("weight_scale", weight_scale)?,
            ],
            activation: decode("activation", activation)?,
            out: held.operand("out", out)?,
            preactivation: held.optional("preactivation", preactivation)?,
        })
    })
}

/// Computes the gradients of px_linear. `preactivation` and `y` are the two outputs of the forward
/// pass, and are required in the same cases as `x` and `y` in px_unary_backward. Each of `dx`,
/// `dweight` and `dbias` may be NULL. `dweight` and `dbias` may be f32 if `x` is half precision.
/// With an activation, the call needs a temporary of the size of `dy`.
#[unsafe(no_mangle)]
pub extern "C" fn px_linear_backward(
    device: *mut px_device,
    x: Option<&px_tensor>,
    weight: Option<&px_tensor>,
    activation: px_unary_op,
    preactivation: Option<&px_tensor>,
    y: Option<&px_tensor>,
    dy: Option<&px_tensor>,
    mode: px_write_mode,
    dx: Option<&px_tensor>,
    dweight: Option<&px_tensor>,
    dbias: Option<&px_tensor>,
) -> px_status {
    guard("px_linear_backward", || {
        let held = &mut Holder::default();
        let (preactivation, y, dy) = (
            held.optional("preactivation", preactivation)?,
            held.optional("y", y)?,
            held.operand("dy", dy)?,
        );
        open_device(device)?.linear_backward(&LinearBackward {
            x: held.operand("x", x)?,
            weight: held.operand("weight", weight)?,
            derivative: Derivative::choose(
                decode("activation", activation)?,
                preactivation,
                y,
                &dy,
            )?,
            dy,
            mode: decode("mode", mode)?,
            dx: held.optional("dx", dx)?,
            dweight: held.optional("dweight", dweight)?,
            dbias: held.optional("dbias", dbias)?,
        })
    })
}
