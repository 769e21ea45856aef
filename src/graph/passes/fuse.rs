//! Merges instructions that one kernel can do. The rules stand with their families in `ops`.

use crate::graph::operator::Store;
use crate::graph::ops::FUSIONS;
use crate::graph::program::{Instruction, Pair, Program, ValueId};

pub fn run(program: &mut Program) {
    let mut readers = vec![0; program.values.len()];
    let read = program.instructions().flat_map(|instruction| &instruction.reads);
    let read = read.chain(&program.outputs).chain(&program.input_gradients);
    read.for_each(|&value| readers[program.base_of(value).0] += 1);
    let halves = [&mut program.forward, &mut program.backward].map(std::mem::take);
    [program.forward, program.backward] = halves.map(|half| fuse(program, half, &readers));
}

fn fuse(program: &mut Program, half: Vec<Instruction>, readers: &[usize]) -> Vec<Instruction> {
    let (mut fused, mut producers) =
        (Vec::<Instruction>::new(), vec![None::<usize>; readers.len()]);
    for reader in half {
        let made_at = |&value: &ValueId| producers[program.base_of(value).0];
        let latest = reader.reads.iter().max_by_key(|value| made_at(value));
        let source =
            latest.and_then(|value| Some((*value, made_at(value)?))).filter(|&(value, at)| {
                reader.reads.iter().filter(|other| made_at(other) == Some(at)).count() == 1
                    && fused[at].written().next() == Some(value)
            });
        let absorbed = source.filter(|&(value, at)| {
            absorb(program, &mut fused[at], &reader, value, readers[value.0] == 1)
        });
        let position = absorbed.map_or(fused.len(), |(_, at)| at);
        fused.extend(absorbed.is_none().then_some(reader));
        fused[position].written().for_each(|value| producers[value.0] = Some(position));
    }
    fused
}

fn absorb(
    program: &mut Program,
    producer: &mut Instruction,
    reader: &Instruction,
    value: ValueId,
    is_only_reader: bool,
) -> bool {
    if let Some(Store { gradient: Some(gradient), target }) = reader.form() {
        let can_move = producer.can_accumulate && is_only_reader;
        if can_move {
            program.values[gradient.0].place = program[target].place;
        }
        return can_move;
    }
    let pair = Pair { producer, reader, value, is_only_reader };
    FUSIONS.iter().find_map(|rule| rule(&pair)).map(|both| *producer = both).is_some()
}
