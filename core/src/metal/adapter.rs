//! The GPUs that wgpu finds.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use once_cell::sync::Lazy;
use pollster::block_on;
use wgpu::{Backends, Instance, InstanceDescriptor, InstanceFlags};

use super::budget::budget;
use crate::base::{Result, ensure};

/// Otherwise the devices are Vulkan's.
const IS_METAL: bool = cfg!(target_vendor = "apple");

pub struct Adapter {
    pub(super) raw: wgpu::Adapter,
    /// By all the devices that are open on it.
    pub(super) bytes_in_use: AtomicUsize,
}

impl Adapter {
    /// An error if there is none.
    pub fn all() -> Result<&'static [Self]> {
        static ALL: Lazy<Vec<Adapter>> = Lazy::new(|| {
            let backends = if IS_METAL { Backends::METAL } else { Backends::VULKAN };
            let instance = Instance::new(InstanceDescriptor {
                backends,
                flags: InstanceFlags::empty(),
                ..InstanceDescriptor::new_without_display_handle()
            });
            let found = block_on(instance.enumerate_adapters(backends));
            found.into_iter().map(|raw| Adapter { raw, bytes_in_use: 0.into() }).collect()
        });
        let advice = if IS_METAL { "" } else { "; install libvulkan and a driver" };
        ensure!(!ALL.is_empty(), Unavailable, "the system offers no GPU{advice}");
        Ok(&ALL)
    }

    pub fn name(&self) -> String {
        self.raw.get_info().name
    }

    pub fn threads_per_block(&self) -> u32 {
        self.raw.limits().max_compute_invocations_per_workgroup
    }

    pub fn total_memory(&self) -> usize {
        budget(&self.raw).total
    }

    /// Not every driver counts what is in use, so the library's own count bounds it too.
    pub fn free_memory(&self) -> usize {
        let budget = budget(&self.raw);
        budget.free.min(budget.total.saturating_sub(self.bytes_in_use.load(Relaxed)))
    }
}
