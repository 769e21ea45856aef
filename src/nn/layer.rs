use crate::base::{Context, Dims, Dtype, Result, ensure};
use crate::graph::ops::*;
use crate::graph::{Graph, NodeId};
use crate::ops::elementwise::UnaryOp;
use crate::ops::window::Window;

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
        let inputs = self.size_of(graph, -1)?;
        let linear = self.linear(graph, units, deviation_for(activation, inputs as f64))?;
        activate(graph, linear, activation)
    }

    pub fn linear(&self, graph: &mut Graph, units: usize, deviation: f64) -> Result<NodeId> {
        let shape = [units, self.size_of(graph, -1)?].into();
        let (weight, bias) =
            self.weight_and_bias(graph, shape, Start::Normal(0.0, deviation), units)?;
        graph.add(Linear { x: self.input, weight, bias })
    }

    /// `deviation` is that of the weight, given the inputs of one output.
    pub fn conv(
        &self,
        graph: &mut Graph,
        outputs: usize,
        (extent, groups): (Sliding, usize),
        deviation: impl FnOnce(f64) -> f64,
    ) -> Result<NodeId> {
        let channels = in_groups(self.size_of(graph, 1)?, "channels", groups)?;
        let shape: Dims = [outputs, channels].into_iter().chain(extent.kernel()?).collect();
        let start =
            Start::Normal(0.0, deviation(shape[1..].iter().map(|&size| size as f64).product()));
        let (weight, bias) = self.weight_and_bias(graph, shape, start, outputs)?;
        graph.add(Conv { x: self.input, weight, bias, extent, groups })
    }

    /// `deviation` is as for [`Self::conv`].
    pub fn conv_transposed(
        &self,
        graph: &mut Graph,
        outputs: usize,
        (window, output_padding, groups): (Window, [usize; 2], usize),
        deviation: impl FnOnce(f64) -> f64,
    ) -> Result<NodeId> {
        let (channels, kernel) = (self.size_of(graph, 1)?, Sliding::Plane(window).kernel()?);
        let shape: Dims =
            [channels, in_groups(outputs, "outputs", groups)?].into_iter().chain(kernel).collect();
        // With a stride, only some of the taps reach each output.
        let taps: f64 = window.iter().map(|own| own.kernel.div_ceil(own.stride) as f64).product();
        let start =
            Start::Normal(0.0, deviation(taps * in_groups(channels, "channels", groups)? as f64));
        let (weight, bias) = self.weight_and_bias(graph, shape, start, outputs)?;
        graph.add(ConvTransposed { x: self.input, weight, bias, window, output_padding, groups })
    }

    /// Its weight starts at `gain`.
    pub fn batch_norm(
        &self,
        graph: &mut Graph,
        eps: f64,
        momentum: f64,
        gain: f64,
    ) -> Result<NodeId> {
        let (name, (weight, bias)) = (self.name(graph), self.channel_vectors(graph, gain)?);
        let shape = graph.shape(weight)?;
        let mut statistic = |part: &str, start: f64| {
            parameter(graph, format!("{name}.{part}"), &shape, Start::Statistic(start))
        };
        let (running_mean, running_variance) =
            (statistic("running_mean", 0.0)?, statistic("running_var", 1.0)?);
        let over = Over::Batch { running_mean, running_variance, momentum };
        graph.add(ChannelNorm { x: self.input, weight, bias, eps, over })
    }

    pub fn group_norm(&self, graph: &mut Graph, groups: usize, eps: f64) -> Result<NodeId> {
        let (weight, bias) = self.channel_vectors(graph, 1.0)?;
        graph.add(ChannelNorm { x: self.input, weight, bias, eps, over: Over::Groups(groups) })
    }

    fn channel_vectors(&self, graph: &mut Graph, gain: f64) -> Result<(NodeId, NodeId)> {
        let (layer, channels) = (Self { has_bias: true, ..*self }, self.size_of(graph, 1)?);
        let (weight, bias) =
            layer.weight_and_bias(graph, [channels].into(), Start::Normal(gain, 0.0), channels)?;
        Ok((weight, bias.expect("the layer has a bias")))
    }

    pub fn norm(&self, graph: &mut Graph, settings: NormSettings) -> Result<NodeId> {
        let channels = self.size_of(graph, settings.axis)?;
        let (weight, bias) =
            self.weight_and_bias(graph, [channels].into(), Start::Normal(1.0, 0.0), channels)?;
        graph.add(Norm { x: self.input, weight, bias, settings })
    }

    /// A table of (tokens, channels) and, under its own name, perhaps one of positions.
    pub fn embedding(
        &self,
        graph: &mut Graph,
        shape: [usize; 2],
        positions: Option<&str>,
    ) -> Result<NodeId> {
        const DEVIATION: f64 = 0.02;
        let table = self.table(graph, shape, DEVIATION)?;
        let positions = positions.map(|name| {
            let length = self.size_of(graph, -1)?;
            Layer::named(name, self.input, false).table(graph, [length, shape[1]], DEVIATION)
        });
        let positions = positions.transpose()?;
        graph.add(Embedding { tokens: self.input, table, positions, padding: None })
    }

    /// Adds only a table of (rows, channels).
    pub fn table(&self, graph: &mut Graph, shape: [usize; 2], deviation: f64) -> Result<NodeId> {
        let name = format!("{}.weight", self.name(graph));
        parameter(graph, name, &shape, Start::Normal(0.0, deviation))
    }

    /// The size of an axis of the input, on which the parameters depend.
    fn size_of(&self, graph: &Graph, axis: i32) -> Result<usize> {
        graph.node(self.input)?;
        graph.size_of(self.input, axis).within(format_args!("the layer {:?}", self.name(graph)))
    }

    pub fn name(&self, graph: &Graph) -> String {
        self.name.map_or_else(|| graph.nodes().len().to_string(), str::to_owned)
    }

    /// A new weight, and perhaps a bias of so many zeros.
    pub(super) fn weight_and_bias(
        &self,
        graph: &mut Graph,
        shape: Dims,
        start: Start,
        outputs: usize,
    ) -> Result<(NodeId, Option<NodeId>)> {
        let layer = self.name(graph);
        let weight = parameter(graph, format!("{layer}.weight"), &shape, start)?;
        let bias =
            || parameter(graph, format!("{layer}.bias"), &[outputs], Start::Normal(0.0, 0.0));
        Ok((weight, self.has_bias.then(bias).transpose()?))
    }
}

