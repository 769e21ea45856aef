//! Lays out several packed tensors in one block of scratch memory.

use super::{ALIGNMENT, Region, View};
use crate::base::{Dims, Dtype, Layout, Result};

pub struct Partition<const N: usize> {
    /// The dtype, shape and byte offset of each tensor.
    parts: [(Dtype, Dims, usize); N],
    /// The size of the block, which saturates where it would overflow.
    pub bytes: usize,
}

impl<const N: usize> Partition<N> {
    /// Every tensor is aligned as a new allocation would be.
    pub fn new(wanted: [(Dtype, Dims); N]) -> Result<Self> {
        let (mut parts, mut bytes) = (wanted.map(|(dtype, shape)| (dtype, shape, 0)), 0usize);
        for (dtype, shape, offset) in &mut parts {
            *offset = bytes;
            bytes = bytes.saturating_add(shape.bytes(dtype.size())?.next_multiple_of(ALIGNMENT));
        }
        Ok(Self { parts, bytes: bytes.max(ALIGNMENT) })
    }

    pub fn views(&self, block: &Region) -> Result<[View; N]> {
        let mut views = [View::NOWHERE; N];
        for (view, &(dtype, shape, offset)) in views.iter_mut().zip(&self.parts) {
            *view = View::new(block, offset, dtype, Layout::packed(shape))?;
        }
        Ok(views)
    }
}
