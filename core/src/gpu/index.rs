use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::arguments::{Frame, Operand, PACK, Shape, bits_type, group_width, whole};
use super::driver::BLOCK;
use super::programs::{Variant, family};
use crate::base::{Dtype, Result};
use crate::memory::View;
use crate::ops::Checked;
use crate::ops::index::*;

/// Gathering moves bits, as integers.
const VARIANTS: &[Variant] = &[
    Variant::of(Dtype::F32),
    Variant::of(Dtype::F64),
    Variant::of(Dtype::I32),
    Variant::of(Dtype::I64),
];

family!("index", variants: VARIANTS, headers: [], Gather: gather_rows, Encode: encoder);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Gather {
    row: Shape,
    /// The table and the output.
    row_operands: [Operand; 2],
    places: Shape,
    /// The indices and the output.
    place_operands: [Operand; 2],
    table_rows: usize,
    table_pitch: usize,
    width: usize,
    fault: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Table {
    address: usize,
    dtype: u64,
    rows: usize,
    pitch: usize,
    stride: usize,
}

impl Table {
    fn new(view: View) -> Self {
        Self {
            address: view.address(),
            dtype: view.dtype() as u64,
            rows: view.shape()[0],
            pitch: row_pitch(&view),
            stride: view.strides()[1],
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Encode {
    places: Shape,
    /// The tokens, the positions and the output.
    operands: [Operand; 3],
    /// Of the tokens and of the positions.
    tables: [Table; 2],
    has_position_table: u64,
    length: usize,
    channels: usize,
    out_stride: usize,
    width: usize,
    fault: usize,
}

/// In bytes. A table of one row may have any stride.
pub fn row_pitch(table: &View) -> usize {
    table.strides()[0].wrapping_mul(table.dtype().size())
}

/// One row in a table, and in the rows that the indices pick; and then the indices, beside where
/// those rows start.
pub fn picking_frames(table: &View, indices: &View, rows: &View) -> [Frame<2>; 2] {
    let (layout, leading) = (rows.layout(), indices.rank());
    [
        Frame::unordered([
            Some((table, table.layout().without_first(1))),
            Some((rows, layout.without_first(leading))),
        ]),
        Frame::singles([whole(indices), Some((rows, layout.without_last(rows.rank() - leading)))]),
    ]
}

impl Kernels for Gpu {
    fn scatter_rows(&mut self, op: Checked<ScatterRows>) -> Result {
        if self.follow(|products| products.scatter(&op)) {
            return Ok(());
        }
        self.sum_rows_by_index(&op)
    }

    fn encoder(&mut self, op: Checked<Encoder>) -> Result {
        let (out, channels) = (&op.out, op.out.shape().width());
        let Frame { shape: places, operands } = Frame::singles([
            whole(&op.tokens),
            whole(&op.positions),
            Some((out, out.layout().without_last(1))),
        ]);
        let width = group_width(channels.div_ceil(PACK));
        let arguments = Encode {
            places,
            operands,
            tables: [Some(op.token_table), op.position_table]
                .map(|table| table.map(Table::new).unwrap_or_default()),
            has_position_table: op.position_table.is_some().into(),
            length: op.tokens.shape().width(),
            channels,
            out_stride: out.strides().width(),
            width,
            fault: self.fault.address(),
        };
        let blocks = op.tokens.count().div_ceil(BLOCK / width);
        self.launch(&FAMILY, "encoder", out.dtype(), blocks, &arguments)
    }

    fn gather_rows(&mut self, op: Checked<GatherRows>) -> Result {
        let (table, dtype) = (&op.table, op.table.dtype());
        let [row, places] = picking_frames(table, &op.indices, &op.out);
        let width = group_width(row.shape.packs());
        let arguments = Gather {
            row: row.shape,
            row_operands: row.operands.map(|operand| operand.as_bits(dtype)),
            places: places.shape,
            place_operands: places.operands,
            table_rows: table.shape()[0],
            table_pitch: row_pitch(table),
            width,
            fault: self.fault.address(),
        };
        self.launch(
            &FAMILY,
            "gather_rows",
            bits_type(dtype),
            op.indices.count().div_ceil(BLOCK / width),
            &arguments,
        )
    }
}
