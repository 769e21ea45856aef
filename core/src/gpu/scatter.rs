//! Scattering without atomics: the indices are sorted, and each row of the table has one writer.

use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::arguments::{Operand, PACK, Shape, group_width};
use super::driver::BLOCK;
use super::index::{picking_frames, row_pitch};
use super::programs::{FLOATS, family};
use crate::base::Result;
use crate::ops::index::ScatterRows;

family!("scatter", variants: FLOATS, headers: ["sort.cuh"], Arguments: scatter_pieces scatter_rows);

const PIECE: usize = 64;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    row: Shape,
    /// The table and the rows.
    row_operands: [Operand; 2],
    places: Shape,
    /// The indices and the rows.
    place_operands: [Operand; 2],
    table_rows: usize,
    table_pitch: usize,
    accumulates: u64,
    width: usize,
    sorted: usize,
    partials: usize,
    fault: usize,
}

impl Gpu {
    pub(super) fn sum_rows_by_index(&mut self, op: &ScatterRows) -> Result {
        let (count, dtype) = (op.indices.count(), op.rows.dtype().computed());
        if count == 0 {
            return Ok(());
        }
        let [row, places] = picking_frames(&op.table, &op.indices, &op.rows);
        let (pieces, width) = (count.div_ceil(PIECE), group_width(row.shape.packs()));
        let partials = self.temporary(dtype, [pieces, row.shape.packs(), PACK])?;
        let sort = || self.sort(op.indices.dtype(), places.shape, places.operands[0], count);
        let lists = (!op.are_distinct).then(sort).transpose()?;
        let arguments = Arguments {
            row: row.shape,
            row_operands: row.operands,
            places: places.shape,
            place_operands: places.operands,
            table_rows: op.table.shape()[0],
            table_pitch: row_pitch(&op.table),
            accumulates: op.mode as u64,
            width,
            sorted: lists.as_ref().map_or(0, |(sorted, _)| sorted.address),
            partials: partials.address(),
            fault: self.fault.address(),
        };
        let blocks = |groups: usize| groups.div_ceil(BLOCK / width);
        if !op.are_distinct {
            self.launch(&FAMILY, "scatter_pieces", dtype, blocks(pieces - 1), &arguments)?;
        }
        self.launch(&FAMILY, "scatter_rows", dtype, blocks(count), &arguments)
    }
}
