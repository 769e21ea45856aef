//! From nodes to the instructions of the forward pass and its loss.

mod loss;
mod scan;

use std::sync::Arc;

use super::action::{Action, Attending, Convolving, Sharing};
use super::explain::{self, Lowered};
use super::narrow::Narrowing;
use super::program::{Instruction, Measured, Place, Program, Value, ValueId};
use super::recurrent::Recurring;
use super::signature::{Port, Signature};
use super::{Graph, Heads, Method, NodeId, NodeKind, Pass, Phase, arena, optimize, pitch, reverse};
use crate::base::philox::stage;
use crate::base::{Context, Dims, Dtype, Result, ensure, error};
use crate::device::DeviceKind;
use crate::ops::channel_norm::Statistics;
use crate::ops::elementwise::{BinaryOp, UnaryOp};
use crate::ops::logic::Way;

pub fn compile(graph: &Graph, signature: &Signature) -> Result<Program> {
    let mut lowering = Lowering {
        program: Program::default(),
        graph,
        signature,
        narrowing: Narrowing::new(graph, signature),
        activations: match signature.pass {
            Pass::Explain => graph.dtype.computed(),
            _ => graph.activations(),
        },
        values: Vec::with_capacity(graph.nodes.len()),
        origins: Vec::new(),
        measured_len: 0,
    };
    for id in 0..graph.nodes.len() {
        let value = lowering.node(id).within(format_args!("node {id}"))?;
        lowering.values.push(value);
        lowering.origins.resize(lowering.program.forward.len(), id);
    }
    let mut program = lowering.finish()?;
    optimize::run(&mut program);
    let is_on_gpu = graph.device_kind != DeviceKind::Cpu;
    if is_on_gpu {
        pitch::pad_rows(&mut program);
    }
    arena::place(&mut program, is_on_gpu)?;
    Ok(program)
}

struct Lowering<'a> {
    program: Program,
    graph: &'a Graph,
    signature: &'a Signature,
    narrowing: Narrowing,
    /// The dtype of the values between the layers.
    activations: Dtype,
    /// Of each node so far.
    values: Vec<ValueId>,
    /// The node of each instruction so far.
    origins: Vec<NodeId>,
    /// The elements of the batch's statistics so far.
    measured_len: usize,
}

