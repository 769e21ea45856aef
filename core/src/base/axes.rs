use std::ops::Deref;

use super::{Dims, Layout, MAX_RANK};

#[derive(Clone, Copy)]
pub struct Axis<const N: usize> {
    pub extent: usize,
    pub strides: [usize; N],
}

impl<const N: usize> Axis<N> {
    pub const SINGLE: Self = Self { extent: 1, strides: [1; N] };
}

/// The axes that operands of one shape share, from the innermost outward, with neighbours merged
/// where every operand allows it. There is at least one; an empty shape is the caller's to skip.
#[derive(Clone, Copy)]
pub struct Axes<const N: usize> {
    list: [Axis<N>; MAX_RANK],
    len: usize,
}

impl<const N: usize> Axes<N> {
    /// In row-major order, so that a position is an element's index.
    pub fn ordered(layouts: [&Layout; N]) -> Self {
        Self::new(layouts, (0..layouts[0].shape.len()).rev().collect())
    }

    /// In the order in which the first operand lies in memory.
    pub fn unordered(layouts: [&Layout; N]) -> Self {
        Self::new(layouts, by_stride(&layouts[0].strides))
    }

    #[inline(never)]
    fn new(layouts: [&Layout; N], inside_out: Dims) -> Self {
        let shape = &layouts[0].shape;
        assert!(layouts.iter().all(|layout| layout.shape == *shape));
        let (mut list, mut len) = ([Axis::SINGLE; MAX_RANK], 0usize);
        for &axis in inside_out.iter().filter(|&&axis| shape[axis] > 1) {
            let strides = layouts.map(|layout| layout.strides[axis]);
            let continues = |inner: &Axis<N>| {
                strides == inner.strides.map(|stride| stride.wrapping_mul(inner.extent))
            };
            match len.checked_sub(1).map(|last| &mut list[last]) {
                Some(inner) if continues(inner) => inner.extent *= shape[axis],
                _ => {
                    list[len] = Axis { extent: shape[axis], strides };
                    len += 1;
                }
            }
        }
        Self { list, len: len.max(1) }
    }

    pub fn remove(&mut self, index: usize) -> Axis<N> {
        let axis = self.list[index];
        self.list[index..].rotate_left(1);
        self.list[MAX_RANK - 1] = Axis::SINGLE;
        self.len = (self.len - 1).max(1);
        axis
    }
}

/// The axes from the smallest stride up, and last those that repeat.
#[inline(never)]
fn by_stride(strides: &Dims) -> Dims {
    let mut order: Dims = (0..strides.len()).rev().collect();
    order.sort_by_key(|&axis| strides[axis].wrapping_sub(1));
    order
}

impl<const N: usize> Deref for Axes<N> {
    type Target = [Axis<N>];

    #[inline]
    fn deref(&self) -> &[Axis<N>] {
        &self.list[..self.len]
    }
}
