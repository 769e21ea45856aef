//! The memory that a plan runs on.

use std::cell::Cell;

use super::program::{Place, Program, ValueId};
use crate::base::Result;
use crate::memory::{DeviceId, Tensor, View};
use crate::ops::WriteMode;
use crate::ops::matmul::MathMode;
use crate::ops::rl::LossSettings;

/// What a run needs of its model.
pub struct Storage {
    pub seed: u64,
    pub parameters: Tensor,
    /// Made on first use, so that a model that only predicts does without.
    pub gradient: Option<Tensor>,
    /// The parameters in half precision, where that is the model's policy.
    pub working: Option<Tensor>,
    /// If the parameters are of a half type, their master copy in f32 for the changes that no optimizer
    /// makes: those of running statistics, and blends. It is made on first use.
    pub master: Option<Tensor>,
    /// Where a training pass leaves the batch's value of each running statistic. The running
    /// statistics move only afterwards, so a step that is refused leaves them unchanged.
    pub batch_statistics: Tensor,
    /// Whether the parameters may have changed since they were copied to `working`.
    pub is_stale: Cell<bool>,
    /// A power of two on the gradients while they are computed.
    pub loss_scale: f64,
    pub loss_settings: LossSettings,
}

/// What a stream remembers of the positions that it has seen.
pub struct Cache {
    /// Flat: for each attention layer its keys and then its values, as (heads, capacity, channels).
    pub memory: View,
    pub capacity: usize,
    /// One i64 on the device: how many tokens it holds after this run.
    pub used: View,
    /// Of this run's tokens, on the device.
    pub positions: View,
    /// Flat, in f32 or wider, and all zeros at the start.
    pub state: Tensor,
}

/// The positions of a run's f64 results.
pub mod slot {
    pub const LOSS: usize = 0;
    pub const TERMS: usize = 1;
    pub const CORRECT: usize = 2;
    pub const FADING: usize = 3;
    pub const NORM: usize = 4;
    pub const COUNT: usize = 5;
}

/// The memory of one run.
pub struct Bindings<'a> {
    pub device: DeviceId,
    pub storage: &'a Storage,
    pub math: MathMode,
    /// Of the flat gradient.
    pub mode: WriteMode,
    pub arena: &'a Tensor,
    /// See [`slot`].
    pub results: &'a Tensor,
    pub dropout_item: &'a Tensor,
    pub ports: &'a [&'a Tensor],
    pub cache: Option<&'a Cache>,
}

impl Bindings<'_> {
    pub fn tensor(&self, program: &Program, id: ValueId) -> Result<Tensor> {
        let (value, storage) = (&program.values[id], self.storage);
        let part = |flat: &Tensor, start: usize| {
            flat.map(|flat| flat.slice(start..start + value.shape.count()).reshaped(value.shape))
        };
        Ok(match value.place {
            Place::Arena(offset) if value.channels_last => {
                let stored = [0, 2, 3, 1].map(|axis| value.shape[axis]);
                Tensor::packed(self.arena.region().clone(), offset, value.dtype, stored.into())?
                    .map(|view| view.swapped(2, 3).swapped(1, 2))
            }
            Place::Arena(offset) => {
                Tensor::packed(self.arena.region().clone(), offset, value.dtype, value.shape)?
            }
            Place::Parameters(start) => part(&storage.parameters, start),
            Place::Working(start) => {
                part(storage.working.as_ref().expect("the policy has a working copy"), start)
            }
            Place::Gradient { start, .. } => part(
                storage.gradient.as_ref().expect("a pass with gradients has their vector"),
                start,
            ),
            Place::Port(index) => self.ports[index].clone(),
            Place::Loss => part(self.results, slot::LOSS),
            Place::Terms => part(self.results, slot::TERMS),
            Place::Correct => part(self.results, slot::CORRECT),
            Place::Fading => part(self.results, slot::FADING),
            Place::BatchStatistic(start) => part(&storage.batch_statistics, start),
            Place::State(start) => part(&self.cache.expect("a stream has its cache").state, start),
        })
    }
}
