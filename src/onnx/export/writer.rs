//! Collects the nodes of a file, and names their values.

use std::cell::RefCell;

use crate::base::{Dims, Dtype, Result};
use crate::onnx::proto::{self, Attribute, kind};
use crate::onnx::tensor::{Stored, code_of};

#[derive(Clone, Copy)]
pub struct Value {
    index: usize,
    pub dtype: Dtype,
}

impl Value {
    pub fn cast(self, writer: &Writer, dtype: Dtype) -> Self {
        match self.dtype == dtype {
            true => self,
            false => {
                writer.node("Cast", &[Some(self)], vec![int("to", code_of(dtype))], &[dtype])[0]
            }
        }
    }
}

/// Its methods take `&self`, so that their calls can nest as the formulas do.
#[derive(Default)]
pub struct Writer {
    names: RefCell<Vec<String>>,
    /// Of the graph or subgraph at hand.
    nodes: RefCell<Vec<proto::Node>>,
}

fn attribute(name: &str, kind: i32) -> Attribute {
    Attribute { name: name.into(), kind, ..Default::default() }
}

pub fn int(name: &str, value: impl TryInto<i64>) -> Attribute {
    Attribute { i: value.try_into().ok(), ..attribute(name, kind::INT) }
}

pub fn float(name: &str, value: f64) -> Attribute {
    Attribute { f: Some(value as f32), ..attribute(name, kind::FLOAT) }
}

pub fn ints(name: &str, values: impl IntoIterator<Item = usize>) -> Attribute {
    Attribute {
        ints: values.into_iter().map(|own| own as i64).collect(),
        ..attribute(name, kind::INTS)
    }
}

pub fn text(name: &str, value: &'static str) -> Attribute {
    Attribute { s: value.into(), ..attribute(name, kind::STRING) }
}

pub fn texts(name: &str, value: &'static str) -> Attribute {
    Attribute { strings: vec![value.into()], ..attribute(name, kind::STRINGS) }
}

pub fn graph_attribute(name: &str, graph: proto::Graph) -> Attribute {
    Attribute { g: Some(Box::new(graph)), ..attribute(name, kind::GRAPH) }
}

pub fn tensor(name: &str, stored: &Stored) -> Result<proto::Tensor> {
    let (dims, data_type) =
        (stored.shape.iter().map(|&size| size as i64).collect(), code_of(stored.dtype));
    Ok(proto::Tensor {
        name: name.into(),
        dims,
        data_type,
        raw_data: stored.bytes()?,
        ..Default::default()
    })
}

pub fn value_info(name: &str, dtype: Dtype, shape: Option<proto::Shape>) -> proto::ValueInfo {
    let tensor_type = Some(proto::TensorType { elem_type: code_of(dtype), shape });
    proto::ValueInfo { name: name.into(), kind: Some(proto::Type { tensor_type }) }
}

impl Writer {
    pub fn named(&self, name: String, dtype: Dtype) -> Value {
        let mut names = self.names.borrow_mut();
        names.push(name);
        Value { index: names.len() - 1, dtype }
    }

    /// Its name has a form that no parameter's has.
    pub fn new_value(&self, label: &str, dtype: Dtype) -> Value {
        let name = format!("/{}/{label}", self.names.borrow().len());
        self.named(name, dtype)
    }

    fn name(&self, value: Value) -> String {
        self.names.borrow()[value.index].clone()
    }

    pub fn rename(&self, value: Value, name: String) {
        let (input, output) = (vec![self.name(value)], vec![name]);
        self.nodes.borrow_mut().push(proto::Node {
            op_type: "Identity".into(),
            input,
            output,
            ..Default::default()
        });
    }

    pub fn take_nodes(&self) -> Vec<proto::Node> {
        self.nodes.take()
    }

    /// Makes a graph of the nodes since [`Self::take_nodes`] gave `outer`.
    pub fn close_subgraph(
        &self,
        outer: Vec<proto::Node>,
        inputs: &[Value],
        outputs: &[Value],
    ) -> proto::Graph {
        let describe = |own: Value| value_info(&self.name(own), own.dtype, None);
        let output = outputs.iter().map(|&own| describe(self.op("Identity", [own]))).collect();
        let (input, node) =
            (inputs.iter().copied().map(describe).collect(), self.nodes.replace(outer));
        proto::Graph { name: "body".into(), node, input, output, ..Default::default() }
    }

    /// Adds a node with an output of each dtype.
    pub fn node(
        &self,
        op: &str,
        inputs: &[Option<Value>],
        attribute: Vec<Attribute>,
        dtypes: &[Dtype],
    ) -> Vec<Value> {
        let outputs: Vec<_> = dtypes.iter().map(|&dtype| self.new_value(op, dtype)).collect();
        let count = inputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        let input = inputs[..count]
            .iter()
            .map(|own| own.map_or(String::new(), |own| self.name(own)))
            .collect();
        let output = outputs.iter().map(|&own| self.name(own)).collect();
        self.nodes.borrow_mut().push(proto::Node {
            op_type: op.into(),
            input,
            output,
            attribute,
            ..Default::default()
        });
        outputs
    }

