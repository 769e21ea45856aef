//! The names of a graph's nodes, and how messages and a model's description speak of them.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Write};

use super::ops::{Constant, Input, Weight};
use super::{Graph, NodeId, Operator};
use crate::base::{Result, check_free_memory, ensure, error};

#[derive(Clone, Default)]
pub(super) struct Names {
    /// The names that a user, a builder or an architecture gave. They go before the others.
    given: BTreeMap<String, NodeId>,
    /// The index of each parameter. Sorted, so that the parameters of a layer are neighbours.
    pub parameters: BTreeMap<String, usize>,
    /// The first node that reads a parameter, under the parameter's name up to its last dot.
    layers: BTreeMap<String, NodeId>,
}

impl Names {
    pub fn claim(&mut self, name: &str, node: NodeId) -> Result {
        let is_plain = (1..=255).contains(&name.len()) && !name.contains('\0');
        ensure!(is_plain, Argument, "the name is {name:?}, expected 1 to 255 bytes");
        ensure!(
            self.given.get(name).is_none_or(|&known| known == node)
                && !self.parameters.contains_key(name),
            Argument,
            "a node is already named {name:?}"
        );
        self.given.insert(name.to_owned(), node);
        Ok(())
    }

    pub fn forget_from(&mut self, node: NodeId, parameter: usize) {
        self.given.retain(|_, &mut own| own < node);
        self.layers.retain(|_, &mut own| own < node);
        self.parameters.retain(|_, &mut own| own < parameter);
    }
}

fn layer_of(parameter: &str) -> Option<&str> {
    parameter.rsplit_once('.').map(|(layer, _)| layer)
}

impl Graph {
    pub fn name_node(&mut self, node: NodeId, name: &str) -> Result {
        self.node(node)?;
        let is_alias = |&index: &usize| {
            let own = &self.parameters[index];
            name.ends_with(".weight") && !own.name.ends_with(".weight") && own.alias.is_none()
        };
        let aliased =
            self.parameters.binary_search_by_key(&node, |own| own.node).ok().filter(is_alias);
        let is_adapted = aliased.is_some_and(|index| self.parameters[index].adapter.is_some());
        ensure!(
            !is_adapted,
            State,
            "the weight cannot be renamed while it has an adapter, whose parameters are named after the weight"
        );
        self.names.claim(name, node)?;
        if let Some(index) = aliased {
            self.names.parameters.insert(name.to_owned(), index);
            self.parameters[index].alias = Some(name.to_owned());
        }
        Ok(())
    }

    pub fn given_names(&self) -> &BTreeMap<String, NodeId> {
        &self.names.given
    }

    pub fn find_node(&self, name: &str) -> Result<NodeId> {
        let Names { given, parameters, layers } = &self.names;
        let parameter = parameters.get(name).map(|&index| &self.parameters[index].node);
        given.get(name).or(parameter).or(layers.get(name)).copied().ok_or_else(|| {
            error!(NotFound, "the model has no node {name:?}; px_model_describe lists its layers")
        })
    }

    pub fn input_name(&self, index: usize) -> Result<String> {
        self.port_name("input", &self.inputs, index)
    }

    pub fn output_name(&self, index: usize) -> Result<String> {
        self.port_name("output", &self.outputs(), index)
    }

    fn port_name(&self, kind: &str, ports: &[NodeId], index: usize) -> Result<String> {
        let &node = ports.get(index).ok_or_else(|| {
            error!(Argument, "index is {index}, but the model has {} {kind}s", ports.len())
        })?;
        let own = self.nodes[node].operator_as::<Input>().and_then(|input| input.name.as_ref());
        let given = self.names.given.iter().find(|&(_, &named)| named == node).map(|own| own.0);
        Ok(own.or(given).cloned().unwrap_or_else(|| format!("{kind}_{index}")))
    }

    fn layer_name(&self, inputs: &[NodeId]) -> Option<&str> {
        layer_of(&inputs.iter().find_map(|&input| self.parameter_at(input))?.name)
    }

    pub(super) fn note_layer(&mut self, node: NodeId, inputs: &[NodeId]) {
        if let Some(name) = self.layer_name(inputs).map(str::to_owned) {
            self.names.layers.entry(name).or_insert(node);
        }
    }

