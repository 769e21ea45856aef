//! A model's static graph, and the plans that it is compiled into: lower the nodes, append the
//! reverse walk, prune, fuse, place the values in an arena, and emit checked ops.

mod action;
mod arena;
mod bindings;
mod custom;
mod emit;
mod explain;
mod fuzzy;
mod lower;
mod milestones;
mod narrow;
mod node;
mod optimize;
mod pitch;
mod precision;
mod program;
mod ramp;
mod recurrent;
mod reverse;
mod runner;
mod scan;
mod shapes;
mod signature;
mod working;

use std::collections::{BTreeMap, HashMap};
use std::fmt::{self, Display};
use std::ops::Range;
use std::sync::Arc;

pub use bindings::{Cache, LossScale, Storage};
pub use explain::{Method, Policy};
pub use fuzzy::Fuzzy;
pub use milestones::Milestone;
pub use node::{Heads, Node, NodeId, NodeKind};
pub use precision::Precision;
pub use ramp::{Curve, Ramp};
pub use recurrent::Recurrence;
pub use runner::{Runner, Watcher};
pub use scan::{Scan, sequence_channels};
pub use signature::{Batch, Loss, Pass, Phase};
pub use working::WorkingCopy;

use crate::base::{Context, Dims, Dtype, Result, ensure, error, expect_room};
use crate::device::DeviceKind;
use crate::device::registry::{self, CustomOp};
use crate::memory::View;
use crate::ops::elementwise::UnaryOp;

pub const MAX_NODES: usize = 1 << 16;
/// The most inputs, and the most outputs, of a model.
pub const MAX_PORTS: usize = 64;

/// A named part of the flat vector.
#[derive(Clone)]
pub struct Parameter {
    pub name: String,
    pub node: NodeId,
    pub shape: Dims,
    pub range: Range<usize>,
    pub frozen: bool,
    /// It is then always frozen.
    pub is_statistic: bool,
}

impl Parameter {
    /// Its part of the parameters, or of their gradient.
    pub fn of(&self, flat: &View) -> View {
        flat.slice(self.range.clone()).reshaped(self.shape)
    }
}

/// Nodes only refer to earlier ones, so their order is an order of evaluation.
#[derive(Clone)]
pub struct Graph {
    dtype: Dtype,
    precision: Precision,
    device_kind: DeviceKind,
    nodes: Vec<Node>,
    /// With a batch of one.
    shapes: Vec<Dims>,
    custom_ops: HashMap<NodeId, Arc<dyn CustomOp>>,
    inputs: Vec<NodeId>,
    /// Empty until chosen; the last node serves then.
    outputs: Vec<NodeId>,
    parameters: Vec<Parameter>,
    /// Sorted, so that the parameters of a layer are neighbours.
    parameter_names: BTreeMap<String, usize>,
}

impl Graph {
    pub fn new(dtype: Dtype, device_kind: DeviceKind) -> Result<Self> {
        ensure!(
            dtype.is_float(),
            Dtype,
            "the model's dtype is {dtype}, expected a floating-point dtype"
        );
        Ok(Self {
            dtype,
            precision: Precision::Full,
            device_kind,
            nodes: Vec::new(),
            shapes: Vec::new(),
            custom_ops: HashMap::new(),
            inputs: Vec::new(),
            outputs: Vec::new(),
            parameters: Vec::new(),
            parameter_names: BTreeMap::new(),
        })
    }

    /// Checks every node as its builder did, so a file cannot hold a graph that a program could not build.
    pub fn from_nodes(
        dtype: Dtype,
        device_kind: DeviceKind,
        nodes: &[Node],
        outputs: &[NodeId],
    ) -> Result<Self> {
        let mut graph = Self::new(dtype, device_kind)?;
        for (id, node) in nodes.iter().enumerate() {
            graph.add(node.kind.clone(), &node.inputs).within(format_args!("node {id}"))?;
        }
        graph.set_outputs(outputs)?;
        Ok(graph)
    }

