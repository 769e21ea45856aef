//! How much memory a GPU lets this process use. wgpu does not say, so the system is asked.

#[derive(Default)]
pub struct Budget {
    pub total: usize,
    pub free: usize,
}

#[cfg(target_vendor = "apple")]
pub fn budget(adapter: &wgpu::Adapter) -> Budget {
    use objc2_metal::MTLDevice;

    // SAFETY: the adapter is only queried.
    let Some(adapter) = (unsafe { adapter.as_hal::<wgpu::hal::api::Metal>() }) else {
        return Budget::default();
    };
    let device = adapter.raw_device();
    let total = device.recommendedMaxWorkingSetSize() as usize;
    Budget { total, free: total.saturating_sub(device.currentAllocatedSize()) }
}

/// Of the largest heap on the device.
#[cfg(not(target_vendor = "apple"))]
pub fn budget(adapter: &wgpu::Adapter) -> Budget {
    use ash::vk;

    // SAFETY: the adapter is only queried.
    let Some(adapter) = (unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }) else {
        return Budget::default();
    };
    let (instance, device) = (adapter.shared_instance(), adapter.raw_physical_device());
    let is_counted = instance.instance_api_version() >= vk::API_VERSION_1_1
        && adapter.physical_device_capabilities().supports_extension(ash::ext::memory_budget::NAME);
    let mut counts = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    // SAFETY: the device is of this instance, and the second query is made only where it exists.
    let memory = unsafe {
        if is_counted {
            let mut chain = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut counts);
            instance.raw_instance().get_physical_device_memory_properties2(device, &mut chain);
        }
        instance.raw_instance().get_physical_device_memory_properties(device)
    };
    let heaps = memory.memory_heaps_as_slice().iter().enumerate();
    let local = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    local.max_by_key(|(_, heap)| heap.size).map_or_else(Budget::default, |(index, heap)| {
        let left = counts.heap_budget[index].saturating_sub(counts.heap_usage[index]);
        Budget {
            total: heap.size as usize,
            free: if is_counted { left } else { heap.size } as usize,
        }
    })
}
