//! The reverse walk. It writes every gradient; pruning then drops those that nobody reads.

use std::collections::HashSet;
use std::sync::Arc;

use super::action::{Action, Slope};
use super::program::{Instruction, Place, Program, ValueId};
use super::{Graph, Parameter};
use crate::ops::WriteMode;
use crate::ops::elementwise::BinaryOp;
use crate::ops::logic::Way;
use crate::ops::pool::PoolOp;

/// `seeds` pairs values with their gradients, and the gradients of `inputs` are wanted.
pub fn append(
    program: &mut Program,
    graph: &Graph,
    seeds: &[(ValueId, ValueId)],
    inputs: &[ValueId],
) {
    let forward = std::mem::take(&mut program.forward);
    let mut walk = Walk::new(program, graph, |parameter| parameter.frozen);
    seeds.iter().for_each(|&(value, seed)| walk.contribute(value, seed));
    for (index, instruction) in forward.iter().enumerate().rev() {
        let before = index.checked_sub(1).map(|before| &forward[before]);
        let Some(dy) = instruction.outputs[0].and_then(|y| walk.gradients[y]) else { continue };
        if before.is_none_or(|before| !walk.differentiate_pooled(before, instruction, dy)) {
            walk.differentiate(instruction, dy);
        }
    }

    for parameter in
        graph.parameters.iter().filter(|parameter| !walk.stored.contains(&parameter.range.start))
    {
        let place = Place::Gradient { start: parameter.range.start, adds: false };
        let zeros = walk.program.value(graph.dtype, parameter.shape, place);
        walk.program.backward.push(Instruction::new(Action::Store, &[], &[zeros]));
    }
    for &input in inputs {
        let gradient =
            walk.gradients[input].unwrap_or_else(|| walk.compute(Action::Store, &[], input));
        walk.program.input_gradients.push(gradient);
    }
    program.forward = forward;
}

pub struct Walk<'a> {
    pub program: &'a mut Program,
    pub graph: &'a Graph,
    /// Of each value of the forward pass: the sum of what its readers have contributed so far.
    pub gradients: Vec<Option<ValueId>>,
    /// Parameters, by their start in the flat vector.
    frozen: HashSet<usize>,
    stored: HashSet<usize>,
}

impl<'a> Walk<'a> {
    pub fn new(
        program: &'a mut Program,
        graph: &'a Graph,
        is_frozen: fn(&Parameter) -> bool,
    ) -> Self {
        let frozen = graph.parameters.iter().filter(|parameter| is_frozen(parameter));
        Self {
            gradients: vec![None; program.values.len()],
            program,
            graph,
            frozen: frozen.map(|parameter| parameter.range.start).collect(),
            stored: HashSet::new(),
        }
    }

