//! The memory that a plan runs on.

use std::cell::Cell;

use super::WorkingCopy;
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
    pub working: Option<WorkingCopy>,
    /// If the parameters are of a half type, their master copy in f32 for the changes that no optimizer
    /// makes: those of running statistics, and blends. It is made on first use.
    pub master: Option<Tensor>,
    /// Where a training pass leaves the batch's value of each running statistic. The running
    /// statistics move only afterwards, so a step that is refused leaves them unchanged.
    pub batch_statistics: Tensor,
    /// Whether the parameters may have changed since they were copied to `working`.
    pub is_stale: Cell<bool>,
    /// In the precision f16.
    pub loss_scale: Option<LossScale>,
    pub loss_settings: LossSettings,
}

/// A power of two on the gradients while they are computed. It lives on the device, where the
/// optimizer changes it.
pub struct LossScale {
    /// A `Scaling`.
    pub scaling: Tensor,
    /// Two f32: the scale and its inverse.
    pub factors: Tensor,
}

impl Storage {
    /// One f32: the loss scale or its inverse, if there is one.
    pub fn loss_factor(&self, inverse: bool) -> Option<View> {
        self.loss_scale.as_ref().map(|scale| scale.factors.at(inverse.into()))
    }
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
            Place::Arena(offset) => {
                let arena = self.arena.region().clone();
                let stored = Tensor::packed(arena, offset, value.dtype, value.stored_shape())?;
                match (value.channels_last, value.padding) {
                    (true, _) => stored.map(|view| view.swapped(2, 3).swapped(1, 2)),
                    (false, 0) => stored,
                    _ => stored.map(|view| view.narrowed(view.rank() - 1, 0..value.shape.width())),
                }
            }
            Place::Parameters(start) => part(&storage.parameters, start),
            Place::Working(start) => {
                let working = storage.working.as_ref().expect("the policy has a working copy");
                part(&working.tensor, working.position_of(start))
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
