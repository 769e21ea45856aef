//! The CUDA driver API, versions 12 and 13, through `cudarc`.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUdevice_attribute::*, CUresult};
use once_cell::sync::OnceCell;

use super::loader::{fetch, require_symbols};
use super::{Attribute, BLOCK, Driver, Handle, driver_error, terminated_text};
use crate::base::{ErrorKind, Result, ensure};
use crate::memory::MemoryKind;

const ADVICE: &str = "install NVIDIA's driver, version 525 or later";
const FUNCTIONS: &str = "cuInit cuGetErrorName cuDriverGetVersion cuDeviceGetCount cuDeviceGet cuDeviceGetAttribute \
    cuDeviceGetName cuDeviceGetUuid_v2 cuDeviceTotalMem_v2 cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease_v2 \
    cuStreamGetCtx cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuCtxGetDevice cuMemGetInfo_v2 cuMemAlloc_v2 cuMemHostAlloc \
    cuMemAllocManaged cuMemFree_v2 cuMemFreeHost cuMemcpyAsync cuMemsetD8Async cuStreamCreate cuStreamDestroy_v2 \
    cuStreamSynchronize cuModuleLoadData cuModuleUnload cuModuleGetFunction cuLaunchKernel cuStreamBeginCapture_v2 \
    cuStreamEndCapture cuGraphInstantiateWithFlags cuGraphDestroy cuGraphLaunch cuGraphExecDestroy \
    cuStreamQuery";
/// Besides those shared with HIP: faults of NVLink, tensor memory, MPS and external devices.
const FATAL_CODES: [u32; 5] = [220, 226, 721, 810, 911];

struct Cuda;

macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: the function exists, and its arguments are live places or handles of this driver.
        check(stringify!($function), unsafe { sys::$function($($argument),*) })
    };
}

fn check(call: &str, result: CUresult) -> Result {
    if result == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut name = std::ptr::null();
    // SAFETY: it stores a static string, or NULL.
    unsafe { sys::cuGetErrorName(result, &raw mut name) };
    let error = driver_error(call, result as u32, name);
    let is_fatal = FATAL_CODES.contains(&(result as u32));
    Err(if is_fatal { error.with_kind(ErrorKind::DeviceLost) } else { error })
}

/// Whether all work on a stream of the current context is done.
pub fn is_idle(stream: Handle) -> Result<bool> {
    // SAFETY: the function exists, and the stream is one of this driver.
    match unsafe { sys::cuStreamQuery(stream as _) } {
        CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        result => check("cuStreamQuery", result).map(|()| true),
    }
}

pub fn driver() -> Result<&'static dyn Driver> {
    static DRIVER: OnceCell<Cuda> = OnceCell::new();
    let load = || {
        // SAFETY: loading runs the library's initializers, as linking it would.
        let library = unsafe { sys::is_culib_present().then(|| sys::culib()) };
        ensure!(library.is_some(), Unavailable, "libcuda.so was not found: {ADVICE}");
        library.into_iter().try_for_each(|library| require_symbols(library, FUNCTIONS))?;
        call!(cuInit(0))
            .map_err(|error| error.with_kind(ErrorKind::Unavailable).advising(ADVICE))?;
        let (version, _) = Cuda.versions()?;
        ensure!(
            version >= 12000,
            Unavailable,
            "the driver is for CUDA {}: {ADVICE}",
            version / 1000
        );
        Ok(Cuda)
    };
    Ok(DRIVER.get_or_try_init(load)?)
}

/// What a newer major version of the toolkit builds does not load. Compiling alone needs no driver.
pub fn require_driver_for(library: &str, major: u32) -> Result {
    let order = "The name without a version is tried first, and then the newest.";
    ensure!(
        major >= 12,
        Unavailable,
        "{library} is for CUDA {major}: install {library} 12 or 13. {order}"
    );
    let Ok((version, _)) = driver().and_then(|driver| driver.versions()) else { return Ok(()) };
    let supported = version / 1000;
    ensure!(
        major <= supported,
        Unavailable,
        "{library} is for CUDA {major} and the driver for {supported}: install a newer driver, or {library} {supported}. {order}"
    );
    Ok(())
}

fn device(index: usize) -> Result<sys::CUdevice> {
    fetch!(out => call!(cuDeviceGet(out, index as c_int)))
}

impl Driver for Cuda {
    /// The driver API is all the runtime that is used.
    fn versions(&self) -> Result<(u32, u32)> {
        fetch!(out => call!(cuDriverGetVersion(out)))
            .map(|version: c_int| (version as u32, version as u32))
    }

    fn count(&self) -> Result<usize> {
        fetch!(out => call!(cuDeviceGetCount(out))).map(|count: c_int| count as usize)
    }

    fn attribute(&self, index: usize, attribute: Attribute) -> Result<u32> {
        let attribute = match attribute {
            Attribute::ComputeMode => CU_DEVICE_ATTRIBUTE_COMPUTE_MODE,
            Attribute::Major => CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            Attribute::Minor => CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            Attribute::ThreadsPerBlock => CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
            Attribute::WarpWidth => CU_DEVICE_ATTRIBUTE_WARP_SIZE,
            Attribute::Multiprocessors => CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
            Attribute::ClockKhz => CU_DEVICE_ATTRIBUTE_CLOCK_RATE,
            Attribute::MemoryClockKhz => CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
            Attribute::MemoryBusBits => CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
        };
        let device = device(index)?;
        fetch!(out => call!(cuDeviceGetAttribute(out, attribute, device)))
            .map(|value: c_int| value as u32)
    }

