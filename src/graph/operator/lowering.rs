//! From nodes to the computations of the forward pass, and what operators call to get their operands.

use std::any::Any;
use std::collections::HashMap;

use super::narrow::Narrowing;
use super::{Computation, Role, Sign};
use crate::base::philox::stage;
use crate::base::{Context, Dims, Dtype, Layout, Result, ensure};
use crate::graph::program::{Place, Program, SteadyWeight, ValueId};
use crate::graph::signature::{Pass, Port, Signature};
use crate::graph::types::{Actual, Number};
use crate::graph::{Graph, NodeId};

/// A computation of the forward pass, for the reverse walk to come back to.
pub struct Recorded {
    pub computation: Box<dyn Computation>,
    pub node: NodeId,
    pub reads: Vec<ValueId>,
    pub result: ValueId,
}

impl Recorded {
    pub fn computation_as<C: Computation>(&self) -> Option<&C> {
        (&*self.computation as &dyn Any).downcast_ref()
    }
}

/// Floats that stand for integers, as embeddings do for tokens. Their relevance counts as the integers'.
#[derive(Clone, Copy)]
pub struct Lookup {
    pub integers: ValueId,
    /// The part of the floats that the integers account for, if that is not all.
    pub share: Option<ValueId>,
}

pub struct Lowering<'a> {
    pub program: Program,
    pub graph: &'a Graph,
    pub pass: Pass,
    /// The dtype of the values between the layers.
    pub activations: Dtype,
    /// The node that is being lowered, and the dtype and shape of its result.
    pub node: NodeId,
    pub dtype: Dtype,
    pub shape: Dims,
    /// The elements of the batch's statistics so far.
    pub measured_len: usize,
    pub signature: &'a Signature,
    pub narrowing: Narrowing,
    pub tape: Vec<Recorded>,
    pub lookups: HashMap<ValueId, Lookup>,
    /// An explanation's ports after the inputs, until all inputs have theirs.
    pub extra_ports: Vec<ValueId>,
    /// Of each node so far that the pass needs.
    pub values: Vec<Option<ValueId>>,
    /// The operands of which this node reads one position only.
    narrowed: Vec<(NodeId, ValueId)>,
    actual: Actual,
}

impl<'a> Lowering<'a> {
    /// Also returns which nodes the pass needs.
    pub fn new(graph: &'a Graph, signature: &'a Signature) -> Result<(Self, Vec<bool>)> {
        let wanted = match (&signature.policy, signature.pass) {
            (Some(policy), _) => policy.watched().chain([policy.output]).collect(),
            (_, Pass::Predict | Pass::Feed | Pass::Split(_)) => graph.outputs(),
            (_, Pass::Evaluate(loss) | Pass::Gradient { loss, .. }) => graph.outputs_under(loss)?,
            _ => vec![graph.first_output()],
        };
        let given: Vec<_> = signature.ports.iter().map(|port| port.shape).collect();
        let wanted = [&wanted[..], &graph.inputs].concat();
        let is_needed = graph.needed_in_plan(&given, &signature.deciding, &wanted)?;
        let lowering = Self {
            program: Program::with_capacity(graph.nodes.len())?,
            graph,
            pass: signature.pass,
            activations: match signature.pass {
                Pass::Explain => graph.dtype.computed(),
                _ => graph.activations(),
            },
            node: 0,
            dtype: graph.dtype,
            shape: Dims::SCALAR,
            measured_len: 0,
            signature,
            narrowing: Narrowing::new(graph, signature, &is_needed),
            tape: Vec::new(),
            lookups: HashMap::new(),
            extra_ports: Vec::new(),
            values: vec![None; graph.nodes.len()],
            narrowed: Vec::new(),
            actual: graph.actual_for(&given, &signature.deciding),
        };
        Ok((lowering, is_needed))
    }

