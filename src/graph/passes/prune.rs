//! Drops the instructions, and the optional results, that nobody reads.

use crate::graph::program::{Place, Program};

pub fn run(program: &mut Program) {
    let has_effect = |place: Place| matches!(place, Place::Gradient { .. } | Place::Slot(_));
    let mut essential: Vec<_> =
        program.values.iter().map(|value| has_effect(value.place)).collect();
    program.outputs.iter().for_each(|&value| essential[program.base_of(value).0] = true);
    let mut needed = essential.clone();
    program.input_gradients.iter().for_each(|&value| needed[program.base_of(value).0] = true);

    let mut halves = [&mut program.backward, &mut program.forward].map(std::mem::take);
    for half in &mut halves {
        for instruction in half.iter_mut().rev() {
            if !instruction.written().any(|value| needed[value.0]) {
                (instruction.writes, instruction.optional) = Default::default();
                continue;
            }
            instruction.optional.retain(|value| needed[value.0]);
            let is_essential = instruction.written().any(|value| essential[value.0]);
            instruction.for_input_gradients = !is_essential;
            for base in instruction.reads.iter().map(|&read| program.base_of(read)) {
                needed[base.0] = true;
                essential[base.0] |= is_essential;
            }
        }
        half.retain(|instruction| instruction.written().next().is_some());
    }
    [program.backward, program.forward] = halves;
    program.measured.retain(|measured| needed[measured.value.0]);
}
