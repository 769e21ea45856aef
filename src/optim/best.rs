//! The best weights of a fit with patience. The optimizer keeps them, so that a checkpoint resumes the fit.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::base::{Context, Dtype, Result};
use crate::device::Device;
use crate::memory::Tensor;

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    /// The ranges of the flat vector that training changes. The weights hold them end to end.
    pub ranges: Vec<Range<usize>>,
    /// A checksum of the validation data and the loss, on which `best` was measured.
    pub data: u32,
    /// The lowest validation loss so far, and how many epochs the optimizer had finished by then.
    pub best: Option<(f64, u64)>,
    /// The epochs since then.
    pub stale_epochs: u64,
    /// Set when a fit has run all its epochs and exchanged the two sets of weights: the model then has the
    /// best, of which this is the checksum, and the optimizer has the latest.
    pub exchanged: Option<u32>,
}

impl Record {
    /// Whether it can be of that many parameters.
    pub fn fits(&self, count: usize) -> bool {
        let bounds = self.ranges.iter().flat_map(|range| [range.start, range.end]);
        bounds.chain([count]).is_sorted() && self.stale_epochs < 1 << 62
    }
}

pub struct Best {
    pub record: Record,
    pub weights: Tensor,
}

impl Best {
    pub fn new(device: &Device, dtype: Dtype, record: Record) -> Result<Self> {
        let len = record.ranges.iter().map(Range::len).sum();
        Ok(Self { weights: device.tensor(dtype, [len]).within("the best weights")?, record })
    }
}
