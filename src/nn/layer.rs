use crate::base::{Dims, Result, ensure};
use crate::graph::{Graph, NodeId, NodeKind, Ramp};
use crate::ops::elementwise::UnaryOp;
use crate::ops::window::{Window, slid_shape};

/// What layers with parameters have in common.
pub struct Layer<'a> {
    /// Without one, the number of the layer's first node serves.
    pub name: Option<&'a str>,
    pub input: NodeId,
    pub has_bias: bool,
}

impl<'a> Layer<'a> {
    pub fn named(name: &'a str, input: NodeId, has_bias: bool) -> Self {
        Self { name: Some(name), input, has_bias }
    }

    pub fn dense(&self, graph: &mut Graph, units: usize, activation: UnaryOp) -> Result<NodeId> {
        let inputs = graph.shape(self.input)?.width();
        let linear = self.linear(graph, units, deviation_for(activation, inputs as f64))?;
        activate(graph, linear, activation)
    }

    /// `deviation` is that of the weight, given the inputs of one output.
    pub fn conv(
        &self,
        graph: &mut Graph,
        outputs: usize,
        (window, groups): (Window, usize),
        deviation: impl FnOnce(f64) -> f64,
    ) -> Result<NodeId> {
        let shape = graph.shape(self.input)?;
        slid_shape("the input", &shape, &window, false)?;
        ensure!(
            groups > 0 && shape[1].is_multiple_of(groups),
            Shape,
            "groups is {}, which does not divide the {} channels",
            groups as isize,
            shape[1]
        );
        let weight = [outputs, shape[1] / groups, window[0].kernel, window[1].kernel];
        let inputs = weight[1..].iter().map(|&size| size as f64).product();
        let operands = self.operands(graph, weight.into(), 0.0, deviation(inputs))?;
        graph.add(NodeKind::Conv { window, groups }, &operands)
    }

    /// `kind` is batch or group norm, whose weight starts at `gain`. The layer has a bias.
    pub fn channel_norm(&self, graph: &mut Graph, kind: NodeKind, gain: f64) -> Result<NodeId> {
        let (name, channels) =
            (self.name(graph), graph.shape(self.input)?.get(1).copied().unwrap_or(1));
        let mut operands = self.operands(graph, [channels].into(), gain, 0.0)?;
        for (part, start) in [("running_mean", 0.0), ("running_var", 1.0)]
            .into_iter()
            .filter(|_| kind.takes_statistic(3))
        {
            operands.push(graph.add(
                NodeKind::Statistic { name: format!("{name}.{part}"), channels, start },
                &[],
            )?);
        }
        graph.add(kind, &operands)
    }

    pub fn linear(&self, graph: &mut Graph, units: usize, deviation: f64) -> Result<NodeId> {
        let operands =
            self.operands(graph, [units, graph.shape(self.input)?.width()].into(), 0.0, deviation)?;
        graph.add(NodeKind::Linear, &operands)
    }

    /// `kind` is one of the norms.
    pub fn norm(&self, graph: &mut Graph, kind: NodeKind) -> Result<NodeId> {
        let operands = self.operands(graph, [graph.shape(self.input)?.width()].into(), 1.0, 0.0)?;
        graph.add(kind, &operands)
    }

    /// A table of (tokens, channels) and, under its own name, perhaps one of positions.
    pub fn embedding(
        &self,
        graph: &mut Graph,
        shape: [usize; 2],
        positions: Option<&str>,
    ) -> Result<NodeId> {
        const DEVIATION: f64 = 0.02;
        let length = graph.shape(self.input)?.width();
        let mut inputs = vec![self.input, self.table(graph, shape, DEVIATION)?];
        if let Some(name) = positions {
            let layer = Layer::named(name, self.input, false);
            inputs.push(layer.table(graph, [length, shape[1]], DEVIATION)?);
        }
        graph.add(NodeKind::Embedding { padding: None }, &inputs)
    }

    /// Adds only a table of (rows, channels).
    pub fn table(&self, graph: &mut Graph, shape: [usize; 2], deviation: f64) -> Result<NodeId> {
        let name = format!("{}.weight", self.name(graph));
        parameter(graph, name, &shape, Start::Normal(0.0, deviation))
    }

    pub fn name(&self, graph: &Graph) -> String {
        self.name.map_or_else(|| graph.nodes().len().to_string(), str::to_owned)
    }

    /// The input, a new weight, and perhaps a bias of zeros along the weight's first axis.
    pub(super) fn operands(
        &self,
        graph: &mut Graph,
        shape: Dims,
        mean: f64,
        deviation: f64,
    ) -> Result<Vec<NodeId>> {
        let layer = self.name(graph);
        let weight =
            parameter(graph, format!("{layer}.weight"), &shape, Start::Normal(mean, deviation))?;
        let mut operands = vec![self.input, weight];
        if self.has_bias {
            operands.push(parameter(
                graph,
                format!("{layer}.bias"),
                &shape[..1],
                Start::Normal(0.0, 0.0),
            )?);
        }
        Ok(operands)
    }
}

/// A parameter's first values.
#[derive(Clone, Copy)]
pub enum Start {
    /// The mean and the deviation.
    Normal(f64, f64),
    Ramp(Ramp),
}

pub fn parameter(graph: &mut Graph, name: String, shape: &[usize], start: Start) -> Result<NodeId> {
    let (mean, deviation, ramp) = match start {
        Start::Normal(mean, deviation) => (mean, deviation, None),
        Start::Ramp(ramp) => (0.0, 0.0, Some(ramp)),
    };
    graph.add(NodeKind::Parameter { name, shape: Dims::new(shape)?, mean, deviation, ramp }, &[])
}

/// Keeps the variance from layer to layer (He et al. 2015).
pub fn deviation_for(activation: UnaryOp, inputs: f64) -> f64 {
    (if activation == UnaryOp::Relu { 2f64.sqrt() } else { 1.0 }) / inputs.sqrt()
}

pub fn activate(graph: &mut Graph, x: NodeId, op: UnaryOp) -> Result<NodeId> {
    if op == UnaryOp::Identity { Ok(x) } else { graph.add(NodeKind::Unary { op }, &[x]) }
}
