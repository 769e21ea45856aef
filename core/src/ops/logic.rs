//! Fuzzy logic on truth values from 0 to 1.

use serde::{Deserialize, Serialize};

use super::expect::*;
use super::norm::check_eps;
use super::{Checked, Op, Operand, WriteMode};
use crate::base::{Result, ensure, named_enum};
use crate::memory::View;

pub trait Kernels {
    fn logic(&mut self, op: Checked<Logic>) -> Result;
    fn power_mean(&mut self, op: Checked<PowerMean>) -> Result;
}

named_enum! {
    pub enum Connective { And = "and", Or = "or", Not = "not" }
}

named_enum! {
    pub enum TNorm { Product = "product", Lukasiewicz = "lukasiewicz", Godel = "godel" }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Formula {
    pub connective: Connective,
    pub norm: TNorm,
}

impl Formula {
    pub fn operand_count(self) -> usize {
        if self.connective == Connective::Not { 1 } else { 2 }
    }

    pub fn check_second(self, name: &str, is_given: bool) -> Result {
        ensure!(
            !is_given || self.operand_count() == 2,
            Argument,
            "{name} is given, but a negation has one operand"
        );
        Ok(())
    }
}

/// The passes of an op, which are one kernel: each multiplies what flows back by a factor.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Forward,
    Gradient(WriteMode),
    /// With the stabilizer.
    Relevance(f64),
}

impl Way {
    pub fn mode(self) -> WriteMode {
        if let Self::Gradient(mode) = self { mode } else { WriteMode::Overwrite }
    }

    pub fn eps(self) -> f64 {
        if let Self::Relevance(eps) = self { eps } else { 0.0 }
    }

    pub fn number(self) -> usize {
        match self {
            Self::Forward => 0,
            Self::Gradient(_) => 1,
            Self::Relevance(_) => 2,
        }
    }

    pub fn flow_name(self) -> &'static str {
        if let Self::Relevance(_) = self { "relevance" } else { "dy" }
    }

    /// Relevance may be wider than the truth values.
    fn expect_dtype(self, name: &str, view: Option<&View>, x: &View) -> Result {
        match self {
            Self::Relevance(_) => expect_dtype_or_wider(name, view, x),
            _ => expect_dtype(name, view, x.dtype()),
        }
    }
}

pub struct Logic {
    pub formula: Formula,
    pub way: Way,
    pub a: View,
    /// Absent in a negation.
    pub b: Option<View>,
    /// The result's gradient or relevance; absent in the forward pass.
    pub flow: Option<View>,
    /// The result, or what flows to `a` and `b`.
    pub outputs: [Option<View>; 2],
}

impl Logic {
    pub fn output_names(way: Way) -> [&'static str; 2] {
        [["out", ""], ["da", "db"], ["out_a", "out_b"]][way.number()]
    }
}

impl Op for Logic {
    fn check(&self) -> Result {
        let (a, way, [first, second]) = (&self.a, self.way, Self::output_names(self.way));
        check_eps(way.eps())?;
        self.formula.check_second("b", self.b.is_some())?;
        self.formula.check_second(second, self.outputs[1].is_some())?;
        expect_narrow_float("a", a)?;
        expect_like("b", &self.b, a)?;
        for (name, view) in
            [(way.flow_name(), &self.flow), (first, &self.outputs[0]), (second, &self.outputs[1])]
        {
            way.expect_dtype(name, view.as_ref(), a)?;
            expect_shape(name, view, a.shape())?;
        }
        Ok(())
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        const INPUTS: &[&str] = &["a", "b", "dy", "relevance"];
        let [first, second] = Self::output_names(self.way);
        [
            Operand::input("a", &self.a),
            Operand::input("b", &self.b),
            Operand::input(self.way.flow_name(), &self.flow),
            Operand::output(first, &self.outputs[0]).may_equal(INPUTS),
            Operand::output(second, &self.outputs[1]).may_equal(INPUTS),
        ]
    }
}

/// `mean(x^p)^(1/p)`. Kernels take the powers of `x` over the element that dominates its line, which
/// are at most 1, and of which at least one is 1.
pub struct PowerMean {
    pub way: Way,
    pub x: View,
    pub axis: usize,
    pub p: f64,
    /// As in [`Logic`].
    pub flow: Option<View>,
    /// The means, or what flows to `x`.
    pub out: View,
}

impl PowerMean {
    pub fn output_name(way: Way) -> &'static str {
        if let Way::Gradient(_) = way { "dx" } else { "out" }
    }
}

pub fn check_power(p: f64) -> Result {
    ensure!(
        (p as f32).is_normal(),
        Argument,
        "p is {p:?}, expected a value other than 0 within the range of f32"
    );
    Ok(())
}

impl Op for PowerMean {
    fn check(&self) -> Result {
        let Self { way, ref x, axis, ref out, .. } = *self;
        let (shape, name) = (x.shape(), Self::output_name(way));
        check_power(self.p)?;
        expect_narrow_float("x", x)?;
        ensure!(shape[axis] > 0, Shape, "x has shape {shape}, whose axis {axis} is empty");
        way.expect_dtype(way.flow_name(), self.flow.as_ref(), x)?;
        expect_reduced(way.flow_name(), &self.flow, x, axis)?;
        way.expect_dtype(name, Some(out), x)?;
        match way {
            Way::Forward => expect_reduced(name, out, x, axis),
            _ => expect_shape(name, out, shape),
        }
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("x", &self.x),
            Operand::input(self.way.flow_name(), &self.flow),
            Operand::output(Self::output_name(self.way), &self.out),
        ]
    }
}
