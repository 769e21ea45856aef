//! What the rules need to know of the forward pass.

use super::moved::Moved;
use super::{Computation, Recorded};
use crate::graph::program::{Program, ValueId};

pub struct Survey<'a> {
    tape: &'a [Recorded],
    /// For each value: the position of its computation on the tape, and those of its readers on the
    /// way to what is explained. The other readers must not change an explanation.
    producers: Vec<Option<usize>>,
    readers: Vec<Readers>,
}

#[derive(Clone, Copy, PartialEq)]
enum Readers {
    None,
    One(usize),
    Others,
}

impl<'a> Survey<'a> {
    pub fn new(program: &Program, tape: &'a [Recorded], explained: ValueId) -> Self {
        let count = program.values.len();
        let (mut producers, mut readers) = (vec![None; count], vec![Readers::None; count]);
        readers[explained.0] = Readers::Others;
        for (index, recorded) in tape.iter().enumerate().rev() {
            producers[recorded.result.0] = Some(index);
            if readers[recorded.result.0] == Readers::None {
                continue;
            }
            for read in &recorded.reads {
                let is_first = readers[read.0] == Readers::None;
                readers[read.0] = if is_first { Readers::One(index) } else { Readers::Others };
            }
        }
        Self { tape, producers, readers }
    }

    pub fn producer(&self, value: ValueId) -> Option<&'a Recorded> {
        self.producers[value.0].map(|index| &self.tape[index])
    }

    /// Whether the value is there before the computation at that position of the tape.
    pub fn precedes(&self, value: ValueId, position: usize) -> bool {
        self.producers.get(value.0).is_some_and(|own| own.is_none_or(|own| own < position))
    }

    /// Whether a value comes from that kind of computation, directly or through views and copies.
    pub fn comes_from<C: Computation>(&self, value: ValueId) -> bool {
        self.origin::<C>(value).is_some()
    }

    /// That computation.
    pub fn origin<C: Computation>(&self, mut value: ValueId) -> Option<&'a C> {
        while let Some(moved) = self.producer(value).and_then(Recorded::computation_as::<Moved>) {
            value = moved.x;
        }
        self.producer(value)?.computation_as()
    }

    /// The value's only reader, if it is that kind of computation.
    pub fn only_reader<C: Computation>(&self, value: ValueId) -> Option<&'a C> {
        let Readers::One(index) = self.readers[value.0] else { return None };
        self.tape[index].computation_as()
    }
}
