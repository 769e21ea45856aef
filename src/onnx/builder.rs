//! The graph while a file is imported. Equal nodes are added once, and arithmetic on small constants
//! is folded. Nodes that a pattern replaces stay, until `finish` leaves them out.

use std::cell::RefCell;
use std::collections::HashMap;

use super::evaluate::Known;
use super::prelude::*;
use super::tensor::Stored;
use crate::base::reserve;
use crate::graph::{Graph, MAX_DECIDING_ELEMENTS, Node, Operator};

/// Its methods take `&self`, so that their calls can nest as the formulas do.
pub struct Builder {
    /// Of the model, and so of nearly all floats.
    pub floats: Dtype,
    /// Whether the file computes in a half type, for which f32 stands here.
    pub widens_halves: bool,
    pub(super) state: RefCell<State>,
}

pub(super) struct State {
    pub graph: Graph,
    /// Of each node.
    sources: Vec<Source>,
    /// By their stored form.
    added: HashMap<Vec<u8>, NodeId>,
    pub parameters: HashMap<NodeId, Parameter>,
    /// The elements of each constant and parameter.
    stored: HashMap<NodeId, Stored>,
    pub known: HashMap<NodeId, Option<Known>>,
    pub ramps: super::patterns::Ramps,
    pub notes: super::ops::quantized::Notes,
}

/// The most variable thing that a node depends on.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Source {
    Constants,
    Sizes,
    Parameters,
    Inputs,
}

#[derive(Clone)]
pub struct Parameter {
    /// As the file has it.
    pub name: String,
    pub stored: Stored,
    pub state: Training,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Training {
    Trained,
    Frozen,
    /// Its elements are the bytes of blocks of Q8_0.
    Quantized,
}

/// An operand of an elementwise op. A number takes the dtype of the other operand.
#[derive(Clone, Copy)]
pub enum Term {
    Node(NodeId),
    Number(f64),
}

impl From<NodeId> for Term {
    fn from(node: NodeId) -> Self {
        Self::Node(node)
    }
}

impl From<f64> for Term {
    fn from(number: f64) -> Self {
        Self::Number(number)
    }
}

macro_rules! arithmetic {
    ($($name:ident: $op:ident),*) => {$(
        pub fn $name(&self, a: impl Into<Term>, b: impl Into<Term>) -> Result<NodeId> {
            self.binary(BinaryOp::$op, a.into(), b.into())
        }
    )*};
}

impl Builder {
    pub fn new(graph: Graph, widens_halves: bool) -> Self {
        let floats = graph.dtype();
        let (sources, added, parameters, stored, known, ramps, notes) = Default::default();
        let state = State { graph, sources, added, parameters, stored, known, ramps, notes };
        Self { floats, widens_halves, state: RefCell::new(state) }
    }

    pub fn node(&self, id: NodeId) -> Node {
        self.state.borrow().graph.nodes()[id].clone()
    }

    /// Looks at a node if it is such a layer.
    pub fn view<O: Operator, R>(&self, id: NodeId, look: impl FnOnce(&O) -> R) -> Option<R> {
        self.node(id).operator_as().map(look)
    }

    pub fn shape(&self, id: NodeId) -> Shape {
        self.state.borrow().graph.nodes()[id].result.shape.clone()
    }

    /// The shape, if none of its axes is variable.
    pub fn fixed_shape(&self, id: NodeId) -> Option<Dims> {
        self.shape(id).iter().map(Dim::fixed).collect()
    }

    pub fn rank(&self, id: NodeId) -> usize {
        self.state.borrow().graph.nodes()[id].result.shape.len()
    }

    pub fn dtype(&self, id: NodeId) -> Dtype {
        self.state.borrow().graph.nodes()[id].result.dtype
    }

    pub fn source(&self, id: NodeId) -> Source {
        self.state.borrow().sources[id]
    }

    pub fn stored(&self, id: NodeId) -> Option<Stored> {
        self.state.borrow().stored.get(&id).cloned()
    }

    pub fn parameter(&self, id: NodeId) -> Option<Parameter> {
        self.state.borrow().parameters.get(&id).cloned()
    }

    pub fn add(&self, operator: impl Operator) -> Result<NodeId> {
        let operands: Vec<_> = operator.operands().iter().map(|own| own.node).collect();
        let key = serde_json::to_vec(&(operator.stored(), &operands)).expect("it is plain data");
        let sources = operands.iter().map(|&operand| self.source(operand));
        let source = sources.fold(Source::Constants, |a, b| if a > b { a } else { b });
        let node = self.add_once(Some(key), source, operator)?;
        Ok(if self.source(node) <= Source::Sizes { self.folded(node)? } else { node })
    }

    /// Without a key it is always new.
    pub(super) fn add_once(
        &self,
        key: Option<Vec<u8>>,
        source: Source,
        operator: impl Operator,
    ) -> Result<NodeId> {
        let state = &mut *self.state.borrow_mut();
        if let Some(&node) = key.as_ref().and_then(|key| state.added.get(key)) {
            return Ok(node);
        }
        let node = state.graph.add(operator)?;
        state.sources.push(source);
        state.added.extend(key.map(|key| (key, node)));
        Ok(node)
    }

    pub fn constant(&self, stored: &Stored) -> Result<NodeId> {
        let shape = stored.shape;
        let dtype = Constant::kept_dtype(self.floats, stored.dtype, &shape);
        let (held, mut bytes) = (stored.bytes_as(dtype)?, Vec::new());
        reserve(&mut bytes, held.len())?;
        bytes.extend_from_slice(&held);
        let is_small = shape.count() <= MAX_DECIDING_ELEMENTS;
        let key = is_small.then(|| [format!("{dtype}{shape}").as_bytes(), &bytes].concat());
        let node = self.add_once(key, Source::Constants, Constant { dtype, shape, bytes })?;
        self.state.borrow_mut().stored.insert(node, Stored::held(dtype, shape, held));
        Ok(node)
    }