impl Lowering<'_> {
    fn finish(mut self) -> Result<Program> {
        let (graph, pass, nodes) = (self.graph, self.signature.pass, self.graph.outputs());
        ensure!(
            !nodes.iter().any(|&node| graph.is_tokens(node)),
            Dtype,
            "an output holds tokens, expected floats"
        );
        let outputs: Vec<_> = nodes.iter().map(|&node| self.values[node]).collect();
        let inputs: Vec<_> = graph.inputs.iter().map(|&node| self.values[node]).collect();
        match pass {
            Pass::Predict | Pass::Feed => {
                // An input that is also an output is copied, since an earlier output may replace it.
                for &output in &outputs {
                    if let place @ Place::Port(_) = &mut self.program.values[output].place {
                        *place = Place::Arena(0);
                    }
                }
                self.program.outputs = outputs;
            }
            Pass::Decode => self.program.outputs = vec![self.position(outputs[0], -1)?],
            Pass::Explain => {
                let policy = self.signature.policy.as_ref().expect("an explanation has a policy");
                let explained = self.explained(policy.output).within(graph.label(policy.output))?;
                let lowered = Lowered { graph, values: &self.values, origins: &self.origins };
                explain::append(&mut self.program, &lowered, policy, explained)?;
            }
            Pass::Evaluate(loss) => drop(self.append_loss(loss, outputs[0])?),
            Pass::Gradient { loss, .. } => {
                let seed = self.append_loss(loss, outputs[0])?;
                reverse::append(&mut self.program, graph, &[seed], &[]);
                self.program.forward.append(&mut self.program.backward);
            }
            Pass::Split(_) => {
                let seeds: Vec<_> =
                    outputs.iter().map(|&output| (output, self.open_seed(output))).collect();
                reverse::append(&mut self.program, graph, &seeds, &inputs);
                if graph.precision.scales_loss() {
                    self.unscale_input_gradients();
                    self.program.can_repeat_backward = true;
                }
                self.program.outputs = outputs;
            }
        }
        Ok(self.program)
    }

    /// For a node that changes nothing. If its relevance is wanted and is not its input's, it gets a copy.
    fn pass_on(&mut self, id: NodeId, input: ValueId) -> ValueId {
        let policy = self.signature.policy.as_ref().filter(|own| own.sites.contains(&id));
        if policy.is_none_or(|own| self.graph.passes_on_alone(id, own.output)) {
            return input;
        }
        let value = &self.program.values[input];
        self.append(Action::Cast, input, value.dtype, value.shape)
    }

    fn node(&mut self, id: NodeId) -> Result<ValueId> {
        let (graph, pass) = (self.graph, self.signature.pass);
        let (node, custom) = (&graph.nodes[id], graph.custom_ops.get(&id));
        let mut inputs = self.inputs_of(id)?;
        let shapes: Vec<_> = inputs.iter().map(|&input| self.program.values[input].shape).collect();
        let batch = self.signature.ports[0].shape[0];
        let shape = node.kind.output_shape(graph.dtype, batch, &shapes, custom.map(Arc::as_ref))?;
        let is_training = pass.phase() == Phase::Training;
        let stage = stage::DROPOUT + id as u32;

        let action = match node.kind {
            NodeKind::Input { .. } | NodeKind::Images { .. } | NodeKind::Sequences { .. } => {
                return Ok(self.open_port(self.activations));
            }
            NodeKind::Tokens { .. } | NodeKind::Lengths => {
                let dtype = self.next_port().dtype;
                return Ok(self.open_port(if dtype.is_integer() { dtype } else { Dtype::U8 }));
            }
            NodeKind::Parameter { ref name, .. } | NodeKind::Statistic { ref name, .. } => {
                let place = Place::Parameters(graph.parameter(name)?.range.start);
                return Ok(self.program.value(graph.dtype, shape, place));
            }
            NodeKind::Unary { op: UnaryOp::Identity } => return Ok(self.pass_on(id, inputs[0])),
            NodeKind::Dropout { rate } if !is_training || rate == 0.0 => {
                return Ok(self.pass_on(id, inputs[0]));
            }
            NodeKind::Dropout { rate } => Action::Dropout { rate, stage },
            NodeKind::Linear => Action::Linear(UnaryOp::Identity),
            NodeKind::Unary { op } => Action::Unary(op),
            NodeKind::Add => Action::Binary(BinaryOp::Add),
            NodeKind::Multiply => Action::Binary(BinaryOp::Mul),
            NodeKind::Softmax => Action::Softmax,
            NodeKind::LogSumExp => Action::LogSumExp,
            NodeKind::LayerNorm { eps } => Action::Norm { eps, centred: true },
            NodeKind::RmsNorm { eps } => Action::Norm { eps, centred: false },
            NodeKind::Embedding { padding } => Action::Embedding { padding },
            NodeKind::Conv { window, groups } => Action::Conv(Convolving {
                window,
                groups,
                has_bias: inputs.len() > 2,
                norm: None,
                has_residual: false,
                activation: UnaryOp::Identity,
            }),
            NodeKind::Pool(pooling) => Action::Pool(pooling),
            NodeKind::BatchNorm { eps, momentum } => {
                let learns = pass.phase() != Phase::Inference && !graph.is_frozen(node.inputs[1]);
                for running in inputs[3..].iter_mut().filter(|_| learns) {
                    *running = self.measure(*running, momentum);
                }
                let statistics = if learns { Statistics::Batch } else { Statistics::Running };
                Action::ChannelNorm { statistics, eps }
            }
            NodeKind::GroupNorm { groups, eps } => {
                Action::ChannelNorm { statistics: Statistics::Groups(groups), eps }
            }
            NodeKind::Flatten => {
                return Ok(self.append(Action::Cast, inputs[0], self.activations, shape));
            }
            NodeKind::Swiglu => Action::Swiglu,
            NodeKind::Fuzzy(own) => Action::Fuzzy(own, Way::Forward),
            NodeKind::Scan { scan } => return Ok(self.scan(scan, &inputs, shape)),
            NodeKind::Channels { first, .. } => Action::Channels(first),
            NodeKind::Rope { heads, rotation } => Action::Rope { heads, rotation, inverse: false },
            NodeKind::Attention(heads) => {
                let cache = pass.is_streamed().then_some(self.program.cache_width);
                self.program.cache_width += 2 * heads.key_heads * (shape.width() / heads.heads);
                let heads =
                    Heads { dropout: if is_training { heads.dropout } else { 0.0 }, ..heads };
                Action::Attention(Attending { heads, stage, cache })
            }
            NodeKind::Recurrent(ref own) => {
                inputs.extend(
                    own.state_shape(&shapes[0], &shape).and_then(|shape| self.state(shape)),
                );
                own.action(shapes.len())?
            }
            NodeKind::Custom { ref op } => {
                Action::Custom(Arc::clone(&graph.custom_ops[&id]), op.clone())
            }
        };

        let mut dtype = if action.is_custom() { graph.dtype } else { self.activations };
        let channels_last = match action.is_elementwise() {
            true => inputs.iter().any(|&input| self.program.values[input].channels_last),
            false => action.is_on_images() && shape.len() == 4,
        };
        for (index, input) in inputs.iter_mut().enumerate() {
            *input = self.operand(&action, index, *input, dtype);
            if !action.is_on_images() {
                *input = self.laid_out(*input, channels_last);
            }
        }
        // Only one token's logits are wanted, and they decide it, so they are not rounded.
        if id + 1 == graph.nodes.len() && self.narrowing.position_of(id).is_some() {
            dtype = dtype.computed();
        }

        let statistics = match &action {
            Action::ChannelNorm { statistics, .. } => {
                vec![statistics.shape(&shape)?; 2 + usize::from(*statistics == Statistics::Running)]
            }
            Action::Norm { centred, .. } => vec![shape.without_last(1); 1 + usize::from(*centred)],
            Action::Attention(attending) => {
                vec![[shape[0], attending.heads.heads, shape[1]].into()]
            }
            Action::Recurrent(Recurring::Sweep(sweeping)) => {
                vec![shape.with_last(sweeping.cell.saved() * shape.width())]
            }
            _ => Vec::new(),
        };
        let mut outputs = vec![self.program.value(dtype, shape, Place::Arena(0))];
        self.program.values[outputs[0]].channels_last = channels_last;
        outputs.extend(
            statistics
                .into_iter()
                .map(|shape| self.program.value(dtype.computed(), shape, Place::Arena(0))),
        );
        self.program.forward.push(Instruction::new(action.clone(), &inputs, &outputs));
        let method = self.signature.policy.as_ref().map(|policy| policy.method);
        Ok(match action {
            Action::Embedding { .. } if method == Some(Method::IntegratedGradients) => {
                self.faded(action, &inputs, outputs[0])
            }
            // An explanation's rules take one dtype.
            Action::Custom(..) if method.is_some() => self.cast(outputs[0], self.activations),
            _ => outputs[0],
        })
    }

    /// The values of a node's inputs, at its one position if it is narrowed.
    fn inputs_of(&mut self, id: NodeId) -> Result<Vec<ValueId>> {
        let nodes = &self.graph.nodes[id].inputs;
        let mut inputs: Vec<_> = nodes.iter().map(|&node| self.values[node]).collect();
        let Some(position) = self.narrowing.position_of(id) else { return Ok(inputs) };
        for (&node, input) in nodes.iter().zip(&mut inputs) {
            let is_sequence = self.program.values[*input].shape.len() == 3;
            if is_sequence && self.narrowing.position_of(node).is_none() {
                *input = self.position(*input, position)?;
            }
        }
        Ok(inputs)
    }

    /// What an explanation starts from: for classes, one row for each sample.
    fn explained(&mut self, node: NodeId) -> Result<ValueId> {
        let value = self.cast(self.values[node], self.activations);
        let (shape, policy) = (self.program.values[value].shape, self.signature.policy.as_ref());
        match (policy.and_then(|policy| policy.position), shape.len()) {
            (None, _) | (Some(-1), 2) => Ok(value),
            (Some(_), 3) if self.narrowing.position_of(node).is_some() => Ok(value),
            (Some(position), 3) => self.position(value, position),
            (Some(position), 2) => {
                Err(error!(Argument, "position is {position}, but the output is no sequence"))
            }
            _ => Err(error!(
                Shape,
                "the output has shape {shape}, which is not of classes; give an output_seed"
            )),
        }
    }

    /// An embedding less that share of the tokens' part.
    fn faded(&mut self, embedding: Action, inputs: &[ValueId], whole: ValueId) -> ValueId {
        let fading = self.program.value(Dtype::F64, Dims::SCALAR, Place::Fading);
        let [own, lost, faded] = [(); 3].map(|()| self.program.like(whole));
        self.program.forward.extend([
            Instruction::new(embedding, &inputs[..2], &[own]),
            Instruction::new(Action::Share(Sharing::scaled(-1.0)), &[own, fading], &[lost]),
            Instruction::new(Action::Binary(BinaryOp::Add), &[whole, lost], &[faded]),
        ]);
        faded
    }

    /// Returns the value in which a batch norm leaves the batch's statistic. It starts as a copy of
    /// the running one, because a channel that is not finite is left as it is.
    fn measure(&mut self, running: ValueId, momentum: f64) -> ValueId {
        let Value { dtype, shape, place: Place::Parameters(start), .. } =
            self.program.values[running]
        else {
            unreachable!("a statistic is among the parameters")
        };
        let place = Place::BatchStatistic(self.measured_len);
        self.measured_len += shape.count();
        let value = self.program.value(dtype.computed(), shape, place);
        self.program.forward.push(Instruction::new(Action::Cast, &[running], &[value]));
        let running = start..start + shape.count();
        self.program.measured.push(Measured { running, value, momentum });
        value
    }

    /// In a streamed pass, a recurrence's part of the state.
    fn state(&mut self, shape: Dims) -> Option<ValueId> {
        self.signature.pass.is_streamed().then(|| {
            let start = self.program.state_len;
            self.program.state_len += shape.count();
            self.program.value(self.activations.computed(), shape, Place::State(start))
        })
    }

    /// The value as the action takes it. Norms read a parameter itself, and products and embeddings
    /// its working copy; either way its gradient is not rounded.
    fn operand(&mut self, action: &Action, index: usize, id: ValueId, dtype: Dtype) -> ValueId {
        let value = &self.program.values[id];
        match (action, value.place) {
            _ if value.dtype == dtype || value.dtype.is_integer() => id,
            (_, Place::State(_) | Place::BatchStatistic(_)) => id,
            (Action::Norm { .. } | Action::ChannelNorm { .. }, Place::Parameters(_))
                if index > 0 && value.dtype == dtype.computed() =>
            {
                id
            }
            (
                Action::Linear(_)
                | Action::Conv(_)
                | Action::Embedding { .. }
                | Action::Recurrent(Recurring::Sweep(_)),
                Place::Parameters(start),
            ) if index > 0 && self.graph.precision.half() == Some(dtype) => {
                self.program.value(dtype, value.shape, Place::Working(start))
            }
            _ => self.cast(id, dtype),
        }
    }

    fn cast(&mut self, id: ValueId, dtype: Dtype) -> ValueId {
        let value = &self.program.values[id];
        if value.dtype == dtype { id } else { self.append(Action::Cast, id, dtype, value.shape) }
    }

    fn laid_out(&mut self, id: ValueId, channels_last: bool) -> ValueId {
        let value = &self.program.values[id];
        if value.channels_last == channels_last {
            return id;
        }
        let turned = self.append(Action::Cast, id, value.dtype, value.shape);
        self.program.values[turned].channels_last = channels_last;
        turned
    }

    /// A negative one counts from the end.
    fn position(&mut self, id: ValueId, position: i64) -> Result<ValueId> {
        let Value { dtype, shape, .. } = self.program.values[id];
        let at = position.wrapping_add(if position < 0 { shape[1] as i64 } else { 0 }) as usize;
        ensure!(
            at < shape[1],
            Argument,
            "position is {position}, out of range for a length of {}",
            shape[1]
        );
        Ok(if shape[1] == 1 {
            id
        } else {
            self.append(Action::Position(at), id, dtype, shape.with(1, 1))
        })
    }

    fn append(&mut self, action: Action, input: ValueId, dtype: Dtype, shape: Dims) -> ValueId {
        let output = self.program.value(dtype, shape, Place::Arena(0));
        self.program.forward.push(Instruction::new(action, &[input], &[output]));
        output
    }

    fn append_backward(&mut self, action: Action, input: ValueId, dtype: Dtype) -> ValueId {
        let output = self.program.value(dtype, self.program.values[input].shape, Place::Arena(0));
        self.program.backward.push(Instruction::new(action, &[input], &[output]));
        output
    }

    fn next_port(&self) -> Port {
        self.signature.ports[self.program.ports.len()]
    }

    /// The next port's value. The caller's memory serves as it is, unless it needs a cast or must
    /// outlast the call.
    fn open_port(&mut self, dtype: Dtype) -> ValueId {
        let (index, port) = (self.program.ports.len(), self.next_port());
        let direct = port.packed && port.dtype == dtype && !self.signature.pass.has_halves();
        let value = self.program.value(
            dtype,
            port.shape,
            if direct { Place::Port(index) } else { Place::Arena(0) },
        );
        self.program.ports.push(value);
        value
    }

    /// The gradient of an output, which the caller gives. It is scaled before it is rounded.
    fn open_seed(&mut self, output: ValueId) -> ValueId {
        let (dtype, shape) = (self.program.values[output].dtype, self.program.values[output].shape);
        let scales = self.graph.precision.scales_loss();
        let seed =
            self.program.value(if scales { Dtype::F32 } else { dtype }, shape, Place::Arena(0));
        self.program.seeds.push(seed);
        let mut gradient = seed;
        if scales {
            let scaled = self.append_backward(Action::Scale { inverse: false }, seed, Dtype::F32);
            gradient = self.append_backward(Action::Cast, scaled, dtype);
        }
        self.program.values[gradient].channels_last = self.program.values[output].channels_last;
        gradient
    }

    fn unscale_input_gradients(&mut self) {
        for index in 0..self.program.input_gradients.len() {
            let wide =
                self.append_backward(Action::Cast, self.program.input_gradients[index], Dtype::F32);
            self.program.input_gradients[index] =
                self.append_backward(Action::Scale { inverse: true }, wide, Dtype::F32);
        }
    }
}
