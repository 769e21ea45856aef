//! What explanations read from a graph's structure: which axes hold channels, where tokens become
//! floats, and which layers belong to attention.

use crate::base::Dtype;
use crate::graph::operator::{Axis, Role};
use crate::graph::ops::{Convert, Embedding, Gather, Matmul, Reshape, Softmax};
use crate::graph::{Graph, NodeId};

impl Graph {
    pub(super) fn role(&self, node: NodeId) -> Role {
        self.nodes[node].operator.role()
    }

    fn rank(&self, node: NodeId) -> usize {
        self.nodes[node].result.shape.len()
    }

    /// For each node, whether its elements depend on those of an input.
    pub(super) fn varying(&self) -> Vec<bool> {
        let mut varies = vec![false; self.nodes.len()];
        self.inputs.iter().for_each(|&input| varies[input] = true);
        for (id, node) in self.nodes.iter().enumerate() {
            varies[id] |= self.number(id).is_none() && node.inputs.iter().any(|&own| varies[own]);
        }
        varies
    }

    /// The axis of a node that holds its channels. The layers before the node decide that, or else
    /// those after it. Without any such layer, images have their channels first and all else last.
    pub fn channel_axis(&self, node: NodeId) -> usize {
        let own_axis = |id: NodeId| match self.role(id) {
            _ if self.nodes[id].result.channels_first => Some(1),
            Role::Dense | Role::Attention => Some(self.rank(id) - 1),
            _ => None,
        };
        let mapped = |id: NodeId, operand, axis| match self
            .with_types(|types| self.nodes[id].operator.map_axis(types, operand, axis))
        {
            Axis::Kept(axis) => Some(axis),
            _ => None,
        };
        let mut axes = vec![None; self.nodes.len()];
        for id in 0..=node {
            let mut operands = self.nodes[id].operator.operands().into_iter();
            axes[id] =
                own_axis(id).or_else(|| operands.find_map(|own| mapped(id, own, axes[own.node]?)));
        }
        let readers = if axes[node].is_none() { node + 1..self.nodes.len() } else { 0..0 };
        for id in readers.rev() {
            for operand in self.nodes[id].operator.operands() {
                let mut all = 0..self.rank(operand.node);
                let found = match self.role(id) {
                    Role::Convolution => all.nth(1),
                    Role::Dense => all.last(),
                    _ => axes[id]
                        .and_then(|to| all.find(|&axis| mapped(id, operand, axis) == Some(to))),
                };
                axes[operand.node] = found.or(axes[operand.node]);
            }
        }
        let usual = if self.rank(node) >= 4 { 1 } else { self.rank(node).saturating_sub(1) };
        axes[node].filter(|&axis| axis > 0).unwrap_or(usual)
    }

    /// The same where a position's channels belong together: not in rows of numbers or of tokens.
    pub fn channels_of_parts(&self, node: NodeId) -> Option<usize> {
        let is_data = self.holds_floats(node) || self.holds_bytes(node);
        (is_data && self.rank(node) > 2).then(|| self.channel_axis(node))
    }

    /// The nodes that turn an input of integers into floats: its embeddings, or the conversion of
    /// its bytes. An explanation changes those where it cannot change the input.
    pub fn lookups_of(&self, input: NodeId) -> Vec<NodeId> {
        let varies = self.varying();
        let integers_of = |id: NodeId| {
            let node = &self.nodes[id];
            if let Some(embedding) = node.operator_as::<Embedding>() {
                Some(embedding.tokens)
            } else if let Some(&Gather { x, indices, axis: 0 }) = node.operator_as() {
                Some(indices).filter(|_| !varies[x])
            } else {
                node.operator_as::<Convert>().map(|own| own.x).filter(|&x| self.holds_bytes(x))
            }
        };
        let is_lookup = |&id: &NodeId| {
            self.holds_floats(id) && integers_of(id).is_some_and(|own| self.original(own) == input)
        };
        (input..self.nodes.len()).filter(is_lookup).collect()
    }

    /// The position of the input of (batch, length) whose zeros mark padding. A mask of floats does not
    /// count, because it may be added to the attention's scores, and then its zeros mark the tokens.
    pub fn padding_mask(&self) -> Option<usize> {
        let fits = |node| !self.holds_floats(node) && self.rank(node) == 2;
        self.attention_mask().filter(|&input| fits(self.inputs[input]))
    }

    pub fn holds_bytes(&self, node: NodeId) -> bool {
        self.nodes[node].result.dtype == Dtype::U8
    }

