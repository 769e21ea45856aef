//! PyTorch's recurrent layers, and RetNet's block (Sun et al. 2023).

use super::Layer;
use super::layer::parameter;
use crate::base::{Result, ensure};
use crate::graph::ops::*;
use crate::graph::{Graph, NodeId};
use crate::ops::elementwise::UnaryOp;
use crate::ops::random::check_rate;
use crate::ops::recurrent::Cell;
use crate::ops::rope::{Pairing, Rotation};

pub struct Stack {
    pub cell: Cell,
    pub hidden: usize,
    pub layers: usize,
    pub bidirectional: bool,
    /// Between the layers.
    pub dropout: f64,
    pub lengths: Option<NodeId>,
}

const NORM: NormSettings = NormSettings::rms(1e-6);
const ROTATION: Rotation = Rotation {
    pairing: Pairing::Halves,
    theta: 10_000.0,
    channels: 0,
    stretch: 1.0,
    short_wavelength: 0.0,
    long_wavelength: 0.0,
    ramp: [0.0; 2],
};

impl Layer<'_> {
    pub fn recurrent(&self, graph: &mut Graph, stack: &Stack) -> Result<NodeId> {
        let (name, mut x) = (self.name(graph), self.input);
        check_rate(stack.dropout)?;
        for layer in 0..stack.layers {
            if layer > 0 && stack.dropout > 0.0 {
                x = graph.add(Dropout { x, rate: stack.dropout })?;
            }
            let forward = self.cells(graph, stack, x, (&name, layer, false))?;
            x = match stack.bidirectional {
                true => {
                    let backward = self.cells(graph, stack, x, (&name, layer, true))?;
                    graph.add(Concat { inputs: vec![forward, backward], axis: 2 })?
                }
                false => forward,
            };
        }
        Ok(x)
    }

    fn cells(
        &self,
        graph: &mut Graph,
        &Stack { cell, hidden, lengths, .. }: &Stack,
        x: NodeId,
        (name, layer, reverse): (&str, usize, bool),
    ) -> Result<NodeId> {
        let (rows, suffix) =
            (hidden.saturating_mul(cell.gates()), if reverse { "_reverse" } else { "" });
        let channels = graph.sequence_channels(x)?;
        // That of PyTorch's uniform distribution.
        let start = Start::Normal(0.0, 1.0 / (3.0 * hidden as f64).sqrt());
        let mut part = |part: &str, shape: &[usize]| {
            parameter(graph, format!("{name}.{part}_l{layer}{suffix}"), shape, start)
        };
        let (weight_ih, weight_hh) =
            (part("weight_ih", &[rows, channels])?, part("weight_hh", &[rows, hidden])?);
        let biases = match self.has_bias {
            true => Some([part("bias_ih", &[rows])?, part("bias_hh", &[rows])?]),
            false => None,
        };
        graph.add(Cells { initial: None, x, weight_ih, weight_hh, biases, lengths, cell, reverse })
    }

    /// With a decay for each head.
    pub fn retnet_block(&self, graph: &mut Graph, decays: Vec<f64>) -> Result<NodeId> {
        let (block, heads) = (self.name(graph), decays.len());
        let width = graph.sequence_channels(self.input)?;
        ensure!(
            width.is_multiple_of(2 * heads),
            Shape,
            "the input has {width} channels, expected an even number for each of {heads} heads"
        );
        let norm = |graph: &mut Graph, part: &str, x: NodeId| {
            Layer::named(&format!("{block}.{part}"), x, false).norm(graph, NORM)
        };
        let linear = |graph: &mut Graph, part: &str, x: NodeId, units: usize, gain: f64| {
            let deviation = gain / (graph.shape(x)?.width() as f64).sqrt();
            Layer::named(&format!("{block}.{part}"), x, false).linear(graph, units, deviation)
        };

        let x = norm(graph, "retention_norm", self.input)?;
        let q = linear(graph, "q_proj", x, width, 1.0)?;
        let q = graph.add(Rope { x: q, heads, rotation: ROTATION })?;
        // The scores' usual scale is in the weights, since a norm follows.
        let k = linear(graph, "k_proj", x, width, (heads as f64 / width as f64).sqrt())?;
        let k = graph.add(Rope { x: k, heads, rotation: ROTATION })?;
        let v = linear(graph, "v_proj", x, 2 * width, 1.0)?;
        let retained = graph.add(Retention { q, k, v, decays })?;
        let retained = norm(graph, "head_norm", retained)?;
        let retained = graph.add(Reshape::merge_heads(retained))?;
        let gate = linear(graph, "g_proj", x, 2 * width, 1.0)?;
        let x = graph.add(Swiglu { gate, up: retained })?;
        let x = linear(graph, "out_proj", x, width, 1.0)?;
        let stream = graph.add(Arithmetic::sum(self.input, x))?;

        let x = norm(graph, "mlp_norm", stream)?;
        let x = linear(graph, "up_proj", x, 2 * width, 1.0)?;
        let x = graph.add(Activation::new(x, UnaryOp::Gelu))?;
        let x = linear(graph, "down_proj", x, width, 1.0)?;
        graph.add(Arithmetic::sum(stream, x))
    }
}
