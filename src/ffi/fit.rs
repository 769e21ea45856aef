use std::ffi::c_void;

use super::arguments::*;
use super::guard::{guard, report_to};
use super::model::open_model;
use super::optimizer::open_optimizer;
use super::passes::{Labelled, labelled, read_loss};
use super::{px_bool, px_loss, px_model, px_optimizer, px_status, px_stop_reason, px_tensor};
use crate::base::{Context, Result, ensure};
use crate::graph::MAX_PORTS;
use crate::model::{BatchRequest, FitOptions, FitProgress, Patience, Source};

/// Where a fit stands. Counts and times are of this call.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_fit_progress {
    /// Set by the caller where this is a result.
    pub struct_size: usize,
    pub stop_reason: px_stop_reason,
    pub reserved: u32,
    /// Those finished.
    pub epochs: u64,
    /// Of the present epoch, which ends when this is `rows`.
    pub rows_done: u64,
    pub rows: u64,
    /// Of loss and gradient: one for each batch, and for each trial of L-BFGS.
    pub evaluations: u64,
    /// The mean over the epoch's rows so far, or over their targets that are not ignored. Each batch
    /// counts with its loss before the update. For L-BFGS it is the loss now.
    pub loss: f64,
    /// As px_model_evaluate gave them after the last epoch that ended; until then, NaN.
    pub validation_loss: f64,
    pub validation_accuracy: f64,
    /// Of the last batch.
    pub learning_rate: f64,
    pub seconds: f64,
    /// With `patience`: the lowest validation loss so far, and how many epochs the optimizer had finished
    /// then, counting those of earlier fits. Otherwise infinity and 0.
    pub best_validation_loss: f64,
    pub best_epoch: u64,
}

/// Returns PX_OK to go on or PX_STOP to end the fit; anything else fails it. It may predict with
/// the model, evaluate, clone or save it, but changing it is PX_ERROR_BUSY.
pub type px_fit_callback =
    Option<unsafe extern "C" fn(user: *mut c_void, progress: *const px_fit_progress) -> px_status>;

/// What a batch callback is asked for. All of it lasts for the call.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_batch {
    pub struct_size: usize,
    /// How many the optimizer has finished before this one.
    pub epoch: u64,
    /// How many of the epoch's rows come before these.
    pub position: u64,
    /// Which rows of the data are wanted.
    pub rows: *const i64,
    pub row_count: usize,
    /// For each input and each target, host memory for those rows, contiguous and in that order.
    pub inputs: *const *mut c_void,
    pub targets: *const *mut c_void,
}

/// Fills a batch and returns PX_OK, or PX_STOP to end the fit before it; anything else fails the
/// fit there. It may do what a px_fit_callback may.
pub type px_batch_callback =
    Option<unsafe extern "C" fn(user: *mut c_void, batch: *const px_batch) -> px_status>;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_fit_options {
    pub struct_size: usize,
    /// The number of epochs to finish. Default: 1. If an earlier fit on the same data left an epoch
    /// unfinished, that epoch is resumed, and counts.
    pub epochs: u64,
    /// 128; 0 means all rows, which GD and L-BFGS always take. The last batch may be short.
    /// If it would have one row and batch norm needs two, it takes half of the batch before it.
    pub batch_size: u64,
    /// 1, the default, draws a new order of the rows for each epoch; 0 keeps theirs.
    pub shuffle: px_bool,
    /// With 1, an epoch of several batches leaves out a short last one; 0.
    pub drop_last: px_bool,
    /// Both NULL, or data to evaluate after each epoch, with as many inputs and targets as the fit has.
    pub validation_inputs: *const px_tensor,
    pub validation_targets: *const px_tensor,
    /// May be NULL. Runs after each epoch, and after every `progress_batches` unless that is 0.
    pub progress: px_fit_callback,
    pub progress_user: *mut c_void,
    pub progress_batches: u64,
    /// Unless 0, the default, it also runs after a batch once so many seconds have passed without it.
    pub progress_seconds: f64,
    /// Unless 0, the default, the fit stops once the validation loss has not improved for so many epochs.
    /// Then, and after its last epoch, the model gets the weights with the lowest validation loss. The
    /// optimizer keeps the count and a copy of the trained weights, so a further fit with patience on the same
    /// validation data goes on as if the first had not ended, from the latest weights.
    pub patience: u64,
    /// By how much the validation loss must fall to count as an improvement. Default: 0.
    pub min_improvement: f64,
    /// Whether to shuffle rows of similar length into the same batch, and to cut off the padding that all rows
    /// of a batch end with. A row ends with the last token of its attention mask or, in a causal model without
    /// one, with its last target that is not ignored. px_model_fit_batches refuses it. Default: 0.
    pub group_by_length: px_bool,
    /// Whether this fit saves memory as px_model_set_recomputation describes. Default: 0.
    pub recompute_activations: px_bool,
}

