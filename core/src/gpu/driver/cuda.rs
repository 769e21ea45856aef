//! The CUDA driver API, versions 12 and 13.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUdevice_attribute::*, CUevent, CUfunction, CUgraph, CUgraphExec,
    CUmodule, CUstream,
};
use libloading::Library;
use once_cell::sync::OnceCell;

use super::loader::{fetch, open, status_table};
use super::{Attribute, BLOCK, Driver, Handle, driver_error, terminated_text};
use crate::base::{ErrorKind, Result, ensure, error};
use crate::memory::MemoryKind;

const ADVICE: &str = "install NVIDIA's driver, version 525 or later";
const NOT_READY: u32 = 600;
/// Besides those shared with HIP: faults of NVLink, tensor memory, MPS and external devices.
const FATAL_CODES: [u32; 5] = [220, 226, 721, 810, 911];

status_table!(Cuda {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetAttribute(*mut c_int, sys::CUdevice_attribute, CUdevice);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDeviceGetUuid_v2(*mut sys::CUuuid, CUdevice);
    cuDeviceTotalMem_v2(*mut usize, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuStreamGetCtx(CUstream, *mut CUcontext);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuCtxGetDevice(*mut CUdevice);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemAlloc_v2(*mut u64, usize);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemAllocManaged(*mut u64, usize, c_uint);
    cuMemFree_v2(u64);
    cuMemFreeHost(*mut c_void);
    cuMemcpyAsync(u64, u64, usize, CUstream);
    cuMemsetD8Async(u64, u8, usize, CUstream);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamDestroy_v2(CUstream);
    cuStreamSynchronize(CUstream);
    cuStreamQuery(CUstream);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventRecord(CUevent, CUstream);
    cuEventSynchronize(CUevent);
    cuEventDestroy_v2(CUevent);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleUnload(CUmodule);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuLaunchKernelEx(*const sys::CUlaunchConfig, CUfunction, *mut *mut c_void, *mut *mut c_void);
    cuStreamBeginCapture_v2(CUstream, sys::CUstreamCaptureMode);
    cuStreamEndCapture(CUstream, *mut CUgraph);
    cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
    cuGraphDestroy(CUgraph);
    cuGraphLaunch(CUgraphExec, CUstream);
    cuGraphExecDestroy(CUgraphExec);
} unchecked {
    cuGetErrorName(u32, *mut *const c_char) -> u32;
});

macro_rules! call {
    ($cuda:ident.$function:ident($($argument:expr),*)) => {
        // SAFETY: the arguments are live places or handles of this driver.
        $cuda.check(stringify!($function), unsafe { ($cuda.$function)($($argument),*) })
    };
}

impl Cuda {
    fn get() -> Result<&'static Self> {
        static DRIVER: OnceCell<Cuda> = OnceCell::new();
        DRIVER.get_or_try_init(|| {
            // The name without a version may be the toolkit's stub, which is only for linking.
            let library = open(&["libcuda.so.1", "libcuda.so"].map(String::from))
                .ok_or_else(|| error!(Unavailable, "libcuda.so.1 was not found: {ADVICE}"))?;
            let cuda = Self::load(library)?;
            call!(cuda.cuInit(0))
                .map_err(|error| error.with_kind(ErrorKind::Unavailable).advising(ADVICE))?;
            let major = cuda.versions()?.0 / 1000;
            ensure!(major >= 12, Unavailable, "the driver is for CUDA {major}: {ADVICE}");
            Ok(cuda)
        })
    }

    fn check(&self, call: &str, code: u32) -> Result {
        if code == 0 {
            return Ok(());
        }
        let mut name = std::ptr::null();
        // SAFETY: it stores a static string, or NULL.
        unsafe { (self.cuGetErrorName)(code, &raw mut name) };
        let error = driver_error(call, code, name);
        Err(if FATAL_CODES.contains(&code) {
            error.with_kind(ErrorKind::DeviceLost)
        } else {
            error
        })
    }

    fn device(&self, index: usize) -> Result<CUdevice> {
        fetch!(out => call!(self.cuDeviceGet(out, index as c_int)))
    }
}

/// Whether all work on a stream of the current context is done.
pub fn is_idle(stream: Handle) -> Result<bool> {
    let cuda = Cuda::get()?;
    // SAFETY: the stream is one of this driver.
    match unsafe { (cuda.cuStreamQuery)(stream as _) } {
        NOT_READY => Ok(false),
        code => cuda.check("cuStreamQuery", code).map(|()| true),
    }
}

