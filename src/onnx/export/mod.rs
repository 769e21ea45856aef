//! Writes a graph as an ONNX file. It works from the stored form of the nodes, as a checkpoint does.

mod general;
mod images;
mod sequences;
mod writer;

use std::collections::HashSet;

use prost::Message;

use self::writer::{Value, Writer, graph_attribute};
use super::limits::{MAX_FILE_BYTES, MAX_NESTING};
use super::proto;
use super::tensor::Stored;
use crate::base::{Context, Dtype, Result, ensure, reserve};
use crate::graph::ops::{Branch, Constant};
use crate::graph::stored::Kind;
use crate::graph::{Graph, NodeId, Shape};

/// The first opset with GELU, and the format that came with it.
const OPSET: i64 = 20;
const IR_VERSION: i64 = 9;

/// Gives the elements of the parameter of an index, in a dtype.
pub type ReadParameter<'a> = &'a dyn Fn(usize, Dtype) -> Result<Vec<u8>>;

struct Exporter<'a> {
    graph: &'a Graph,
    writer: Writer,
    /// Of each node that has been written.
    values: Vec<Option<Value>>,
}

/// One node, as the functions of the layers see it.
struct Layer<'a> {
    graph: &'a Graph,
    writer: &'a Writer,
    values: &'a [Option<Value>],
    id: NodeId,
}

/// Runtimes compute few ops in the half types, so a model of those is written in f32.
fn dtype_in_file(graph: &Graph, node: NodeId) -> Dtype {
    let own = graph.nodes()[node].result.dtype;
    if own == graph.dtype() { own.computed() } else { own }
}

impl Layer<'_> {
    fn dtype(&self) -> Dtype {
        dtype_in_file(self.graph, self.id)
    }

    fn count(&self) -> usize {
        self.graph.nodes()[self.id].inputs.len()
    }

    fn node(&self, operand: usize) -> NodeId {
        self.graph.nodes()[self.id].inputs[operand]
    }

    fn shape(&self, operand: usize) -> &Shape {
        &self.graph.nodes()[self.node(operand)].result.shape
    }

    /// An operand in its own dtype.
    fn raw(&self, operand: usize) -> Value {
        self.values[self.node(operand)].expect("operands are written first")
    }

    /// An operand in the result's dtype.
    fn at(&self, operand: usize) -> Value {
        self.raw(operand).cast(self.writer, self.dtype())
    }

    fn optional(&self, operand: usize) -> Option<Value> {
        (operand < self.count()).then(|| self.at(operand))
    }
}

impl Exporter<'_> {
    /// Writes what the nodes need and has not been written. What only a branch needs goes into that branch.
    fn write(&mut self, wanted: &[NodeId], depth: usize) -> Result {
        ensure!(depth <= MAX_NESTING, Unsupported, "branches nest more than {MAX_NESTING} deep");
        let (graph, mut is_needed) = (self.graph, vec![false; self.values.len()]);
        wanted.iter().for_each(|&id| is_needed[id] = true);
        for (id, node) in graph.nodes().iter().enumerate().rev() {
            if is_needed[id] {
                let count = node.operator_as::<Branch>().map_or(node.inputs.len(), |_| 1);
                node.inputs[..count].iter().for_each(|&input| is_needed[input] = true);
            }
        }
        for (id, node) in graph.nodes().iter().enumerate() {
            if !is_needed[id] || self.values[id].is_some() {
                continue;
            }
            let value = match node.operator_as::<Branch>() {
                Some(branch) => self.branch(id, branch, depth),
                None => Layer { graph, writer: &self.writer, values: &self.values, id }
                    .write(node.operator.stored()),
            };
            self.values[id] =
                Some(value.within(graph.label(id))?.cast(&self.writer, dtype_in_file(graph, id)));
        }
        Ok(())
    }

    fn branch(&mut self, id: NodeId, branch: &Branch, depth: usize) -> Result<Value> {
        let mut attributes = Vec::new();
        for (name, node) in ["then_branch", "else_branch"].into_iter().zip(branch.values) {
            let (outer, known) = (self.writer.take_nodes(), self.values.clone());
            self.write(&[node], depth + 1)?;
            let result =
                std::mem::replace(&mut self.values, known)[node].expect("it has been written");
            attributes
                .push(graph_attribute(name, self.writer.close_subgraph(outer, &[], &[result])));
        }
        let condition = self.values[branch.condition]
            .expect("it has been written")
            .cast(&self.writer, Dtype::Bool);
        Ok(self.writer.node("If", &[Some(condition)], attributes, &[dtype_in_file(self.graph, id)])
            [0])
    }

    /// An axis whose size is a formula has the formula as its name.
    fn describe(&self, name: &str, node: NodeId) -> proto::ValueInfo {
        let dimension = |dim: &crate::graph::Dim| proto::Dimension {
            dim_value: dim.fixed().map(|size| size as i64),
            dim_param: if dim.fixed().is_none() && dim.equals(dim) {
                dim.to_string()
            } else {
                String::new()
            },
        };
        let shape = proto::Shape {
            dim: self.graph.nodes()[node].result.shape.iter().map(dimension).collect(),
        };
        writer::value_info(name, dtype_in_file(self.graph, node), Some(shape))
    }
}

