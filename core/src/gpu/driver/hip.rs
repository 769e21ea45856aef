//! The HIP runtime of ROCm 5.7 and later. It is asked for attributes where it has them, because the
//! layout of `hipDeviceProp_t` differs between versions.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;

use once_cell::sync::OnceCell;

use super::loader::{fetch, function_table, open_rocm, symbol};
use super::{Attribute, BLOCK, Driver, Handle, driver_error, terminated_text};
use crate::base::{ErrorKind, Result, ensure};
use crate::memory::MemoryKind;

const ADVICE: &str = "install AMD's driver and the HIP runtime of ROCm 5.7 or later";

const MEMCPY_DEFAULT: c_int = 4;
const HOST_MALLOC_PORTABLE_MAPPED: c_uint = 3;
const MEM_ATTACH_GLOBAL: c_uint = 1;
const STREAM_NON_BLOCKING: c_uint = 1;
const EVENT_DISABLE_TIMING: c_uint = 2;
const CAPTURE_THREAD_LOCAL: c_int = 1;
/// The markers in a launch's list of extras: the arguments, their size, and the end.
const LAUNCH_MARKERS: [usize; 3] = [1, 2, 3];

/// With the `hip-sys` feature the table holds the linked functions, and building it checks the
/// number and the sizes of each one's arguments against that crate's bindings.
macro_rules! hip_table {
    ($($name:ident($($argument:ty),*) -> $result:ty;)+) => {
        function_table!(Hip { $($name($($argument),*) -> $result;)+ });

        #[cfg(feature = "hip-sys")]
        fn table() -> Result<Hip> {
            Ok(Hip { $($name: linked::convert(hip_sys::hiprt::$name as unsafe extern "C" fn($(hip_table!(@ $argument)),*) -> _)),+ })
        }

        #[cfg(not(feature = "hip-sys"))]
        fn table() -> Result<Hip> {
            Hip::load(library()?)
        }
    };
    (@ $argument:ty) => { _ };
}

hip_table! {
    hipInit(c_uint) -> c_int;
    hipGetErrorName(c_int) -> *const c_char;
    hipGetLastError() -> c_int;
    hipDriverGetVersion(*mut c_int) -> c_int;
    hipRuntimeGetVersion(*mut c_int) -> c_int;
    hipGetDeviceCount(*mut c_int) -> c_int;
    hipDeviceGetAttribute(*mut c_int, c_int, c_int) -> c_int;
    hipDeviceGetName(*mut u8, c_int, c_int) -> c_int;
    hipDeviceGetUuid(*mut [u8; 16], c_int) -> c_int;
    hipDeviceTotalMem(*mut usize, c_int) -> c_int;
    hipGetStreamDeviceId(Handle) -> c_int;
    hipGetDevice(*mut c_int) -> c_int;
    hipSetDevice(c_int) -> c_int;
    hipMemGetInfo(*mut usize, *mut usize) -> c_int;
    hipMalloc(*mut usize, usize) -> c_int;
    hipHostMalloc(*mut usize, usize, c_uint) -> c_int;
    hipMallocManaged(*mut usize, usize, c_uint) -> c_int;
    hipFree(usize) -> c_int;
    hipHostFree(usize) -> c_int;
    hipMemcpyAsync(usize, usize, usize, c_int, Handle) -> c_int;
    hipMemsetAsync(usize, c_int, usize, Handle) -> c_int;
    hipStreamCreateWithFlags(*mut Handle, c_uint) -> c_int;
    hipStreamDestroy(Handle) -> c_int;
    hipStreamSynchronize(Handle) -> c_int;
    hipEventCreateWithFlags(*mut Handle, c_uint) -> c_int;
    hipEventDestroy(Handle) -> c_int;
    hipEventRecord(Handle, Handle) -> c_int;
    hipEventSynchronize(Handle) -> c_int;
    hipModuleLoadData(*mut Handle, *const u8) -> c_int;
    hipModuleUnload(Handle) -> c_int;
    hipModuleGetFunction(*mut Handle, Handle, *const c_char) -> c_int;
    hipModuleLaunchKernel(Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut c_void, *mut usize) -> c_int;
    hipStreamBeginCapture(Handle, c_int) -> c_int;
    hipStreamEndCapture(Handle, *mut Handle) -> c_int;
    hipGraphInstantiate(*mut Handle, Handle, *mut Handle, *mut c_char, usize) -> c_int;
    hipGraphDestroy(Handle) -> c_int;
    hipGraphLaunch(Handle, Handle) -> c_int;
    hipGraphExecDestroy(Handle) -> c_int;
}

