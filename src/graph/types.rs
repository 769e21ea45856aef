//! What a graph knows of a node's value, and the checks from which operators infer that.

use std::collections::HashMap;
use std::fmt;
use std::ops::{Deref, DerefMut};

use super::NodeId;
use super::dim::Dim;
use crate::base::{Dims, Dtype, MAX_RANK, Result, ensure, error};

#[derive(Clone, Default)]
pub struct Shape(Vec<Dim>);

impl Shape {
    /// With each variable axis at its usual size.
    pub fn usual(&self) -> Dims {
        self.iter().map(Dim::usual).collect()
    }

    pub fn with(&self, axis: usize, dim: impl Into<Dim>) -> Self {
        let mut shape = self.clone();
        shape[axis] = dim.into();
        shape
    }

    pub fn with_last(&self, dim: impl Into<Dim>) -> Self {
        self.with(self.len() - 1, dim)
    }

    pub fn without(&self, axis: usize) -> Self {
        self[..axis].iter().chain(&self[axis + 1..]).cloned().collect()
    }

    /// The last axis; a scalar counts as a row of one.
    pub fn width(&self) -> Dim {
        self.last().cloned().unwrap_or(1.into())
    }

    /// Resolves an axis that may count from the end.
    pub fn axis(&self, axis: i32) -> Result<usize> {
        let rank = self.len() as i32;
        ensure!(
            (-rank..rank).contains(&axis),
            Shape,
            "axis {axis} is out of range for shape {self}"
        );
        Ok(axis.rem_euclid(rank) as usize)
    }

    /// Whether some input makes the two equal.
    pub fn may_equal(&self, other: &Self) -> bool {
        self.len() == other.len() && !self.iter().zip(other.iter()).any(|(a, b)| a.differs(b))
    }

    /// The shape to which NumPy's rules stretch both.
    pub fn broadcast(&self, other: &Self) -> Option<Self> {
        let (mut long, short) =
            if self.len() >= other.len() { (self.clone(), other) } else { (other.clone(), self) };
        for (dim, other) in long.iter_mut().rev().zip(short.iter().rev()) {
            if other.is(1) {
                continue;
            }
            if !dim.is(1) && dim.differs(other) {
                return None;
            }
            if dim.is(1) || other.fixed().is_some() {
                *dim = other.clone();
            }
        }
        Some(long)
    }

    pub fn expect(&self, name: &str, expected: impl Into<Self>) -> Result {
        let expected = expected.into();
        ensure!(self.may_equal(&expected), Shape, "{name} has shape {self}, expected {expected}");
        Ok(())
    }

    /// The size of an axis that a layer's parameters depend on.
    pub fn size_of(&self, name: &str, axis: usize) -> Result<usize> {
        self.get(axis).map_or(Some(1), Dim::given).ok_or_else(|| {
            error!(
                Shape,
                "{name} has shape {self}, but the layer needs a fixed size for axis {axis}"
            )
        })
    }

    pub(super) fn check_size(&self, dtype: Dtype) -> Result {
        let rank = self.len();
        ensure!(rank <= MAX_RANK, Shape, "the result has rank {rank}, expected at most {MAX_RANK}");
        let least: Dims = self.iter().map(|dim| dim.fixed().unwrap_or(1)).collect();
        least.bytes(dtype.computed().size()).map(drop)
    }
}

impl Deref for Shape {
    type Target = Vec<Dim>;

    fn deref(&self) -> &Vec<Dim> {
        &self.0
    }
}

impl DerefMut for Shape {
    fn deref_mut(&mut self) -> &mut Vec<Dim> {
        &mut self.0
    }
}

impl<D: Into<Dim>> FromIterator<D> for Shape {
    fn from_iter<I: IntoIterator<Item = D>>(dims: I) -> Self {
        Self(dims.into_iter().map(Into::into).collect())
    }
}

impl<D: Into<Dim>, const RANK: usize> From<[D; RANK]> for Shape {
    fn from(dims: [D; RANK]) -> Self {
        dims.into_iter().collect()
    }
}

impl From<Dims> for Shape {
    fn from(dims: Dims) -> Self {
        dims.iter().copied().collect()
    }
}

impl From<&Shape> for Shape {
    fn from(shape: &Self) -> Self {
        shape.clone()
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}]", self.iter().map(Dim::to_string).collect::<Vec<_>>().join(", "))
    }
}

#[derive(Clone)]
pub struct Type {
    /// A value of the model's own dtype is computed in the model's precision.
    pub dtype: Dtype,
    pub shape: Shape,
    /// Whether axis 1 is known to be channels, as after a convolution. A loss over classes then
    /// takes that axis for the classes, and not the last.
    pub channels_first: bool,
}

impl Type {
    pub fn new(dtype: Dtype, shape: impl Into<Shape>) -> Self {
        Self { dtype, shape: shape.into(), channels_first: false }
    }

    /// Another shape whose axes mean the same.
    pub fn resized(&self, shape: Shape) -> Self {
        let channels_first = self.channels_first && shape.len() == self.shape.len();
        Self { dtype: self.dtype, shape, channels_first }
    }

    pub fn with_dtype(self, dtype: Dtype) -> Self {
        Self { dtype, ..self }
    }

