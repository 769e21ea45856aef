//! Arithmetic on two operands, which broadcast.

use std::cmp::Reverse;

use super::Activated;
use super::prelude::*;
use crate::base::{Named, Scalar};
use crate::ops::elementwise::{Binary, BinaryScalar};

pub struct Arithmetic {
    pub op: BinaryOp,
    pub a: NodeId,
    pub b: NodeId,
    /// If not, the operands must be floats of one shape.
    pub broadcasts: bool,
}

impl Arithmetic {
    pub fn sum(a: NodeId, b: NodeId) -> Self {
        Self { op: BinaryOp::Add, a, b, broadcasts: false }
    }

    pub fn product(a: NodeId, b: NodeId) -> Self {
        Self { op: BinaryOp::Mul, a, b, broadcasts: false }
    }
}

impl Operator for Arithmetic {
    fn name(&self) -> &'static str {
        self.op.name()
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["a": self.a, "b": self.b]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        if !self.broadcasts {
            types.expect("b", self.b, types.floats("a", self.a)?.shape)?;
        }
        let result = types.of(self.a).combined(["a", "b"], &types.of(self.b))?;
        let dtype = match self.op {
            op if op.accepts(result.dtype) => result.dtype,
            BinaryOp::Pow => types.dtype,
            _ => Dtype::I32,
        };
        Ok(result.with_dtype(dtype))
    }

    fn map_axis(&self, types: &Types, operand: Operand, axis: usize) -> Axis {
        Axis::broadcast(types, &self.operands(), operand, axis)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let (op, [a, b]) = (self.op, lowering.elementwise_operands([self.a, self.b]));
        if op == BinaryOp::Pow && lowering.program[b].literal == Some(2.0) {
            return Ok(lowering.activate(UnaryOp::Square, a));
        }
        if !lowering.dtype.is_float() {
            return Ok(lowering.program.binary(op, a, b));
        }
        Ok(lowering.combine(op, a, b))
    }

    fn stored(&self) -> Kind {
        match (self.op, self.broadcasts) {
            (BinaryOp::Add, false) => Kind::Add,
            (BinaryOp::Mul, false) => Kind::Multiply,
            (op, _) => Kind::Binary { op },
        }
    }
}

impl Lowering<'_> {
    /// Of floats of one dtype.
    pub fn combine(&mut self, op: BinaryOp, a: ValueId, b: ValueId) -> ValueId {
        let combined = Combined::new(&mut self.program, op, a, b);
        self.record(combined)
    }

    /// The operands in the result's dtype. One that lies in another order than the result is copied
    /// first, because a copy transposes in tiles and an elementwise kernel does not.
    pub fn elementwise_operands<const N: usize>(&mut self, nodes: [NodeId; N]) -> [ValueId; N] {
        let layout = self.program.elementwise_layout(&nodes.map(|node| self.value(node)));
        nodes.map(|node| {
            let own = self.program[self.value(node)].layout;
            match own.shape == layout.shape && own.is_dense() {
                true => self.converted(self.value(node), self.dtype, layout),
                false => self.operand(node),
            }
        })
    }
}

impl Program {
    pub fn binary(&mut self, op: BinaryOp, a: ValueId, b: ValueId) -> ValueId {
        let combined = Combined::new(self, op, a, b);
        self.push(combined.forward());
        combined.y
    }

    pub fn with_number(&mut self, op: BinaryOp, a: ValueId, b: f64) -> ValueId {
        let b = self.number(b, self[a].dtype);
        self.binary(op, a, b)
    }
}

#[derive(Clone, Copy)]
struct Combined {
    op: BinaryOp,
    a: ValueId,
    b: ValueId,
    /// The value of `b`, if that is known.
    number: Option<f64>,
    has_one_shape: bool,
    y: ValueId,
}

/// For the rules of fusion: `y = a + b`, all of one shape.
#[derive(Clone, Copy)]
pub(super) struct Sum {
    pub terms: [ValueId; 2],
    pub y: ValueId,
}

impl Sum {
    pub fn other_than(&self, term: ValueId) -> ValueId {
        self.terms[usize::from(self.terms[0] == term)]
    }
}

impl Combined {
    fn new(program: &mut Program, op: BinaryOp, a: ValueId, b: ValueId) -> Self {
        let commutes = matches!(op, BinaryOp::Add | BinaryOp::Mul | BinaryOp::Min | BinaryOp::Max);
        let (a, b) = if commutes && program[a].literal.is_some() { (b, a) } else { (a, b) };
        let y = program.elementwise(program[a].dtype, &[a, b]);
        let has_one_shape = program.shape(a) == program.shape(b);
        Self { op, a, b, number: program[b].literal, has_one_shape, y }
    }

    /// As in PyTorch, equal operands get half each.
    fn differentiate_extreme(&self, walk: &mut Walk, dy: ValueId) {
        let loses = if self.op == BinaryOp::Max { CompareOp::Lt } else { CompareOp::Gt };
        let program = &mut *walk.program;
        let is_tie = program.compare(CompareOp::Eq, self.a, self.b);
        let half = program.with_number(BinaryOp::Mul, dy, 0.5);
        let share = program.choose(is_tie, half, dy);
        for (own, other) in [(self.a, self.b), (self.b, self.a)] {
            let has_lost = walk.program.compare(loses, own, other);
            let gradient = walk.program.zero_where(has_lost, share);
            walk.contribute(own, gradient);
        }
    }

