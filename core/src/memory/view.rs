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
    /// These three follow from the layout, and every check of an op asks for them.
    count: usize,
    span_bytes: usize,
    packed: bool,
    dtype: Dtype,
    device: DeviceId,
    writable: bool,
}

impl View {
    pub fn new(region: &Region, offset: usize, dtype: Dtype, layout: Layout) -> Result<Self> {
        let mut view = Self::NOWHERE;
        view.point(region, offset, dtype, true, |own| {
            *own = layout;
            Ok(true)
        })?;
        Ok(view)
    }

    /// On no device, so that no op accepts it.
    pub const NOWHERE: Self = Self::nowhere();

    /// Made in place, where copying the constant would be a call.
    #[inline(always)]
    pub const fn nowhere() -> Self {
        Self {
            address: 0,
            layout: Layout { shape: Dims::SCALAR, strides: Dims::SCALAR },
            count: 1,
            span_bytes: 0,
            packed: true,
            dtype: Dtype::U8,
            device: DeviceId::NONE,
            writable: false,
        }
    }

    /// [`Self::new`] in place. `lay_out` sets the shape, and says whether it set strides too; if not,
    /// the view is packed.
    #[inline(always)]
    pub fn point(
        &mut self,
        region: &Region,
        offset: usize,
        dtype: Dtype,
        writable: bool,
        lay_out: impl FnOnce(&mut Layout) -> Result<bool>,
    ) -> Result {
        self.device = DeviceId::NONE;
        let strided = lay_out(&mut self.layout)?;
        if !strided {
            self.layout.pack();
        }
        let (layout, size, available) = (&self.layout, dtype.size(), region.bytes());
        let (bytes, packed) = (layout.shape.bytes(size)?, !strided || layout.is_packed());
        let span_bytes = if packed {
            Some(bytes)
        } else {
            layout.span().and_then(|span| span.checked_mul(size))
        };
        let Some(end) = span_bytes.and_then(|bytes| bytes.checked_add(offset)) else {
            return Err(error!(
                Bounds,
                "the offset {offset} and strides {} overflow the address space", layout.strides
            ));
        };
        ensure!(
            end <= available,
            Bounds,
            "the view of shape {} ends at byte {end}, out of bounds for a buffer of {available} bytes",
            layout.shape
        );
        let address = region.address() + offset;
        ensure!(
            address & (size - 1) == 0,
            Argument,
            "the address at offset {offset} is not aligned to the {size} bytes of {dtype}"
        );
        (self.count, self.span_bytes, self.packed) =
            (bytes >> size.trailing_zeros(), end - offset, packed);
        (self.address, self.dtype, self.device, self.writable) =
            (address, dtype, region.device(), writable);
        Ok(())
    }

    /// [`Self::point`] in one pass, for a packed tensor that is not empty. Says whether it was one,
    /// and valid; if not, the view stays on no device.
    #[inline(always)]
    pub fn point_packed(
        &mut self,
        region: &Region,
        offset: usize,
        dtype: Dtype,
        writable: bool,
        shape: &[i64],
    ) -> bool {
        let (layout, size, mut count) = (&mut self.layout, dtype.size(), 1usize);
        layout.shape.set_rank(shape.len());
        layout.strides.set_rank(shape.len());
        for (axis, &extent) in shape.iter().enumerate().rev() {
            let Some(next) = count.checked_mul(extent as usize).filter(|_| extent > 0) else {
                return false;
            };
            (layout.shape[axis], layout.strides[axis], count) = (extent as usize, count, next);
        }
        let (bytes, address) = (count.saturating_mul(size), region.address().wrapping_add(offset));
        if bytes.saturating_add(offset) > region.bytes().min(isize::MAX as usize)
            || address & (size - 1) != 0
        {
            return false;
        }
        (self.count, self.span_bytes, self.packed) = (count, bytes, true);
        (self.address, self.dtype, self.device, self.writable) =
            (address, dtype, region.device(), writable);
        true
    }

    /// Some or all of the same elements, from the same address.
    fn with_layout(&self, layout: Layout) -> Self {
        let span_bytes = layout.span().unwrap_or(0) * self.dtype.size();
        Self {
            layout,
            count: layout.shape.count(),
            span_bytes,
            packed: layout.is_packed(),
            ..*self
        }
    }

    #[inline]
    pub fn is_packed(&self) -> bool {
        self.packed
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
        self.count
    }

    /// The size of the elements, without the gaps between them.
    pub fn bytes(&self) -> usize {
        self.count() * self.dtype.size()
    }

    /// From the first element to the end of the last.
    #[inline]
    pub fn addresses(&self) -> Range<usize> {
        self.address..self.address + self.span_bytes
    }

    pub fn read_only(self) -> Self {
        Self { writable: false, ..self }
    }

    /// Host memory as an operand of another CPU device, which reaches it just as well.
    pub fn lent_to(&self, device: DeviceId) -> Self {
        Self { device, ..*self }
    }

    /// Any layout that stays within this view's span, from so many elements after its first.
    pub fn part(&self, offset: usize, layout: Layout) -> Self {
        let mut part = self.with_layout(layout);
        if part.count > 0 {
            part.address += offset * self.dtype.size();
            assert!(part.addresses().end <= self.addresses().end);
        }
        part
    }

    pub fn stretched(&self, shape: &Dims) -> Self {
        self.with_layout(self.layout.stretched(shape))
    }

    pub fn swapped(&self, first: usize, second: usize) -> Self {
        self.with_layout(self.layout.swapped(first, second))
    }

    /// With the last two axes exchanged.
    pub fn transposed(&self) -> Self {
        self.swapped(self.rank() - 2, self.rank() - 1)
    }

    pub fn as_rows(&self) -> Option<Self> {
        self.layout.as_rows().map(|layout| self.with_layout(layout))
    }

    /// A range of the first axis.
    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.shape()[0]);
        let mut slice =
            self.with_layout(Layout { shape: self.shape().with(0, range.len()), ..self.layout });
        if slice.count() > 0 {
            slice.address += range.start * self.strides()[0] * self.dtype.size();
        }
        slice
    }

    /// The first position of the first axis, and every `step`-th after it.
    pub fn every(&self, step: usize) -> Self {
        let Layout { shape, strides } = self.layout;
        let count = shape[0].div_ceil(step);
        let stride = strides[0] * if count > 1 { step } else { 1 };
        self.with_layout(Layout { shape: shape.with(0, count), strides: strides.with(0, stride) })
    }

    /// A range of any axis.
    pub fn narrowed(&self, axis: usize, range: Range<usize>) -> Self {
        self.swapped(0, axis).slice(range).swapped(0, axis)
    }

    /// One position of the first axis, which is dropped.
    pub fn at(&self, index: usize) -> Self {
        self.slice(index..index + 1).with_layout(self.layout.without(0))
    }

    /// Another shape for a packed view.
    pub fn reshaped(&self, shape: Dims) -> Self {
        assert!(self.packed && shape.count() == self.count());
        self.with_layout(Layout::packed(shape))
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

    /// Another layout from the same first element.
    pub fn laid_out(&self, layout: Layout) -> Result<Self> {
        let offset = self.view.address - self.region.address();
        let view = View::new(&self.region, offset, self.view.dtype, layout)?;
        Ok(Self { region: Arc::clone(&self.region), view })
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
