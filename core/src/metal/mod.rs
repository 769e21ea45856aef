//! The Metal back end. It goes through wgpu, so that the same code runs on Vulkan elsewhere. It has
//! copies, fill, Philox and the distance field.

mod adapter;
mod budget;
mod buffers;
mod elements;
mod field;
mod queue;
mod shaders;
mod transfer;

use std::any::Any;
use std::sync::Arc;

pub use self::adapter::Adapter;
use self::buffers::Buffers;
use self::queue::Queue;
use self::shaders::Shaders;
use crate::base::{Dims, Dtype, Result, error};
use crate::cpu::{Cpu, Simd};
use crate::memory::{HostAllocator, Ledger, MemoryKind, Region, Tensor};
use crate::ops::random::{Distribution, Random};

pub struct Metal {
    queue: Arc<Queue>,
    buffers: Arc<Buffers>,
    shaders: Shaders,
    ledger: Arc<Ledger>,
    /// Rounds the value of a fill just as the CPU does, in these few bytes.
    host: (Cpu, Region),
}

impl Metal {
    pub fn open(adapter: &'static Adapter, ledger: &Arc<Ledger>) -> Result<Self> {
        let (queue, host) = (Queue::open(adapter)?, Ledger::new());
        let value = host.allocate(Arc::new(HostAllocator), size_of::<u64>(), MemoryKind::Host)?;
        Ok(Self {
            buffers: Arc::new(Buffers::new(adapter, Arc::clone(&queue))),
            shaders: Shaders::default(),
            queue,
            ledger: Arc::clone(ledger),
            host: (Cpu::new(Simd::best(), 1, &host), value),
        })
    }

    pub fn buffers(&self) -> Arc<Buffers> {
        Arc::clone(&self.buffers)
    }

    /// Queues any op that has passed its checks, if there is a shader for it.
    pub fn launch(&mut self, op: &dyn Any) -> Result {
        let bits = |op: &&Random| matches!(op.distribution, Distribution::Bits);
        if let Some(op) = op.downcast_ref() {
            self.cast(op)
        } else if let Some(op) = op.downcast_ref() {
            self.fill(op)
        } else if let Some(op) = op.downcast_ref().filter(bits) {
            self.draw(op)
        } else if let Some(op) = op.downcast_ref() {
            self.field(op)
        } else {
            Err(error!(
                Unsupported,
                "this device supports only copy, fill, Philox random bits and the field op"
            ))
        }
    }

    pub fn wait(&self) -> Result {
        self.queue.wait()
    }

    /// Packed zeros at the start of a buffer of their own, which lasts until the queue is done with it.
    fn temporary(&self, dtype: Dtype, shape: impl Into<Dims>) -> Result<Tensor> {
        let shape = shape.into();
        let bytes = shape.bytes(dtype.size())?;
        let region = self.ledger.allocate(self.buffers(), bytes, MemoryKind::Device)?;
        Tensor::packed(Arc::new(region), 0, dtype, shape)
    }
}
