//! Low-rank adapters (LoRA, Hu et al. 2021). A dense layer with an adapter computes
//! `x (W + scale B A)' + bias`, where only the thin matrices A and B are trained.
//!
//! Node numbers are public, so an adapter changes no node. A and B are parameters at the end of the
//! graph, and the adapted weight refers to them.

use std::sync::Arc;

use super::operator::Operator;
use super::ops::{Constant, Linear, Start, Transpose, Weight};
use super::parameters::{Adapter, AdapterSettings, Parameter};
use super::{Graph, NodeId};
use crate::base::{Dims, Dtype, Result, check_free_memory, ensure, error};

/// How peft's names for A and B end.
pub const FACTOR_ENDINGS: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];

impl Parameter {
    /// The name of the layer whose weight it is.
    pub fn layer(&self) -> &str {
        let name = self.alias.as_ref().unwrap_or(&self.name);
        name.strip_suffix(".weight").unwrap_or(name)
    }

    fn factor_names(&self) -> [String; 2] {
        FACTOR_ENDINGS.map(|ending| [self.layer(), ending].concat())
    }
}

impl Graph {
    /// The indices of the parameters that only dense layers read, as their weight. That leaves out a
    /// table of tokens to which the head is tied.
    pub fn dense_weights(&self) -> Vec<usize> {
        // For each parameter: whether its readers so far have transposed it, and whether any differs.
        let (mut ways, mut is_mixed) =
            (vec![None; self.parameters.len()], vec![false; self.parameters.len()]);
        for (_, node) in
            self.nodes.iter().enumerate().filter(|(id, _)| self.matrix_at(*id).is_none())
        {
            let weight = node.operator_as::<Linear>().map(|own| own.weight);
            for &input in &node.inputs {
                let Some((index, is_transposed)) = self.matrix_at(input) else { continue };
                is_mixed[index] |= weight != Some(input)
                    || *ways[index].get_or_insert(is_transposed) != is_transposed;
            }
        }
        (0..self.parameters.len())
            .filter(|&index| ways[index].is_some() && !is_mixed[index])
            .collect()
    }

    /// The index of the parameter that a node is, or is the transpose of, and whether it is the transpose.
    /// Imported models store most of their dense weights as (inputs, outputs).
    pub fn matrix_at(&self, node: NodeId) -> Option<(usize, bool)> {
        let transpose =
            self.nodes[node].operator_as::<Transpose>().filter(|own| own.axes == [1, 0]);
        let stored = transpose.map_or(node, |own| own.x);
        let index = self.parameters.binary_search_by_key(&stored, |own| own.node).ok()?;
        Some((index, transpose.is_some()))
    }

    /// The adapter of the dense layer whose weight is that node.
    pub(super) fn adapter_at(&self, weight: NodeId) -> Option<Adapter> {
        let (index, is_transposed) = self.matrix_at(weight)?;
        self.parameters[index].adapter.filter(|own| own.is_transposed == is_transposed)
    }

    /// The outputs and inputs of the first dense layer that reads a parameter, and whether it transposes it.
    fn dense_shape(&self, index: usize) -> Result<([usize; 2], bool)> {
        let mut weights = self
            .nodes
            .iter()
            .filter_map(|node| self.matrix_at(node.operator_as::<Linear>()?.weight));
        let Parameter { name, shape, .. } = &self.parameters[index];
        let found = weights.find(|&(own, _)| own == index);
        let (_, is_transposed) =
            found.ok_or_else(|| error!(Argument, "{name:?} is not the weight of a dense layer"))?;
        Ok(([shape[usize::from(is_transposed)], shape[usize::from(!is_transposed)]], is_transposed))
    }

    /// Each adapted weight, with its adapter.
    pub fn adapters(&self) -> impl Iterator<Item = (&Parameter, Adapter)> {
        self.parameters.iter().filter_map(|own| Some((own, own.adapter?)))
    }