pub fn export(
    graph: &Graph,
    metadata: Vec<(String, String)>,
    read: ReadParameter,
) -> Result<Vec<u8>> {
    graph.require_input()?;
    crate::base::check_free_memory(8 * graph.bytes())?;
    let (outputs, mut taken) = (graph.outputs(), HashSet::new());
    let mut unique = |name: String| {
        let numbered = (2..).map(|number| format!("{name}_{number}"));
        [name.clone()]
            .into_iter()
            .chain(numbered)
            .find(|own| taken.insert(own.clone()))
            .expect("the numbers do not end")
    };
    let mut exporter =
        Exporter { graph, writer: Writer::default(), values: vec![None; graph.nodes().len()] };
    let (mut file, is_needed) = (
        proto::Graph { name: "model".into(), ..Default::default() },
        graph.needed_for(outputs.clone()),
    );
    for (index, &node) in graph.inputs().iter().enumerate() {
        let name = unique(graph.input_name(index)?);
        file.input.push(exporter.describe(&name, node));
        exporter.values[node] = Some(exporter.writer.named(name, dtype_in_file(graph, node)));
    }
    let (dtype, mut bytes) = (graph.dtype().computed(), 0);
    for (index, own) in graph.parameters().iter().enumerate().filter(|own| is_needed[own.1.node]) {
        bytes += (own.range.len() * dtype.size()) as u64;
        ensure!(
            bytes < MAX_FILE_BYTES,
            Unsupported,
            "the weights take more than the 2 GB that an ONNX file can hold"
        );
        let (name, stored) =
            (unique(own.name.clone()), Stored::held(dtype, own.shape, read(index, dtype)?));
        file.initializer.push(writer::tensor(&name, &stored)?);
        exporter.values[own.node] = Some(exporter.writer.named(name, dtype));
    }
    for (node, constant @ &Constant { dtype, shape, .. }) in
        graph.constants().filter(|own| is_needed[own.0])
    {
        let mut copy = Vec::new();
        reserve(&mut copy, constant.bytes.len())?;
        copy.extend_from_slice(&constant.bytes);
        let wanted = dtype_in_file(graph, node);
        let stored =
            Stored::held(wanted, shape, Stored::held(dtype, shape, copy).bytes_as(wanted)?);
        exporter.values[node] = Some(exporter.writer.constant(&stored)?);
    }
    let names = (0..outputs.len())
        .map(|index| graph.output_name(index).map(&mut unique))
        .collect::<Result<Vec<_>>>()?;

    exporter.write(&outputs, 0)?;
    for (name, &node) in names.into_iter().zip(&outputs) {
        file.output.push(exporter.describe(&name, node));
        exporter.writer.rename(exporter.values[node].expect("it has been written"), name);
    }
    file.node = exporter.writer.take_nodes();
    let model = proto::Model {
        ir_version: IR_VERSION,
        producer_name: env!("CARGO_PKG_NAME").into(),
        producer_version: env!("CARGO_PKG_VERSION").into(),
        graph: Some(file),
        opset_import: vec![proto::Opset { domain: String::new(), version: OPSET }],
        metadata_props: metadata
            .into_iter()
            .map(|(key, value)| proto::Entry { key, value })
            .collect(),
        functions: Vec::new(),
    };
    let (len, mut encoded) = (model.encoded_len(), Vec::new());
    ensure!(
        len as u64 <= MAX_FILE_BYTES,
        Unsupported,
        "the model takes more than the 2 GB that an ONNX file can hold"
    );
    reserve(&mut encoded, len)?;
    model.encode_raw(&mut encoded);
    Ok(encoded)
}

impl Layer<'_> {
    fn write(&self, kind: Kind) -> Result<Value> {
        match kind {
            Kind::Conv { .. }
            | Kind::Conv1d { .. }
            | Kind::ConvTransposed { .. }
            | Kind::Pool(_)
            | Kind::BatchNorm { .. }
            | Kind::GroupNorm { .. }
            | Kind::Resize { .. }
            | Kind::Sample { .. } => self.image_layer(kind),
            Kind::Embedding { .. }
            | Kind::Rope { .. }
            | Kind::Attention(_)
            | Kind::Recurrent(_)
            | Kind::Scan { .. } => self.sequence_layer(kind),
            _ => self.general_layer(kind),
        }
    }

    fn refusal(&self) -> crate::base::Error {
        crate::base::error!(
            Unsupported,
            "this {} layer cannot be exported to ONNX",
            self.graph.nodes()[self.id].operator.name()
        )
    }
}