const DEFAULTS: px_fit_options = px_fit_options {
    struct_size: 0,
    epochs: 1,
    batch_size: 128,
    shuffle: 1,
    drop_last: 0,
    validation_inputs: std::ptr::null(),
    validation_targets: std::ptr::null(),
    progress: None,
    progress_user: std::ptr::null_mut(),
    progress_batches: 0,
    progress_seconds: 0.0,
    patience: 0,
    min_improvement: 0.0,
    group_by_length: 0,
    recompute_activations: 0,
};

growable!(px_fit_progress: 104, px_fit_options: 104);

/// Sets the defaults. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_fit_options_init(
    options: *mut px_fit_options,
    size: usize,
) -> px_status {
    guard("px_fit_options_init", || {
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, DEFAULTS) }
    })
}

/// Trains on the rows of `inputs` and `targets`, with px_model_train_step on each batch. Other
/// threads get their turns between steps. `result` may be NULL. On a GPU the rows may also be of
/// PX_MEMORY_HOST, and then go there a batch at a time. Of a mapped file, the next batch's are read
/// during each step.
///
/// The optimizer keeps the position, so a fit that is stopped, saved, loaded and called again on
/// the same data gives the same bits as one that ran through. On other data the epoch starts afresh;
/// the fit compares the shapes, and up to 1 MiB of evenly spaced rows of each tensor. After an error
/// the model and the position are those of the last step that succeeded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_fit(
    model: *mut px_model,
    optimizer: *mut px_optimizer,
    loss: px_loss,
    inputs: *const px_tensor,
    input_count: usize,
    targets: *const px_tensor,
    target_count: usize,
    options: *const px_fit_options,
    result: *mut px_fit_progress,
) -> px_status {
    guard("px_model_fit", || {
        // SAFETY: an array with its count and two structs, as documented.
        unsafe {
            let data = labelled(loss, (inputs, input_count), (targets, target_count))?;
            fit(
                model,
                optimizer,
                loss,
                Source::Tensors(data.batch()),
                [input_count, target_count],
                options,
                result,
            )
        }
    })
}

/// px_model_fit on data that `read` gives a batch at a time, to the same bits. `inputs` and `targets`
/// only give the dtypes and the shapes of all the data, and need no buffers. For a stream, choose
/// how many rows make an epoch, and do not shuffle.
///
/// To resume an epoch, the fit may ask again for the last batch that it read. If that has changed, and
/// a second request gives the same again, the data are other data and the epoch starts afresh.
///
/// While `read` prepares the next batch, the step runs on another thread; so the fit may end
/// without using the last batch that was read. A call of `read` on the model or the optimizer waits
/// for that step. They take turns instead if a step calls back too, through a custom op, an
/// allocator or px_collective_create.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_fit_batches(
    model: *mut px_model,
    optimizer: *mut px_optimizer,
    loss: px_loss,
    inputs: *const px_tensor,
    input_count: usize,
    targets: *const px_tensor,
    target_count: usize,
    read: px_batch_callback,
    user: *mut c_void,
    options: *const px_fit_options,
    result: *mut px_fit_progress,
) -> px_status {
    guard("px_model_fit_batches", || {
        let read = required("read", read)?;
        read_loss(loss, target_count)?;
        let mut ports = Vec::new();
        for (name, first, count) in
            [("inputs", inputs, input_count), ("targets", targets, target_count)]
        {
            // SAFETY: arrays with their counts, as documented.
            for tensor in unsafe { array(name, first, count, MAX_PORTS) }? {
                ports.push((
                    decode("dtype", tensor.dtype).within(name)?,
                    tensor.dims().within(name)?,
                ));
            }
        }
        let fill = &|request: &BatchRequest| {
            let (inputs, targets) = request.addresses.split_at(input_count);
            let batch = px_batch {
                struct_size: size_of::<px_batch>(),
                epoch: request.place.epoch,
                position: request.place.range.start as u64,
                rows: request.rows.as_ptr(),
                row_count: request.rows.len(),
                inputs: inputs.as_ptr().cast(),
                targets: targets.as_ptr().cast(),
            };
            // SAFETY: the host gave this function for these arguments.
            report_to("batch", || unsafe { read(user, &raw const batch) })
        };
        let source = Source::Callback { ports: &ports, inputs: input_count, fill };
        // SAFETY: two structs, as documented.
        unsafe { fit(model, optimizer, loss, source, [input_count, target_count], options, result) }
    })
}

