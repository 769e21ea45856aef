//! `Matrix` of `kernels/matrix.cuh`.

use bytemuck::{Pod, Zeroable};

use super::arguments::{WIDEST_ACCESS, access};
use super::constants::Collector;
use crate::memory::View;

/// All zeros if it is absent.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Matrix {
    address: usize,
    pitch_bytes: usize,
    stride: usize,
    pub dtype: u32,
    pub access: u32,
}

impl Matrix {
    /// A vector is one row.
    pub fn new(view: &View) -> Self {
        let (address, stride) = (view.address(), view.strides().width());
        let has_rows = view.rank() > 1 && view.shape()[0] > 1;
        let pitch_bytes = if has_rows { view.strides()[0] * view.dtype().size() } else { 0 };
        let is_aligned = stride == 1 && (address | pitch_bytes).is_multiple_of(WIDEST_ACCESS);
        let access = if is_aligned { access::ALIGNED } else { access::STRIDED };
        Self { address, pitch_bytes, stride, dtype: view.dtype() as u32, access }
    }

    pub fn of(view: Option<&View>) -> Self {
        view.map_or_else(Self::default, Self::new)
    }

    /// All but the address.
    pub fn form(&self) -> (usize, usize, u32, u32) {
        (self.pitch_bytes, self.stride, self.dtype, self.access)
    }

    pub fn name_constants(&self, constants: &mut Collector) {
        constants.word(&self.dtype);
        constants.uses_dtype(self.dtype);
    }
}
