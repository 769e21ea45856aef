use super::expect::*;
use super::{Checked, Op, Operand};
use crate::base::{Dtype, Result, ensure};
use crate::memory::View;

pub trait Kernels {
    fn top_k(&mut self, op: Checked<TopK>) -> Result;
}

/// The `k` largest along an axis, largest first. NaN ranks highest, the two zeros are equal, and
/// ties go to the first index.
pub struct TopK {
    pub x: View,
    pub k: usize,
    pub axis: usize,
    pub values: Option<View>,
    pub indices: Option<View>,
}

impl Op for TopK {
    fn check(&self) -> Result {
        let Self { x, k, axis, .. } = *self;
        expect_float("x", &x)?;
        expect_rank_at_least("x", &x, axis + 1)?;
        ensure!(
            k <= x.shape()[axis],
            Shape,
            "k is {k}, but axis {axis} of x has {} elements",
            x.shape()[axis]
        );
        expect_dtype("values", &self.values, x.dtype())?;
        expect_shape("values", &self.values, &x.shape().with(axis, k))?;
        expect_dtype("indices", &self.indices, Dtype::I64)?;
        expect_shape("indices", &self.indices, &x.shape().with(axis, k))
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("x", &self.x),
            Operand::output("values", &self.values),
            Operand::output("indices", &self.indices),
        ]
    }
}