unsafe fn fit(
    model: *mut px_model,
    optimizer: *mut px_optimizer,
    loss: px_loss,
    source: Source,
    [input_count, target_count]: [usize; 2],
    options: *const px_fit_options,
    result: *mut px_fit_progress,
) -> Result {
    let (model, optimizer) = (open_model(model)?, open_optimizer(optimizer)?);
    // SAFETY: the caller passes two structs.
    let (options, result) = unsafe {
        (read_struct("options", options, DEFAULTS)?, StructOut::optional("result", result)?)
    };

    let seconds = options.progress_seconds;
    ensure!(seconds >= 0.0, Argument, "progress_seconds is {seconds}, expected at least 0");
    let px_fit_options { patience, min_improvement, .. } = options;
    ensure!(
        min_improvement >= 0.0 && min_improvement.is_finite(),
        Argument,
        "min_improvement is {min_improvement}, expected a finite value of at least 0"
    );
    let validates = !options.validation_inputs.is_null() || !options.validation_targets.is_null();
    // SAFETY: the options hold arrays of as many inputs and targets.
    let validation = validates.then(|| unsafe {
        labelled(
            loss,
            (options.validation_inputs, input_count),
            (options.validation_targets, target_count),
        )
    });
    let validation = validation.transpose().within("the validation data")?;
    let report = |progress: &FitProgress| options.report(progress);
    let options = FitOptions {
        loss: decode("loss", loss)?,
        epochs: options.epochs,
        batch_size: options.batch_size as usize,
        shuffle: boolean("shuffle", options.shuffle)?,
        drops_last: boolean("drop_last", options.drop_last)?,
        groups_by_length: boolean("group_by_length", options.group_by_length)?,
        recomputes: boolean("recompute_activations", options.recompute_activations)?,
        patience: (patience > 0).then_some(Patience { epochs: patience, min_improvement }),
        validation: validation.as_ref().map(Labelled::batch),
        report_batches: options.progress_batches,
        report_seconds: seconds,
        report: options.progress.map(|_| &report as _),
    };
    let progress = model.fit(&optimizer, source, &options)?;
    if let Some(result) = result {
        result.write(encode(&progress));
    }
    Ok(())
}

impl px_fit_options {
    fn report(&self, progress: &FitProgress) -> Result<bool> {
        let (callback, progress) = (required("progress", self.progress)?, encode(progress));
        // SAFETY: the host gave this function for these arguments.
        report_to("progress", || unsafe { callback(self.progress_user, &raw const progress) })
    }
}

fn encode(progress: &FitProgress) -> px_fit_progress {
    px_fit_progress {
        struct_size: size_of::<px_fit_progress>(),
        stop_reason: progress.stop_reason as px_stop_reason,
        reserved: 0,
        epochs: progress.epochs,
        rows_done: progress.rows_done as u64,
        rows: progress.rows as u64,
        evaluations: progress.evaluations,
        loss: progress.loss,
        validation_loss: progress.validation.map_or(f64::NAN, |scores| scores.loss),
        validation_accuracy: progress.validation.map_or(f64::NAN, |scores| scores.accuracy),
        learning_rate: progress.learning_rate,
        seconds: progress.seconds,
        best_validation_loss: progress.best.map_or(f64::INFINITY, |(loss, _)| loss),
        best_epoch: progress.best.map_or(0, |(_, epoch)| epoch),
    }
}
