//! What the rules need to know of the forward pass.

use crate::graph::action::Action;
use crate::graph::program::{Instruction, Program, ValueId};
use crate::ops::channel_norm::Statistics;
use crate::ops::elementwise::{BinaryOp, UnaryOp};

#[derive(Clone, Copy, Default)]
pub struct Facts {
    /// The index of its instruction.
    pub producer: Option<usize>,
    /// Of its only reader, if that is a batch norm which can be folded into the producer.
    pub norm: Option<usize>,
    /// Those on the way to what is explained. The others must not change an explanation.
    readers: usize,
    /// Whether it depends on an input.
    pub varies: bool,
    pub is_nonnegative: bool,
}

pub struct Survey<'a> {
    pub forward: &'a [Instruction],
    facts: Vec<Facts>,
}

impl<'a> Survey<'a> {
    pub fn new(program: &Program, forward: &'a [Instruction], explained: ValueId) -> Self {
        let mut facts = vec![Facts::default(); program.values.len()];
        program.ports.iter().for_each(|&port| facts[port].varies = true);
        facts[explained].readers = 1;
        for instruction in forward.iter().rev() {
            if instruction.written().any(|output| facts[output].readers > 0) {
                instruction.inputs.iter().for_each(|&input| facts[input].readers += 1);
            }
        }
        for (index, Instruction { action, inputs, outputs, .. }) in forward.iter().enumerate() {
            let Some(y) = outputs[0] else { continue };
            facts[y].producer = Some(index);
            facts[y].varies = inputs.iter().any(|&input| facts[input].varies);
            facts[y].is_nonnegative = match action {
                Action::Unary(op) => is_nonnegative(*op),
                Action::Softmax => true,
                Action::Pool(_)
                | Action::Cast
                | Action::Position(_)
                | Action::Binary(BinaryOp::Add | BinaryOp::Mul) => {
                    inputs.iter().all(|&input| facts[input].is_nonnegative)
                }
                _ => false,
            };
        }
        for (index, norm @ Instruction { action, inputs, .. }) in forward.iter().enumerate() {
            if !matches!(action, Action::ChannelNorm { statistics: Statistics::Running, .. })
                || norm.written().all(|output| facts[output].readers == 0)
            {
                continue;
            }
            let Facts { producer, readers, .. } = facts[inputs[0]];
            let has_its_channels =
                producer.is_some_and(|producer| match forward[producer].action {
                    Action::Conv(_) => true,
                    Action::Linear(_) => program.values[inputs[0]].shape.len() == 2,
                    _ => false,
                });
            facts[inputs[0]].norm = (has_its_channels && readers == 1).then_some(index);
        }
        Self { forward, facts }
    }

    pub fn of(&self, value: ValueId) -> Facts {
        self.facts[value]
    }

    pub fn is_activated(&self, value: ValueId) -> bool {
        let producer = self.facts[value].producer;
        producer.is_some_and(|producer| match self.forward[producer].action {
            Action::Position(_) | Action::Cast => {
                self.is_activated(self.forward[producer].inputs[0])
            }
            ref action => matches!(action, Action::Unary(_)),
        })
    }
}

fn is_nonnegative(op: UnaryOp) -> bool {
    use UnaryOp::*;
    matches!(op, Relu | Abs | Square | Sqrt | Exp | Sigmoid | Softplus)
}