    /// The same graph, with its custom ops looked up again if the kind of device differs.
    pub fn for_device(&self, kind: DeviceKind) -> Result<Self> {
        if kind == self.device_kind {
            return Ok(self.clone());
        }
        let graph = Self::from_nodes(self.dtype, kind, &self.nodes, &self.outputs())?;
        Ok(Self { parameters: self.parameters.clone(), precision: self.precision, ..graph })
    }

    pub fn add(&mut self, kind: NodeKind, inputs: &[NodeId]) -> Result<NodeId> {
        let id = self.nodes.len();
        ensure!(id < MAX_NODES, Unsupported, "a model has at most {MAX_NODES} nodes");
        // This is where the lists double.
        if id.is_power_of_two() {
            expect_room(2 * self.bytes())?;
        }
        let input_shapes =
            inputs.iter().map(|&input| self.shape(input)).collect::<Result<Vec<_>>>()?;
        for (index, &input) in inputs.iter().enumerate() {
            let [found, expected] = [self.is_tokens(input), kind.takes_tokens(index, inputs.len())]
                .map(|tokens| if tokens { "tokens" } else { "floats" });
            ensure!(found == expected, Dtype, "node {input} holds {found}, expected {expected}");
            let is_statistic = matches!(self.nodes[input].kind, NodeKind::Statistic { .. });
            ensure!(
                is_statistic == kind.takes_statistic(index),
                Argument,
                "node {input} does not fit: running statistics are for batch norm alone"
            );
        }
        let custom = match &kind {
            NodeKind::Custom { op } => Some(registry::find(op, self.device_kind, self.dtype)?),
            _ => None,
        };
        let shape = kind.output_shape(self.dtype, 1, &input_shapes, custom.as_deref())?;
        match &kind {
            NodeKind::Input { .. }
            | NodeKind::Images { .. }
            | NodeKind::Sequences { .. }
            | NodeKind::Lengths
            | NodeKind::Tokens { .. } => {
                ensure!(
                    self.inputs.len() < MAX_PORTS,
                    Unsupported,
                    "a model has at most {MAX_PORTS} inputs"
                );
                self.inputs.push(id);
            }
            NodeKind::Parameter { name, .. } => self.add_parameter(name, id, shape, false)?,
            NodeKind::Statistic { name, .. } => self.add_parameter(name, id, shape, true)?,
            _ => self.custom_ops.extend(custom.map(|op| (id, op))),
        }
        self.nodes.push(Node { kind, inputs: inputs.to_vec() });
        self.shapes.push(shape);
        Ok(id)
    }

    fn add_parameter(
        &mut self,
        name: &str,
        node: NodeId,
        shape: Dims,
        is_statistic: bool,
    ) -> Result {
        // A checkpoint keeps its other entries under such names.
        let is_free = (1..=255).contains(&name.len())
            && !name.contains(['/', '\0'])
            && name != "__metadata__";
        ensure!(is_free, Argument, "the name is {name:?}, expected 1 to 255 bytes without a slash");
        ensure!(
            !self.parameter_names.contains_key(name),
            Argument,
            "a parameter is already named {name:?}"
        );
        let start = self.parameter_count();
        Dims::from([start + shape.count()])
            .bytes(self.dtype.computed().size())
            .within("the parameters")?;
        self.parameter_names.insert(name.to_owned(), self.parameters.len());
        self.parameters.push(Parameter {
            name: name.to_owned(),
            node,
            shape,
            range: start..start + shape.count(),
            frozen: is_statistic,
            is_statistic,
        });
        Ok(())
    }

    /// Adds a layer's nodes, or none of them if it fails.
    pub fn add_layer(&mut self, build: impl FnOnce(&mut Self) -> Result<NodeId>) -> Result<NodeId> {
        let len = self.nodes.len();
        build(self).inspect_err(|_| {
            self.nodes.truncate(len);
            self.shapes.truncate(len);
            self.custom_ops.retain(|&node, _| node < len);
            self.inputs.retain(|&node| node < len);
            self.parameters.retain(|parameter| parameter.node < len);
            self.parameter_names.retain(|_, &mut index| index < self.parameters.len());
        })
    }

