//! The parameters in half precision, which products and embeddings read. The flat vector has no
//! padding, but here each parameter is aligned, as the fastest kernels for products need.

use std::cell::Cell;
use std::ops::Range;

use super::Weights;
use crate::base::{Context, Dtype, Layout, Result};
use crate::device::Device;
use crate::memory::{Tensor, parts_in};
use crate::ops::elementwise::Cast;

/// In elements, which makes 16 bytes.
const ALIGNMENT: usize = 8;

pub struct HalfCopy {
    tensor: Tensor,
    /// For each weight: where it starts here, and the version that was copied.
    copies: Vec<(usize, Cell<u64>)>,
}

impl Weights {
    pub fn make_half_copy(&mut self, device: &Device, dtype: Dtype) -> Result {
        if self.half.is_some() {
            return Ok(());
        }
        let mut end = 0usize;
        let copies = self.entries.iter().map(|entry| {
            let start = end.next_multiple_of(ALIGNMENT);
            end = start + if entry.values.dtype().is_float() { entry.range.len() } else { 0 };
            (start, Cell::new(0))
        });
        let copies = copies.collect();
        let tensor = device.tensor(dtype, [end]).within("the parameters in half precision")?;
        self.half = Some(HalfCopy { tensor, copies });
        Ok(())
    }

    pub fn drop_half_copy(&mut self) {
        (self.half, self.moves) = (None, self.moves + 1);
        self.entries.iter().for_each(|entry| entry.packed.clear());
    }

    pub fn half_values(&self, index: usize) -> Tensor {
        let half = self.half.as_ref().expect("the precision has a copy of the weights");
        let layout = Layout::packed(*self.entries[index].values.shape());
        half.tensor.map(|all| all.part(half.copies[index].0, layout))
    }

    /// Copies the weights that have changed, with one op for neighbours that have no padding between them.
    pub fn refresh_half_copy(&self, device: &Device) -> Result {
        let Some(half) = &self.half else { return Ok(()) };
        let copy = |(range, shift): (Range<usize>, usize)| {
            parts_in(&self.blocks, range).try_for_each(|(part, src)| {
                let dst =
                    half.tensor.slice(part.start.wrapping_add(shift)..part.end.wrapping_add(shift));
                device.run(Cast { src, dst })
            })
        };
        let pairs = || self.entries.iter().zip(&half.copies);
        let mut run: Option<(Range<usize>, usize)> = None;
        for (entry, (start, _)) in pairs().filter(|(entry, copy)| copy.1 != entry.version) {
            // It is negative after a quantized weight, which has no copy and no block.
            let shift = start.wrapping_sub(entry.range.start);
            match &mut run {
                Some((range, own)) if (range.end, *own) == (entry.range.start, shift) => {
                    range.end = entry.range.end;
                }
                _ => run.replace((entry.range.clone(), shift)).map_or(Ok(()), copy)?,
            }
        }
        run.map_or(Ok(()), copy)?;
        pairs().for_each(|(entry, (_, version))| version.set(entry.version.get()));
        Ok(())
    }
}
