//! The losses with options, composed of elementwise ops and sums in f32 or wider. Their formulas are
//! PyTorch's.

use super::loss_operands::{IGNORE_INDEX, Prediction, open_targets};
use super::prelude::*;
use crate::base::zeroed;
use crate::graph::program::slot;
use crate::graph::{Loss, LossOptions, Pass, Reduction};
use crate::ops::elementwise::{Binary, Cast};
use crate::ops::loss::{Classified, CrossEntropy};
use crate::ops::reduce::{Reduce, ReduceOp};
use crate::ops::softmax::LogSumExp;
use BinaryOp::{Add, Div, Max, Min, Mul, Sub};

/// A loss before its reduction.
pub(super) struct Terms {
    /// The sum of the terms, and its gradient with respect to the prediction.
    pub sum: ValueId,
    pub slopes: ValueId,
    /// What the sum is divided by: `unit` times `count`, which is 0 or at least 1. The count is a scalar.
    pub count: ValueId,
    pub unit: f64,
}

impl Terms {
    /// The reduced loss times `weight`, as a scalar, and its gradient.
    pub fn reduced(&self, program: &mut Program, weight: f64) -> (ValueId, ValueId) {
        let count = program.with_number(Max, self.count, 1.0);
        let weight = program.number(weight / self.unit, program[count].dtype);
        let factor = program.binary(Div, weight, count);
        let scale = with_loss_scale(program, factor);
        (program.binary(Mul, self.sum, factor), program.binary(Mul, self.slopes, scale))
    }
}

/// `x` times the loss scale, if the precision has one.
pub(super) fn with_loss_scale(program: &mut Program, x: ValueId) -> ValueId {
    let out = program.like(x);
    program.push(instruction!(reads(x), writes(out), |ops| {
        match ops.bindings.storage.loss_factor(false) {
            Some(b) => ops.push(Binary { op: Mul, a: x, b, out }),
            None => ops.push(Cast { src: x, dst: out }),
        }
    }));
    out
}

/// Opens the targets' port. With `is_scored`, the accuracy of classes goes to the runner's results.
pub(super) fn terms_of(
    lowering: &mut Lowering,
    (loss, options): (Loss, &LossOptions),
    prediction: &Prediction,
    is_scored: bool,
) -> Result<Terms> {
    let mut terms = match loss {
        Loss::CrossEntropy => cross_entropy(lowering, options, prediction, is_scored)?,
        _ => pointwise(lowering, loss, options, prediction)?,
    };
    if options.reduction == Reduction::Sum {
        (terms.count, terms.unit) =
            (lowering.program.number(1.0, lowering.program[terms.sum].dtype), 1.0);
    }
    Ok(terms)
}

