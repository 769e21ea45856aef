//! The device memory of a stream, with a slot for each sequence. `graph/cache.rs` has its layout.

use crate::base::{Context, Dtype, Result};
use crate::device::Device;
use crate::graph::CacheParts;
use crate::memory::{Tensor, View};
use crate::ops::elementwise::{Cast, Fill};

pub struct Slots {
    pub parts: CacheParts,
    /// (width, slots, capacity), which only gives its size.
    pub keys_and_values: Tensor,
    pub states: Tensor,
}

impl Slots {
    pub fn new(
        device: &Device,
        parts: CacheParts,
        dtype: Dtype,
        [count, capacity]: [usize; 2],
    ) -> Result<Self> {
        let keys_and_values =
            device.tensor(dtype, [parts.width(), count, capacity]).within("the cache")?;
        let states =
            device.tensor(dtype.computed(), [parts.state_len(), count]).within("the state")?;
        let states = states.map(|own| own.reshaped([own.count()].into()));
        Ok(Self { parts, keys_and_values, states })
    }

    /// Empty slots for the same layers.
    pub fn like(&self, device: &Device, sizes: [usize; 2]) -> Result<Self> {
        Self::new(device, self.parts.clone(), self.keys_and_values.dtype(), sizes)
    }

    pub fn count(&self) -> usize {
        self.keys_and_values.shape()[1]
    }

    /// The positions that each slot has room for.
    pub fn capacity(&self) -> usize {
        self.keys_and_values.shape()[2]
    }

    pub fn has_attention(&self) -> bool {
        !self.parts.heads.is_empty()
    }

    /// A recurrent state sums up all positions so far, so unlike keys and values it cannot be cut.
    pub fn has_recurrence(&self) -> bool {
        !self.parts.states.is_empty()
    }

    pub fn flat_keys_and_values(&self) -> View {
        self.keys_and_values.reshaped([self.keys_and_values.count()].into())
    }

    /// Copies a sequence's recurrent states, and the keys and values of its first `len` positions.
    pub fn copy(
        &self,
        device: &Device,
        slot: usize,
        (source, source_slot): (&Self, usize),
        len: usize,
    ) -> Result {
        source
            .views(source_slot, len)
            .zip(self.views(slot, len))
            .filter(|(src, _)| src.count() > 0)
            .try_for_each(|(src, dst)| device.run(Cast { src, dst }))
    }

    pub fn clear(&self, device: &Device, slot: usize) -> Result {
        self.state_views(slot).try_for_each(|view| device.run(Fill::zeros(view)))
    }

    fn views(&self, slot: usize, len: usize) -> impl Iterator<Item = View> {
        let (all, mut start) = (self.flat_keys_and_values(), 0);
        // Layers with the same channels in a head are one view.
        let runs = self.parts.heads.chunk_by(|a, b| a[1] == b[1]).map(move |run| {
            let (heads, channels) = (run.iter().map(|own| own[0]).sum::<usize>(), run[0][1]);
            let shape = [heads, self.count(), self.capacity() * channels];
            let part = all.slice(start..start + shape.iter().product::<usize>());
            start += part.count();
            part.reshaped(shape.into()).swapped(0, 1).at(slot).narrowed(1, 0..len * channels)
        });
        runs.chain(self.state_views(slot))
    }

    fn state_views(&self, slot: usize) -> impl Iterator<Item = View> {
        let mut start = 0;
        self.parts.states.iter().map(move |&len| {
            let first = start + slot * len;
            start += self.count() * len;
            self.states.slice(first..first + len)
        })
    }
}
