//! Training over whole epochs. No lock is held between steps, so other threads and the callback can
//! predict with the model, or save it.

use std::sync::{Arc, Once};
use std::time::Instant;

use super::batches::{Batches, Place, Source};
use super::lengths::Lengths;
use super::passes::{Evaluation, Slices};
use super::patience::Patience;
use super::ranks::Outcome;
use super::ranks::{Topic, agree};
use super::{Model, Needs, State};
use crate::base::{Context, Dtype, ErrorKind, Result, ensure, error};
use crate::cpu::Team;
use crate::device::Link;
use crate::graph::{Batch, Loss, Pass, Phase};
use crate::memory::Tensor;
use crate::ops::elementwise::{Axpy, Fill};
use crate::optim::{self, Best, DataDigest, Method, Optimizer, Point, StopReason};

pub struct FitOptions<'a> {
    pub loss: Loss,
    pub epochs: u64,
    /// 0 for all rows.
    pub batch_size: usize,
    pub shuffle: bool,
    pub drops_last: bool,
    pub groups_by_length: bool,
    pub recomputes: bool,
    pub validation: Option<Batch<'a>>,
    pub patience: Option<Patience>,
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
    /// With patience: the lowest validation loss, and its epoch.
    pub best: Option<(f64, u64)>,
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
    /// The batch with which the present epoch began in this fit, and the gradients that the optimizer
    /// had seen by then.
    epoch_start: (Place, u64),
    /// A second thread for the steps, while the calling one asks the callback for the next batch.
    stepper: Option<Team>,
    /// The model and the optimizer are in a fit while this lives, so its end needs neither of their locks.
    _running: Arc<()>,
}

/// What a step needs and changes, on whichever thread it runs.
struct Steps<'a> {
    model: &'a Model,
    optimizer: &'a Optimizer,
    loss: Loss,
    epochs: u64,
    /// Two f64: the sum of the terms of the epoch's losses, and their number. They are added up on the
    /// device, so that no step waits.
    loss_sums: Tensor,
    has_losses: bool,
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
        fit.choose_start()?;
        let outcome = fit.run(started);
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Data) {
            fit.return_to_fault()?;
        }
        outcome
    }
}

impl<'a> Fit<'a> {
    fn run(&mut self, started: Instant) -> Result<FitProgress> {
        let (options, mut batches, mut outcome) = (self.options, 0u64, Ok(()));
        while let Some(batch) = self.next_batch(outcome)? {
            let ends_epoch = self.step(&batch)?;
            batches += 1;
            let is_due = || {
                batches.is_multiple_of(options.report_batches)
                    || options.report_seconds > 0.0
                        && started.elapsed().as_secs_f64() - self.steps.progress.seconds
                            >= options.report_seconds
            };
            outcome = Ok(());
            if ends_epoch || options.report.is_some() && is_due() {
                outcome = self.take_stock(ends_epoch).and_then(|()| self.report(started));
            }
        }
        self.finish(started)
    }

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
        let patience =
            options.patience.map_or([0; 2], |own| [own.epochs, own.min_improvement.to_bits()]);
        agree(link.as_deref(), topic.with(&patience).with(&position).with_optimizer(own), outcome)?;
        let (batches, loss_sums, new_best) = ready.expect("the checks have passed");

        let rows = link.as_ref().map_or(Ok(batches.rows), |link| link.largest(batches.rows))?;
        ensure!(rows > 0, Shape, "the inputs have no rows");
        let batch_size = most.min(rows);
        if own.progress.rows != rows || batch_size == rows {
            (own.progress.rows, own.progress.rows_done) = (rows, 0);
        }
        if options.epochs > 0 {
            if new_best.is_some() || options.patience.is_none() {
                own.best = new_best;
            }
            own.best.iter_mut().try_for_each(|best| model.resume_patience(state, best))?;
        }
        let running = Arc::new(());
        state.fit_recomputes = options.recomputes;
        (state.fit, own.fit) = (Arc::downgrade(&running), Arc::downgrade(&running));

