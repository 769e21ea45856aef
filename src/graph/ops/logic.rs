//! Fuzzy logic: its connectives, and the power mean that stands for a quantifier.

use super::prelude::*;
use crate::base::Named;
use crate::graph::stored::Fuzzy;
use crate::ops::logic::{self as kernels, Formula, Way, check_power};

pub struct Logic {
    pub formula: Formula,
    pub a: NodeId,
    /// Absent in a negation.
    pub b: Option<NodeId>,
}

impl Operator for Logic {
    fn name(&self) -> &'static str {
        self.formula.connective.name()
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["a": self.a, "b": self.b]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        types.require_narrow("logic")?;
        let (given, expected) = (self.operands().len(), self.formula.operand_count());
        ensure!(given == expected, Argument, "there are {given} operands, expected {expected}");
        let a = types.layer_input("a", self.a)?;
        types.expect("b", self.b, &a.shape)?;
        Ok(a.combined(["a", "b"], &types.of(self.b.unwrap_or(self.a)))?.with_dtype(a.dtype))
    }

    fn map_axis(&self, _: &Types, _: Operand, axis: usize) -> Axis {
        Axis::Kept(axis)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let inputs = match self.b {
            Some(b) => lowering.elementwise_operands([self.a, b]).map(Some),
            None => [Some(lowering.operand(self.a)), None],
        };
        let present: Vec<_> = inputs.into_iter().flatten().collect();
        let y = lowering.program.elementwise(lowering.dtype, &present);
        Ok(lowering.record(Inferred { function: Fuzzy::Logic(self.formula), inputs, y }))
    }

    fn stored(&self) -> Kind {
        Kind::Fuzzy(Fuzzy::Logic(self.formula))
    }
}

/// The axis is kept as 1.
pub struct PowerMean {
    pub x: NodeId,
    pub axis: usize,
    pub p: f64,
}

impl Operator for PowerMean {
    fn name(&self) -> &'static str {
        "power_mean"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the input": self.x]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        types.require_narrow("logic")?;
        check_power(self.p)?;
        let (x, axis) = (types.layer_input("the input", self.x)?, self.axis);
        ensure!(
            (1..x.shape.len()).contains(&axis),
            Shape,
            "axis is {axis}, expected an axis of the shape {} other than the batch axis",
            x.shape
        );
        Ok(x.resized(x.shape.with(axis, 1)))
    }

    fn map_axis(&self, _: &Types, _: Operand, axis: usize) -> Axis {
        Axis::kept_if(axis != self.axis, axis)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let (inputs, y) = ([Some(lowering.packed_operand(self.x)), None], lowering.result());
        Ok(lowering.record(Inferred {
            function: Fuzzy::PowerMean { axis: self.axis, p: self.p },
            inputs,
            y,
        }))
    }

    fn stored(&self) -> Kind {
        Kind::Fuzzy(Fuzzy::PowerMean { axis: self.axis, p: self.p })
    }
}

/// One kernel does all three passes of each function.
struct Inferred {
    function: Fuzzy,
    inputs: [Option<ValueId>; 2],
    y: ValueId,
}

impl Inferred {
    fn instruction(
        &self,
        way: Way,
        flow: Option<ValueId>,
        outputs: [Option<ValueId>; 2],
    ) -> Instruction {
        let Self { function, inputs, .. } = *self;
        // A forward pass always writes its result.
        let (required, optional) =
            if way == Way::Forward { (outputs, [None; 2]) } else { ([None; 2], outputs) };
        instruction!(reads(inputs, flow), writes(required), may_write(optional), |ops| {
            let (a, outputs) = (
                inputs[0].expect("there is an operand"),
                [0, 1].map(|at| required[at].or(optional[at])),
            );
            match function {
                Fuzzy::Logic(formula) => {
                    ops.push(kernels::Logic { formula, way, a, b: inputs[1], flow, outputs })
                }
                Fuzzy::PowerMean { axis, p } => {
                    let out = outputs[0].expect("something reads its only result");
                    ops.push(kernels::PowerMean { way, x: a, axis, p, flow, out })
                }
            }
        })
    }
}

impl Computation for Inferred {
    fn forward(&self) -> Instruction {
        self.instruction(Way::Forward, None, [Some(self.y), None])
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        let way = Way::Gradient(WriteMode::Overwrite);
        walk.derive(self.inputs, |gradients| self.instruction(way, Some(dy), gradients));
    }

    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        let (relevance, way) =
            (explainer.relevance(flow, self.y), Way::Relevance(explainer.policy.stabilizer));
        explainer.walk.derive(self.inputs, |shares| self.instruction(way, Some(relevance), shares));
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::Any
    }
}
