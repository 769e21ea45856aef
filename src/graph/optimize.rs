//! Drops what nobody reads, and merges instructions that one kernel can do.

use super::program::{Action, Instruction, Place, Program};
use crate::ops::elementwise::UnaryOp;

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
    let has_effect =
        |place: Place| matches!(place, Place::Gradient(_) | Place::Loss | Place::Tally);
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
            // The kernels of the forward pass always write their first output.
            let gradients_only = matches!(
                instruction.action,
                Action::LayerNormBackward | Action::CustomBackward(..)
            );
            for output in instruction.outputs.iter_mut().skip(usize::from(!gradients_only)) {
                output.take_if(|value| !needed[*value]);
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
}

/// Folds an instruction into the one that made its first input.
fn fuse(half: &mut Vec<Instruction>, readers: &[usize]) {
    let mut producers = vec![None::<usize>; readers.len()];
    for instruction in std::mem::take(half) {
        let source = instruction.inputs.first().and_then(|&input| Some((input, producers[input]?)));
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
        (Action::Linear(UnaryOp::Identity), &Action::Unary(op)) => {
            producer.action = Action::Linear(op);
            producer.outputs.insert(0, reader.outputs[0]);
            return true;
        }
        // What the derivative needs was saved by the forward pass, so it exists by now.
        (Action::InputGradient(None), &Action::UnaryBackward(slope)) if only_reader => {
            producer.action = Action::InputGradient(Some(slope));
            producer.inputs.push(reader.inputs[1]);
        }
        (Action::WeightGradient | Action::BiasGradient, Action::Store) if only_reader => {}
        _ => return false,
    }
    producer.outputs.clone_from(&reader.outputs);
    true
}