    /// The result of an elementwise op on the two, by PyTorch's rules of promotion. As there, a
    /// scalar does not widen a float tensor.
    pub fn combined(&self, names: [&str; 2], other: &Self) -> Result<Self> {
        let (a, b) = (&self.shape, &other.shape);
        let shape = a.broadcast(b).ok_or_else(|| {
            let [first, second] = names;
            error!(
                Shape,
                "{first} has shape {a} and {second} has shape {b}, which do not broadcast"
            )
        })?;
        let dtype = match (self.dtype.is_float() && other.dtype.is_float(), a.len(), b.len()) {
            (true, 0, 1..) => other.dtype,
            (true, 1.., 0) => self.dtype,
            _ => promoted(self.dtype, other.dtype),
        };
        let is_kept = |own: &Self| own.channels_first && own.shape.len() == shape.len();
        Ok(Self { dtype, channels_first: is_kept(self) || is_kept(other), shape })
    }
}

/// The narrowest dtype of the higher kind that holds both, where floats are above integers.
pub fn promoted(a: Dtype, b: Dtype) -> Dtype {
    match (a, b) {
        _ if a == b => a,
        (Dtype::Bool, other) | (other, Dtype::Bool) => other,
        _ if a.is_float() != b.is_float() => [b, a][usize::from(a.is_float())],
        (Dtype::F64, _) | (_, Dtype::F64) => Dtype::F64,
        _ if a.is_float() => Dtype::F32,
        (Dtype::U64, Dtype::U8) | (Dtype::U8, Dtype::U64) => Dtype::U64,
        _ if a.size().max(b.size()) == 8 => Dtype::I64,
        _ => Dtype::I32,
    }
}

/// What is known of a calculation's result. In a plan it is always exact.
#[derive(Clone)]
pub enum Number {
    Exact(f64),
    /// An integer that follows from the variable axes.
    Size(Dim),
    Unknown,
}

impl Number {
    pub fn of(dim: Dim) -> Self {
        dim.fixed().map_or(Self::Size(dim), |size| Self::Exact(size as f64))
    }

    pub fn exact(&self) -> Option<f64> {
        if let Self::Exact(number) = *self { Some(number) } else { None }
    }

    /// The number as the size of an axis.
    pub fn dim(&self) -> Result<Dim> {
        Ok(match self {
            &Self::Exact(size) => {
                let is_size = size >= 0.0 && size.fract() == 0.0 && size < i64::MAX as f64;
                ensure!(is_size, Shape, "a size is {size}, expected an integer of at least 0");
                (size as usize).into()
            }
            Self::Size(dim) => dim.clone(),
            Self::Unknown => Dim::unknown(),
        })
    }

    pub fn known_dim(&self) -> Option<Dim> {
        self.dim().ok().filter(|_| !matches!(self, Self::Unknown))
    }
}

/// What one batch makes of a graph's variable sizes.
#[derive(Default)]
pub struct Actual {
    pub sizes: HashMap<String, Dim>,
    pub numbers: HashMap<NodeId, Number>,
}

/// What an operator infers its type from. Sizes are symbolic while a graph is built, and actual
/// when a plan is compiled.
pub struct Types<'a> {
    /// The model's own.
    pub dtype: Dtype,
    pub lookup: &'a dyn Fn(NodeId) -> Type,
    /// The sizes that the inputs have named.
    pub sizes: &'a HashMap<String, Dim>,
    /// Of the nodes that are calculations.
    pub numbers: &'a HashMap<NodeId, Number>,
}

impl Types<'_> {
    pub fn of(&self, node: NodeId) -> Type {
        (self.lookup)(node)
    }

    pub fn number(&self, node: NodeId) -> Number {
        self.numbers.get(&node).cloned().unwrap_or(Number::Unknown)
    }

    pub fn require_number(&self, node: NodeId) -> Result {
        let is_number = self.numbers.contains_key(&node);
        ensure!(is_number, Argument, "node {node} is not a size or a value calculated from sizes");
        Ok(())
    }

    /// A calculation, as the size of an axis.
    pub fn size(&self, node: NodeId) -> Result<Dim> {
        self.require_number(node).and_then(|()| self.number(node).dim())
    }

    pub fn floats(&self, name: &str, node: NodeId) -> Result<Type> {
        let own = self.of(node);
        ensure!(
            own.dtype.is_float(),
            Dtype,
            "{name} has dtype {}, expected a floating-point dtype",
            own.dtype
        );
        Ok(own)
    }

    /// The floats of a layer's operand, which the layer converts to the model's dtype.
    pub fn layer_input(&self, name: &str, node: NodeId) -> Result<Type> {
        self.floats(name, node).map(|own| own.with_dtype(self.dtype))
    }

    /// A layer's operand of (batch, length, channels).
    pub fn sequence(&self, name: &str, node: NodeId) -> Result<Type> {
        let own = self.layer_input(name, node)?;
        let shape = &own.shape;
        ensure!(
            shape.len() == 3,
            Shape,
            "{name} has shape {shape}, expected [batch, length, channels]"
        );
        Ok(Type::new(own.dtype, shape))
    }

    pub fn integers(&self, name: &str, node: NodeId) -> Result<Type> {
        let own = self.of(node);
        ensure!(
            own.dtype.is_integer(),
            Dtype,
            "{name} has dtype {}, expected an integer dtype",
            own.dtype
        );
        Ok(own)
    }

    /// Checks an operand of floats, if it is there.
    pub fn expect(
        &self,
        name: &str,
        node: impl Into<Option<NodeId>>,
        shape: impl Into<Shape>,
    ) -> Result {
        node.into().map_or(Ok(()), |node| self.floats(name, node)?.shape.expect(name, shape))
    }

    /// For the layers whose kernels compute in f32 alone.
    pub fn require_narrow(&self, layer: &str) -> Result {
        ensure!(
            self.dtype != Dtype::F64,
            Dtype,
            "the model's dtype is f64, but {layer} takes f32, f16 or bf16"
        );
        Ok(())
    }
}