#[cfg(feature = "hip-sys")]
mod linked {
    pub trait Function: Copy {
        /// Of the result and of each argument.
        const SIZES: &[usize];
    }

    impl<R> Function for unsafe extern "C" fn() -> R {
        const SIZES: &[usize] = &[size_of::<R>()];
    }

    macro_rules! functions {
        ($($first:ident $($rest:ident)*)?) => {
            $(
                impl<R, $first, $($rest),*> Function for unsafe extern "C" fn($first, $($rest),*) -> R {
                    const SIZES: &[usize] = &[size_of::<R>(), size_of::<$first>(), $(size_of::<$rest>()),*];
                }
                functions!($($rest)*);
            )?
        };
    }
    functions!(A B C D E F G H I J K);

    pub fn convert<Theirs: Function, Ours: Function>(function: Theirs) -> Ours {
        const {
            let mut index = 0;
            while index < Ours::SIZES.len() {
                assert!(
                    Ours::SIZES[index] == Theirs::SIZES[index],
                    "the table differs from hip-sys"
                );
                index += 1;
            }
        }
        // SAFETY: both take integers and pointers of the same sizes, which are passed alike.
        unsafe { std::mem::transmute_copy(&function) }
    }
}

macro_rules! call {
    ($hip:ident.$function:ident($($argument:expr),*)) => {
        // SAFETY: the arguments are live places or handles of this runtime.
        $hip.check(stringify!($function), unsafe { ($hip.$function)($($argument),*) })
    };
}

fn library() -> Result<&'static libloading::Library> {
    static LIBRARY: OnceCell<&libloading::Library> = OnceCell::new();
    LIBRARY.get_or_try_init(|| open_rocm("amdhip64", &[7, 6, 5], ADVICE)).copied()
}

/// Such as `gfx90a:sramecc+:xnack-`. Each layout of the properties has a function of its own.
pub fn current_architecture() -> Result<String> {
    type Describe = unsafe extern "C" fn(*mut u64, c_int) -> c_int;
    let (hip, library) = (runtime()?, library()?);
    let (describe, name_offset): (Describe, usize) =
        match symbol(library, "hipGetDevicePropertiesR0600") {
            Ok(describe) => (describe, 1160),
            Err(_) => (symbol(library, "hipGetDeviceProperties")?, 396),
        };
    let (index, mut properties) = (hip.current_index()?, [0; 256]);
    // SAFETY: the larger layout has 1472 bytes.
    hip.check("hipGetDeviceProperties", unsafe {
        describe(properties.as_mut_ptr(), index as c_int)
    })?;
    Ok(terminated_text(&bytemuck::cast_slice(&properties)[name_offset..]))
}

pub fn driver() -> Result<&'static dyn Driver> {
    Ok(runtime()?)
}

fn runtime() -> Result<&'static Hip> {
    static DRIVER: OnceCell<Hip> = OnceCell::new();
    let load = || {
        let hip = table()?;
        call!(hip.hipInit(0))
            .and_then(|()| hip.count())
            .map_err(|error| error.with_kind(ErrorKind::Unavailable).advising(ADVICE))?;
        // Early versions of rocBLAS cannot be captured.
        let (_, version) = hip.versions()?;
        ensure!(
            version >= 50_700_000,
            Unavailable,
            "the HIP runtime has version {version}: {ADVICE}"
        );
        Ok(hip)
    };
    DRIVER.get_or_try_init(load)
}

