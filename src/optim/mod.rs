//! Optimizers. They run as ops on their device, and know nothing of models.

mod best;
mod first_order;
mod groups;
mod lbfgs;
mod line_search;
mod minimize;
mod settings;
mod step_counts;

use std::ops::Range;
use std::sync::{Arc, Weak};

pub use best::{Best, Record};
pub use first_order::{Gradient, VECTORS_SINCE_FORMAT_2};
pub use groups::Group;
pub use lbfgs::{Point, Problem};
pub use minimize::{Limits, StopReason};
use serde::{Deserialize, Serialize};
pub use settings::{LineSearch, Method, Settings};

use self::first_order::Moments;
use self::groups::Groups;
use self::lbfgs::{History, Vectors};
use self::step_counts::StepCounts;
use crate::base::{Dtype, ErrorKind, Lock, Result, ensure, error};
use crate::device::Device;
use crate::memory::{Block, Packing, Tensor, View};
use crate::ops::expect_float;

pub struct Optimizer {
    pub device: Arc<Device>,
    pub state: Lock<State>,
}

/// How far training has come; with the vectors, all that resuming needs.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Progress {
    pub steps: u64,
    pub epochs: u64,
    /// The rows of the present epoch that a fit has used, and how many its data had.
    pub rows_done: usize,
    pub rows: usize,
    /// The gradients that have been added up for the next update.
    pub accumulated: u64,
    pub history: History,
    #[serde(default)]
    pub step_counts: StepCounts,
    #[serde(default)]
    pub data: DataDigest,
}

/// Checksums of the data of the present epoch, by which a later fit tells whether it has the same.
/// A part that is not known is not compared.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DataDigest {
    /// The rank whose shard this describes.
    pub rank: usize,
    /// Of the dtypes, the shapes and the order of the rows.
    pub layout: Option<u32>,
    /// Of a sample of the rows, if they came in tensors.
    pub rows: Option<u32>,
    /// The positions and the checksum of the last batch, if the rows came from a callback.
    pub batch: Option<(Range<usize>, u32)>,
}

/// The parameters that an optimizer serves, fixed by its first use.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    pub dtype: Dtype,
    pub count: usize,
}

/// All but the vectors of an optimizer, as a file holds it.
#[derive(Serialize, Deserialize)]
pub struct Stored {
    pub settings: Settings,
    progress: Progress,
    /// Absent before its first step.
    pub extent: Option<Extent>,
    /// The ranges of the parameters that its vectors hold, end to end. In format 1 they hold all.
    #[serde(default)]
    pub held: Option<Vec<Range<usize>>>,
    #[serde(default)]
    groups: Vec<Group>,
    #[serde(default)]
    best: Option<Record>,
}

enum Memory {
    FirstOrder(Box<Moments>),
    Lbfgs(Box<Vectors>),
}

pub struct State {
    pub settings: Settings,
    pub progress: Progress,
    /// Alive while it is in a fit.
    pub fit: Weak<()>,
    device: Arc<Device>,
    memory: Option<(Extent, Memory)>,
    /// The ranges of the parameters that the vectors are for: all that have ever had a gradient.
    held: Packing,
    groups: Groups,
    /// For fits with patience.
    pub best: Option<Best>,
}

impl Optimizer {
    pub fn new(device: Arc<Device>, settings: Settings) -> Result<Self> {
        settings.check()?;
        let state = State {
            settings,
            progress: Progress::default(),
            fit: Weak::new(),
            device: Arc::clone(&device),
            memory: None,
            held: Packing::default(),
            groups: Groups::default(),
            best: None,
        };
        Ok(Self { device, state: Lock::new("optimizer", state) })
    }

    /// For calls that a fit must not be interrupted by.
    pub fn change<R>(&self, work: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        self.state.take(|state| {
            ensure!(
                state.fit.strong_count() == 0,
                Busy,
                "the optimizer is in use by a running fit"
            );
            work(state)
        })
    }
}

impl State {
    pub fn rate(&self) -> f64 {
        self.settings.rate(self.progress.steps, self.progress.epochs)
    }

    pub fn set_learning_rate(&mut self, learning_rate: f64) -> Result {
        let settings = Settings { learning_rate, ..self.settings };
        settings.check().map(|()| self.settings = settings)
    }

    pub fn end_epoch(&mut self) {
        self.progress.epochs += 1;
        self.progress.rows_done = 0;
        self.progress.data.batch = None;
    }

    pub fn reset(&mut self) {
        (self.progress, self.memory, self.held, self.best) = Default::default();
        self.groups.forget_parameters();
    }

    pub fn extent(&self) -> Option<Extent> {
        self.memory.as_ref().map(|(extent, _)| *extent)
    }

    pub fn held(&self) -> &Packing {
        &self.held
    }

