//! A graph at actual sizes, as a list of instructions in which each value is written once.

mod bindings;
mod elementwise;
mod instruction;
mod value;

use std::ops::Index;

use bytemuck::Pod;

pub use self::bindings::{Bindings, LossScale, Storage, slot};
pub use self::elementwise::Share;
pub(super) use self::instruction::instruction;
pub use self::instruction::{
    Emitter, HostCall, Instruction, Pair, Pitch, SteadyWeight, Values, Work,
};
pub use self::value::{Place, Value, ValueId};
use super::cache::CacheParts;
use crate::base::{Dims, Dtype, Layout, Result, reserve};

/// A running statistic for which a pass measures the batch's value.
pub struct Measured {
    /// Its index among the parameters.
    pub running: usize,
    /// The batch's value, at a [`Place::BatchStatistic`].
    pub value: ValueId,
    pub momentum: f64,
}

/// Numbers that follow from the actual sizes, such as the taps of a resize.
pub struct Table {
    pub value: ValueId,
    pub bytes: Vec<u8>,
}

#[derive(Default)]
pub struct Program {
    pub values: Vec<Value>,
    /// The half of a split pass that runs first, or all of any other.
    pub forward: Vec<Instruction>,
    pub backward: Vec<Instruction>,
    /// Whether new instructions go to the backward half.
    pub is_reversing: bool,
    /// One for each port. The runner copies into those that are in the arena.
    pub ports: Vec<ValueId>,
    /// What the runner copies out after the forward half.
    pub outputs: Vec<ValueId>,
    /// The outputs' gradients, which it copies in before the backward half.
    pub seeds: Vec<ValueId>,
    pub input_gradients: Vec<ValueId>,
    pub measured: Vec<Measured>,
    /// The runner moves them to the device.
    pub tables: Vec<Table>,
    /// Whether the backward half leaves its inputs intact, so that it can be run again.
    pub can_repeat_backward: bool,
    /// Whether an instruction draws random numbers.
    pub draws: bool,
    pub arena_bytes: usize,
    pub cache_parts: CacheParts,
}

impl Index<ValueId> for Program {
    type Output = Value;

    fn index(&self, id: ValueId) -> &Value {
        &self.values[id.0]
    }
}

impl Program {
    /// Reserves what that many nodes usually become, so that a lack of memory is an error.
    pub fn with_capacity(nodes: usize) -> Result<Self> {
        let mut program = Self::default();
        reserve(&mut program.values, 8 * nodes)?;
        reserve(&mut program.forward, 4 * nodes)?;
        Ok(program)
    }

    pub fn shape(&self, id: ValueId) -> Dims {
        self[id].layout.shape
    }

    pub fn placed(&mut self, dtype: Dtype, layout: Layout, place: Place) -> ValueId {
        let value =
            Value { dtype, layout, place, literal: None, varies: false, is_nonnegative: false };
        self.values.push(value);
        ValueId(self.values.len() - 1)
    }

    /// A new value in the arena, with a dense layout.
    pub fn dense(&mut self, dtype: Dtype, layout: Layout) -> ValueId {
        self.placed(dtype, layout, Place::Arena(0))
    }

    /// A new value in the arena, in row-major order.
    pub fn value(&mut self, dtype: Dtype, shape: impl Into<Dims>) -> ValueId {
        self.dense(dtype, Layout::packed(shape.into()))
    }

    /// A new value in the arena, whose axes lie in the same order as the other's.
    pub fn like(&mut self, other: ValueId) -> ValueId {
        self.dense(self[other].dtype, self[other].layout.densified())
    }

    pub fn table<T: Pod>(&mut self, dtype: Dtype, shape: Dims, numbers: &[T]) -> Result<ValueId> {
        let value = self.placed(dtype, Layout::packed(shape), Place::Table(self.tables.len()));
        let mut bytes = Vec::new();
        reserve(&mut bytes, size_of_val(numbers))?;
        bytes.extend_from_slice(bytemuck::cast_slice(numbers));
        self.tables.push(Table { value, bytes });
        Ok(value)
    }

    /// The value that owns the memory.
    pub fn base_of(&self, id: ValueId) -> ValueId {
        if let Place::View { base, .. } = self[id].place { base } else { id }
    }

    /// Appends an instruction to the half that is being written.
    pub fn push(&mut self, instruction: Instruction) {
        for id in instruction.written() {
            let counts = |read: &Value| read.dtype.is_float() || !self[id].dtype.is_float();
            let varies =
                instruction.reads.iter().any(|&read| self[read].varies && counts(&self[read]));
            self.values[id.0].varies = varies;
        }
        if !matches!(instruction.work, Work::None) {
            if self.is_reversing { &mut self.backward } else { &mut self.forward }
                .push(instruction);
        }
    }

    pub fn instructions(&self) -> impl Iterator<Item = &Instruction> {
        self.forward.iter().chain(&self.backward)
    }
}