    /// Records the computations of a node whose operands have their values.
    pub fn lower(&mut self, id: NodeId) -> Result<ValueId> {
        let (graph, node) = (self.graph, &self.graph.nodes[id]);
        self.node = id;
        for (operand, position) in self.narrowing.operands_of(graph, id) {
            let value = self.position(self.value(operand), position).within(graph.label(id))?;
            self.narrowed.push((operand, value));
        }
        self.dtype = self.computed_as(node.result.dtype);
        self.shape = match graph.inputs.binary_search(&id) {
            Ok(_) => self.next_port().shape,
            Err(_) => {
                let mut actual = std::mem::take(&mut self.actual);
                let shape_of = &|operand| self.program.shape(self.value(operand));
                graph.actual_shape(id, &mut actual, shape_of).inspect(|_| self.actual = actual)?
            }
        };
        let value = node.operator.lower(self).within(graph.label(id));
        self.narrowed.clear();
        value
    }

    /// The dtype in which this pass holds a value of that type. An explanation's rules take one for all floats.
    pub fn computed_as(&self, dtype: Dtype) -> Dtype {
        let is_activation =
            dtype == self.graph.dtype || dtype.is_float() && self.pass == Pass::Explain;
        if is_activation { self.activations } else { dtype }
    }

    /// The result of a calculation.
    pub fn number(&self, node: NodeId) -> f64 {
        self.actual.numbers.get(&node).and_then(Number::exact).expect("the plan has calculated it")
    }

    /// Names this node's stream of random numbers.
    pub fn random_stage(&mut self) -> u32 {
        self.program.draws = true;
        stage::DROPOUT + self.node as u32
    }

    /// Whether this node gives the logits of the one position that the pass is about.
    pub fn decides_token(&self) -> bool {
        self.narrowing.ends_at(self.node)
    }

    /// Appends a computation, and returns its result.
    pub fn record(&mut self, computation: impl Computation) -> ValueId {
        self.record_boxed(Box::new(computation))
    }

    fn record_boxed(&mut self, computation: Box<dyn Computation>) -> ValueId {
        let (instruction, program) = (computation.forward(), &mut self.program);
        let (reads, result) = (instruction.reads.clone(), instruction.writes[0]);
        let passes =
            |&read: &ValueId| program[read].is_nonnegative || !program[read].dtype.is_float();
        program.values[result.0].is_nonnegative = match computation.sign() {
            Sign::AsOperands => reads.iter().all(passes),
            sign => sign == Sign::NonNegative,
        };
        program.push(instruction);
        self.tape.push(Recorded { computation, node: self.node, reads, result });
        result
    }

    /// See [`Lookup`].
    pub fn note_lookup(&mut self, floats: ValueId, integers: ValueId, share: Option<ValueId>) {
        if self.program[integers].varies {
            self.program.values[floats.0].varies = true;
            self.lookups.insert(floats, Lookup { integers, share });
        }
    }

    /// A new value for this node's result, in row-major order.
    pub fn result(&mut self) -> ValueId {
        self.program.value(self.dtype, self.shape)
    }

    /// The same, but images have their channels last, which suits their kernels.
    pub fn image_result(&mut self) -> ValueId {
        self.program.dense(self.dtype, Layout::channels_last(self.shape))
    }

    /// An operand as it is: in any layout, and perhaps in another dtype than its node's.
    pub fn value(&self, node: NodeId) -> ValueId {
        let narrowed = self.narrowed.iter().find(|(own, _)| *own == node).map(|&(_, value)| value);
        narrowed.or(self.values[node]).expect("the node has been lowered")
    }

    /// An operand in the dtype of this node's result, and in any layout.
    pub fn operand(&mut self, node: NodeId) -> ValueId {
        self.cast(self.value(node), self.dtype)
    }

    /// The same in row-major order.
    pub fn packed_operand(&mut self, node: NodeId) -> ValueId {
        let value = self.value(node);
        self.converted(value, self.dtype, Layout::packed(self.program.shape(value)))
    }

    /// A factor of a product, or a table. A parameter is read from its copy in half precision if
    /// there is one, and its gradient is then not rounded.
    pub fn factor(&mut self, node: NodeId) -> ValueId {
        if let Some((index, true)) = self.graph.matrix_at(node) {
            let matrix = self.factor(self.graph.parameters[index].node);
            return self.permute(matrix, [1, 0].into());
        }
        let value = self.program[self.value(node)];
        match value.place {
            Place::Weight(index) if self.graph.precision.half() == Some(self.dtype) => {
                self.program.placed(self.dtype, value.layout, Place::HalfWeight(index))
            }
            _ => self.operand(node),
        }
    }

