use super::Cpu;
use super::element::with_real;
use super::elementwise::{combine, write_gradient};
use super::simd::{Real, Simd, Span, Vector, dispatch, map_vectors};
use super::strip::{Stage, Strip};
use crate::base::Result;
use crate::ops::Checked;
use crate::ops::elementwise::BinaryOp;
use crate::ops::relevance::*;

impl Kernels for Cpu {
    fn apportion(&mut self, op: Checked<Apportion>) -> Result {
        let simd = self.simd;
        let [factor, offset, divisor, times, gating] =
            [&op.factor, &op.offset, &op.divisor, &op.times, &op.gating]
                .map(|view| view.as_ref().unwrap_or(&op.out));
        self.for_strips(
            [&op.out, &op.x, factor, offset, divisor, times, gating],
            3,
            &|strips| with_real!(op.out.dtype(), T => apportion::<T>(simd, &op, strips)),
        );
        Ok(())
    }
}

/// Each step is a pass in the first-level cache. Only the last one writes the output, which may be any input.
fn apportion<T: Real>(simd: Simd, op: &Apportion, strips: [Strip; 7]) {
    let [out, x, factor, offset, divisor, times, gating] = strips;
    let stages = [Stage::<T>::new(), Stage::new()];
    let [running, other] = stages.each_ref().map(|stage| &stage.span()[..out.len()]);
    let steps = [
        (op.factor.is_some(), Step::Combine(BinaryOp::Mul), &factor),
        (op.offset.is_some(), Step::Combine(BinaryOp::Sub), &offset),
        (op.slopes != [1.0; 2], Step::Slope, &x),
        (op.divisor.is_some(), Step::Divide, &divisor),
        (op.times.is_some(), Step::Combine(BinaryOp::Mul), &times),
        (op.gating.is_some(), Step::Gate, &gating),
    ];
    let last = steps.iter().rposition(|&(is_taken, ..)| is_taken).unwrap_or(2);
    write_gradient(simd, op.mode, &out, [running, other], |results| {
        let mut values = x.read(running);
        for (index, &(is_taken, step, operand)) in steps.iter().enumerate() {
            if is_taken || index == last {
                let target = if index == last { results } else { running };
                let operand =
                    if matches!(step, Step::Slope) { values } else { operand.read(other) };
                match step {
                    Step::Combine(op) => combine(simd, op, values, operand, target),
                    _ => dispatch!(simd, take::<T>(op, step, [values, operand], target)),
                }
                values = target;
            }
        }
    });
}

#[derive(Clone, Copy)]
enum Step {
    Combine(BinaryOp),
    Slope,
    Divide,
    Gate,
}

#[inline(always)]
fn take<V: Vector>(op: &Apportion, step: Step, inputs: [Span<V::Lane>; 2], out: Span<V::Lane>) {
    let (zero, eps, at_zero) = (V::of(0.0), V::of(op.eps), V::of(op.at_zero));
    let (above, below) = (V::of(op.slopes[0]), V::of(op.slopes[1]));
    let sign = V::of(if op.gate == Gate::Positive { 1.0 } else { -1.0 });
    map_vectors(
        inputs,
        out,
        #[inline(always)]
        |[value, operand]: [V; 2]| match step {
            Step::Divide => over_stabilized(value, operand, eps, at_zero),
            Step::Gate => V::select((operand * sign).at_most(zero), zero, value),
            _ => value * V::select(value.less(zero), below, above),
        },
    );
}

/// `value / (sum + eps)` with `eps` away from 0, and `at_zero` where that divisor is 0.
#[inline(always)]
pub fn over_stabilized<V: Vector>(value: V, sum: V, eps: V, at_zero: V) -> V {
    let divisor = sum + V::select(sum.less(V::of(0.0)), -eps, eps);
    V::select(divisor.equal(V::of(0.0)), at_zero, value / divisor)
}

/// That of values and sums, with 0 for a divisor of 0.
pub fn divide_stabilized<T: Real>(simd: Simd, inputs: [Span<T>; 2], eps: T, out: Span<T>) {
    #[inline(always)]
    fn with<V: Vector>(inputs: [Span<V::Lane>; 2], eps: V::Lane, out: Span<V::Lane>) {
        map_vectors(
            inputs,
            out,
            #[inline(always)]
            |[value, sum]: [V; 2]| over_stabilized(value, sum, V::splat(eps), V::of(0.0)),
        );
    }
    dispatch!(simd, with::<T>(inputs, eps, out));
}
