//! The values of a program, and where each one lies.

use crate::base::{Dtype, Layout};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ValueId(pub usize);

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// At a byte offset, which the placement sets.
    Arena(usize),
    /// Within another value that is no view, from so many elements after its first.
    View { base: ValueId, offset: usize },
    /// The parameter of that index.
    Weight(usize),
    /// Its copy in half precision.
    HalfWeight(usize),
    /// The gradient of the parameter that starts there in the flat vector. With `adds`, an earlier
    /// instruction of the pass has written it.
    Gradient { start: usize, adds: bool },
    /// The graph's constant of that index.
    Constant(usize),
    /// The program's table of that index.
    Table(usize),
    /// The caller's tensor of that port, read where it is.
    Port(usize),
    /// One of the runner's f64; see [`super::bindings::slot`].
    Slot(usize),
    /// From an element of the statistics of the latest batch.
    BatchStatistic(usize),
    /// From an element of what a stream's recurrences carry. An instruction reads it, and replaces
    /// it with the state after its last position.
    State(usize),
}

#[derive(Clone, Copy)]
pub struct Value {
    pub dtype: Dtype,
    pub layout: Layout,
    pub place: Place,
    /// The number, if it is a scalar of floats that is known when the plan is compiled.
    pub literal: Option<f64>,
    /// Whether it depends on the model's inputs. Floats that only depend on integers, as a mask
    /// does, count as constant.
    pub varies: bool,
    pub is_nonnegative: bool,
}
