//! A model's graph, and the plans that it is compiled into.
//!
//! Any module here may use [`Graph`] and its methods. Otherwise, each imports only from those before it:
//!
//! 1. `dim`, `types`, `stored`, `precision`, `parameters`, `losses`, `cache`, `policy` and `signature`
//!    describe a model and a pass.
//! 2. `store` holds the weights.
//! 3. `program` has values and instructions.
//! 4. `operator` has the traits of a layer, and the builders that they are handed.
//! 5. `ops` has a file for each family of layers.
//! 6. `names`, `shapes`, `adapters`, `quantization` and `restore` inspect or change particular layers.
//! 7. `passes` compiles a graph into a program.
//! 8. `runner` replays programs.

mod adapters;
mod cache;
mod dim;
mod losses;
mod names;
mod operator;
pub mod ops;
mod parameters;
mod passes;
mod policy;
mod precision;
mod program;
mod quantization;
mod restore;
mod runner;
mod shapes;
mod signature;
mod store;
pub mod stored;
mod types;

use std::any::Any;
use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;

pub use adapters::FACTOR_ENDINGS;
pub use cache::{Cache, CacheParts};
pub use dim::Dim;
pub use losses::{Loss, LossOptions, Losses, OutputLoss, Reduction};
pub use operator::Operator;
pub use parameters::{AdapterSettings, Parameter};
pub use passes::{Milestone, RuleSettings, Traits};
pub use policy::{Condition, Focus, Method, Policy};
pub use precision::Precision;
pub use program::{LossScale, Storage};
pub use runner::{Runner, Watcher};
pub use shapes::MAX_DECIDING_ELEMENTS;
pub use signature::{Batch, Pass, Phase};
pub use store::{Gradient, Source, Weights};
pub use types::{Number, Shape};

use self::names::Names;
use self::ops::{Calculation, Constant, Custom, Input, Weight};
use self::shapes::Reading;
use self::types::{Type, Types};
use crate::base::{Context, Dims, Dtype, Result, check_free_memory, ensure, error};
use crate::device::DeviceKind;

pub const MAX_NODES: usize = 1 << 16;
/// The most inputs, and the most outputs, of a model.
pub const MAX_PORTS: usize = 64;

pub type NodeId = usize;

#[derive(Clone)]
pub struct Node {
    pub operator: Arc<dyn Operator>,
    /// The nodes of the operator's operands.
    pub inputs: Vec<NodeId>,
    pub result: Type,
}

impl Node {
    pub fn operator_as<O: Operator>(&self) -> Option<&O> {
        (&*self.operator as &dyn Any).downcast_ref()
    }
}

