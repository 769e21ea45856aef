use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use super::arguments::*;
use super::buffer::Buffer;
use super::device::open_device;
use super::guard::guard;
use super::handles::{self, Lent};
use super::operands::operand;
use super::{px_buffer, px_device, px_status};
use crate::base::{Dims, Dtype, MAX_RANK, Result, ensure};
use crate::device::{Device, expect_bytes};
use crate::memory::{MemoryKind, Tensor, View};

/// The element type of a tensor: a PX_DTYPE_ constant.
pub type px_dtype = u32;

pub const PX_DTYPE_F32: px_dtype = 0;
pub const PX_DTYPE_F64: px_dtype = 1;
pub const PX_DTYPE_F16: px_dtype = 2;
pub const PX_DTYPE_BF16: px_dtype = 3;
pub const PX_DTYPE_I8: px_dtype = 4;
pub const PX_DTYPE_U8: px_dtype = 5;
pub const PX_DTYPE_I32: px_dtype = 6;
pub const PX_DTYPE_I64: px_dtype = 7;
pub const PX_DTYPE_U64: px_dtype = 8;
/// One byte, where any nonzero value is true.
pub const PX_DTYPE_BOOL: px_dtype = 9;
/// An 8-bit float with 4 exponent bits and 3 significand bits. Its largest value is 448, and it has
/// NaN but no infinity. It is a storage type, which can be copied, filled, gathered and passed to
/// px_linear. A cast to it rounds to nearest and saturates, also for infinity.
pub const PX_DTYPE_F8E4M3: px_dtype = 10;

/// The maximum number of axes of a tensor.
pub const PX_MAX_RANK: u32 = 8;

/// A flag of px_tensor: the field `strides` is valid. Without this flag the elements are contiguous,
/// in row-major order.
pub const PX_TENSOR_STRIDED: u64 = 1;

/// A view of a buffer. The caller owns the struct and may fill or change it freely, because each
/// call copies and validates it.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct px_tensor {
    pub buffer: *mut px_buffer,
    /// The position of the first element in the buffer, in bytes. The element must be aligned to its
    /// size.
    pub offset: u64,
    pub dtype: px_dtype,
    /// The number of axes, from 0 to PX_MAX_RANK.
    pub rank: u32,
    /// Either 0 or PX_TENSOR_STRIDED.
    pub flags: u64,
    pub shape: [i64; 8],
    /// The stride of each axis, in elements. Strides must not be negative.
    pub strides: [i64; 8],
}

/// How a backward op writes its outputs: PX_OVERWRITE or PX_ACCUMULATE.
pub type px_write_mode = u32;

/// The results replace the old values, which are never read.
pub const PX_OVERWRITE: px_write_mode = 0;
/// The results are added to the old values.
pub const PX_ACCUMULATE: px_write_mode = 1;

/// Allocates a contiguous tensor of zeros. `shape` has `rank` entries, and may be NULL if `rank`
/// is 0. Free `out->buffer` with px_buffer_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_tensor_alloc(
    device: *mut px_device,
    dtype: px_dtype,
    rank: u32,
    shape: *const i64,
    out: Option<&mut MaybeUninit<px_tensor>>,
) -> px_status {
    guard("px_tensor_alloc", || {
        // SAFETY: `shape` has `rank` entries.
        let (device, shape) = (open_device(device)?, unsafe { read_shape(rank, shape) }?);
        produce("out", out, || give(&device, &device.tensor(decode("dtype", dtype)?, shape)?))
    })
}

/// Copies host memory into `tensor`. `src` holds exactly the tensor's elements in row-major order,
/// and needs no alignment. It may be reused as soon as the call returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_tensor_write(
    tensor: Option<&px_tensor>,
    src: *const c_void,
    bytes: usize,
) -> px_status {
    guard("px_tensor_write", || {
        let tensor = operand("tensor", tensor)?;
        check_host_bytes("src", &tensor, src, bytes)?;
        // SAFETY: `src` has `bytes`.
        tensor
            .device()
            .write(&tensor, unsafe { array("src", src.cast::<u8>(), bytes, usize::MAX) }?)
    })
}

/// Synchronizes the device and copies the elements of `tensor` to the host memory `dst`, in
/// row-major order. `bytes` must be exactly the size of those elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_tensor_read(
    tensor: Option<&px_tensor>,
    dst: *mut c_void,
    bytes: usize,
) -> px_status {
    guard("px_tensor_read", || {
        let tensor = operand("tensor", tensor)?;
        check_host_bytes("dst", &tensor, dst, bytes)?;
        let dst = if bytes == 0 {
            &mut []
        } else {
            // SAFETY: `dst` has `bytes`, is not NULL, and is apart from the tensor.
            unsafe { std::slice::from_raw_parts_mut(dst.cast::<u8>(), bytes) }
        };
        tensor.device().read(&tensor, dst)
    })
}

