//! Memory that kernels need while they run. It only grows, so a warm step allocates nothing.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::Arc;

use super::simd::Span;
use crate::base::{Context, Result};
use crate::memory::{ALIGNMENT, HostAllocator, Ledger, MemoryKind, Region};

pub struct Workspace {
    ledger: Arc<Ledger>,
    region: Option<Region>,
}

impl Workspace {
    pub fn new(ledger: Arc<Ledger>) -> Self {
        Self { ledger, region: None }
    }

    /// Makes a region of the same kind that the workspace does not keep.
    pub fn allocator(&self, bytes: usize) -> impl FnOnce() -> Result<Region> + use<> {
        let ledger = Arc::clone(&self.ledger);
        move || {
            ledger
                .allocate(Arc::new(HostAllocator), bytes, MemoryKind::Host)
                .within("a packed weight")
        }
    }

    /// At least so many bytes, which are not 0.
    pub fn region(&mut self, bytes: usize) -> Result<&Region> {
        self.slots::<u8>(1, bytes)?;
        Ok(self.region.as_ref().expect("the slot lies in it"))
    }

    /// A single slot, for the caller alone.
    pub fn table<T: Copy>(&mut self, len: usize) -> Result<&mut [T]> {
        let slot = self.slots::<T>(1, len)?.as_mut_ptr(0);
        // SAFETY: the slot lies in the region, which stays borrowed.
        Ok(unsafe { &mut *slot })
    }

    /// `count` slots of `len` elements each, holding whatever the last op left.
    pub fn slots<T: Copy>(&mut self, count: usize, len: usize) -> Result<Slots<'_, T>> {
        let pitch =
            len.saturating_mul(size_of::<T>()).min(isize::MAX as usize).next_multiple_of(ALIGNMENT);
        let bytes = pitch.saturating_mul(count);
        if bytes > self.region.as_ref().map_or(0, Region::bytes) {
            self.region = None;
            let grown = self.ledger.allocate(Arc::new(HostAllocator), bytes, MemoryKind::Host);
            self.region = Some(grown.within("the workspace")?);
        }
        let address = self.region.as_ref().map_or(ALIGNMENT, Region::address);
        Ok(Slots { address, pitch, count, len, borrowed: PhantomData })
    }
}

/// Disjoint spans. A slot belongs to one thread at a time: the team's slot of the same number, or
/// the task of that number.
pub struct Slots<'a, T> {
    address: usize,
    pitch: usize,
    count: usize,
    len: usize,
    borrowed: PhantomData<&'a T>,
}

impl<T> Slots<'_, T> {
    /// For sorting, which cells do not allow.
    pub fn as_mut_ptr(&self, slot: usize) -> *mut [T] {
        std::ptr::slice_from_raw_parts_mut(self.get(slot).as_ptr() as *mut T, self.len)
    }

    #[inline]
    pub fn get(&self, slot: usize) -> Span<'_, T> {
        assert!(slot < self.count);
        // SAFETY: the slot lies in the borrowed region, and `T` is made of plain numbers.
        unsafe {
            std::slice::from_raw_parts(
                (self.address + slot * self.pitch) as *const Cell<T>,
                self.len,
            )
        }
    }
}

/// Cuts one thread's memory into buffers that each start a cache line.
pub fn carve<T, const N: usize>(mut memory: Span<T>, lens: [usize; N]) -> [Span<T>; N] {
    lens.map(|len| memory.split_off(..len.next_multiple_of(16)).unwrap_or_default())
}

pub fn carved_len(lens: &[usize]) -> usize {
    lens.iter().fold(0, |total, len| total.saturating_add(len.div_ceil(16).saturating_mul(16)))
}
