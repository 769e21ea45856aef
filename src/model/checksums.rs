//! Checksums of samples of a fit's data.

use flate2::Crc;

use crate::base::Result;
use crate::device::Device;
use crate::memory::View;

/// How much of each tensor of a batch is compared. It is read in every step.
const BATCH_SAMPLE_BYTES: usize = 16 << 10;

/// The checksum of a batch in host memory. `buffer` keeps a step from allocating.
pub fn checksum(
    host: &Device,
    batch: impl Iterator<Item = View>,
    buffer: &mut Vec<u8>,
) -> Result<u32> {
    let mut checksum = Crc::new();
    for tensor in batch {
        let sample = sample(&tensor.reshaped([tensor.count()].into()), BATCH_SAMPLE_BYTES);
        buffer.resize(sample.bytes(), 0);
        host.read(&sample, buffer)?;
        checksum.update(buffer);
    }
    Ok(checksum.sum())
}

/// Evenly spaced rows of about so many bytes, and at least one.
pub fn sample(tensor: &View, bytes: usize) -> View {
    // An odd step does not fall into step with channels, whose number is usually even.
    tensor.every(tensor.bytes().div_ceil(bytes) | 1)
}
