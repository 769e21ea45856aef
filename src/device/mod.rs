//! An opened device: its memory, and the queue on which its ops run in order.

mod linear;
mod open;
pub mod registry;

use std::sync::Arc;

use bytemuck::Pod;
pub use open::{DeviceKind, DeviceOptions};

use crate::base::{Dims, Dtype, Result, Turn, ensure};
use crate::cpu::Cpu;
use crate::memory::{Allocator, DeviceId, Ledger, MemoryKind, MemoryStats, Region, Tensor, View};
use crate::ops::elementwise::Cast;
use crate::ops::{Checked, Kernels, Operand, Prepared, Primitive, bind};

/// What a kind of hardware provides besides its kernels.
pub trait Backend: Kernels + Send {
    /// `bytes` are the elements in row-major order, and have been consumed on return.
    fn upload(&mut self, bytes: &[u8], dst: &View) -> Result;
    /// Synchronizes.
    fn download(&mut self, src: &View, bytes: &mut [u8]) -> Result;
    /// Waits for the queue, and reports a fault that it met in the data.
    fn synchronize(&mut self) -> Result;
}

impl Backend for Cpu {
    fn upload(&mut self, bytes: &[u8], dst: &View) -> Result {
        self.copy_in(bytes, dst);
        Ok(())
    }

    fn download(&mut self, src: &View, bytes: &mut [u8]) -> Result {
        self.copy_out(src, bytes);
        Ok(())
    }

    fn synchronize(&mut self) -> Result {
        Ok(())
    }
}

pub struct Device {
    kind: DeviceKind,
    ledger: Arc<Ledger>,
    allocator: Arc<dyn Allocator>,
    queue: Turn<Box<dyn Backend>>,
}

/// Matrix and vector products on a device.
pub struct Blas {
    pub device: Arc<Device>,
}

impl Device {
    pub fn kind(&self) -> DeviceKind {
        self.kind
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
            self.allocate(shape.bytes(dtype.size())?, MemoryKind::Device)?,
            0,
            dtype,
            shape,
        )
    }

    /// Checks an op and queues it.
    #[inline]
    pub fn run<O: Primitive>(&self, op: O) -> Result {
        let checked = Checked::new(&op, self.id())?;
        self.queue.take(|backend| O::launch(checked, &mut **backend))
    }

    /// Queues ops that were prepared for this device, in one turn.
    pub fn replay<'a>(&self, ops: impl IntoIterator<Item = &'a Prepared>) -> Result {
        self.queue.take(|backend| ops.into_iter().try_for_each(|op| op.launch(&mut **backend)))
    }

    pub fn synchronize(&self) -> Result {
        self.queue.take(|backend| backend.synchronize())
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
        self.queue.take(|backend| backend.download(src, bytes))
    }

    /// Reads a view of `N` f64.
    pub fn read_f64<const N: usize>(&self, src: &View) -> Result<[f64; N]> {
        let mut values = [0.0; N];
        self.read(src, &mut values)?;
        Ok(values)
    }

    /// Copies and casts from any device to this one, in order on both queues.
    pub fn copy_from(&self, source: &Self, src: &View, dst: &View) -> Result {
        if source.id() == self.id() {
            return self.run(Cast { src: *src, dst: *dst });
        }
        bind(&[Operand::input("src", src)], source.id())?;
        let op = Cast { src: src.lent_to(self.id()), dst: *dst };
        let checked = Checked::new(&op, self.id())?;
        self.queue.take_both(&source.queue, |backend, _| backend.cast(checked))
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
