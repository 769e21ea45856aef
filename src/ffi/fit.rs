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

/// The progress of a fit. Counts and times cover only the current call.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_fit_progress {
    /// When the struct receives a result, the caller sets this to its size.
    pub struct_size: usize,
    pub stop_reason: px_stop_reason,
    pub reserved: u32,
    /// The number of epochs finished.
    pub epochs: u64,
    /// The number of rows processed in the current epoch, which ends when this reaches `rows`.
    pub rows_done: u64,
    pub rows: u64,
    /// The number of evaluations of the loss and gradient: one for each batch, and one for each
    /// trial point of L-BFGS.
    pub evaluations: u64,
    /// The mean loss over the epoch's rows so far, or over their targets that are not ignored. Each
    /// batch contributes its loss from before the update. For L-BFGS, this is the current loss.
    pub loss: f64,
    /// The loss from px_model_evaluate after the last finished epoch. It is NaN until then.
    pub validation_loss: f64,
    /// The accuracy from px_model_evaluate after the last finished epoch. It is NaN until then.
    pub validation_accuracy: f64,
    /// The learning rate of the last batch.
    pub learning_rate: f64,
    pub seconds: f64,
    /// With `patience`, the lowest validation loss so far. Without it, infinity.
    pub best_validation_loss: f64,
    /// With `patience`, the number of epochs that the optimizer had finished at the lowest
    /// validation loss, including the epochs of earlier fits. Without it, 0.
    pub best_epoch: u64,
}

/// Receives the progress of a fit. The callback returns PX_OK to continue, or PX_STOP to end the
/// fit. Any other status makes the fit fail. The callback may predict with the model, and evaluate,
/// clone or save it. Changing the model fails with PX_ERROR_BUSY.
pub type px_fit_callback =
    Option<unsafe extern "C" fn(user: *mut c_void, progress: *const px_fit_progress) -> px_status>;

/// A request to a batch callback. The struct and its pointers are valid until the callback returns.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_batch {
    pub struct_size: usize,
    /// The number of epochs that the optimizer has finished before this one.
    pub epoch: u64,
    /// The number of rows in this epoch that come before this batch.
    pub position: u64,
    /// The indices of the requested rows in the data.
    pub rows: *const i64,
    pub row_count: usize,
    /// For each input, contiguous host memory to fill with the requested rows, in the order of
    /// `rows`.
    pub inputs: *const *mut c_void,
    /// For each target, contiguous host memory to fill with the requested rows, in the order of
    /// `rows`.
    pub targets: *const *mut c_void,
}

/// Fills a batch with data. The callback returns PX_OK to continue, or PX_STOP to end the fit before
/// this batch. Any other status makes the fit fail at this batch. It may use the model in the same
/// ways as a px_fit_callback.
pub type px_batch_callback =
    Option<unsafe extern "C" fn(user: *mut c_void, batch: *const px_batch) -> px_status>;

/// The options of px_model_fit and px_model_fit_batches.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_fit_options {
    pub struct_size: usize,
    /// The number of epochs to finish. If an earlier fit on the same data left an epoch unfinished,
    /// that epoch is resumed and counts as one. Default: 1.
    pub epochs: u64,
    /// The number of rows in a batch, where 0 means all rows. GD and L-BFGS always use all rows. The
    /// last batch may be smaller. If it would have one row while batch norm needs two, it takes over
    /// half of the previous batch. Default: 128.
    pub batch_size: u64,
    /// Whether to shuffle the rows before each epoch. Default: 1.
    pub shuffle: px_bool,
    /// Whether to skip an incomplete last batch, in an epoch that has several batches. Default: 0.
    pub drop_last: px_bool,
    /// The inputs of the data to evaluate after each epoch, with as many tensors as the fit has
    /// inputs. Set both this and `validation_targets`, or neither. Default: NULL.
    pub validation_inputs: *const px_tensor,
    /// The targets of the validation data, with as many tensors as the fit has targets.
    /// Default: NULL.
    pub validation_targets: *const px_tensor,
    /// A callback that runs after each epoch. Default: NULL.
    pub progress: px_fit_callback,
    /// The `user` argument of `progress`. Default: NULL.
    pub progress_user: *mut c_void,
    /// If nonzero, `progress` also runs after every `progress_batches` batches. Default: 0.
    pub progress_batches: u64,
    /// If nonzero, `progress` also runs after a batch once this many seconds have passed since it
    /// last ran. Default: 0.
    pub progress_seconds: f64,
    /// Early stopping: if nonzero, the fit stops once the validation loss has not improved for this
    /// many epochs. When it stops early, and also after its last epoch, the fit restores the weights
    /// that had the lowest validation loss. The optimizer keeps the count and a copy of the latest
    /// weights. A further fit with patience on the same validation data therefore continues from the
    /// latest weights, as if the first fit had not ended. Default: 0.
    pub patience: u64,
    /// The amount by which the validation loss must fall to count as an improvement. Default: 0.
    pub min_improvement: f64,
    /// Whether to shuffle rows of similar length into the same batch, and to trim the trailing
    /// padding that all rows of a batch share. A row ends at the last token of its attention mask
    /// or, in a causal model without a mask, at its last target that is not ignored.
    /// px_model_fit_batches does not support this option. Default: 0.
    pub group_by_length: px_bool,
    /// Whether this fit recomputes activations to save memory, as px_model_set_recompute
    /// describes. Default: 0.
    pub recompute: px_bool,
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
    recompute: 0,
};

growable!(px_fit_progress: 104, px_fit_options: 104);

/// Fills `options` with the default values. `size` is `sizeof *options`.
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

/// Trains the model on the rows of `inputs` and `targets`, by running px_model_train_step on each
/// batch. Other threads can use the model between steps. `result` may be NULL. On a GPU, the data
/// may also be in PX_MEMORY_HOST, and is then transferred one batch at a time. If the data is a
/// mapped file, the next batch is read during each step.
///
/// The optimizer remembers its position in the epoch. A fit that is stopped, saved, loaded and
/// resumed on the same data therefore gives bit-identical results to an uninterrupted fit. On
/// different data, the epoch restarts. To recognize the data, the fit compares the shapes, and up to
/// 1 MiB of evenly spaced rows of each tensor. After an error, the model and the position are those
/// of the last successful step.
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

/// Trains the model like px_model_fit, on data that the callback `read` supplies one batch at a
/// time. The results are bit-identical to those of px_model_fit. `inputs` and `targets` give only
/// the dtypes and shapes of the whole data set, and need no buffers. For a stream, choose how many
/// rows make an epoch, and turn shuffling off.
///
/// To resume an epoch, the fit may request the last batch that it read once more. If that batch has
/// changed, and a second request returns the same new content, the fit treats the data as different
/// and restarts the epoch.
///
/// While `read` prepares the next batch, the training step runs on another thread, so the fit may
/// end without using the last batch that was read. If `read` calls a function on the model or the
/// optimizer, that call waits for the step. Reading and training alternate instead of overlapping if
/// the step also runs callbacks, through a custom op, a custom allocator or px_collective_create.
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
        recomputes: boolean("recompute", options.recompute)?,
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