    pub fn set_outputs(&mut self, outputs: &[NodeId]) -> Result {
        ensure!(
            (1..=MAX_PORTS).contains(&outputs.len()),
            Argument,
            "there are {} outputs, expected 1 to {MAX_PORTS}",
            outputs.len()
        );
        outputs.iter().try_for_each(|&output| self.shape(output).map(drop))?;
        self.outputs = outputs.to_vec();
        Ok(())
    }

    pub fn require_input(&self) -> Result {
        ensure!(!self.inputs.is_empty(), State, "the model has no input yet");
        Ok(())
    }

    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    pub fn precision(&self) -> Precision {
        self.precision
    }

    pub fn set_precision(&mut self, precision: Precision) -> Result {
        precision.check(self.dtype).map(|()| self.precision = precision)
    }

    /// The dtype of the values between the layers.
    pub fn activations(&self) -> Dtype {
        self.precision.half().unwrap_or(self.dtype)
    }

    /// Whether it is an input of integers.
    pub fn is_tokens(&self, node: NodeId) -> bool {
        matches!(self.nodes[node].kind, NodeKind::Tokens { .. } | NodeKind::Lengths)
    }

    /// Whether its value is of (batch, channels, height, width).
    fn is_images(&self, node: NodeId) -> bool {
        let mut is_images = Vec::with_capacity(node + 1);
        for (Node { kind, inputs }, shape) in self.nodes.iter().zip(&self.shapes).take(node + 1) {
            let has_channels = match kind {
                NodeKind::Images { .. }
                | NodeKind::Conv { .. }
                | NodeKind::Pool(_)
                | NodeKind::BatchNorm { .. }
                | NodeKind::GroupNorm { .. } => true,
                // Its outputs lie along the last axis.
                NodeKind::Linear => false,
                _ => inputs.iter().any(|&input| is_images[input]),
            };
            is_images.push(has_channels && shape.len() == 4);
        }
        is_images[node]
    }

    /// The number of elements that a training pass may measure for the running statistics.
    pub fn statistic_count(&self) -> usize {
        let inputs = self.nodes.iter().flat_map(|node| &node.inputs);
        let count = |&input: &NodeId| match self.nodes[input].kind {
            NodeKind::Statistic { channels, .. } => channels,
            _ => 0,
        };
        inputs.map(count).sum()
    }

    pub fn require_trainable(&self) -> Result {
        ensure!(!self.parameters.is_empty(), State, "the model has no parameters to train");
        ensure!(
            self.parameters.iter().any(|parameter| !parameter.frozen),
            State,
            "all of the model's parameters are frozen, so training would change nothing: unfreeze some with px_model_freeze"
        );
        Ok(())
    }

    pub fn is_frozen(&self, node: NodeId) -> bool {
        matches!(&self.nodes[node].kind, NodeKind::Parameter { name, .. } if self.parameter(name).is_ok_and(|own| own.frozen))
    }

    /// The names of a node's own parameters.
    fn parameter_names_of(&self, node: NodeId) -> impl Iterator<Item = &str> {
        self.nodes[node].inputs.iter().filter_map(|&input| match &self.nodes[input].kind {
            NodeKind::Parameter { name, .. } => Some(name.as_str()),
            _ => None,
        })
    }

    /// Whether it has a parameter that [`Self::freeze`] would select.
    pub fn is_named(&self, node: NodeId, name: Option<&str>) -> bool {
        self.parameter_names_of(node).any(|own| selects(name, own))
    }

    /// How a message names a node.
    pub fn label(&self, node: NodeId) -> impl Display {
        fmt::from_fn(move |f| match self.parameter_names_of(node).next() {
            Some(name) => {
                write!(
                    f,
                    "the layer {:?} (node {node})",
                    name.rsplit_once('.').map_or(name, |(layer, _)| layer)
                )
            }
            None => write!(f, "node {node}"),
        })
    }

