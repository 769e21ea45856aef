//! The GPU back end, for CUDA and HIP alike.

mod allocator;
mod arguments;
mod attention;
mod cache;
mod chain;
mod channel_norm;
mod constants;
mod context;
mod conv;
pub mod driver;
mod elementwise;
mod epilogue;
mod event;
mod fault;
mod few_rows;
mod field;
mod gate;
mod images;
mod index;
mod indexed;
mod logic;
mod loss;
mod matmul;
mod matrix;
mod norm;
mod pixel_sums;
mod polyak;
mod pool;
mod programs;
mod quantized;
mod queue;
mod random;
mod recurrent;
mod reduce;
mod relevance;
mod resample;
mod retention;
mod rl;
mod rope;
mod scan;
mod scatter;
mod select;
mod small_product;
mod softmax;
mod sort;
mod step;
mod transfer;
mod update;
mod upload;
mod vendor_call;
mod vendor_product;
mod workspace;

#[cfg(test)]
mod compile_tests;

use std::sync::Arc;

pub use allocator::Pool;
use bytemuck::Pod;
pub use context::Context;
pub use event::Event;
use smallvec::SmallVec;

use self::constants::{Constants, Streaming};
use self::programs::{Family, Programs, Variant};
pub use self::queue::Recording;
use self::queue::{Command, Mark, Queue};
use crate::base::{Dtype, Result};
use crate::memory::{Ledger, MemoryKind, Region};
use crate::ops::Kernels;

/// HIP takes fewer than 2^32 threads in a launch; kernels loop over what is left.
const MAX_BLOCKS: usize = 1 << 22;

pub struct Gpu {
    // First, so that its work has ended before the rest goes.
    queue: Queue,
    programs: Programs,
    context: Arc<Context>,
    pool: Arc<Pool>,
    ledger: Arc<Ledger>,
    workspaces: workspace::Workspaces,
    /// It stays in place, because graphs keep its address.
    blas_workspace: Option<Region>,
    uploads: Option<upload::Buffers>,
    mailbox: Option<Region>,
    /// The elementwise ops that wait for more to join them.
    chain: chain::Chain,
    /// The same for products of a few rows. At most one of the two holds anything.
    gathered: Option<few_rows::Gathered>,
    fault: fault::Flag,
}

impl Kernels for Gpu {}

impl Gpu {
    pub fn new(
        context: &Arc<Context>,
        pool: &Arc<Pool>,
        ledger: &Arc<Ledger>,
        vendor_blas: bool,
    ) -> Result<Self> {
        let programs = Programs::new(Arc::clone(context))?;
        let blas =
            vendor_blas.then(|| context.with(|_| context.vendor.blas())).transpose()?.flatten();
        Ok(Self {
            queue: Queue::new(
                Arc::clone(context),
                Arc::clone(pool),
                blas,
                programs.target.overlaps,
            ),
            programs,
            context: Arc::clone(context),
            pool: Arc::clone(pool),
            ledger: Arc::clone(ledger),
            workspaces: Default::default(),
            blas_workspace: None,
            uploads: None,
            mailbox: None,
            chain: Default::default(),
            gathered: None,
            fault: fault::Flag::new(pool)?,
        })
    }

    pub fn begin_sequence(&mut self, may_capture: bool) {
        self.queue.begin_sequence(may_capture);
    }

    pub fn capture_postponed(&mut self) -> Result {
        self.queue.capture_postponed()
    }

    pub fn start_recording(&mut self) -> Result<Mark> {
        self.close_fusions().map(|()| self.queue.mark())
    }

    pub fn end_recording(&mut self, start: Mark, recording: &mut Recording) -> Result {
        self.close_fusions().map(|()| self.queue.record_since(start, recording))
    }

    /// Queues a recording's commands again, and says whether they still hold.
    pub fn repeat(&mut self, recording: &Recording) -> Result<bool> {
        self.close_fusions().map(|()| self.queue.repeat(recording))
    }

    pub fn end_sequence(&mut self) -> Result {
        let closed = self.close_fusions();
        closed.and(self.queue.end_sequence())
    }

    /// Runs a kernel that computes in the type for `dtype`. No blocks means no work.
    fn launch<A: Pod>(
        &mut self,
        family: &Family,
        kernel: &'static str,
        dtype: Dtype,
        blocks: usize,
        arguments: &A,
    ) -> Result {
        self.launch_variant(family, kernel, Variant::of(dtype.computed()), blocks, arguments)
    }

    fn launch_variant<A: Pod>(
        &mut self,
        family: &Family,
        kernel: &'static str,
        variant: Variant,
        blocks: usize,
        arguments: &A,
    ) -> Result {
        let words = bytemuck::cast_slice(std::slice::from_ref(arguments));
        self.launch_program(family, kernel, (variant, None), blocks, words)
    }

    /// [`Self::launch`] for a kernel that is compiled for the constants among its arguments.
    fn stream<A: Streaming>(
        &mut self,
        family: &Family,
        kernel: &'static str,
        dtype: Dtype,
        blocks: usize,
        arguments: &A,
    ) -> Result {
        let program = (Variant::of(dtype.computed()), Some(Constants::of(arguments, dtype)));
        let words = bytemuck::cast_slice(std::slice::from_ref(arguments));
        self.launch_program(family, kernel, program, blocks, words)
    }

    fn launch_program(
        &mut self,
        family: &Family,
        kernel: &'static str,
        (variant, constants): (Variant, Option<Constants>),
        blocks: usize,
        arguments: &[u64],
    ) -> Result {
        assert!(family.kernels.contains(&(kernel, size_of_val(arguments))));
        if blocks == 0 {
            return Ok(());
        }
        let find = || self.programs.function(family, kernel, variant, constants.clone());
        let (function, blocks) =
            (self.pool.retrying_after_release(find)?, blocks.min(MAX_BLOCKS) as u32);
        self.submit(Command::Launch {
            function,
            blocks,
            arguments: SmallVec::from_slice(arguments),
        })
    }

    /// Launches the ops that have waited for others to join them.
    fn close_fusions(&mut self) -> Result {
        self.close_chain().and_then(|()| self.close_gathered())
    }

    /// Whatever queues work without [`Self::submit`] calls this first.
    fn flush(&mut self) -> Result {
        self.close_fusions().and_then(|()| self.queue.flush())
    }

    fn submit(&mut self, command: Command) -> Result {
        self.close_fusions().and_then(|()| self.queue.submit(command))
    }

    fn allocate(&self, bytes: usize) -> Result<Region> {
        self.ledger.allocate(Arc::clone(&self.pool) as _, bytes, MemoryKind::Device)
    }
}
