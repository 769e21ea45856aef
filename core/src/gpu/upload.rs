//! Sends the host's bytes to the card without waiting for the work that is queued there. A few
//! travel with a launch. More go through two pinned buffers: the host fills one while the card has
//! yet to read the other, so it only waits when it is a whole buffer ahead.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::driver::BLOCK;
use super::programs::{SINGLE, family};
use super::{Event, Gpu};
use crate::base::{Dtype, ErrorKind, Result};
use crate::memory::{ALIGNMENT, Ledger, MemoryKind, Region};

family!("put", variants: SINGLE, headers: [], Put: put);

const LEAST_BUFFER_BYTES: usize = 1 << 20;
/// A larger upload goes in pieces.
const MAX_BUFFER_BYTES: usize = 64 << 20;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Put {
    destination: usize,
    count: usize,
    bytes: [u8; BLOCK],
}

pub struct Buffers {
    /// Both buffers, one after the other.
    memory: Region,
    /// The one that is being filled, and how far.
    current: usize,
    used: usize,
    /// When the card has read all of the other one.
    other_is_free: Option<Event>,
}

impl Gpu {
    /// The bytes have been consumed on return.
    pub(super) fn upload(&mut self, bytes: &[u8], destination: usize) -> Result {
        // The bytes differ from one step to the next, so they stay out of any sequence.
        self.flush()?;
        if bytes.len() <= BLOCK {
            let mut arguments = Put { destination, count: bytes.len(), bytes: [0; BLOCK] };
            arguments.bytes[..bytes.len()].copy_from_slice(bytes);
            self.launch(&FAMILY, "put", Dtype::F32, bytes.len().min(1), &arguments)?;
            return self.flush();
        }
        for (number, piece) in bytes.chunks(MAX_BUFFER_BYTES).enumerate() {
            let destination = destination + number * MAX_BUFFER_BYTES;
            match self.stage(piece) {
                // The system limits pinned memory, and a slower copy needs none.
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                    self.copy_bytes(destination, piece.as_ptr() as usize, piece.len())?;
                    self.context.synchronize()?;
                }
                staged => self.copy_bytes(destination, staged?, piece.len())?,
            }
        }
        Ok(())
    }

    /// Returns the address of a pinned copy, which lasts until the card has read it.
    fn stage(&mut self, bytes: &[u8]) -> Result<usize> {
        if self.uploads.as_ref().is_none_or(|own| own.memory.bytes() / 2 < bytes.len()) {
            // A quarter more leaves room for a batch's targets beside its inputs.
            let capacity = (bytes.len() + bytes.len() / 4).next_multiple_of(LEAST_BUFFER_BYTES);
            self.uploads = None;
            // They are the device's own, and do not count as the user's memory.
            let (pool, size) = (Arc::clone(&self.pool), 2 * capacity.min(MAX_BUFFER_BYTES));
            let memory = Ledger::new().allocate(pool, size, MemoryKind::Pinned)?;
            self.uploads = Some(Buffers { memory, current: 0, used: 0, other_is_free: None });
        }
        let buffers = self.uploads.as_mut().expect("they were just made");
        let capacity = buffers.memory.bytes() / 2;
        if buffers.used + bytes.len() > capacity {
            buffers.other_is_free.iter().try_for_each(Event::wait)?;
            buffers.other_is_free = Some(Event::record(&self.context)?);
            (buffers.current, buffers.used) = (1 - buffers.current, 0);
        }
        let address = buffers.memory.address() + buffers.current * capacity + buffers.used;
        buffers.used += bytes.len().next_multiple_of(ALIGNMENT);
        // SAFETY: that part of the pinned memory has room for the bytes, and no copy is reading it.
        unsafe { (address as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(address)
    }
}
