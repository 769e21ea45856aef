use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;

use super::arguments::*;
use super::guard::{User, as_host, call_back, guard};
use super::handles::{self, Handle};
use super::px_status;
use crate::base::{ErrorKind, Named, Result, ensure, error};
use crate::cpu::SimdLevel;
use crate::device::{Device, DeviceOptions};
use crate::memory::{ALIGNMENT, Allocator, MemoryKind};

/// One ordered queue with threads or a stream of its own. Any thread may use it; calls take turns.
pub struct px_device;

impl Handle for px_device {
    type Object = Device;
    const KIND: usize = 0;
}

/// A PX_DEVICE_ constant.
pub type px_device_kind = u32;

pub const PX_DEVICE_CPU: px_device_kind = 0;
pub const PX_DEVICE_CUDA: px_device_kind = 1;
pub const PX_DEVICE_HIP: px_device_kind = 2;
/// In a build with the cargo feature `metal`, on Apple systems. It has only copies within a dtype,
/// fill, Philox and the field. Its buffers have no address, and are of device or host memory.
pub const PX_DEVICE_METAL: px_device_kind = 3;
/// The same back end on other systems.
pub const PX_DEVICE_VULKAN: px_device_kind = 4;

/// A PX_SIMD_ constant. Results may differ in the last bits between levels.
pub type px_simd_level = u32;

/// The best that the processor runs.
pub const PX_SIMD_AUTO: px_simd_level = 0;
pub const PX_SIMD_PORTABLE: px_simd_level = 1;
/// With FMA.
pub const PX_SIMD_AVX2: px_simd_level = 2;
pub const PX_SIMD_AVX512: px_simd_level = 3;
pub const PX_SIMD_NEON: px_simd_level = 4;

/// A PX_MEMORY_ constant. On the CPU all kinds are ordinary memory.
pub type px_memory_kind = u32;

/// The device's own. On a GPU the host cannot touch it.
pub const PX_MEMORY_DEVICE: px_memory_kind = 0;
/// Pageable. A GPU's ops refuse it; px_copy, px_tensor_write and px_tensor_read take it.
pub const PX_MEMORY_HOST: px_memory_kind = 1;
/// Host memory that the GPU reaches too, so px_copy does not wait: synchronize before touching it.
pub const PX_MEMORY_PINNED: px_memory_kind = 2;
/// Moves to whichever side uses it: synchronize before touching it.
pub const PX_MEMORY_MANAGED: px_memory_kind = 3;

/// A flag of px_device_options: a GPU works on the caller's `stream`, and in its context.
pub const PX_OPEN_ADOPT_STREAM: u64 = 1;
/// A flag of px_device_options: a GPU does without cuBLASLt, cuDNN or hipBLAS, at a cost in speed.
pub const PX_OPEN_OWN_GEMM: u64 = 2;

/// Stores in `*out` the address of `bytes` (never 0) of memory with that alignment.
pub type px_allocate_callback = Option<
    unsafe extern "C" fn(
        user: *mut c_void,
        kind: px_memory_kind,
        bytes: usize,
        alignment: usize,
        out: *mut *mut c_void,
    ) -> px_status,
>;

/// Takes back what the allocate callback gave. May run on any thread, and after the device's
/// handle was freed.
pub type px_deallocate_callback = Option<
    unsafe extern "C" fn(user: *mut c_void, kind: px_memory_kind, data: *mut c_void, bytes: usize),
>;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_device_options {
    pub struct_size: usize,
    /// The calling thread counts. 0, the default, means PULSATRIX_NUM_THREADS if that is set, or
    /// else the cores that the process may use. At most 1024.
    pub threads: u32,
    /// A level that the processor lacks is PX_ERROR_UNSUPPORTED.
    pub simd: px_simd_level,
    /// Both or neither. They serve buffers, parameters, optimizer state and arenas; the kernels'
    /// workspace comes from the system.
    pub allocate: px_allocate_callback,
    pub deallocate: px_deallocate_callback,
    pub allocator_user: *mut c_void,
    /// PX_OPEN_ flags; none by default.
    pub flags: u64,
    /// With PX_OPEN_ADOPT_STREAM, a CUstream or hipStream_t, or NULL for the default stream. It must
    /// outlive the device and its children, and the library never destroys it.
    pub stream: *mut c_void,
}

const DEFAULTS: px_device_options = px_device_options {
    struct_size: 0,
    threads: 0,
    simd: PX_SIMD_AUTO,
    allocate: None,
    deallocate: None,
    allocator_user: std::ptr::null_mut(),
    flags: 0,
    stream: std::ptr::null_mut(),
};

/// All that a device has allocated, workspace included; wrapped memory does not count.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_memory_stats {
    /// Set by the caller, as in every struct of results.
    pub struct_size: usize,
    pub bytes_in_use: u64,
    pub peak_bytes: u64,
    pub allocations: u64,
    pub releases: u64,
}

growable!(px_device_options: 56, px_memory_stats: 40);

/// Sets the defaults. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_device_options_init(
    options: *mut px_device_options,
    size: usize,
) -> px_status {
    guard("px_device_options_init", || {
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, DEFAULTS) }
    })
}

