//! `Indexed` of `kernels/indexed.cuh`.

use bytemuck::{Pod, Zeroable};

use crate::memory::View;

/// An operand of up to four axes, which kernels index themselves. All zeros if it is absent.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Indexed {
    address: usize,
    /// Of the leading axes, 0 for those that it lacks, and then of the last axis.
    strides: [usize; 4],
    dtype: u64,
}

impl Indexed {
    #[inline(never)]
    pub fn of(view: Option<&View>) -> Self {
        let Some(view) = view else { return Self::default() };
        let (mut strides, leading) = ([0, 0, 0, view.strides().width()], view.rank() - 1);
        strides[..leading].copy_from_slice(&view.strides()[..leading]);
        Self { address: view.address(), strides, dtype: view.dtype() as u64 }
    }

    pub fn each<const N: usize>(views: &[Option<View>; N]) -> [Self; N] {
        views.each_ref().map(|view| Self::of(view.as_ref()))
    }
}

impl From<&View> for Indexed {
    fn from(view: &View) -> Self {
        Self::of(Some(view))
    }
}
