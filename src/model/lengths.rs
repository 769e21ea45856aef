//! The lengths of padded rows, by which a fit groups them and cuts the padding off its batches.

use std::sync::Arc;

use crate::base::philox::{Stream, stage};
use crate::base::{Dtype, Result, ensure, error, zeroed};
use crate::device::Device;
use crate::graph::ops::IGNORE_INDEX;
use crate::graph::{Batch, Graph, Loss};
use crate::memory::Tensor;
use crate::ops::elementwise::Cast;

/// Batches are cut to at most so many lengths, because each needs a plan and a model keeps sixteen.
const MOST_LENGTHS: usize = 10;
const LENGTH_MULTIPLE: usize = 8;
/// Rows are sorted within stretches of at most so many batches, as in transformers.
const SORTED_BATCHES: usize = 50;
/// The most elements of a mask that are read at once.
const READ_LEN: usize = 1 << 20;

pub struct Lengths {
    /// Of each row, rounded up.
    rows: Vec<u32>,
    /// For each input and then each target, whether its axis 1 has the positions.
    pub is_cut: Vec<bool>,
}

impl Lengths {
    /// A row ends after its last token in the attention mask. A causal model without one has rows that end
    /// with their last target that is not ignored.
    pub fn measure(graph: &Graph, device: &Arc<Device>, data: Batch, loss: Loss) -> Result<Self> {
        let is_per_position = loss == Loss::CrossEntropy
            && data.targets[0].rank() == 2
            && data.targets[0].dtype().is_integer();
        let (input, marks, padding) = match graph.attention_mask() {
            Some(input) => (input, &data.inputs[input], 0),
            None if is_per_position && matches!(graph.require_stepwise(), Ok(Some(1))) => {
                let input = graph.input_operators().position(|input| input.is_sequence());
                (input.unwrap_or(0), &data.targets[0], IGNORE_INDEX)
            }
            None => {
                return Err(error!(
                    Unsupported,
                    "group_by_length needs a model with an attention mask input, or a causal \
                     model that predicts a class at each position"
                ));
            }
        };
        let shape_of = |node: usize| &graph.nodes()[node].result.shape;
        let positions = shape_of(graph.inputs()[input]).get(1).filter(|dim| dim.fixed().is_none());
        let positions = positions.filter(|_| marks.rank() == 2).ok_or_else(|| {
            error!(
                Unsupported,
                "group_by_length needs inputs of shape [batch, length] with a variable length"
            )
        })?;
        let has_positions =
            |&node: &usize| shape_of(node).get(1).is_some_and(|dim| dim.equals(positions));
        let outputs = graph.outputs_under(loss)?;
        let targets = data.targets.iter().enumerate();
        let targets = targets.map(|(index, own)| {
            own.rank() > 1 && has_positions(outputs.get(index).unwrap_or(&outputs[0]))
        });
        let is_cut: Vec<_> = graph.inputs().iter().map(has_positions).chain(targets).collect();
        let longest = data.inputs[input].shape()[1];
        for (tensor, _) in data.tensors().zip(&is_cut).filter(|(_, is_cut)| **is_cut) {
            let shape = tensor.shape();
            ensure!(
                shape[1] == longest,
                Shape,
                "targets has shape {shape}, expected {longest} positions"
            );
        }
        let owner = if marks.device() == device.id() { device } else { device.host() };
        Ok(Self { rows: read_lengths(owner, marks, padding)?, is_cut })
    }

    pub fn longest(&self, rows: &[i64]) -> usize {
        rows.iter().map(|&row| self.rows[row as usize] as usize).max().unwrap_or(1)
    }

    /// Rearranges a shuffled order so that each batch has rows of similar length. Rows of the same rounded
    /// length keep their random order, and the full batches are shuffled again.
    pub fn group(&self, order: &mut [i64], batch_size: usize, seed: u64, epoch: u64) {
        let batches = order.len() / batch_size;
        let stretch = batch_size * (batches / 2).clamp(1, SORTED_BATCHES);
        for rows in order[..batches * batch_size].chunks_mut(stretch) {
            rows.sort_by_key(|&row| self.rows[row as usize]);
        }
        let stream = Stream::new(seed, stage::BATCH_SHUFFLE, epoch);
        for batch in 1..batches {
            let other = stream.exchange_for(batch);
            (0..batch_size)
                .for_each(|row| order.swap(batch * batch_size + row, other * batch_size + row));
        }
    }
}

/// For each row, the position after its last mark that is not `padding`, rounded up.
fn read_lengths(device: &Device, marks: &Tensor, padding: i64) -> Result<Vec<u32>> {
    let (rows, longest) = (marks.shape()[0], marks.shape()[1]);
    ensure!(
        (1..=u32::MAX as usize).contains(&longest),
        Shape,
        "the rows have {longest} positions, which cannot be grouped by length"
    );
    let unit = longest.div_ceil(MOST_LENGTHS).next_multiple_of(LENGTH_MULTIPLE);
    let together = (READ_LEN / longest).min(rows).max(1);
    let (wide, mut numbers) =
        (device.tensor(Dtype::F32, [together, longest])?, zeroed::<f32>(together * longest)?);
    let mut lengths = zeroed::<u32>(rows)?;
    for (part, lengths) in lengths.chunks_mut(together).enumerate() {
        let (start, dst) = (part * together, wide.slice(0..lengths.len()));
        device.run(Cast { src: marks.slice(start..start + lengths.len()), dst })?;
        device.read(&dst, &mut numbers[..dst.count()])?;
        for (length, row) in lengths.iter_mut().zip(numbers.chunks(longest)) {
            let used =
                row.iter().rposition(|&mark| mark != padding as f32).map_or(1, |last| last + 1);
            *length = used.next_multiple_of(unit).min(longest) as u32;
        }
    }
    Ok(lengths)
}
