use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::Allocator;
use crate::base::{Result, ensure, named_enum};

/// Of every allocation: a cache line, and the widest vector.
pub const ALIGNMENT: usize = 64;

named_enum! {
    pub enum MemoryKind { Device = "device", Host = "host", Pinned = "pinned", Managed = "managed" }
}

/// Tells opened devices apart, even two on the same hardware.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceId(u64);

impl DeviceId {
    pub const NONE: Self = Self(u64::MAX);

    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

#[derive(Clone, Copy, Default)]
pub struct MemoryStats {
    pub bytes_in_use: usize,
    pub peak_bytes: usize,
    pub allocations: u64,
    pub releases: u64,
}

/// Counts what one device allocates.
pub struct Ledger {
    pub device: DeviceId,
    stats: Arc<Mutex<MemoryStats>>,
}

impl Ledger {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { device: DeviceId::unique(), stats: Arc::default() })
    }

    /// For another device whose memory counts as this one's.
    pub fn companion(&self) -> Arc<Self> {
        Arc::new(Self { device: DeviceId::unique(), stats: Arc::clone(&self.stats) })
    }

    pub fn stats(&self) -> MemoryStats {
        *self.stats.lock()
    }

    pub fn allocate(
        self: &Arc<Self>,
        allocator: Arc<dyn Allocator>,
        bytes: usize,
        kind: MemoryKind,
    ) -> Result<Region> {
        ensure!(bytes <= isize::MAX as usize / 2, OutOfMemory, "cannot allocate {bytes} bytes");
        let reserved = bytes.max(1);
        let address = allocator.allocate(reserved, kind)?;
        let mut stats = self.stats.lock();
        stats.bytes_in_use += bytes;
        stats.peak_bytes = stats.peak_bytes.max(stats.bytes_in_use);
        stats.allocations += 1;

        let ledger = Arc::clone(self);
        let release = Box::new(move || {
            // SAFETY: these are the allocation's own arguments, and its region is being dropped.
            unsafe { allocator.release(address, reserved, kind) };
            let mut stats = ledger.stats.lock();
            stats.bytes_in_use -= bytes;
            stats.releases += 1;
        });
        Ok(Region { address, bytes, device: self.device, is_file: false, release: Some(release) })
    }
}

type Release = Box<dyn FnOnce() + Send + Sync>;

/// A range of addresses that stays valid until this is dropped.
pub struct Region {
    address: usize,
    bytes: usize,
    device: DeviceId,
    is_file: bool,
    release: Option<Release>,
}

impl Region {
    /// # Safety
    /// `bytes` at `address` stay valid on `device` for as long as the region lives.
    pub unsafe fn foreign(address: usize, bytes: usize, device: DeviceId) -> Self {
        Self { address, bytes, device, is_file: false, release: None }
    }

    /// It must only be read.
    pub fn of_file(mapping: memmap2::Mmap, device: DeviceId) -> Self {
        let (address, bytes) = (mapping.as_ptr() as usize, mapping.len());
        let release: Release = Box::new(move || drop(mapping));
        Self { address, bytes, device, is_file: true, release: Some(release) }
    }

    /// It is memory like any other, which starts with the file's bytes.
    pub fn of_private_file(mut mapping: memmap2::MmapMut, device: DeviceId) -> Self {
        let (address, bytes) = (mapping.as_mut_ptr() as usize, mapping.len());
        let release: Release = Box::new(move || drop(mapping));
        Self { address, bytes, device, is_file: false, release: Some(release) }
    }

    pub fn is_file(&self) -> bool {
        self.is_file
    }

    /// Has the system start reading a part of the file, and does not wait for it.
    pub fn will_need(&self, addresses: Range<usize>) {
        crate::system::will_need(addresses);
    }

    pub fn on_release(mut self, release: Release) -> Self {
        self.release = Some(release);
        self
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn device(&self) -> DeviceId {
        self.device
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if let Some(release) = self.release.take() {
            release();
        }
    }
}