/// With `q` the target's distribution after smoothing and `w` the class weights, a row's loss is
/// `-sum(w q log_softmax(x))`, and its gradient `sum(w q) softmax(x) - w q`.
fn cross_entropy(
    lowering: &mut Lowering,
    options: &LossOptions,
    prediction: &Prediction,
    is_scored: bool,
) -> Result<Terms> {
    let (x, smoothing) = (prediction.value, options.label_smoothing);
    let (dtype, shape) = (lowering.program[x].dtype, lowering.program.shape(x));
    ensure!(
        shape.last().is_some_and(|&classes| classes > 0),
        Shape,
        "the output has shape {shape}, expected at least one class"
    );
    let (rows, axis) = (shape.with_last(1), shape.len() - 1);
    let scores = is_scored && matches!(lowering.pass, Pass::Evaluate(_));
    let weights =
        per_class(&mut lowering.program, "class_weights", &options.class_weights, x, axis)?;
    let weigh =
        |program: &mut Program, q| weights.map_or(q, |weights| program.binary(Mul, q, weights));

    let (q, mass, count, unit);
    if prediction.takes_probabilities(lowering) {
        let given = lowering.open_port(dtype);
        q = if prediction.images.is_some() { lowering.move_axis(given, 1, axis) } else { given };
        let program = &mut lowering.program;
        if scores {
            let out = program.value(Dtype::I64, shape.without_last(1));
            program.push(instruction!(reads(q), writes(out), |ops| {
                ops.push(Reduce {
                    op: ReduceOp::ArgMax,
                    x: q,
                    axis: Some(axis),
                    mode: WriteMode::Overwrite,
                    out,
                })
            }));
            check_classes(program, x, out, scores);
        }
        (mass, count, unit) =
            (program.number(1.0, dtype), program.number(rows.count() as f64, dtype), 1.0);
    } else {
        let targets = open_targets(lowering, Loss::CrossEntropy, 0, prediction)?;
        let program = &mut lowering.program;
        check_classes(program, x, targets, scores);
        let targets = program.cast(targets, Dtype::I64);
        let targets = program.reshape(targets, rows);
        let mut numbers = zeroed::<i64>(shape.width())?;
        numbers.iter_mut().zip(0..).for_each(|(slot, class)| *slot = class);
        let classes = program.table(Dtype::I64, [shape.width()].into(), &numbers)?;
        let ignored = program.number(IGNORE_INDEX as f64, Dtype::I64);
        (q, mass) = (
            indicator(program, CompareOp::Eq, [targets, classes], dtype),
            indicator(program, CompareOp::Ne, [targets, ignored], dtype),
        );
        // The mean is over the targets' weights, counted in units of the least.
        unit = options
            .class_weights
            .iter()
            .copied()
            .filter(|&own| own > 0.0)
            .reduce(f64::min)
            .unwrap_or(1.0);
        let weighted = if weights.is_some() { weigh(program, q) } else { mass };
        let total = sum_all(program, weighted);
        count = program.with_number(Div, total, unit);
    }

    let program = &mut lowering.program;
    let smoothed = if smoothing == 0.0 {
        q
    } else {
        let kept = program.with_number(Mul, q, 1.0 - smoothing);
        let spread = program.with_number(Mul, mass, smoothing / shape.width() as f64);
        program.binary(Add, kept, spread)
    };
    let shares = weigh(program, smoothed);
    let normalizer = program.value(dtype, rows);
    program.push(instruction!(reads(x), writes(normalizer), |ops| {
        ops.push(LogSumExp { x, axis, out: normalizer })
    }));
    let surprise = program.binary(Sub, normalizer, x);
    let terms = times_unless_zero(program, shares, surprise);
    let sum = sum_all(program, terms);
    let probabilities = program.unary(UnaryOp::Neg, surprise);
    let probabilities = program.unary(UnaryOp::Exp, probabilities);
    let row_shares = program.sum_to(shares, rows);
    let expected = times_unless_zero(program, row_shares, probabilities);
    Ok(Terms { sum, slopes: program.binary(Sub, expected, shares), count, unit })
}

/// The plain loss's kernel reports a target that is out of range, and counts the rows that are right.
pub(super) fn check_classes(
    program: &mut Program,
    logits: ValueId,
    targets: ValueId,
    scores: bool,
) {
    let counted = program.slot(if scores { slot::CLASSIFIED } else { slot::SPARE });
    let correct = scores.then(|| program.slot(slot::CORRECT));
    program.push(instruction!(reads(logits, targets), writes(counted, correct), |ops| {
        ops.push(CrossEntropy {
            rows: Classified { logits, targets, ignore_index: IGNORE_INDEX },
            loss: None,
            row_losses: None,
            probabilities: None,
            gradient: None,
            gradient_scale: None,
            counted: Some(counted),
            correct,
        })
    }));
}

