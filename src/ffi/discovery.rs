//! Finding devices. Asking about a GPU loads its driver; opening "cpu" never does.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::*;
use super::device::open_device;
use super::guard::guard;
use super::{px_bool, px_device, px_device_kind, px_simd_level, px_status};
use crate::base::{Context, Dtype, Named, Result, error};
use crate::device::{Criterion, DeviceKind, Location, Properties, default_threads};
use crate::gpu::driver::add_folder;

/// The safety margin of px_device_has_free_memory: 256 MiB.
pub const PX_DEVICE_MEMORY_MARGIN: usize = 268435456;

/// How px_device_best ranks devices: a PX_BEST_ constant.
pub type px_device_criterion = u32;

pub const PX_BEST_COMPUTE: px_device_criterion = 0;
pub const PX_BEST_BANDWIDTH: px_device_criterion = 1;

/// The state of a back end on this machine.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_backend_properties {
    /// The caller sets this to the size of the struct.
    pub struct_size: usize,
    /// Whether this build of the library includes the back end.
    pub compiled: px_bool,
    /// Whether the back end's driver, compiler and BLAS library can be loaded.
    pub loads: px_bool,
    /// The driver's version in the vendor's encoding, such as 12040 for CUDA 12.4. It is 0 for back
    /// ends other than CUDA and HIP, and for a back end that does not load.
    pub driver_version: u32,
    /// The runtime's version, encoded like `driver_version`.
    pub runtime_version: u32,
    /// If the back end does not load, the reason and what to install.
    pub reason: [c_char; 512],
}

/// The description of a device.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_device_properties {
    /// The caller sets this to the size of the struct.
    pub struct_size: usize,
    pub kind: px_device_kind,
    pub index: u32,
    /// The name to pass to px_device_open, such as "cuda:0".
    pub id: [c_char; 24],
    pub name: [c_char; 256],
    /// The device's UUID: "GPU-" and 32 hexadecimal digits in five groups. It is empty except on
    /// CUDA and HIP.
    pub uuid: [c_char; 48],
    /// The total memory in bytes, or 0 if the system does not report it.
    pub total_memory: u64,
    /// The free memory in bytes, or 0 if the system does not report it.
    pub free_memory: u64,
    /// A bit mask with the bit `1 << dtype` set for each dtype that the device can store.
    /// px_op_supported tells which dtypes an op can compute on.
    pub dtypes: u64,
    /// The maximum number of threads in a GPU block, or 0 for the CPU.
    pub threads_per_block: u32,
    /// The major number of a CUDA or HIP GPU's compute capability, or 0 for other devices.
    pub compute_major: u32,
    /// The minor number of a CUDA or HIP GPU's compute capability, or 0 for other devices.
    pub compute_minor: u32,
    /// The number of CPU threads, or 0 for a GPU.
    pub threads: u32,
    /// The CPU's vector instruction set. For a GPU it is PX_SIMD_AUTO.
    pub simd: px_simd_level,
    pub reserved: u32,
}

growable!(px_backend_properties: 536, px_device_properties: 392);

/// Adds the folder `path` to the search path for the GPU vendors' libraries, such as NVRTC,
/// cuBLASLt, cuDNN and NCCL. The folders are tried in order, after the system loader's search. A
/// library that has already been found stays in use, so call this function before opening a GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_backend_add_library_folder(path: *const c_char) -> px_status {
    guard("px_backend_add_library_folder", || {
        // SAFETY: a terminated string, as documented.
        let folder = unsafe { file_path(path) }?;
        let folder = std::path::absolute(folder)
            .map_err(|cause| error!(Argument, "path is not a valid folder name: {cause}"))?;
        add_folder(folder);
        Ok(())
    })
}

/// Describes the back end `kind`. The call succeeds even if the back end does not load.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_backend_info(
    kind: px_device_kind,
    out: *mut px_backend_properties,
) -> px_status {
    guard("px_backend_info", || {
        // SAFETY: a struct with its size set, as documented.
        let (kind, out) =
            (decode::<DeviceKind>("kind", kind)?, unsafe { StructOut::new("out", out) }?);
        let versions = kind.versions();
        let (driver_version, runtime_version) =
            versions.as_ref().map_or((0, 0), |versions| *versions);
        out.write(px_backend_properties {
            struct_size: 0,
            compiled: kind.is_compiled().into(),
            loads: versions.is_ok().into(),
            driver_version,
            runtime_version,
            reason: c_array(&versions.err().map(|error| error.to_string()).unwrap_or_default()),
        });
        Ok(())
    })
}

/// Returns the number of devices of the back end `kind`, which is 0 if its driver does not load.
#[unsafe(no_mangle)]
pub extern "C" fn px_device_count(
    kind: px_device_kind,
    out: Option<&mut MaybeUninit<u32>>,
) -> px_status {
    guard("px_device_count", || {
        produce("out", out, || Ok(decode::<DeviceKind>("kind", kind)?.count() as u32))
    })
}

/// Describes device `index` of the back end `kind`, whether or not it is open. Querying a GPU's free
/// memory needs a context, which takes a moment to create.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_device_info(
    kind: px_device_kind,
    index: u32,
    out: *mut px_device_properties,
) -> px_status {
    let locate = || Ok(Location { kind: decode("kind", kind)?, index: index as usize });
    // SAFETY: a struct with its size set, as documented.
    guard("px_device_info", || unsafe { report(out, locate) })
}

