//! An open wgpu device. Left alone it would panic on an error, so errors are caught and kept here.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::Mutex;
use pollster::block_on;
use wgpu::{
    Buffer, BufferDescriptor, BufferUsages, CommandEncoder, DeviceDescriptor, ErrorFilter,
    MemoryHints, PollType,
};

use super::Adapter;
use crate::base::{Error, Result, ensure, error};

/// Offsets within a binding must fit the shaders' 32 bits.
const MAX_BINDING: u64 = 1 << 30;

pub struct Queue {
    pub device: wgpu::Device,
    pub raw: wgpu::Queue,
    /// The most bytes that a shader can be given of one buffer, and what their start is a multiple of.
    pub max_binding: usize,
    pub alignment: usize,
    faults: Arc<Mutex<Faults>>,
}

#[derive(Default)]
struct Faults {
    unreported: Option<Error>,
    loss: Option<String>,
}

impl Queue {
    pub fn open(adapter: &Adapter) -> Result<Arc<Self>> {
        let limits = adapter.raw.limits();
        let request = adapter.raw.request_device(&DeviceDescriptor {
            required_limits: limits.clone(),
            memory_hints: MemoryHints::MemoryUsage,
            ..Default::default()
        });
        let (device, raw) = block_on(request).map_err(|error| error!(Unavailable, "{error}"))?;
        let faults = Arc::new(Mutex::new(Faults::default()));
        let (for_errors, for_loss) = (Arc::clone(&faults), Arc::clone(&faults));
        device.on_uncaptured_error(Arc::new(move |error| {
            for_errors.lock().unreported.get_or_insert_with(|| match error {
                wgpu::Error::OutOfMemory { .. } => {
                    error!(OutOfMemory, "the device is out of memory")
                }
                _ => error!(Backend, "{error}"),
            });
        }));
        device.set_device_lost_callback(move |_, cause| for_loss.lock().loss = Some(cause));
        Ok(Arc::new(Self {
            device,
            raw,
            max_binding: limits.max_storage_buffer_binding_size.min(MAX_BINDING) as usize,
            alignment: limits.min_storage_buffer_offset_alignment as usize,
            faults,
        }))
    }

    /// Reports the first error since the last call. A loss stays.
    pub fn status(&self) -> Result {
        let mut faults = self.faults.lock();
        if let Some(cause) = &faults.loss {
            return Err(error!(DeviceLost, "the device was lost: {cause}"));
        }
        faults.unreported.take().map_or(Ok(()), Err)
    }

    /// Of zeros, in whole words.
    pub fn buffer(&self, bytes: usize, usage: BufferUsages) -> Result<Buffer> {
        let size = (bytes as u64).next_multiple_of(wgpu::COPY_BUFFER_ALIGNMENT);
        let most = self.device.limits().max_buffer_size;
        ensure!(
            size <= most,
            OutOfMemory,
            "{bytes} bytes exceed the device's largest buffer size of {most}"
        );
        let scope = self.device.push_error_scope(ErrorFilter::OutOfMemory);
        let description = BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        let buffer = self.device.create_buffer(&description);
        ensure!(block_on(scope.pop()).is_none(), OutOfMemory, "cannot allocate {bytes} bytes");
        self.status().map(|()| buffer)
    }

    /// Queues the commands that `record` gives.
    pub fn submit(&self, record: impl FnOnce(&mut CommandEncoder) -> Result) -> Result {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        record(&mut encoder)?;
        self.raw.submit([encoder.finish()]);
        self.status()
    }

    /// Also lets wgpu release the buffers that have been freed.
    pub fn idle(&self) -> Result {
        // On a lost device it panics, and may not call back.
        let poll = AssertUnwindSafe(|| self.device.poll(PollType::wait_indefinitely()));
        let Ok(waited) = catch_unwind(poll) else {
            self.faults.lock().loss.get_or_insert_with(|| "waiting for it failed".to_owned());
            return self.status();
        };
        waited.map(drop).map_err(|error| error!(Backend, "{error}"))
    }

    pub fn wait(&self) -> Result {
        let waited = self.idle();
        self.status().and(waited)
    }
}
