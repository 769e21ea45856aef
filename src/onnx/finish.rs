//! Copies the nodes that the outputs need into the model's graph, and gives them the file's names.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::builder::{Parameter, Source, Training};
use super::prelude::*;
use crate::base::Context;
use crate::device::Device;
use crate::graph::stored::{self, Kind};
use crate::graph::{self, Graph};
use crate::io::file;
use crate::memory::View;
use crate::ops::quantized::Format;

/// It leaves room for the number that makes a name unique.
const MAX_NAME_BYTES: usize = 240;

pub struct Imported {
    pub graph: Graph,
    pub metadata: Vec<(String, String)>,
    pub weights: Weights,
}

/// In the order of the graph's parameters.
pub struct Weights(Vec<Parameter>);

impl Weights {
    /// See [`super::tensor::Stored::detach`].
    pub fn detach(&mut self, contents: &[u8], file: &Arc<file::Input>) -> Result {
        self.0.iter_mut().try_for_each(|own| own.stored.detach(contents, file))
    }

    pub fn fill(&self, device: &Arc<Device>, graph: &Graph, index: usize, out: &View) -> Result {
        let Parameter { name, stored, .. } = &self.0[index];
        let written = match graph.parameters()[index].quantized_in(out) {
            Some(out) => {
                let (blocks, row) = (stored.bytes()?, out.format.row_bytes(out.shape[1]));
                device.write_blocks(&out, 1, &mut |rows, bytes| {
                    bytes.copy_from_slice(&blocks[rows.start * row..rows.end * row]);
                    Ok(())
                })
            }
            None => stored.write_to(device, out),
        };
        written.within(format_args!("the initializer {name:?}"))
    }
}

/// A checkpoint keeps its own entries under names with a slash.
fn parameter_name(given: &str, taken: &mut HashSet<String>) -> String {
    let stem = given[..given.floor_char_boundary(MAX_NAME_BYTES)].replace(['/', '\0'], ".");
    let numbered = (2..).map(|number| format!("{stem}_{number}"));
    let mut names = [stem.clone()].into_iter().chain(numbered);
    names.find(|name| taken.insert(name.clone())).expect("the numbers do not end")
}

pub fn finish(
    builder: Builder,
    outputs: &[(&str, NodeId)],
    names: &[(&str, NodeId)],
    aliases: &HashMap<&str, String>,
    metadata: Vec<(String, String)>,
) -> Result<Imported> {
    // Each output has a node of its own, to carry its name.
    let mut ports: Vec<NodeId> = Vec::new();
    for &(name, mut node) in outputs {
        let own_name = builder.view(node, |input: &Input| input.name.as_deref() == Some(name));
        if ports.contains(&node) || own_name == Some(false) || builder.stored(node).is_some() {
            node =
                builder.add_once(None, Source::Inputs, Activation::new(node, UnaryOp::Identity))?;
        }
        ports.push(node);
    }
    let state = builder.state.into_inner();
    let draft = &state.graph;
    let is_needed = draft.needed_for(ports.iter().chain(draft.inputs()).copied());
    let kept: Vec<_> = (0..is_needed.len()).filter(|&id| is_needed[id]).collect();
    let renumber = |id: NodeId| kept.partition_point(|&own| own < id);

    let reserved = outputs.iter().map(|own| own.0).chain(["", "__metadata__"]);
    let mut taken: HashSet<_> =
        reserved.map(str::to_owned).chain(draft.given_names().keys().cloned()).collect();
    let (mut nodes, mut weights) = (Vec::new(), Vec::new());
    for &id in &kept {
        let graph::Node { operator, inputs, .. } = &draft.nodes()[id];
        let mut kind = operator.stored();
        if let Kind::Parameter { name, .. } | Kind::Statistic { name, .. } = &mut kind {
            *name = parameter_name(&state.parameters[&id].name, &mut taken);
            weights.push(state.parameters[&id].clone());
        }
        nodes.push(stored::Node { kind, inputs: inputs.iter().copied().map(renumber).collect() });
    }
    let mut graph = draft.emptied();
    graph.add_stored(nodes, &|id, _, _| {
        let (constant, mut bytes) = (draft.nodes()[kept[id]].operator_as::<Constant>(), Vec::new());
        let own = &constant.expect("only a constant has bytes").bytes;
        crate::base::reserve(&mut bytes, own.len())?;
        bytes.extend_from_slice(own);
        Ok(bytes)
    })?;
    for (index, weight) in weights.iter().enumerate() {
        if let Some(alias) = aliases.get(&*weight.name).filter(|&own| !taken.contains(own)) {
            drop(graph.name_node(graph.parameters()[index].node, alias));
        }
        match weight.state {
            Training::Trained => {}
            Training::Frozen => graph.freeze_exactly(&graph.parameters()[index].name.clone())?,
            Training::Quantized => graph.mark_quantized(index, Format::Q8_0)?,
        }
    }

    graph.set_outputs(&ports.iter().copied().map(renumber).collect::<Vec<_>>())?;
    let mut named: HashSet<_> = ports.iter().chain(draft.inputs()).copied().collect();
    for (&(name, _), &node) in outputs.iter().zip(&ports) {
        graph.name_node(renumber(node), name).within(format_args!("the output {name:?}"))?;
    }
    // A fused layer has the name of its last part. A name that the graph cannot take is left out.
    for &(name, node) in names.iter().rev().filter(|own| is_needed[own.1]) {
        let is_layer = !draft.nodes()[node].inputs.is_empty();
        if is_layer && named.insert(node) {
            drop(graph.name_node(renumber(node), name));
        }
    }
    Ok(Imported { graph, metadata, weights: Weights(weights) })
}
