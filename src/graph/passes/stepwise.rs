//! Whether a model gives the same for a sequence in pieces as for the whole. It follows the inputs'
//! axis of time through the graph.

use crate::base::{Result, ensure, error};
use crate::graph::operator::Axis;
use crate::graph::ops::Input;
use crate::graph::types::Types;
use crate::graph::{Graph, NodeId};

/// How a value depends on the sequence that is being fed.
#[derive(Clone, Copy, PartialEq)]
enum Time {
    Not,
    /// Its positions lie along that axis.
    Along(usize),
    /// It is of the last position so far.
    Last,
}

impl Graph {
    /// Returns the axis of the first output along which the positions lie, if it has one.
    pub fn require_stepwise(&self) -> Result<Option<usize>> {
        if let Some(known) = self.stepwise.get() {
            return Ok(known);
        }
        let is_needed = self.needed_for(self.outputs());
        let mut times = vec![Time::Not; self.nodes.len()];
        for id in (0..self.nodes.len()).filter(|&id| is_needed[id]) {
            times[id] = self.with_types(|types| self.time_of(id, types, &times))?;
        }
        let axis =
            if let Time::Along(axis) = times[self.first_output()] { Some(axis) } else { None };
        self.stepwise.set(Some(axis));
        Ok(axis)
    }

    fn time_of(&self, id: NodeId, types: &Types, times: &[Time]) -> Result<Time> {
        let (node, label) = (&self.nodes[id], self.label(id));
        if let Some(input) = node.operator_as::<Input>() {
            return Ok(if input.is_sequence() { Time::Along(1) } else { Time::Not });
        }
        let mixes = || {
            error!(
                Unsupported,
                "{label} is a custom op, is masked, or is not causal, so it cannot process a \
                 sequence incrementally"
            )
        };
        let (mut result, mut whole_axes) = (Time::Not, Vec::new());
        for operand in node.operator.operands() {
            let mut own = times[operand.node];
            for (axis, dim) in self.nodes[operand.node].result.shape.iter().enumerate() {
                let is_time = times[operand.node] == Time::Along(axis);
                match (node.operator.map_axis(types, operand, axis), is_time) {
                    (Axis::Kept(kept), true) => own = Time::Along(kept),
                    (Axis::Last, true) => own = Time::Last,
                    (Axis::Mixed, true) => return Err(mixes()),
                    (Axis::Causal, false) => whole_axes.push(None),
                    (Axis::Kept(kept), false) if !dim.is(1) => whole_axes.push(Some(kept)),
                    _ => {}
                }
            }
            match (result, own) {
                (_, Time::Not) => {}
                (Time::Not, _) => result = own,
                _ if result != own => return Err(mixes()),
                _ => {}
            }
        }
        ensure!(
            whole_axes.iter().all(|axis| axis.is_some_and(|axis| result != Time::Along(axis))),
            Unsupported,
            "{label} runs along an input of fixed shape, which cannot be fed incrementally"
        );
        Ok(result)
    }
}