    /// More than it takes of the host's memory. A file decides that, and it can be much.
    pub fn bytes(&self) -> usize {
        const NODE_BYTES: usize = 1024;
        NODE_BYTES * self.nodes.len()
    }

    pub fn has_custom_ops(&self) -> bool {
        !self.custom_ops.is_empty()
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn inputs(&self) -> &[NodeId] {
        &self.inputs
    }

    pub fn outputs(&self) -> Vec<NodeId> {
        if self.outputs.is_empty() {
            Vec::from_iter(self.nodes.len().checked_sub(1))
        } else {
            self.outputs.clone()
        }
    }

    /// The one that a loss applies to. There must be a node.
    pub fn first_output(&self) -> NodeId {
        self.outputs.first().copied().unwrap_or(self.nodes.len() - 1)
    }

    /// With a batch of one.
    pub fn shape(&self, node: NodeId) -> Result<Dims> {
        let shape = self.shapes.get(node).copied();
        shape.ok_or_else(|| {
            error!(Argument, "node {node} does not exist; the model has {}", self.nodes.len())
        })
    }

    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// The length of the flat vector.
    pub fn parameter_count(&self) -> usize {
        self.parameters.last().map_or(0, |parameter| parameter.range.end)
    }

    pub fn parameter(&self, name: &str) -> Result<&Parameter> {
        let index = self
            .parameter_names
            .get(name)
            .ok_or_else(|| error!(NotFound, "the model has no parameter {name:?}"))?;
        Ok(&self.parameters[*index])
    }

    /// Selects a parameter by its name, a layer's by theirs up to a dot, or with `None` all. Returns
    /// the ranges of the flat vector that it selected.
    pub fn freeze(&mut self, name: Option<&str>, frozen: bool) -> Result<Vec<Range<usize>>> {
        let names = &self.parameter_names;
        let selected: Vec<_> = match name {
            None => (0..self.parameters.len()).collect(),
            Some(name) => {
                // A slash follows the dot in ASCII.
                let within = names.range(format!("{name}.")..format!("{name}/"));
                within.map(|(_, &index)| index).chain(names.get(name).copied()).collect()
            }
        };
        ensure!(
            !selected.is_empty() || name.is_none(),
            NotFound,
            "the model has no parameter or layer {:?}",
            name.unwrap_or_default()
        );
        let freeze = |index: usize| {
            let parameter = &mut self.parameters[index];
            parameter.frozen = frozen || parameter.is_statistic;
            parameter.range.clone()
        };
        Ok(selected.into_iter().map(freeze).collect())
    }

    /// Freezes exactly this parameter, and none whose name continues it.
    pub fn freeze_exactly(&mut self, name: &str) -> Result {
        self.parameter(name)?;
        self.parameters[self.parameter_names[name]].frozen = true;
        Ok(())
    }

    /// Whether all that goes from a value to `output` goes through this dropout or identity, which
    /// gets the value directly or from others of its kind.
    fn passes_on_alone(&self, mut id: NodeId, output: NodeId) -> bool {
        let mut readers = vec![0; self.nodes.len()];
        readers[output] = 1;
        for (index, node) in self.nodes.iter().enumerate().rev() {
            if readers[index] > 0 {
                node.inputs.iter().for_each(|&input| readers[input] += 1);
            }
        }
        while let NodeKind::Dropout { .. } | NodeKind::Unary { op: UnaryOp::Identity } =
            self.nodes[id].kind
        {
            let input = self.nodes[id].inputs[0];
            if readers[id] == 0 || readers[input] > 1 {
                return false;
            }
            id = input;
        }
        true
    }

    /// The longest runs of the flat vector that are frozen, or that are not.
    pub fn ranges(&self, frozen: bool) -> impl Iterator<Item = Range<usize>> + Clone {
        let runs = self.parameters.chunk_by(|a, b| a.frozen == b.frozen);
        runs.filter(move |run| run[0].frozen == frozen)
            .map(|run| run[0].range.start..run[run.len() - 1].range.end)
    }
}

fn selects(name: Option<&str>, parameter: &str) -> bool {
    name.is_none_or(|name| {
        parameter.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    })
}
