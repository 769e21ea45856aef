//! Layers: each adds its parameters and nodes to a graph, under PyTorch's names and layouts.

use crate::base::{Dims, Result};
use crate::graph::{Graph, NodeId, NodeKind};
use crate::ops::elementwise::UnaryOp;

/// What layers with parameters have in common.
pub struct Layer<'a> {
    /// Without one, the number of the layer's first node serves.
    pub name: Option<&'a str>,
    pub input: NodeId,
    pub has_bias: bool,
}

impl Layer<'_> {
    pub fn dense(&self, graph: &mut Graph, units: usize, activation: UnaryOp) -> Result<NodeId> {
        let inputs = graph.shape(self.input)?.width();
        let gain = if activation == UnaryOp::Relu { 2f64.sqrt() } else { 1.0 };
        let operands =
            self.operands(graph, [units, inputs].into(), 0.0, gain / (inputs as f64).sqrt())?;
        let linear = graph.add(NodeKind::Linear, &operands)?;
        match activation {
            UnaryOp::Identity => Ok(linear),
            op => graph.add(NodeKind::Unary { op }, &[linear]),
        }
    }

    pub fn layer_norm(&self, graph: &mut Graph, eps: f64) -> Result<NodeId> {
        let operands = self.operands(graph, [graph.shape(self.input)?.width()].into(), 1.0, 0.0)?;
        graph.add(NodeKind::LayerNorm { eps }, &operands)
    }

    /// The input, a new weight, and perhaps a bias of zeros along the weight's first axis.
    fn operands(
        &self,
        graph: &mut Graph,
        shape: Dims,
        mean: f64,
        deviation: f64,
    ) -> Result<Vec<NodeId>> {
        let layer = self.name.map_or_else(|| graph.nodes().len().to_string(), str::to_owned);
        let weight =
            NodeKind::Parameter { name: format!("{layer}.weight"), shape, mean, deviation };
        let bias = NodeKind::Parameter {
            name: format!("{layer}.bias"),
            shape: [shape[0]].into(),
            mean: 0.0,
            deviation: 0.0,
        };
        let mut operands = vec![self.input, graph.add(weight, &[])?];
        if self.has_bias {
            operands.push(graph.add(bias, &[])?);
        }
        Ok(operands)
    }
}