    pub fn filled(&self, dtype: Dtype, shape: impl Into<Dims>, number: f64) -> Result<NodeId> {
        let (shape, dtype) = (shape.into(), if dtype.is_float() { Dtype::F64 } else { dtype });
        self.constant(&Stored::of_numbers(dtype, shape, (0..shape.count()).map(|_| number))?)
    }

    pub fn scalar(&self, dtype: Dtype, number: f64) -> Result<NodeId> {
        self.filled(dtype, Dims::SCALAR, number)
    }

    /// It gets its name in the end, when it is known which parameters are used.
    pub fn weight(&self, parameter: Parameter, shape: Dims, start: Start) -> Result<NodeId> {
        let name = self.state.borrow().sources.len().to_string();
        let node = self.add_once(None, Source::Parameters, Weight { name, shape, start })?;
        let state = &mut *self.state.borrow_mut();
        if parameter.state != Training::Quantized {
            state.stored.insert(node, parameter.stored.clone());
        }
        state.parameters.insert(node, parameter);
        Ok(node)
    }

    /// The number, if the node is a constant scalar.
    pub fn literal(&self, id: NodeId) -> Option<f64> {
        let is_constant = self.source(id) == Source::Constants;
        self.stored(id).filter(|own| is_constant && own.shape.is_empty())?.numbers().ok()?.next()
    }

    /// The number that all of a node's elements always are, if there is one.
    pub fn uniform(&self, mut id: NodeId) -> Option<f64> {
        loop {
            let node = self.node(id);
            match node.operator.name() {
                "constant" => return self.stored(id)?.uniform(),
                "expand" | "reshape" | "slice" | "transpose" => id = node.inputs[0],
                "cast" if node.result.dtype == self.floats => id = node.inputs[0],
                _ => return None,
            }
        }
    }

    pub fn cast(&self, x: NodeId, dtype: Dtype) -> Result<NodeId> {
        match self.unrounded_twin(x).filter(|_| dtype.is_float()) {
            _ if self.dtype(x) == dtype => Ok(x),
            Some(twin) => self.cast(twin, dtype),
            None => self.add(Convert { x, dtype }),
        }
    }

    /// Integers become the model's floats, and floats stay as they are.
    pub fn as_floats(&self, x: NodeId) -> Result<NodeId> {
        if self.dtype(x).is_float() { Ok(x) } else { self.cast(x, self.floats) }
    }

    pub fn unary(&self, op: UnaryOp, x: NodeId) -> Result<NodeId> {
        self.add(Activation::new(x, op))
    }

    pub fn clip(&self, x: NodeId, low: f64, high: f64) -> Result<NodeId> {
        self.add(Activation { x, function: Function::Clip(low, high) })
    }

    pub fn round(&self, x: NodeId, rounding: Rounding) -> Result<NodeId> {
        self.add(Round { x, rounding, is_straight_through: false })
    }

    /// A constant of one element becomes a scalar, which kernels take as a number.
    fn operands(&self, terms: [Term; 2]) -> Result<[NodeId; 2]> {
        let nodes = terms.map(|term| if let Term::Node(node) = term { Some(node) } else { None });
        let operand = |term: Term, other: Option<NodeId>| match term {
            Term::Number(number) => {
                self.scalar(other.map_or(self.floats, |other| self.dtype(other)), number)
            }
            Term::Node(node) => {
                let is_single = self.fixed_shape(node).is_some_and(|shape| shape.count() == 1);
                let adds_no_axis = other.is_some_and(|other| self.rank(other) > self.rank(node))
                    || other.is_some_and(|other| {
                        self.rank(other) == self.rank(node) && self.uniform(other).is_none()
                    });
                let is_float = self.dtype(node).is_float();
                match (is_single && adds_no_axis && is_float).then(|| self.uniform(node)).flatten()
                {
                    Some(number) => self.scalar(self.floats, number),
                    None => Ok(node),
                }
            }
        };
        Ok([operand(terms[0], nodes[1])?, operand(terms[1], nodes[0])?])
    }

    pub fn binary(&self, op: BinaryOp, a: Term, b: Term) -> Result<NodeId> {
        let [a, b] = self.operands([a, b])?;
        let plain = self.add(Arithmetic { op, a, b, broadcasts: true })?;
        Ok(self.recognize(plain, op, [a, b])?.unwrap_or(plain))
    }

    arithmetic!(plus: Add, minus: Sub, times: Mul, over: Div, least: Min, most: Max);

    pub fn compare(&self, op: CompareOp, a: NodeId, b: impl Into<Term>) -> Result<NodeId> {
        let [a, b] = self.operands([a.into(), b.into()])?;
        self.add(Comparison { op, a, b })
    }

    pub fn choose(
        &self,
        condition: NodeId,
        a: impl Into<Term>,
        b: impl Into<Term>,
    ) -> Result<NodeId> {
        let [a, b] = self.operands([a.into(), b.into()])?;
        self.add(Choice { condition, a, b })
    }

    /// Keeps the axes.
    pub fn reduce(&self, op: ReduceOp, x: NodeId, axes: &[usize]) -> Result<NodeId> {
        let axes: Vec<_> = axes.iter().map(|&axis| axis as i32).collect();
        if axes.is_empty() { Ok(x) } else { self.add(Reduction { op, x, axes, keeps_axes: true }) }
    }
}
