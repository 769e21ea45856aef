//! The ops that the thread with a product's output can apply to it. Each method returns `None`, and
//! changes nothing, if the op does not fit. The kernel applies them in the order of this file.

use super::arguments::Part;
use super::{Gathered, TILE, is_matrix};
use crate::base::Dtype;
use crate::gpu::chain::takes_cast;
use crate::gpu::matrix::Matrix;
use crate::gpu::rope::{MAX_PAIRS, turns_from};
use crate::memory::View;
use crate::ops::WriteMode;
use crate::ops::elementwise::Cast;
use crate::ops::gate::Swiglu;
use crate::ops::index::ScatterRows;
use crate::ops::norm::Residual;
use crate::ops::rope::Rope;

impl Gathered {
    /// The number of the part that has written this view and has only been activated so far.
    fn plain_part(&self, view: &View) -> Option<usize> {
        let own = &self.arguments;
        self.uncopied_part(view).filter(|&number| {
            own.parts[number].pairing == 0 && own.is_gated == 0 && own.addend.access == 0
        })
    }

    fn uncopied_part(&self, view: &View) -> Option<usize> {
        self.results.iter().zip(&self.arguments.parts).position(|((out, copy), part)| {
            part.out.access != 0 && copy.is_none() && part.has_table == 0 && is_matrix(view, out)
        })
    }

    /// Whether the view is one i64 for each row, at the address of any that it has already.
    fn takes_numbers(&self, numbers: &View, known: usize) -> bool {
        numbers.dtype() == Dtype::I64
            && numbers.is_packed()
            && numbers.count() == self.arguments.rows as usize
            && [0, numbers.address()].contains(&known)
    }

    fn takes_heads_of(&self, channels: usize) -> bool {
        [0, channels].contains(&self.arguments.channels)
    }

    pub(super) fn add_residual(&mut self, x: &View, residual: &Residual) -> Option<()> {
        let out = self.results[self.plain_part(&residual.sum)?].0;
        let [own, other] =
            if is_matrix(x, &out) { [x, &residual.addend] } else { [&residual.addend, x] };
        let addend = other.as_rows().filter(|addend| addend.shape() == out.shape())?;
        (self.results.len() == 1 && is_matrix(own, &out)).then_some(())?;
        self.take_on(&[Some(&addend)], &[])?;
        self.arguments.addend = Matrix::new(&addend);
        Some(())
    }

    pub fn gate(&mut self, op: &Swiglu) -> Option<()> {
        let numbers = [&op.gate, &op.up, &op.out].map(|view| self.plain_part(view));
        let form = |part: &Part| (part.outputs, part.quantized.form(), part.dense.form());
        let [gate, up, _] = &mut self.arguments.parts;
        let suits = numbers == [0, 1, 0].map(Some) && self.results.len() == 2;
        (suits && form(gate) == form(up)).then_some(())?;
        (gate.tiles, up.tiles) = (gate.outputs.div_ceil(TILE as u32 / 2), 0);
        self.arguments.is_gated = 1;
        Some(())
    }

    pub fn turn(&mut self, op: &Rope) -> Option<()> {
        let (number, positions) = (self.plain_part(&op.x)?, op.positions?);
        let (channels, turns) = (op.x.shape().width(), turns_from(op, 0));
        let suits = self.plain_part(&op.out) == Some(number)
            && op.x.shape().without_last(2).count() == self.arguments.rows as usize
            && self.takes_numbers(&positions, self.arguments.positions)
            && (self.arguments.positions == 0 || self.arguments.turns == turns)
            && self.takes_heads_of(channels)
            && op.rotation.turned(channels) == channels
            && channels <= 2 * MAX_PAIRS
            && channels.is_multiple_of(TILE);
        suits.then(|| self.take_on(&[Some(&positions)], &[]))??;
        let own = &mut self.arguments;
        (own.channels, own.positions, own.turns) = (channels, positions.address(), turns);
        own.parts[number].pairing = 1 + op.rotation.pairing as u16;
        Some(())
    }

    pub fn cast(&mut self, op: &Cast) -> Option<()> {
        let number = self.uncopied_part(&op.src)?;
        let copy =
            op.dst.as_rows().filter(|copy| copy.shape() == self.results[number].0.shape())?;
        let suits = op.src.shape() == op.dst.shape() && takes_cast(op.src.dtype(), copy.dtype());
        suits.then(|| self.take_on(&[], &[Some(&copy)]))??;
        (self.results[number].1, self.arguments.parts[number].copy) =
            (Some(copy), Matrix::new(&copy));
        Some(())
    }

    pub fn scatter(&mut self, op: &ScatterRows) -> Option<()> {
        let is_copy = |(_, copy): &(View, Option<View>)| {
            copy.as_ref().is_some_and(|copy| is_matrix(&op.rows, copy))
        };
        let number = self.uncopied_part(&op.rows).or(self.results.iter().position(is_copy))?;
        let (table, own) = (&op.table, &self.arguments);
        let (&[rows, _, channels], &[row_stride, head_stride, 1]) =
            (&table.shape()[..], &table.strides()[..])
        else {
            return None;
        };
        let size = table.dtype().size();
        let layout = [rows, row_stride.wrapping_mul(size), head_stride.wrapping_mul(size)];
        let suits = op.are_distinct
            && op.mode == WriteMode::Overwrite
            && table.dtype() == op.rows.dtype()
            && own.parts[number].has_table == 0
            && self.takes_numbers(&op.indices, own.indices)
            && (own.indices == 0 || own.table_layout == layout)
            && self.takes_heads_of(channels);
        suits.then(|| self.take_on(&[Some(&op.indices)], &[Some(table)]))??;
        let own = &mut self.arguments;
        (own.channels, own.indices, own.table_layout) = (channels, op.indices.address(), layout);
        (own.parts[number].table, own.parts[number].has_table) = (table.address(), 1);
        Some(())
    }
}
