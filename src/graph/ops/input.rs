//! A model's inputs.

use smallvec::SmallVec;

use super::prelude::*;
use crate::base::MAX_RANK;
use crate::graph::Graph;
use crate::graph::stored::Extent;

pub const MAX_AXIS_NAME_BYTES: usize = 64;

pub struct Input {
    pub name: Option<String>,
    pub dtype: Dtype,
    pub shape: Vec<Extent>,
    /// For tokens: the model's context, which bounds axis 1.
    pub max_length: Option<usize>,
    /// See [`Type::channels_first`].
    pub channels_first: bool,
}

/// The sizes that earlier inputs of a batch have given the names.
pub type NamedSizes<'a> = SmallVec<[(&'a str, usize); 16]>;

impl Input {
    fn batched(dtype: Dtype, sample: impl IntoIterator<Item = Extent>) -> Self {
        let batch = Extent { size: 0, name: Some("batch".to_owned()) };
        let shape = [batch].into_iter().chain(sample).collect();
        Self { name: None, dtype, shape, max_length: None, channels_first: false }
    }

    /// An axis that is independent of the other inputs' axes, so its name has the input's position.
    fn own_axis(graph: &Graph, name: &str, usual: usize) -> Extent {
        let name = match graph.inputs().len() {
            0 => name.to_owned(),
            position => format!("{name}_{position}"),
        };
        Extent { size: usual, name: Some(name) }
    }

    /// Floats, of which each sample has that shape.
    pub fn samples(graph: &Graph, shape: Dims) -> Result<Self> {
        let rank = shape.len();
        ensure!(
            rank < MAX_RANK,
            Shape,
            "a sample has rank {rank}, which leaves no axis for the batch"
        );
        ensure!(!shape.contains(&0), Shape, "a sample has shape {shape}, which is empty");
        Ok(Self::batched(graph.dtype(), shape.iter().map(|&size| Extent::fixed(size))))
    }

    /// Of any height and width, of which these are the usual ones.
    pub fn images(graph: &Graph, [channels, height, width]: [usize; 3]) -> Result<Self> {
        let mut input = Self::samples(graph, [channels, height, width].into())?;
        input.shape[2] = Self::own_axis(graph, "height", height);
        input.shape[3] = Self::own_axis(graph, "width", width);
        Ok(Self { channels_first: true, ..input })
    }

    pub fn sequences(graph: &Graph, channels: usize) -> Self {
        Self::batched(graph.dtype(), [Self::own_axis(graph, "length", 0), Extent::fixed(channels)])
    }

    pub fn tokens(graph: &Graph, max_length: usize) -> Self {
        let length = Self::own_axis(graph, "length", max_length);
        Self { max_length: Some(max_length), ..Self::batched(Dtype::I32, [length]) }
    }

    /// One integer for each sample.
    pub fn lengths() -> Self {
        Self::batched(Dtype::I32, [])
    }

    /// Whether it is tokens or vectors of any length, which can be fed in pieces.
    pub fn is_sequence(&self) -> bool {
        let rank = if self.dtype.is_float() { 3 } else { 2 };
        self.shape.len() == rank && self.shape[1].name.is_some()
    }

    pub(in crate::graph) fn variable_axes(&self) -> impl Iterator<Item = (&str, Dim)> {
        self.shape.iter().filter_map(|extent| Some((extent.name.as_deref()?, dim_of(extent))))
    }

    /// Checks the caller's tensor, and adds the sizes that it gives to names.
    pub(in crate::graph) fn check<'a>(
        &'a self,
        tensor: &View,
        sizes: &mut NamedSizes<'a>,
    ) -> Result {
        let (dtype, shape) = (tensor.dtype(), tensor.shape());
        let label = std::fmt::from_fn(|f| match &self.name {
            Some(name) => write!(f, "the input {name:?}"),
            None => f.write_str("an input"),
        });
        ensure!(
            self.dtype.is_float() || dtype.is_integer() || dtype == Dtype::Bool,
            Dtype,
            "{label} has dtype {dtype}, expected integers such as tokens or lengths"
        );
        let mut expected = Dims::SCALAR;
        for (axis, Extent { size, name }) in self.shape.iter().enumerate() {
            let known = sizes.iter().find(|(known, _)| Some(*known) == name.as_deref());
            let known = known.map(|&(_, size)| size).or(name.is_none().then_some(*size));
            let given = shape.get(axis).filter(|_| axis == 0 || shape.len() == self.shape.len());
            expected.push(known.or(given.copied()).unwrap_or(*size.max(&1)));
            sizes.extend(
                name.as_deref().filter(|_| known.is_none()).map(|name| (name, expected[axis])),
            );
        }
        ensure!(
            *shape == expected,
            Shape,
            "{label} has shape {shape}, expected {expected} for the model's {}",
            self.shape.iter().map(dim_of).collect::<Shape>()
        );
        ensure!(
            !(self.channels_first && shape[1..].contains(&0)),
            Shape,
            "{label} has shape {shape}, expected a height and width of at least 1"
        );
        let Some(most) = self.max_length else { return Ok(()) };
        ensure!(
            shape[1] > 0,
            Shape,
            "{label} has shape {shape}, expected [batch, length] with at least one token"
        );
        ensure!(
            shape[1] <= most,
            Shape,
            "{label} has {} tokens per sequence, more than the model's context of {most}",
            shape[1]
        );
        Ok(())
    }
}

fn dim_of(Extent { size, name }: &Extent) -> Dim {
    name.as_ref()
        .map_or((*size).into(), |name| Dim::named(name, Some(*size).filter(|&size| size > 0)))
}

impl Operator for Input {
    fn name(&self) -> &'static str {
        "input"
    }

    fn operands(&self) -> Vec<Operand> {
        Vec::new()
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, _: &Types) -> Result<Type> {
        let Self { dtype, max_length, channels_first, .. } = *self;
        ensure!(dtype.is_ordered(), Dtype, "the dtype is {dtype}, which is only for storage");
        for name in self.shape.iter().filter_map(|extent| extent.name.as_ref()) {
            ensure!(
                (1..=MAX_AXIS_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control),
                Argument,
                "an axis is named {name:?}, expected 1 to {MAX_AXIS_NAME_BYTES} bytes of printable text"
            );
        }
        let shape: Shape = self.shape.iter().map(dim_of).collect();
        shape.check_size(dtype)?;
        shape.usual().bytes(dtype.computed().size())?;
        ensure!(!shape.iter().any(|dim| dim.is(0)), Shape, "the shape {shape} is empty");
        ensure!(max_length != Some(0), Shape, "max_length is 0, expected at least 1");
        ensure!(
            (max_length.is_none() || shape.len() == 2) && (!channels_first || shape.len() == 4),
            Shape,
            "the shape is {shape}, expected 2 axes for tokens or 4 for images"
        );
        Ok(Type { dtype, shape, channels_first })
    }

    fn map_axis(&self, _: &Types, _: Operand, _: usize) -> Axis {
        Axis::Mixed
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        // Wider tokens stay as they are, so that one out of range is reported with its own value.
        let given = lowering.next_port().dtype;
        let is_wider = self.dtype == Dtype::I32 && matches!(given, Dtype::I64 | Dtype::U64);
        Ok(lowering.open_port(if is_wider { given } else { lowering.dtype }))
    }

    fn stored(&self) -> Kind {
        let Self { ref name, dtype, ref shape, max_length, channels_first } = *self;
        Kind::TypedInput {
            name: name.clone(),
            dtype,
            shape: shape.clone(),
            max_length,
            channels_first,
        }
    }
}
