//! The memory that a plan runs on.

use super::value::{Place, Value, ValueId};
use crate::graph::cache::Cache;
use crate::graph::store::{Gradient, Weights};
use crate::memory::{DeviceId, Tensor, View};
use crate::ops::WriteMode;
use crate::ops::matmul::MathMode;
use crate::ops::rl::LossSettings;

/// What a run needs of its model.
pub struct Storage {
    pub seed: u64,
    pub weights: Weights,
    /// Made on first use, so that a model that only predicts does without.
    pub gradient: Option<Gradient>,
    /// Where a training pass leaves the batch's value of each running statistic. The running
    /// statistics move only afterwards, so a step that is refused leaves them unchanged.
    pub batch_statistics: Tensor,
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

/// The positions of a run's f64 results.
pub mod slot {
    pub const LOSS: usize = 0;
    pub const TERMS: usize = 1;
    pub const CORRECT: usize = 2;
    pub const NORM: usize = 3;
    /// After an evaluation of classes, the rows of which `CORRECT` were right.
    pub const CLASSIFIED: usize = 4;
    /// For a result that nothing reads, of an op that must run for its checks.
    pub const SPARE: usize = 5;
    pub const COUNT: usize = 6;
}

/// The memory of one run.
pub struct Bindings<'a> {
    pub device: DeviceId,
    pub storage: &'a Storage,
    pub math: MathMode,
    /// Of the parameters' gradient.
    pub mode: WriteMode,
    pub arena: &'a Tensor,
    /// See [`slot`].
    pub results: &'a Tensor,
    pub dropout_item: &'a Tensor,
    pub tables: &'a [Tensor],
    pub ports: &'a [&'a Tensor],
    pub cache: Option<&'a Cache>,
}

impl Bindings<'_> {
    pub fn tensor(&self, values: &[Value], id: ValueId) -> Tensor {
        let (value, storage) = (&values[id.0], self.storage);
        let part = |whole: &Tensor, start: usize| whole.map(|own| own.part(start, value.layout));
        match value.place {
            Place::Arena(offset) => {
                let region = self.arena.region();
                let view = View::new(region, offset, value.dtype, value.layout);
                Tensor::new(region.clone(), view.expect("the arena has room for the plan"))
            }
            Place::View { base, offset } => part(&self.tensor(values, base), offset),
            Place::Weight(index) => storage.weights.values(index).clone(),
            Place::HalfWeight(index) => storage.weights.half_values(index),
            Place::Gradient { start, .. } => {
                let gradient =
                    storage.gradient.as_ref().expect("a pass with gradients has their memory");
                part(&gradient.tensor, gradient.packing.locate(start..start + 1).start)
            }
            Place::Constant(index) => storage.weights.constant(index).clone(),
            Place::Table(index) => self.tables[index].clone(),
            Place::Port(index) => self.ports[index].clone(),
            Place::Slot(slot) => part(self.results, slot),
            Place::BatchStatistic(start) => part(&storage.batch_statistics, start),
            Place::State(start) => {
                self.cache.expect("a stream has its cache").state(start, value.layout.shape)
            }
        }
    }
}
