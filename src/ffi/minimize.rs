use std::ffi::c_void;
use std::time::Instant;

use super::arguments::*;
use super::guard::{call_back, guard};
use super::operands::operand;
use super::optimizer::open_optimizer;
use super::tensor::lend;
use super::{px_optimizer, px_status, px_stop_reason, px_tensor};
use crate::optim::{Limits, Point, Problem};

/// Evaluates an objective at `parameters`: it stores the loss in `*loss`, and overwrites `gradient`.
/// Both tensors are borrowed for the duration of the callback. Outside its domain, an objective may
/// store a loss that is not finite, and L-BFGS then backtracks.
pub type px_objective_callback = Option<
    unsafe extern "C" fn(
        user: *mut c_void,
        parameters: *const px_tensor,
        loss: *mut f64,
        gradient: *const px_tensor,
    ) -> px_status,
>;

/// One entry in the history of a minimization.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_iteration {
    /// The caller sets this to the size of the struct in the first entry of an array, and it applies
    /// to all.
    pub struct_size: usize,
    pub loss: f64,
    pub gradient_norm: f64,
    /// The time since the call began.
    pub seconds: f64,
}

/// The options of px_optimizer_minimize.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_minimize_options {
    pub struct_size: usize,
    /// The maximum number of iterations. Default: 1000.
    pub max_iterations: u64,
    /// The maximum number of evaluations of the objective, where 0 means no limit. Default: 0.
    pub max_evaluations: u64,
    /// The minimization stops when the gradient's norm is at most this value. Default: 1e-7.
    pub gradient_tolerance: f64,
    /// The minimization stops when an iteration changes the loss by less than this fraction of the
    /// loss. Default: 0.
    pub loss_tolerance: f64,
    /// An array of `history_capacity` entries that receives the starting point and then each
    /// iteration. Default: NULL.
    pub history: *mut px_iteration,
    pub history_capacity: usize,
}

const DEFAULTS: px_minimize_options = px_minimize_options {
    struct_size: 0,
    max_iterations: 1000,
    max_evaluations: 0,
    gradient_tolerance: 1e-7,
    loss_tolerance: 0.0,
    history: std::ptr::null_mut(),
    history_capacity: 0,
};

/// The result of px_optimizer_minimize.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_minimize_result {
    /// The caller sets this to the size of the struct.
    pub struct_size: usize,
    pub stop_reason: px_stop_reason,
    pub reserved: u32,
    pub iterations: u64,
    pub evaluations: u64,
    /// The number of history entries that were written.
    pub history_count: usize,
    /// The loss at the final parameters.
    pub loss: f64,
    /// The norm of the gradient at the final parameters.
    pub gradient_norm: f64,
    pub seconds: f64,
}

growable!(px_iteration: 32, px_minimize_options: 56, px_minimize_result: 64);

/// Fills `options` with the default values. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_minimize_options_init(
    options: *mut px_minimize_options,
    size: usize,
) -> px_status {
    guard("px_minimize_options_init", || {
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, DEFAULTS) }
    })
}

/// Minimizes `objective` with the optimizer, which may use any method. `parameters` is a float
/// tensor of any shape that holds the starting point, and is updated in place. `result` may be NULL.
/// A later call continues from the optimizer's state.
///
/// Fails with PX_ERROR_DATA if a loss or gradient is not finite, except at a trial point of the
/// L-BFGS line search. L-BFGS never leaves the parameters at a worse point than the starting point,
/// even if the callback fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_optimizer_minimize(
    optimizer: *mut px_optimizer,
    objective: px_objective_callback,
    user: *mut c_void,
    options: *const px_minimize_options,
    parameters: Option<&px_tensor>,
    result: *mut px_minimize_result,
) -> px_status {
    guard("px_optimizer_minimize", || {
        let started = Instant::now();
        let (optimizer, objective, parameters) = (
            open_optimizer(optimizer)?,
            required("objective", objective)?,
            operand("parameters", parameters)?,
        );
        // SAFETY: two structs, as documented.
        let (options, result) = unsafe {
            (read_struct("options", options, DEFAULTS)?, StructOut::optional("result", result)?)
        };
        // SAFETY: an array of structs, as documented.
        let history = (options.history_capacity > 0)
            .then(|| unsafe { StructOut::new("history", options.history) })
            .transpose()?;

        let gradient = optimizer.device.tensor(parameters.dtype(), *parameters.shape())?;
        let (_point_loan, lent_point) =
            lend(parameters.device(), &parameters.tensor().map(|view| view.read_only()))?;
        let (_gradient_loan, lent_gradient) = lend(&optimizer.device, &gradient)?;
        let evaluate = &mut || {
            let mut loss = f64::NAN;
            // SAFETY: the host gave this function for these arguments.
            call_back("objective", || unsafe {
                objective(user, &raw const lent_point, &raw mut loss, &raw const lent_gradient)
            })
            .map(|()| loss)
        };
        let max_evaluations =
            if options.max_evaluations == 0 { u64::MAX } else { options.max_evaluations };
        let mut problem = Problem {
            point: *parameters,
            gradient: *gradient,
            frozen: &[],
            evaluate,
            evaluations: 0,
            max_evaluations,
        };
        let limits = Limits {
            max_iterations: options.max_iterations,
            gradient_tolerance: options.gradient_tolerance,
            loss_tolerance: options.loss_tolerance,
        };

        let (mut recorded, mut last) = (0, Point { loss: f64::NAN, gradient_norm: f64::NAN });
        let record = &mut |point @ Point { loss, gradient_norm }| {
            if let Some(first) = &history
                && recorded < options.history_capacity
            {
                let seconds = started.elapsed().as_secs_f64();
                // SAFETY: the history has that capacity.
                unsafe { first.nth(recorded) }.write(px_iteration {
                    struct_size: 0,
                    loss,
                    gradient_norm,
                    seconds,
                });
            }
            (recorded, last) = (recorded + 1, point);
        };
        let stop_reason =
            optimizer.change(|state| state.minimize(&mut problem, &limits, record))?;
        if let Some(result) = result {
            result.write(px_minimize_result {
                struct_size: 0,
                stop_reason: stop_reason as px_stop_reason,
                reserved: 0,
                iterations: recorded as u64 - 1,
                evaluations: problem.evaluations,
                history_count: recorded.min(options.history_capacity),
                loss: last.loss,
                gradient_norm: last.gradient_norm,
                seconds: started.elapsed().as_secs_f64(),
            });
        }
        Ok(())
    })
}
