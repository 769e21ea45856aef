use super::expect::*;
use super::{Checked, Op, Operand};
use crate::base::{MAX_RANK, Result, ensure};
use crate::memory::View;

pub trait Kernels {
    fn gather_rows(&mut self, op: Checked<GatherRows>) -> Result;
}

/// `out[i.., j..] = table[indices[i..], j..]`.
pub struct GatherRows {
    pub table: View,
    pub indices: View,
    pub out: View,
}

impl Op for GatherRows {
    fn check(&self) -> Result {
        expect_rank_at_least("table", &self.table, 1)?;
        expect_integer("indices", &self.indices)?;
        expect_dtype("out", &self.out, self.table.dtype())?;
        let row = &self.table.shape()[1..];
        let rank = self.indices.rank() + row.len();
        ensure!(rank <= MAX_RANK, Shape, "out would have rank {rank}, expected at most {MAX_RANK}");
        expect_shape("out", &self.out, &self.indices.shape().iter().chain(row).copied().collect())
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("table", &self.table),
            Operand::input("indices", &self.indices),
            Operand::output("out", &self.out),
        ]
    }
}
