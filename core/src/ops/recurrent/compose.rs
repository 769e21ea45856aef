//! A pass over a sequence is a back end's sweep, and products over all steps at once.

use super::*;
use crate::ops::WriteMode::Overwrite;
use crate::ops::compose::{Composer, scratch_for_rows};
use crate::ops::elementwise::Cast;
use crate::ops::matmul::Gemm;
use crate::ops::reduce::{Reduce, ReduceOp};
use crate::ops::relevance::Apportion;

impl dyn crate::ops::Kernels + '_ {
    pub fn recurrent(&mut self, op: Checked<Recurrent>) -> Result {
        let (layer, x) = (&op.layer, &op.layer.x);
        let mut composer = Composer { kernels: self, device: x.device() };
        if layer.batch() == 0 {
            return Ok(());
        }
        if let Some(h) = op.state_of_single_step() {
            return composer.single_step(&op, &h);
        }
        let shape = layer.steps_shape(layer.cell.gates());
        let projected = match op.saved {
            Some(saved) => saved.narrowed(2, 0..shape.width()),
            None => composer.scratch(x.dtype().computed(), shape)?,
        };
        composer.project(layer, [x, &layer.weight_ih.transposed(), &projected], op.bias_ih)?;
        composer.kernels.sweep(&op, &projected)
    }

    pub fn recurrent_backward(&mut self, op: Checked<RecurrentBackward>) -> Result {
        let mut composer = Composer { kernels: self, device: op.flow.saved.device() };
        if op.flow.eps.is_some() { composer.relevance(&op) } else { composer.gradients(&op) }
    }
}

impl Recurrent {
    /// A stream that comes step by step would spend most of its time on packing the weights.
    fn state_of_single_step(&self) -> Option<View> {
        let layer = &self.layer;
        let is_plain = layer.length() == 1 && layer.lengths.or(self.saved).is_none();
        let has_states = self.initial[layer.cell.states() - 1].is_some();
        let is_wide = layer.x.dtype() == layer.x.dtype().computed();
        self.initial[0].filter(|_| is_plain && has_states && is_wide)
    }
}

