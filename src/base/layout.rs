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
