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

/// A PX_UNARY_ constant. All take floats; those that take more say so.
pub type px_unary_op = u32;

/// Any dtype. As an activation, none.
pub const PX_UNARY_IDENTITY: px_unary_op = 0;
/// Integers too.
pub const PX_UNARY_NEG: px_unary_op = 1;
/// Integers too.
pub const PX_UNARY_ABS: px_unary_op = 2;
/// Integers too.
pub const PX_UNARY_SQUARE: px_unary_op = 3;
pub const PX_UNARY_SQRT: px_unary_op = 4;
pub const PX_UNARY_EXP: px_unary_op = 5;
pub const PX_UNARY_LN: px_unary_op = 6;
/// Integers too.
pub const PX_UNARY_RELU: px_unary_op = 7;
pub const PX_UNARY_SIGMOID: px_unary_op = 8;
pub const PX_UNARY_TANH: px_unary_op = 9;
pub const PX_UNARY_SILU: px_unary_op = 10;
pub const PX_UNARY_SOFTPLUS: px_unary_op = 11;
pub const PX_UNARY_GELU: px_unary_op = 12;
pub const PX_UNARY_GELU_TANH: px_unary_op = 13;
pub const PX_UNARY_ERF: px_unary_op = 14;
/// Its slope below 0 is 0.01. px_model_leaky_relu takes any slope.
pub const PX_UNARY_LEAKY_RELU: px_unary_op = 15;
/// Its alpha is 1. px_model_elu takes any alpha.
pub const PX_UNARY_ELU: px_unary_op = 16;
/// `x / 6 + 1 / 2`, clipped to the range from 0 to 1.
pub const PX_UNARY_HARD_SIGMOID: px_unary_op = 17;
/// `x` times its hard sigmoid.
pub const PX_UNARY_HARD_SWISH: px_unary_op = 18;
pub const PX_UNARY_SIN: px_unary_op = 19;
pub const PX_UNARY_COS: px_unary_op = 20;

/// A PX_BINARY_ constant. All take floats, and all but the power take integers, which wrap.
pub type px_binary_op = u32;

pub const PX_BINARY_ADD: px_binary_op = 0;
pub const PX_BINARY_SUB: px_binary_op = 1;
pub const PX_BINARY_MUL: px_binary_op = 2;
/// Integers divide toward zero, and a zero divisor is PX_ERROR_DATA.
pub const PX_BINARY_DIV: px_binary_op = 3;
/// NaN propagates. On bool it is "and".
pub const PX_BINARY_MIN: px_binary_op = 4;
/// NaN propagates. On bool it is "or".
pub const PX_BINARY_MAX: px_binary_op = 5;
/// `a` to the power of `b`, with the special cases of C's `pow`.
pub const PX_BINARY_POW: px_binary_op = 6;

/// A PX_COMPARE_ constant.
pub type px_compare_op = u32;

pub const PX_COMPARE_EQ: px_compare_op = 0;
pub const PX_COMPARE_NE: px_compare_op = 1;
pub const PX_COMPARE_LT: px_compare_op = 2;
pub const PX_COMPARE_LE: px_compare_op = 3;
pub const PX_COMPARE_GT: px_compare_op = 4;
pub const PX_COMPARE_GE: px_compare_op = 5;

/// A number from px_scalar_f64, px_scalar_i64 or px_scalar_u64. A float tensor rounds it; an
/// integer or bool tensor must hold it exactly.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct px_scalar {
    /// Which of the three types `bits` holds.
    pub dtype: px_dtype,
    /// 0.
    pub reserved: u32,
    pub bits: u64,
}

/// A scalar from a double.
#[unsafe(no_mangle)]
pub extern "C" fn px_scalar_f64(value: f64) -> px_scalar {
    px_scalar { dtype: PX_DTYPE_F64, reserved: 0, bits: value.to_bits() }
}

/// A scalar from a signed integer.
#[unsafe(no_mangle)]
pub extern "C" fn px_scalar_i64(value: i64) -> px_scalar {
    px_scalar { dtype: PX_DTYPE_I64, reserved: 0, bits: value as u64 }
}

/// A scalar from an unsigned integer.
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

/// Copies between tensors of one shape on any two devices, in order on both, and casts between any
/// dtypes. A float becomes an integer by truncating and saturating, with NaN as 0; an integer wraps
/// into a narrower one; anything but 0 is true. In place between dtypes of one size.
#[unsafe(no_mangle)]
pub extern "C" fn px_copy(src: Option<&px_tensor>, dst: Option<&px_tensor>) -> px_status {
    guard("px_copy", || {
        let (src, dst) = (operand("src", src)?, operand("dst", dst)?);
        dst.device().copy_from(src.device(), &src, &dst)
    })
}

/// Sets every element, of any dtype.
#[unsafe(no_mangle)]
pub extern "C" fn px_fill(
    device: *mut px_device,
    value: px_scalar,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_fill", || run_op!(device, Fill { value: value.decode()? }, out))
}

/// Copies `x`, of any dtype, with two axes exchanged. px_view_transpose does it without a copy.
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

/// `out = op(x)`. In place.
#[unsafe(no_mangle)]
pub extern "C" fn px_unary(
    device: *mut px_device,
    op: px_unary_op,
    x: Option<&px_tensor>,
    out: Option<&px_tensor>,
) -> px_status {
    guard_inline("px_unary", || run_op!(device, Unary { op: decode("op", op)? }, x, out))
}

/// `dx = dy * op'(x)` on floats. `y`, the forward output, may stand in for a NULL `x` with sqrt,
/// exp, relu, sigmoid and tanh; identity and neg need neither. In place.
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

/// `out = a op b`. The inputs broadcast as in NumPy, to the shape of `out`. In place.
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

/// `out = a op b` for a scalar `b`, which half types take in f32. In place.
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

/// `out = a op b` for inputs of any one dtype, which broadcast, into a bool `out`.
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

/// Takes each element from `a` where the bool `condition` is true, and from `b` elsewhere. `a`, `b` and
/// `out` have one dtype, and the three inputs broadcast to the shape of `out`. In place.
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
