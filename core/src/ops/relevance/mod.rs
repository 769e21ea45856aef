//! Relevance propagation. One elementwise kernel does all the clamping, dividing and multiplying, and
//! the rules are composed of it and of the layers' own kernels.

mod layer;
mod rule;

pub use layer::{LayerRelevance, LinearMap, Scratch};
pub use rule::{Rule, RuleKind};

use super::expect::*;
use super::norm::check_eps;
use super::reduce::{Reduce, ReduceOp};
use super::{Checked, Op, Operand, Sequence, WriteMode};
use crate::base::{Dtype, Result, ensure, named_enum};
use crate::memory::View;

pub trait Kernels {
    fn apportion(&mut self, op: Checked<Apportion>) -> Result;
}

named_enum! {
    /// The sign that a third operand must have for an element to pass.
    pub enum Gate { None = "none", Positive = "positive", Negative = "negative" }
}

/// `out = times * slope(v) * v / stab(divisor)` with `v = x * factor - offset`, or exactly 0 where
/// the gate is shut. Absent operands drop out, the others broadcast, and each has its own float dtype.
#[derive(Clone, Copy)]
pub struct Apportion {
    pub x: View,
    pub factor: Option<View>,
    pub offset: Option<View>,
    /// Above and below 0.
    pub slopes: [f64; 2],
    pub divisor: Option<View>,
    pub eps: f64,
    /// The quotient where the stabilized divisor is still 0.
    pub at_zero: f64,
    pub times: Option<View>,
    pub gate: Gate,
    pub gating: Option<View>,
    pub mode: WriteMode,
    pub out: View,
}

impl Apportion {
    /// A copy, from which the other uses differ in a few fields.
    pub fn of(x: View, out: View) -> Self {
        Self {
            x,
            factor: None,
            offset: None,
            slopes: [1.0; 2],
            divisor: None,
            eps: 0.0,
            at_zero: 0.0,
            times: None,
            gate: Gate::None,
            gating: None,
            mode: WriteMode::Overwrite,
            out,
        }
    }

    pub fn over(self, divisor: View, eps: f64) -> Self {
        Self { divisor: Some(divisor), eps, ..self }
    }

    /// `r / stab(2 * product)`, the bilinear rule's share for each factor.
    pub fn over_twice(self, product: View, eps: f64) -> Self {
        Self { slopes: [0.5; 2], ..self.over(product, eps / 2.0) }
    }

    pub fn times(self, times: View) -> Self {
        Self { times: Some(times), ..self }
    }

    pub fn computed(&self) -> Dtype {
        self.out.dtype().computed()
    }

    fn inputs(&self) -> [(&'static str, Option<&View>); 6] {
        [
            ("relevance", Some(&self.x)),
            ("the factor", self.factor.as_ref()),
            ("the offset", self.offset.as_ref()),
            ("the divisor", self.divisor.as_ref()),
            ("the multiplier", self.times.as_ref()),
            ("gating", self.gating.as_ref()),
        ]
    }
}

impl Op for Apportion {
    fn check(&self) -> Result {
        check_eps(self.eps)?;
        expect_float("out", &self.out)?;
        ensure!(
            self.gating.is_some() == (self.gate != Gate::None),
            Argument,
            "the gate is {}, but gating is {}",
            self.gate,
            if self.gating.is_some() { "given" } else { "NULL" }
        );
        for (name, view) in self.inputs() {
            expect_float(name, view)?;
            expect_broadcast(name, view, self.out.shape())?;
        }
        Ok(())
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        const INPUTS: &[&str] =
            &["relevance", "the factor", "the offset", "the divisor", "the multiplier", "gating"];
        let [a, b, c, d, e, f] = self.inputs().map(|(name, view)| Operand::input(name, view));
        [a, b, c, d, e, f, Operand::output("out", &self.out).may_equal(INPUTS)]
    }
}

/// `out = x * (relevance - y * sum(relevance))` along an axis, and 0 where `y` is 0.
pub struct SoftmaxRelevance {
    pub x: View,
    pub y: View,
    pub relevance: View,
    pub axis: usize,
    /// Scratch: `x` with that axis kept as 1.
    pub sums: View,
    pub out: View,
}

impl SoftmaxRelevance {
    pub fn lower(&self, ops: &mut Sequence) -> Result {
        let Self { x, y, relevance, axis, sums, out } = *self;
        let mode = WriteMode::Overwrite;
        ops.push(Reduce { op: ReduceOp::Sum, x: relevance, axis: Some(axis), mode, out: sums })?;
        ops.push(Apportion {
            factor: Some(sums),
            offset: Some(relevance),
            slopes: [-1.0; 2],
            gate: Gate::Positive,
            gating: Some(y),
            ..Apportion::of(y, out).times(x)
        })
    }
}