impl Composer<'_> {
    fn single_step(&mut self, op: &Recurrent, h: &View) -> Result {
        let (layer, cell) = (&op.layer, op.layer.cell);
        let shape = [2, layer.batch(), cell.gates() * layer.hidden()];
        let both = self.scratch(h.dtype(), shape.into())?;
        let (input_gates, hidden_gates) = (both.at(0), both.at(1));
        let only_step = |view: View| view.swapped(0, 1).at(0);
        let (x, y) = (only_step(layer.x), op.y.map(only_step));
        self.project(layer, [&x, &layer.weight_ih.transposed(), &input_gates], op.bias_ih)?;
        self.project(layer, [h, &layer.weight_hh.transposed(), &hidden_gates], op.bias_hh)?;
        let state = op.initial[cell.states() - 1].filter(|_| cell.gates() > 1);
        let gates = Gates { cell, input_gates, hidden_gates, state };
        self.run(CellStep { gates, next: [op.last[0].or(y), op.last[1]] })?;
        op.last[0].zip(y).map_or(Ok(()), |(src, dst)| self.run(Cast { src, dst }))
    }

    fn gradients(&mut self, op: &RecurrentBackward) -> Result {
        let (layer, mode) = (&op.flow.layer, op.flow.mode);
        let (cell, hidden, dtype) = (layer.cell, layer.hidden(), layer.x.dtype());
        let blocks = |view: &View, axis: usize, blocks: &Range<usize>| {
            view.narrowed(axis, blocks.start * hidden..blocks.end * hidden)
        };
        let h = blocks(&op.flow.saved, 2, &(cell.sums()..cell.sums() + 1));
        let [dsums, totals, x_scratch, h_scratch] = self.scratches([
            Some((dtype, layer.steps_shape(cell.sums()))),
            op.dbias_ih.or(op.dbias_hh).map(|_| (dtype.computed(), [cell.sums() * hidden].into())),
            op.dweight_ih.and_then(|_| match layer.lengths {
                Some(_) => Some((dtype, *layer.x.shape())),
                None => scratch_for_rows(&layer.x, dtype),
            }),
            op.dweight_hh.and_then(|_| scratch_for_rows(&h, dtype)),
        ])?;
        let dsums = dsums.expect("it was asked for");
        self.kernels.sweep_back(&op.flow, &dsums)?;

        let (all, rows) =
            (0..cell.gates(), |view: &View| view.as_rows().expect("it has been staged"));
        if let Some(dx) = op.dx {
            self.multiply(layer, [&blocks(&dsums, 2, &all), &layer.weight_ih, &dx], mode, None)?;
        }
        if let Some(out) = totals {
            self.run(Reduce {
                op: ReduceOp::Sum,
                x: rows(&dsums),
                axis: Some(0),
                mode: Overwrite,
                out,
            })?;
        }
        let [x, h] = [self.staged(&layer.x, x_scratch)?, self.staged(&h, h_scratch)?];
        // The padding's gradients are 0, but 0 times NaN is not.
        if let Some((copy, lengths)) = x_scratch.zip(layer.lengths) {
            self.kernels.clear_padding(&copy, &lengths)?;
        }
        let apart = if cell == Cell::Gru { 2 } else { cell.gates() };
        let projections = [
            (&x, all, 0, op.dweight_ih, op.dbias_ih),
            (&h, 0..apart, 0, op.dweight_hh, op.dbias_hh),
            (&h, apart..cell.gates(), cell.hidden_sum(apart), op.dweight_hh, op.dbias_hh),
        ];
        for (input, gates, first, dweight, dbias) in
            projections.iter().filter(|own| !own.1.is_empty())
        {
            let sums = *first..first + gates.len();
            if let Some(dweight) = dweight {
                let dy = rows(&blocks(&dsums, 2, &sums)).transposed();
                self.multiply(layer, [&dy, &rows(input), &blocks(dweight, 0, gates)], mode, None)?;
            }
            if let Some((totals, dbias)) = totals.zip(*dbias) {
                let copy = Apportion::of(blocks(&totals, 0, &sums), blocks(&dbias, 0, gates));
                self.run(Apportion { mode, ..copy })?;
            }
        }
        Ok(())
    }

    fn relevance(&mut self, op: &RecurrentBackward) -> Result {
        let (layer, x) = (&op.flow.layer, &op.flow.layer.x);
        let (hidden, dtype) = (layer.hidden(), x.dtype().computed());
        let first = layer.cell.passed_gates(true).start * hidden;
        let weight = layer.weight_ih.slice(first..first + hidden);
        let [shares, sums, weight_scratch, _] = self.scratches([
            Some((dtype, layer.steps_shape(1))),
            Some((dtype, *x.shape())),
            scratch_for_rows(&weight, dtype),
            None,
        ])?;
        let shares = shares.expect("it was asked for");
        self.kernels.sweep_back(&op.flow, &shares)?;

        let Some((dx, sums)) = op.dx.zip(sums) else { return Ok(()) };
        let weight = self.staged(&weight, weight_scratch)?;
        self.multiply(layer, [&shares, &weight, &sums], Overwrite, None)?;
        self.run(Apportion::of(sums, dx).times(*x))?;
        layer.lengths.map_or(Ok(()), |lengths| self.kernels.clear_padding(&dx, &lengths))
    }

    fn project(&mut self, layer: &Unrolled, views: [&View; 3], bias: Option<View>) -> Result {
        self.multiply(layer, views, Overwrite, bias)
    }

    /// Leading axes become rows where the strides allow it, and a batch where they do not.
    fn multiply(
        &mut self,
        layer: &Unrolled,
        [a, b, c]: [&View; 3],
        mode: WriteMode,
        bias: Option<View>,
    ) -> Result {
        let (a, c) = a.as_rows().zip(c.as_rows()).unwrap_or((*a, *c));
        self.run(Gemm { bias, math: layer.math, ..Gemm::product(a, *b, mode, c) })
    }
}
