//! Training over whole epochs. No lock is held between steps, so other threads and the callback can
//! predict with the model, or save it.

use std::sync::{Arc, Once};
use std::time::Instant;

use super::batches::{Batches, Place, Source};
use super::passes::{Evaluation, Outcome, Slices};
use super::ranks::{Topic, agree};
use super::{Model, Needs, State};
use crate::base::{Context, Dtype, Result, ensure};
use crate::cpu::Team;
use crate::device::Link;
use crate::graph::{Batch, Loss, Pass};
use crate::memory::Tensor;
use crate::ops::elementwise::{Axpy, Fill};
use crate::optim::{self, Method, Optimizer, Point, StopReason};

pub struct FitOptions<'a> {
    pub loss: Loss,
    pub epochs: u64,
    /// 0 for all rows.
    pub batch_size: usize,
    pub shuffle: bool,
    pub drops_last: bool,
    pub validation: Option<Batch<'a>>,
    /// 0 to report only at the end of an epoch.
    pub report_batches: u64,
    /// 0 never to report for the time alone.
    pub report_seconds: f64,
    pub report: Option<Report<'a>>,
}

/// Returns whether to go on.
type Report<'a> = &'a dyn Fn(&FitProgress) -> Result<bool>;

/// The fields of `px_fit_progress`, which documents them.
#[derive(Clone, Copy)]
pub struct FitProgress {
    pub epochs: u64,
    pub rows_done: usize,
    pub rows: usize,
    pub evaluations: u64,
    pub loss: f64,
    pub validation: Option<Evaluation>,
    pub learning_rate: f64,
    pub seconds: f64,
    pub stop_reason: StopReason,
}

struct Fit<'a> {
    steps: Steps<'a>,
    options: &'a FitOptions<'a>,
    batches: Batches<'a>,
    batch_size: usize,
    /// The next batch. With several ranks, positions are those of the longest shard.
    place: Place,
    link: Option<Arc<Link>>,
    /// A second thread for the steps, while the calling one asks the callback for the next batch.
    stepper: Option<Team>,
    /// The model and the optimizer are in a fit while this lives, so its end needs no turn of theirs.
    _running: Arc<()>,
}

/// What a step needs and changes, on whichever thread it runs.
struct Steps<'a> {
    model: &'a Model,
    optimizer: &'a Optimizer,
    loss: Loss,
    epochs: u64,
    /// The epoch's losses, each times its rows, added up on the device so that no step waits.
    loss_sum: Tensor,
    loss_rows: f64,
    lbfgs_point: Option<Point>,
    progress: FitProgress,
}

/// Ends a wait when it is dropped, so also after a failure.
struct Signal<'a>(&'a Once);

impl Drop for Signal<'_> {
    fn drop(&mut self) {
        self.0.call_once(|| {});
    }
}

impl Model {
    pub fn fit(
        &self,
        optimizer: &Optimizer,
        source: Source,
        options: &FitOptions,
    ) -> Result<FitProgress> {
        let started = Instant::now();
        let mut fit = self.change(|state| {
            optimizer.change(|own| Fit::begin(self, state, optimizer, own, source, options))
        })?;
        let (mut batches, mut outcome) = (0u64, Ok(()));
        while let Some(batch) = fit.next_batch(outcome)? {
            let ends_epoch = fit.step(&batch)?;
            batches += 1;
            let is_due = || {
                batches.is_multiple_of(options.report_batches)
                    || options.report_seconds > 0.0
                        && started.elapsed().as_secs_f64() - fit.steps.progress.seconds
                            >= options.report_seconds
            };
            outcome = Ok(());
            if ends_epoch || options.report.is_some() && is_due() {
                outcome = fit.take_stock(ends_epoch).and_then(|()| fit.report(started));
            }
        }
        fit.finish(started)
    }
}

