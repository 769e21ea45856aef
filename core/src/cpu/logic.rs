use super::Cpu;
use super::activation::activate;
use super::elementwise::{combine, store_gradient};
use super::relevance::over_stabilized;
use super::row_blocks::{Block, Flat, for_blocks};
use super::simd::{Simd, Span, Vector, dispatch, each_part, map_vectors, math};
use super::strip::{Stage, Strip};
use crate::base::Result;
use crate::memory::View;
use crate::ops::Checked;
use crate::ops::elementwise::{BinaryOp, UnaryOp};
use crate::ops::logic::*;

impl Kernels for Cpu {
    fn logic(&mut self, op: Checked<Logic>) -> Result {
        let simd = self.simd;
        let [b, flow, first, second] = [&op.b, &op.flow, &op.outputs[0], &op.outputs[1]]
            .map(|view| view.as_ref().unwrap_or(&op.a));
        self.for_strips([&op.a, b, flow, first, second], 3, &|strips| connect(simd, &op, strips));
        Ok(())
    }

    fn power_mean(&mut self, op: Checked<PowerMean>) -> Result {
        // The axis goes last, and the others keep their order.
        let along = |view: &View| {
            (op.axis + 1..view.rank()).fold(*view, |view, axis| view.swapped(axis - 1, axis))
        };
        let out = if op.way == Way::Forward { op.out } else { along(&op.out) };
        let operands = [Some(&along(&op.x)), op.flow.as_ref(), Some(&out)]
            .map(|view| Flat::new(self.simd, view));
        let width = op.x.shape()[op.axis];
        let visit = |block: &Block| {
            quantify(&op, &operands, block);
            0.0
        };
        for_blocks(self, (op.x.count() / width, width, 10), &visit).map(drop)
    }
}

/// Both results are complete before either is stored, because each may replace any input.
fn connect(simd: Simd, op: &Logic, [a, b, flow, first, second]: [Strip; 5]) {
    let stages: [_; 5] = std::array::from_fn(|_| Stage::<f32>::new());
    let [for_a, for_b, for_flow, of_a, of_b] =
        stages.each_ref().map(|stage| &stage.span()[..a.len()]);
    let a = a.read(for_a);
    let b = if op.b.is_some() { b.read(for_b) } else { a };
    if op.way == Way::Forward {
        let results = first.target(of_a);
        dispatch!(simd, truths::<f32>(op.formula, [a, b], results));
        return first.commit(results);
    }
    let flow = flow.read(for_flow);
    dispatch!(simd, shares::<f32>(op, [a, b, flow], [of_a, of_b]));
    for (wanted, out, values) in [(&op.outputs[0], first, of_a), (&op.outputs[1], second, of_b)] {
        wanted.iter().for_each(|_| store_gradient(simd, op.way.mode(), values, &out, for_a));
    }
}

#[inline(always)]
fn truths<V: Vector>(formula: Formula, inputs: [Span<V::Lane>; 2], out: Span<V::Lane>) {
    let (zero, one) = (V::of(0.0), V::of(1.0));
    map_vectors(
        inputs,
        out,
        #[inline(always)]
        |[a, b]: [V; 2]| match (formula.connective, formula.norm) {
            (Connective::Not, _) => one - a,
            (Connective::And, TNorm::Product) => a * b,
            (Connective::Or, TNorm::Product) => a + b - a * b,
            (Connective::And, TNorm::Lukasiewicz) => (a + b - one).floored(zero),
            (Connective::Or, TNorm::Lukasiewicz) => (a + b).capped(one),
            (Connective::And, TNorm::Godel) => V::select(b.equal(b), a.capped(b), b),
            (Connective::Or, TNorm::Godel) => V::select(b.equal(b), a.floored(b), b),
        },
    );
}

#[inline(always)]
fn shares<V: Vector>(op: &Logic, [a, b, flow]: [Span<V::Lane>; 3], outputs: [Span<V::Lane>; 2]) {
    let (formula, way, zero) = (op.formula, op.way, V::of(0.0));
    each_part::<V>(
        a.len(),
        #[inline(always)]
        |part| {
            let (a, b, flow) = (part.load::<V>(a), part.load(b), part.load::<V>(flow));
            let factors = match way {
                Way::Relevance(eps) => fractions(formula, V::of(eps), a, b),
                _ => slopes(formula, a, b),
            };
            for (out, factor) in outputs.into_iter().zip(factors) {
                part.store(out, V::select(factor.equal(zero), zero, flow * factor));
            }
        },
    );
}

