//! The sort behind top-k and scattering.

use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::arguments::{Operand, Shape};
use super::driver::BLOCK;
use super::programs::{Variant, family};
use crate::base::{Dtype, Result};
use crate::memory::Tensor;

const VARIANTS: &[Variant] =
    &[Variant::of(Dtype::F32), Variant::of(Dtype::F64), Variant::of(Dtype::U64)];

family!("sort", variants: VARIANTS, headers: ["sort.cuh"], Arguments: sort_runs merge_runs);

/// The entries that a block sorts.
const CAPACITY: usize = 1024;
const FAN_IN: usize = 16;
/// More would leave one long row too few blocks.
const MAX_PER_THREAD: usize = 16;
pub const ENTRY_BYTES: usize = 16;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    shape: Shape,
    x: Operand,
    lists: usize,
    length: usize,
    kept: usize,
    span: usize,
    pitch: usize,
    from: usize,
    to: usize,
}

/// Lists of `Entry` of `kernels/sort.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Sorted {
    pub address: usize,
    pub pitch: usize,
}

impl Gpu {
    /// The first `kept` of each strip of floats, largest first; or of all indices, each a strip of
    /// one, smallest first. `kept` is at least 1. The tensor holds the lists.
    pub(super) fn sort(
        &mut self,
        dtype: Dtype,
        shape: Shape,
        x: Operand,
        kept: usize,
    ) -> Result<(Sorted, Tensor)> {
        let (dtype, lists, length) = match dtype.is_float() {
            true => (dtype, shape.strips, shape.length()),
            false => (Dtype::U64, 1, shape.strips),
        };
        let mut span = CAPACITY.max(BLOCK * MAX_PER_THREAD.min(CAPACITY / kept));
        let slots = |span: usize| length.div_ceil(span) * kept.min(span);
        let pitch = slots(span).min(length);
        let buffers = 1 + usize::from(length > span);
        let entries = self.temporary(Dtype::U8, [buffers, lists, pitch, ENTRY_BYTES])?;
        let [mut from, mut to] = [buffers - 1, 0].map(|which| entries.at(which).address());
        let arguments = Arguments { shape, x, lists, length, kept, span, pitch, from, to };
        self.launch(&FAMILY, "sort_runs", dtype, lists * length.div_ceil(span), &arguments)?;
        while span < length {
            (from, to) = (to, from);
            let blocks = (lists * slots(span)).div_ceil(BLOCK);
            self.launch(
                &FAMILY,
                "merge_runs",
                dtype,
                blocks,
                &Arguments { span, from, to, ..arguments },
            )?;
            span *= FAN_IN;
        }
        Ok((Sorted { address: to, pitch }, entries))
    }
}
