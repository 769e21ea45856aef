//! The parameters in half precision, which products and embeddings read. The flat vector has no
//! padding, but here each parameter is aligned, as the fastest kernels for products need.

use std::ops::Range;

use super::Graph;
use crate::base::{Dtype, Result};
use crate::device::Device;
use crate::memory::{Tensor, View};
use crate::ops::elementwise::Cast;

/// In elements, which makes 16 bytes.
const ALIGNMENT: usize = 8;

pub struct WorkingCopy {
    pub tensor: Tensor,
    /// Ranges of the flat vector with no padding inside, each with the padding before it in all.
    runs: Vec<(Range<usize>, usize)>,
}

impl WorkingCopy {
    pub fn new(device: &Device, graph: &Graph, dtype: Dtype) -> Result<Self> {
        let (mut runs, mut padding) = (Vec::<(Range<usize>, usize)>::new(), 0);
        for range in graph.parameters().iter().map(|parameter| parameter.range.clone()) {
            padding = (range.start + padding).next_multiple_of(ALIGNMENT) - range.start;
            match runs.last_mut() {
                Some((run, before)) if *before == padding => run.end = range.end,
                _ => runs.push((range, padding)),
            }
        }
        Ok(Self { tensor: device.tensor(dtype, [graph.parameter_count() + padding])?, runs })
    }

    /// Where an element of the flat vector lies here.
    pub fn position_of(&self, element: usize) -> usize {
        let runs_so_far = self.runs.partition_point(|(run, _)| run.start <= element);
        element + self.runs[runs_so_far - 1].1
    }

    pub fn refresh(&self, device: &Device, parameters: &View) -> Result {
        self.runs.iter().try_for_each(|(run, padding)| {
            let dst = self.tensor.slice(run.start + padding..run.end + padding);
            device.run(Cast { src: parameters.slice(run.clone()), dst })
        })
    }
}