/// Later work on the stream starts only after the event.
pub fn delay_until(stream: Handle, event: Handle) -> Result {
    let cuda = Cuda::get()?;
    call!(cuda.cuStreamWaitEvent(stream as _, event as _, 0))
}

pub fn driver() -> Result<&'static dyn Driver> {
    Ok(Cuda::get()?)
}

/// Opens a library of the toolkit in the newest version that the driver supports. The name without a
/// version comes after those, because it may be a stub or belong to another toolkit. A version that
/// is too new is still opened in the end, so that the error can name it.
pub fn open_toolkit_library(stem: &str, advice: &str) -> Result<&'static Library> {
    let supported =
        driver().and_then(|driver| driver.versions()).map(|(version, _)| version / 1000);
    let is_for_12 = supported.is_ok_and(|major| major == 12);
    let suffixes = if is_for_12 { [".12", "", ".13"] } else { [".13", ".12", ""] };
    open(&suffixes.map(|suffix| format!("lib{stem}.so{suffix}")))
        .ok_or_else(|| error!(Unavailable, "lib{stem}.so was not found: {advice}"))
}

/// What a newer major version of the toolkit builds does not load. Compiling alone needs no driver.
pub fn require_driver_for(library: &str, major: u32) -> Result {
    ensure!(major >= 12, Unavailable, "{library} is for CUDA {major}: install {library} 12 or 13");
    let Ok((version, _)) = driver().and_then(|driver| driver.versions()) else { return Ok(()) };
    let supported = version / 1000;
    ensure!(
        major <= supported,
        Unavailable,
        "{library} is for CUDA {major}, but the driver is for CUDA {supported}: install a \
         newer driver, or {library} {supported}"
    );
    Ok(())
}

impl Driver for Cuda {
    /// The driver API is all the runtime that is used.
    fn versions(&self) -> Result<(u32, u32)> {
        fetch!(out => call!(self.cuDriverGetVersion(out)))
            .map(|version: c_int| (version as u32, version as u32))
    }

    fn count(&self) -> Result<usize> {
        fetch!(out => call!(self.cuDeviceGetCount(out))).map(|count: c_int| count as usize)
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
        let device = self.device(index)?;
        fetch!(out => call!(self.cuDeviceGetAttribute(out, attribute, device)))
            .map(|value: c_int| value as u32)
    }

