use super::elementwise::Fill;
use super::expect::*;
use super::reduce::{Reduce, ReduceOp};
use super::{Checked, Op, Operand, Sequence, WriteMode};
use crate::base::{Dims, MAX_RANK, Result, ensure};
use crate::memory::View;

pub trait Kernels {
    fn gather_rows(&mut self, op: Checked<GatherRows>) -> Result;
    fn scatter_rows(&mut self, op: Checked<ScatterRows>) -> Result;
    fn encoder(&mut self, op: Checked<Encoder>) -> Result;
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
        expect_picked("out", &self.out, &self.indices, &self.table)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("table", &self.table),
            Operand::input("indices", &self.indices),
            Operand::output("out", &self.out),
        ]
    }
}

/// Each row of `table` that an index names gets the sum of those `rows`, in an order that the
/// indices alone decide and carried in the computed type. The other rows stay as they are.
pub struct ScatterRows {
    pub rows: View,
    pub indices: View,
    /// Whether the caller knows that no index occurs twice, which spares a GPU a sort.
    pub are_distinct: bool,
    pub mode: WriteMode,
    pub table: View,
}

impl Op for ScatterRows {
    fn check(&self) -> Result {
        expect_float("rows", &self.rows)?;
        expect_integer("indices", &self.indices)?;
        expect_rank_at_least("table", &self.table, 1)?;
        expect_dtype_or_wider("table", &self.table, &self.rows)?;
        expect_picked("rows", &self.rows, &self.indices, &self.table)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("rows", &self.rows),
            Operand::input("indices", &self.indices),
            Operand::output("table", &self.table),
        ]
    }
}

/// `out[.., t, :] = token_table[tokens[.., t]] + position_table[positions[.., t]]`.
pub struct Encoder {
    pub tokens: View,
    /// They broadcast to the tokens; without them a token's position is `t`.
    pub positions: Option<View>,
    pub token_table: View,
    pub position_table: Option<View>,
    pub out: View,
}

impl Op for Encoder {
    fn check(&self) -> Result {
        let tables = [
            ("token_table", Some(&self.token_table)),
            ("position_table", self.position_table.as_ref()),
        ];
        check_encoder(&self.tokens, self.positions.as_ref(), tables, ("out", &self.out))?;
        expect_dtype("position_table", &self.position_table, self.token_table.dtype())
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("tokens", &self.tokens),
            Operand::input("positions", &self.positions),
            Operand::input("token_table", &self.token_table),
            Operand::input("position_table", &self.position_table),
            Operand::output("out", &self.out),
        ]
    }
}

/// The gradients of [`Encoder`]; the device composes it of primitives.
pub struct EncoderBackward {
    pub tokens: View,
    pub positions: Option<View>,
    pub dy: View,
    pub mode: WriteMode,
    pub dtoken_table: Option<View>,
    pub dposition_table: Option<View>,
}

impl Op for EncoderBackward {
    fn check(&self) -> Result {
        let tables = [
            ("dtoken_table", self.dtoken_table.as_ref()),
            ("dposition_table", self.dposition_table.as_ref()),
        ];
        check_encoder(&self.tokens, self.positions.as_ref(), tables, ("dy", &self.dy))
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("tokens", &self.tokens),
            Operand::input("positions", &self.positions),
            Operand::input("dy", &self.dy),
            Operand::output("dtoken_table", &self.dtoken_table),
            Operand::output("dposition_table", &self.dposition_table),
        ]
    }
}

impl EncoderBackward {
    /// It must pass its checks.
    pub fn lower(&self, ops: &mut Sequence) -> Result {
        let (mode, shape) = (WriteMode::Accumulate, self.tokens.shape());
        let positions = self.positions.map(|positions| positions.stretched(shape));
        for (table, indices) in
            [(self.dtoken_table, Some(self.tokens)), (self.dposition_table, positions)]
        {
            let Some(table) = table else { continue };
            if self.mode == WriteMode::Overwrite {
                ops.push(Fill::zeros(table))?;
            }
            if let Some(indices) = indices {
                ops.push(ScatterRows { rows: self.dy, indices, are_distinct: false, mode, table })?;
            } else {
                let batched = [shape.without_last(1).count(), shape.width(), table.shape()[1]];
                let (x, out) = (self.dy.stretched(&batched.into()), table.slice(0..shape.width()));
                ops.push(Reduce { op: ReduceOp::Sum, x, axis: Some(0), mode, out })?;
            }
        }
        Ok(())
    }
}

fn check_encoder(
    tokens: &View,
    positions: Option<&View>,
    tables: [(&str, Option<&View>); 2],
    (name, vectors): (&str, &View),
) -> Result {
    let shape = tokens.shape();
    expect_integer("tokens", tokens)?;
    ensure!(
        matches!(shape.len(), 1 | 2),
        Shape,
        "tokens has shape {shape}, expected [length] or [batch, length]"
    );
    expect_positions(positions, shape)?;
    expect_float(name, vectors)?;
    for (table_name, table) in tables {
        let Some(table) = table else { continue };
        ensure!(
            table.rank() == 2,
            Shape,
            "{table_name} has shape {}, expected [rows, channels]",
            table.shape()
        );
        expect_dtype_or_wider(table_name, table, vectors)?;
        expect_picked(name, vectors, tokens, table)?;
    }
    if let ((table_name, Some(table)), None) = (tables[1], positions) {
        let (length, rows) = (shape.width(), table.shape()[0]);
        ensure!(
            length <= rows,
            Shape,
            "there are {length} tokens per sequence, but {table_name} has {rows} positions"
        );
    }
    Ok(())
}

/// Integers that broadcast to the shape.
pub fn expect_positions(positions: Option<&View>, shape: &Dims) -> Result {
    let Some(positions) = positions else { return Ok(()) };
    expect_integer("positions", positions)?;
    expect_broadcast("positions", positions, shape)
}

/// The shape of the indices, followed by that of a row of the table.
fn expect_picked(name: &str, view: &View, indices: &View, table: &View) -> Result {
    let row = &table.shape()[1..];
    let rank = indices.rank() + row.len();
    ensure!(rank <= MAX_RANK, Shape, "{name} would have rank {rank}, expected at most {MAX_RANK}");
    expect_shape(name, view, &indices.shape().iter().chain(row).copied().collect())
}