impl<'a> Fit<'a> {
    fn begin(
        model: &'a Model,
        state: &mut State,
        optimizer: &'a Optimizer,
        own: &mut optim::State,
        source: Source<'a>,
        options: &'a FitOptions,
    ) -> Result<Self> {
        let (link, loss) = (state.link.clone(), options.loss);
        let is_whole = options.batch_size == 0 || own.settings.is_full_batch();
        let most = if is_whole { usize::MAX } else { options.batch_size };
        let mut ready = None;
        let outcome = check(model, state, own, source, options, most).map(|own| ready = Some(own));
        let position = [own.progress.epochs, own.progress.rows_done as u64];
        let topic = Topic::new("fit").with(&[loss as u64, options.epochs, most as u64]);
        agree(link.as_deref(), topic.with(&position).with_optimizer(own), outcome)?;
        let (batches, loss_sum) = ready.expect("the checks have passed");

        let rows = link.as_ref().map_or(Ok(batches.rows), |link| link.largest(batches.rows))?;
        ensure!(rows > 0, Shape, "the inputs have no rows");
        let batch_size = most.min(rows);
        if own.progress.rows != rows || batch_size == rows {
            (own.progress.rows, own.progress.rows_done) = (rows, 0);
        }
        let running = Arc::new(());
        (state.fit, own.fit) = (Arc::downgrade(&running), Arc::downgrade(&running));

        let rows_done = own.progress.rows_done;
        let progress = FitProgress {
            epochs: 0,
            rows_done,
            rows,
            evaluations: 0,
            loss: f64::NAN,
            validation: None,
            learning_rate: own.rate(),
            seconds: 0.0,
            stop_reason: if options.epochs == 0 {
                StopReason::Iterations
            } else {
                StopReason::Running
            },
        };
        // Whatever else calls the host must do so on the calling thread.
        let calls_host = state.graph.has_custom_ops()
            || model.device.borrows_memory()
            || link.as_ref().is_some_and(|link| link.calls_host());
        Ok(Self {
            steps: Steps {
                model,
                optimizer,
                loss,
                epochs: options.epochs,
                loss_sum,
                loss_rows: 0.0,
                lbfgs_point: None,
                progress,
            },
            options,
            stepper: (batches.calls_back() && !calls_host).then(|| Team::new(2)),
            batches,
            batch_size,
            place: Place {
                epoch: own.progress.epochs,
                range: rows_done..rows.min(rows_done + batch_size),
            },
            link,
            _running: running,
        })
    }

    /// `None` at the end. This is where the ranks hear of each other's callbacks.
    fn next_batch(&mut self, report: Result) -> Result<Option<Slices>> {
        let reason = &mut self.steps.progress.stop_reason;
        let mut batch = report.and_then(|()| match reason {
            StopReason::Running => self.batches.take(&self.place),
            _ => Ok(None),
        });
        if let Some(link) = &self.link {
            let mut own = None;
            let tallies = batch.map(|batch| own = batch).map(|()| [own.is_none().into(), 0.0, 0.0]);
            let [stopping, ..] = link.roll_call(Topic::new("batch").digest(), tallies)?;
            batch = Ok(own.filter(|_| stopping == 0.0));
        }
        if matches!(batch, Ok(None)) && *reason == StopReason::Running {
            *reason = StopReason::Callback;
        }
        batch
    }

    /// Says whether the epoch is over.
    fn step(&mut self, batch: &Slices) -> Result<bool> {
        let Self { steps, batches, batch_size, place, stepper, .. } = self;
        let (rows, end) = (steps.progress.rows, place.range.end);
        let (epoch, start) = if end == rows { (place.epoch + 1, 0) } else { (place.epoch, end) };
        let next = Place { epoch, range: start..rows.min(start + *batch_size) };
        let has_next = end < rows || steps.progress.epochs + 1 < steps.epochs;

        let (mut outcome, has_turns) = (Ok(true), Once::new());
        let mut step = || outcome = steps.take(batch, place, Signal(&has_turns));
        match stepper {
            Some(stepper) if has_next => {
                // So the callback finds the model and the optimizer as this step leaves them, as it
                // does without a second thread, and not as a race decides.
                let mut prepare = || {
                    has_turns.wait();
                    batches.prepare(&next);
                };
                stepper.beside(&mut prepare, &mut step);
                let captured = steps.model.device.capture_postponed();
                outcome = outcome.and_then(|ends_epoch| captured.map(|()| ends_epoch));
            }
            None if has_next && !batches.calls_back() => {
                batches.prepare(&next);
                step();
            }
            _ => step(),
        }
        *place = next;
        outcome
    }

    /// Only the end of an epoch involves the other ranks, which may report at other steps.
    fn take_stock(&mut self, ends_epoch: bool) -> Result {
        let Steps { model, loss, loss_sum, loss_rows, lbfgs_point, progress, .. } = &mut self.steps;
        let mean = match lbfgs_point {
            Some(point) => Ok(point.loss),
            None => model.read(loss_sum).map(|sum| sum / *loss_rows),
        };
        let read = mean.map(|mean| progress.loss = mean);
        if !ends_epoch {
            return read;
        }
        *loss_rows = 0.0;
        let own =
            read.and_then(|()| model.device.run(Fill::zeros(loss_sum.view()))).and_then(|()| {
                let validate =
                    |data| model.add_up_scores(*loss, data).within("the validation data");
                self.options.validation.map(validate).transpose()
            });
        let sums = match &self.link {
            Some(link) => {
                let tallies = own.map(Option::unwrap_or_default);
                let sums = link.roll_call(Topic::new("validate").digest(), tallies)?;
                Some(sums).filter(|&[_, counted, _]| counted > 0.0)
            }
            None => own?,
        };
        progress.validation = sums.map(Evaluation::from_sums);
        Ok(())
    }

