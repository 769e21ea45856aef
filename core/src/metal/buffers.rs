//! wgpu's buffers have no addresses, while views and their checks go by address. So each buffer gets
//! a range of its own, above any that the host can use.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use wgpu::{Buffer, BufferUsages};

use super::Adapter;
use super::queue::Queue;
use crate::base::{Result, ensure, error};
use crate::memory::{ALIGNMENT, Allocator, Heap, MemoryKind, View};

const FIRST_ADDRESS: usize = 1 << 60;

pub struct Buffers {
    adapter: &'static Adapter,
    queue: Arc<Queue>,
    by_address: Mutex<BTreeMap<usize, Buffer>>,
}

/// Some bytes of a buffer.
#[derive(Clone)]
pub(super) struct Place {
    pub buffer: Buffer,
    pub bytes: Range<usize>,
}

impl Buffers {
    pub(super) fn new(adapter: &'static Adapter, queue: Arc<Queue>) -> Self {
        Self { adapter, queue, by_address: Mutex::default() }
    }

    /// From the view's first element to the end of its last.
    pub(super) fn locate(&self, view: &View) -> Place {
        let (buffers, addresses) = (self.by_address.lock(), view.addresses());
        let found = buffers.range(..=addresses.start).next_back();
        let (start, buffer) = found.expect("the binder has checked the view's device");
        Place { buffer: buffer.clone(), bytes: addresses.start - start..addresses.end - start }
    }
}

impl Allocator for Buffers {
    fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<usize> {
        ensure!(kind == MemoryKind::Device, Unsupported, "this device has no {kind} memory");
        if bytes > self.adapter.free_memory() {
            self.queue.idle()?;
            let free = self.adapter.free_memory();
            ensure!(bytes <= free, OutOfMemory, "cannot allocate {bytes} bytes: {free} are free");
        }
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let buffer = self.queue.buffer(bytes, usage)?;
        let mut buffers = self.by_address.lock();
        // The gap keeps an empty view at a buffer's end from naming the next one.
        let after = |(start, last): (&usize, &Buffer)| start + last.size() as usize + 1;
        let address =
            buffers.last_key_value().map_or(FIRST_ADDRESS, after).next_multiple_of(ALIGNMENT);
        buffers.insert(address, buffer);
        self.adapter.bytes_in_use.fetch_add(bytes, Relaxed);
        Ok(address)
    }

    /// wgpu keeps the buffer for as long as a queued command uses it.
    unsafe fn release(&self, address: usize, bytes: usize, _: MemoryKind) {
        self.by_address.lock().remove(&address);
        self.adapter.bytes_in_use.fetch_sub(bytes, Relaxed);
    }
}

impl Heap for Buffers {
    unsafe fn clear(&self, _: usize, _: usize, _: MemoryKind) -> Result {
        Err(error!(Unsupported, "this device cannot use the caller's memory"))
    }

    fn wait(&self) {
        // A device that fails here touches no memory any more.
        drop(self.queue.idle());
    }
}
