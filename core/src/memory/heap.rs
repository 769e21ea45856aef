//! Where memory comes from.

use std::sync::Arc;

use super::MemoryKind;
use crate::base::Result;

pub trait Allocator: Send + Sync {
    /// The address of `bytes` (not 0), aligned to [`super::ALIGNMENT`].
    fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<usize>;

    /// # Safety
    /// The arguments describe a live allocation from this allocator that no later op uses.
    unsafe fn release(&self, address: usize, bytes: usize, kind: MemoryKind);
}

/// A device's own allocator, whose memory starts as zeros and is released in the queue's order.
pub trait Heap: Allocator {
    /// # Safety
    /// The range is memory of that kind on this device, which nothing else uses yet.
    unsafe fn clear(&self, address: usize, bytes: usize, kind: MemoryKind) -> Result;

    /// Returns when no op that is queued now can still touch memory.
    fn wait(&self);
}

/// The host's allocator, made to keep the promises of a heap.
pub struct Borrowing {
    pub lender: Arc<dyn Allocator>,
    pub heap: Arc<dyn Heap>,
}

impl Allocator for Borrowing {
    fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<usize> {
        let address = self.lender.allocate(bytes, kind)?;
        // SAFETY: the block is new, and goes back unused if it cannot be cleared.
        unsafe {
            self.heap
                .clear(address, bytes, kind)
                .inspect_err(|_| self.release(address, bytes, kind))
        }
        .map(|()| address)
    }

    unsafe fn release(&self, address: usize, bytes: usize, kind: MemoryKind) {
        self.heap.wait();
        // SAFETY: the caller vouches for the block, and the queue is done with it.
        unsafe { self.lender.release(address, bytes, kind) };
    }
}
