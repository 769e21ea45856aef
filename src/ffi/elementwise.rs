use super::arguments::decode;
use super::device::open_device;
use super::guard::{guard, guard_inline};
use super::operands::{Holder, operand, run_op};
use super::{
    PX_DTYPE_F64, PX_DTYPE_I64, PX_DTYPE_U64, px_device, px_dtype, px_status, px_tensor,
    px_write_mode,
};
use crate::base::{Result, Scalar, ensure, error};
use crate::ops::elementwise::*;
use crate::ops::expect_like;

/// An elementwise function of one tensor: a PX_UNARY_ constant. All of them accept floats, and those
/// that accept other dtypes say so.
pub type px_unary_op = u32;

/// Accepts any dtype. As an activation, it means no activation.
pub const PX_UNARY_IDENTITY: px_unary_op = 0;
/// Also accepts integers.
pub const PX_UNARY_NEG: px_unary_op = 1;
/// Also accepts integers.
pub const PX_UNARY_ABS: px_unary_op = 2;
/// Also accepts integers.
pub const PX_UNARY_SQUARE: px_unary_op = 3;
pub const PX_UNARY_SQRT: px_unary_op = 4;
pub const PX_UNARY_EXP: px_unary_op = 5;
pub const PX_UNARY_LN: px_unary_op = 6;
/// Also accepts integers.
pub const PX_UNARY_RELU: px_unary_op = 7;
pub const PX_UNARY_SIGMOID: px_unary_op = 8;
pub const PX_UNARY_TANH: px_unary_op = 9;
pub const PX_UNARY_SILU: px_unary_op = 10;
pub const PX_UNARY_SOFTPLUS: px_unary_op = 11;
pub const PX_UNARY_GELU: px_unary_op = 12;
pub const PX_UNARY_GELU_TANH: px_unary_op = 13;
pub const PX_UNARY_ERF: px_unary_op = 14;
/// Leaky ReLU with a negative slope of 0.01. px_model_leaky_relu accepts any slope.
pub const PX_UNARY_LEAKY_RELU: px_unary_op = 15;
/// ELU with an alpha of 1. px_model_elu accepts any alpha.
pub const PX_UNARY_ELU: px_unary_op = 16;
/// `x / 6 + 1 / 2`, clipped to the range from 0 to 1.
pub const PX_UNARY_HARD_SIGMOID: px_unary_op = 17;
/// `x` times its hard sigmoid.
pub const PX_UNARY_HARD_SWISH: px_unary_op = 18;
pub const PX_UNARY_SIN: px_unary_op = 19;
pub const PX_UNARY_COS: px_unary_op = 20;

/// An elementwise function of two tensors: a PX_BINARY_ constant. All of them accept floats. All
/// except the power also accept integers, which wrap around on overflow.
pub type px_binary_op = u32;

pub const PX_BINARY_ADD: px_binary_op = 0;
pub const PX_BINARY_SUB: px_binary_op = 1;
pub const PX_BINARY_MUL: px_binary_op = 2;
/// Integer division rounds toward zero, and fails with PX_ERROR_DATA for a zero divisor.
pub const PX_BINARY_DIV: px_binary_op = 3;
/// The minimum, which propagates NaN. For bool it is the logical "and".
pub const PX_BINARY_MIN: px_binary_op = 4;
/// The maximum, which propagates NaN. For bool it is the logical "or".
pub const PX_BINARY_MAX: px_binary_op = 5;
/// `a` to the power of `b`, with the special cases of C's `pow`.
pub const PX_BINARY_POW: px_binary_op = 6;

/// An elementwise comparison: a PX_COMPARE_ constant.
pub type px_compare_op = u32;

pub const PX_COMPARE_EQ: px_compare_op = 0;
pub const PX_COMPARE_NE: px_compare_op = 1;
pub const PX_COMPARE_LT: px_compare_op = 2;
pub const PX_COMPARE_LE: px_compare_op = 3;
pub const PX_COMPARE_GT: px_compare_op = 4;
pub const PX_COMPARE_GE: px_compare_op = 5;

/// A number, created by px_scalar_f64, px_scalar_i64 or px_scalar_u64. With a float tensor, the
/// number is rounded to the tensor's dtype. With an integer or bool tensor, that dtype must
/// represent it exactly.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct px_scalar {
    /// The type of the value in `bits`: f64, i64 or u64.
    pub dtype: px_dtype,
    /// Reserved. Must be 0.
    pub reserved: u32,
    pub bits: u64,
}

/// Creates a scalar from a double.
#[unsafe(no_mangle)]
pub extern "C" fn px_scalar_f64(value: f64) -> px_scalar {
    px_scalar { dtype: PX_DTYPE_F64, reserved: 0, bits: value.to_bits() }
}

/// Creates a scalar from a signed integer.
#[unsafe(no_mangle)]
pub extern "C" fn px_scalar_i64(value: i64) -> px_scalar {
    px_scalar { dtype: PX_DTYPE_I64, reserved: 0, bits: value as u64 }
}

/// Creates a scalar from an unsigned integer.
#[unsafe(no_mangle)]
pub extern "C" fn px_scalar_u64(value: u64) -> px_scalar {
    px_scalar { dtype: PX_DTYPE_U64, reserved: 0, bits: value }
}

impl px_scalar {
    pub(super) fn decode(self) -> Result<Scalar> {
        ensure!(
            self.reserved == 0,
            Argument,
            "the scalar's reserved field is {}, expected 0",
            self.reserved
        );
        match self.dtype {
            PX_DTYPE_F64 => Ok(Scalar::Real(f64::from_bits(self.bits))),
            PX_DTYPE_I64 => Ok(Scalar::Integer((self.bits as i64).into())),
            PX_DTYPE_U64 => Ok(Scalar::Integer(self.bits.into())),
            other => {
                Err(error!(Argument, "the scalar's dtype is {other}, expected f64, i64 or u64"))
            }
        }
    }
}

