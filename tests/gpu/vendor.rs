//! What differs between the two back ends.

use std::ffi::CString;

use crate::prelude::*;

#[derive(PartialEq)]
pub struct Vendor {
    pub kind: px_device_kind,
    pub prefix: &'static str,
    /// As in the names of its cards.
    pub maker: &'static str,
    pub driver: &'static str,
    pub compiler: &'static str,
    pub blas: &'static str,
}

pub const CUDA: Vendor = Vendor {
    kind: PX_DEVICE_CUDA,
    prefix: "cuda",
    maker: "NVIDIA",
    driver: "libcuda.so",
    compiler: "libnvrtc.so",
    blas: "libcublasLt.so",
};

pub const HIP: Vendor = Vendor {
    kind: PX_DEVICE_HIP,
    prefix: "hip",
    maker: "AMD",
    driver: "libamdhip64.so",
    compiler: "libhiprtc.so",
    blas: "libhipblas.so",
};

impl Vendor {
    pub fn libraries(&self) -> [&'static str; 3] {
        [self.driver, self.compiler, self.blas]
    }

    pub fn rival(&self) -> &'static Self {
        if *self == CUDA { &HIP } else { &CUDA }
    }

    pub fn id(&self, index: i32) -> CString {
        CString::new(format!("{}:{index}", self.prefix)).unwrap()
    }

    pub fn open(&self, index: i32) -> Device {
        Device::with(&self.id(index), &default_options())
    }
}