    /// The node of which one of integers is a mere copy.
    fn original(&self, mut id: NodeId) -> NodeId {
        loop {
            let node = &self.nodes[id];
            let Some(&source) = node.inputs.first() else { return id };
            let is_copy = node.operator_as::<Convert>().is_some()
                || node.operator_as::<Reshape>().is_some()
                || self.role(id) == Role::Identity;
            let (own, other) = (&node.result.shape, &self.nodes[source].result.shape);
            let has_its_shape =
                own.len() == other.len() && own.iter().zip(other.iter()).all(|(a, b)| a.equals(b));
            if !is_copy || !has_its_shape || self.holds_floats(source) {
                return id;
            }
            id = source;
        }
    }

    /// If the node is attention, fused or spelled out as a softmax times values: the node of its values.
    pub(super) fn attended(&self, id: NodeId, varies: &[bool]) -> Option<NodeId> {
        let node = &self.nodes[id];
        if self.role(id) == Role::Attention {
            return node.inputs.iter().copied().rfind(|&own| self.holds_floats(own));
        }
        let &Matmul { a, b, .. } = node.operator_as()?;
        (self.nodes[a].operator_as::<Softmax>().is_some() && varies[b]).then_some(b)
    }

    /// Goes back from a node to the nearest layer that has weights, attends, or joins two values.
    pub(super) fn source(&self, mut id: NodeId, varies: &[bool]) -> NodeId {
        while matches!(self.role(id), Role::Other | Role::Identity) {
            let mut operands =
                self.nodes[id].inputs.iter().filter(|&&own| varies[own] && self.holds_floats(own));
            match (operands.next(), operands.next()) {
                (Some(&only), None) => id = only,
                _ => break,
            }
        }
        id
    }

    /// For each node, whether it is a layer that the gamma rule would harm: a projection into attention
    /// or out of it, or a classifier's layer on features that have been pooled into one vector. With
    /// gamma in the classifier, a map is nearly the same for every class (Sixt et al. 2020).
    pub(super) fn without_gamma(&self, output: NodeId) -> Vec<bool> {
        let is_on_vector = |id: NodeId| match self.role(id) {
            Role::Dense => Some(self.rank(id) == 2),
            Role::Convolution => {
                let input = &self.nodes[self.nodes[id].inputs[0]].result.shape;
                Some(input[2..].iter().all(|dim| dim.is(1)))
            }
            _ => None,
        };
        let has_positions = (0..=output).any(|id| is_on_vector(id) == Some(false));
        let mut is_exempt: Vec<_> = (0..self.nodes.len())
            .map(|id| has_positions && is_on_vector(id) == Some(true))
            .collect();
        let varies = self.varying();
        for (id, node) in self.nodes.iter().enumerate() {
            if !matches!(self.role(id), Role::Dense | Role::Attention) {
                continue;
            }
            for source in node.inputs.iter().map(|&own| self.source(own, &varies)) {
                match (self.role(source), self.role(id)) {
                    (Role::Dense, Role::Attention) => is_exempt[source] = true,
                    (Role::Attention, Role::Dense) => is_exempt[id] = true,
                    _ => {}
                }
            }
        }
        is_exempt
    }

    /// The layer at which Grad-CAM looks by default: the last images that a layer with weights still
    /// reads, or the sequence that the last attention reads, whichever comes later.
    pub fn last_feature_map(&self, output: NodeId) -> Option<NodeId> {
        let (varies, is_needed) = (self.varying(), self.needed_for([output]));
        let latest = |test: &dyn Fn(NodeId) -> bool| {
            (0..=output).rev().find(|&id| is_needed[id] && varies[id] && test(id))
        };
        let head = latest(&|id| matches!(self.role(id), Role::Dense | Role::Convolution))?;
        let is_below_head = self.needed_for(self.nodes[head].inputs.iter().copied());
        let is_map = |id: NodeId| {
            let own = &self.nodes[id].result;
            own.channels_first
                && own.shape.len() > 2
                && self.holds_floats(id)
                && !own.shape[2..].iter().all(|dim| dim.is(1))
        };
        let batch = self.nodes[self.inputs[0]].result.shape.first();
        let has_samples = |&id: &NodeId| {
            self.rank(id) > 2
                && batch.is_some_and(|own| own.equals(&self.nodes[id].result.shape[0]))
        };
        let attended = latest(&|id| self.attended(id, &varies).is_some()).and_then(|attention| {
            let projection = self.source(self.attended(attention, &varies)?, &varies);
            let read =
                (self.role(projection) == Role::Dense).then(|| self.nodes[projection].inputs[0])?;
            // A model may have moved the batch elsewhere, or cut the images into windows.
            let mut earlier =
                std::iter::successors(Some(read), |&id| self.nodes[id].inputs.first().copied());
            earlier.find(has_samples).or(Some(read))
        });
        let images = latest(&|id| is_below_head[id] && is_map(id) && !self.inputs.contains(&id));
        images.max(attended).or_else(|| latest(&is_map))
    }
}