    /// As in PyTorch, `0^0` and `0^b` have slopes of 0, and not NaN.
    fn differentiate_power(&self, walk: &mut Walk, dy: ValueId) {
        let (Self { a, b, y, .. }, program) = (*self, &mut *walk.program);
        let zero = program.number(0.0, program[a].dtype);
        let lower = match self.number {
            Some(number) => program.with_number(BinaryOp::Pow, a, number - 1.0),
            None => {
                let less_one = program.with_number(BinaryOp::Sub, b, 1.0);
                program.binary(BinaryOp::Pow, a, less_one)
            }
        };
        let slope = program.binary(BinaryOp::Mul, lower, b);
        let is_flat = program.compare(CompareOp::Eq, b, zero);
        let slope = program.zero_where(is_flat, slope);
        let da = program.binary(BinaryOp::Mul, dy, slope);

        let logarithm = program.unary(UnaryOp::Ln, a);
        let slope = program.binary(BinaryOp::Mul, y, logarithm);
        let tests =
            [(CompareOp::Eq, a), (CompareOp::Ge, b)].map(|(op, x)| program.compare(op, x, zero));
        let is_flat = program.binary(BinaryOp::Min, tests[0], tests[1]);
        let slope = program.zero_where(is_flat, slope);
        let db = program.binary(BinaryOp::Mul, dy, slope);
        walk.contribute(a, da);
        walk.contribute(b, db);
    }
}

impl Computation for Combined {
    fn forward(&self) -> Instruction {
        let Self { op, a, b, y, .. } = *self;
        let plain = match self.number.map(Scalar::Real) {
            Some(b) => {
                instruction!(reads(a), writes(y), |ops| ops.push(BinaryScalar { op, a, b, out: y }))
            }
            None => {
                instruction!(reads(a, b), writes(y), |ops| ops.push(Binary { op, a, b, out: y }))
            }
        };
        let plain = plain.with_pitch(Pitch::Any);
        let is_sum = op == BinaryOp::Add && self.has_one_shape && self.number.is_none();
        if is_sum { plain.with_form(Sum { terms: [a, b], y }) } else { plain }
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        let Self { op, a, b, y, .. } = *self;
        match op {
            BinaryOp::Add | BinaryOp::Sub => {
                walk.contribute(a, dy);
                let db =
                    if op == BinaryOp::Sub { walk.program.unary(UnaryOp::Neg, dy) } else { dy };
                walk.contribute(b, db);
            }
            BinaryOp::Mul => {
                for (own, other) in [(a, b), (b, a)] {
                    let gradient = walk.program.binary(BinaryOp::Mul, dy, other);
                    walk.contribute(own, gradient);
                }
            }
            BinaryOp::Div => {
                let da = walk.program.binary(BinaryOp::Div, dy, b);
                walk.contribute(a, da);
                let product = walk.program.binary(BinaryOp::Mul, da, y);
                let db = walk.program.unary(UnaryOp::Neg, product);
                walk.contribute(b, db);
            }
            BinaryOp::Min | BinaryOp::Max => self.differentiate_extreme(walk, dy),
            BinaryOp::Pow => self.differentiate_power(walk, dy),
        }
    }

    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        let Self { op, a, b, y, .. } = *self;
        let varies = [a, b].map(|operand| explainer.walk.program[operand].varies);
        match (op, varies) {
            (BinaryOp::Add | BinaryOp::Sub, _) if explainer.holds_relevance() => {
                let share = Share::of(flow).over(y, explainer.policy.stabilizer);
                for (term, sign) in [(a, 1.0), (b, if op == BinaryOp::Sub { -1.0 } else { 1.0 })] {
                    let relevance = explainer.walk.program.share(share.scaled(sign).times(term));
                    explainer.walk.contribute(term, relevance);
                }
            }
            (BinaryOp::Mul, [true, true]) => {
                explainer.gated_product(gate_first(explainer, [a, b]), flow, y)
            }
            // A divisor counts as a constant, as that of a norm does.
            (BinaryOp::Div, [true, true]) => {
                let dy = explainer.gradient(flow, y);
                let da = explainer.walk.program.binary(BinaryOp::Div, dy, b);
                explainer.walk.contribute(a, da);
            }
            (BinaryOp::Div, [false, true]) | (BinaryOp::Pow, _) => {
                explainer.unchanged(&[a, b], flow, y)
            }
            (BinaryOp::Min | BinaryOp::Max, _) => self.gradient(&mut explainer.walk, flow),
            (BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul | BinaryOp::Div, _) => {
                explainer.by_gradient(self, flow, y)
            }
        }
        Ok(())
    }

    fn sign(&self) -> Sign {
        let is_negative =
            self.op == BinaryOp::Sub || self.number.is_some_and(|number| number < 0.0);
        if is_negative { Sign::Any } else { Sign::AsOperands }
    }
}

/// The two factors of a product with its gate first. That is the one that a sigmoid made, or else
/// the one that is broadcast, as in squeeze and excitation, or else the one that an activation made.
fn gate_first(explainer: &Explainer, [a, b]: [ValueId; 2]) -> [ValueId; 2] {
    let [first, second] = [a, b].map(|factor| {
        let op = explainer.survey.origin::<Activated>(factor).map(|own| own.op);
        let is_sigmoid = matches!(op, Some(UnaryOp::Sigmoid | UnaryOp::HardSigmoid));
        (is_sigmoid, Reverse(explainer.walk.program.shape(factor).count()), op.is_some())
    });
    if second > first { [b, a] } else { [a, b] }
}
