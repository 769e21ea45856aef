//! An opened device: its memory, and the queue on which its ops run in order.

mod backend;
mod built_in;
mod collective;
mod compose;
mod copy;
mod discovery;
mod layers;
#[cfg(feature = "metal")]
mod metal;
mod nccl;
mod open;
mod profile;
mod quantized;
mod queue;
pub mod registry;
mod relevance;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytemuck::Pod;
pub use collective::{Collective, Link, Marks, Transport};
pub use discovery::{Criterion, Location, Properties};
pub use nccl::Nccl;
pub use open::{DeviceKind, DeviceOptions, default_threads};
pub use profile::Profile;
pub use relevance::{Applied, Bound};

use self::backend::Backend;
use self::queue::Queue;
use crate::base::{Dims, Dtype, ErrorKind, Lock, Result, ensure};
use crate::cpu::{SimdLevel, is_helper_thread};
pub use crate::gpu::Recording;
use crate::gpu::{Context, Event, Gpu, Pool};
use crate::memory::{
    Allocator, DeviceId, Heap, Ledger, MemoryKind, MemoryStats, Region, Tensor, View,
};
use crate::ops::matmul::MathMode;
use crate::ops::{Checked, Operand, Prepared, Primitive, Runnable, bind};

pub struct Device {
    location: Location,
    queue: Lock<Queue>,
    ledger: Arc<Ledger>,
    heap: Arc<dyn Heap>,
    /// The heap, unless the host brought an allocator.
    allocator: Arc<dyn Allocator>,
    /// A CPU's threads and SIMD level.
    cpu: Option<(usize, SimdLevel)>,
    gpu: Option<GpuParts>,
    /// Owns a GPU's pageable host memory, so that no kernel is ever given any.
    host: Option<Arc<Device>>,
    /// What its tensors are allocated as: host memory, if it is that owner.
    memory_kind: MemoryKind,
    late_faults: AtomicU64,
}

struct GpuParts {
    context: Arc<Context>,
    pool: Arc<Pool>,
}

/// Matrix and vector products on a device.
pub struct Blas {
    pub device: Arc<Device>,
    pub math: MathMode,
}

impl Device {
    pub fn kind(&self) -> DeviceKind {
        self.location.kind
    }

    pub fn location(&self) -> Location {
        self.location
    }

    pub fn properties(&self) -> Result<Properties> {
        let (threads, simd) = self.cpu.unzip();
        Ok(Properties { threads: threads.unwrap_or(0), simd, ..self.location.properties()? })
    }

    pub fn free_memory(&self) -> Result<usize> {
        self.gpu.as_ref().map_or_else(|| self.location.free_memory(), |gpu| gpu.pool.free_memory())
    }

    pub fn stream(&self) -> Option<usize> {
        self.gpu.as_ref().map(|gpu| gpu.context.stream)
    }

    /// The device that buffers of this kind belong to.
    pub fn owner_of(self: Arc<Self>, kind: MemoryKind) -> Arc<Self> {
        self.host.clone().filter(|_| kind == MemoryKind::Host).unwrap_or(self)
    }

    pub fn require_addresses(&self) -> Result {
        let kind = self.kind();
        ensure!(
            !kind.is_portable(),
            Unsupported,
            "the memory of a {kind} device cannot be accessed by pointer"
        );
        Ok(())
    }

    /// The CPU that owns this device's host memory.
    pub fn host(self: &Arc<Self>) -> &Arc<Self> {
        self.host.as_ref().unwrap_or(self)
    }

    /// Runs tasks `0..count` on that CPU's threads.
    pub fn share_on_host(self: &Arc<Self>, count: usize, task: &(dyn Fn(usize) + Sync)) -> Result {
        self.host().queue.take(|backend| {
            backend.share_out(count, task);
            Ok(())
        })
    }

    /// Whether allocating calls the host.
    pub fn borrows_memory(&self) -> bool {
        !std::ptr::addr_eq(Arc::as_ptr(&self.allocator), Arc::as_ptr(&self.heap))
    }

    /// For releasing the host's memory after its last queued use.
    pub fn heap(&self) -> Arc<dyn Heap> {
        Arc::clone(&self.heap)
    }

    #[inline]
    pub fn id(&self) -> DeviceId {
        self.ledger.device
    }

    pub fn memory_stats(&self) -> MemoryStats {
        self.ledger.stats()
    }

    /// Zeroed memory.
    pub fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<Arc<Region>> {
        self.ledger.allocate(Arc::clone(&self.allocator), bytes, kind).map(Arc::new)
    }

    /// A packed tensor of zeros.
    pub fn tensor(&self, dtype: Dtype, shape: impl Into<Dims>) -> Result<Tensor> {
        let shape = shape.into();
        Tensor::packed(
            self.allocate(shape.bytes(dtype.size())?, self.memory_kind)?,
            0,
            dtype,
            shape,
        )
    }

    /// Checks an op and queues it.
    #[inline]
    pub fn run(&self, op: impl Primitive) -> Result {
        self.launch(&op)
    }

    /// [`Self::run`] without a move.
    #[inline]
    pub fn launch<O: Primitive>(&self, op: &O) -> Result {
        let checked = Checked::new(op, self.id())?;
        self.launch_checked(checked.erased())
    }

    fn launch_checked(&self, op: Checked<dyn Runnable>) -> Result {
        self.queue.take(|queue| queue.launch(op))
    }

