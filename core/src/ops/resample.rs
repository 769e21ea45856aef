//! Weighted sums of a few positions along one axis. Tables say which, so this one kernel resizes
//! with every filter, and computes the gradient of that from the transposed tables.

use super::expect::*;
use super::{Checked, Op, Operand};
use crate::base::{Dims, Dtype, Layout, Result, ensure};
use crate::memory::View;

pub trait Kernels {
    fn resample(&mut self, op: Checked<Resample>) -> Result;
}

/// `out[.., o, ..]` is the sum over the taps `t` of `weights[o, t] * x[.., indices[o, t], ..]`, in
/// that order. An index that is out of range ends the taps of its position.
pub struct Resample {
    pub x: View,
    pub axis: usize,
    pub indices: View,
    pub weights: View,
    pub out: View,
}

impl Resample {
    pub fn taps(&self) -> usize {
        self.indices.shape()[1]
    }

    /// The first position of `x`, the first index and the first weight, each in the shape of `out`.
    /// Neither `x` nor the tables may be empty.
    pub fn starts(&self) -> [View; 3] {
        let shape = *self.out.shape();
        let along_axis = |table: &View| {
            let strides = Dims::zeros(shape.len()).with(self.axis, table.strides()[0]);
            table.part(0, Layout { shape, strides })
        };
        let first = self.x.narrowed(self.axis, 0..1).stretched(&shape);
        [first, along_axis(&self.indices), along_axis(&self.weights)]
    }
}

impl Op for Resample {
    fn check(&self) -> Result {
        let Self { x, axis, indices, weights, out } = self;
        expect_float("x", x)?;
        expect_rank_at_least("x", x, axis + 1)?;
        expect_dtype("indices", indices, Dtype::I64)?;
        expect_dtype("weights", weights, x.dtype().computed())?;
        let table = indices.shape();
        ensure!(
            table.len() == 2 && table[1] > 0,
            Shape,
            "indices has shape {table}, expected [positions, taps] with at least one tap"
        );
        ensure!(
            x.shape()[*axis] > 0,
            Shape,
            "x has shape {}, so there is nothing to sample along axis {axis}",
            x.shape()
        );
        expect_shape("weights", weights, table)?;
        expect_dtype_or_wider("out", out, x)?;
        expect_shape("out", out, &x.shape().with(*axis, table[0]))
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("x", &self.x),
            Operand::input("indices", &self.indices),
            Operand::input("weights", &self.weights),
            Operand::output("out", &self.out),
        ]
    }
}