        let rows_done = own.progress.rows_done;
        let progress = FitProgress {
            epochs: 0,
            rows_done,
            rows,
            evaluations: 0,
            loss: f64::NAN,
            validation: None,
            best: own.best.as_ref().and_then(|best| best.record.best),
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
        let place = Place {
            epoch: own.progress.epochs,
            range: rows_done..rows.min(rows_done + batch_size),
        };
        Ok(Self {
            steps: Steps {
                model,
                optimizer,
                loss,
                epochs: options.epochs,
                loss_sums,
                has_losses: false,
                lbfgs_point: None,
                progress,
            },
            options,
            stepper: (batches.calls_back() && !calls_host).then(|| Team::new(2)),
            batches,
            batch_size,
            epoch_start: (place.clone(), own.gradients_seen()),
            place,
            link,
            _running: running,
        })
    }

    /// Starts the epoch afresh, unless every rank has the data on which it was left unfinished. No lock
    /// is held meanwhile, because the batch callback may be asked.
    fn choose_start(&mut self) -> Result {
        let Self { steps, batches, batch_size, place, link, epoch_start, options, .. } = self;
        // An epoch of one batch is never left unfinished.
        let digest = match *batch_size < steps.progress.rows && options.epochs > 0 {
            true => batches.digest().map(Some),
            false => Ok(None),
        };
        let is_under_way = place.range.start > 0;
        let rank = link.as_ref().map_or(0, |link| link.rank());
        let own = digest.and_then(|digest| {
            let Some(digest) = digest.as_ref().filter(|_| is_under_way) else {
                return Ok((digest, false));
            };
            let mut earlier = steps.optimizer.state.take(|own| Ok(own.progress.data.clone()))?;
            // The checkpoint that all ranks load describes the shard of one of them.
            if earlier.rank != rank {
                earlier = DataDigest::default();
            }
            Ok((Some(digest.clone()), !batches.continue_epoch(digest, &earlier, place)))
        });
        let (digest, restarts) = match link {
            Some(link) => {
                let mut digest = None;
                let tallies = own.map(|(own, restarts)| {
                    digest = own;
                    [restarts.into(), 0.0, 0.0]
                });
                let [restarting, ..] = link.roll_call(Topic::new("resume").digest(), tallies)?;
                (digest, restarting > 0.0)
            }
            None => own?,
        };
        let Some(digest) = digest else { return Ok(()) };
        if restarts {
            (place.range, steps.progress.rows_done) = (0..*batch_size, 0);
            epoch_start.0 = place.clone();
        }
        steps.optimizer.state.take(|own| {
            let batch = own.progress.data.batch.take().filter(|_| place.range.start > 0);
            own.progress.data = DataDigest { batch, rank, ..digest };
            own.progress.rows_done = place.range.start;
            Ok(())
        })
    }

