use std::alloc::{self, Layout};

use super::{ALIGNMENT, Allocator, Heap, MemoryKind, View};
use crate::base::{Result, ensure};
use crate::system;

/// From here on a block is mapped: its zeros are free, and it returns to the system on release.
const MAPPED_BYTES: usize = 256 << 10;

/// Ordinary process memory.
pub struct HostAllocator;

impl Allocator for HostAllocator {
    fn allocate(&self, bytes: usize, _: MemoryKind) -> Result<usize> {
        let address = if bytes >= MAPPED_BYTES {
            system::map_zeros(bytes)
        } else {
            // SAFETY: the size is not zero.
            unsafe { alloc::alloc_zeroed(small_layout(bytes)) as usize }
        };
        ensure!(address != 0, OutOfMemory, "cannot allocate {bytes} bytes of host memory");
        Ok(address)
    }

    unsafe fn release(&self, address: usize, bytes: usize, _: MemoryKind) {
        // SAFETY: the size selects the same way in which `allocate` got the block.
        unsafe {
            if bytes >= MAPPED_BYTES {
                system::unmap(address, bytes);
            } else {
                alloc::dealloc(address as *mut u8, small_layout(bytes));
            }
        }
    }
}

impl Heap for HostAllocator {
    unsafe fn clear(&self, address: usize, bytes: usize, _: MemoryKind) -> Result {
        // SAFETY: the caller vouches for the block.
        unsafe { (address as *mut u8).write_bytes(0, bytes) };
        Ok(())
    }

    fn wait(&self) {}
}

/// The bytes of a packed view that belongs to a CPU device, whose lock the caller holds.
pub fn with_host_bytes<R>(view: &View, work: impl FnOnce(&[u8]) -> R) -> R {
    assert!(view.is_packed());
    // SAFETY: the view is these bytes, which no op changes while the lock is held.
    work(unsafe { std::slice::from_raw_parts(first_byte(view), view.bytes()) })
}

/// [`with_host_bytes`], to write them.
pub fn with_host_bytes_mut<R>(view: &View, work: impl FnOnce(&mut [u8]) -> R) -> R {
    assert!(view.is_packed() && view.is_writable());
    // SAFETY: the view is these bytes, which no op touches while the lock is held.
    work(unsafe { std::slice::from_raw_parts_mut(first_byte(view), view.bytes()) })
}

/// An empty view may be at address 0, where no slice can start.
fn first_byte(view: &View) -> *mut u8 {
    view.address().max(1) as *mut u8
}

fn small_layout(bytes: usize) -> Layout {
    Layout::from_size_align(bytes, ALIGNMENT).expect("the size is small")
}
