//! Copies between the host and the device.

use std::sync::mpsc;

use wgpu::{BufferUsages, MapMode};

use super::Metal;
use crate::base::{Result, error};
use crate::memory::View;

/// Bounds the memory in which a copy is staged.
const PIECE: usize = 16 << 20;
const WORD: usize = size_of::<u32>();

impl Metal {
    pub fn copy_in(&self, bytes: &[u8], dst: &View) -> Result {
        if bytes.is_empty() || self.is_whole_words(dst) {
            return self.write(bytes, dst);
        }
        let packed = self.temporary(dst.dtype(), *dst.shape())?;
        self.write(bytes, &packed)?;
        self.copy(&packed, dst)
    }

    pub fn copy_out(&self, src: &View, bytes: &mut [u8]) -> Result {
        if bytes.is_empty() || src.is_packed() && src.address().is_multiple_of(WORD) {
            return self.read(src, bytes);
        }
        let packed = self.temporary(src.dtype(), *src.shape())?;
        self.copy(src, &packed)?;
        self.read(&packed, bytes)
    }

    /// Fills up the last word with zeros.
    fn write(&self, bytes: &[u8], dst: &View) -> Result {
        let place = self.buffers.locate(dst);
        let (words, rest) = bytes.split_at(bytes.len() / WORD * WORD);
        let last: [u8; WORD] = std::array::from_fn(|index| *rest.get(index).unwrap_or(&0));
        let mut offset = place.bytes.start as u64;
        for piece in words.chunks(PIECE).chain((!rest.is_empty()).then_some(&last[..])) {
            self.queue.raw.write_buffer(&place.buffer, offset, piece);
            self.queue.submit(|_| Ok(()))?;
            offset += piece.len() as u64;
            if piece.len() == PIECE {
                self.queue.wait()?;
            }
        }
        Ok(())
    }

    fn read(&self, src: &View, bytes: &mut [u8]) -> Result {
        let (place, usage) =
            (self.buffers.locate(src), BufferUsages::MAP_READ | BufferUsages::COPY_DST);
        let staging = self.queue.buffer(bytes.len().min(PIECE), usage)?;
        for (offset, piece) in place.bytes.step_by(PIECE).zip(bytes.chunks_mut(PIECE)) {
            self.queue.submit(|encoder| {
                let size = piece.len().next_multiple_of(WORD) as u64;
                encoder.copy_buffer_to_buffer(&place.buffer, offset as u64, &staging, 0, size);
                Ok(())
            })?;
            let (sender, receiver) = mpsc::channel();
            staging.map_async(MapMode::Read, .., move |outcome| drop(sender.send(outcome)));
            self.queue.wait()?;
            let mapped = receiver.recv().ok().and_then(|outcome| outcome.ok());
            let mapped = mapped.and_then(|()| staging.get_mapped_range(..).ok());
            let mapped = mapped.ok_or_else(|| error!(Backend, "cannot map a buffer to read it"))?;
            piece.copy_from_slice(&mapped[..piece.len()]);
            drop(mapped);
            staging.unmap();
        }
        self.queue.wait()
    }
}