/// Opens "cpu", "cuda:N", "hip:N", "metal:N", "vulkan:N" or "auto", in any letter case; a device
/// that is not there is PX_ERROR_UNAVAILABLE. Each call gives an independent device. Free it with
/// px_device_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_device_open(
    name: *const c_char,
    options: *const px_device_options,
    out: Option<&mut MaybeUninit<*mut px_device>>,
) -> px_status {
    guard("px_device_open", || {
        // SAFETY: a string and a struct, as documented.
        let (name, options) =
            unsafe { (text("name", name)?, read_struct("options", options, DEFAULTS)?) };
        produce("out", out, || handles::insert(Device::open(name, &options.decode()?)?))
    })
}

/// Frees the handle. The device lives on while a buffer, model or other child needs it, so handles
/// can be freed in any order. Like every free, this accepts NULL.
#[unsafe(no_mangle)]
pub extern "C" fn px_device_free(device: *mut px_device) -> px_status {
    guard("px_device_free", || handles::free("device", device))
}

/// Waits for all queued work, and reports a fault that it met in the data. CPU calls are complete
/// when they return.
#[unsafe(no_mangle)]
pub extern "C" fn px_device_synchronize(device: *mut px_device) -> px_status {
    guard("px_device_synchronize", || open_device(device)?.synchronize())
}

/// Gives a GPU's CUstream or hipStream_t, on which the caller may queue work of its own in order
/// with the library's. It lasts as long as the device. Other devices give NULL.
#[unsafe(no_mangle)]
pub extern "C" fn px_device_stream(
    device: *mut px_device,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> px_status {
    guard("px_device_stream", || {
        produce("out", out, || Ok(open_device(device)?.stream().unwrap_or(0) as *mut c_void))
    })
}

/// Reports the device's use of memory since it was opened.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_device_memory_stats(
    device: *mut px_device,
    out: *mut px_memory_stats,
) -> px_status {
    guard("px_device_memory_stats", || {
        let stats = open_device(device)?.memory_stats();
        // SAFETY: a struct with its size set, as documented.
        unsafe { StructOut::new("out", out) }?.write(px_memory_stats {
            struct_size: 0,
            bytes_in_use: stats.bytes_in_use as u64,
            peak_bytes: stats.peak_bytes as u64,
            allocations: stats.allocations,
            releases: stats.releases,
        });
        Ok(())
    })
}

#[inline]
pub(super) fn open_device(device: *mut px_device) -> Result<Arc<Device>> {
    handles::get("device", device)
}

impl px_device_options {
    fn decode(&self) -> Result<DeviceOptions> {
        let levels = SimdLevel::ALL.len() as u32;
        ensure!(
            self.simd <= levels,
            Argument,
            "simd is {}, expected a constant from 0 to {levels}",
            self.simd
        );
        ensure!(
            self.allocate.is_some() == self.deallocate.is_some(),
            Argument,
            "only one of allocate and deallocate is NULL"
        );
        let allocator = CallerAllocator {
            allocate: self.allocate,
            deallocate: self.deallocate,
            user: User::new(self.allocator_user),
        };
        known_flags("flags", self.flags, PX_OPEN_ADOPT_STREAM | PX_OPEN_OWN_GEMM)?;
        let adopts = self.flags & PX_OPEN_ADOPT_STREAM != 0;
        ensure!(
            adopts || self.stream.is_null(),
            Argument,
            "stream is set, but flags lacks PX_OPEN_ADOPT_STREAM"
        );
        Ok(DeviceOptions {
            stream: adopts.then_some(self.stream as usize),
            vendor_blas: self.flags & PX_OPEN_OWN_GEMM == 0,
            threads: (self.threads > 0).then_some(self.threads as usize),
            simd: self.simd.checked_sub(1).map(|level| SimdLevel::ALL[level as usize]),
            allocator: self.allocate.map(|_| Arc::new(allocator) as Arc<dyn Allocator>),
        })
    }
}

struct CallerAllocator {
    allocate: px_allocate_callback,
    deallocate: px_deallocate_callback,
    user: User,
}

impl Allocator for CallerAllocator {
    fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<usize> {
        let (allocate, mut data) = (required("allocate", self.allocate)?, std::ptr::null_mut());
        // SAFETY: the host gave this function for these arguments.
        call_back("allocate", || unsafe {
            allocate(self.user.pointer(), kind as px_memory_kind, bytes, ALIGNMENT, &raw mut data)
        })
        .map_err(|error| {
            error
                .with_kind(ErrorKind::OutOfMemory)
                .within(format_args!("cannot allocate {bytes} bytes"))
        })?;
        ensure!(
            !data.is_null(),
            OutOfMemory,
            "cannot allocate {bytes} bytes: the allocate callback gave NULL"
        );
        if !(data as usize).is_multiple_of(ALIGNMENT) {
            // SAFETY: the block is the one just given, and nothing has used it.
            unsafe { self.release(data as usize, bytes, kind) };
            return Err(error!(
                Callback,
                "the allocate callback gave {data:?}, which is not aligned to {ALIGNMENT} bytes"
            ));
        }
        Ok(data as usize)
    }

    unsafe fn release(&self, address: usize, bytes: usize, kind: MemoryKind) {
        if let Some(deallocate) = self.deallocate {
            // SAFETY: the host gave this function for these arguments.
            as_host(|| unsafe {
                deallocate(
                    self.user.pointer(),
                    kind as px_memory_kind,
                    address as *mut c_void,
                    bytes,
                )
            });
        }
    }
}
