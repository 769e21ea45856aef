//! A layer whose passes are callbacks of the host.

use std::sync::Arc;

use smallvec::SmallVec;

use super::prelude::*;
use crate::base::Context;
use crate::device::Device;
use crate::device::registry::{self, CustomOp, CustomOperands};
use crate::graph::program::{HostCall, Work};
use crate::graph::{Graph, Pass};
use crate::memory::Tensor;

pub struct Custom {
    pub name: String,
    op: Arc<dyn CustomOp>,
    inputs: Vec<NodeId>,
}

impl Custom {
    /// Looks the op up for the graph's dtype and kind of device.
    pub fn find(graph: &Graph, name: &str, inputs: Vec<NodeId>) -> Result<Self> {
        let op = registry::find(name, graph.device_kind, graph.dtype)?;
        Ok(Self { name: name.to_owned(), op, inputs })
    }

    pub fn has_backward(&self) -> bool {
        self.op.has_backward()
    }

    pub fn has_relevance(&self) -> bool {
        self.op.has_relevance()
    }
}

impl Operator for Custom {
    fn name(&self) -> &'static str {
        "custom"
    }

    fn operands(&self) -> Vec<Operand> {
        self.inputs.iter().flat_map(|&input| operands!["an input": input]).collect()
    }

    fn role(&self) -> Role {
        Role::Other
    }

    /// The host only deals in numbers. An axis of the result is taken to vary like an input's, if that
    /// has the same position and the same usual size.
    fn infer(&self, types: &Types) -> Result<Type> {
        let Self { name, op, .. } = self;
        let inputs = self
            .inputs
            .iter()
            .map(|&input| types.floats("an input", input))
            .collect::<Result<Vec<_>>>()?;
        let (given, expected, outputs) = (inputs.len(), op.input_count(), op.output_count());
        ensure!(given == expected, Argument, "{name:?} takes {expected} inputs, but got {given}");
        ensure!(
            outputs == 1,
            Unsupported,
            "{name:?} has {outputs} outputs, but a layer must have exactly one"
        );
        let usual: Vec<_> = inputs.iter().map(|input| (types.dtype, input.shape.usual())).collect();
        usual.iter().try_for_each(|(dtype, shape)| shape.bytes(dtype.size()).map(drop))?;
        let sizes = op.output_shapes(&usual)?[0];
        let dim = |(axis, &size): (usize, &usize)| {
            let mut dims = inputs.iter().filter_map(|input| input.shape.get(axis));
            match dims.find(|dim| dim.fixed().is_none() && dim.usual() == size) {
                // The next layer may size its parameters by the last axis.
                Some(dim) if axis + 1 == sizes.len() => dim.clone().with_usual(size),
                dim => dim.cloned().unwrap_or(size.into()),
            }
        };
        let channels_first = sizes.len() == 4 && inputs.iter().any(|input| input.channels_first);
        Ok(Type {
            dtype: types.dtype,
            shape: sizes.iter().enumerate().map(dim).collect(),
            channels_first,
        })
    }

    fn map_axis(&self, _: &Types, _: Operand, _: usize) -> Axis {
        Axis::Mixed
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        lowering.dtype = lowering.graph.dtype;
        let inputs = self.inputs.iter().map(|&input| lowering.packed_operand(input)).collect();
        let y = lowering.result();
        lowering.record(Called { op: Arc::clone(&self.op), name: self.name.clone(), inputs, y });
        // An explanation's rules take one dtype.
        Ok(if lowering.pass == Pass::Explain { lowering.cast(y, lowering.activations) } else { y })
    }

    fn stored(&self) -> Kind {
        Kind::Custom { op: self.name.clone() }
    }
}

#[derive(Clone)]
struct Called {
    op: Arc<dyn CustomOp>,
    name: String,
    inputs: Vec<ValueId>,
    y: ValueId,
}

/// One of the two callbacks that go from the result back to the inputs.
struct Reversed {
    forward: Called,
    is_relevance: bool,
    flow: ValueId,
    results: Vec<ValueId>,
}

impl Called {
    fn reverse(&self, walk: &mut Walk, flow: ValueId, is_relevance: bool) {
        walk.derive(self.inputs.clone(), |results| Instruction {
            reads: [&[self.y, flow], &self.inputs[..]].concat(),
            optional: results.clone(),
            work: Work::Host(Box::new(Reversed {
                forward: self.clone(),
                is_relevance,
                flow,
                results,
            })),
            ..Default::default()
        });
    }
}

impl Computation for Called {
    fn forward(&self) -> Instruction {
        let work = Work::Host(Box::new(self.clone()));
        Instruction { reads: self.inputs.clone(), writes: vec![self.y], work, ..Default::default() }
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        self.reverse(walk, dy, false);
    }

    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        let relevance = explainer.relevance(flow, self.y);
        self.reverse(&mut explainer.walk, relevance, true);
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::Any
    }
}

type Lookup<'a> = &'a dyn Fn(ValueId) -> Option<Tensor>;

fn tensors(values: &[ValueId], tensor: Lookup) -> SmallVec<[Option<Tensor>; 8]> {
    values.iter().map(|&value| tensor(value)).collect()
}

impl HostCall for Called {
    fn check(&self) -> Result {
        Ok(())
    }

    fn call(&self, device: &Arc<Device>, tensor: Lookup) -> Result {
        let (inputs, outputs) = (&tensors(&self.inputs, tensor), &[tensor(self.y)]);
        self.op
            .forward(device, &CustomOperands { inputs, outputs, ..Default::default() })
            .within(&self.name)
    }
}

impl HostCall for Reversed {
    fn check(&self) -> Result {
        let Called { op, name, .. } = &self.forward;
        let (is_given, what, callback) = match self.is_relevance {
            true => (op.has_relevance(), "relevance", "relevance"),
            false => (op.has_backward(), "a gradient", "backward"),
        };
        ensure!(
            is_given,
            Unsupported,
            "{what} passes through {name:?}, which has no {callback} callback"
        );
        Ok(())
    }

    fn call(&self, device: &Arc<Device>, tensor: Lookup) -> Result {
        let Called { op, name, inputs, y } = &self.forward;
        let operands = CustomOperands {
            inputs: &tensors(inputs, tensor),
            outputs: &[tensor(*y)],
            output_gradients: &[tensor(self.flow)],
            input_gradients: &tensors(&self.results, tensor),
        };
        if self.is_relevance {
            op.relevance(device, &operands)
        } else {
            op.backward(device, &operands)
        }
        .within(name)
    }
}
