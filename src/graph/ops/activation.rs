//! Functions of one element. To an explanation they pass relevance on unchanged.

use std::f64::consts::FRAC_2_SQRT_PI;

use super::prelude::*;
use crate::base::{Named, Scalar};
use crate::graph::stored::Real;
use crate::ops::elementwise::{BinaryScalar, Derivative, Unary, UnaryBackward};
use crate::ops::relevance::Apportion;

pub struct Activation {
    pub x: NodeId,
    pub function: Function,
}

#[derive(Clone, Copy)]
pub enum Function {
    Unary(UnaryOp),
    /// With its slope below 0.
    LeakyRelu(f64),
    /// With its alpha.
    Elu(f64),
    /// With the least and the greatest result.
    Clip(f64, f64),
}

impl Activation {
    pub fn new(x: NodeId, op: UnaryOp) -> Self {
        Self { x, function: Function::Unary(op) }
    }
}

impl Operator for Activation {
    fn name(&self) -> &'static str {
        match self.function {
            Function::Unary(op) => op.name(),
            Function::LeakyRelu(_) => "leaky_relu",
            Function::Elu(_) => "elu",
            Function::Clip(..) => "clip",
        }
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the input": self.x]
    }

    fn role(&self) -> Role {
        if let Function::Unary(UnaryOp::Identity) = self.function {
            Role::Identity
        } else {
            Role::Other
        }
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        match self.function {
            Function::Unary(op) if op.accepts(types.of(self.x).dtype) => {
                return Ok(types.of(self.x));
            }
            Function::Unary(_) => {}
            Function::LeakyRelu(factor) | Function::Elu(factor) => {
                ensure!(
                    factor.is_finite(),
                    Argument,
                    "the negative slope or alpha is {factor}, expected a finite value"
                )
            }
            Function::Clip(low, high) => {
                ensure!(
                    low <= high,
                    Argument,
                    "low is {low} and high is {high}, expected low <= high"
                )
            }
        }
        types.floats("the input", self.x)
    }

    fn map_axis(&self, _: &Types, _: Operand, axis: usize) -> Axis {
        Axis::Kept(axis)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        if self.role() == Role::Identity {
            return Ok(lowering.pass_on(lowering.value(self.x)));
        }
        let x = lowering.operand(self.x);
        let scale_negatives = |lowering: &mut Lowering, x: ValueId, slope: f64| {
            let y = lowering.program.like(x);
            lowering.record(Bent { x, slope, y })
        };
        Ok(match self.function {
            Function::Unary(op) if !lowering.dtype.is_float() => lowering.program.unary(op, x),
            Function::Unary(op) => lowering.activate(op, x),
            Function::LeakyRelu(UnaryOp::LEAK) => lowering.activate(UnaryOp::LeakyRelu, x),
            Function::LeakyRelu(slope) => scale_negatives(lowering, x, slope),
            Function::Elu(alpha) => {
                let y = lowering.activate(UnaryOp::Elu, x);
                if alpha == 1.0 { y } else { scale_negatives(lowering, y, alpha) }
            }
            Function::Clip(low, high) => {
                let y = lowering.program.like(x);
                lowering.record(Clipped { x, low, high, y })
            }
        })
    }

    fn stored(&self) -> Kind {
        match self.function {
            Function::Unary(op) => Kind::Unary { op },
            Function::LeakyRelu(slope) => Kind::LeakyRelu { slope },
            Function::Elu(alpha) => Kind::Elu { alpha },
            Function::Clip(low, high) => Kind::Clip { low: Real(low), high: Real(high) },
        }
    }
}

impl Lowering<'_> {
    pub fn activate(&mut self, op: UnaryOp, x: ValueId) -> ValueId {
        let y = self.program.like(x);
        self.record(Activated { op, x, y })
    }
}

impl Program {
    pub fn unary(&mut self, op: UnaryOp, x: ValueId) -> ValueId {
        let y = self.like(x);
        self.push(Activated { op, x, y }.forward());
        y
    }

    /// `dy` times the derivative, which comes from the output if it can, and else from the input.
    pub(super) fn through_activation(
        &mut self,
        op: UnaryOp,
        saved: ValueId,
        dy: ValueId,
    ) -> ValueId {
        let (dx, from_output) = (self.like(dy), op.derives_from_output());
        let plain = instruction!(reads(dy, saved), writes(dx), |ops| {
            ops.push(UnaryBackward {
                derivative: Derivative { op, saved, from_output },
                dy,
                mode: ops.mode,
                dx,
            })
        });
        let plain = plain.with_pitch(Pitch::Any).replacing(dx, dy);
        let has_rows = self[saved].layout == Layout::packed(self.shape(saved));
        self.push(plain.with_form(Derived { op, saved, has_rows, dy, dx }));
        dx
    }
}

