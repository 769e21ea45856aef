//! The scores of a classifier on each class.

use super::arguments::*;
use super::guard::guard;
use super::model::open_model;
use super::operands::{operand, ports};
use super::{px_model, px_status, px_tensor};
use crate::graph::Batch;

/// Computes a classifier's confusion matrix and per-class scores on any number of rows. `targets`
/// works as for PX_LOSS_CROSS_ENTROPY, and a target of PX_IGNORE_INDEX is skipped. An output with a
/// single logit has two classes, and predicts class 1 where the logit is positive. `class_count`
/// must equal the result of px_model_class_count, or 2 for a single logit.
///
/// `confusion` receives `class_count * class_count` counts, with a row for each true class and a
/// column for each predicted class. `precision`, `recall` and `f1` each receive one number per
/// class, which is 0 where it would be 0 divided by 0. Each of the four may be NULL. Fails with
/// PX_ERROR_DATA if a target is out of range.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_evaluate_classes(
    model: *mut px_model,
    inputs: *const px_tensor,
    input_count: usize,
    targets: Option<&px_tensor>,
    class_count: usize,
    confusion: *mut i64,
    precision: *mut f64,
    recall: *mut f64,
    f1: *mut f64,
) -> px_status {
    guard("px_model_evaluate_classes", || {
        // SAFETY: an array with its count, as documented.
        let inputs = unsafe { ports("inputs", inputs, input_count) }?;
        let targets = [operand("targets", targets)?.tensor()];
        let found = open_model(model)?
            .confusion(Batch { inputs: &inputs, targets: &targets }, class_count)?;
        for class in 0..class_count {
            let outputs = [precision, recall, f1].into_iter().zip(found.scores(class));
            for (out, score) in outputs.filter(|(out, _)| !out.is_null()) {
                // SAFETY: the array has an entry for each class, as documented.
                unsafe { out.add(class).write(score) };
            }
        }
        // SAFETY: NULL, or room for the whole matrix, as documented.
        unsafe { fill(&found.counts, confusion, found.counts.len()) }
    })
}
