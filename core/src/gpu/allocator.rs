//! A GPU's allocator. Freeing device memory would wait for the whole card, so freed blocks are kept
//! for later requests; with one stream, their next use is ordered after their last.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::context::Context;
use crate::base::{Context as _, ErrorKind, Result};
use crate::memory::{Allocator, Heap, MemoryKind};

pub struct Pool {
    context: Arc<Context>,
    /// The addresses of free blocks, by their size.
    kept: Mutex<HashMap<usize, Vec<usize>>>,
}

/// Eight sizes to each doubling, so that a block wastes at most an eighth.
fn block_size(bytes: usize) -> usize {
    bytes.next_multiple_of((1 << bytes.ilog2() >> 3).max(512))
}

impl Pool {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, kept: Mutex::default() }
    }

    /// What the card has free, and what this pool would give back.
    pub fn free_memory(&self) -> Result<usize> {
        let kept: usize = self.kept.lock().iter().map(|(size, blocks)| size * blocks.len()).sum();
        Ok(kept + self.context.with(|driver| driver.free_memory())?)
    }

    /// Runs a call that takes the card's memory, and if that has run out, once more without the kept
    /// blocks. The call must have no effect when it fails, and this thread must not be capturing.
    pub fn retrying_after_release<R>(&self, mut call: impl FnMut() -> Result<R>) -> Result<R> {
        match call() {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.give_back();
                call()
            }
            outcome => outcome,
        }
    }

    pub fn give_back(&self) {
        let kept = std::mem::take(&mut *self.kept.lock());
        self.wait();
        for address in kept.into_values().flatten() {
            self.context.clean_up(|driver| driver.free(address, MemoryKind::Device));
        }
    }
}

impl Allocator for Pool {
    fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<usize> {
        let size = if kind == MemoryKind::Device { block_size(bytes) } else { bytes };
        let reused = self
            .kept
            .lock()
            .get_mut(&size)
            .filter(|_| kind == MemoryKind::Device)
            .and_then(Vec::pop);
        let fresh = || self.context.with(|driver| driver.allocate(size, kind));
        let address = reused
            .map_or_else(|| self.retrying_after_release(fresh), Ok)
            .within(format_args!("cannot allocate {bytes} bytes of {kind} memory"))?;
        // SAFETY: the block is new, and goes back unused if it cannot be cleared.
        unsafe {
            self.clear(address, bytes, kind).inspect_err(|_| self.release(address, bytes, kind))
        }
        .map(|()| address)
    }

    unsafe fn release(&self, address: usize, bytes: usize, kind: MemoryKind) {
        if kind == MemoryKind::Device {
            return self.kept.lock().entry(block_size(bytes)).or_default().push(address);
        }
        self.wait();
        self.context.clean_up(|driver| driver.free(address, kind));
    }
}

impl Heap for Pool {
    /// Memory that the host can touch is clear on return; the rest is cleared in the stream's order.
    unsafe fn clear(&self, address: usize, bytes: usize, kind: MemoryKind) -> Result {
        if kind == MemoryKind::Pinned {
            // SAFETY: the caller vouches for the block, which is the host's memory.
            unsafe { (address as *mut u8).write_bytes(0, bytes) };
            return Ok(());
        }
        self.context.with(|driver| driver.clear(address, bytes, self.context.stream))?;
        if kind == MemoryKind::Device { Ok(()) } else { self.context.synchronize() }
    }

    fn wait(&self) {
        self.context.clean_up(|driver| driver.synchronize(self.context.stream));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.give_back();
    }
}