    pub fn differentiate(&mut self, instruction: &Instruction, dy: ValueId) {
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
            Action::LogSumExp => {
                let shares = self.compute(Action::Softmax, &[x], x);
                self.derive(&[x], Action::Binary(BinaryOp::Mul), &[shares, dy]);
            }
            &Action::Norm { centred, .. } => self.derive(
                inputs,
                Action::NormBackward { centred },
                &[&[x, inputs[1], dy], &outputs[1..]].concat(),
            ),
            &Action::Embedding { padding } => {
                self.derive(&inputs[2..], Action::PositionGradient, &[dy, x]);
                let table = self.gradient_like(inputs[1]);
                let (dtype, shape) =
                    (self.program.values[table].dtype, self.program.values[table].shape);
                let row =
                    padding.map(|_| self.program.value(dtype, shape.with(0, 1), Place::Arena(0)));
                let outputs = [&[table], row.as_slice()].concat();
                self.program.backward.push(Instruction::new(
                    Action::TableGradient { padding },
                    &[dy, x],
                    &outputs,
                ));
                self.contribute(inputs[1], table);
            }
            &Action::Conv(convolving) => {
                self.derive(
                    &inputs[1..],
                    Action::ConvWeightGradient(convolving),
                    &[dy, x, inputs[1]],
                );
                self.derive(&[x], Action::ConvInputGradient(convolving), &[dy, x, inputs[1]]);
            }
            &Action::Pool(pooling) => self.derive(
                &[x],
                Action::PoolBackward(pooling),
                &[dy, x][..1 + usize::from(pooling.op == PoolOp::Max)],
            ),
            &Action::ChannelNorm { statistics, .. } => self.derive(
                &inputs[..3],
                Action::ChannelNormBackward(statistics),
                &[x, inputs[1], dy, outputs[1], outputs[2]],
            ),
            Action::Swiglu => self.derive(inputs, Action::SwigluBackward, &[x, inputs[1], dy]),
            &Action::Rope { heads, rotation, .. } => {
                self.derive(&[x], Action::Rope { heads, rotation, inverse: true }, &[dy])
            }
            &Action::Attention(attending) => self.derive(
                &inputs[..inputs.len() - usize::from(attending.heads.masked)],
                Action::AttentionBackward(attending, [1.0; 3]),
                &[&[dy, y, outputs[1]], inputs].concat(),
            ),
            &Action::Scan { scan, .. } => self.differentiate_scan(scan, inputs, dy),
            &Action::Fuzzy(own, _) => {
                let way = Way::Gradient(WriteMode::Overwrite);
                self.derive(inputs, Action::Fuzzy(own, way), &[inputs, &[dy]].concat());
            }
            &Action::Channels(first) => self.derive(&[x], Action::ChannelsBackward(first), &[dy]),
            Action::Dropout { .. } | Action::Cast => {
                self.derive(&[x], instruction.action.clone(), &[dy])
            }
            &Action::ChannelsToEnd { inverse } => {
                self.derive(&[x], Action::ChannelsToEnd { inverse: !inverse }, &[dy])
            }
            &Action::Position(at) => self.derive(&[x], Action::PositionBackward(at), &[dy]),
            // Only the fading of an embedding, behind which nothing has a gradient.
            Action::Share(_) => {}
            Action::Recurrent(own) => self.through_recurrence(own, (inputs, outputs), dy, None),
            Action::Custom(op, name) => self.derive(
                inputs,
                Action::CustomBackward(Arc::clone(op), name.clone()),
                &[&[y, dy], inputs].concat(),
            ),
            _ => unreachable!("no node lowers to this action"),
        }
    }

    /// A maximum of activations is one of them, so their derivative can be taken on the smaller
    /// tensor. Says whether these two are such a pair.
    fn differentiate_pooled(
        &mut self,
        activation: &Instruction,
        pool: &Instruction,
        dy: ValueId,
    ) -> bool {
        let (&Action::Unary(op), &Action::Pool(pooling), Some(y)) =
            (&activation.action, &pool.action, pool.outputs[0])
        else {
            return false;
        };
        let x = pool.inputs[0];
        let is_pair = pooling.op == PoolOp::Max
            && op.derives_from_output()
            && activation.outputs[0] == Some(x);
        if is_pair {
            let dy =
                self.compute(Action::UnaryBackward(Slope { op, from_output: true }), &[dy, y], y);
            self.derive(&activation.inputs, Action::PoolBackward(pooling), &[dy, x]);
        }
        is_pair
    }

    /// Appends an instruction whose outputs are contributions to the gradients of `values`.
    pub fn derive(&mut self, values: &[ValueId], action: Action, inputs: &[ValueId]) {
        let outputs: Vec<_> = values.iter().map(|&value| self.gradient_like(value)).collect();
        self.push(action, inputs, &outputs);
        values.iter().zip(outputs).for_each(|(&value, gradient)| self.contribute(value, gradient));
    }

    fn gradient_like(&mut self, value: ValueId) -> ValueId {
        let gradient = self.program.like(value);
        if let Place::Working(_) = self.program.values[value].place {
            self.program.values[gradient].dtype = self.graph.dtype;
        }
        gradient
    }

    /// A parameter's gradient is summed in the flat vector, so a tied table needs no copy.
    pub fn contribute(&mut self, value: ValueId, gradient: ValueId) {
        if let Place::Parameters(start) | Place::Working(start) = self.program.values[value].place {
            if !self.frozen.contains(&start) {
                let (shape, adds) = (self.program.values[value].shape, !self.stored.insert(start));
                let flat =
                    self.program.value(self.graph.dtype, shape, Place::Gradient { start, adds });
                self.program.backward.push(Instruction::new(Action::Store, &[gradient], &[flat]));
            }
            return;
        }
        self.gradients[value] = Some(match self.gradients[value] {
            Some(earlier) => {
                self.compute(Action::Binary(BinaryOp::Add), &[gradient, earlier], value)
            }
            None => gradient,
        });
    }

    pub fn push(&mut self, action: Action, inputs: &[ValueId], outputs: &[ValueId]) {
        self.program.backward.push(Instruction::new(action, inputs, outputs));
    }

    pub fn compute(&mut self, action: Action, inputs: &[ValueId], like: ValueId) -> ValueId {
        let output = self.program.like(like);
        self.push(action, inputs, &[output]);
        output
    }
}
