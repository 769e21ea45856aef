mod advantages;
mod gaussian;
mod policy;
mod values;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Cpu;
use super::element::with_real;
use super::index::read_index;
use super::row_blocks::{Block, Flat, for_blocks};
use super::rows::Rows;
use super::simd::{Real, Simd, Span, Vector, dispatch, map_vectors};
use super::strip::{Stage, Strip};
use super::update::read_weights;
use crate::base::Result;
use crate::ops::Checked;
use crate::ops::rl::*;

impl Kernels for Cpu {
    fn action_loss(&mut self, op: Checked<ActionLoss>) -> Result {
        let (simd, width) = (self.simd, op.scores.shape().width());
        let (operands, actions) = (Judged::new(simd, &op), Flat::new(simd, Some(&op.actions)));
        let normalizer = policy::normalizer(self, &op, &operands.signals)?;
        let first_fault = AtomicUsize::new(usize::MAX);
        let sum = for_blocks(self, (op.rows(), width, 6), &|block| {
            let stage = Stage::<u64>::new();
            let actions = actions.read(block.rows.clone(), stage.span());
            if let Some(row) = actions.iter().position(|action| action.get() >= width as u64) {
                first_fault.fetch_min(block.rows.start + row, Relaxed);
                return 0.0;
            }
            match op.objective {
                Objective::Dqn => values::loss(&op, &operands, block, actions),
                _ => policy::loss(&op, &operands, block, actions, normalizer),
            }
        })?;
        if let row @ ..usize::MAX = first_fault.into_inner() {
            let action = read_index(&Rows::singles(simd, &op.actions).row(row), op.actions.dtype());
            return Err(op.objective.action_fault(action, width as u64));
        }
        op.loss.iter().for_each(|out| Strip::whole(simd, out).set(sum / op.rows().max(1) as f64));
        Ok(())
    }

    fn dqn_target(&mut self, op: Checked<DqnTarget>) -> Result {
        values::targets(self, &op)
    }

    fn gae(&mut self, op: Checked<Gae>) -> Result {
        advantages::estimate(self, &op);
        Ok(())
    }

    fn polyak_blend(&mut self, op: Checked<PolyakBlend>) -> Result {
        let (simd, tau) = (self.simd, op.tau);
        if op.gate.is_some_and(|gate| super::update::read::<f64>(simd, &gate) == 0.0) {
            return Ok(());
        }
        if tau == 1.0 {
            op.master.inspect(|master| self.copy((&op.source).into(), master.into()));
            self.copy((&op.source).into(), (&op.destination).into());
        } else if tau > 0.0 {
            let views =
                [&op.destination, &op.source, op.master.as_ref().unwrap_or(&op.destination)];
            self.for_strips(views, 2, &|[destination, source, master]| {
                let master = op.master.is_some().then_some(&master);
                with_real!(op.destination.dtype(), T => blend::<T>(simd, tau, [destination, source], master))
            });
        }
        Ok(())
    }

    fn sample_categorical(&mut self, op: Checked<SampleCategorical>) -> Result {
        policy::sample(self, &op)
    }

    fn tanh_gaussian(&mut self, op: Checked<TanhGaussian>) -> Result {
        gaussian::run(self, &op)
    }
}

/// The operands of an [`ActionLoss`].
struct Judged {
    scores: Flat,
    signals: Flat,
    weights: Flat,
    old_log_probabilities: Flat,
    row_losses: Flat,
    entropies: Flat,
    ratios: Flat,
    clipped: Flat,
    gradient: Flat,
    /// Of each row's term in the gradient.
    share: f32,
}

impl Judged {
    fn new(simd: Simd, op: &ActionLoss) -> Self {
        Self {
            scores: Flat::new(simd, Some(&op.scores)),
            signals: Flat::new(simd, Some(&op.signals)),
            weights: Flat::new(simd, op.weights.as_ref()),
            old_log_probabilities: Flat::new(simd, op.old_log_probabilities.as_ref()),
            row_losses: Flat::new(simd, op.row_losses.as_ref()),
            entropies: Flat::new(simd, op.entropies.as_ref()),
            ratios: Flat::new(simd, op.ratios.as_ref()),
            clipped: Flat::new(simd, op.clipped.as_ref()),
            gradient: Flat::new(simd, op.gradient.as_ref()),
            share: (super::step::loss_scale(simd, op.gradient_scale) / op.rows() as f64) as f32,
        }
    }

    /// Adds each row's slope at its action, and stores the gradient.
    fn finish(&self, block: &Block, actions: Span<u64>, slopes: Span<f32>, gradient: Span<f32>) {
        for ((row, action), slope) in gradient.chunks_exact(block.width).zip(actions).zip(slopes) {
            row[action.get() as usize].update(|rest| rest + slope.get());
        }
        self.gradient.write(block.elements(), gradient);
    }
}

fn blend<T: Real>(simd: Simd, tau: f64, [destination, source]: [Strip; 2], master: Option<&Strip>) {
    #[inline(always)]
    fn mix<V: Vector>(tau: f64, old: Span<V::Lane>, new: Span<V::Lane>) {
        let (taken, kept) = (V::of(tau), V::of(1.0 - tau));
        map_vectors(
            [old, new],
            old,
            #[inline(always)]
            |[old, new]: [V; 2]| V::select(old.equal(new), old, new.mul_add(taken, old * kept)),
        );
    }
    let stages = [Stage::<T>::new(), Stage::new()];
    let new = source.read(stages[1].span());
    let old = read_weights(simd, &destination, master, &stages[0]);
    dispatch!(simd, mix::<T>(tau, old, new));
    destination.commit(old);
    master.inspect(|master| master.commit(old));
}