    /// [`Self::launch`] on a CPU that is idle; `None` if this is not one.
    #[inline]
    pub fn launch_at_once<O: Primitive>(&self, op: &O) -> Option<Result> {
        self.cpu?;
        self.queue.try_take(|queue| queue.launch(Checked::new(op, self.id())?.erased()))
    }

    /// Queues ops that were prepared for this device, under one lock.
    pub fn replay<'a>(&self, ops: impl IntoIterator<Item = &'a Prepared>) -> Result {
        self.sequence(|| {
            self.queue.take(|queue| {
                ops.into_iter().try_for_each(|op| {
                    queue.launch(op.op()).map(|()| op.visit_spent(|view| queue.discard(view)))
                })
            })
        })
    }

    /// Runs `work`, which replays the same ops each time until the recording is cleared, and says
    /// whether it has replayed all of them. A GPU then repeats their launches instead.
    pub fn recorded(&self, recording: &mut Recording, work: &dyn Fn() -> Result<bool>) -> Result {
        if self.gpu.is_none() {
            return work().map(drop);
        }
        self.sequence(|| {
            if self.on_gpu(|gpu| gpu.repeat(recording))? {
                return Ok(());
            }
            let start = self.on_gpu(Gpu::start_recording)?;
            if work()? { self.on_gpu(|gpu| gpu.end_recording(start, recording)) } else { Ok(()) }
        })
    }

    /// Runs ops that are likely to come again, which a GPU then replays as one graph. No other
    /// thread gets the lock meanwhile, so `work` must not call the host. Nor may it drop a tensor,
    /// whose memory could be cleared for its next owner before the collected ops have run.
    pub fn sequence<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        // A helper runs beside the host's callback, whose own GPU calls a capture could make fail.
        let may_capture = !is_helper_thread();
        self.queue.hold(|| {
            let has_begun = self.queue.take(|queue| {
                Ok(queue.replays_graphs().then(|| queue.begin_sequence(may_capture)).is_some())
            })?;
            let result = work();
            let ended =
                if has_begun { self.queue.take(|queue| queue.end_sequence()) } else { Ok(()) };
            result.and_then(|result| ended.map(|()| result))
        })
    }

    /// Makes the graphs that a helper's sequences had to leave.
    pub fn capture_postponed(&self) -> Result {
        self.gpu.iter().try_for_each(|_| self.queue.take(|queue| queue.capture_postponed()))
    }

    pub fn synchronize(&self) -> Result {
        self.waiting(|backend| backend.synchronize())
    }

    pub fn start_profile(&self) -> Result {
        self.queue.hold(|| self.synchronize().and_then(|()| self.queue.take(Queue::start_profile)))
    }

    pub fn stop_profile(&self) -> Result<Profile> {
        self.queue.take(Queue::stop_profile)
    }

    /// How many faults in the data a synchronization has reported, after their ops had returned.
    pub fn late_faults(&self) -> u64 {
        self.late_faults.load(Relaxed)
    }

    fn waiting(&self, wait: impl FnOnce(&mut dyn Backend) -> Result) -> Result {
        self.queue.take(|backend| {
            wait(&mut **backend).inspect_err(|error| {
                self.late_faults.fetch_add((error.kind() == ErrorKind::Data).into(), Relaxed);
            })
        })
    }

    pub fn write<T: Pod>(&self, dst: &View, values: &[T]) -> Result {
        let bytes = bytemuck::cast_slice(values);
        expect_bytes(dst, bytes.len())?;
        bind(&[Operand::output("tensor", dst)], self.id())?;
        self.queue.take(|backend| backend.upload(bytes, dst))
    }

    pub fn read<T: Pod>(&self, src: &View, values: &mut [T]) -> Result {
        let bytes = bytemuck::cast_slice_mut(values);
        expect_bytes(src, bytes.len())?;
        bind(&[Operand::input("tensor", src)], self.id())?;
        self.waiting(|backend| backend.download(src, bytes))
    }

    /// Reads a packed view that the library keeps for itself. A fault in the data stays pending.
    pub fn peek<T: Pod>(&self, src: &View) -> Result<T> {
        let mut value = T::zeroed();
        expect_bytes(src, size_of::<T>())?;
        self.queue
            .take(|backend| backend.peek(src, bytemuck::bytes_of_mut(&mut value)))
            .map(|()| value)
    }

    /// The point in a GPU's stream after all that has been queued so far.
    pub fn mark(&self) -> Result<Event> {
        self.on_gpu(Gpu::mark)
    }

    fn on_gpu<R>(&self, work: impl FnOnce(&mut Gpu) -> Result<R>) -> Result<R> {
        self.queue.take(|backend| work(backend.as_gpu().expect("the caller has a GPU")))
    }

    /// Reads a view of `N` f64.
    pub fn read_f64<const N: usize>(&self, src: &View) -> Result<[f64; N]> {
        let mut values = [0.0; N];
        self.read(src, &mut values)?;
        Ok(values)
    }
}

pub fn expect_bytes(view: &View, bytes: usize) -> Result {
    let (shape, dtype, expected) = (view.shape(), view.dtype(), view.bytes());
    ensure!(
        bytes == expected,
        Shape,
        "bytes is {bytes}, expected {expected} for shape {shape} of {dtype}"
    );
    Ok(())
}