    pub fn steady_weight(&self, value: ValueId) -> SteadyWeight {
        let (Place::Weight(index) | Place::HalfWeight(index)) =
            self.program[self.program.base_of(value)].place
        else {
            return None;
        };
        let trains = matches!(self.pass, Pass::Gradient { .. } | Pass::Split(_));
        (!trains || self.graph.parameters[index].frozen).then_some(index)
    }

    /// The weight or bias of a norm, which reads a parameter of f32 as it is.
    pub fn vector(&mut self, node: NodeId) -> ValueId {
        let value = self.program[self.value(node)];
        match value.place {
            Place::Weight(_) if value.dtype == self.dtype.computed() => self.value(node),
            _ => self.packed_operand(node),
        }
    }

    /// In a streamed pass, a recurrence's part of the state. The first axis of the shape is the batch.
    pub fn state(&mut self, shape: impl Into<Dims>) -> Result<Option<ValueId>> {
        if !self.pass.is_streamed() {
            return Ok(None);
        }
        // Only generation moves single sequences from one slot to another.
        if self.pass == Pass::Decode && self.sequences() > 1 {
            self.require_row_for_each_sequence()?;
        }
        let (shape, start) = (shape.into(), self.program.cache_parts.state_len());
        let each = shape.count().div_ceil(self.sequences().max(1));
        self.program.cache_parts.states.push(each);
        let dtype = self.activations.computed();
        Ok(Some(self.program.placed(dtype, Layout::packed(shape), Place::State(start))))
    }

    /// Gives an attention layer room for its keys and values, and returns where that starts.
    pub fn cache_heads(&mut self, heads: [usize; 2]) -> Result<usize> {
        self.require_row_for_each_sequence()?;
        let start = self.program.cache_parts.width();
        self.program.cache_parts.heads.extend([heads; 2]);
        Ok(start)
    }

    fn sequences(&self) -> usize {
        self.signature.ports[0].shape.first().copied().unwrap_or(1)
    }

    fn require_row_for_each_sequence(&self) -> Result {
        let (rows, sequences) = (self.shape[0], self.sequences());
        ensure!(
            rows == sequences,
            Unsupported,
            "the layer's batch has {rows} rows, expected one for each of the {sequences} sequences"
        );
        Ok(())
    }

    /// For a node that changes nothing. If its relevance is wanted and is not its input's, it gets a
    /// value of its own.
    pub fn pass_on(&mut self, input: ValueId) -> ValueId {
        let policy =
            self.signature.policy.as_ref().filter(|own| own.watched().any(|own| own == self.node));
        match policy.is_none_or(|own| passes_on_alone(self.graph, self.node, own.output)) {
            true => input,
            false => self.reshape(input, self.program.shape(input)),
        }
    }

    pub fn ports_left(&self) -> usize {
        self.signature.ports.len() - self.program.ports.len()
    }

    pub fn next_port(&self) -> Port {
        self.signature.ports[self.program.ports.len()]
    }

    /// The next port's value. The caller's memory serves as it is, unless it needs a cast or must
    /// outlast the call.
    pub fn open_port(&mut self, dtype: Dtype) -> ValueId {
        let (index, port) = (self.program.ports.len(), self.next_port());
        let is_direct = port.packed && port.dtype == dtype && !self.pass.has_halves();
        let place = if is_direct { Place::Port(index) } else { Place::Arena(0) };
        let value = self.program.placed(dtype, Layout::packed(port.shape), place);
        self.program.values[value.0].varies = true;
        self.program.ports.push(value);
        value
    }
}

/// Whether all that goes from a value to `output` goes through this dropout or identity, which gets
/// the value directly or from others of its kind.
fn passes_on_alone(graph: &Graph, mut id: NodeId, output: NodeId) -> bool {
    let mut readers = vec![0; graph.nodes.len()];
    readers[output] = 1;
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        if readers[index] > 0 {
            node.inputs.iter().for_each(|&input| readers[input] += 1);
        }
    }
    while graph.nodes[id].operator.role() == Role::Identity {
        let input = graph.nodes[id].inputs[0];
        if readers[id] == 0 || readers[input] > 1 {
            return false;
        }
        id = input;
    }
    true
}
