//! Visits operands of one shape together, in as few and as long runs as their strides allow.

use std::ops::Range;

use super::simd::Simd;
use super::strip::Strip;
use crate::base::{Axes, Axis, Dtype, Layout};
use crate::memory::View;

/// An operand as a walk sees it. Its layout may leave out axes that the kernel steps along itself.
#[derive(Clone, Copy)]
pub struct Track {
    pub address: usize,
    pub dtype: Dtype,
    pub layout: Layout,
}

impl Track {
    /// The first element of each row along `axis`.
    pub fn without(view: &View, axis: usize) -> Self {
        Self { layout: view.layout().without(axis), ..view.into() }
    }

    /// An operand with one element per row of `x`, whether or not it kept the axis.
    pub fn reduced(view: &View, x: &View, axis: usize) -> Self {
        if view.rank() == x.rank() { Self::without(view, axis) } else { view.into() }
    }
}

impl From<&View> for Track {
    fn from(view: &View) -> Self {
        Self { address: view.address(), dtype: view.dtype(), layout: *view.layout() }
    }
}

#[derive(Clone)]
pub struct Walk<const N: usize> {
    pub simd: Simd,
    addresses: [usize; N],
    pub dtypes: [Dtype; N],
    pub axes: Axes<N>,
    pub count: usize,
}

impl<const N: usize> Walk<N> {
    /// In row-major order, so that a position is an element's index.
    pub fn ordered(simd: Simd, tracks: [Track; N]) -> Self {
        Self::new(simd, &tracks, Axes::ordered(tracks.each_ref().map(|track| &track.layout)))
    }

    /// In the order in which the first operand lies in memory.
    pub fn unordered(simd: Simd, tracks: [Track; N]) -> Self {
        Self::new(simd, &tracks, Axes::unordered(tracks.each_ref().map(|track| &track.layout)))
    }

    fn new(simd: Simd, tracks: &[Track; N], axes: Axes<N>) -> Self {
        let addresses = tracks.each_ref().map(|track| track.address);
        let dtypes = tracks.each_ref().map(|track| track.dtype);
        Self { simd, addresses, dtypes, axes, count: tracks[0].layout.shape.count() }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// Makes it the same walk over other memory.
    ///
    /// # Safety
    /// Each address starts valid elements in the layout of the operand that it replaces.
    pub unsafe fn move_to(&mut self, addresses: [usize; N]) {
        self.addresses = addresses;
    }

    pub fn axes(&self) -> &[Axis<N>] {
        &self.axes
    }

    /// Takes an axis out of the walk, for the caller to step along.
    pub fn remove_axis(&mut self, index: usize) -> Axis<N> {
        let axis = self.axes.remove(index);
        self.count /= axis.extent;
        axis
    }

    #[inline]
    pub fn addresses(&self, position: usize) -> [usize; N] {
        assert!(position < self.count);
        let [axis] = self.axes() else { return self.addresses_across_axes(position) };
        std::array::from_fn(|operand| {
            self.addresses[operand] + position * axis.strides[operand] * self.dtypes[operand].size()
        })
    }

    #[inline(never)]
    fn addresses_across_axes(&self, position: usize) -> [usize; N] {
        let (mut addresses, mut rest) = (self.addresses, position);
        for (index, axis) in self.axes().iter().enumerate() {
            let step = if index + 1 == self.axes.len() { rest } else { rest % axis.extent };
            rest = if index + 1 == self.axes.len() { 0 } else { rest / axis.extent };
            for (operand, address) in addresses.iter_mut().enumerate() {
                *address += step * axis.strides[operand] * self.dtypes[operand].size();
            }
        }
        addresses
    }

    #[inline]
    fn strips(&self, position: usize, len: usize) -> [Strip; N] {
        let addresses = self.addresses(position);
        // SAFETY: callers keep `len` within the innermost axis, so these are the operands' elements.
        std::array::from_fn(|operand| unsafe {
            Strip::new(
                self.simd,
                addresses[operand],
                self.dtypes[operand],
                self.axes[0].strides[operand],
                len,
            )
        })
    }

    /// Covers the positions with strips of at most `longest`, and gives each one's first position.
    #[inline]
    pub fn for_each(
        &self,
        positions: Range<usize>,
        longest: usize,
        mut visit: impl FnMut(usize, [Strip; N]),
    ) {
        let inner = self.axes[0].extent;
        let mut position = positions.start;
        while position < positions.end {
            let within = if self.axes.len() == 1 { position } else { position % inner };
            let len = (inner - within).min(positions.end - position).min(longest);
            visit(position, self.strips(position, len));
            position += len;
        }
    }
}