fn check_host_bytes(name: &str, tensor: &View, first: *const c_void, bytes: usize) -> Result {
    expect_bytes(tensor, bytes)?;
    ensure!(bytes == 0 || !first.is_null(), Argument, "{name} is NULL");
    let (start, own) = (first as usize, tensor.addresses());
    ensure!(
        start.max(own.start) >= start.saturating_add(bytes).min(own.end),
        Overlap,
        "{name} overlaps the tensor"
    );
    Ok(())
}

impl px_tensor {
    pub(super) const ABSENT: Self = Self {
        buffer: std::ptr::null_mut(),
        offset: 0,
        dtype: 0,
        rank: 0,
        flags: 0,
        shape: [0; 8],
        strides: [0; 8],
    };

    /// Only a dtype and a shape.
    pub(super) fn shaped(dtype: Dtype, shape: &Dims) -> Self {
        Self {
            dtype: dtype as px_dtype,
            rank: shape.len() as u32,
            shape: to_array(shape),
            ..Self::ABSENT
        }
    }

    pub(super) fn dims(&self) -> Result<Dims> {
        check_rank(self.rank)?;
        to_shape(&self.shape[..self.rank as usize])
    }

    #[inline(always)]
    pub(super) fn point_packed(&self, buffer: &Buffer, view: &mut View) -> bool {
        let shape = self.shape.get(..self.rank as usize).filter(|_| self.flags == 0);
        let (Some(shape), Ok(dtype)) = (shape, decode("dtype", self.dtype)) else { return false };
        view.point_packed(&buffer.region, self.offset as usize, dtype, buffer.writable, shape)
    }

    #[inline]
    pub(super) fn point(&self, buffer: &Buffer, view: &mut View) -> Result {
        known_flags("flags", self.flags, PX_TENSOR_STRIDED)?;
        check_rank(self.rank)?;
        let (rank, strided) = (self.rank as usize, self.flags == PX_TENSOR_STRIDED);
        view.point(
            &buffer.region,
            self.offset as usize,
            decode("dtype", self.dtype)?,
            buffer.writable,
            |layout| {
                set_all("shape", &self.shape[..rank], &mut layout.shape)?;
                if strided {
                    set_all("strides", &self.strides[..rank], &mut layout.strides)?;
                }
                Ok(strided)
            },
        )
    }
}

#[inline]
fn check_rank(rank: u32) -> Result {
    ensure!(rank as usize <= MAX_RANK, Shape, "the rank is {rank}, expected at most {MAX_RANK}");
    Ok(())
}

#[inline(always)]
fn set_all(name: &str, values: &[i64], dims: &mut Dims) -> Result {
    dims.set_rank(values.len());
    for (slot, &value) in dims.iter_mut().zip(values) {
        ensure!(value >= 0, Shape, "there is a negative entry in the {name} {values:?}");
        *slot = value as usize;
    }
    Ok(())
}

fn to_shape(values: &[i64]) -> Result<Dims> {
    let mut shape = Dims::SCALAR;
    set_all("shape", values, &mut shape).map(|()| shape)
}

fn to_array(dims: &Dims) -> [i64; 8] {
    std::array::from_fn(|axis| dims.get(axis).map_or(0, |&value| value as i64))
}

pub(super) unsafe fn read_shape(rank: u32, shape: *const i64) -> Result<Dims> {
    check_rank(rank)?;
    // SAFETY: the caller passes `rank` entries.
    to_shape(unsafe { array("shape", shape, rank as usize, MAX_RANK) }?)
}

/// `base` is where the buffer starts.
pub(super) fn describe(buffer: *mut px_buffer, base: usize, view: &View) -> px_tensor {
    px_tensor {
        buffer,
        offset: (view.address() - base) as u64,
        flags: if view.is_packed() { 0 } else { PX_TENSOR_STRIDED },
        strides: to_array(view.strides()),
        ..px_tensor::shaped(view.dtype(), view.shape())
    }
}

fn buffer_of(device: &Arc<Device>, tensor: &Tensor) -> Arc<Buffer> {
    Arc::new(Buffer {
        region: Arc::clone(tensor.region()),
        device: Arc::clone(device),
        kind: MemoryKind::Device,
        writable: tensor.is_writable(),
    })
}

/// The host gets a buffer to free.
pub(super) fn give(device: &Arc<Device>, tensor: &Tensor) -> Result<px_tensor> {
    Ok(describe(handles::insert(buffer_of(device, tensor))?, tensor.region().address(), tensor))
}

/// The host gets a buffer that lasts as long as the loan.
pub(super) fn lend(device: &Arc<Device>, tensor: &Tensor) -> Result<(Lent<px_buffer>, px_tensor)> {
    let loan = Lent::new(buffer_of(device, tensor))?;
    let described = describe(loan.handle(), tensor.region().address(), tensor);
    Ok((loan, described))
}