/// Copies `src` to `dst`, casting between any two dtypes. The tensors have the same shape and may be
/// on different devices, in which case the copy is ordered with the work on both. A cast from float
/// to integer truncates and saturates, and turns NaN into 0. A cast to a narrower integer wraps
/// around, and a cast to bool turns any nonzero value into true. Supports in-place operation between
/// dtypes of the same size.
#[unsafe(no_mangle)]
pub extern "C" fn px_copy(src: Option<&px_tensor>, dst: Option<&px_tensor>) -> px_status {
    guard("px_copy", || {
        let (src, dst) = (operand("src", src)?, operand("dst", dst)?);
        dst.device().copy_from(src.device(), &src, &dst)
    })
}

/// Sets every element of `out` to `value`. `out` may have any dtype.
#[unsafe(no_mangle)]
pub extern "C" fn px_fill(
    device: *mut px_device,
    value: px_scalar,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_fill", || run_op!(device, Fill { value: value.decode()? }, out))
}

/// Copies `x` to `out` with `first_axis` and `second_axis` swapped. `x` may have any dtype.
/// px_view_transpose swaps axes without a copy.
#[unsafe(no_mangle)]
pub extern "C" fn px_transpose(
    device: *mut px_device,
    x: Option<&px_tensor>,
    first_axis: i32,
    second_axis: i32,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_transpose", || {
        let held = &mut Holder::default();
        let (device, x, out) =
            (open_device(device)?, held.operand("x", x)?, held.operand("out", out)?);
        let src = x.swapped(x.shape().axis(first_axis)?, x.shape().axis(second_axis)?);
        expect_like("out", &out, &src)?;
        device.run(Cast { src, dst: out })
    })
}

/// Computes `out = op(x)` elementwise. Supports in-place operation.
#[unsafe(no_mangle)]
pub extern "C" fn px_unary(
    device: *mut px_device,
    op: px_unary_op,
    x: Option<&px_tensor>,
    out: Option<&px_tensor>,
) -> px_status {
    guard_inline("px_unary", || run_op!(device, Unary { op: decode("op", op)? }, x, out))
}

/// Computes the gradient of px_unary, `dx = dy * op'(x)`, for floats. For sqrt, exp, relu, sigmoid
/// and tanh, `x` may be NULL if the forward output `y` is given instead. Identity and neg need
/// neither `x` nor `y`. Supports in-place operation.
#[unsafe(no_mangle)]
pub extern "C" fn px_unary_backward(
    device: *mut px_device,
    op: px_unary_op,
    x: Option<&px_tensor>,
    y: Option<&px_tensor>,
    dy: Option<&px_tensor>,
    mode: px_write_mode,
    dx: Option<&px_tensor>,
) -> px_status {
    guard("px_unary_backward", || {
        let held = &mut Holder::default();
        let (device, x, y, dy) = (
            open_device(device)?,
            held.optional("x", x)?,
            held.optional("y", y)?,
            held.operand("dy", dy)?,
        );
        let derivative = Derivative::choose(decode("op", op)?, x, y, &dy)?;
        device.run(UnaryBackward {
            derivative,
            dy,
            mode: decode("mode", mode)?,
            dx: held.operand("dx", dx)?,
        })
    })
}

/// Computes `out = a op b` elementwise. `a` and `b` broadcast to the shape of `out`, as in NumPy.
/// Supports in-place operation.
#[unsafe(no_mangle)]
pub extern "C" fn px_binary(
    device: *mut px_device,
    op: px_binary_op,
    a: Option<&px_tensor>,
    b: Option<&px_tensor>,
    out: Option<&px_tensor>,
) -> px_status {
    guard_inline("px_binary", || run_op!(device, Binary { op: decode("op", op)? }, a, b, out))
}

/// Computes `out = a op b` elementwise for a scalar `b`. If `a` is half precision, `b` is used as an
/// f32. Supports in-place operation.
#[unsafe(no_mangle)]
pub extern "C" fn px_binary_scalar(
    device: *mut px_device,
    op: px_binary_op,
    a: Option<&px_tensor>,
    b: px_scalar,
    out: Option<&px_tensor>,
) -> px_status {
    guard_inline("px_binary_scalar", || {
        run_op!(device, BinaryScalar { op: decode("op", op)?, b: b.decode()? }, a, out)
    })
}

/// Compares `a` and `b` elementwise, and writes the results to the bool tensor `out`. The inputs
/// broadcast, and may have any dtype as long as it is the same for both.
#[unsafe(no_mangle)]
pub extern "C" fn px_compare(
    device: *mut px_device,
    op: px_compare_op,
    a: Option<&px_tensor>,
    b: Option<&px_tensor>,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_compare", || run_op!(device, Compare { op: decode("op", op)? }, a, b, out))
}

/// Selects each element from `a` where the bool tensor `condition` is true, and from `b` elsewhere.
/// `a`, `b` and `out` have the same dtype, and the three inputs broadcast to the shape of `out`.
/// Supports in-place operation.
#[unsafe(no_mangle)]
pub extern "C" fn px_where(
    device: *mut px_device,
    condition: Option<&px_tensor>,
    a: Option<&px_tensor>,
    b: Option<&px_tensor>,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_where", || run_op!(device, Where {}, condition, a, b, out))
}
