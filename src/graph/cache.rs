//! What a model remembers of sequences that it gets in pieces, and where each layer's part lies.
//!
//! The memory has a slot for each sequence. The layers' parts follow each other, and each part holds all
//! slots side by side, so neighbouring slots form one batch.

use std::ops::Range;

use crate::base::Dims;
use crate::memory::{Tensor, View};

/// What the layers of a plan keep for each sequence, in their order.
#[derive(Clone, Default, PartialEq)]
pub struct CacheParts {
    /// The heads and channels of each attention layer's keys, and then those of its values.
    pub heads: Vec<[usize; 2]>,
    /// The elements of each recurrent layer's state.
    pub states: Vec<usize>,
}

impl CacheParts {
    /// The elements for each position.
    pub fn width(&self) -> usize {
        self.heads.iter().map(|[heads, channels]| heads * channels).sum()
    }

    pub fn state_len(&self) -> usize {
        self.states.iter().sum()
    }
}

/// The memory of one run.
pub struct Cache {
    /// Flat. Each part is (heads, slots, capacity, channels).
    pub keys_and_values: View,
    /// Flat, in f32 or wider. Each part is (slots, elements), and all zeros are the empty state.
    pub states: Tensor,
    pub slots: usize,
    pub capacity: usize,
    /// The slots of the run's batch.
    pub active: Range<usize>,
    /// An i64 for each sequence of the batch, on the device: its length after this run.
    pub used: View,
    /// Of this run's tokens, as (batch, length) on the device.
    pub positions: View,
    /// Each position plus its slot times the capacity.
    pub places: View,
}

impl Cache {
    /// The part that follows `start` elements of each position. Returns it as a table with a row for each
    /// place, and as (batch, capacity, heads, channels).
    pub fn heads(&self, start: usize, [heads, channels]: [usize; 2]) -> [View; 2] {
        let places = self.slots * self.capacity;
        let part = self.keys_and_values.slice(start * places..(start + heads * channels) * places);
        let by_slot = part.reshaped([heads, self.slots, self.capacity, channels].into());
        [
            part.reshaped([heads, places, channels].into()).swapped(0, 1),
            by_slot.swapped(0, 1).swapped(1, 2).slice(self.active.clone()),
        ]
    }

    /// The batch's share of the part that follows `start` elements of each sequence's state.
    pub fn state(&self, start: usize, shape: Dims) -> Tensor {
        let each = shape.count().div_ceil(self.active.len().max(1));
        let first = start * self.slots + each * self.active.start;
        self.states.map(|all| all.slice(first..first + shape.count()).reshaped(shape))
    }

    /// All that emitted ops depend on.
    pub fn key(&self) -> [usize; 6] {
        let [memory, states, cursor] =
            [&self.keys_and_values, &self.states, &self.used].map(View::address);
        [memory, states, cursor, self.slots, self.capacity, self.active.start]
    }
}