    fn name(&self, index: usize) -> Result<String> {
        let (device, mut name) = (self.device(index)?, [0u8; 256]);
        call!(self.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, device))
            .map(|()| terminated_text(&name))
    }

    fn uuid(&self, index: usize) -> Result<[u8; 16]> {
        let (device, mut uuid) = (self.device(index)?, [0; 16]);
        call!(self.cuDeviceGetUuid_v2(uuid.as_mut_ptr().cast(), device)).map(|()| uuid)
    }

    fn total_memory(&self, index: usize) -> Result<usize> {
        let device = self.device(index)?;
        fetch!(out => call!(self.cuDeviceTotalMem_v2(out, device)))
    }

    fn retain_context(&self, index: usize) -> Result<Handle> {
        let device = self.device(index)?;
        fetch!(out => call!(self.cuDevicePrimaryCtxRetain(out, device)))
            .map(|context: CUcontext| context as Handle)
    }

    fn release_context(&self, index: usize) -> Result {
        let device = self.device(index)?;
        call!(self.cuDevicePrimaryCtxRelease_v2(device))
    }

    fn context_of_stream(&self, stream: Handle) -> Result<Handle> {
        fetch!(out => call!(self.cuStreamGetCtx(stream as _, out)))
            .map(|context: CUcontext| context as Handle)
    }

    fn enter(&self, context: Handle) -> Result<Handle> {
        call!(self.cuCtxPushCurrent_v2(context as _)).map(|()| 0)
    }

    fn leave(&self, _: Handle) -> Result {
        fetch!(out => call!(self.cuCtxPopCurrent_v2(out))).map(|_: CUcontext| ())
    }

    fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<usize> {
        let everywhere = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        let globally = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
        match kind {
            MemoryKind::Device => fetch!(out => call!(self.cuMemAlloc_v2(out, bytes)))
                .map(|address: u64| address as usize),
            MemoryKind::Managed => {
                fetch!(out => call!(self.cuMemAllocManaged(out, bytes, globally)))
                    .map(|address: u64| address as usize)
            }
            MemoryKind::Pinned | MemoryKind::Host => {
                fetch!(out => call!(self.cuMemHostAlloc(out, bytes, everywhere)))
                    .map(|address: *mut c_void| address as usize)
            }
        }
    }

    fn free(&self, address: usize, kind: MemoryKind) -> Result {
        match kind {
            MemoryKind::Device | MemoryKind::Managed => call!(self.cuMemFree_v2(address as u64)),
            MemoryKind::Pinned | MemoryKind::Host => call!(self.cuMemFreeHost(address as _)),
        }
    }

    fn current_index(&self) -> Result<usize> {
        let current = fetch!(out => call!(self.cuCtxGetDevice(out)))?;
        let count = self.count()?;
        Ok((0..count)
            .find(|&index| self.device(index).is_ok_and(|device| device == current))
            .unwrap_or(count))
    }

    fn free_memory(&self) -> Result<usize> {
        let mut total = 0;
        fetch!(out => call!(self.cuMemGetInfo_v2(out, &raw mut total)))
    }

    fn copy(&self, dst: usize, src: usize, bytes: usize, stream: Handle) -> Result {
        call!(self.cuMemcpyAsync(dst as u64, src as u64, bytes, stream as _))
    }

    fn clear(&self, address: usize, bytes: usize, stream: Handle) -> Result {
        call!(self.cuMemsetD8Async(address as u64, 0, bytes, stream as _))
    }

    fn create_stream(&self) -> Result<Handle> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        fetch!(out => call!(self.cuStreamCreate(out, flags)))
            .map(|stream: CUstream| stream as Handle)
    }

    fn destroy_stream(&self, stream: Handle) -> Result {
        call!(self.cuStreamDestroy_v2(stream as _))
    }

    fn synchronize(&self, stream: Handle) -> Result {
        call!(self.cuStreamSynchronize(stream as _))
    }

    fn create_event(&self) -> Result<Handle> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        fetch!(out => call!(self.cuEventCreate(out, flags))).map(|event: CUevent| event as Handle)
    }

    fn destroy_event(&self, event: Handle) -> Result {
        call!(self.cuEventDestroy_v2(event as _))
    }

    fn record_event(&self, event: Handle, stream: Handle) -> Result {
        call!(self.cuEventRecord(event as _, stream as _))
    }

    fn wait_for_event(&self, event: Handle) -> Result {
        call!(self.cuEventSynchronize(event as _))
    }

    fn load_module(&self, image: &[u8]) -> Result<Handle> {
        fetch!(out => call!(self.cuModuleLoadData(out, image.as_ptr().cast())))
            .map(|module: CUmodule| module as Handle)
    }

    fn unload_module(&self, module: Handle) -> Result {
        call!(self.cuModuleUnload(module as _))
    }

    fn function(&self, module: Handle, name: &CStr) -> Result<Handle> {
        fetch!(out => call!(self.cuModuleGetFunction(out, module as _, name.as_ptr())))
            .map(|function: CUfunction| function as Handle)
    }

    fn launch(
        &self,
        function: Handle,
        blocks: u32,
        arguments: &[u64],
        stream: Handle,
        overlaps: bool,
    ) -> Result {
        let mut overlapping = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        overlapping.value.programmaticStreamSerializationAllowed = 1;
        let configuration = sys::CUlaunchConfig {
            gridDimX: blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: BLOCK as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 0,
            hStream: stream as _,
            attrs: &raw mut overlapping,
            numAttrs: overlaps.into(),
        };
        let mut parameters = [arguments.as_ptr().cast_mut().cast::<c_void>()];
        call!(self.cuLaunchKernelEx(
            &raw const configuration,
            function as _,
            parameters.as_mut_ptr(),
            null_mut()
        ))
    }

    fn begin_capture(&self, stream: Handle) -> Result {
        call!(self.cuStreamBeginCapture_v2(
            stream as _,
            sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        ))
    }

    fn end_capture(&self, stream: Handle) -> Result<Handle> {
        let graph: CUgraph = fetch!(out => call!(self.cuStreamEndCapture(stream as _, out)))?;
        let executable = fetch!(out => call!(self.cuGraphInstantiateWithFlags(out, graph, 0)));
        call!(self.cuGraphDestroy(graph))?;
        executable.map(|executable: CUgraphExec| executable as Handle)
    }

    fn launch_graph(&self, graph: Handle, stream: Handle) -> Result {
        call!(self.cuGraphLaunch(graph as _, stream as _))
    }

    fn destroy_graph(&self, graph: Handle) -> Result {
        call!(self.cuGraphExecDestroy(graph as _))
    }
}
