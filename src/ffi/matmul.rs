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

/// Matrix and vector products on one device, in one math mode.
pub struct px_blas;

impl Handle for px_blas {
    type Object = Blas;
    const KIND: usize = 2;
}

/// A PX_MATH_ constant.
pub type px_math_mode = u32;

pub const PX_MATH_EXACT: px_math_mode = 0;
/// Allows a device with tensor cores to round f32 factors to TF32. The CPU stays exact.
pub const PX_MATH_TF32: px_math_mode = 1;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_blas_options {
    pub struct_size: usize,
    /// PX_MATH_EXACT by default.
    pub math_mode: px_math_mode,
    /// 0.
    pub reserved: u32,
}

growable!(px_blas_options: 16);

const DEFAULTS: px_blas_options =
    px_blas_options { struct_size: 0, math_mode: PX_MATH_EXACT, reserved: 0 };

/// Sets the defaults. `size` is `sizeof *options`.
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

/// Makes a BLAS handle, whose calls run on the device's queue. Free it with px_blas_free.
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

/// Frees the handle.
#[unsafe(no_mangle)]
pub extern "C" fn px_blas_free(blas: *mut px_blas) -> px_status {
    guard("px_blas_free", || handles::free("blas", blas))
}

/// `c = alpha * a b + beta * c`, for `a` of (..., m, k), `b` of (..., k, n) and `c` of (..., m, n).
/// Leading axes are a batch and broadcast; a transpose is a view. With `beta` 0, `c` is not read,
/// and with `alpha` 0, `a` and `b` are not.
///
/// Takes floats and integers, for which `alpha` and `beta` must be values of `c`'s dtype. `c` may
/// be f32 for half factors and i32 for 8-bit ones.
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
            "b has dtype f8e4m3, which only px_linear multiplies"
        );
        blas.device.run(Gemm {
            alpha,
            beta,
            math: blas.math,
            ..Gemm::product(a, b, WriteMode::Overwrite, held.operand("c", c)?)
        })
    })
}

/// The sum of the products of two float or integer tensors of one shape. `out` is a single element
/// of their dtype, or of a wider one of the same sort. Floats are multiplied and summed as
/// precisely as their own dtype is computed, whatever that of `out`; so too in px_blas_nrm2.
#[unsafe(no_mangle)]
pub extern "C" fn px_blas_dot(
    blas: *mut px_blas,
    x: Option<&px_tensor>,
    y: Option<&px_tensor>,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_blas_dot", || run_op!(blas.device, Dot {}, x, y, out))
}

/// The Euclidean norm of all of a float tensor, even where its squares overflow or vanish. `out`
/// is a single element of its dtype, or f32 or f64 if that is wider.
#[unsafe(no_mangle)]
pub extern "C" fn px_blas_nrm2(
    blas: *mut px_blas,
    x: Option<&px_tensor>,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_blas_nrm2", || run_op!(blas.device, Norm {}, x, out))
}

/// `y += alpha * x`, with the dtypes of px_blas_gemm. In place.
#[unsafe(no_mangle)]
pub extern "C" fn px_blas_axpy(
    blas: *mut px_blas,
    alpha: f64,
    x: Option<&px_tensor>,
    y: Option<&px_tensor>,
) -> px_status {
    guard("px_blas_axpy", || run_op!(blas.device, Axpy { alpha: alpha, factor: None }, x, y))
}

/// `x *= alpha`, for floats, or for integers whose dtype holds `alpha`.
#[unsafe(no_mangle)]
pub extern "C" fn px_blas_scal(blas: *mut px_blas, alpha: f64, x: Option<&px_tensor>) -> px_status {
    guard("px_blas_scal", || {
        let held = &mut Holder::default();
        let (blas, x) = (handles::get("blas", blas)?, held.operand("x", x)?);
        blas.device.run(BinaryScalar { op: BinaryOp::Mul, a: x, b: Scalar::Real(alpha), out: x })
    })
}

/// `out = activation(x weight' + bias)` in one pass, for floats: `x` is (..., inputs), `weight`
/// (outputs, inputs), `bias` (outputs) and `out` (..., outputs). `bias` may be NULL, or f32 beside a
/// half `x`. `preactivation`, unless NULL, gets the activation's input.
///
/// `weight` may be f8e4m3, beside an `x` of f32, f16, bf16 or f8e4m3 too; in the last case `out` has
/// any of the other three. A factor of f8e4m3 stands for its values times its scale, a single f32.
/// The scales are NULL for 1, and for every other dtype.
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

/// The gradients of px_linear. `preactivation` and `y`, its two outputs, are needed as `x` and `y`
/// are in px_unary_backward. Each output may be NULL, and `dweight` and `dbias` may be f32 beside a
/// half `x`. An activation takes a temporary the size of `dy`.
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
