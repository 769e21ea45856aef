use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use super::arguments::*;
use super::buffer::{Buffer, adopt};
use super::device::open_device;
use super::guard::{User, guard};
use super::operands::operand;
use super::tensor::{describe, read_shape};
use super::{px_device, px_status, px_tensor};
use crate::base::{Context, Layout, Result, ensure, error};
use crate::io::dlpack::{DLManagedTensorVersioned, Element, Place, READ_ONLY, VERSION};
use crate::memory::{DeviceId, Region, View};

/// What the consumer's pointer leads to.
#[repr(C)]
struct Export {
    managed: DLManagedTensorVersioned,
    /// For its shape and strides.
    view: px_tensor,
    _buffer: Arc<Buffer>,
}

/// Exports `tensor` to another library as a DLPack 1.1 struct, which dlpack.h defines. No data is
/// copied. The memory stays valid, even after its buffer is freed, until the consumer calls the
/// struct's deleter, which it does once and on any thread. The struct records whether the buffer is
/// read-only. The call does not wait for queued work, so on a GPU synchronize first, or use the
/// stream from px_device_stream.
#[unsafe(no_mangle)]
pub extern "C" fn px_tensor_to_dlpack(
    tensor: Option<&px_tensor>,
    out: Option<&mut MaybeUninit<*mut DLManagedTensorVersioned>>,
) -> px_status {
    guard("px_tensor_to_dlpack", || {
        let tensor = operand("tensor", tensor)?;
        let (buffer, out) = (tensor.buffer(), required("out", out)?);
        let managed = DLManagedTensorVersioned {
            version: VERSION,
            context: std::ptr::null_mut(),
            deleter: Some(delete_export),
            flags: if buffer.writable { 0 } else { READ_ONLY },
            // Several consumers ignore `byte_offset`.
            data: if tensor.count() == 0 { 0 } else { tensor.address() } as *mut c_void,
            place: Place::of(buffer.device.location(), buffer.kind)?,
            rank: tensor.rank() as i32,
            element: Element::of(tensor.dtype()),
            shape: std::ptr::null(),
            strides: std::ptr::null(),
            byte_offset: 0,
        };
        let view = describe(std::ptr::null_mut(), tensor.address(), &tensor);
        let export = Box::into_raw(Box::new(Export { managed, view, _buffer: Arc::clone(buffer) }));
        // SAFETY: the box was just made, and nobody else has its address.
        unsafe {
            (*export).managed.shape = (&raw const (*export).view.shape).cast();
            (*export).managed.strides = (&raw const (*export).view.strides).cast();
        }
        out.write(export.cast());
        Ok(())
    })
}

unsafe extern "C" fn delete_export(export: *mut c_void) {
    guard("px_tensor_to_dlpack", || {
        // SAFETY: the consumer returns the box once.
        drop((!export.is_null()).then(|| unsafe { Box::from_raw(export.cast::<Export>()) }));
        Ok(())
    });
}

/// Imports another library's DLPack 1.x tensor without copying it. On success the library owns
/// `source`, and calls its deleter when px_buffer_wrap would call `release`. On failure the caller
/// still owns `source`. Free `out->buffer` with px_buffer_free.
///
/// GPU memory must belong to `device`, and the work that writes it must be complete or queued on the
/// stream from px_device_stream. Host memory becomes PX_MEMORY_HOST, unless it is pinned or managed
/// memory of the device's vendor. A read-only tensor gives a read-only buffer. Negative strides are
/// an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_tensor_from_dlpack(
    device: *mut px_device,
    source: *mut DLManagedTensorVersioned,
    out: Option<&mut MaybeUninit<px_tensor>>,
) -> px_status {
    guard("px_tensor_from_dlpack", || {
        let device = open_device(device)?;
        ensure!(!source.is_null(), Argument, "source is NULL");
        // SAFETY: every version of the struct begins with the version.
        let [major, minor] = unsafe { source.cast::<[u32; 2]>().read() };
        ensure!(
            major == VERSION[0],
            Unsupported,
            "source has DLPack version {major}.{minor}, expected 1.x"
        );
        // SAFETY: the struct is of this version, and its arrays have its rank.
        let (managed, view) = unsafe { (*source, read_view(&*source).within("source")?) };
        let kind = managed.place.kind_on(device.location()).within("source")?;
        let (addresses, writable) = (view.addresses(), managed.flags & READ_ONLY == 0);
        produce("out", out, || {
            let release = (managed.deleter, User::new(source.cast()));
            // SAFETY: the producer keeps the memory valid until its deleter runs.
            let buffer = unsafe { adopt(device, kind, addresses, writable, release) }?;
            Ok(describe(buffer, view.address(), &view))
        })
    })
}

/// Checks the elements as any view's are checked. The result belongs to no device.
unsafe fn read_view(managed: &DLManagedTensorVersioned) -> Result<View> {
    let (rank, dtype) = (managed.rank, managed.element.dtype()?);
    ensure!(rank >= 0, Shape, "the rank is {rank}, expected at least 0");
    // SAFETY: the caller passes a struct whose arrays have its rank.
    let mut layout = Layout::packed(unsafe { read_shape(rank as u32, managed.shape) }?);
    let is_empty = layout.shape.contains(&0);
    if !managed.strides.is_null() && !is_empty {
        // SAFETY: as above.
        let strides = unsafe { std::slice::from_raw_parts(managed.strides, rank as usize) };
        // Along an axis of one element the stride means nothing, and producers leave anything there.
        for axis in (0..strides.len()).filter(|&axis| layout.shape[axis] > 1) {
            ensure!(
                strides[axis] >= 0,
                Shape,
                "there is a negative entry in the strides {strides:?}"
            );
            layout.strides[axis] = strides[axis] as usize;
        }
    }
    ensure!(is_empty || !managed.data.is_null(), Argument, "data is NULL");
    let (data, offset) = (managed.data as isize, managed.byte_offset);
    let address =
        data.checked_add_unsigned(offset as usize).filter(|&address| address >= 0).ok_or_else(
            || error!(Bounds, "{offset} bytes past {data:#x} overflow the address space"),
        )?;
    let address = if is_empty { 0 } else { address };
    // SAFETY: nothing is read through a region on no device.
    let rest = unsafe {
        Region::foreign(address as usize, (isize::MAX - address) as usize, DeviceId::NONE)
    };
    View::new(&rest, 0, dtype, layout)
}
