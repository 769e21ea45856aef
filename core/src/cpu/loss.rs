use super::element::with_real;
use super::elementwise::write_gradient;
use super::index::Indices;
use super::pairwise::{fold, fold_tree};
use super::rows::Rows;
use super::simd::{Real, Simd, Span, Vector, dispatch, math, sum_of};
use super::softmax::{Exponentials, scale};
use super::step::loss_scale;
use super::strip::{STAGE, Stage, Strip};
use super::walk::{Track, Walk};
use super::{Cpu, for_rows};
use crate::base::{Result, ensure};
use crate::ops::Checked;
use crate::ops::loss::*;

impl Kernels for Cpu {
    fn pointwise_loss(&mut self, op: Checked<PointwiseLoss>) -> Result {
        with_real!(op.prediction.dtype(), T => pointwise_loss::<T>(self, &op))
    }

    fn cross_entropy(&mut self, op: Checked<CrossEntropy>) -> Result {
        with_real!(op.rows.logits.dtype(), T => cross_entropy::<T>(self, &op))
    }

    fn cross_entropy_backward(&mut self, op: Checked<CrossEntropyBackward>) -> Result {
        with_real!(op.rows.logits.dtype(), T => cross_entropy_backward::<T>(self, &op))
    }
}

fn pointwise_loss<T: Real>(cpu: &mut Cpu, op: &PointwiseLoss) -> Result {
    let (simd, kind, factor) = (cpu.simd, op.kind, op.scale());
    let gradient_scale = loss_scale(simd, op.gradient_scale);
    let views = [&op.prediction, &op.target, op.gradient.as_ref().unwrap_or(&op.prediction)];
    let walk = Walk::ordered(simd, views.map(Track::from));
    let leaf = |range| {
        let (first, second, mut sum) = (Stage::<T>::new(), Stage::new(), 0.0);
        walk.for_each(range, STAGE, |_, [prediction, target, gradient]| {
            let (prediction, target) = (prediction.read(first.span()), target.read(second.span()));
            let slopes =
                if op.gradient.is_some() { gradient.target(first.span()) } else { first.span() };
            sum += dispatch!(
                simd,
                pointwise_terms::<T>(
                    kind,
                    [factor, factor * gradient_scale],
                    prediction,
                    target,
                    slopes
                )
            );
            op.gradient.iter().for_each(|_| gradient.commit(slopes));
        });
        sum
    };
    let loss = fold(cpu, (walk.count(), 4 * STAGE, 3), &leaf, &|a, b| a + b)?;
    op.loss.iter().for_each(|out| Strip::whole(simd, out).set(loss));
    Ok(())
}

/// Each term is scaled before it is summed, so nothing overflows on the way to a finite loss.
#[inline(always)]
fn pointwise_terms<V: Vector>(
    kind: Pointwise,
    [factor, slope_factor]: [f64; 2],
    prediction: Span<V::Lane>,
    target: Span<V::Lane>,
    slopes: Span<V::Lane>,
) -> f64 {
    let (factor, slope_factor) = (V::of(factor), V::of(slope_factor));
    match kind {
        Pointwise::SquaredError => sum_of(
            prediction.len(),
            #[inline(always)]
            |part| {
                let difference = part.load::<V>(prediction) - part.load(target);
                part.store(slopes, difference * slope_factor);
                difference * factor * (difference * V::of(0.5))
            },
        ),
        Pointwise::BceWithLogits => sum_of(
            prediction.len(),
            #[inline(always)]
            |part| {
                let (x, target) = (part.load::<V>(prediction), part.load::<V>(target));
                let (zero, decay) = (V::of(0.0), math::decay(x));
                part.store(slopes, (math::sigmoid_from(x, decay) - target) * slope_factor);
                // A logit that is infinite on the side of its target costs nothing.
                let miss = V::select(x.less(zero), -target, V::of(1.0) - target);
                (V::select(miss.equal(zero), zero, miss * x) + math::ln_1p(decay)) * factor
            },
        ),
    }
}

/// The classes of the rows, all of which have been found in range.
struct Targets<'a> {
    indices: Indices,
    op: &'a Classified,
    counted: usize,
}

impl<'a> Targets<'a> {
    fn checked(simd: Simd, op: &'a Classified) -> Result<Self> {
        let classes = op.logits.shape().width();
        let mut targets =
            Self { indices: Indices::new(simd, &op.targets, classes), op, counted: 0 };
        for row in 0..op.targets.count() {
            let Some(class) = targets.raw(row) else { continue };
            ensure!(
                (0..classes as i128).contains(&class),
                Data,
                "cross_entropy: the target of row {row} is {class}, out of range for {classes} classes"
            );
            targets.counted += 1;
        }
        Ok(targets)
    }

    fn raw(&self, row: usize) -> Option<i128> {
        let class = self.indices.raw(row);
        (class != self.op.ignore_index.into()).then_some(class)
    }

    /// `None` for a row that is ignored.
    fn class(&self, row: usize) -> Option<usize> {
        self.raw(row).map(|class| class as usize)
    }
}

