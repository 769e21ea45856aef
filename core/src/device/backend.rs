//! What a kind of hardware provides.

use std::any::Any;

use crate::base::Result;
use crate::cpu::Cpu;
use crate::gpu::Gpu;
use crate::memory::View;
use crate::ops::elementwise::{Cast, Kernels as _};
use crate::ops::{Checked, Kernels};

/// How a back end takes its ops.
pub enum Repertoire<'a> {
    Complete(&'a mut dyn Kernels),
    #[cfg_attr(not(feature = "metal"), expect(dead_code))]
    Partial(&'a mut dyn SomeKernels),
}

pub trait SomeKernels {
    /// Queues an op that has passed its checks, or says that it is unsupported.
    fn launch(&mut self, op: &dyn Any) -> Result;
}

pub trait Backend: Send {
    fn repertoire(&mut self) -> Repertoire<'_>;
    /// `bytes` are the elements in row-major order, and have been consumed on return.
    fn upload(&mut self, bytes: &[u8], dst: &View) -> Result;
    /// Synchronizes.
    fn download(&mut self, src: &View, bytes: &mut [u8]) -> Result;
    /// A cast that may be between kinds of memory, for which a GPU has engines of its own.
    fn transfer(&mut self, op: Checked<Cast>) -> Result;
    /// Waits for the queue, and reports a fault that it met in the data.
    fn synchronize(&mut self) -> Result;

    /// [`Self::download`] of a packed view, which leaves a fault in the data for a later call to report.
    fn peek(&mut self, src: &View, bytes: &mut [u8]) -> Result {
        self.download(src, bytes)
    }

    /// Nothing reads these elements again before it writes them.
    fn discard(&mut self, _view: &View) {}

    fn as_gpu(&mut self) -> Option<&mut Gpu> {
        None
    }

    /// Runs tasks of the host, on its threads if it has any.
    fn share_out(&mut self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        (0..count).for_each(task);
    }

    /// Ops from here to the matching end are likely to come again just so.
    fn begin_sequence(&mut self, _may_capture: bool) {}

    fn capture_postponed(&mut self) -> Result {
        Ok(())
    }

    fn end_sequence(&mut self) -> Result {
        Ok(())
    }
}

impl Backend for Cpu {
    fn repertoire(&mut self) -> Repertoire<'_> {
        Repertoire::Complete(self)
    }

    fn upload(&mut self, bytes: &[u8], dst: &View) -> Result {
        self.copy_in(bytes, dst);
        Ok(())
    }

    fn download(&mut self, src: &View, bytes: &mut [u8]) -> Result {
        self.copy_out(src, bytes);
        Ok(())
    }

    fn transfer(&mut self, op: Checked<Cast>) -> Result {
        self.cast(op)
    }

    fn share_out(&mut self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        self.share(count, task);
    }

    fn synchronize(&mut self) -> Result {
        Ok(())
    }
}

impl Backend for Gpu {
    fn repertoire(&mut self) -> Repertoire<'_> {
        Repertoire::Complete(self)
    }

    fn upload(&mut self, bytes: &[u8], dst: &View) -> Result {
        self.copy_in(bytes, dst)
    }

    fn download(&mut self, src: &View, bytes: &mut [u8]) -> Result {
        self.copy_out(src, bytes)
    }

    fn transfer(&mut self, op: Checked<Cast>) -> Result {
        let is_plain = op.src.dtype() == op.dst.dtype() && op.src.is_packed() && op.dst.is_packed();
        if is_plain { self.copy_packed(&op.src, &op.dst) } else { self.cast(op) }
    }

    fn synchronize(&mut self) -> Result {
        self.wait()
    }

    fn peek(&mut self, src: &View, bytes: &mut [u8]) -> Result {
        Gpu::peek(self, src, bytes)
    }

    fn discard(&mut self, view: &View) {
        Gpu::discard(self, view);
    }

    fn as_gpu(&mut self) -> Option<&mut Gpu> {
        Some(self)
    }

    fn begin_sequence(&mut self, may_capture: bool) {
        Gpu::begin_sequence(self, may_capture);
    }

    fn capture_postponed(&mut self) -> Result {
        Gpu::capture_postponed(self)
    }

    fn end_sequence(&mut self) -> Result {
        Gpu::end_sequence(self)
    }
}