    /// Gives one of [`Self::dense_weights`] an adapter that changes nothing yet. After an error the graph
    /// is to be dropped.
    pub fn add_adapter(&mut self, index: usize, rank: usize, settings: AdapterSettings) -> Result {
        let weight = &self.parameters[index];
        let (layer, ([outputs, inputs], _)) = (weight.layer(), self.dense_shape(index)?);
        ensure!(weight.adapter.is_none(), State, "the layer {layer:?} already has an adapter");
        // A has the variance of peft's uniform start, and B is 0.
        let starts =
            [([rank, inputs], (3.0 * inputs as f64).sqrt().recip()), ([outputs, rank], 0.0)];
        for (name, (shape, deviation)) in weight.factor_names().into_iter().zip(starts) {
            self.add(Weight {
                name,
                shape: Dims::new(&shape)?,
                start: Start::Normal(0.0, deviation),
            })?;
        }
        self.attach_adapter(index, settings)
    }

    /// The same where the graph already has A and B, which it finds by their names.
    pub fn attach_adapter(&mut self, index: usize, settings: AdapterSettings) -> Result {
        let AdapterSettings { alpha, dropout } = settings;
        ensure!(
            alpha > 0.0 && alpha <= 1e30,
            Argument,
            "alpha is {alpha}, expected a positive number"
        );
        ensure!(
            (0.0..1.0).contains(&dropout),
            Argument,
            "dropout is {dropout}, expected at least 0 and less than 1"
        );
        let weight = &self.parameters[index];
        let [a, b] = weight.factor_names().map(|name| self.parameter_index(&name));
        let factors = [a?, b?];
        let [a, b] = factors.map(|index| &self.parameters[index]);
        let rank = b.shape.last().copied().unwrap_or(0);
        let ([outputs, inputs], is_transposed) = self.dense_shape(index)?;
        let fits = *a.shape == [rank, inputs]
            && *b.shape == [outputs, rank]
            && a.quantized.or(b.quantized).is_none();
        ensure!(
            fits,
            Shape,
            "the adapter of {:?} does not match the shape of its weight",
            weight.layer()
        );
        self.parameters[index].adapter = Some(Adapter { factors, rank, is_transposed, settings });
        factors.into_iter().for_each(|factor| self.parameters[factor].is_factor = true);
        Ok(())
    }

    /// The last node that is not part of an adapter.
    pub(super) fn last_layer(&self) -> Option<NodeId> {
        (0..self.nodes.len()).rfind(|&node| !self.is_factor(node))
    }

    fn is_factor(&self, node: NodeId) -> bool {
        self.parameter_at(node).is_some_and(|own| own.is_factor)
    }

    /// The graph without its adapters, in which the weights that had one are floats. Every other node
    /// keeps its number.
    pub fn without_adapters(&self) -> Result<Self> {
        let mut read = self.nodes.iter().flat_map(|node| &node.inputs).chain(&self.outputs);
        if let Some(factor) =
            read.find_map(|&node| self.parameter_at(node).filter(|own| own.is_factor))
        {
            return Err(error!(
                State,
                "the adapter parameter {:?} cannot be removed, because it is an output or \
                 another layer's input",
                factor.name
            ));
        }
        check_free_memory(self.bytes())?;
        let mut graph = Self::new(self.dtype, self.device_kind)?;
        (graph.precision, graph.fuses) = (self.precision, self.fuses);
        (graph.outputs, graph.losses) = (self.outputs.clone(), self.losses.clone());
        for id in 0..self.last_layer().map_or(0, |last| last + 1) {
            let operator: Arc<dyn Operator> = match self.is_factor(id) {
                true => {
                    Arc::new(Constant { dtype: Dtype::F64, shape: Dims::SCALAR, bytes: vec![0; 8] })
                }
                false => Arc::clone(&self.nodes[id].operator),
            };
            graph.add_shared(operator)?;
        }
        for (name, &node) in self.given_names().iter().filter(|(_, node)| !self.is_factor(**node)) {
            graph.name_node(node, name)?;
        }
        for (index, old) in self.parameters.iter().filter(|own| !own.is_factor).enumerate() {
            graph.parameters[index].frozen = old.frozen;
            if let Some(format) = old.quantized.filter(|_| old.adapter.is_none()) {
                graph.mark_quantized(index, format)?;
            }
        }
        Ok(graph)
    }
}
