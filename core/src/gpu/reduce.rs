use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::arguments::{
    Frame, Operand, Shape, address_of, group_width, per_row, streaming_pack, whole,
};
use super::constants::{Collector, Streaming};
use super::driver::BLOCK;
use super::programs::{NUMBERS, family};
use crate::base::{Axes, Axis, Dims, Dtype, Layout, Result};
use crate::memory::View;
use crate::ops::reduce::*;
use crate::ops::{Checked, WriteMode};

family!("reduce", variants: NUMBERS, streaming: true, headers: ["activation.cuh"], Arguments: reduce_rows reduce_columns reduce_parts);

/// The kernels' op after those of [`ReduceOp`].
const NORM: u64 = 7;
/// Short parts keep the error of a sum small, and give a few long sums enough blocks.
const PART_PACKS: usize = 16 * BLOCK;
const PART_ROWS: usize = 128;
/// The packs of columns that a block sums.
const BAND: usize = 32;
/// Of the largest reducer.
const PARTIAL_BYTES: usize = 24;

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Arguments {
    kept: Shape,
    /// Where the terms start, and the outputs.
    kept_operands: [Operand; 2],
    terms: Shape,
    term_operands: [Operand; 2],
    op: u64,
    accumulates: u64,
    has_parts: u64,
    parts: usize,
    part_len: usize,
    width: usize,
    partials: usize,
    partial_steps: [usize; 2],
}

impl Streaming for Arguments {
    fn name_constants(&self, constants: &mut Collector) {
        constants.frame(&self.kept, &self.kept_operands);
        constants.frame(&self.terms, &self.term_operands);
        [&self.op, &self.accumulates, &self.has_parts]
            .into_iter()
            .for_each(|own| constants.word(own));
        constants.uses_op(self.op);
    }
}

impl Arguments {
    /// For a kernel that computes in `dtype`.
    fn new((op, dtype): (u64, Dtype), x: &View, kept: Frame<2>, terms: Frame<2>) -> Self {
        let pack = streaming_pack(dtype, x.dtype().is_half());
        let [mut kept, mut terms] = [kept, terms].map(|frame| frame.in_packs(pack));
        // An output's terms start at an element of the other frame.
        let (starts, x) = (&mut kept.operands[0], &mut terms.operands[0]);
        starts.allow_step(x.strides[0], pack);
        let moving_axes =
            (0..kept.shape.rank as usize).filter(|&axis| kept.shape.extents[axis] > 1);
        moving_axes.for_each(|axis| x.allow_step(starts.strides[axis], pack));
        Self {
            kept: kept.shape,
            kept_operands: kept.operands,
            terms: terms.shape,
            term_operands: terms.operands,
            op,
            ..Default::default()
        }
    }

    fn into_one(op: (u64, Dtype), x: &View, terms: Frame<2>, out: &View) -> Self {
        let scalar = Layout::packed(Dims::SCALAR);
        Self::new(op, x, Frame::singles([Some((x, scalar)), Some((out, scalar))]), terms)
    }
}

impl Gpu {
    /// The sum of partial results that another kernel left in the workspace.
    pub(super) fn add_up(
        &mut self,
        x: &View,
        axis: Option<usize>,
        mode: WriteMode,
        out: &View,
    ) -> Result {
        self.reduce_in(x.dtype(), &Reduce { op: ReduceOp::Sum, x: *x, axis, mode, out: *out })
    }

    fn reduce_in(&mut self, dtype: Dtype, op: &Reduce) -> Result {
        let (x, out) = (&op.x, &op.out);
        if out.count() == 0 {
            return Ok(());
        }
        let by_index = matches!(op.op, ReduceOp::ArgMin | ReduceOp::ArgMax);
        let (arguments, down_columns) = match op.axis {
            None => {
                let terms = if by_index {
                    Frame::ordered([whole(x), None])
                } else {
                    Frame::unordered([whole(x), None])
                };
                (Arguments::into_one((op.op as u64, dtype), x, terms, out), false)
            }
            Some(axis) => {
                let placed = [whole(x), per_row(out, x, axis)]
                    .map(|placed| placed.map(|(view, layout)| (view, layout.without(axis))));
                let axes = Axes::unordered(
                    placed.each_ref().map(|placed| &placed.as_ref().expect("both are there").1),
                );
                let line =
                    Layout { shape: [op.length()].into(), strides: [x.strides()[axis]].into() };
                let down_columns = axes[0].extent >= 8 && axes[0].strides[0] < x.strides()[axis];
                let kept = match down_columns {
                    true => Frame::with_strip(&placed, axes[0], &axes[1..]),
                    false => Frame::with_strip(&placed, Axis::SINGLE, &axes),
                };
                let terms = Frame::ordered([Some((x, line)), None]);
                (Arguments::new((op.op as u64, dtype), x, kept, terms), down_columns)
            }
        };
        self.fold(dtype, Arguments { accumulates: op.mode as u64, ..arguments }, down_columns)
    }

    fn fold(&mut self, dtype: Dtype, arguments: Arguments, down_columns: bool) -> Result {
        let Arguments { kept, terms, .. } = arguments;
        let outputs = kept.strips * kept.length();
        let (len, part_len) =
            if down_columns { (terms.length(), PART_ROWS) } else { (terms.packs(), PART_PACKS) };
        let parts = len.div_ceil(part_len).max(1);
        let partials =
            (parts > 1).then(|| self.temporary(Dtype::U8, [outputs, parts, PARTIAL_BYTES]));
        let partials = partials.transpose()?;
        let width = group_width(len.min(32).max(len / 4));
        let arguments = Arguments {
            has_parts: partials.is_some().into(),
            parts,
            part_len,
            width,
            partials: address_of(partials.as_deref().copied()),
            partial_steps: if down_columns { [1, outputs] } else { [parts, 1] },
            ..arguments
        };
        match down_columns {
            true => self.stream(
                &FAMILY,
                "reduce_columns",
                dtype,
                kept.packs().div_ceil(BAND) * parts,
                &arguments,
            )?,
            false => self.stream(
                &FAMILY,
                "reduce_rows",
                dtype,
                (outputs * parts).div_ceil(BLOCK / width),
                &arguments,
            )?,
        }
        let width = group_width(parts);
        let blocks = if parts > 1 { outputs.div_ceil(BLOCK / width) } else { 0 };
        self.stream(&FAMILY, "reduce_parts", dtype, blocks, &Arguments { width, ..arguments })
    }
}

impl Kernels for Gpu {
    fn reduce(&mut self, op: Checked<Reduce>) -> Result {
        let totals = matches!(op.op, ReduceOp::Sum | ReduceOp::Prod | ReduceOp::Mean);
        self.reduce_in(if totals { op.out.dtype() } else { op.x.dtype() }, &op)
    }

    fn dot(&mut self, op: Checked<Dot>) -> Result {
        let dtype = if op.x.dtype().is_float() { op.x.dtype() } else { op.out.dtype() };
        let terms = Frame::unordered([whole(&op.x), whole(&op.y)]);
        self.fold(
            dtype,
            Arguments::into_one((ReduceOp::Sum as u64, dtype), &op.x, terms, &op.out),
            false,
        )
    }

    fn norm(&mut self, op: Checked<Norm>) -> Result {
        self.fold(
            op.x.dtype(),
            Arguments::into_one(
                (NORM, op.x.dtype()),
                &op.x,
                Frame::unordered([whole(&op.x), None]),
                &op.out,
            ),
            false,
        )
    }
}
