//! Drops what nobody reads, and merges instructions that one kernel can do.

use super::action::{Action, Convolving};
use super::program::{Instruction, Place, Program};
use crate::ops::channel_norm::Statistics;
use crate::ops::elementwise::{BinaryOp, UnaryOp};

pub fn run(program: &mut Program) {
    prune(program);
    let mut readers = vec![0; program.values.len()];
    let read =
        program.forward.iter().chain(&program.backward).flat_map(|instruction| &instruction.inputs);
    read.chain(&program.outputs)
        .chain(&program.input_gradients)
        .for_each(|&value| readers[value] += 1);
    fuse(&mut program.forward, &readers);
    fuse(&mut program.backward, &readers);
    prune(program);
}

fn prune(program: &mut Program) {
    let has_effect = |place: Place| {
        matches!(place, Place::Gradient { .. } | Place::Loss | Place::Terms | Place::Correct)
    };
    let mut essential: Vec<_> =
        program.values.iter().map(|value| has_effect(value.place)).collect();
    program.outputs.iter().for_each(|&value| essential[value] = true);
    let mut needed = essential.clone();
    program.input_gradients.iter().for_each(|&value| needed[value] = true);

    for half in [&mut program.backward, &mut program.forward] {
        for instruction in half.iter_mut().rev() {
            if !instruction.written().any(|value| needed[value]) {
                instruction.outputs.clear();
                continue;
            }
            for (index, output) in instruction.outputs.iter_mut().enumerate() {
                output.take_if(|value| !needed[*value] && !instruction.action.requires(index));
            }
            let is_essential = instruction.written().any(|value| essential[value]);
            instruction.for_input_gradients = !is_essential;
            for &input in &instruction.inputs {
                needed[input] = true;
                essential[input] |= is_essential;
            }
        }
        half.retain(|instruction| !instruction.outputs.is_empty());
    }
    program.measured.retain(|measured| needed[measured.value]);
}

/// Folds an instruction into the one whose first output is its first input, if its other inputs
/// exist by then.
fn fuse(half: &mut Vec<Instruction>, readers: &[usize]) {
    let mut producers = vec![None::<usize>; readers.len()];
    for mut instruction in std::mem::take(half) {
        // Of a sum's terms, only the later can take it in.
        if let (Action::Binary(BinaryOp::Add), [a, b]) =
            (&instruction.action, &mut instruction.inputs[..])
            && producers[*a] < producers[*b]
        {
            std::mem::swap(a, b);
        }
        let source = instruction.inputs.first().and_then(|&input| Some((input, producers[input]?)));
        let source = source.filter(|&(input, position)| {
            let others_exist =
                instruction.inputs[1..].iter().all(|&other| producers[other] < Some(position));
            others_exist && half[position].outputs[0] == Some(input)
        });
        let position = match source {
            Some((input, position))
                if absorb(&mut half[position], &instruction, readers[input] == 1) =>
            {
                position
            }
            _ => {
                half.push(instruction);
                half.len() - 1
            }
        };
        half[position].written().for_each(|value| producers[value] = Some(position));
    }
}

fn absorb(producer: &mut Instruction, reader: &Instruction, only_reader: bool) -> bool {
    match (&producer.action, &reader.action) {
        (&Action::Conv(convolving), _) if only_reader => {
            let Some(fused) = extend_conv(convolving, &reader.action) else { return false };
            producer.action = Action::Conv(fused);
            producer.inputs.extend(&reader.inputs[1..]);
            producer.outputs.extend(&reader.outputs[1..]);
        }
        (Action::Linear(UnaryOp::Identity), &Action::Unary(op)) => {
            producer.action = Action::Linear(op);
            producer.outputs.insert(0, reader.outputs[0]);
            return true;
        }
        (Action::Binary(BinaryOp::Add), Action::Norm { .. }) => {
            let sum = producer.outputs[0];
            producer.action = reader.action.clone();
            producer.inputs.extend(&reader.inputs[1..]);
            producer.outputs = (0..3)
                .map(|index| reader.outputs.get(index).copied().flatten())
                .chain([sum])
                .collect();
            return true;
        }
        (&Action::NormBackward { centred }, Action::Binary(BinaryOp::Add))
            if only_reader && producer.inputs.len() == 4 + usize::from(centred) =>
        {
            producer.inputs.push(reader.inputs[1]);
        }
        (Action::InputGradient(None), &Action::UnaryBackward(slope)) if only_reader => {
            producer.action = Action::InputGradient(Some(slope));
            producer.inputs.push(reader.inputs[1]);
        }
        (
            Action::WeightGradient
            | Action::BiasGradient
            | Action::TableGradient { .. }
            | Action::PositionGradient,
            Action::Store,
        ) if only_reader => {}
        _ => return false,
    }
    producer.outputs[0] = reader.outputs[0];
    true
}

/// The kernel's order is norm, residual, activation.
fn extend_conv(conv: Convolving, next: &Action) -> Option<Convolving> {
    match *next {
        _ if conv.activation != UnaryOp::Identity => None,
        Action::Unary(activation) => Some(Convolving { activation, ..conv }),
        _ if conv.has_residual => None,
        Action::Binary(BinaryOp::Add) => Some(Convolving { has_residual: true, ..conv }),
        Action::ChannelNorm { statistics: Statistics::Running, eps, .. } if conv.norm.is_none() => {
            Some(Convolving { norm: Some(eps), ..conv })
        }
        _ => None,
    }
}
