//! With `u = mean + std * noise`, the slope of `tanh u` is `4 e / (1 + e)^2` for `e = exp(-2 |u|)`.
//! That and its logarithm stay accurate where `1 - tanh(u)^2` has become 0.

use std::f64::consts::{LN_2, TAU};

use crate::base::Result;
use crate::cpu::Cpu;
use crate::cpu::activation::activate;
use crate::cpu::elementwise::combine;
use crate::cpu::row_blocks::{Block, Flat, for_blocks};
use crate::cpu::simd::{Span, Vector, dispatch, map_vectors, math};
use crate::ops::elementwise::{BinaryOp, UnaryOp};
use crate::ops::rl::TanhGaussian;

pub fn run(cpu: &mut Cpu, op: &TanhGaussian) -> Result {
    let (simd, width) = (cpu.simd, op.mean.shape().width());
    let [mean, log_std] = [&op.mean, &op.log_std].map(|view| Flat::new(simd, Some(view)));
    let [noise, actions, log_probabilities, dmean, dlog_std] =
        [&op.noise, &op.actions, &op.log_probabilities, &op.dmean, &op.dlog_std]
            .map(|view| Flat::new(simd, view.as_ref()));
    let visit = |block: &Block| {
        let ([first, second, offsets, u], all) = (block.buffers, || block.elements());
        let (log_std, noise) = (log_std.read(all(), first), noise.read(all(), second));
        // Absent noise reads as zeros, which a deviation that overflows would turn into NaN.
        activate(simd, UnaryOp::Exp, if op.noise.is_some() { log_std } else { noise }, offsets);
        combine(simd, BinaryOp::Mul, offsets, noise, offsets);
        combine(simd, BinaryOp::Add, mean.read(all(), u), offsets, u);

        let Some(mode) = op.backward else {
            if log_probabilities.is_given() {
                dispatch!(simd, log_densities::<f32>([u, log_std, noise], offsets));
                block.sums(offsets, block.columns[0]);
                log_probabilities.write(block.rows.clone(), block.columns[0]);
            }
            let results = actions.target(all(), u);
            activate(simd, UnaryOp::Tanh, u, results);
            actions.write(all(), results);
            return 0.0;
        };
        let weights = block.spread(log_probabilities.read(block.rows.clone(), block.columns[0]));
        activate(simd, UnaryOp::Tanh, u, first);
        dispatch!(simd, slopes::<f32>([u, first, actions.read(all(), second), weights], u));
        dmean.write_gradient(mode, all(), u);
        combine(simd, BinaryOp::Mul, u, offsets, u);
        combine(simd, BinaryOp::Sub, u, weights, u);
        dlog_std.write_gradient(mode, all(), u);
        0.0
    };
    for_blocks(cpu, (op.mean.count() / width, width, 12), &visit).map(drop)
}

#[inline(always)]
fn log_densities<V: Vector>(inputs: [Span<V::Lane>; 3], out: Span<V::Lane>) {
    let constant = V::of(0.5 * TAU.ln() + 2.0 * LN_2);
    map_vectors(
        inputs,
        out,
        #[inline(always)]
        |[u, log_std, noise]: [V; 3]| {
            let half = u.abs() + math::ln_1p(math::decay(u + u));
            half + half - noise * (noise * V::of(0.5)) - log_std - constant
        },
    );
}

/// The gradient of `u`.
#[inline(always)]
fn slopes<V: Vector>(inputs: [Span<V::Lane>; 4], out: Span<V::Lane>) {
    map_vectors(
        inputs,
        out,
        #[inline(always)]
        |[u, action, daction, weight]: [V; 4]| {
            let slope = math::sigmoid_slope(math::decay(u + u)) * V::of(4.0);
            daction.mul_add(slope, weight * (action + action))
        },
    );
}
