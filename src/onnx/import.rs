//! Walks a file's graph, with its subgraphs and functions, and has each node added.

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use prost::Message;
use prost::bytes::Bytes;

use super::builder::{Parameter, Source, Training};
use super::finish::{Imported, finish};
use super::limits::{self, MAX_EXPANDED_NODES, MAX_FILE_BYTES, MAX_NESTING, OPSETS};
use super::prelude::*;
use super::tensor::{Stored, code_of, dtype_of};
use super::{ops, proto};
use crate::base::{Context, Error, ErrorKind, reserve};
use crate::device::DeviceKind;
use crate::graph::Graph;
use crate::graph::stored::Extent;
use crate::io::{file, kinds};

/// The ops whose operands after the first are trained, whatever their names.
const LAYERS: [&str; 11] = [
    "BatchNormalization",
    "Conv",
    "ConvTranspose",
    "GRU",
    "Gemm",
    "LSTM",
    "LayerNormalization",
    "MatMul",
    "PRelu",
    "RMSNormalization",
    "RNN",
];
/// The ops whose operands after the first are settings, and so never trained.
const SETTINGS: [&str; 6] =
    ["Clip", "DequantizeLinear", "OneHot", "Pad", "QuantizeLinear", "Resize"];

pub fn import_file(path: &Path, device: DeviceKind) -> Result<Imported> {
    let input = Arc::new(file::Input::open(path)?);
    let contents = Bytes::from(input.read_all(MAX_FILE_BYTES)?);
    let mut imported = import(contents.clone(), path.parent(), device)?;
    // The file's contents are freed before the model's weights are allocated, which halves the peak.
    imported.weights.detach(&contents, &input)?;
    Ok(imported)
}

pub fn import_bytes(file: &[u8], device: DeviceKind) -> Result<Imported> {
    let (len, mut copy) = (file.len(), Vec::new());
    ensure!(
        len as u64 <= MAX_FILE_BYTES,
        Unsupported,
        "the model has more than {MAX_FILE_BYTES} bytes"
    );
    reserve(&mut copy, len)?;
    copy.extend_from_slice(file);
    import(copy.into(), None, device)
}

fn import(file: Bytes, folder: Option<&Path>, device: DeviceKind) -> Result<Imported> {
    // The file's first field is its version.
    if !matches!(file[..], [0x08, 1..=127, ..]) {
        return Err(kinds::wrong_kind(&file, "an ONNX model"));
    }
    limits::check(&file)?;
    let model =
        proto::Model::decode(file).map_err(|own| error!(Format, "the file is damaged: {own}"))?;
    let graph = model.graph.as_ref().ok_or_else(|| error!(Format, "the file has no graph"))?;
    let has = |dtype: Dtype| has_dtype(graph, dtype);
    let mut importer = Importer {
        builder: Builder::new(
            Graph::new(if has(Dtype::F64) { Dtype::F64 } else { Dtype::F32 }, device)?,
            has(Dtype::F16) || has(Dtype::Bf16),
        ),
        folder,
        functions: model
            .functions
            .iter()
            .map(|own| ((&*own.domain, &*own.name, &*own.overload), own))
            .collect(),
        readers: HashMap::new(),
        names: Vec::new(),
        aliases: HashMap::new(),
        expanded: 0,
    };
    importer.survey(&model, graph)?;
    let outputs = importer.read_model(&model, graph).map_err(blame_the_file)?;
    let metadata = model.metadata_props.iter().map(|own| (own.key.clone(), own.value.clone()));
    finish(importer.builder, &outputs, &importer.names, &importer.aliases, metadata.collect())
        .map_err(blame_the_file)
}

/// What the graph holds against a layer is no fault of the caller's arguments here.
fn blame_the_file(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Argument | ErrorKind::Shape | ErrorKind::Dtype => {
            error.with_kind(ErrorKind::Format)
        }
        _ => error,
    }
}

/// Among the inputs and the weights.
fn has_dtype(graph: &proto::Graph, dtype: Dtype) -> bool {
    let inputs = graph.input.iter().filter_map(|own| Some(own.tensor_type()?.elem_type));
    let weights = graph.initializer.iter().filter(|own| own.dims.iter().any(|&size| size > 1));
    let mut codes = inputs.chain(weights.map(|own| own.data_type));
    codes.any(|code| code == code_of(dtype))
}