    fn report(&mut self, started: Instant) -> Result {
        let progress = &mut self.steps.progress;
        progress.seconds = started.elapsed().as_secs_f64();
        if !self.options.report.map_or(Ok(true), |report| report(progress))?
            && progress.stop_reason == StopReason::Running
        {
            progress.stop_reason = StopReason::Callback;
        }
        Ok(())
    }

    /// A batch callback or another rank may have ended the fit between two reports.
    fn finish(mut self, started: Instant) -> Result<FitProgress> {
        if self.steps.loss_rows > 0.0 {
            self.take_stock(false)?;
            self.steps.progress.seconds = started.elapsed().as_secs_f64();
        }
        Ok(self.steps.progress)
    }
}

/// Finds every fault of the arguments, and allocates the batches and the sum of their losses.
fn check<'a>(
    model: &'a Model,
    state: &mut State,
    own: &mut optim::State,
    source: Source<'a>,
    options: &FitOptions,
    batch_size: usize,
) -> Result<(Batches<'a>, Tensor)> {
    let (device, seed, loss) = (&model.device, options.shuffle.then_some(state.seed), options.loss);
    let is_alone = state.link.is_none();
    let (graph, memory) = state.ready(device, Needs::Gradient)?;
    let rows = source.check(graph, device)?;
    ensure!(rows > 0 || !is_alone, Shape, "the inputs have no rows");
    if let Some(validation) = options.validation {
        let check = |rows: usize| {
            let first = Slices::new(validation, 0..rows.min(1));
            memory.runner.prepare(graph, Pass::Evaluate(loss), first.batch())
        };
        validation.check(graph, device.id()).and_then(check).within("the validation data")?;
    }
    let short = if rows > batch_size { rows % batch_size } else { 0 };
    let used = if options.drops_last { rows - short } else { rows };
    let batches = Batches::new(device, source, [rows, used, batch_size], seed)?;
    let pass = Pass::Gradient { loss, dropout: own.settings.method != Method::Lbfgs };
    if rows > 0 {
        memory.runner.prepare(graph, pass, batches.like_first(batch_size).batch())?;
    }
    if short > 0 && !options.drops_last {
        let last = batches.like_first(short);
        memory
            .runner
            .prepare(graph, pass, last.batch())
            .within("the last batch, which drop_last leaves out")?;
    }
    let loss_sum = device.tensor(Dtype::F64, [])?;
    own.attach(&memory.storage.parameters).map(|()| (batches, loss_sum))
}

impl Steps<'_> {
    /// Says whether the epoch is over.
    fn take(&mut self, batch: &Slices, place: &Place, has_turns: Signal) -> Result<bool> {
        let (model, optimizer) = (self.model, self.optimizer);
        model.state.take(|state| {
            optimizer.state.take(|optimizer| {
                drop(has_turns);
                self.advance(state, optimizer, batch.batch(), place)
            })
        })
    }

    fn advance(
        &mut self,
        state: &mut State,
        optimizer: &mut optim::State,
        batch: Batch,
        Place { epoch, range }: &Place,
    ) -> Result<bool> {
        self.progress.learning_rate = optimizer.rate();
        let place = format_args!("epoch {}, from row {}", epoch + 1, range.start);

        if optimizer.settings.method == Method::Lbfgs {
            let step = self
                .model
                .lbfgs_step(state, optimizer, self.loss, batch, self.lbfgs_point)
                .within(place)?;
            self.progress.evaluations += step.evaluations;
            self.lbfgs_point = step.to.or(Some(step.from));
            if step.to.is_none() {
                self.progress.stop_reason = StopReason::NoProgress;
                return Ok(true);
            }
        } else {
            let Outcome { loss: x, rows: alpha } =
                self.model.first_order_step(state, optimizer, self.loss, batch).within(place)?;
            self.model.device.run(Axpy { alpha, factor: None, x, y: self.loss_sum.view() })?;
            self.loss_rows += alpha;
            self.progress.evaluations += 1;
        }

        (optimizer.progress.rows_done, self.progress.rows_done) = (range.end, range.end);
        if range.end == self.progress.rows {
            optimizer.end_epoch();
            self.progress.epochs += 1;
            if self.progress.epochs == self.epochs {
                self.progress.stop_reason = StopReason::Iterations;
            }
        }
        Ok(range.end == self.progress.rows)
    }
}