impl Hip {
    fn check(&self, call: &str, code: c_int) -> Result {
        if code == 0 {
            return Ok(());
        }
        // From ROCm 7 on the thread keeps an error until it is read, and the host would take it
        // for its own.
        // SAFETY: it has no arguments.
        unsafe { (self.hipGetLastError)() };
        // SAFETY: it takes any code.
        Err(driver_error(call, code as u32, unsafe { (self.hipGetErrorName)(code) }))
    }
}

/// HIP has one context for each device, so a device's index stands for it.
impl Driver for Hip {
    fn versions(&self) -> Result<(u32, u32)> {
        let driver: c_int = fetch!(out => call!(self.hipDriverGetVersion(out)))?;
        fetch!(out => call!(self.hipRuntimeGetVersion(out)))
            .map(|runtime: c_int| (driver as u32, runtime as u32))
    }

    fn count(&self) -> Result<usize> {
        fetch!(out => call!(self.hipGetDeviceCount(out))).map(|count: c_int| count as usize)
    }

    fn attribute(&self, index: usize, attribute: Attribute) -> Result<u32> {
        let attribute = match attribute {
            Attribute::ClockKhz => 5,
            Attribute::ComputeMode => 6,
            Attribute::Major => 23,
            Attribute::ThreadsPerBlock => 56,
            Attribute::MemoryBusBits => 59,
            Attribute::MemoryClockKhz => 60,
            Attribute::Minor => 61,
            Attribute::Multiprocessors => 63,
            Attribute::WarpWidth => 87,
        };
        fetch!(out => call!(self.hipDeviceGetAttribute(out, attribute, index as c_int)))
            .map(|value: c_int| value as u32)
    }

    fn name(&self, index: usize) -> Result<String> {
        let mut name = [0; 256];
        call!(self.hipDeviceGetName(name.as_mut_ptr(), name.len() as c_int, index as c_int))
            .map(|()| terminated_text(&name))
    }

    fn uuid(&self, index: usize) -> Result<[u8; 16]> {
        fetch!(out => call!(self.hipDeviceGetUuid(out, index as c_int)))
    }

    fn total_memory(&self, index: usize) -> Result<usize> {
        fetch!(out => call!(self.hipDeviceTotalMem(out, index as c_int)))
    }

    fn retain_context(&self, index: usize) -> Result<Handle> {
        Ok(index)
    }

    fn release_context(&self, _: usize) -> Result {
        Ok(())
    }

    fn context_of_stream(&self, stream: Handle) -> Result<Handle> {
        // SAFETY: the host vouches for its stream.
        let index = unsafe { (self.hipGetStreamDeviceId)(stream) };
        ensure!(index >= 0, Backend, "hipGetStreamDeviceId does not know the stream");
        Ok(index as Handle)
    }

    fn enter(&self, context: Handle) -> Result<Handle> {
        let previous = self.current_index()?;
        call!(self.hipSetDevice(context as c_int)).map(|()| previous)
    }

    fn leave(&self, previous: Handle) -> Result {
        call!(self.hipSetDevice(previous as c_int))
    }

    fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<usize> {
        fetch!(out => match kind {
            MemoryKind::Device => call!(self.hipMalloc(out, bytes)),
            MemoryKind::Managed => call!(self.hipMallocManaged(out, bytes, MEM_ATTACH_GLOBAL)),
            MemoryKind::Pinned | MemoryKind::Host => call!(self.hipHostMalloc(out, bytes, HOST_MALLOC_PORTABLE_MAPPED)),
        })
    }