    fn name(&self, index: usize) -> Result<String> {
        let (device, mut name) = (device(index)?, [0u8; 256]);
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, device))
            .map(|()| terminated_text(&name))
    }

    fn uuid(&self, index: usize) -> Result<[u8; 16]> {
        let (device, mut uuid) = (device(index)?, [0; 16]);
        call!(cuDeviceGetUuid_v2(uuid.as_mut_ptr().cast(), device)).map(|()| uuid)
    }

    fn total_memory(&self, index: usize) -> Result<usize> {
        let device = device(index)?;
        fetch!(out => call!(cuDeviceTotalMem_v2(out, device)))
    }

    fn retain_context(&self, index: usize) -> Result<Handle> {
        let device = device(index)?;
        fetch!(out => call!(cuDevicePrimaryCtxRetain(out, device)))
            .map(|context: sys::CUcontext| context as Handle)
    }

    fn release_context(&self, index: usize) -> Result {
        let device = device(index)?;
        call!(cuDevicePrimaryCtxRelease_v2(device))
    }

    fn context_of_stream(&self, stream: Handle) -> Result<Handle> {
        fetch!(out => call!(cuStreamGetCtx(stream as _, out)))
            .map(|context: sys::CUcontext| context as Handle)
    }

    fn enter(&self, context: Handle) -> Result<Handle> {
        call!(cuCtxPushCurrent_v2(context as _)).map(|()| 0)
    }

    fn leave(&self, _: Handle) -> Result {
        fetch!(out => call!(cuCtxPopCurrent_v2(out))).map(|_: sys::CUcontext| ())
    }

    fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<usize> {
        let everywhere = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        let globally = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
        match kind {
            MemoryKind::Device => {
                fetch!(out => call!(cuMemAlloc_v2(out, bytes))).map(|address: u64| address as usize)
            }
            MemoryKind::Managed => fetch!(out => call!(cuMemAllocManaged(out, bytes, globally)))
                .map(|address: u64| address as usize),
            MemoryKind::Pinned | MemoryKind::Host => {
                fetch!(out => call!(cuMemHostAlloc(out, bytes, everywhere)))
                    .map(|address: *mut c_void| address as usize)
            }
        }
    }

    fn free(&self, address: usize, kind: MemoryKind) -> Result {
        match kind {
            MemoryKind::Device | MemoryKind::Managed => call!(cuMemFree_v2(address as u64)),
            MemoryKind::Pinned | MemoryKind::Host => call!(cuMemFreeHost(address as _)),
        }
    }

    fn current_index(&self) -> Result<usize> {
        let current = fetch!(out => call!(cuCtxGetDevice(out)))?;
        let count = self.count()?;
        Ok((0..count)
            .find(|&index| device(index).is_ok_and(|device| device == current))
            .unwrap_or(count))
    }

    fn free_memory(&self) -> Result<usize> {
        let mut total = 0;
        fetch!(out => call!(cuMemGetInfo_v2(out, &raw mut total)))
    }

    fn copy(&self, dst: usize, src: usize, bytes: usize, stream: Handle) -> Result {
        call!(cuMemcpyAsync(dst as u64, src as u64, bytes, stream as _))
    }

    fn clear(&self, address: usize, bytes: usize, stream: Handle) -> Result {
        call!(cuMemsetD8Async(address as u64, 0, bytes, stream as _))
    }

    fn create_stream(&self) -> Result<Handle> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        fetch!(out => call!(cuStreamCreate(out, flags)))
            .map(|stream: sys::CUstream| stream as Handle)
    }

    fn destroy_stream(&self, stream: Handle) -> Result {
        call!(cuStreamDestroy_v2(stream as _))
    }

    fn synchronize(&self, stream: Handle) -> Result {
        call!(cuStreamSynchronize(stream as _))
    }

    fn load_module(&self, image: &[u8]) -> Result<Handle> {
        fetch!(out => call!(cuModuleLoadData(out, image.as_ptr().cast())))
            .map(|module: sys::CUmodule| module as Handle)
    }

    fn unload_module(&self, module: Handle) -> Result {
        call!(cuModuleUnload(module as _))
    }

    fn function(&self, module: Handle, name: &CStr) -> Result<Handle> {
        fetch!(out => call!(cuModuleGetFunction(out, module as _, name.as_ptr())))
            .map(|function: sys::CUfunction| function as Handle)
    }

    fn launch(&self, function: Handle, blocks: u32, arguments: &[u64], stream: Handle) -> Result {
        let mut parameters = [arguments.as_ptr().cast_mut().cast::<c_void>()];
        call!(cuLaunchKernel(
            function as _,
            blocks,
            1,
            1,
            BLOCK as u32,
            1,
            1,
            0,
            stream as _,
            parameters.as_mut_ptr(),
            null_mut()
        ))
    }

    fn begin_capture(&self, stream: Handle) -> Result {
        call!(cuStreamBeginCapture_v2(
            stream as _,
            sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        ))
    }

    fn end_capture(&self, stream: Handle) -> Result<Handle> {
        let graph: sys::CUgraph = fetch!(out => call!(cuStreamEndCapture(stream as _, out)))?;
        let executable = fetch!(out => call!(cuGraphInstantiateWithFlags(out, graph, 0)));
        call!(cuGraphDestroy(graph))?;
        executable.map(|executable: sys::CUgraphExec| executable as Handle)
    }

    fn launch_graph(&self, graph: Handle, stream: Handle) -> Result {
        call!(cuGraphLaunch(graph as _, stream as _))
    }

    fn destroy_graph(&self, graph: Handle) -> Result {
        call!(cuGraphExecDestroy(graph as _))
    }
}
