//! Gives each value a place in one block, which a later value takes over after its last use.

use std::collections::HashSet;
use std::ops::Range;

use super::program::{Instruction, Place, Program, ValueId};
use crate::base::{Result, error};
use crate::memory::ALIGNMENT;

/// With `notes_spent` it also fills in [`Instruction::spent`].
pub fn place(program: &mut Program, notes_spent: bool) -> Result {
    let copy_in = |values: &[ValueId]| Event { written: values.to_vec(), ..Default::default() };
    let copy_out = |values: &[ValueId]| Event { read: values.to_vec(), ..Default::default() };
    let mut events = vec![copy_in(&program.ports)];
    events.extend(program.forward.iter().map(Event::of));
    events.extend([copy_out(&program.outputs), copy_in(&program.seeds)]);
    events.extend(program.backward.iter().map(Event::of));
    events.push(copy_out(&program.input_gradients));
    if program.can_repeat_backward {
        let mut inputs = program.seeds.clone();
        inputs.extend(program.backward.iter().flat_map(|instruction| &instruction.inputs));
        let own: HashSet<_> = program.backward.iter().flat_map(Instruction::written).collect();
        inputs.retain(|value| !own.contains(value));
        events.push(copy_out(&inputs));
    }

    let mut last_use = vec![0; program.values.len()];
    for (time, Event { written, read, .. }) in events.iter().enumerate() {
        written.iter().chain(read).for_each(|&value| last_use[value] = time);
    }
    let mut arena = Arena::default();
    let mut held: Vec<Option<Range<usize>>> = vec![None; program.values.len()];
    for (time, Event { written, read, in_place }) in events.iter().enumerate() {
        for &id in written {
            let replaced = in_place.filter(|&(output, input)| {
                output == id
                    && last_use[input] == time
                    && program.values[input].padding == program.values[id].padding
            });
            let value = &mut program.values[id];
            let bytes = value.stored_shape().bytes(value.dtype.size())?;
            if let Place::Arena(offset) = &mut value.place {
                let range = match replaced.and_then(|(_, input)| held[input].take()) {
                    Some(range) => range,
                    None => arena.take(bytes.next_multiple_of(ALIGNMENT))?,
                };
                *offset = range.start;
                held[id] = Some(range);
            }
        }
        let finished = written.iter().chain(read).filter(|&&value| last_use[value] == time);
        finished.filter_map(|&value| held[value].take()).for_each(|range| arena.give_back(range));
    }
    program.arena_bytes = arena.end;
    if notes_spent {
        let Program { values, forward, backward, .. } = program;
        let backward_times = forward.len() + 3..;
        for (time, instruction) in (1..).zip(forward).chain(backward_times.zip(backward)) {
            let is_spent =
                |&id: &ValueId| last_use[id] == time && matches!(values[id].place, Place::Arena(_));
            instruction.spent = instruction.inputs.iter().copied().filter(is_spent).collect();
        }
    }
    Ok(())
}

/// An instruction, or the runner's copies.
#[derive(Default)]
struct Event {
    written: Vec<ValueId>,
    read: Vec<ValueId>,
    /// An output, and the input like it that it may replace.
    in_place: Option<(ValueId, ValueId)>,
}

impl Event {
    fn of(instruction: &Instruction) -> Self {
        let Instruction { action, inputs, outputs, .. } = instruction;
        let in_place =
            action.in_place().and_then(|(output, input)| Some((outputs[output]?, inputs[input])));
        Self { written: instruction.written().collect(), read: inputs.clone(), in_place }
    }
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
        self.end = start
            .checked_add(bytes)
            .ok_or_else(|| error!(OutOfMemory, "the activations overflow the address space"))?;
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
