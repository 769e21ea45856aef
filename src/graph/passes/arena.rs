//! Gives each value a place in one block, which a later value takes over after its last use.

use std::collections::HashSet;
use std::ops::Range;

use crate::base::{Error, Result, error};
use crate::graph::program::{Instruction, Place, Program, ValueId};
use crate::memory::ALIGNMENT;

/// With `notes_spent` it also fills in [`Instruction::spent`].
pub fn place(program: &mut Program, notes_spent: bool) -> Result {
    let events = events_of(program);
    let mut last_use = vec![0; program.values.len()];
    for (time, Event { written, read, .. }) in events.iter().enumerate() {
        written.iter().chain(read).for_each(|value| last_use[value.0] = time);
    }
    let (mut arena, mut overwritten) = (Arena::default(), HashSet::new());
    let mut held: Vec<Option<Range<usize>>> = vec![None; program.values.len()];
    for (time, Event { written, read, in_place }) in events.iter().enumerate() {
        for &id in written {
            let replaced = in_place.iter().copied().find(|&(output, input)| {
                output == id
                    && last_use[input.0] == time
                    && read.iter().filter(|&&own| own == input).count() == 1
                    && program[input].dtype == program[id].dtype
                    && program[input].layout == program[id].layout
            });
            let value = &mut program.values[id.0];
            let bytes = value.layout.span().and_then(|span| span.checked_mul(value.dtype.size()));
            let bytes = bytes.and_then(|bytes| bytes.checked_next_multiple_of(ALIGNMENT));
            if let Place::Arena(offset) = &mut value.place {
                let range = match replaced.and_then(|(_, input)| held[input.0].take()) {
                    Some(range) => {
                        overwritten.extend(replaced.map(|(_, input)| input));
                        range
                    }
                    None => arena.take(bytes.ok_or_else(overflow)?)?,
                };
                *offset = range.start;
                held[id.0] = Some(range);
            }
        }
        let finished = written.iter().chain(read).filter(|value| last_use[value.0] == time);
        finished.filter_map(|value| held[value.0].take()).for_each(|range| arena.give_back(range));
    }
    program.arena_bytes = arena.end;
    if notes_spent {
        let Program { values, forward, backward, .. } = program;
        let backward_times = forward.len() + 3..;
        for (time, instruction) in (1..).zip(forward).chain(backward_times.zip(backward)) {
            let is_spent = |id: &ValueId| {
                last_use[id.0] == time
                    && matches!(values[id.0].place, Place::Arena(_))
                    && !overwritten.contains(id)
            };
            instruction.spent = instruction.reads.iter().copied().filter(is_spent).collect();
        }
    }
    Ok(())
}

/// An instruction, or the runner's copies. To read a view is to read its base.
#[derive(Default)]
struct Event {
    written: Vec<ValueId>,
    read: Vec<ValueId>,
    in_place: Vec<(ValueId, ValueId)>,
}

fn events_of(program: &Program) -> Vec<Event> {
    let bases = |values: &[ValueId]| values.iter().map(|&value| program.base_of(value)).collect();
    let copy_in = |values: &[ValueId]| Event { written: values.to_vec(), ..Default::default() };
    let copy_out = |values: &[ValueId]| Event { read: bases(values), ..Default::default() };
    let run = |own: &Instruction| Event {
        written: own.written().collect(),
        read: bases(&own.reads),
        in_place: own.in_place.clone(),
    };
    let mut events = vec![copy_in(&program.ports)];
    events.extend(program.forward.iter().map(run));
    events.extend([copy_out(&program.outputs), copy_in(&program.seeds)]);
    events.extend(program.backward.iter().map(run));
    events.push(copy_out(&program.input_gradients));
    if program.can_repeat_backward {
        let mut inputs = program.seeds.clone();
        inputs.extend(program.backward.iter().flat_map(|instruction| &instruction.reads));
        let own: HashSet<_> = program.backward.iter().flat_map(Instruction::written).collect();
        inputs.retain(|&value| !own.contains(&program.base_of(value)));
        events.push(copy_out(&inputs));
    }
    events
}

fn overflow() -> Error {
    error!(OutOfMemory, "the activations overflow the address space")
}

#[derive(Default)]
struct Arena {
    /// In order, and never adjacent.
    gaps: Vec<Range<usize>>,
    end: usize,
}

impl Arena {
    /// From the smallest gap that fits, or else from the end.
    fn take(&mut self, bytes: usize) -> Result<Range<usize>> {
        if let Some(gap) =
            self.gaps.iter_mut().filter(|gap| gap.len() >= bytes).min_by_key(|gap| gap.len())
        {
            gap.start += bytes;
            let taken = gap.start - bytes..gap.start;
            self.gaps.retain(|gap| !gap.is_empty());
            return Ok(taken);
        }
        let start = self.gaps.pop_if(|gap| gap.end == self.end).map_or(self.end, |gap| gap.start);
        self.end = start.checked_add(bytes).ok_or_else(overflow)?;
        Ok(start..self.end)
    }

    fn give_back(&mut self, range: Range<usize>) {
        if range.is_empty() {
            return;
        }
        self.gaps.insert(self.gaps.partition_point(|gap| gap.start < range.start), range);
        self.gaps.dedup_by(|next, gap| {
            let adjacent = gap.end == next.start;
            if adjacent {
                gap.end = next.end;
            }
            adjacent
        });
    }
}
