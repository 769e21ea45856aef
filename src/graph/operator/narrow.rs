//! Finds the layers that need to compute only one position of a sequence.

use super::{Axis, Role};
use crate::graph::policy::{Focus, Policy};
use crate::graph::signature::{Pass, Signature};
use crate::graph::{Graph, NodeId};

/// Where a pass reads one position of a dense output layer, the layers that lead to it without mixing
/// positions leave out the others. In a transformer those are the head and the last block's MLP.
#[derive(Default)]
pub struct Narrowing {
    position: i64,
    /// Of each node up to the output.
    narrowed: Vec<bool>,
}

impl Narrowing {
    pub fn new(graph: &Graph, signature: &Signature, is_needed: &[bool]) -> Self {
        let head = graph.first_output();
        let (position, sites, only_head) = match &signature.policy {
            // A composite's rules may have bounds for every position.
            Some(policy @ Policy { focus: Focus::Position(position), .. })
                if policy.output == head =>
            {
                let whole = policy.watched().chain(policy.perturbed.iter().copied());
                (*position, whole.collect(), policy.method.is_composite())
            }
            None if signature.pass == Pass::Decode => (-1, Vec::new(), false),
            _ => return Self::default(),
        };
        if graph.nodes[head].operator.role() != Role::Dense {
            return Self::default();
        }

        // `None` until a reader is met; then whether all readers so far read only the position.
        let mut wanted = vec![None; graph.nodes.len()];
        wanted[head] = Some(true);
        let mut narrowed = vec![false; head + 1];
        for id in (0..graph.nodes.len()).rev().filter(|&id| is_needed[id]) {
            let may_narrow =
                wanted[id] == Some(true) && (id == head || !only_head) && !sites.contains(&id);
            let sequences = may_narrow.then(|| sequences_of(graph, id)).flatten();
            for input in &graph.nodes[id].inputs {
                let is_cut = sequences.as_ref().is_some_and(|own| own.contains(input));
                wanted[*input] = Some(is_cut && wanted[*input] != Some(false));
            }
            if sequences.is_some() {
                narrowed[id] = true;
            }
        }
        Self { position, narrowed }
    }

    fn is_narrowed(&self, node: NodeId) -> bool {
        self.narrowed.get(node) == Some(&true)
    }

    /// Whether the node is the output, and computes only the position.
    pub fn ends_at(&self, node: NodeId) -> bool {
        node + 1 == self.narrowed.len() && self.is_narrowed(node)
    }

    /// The operands from which a node must take the position, because they have all.
    pub fn operands_of(&self, graph: &Graph, node: NodeId) -> Vec<(NodeId, i64)> {
        let sequences = self.is_narrowed(node).then(|| sequences_of(graph, node)).flatten();
        let whole = sequences.into_iter().flatten().filter(|&operand| !self.is_narrowed(operand));
        whole.map(|operand| (operand, self.position)).collect()
    }
}

/// If the node maps sequences to a sequence, each position alone: the operands that are those sequences.
fn sequences_of(graph: &Graph, id: NodeId) -> Option<Vec<NodeId>> {
    let node = Some(&graph.nodes[id]).filter(|node| node.result.shape.len() == 3)?;
    let (mut sequences, mut others) = (Vec::new(), Vec::new());
    for operand in node.operator.operands() {
        let shape = &graph.nodes[operand.node].result.shape;
        let maps = |axis| graph.with_types(|types| node.operator.map_axis(types, operand, axis));
        let is_repeated = |axis: usize| shape[axis].is(1) && !node.result.shape[1].is(1);
        match (0..shape.len()).find(|&axis| maps(axis) == Axis::Kept(1) && !is_repeated(axis)) {
            Some(1) if shape.len() == 3 && shape[1].equals(&node.result.shape[1]) => {
                sequences.push(operand.node);
            }
            Some(_) => return None,
            None => others.push(operand.node),
        }
    }
    let is_needed_whole = sequences.iter().any(|node| others.contains(node));
    sequences.sort_unstable();
    sequences.dedup();
    Some(sequences).filter(|own| !own.is_empty() && !is_needed_whole)
}
