//! Optimizers, fitting and evaluation.

use std::ffi::c_void;
use std::path::Path;
use std::ptr::null;

use super::tensor::array;
use super::*;

handle!(Optimizer, px_optimizer, px_optimizer_free);

pub struct Examples {
    pub inputs: Vec<Tensor>,
    pub targets: Tensor,
}

impl Examples {
    /// Integer targets are classes.
    pub fn loss(&self) -> px_loss {
        if is_float(self.targets.dtype()) { PX_LOSS_MSE } else { PX_LOSS_CROSS_ENTROPY }
    }
}

pub fn optimizer_options(method: px_optimizer_method) -> Result<px_optimizer_options> {
    let mut options = blank!(px_optimizer_options);
    call!(px_optimizer_options_init(&mut options, size_of::<px_optimizer_options>(), method))
        .map(|()| options)
}

impl Optimizer {
    pub fn new(device: &Device, options: &px_optimizer_options) -> Result<Self> {
        produce!(px_optimizer_create(device.0, options)).map(Self)
    }

    /// Loads a checkpoint with its optimizer.
    pub fn resume(device: &Device, path: &Path) -> Result<(Model, Self)> {
        let (mut model, mut optimizer) =
            (MaybeUninit::new(null_mut()), MaybeUninit::new(null_mut()));
        call!(px_model_load(
            device.0,
            c_string(path)?.as_ptr(),
            Some(&mut model),
            Some(&mut optimizer)
        ))?;
        // SAFETY: both had values from the start.
        let (model, optimizer) =
            unsafe { (Model(model.assume_init()), Self(optimizer.assume_init())) };
        anyhow::ensure!(
            !optimizer.0.is_null(),
            "{} has no optimizer to resume with",
            path.display()
        );
        Ok((model, optimizer))
    }

    pub fn finished_epochs(&self) -> Result<u64> {
        let mut own = blank!(px_optimizer_summary);
        call!(px_optimizer_summarize(self.0, &mut own)).map(|()| own.epochs)
    }
}

/// What is told of a fit's progress, and the error that this ended with.
struct Watcher<'a> {
    goes_on: &'a mut dyn FnMut(&px_fit_progress) -> Result<bool>,
    outcome: Result<bool>,
}

unsafe extern "C" fn on_progress(user: *mut c_void, progress: *const px_fit_progress) -> px_status {
    // SAFETY: `fit` passes its watcher, and the progress lasts for this call.
    let (own, progress) = unsafe { (&mut *user.cast::<Watcher>(), &*progress) };
    own.outcome = (own.goes_on)(progress);
    if matches!(own.outcome, Ok(true)) { PX_OK } else { PX_STOP }
}

impl Model {
    pub fn fit(
        &self,
        optimizer: &Optimizer,
        (data, validation): (&Examples, Option<&Examples>),
        options: px_fit_options,
        goes_on: &mut dyn FnMut(&px_fit_progress) -> Result<bool>,
    ) -> Result<px_fit_progress> {
        let mut watcher = Watcher { goes_on, outcome: Ok(true) };
        let options = px_fit_options {
            validation_inputs: validation.map_or(null(), |own| array(&own.inputs)),
            validation_targets: validation.map_or(null(), |own| &own.targets.0),
            progress: Some(on_progress),
            progress_user: (&raw mut watcher).cast(),
            progress_seconds: 0.1,
            ..options
        };
        let (mut result, inputs, count) =
            (blank!(px_fit_progress), array(&data.inputs), data.inputs.len());
        call!(px_model_fit(
            self.0,
            optimizer.0,
            data.loss(),
            inputs,
            count,
            &data.targets.0,
            1,
            &options,
            &mut result
        ))?;
        watcher.outcome.map(|_| result)
    }

    pub fn evaluate(&self, data: &Examples) -> Result<px_evaluation> {
        let (mut result, inputs, count) =
            (blank!(px_evaluation), array(&data.inputs), data.inputs.len());
        call!(px_model_evaluate(
            self.0,
            data.loss(),
            inputs,
            count,
            &data.targets.0,
            1,
            &mut result
        ))
        .map(|()| result)
    }

    /// Counts with a row for each true class, and a column for each predicted one.
    pub fn confusion(&self, data: &Examples, classes: usize) -> Result<Vec<i64>> {
        let (mut counts, targets, none) =
            (vec![0; classes * classes], Some(&data.targets.0), null_mut());
        let (inputs, count) = (array(&data.inputs), data.inputs.len());
        call!(px_model_evaluate_classes(
            self.0,
            inputs,
            count,
            targets,
            classes,
            counts.as_mut_ptr(),
            none,
            none,
            none
        ))?;
        Ok(counts)
    }

    pub fn set_class_weights(&self, weights: &[f64]) -> Result<()> {
        let mut options = defaults(px_loss_options_init)?;
        (options.class_weights, options.class_weight_count) = (weights.as_ptr(), weights.len());
        call!(px_model_set_loss_options(self.0, &options))
    }

    pub fn copy_parameters_from(&self, source: &Self) -> Result<()> {
        check(px_model_copy_parameters(self.0, source.0))
    }

    /// Freezes all but those layers.
    pub fn train_only(&self, layers: &[String]) -> Result<()> {
        call!(px_model_freeze(self.0, null(), 1))?;
        layers
            .iter()
            .try_for_each(|name| call!(px_model_freeze(self.0, c_string(name)?.as_ptr(), 0)))
    }

    /// Gives an adapter to every dense layer but the last.
    pub fn add_adapter(&self, rank: u32) -> Result<()> {
        let mut options = defaults(px_lora_options_init)?;
        (options.rank, options.alpha) = (rank.into(), 2.0 * f64::from(rank));
        call!(px_model_add_lora(self.0, &c"all-linear".as_ptr(), 1, &options))
    }
}