/// How many each group gets.
fn in_groups(count: usize, what: &str, groups: usize) -> Result<usize> {
    ensure!(
        groups > 0 && count.is_multiple_of(groups),
        Shape,
        "groups is {}, which does not divide the {count} {what}",
        groups as isize
    );
    Ok(count / groups)
}

pub fn parameter(graph: &mut Graph, name: String, shape: &[usize], start: Start) -> Result<NodeId> {
    graph.add(Weight { name, shape: Dims::new(shape)?, start })
}

/// Keeps the variance from layer to layer (He et al. 2015).
pub fn deviation_for(activation: UnaryOp, inputs: f64) -> f64 {
    let is_rectifier = matches!(activation, UnaryOp::Relu | UnaryOp::LeakyRelu);
    (if is_rectifier { 2f64.sqrt() } else { 1.0 }) / inputs.sqrt()
}

pub fn activate(graph: &mut Graph, x: NodeId, op: UnaryOp) -> Result<NodeId> {
    if op == UnaryOp::Identity { Ok(x) } else { graph.add(Activation::new(x, op)) }
}

pub(super) fn number(graph: &mut Graph, number: f64) -> Result<NodeId> {
    graph.add(Constant {
        dtype: Dtype::F64,
        shape: Dims::SCALAR,
        bytes: number.to_ne_bytes().into(),
    })
}
