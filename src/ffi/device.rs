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

/// A compute device: one ordered queue of work, with its own thread pool or GPU stream. Any thread
/// may use a device, and concurrent calls run one at a time.
pub struct px_device;

impl Handle for px_device {
    type Object = Device;
    const KIND: usize = 0;
}

/// The back end of a device: a PX_DEVICE_ constant.
pub type px_device_kind = u32;

pub const PX_DEVICE_CPU: px_device_kind = 0;
pub const PX_DEVICE_CUDA: px_device_kind = 1;
pub const PX_DEVICE_HIP: px_device_kind = 2;
/// Available on Apple systems, in a build with the cargo feature `metal`. It supports only copies
/// without a change of dtype, px_fill, px_philox_fill and px_field_solve. Its buffers have no
/// address, and are in device or host memory.
pub const PX_DEVICE_METAL: px_device_kind = 3;
/// The Metal back end as it runs on systems other than Apple's, with the same cargo feature and
/// limits.
pub const PX_DEVICE_VULKAN: px_device_kind = 4;

/// The CPU's vector instruction set: a PX_SIMD_ constant. Results may differ in the last bits
/// between levels.
pub type px_simd_level = u32;

/// The best level that the processor supports.
pub const PX_SIMD_AUTO: px_simd_level = 0;
pub const PX_SIMD_PORTABLE: px_simd_level = 1;
/// AVX2 with FMA.
pub const PX_SIMD_AVX2: px_simd_level = 2;
pub const PX_SIMD_AVX512: px_simd_level = 3;
pub const PX_SIMD_NEON: px_simd_level = 4;
/// AVX-512, and Intel's AMX for matrix products and convolutions. It needs Linux.
pub const PX_SIMD_AMX: px_simd_level = 5;

/// Where a buffer's memory is: a PX_MEMORY_ constant. On a CPU device, all kinds are ordinary
/// memory.
pub type px_memory_kind = u32;

/// Device memory. The host cannot access a GPU's device memory directly.
pub const PX_MEMORY_DEVICE: px_memory_kind = 0;
/// Pageable host memory. GPU ops reject it, but px_copy, px_tensor_write and px_tensor_read accept
/// it.
pub const PX_MEMORY_HOST: px_memory_kind = 1;
/// Pinned host memory, which the GPU can also access. px_copy is asynchronous for it, so synchronize
/// before you access it from the host.
pub const PX_MEMORY_PINNED: px_memory_kind = 2;
/// Managed memory, which migrates between host and GPU on demand. Synchronize before you access it
/// from the host.
pub const PX_MEMORY_MANAGED: px_memory_kind = 3;

/// A flag of px_device_options: a GPU device runs on the caller's `stream`, and in that stream's
/// context.
pub const PX_OPEN_ADOPT_STREAM: u64 = 1;
/// A flag of px_device_options: a GPU device uses the built-in kernels instead of cuBLASLt, cuDNN or
/// hipBLAS, which is slower.
pub const PX_OPEN_OWN_GEMM: u64 = 2;

/// Allocates `bytes` bytes with the given `alignment`, and stores their address in `*out`. `bytes`
/// is never 0.
pub type px_allocate_callback = Option<
    unsafe extern "C" fn(
        user: *mut c_void,
        kind: px_memory_kind,
        bytes: usize,
        alignment: usize,
        out: *mut *mut c_void,
    ) -> px_status,
>;

/// Frees memory that the allocate callback returned. The callback may run on any thread, and after
/// the device's handle has been freed.
pub type px_deallocate_callback = Option<
    unsafe extern "C" fn(user: *mut c_void, kind: px_memory_kind, data: *mut c_void, bytes: usize),
>;

/// The options for opening a device.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_device_options {
    pub struct_size: usize,
    /// The number of CPU threads, including the calling thread, up to 1024. A value of 0 uses
    /// PULSATRIX_NUM_THREADS if that is set, and otherwise the number of cores available to the
    /// process. Default: 0.
    pub threads: u32,
    /// The CPU's vector instruction set. Opening the device fails with PX_ERROR_UNSUPPORTED if the
    /// processor lacks it. Default: PX_SIMD_AUTO.
    pub simd: px_simd_level,
    /// A custom allocator for buffers, parameters, optimizer state and arenas. The kernels'
    /// workspace always comes from the system. Set both `allocate` and `deallocate`, or neither.
    /// Default: NULL.
    pub allocate: px_allocate_callback,
    /// Frees the memory from `allocate`. Default: NULL.
    pub deallocate: px_deallocate_callback,
    /// The `user` argument of `allocate` and `deallocate`. Default: NULL.
    pub allocator_user: *mut c_void,
    /// A combination of PX_OPEN_ flags. Default: 0.
    pub flags: u64,
    /// The CUstream or hipStream_t to use with PX_OPEN_ADOPT_STREAM, where NULL means the default
    /// stream. The stream must outlive the device and all objects created on it. The library never
    /// destroys it. Default: NULL.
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

/// Statistics on all memory that a device has allocated, including workspace. Wrapped memory is not
/// counted.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_memory_stats {
    /// The caller sets this to the size of the struct.
    pub struct_size: usize,
    pub bytes_in_use: u64,
    pub peak_bytes: u64,
    pub allocations: u64,
    pub releases: u64,
}

growable!(px_device_options: 56, px_memory_stats: 40);

/// Fills `options` with the default values. `size` is `sizeof *options`.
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

/// Opens a device. `name` is "cpu", "cuda:N", "hip:N", "metal:N", "vulkan:N" or "auto", and is
/// case-insensitive. Fails with PX_ERROR_UNAVAILABLE if there is no such device. Each call returns
/// an independent device. Free it with px_device_free.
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

/// Frees a device handle. The device itself stays alive while a buffer, a model or another object
/// needs it, so handles can be freed in any order. Like every function that frees a handle, this one
/// accepts NULL.
#[unsafe(no_mangle)]
pub extern "C" fn px_device_free(device: *mut px_device) -> px_status {
    guard("px_device_free", || handles::free("device", device))
}

/// Waits for all queued work on the device, and reports any data error that the work ran into. On
/// the CPU, every call is already complete when it returns.
#[unsafe(no_mangle)]
pub extern "C" fn px_device_synchronize(device: *mut px_device) -> px_status {
    guard("px_device_synchronize", || open_device(device)?.synchronize())
}

/// Returns the CUstream or hipStream_t of a GPU device, or NULL for other devices. You may queue
/// your own work on the stream, where it runs in order with the library's work. The stream is valid
/// as long as the device is.
#[unsafe(no_mangle)]
pub extern "C" fn px_device_stream(
    device: *mut px_device,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> px_status {
    guard("px_device_stream", || {
        produce("out", out, || Ok(open_device(device)?.stream().unwrap_or(0) as *mut c_void))
    })
}

/// Returns statistics on the device's memory use since it was opened.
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
            "only one of allocate and deallocate is NULL, expected both or neither"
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
            "cannot allocate {bytes} bytes: the allocate callback returned NULL"
        );
        if !(data as usize).is_multiple_of(ALIGNMENT) {
            // SAFETY: the block is the one just given, and nothing has used it.
            unsafe { self.release(data as usize, bytes, kind) };
            return Err(error!(
                Callback,
                "the allocate callback returned {data:?}, which is not aligned to {ALIGNMENT} bytes"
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