#[inline(always)]
fn slopes<V: Vector>(Formula { connective, norm }: Formula, a: V, b: V) -> [V; 2] {
    let (zero, one) = (V::of(0.0), V::of(1.0));
    match (connective, norm) {
        (Connective::Not, _) => [-one, zero],
        (Connective::And, TNorm::Product) => [b, a],
        (Connective::Or, TNorm::Product) => [one - b, one - a],
        (Connective::And, TNorm::Lukasiewicz) => [V::select(one.less(a + b), one, zero); 2],
        (Connective::Or, TNorm::Lukasiewicz) => [V::select((a + b).less(one), one, zero); 2],
        (_, TNorm::Godel) => {
            let of_a = V::select(a.equal(b), V::of(0.5), wins(connective, a, b));
            [of_a, one - of_a]
        }
    }
}

/// Of the result's relevance.
#[inline(always)]
fn fractions<V: Vector>(Formula { connective, norm }: Formula, eps: V, a: V, b: V) -> [V; 2] {
    let (zero, half, one, product) = (V::of(0.0), V::of(0.5), V::of(1.0), a * b);
    let (of_a, of_b, whole) = match (connective, norm) {
        (Connective::Not, _) => return [one, zero],
        (_, TNorm::Godel) => return [wins(connective, a, b), one - wins(connective, a, b)],
        (Connective::And, TNorm::Product) => (product, product, product + product),
        (Connective::Or, TNorm::Product) => {
            (a - half * product, b - half * product, a + b - product)
        }
        (Connective::And, TNorm::Lukasiewicz) => {
            let is_false = (a + b).at_most(one);
            (V::select(is_false, zero, a), V::select(is_false, zero, b), a + b)
        }
        (Connective::Or, TNorm::Lukasiewicz) => (a, b, a + b),
    };
    [over_stabilized(of_a, whole, eps, zero), over_stabilized(of_b, whole, eps, zero)]
}

/// 1 unless `b` alone decides.
#[inline(always)]
fn wins<V: Vector>(connective: Connective, a: V, b: V) -> V {
    let loses = if connective == Connective::And { b.less(a) } else { a.less(b) };
    V::select(loses, V::of(0.0), V::of(1.0))
}

fn quantify(op: &PowerMean, [x, flow, out]: &[Flat; 3], block: &Block) {
    let ([first, logs, terms, _], [extremes, sums, flows, ..]) = (block.buffers, block.columns);
    let (simd, p, count) = (block.simd, op.p, block.width as f32);
    let x = x.read(block.elements(), first);
    block.extremes(x, p.signum() as f32, extremes);
    // A negative element then has a negative ratio, and no logarithm.
    extremes.iter().for_each(|extreme| extreme.set(extreme.get().max(0.0).abs()));
    let divisors = block.spread(extremes);
    dispatch!(simd, log_ratios::<f32>([x, divisors], logs));
    raise(simd, logs, p, terms);
    block.sums(terms, sums);

    let flows = flow.read(block.rows.clone(), flows);
    if let Way::Relevance(_) = op.way {
        combine(simd, BinaryOp::Div, flows, sums, sums);
    } else {
        sums.iter().for_each(|sum| sum.set(sum.get() / count));
        activate(simd, UnaryOp::Ln, sums, sums);
        if op.way == Way::Forward {
            raise(simd, sums, 1.0 / p, sums);
            combine(simd, BinaryOp::Mul, sums, extremes, sums);
            return out.write(block.rows.clone(), sums);
        }
        raise(simd, sums, (1.0 - p) / p, sums);
        sums.iter().zip(flows).for_each(|(sum, dy)| sum.set(sum.get() / count * dy.get()));
        raise(simd, logs, p - 1.0, terms);
    }
    combine(simd, BinaryOp::Mul, terms, block.spread(sums), terms);
    out.write_gradient(op.way.mode(), block.elements(), terms);
}

/// The ratio of equal values is 1, be they 0 or infinite.
#[inline(always)]
fn log_ratios<V: Vector>(inputs: [Span<V::Lane>; 2], out: Span<V::Lane>) {
    map_vectors(
        inputs,
        out,
        #[inline(always)]
        |[x, extreme]: [V; 2]| V::select(x.equal(extreme), V::of(0.0), math::ln(x / extreme)),
    );
}

/// The powers of the values whose logarithms are given. Even 0 to the power of 0 is 1.
#[inline(never)]
fn raise(simd: Simd, logs: Span<f32>, exponent: f64, out: Span<f32>) {
    let exponent = exponent as f32;
    for (log, out) in logs.iter().zip(out) {
        out.set(if exponent == 0.0 { 0.0 } else { log.get() * exponent });
    }
    activate(simd, UnaryOp::Exp, out, out);
}
