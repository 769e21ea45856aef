//! The reverse walk. It writes every gradient; pruning then drops those that nobody reads.

use std::sync::Arc;

use super::Graph;
use super::program::{Action, Instruction, Place, Program, Slope, ValueId};
use crate::ops::elementwise::BinaryOp;

/// `values` has the value of each node, and `seeds` pairs values with their gradients.
pub fn append(
    program: &mut Program,
    graph: &Graph,
    values: &[ValueId],
    seeds: &[(ValueId, ValueId)],
) {
    let forward = std::mem::take(&mut program.forward);
    let mut walk = Walk { gradients: vec![None; program.values.len()], program };
    seeds.iter().for_each(|&(value, seed)| walk.contribute(value, seed));
    for instruction in forward.iter().rev() {
        if let Some(dy) = instruction.outputs[0].and_then(|y| walk.gradients[y]) {
            walk.differentiate(instruction, dy);
        }
    }

    for parameter in &graph.parameters {
        let gradient = walk.gradients[values[parameter.node]].filter(|_| !parameter.frozen);
        let place = walk.program.value(
            graph.dtype,
            parameter.shape,
            Place::Gradient(parameter.range.start),
        );
        walk.program.backward.push(Instruction::new(Action::Store, gradient.as_slice(), &[place]));
    }
    for input in graph.inputs.iter().map(|&node| values[node]) {
        let gradient =
            walk.gradients[input].unwrap_or_else(|| walk.compute(Action::Store, &[], input));
        walk.program.input_gradients.push(gradient);
    }
    program.forward = forward;
}

struct Walk<'a> {
    program: &'a mut Program,
    /// Of each value of the forward pass: the sum of what its readers have contributed so far.
    gradients: Vec<Option<ValueId>>,
}

impl Walk<'_> {
    fn differentiate(&mut self, instruction: &Instruction, dy: ValueId) {
        let (inputs, outputs) =
            (&instruction.inputs[..], &instruction.written().collect::<Vec<_>>()[..]);
        let (x, y) = (inputs[0], outputs[0]);
        match &instruction.action {
            Action::Linear(_) => {
                self.derive(&inputs[2..], Action::BiasGradient, &[dy]);
                self.derive(&inputs[1..2], Action::WeightGradient, &[dy, x]);
                self.derive(&[x], Action::InputGradient(None), &[dy, inputs[1]]);
            }
            &Action::Unary(op) => {
                let from_output = op.derives_from_output();
                self.derive(
                    &[x],
                    Action::UnaryBackward(Slope { op, from_output }),
                    &[dy, if from_output { y } else { x }],
                );
            }
            Action::Binary(BinaryOp::Add) => {
                inputs.iter().for_each(|&input| self.contribute(input, dy))
            }
            Action::Binary(BinaryOp::Mul) => {
                self.derive(&[x], Action::Binary(BinaryOp::Mul), &[dy, inputs[1]]);
                self.derive(&[inputs[1]], Action::Binary(BinaryOp::Mul), &[dy, x]);
            }
            Action::Softmax => self.derive(&[x], Action::SoftmaxBackward, &[y, dy]),
            Action::LayerNorm { .. } => self.derive(
                inputs,
                Action::LayerNormBackward,
                &[x, inputs[1], outputs[1], outputs[2], dy],
            ),
            Action::Dropout { .. } => self.derive(&[x], instruction.action.clone(), &[dy]),
            Action::Custom(op, name) => self.derive(
                inputs,
                Action::CustomBackward(Arc::clone(op), name.clone()),
                &[&[y, dy], inputs].concat(),
            ),
            _ => unreachable!("no node lowers to this action"),
        }
    }

    /// Appends an instruction whose outputs are contributions to the gradients of `values`.
    fn derive(&mut self, values: &[ValueId], action: Action, inputs: &[ValueId]) {
        let outputs: Vec<_> = values.iter().map(|&value| self.program.like(value)).collect();
        self.program.backward.push(Instruction::new(action, inputs, &outputs));
        values.iter().zip(outputs).for_each(|(&value, gradient)| self.contribute(value, gradient));
    }

    fn contribute(&mut self, value: ValueId, gradient: ValueId) {
        self.gradients[value] = Some(match self.gradients[value] {
            Some(earlier) => {
                self.compute(Action::Binary(BinaryOp::Add), &[earlier, gradient], value)
            }
            None => gradient,
        });
    }

    fn compute(&mut self, action: Action, inputs: &[ValueId], like: ValueId) -> ValueId {
        let output = self.program.like(like);
        self.program.backward.push(Instruction::new(action, inputs, &[output]));
        output
    }
}
