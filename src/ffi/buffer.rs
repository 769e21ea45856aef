use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Arc;

use super::arguments::*;
use super::device::open_device;
use super::guard::{User, as_host, guard};
use super::handles::{self, Handle};
use super::{px_device, px_memory_kind, px_status};
use crate::base::{Result, ensure};
use crate::device::Device;
use crate::memory::{MemoryKind, Region};

/// A block of memory that belongs to one device.
pub struct px_buffer;

impl Handle for px_buffer {
    type Object = Buffer;
    const KIND: usize = 1;
}

pub(super) struct Buffer {
    pub(super) region: Arc<Region>,
    pub(super) device: Arc<Device>,
    pub(super) kind: MemoryKind,
    pub(super) writable: bool,
}

/// A flag of px_buffer_wrap: the buffer cannot be used as an output.
pub const PX_BUFFER_READ_ONLY: u64 = 1;

/// Tells the caller that the library no longer needs a resource that it was given. The callback runs
/// once, on any thread.
pub type px_release_callback = Option<unsafe extern "C" fn(user: *mut c_void)>;

/// Allocates a buffer of `bytes` zeroed bytes, aligned to 64 bytes. Free it with px_buffer_free.
#[unsafe(no_mangle)]
pub extern "C" fn px_buffer_alloc(
    device: *mut px_device,
    kind: px_memory_kind,
    bytes: usize,
    out: Option<&mut MaybeUninit<*mut px_buffer>>,
) -> px_status {
    guard("px_buffer_alloc", || {
        let kind = decode("kind", kind)?;
        let device = open_device(device)?.owner_of(kind);
        produce("out", out, || {
            handles::insert(Buffer {
                region: device.allocate(bytes, kind)?,
                device,
                kind,
                writable: true,
            })
        })
    })
}

/// Wraps the caller's memory at `data` in a buffer, without copying it. The memory must stay valid
/// until `release` runs, which happens after px_buffer_free and the buffer's last use. `release` may
/// be NULL, and never runs if this call fails. `flags` is 0 or PX_BUFFER_READ_ONLY. `data` may be
/// NULL if `bytes` is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_buffer_wrap(
    device: *mut px_device,
    kind: px_memory_kind,
    data: *const c_void,
    bytes: usize,
    flags: u64,
    release: px_release_callback,
    user: *mut c_void,
    out: Option<&mut MaybeUninit<*mut px_buffer>>,
) -> px_status {
    guard("px_buffer_wrap", || {
        let (device, kind) = (open_device(device)?, decode("kind", kind)?);
        known_flags("flags", flags, PX_BUFFER_READ_ONLY)?;
        ensure!(!data.is_null() || bytes == 0, Argument, "data is NULL");
        ensure!(
            (data as isize).checked_add_unsigned(bytes).is_some() && bytes <= isize::MAX as usize,
            Bounds,
            "{bytes} bytes at {data:?} overflow the address space"
        );
        let (addresses, release) =
            (data as usize..data as usize + bytes, (release, User::new(user)));
        // SAFETY: the caller keeps the memory valid until it is released.
        produce("out", out, || unsafe { adopt(device, kind, addresses, flags == 0, release) })
    })
}

/// A buffer of memory that stays valid until it is released, which it never is if this fails.
pub(super) unsafe fn adopt(
    device: Arc<Device>,
    kind: MemoryKind,
    addresses: Range<usize>,
    writable: bool,
    (release, user): (px_release_callback, User),
) -> Result<*mut px_buffer> {
    let device = device.owner_of(kind);
    device.require_addresses()?;
    handles::insert_with(|| {
        // SAFETY: the caller vouches for the memory.
        let region = unsafe { Region::foreign(addresses.start, addresses.len(), device.id()) };
        let heap = device.heap();
        let region = region.on_release(Box::new(move || {
            heap.wait();
            run_release(release, user);
        }));
        Buffer { region: Arc::new(region), device, kind, writable }
    })
}

/// Returns a buffer's address in `data` and its size in `bytes`. Either output may be NULL. The
/// address is valid as long as the buffer is.
#[unsafe(no_mangle)]
pub extern "C" fn px_buffer_data(
    buffer: *mut px_buffer,
    data: Option<&mut MaybeUninit<*mut c_void>>,
    bytes: Option<&mut MaybeUninit<usize>>,
) -> px_status {
    guard("px_buffer_data", || {
        let Buffer { region, device, .. } = &*handles::get("buffer", buffer)?;
        data.as_ref().map_or(Ok(()), |_| device.require_addresses())?;
        provide(data, region.address() as *mut c_void);
        provide(bytes, region.bytes());
        Ok(())
    })
}

/// Frees a buffer handle, which invalidates all views of the buffer. The memory is released after
/// its last use. Freeing a buffer that is borrowed from a model, or that was passed to a callback,
/// is an error.
#[unsafe(no_mangle)]
pub extern "C" fn px_buffer_free(buffer: *mut px_buffer) -> px_status {
    guard("px_buffer_free", || handles::free("buffer", buffer))
}

pub(super) fn run_release(release: px_release_callback, user: User) {
    if let Some(release) = release {
        // SAFETY: the host gave this function for this argument.
        as_host(|| unsafe { release(user.pointer()) });
    }
}
