//! DQN's loss and its targets.

use super::Judged;
use crate::base::Result;
use crate::cpu::Cpu;
use crate::cpu::row_blocks::{Block, Flat, for_blocks};
use crate::cpu::simd::Span;
use crate::ops::rl::{ActionLoss, DqnTarget};

/// Returns the sum of the rows' terms.
pub fn loss(op: &ActionLoss, operands: &Judged, block: &Block, actions: Span<u64>) -> f64 {
    let ([targets, weights, losses, slopes, ..], rows) = (block.columns, || block.rows.clone());
    let q = operands.scores.read(block.elements(), block.buffers[0]);
    let (targets, weights) =
        (operands.signals.read(rows(), targets), operands.weights.read(rows(), weights));
    let (delta, mut sum) = (op.settings.huber_delta, 0.0);
    for (row, q) in q.chunks_exact(block.width).enumerate() {
        let weight = if op.weights.is_some() { weights[row].get().into() } else { 1.0 };
        let error = f64::from(q[actions[row].get() as usize].get()) - f64::from(targets[row].get());
        let bounded = error.clamp(-delta, delta);
        let (loss, slope) = match delta == 0.0 {
            true => (error * error, 2.0 * error),
            false => (bounded * (error - 0.5 * bounded), bounded),
        };
        sum += weight * loss;
        losses[row].set((weight * loss) as f32);
        slopes[row].set((weight * slope * f64::from(operands.share)) as f32);
    }
    operands.row_losses.write(rows(), losses);
    if op.gradient.is_some() {
        let gradient = operands.gradient.target(block.elements(), block.buffers[0]);
        gradient.iter().for_each(|slot| slot.set(0.0));
        operands.finish(block, actions, slopes, gradient);
    }
    sum
}

pub fn targets(cpu: &mut Cpu, op: &DqnTarget) -> Result {
    let [rewards, done, q_select, q_eval, out] = [
        Some(&op.rewards),
        op.done.as_ref(),
        op.q_select.as_ref(),
        Some(&op.q_eval),
        Some(&op.out),
    ]
    .map(|view| Flat::new(cpu.simd, view));
    let (width, gamma) = (op.q_eval.shape().width(), op.gamma as f32);
    let visit = |block: &Block| {
        let ([first, second, largest, targets, ..], rows) = (block.columns, || block.rows.clone());
        let (rewards, done) = (rewards.read(rows(), first), done.read(rows(), second));
        let values = q_eval.read(block.elements(), block.buffers[0]);
        let scores = match q_select.is_given() {
            true => q_select.read(block.elements(), block.buffers[1]),
            false => values,
        };
        block.extremes(scores, 1.0, largest);
        for (row, scores) in scores.chunks_exact(width).enumerate() {
            let value = values[row * width + first_largest(scores, largest[row].get())].get();
            let future = if done[row].get() == 0.0 { gamma * value } else { 0.0 };
            targets[row].set(rewards[row].get() + future);
        }
        out.write(rows(), targets);
        0.0
    };
    for_blocks(cpu, (op.out.count(), width, 3), &visit).map(drop)
}

/// The first NaN, or else the first that is `largest`. It does not stop there, at a place that no
/// branch could predict.
fn first_largest(row: Span<f32>, largest: f32) -> usize {
    let (mut best, mut has_nan) = (0, false);
    for (index, value) in row.iter().enumerate().rev() {
        best = std::hint::select_unpredictable(value.get() == largest, index, best);
        has_nan |= value.get().is_nan();
    }
    if has_nan { row.iter().take_while(|value| !value.get().is_nan()).count() } else { best }
}