struct Importer<'a> {
    builder: Builder,
    folder: Option<&'a Path>,
    /// By domain, name and overload.
    functions: HashMap<(&'a str, &'a str, &'a str), &'a proto::Function>,
    /// For each name that is read anywhere: the ops that take it as an operand after the first.
    readers: HashMap<&'a str, HashSet<&'a str>>,
    /// The file's names of the main graph's values.
    names: Vec<(&'a str, NodeId)>,
    /// For the weights of products that an exporter has renamed: their names in PyTorch.
    aliases: HashMap<&'a str, String>,
    expanded: usize,
}

/// A graph or a function's body, while its nodes are added.
struct Scope<'a, 's> {
    /// A function's optional input has none if its call leaves it out.
    values: HashMap<&'a str, Option<NodeId>>,
    outer: Option<&'s Scope<'a, 's>>,
    /// Of the function's call.
    attributes: &'s HashMap<&'a str, &'a proto::Attribute>,
    opset: i64,
    depth: usize,
}

impl Scope<'_, '_> {
    fn find(&self, name: &str) -> Result<NodeId> {
        self.optional(name)?.ok_or_else(|| error!(Format, "the value {name:?} is absent"))
    }

    fn optional(&self, name: &str) -> Result<Option<NodeId>> {
        if name.is_empty() {
            return Ok(None);
        }
        let mut scopes = std::iter::successors(Some(self), |scope| scope.outer);
        let found = scopes.find_map(|scope| scope.values.get(name).copied());
        found.ok_or_else(|| {
            error!(Format, "no earlier node, input or initializer is named {name:?}")
        })
    }
}

/// Whether an exporter has made the name up.
fn is_generated(name: &str) -> bool {
    ["val_", "onnx::", "/"].iter().any(|prefix| name.starts_with(prefix))
}

fn standard_opset(imports: &[proto::Opset]) -> Option<i64> {
    imports.iter().find(|own| matches!(&*own.domain, "" | "ai.onnx")).map(|own| own.version)
}

impl<'a> Importer<'a> {
    fn function_of(&self, node: &'a proto::Node) -> Option<&'a proto::Function> {
        self.functions.get(&(&*node.domain, &*node.op_type, &*node.overload)).copied()
    }

    /// Notes who reads each name, and refuses the file with all of its unsupported ops.
    fn survey(&mut self, model: &'a proto::Model, graph: &'a proto::Graph) -> Result {
        let results = model.functions.iter().flat_map(|function| &function.output);
        let results = results.chain(graph.output.iter().map(|own| &own.name));
        self.readers.extend(results.map(|name| (&**name, HashSet::new())));
        let (mut lists, mut called, mut unsupported) =
            (vec![&graph.node], HashSet::new(), BTreeSet::new());
        while let Some(list) = lists.pop() {
            for node in list {
                for (position, name) in node.input.iter().enumerate() {
                    self.readers
                        .entry(name)
                        .or_default()
                        .extend((position > 0).then_some(&*node.op_type));
                }
                for graph in node.subgraphs() {
                    graph
                        .output
                        .iter()
                        .for_each(|own| _ = self.readers.entry(&own.name).or_default());
                    lists.push(&graph.node);
                }
                match self.function_of(node) {
                    Some(own) => {
                        lists.extend(called.insert(std::ptr::from_ref(own)).then_some(&own.node))
                    }
                    None if ops::find(&node.domain, &node.op_type).is_some() => {}
                    None if node.domain.is_empty() => _ = unsupported.insert(node.op_type.clone()),
                    None => _ = unsupported.insert(format!("{}.{}", node.domain, node.op_type)),
                }
            }
        }
        let names: Vec<_> =
            unsupported.iter().map(|name| name.escape_debug().to_string()).collect();
        ensure!(names.is_empty(), Unsupported, "these ops are not supported: {}", names.join(", "));
        Ok(())
    }

    fn read_model(
        &mut self,
        model: &'a proto::Model,
        graph: &'a proto::Graph,
    ) -> Result<Vec<(&'a str, NodeId)>> {
        ensure!(!model.opset_import.is_empty(), Format, "the file is truncated, or names no opset");
        let opset = standard_opset(&model.opset_import).unwrap_or(*OPSETS.end());
        let attributes = &HashMap::new();
        let mut scope = Scope { values: HashMap::new(), outer: None, attributes, opset, depth: 0 };
        // Older files list their initializers among the inputs too.
        let stored: HashSet<_> = graph.initializer.iter().map(|own| &own.name).collect();
        for input in graph.input.iter().filter(|own| !stored.contains(&own.name)) {
            let node = self.add_input(input).within(format_args!("the input {:?}", input.name))?;
            scope.values.insert(&input.name, Some(node));
        }
        ensure!(!scope.values.is_empty(), Unsupported, "the model has no input");
        let outputs = self.read_graph(graph, scope)?.into_iter().zip(&graph.output);
        let declare = |(node, output): (NodeId, &'a proto::ValueInfo)| {
            let code = output.tensor_type().map(|own| own.elem_type).filter(|&code| code != 0);
            let dtype = code.map_or(Ok(self.builder.dtype(node)), dtype_of);
            let node = dtype.and_then(|dtype| self.builder.cast(node, dtype));
            node.within(format_args!("the output {:?}", output.name))
                .map(|node| (&*output.name, node))
        };
        outputs.map(declare).collect()
    }

    fn add_input(&self, input: &proto::ValueInfo) -> Result<NodeId> {
        let own = input.tensor_type().ok_or_else(|| error!(Unsupported, "it is not a tensor"))?;
        let dims =
            own.shape.as_ref().ok_or_else(|| error!(Unsupported, "its rank is not stated"))?;
        let position = self.builder.state.borrow().graph.inputs().len();
        let extent = |(axis, dim): (usize, &proto::Dimension)| {
            let name = &dim.dim_param;
            let is_usable = (1..=MAX_AXIS_NAME_BYTES).contains(&name.len())
                && !name.contains(|letter: char| letter == '?' || letter.is_control());
            match dim.dim_value {
                Some(size @ 1..) => Extent::fixed(size as usize),
                _ if is_usable => Extent { size: 0, name: Some(name.clone()) },
                _ => Extent { size: 0, name: Some(format!("input_{position}_axis_{axis}")) },
            }
        };
        let input = Input {
            name: Some(input.name.clone()),
            dtype: dtype_of(own.elem_type)?,
            shape: dims.dim.iter().enumerate().map(extent).collect(),
            max_length: None,
            channels_first: false,
        };
        let mut node = self.builder.add_once(None, Source::Inputs, input)?;
        // An input cannot have a fixed size of 0, so its axis is variable, and a reshape fixes it.
        for axis in (0..dims.dim.len()).filter(|&axis| dims.dim[axis].dim_value == Some(0)) {
            node = self.builder.replace_axes(node, axis..axis + 1, &[0.0.into()])?;
        }
        let is_float = self.builder.dtype(node).is_float();
        if is_float { self.builder.cast(node, self.builder.floats) } else { Ok(node) }
    }

    /// Floats are parameters, unless they are scalars or settings. What an exporter has folded and
    /// named itself is only trained if it is the weight of a layer.
    fn add_initializer(&self, name: &str, stored: Stored) -> Result<NodeId> {
        let is_read_by = |ops: &[&str]| {
            self.readers.get(name).is_some_and(|own| ops.iter().any(|op| own.contains(op)))
        };
        let is_folded = is_generated(name) && !is_read_by(&LAYERS);
        let is_mask =
            |stored: &Stored| stored.numbers().is_ok_and(|mut all| all.any(super::patterns::hides));
        let (shape, state) =
            (stored.shape, if is_folded { Training::Frozen } else { Training::Trained });
        if !stored.dtype.is_float()
            || shape.is_empty()
            || shape.count() == 0
            || is_read_by(&SETTINGS)
            || (is_folded || shape.len() == 4 && !is_read_by(&LAYERS)) && is_mask(&stored)
            || is_folded && stored.uniform().is_some()
        {
            let node = self.builder.constant(&stored)?;
            self.builder.state.borrow_mut().notes.names.insert(node, name.to_owned());
            return Ok(node);
        }
        self.builder.weight(
            Parameter { name: name.to_owned(), stored, state },
            shape,
            Start::Normal(0.0, 0.0),
        )
    }

    fn read_graph(
        &mut self,
        graph: &'a proto::Graph,
        mut scope: Scope<'a, '_>,
    ) -> Result<Vec<NodeId>> {
        ensure!(
            graph.sparse_initializer.is_empty(),
            Unsupported,
            "sparse initializers are not supported"
        );
        for tensor in graph.initializer.iter().filter(|own| self.readers.contains_key(&*own.name)) {
            let node = Stored::read(tensor, self.folder)
                .and_then(|own| self.add_initializer(&tensor.name, own));
            let node = node.within(format_args!("the initializer {:?}", tensor.name))?;
            scope.values.insert(&tensor.name, Some(node));
        }
        self.read_nodes(&graph.node, &mut scope)?;
        graph.output.iter().map(|output| scope.find(&output.name)).collect()
    }

    fn read_nodes(&mut self, nodes: &'a [proto::Node], scope: &mut Scope<'a, '_>) -> Result {
        let (opset, newest) = (scope.opset, OPSETS.end());
        ensure!(
            OPSETS.contains(&opset),
            Unsupported,
            "the opset is {opset}, expected at most {newest}"
        );
        ensure!(
            scope.depth <= MAX_NESTING,
            Unsupported,
            "functions and subgraphs nest more than {MAX_NESTING} deep"
        );
        for node in nodes {
            self.expanded += 1;
            ensure!(
                self.expanded <= MAX_EXPANDED_NODES,
                Unsupported,
                "the file has more than {MAX_EXPANDED_NODES} nodes"
            );
            let name = [&node.name].into_iter().chain(&node.output).find(|name| !name.is_empty());
            let place = format_args!(
                "the {} node {:?}",
                node.op_type.escape_debug(),
                name.map_or("", |own| own)
            );
            let results = self.read_node(node, scope).within(place)?;
            for (name, result) in node.output.iter().zip(results).filter(|own| !own.0.is_empty()) {
                scope.values.insert(name, Some(result));
                self.names.extend((scope.depth == 0).then_some((&**name, result)));
            }
        }
        Ok(())
    }

    fn read_node(&mut self, node: &'a proto::Node, scope: &Scope<'a, '_>) -> Result<Vec<NodeId>> {
        let attribute = |own: &'a proto::Attribute| {
            let value = match &*own.ref_attr_name {
                "" => own,
                name => scope.attributes.get(name)?,
            };
            Some((&*own.name, value, Cell::new(false)))
        };
        let call = Call {
            opset: scope.opset,
            inputs: node.input.iter().map(|name| scope.optional(name)).collect::<Result<_>>()?,
            is_read: node
                .output
                .iter()
                .map(|own| !own.is_empty() && self.readers.contains_key(&**own))
                .collect(),
            folder: self.folder,
            attributes: node.attribute.iter().filter_map(attribute).collect(),
        };
        if let Some(function) = self.function_of(node) {
            return self.read_call(function, &call, scope);
        }
        let op = ops::find(&node.domain, &node.op_type)
            .ok_or_else(|| error!(Unsupported, "the op is not supported"))?;
        let given = call.inputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        ensure!(given <= op.inputs, Unsupported, "input {} is not supported", given - 1);
        let results = match (op.name, call.optional(0).and_then(|x| self.builder.parameter(x))) {
            ("If", _) => self.read_branches(&call, scope)?,
            // PyTorch stores equal weights once, and gives the others their names in this way.
            ("Identity", Some(own)) if node.output.len() == 1 => {
                vec![self.add_initializer(&node.output[0], own.stored)?]
            }
            _ => (op.add)(&self.builder, &call)?,
        };
        call.require_all_read()?;
        if let ("MatMul" | "MatMulInteger" | "Gemm", Some(weight)) = (op.name, node.input.get(1))
            && is_generated(weight)
        {
            self.aliases.extend(node.module().map(|module| (&**weight, module + ".weight")));
        }
        match (results.len()..node.output.len()).find(|&output| call.wants(output)) {
            Some(output) => Err(error!(Unsupported, "output {output} is not supported")),
            None => Ok(results),
        }
    }

    fn read_call(
        &mut self,
        function: &'a proto::Function,
        call: &Call<'a>,
        caller: &Scope,
    ) -> Result<Vec<NodeId>> {
        let defaults = function.attribute_proto.iter().map(|own| (&*own.name, own));
        let attributes =
            &defaults.chain(call.attributes.iter().map(|own| (own.0, own.1))).collect();
        let values =
            function.input.iter().enumerate().map(|(at, name)| (&**name, call.optional(at)));
        let opset = standard_opset(&function.opset_import).unwrap_or(caller.opset);
        let mut scope = Scope {
            values: values.collect(),
            outer: None,
            attributes,
            opset,
            depth: caller.depth + 1,
        };
        self.read_nodes(&function.node, &mut scope)?;
        function.output.iter().map(|name| scope.find(name)).collect()
    }

    /// A condition that is known at once leaves only its branch in the model.
    fn read_branches(&mut self, call: &Call<'a>, scope: &Scope<'a, '_>) -> Result<Vec<NodeId>> {
        let condition = call.number(&self.builder, "the condition", 0)?;
        let graphs = [call.graph("then_branch")?, call.graph("else_branch")?];
        let mut read = |graph| {
            let inner = Scope {
                values: HashMap::new(),
                outer: Some(scope),
                depth: scope.depth + 1,
                ..*scope
            };
            self.read_graph(graph, inner)
        };
        if let Some(condition) = condition.fixed() {
            return read(graphs[usize::from(condition == 0.0)]);
        }
        let (then, otherwise) = (read(graphs[0])?, read(graphs[1])?);
        let condition = self.builder.calculation(condition)?;
        then.into_iter()
            .zip(otherwise)
            .map(|(a, b)| self.builder.add(Branch { condition, values: [a, b] }))
            .collect()
    }
}
