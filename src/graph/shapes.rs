//! The shapes of nodes for given inputs, and the calculations on them.

use std::collections::HashMap;

use super::ops::{Branch, Calculation};
use super::signature::Deciding;
use super::stored::Rule;
use super::types::{Actual, Number, Type, Types};
use super::{Graph, NodeId};
use crate::base::{Dims, Error, Result, ensure, error};
use crate::device::Device;
use crate::memory::Tensor;

/// The most elements of an input that decides a shape.
pub const MAX_DECIDING_ELEMENTS: usize = 64;

/// A calculation that reads an element of an input.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    node: NodeId,
    position: usize,
    element: usize,
}

impl Graph {
    pub(super) fn add_calculation(&mut self, node: NodeId, calculation: &Calculation) -> Result {
        if let Rule::InputElement(element) = calculation.rule {
            let input = calculation.inputs[0];
            let position = self.inputs.iter().position(|&own| own == input);
            let position =
                position.ok_or_else(|| error!(Argument, "node {input} is not an input"))?;
            ensure!(
                self.shape(input)?.count() <= MAX_DECIDING_ELEMENTS,
                Unsupported,
                "an input that determines a shape may have at most {MAX_DECIDING_ELEMENTS} elements"
            );
            self.readings.push(Reading { node, position, element });
        }
        let number = self.with_types(|types| calculation.value(types));
        self.numbers.insert(node, number);
        Ok(())
    }

    /// What is known of a node that is a calculation.
    pub fn number(&self, node: NodeId) -> Option<&Number> {
        self.numbers.get(&node)
    }

    /// Reads them from a checked batch. Most graphs have none, and then nothing waits for the device.
    pub fn deciding_elements(&self, device: &Device, inputs: &[Tensor]) -> Result<Deciding> {
        let (mut room, mut elements) = ([0; 8 * MAX_DECIDING_ELEMENTS], Deciding::new());
        for readings in self.readings.chunk_by(|a, b| a.position == b.position) {
            let input = &inputs[readings[0].position];
            let (dtype, bytes) = (input.dtype(), &mut room[..input.bytes()]);
            device.read(input, bytes)?;
            let element = |at: usize| dtype.decode(&bytes[at * dtype.size()..][..dtype.size()]);
            elements.extend(readings.iter().map(|own| element(own.element).to_bits()));
        }
        Ok(elements)
    }

    /// For a checked batch. Only the entries of `wanted`, and of what they read, are right: a node
    /// that nobody reads need not fit these inputs.
    pub fn shapes_for(
        &self,
        device: &Device,
        inputs: &[Tensor],
        wanted: &[NodeId],
    ) -> Result<Vec<Dims>> {
        let given: Vec<_> = inputs.iter().map(|input| *input.shape()).collect();
        let deciding = self.deciding_elements(device, inputs)?;
        self.resolve(&given, &deciding, wanted).map(|(shapes, _)| shapes)
    }

    /// Which nodes a plan for inputs of these shapes must lower.
    pub(super) fn needed_in_plan(
        &self,
        given: &[Dims],
        deciding: &[u64],
        wanted: &[NodeId],
    ) -> Result<Vec<bool>> {
        match self.nodes.iter().any(|node| node.operator_as::<Branch>().is_some()) {
            true => self.resolve(given, deciding, wanted).map(|(_, is_needed)| is_needed),
            false => Ok(self.needed_for(wanted.iter().copied())),
        }
    }

    /// Each node's shape, and whether it is needed. A fault only counts in a branch that is taken.
    fn resolve(
        &self,
        given: &[Dims],
        deciding: &[u64],
        wanted: &[NodeId],
    ) -> Result<(Vec<Dims>, Vec<bool>)> {
        let mut actual = self.actual_for(given, deciding);
        let (mut shapes, mut faults) = (vec![None; self.nodes.len()], Vec::new());
        self.inputs.iter().zip(given).for_each(|(&id, &shape)| shapes[id] = Some(shape));
        let may_be_needed = self.needed_for(wanted.iter().copied());
        for id in (0..self.nodes.len()).filter(|&id| may_be_needed[id]) {
            let has_operands = self.operands_taken(id, &actual).all(|own| shapes[own].is_some());
            if has_operands && shapes[id].is_none() {
                match self.actual_shape(id, &mut actual, &|own| shapes[own].unwrap_or_default()) {
                    Ok(shape) => shapes[id] = Some(shape),
                    Err(fault) => faults.push((id, fault)),
                }
            }
        }
        let mut is_needed = vec![false; self.nodes.len()];
        wanted.iter().for_each(|&id| is_needed[id] = true);
        for id in (0..self.nodes.len()).rev() {
            if is_needed[id] {
                self.operands_taken(id, &actual).for_each(|operand| is_needed[operand] = true);
            }
        }
        match faults.into_iter().find(|&(id, _)| is_needed[id]) {
            Some((_, fault)) => Err(fault),
            None => Ok((shapes.into_iter().map(Option::unwrap_or_default).collect(), is_needed)),
        }
    }

    fn operands_taken(
        &self,
        id: NodeId,
        actual: &Actual,
    ) -> impl Iterator<Item = NodeId> + use<'_> {
        let taken = self.nodes[id].operator_as::<Branch>().and_then(|branch| {
            let condition = actual.numbers.get(&branch.condition)?.exact()?;
            Some([branch.condition, branch.chosen(condition)])
        });
        let operands = self.nodes[id].inputs.iter().copied();
        operands.filter(move |operand| taken.is_none_or(|taken| taken.contains(operand)))
    }

    pub(super) fn actual_for(&self, given: &[Dims], deciding: &[u64]) -> Actual {
        let mut sizes = HashMap::new();
        for (input, shape) in self.input_operators().zip(given) {
            for (extent, &size) in input.shape.iter().zip(shape.iter()) {
                sizes.extend(extent.name.clone().map(|name| (name, size.into())));
            }
        }
        let exact = |(own, &bits): (&Reading, _)| (own.node, Number::Exact(f64::from_bits(bits)));
        Actual { sizes, numbers: self.readings.iter().zip(deciding).map(exact).collect() }
    }

    /// Checks a node against the actual shapes of its operands, and does its calculation if it is one.
    pub(super) fn actual_shape(
        &self,
        id: NodeId,
        actual: &mut Actual,
        shape_of: &dyn Fn(NodeId) -> Dims,
    ) -> Result<Dims> {
        let lookup = &|node: NodeId| {
            let own = &self.nodes[node].result;
            Type { shape: shape_of(node).into(), ..*own }
        };
        let Actual { sizes, numbers } = actual;
        let (node, types) = (&self.nodes[id], Types { dtype: self.dtype, lookup, sizes, numbers });
        let explain = |error: Error| {
            let operands = self.symbolic_operands(id);
            error.advising(format_args!("in the model, {operands}")).within(self.label(id))
        };
        let result = node.operator.infer(&types);
        let checked = result.and_then(|own| own.shape.check_size(own.dtype).map(|()| own));
        let shape = checked.map_err(explain)?.shape.usual();
        if let Some(calculation) = node.operator_as::<Calculation>() {
            let number = calculation.value(&types);
            numbers.entry(id).or_insert(number);
        }
        Ok(shape)
    }
}
