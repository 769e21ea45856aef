//! The GPU back end, for CUDA and HIP alike.

mod allocator;
mod arguments;
mod attention;
mod cache;
mod channel_norm;
mod context;
mod conv;
pub mod driver;
mod elementwise;
mod epilogue;
mod fault;
mod field;
mod gate;
mod images;
mod index;
mod indexed;
mod logic;
mod loss;
mod matmul;
mod norm;
mod pixel_sums;
mod polyak;
mod pool;
mod programs;
mod queue;
mod random;
mod recurrent;
mod reduce;
mod relevance;
mod retention;
mod rl;
mod rope;
mod scan;
mod scatter;
mod select;
mod softmax;
mod sort;
mod transfer;
mod update;
mod vendor_product;

#[cfg(test)]
mod compile_tests;

use std::sync::Arc;

pub use allocator::Pool;
use bytemuck::Pod;
pub use context::Context;

use self::programs::{Family, Programs, Variant};
use self::queue::{Command, Queue};
use crate::base::{Context as _, Dims, Dtype, Layout, Result};
use crate::memory::{Ledger, MemoryKind, Region, View};
use crate::ops::{Kernels, Scratch};

/// HIP takes fewer than 2^32 threads in a launch; kernels loop over what is left.
const MAX_BLOCKS: usize = 1 << 22;

pub struct Gpu {
    // First, so that its work has ended before the rest goes.
    queue: Queue,
    programs: Programs,
    context: Arc<Context>,
    pool: Arc<Pool>,
    ledger: Arc<Ledger>,
    workspaces: [Option<Region>; 4],
    fault: fault::Flag,
}

/// An op that uses one may run another that uses a later one.
#[derive(Clone, Copy)]
enum Workspace {
    Scratch,
    Op,
    Reduction,
    Blas,
}

impl Kernels for Gpu {}

impl Scratch for Gpu {
    fn scratch(&mut self, bytes: usize) -> Result<&Region> {
        self.workspace(Workspace::Scratch, Dtype::U8, [bytes])?;
        Ok(self.workspaces[Workspace::Scratch as usize].as_ref().expect("it was just made"))
    }
}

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
            queue: Queue::new(Arc::clone(context), Arc::clone(pool), blas),
            programs,
            context: Arc::clone(context),
            pool: Arc::clone(pool),
            ledger: Arc::clone(ledger),
            workspaces: Default::default(),
            fault: fault::Flag::new(pool)?,
        })
    }

    pub fn begin_sequence(&mut self, may_capture: bool) {
        self.queue.begin_sequence(may_capture);
    }

    pub fn capture_postponed(&mut self) -> Result {
        self.queue.capture_postponed()
    }

    pub fn end_sequence(&mut self) -> Result {
        self.queue.end_sequence()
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
        assert!(family.kernels.contains(&(kernel, size_of::<A>())));
        if blocks == 0 {
            return Ok(());
        }
        let function = self.pool.making_room(|| self.programs.function(family, kernel, variant))?;
        let arguments =
            smallvec::SmallVec::from_slice(bytemuck::cast_slice(std::slice::from_ref(arguments)));
        self.queue.submit(Command::Launch {
            function,
            blocks: blocks.min(MAX_BLOCKS) as u32,
            arguments,
        })
    }

    /// A packed tensor that holds whatever the last op left. It only grows, so a warm step allocates nothing.
    fn workspace(
        &mut self,
        which: Workspace,
        dtype: Dtype,
        shape: impl Into<Dims>,
    ) -> Result<View> {
        let shape = shape.into();
        let bytes = shape.bytes(dtype.size())?;
        if self.workspaces[which as usize].as_ref().is_none_or(|region| region.bytes() < bytes) {
            // Collected commands may still use the old block, which goes back to the pool.
            self.queue.flush()?;
            self.workspaces[which as usize] = None;
            self.workspaces[which as usize] = Some(self.allocate(bytes).within("the workspace")?);
        }
        View::new(
            self.workspaces[which as usize].as_ref().expect("it was just made"),
            0,
            dtype,
            Layout::packed(shape),
        )
    }

    fn allocate(&self, bytes: usize) -> Result<Region> {
        self.ledger.allocate(Arc::clone(&self.pool) as _, bytes, MemoryKind::Device)
    }
}