fn pointwise(
    lowering: &mut Lowering,
    loss: Loss,
    options: &LossOptions,
    prediction: &Prediction,
) -> Result<Terms> {
    let (x, targets) = (prediction.value, open_targets(lowering, loss, 0, prediction)?);
    let program = &mut lowering.program;
    let (dtype, shape) = (program[x].dtype, program.shape(x));
    let targets = program.reshape(targets, shape);
    let difference = program.binary(Sub, x, targets);
    let (terms, slopes) = match loss {
        Loss::SquaredError => {
            (program.unary(UnaryOp::Square, difference), program.with_number(Mul, difference, 2.0))
        }
        Loss::L1 => {
            let pair = [difference, program.number(0.0, dtype)];
            let [above, below] =
                [CompareOp::Gt, CompareOp::Lt].map(|op| indicator(program, op, pair, dtype));
            (program.unary(UnaryOp::Abs, difference), program.binary(Sub, above, below))
        }
        // With c the difference d clipped to delta, both branches are c (d - c / 2).
        Loss::Huber => {
            let clipped = program.with_number(Min, difference, options.huber_delta);
            let clipped = program.with_number(Max, clipped, -options.huber_delta);
            let half = program.with_number(Mul, clipped, 0.5);
            let rest = program.binary(Sub, difference, half);
            (program.binary(Mul, clipped, rest), clipped)
        }
        _ => binary_cross_entropy(program, options, [x, targets], prediction.class_axis)?,
    };
    // The default of the squared error is half of each sample's sum.
    let is_halved = loss == Loss::SquaredError && options.reduction == Reduction::Default;
    let (count, unit) = if is_halved { (loss.terms(&shape), 2.0) } else { (shape.count(), 1.0) };
    Ok(Terms {
        sum: sum_all(program, terms),
        slopes,
        count: program.number(count as f64, dtype),
        unit,
    })
}

/// `w ((1 - t) softplus(x) + p t softplus(-x))` and its derivative, where `p` weighs the positives.
fn binary_cross_entropy(
    program: &mut Program,
    options: &LossOptions,
    [x, targets]: [ValueId; 2],
    axis: usize,
) -> Result<(ValueId, ValueId)> {
    let one = program.number(1.0, program[x].dtype);
    let mut shares = [
        program.binary(Sub, one, targets),
        program.with_number(Mul, targets, options.positive_weight),
    ];
    if let Some(weights) =
        per_class(program, "positive_weights", &options.positive_weights, x, axis)?
    {
        shares[1] = program.binary(Mul, shares[1], weights);
    }
    if let Some(weights) = per_class(program, "class_weights", &options.class_weights, x, axis)? {
        shares = shares.map(|share| program.binary(Mul, share, weights));
    }
    let logits = [x, program.unary(UnaryOp::Neg, x)];
    let mut combine = |function: UnaryOp, op: BinaryOp| {
        let [negatives, positives] = [0, 1].map(|side| {
            let values = program.unary(function, logits[side]);
            times_unless_zero(program, shares[side], values)
        });
        program.binary(op, negatives, positives)
    };
    Ok((combine(UnaryOp::Softplus, Add), combine(UnaryOp::Sigmoid, Sub)))
}

/// A table of weights that broadcasts along that axis of `x`, unless there are none.
fn per_class(
    program: &mut Program,
    name: &str,
    weights: &[f64],
    x: ValueId,
    axis: usize,
) -> Result<Option<ValueId>> {
    if weights.is_empty() {
        return Ok(None);
    }
    let shape = program.shape(x);
    // An output of (batch) has one class.
    let classes = if axis == 0 { 1 } else { shape[axis] };
    ensure!(
        weights.len() == classes,
        Shape,
        "{name} has {} entries, but the output has {classes} classes",
        weights.len()
    );
    let extents = (axis..shape.len()).map(|own| if own == axis { classes } else { 1 });
    let table = program.table(Dtype::F64, extents.collect(), weights)?;
    Ok(Some(program.cast(table, program[x].dtype)))
}

/// 1 where the comparison holds, and else 0.
pub(super) fn indicator(
    program: &mut Program,
    op: CompareOp,
    [a, b]: [ValueId; 2],
    dtype: Dtype,
) -> ValueId {
    let holds = program.compare(op, a, b);
    program.cast(holds, dtype)
}

/// A class that has no share costs nothing, even if its logit is infinite.
fn times_unless_zero(program: &mut Program, share: ValueId, x: ValueId) -> ValueId {
    let zero = program.number(0.0, program[share].dtype);
    let is_zero = program.compare(CompareOp::Eq, share, zero);
    let product = program.binary(Mul, share, x);
    program.zero_where(is_zero, product)
}

pub(super) fn sum_all(program: &mut Program, x: ValueId) -> ValueId {
    let out = program.value(program[x].dtype, Dims::SCALAR);
    program.push(instruction!(reads(x), writes(out), |ops| {
        ops.push(Reduce { op: ReduceOp::Sum, x, axis: None, mode: WriteMode::Overwrite, out })
    }));
    out
}