    /// Gives the result of a builder the name that the parameters from `first` on share, so that a
    /// layer's name finds the node that its builder returned.
    pub(super) fn name_after_parameters(&mut self, node: NodeId, first: usize) {
        let new = &self.parameters[first..];
        let shares = |layer: &&str| {
            new.iter()
                .all(|own| own.name.strip_prefix(*layer).is_some_and(|rest| rest.starts_with('.')))
        };
        let first = new.first().filter(|own| own.node != node).and_then(|own| layer_of(&own.name));
        let shared = std::iter::successors(first, |layer| layer_of(layer)).find(shares);
        if let Some(name) = shared.filter(|&name| self.names.layers.get(name) != Some(&node)) {
            self.names.given.entry(name.to_owned()).or_insert(node);
        }
    }

    /// How a message names a node.
    pub fn label(&self, node: NodeId) -> impl Display {
        self.label_of(node, &*self.nodes[node].operator, &self.nodes[node].inputs)
    }

    /// The same for one that need not have been added.
    pub(super) fn label_of(
        &self,
        node: NodeId,
        own: &dyn Operator,
        inputs: &[NodeId],
    ) -> impl Display {
        fmt::from_fn(move |f| {
            let given = self.names.given.iter().find(|&(_, &named)| named == node);
            match given.map(|(name, _)| name.as_str()).or(self.layer_name(inputs)) {
                Some(name) => write!(f, "the layer {name:?} (node {node})"),
                None => write!(f, "node {node} ({})", own.name()),
            }
        })
    }

    /// The shapes of a node's operands, with their variable axes by name.
    pub(super) fn symbolic_operands(&self, node: NodeId) -> String {
        let operands = self.nodes[node].operator.operands().into_iter();
        let shapes =
            operands.map(|own| format!("{} is {}", own.name, self.nodes[own.node].result.shape));
        shapes.collect::<Vec<_>>().join(", ")
    }

    /// A table with a row for each node but the parameters, which count for the first layer that reads them.
    pub fn describe(&self) -> Result<String> {
        check_free_memory(4 * self.bytes())?;
        let mut names = vec![Vec::new(); self.nodes.len()];
        let Names { given, layers, .. } = &self.names;
        for (name, &node) in
            given.iter().chain(layers.iter().filter(|own| !given.contains_key(own.0)))
        {
            names[node].push(name.escape_debug().to_string());
        }
        let heading = ["Node", "Name", "Layer", "Reads", "Output", "Parameters"];
        let (mut rows, mut is_counted) =
            (vec![heading.map(String::from)], vec![false; self.nodes.len()]);
        for (id, node) in self.nodes.iter().enumerate() {
            if node.operator_as::<Weight>().is_some() {
                continue;
            }
            let (mut reads, mut count) = (Vec::new(), 0);
            for &input in &node.inputs {
                match self.parameter_at(input) {
                    Some(_) if std::mem::replace(&mut is_counted[input], true) => {}
                    Some(parameter) => count += parameter.range.len(),
                    None => reads.push(input.to_string()),
                }
            }
            let layer = match node.operator_as::<Constant>().and_then(Constant::literal) {
                Some(number) => format!("constant {number:?}"),
                None => node.operator.name().to_owned(),
            };
            let weights = node.inputs.iter().filter_map(|&input| self.parameter_at(input));
            let layer = match weights.filter_map(|own| own.quantized).next() {
                Some(format) => format!("{layer} {format}"),
                None => layer,
            };
            rows.push([
                id.to_string(),
                names[id].join(", "),
                layer,
                reads.join(", "),
                format!("{} {}", node.result.dtype, node.result.shape),
                if count > 0 { count.to_string() } else { String::new() },
            ]);
        }
        let mut text = in_columns(&rows);
        let outputs: Vec<_> = self.outputs().iter().map(NodeId::to_string).collect();
        let trained: usize = self.trained_ranges().map(|range| range.len()).sum();
        let _ = writeln!(text, "Outputs: {}", outputs.join(", "));
        let _ = writeln!(
            text,
            "Parameters: {}, of which {trained} are trained",
            self.parameter_count()
        );
        Ok(text)
    }
}

/// The first and the last column are numbers.
fn in_columns(rows: &[[String; 6]]) -> String {
    // One long cell is not to widen thousands of rows.
    const WIDEST: usize = 60;
    let [a, b, c, d, e, f] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count().min(WIDEST)).max().unwrap_or(0)
    });
    rows.iter().fold(String::new(), |text, [node, name, layer, reads, output, count]| {
        let line =
            format!("{node:>a$}  {name:b$}  {layer:c$}  {reads:d$}  {output:e$}  {count:>f$}");
        text + line.trim_end() + "\n"
    })
}
