//! Trades time for memory (Chen et al. 2016). The forward pass is cut into segments, and only the values
//! that pass from one to another are kept. The backward pass runs a segment's instructions again when it
//! first needs their results. They are the same instructions on the same numbers, so no bit changes.

use std::collections::{BTreeSet, HashMap};

use crate::graph::program::{Instruction, Place, Program, ValueId, Work, slot};

/// What is known of a value that the forward pass writes to the arena.
#[derive(Clone, Copy)]
struct Life {
    /// The positions of the instruction that writes it, and of the last forward one that uses it.
    written: usize,
    last_use: usize,
    bytes: usize,
    /// Whether the backward pass reads it.
    is_saved: bool,
    /// Whether it must be kept, because a callback of the host writes or reads it.
    is_pinned: bool,
}

pub fn run(program: &mut Program) {
    let ends_forward =
        |own: &Instruction| own.written().any(|id| program[id].place == Place::Slot(slot::LOSS));
    let Some(last) = program.forward.iter().rposition(ends_forward) else { return };
    let backward = program.forward.split_off(last + 1);
    let lives = lives_of(program, &backward);
    let starts = best_segments(&lives, program.forward.len());
    let segment_of = |position: usize| starts.partition_point(|&start| start <= position);
    // The last segment is needed at once, so it keeps its values.
    let is_dropped = |life: &Life| {
        let segment = segment_of(life.written);
        !life.is_pinned && segment < starts.len() && segment == segment_of(life.last_use)
    };
    let writers: Vec<_> =
        lives.iter().map(|life| life.filter(is_dropped).map(|life| life.written)).collect();

    let mut copies = HashMap::new();
    for mut instruction in backward {
        let (mut wanted, mut missing) = (instruction.reads.clone(), BTreeSet::new());
        while let Some(value) = wanted.pop() {
            let base = program.base_of(value);
            if let Some(writer) = writers[base.0].filter(|_| !copies.contains_key(&base))
                && missing.insert(writer)
            {
                wanted.extend(&program.forward[writer].reads);
            }
        }
        for writer in missing {
            let mut again = program.forward[writer].duplicate();
            read_copies(program, &mut again, &copies);
            for value in again.written().collect::<Vec<_>>() {
                if matches!(program[value].place, Place::Arena(_)) {
                    let copy = copy_of(program, value, program[value].place);
                    again.rename(value, copy);
                    copies.extend(writers[value.0].map(|_| (value, copy)));
                }
            }
            program.forward.push(again);
        }
        read_copies(program, &mut instruction, &copies);
        program.forward.push(instruction);
    }
}

fn lives_of(program: &Program, backward: &[Instruction]) -> Vec<Option<Life>> {
    let mut lives = vec![None::<Life>; program.values.len()];
    let calls_host = |instruction: &Instruction| !matches!(instruction.work, Work::Ops(_));
    for (position, instruction) in program.forward.iter().chain(backward).enumerate() {
        let is_forward = position < program.forward.len();
        for &read in &instruction.reads {
            let Some(life) = &mut lives[program.base_of(read).0] else { continue };
            life.is_pinned |= calls_host(instruction);
            if is_forward {
                life.last_use = position;
            } else {
                life.is_saved = true;
            }
        }
        for id in instruction
            .written()
            .filter(|&id| is_forward && matches!(program[id].place, Place::Arena(_)))
        {
            let bytes = program.shape(id).count().saturating_mul(program[id].dtype.size());
            let is_pinned = calls_host(instruction);
            lives[id.0] = Some(Life {
                written: position,
                last_use: position,
                bytes,
                is_saved: false,
                is_pinned,
            });
        }
    }
    lives
}

/// The positions at which segments start, but for the first. Of several numbers of segments it takes the
/// one with the lowest estimated peak: what the cuts keep, plus what the largest segment saves.
fn best_segments(lives: &[Option<Life>], len: usize) -> Vec<usize> {
    // At each position: the saved bytes that are written before it, and the bytes that a cut there keeps.
    let (mut saved, mut crossing) = (vec![0.0; len + 1], vec![0.0; len + 1]);
    for life in lives.iter().flatten() {
        let bytes = life.bytes as f64;
        saved[life.written + 1] += if life.is_saved { bytes } else { 0.0 };
        crossing[life.written + 1] += bytes;
        crossing[life.last_use + 1] -= bytes;
    }
    for position in 1..=len {
        saved[position] += saved[position - 1];
        crossing[position] += crossing[position - 1];
    }
    let plan = |segments: usize| {
        let (budget, mut starts, mut start) = (saved[len] / segments as f64, Vec::new(), 0);
        let (mut kept, mut peak) = (0.0, 0f64);
        loop {
            // The cheapest cut that leaves the segment between half of its budget and all of it.
            let after = |bytes: f64| saved.partition_point(|&own| own <= saved[start] + bytes);
            let (first, end) = (after(0.5 * budget), after(budget));
            let cut = (first..end.max(first + 1)).rev().filter(|_| end <= len && first < len);
            let cut =
                cut.min_by(|&a, &b| crossing[a].total_cmp(&crossing[b])).filter(|&cut| cut < len);
            peak = peak.max(kept + saved[cut.unwrap_or(len)] - saved[start]);
            let Some(cut) = cut else { return (peak, starts) };
            (start, kept) = (cut, kept + crossing[cut]);
            starts.push(cut);
        }
    };
    let counts = std::iter::successors(Some(1), |&count| Some(count + 1 + count / 4));
    let plans = counts.take_while(|&count| count <= len).map(plan);
    plans.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, starts)| starts).unwrap_or_default()
}

/// Makes an instruction read the recomputed copies of values, and views of those.
fn read_copies(
    program: &mut Program,
    instruction: &mut Instruction,
    copies: &HashMap<ValueId, ValueId>,
) {
    for value in BTreeSet::from_iter(instruction.reads.clone()) {
        let Some(&base) = copies.get(&program.base_of(value)) else { continue };
        let copy = match program[value].place {
            Place::View { offset, .. } => copy_of(program, value, Place::View { base, offset }),
            _ => base,
        };
        instruction.rename(value, copy);
    }
}

fn copy_of(program: &mut Program, value: ValueId, place: Place) -> ValueId {
    program.placed(program[value].dtype, program[value].layout, place)
}
