//! The values read so far, on the host and in their final dtype.

use crate::base::{Dims, Dtype, Result, error};
use crate::device::Device;
use crate::memory::Tensor;

/// In so many parts the values move to the device, and give their memory back.
const PARTS: usize = 16;

pub struct Store {
    /// f32, f64, or i32 for classes.
    dtype: Dtype,
    width: usize,
    bytes: Vec<u8>,
}

impl Store {
    pub fn new(dtype: Dtype, width: usize) -> Self {
        Self { dtype, width, bytes: Vec::new() }
    }

    /// Of each row of `values`, the columns from `first` on.
    pub fn append(&mut self, values: &[f64], row_len: usize, first: usize) -> Result {
        let (start, row_bytes) = (self.bytes.len(), self.width * self.dtype.size());
        let added = values.len() / row_len * row_bytes;
        // Where the usual doubling is refused, just enough may still fit.
        self.bytes.try_reserve(added).or_else(|_| self.bytes.try_reserve_exact(added)).map_err(
            |_| {
                error!(
                    OutOfMemory,
                    "there is not enough host memory for more than {start} bytes of values"
                )
            },
        )?;
        self.bytes.resize(start + added, 0);
        let rows = self.bytes[start..].chunks_exact_mut(row_bytes.max(1));
        for (out, row) in rows.zip(values.chunks_exact(row_len)) {
            encode(self.dtype, &row[first..], out);
        }
        Ok(())
    }

    pub fn change_column(&mut self, column: usize, change: &dyn Fn(f64) -> f64) {
        let size = self.dtype.size();
        for row in self.bytes.chunks_exact_mut(self.width * size) {
            let cell = &mut row[column * size..][..size];
            let value = match self.dtype {
                Dtype::F32 => bytemuck::pod_read_unaligned::<f32>(cell).into(),
                Dtype::I32 => bytemuck::pod_read_unaligned::<i32>(cell).into(),
                _ => bytemuck::pod_read_unaligned::<f64>(cell),
            };
            encode(self.dtype, &[change(value)], cell);
        }
    }

    /// From the end, so that the values are never held twice.
    pub fn into_tensor(mut self, device: &Device, shape: Dims) -> Result<Tensor> {
        self.bytes.shrink_to_fit();
        let (tensor, count) = (device.tensor(self.dtype, shape)?, shape.count());
        let flat = tensor.reshaped([count].into());
        for part in (0..PARTS).rev() {
            let range = count * part / PARTS..count * (part + 1) / PARTS;
            let start = range.start * self.dtype.size();
            device.write(&flat.slice(range), &self.bytes[start..])?;
            self.bytes.truncate(start);
            self.bytes.shrink_to_fit();
        }
        Ok(tensor)
    }
}

/// As many values as `out` has room for.
#[inline(always)]
fn encode(dtype: Dtype, values: &[f64], out: &mut [u8]) {
    fn each<const N: usize>(values: &[f64], out: &mut [u8], to_bytes: impl Fn(f64) -> [u8; N]) {
        out.as_chunks_mut().0.iter_mut().zip(values).for_each(|(out, &own)| *out = to_bytes(own));
    }
    match dtype {
        Dtype::F32 => each(values, out, |value| (value as f32).to_ne_bytes()),
        Dtype::I32 => each(values, out, |value| (value as i32).to_ne_bytes()),
        _ => each(values, out, f64::to_ne_bytes),
    }
}
