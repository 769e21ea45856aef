//! A graph at fixed shapes, as a list of instructions in which each value is written once.

use std::ops::Range;

use super::action::Action;
use crate::base::{Dims, Dtype};

pub type ValueId = usize;

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// At a byte offset, which the placement sets.
    Arena(usize),
    /// From an element of the flat vector.
    Parameters(usize),
    /// The same in the working copy of half precision.
    Working(usize),
    /// With `adds`, an earlier instruction of the pass has written there.
    Gradient {
        start: usize,
        adds: bool,
    },
    /// The caller's tensor of that port, read where it is.
    Port(usize),
    Loss,
    /// The number of terms that the loss is the mean of.
    Terms,
    /// The number of rows that were classified correctly.
    Correct,
    /// From an element of the statistics of the latest batch.
    BatchStatistic(usize),
    /// How far the embeddings of tokens have faded toward 0, as one f64.
    Fading,
    /// From an element of what a stream's recurrences carry. An instruction has it as an input, and
    /// replaces it with the state after its last position.
    State(usize),
}

pub struct Value {
    pub dtype: Dtype,
    pub shape: Dims,
    pub place: Place,
    /// Images in the arena may lie as (batch, height, width, channels), which suits their kernels.
    pub channels_last: bool,
    /// The unused elements after each row, for a value in the arena.
    pub padding: usize,
}

impl Value {
    /// Its shape in memory.
    pub fn stored_shape(&self) -> Dims {
        match (self.channels_last, self.padding) {
            (true, _) => [0, 2, 3, 1].map(|axis| self.shape[axis]).into(),
            (false, 0) => self.shape,
            (false, padding) => self.shape.with_last(self.shape.width() + padding),
        }
    }
}

pub struct Instruction {
    pub action: Action,
    pub inputs: Vec<ValueId>,
    /// `None` where nobody reads the result.
    pub outputs: Vec<Option<ValueId>>,
    /// Whether only the gradients of the model's inputs need it.
    pub for_input_gradients: bool,
    /// The inputs in the arena that nothing reads afterwards. A GPU need not store a value that an
    /// elementwise op hands straight to its last reader.
    pub spent: Vec<ValueId>,
}

/// A running statistic for which a pass measures the batch's value.
pub struct Measured {
    /// Its elements in the flat vector of parameters.
    pub running: Range<usize>,
    /// The batch's value, at a [`Place::BatchStatistic`].
    pub value: ValueId,
    pub momentum: f64,
}

#[derive(Default)]
pub struct Program {
    pub values: Vec<Value>,
    /// The half of a split pass that runs first, or all of any other.
    pub forward: Vec<Instruction>,
    pub backward: Vec<Instruction>,
    /// One for each port. The runner copies into those that are in the arena.
    pub ports: Vec<ValueId>,
    /// What the runner copies out after the forward half.
    pub outputs: Vec<ValueId>,
    /// The outputs' gradients, which it copies in before the backward half.
    pub seeds: Vec<ValueId>,
    pub input_gradients: Vec<ValueId>,
    pub measured: Vec<Measured>,
    /// Whether the backward half leaves its inputs intact, so that it can be run again.
    pub can_repeat_backward: bool,
    pub arena_bytes: usize,
    /// The elements that the cache holds for each token.
    pub cache_width: usize,
    pub state_len: usize,
}

impl Program {
    pub fn value(&mut self, dtype: Dtype, shape: Dims, place: Place) -> ValueId {
        self.values.push(Value { dtype, shape, place, channels_last: false, padding: 0 });
        self.values.len() - 1
    }

    /// A new value in the arena.
    pub fn like(&mut self, other: ValueId) -> ValueId {
        self.values.push(Value { place: Place::Arena(0), ..self.values[other] });
        self.values.len() - 1
    }
}

impl Instruction {
    pub fn new(action: Action, inputs: &[ValueId], outputs: &[ValueId]) -> Self {
        Self {
            action,
            inputs: inputs.to_vec(),
            outputs: outputs.iter().copied().map(Some).collect(),
            for_input_gradients: false,
            spent: Vec::new(),
        }
    }

    pub fn written(&self) -> impl Iterator<Item = ValueId> {
        self.outputs.iter().flatten().copied()
    }
}
