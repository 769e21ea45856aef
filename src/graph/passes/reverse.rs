//! The reverse walk. It writes every gradient; pruning then drops those that nobody reads, so the
//! backward pass stops where nothing that is trained lies beyond.

use super::{Lowering, Recorded};
use crate::base::{Dtype, Layout};
use crate::graph::Graph;
use crate::graph::instruction::{Instruction, Values, instruction};
use crate::graph::program::{Place, Program, ValueId};
use crate::ops::WriteMode;
use crate::ops::elementwise::{Axpy, BinaryOp, Cast, Fill};

/// `seeds` pairs values with their gradients, and the gradients of `inputs` are wanted.
pub fn append(lowering: &mut Lowering, seeds: &[(ValueId, ValueId)], inputs: &[ValueId]) {
    let (graph, tape) = (lowering.graph, &lowering.tape);
    let mut walk = Walk::new(&mut lowering.program, graph, true);
    seeds.iter().for_each(|&(value, seed)| walk.contribute(value, seed));
    for (index, recorded) in tape.iter().enumerate().rev() {
        if let Some(dy) = walk.gradients[recorded.result.0] {
            walk.previous = index.checked_sub(1).map(|before| &tape[before]);
            recorded.computation.gradient(&mut walk, dy);
        }
    }
    for (index, parameter) in graph.parameters.iter().enumerate() {
        if !parameter.frozen && !walk.is_stored[index] {
            walk.store(index, None);
        }
    }
    for &input in inputs {
        let gradient = walk.gradients[input.0].unwrap_or_else(|| walk.zeros_for(input));
        walk.program.input_gradients.push(gradient);
    }
}

pub struct Walk<'a> {
    pub program: &'a mut Program,
    pub graph: &'a Graph,
    /// In training, the computation just before the one at hand.
    pub previous: Option<&'a Recorded>,
    /// Of each value of the forward pass: the sum of what its readers have contributed so far.
    pub(super) gradients: Vec<Option<ValueId>>,
    /// If not, it is an explanation, in which no parameter gets a gradient and integers get relevance.
    trains: bool,
    /// For each parameter.
    is_stored: Vec<bool>,
}

/// Writes a parameter's gradient, or adds to it. Without one, that is 0.
#[derive(Clone, Copy)]
pub struct Store {
    pub gradient: Option<ValueId>,
    pub target: ValueId,
}

impl<'a> Walk<'a> {
    pub(super) fn new(program: &'a mut Program, graph: &'a Graph, trains: bool) -> Self {
        let (gradients, is_stored) =
            (vec![None; program.values.len()], vec![false; graph.parameters.len()]);
        Self { program, graph, previous: None, gradients, trains, is_stored }
    }

    /// Appends the instruction that `make` returns, which writes a contribution to the gradient of
    /// each of `values`. It gets the new values for those in the same arrangement.
    pub fn derive<V: Values>(&mut self, values: V, make: impl FnOnce(V) -> Instruction) {
        let gradients = values.map_ids(&mut |value| self.gradient_like(value));
        let (mut own, mut theirs) = (Vec::new(), Vec::new());
        values.list(&mut own);
        gradients.list(&mut theirs);
        self.program.push(make(gradients));
        own.into_iter().zip(theirs).for_each(|(value, gradient)| self.contribute(value, gradient));
    }

    /// A gradient lies as its value does, so an op that reads both meets them in the same order.
    fn form_of_gradient(&self, id: ValueId) -> (Dtype, Layout) {
        let value = &self.program[id];
        let dtype = match self.program[self.program.base_of(id)].place {
            Place::HalfWeight(_) => self.graph.dtype,
            _ if value.dtype.is_float() => value.dtype,
            _ => self.graph.dtype.computed(),
        };
        (dtype, value.layout.densified())
    }

    pub fn gradient_like(&mut self, value: ValueId) -> ValueId {
        let (dtype, layout) = self.form_of_gradient(value);
        self.program.dense(dtype, layout)
    }

    pub(super) fn zeros_for(&mut self, value: ValueId) -> ValueId {
        let (dtype, layout) = self.form_of_gradient(value);
        self.program.zeros(dtype, layout)
    }

    /// Adds to a value's gradient. The contribution may have any dtype and layout, and any shape to
    /// which the value was broadcast. A parameter's is summed where it stays, so a tied table needs no copy.
    pub fn contribute(&mut self, value: ValueId, gradient: ValueId) {
        let ((dtype, layout), own) = (self.form_of_gradient(value), self.program[value]);
        let parameter = match own.place {
            Place::Weight(index) | Place::HalfWeight(index) => Some(index),
            _ => None,
        };
        let is_wanted = match parameter {
            Some(index) => self.trains && !self.graph.parameters[index].frozen,
            None => own.dtype.is_float() || !self.trains,
        };
        if !is_wanted {
            return;
        }
        let gradient = self.program.sum_to(gradient, layout.shape);
        let gradient = self.program.converted(gradient, dtype, layout);
        match (parameter, self.gradients[value.0]) {
            (Some(index), _) => self.store(index, Some(gradient)),
            (_, None) => self.gradients[value.0] = Some(gradient),
            (_, Some(earlier)) => {
                self.gradients[value.0] =
                    Some(self.program.binary(BinaryOp::Add, gradient, earlier));
            }
        }
    }

    fn store(&mut self, index: usize, gradient: Option<ValueId>) {
        let parameter = &self.graph.parameters[index];
        let adds = std::mem::replace(&mut self.is_stored[index], true);
        let place = Place::Gradient { start: parameter.range.start, adds };
        let target = self.program.placed(self.graph.dtype, Layout::packed(parameter.shape), place);
        let store =
            instruction!(reads(gradient), writes(target), |ops| match (gradient, ops.mode) {
                (Some(src), WriteMode::Overwrite) => ops.push(Cast { src, dst: target }),
                (Some(x), WriteMode::Accumulate) =>
                    ops.push(Axpy { alpha: 1.0, factor: None, x, y: target }),
                (None, WriteMode::Overwrite) => ops.push(Fill::zeros(target)),
                (None, WriteMode::Accumulate) => Ok(()),
            });
        self.program.push(store.with_form(Store { gradient, target }));
    }
}
