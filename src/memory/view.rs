use std::ops::{Deref, Range};
use std::sync::Arc;

use super::{DeviceId, Region};
use crate::base::{Dims, Dtype, Layout, Result, ensure, error};

/// Aligned elements that lie inside a region. A view does not keep its region alive: the call or
/// plan that runs an op on it does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct View {
    address: usize,
    layout: Layout,
    dtype: Dtype,
    device: DeviceId,
    writable: bool,
}

impl View {
    #[inline]
    pub fn new(region: &Region, offset: usize, dtype: Dtype, layout: Layout) -> Result<Self> {
        let (size, available) = (dtype.size(), region.bytes());
        layout.shape.bytes(size)?;
        let end = layout.span().and_then(|span| span.checked_mul(size)?.checked_add(offset));
        let end = end.ok_or_else(|| {
            let strides = layout.strides;
            error!(Bounds, "the offset {offset} and strides {strides} overflow the address space")
        })?;
        ensure!(
            end <= available,
            Bounds,
            "the view of shape {} ends at byte {end}, out of the bounds of a buffer of {available}",
            layout.shape
        );
        let address = region.address() + offset;
        ensure!(
            address & (size - 1) == 0,
            Argument,
            "the address at offset {offset} is not aligned to the {size} bytes of {dtype}"
        );
        Ok(Self { address, layout, dtype, device: region.device(), writable: true })
    }

    #[inline]
    pub fn address(&self) -> usize {
        self.address
    }

    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    #[inline]
    pub fn shape(&self) -> &Dims {
        &self.layout.shape
    }

    #[inline]
    pub fn strides(&self) -> &Dims {
        &self.layout.strides
    }

    #[inline]
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    #[inline]
    pub fn device(&self) -> DeviceId {
        self.device
    }

    #[inline]
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.shape().len()
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.shape().count()
    }

    /// The size of the elements, without the gaps between them.
    pub fn bytes(&self) -> usize {
        self.count() * self.dtype.size()
    }

    /// From the first element to the end of the last.
    #[inline]
    pub fn addresses(&self) -> Range<usize> {
        self.address..self.address + self.layout.span().unwrap_or(0) * self.dtype.size()
    }

    pub fn read_only(self) -> Self {
        Self { writable: false, ..self }
    }

    /// Host memory as an operand of another CPU device, which reaches it just as well.
    pub fn lent_to(&self, device: DeviceId) -> Self {
        Self { device, ..*self }
    }

    pub fn stretched(&self, shape: &Dims) -> Self {
        Self { layout: self.layout.stretched(shape), ..*self }
    }

    pub fn swapped(&self, first: usize, second: usize) -> Self {
        Self { layout: self.layout.swapped(first, second), ..*self }
    }

    /// With the last two axes exchanged.
    pub fn transposed(&self) -> Self {
        self.swapped(self.rank() - 2, self.rank() - 1)
    }

    pub fn as_rows(&self) -> Option<Self> {
        self.layout.as_rows().map(|layout| Self { layout, ..*self })
    }

    /// A range of the first axis.
    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.shape()[0]);
        let mut slice = *self;
        slice.layout.shape[0] = range.len();
        if slice.count() > 0 {
            slice.address += range.start * self.strides()[0] * self.dtype.size();
        }
        slice
    }

    /// One position of the first axis, which is dropped.
    pub fn at(&self, index: usize) -> Self {
        Self { layout: self.layout.without(0), ..self.slice(index..index + 1) }
    }

    /// Another shape for a packed view.
    pub fn reshaped(&self, shape: Dims) -> Self {
        assert!(self.layout.is_packed() && shape.count() == self.count());
        Self { layout: Layout::packed(shape), ..*self }
    }
}

/// A view that keeps its region alive.
#[derive(Clone)]
pub struct Tensor {
    region: Arc<Region>,
    view: View,
}

impl Tensor {
    #[inline]
    pub fn new(region: Arc<Region>, view: View) -> Self {
        assert!(view.address.wrapping_sub(region.address()) <= region.bytes());
        Self { region, view }
    }

    pub fn packed(region: Arc<Region>, offset: usize, dtype: Dtype, shape: Dims) -> Result<Self> {
        let view = View::new(&region, offset, dtype, Layout::packed(shape))?;
        Ok(Self { region, view })
    }

    /// Another view of the same region.
    pub fn map(&self, derive: impl FnOnce(&View) -> View) -> Self {
        Self::new(Arc::clone(&self.region), derive(&self.view))
    }

    pub fn region(&self) -> &Arc<Region> {
        &self.region
    }

    #[inline]
    pub fn view(&self) -> View {
        self.view
    }
}

impl Deref for Tensor {
    type Target = View;

    #[inline]
    fn deref(&self) -> &View {
        &self.view
    }
}
