//! What a computation calls to add to the gradients of its operands.

use std::collections::HashMap;

use super::Recorded;
use crate::base::{Dtype, Layout};
use crate::graph::Graph;
use crate::graph::program::{Instruction, Place, Program, ValueId, Values, instruction};
use crate::ops::WriteMode;
use crate::ops::elementwise::{Axpy, BinaryOp, Cast, Fill};

pub struct Walk<'a> {
    pub program: &'a mut Program,
    pub graph: &'a Graph,
    /// In training, the computation just before the one at hand.
    pub previous: Option<&'a Recorded>,
    /// Of each value of the forward pass: the sum of what its readers have contributed so far.
    pub gradients: Vec<Option<ValueId>>,
    /// The copies that the backward pass has made of values, so that those need not be kept.
    pub recomputed: HashMap<ValueId, ValueId>,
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
    pub fn new(program: &'a mut Program, graph: &'a Graph, trains: bool) -> Self {
        let (gradients, is_stored) =
            (vec![None; program.values.len()], vec![false; graph.parameters.len()]);
        Self {
            program,
            graph,
            previous: None,
            gradients,
            recomputed: HashMap::new(),
            trains,
            is_stored,
        }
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

    pub fn zeros_for(&mut self, value: ValueId) -> ValueId {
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

    /// Ends the walk. A trained parameter that got no contribution has a gradient of 0.
    pub fn zero_unreached_parameters(&mut self) {
        for (index, parameter) in self.graph.parameters.iter().enumerate() {
            if !parameter.frozen && !self.is_stored[index] {
                self.store(index, None);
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