    /// [`Self::attach`] for all of a tensor.
    pub fn attach_whole(&mut self, parameters: &View) -> Result {
        self.groups.require_none()?;
        self.attach(&[Block { start: 0, view: *parameters }], &Packing::whole(parameters.count()))
    }

    /// Makes the vectors for the parameters that have a gradient, and checks that all parameters
    /// together are the ones that it has served so far. There is at least one block.
    pub fn attach(&mut self, parameters: &[Block], gradient: &Packing) -> Result {
        let last = &parameters[parameters.len() - 1];
        expect_float("parameters", &last.view)?;
        ensure!(
            last.view.device() == self.device.id(),
            WrongDevice,
            "the parameters and the optimizer belong to different devices"
        );
        let extent @ Extent { dtype, count } =
            Extent { dtype: last.view.dtype(), count: last.range().end };
        if let Some(known) = self.extent().filter(|&known| known != extent) {
            return Err(error!(
                State,
                "there are {count} parameters of {dtype}, but the optimizer has state for {} of {}: reset it, or make a new one",
                known.count,
                known.dtype
            ));
        }
        if self.memory.is_some() && gradient.ranges().all(|range| self.held.holds(range)) {
            return Ok(());
        }
        self.allocate(extent, self.held.united(gradient.ranges()))
    }

    /// Moments keep what they have. L-BFGS starts anew, because its pairs were of another problem.
    fn allocate(&mut self, extent: Extent, held: Packing) -> Result {
        let (device, own) = (&*self.device, Extent { count: held.len(), ..extent });
        match (&mut self.memory, self.settings.method) {
            (Some((_, Memory::FirstOrder(moments))), _) => {
                moments.repack(device, &self.held, &held)?
            }
            (memory, Method::Lbfgs) => {
                let vectors = Vectors::new(device, own, self.settings.history_size)?;
                if memory.replace((extent, Memory::Lbfgs(Box::new(vectors)))).is_some() {
                    self.progress.history = History::default();
                }
            }
            (memory, _) => {
                let moments = Moments::new(device, own, &self.settings, &self.progress)?;
                *memory = Some((extent, Memory::FirstOrder(Box::new(moments))));
            }
        }
        self.held = held;
        Ok(())
    }

    pub fn stored(&self) -> Stored {
        Stored {
            settings: self.settings,
            progress: self.progress.clone(),
            extent: self.extent(),
            held: Some(self.held.ranges().collect()),
            groups: self.groups.list().to_vec(),
            best: self.best.as_ref().map(|best| best.record.clone()),
        }
    }

    /// Takes up a stored position; the caller then fills [`Self::vectors`].
    pub fn restore(
        &mut self,
        Stored { progress, extent, held, groups, best, .. }: Stored,
    ) -> Result {
        let count = extent.map_or(0, |extent| extent.count);
        let held = held.unwrap_or_else(|| Packing::whole(count).ranges().collect());
        let is_ascending =
            held.iter().flat_map(|range| [range.start, range.end]).is_sorted_by(|a, b| a < b);
        let fits = progress.accumulated < self.settings.accumulation_steps
            && progress.rows_done < progress.rows.max(1)
            && (extent.is_some() || progress.accumulated == 0 && progress.history.is_blank())
            && progress.step_counts.fits(progress.steps, count)
            && is_ascending
            && count < 1 << 48
            && best.as_ref().is_none_or(|record| extent.is_some() && record.fits(count))
            && held.last().is_none_or(|range| range.end <= count)
            && progress.data.batch.as_ref().is_none_or(|(range, _)| range.start <= range.end)
            && progress.steps.max(progress.epochs) < 1 << 62;
        ensure!(
            fits && progress.history.fits(self.settings.history_size),
            Format,
            "the optimizer's saved progress does not match its settings"
        );
        ensure!(
            extent.is_none_or(|extent| extent.dtype.is_float()),
            Format,
            "the optimizer's saved state is not floating-point"
        );
        let set = groups.into_iter().try_for_each(|group| self.set_group(group));
        set.map_err(|error| error.with_kind(ErrorKind::Format))?;
        let best =
            best.zip(extent).map(|(record, extent)| Best::new(&self.device, extent.dtype, record));
        (self.progress, self.best) = (progress, best.transpose()?);
        extent
            .map_or(Ok(()), |extent| self.allocate(extent, Packing::compact(held.iter().cloned())))
    }

    /// What a checkpoint stores, by name.
    pub fn vectors(&self) -> Vec<(String, Tensor)> {
        let mut vectors = match &self.memory {
            Some((_, Memory::FirstOrder(moments))) => moments.named(),
            Some((_, Memory::Lbfgs(vectors))) => vectors.named(&self.progress.history),
            None => Vec::new(),
        };
        vectors.extend(
            self.best.as_ref().map(|best| ("best_parameters".to_owned(), best.weights.clone())),
        );
        vectors
    }
}
