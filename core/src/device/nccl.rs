//! NCCL as a collective's transport. Roll calls and the sums of a gradient take a stream of their
//! own, so that they need not wait for the rest of the backward pass.

use std::sync::Arc;
use std::time::Duration;

use super::collective::{Transport, most_numbers};
use super::{Device, DeviceKind};
use crate::base::{Dtype, Result, error};
use crate::gpu::driver::nccl::{Communicator, UniqueId};
use crate::gpu::driver::{Handle, delay_until};
use crate::gpu::{Context, Event};
use crate::memory::{MemoryKind, Tensor, View, with_host_bytes, with_host_bytes_mut};

pub struct Nccl {
    device: Arc<Device>,
    context: Arc<Context>,
    /// Until a transfer fails.
    communicator: Option<Communicator>,
    timeout: Duration,
    side_stream: Handle,
    /// The stream of the latest transfer.
    busy_stream: Handle,
    /// For roll calls: in pinned memory, and on the card.
    numbers: [Tensor; 2],
}

impl Nccl {
    pub fn join(
        device: Arc<Device>,
        id: UniqueId,
        (rank, ranks): (usize, usize),
        timeout: Duration,
    ) -> Result<Self> {
        let gpu = device.gpu.as_ref().filter(|_| device.kind() == DeviceKind::Cuda);
        let gpu = gpu.ok_or_else(|| {
            error!(Unsupported, "device is {}, but NCCL needs a CUDA device", device.location())
        })?;
        let count = most_numbers(ranks);
        let pinned = device.allocate(count * size_of::<f64>(), MemoryKind::Pinned)?;
        let numbers = [
            Tensor::packed(pinned, 0, Dtype::F64, [count].into())?,
            device.tensor(Dtype::F64, [count])?,
        ];
        // NCCL allocates its buffers now, and one rank cannot try again alone.
        gpu.pool.give_back();
        let context = Arc::clone(&gpu.context);
        let side_stream = context.with(|driver| driver.create_stream())?;
        let (communicator, busy_stream) = (None, side_stream);
        let mut own =
            Self { device, context, communicator, timeout, side_stream, busy_stream, numbers };
        own.communicator = Some(own.context.with(|_| Communicator::join(id, rank, ranks))?);
        Ok(own)
    }

    /// After a failure the stream is only free again once the communicator is aborted.
    fn run(&mut self, stream: Handle, work: &dyn Fn(&Communicator, Handle) -> Result) -> Result {
        self.busy_stream = stream;
        let communicator = self.communicator.as_ref().expect("a failed collective is not used");
        self.context
            .with(|_| work(communicator, stream))
            .inspect_err(|_| self.end(Communicator::abort))
    }

    fn end(&mut self, how: fn(Communicator) -> Result) {
        self.context.clean_up(|_| self.communicator.take().map_or(Ok(()), how));
    }
}

impl Transport for Nccl {
    fn device(&self) -> Option<&Arc<Device>> {
        Some(&self.device)
    }

    fn sum(&mut self, data: &View) -> Result {
        self.run(self.context.stream, &|own, stream| own.sum(data, None, stream))
    }

    fn sum_numbers(&mut self, numbers: &mut [f64]) -> Result {
        let [pinned, on_card] = self.numbers.each_ref().map(|own| own.slice(0..numbers.len()));
        with_host_bytes_mut(&pinned, |bytes| bytes.copy_from_slice(bytemuck::cast_slice(numbers)));
        let context = Arc::clone(&self.context);
        self.run(self.side_stream, &|own, stream| {
            let copy = |dst: &View, src: &View| {
                context
                    .with(|driver| driver.copy(dst.address(), src.address(), src.bytes(), stream))
            };
            copy(&on_card, &pinned)?;
            own.sum(&on_card, None, stream)?;
            copy(&pinned, &on_card)
        })?;
        self.wait()?;
        with_host_bytes(&pinned, |bytes| bytemuck::cast_slice_mut(numbers).copy_from_slice(bytes));
        Ok(())
    }

    fn sum_after(&mut self, data: &View, weight: f64, event: &Event) -> Result {
        self.run(self.side_stream, &|own, stream| {
            delay_until(stream, event.handle).and_then(|()| own.sum(data, Some(weight), stream))
        })
    }

    fn broadcast(&mut self, data: &View) -> Result {
        self.run(self.context.stream, &|own, stream| own.broadcast(data, stream))
    }

    fn wait(&mut self) -> Result {
        let timeout = self.timeout;
        self.run(self.busy_stream, &|own, stream| own.wait(stream, timeout))
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        self.end(Communicator::destroy);
        // After an abort, a copy into the pinned numbers may still be queued.
        let stream = self.side_stream;
        self.context
            .clean_up(|driver| driver.synchronize(stream).and(driver.destroy_stream(stream)));
    }
}