    /// A GPU reports a fault in the data late, and applies no update in the meantime. This takes the
    /// optimizer's position back to the batch that had the fault, where a CPU would have left it.
    fn return_to_fault(&self) -> Result {
        let (Place { epoch, range }, seen_before) = &self.epoch_start;
        self.steps.optimizer.state.take(|own| {
            own.settle()?;
            let batches = own.gradients_seen().saturating_sub(*seen_before) as usize;
            let rows_done = range.start + batches * self.batch_size;
            // With L-BFGS each step waits, and so hears of a fault at once.
            if own.settings.method != Method::Lbfgs && rows_done < own.progress.rows {
                (own.progress.epochs, own.progress.rows_done) = (*epoch, rows_done);
            }
            // The callback is expected to give that batch differently next time.
            own.progress.data.batch = None;
            Ok(())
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
        let Self { steps, batches, batch_size, place, stepper, link, epoch_start, .. } = self;
        if place.epoch != epoch_start.0.epoch {
            let taken = steps.optimizer.state.take(|own| Ok(own.gradients_seen()))?;
            *epoch_start = (place.clone(), taken);
        }
        let (rows, end) = (steps.progress.rows, place.range.end);
        let (epoch, start) = if end == rows { (place.epoch + 1, 0) } else { (place.epoch, end) };
        let next = Place { epoch, range: start..rows.min(start + *batch_size) };
        let has_next = end < rows || steps.progress.epochs + 1 < steps.epochs;

        let (mut outcome, has_locks) = (Ok(true), Once::new());
        let mut step = || outcome = steps.take(batch, place, Signal(&has_locks));
        match stepper {
            Some(stepper) if has_next => {
                // So the callback finds the model and the optimizer as this step leaves them, as it
                // does without a second thread, and not as a race decides.
                let mut prepare = || {
                    has_locks.wait();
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
        if link.is_none() && outcome.is_ok() {
            steps.progress.rows_done = batches.own_part(place).range.end;
        }
        *place = next;
        let ends_epoch = outcome?;
        if let Some((filled, checksum)) = &batches.last_filled {
            steps.optimizer.state.take(|own| {
                let is_present = filled.epoch == own.progress.epochs;
                own.progress.data.batch = is_present.then(|| (filled.range.clone(), *checksum));
                Ok(())
            })?;
        }
        Ok(ends_epoch)
    }

    /// Only the end of an epoch involves the other ranks, which may report at other steps.
    fn take_stock(&mut self, ends_epoch: bool) -> Result {
        let Steps { model, optimizer, loss, loss_sums, has_losses, lbfgs_point, progress, .. } =
            &mut self.steps;
        let mean = match lbfgs_point {
            Some(point) => Ok(point.loss),
            None => model.device.read_f64(loss_sums).map(|[sum, terms]| sum / terms.max(1.0)),
        };
        let read = mean.map(|mean| progress.loss = mean).and_then(|()| {
            optimizer
                .state
                .take(|own| own.settle().map(|()| progress.learning_rate = own.latest_rate()))
        });
        if !ends_epoch {
            return read;
        }
        *has_losses = false;
        let own =
            read.and_then(|()| model.device.run(Fill::zeros(loss_sums.view()))).and_then(|()| {
                let validate =
                    |data| model.add_up_scores(*loss, data).within("the validation data");
                self.options.validation.map(validate).transpose()
            });
        let sums = match &self.link {
            Some(link) => {
                // A roll call adds up three numbers.
                let (topic, mut rest) = (Topic::new("validate").digest(), [0.0; 3]);
                let tallies = own.map(|sums| {
                    let [total, terms, correct, classified] = sums.unwrap_or_default();
                    rest = [classified, sums.is_some().into(), 0.0];
                    [total, terms, correct]
                });
                let [total, terms, correct] = link.roll_call(topic, tallies)?;
                let [classified, validating, _] = link.roll_call(topic, Ok(rest))?;
                (validating > 0.0).then_some([total, terms, correct, classified])
            }
            None => own?,
        };
        progress.validation = sums.map(Evaluation::from_sums);
        let Some(patience) = self.options.patience else { return Ok(()) };
        let scores = progress
            .validation
            .ok_or_else(|| error!(Argument, "patience is set, but no rank has validation data"))?;
        let epoch = (scores.loss, progress.stop_reason != StopReason::Running);
        let (best, has_run_out) = model.state.take(|state| {
            optimizer.state.take(|own| model.judge_epoch(state, own, patience, epoch))
        })?;
        progress.best = best;
        if has_run_out {
            progress.stop_reason = StopReason::Patience;
        }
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
    fn finish(&mut self, started: Instant) -> Result<FitProgress> {
        if self.steps.has_losses {
            self.take_stock(false)?;
            self.steps.progress.seconds = started.elapsed().as_secs_f64();
        }
        Ok(self.steps.progress)
    }
}

/// Finds every fault of the arguments, and allocates the batches, the sum of their losses, and room for the
/// best weights if patience starts afresh.
fn check<'a>(
    model: &'a Model,
    state: &mut State,
    own: &mut optim::State,
    source: Source<'a>,
    options: &FitOptions,
    batch_size: usize,
) -> Result<(Batches<'a>, Tensor, Option<Best>)> {
    let (device, seed, loss) = (&model.device, options.shuffle.then_some(state.seed), options.loss);
    let (is_alone, recomputes) = (state.link.is_none(), options.recomputes || state.recomputes);
    own.settle()?;
    if options.epochs > 0 {
        state.require_progress(own)?;
    }
    let (graph, memory) = state.ready(device, Needs::Gradient)?;
    ensure!(
        graph.is_batched(),
        Unsupported,
        "fitting splits the data along the first axis, so that axis must have the same name \
         in all of the model's inputs"
    );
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
    let lengths = match (options.groups_by_length, source) {
        (false, _) => None,
        (true, Source::Tensors(data)) => Some(Lengths::measure(graph, device, data, loss)?),
        (true, Source::Callback { .. }) => {
            return Err(error!(
                Unsupported,
                "group_by_length needs the whole data set, so it cannot be used with a batch callback"
            ));
        }
    };
    let mut batches = Batches::new(device, source, [rows, used, batch_size], seed, lengths)?;
    let phase = if own.settings.method == Method::Lbfgs { Phase::Search } else { Phase::Training };
    let mut prepare = |len: usize| {
        memory.runner.prepare(
            graph,
            Pass::Gradient { loss, phase, recomputes },
            batches.like_first(len).batch(),
        )
    };
    if rows > 0 {
        prepare(batch_size)?;
    }
    // A resumed epoch may have had another batch size before.
    let resumed_short = used.saturating_sub(own.progress.rows_done) % batch_size;
    let ends_with_one_row = used > batch_size && (used % batch_size == 1 || resumed_short == 1);
    // Batch norm cannot train on one value per channel, so the last two batches share their rows
    // evenly. Three rows cannot be shared, so with batches of two the last row sits the epoch out.
    if ends_with_one_row && prepare(1).is_err() {
        batches.borrowed_rows = (batch_size - 1) / 2;
        batches.rows -= usize::from(batch_size == 2);
    } else if used % batch_size > 0 {
        prepare(used % batch_size).within("the last batch, which drop_last leaves out")?;
    }
    let loss_sums = device.tensor(Dtype::F64, [2])?;
    if options.epochs > 0 {
        own.attach(memory.storage.weights.blocks(), &memory.gradient().packing)?;
    }
    let best =
        options.patience.map(|_| model.prepare_patience(state, own, loss, options.validation));
    Ok((batches, loss_sums, best.transpose()?.flatten()))
}

impl Steps<'_> {
    /// Says whether the epoch is over.
    fn take(&mut self, batch: &Slices, place: &Place, has_locks: Signal) -> Result<bool> {
        let (model, optimizer) = (self.model, self.optimizer);
        model.state.take(|state| {
            optimizer.state.take(|optimizer| {
                drop(has_locks);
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
        let place = format_args!("epoch {}, from row {}", epoch + 1, range.start);

        if optimizer.settings.method == Method::Lbfgs {
            let step = self
                .model
                .lbfgs_step(state, optimizer, (self.loss, batch), Ok(()), self.lbfgs_point)
                .within(place)?;
            self.progress.evaluations += step.evaluations;
            self.lbfgs_point = step.to.or(Some(step.from));
            if step.to.is_none() {
                self.progress.stop_reason = StopReason::NoProgress;
                return Ok(true);
            }
        } else {
            let step = self.model.first_order_step(state, optimizer, (self.loss, batch), Ok(()));
            let (Outcome { loss, terms }, sums) = (step.within(place)?, &self.loss_sums);
            self.model.device.run(Axpy {
                alpha: 1.0,
                factor: Some(terms),
                x: loss,
                y: sums.at(0),
            })?;
            self.model.device.run(Axpy { alpha: 1.0, factor: None, x: terms, y: sums.at(1) })?;
            self.has_losses = true;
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