/// Describes an open device, including the number of threads and the SIMD level that it uses. The
/// free memory includes memory that the device has cached for reuse.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_device_describe(
    device: *mut px_device,
    out: *mut px_device_properties,
) -> px_status {
    guard("px_device_describe", || {
        // SAFETY: a struct with its size set, as documented.
        let (device, out) = (open_device(device)?, unsafe { StructOut::new("out", out) }?);
        out.write(encode(device.location(), &device.properties()?, device.free_memory()?));
        Ok(())
    })
}

/// Returns whether px_device_open is expected to succeed for `name` with the default options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_device_is_available(
    name: *const c_char,
    out: Option<&mut MaybeUninit<px_bool>>,
) -> px_status {
    guard("px_device_is_available", || {
        // SAFETY: a string, as documented.
        let location = Location::parse(unsafe { text("name", name) }?)?;
        produce("out", out, || {
            let is_usable = location.is_none_or(|location| location.require_usable(true).is_ok());
            Ok((is_usable && default_threads().is_ok()).into())
        })
    })
}

/// Finds the device whose UUID equals `uuid_or_name`, or else the first device whose name contains
/// that text. The search is case-sensitive. Fails with PX_ERROR_NOT_FOUND if no device matches.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_device_find(
    uuid_or_name: *const c_char,
    out: *mut px_device_properties,
) -> px_status {
    // SAFETY: a string, and a struct with its size set, as documented.
    guard("px_device_find", || unsafe {
        report(out, || Location::find(text("uuid_or_name", uuid_or_name)?))
    })
}

/// Finds the available CUDA or HIP GPU with the highest peak f32 throughput or memory bandwidth,
/// according to `criterion`. Without such a GPU, the result is the CPU. The device name "auto" opens
/// the best device by compute.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_device_best(
    criterion: px_device_criterion,
    out: *mut px_device_properties,
) -> px_status {
    // SAFETY: a struct with its size set, as documented.
    guard("px_device_best", || unsafe {
        report(out, || Ok(Location::ranked(decode::<Criterion>("criterion", criterion)?, true)[0]))
    })
}

/// Returns whether the device currently has at least `bytes` plus PX_DEVICE_MEMORY_MARGIN bytes
/// free. The result is false if the system does not report its free memory.
#[unsafe(no_mangle)]
pub extern "C" fn px_device_has_free_memory(
    device: *mut px_device,
    bytes: usize,
    out: Option<&mut MaybeUninit<px_bool>>,
) -> px_status {
    guard("px_device_has_free_memory", || {
        produce("out", out, || {
            Ok((open_device(device)?.free_memory()?
                >= bytes.saturating_add(PX_DEVICE_MEMORY_MARGIN))
            .into())
        })
    })
}

/// Returns the name of a back end: "cpu", "cuda", "hip", "metal", "vulkan" or "unknown". The string
/// is static.
#[unsafe(no_mangle)]
pub extern "C" fn px_device_kind_name(kind: px_device_kind) -> *const c_char {
    [c"cpu", c"cuda", c"hip", c"metal", c"vulkan"]
        .get(kind as usize)
        .copied()
        .unwrap_or(c"unknown")
        .as_ptr()
}

/// Returns the back end for a `name` as px_device_kind_name spells it. The name is case-insensitive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_device_kind_parse(
    name: *const c_char,
    out: Option<&mut MaybeUninit<px_device_kind>>,
) -> px_status {
    guard("px_device_kind_parse", || {
        // SAFETY: a string, as documented.
        let name = unsafe { text("name", name) }?;
        let kind = DeviceKind::parse(name).ok_or_else(|| {
            error!(Argument, "name is {name:?}, expected cpu, cuda, hip, metal or vulkan")
        });
        produce("out", out, || Ok(kind? as px_device_kind))
    })
}

unsafe fn report(
    out: *mut px_device_properties,
    locate: impl FnOnce() -> Result<Location>,
) -> Result {
    // SAFETY: the caller passes a struct with its size set.
    let (out, location) = (unsafe { StructOut::new("out", out) }?, locate()?);
    // A device that refuses a context has nothing free for this process.
    out.write(encode(
        location,
        &location.properties().within(location)?,
        location.free_memory().unwrap_or(0),
    ));
    Ok(())
}

fn encode(location: Location, properties: &Properties, free_memory: usize) -> px_device_properties {
    px_device_properties {
        struct_size: 0,
        kind: location.kind as px_device_kind,
        index: location.index as u32,
        id: c_array(&location.to_string()),
        name: c_array(&properties.name),
        uuid: c_array(&properties.uuid),
        total_memory: properties.total_memory as u64,
        free_memory: free_memory as u64,
        dtypes: (1 << Dtype::ALL.len()) - 1,
        threads_per_block: properties.threads_per_block,
        compute_major: properties.capability.0,
        compute_minor: properties.capability.1,
        threads: properties.threads as u32,
        simd: properties.simd.map_or(0, |level| level as px_simd_level + 1),
        reserved: 0,
    }
}

/// Cut to fit, and always terminated.
fn c_array<const N: usize>(text: &str) -> [c_char; N] {
    let bytes = &text.as_bytes()[..text.floor_char_boundary(N - 1)];
    let mut array = [0; N];
    array[..bytes.len()].copy_from_slice(bytemuck::cast_slice(bytes));
    array
}