/// Nodes only refer to earlier ones, so their order is an order of evaluation.
#[derive(Clone)]
pub struct Graph {
    dtype: Dtype,
    precision: Precision,
    /// Whether plans merge the instructions that one kernel can do.
    pub fuses: bool,
    pub losses: Losses,
    device_kind: DeviceKind,
    nodes: Vec<Node>,
    inputs: Vec<NodeId>,
    /// Empty until chosen; the last node serves then.
    outputs: Vec<NodeId>,
    parameters: Vec<Parameter>,
    constants: Vec<NodeId>,
    /// The variable axes of the inputs, by name.
    sizes: HashMap<String, Dim>,
    /// What is known of each calculation.
    numbers: HashMap<NodeId, Number>,
    readings: Vec<Reading>,
    names: Names,
    has_custom_ops: bool,
    has_quantized: bool,
    /// What [`Self::require_stepwise`] has found, until the graph changes.
    stepwise: Cell<Option<Option<usize>>>,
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
            fuses: true,
            losses: Losses::default(),
            device_kind,
            nodes: Vec::new(),
            inputs: Vec::new(),
            outputs: Vec::new(),
            parameters: Vec::new(),
            constants: Vec::new(),
            sizes: HashMap::new(),
            numbers: HashMap::new(),
            readings: Vec::new(),
            names: Names::default(),
            has_custom_ops: false,
            has_quantized: false,
            stepwise: Cell::new(None),
        })
    }

    /// A graph without nodes, for the same dtype and kind of device.
    pub fn emptied(&self) -> Self {
        Self::new(self.dtype, self.device_kind).expect("the dtype has been checked")
    }

    /// The same graph, with its custom ops looked up again if the kind of device differs.
    pub fn for_device(&self, device_kind: DeviceKind) -> Result<Self> {
        let mut graph = Self { device_kind, ..self.clone() };
        for (id, node) in self.nodes.iter().enumerate().filter(|_| device_kind != self.device_kind)
        {
            if let Some(custom) = node.operator_as::<Custom>() {
                let found = Custom::find(&graph, &custom.name, node.inputs.clone());
                graph.nodes[id].operator = Arc::new(found?);
            }
        }
        Ok(graph)
    }

    pub fn add(&mut self, operator: impl Operator) -> Result<NodeId> {
        self.add_shared(Arc::new(operator))
    }

    fn add_shared(&mut self, operator: Arc<dyn Operator>) -> Result<NodeId> {
        let id = self.nodes.len();
        ensure!(id < MAX_NODES, Unsupported, "a model has at most {MAX_NODES} nodes");
        // This is where the lists double.
        if id.is_power_of_two() {
            check_free_memory(2 * self.bytes())?;
        }
        let operands = operator.operands();
        for operand in &operands {
            let weight = self.node(operand.node)?.operator_as::<Weight>();
            ensure!(
                weight.is_some_and(Weight::is_statistic) == operand.is_statistic,
                Argument,
                "node {} cannot be used here: running statistics are only valid as batch \
                 norm's running mean and variance",
                operand.node
            );
        }
        let inputs: Vec<_> = operands.iter().map(|operand| operand.node).collect();
        let result = self.with_types(|types| operator.infer(types));
        let result = result.and_then(|own| own.shape.check_size(own.dtype).map(|()| own));
        let result =
            result.map_err(|error| error.within(self.label_of(id, &*operator, &inputs)))?;
        let node = Node { operator, inputs, result };

        if let Some(input) = node.operator_as::<Input>() {
            self.add_input(id, input)?;
        } else if let Some(weight) = node.operator_as::<Weight>() {
            self.add_parameter(id, &weight.name, weight.shape, weight.is_statistic())?;
        } else if node.operator_as::<Constant>().is_some() {
            self.constants.push(id);
        } else if let Some(calculation) = node.operator_as::<Calculation>() {
            self.add_calculation(id, calculation)?;
        }
        self.has_custom_ops |= node.operator_as::<Custom>().is_some();
        self.note_layer(id, &node.inputs);
        self.nodes.push(node);
        self.stepwise.set(None);
        Ok(id)
    }

    fn add_input(&mut self, id: NodeId, input: &Input) -> Result {
        ensure!(
            self.inputs.len() < MAX_PORTS,
            Unsupported,
            "a model has at most {MAX_PORTS} inputs"
        );
        input.name.iter().try_for_each(|name| self.names.claim(name, id))?;
        for (name, dim) in input.variable_axes() {
            self.sizes.entry(name.to_owned()).or_insert(dim);
        }
        self.inputs.push(id);
        Ok(())
    }

    /// Adds a layer's nodes, or none of them if it fails. A layer with an input has no other node.
    pub fn add_layer(&mut self, build: impl FnOnce(&mut Self) -> Result<NodeId>) -> Result<NodeId> {
        let (len, parameters) = (self.nodes.len(), self.parameters.len());
        let built = build(self).inspect_err(|_| {
            self.nodes.truncate(len);
            self.parameters.truncate(parameters);
            self.constants.truncate(self.constants.partition_point(|&node| node < len));
            self.names.forget_from(len, parameters);
        })?;
        self.name_after_parameters(built, parameters);
        Ok(built)
    }

    pub fn set_outputs(&mut self, outputs: &[NodeId]) -> Result {
        ensure!(
            (1..=MAX_PORTS).contains(&outputs.len()),
            Argument,
            "there are {} outputs, expected 1 to {MAX_PORTS}",
            outputs.len()
        );
        outputs.iter().try_for_each(|&output| self.node(output).map(drop))?;
        self.outputs = outputs.to_vec();
        self.stepwise.set(None);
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

    /// More than it takes of the host's memory. A file decides that, and it can be much.
    pub fn bytes(&self) -> usize {
        const NODE_BYTES: usize = 2048;
        NODE_BYTES * self.nodes.len()
    }

    pub fn has_custom_ops(&self) -> bool {
        self.has_custom_ops
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn node(&self, id: NodeId) -> Result<&Node> {
        self.nodes.get(id).ok_or_else(|| {
            error!(Argument, "node {id} does not exist; the model has {} nodes", self.nodes.len())
        })
    }

    /// With each variable axis at its usual size, and so for a batch of one.
    pub fn shape(&self, id: NodeId) -> Result<Dims> {
        self.node(id).map(|node| node.result.shape.usual())
    }

    /// The size of an axis of a layer's input, on which the layer's parameters depend.
    pub fn size_of(&self, id: NodeId, axis: i32) -> Result<usize> {
        let shape = &self.node(id)?.result.shape;
        // No such layer takes an input without an axis after the batch, and each says what it expects.
        if shape.len() < 2 {
            return Ok(1);
        }
        shape.size_of("the input", shape.axis(axis).within("the input")?)
    }

    /// The channels of a layer's input of (batch, length, channels).
    pub fn sequence_channels(&self, id: NodeId) -> Result<usize> {
        self.node(id)?;
        self.with_types(|types| types.sequence("the input", id))?;
        self.size_of(id, 2)
    }

    pub fn holds_floats(&self, id: NodeId) -> bool {
        self.nodes[id].result.dtype.is_float()
    }

    pub fn inputs(&self) -> &[NodeId] {
        &self.inputs
    }

    pub fn input_operators(&self) -> impl Iterator<Item = &Input> {
        self.inputs.iter().filter_map(|&id| self.nodes[id].operator_as())
    }

    /// The position of the attention mask among the inputs.
    pub fn attention_mask(&self) -> Option<usize> {
        let named = self
            .input_operators()
            .position(|input| input.name.as_deref() == Some("attention_mask"));
        let mut masks =
            self.nodes.iter().filter_map(|node| node.operator_as::<ops::Attention>()?.key_mask);
        named.or_else(|| masks.find_map(|mask| self.inputs.iter().position(|&input| input == mask)))
    }

    pub fn constants(&self) -> impl Iterator<Item = (NodeId, &Constant)> {
        self.constants.iter().filter_map(|&id| Some((id, self.nodes[id].operator_as()?)))
    }

    /// Empty unless some were chosen.
    pub fn chosen_outputs(&self) -> &[NodeId] {
        &self.outputs
    }

    pub fn outputs(&self) -> Vec<NodeId> {
        if self.outputs.is_empty() {
            Vec::from_iter(self.last_layer())
        } else {
            self.outputs.clone()
        }
    }

    /// The one that a loss applies to: the first that holds floats. There must be a node.
    pub fn first_output(&self) -> NodeId {
        let floats = self.outputs.iter().find(|&&output| self.holds_floats(output));
        floats
            .or(self.outputs.first())
            .copied()
            .or_else(|| self.last_layer())
            .expect("there is a node")
    }

    /// For each node, whether one of these is it or reads it, directly or not.
    pub fn needed_for(&self, wanted: impl IntoIterator<Item = NodeId>) -> Vec<bool> {
        let mut is_needed = vec![false; self.nodes.len()];
        wanted.into_iter().for_each(|id| is_needed[id] = true);
        for (id, node) in self.nodes.iter().enumerate().rev() {
            if is_needed[id] {
                node.inputs.iter().for_each(|&input| is_needed[input] = true);
            }
        }
        is_needed
    }

    fn with_types<R>(&self, look: impl FnOnce(&Types) -> R) -> R {
        let lookup = &|id: NodeId| self.nodes[id].result.clone();
        look(&Types { dtype: self.dtype, lookup, sizes: &self.sizes, numbers: &self.numbers })
    }
}