/// Turns a row's exponentials into `weight * (probabilities - one_hot)`, or zeros if it is ignored.
fn row_gradient<T: Real>(
    simd: Simd,
    terms: Span<T>,
    exponentials: &Exponentials,
    class: Option<usize>,
    weight: f64,
    out: Span<T>,
) {
    let Some(class) = class else {
        return out.iter().for_each(|slot| slot.set(T::ZERO));
    };
    let probability = terms[class].get().to_f64() * exponentials.normalizer();
    scale(simd, terms, exponentials.normalizer() * weight, out);
    out[class].set(T::from_f64((probability - 1.0) * weight));
}

fn cross_entropy<T: Real>(cpu: &mut Cpu, op: &CrossEntropy) -> Result {
    let simd = cpu.simd;
    let (logits, targets) = (Rows::last(simd, &op.rows.logits), Targets::checked(simd, &op.rows)?);
    let [probabilities, gradient] =
        [op.probabilities, op.gradient].map(|view| view.map(|view| Rows::last(simd, &view)));
    let row_losses = op.row_losses.map(|view| Rows::singles(simd, &view));
    let (weight, gradient_scale) =
        (1.0 / targets.counted.max(1) as f64, loss_scale(simd, op.gradient_scale));

    op.counted.iter().for_each(|out| Strip::whole(simd, out).set(targets.counted as f64));
    if [op.loss, op.row_losses, op.probabilities, op.gradient, op.correct]
        .iter()
        .all(Option::is_none)
    {
        return Ok(());
    }

    // Rows are summed in groups of a fixed size, each of which one thread takes whole.
    let group = (4 * STAGE).div_ceil(logits.len() + 128);
    let groups = logits.count().div_ceil(group);
    let partials = cpu.shared_workspace.slots::<[f64; 2]>(1, groups)?;
    let sizes = (groups, logits.len(), 4 * group * (1 + 128 / logits.len()));
    for_rows::<T, 2>(&mut cpu.team, &mut cpu.workspace, sizes, &|groups, [first, terms]| {
        for index in groups {
            let (mut sum, mut correct) = (0.0, 0.0);
            for row in index * group..logits.count().min((index + 1) * group) {
                let (x, class) = (logits.row(row), targets.class(row));
                let x = x.read(first);
                let exponentials = Exponentials::of(simd, x, terms);
                let half_loss =
                    class.map_or(0.0, |class| half_loss(&exponentials, x[class].get().to_f64()));
                sum += half_loss * (2.0 * weight);
                if op.correct.is_some() && class.is_some() {
                    correct += f64::from(
                        x.iter().position(|logit| logit.get().to_f64() == exponentials.largest)
                            == class,
                    );
                }
                row_losses.iter().for_each(|losses| losses.row(row).set(2.0 * half_loss));
                if let Some(out) = probabilities.as_ref().map(|rows| rows.row(row)) {
                    scale(simd, terms, exponentials.normalizer(), out.target(first));
                    out.commit(out.target(first));
                }
                if let Some(out) = gradient.as_ref().map(|rows| rows.row(row)) {
                    let weight = weight * gradient_scale;
                    row_gradient(simd, terms, &exponentials, class, weight, out.target(first));
                    out.commit(out.target(first));
                }
            }
            partials.get(0)[index].set([sum, correct]);
        }
    })?;

    let total = |which: usize| {
        fold_tree(
            0..groups,
            64,
            &|range| {
                partials.get(0)[range].iter().fold(0.0, |sum, partial| sum + partial.get()[which])
            },
            &|a, b| a + b,
        )
    };
    op.loss.iter().for_each(|out| Strip::whole(simd, out).set(total(0)));
    op.correct.iter().for_each(|out| Strip::whole(simd, out).set(total(1)));
    Ok(())
}

/// Halved, because a row's loss may overflow where the mean does not.
fn half_loss(exponentials: &Exponentials, logit: f64) -> f64 {
    if exponentials.sum == 0.0 {
        f64::INFINITY
    } else {
        0.5 * exponentials.largest - 0.5 * logit + 0.5 * exponentials.sum.ln()
    }
}

fn cross_entropy_backward<T: Real>(cpu: &mut Cpu, op: &CrossEntropyBackward) -> Result {
    let simd = cpu.simd;
    let [logits, dlogits] = [&op.rows.logits, &op.dlogits].map(|view| Rows::last(simd, view));
    let (targets, weights) =
        (Targets::checked(simd, &op.rows)?, Rows::singles(simd, &op.row_gradients));
    for_rows::<T, 2>(&mut cpu.team, &mut cpu.workspace, (logits.count(), logits.len(), 4), &|rows,
                                                                                             [
        first,
        terms,
    ]| {
        for row in rows {
            let exponentials = Exponentials::of(simd, logits.row(row).read(first), terms);
            write_gradient(simd, op.mode, &dlogits.row(row), [first, terms], |results| {
                row_gradient(
                    simd,
                    terms,
                    &exponentials,
                    targets.class(row),
                    weights.row(row).get(),
                    results,
                );
            });
        }
    })
}