#[derive(Clone, Copy)]
pub struct Activated {
    pub op: UnaryOp,
    pub x: ValueId,
    pub y: ValueId,
}

/// For the rules of fusion: the backward pass of an activation.
#[derive(Clone, Copy)]
pub(super) struct Derived {
    pub op: UnaryOp,
    pub saved: ValueId,
    /// Whether that value is in row-major order.
    pub has_rows: bool,
    pub dy: ValueId,
    pub dx: ValueId,
}

impl Computation for Activated {
    fn forward(&self) -> Instruction {
        let Self { op, x, y } = *self;
        let plain = instruction!(reads(x), writes(y), |ops| ops.push(Unary { op, x, out: y }));
        plain.with_pitch(Pitch::Any).with_form(*self)
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        let saved = if self.op.derives_from_output() { self.y } else { self.x };
        let dx = walk.program.through_activation(self.op, saved, dy);
        walk.contribute(self.x, dx);
    }

    /// Where a gradient flows, the secant `y / x` takes the place of the derivative.
    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        let Self { op, x, y } = *self;
        if explainer.holds_relevance() {
            explainer.walk.contribute(x, flow);
        } else if matches!(op, UnaryOp::Relu | UnaryOp::Neg | UnaryOp::LeakyRelu) {
            self.gradient(&mut explainer.walk, flow);
        } else {
            let secant = match secant_at_zero(op) {
                Some(limit) => Share::of(y).over_or(x, limit),
                None => Share::of(y).over(x, explainer.policy.stabilizer),
            };
            let dx = explainer.walk.program.share(secant.times(flow));
            explainer.walk.contribute(x, dx);
        }
        Ok(())
    }

    fn sign(&self) -> Sign {
        use UnaryOp::*;
        match self.op {
            Relu | Abs | Square | Sqrt | Exp | Sigmoid | Softplus | HardSigmoid => {
                Sign::NonNegative
            }
            _ => Sign::Any,
        }
    }
}

/// The limit of `f(x) / x`, where `f(0)` is 0. Where the two sides differ or diverge, it counts as 0.
fn secant_at_zero(op: UnaryOp) -> Option<f64> {
    use UnaryOp::*;
    match op {
        Identity | Tanh | Elu | Sin => Some(1.0),
        Neg => Some(-1.0),
        Abs | Square | Sqrt | Relu | LeakyRelu => Some(0.0),
        Silu | Gelu | GeluTanh | HardSwish => Some(0.5),
        Erf => Some(FRAC_2_SQRT_PI),
        Exp | Ln | Sigmoid | Softplus | HardSigmoid | Cos => None,
    }
}

/// `x` above 0, and `slope * x` below.
struct Bent {
    x: ValueId,
    slope: f64,
    y: ValueId,
}

impl Computation for Bent {
    fn forward(&self) -> Instruction {
        let Self { x, slope, y } = *self;
        instruction!(reads(x), writes(y), |ops| ops
            .push(Apportion { slopes: [1.0, slope], ..Apportion::of(x, y) }))
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        let program = &mut *walk.program;
        let zero = program.number(0.0, program[self.x].dtype);
        let is_above = program.compare(CompareOp::Gt, self.x, zero);
        let below = program.with_number(BinaryOp::Mul, dy, self.slope);
        let dx = program.choose(is_above, dy, below);
        walk.contribute(self.x, dx);
    }

    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        match explainer.holds_relevance() {
            true => explainer.walk.contribute(self.x, flow),
            false => self.gradient(&mut explainer.walk, flow),
        }
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::AsOperands
    }
}

struct Clipped {
    x: ValueId,
    low: f64,
    high: f64,
    y: ValueId,
}

impl Computation for Clipped {
    fn forward(&self) -> Instruction {
        let Self { x, low, high, y } = *self;
        instruction!(reads(x), writes(y), |ops| {
            ops.push(BinaryScalar { op: BinaryOp::Max, a: x, b: Scalar::Real(low), out: y })?;
            ops.push(BinaryScalar { op: BinaryOp::Min, a: y, b: Scalar::Real(high), out: y })
        })
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        let is_inside = walk.program.compare(CompareOp::Eq, self.x, self.y);
        let dx = walk.program.keep_where(is_inside, dy);
        walk.contribute(self.x, dx);
    }

    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        explainer.unchanged(&[self.x], flow, self.y);
        Ok(())
    }

    fn sign(&self) -> Sign {
        if self.low >= 0.0 { Sign::NonNegative } else { Sign::Any }
    }
}
