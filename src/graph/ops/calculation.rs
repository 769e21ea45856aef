//! Arithmetic on sizes. Its results are known when a plan is compiled, so other layers can take them as
//! settings, and a run spends no time on them.

use super::prelude::*;
use crate::graph::stored::{Real, Rule};

/// One number, whose node is a scalar of f64.
pub struct Calculation {
    pub rule: Rule,
    pub inputs: Vec<NodeId>,
}

impl Rule {
    fn operand_count(self) -> usize {
        match self {
            Self::Literal(_) => 0,
            Self::Binary(_) | Self::Compare(_) | Self::Quotient => 2,
            Self::Choose => 3,
            _ => 1,
        }
    }

    /// The result for operands that are all known. The rules that read a tensor have none.
    pub fn apply(self, operands: &[f64]) -> Option<f64> {
        Some(match (self, operands) {
            (Self::Literal(Real(number)), []) => number,
            (Self::Binary(op), &[a, b]) => match op {
                BinaryOp::Add => a + b,
                BinaryOp::Sub => a - b,
                BinaryOp::Mul => a * b,
                BinaryOp::Div => a / b,
                BinaryOp::Min | BinaryOp::Max if a.is_nan() || b.is_nan() => f64::NAN,
                BinaryOp::Min => a.min(b),
                BinaryOp::Max => a.max(b),
                BinaryOp::Pow => libm::pow(a, b),
            },
            (Self::Compare(op), &[a, b]) => f64::from(match op {
                CompareOp::Eq => a == b,
                CompareOp::Ne => a != b,
                CompareOp::Lt => a < b,
                CompareOp::Le => a <= b,
                CompareOp::Gt => a > b,
                CompareOp::Ge => a >= b,
            }),
            (Self::Quotient, &[a, b]) => (a / b).trunc(),
            (Self::Choose, &[condition, a, b]) => [b, a][usize::from(condition != 0.0)],
            (Self::Round(rounding), &[a]) => rounding.apply(a),
            (Self::Single, &[a]) => f64::from(a as f32),
            _ => return None,
        })
    }
}

impl Calculation {
    /// The operands must have passed [`Operator::infer`].
    pub fn value(&self, types: &Types) -> Number {
        if let Rule::AxisSize(axis) = self.rule {
            return Number::of(types.of(self.inputs[0]).shape[axis].clone());
        }
        let operands: Vec<_> = self.inputs.iter().map(|&input| types.number(input)).collect();
        match operands.iter().map(Number::exact).collect::<Option<Vec<_>>>() {
            Some(exact) => self.rule.apply(&exact).map_or(Number::Unknown, Number::Exact),
            None => self.formula(&operands).unwrap_or(Number::Unknown),
        }
    }

    fn formula(&self, operands: &[Number]) -> Option<Number> {
        use {BinaryOp::*, Number::*};
        let is_whole = |number: f64| number.fract() == 0.0;
        Some(match (self.rule, operands) {
            (Rule::Round(_) | Rule::Single, [size @ Size(_)]) => size.clone(),
            (Rule::Binary(Add), [Size(a), Exact(b)] | [Exact(b), Size(a)]) if is_whole(*b) => {
                Size(a.offset(*b as i64 as i128))
            }
            (Rule::Binary(Sub), [Size(a), Exact(b)]) if is_whole(*b) => {
                Size(a.offset(-(*b as i64 as i128)))
            }
            (Rule::Binary(Add), [Size(a), Size(b)]) => Number::of(a.plus(b)),
            (Rule::Binary(Sub), [Size(a), Size(b)]) if a.equals(b) => Exact(0.0),
            (Rule::Binary(Min | Max), [Size(a), Size(b)]) if a.equals(b) => Size(a.clone()),
            (Rule::Binary(Max), [Size(a), Exact(0.0)]) if a.is_never_negative() => Size(a.clone()),
            (Rule::Binary(Mul), [a, b]) => Number::of(a.known_dim()?.times(&b.known_dim()?)),
            (Rule::Quotient, [a, b]) if b.exact() != Some(0.0) => {
                Number::of(a.known_dim()?.over(&b.known_dim()?))
            }
            (Rule::Compare(op), [Size(a), Size(b)]) if a.equals(b) => {
                Exact(Rule::Compare(op).apply(&[0.0; 2])?)
            }
            (Rule::Compare(op), [Size(a), Exact(b)]) if *b < 0.0 && a.is_never_negative() => {
                Exact(Rule::Compare(op).apply(&[0.0, *b])?)
            }
            (Rule::Choose, [Exact(condition), a, b]) => {
                if *condition != 0.0 { a } else { b }.clone()
            }
            _ => return None,
        })
    }
}

impl Operator for Calculation {
    fn name(&self) -> &'static str {
        "size_arithmetic"
    }

    fn operands(&self) -> Vec<Operand> {
        self.inputs.iter().flat_map(|&input| operands!["an operand": input]).collect()
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let (count, expected) = (self.inputs.len(), self.rule.operand_count());
        ensure!(count == expected, Argument, "there are {count} operands, expected {expected}");
        match self.rule {
            Rule::AxisSize(axis) => {
                let shape = types.of(self.inputs[0]).shape;
                ensure!(axis < shape.len(), Shape, "axis {axis} is out of range for shape {shape}");
            }
            Rule::InputElement(index) => {
                let shape = types.of(self.inputs[0]).shape;
                let count = Dim::product(shape.iter()).fixed();
                ensure!(
                    count.is_some_and(|count| index < count),
                    Shape,
                    "element {index} may be out of range for an input of shape {shape}"
                );
            }
            _ => self.inputs.iter().try_for_each(|&input| types.require_number(input))?,
        }
        Ok(Type::new(Dtype::F64, Shape::default()))
    }

    fn map_axis(&self, _: &Types, _: Operand, _: usize) -> Axis {
        Axis::Mixed
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        Ok(lowering.program.number(lowering.number(lowering.node), Dtype::F64))
    }

    fn stored(&self) -> Kind {
        Kind::Calculation { rule: self.rule }
    }
}
