//! The structs of DLPack 1.1, and what their codes mean to this library.

use std::ffi::c_void;

use crate::base::{Dtype, Named, Result, ensure, error};
use crate::device::{DeviceKind, Location};
use crate::memory::MemoryKind;

/// 1.1 is the first with a code for f8e4m3.
pub const VERSION: [u32; 2] = [1, 1];
pub const READ_ONLY: u64 = 1;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct DLManagedTensorVersioned {
    pub version: [u32; 2],
    pub context: *mut c_void,
    /// Takes the address of this struct.
    pub deleter: Option<unsafe extern "C" fn(*mut c_void)>,
    pub flags: u64,
    pub data: *mut c_void,
    pub place: Place,
    pub rank: i32,
    pub element: Element,
    pub shape: *const i64,
    pub strides: *const i64,
    pub byte_offset: u64,
}

const _: () = assert!(size_of::<DLManagedTensorVersioned>() == 80);

#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
pub struct Element {
    code: u8,
    bits: u8,
    lanes: u16,
}

impl Element {
    pub fn of(dtype: Dtype) -> Self {
        let code = match dtype {
            Dtype::I8 | Dtype::I32 | Dtype::I64 => 0,
            Dtype::U8 | Dtype::U64 => 1,
            Dtype::F16 | Dtype::F32 | Dtype::F64 => 2,
            Dtype::Bf16 => 4,
            Dtype::Bool => 6,
            Dtype::F8E4m3 => 10,
        };
        Self { code, bits: 8 * dtype.size() as u8, lanes: 1 }
    }

    pub fn dtype(self) -> Result<Dtype> {
        let Self { code, bits, lanes } = self;
        Dtype::ALL.iter().copied().find(|&dtype| Self::of(dtype) == self).ok_or_else(|| {
            error!(Dtype, "no dtype has DLPack's type code {code}, {bits} bits and {lanes} lanes")
        })
    }
}

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_PINNED: i32 = 3;
const ROCM: i32 = 10;
const ROCM_PINNED: i32 = 11;
const CUDA_MANAGED: i32 = 13;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Place {
    device_type: i32,
    index: i32,
}

impl Place {
    pub fn of(location: Location, kind: MemoryKind) -> Result<Self> {
        let (device_type, index) = match (location.kind, kind) {
            (DeviceKind::Cuda, MemoryKind::Device) => (CUDA, location.index),
            (DeviceKind::Cuda, MemoryKind::Pinned) => (CUDA_PINNED, 0),
            (DeviceKind::Cuda, MemoryKind::Managed) => (CUDA_MANAGED, 0),
            // DLPack has no code for AMD's managed memory.
            (DeviceKind::Hip, MemoryKind::Device | MemoryKind::Managed) => (ROCM, location.index),
            (DeviceKind::Hip, MemoryKind::Pinned) => (ROCM_PINNED, 0),
            (DeviceKind::Cpu, _) => (CPU, 0),
            _ => return Err(error!(Unsupported, "the memory of {location} cannot be shared")),
        };
        Ok(Self { device_type, index: index as i32 })
    }

    /// What memory in this place is to a device.
    pub fn kind_on(self, location: Location) -> Result<MemoryKind> {
        let Self { device_type, index } = self;
        let (vendor, kind) = match device_type {
            CPU => return Ok(MemoryKind::Host),
            CUDA => (DeviceKind::Cuda, MemoryKind::Device),
            CUDA_PINNED => (DeviceKind::Cuda, MemoryKind::Pinned),
            CUDA_MANAGED => (DeviceKind::Cuda, MemoryKind::Managed),
            ROCM => (DeviceKind::Hip, MemoryKind::Device),
            ROCM_PINNED => (DeviceKind::Hip, MemoryKind::Pinned),
            _ => {
                return Err(error!(
                    Unsupported,
                    "DLPack's device type {device_type} is not supported"
                ));
            }
        };
        if kind != MemoryKind::Device {
            return Ok(if vendor == location.kind { kind } else { MemoryKind::Host });
        }
        ensure!(
            vendor == location.kind && index as usize == location.index,
            WrongDevice,
            "the memory is on {vendor}:{index}, but the device is {location}"
        );
        Ok(kind)
    }
}
