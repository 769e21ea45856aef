//! The parameters in half precision, which products and embeddings read. The flat vector has no
//! padding, but here each parameter is aligned, as the fastest kernels for products need.

use std::cell::Cell;
use std::ops::Range;

use super::Weights;
use crate::base::{Context, Dtype, Layout, Result};
use crate::device::{Device, DeviceKind};
use crate::graph::Graph;
use crate::memory::{Block, Tensor, parts_in};
use crate::ops::elementwise::Cast;

/// In elements, which makes 16 bytes.
const ALIGNMENT: usize = 8;

pub struct HalfCopy {
    tensor: Tensor,
    /// For each weight: where it starts here, and the version that was copied.
    copies: Vec<(usize, Cell<u64>)>,
    /// The parts of the flat vector that have no padding here.
    runs: Vec<Block>,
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
        let copies: Vec<_> = copies.collect();
        let tensor = device.tensor(dtype, [end]).within("the parameters in half precision")?;
        let floats =
            self.entries.iter().zip(&copies).filter(|(own, _)| own.values.dtype().is_float());
        let mut runs = Vec::<Block>::new();
        for (entry, &(start, _)) in floats.filter(|(own, _)| !own.range.is_empty()) {
            let view = tensor.slice(start..start + entry.range.len());
            let adjoins = |run: &mut Block| {
                (run.range().end, run.view.addresses().end) == (entry.range.start, view.address())
            };
            let before = runs.pop_if(adjoins).map_or(0, |run| run.view.count());
            let view = tensor.slice(start - before..start + entry.range.len());
            runs.push(Block { start: entry.range.start - before, view });
        }
        self.half = Some(HalfCopy { tensor, copies, runs });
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

    /// Runs an optimizer's step. On a CPU, the step is given the half copy to keep up to date, which spares
    /// reading all weights again. On a GPU, one copy of everything launches fewer kernels than separate
    /// copies of the running statistics would.
    pub fn train(
        &self,
        device: &Device,
        graph: &Graph,
        step: impl FnOnce(&[Block]) -> Result,
    ) -> Result {
        let half = self.half.as_ref().filter(|_| device.kind() == DeviceKind::Cpu);
        let result = step(half.map_or(&[], |half| &half.runs));
        for (index, _) in graph.parameters.iter().enumerate().filter(|(_, own)| !own.frozen) {
            let (version, copied) =
                (&self.entries[index].version, half.map(|half| &half.copies[index].1));
            // A skipped step writes nothing, so a copy that was stale before may still be.
            let current = copied.filter(|copied| result.is_ok() && *copied == version);
            self.note_change(index);
            current.inspect(|copied| copied.set(version.get()));
        }
        result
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
