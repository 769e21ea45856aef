//! The shapes of nodes for given inputs.

use std::collections::HashMap;

use super::dim::Dim;
use super::types::{Type, Types};
use super::{Graph, NodeId};
use crate::base::{Dims, Error, Result};
use crate::memory::Tensor;

impl Graph {
    /// For a checked batch. Only the entries of `wanted`, and of what they read, are right: a node
    /// that nobody reads need not fit these inputs.
    pub fn shapes_for(&self, inputs: &[Tensor], wanted: &[NodeId]) -> Result<Vec<Dims>> {
        let mut is_needed = self.needed_for(wanted.iter().copied());
        let mut shapes = vec![Dims::SCALAR; self.nodes.len()];
        for (&id, input) in self.inputs.iter().zip(inputs) {
            (shapes[id], is_needed[id]) = (*input.shape(), false);
        }
        let sizes = self.sizes_for(inputs.iter().map(|input| *input.shape()));
        for id in (0..self.nodes.len()).filter(|&id| is_needed[id]) {
            shapes[id] = self.actual_shape(id, &sizes, &|input| shapes[input])?;
        }
        Ok(shapes)
    }

    /// The sizes that the names of the variable axes stand for, given the inputs' shapes.
    pub(super) fn sizes_for(&self, shapes: impl Iterator<Item = Dims>) -> HashMap<String, Dim> {
        let mut sizes = HashMap::new();
        for (input, shape) in self.input_operators().zip(shapes) {
            for (extent, &size) in input.shape.iter().zip(shape.iter()) {
                sizes.extend(extent.name.clone().map(|name| (name, size.into())));
            }
        }
        sizes
    }

    /// Checks a node against the actual shapes of its operands.
    pub(super) fn actual_shape(
        &self,
        id: NodeId,
        sizes: &HashMap<String, Dim>,
        shape_of: &dyn Fn(NodeId) -> Dims,
    ) -> Result<Dims> {
        let lookup = &|node: NodeId| {
            let own = &self.nodes[node].result;
            Type { shape: shape_of(node).into(), ..*own }
        };
        let result = self.nodes[id].operator.infer(&Types { dtype: self.dtype, lookup, sizes });
        let explain = |error: Error| {
            let operands = self.symbolic_operands(id);
            error.advising(format_args!("in the model, {operands}")).within(self.label(id))
        };
        let checked = result.and_then(|own| own.shape.check_size(own.dtype).map(|()| own));
        checked.map(|own| own.shape.usual()).map_err(explain)
    }
}
