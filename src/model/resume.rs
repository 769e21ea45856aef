//! Decides whether a fit has the data on which an earlier one stopped within an epoch. Only then does
//! it go on from the optimizer's position.

use std::sync::Arc;

use flate2::Crc;

use super::batches::{Batches, Place, Source};
use super::checksums::sample;
use crate::base::{Result, zeroed};
use crate::device::Device;
use crate::graph::Batch;
use crate::optim::DataDigest;

/// How much of each tensor of a data set is compared. All of it could take longer than the fit.
const DATA_SAMPLE_BYTES: usize = 1 << 20;

impl Batches<'_> {
    /// Describes the data, but for the batches that a callback has yet to give.
    pub fn digest(&self) -> Result<DataDigest> {
        let mut layout = Crc::new();
        for (dtype, shape) in self.source.ports() {
            layout.update(format!("{dtype}{shape}").as_bytes());
        }
        layout.update(self.seed().map(u64::to_le_bytes).as_slice().as_flattened());
        layout.update(self.grouping().map(usize::to_le_bytes).as_slice().as_flattened());
        let Source::Tensors(data) = self.source else {
            return Ok(DataDigest { layout: Some(layout.sum()), ..DataDigest::default() });
        };
        Ok(DataDigest {
            layout: Some(layout.sum()),
            rows: Some(sample_checksum(self.device, data)?),
            ..DataDigest::default()
        })
    }

    /// Whether these are the data of the optimizer's unfinished epoch, of which `next` is the next batch.
    pub fn continue_epoch(&mut self, own: &DataDigest, earlier: &DataDigest, next: &Place) -> bool {
        let differ =
            |own: Option<u32>, earlier: Option<u32>| own.zip(earlier).is_some_and(|(a, b)| a != b);
        if differ(own.layout, earlier.layout) || differ(own.rows, earlier.rows) {
            return false;
        }
        let Some((range, expected)) = earlier.batch.clone() else { return true };
        let place = Place { epoch: next.epoch, range };
        // Without shuffling the callback may be reading a stream, which cannot go back.
        let can_ask = place == *next || self.seed().is_some() && self.can_hold(&place);
        if !self.calls_back() || !can_ask {
            return true;
        }
        let first = self.ask(&place);
        if first.is_none_or(|found| found == expected) {
            return true;
        }
        // A callback that streams or augments never gives the same batch twice, so it proves nothing.
        self.forget_prepared();
        self.ask(&place) != first
    }
}

/// The checksum of a sample of each tensor, which is on the device or on its host.
pub fn sample_checksum(device: &Arc<Device>, data: Batch) -> Result<u32> {
    let mut checksum = Crc::new();
    for tensor in data.tensors() {
        let owner = if tensor.device() == device.id() { device } else { device.host() };
        let sample = sample(tensor, DATA_SAMPLE_BYTES);
        let mut bytes = zeroed(sample.bytes())?;
        owner.read(&sample, &mut bytes)?;
        checksum.update(&bytes);
    }
    Ok(checksum.sum())
}
