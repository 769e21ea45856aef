use super::Dims;

/// A shape, and the distance in elements between neighbours along each axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub shape: Dims,
    pub strides: Dims,
}

impl Layout {
    #[inline]
    pub fn packed(shape: Dims) -> Self {
        let mut layout = Self { shape, strides: Dims::SCALAR };
        layout.pack();
        layout
    }

    /// Images of (batch, channels, height, width) with their channels together. Any other rank is packed.
    pub fn channels_last(shape: Dims) -> Self {
        if shape.len() != 4 {
            return Self::packed(shape);
        }
        Self::packed([0, 2, 3, 1].map(|axis| shape[axis]).into()).permuted(&[0, 3, 1, 2])
    }

    /// Axis `i` of the result is axis `axes[i]` of this.
    pub fn permuted(&self, axes: &[usize]) -> Self {
        let [shape, strides] =
            [self.shape, self.strides].map(|dims| axes.iter().map(|&axis| dims[axis]).collect());
        Self { shape, strides }
    }

    /// Whether it is packed in some order of its axes.
    pub fn is_dense(&self) -> bool {
        let mut order: Dims = (0..self.shape.len()).collect();
        order.sort_unstable_by_key(|&axis| std::cmp::Reverse(self.strides[axis]));
        self.permuted(&order).is_packed()
    }

    /// Itself if it is dense, and else packed.
    pub fn densified(&self) -> Self {
        if self.is_dense() { *self } else { Self::packed(self.shape) }
    }

    /// Whether the two reach the same elements, which the stride of an axis of 1 does not affect.
    pub fn is_like(&self, other: &Self) -> bool {
        self.shape == other.shape && (self.is_empty() || self.axes().eq(other.axes()))
    }

    /// The same elements in the same order under a shape of the same count, if strides can say that.
    pub fn reshaped(&self, shape: Dims) -> Option<Self> {
        let mut layout = Self::packed(shape);
        if self.is_packed() {
            return Some(layout);
        }
        // What is left of the evenly spaced run from which the next axis takes its elements.
        let (mut axes, mut extent, mut stride) = (self.axes().rev(), 1usize, 1usize);
        for axis in (0..shape.len()).rev() {
            while !extent.is_multiple_of(shape[axis]) {
                let (next_extent, next_stride) = axes.next()?;
                if extent == 1 {
                    stride = next_stride;
                } else if next_stride != extent * stride {
                    return None;
                }
                extent *= next_extent;
            }
            layout.strides[axis] = stride;
            (extent, stride) = (extent / shape[axis], stride * shape[axis]);
        }
        Some(layout)
    }

    /// Sets the strides to those of row-major order.
    #[inline]
    pub fn pack(&mut self) {
        let mut stride = 1usize;
        self.strides.set_rank(self.shape.len());
        for (slot, &extent) in self.strides.iter_mut().zip(self.shape.iter()).rev() {
            *slot = stride;
            stride = stride.saturating_mul(extent.max(1));
        }
    }

    #[inline]
    fn is_empty(&self) -> bool {
        self.shape.iter().fold(false, |empty, &extent| empty | (extent == 0))
    }

    /// The extent and stride of each axis along which the address moves or repeats.
    #[inline]
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        let axes = self.shape.iter().copied().zip(self.strides.iter().copied());
        axes.filter(|&(extent, _)| extent != 1)
    }

    #[inline]
    pub fn is_packed(&self) -> bool {
        let mut expected = 1;
        let dense = self.axes().rev().all(|(extent, stride)| {
            let next = stride == expected;
            expected *= extent;
            next
        });
        dense || self.is_empty()
    }

    /// The elements from the first to the last, or `None` if that overflows.
    #[inline]
    pub fn span(&self) -> Option<usize> {
        if self.is_empty() {
            return Some(0);
        }
        self.axes().try_fold(1usize, |span, (extent, stride)| {
            span.checked_add((extent - 1).checked_mul(stride)?)
        })
    }

    /// Repeats elements up to a shape that [`Dims::broadcast`] gave.
    #[inline(never)]
    pub fn stretched(&self, shape: &Dims) -> Self {
        let mut strides = Dims::zeros(shape.len());
        let own = self.shape.iter().zip(self.strides.iter()).rev();
        for (slot, (&extent, &stride)) in strides.iter_mut().rev().zip(own) {
            *slot = if extent == 1 { 0 } else { stride };
        }
        Self { shape: *shape, strides }
    }

    #[inline(never)]
    pub fn without(&self, axis: usize) -> Self {
        Self { shape: self.shape.without(axis), strides: self.strides.without(axis) }
    }

    #[inline(never)]
    pub fn without_first(&self, count: usize) -> Self {
        let [shape, strides] =
            [self.shape, self.strides].map(|dims| dims[count..].iter().copied().collect());
        Self { shape, strides }
    }

    #[inline(never)]
    pub fn without_last(&self, count: usize) -> Self {
        Self { shape: self.shape.without_last(count), strides: self.strides.without_last(count) }
    }

    pub fn swapped(mut self, first: usize, second: usize) -> Self {
        self.shape.swap(first, second);
        self.strides.swap(first, second);
        self
    }

    /// The same elements as a matrix whose rows are the last axis, if one stride reaches every row.
    #[inline(never)]
    pub fn as_rows(&self) -> Option<Self> {
        if self.shape.is_empty() {
            return None;
        }
        let leading = self.without_last(1);
        let row_stride = leading.axes().next_back().map_or(0, |(_, stride)| stride);
        let mut expected = row_stride;
        let even = leading.axes().rev().all(|(extent, stride)| {
            let next = stride == expected;
            expected = expected.saturating_mul(extent);
            next
        });
        (even || self.is_empty()).then(|| Self {
            shape: [leading.shape.count(), self.shape.width()].into(),
            strides: [row_stride, self.strides.width()].into(),
        })
    }
}