    /// Adds a node whose one output has the dtype of its first input.
    pub fn with<const N: usize>(
        &self,
        op: &str,
        inputs: [impl Into<Option<Value>>; N],
        attributes: Vec<Attribute>,
    ) -> Value {
        let inputs = inputs.map(Into::into);
        self.node(op, &inputs, attributes, &[inputs[0].map_or(Dtype::F32, |own| own.dtype)])[0]
    }

    pub fn op<const N: usize>(&self, op: &str, inputs: [Value; N]) -> Value {
        self.with(op, inputs, Vec::new())
    }

    pub fn test(&self, op: &str, a: Value, b: Value) -> Value {
        Value { dtype: Dtype::Bool, ..self.op(op, [a, b]) }
    }

    pub fn choose(&self, condition: Value, a: Value, b: Value) -> Value {
        Value { dtype: a.dtype, ..self.op("Where", [condition.cast(self, Dtype::Bool), a, b]) }
    }

    pub fn constant(&self, stored: &Stored) -> Result<Value> {
        let value = Attribute {
            t: Some(Box::new(tensor("", stored)?)),
            ..attribute("value", kind::TENSOR)
        };
        Ok(self.node("Constant", &[], vec![value], &[stored.dtype])[0])
    }

    /// For a few numbers.
    pub fn numbers(
        &self,
        dtype: Dtype,
        shape: impl Into<Dims>,
        numbers: impl IntoIterator<Item = f64>,
    ) -> Value {
        let mut bytes = Vec::new();
        numbers.into_iter().for_each(|number| dtype.encode(number, &mut bytes));
        self.constant(&Stored::held(dtype, shape.into(), bytes)).expect("its bytes are at hand")
    }

    pub fn scalar(&self, dtype: Dtype, number: f64) -> Value {
        self.numbers(dtype, Dims::SCALAR, [number])
    }

    /// `op` on a value and a number.
    pub fn by(&self, op: &str, x: Value, number: f64) -> Value {
        self.op(op, [x, self.scalar(x.dtype, number)])
    }

    pub fn list(&self, integers: &[i64]) -> Value {
        let stored = Stored::held(
            Dtype::I64,
            [integers.len()].into(),
            bytemuck::cast_slice(integers).to_vec(),
        );
        self.constant(&stored).expect("its bytes are at hand")
    }

    /// `op` on a value and a list of integers, as Reshape and Unsqueeze are.
    pub fn listed(&self, op: &str, x: Value, integers: &[i64]) -> Value {
        self.op(op, [x, self.list(integers)])
    }

    /// The sizes of some axes, as a vector.
    pub fn sizes(&self, x: Value, axes: std::ops::Range<usize>) -> Value {
        Value {
            dtype: Dtype::I64,
            ..self.with("Shape", [x], vec![int("start", axes.start), int("end", axes.end)])
        }
    }

    /// The integers below the size of an axis.
    pub fn positions(&self, x: Value, axis: usize) -> Value {
        self.range(self.op("Squeeze", [self.sizes(x, axis..axis + 1)]))
    }

    pub fn range(&self, count: Value) -> Value {
        self.op("Range", [self.scalar(Dtype::I64, 0.0), count, self.scalar(Dtype::I64, 1.0)])
    }

    pub fn concat(&self, parts: &[Value], axis: i64) -> Value {
        let inputs: Vec<_> = parts.iter().copied().map(Some).collect();
        self.node("Concat", &inputs, vec![int("axis", axis)], &[parts[0].dtype])[0]
    }

    pub fn slice(&self, x: Value, axis: i64, [start, end, step]: [i64; 3]) -> Value {
        let [start, end, axis, step] = [start, end, axis, step].map(|own| self.list(&[own]));
        self.op("Slice", [x, start, end, axis, step])
    }

    pub fn part(&self, x: Value, axis: i64, range: std::ops::Range<usize>) -> Value {
        self.slice(x, axis, [range.start as i64, range.end as i64, 1])
    }

    pub fn select(&self, x: Value, axis: i64, index: i64) -> Value {
        self.with("Gather", [x, self.scalar(Dtype::I64, index as f64)], vec![int("axis", axis)])
    }

    pub fn transpose(&self, x: Value, axes: impl IntoIterator<Item = usize>) -> Value {
        self.with("Transpose", [x], vec![ints("perm", axes)])
    }

    /// The axes are kept.
    pub fn reduce(&self, op: &str, x: Value, axis: i64) -> Value {
        self.listed(op, x, &[axis])
    }
}
