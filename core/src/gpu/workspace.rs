//! The scratch memory of ops. Blocks only grow, so a warm step allocates nothing.

use std::sync::Arc;

use super::Gpu;
use crate::base::{Context, Dims, Dtype, Result};
use crate::memory::{Partition, Region, Tensor};
use crate::ops::Scratch;

#[derive(Default)]
pub struct Workspaces {
    /// A block is taken for as long as a tensor in it lives, so an op may run others that need
    /// scratch memory too. Work on one stream runs in order, so a block is free once its last
    /// launch has been queued.
    blocks: Vec<Option<Arc<Region>>>,
    /// The block of an op that is composed of others.
    composed: Option<Arc<Region>>,
}

impl Gpu {
    /// Packed tensors that hold whatever an earlier op left. Keep them until their last launch.
    pub(super) fn temporaries<const N: usize>(
        &mut self,
        wanted: [(Dtype, Dims); N],
    ) -> Result<[Tensor; N]> {
        let (partition, blocks) = (Partition::new(wanted)?, &mut self.workspaces.blocks);
        let is_free =
            |block: &Option<_>| block.as_ref().is_none_or(|block| Arc::strong_count(block) == 1);
        let position = blocks.iter().position(is_free).unwrap_or(blocks.len());
        blocks.resize(blocks.len().max(position + 1), None);
        let block = self.grown(partition.bytes, |own| &mut own.blocks[position])?;
        Ok(partition.views(block)?.map(|view| Tensor::new(Arc::clone(block), view)))
    }

    /// [`Self::temporaries`] for one.
    pub(super) fn temporary(&mut self, dtype: Dtype, shape: impl Into<Dims>) -> Result<Tensor> {
        self.temporaries([(dtype, shape.into())]).map(|[tensor]| tensor)
    }

    fn grown(
        &mut self,
        bytes: usize,
        slot: impl Fn(&mut Workspaces) -> &mut Option<Arc<Region>>,
    ) -> Result<&Arc<Region>> {
        if slot(&mut self.workspaces).as_ref().is_none_or(|block| block.bytes() < bytes) {
            // Collected commands may still use the old block, which goes back to the pool.
            self.flush()?;
            self.queue.void_recordings();
            *slot(&mut self.workspaces) = None;
            let block = self.allocate(bytes).within("the workspace")?;
            *slot(&mut self.workspaces) = Some(Arc::new(block));
        }
        Ok(slot(&mut self.workspaces).as_ref().expect("it was just made"))
    }
}

impl Scratch for Gpu {
    fn scratch(&mut self, bytes: usize) -> Result<&Region> {
        self.grown(bytes, |own| &mut own.composed).map(|block| &**block)
    }
}
