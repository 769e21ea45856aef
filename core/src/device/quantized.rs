//! Moves quantized matrices in and out, a few panels at a time. The host's threads do the work.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::Device;
use crate::base::{Dtype, Result, ensure, zeroed};
use crate::cpu::quantize_panel;
use crate::memory::{Tensor, View};
use crate::ops::quantized::{Dequantize, PANEL_ROWS, Quantized};

/// The weights of a piece, which add little to the memory in use.
const PIECE_WEIGHTS: usize = 1 << 20;

/// Is given some rows of a matrix, and memory for them.
type Visit<'a, T> = &'a mut dyn FnMut(Range<usize>, &mut T) -> Result;

impl Device {
    /// `fill` writes the floats into a tensor of [`Self::host`]. Its rows start at multiples of `unit`.
    pub fn quantize(self: &Arc<Self>, out: &Quantized, unit: usize, fill: Visit<View>) -> Result {
        let (format, cols, pieces) = (out.format, out.shape[1], pieces_of(out, unit));
        let most = pieces.clone().next().map_or(0, |rows| rows.len());
        let staging = self.host().tensor(Dtype::F32, [most, cols])?;
        let (mut values, mut panels) = (zeroed::<f32>(most * cols)?, allocate_panels(out, most)?);
        for rows in pieces {
            let (mut staged, values) =
                (staging.slice(0..rows.len()), &mut values[..rows.len() * cols]);
            fill(rows.clone(), &mut staged).and_then(|()| self.host().read(&staged, values))?;
            let fits = AtomicBool::new(true);
            self.write_panels(&out.rows(rows), &mut panels, values, &|rows, panel| {
                fits.fetch_and(quantize_panel(format, rows, cols, panel), Ordering::Relaxed);
            })?;
            ensure!(
                fits.into_inner(),
                Data,
                "a weight is not finite, or is too large for the scales of {format}"
            );
        }
        Ok(())
    }

    /// [`Self::quantize`] for a matrix of floats on this device.
    pub fn quantize_matrix(self: &Arc<Self>, matrix: &View, out: &Quantized) -> Result {
        self.quantize(out, 1, &mut |rows, staged| {
            self.host().copy_from(self, &matrix.slice(rows), staged)
        })
    }

    pub fn dequantized(&self, weight: Quantized, dtype: Dtype) -> Result<Tensor> {
        let out = self.tensor(dtype, weight.shape)?;
        self.run(Dequantize { weight, indices: None, out: out.view() }).map(|()| out)
    }

    /// `fill` gives the blocks row by row, as files hold them.
    pub fn write_blocks(
        self: &Arc<Self>,
        out: &Quantized,
        unit: usize,
        fill: Visit<[u8]>,
    ) -> Result {
        let pieces = pieces_of(out, unit);
        let most = pieces.clone().next().map_or(0, |rows| rows.len());
        let (mut stored, mut panels) = (allocate_panels(out, most)?, allocate_panels(out, most)?);
        for rows in pieces {
            let stored = &mut stored[..rows.len() * out.format.row_bytes(out.shape[1])];
            fill(rows.clone(), stored)?;
            let interleave = |rows: &[u8], panel: &mut [u8]| out.format.interleave(rows, panel);
            self.write_panels(&out.rows(rows), &mut panels, stored, &interleave)?;
        }
        Ok(())
    }

    /// The inverse of [`Self::write_blocks`].
    pub fn read_blocks(&self, weight: &Quantized, unit: usize, take: Visit<[u8]>) -> Result {
        let (pieces, panel_bytes) = (pieces_of(weight, unit), weight.panel_bytes());
        let most = pieces.clone().next().map_or(0, |rows| rows.len());
        let (mut stored, mut panels) =
            (allocate_panels(weight, most)?, allocate_panels(weight, most)?);
        for rows in pieces {
            let blocks = weight.rows(rows.clone()).blocks;
            self.read(&blocks, &mut panels[..blocks.count()])?;
            let stored = &mut stored[..rows.len() * panel_bytes / PANEL_ROWS];
            for (panel, rows) in panels.chunks(panel_bytes).zip(stored.chunks_mut(panel_bytes)) {
                weight.format.deinterleave(panel, rows);
            }
            take(rows, stored)?;
        }
        Ok(())
    }

    /// `make` turns the `source` of up to sixteen rows into their panel.
    fn write_panels<T: Sync>(
        self: &Arc<Self>,
        out: &Quantized,
        buffer: &mut [u8],
        source: &[T],
        make: &(dyn Fn(&[T], &mut [u8]) + Sync),
    ) -> Result {
        let (buffer, per_panel) =
            (&mut buffer[..out.blocks.count()], source.len() / out.shape[0] * PANEL_ROWS);
        let waiting =
            Mutex::new(source.chunks(per_panel).zip(buffer.chunks_mut(out.panel_bytes())));
        self.share_on_host(out.shape[0].div_ceil(PANEL_ROWS), &|_| {
            let (rows, panel) = waiting.lock().next().expect("there is a panel for each task");
            make(rows, panel);
        })?;
        self.write(&out.blocks, buffer)
    }
}

fn pieces_of(weight: &Quantized, unit: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let whole_panels = if unit.is_multiple_of(PANEL_ROWS) { unit } else { unit * PANEL_ROWS };
    Quantized::pieces(weight.shape, PIECE_WEIGHTS, whole_panels)
}

fn allocate_panels(weight: &Quantized, rows: usize) -> Result<Vec<u8>> {
    zeroed(rows.div_ceil(PANEL_ROWS) * weight.panel_bytes())
}
