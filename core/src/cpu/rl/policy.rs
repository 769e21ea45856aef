//! Policies that are a softmax over their actions: their losses, and drawing from them.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Judged;
use crate::base::Result;
use crate::cpu::Cpu;
use crate::cpu::activation::activate;
use crate::cpu::elementwise::combine;
use crate::cpu::random::draw;
use crate::cpu::row_blocks::{Block, Flat, for_blocks};
use crate::cpu::simd::{Span, Vector, dispatch, each_part};
use crate::cpu::strip::Stage;
use crate::ops::elementwise::{BinaryOp, UnaryOp};
use crate::ops::rl::*;

/// A block's softmax, which takes its first two buffers and its first two columns.
struct Softmax<'a> {
    /// The logits less the largest of their row, and the exponentials of that.
    shifted: Span<'a, f32>,
    terms: Span<'a, f32>,
    sums: Span<'a, f32>,
    log_sums: Span<'a, f32>,
    width: usize,
}

impl<'a> Softmax<'a> {
    fn of(block: &Block<'a>, logits: &Flat) -> Self {
        let ([shifted, terms, ..], [sums, log_sums, ..]) = (block.buffers, block.columns);
        let logits = logits.read(block.elements(), shifted);
        block.extremes(logits, 1.0, sums);
        combine(block.simd, BinaryOp::Sub, logits, block.spread(sums), shifted);
        activate(block.simd, UnaryOp::Exp, shifted, terms);
        block.sums(terms, sums);
        activate(block.simd, UnaryOp::Ln, sums, log_sums);
        Self { shifted, terms, sums, log_sums, width: block.width }
    }

    #[inline]
    fn log_probability(&self, row: usize, action: u64) -> f32 {
        self.shifted[row * self.width + action as usize].get() - self.log_sums[row].get()
    }
}

/// What to subtract from the advantages, and then to multiply them by.
pub fn normalizer(cpu: &mut Cpu, op: &ActionLoss, signals: &Flat) -> Result<[f64; 2]> {
    if !op.normalizes() {
        return Ok([0.0, 1.0]);
    }
    let mut moment = |centre: f64, squares: bool| {
        for_blocks(cpu, (op.rows(), 1, 2), &|block| {
            let mut chains = [0.0; 4];
            for values in signals.read(block.rows.clone(), block.columns[0]).chunks(4) {
                for (chain, value) in chains.iter_mut().zip(values) {
                    let distance = f64::from(value.get()) - centre;
                    *chain += if squares { distance * distance } else { distance };
                }
            }
            chains.iter().sum()
        })
    };
    let rows = op.rows() as f64;
    let mean = moment(0.0, false)? / rows;
    let deviation = (moment(mean, true)? / (rows - 1.0)).sqrt();
    Ok([mean, 1.0 / (deviation + DEVIATION_FLOOR)])
}

/// Returns the sum of the rows' terms.
pub fn loss(
    op: &ActionLoss,
    operands: &Judged,
    block: &Block,
    actions: Span<u64>,
    [mean, scale]: [f64; 2],
) -> f64 {
    let (simd, rows, softmax) =
        (block.simd, || block.rows.clone(), Softmax::of(block, &operands.scores));
    let Softmax { shifted, terms, sums, log_sums, .. } = softmax;
    let [.., advantages, chosen, losses, slopes, clipped, centres] = block.columns;
    let signals = operands.signals.read(rows(), advantages);

    // A row's log-probability, and for PPO then its ratio.
    let old = operands.old_log_probabilities.read(rows(), chosen);
    for (row, action) in actions.iter().enumerate() {
        chosen[row].set(softmax.log_probability(row, action.get()) - old[row].get());
    }
    let is_ppo = op.objective == Objective::Ppo;
    if is_ppo {
        activate(simd, UnaryOp::Exp, chosen, chosen);
        operands.ratios.write(rows(), chosen);
    }

    // The entropy is the log-sum less the mean of the shifted logits, to which a masked one adds 0.
    let bonus = op.settings.entropy_bonus as f32;
    if bonus > 0.0 || op.entropies.is_some() {
        weigh(block, terms, shifted);
        block.sums(shifted, centres);
        combine(simd, BinaryOp::Div, centres, sums, centres);
        combine(simd, BinaryOp::Sub, log_sums, centres, log_sums);
        operands.entropies.write(rows(), log_sums);
    } else {
        centres.iter().for_each(|slot| slot.set(0.0));
    }

    let (entropies, factors, share) = (log_sums, centres, operands.share);
    for (advantage, signal) in advantages.iter().zip(signals) {
        advantage.set(((f64::from(signal.get()) - mean) * scale) as f32);
    }
    let columns = [advantages, sums, chosen, slopes, clipped, factors];
    dispatch!(simd, differentiate::<f32>(op, share, columns));
    let mut sum = 0.0;
    for (((out, advantage), gain), entropy) in
        losses.iter().zip(advantages).zip(chosen).zip(entropies)
    {
        let loss =
            -f64::from(advantage.get()) * f64::from(gain.get()) - f64::from(bonus * entropy.get());
        sum += loss;
        out.set(loss as f32);
    }
    operands.row_losses.write(rows(), losses);
    operands.clipped.write(rows(), clipped);

    if op.gradient.is_some() {
        let gradient = operands.gradient.target(block.elements(), terms);
        combine(simd, BinaryOp::Mul, terms, block.spread(factors), gradient);
        if bonus > 0.0 {
            sums.iter().for_each(|sum| sum.set(bonus * share / sum.get()));
            combine(simd, BinaryOp::Mul, shifted, block.spread(sums), shifted);
            combine(simd, BinaryOp::Add, gradient, shifted, gradient);
        }
        operands.finish(block, actions, slopes, gradient);
    }
    sum
}