    fn free(&self, address: usize, kind: MemoryKind) -> Result {
        match kind {
            MemoryKind::Device | MemoryKind::Managed => call!(self.hipFree(address)),
            MemoryKind::Pinned | MemoryKind::Host => call!(self.hipHostFree(address)),
        }
    }

    fn current_index(&self) -> Result<usize> {
        fetch!(out => call!(self.hipGetDevice(out))).map(|index: c_int| index as usize)
    }

    fn free_memory(&self) -> Result<usize> {
        let mut total = 0;
        fetch!(out => call!(self.hipMemGetInfo(out, &raw mut total)))
    }

    fn copy(&self, dst: usize, src: usize, bytes: usize, stream: Handle) -> Result {
        call!(self.hipMemcpyAsync(dst, src, bytes, MEMCPY_DEFAULT, stream))
    }

    fn clear(&self, address: usize, bytes: usize, stream: Handle) -> Result {
        call!(self.hipMemsetAsync(address, 0, bytes, stream))
    }

    fn create_stream(&self) -> Result<Handle> {
        fetch!(out => call!(self.hipStreamCreateWithFlags(out, STREAM_NON_BLOCKING)))
    }

    fn destroy_stream(&self, stream: Handle) -> Result {
        call!(self.hipStreamDestroy(stream))
    }

    fn synchronize(&self, stream: Handle) -> Result {
        call!(self.hipStreamSynchronize(stream))
    }

    fn create_event(&self) -> Result<Handle> {
        fetch!(out => call!(self.hipEventCreateWithFlags(out, EVENT_DISABLE_TIMING)))
    }

    fn destroy_event(&self, event: Handle) -> Result {
        call!(self.hipEventDestroy(event))
    }

    fn record_event(&self, event: Handle, stream: Handle) -> Result {
        call!(self.hipEventRecord(event, stream))
    }

    fn wait_for_event(&self, event: Handle) -> Result {
        call!(self.hipEventSynchronize(event))
    }

    fn load_module(&self, image: &[u8]) -> Result<Handle> {
        fetch!(out => call!(self.hipModuleLoadData(out, image.as_ptr())))
    }

    fn unload_module(&self, module: Handle) -> Result {
        call!(self.hipModuleUnload(module))
    }

    fn function(&self, module: Handle, name: &CStr) -> Result<Handle> {
        fetch!(out => call!(self.hipModuleGetFunction(out, module, name.as_ptr())))
    }

    /// The header of ROCm 5 says that the list of parameters is not implemented, so they go as extras.
    fn launch(
        &self,
        function: Handle,
        blocks: u32,
        arguments: &[u64],
        stream: Handle,
        _overlaps: bool,
    ) -> Result {
        let ([buffer, size, end], mut bytes) = (LAUNCH_MARKERS, size_of_val(arguments));
        let mut extras =
            [buffer, arguments.as_ptr() as usize, size, (&raw mut bytes) as usize, end];
        call!(self.hipModuleLaunchKernel(
            function,
            blocks,
            1,
            1,
            BLOCK as u32,
            1,
            1,
            0,
            stream,
            null_mut(),
            extras.as_mut_ptr()
        ))
    }

    fn begin_capture(&self, stream: Handle) -> Result {
        call!(self.hipStreamBeginCapture(stream, CAPTURE_THREAD_LOCAL))
    }

    fn end_capture(&self, stream: Handle) -> Result<Handle> {
        let graph = fetch!(out => call!(self.hipStreamEndCapture(stream, out)))?;
        let executable =
            fetch!(out => call!(self.hipGraphInstantiate(out, graph, null_mut(), null_mut(), 0)));
        call!(self.hipGraphDestroy(graph)).and(executable)
    }

    fn launch_graph(&self, graph: Handle, stream: Handle) -> Result {
        call!(self.hipGraphLaunch(graph, stream))
    }

    fn destroy_graph(&self, graph: Handle) -> Result {
        call!(self.hipGraphExecDestroy(graph))
    }
}