/// Multiplies the shifted logits by their exponentials, where -inf gives 0.
fn weigh(block: &Block, terms: Span<f32>, shifted: Span<f32>) {
    block.simd.vectorize(
        #[inline(always)]
        move || {
            for (term, logit) in terms.iter().zip(shifted) {
                logit.set(if term.get() == 0.0 { 0.0 } else { term.get() * logit.get() });
            }
        },
    );
}

/// Turns what was `chosen` into the gain that multiplies the advantage, and the `centres` into the
/// factors of the rows' terms. PPO's gain is the ratio or its bound.
#[inline(always)]
fn differentiate<V: Vector<Lane = f32>>(op: &ActionLoss, share: f32, columns: [Span<f32>; 6]) {
    let [advantages, sums, chosen, slopes, clipped, centres] = columns;
    let [lower, upper] = [V::of(op.settings.clip_lower), V::of(op.settings.clip_upper)];
    let (zero, one, is_ppo) = (V::of(0.0), V::of(1.0), op.objective == Objective::Ppo);
    let weight = V::splat(op.settings.entropy_bonus as f32 * share);
    each_part::<V>(
        advantages.len(),
        #[inline(always)]
        |part| {
            let (advantage, ratio) = (part.load::<V>(advantages), part.load::<V>(chosen));
            let (mut slope, mut is_clipped) = (one, zero);
            if is_ppo {
                let is_negative = advantage.less(zero);
                let is_past = zero.less(V::select(is_negative, lower - ratio, ratio - upper));
                let half = ratio * V::of(0.5);
                let passing =
                    V::select(ratio.equal(lower), half, V::select(ratio.equal(upper), half, ratio));
                slope = V::select(is_past, zero, passing);
                is_clipped = V::select(is_past, V::select(advantage.equal(zero), zero, one), zero);
                part.store(chosen, V::select(is_past, V::select(is_negative, lower, upper), ratio));
            }
            let slope = -advantage * V::splat(share) * slope;
            part.store(slopes, slope);
            part.store(clipped, is_clipped);
            part.store(centres, (-slope - weight * part.load(centres)) / part.load(sums));
        },
    );
}

pub fn sample(cpu: &mut Cpu, op: &SampleCategorical) -> Result {
    let [logits, actions, log_probabilities] =
        [Some(&op.logits), Some(&op.actions), op.log_probabilities.as_ref()]
            .map(|view| Flat::new(cpu.simd, view));
    let (width, first_fault) = (op.logits.shape().width(), AtomicUsize::new(usize::MAX));
    for_blocks(cpu, (op.actions.count(), width, 8), &|block| {
        let (softmax, stage, rows) = (Softmax::of(block, &logits), Stage::new(), &block.rows);
        let (draws, results) = (&stage.span()[..rows.len()], block.columns[2]);
        draw(block.simd, op.stream, op.first.wrapping_add(rows.start as u64), draws);
        for (row, terms) in softmax.terms.chunks_exact(width).enumerate() {
            let (fraction, sum) = (draws[row].get() >> 40, softmax.sums[row].get());
            if sum.is_nan() {
                first_fault.fetch_min(rows.start + row, Relaxed);
            }
            let action = invert(terms, fraction as f64 / 16_777_216.0 * f64::from(sum)) as u64;
            draws[row].set(action);
            results[row].set(softmax.log_probability(row, action));
        }
        actions.write(rows.clone(), draws);
        log_probabilities.write(rows.clone(), results);
        0.0
    })?;
    match first_fault.into_inner() {
        usize::MAX => Ok(()),
        row => Err(distribution_fault(row as u64)),
    }
}

/// The first term with which the running sum passes the threshold; if rounding leaves none, the last
/// that is not 0.
fn invert(terms: Span<f32>, threshold: f64) -> usize {
    let (mut sum, mut passed) = (0.0, 0);
    for term in terms {
        sum += f64::from(term.get());
        passed += usize::from(sum <= threshold);
    }
    match passed < terms.len() {
        true => passed,
        false => terms.iter().rposition(|term| term.get() > 0.0).unwrap_or(0),
    }
}
