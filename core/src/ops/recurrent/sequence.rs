use super::Cell;
use crate::base::{Dims, Error, Result, ensure, error};
use crate::memory::View;
use crate::ops::expect::*;
use crate::ops::matmul::MathMode;
use crate::ops::norm::check_eps;
use crate::ops::{Op, Operand, WriteMode};

/// What every pass over a sequence takes.
#[derive(Clone, Copy)]
pub struct Unrolled {
    pub cell: Cell,
    /// From each sample's last step to its first.
    pub reverse: bool,
    /// For the products over all steps. In a half type, a step may also round the state that it multiplies.
    pub math: MathMode,
    /// (batch, length, inputs).
    pub x: View,
    /// (batch). Steps past a sample's length leave its state alone and give zeros.
    pub lengths: Option<View>,
    pub weight_ih: View,
    pub weight_hh: View,
}

impl Unrolled {
    pub fn batch(&self) -> usize {
        self.x.shape()[0]
    }

    pub fn length(&self) -> usize {
        self.x.shape()[1]
    }

    pub fn hidden(&self) -> usize {
        self.weight_hh.shape()[1]
    }

    fn product_flops(&self, weight: &View) -> f64 {
        2.0 * (self.batch() * self.length()) as f64 * weight.count() as f64
    }

    /// Of so many values for each step and unit.
    pub fn steps_shape(&self, values: usize) -> Dims {
        self.x.shape().with_last(values * self.hidden())
    }

    fn check(&self) -> Result {
        let (x, shape, gates) = (&self.x, self.weight_hh.shape(), self.cell.gates());
        expect_float("x", x)?;
        ensure!(
            x.rank() == 3,
            Shape,
            "x has shape {}, expected [batch, length, inputs]",
            x.shape()
        );
        expect_dtype("weight_hh", &self.weight_hh, x.dtype())?;
        ensure!(
            shape.len() == 2 && shape[1] > 0 && shape[1].checked_mul(gates) == Some(shape[0]),
            Shape,
            "weight_hh has shape {shape}, expected [{gates} * hidden, hidden] for {}",
            self.cell
        );
        expect_dtype("weight_ih", &self.weight_ih, x.dtype())?;
        expect_shape("weight_ih", &self.weight_ih, &[shape[0], x.shape()[2]].into())?;
        expect_lengths(&self.lengths, self.batch())
    }

    fn expect_states(&self, names: [&str; 2], views: &[Option<View>; 2]) -> Result {
        let (cell, shape) = (self.cell, [self.batch(), self.hidden()].into());
        ensure!(
            cell == Cell::Lstm || views[1].is_none(),
            Argument,
            "{} is given, but {cell} has no cell state",
            names[1]
        );
        expect_beside(names[0], &views[0], &self.x, &shape)?;
        expect_beside(names[1], &views[1], &self.x, &shape)
    }

    fn expect_bias(&self, name: &str, view: &Option<View>) -> Result {
        expect_beside(name, view, &self.x, &[self.weight_hh.shape()[0]].into())
    }

    fn expect_saved(&self, saved: Option<&View>) -> Result {
        expect_dtype("saved", saved, self.x.dtype().computed())?;
        expect_shape("saved", saved, &self.steps_shape(self.cell.saved()))
    }
}

fn expect_lengths(lengths: &Option<View>, batch: usize) -> Result {
    lengths.iter().try_for_each(|lengths| expect_integer("lengths", lengths))?;
    expect_shape("lengths", lengths, &[batch].into())
}

pub fn length_fault(length: i128, steps: u64) -> Error {
    error!(Data, "a sample's length is {length}, out of range for {steps} steps")
}

pub struct Recurrent {
    pub layer: Unrolled,
    pub bias_ih: Option<View>,
    pub bias_hh: Option<View>,
    /// h, and an LSTM's c; zeros where they are absent.
    pub initial: [Option<View>; 2],
    pub y: Option<View>,
    pub last: [Option<View>; 2],
    /// See [`Cell::saved`].
    pub saved: Option<View>,
}

impl Op for Recurrent {
    fn flops(&self) -> f64 {
        self.layer.product_flops(&self.layer.weight_ih)
            + self.layer.product_flops(&self.layer.weight_hh)
    }

    fn check(&self) -> Result {
        let layer = &self.layer;
        layer.check()?;
        layer.expect_bias("bias_ih", &self.bias_ih)?;
        layer.expect_bias("bias_hh", &self.bias_hh)?;
        layer.expect_states(["h0", "c0"], &self.initial)?;
        expect_dtype("y", &self.y, layer.x.dtype())?;
        expect_shape("y", &self.y, &layer.steps_shape(1))?;
        layer.expect_states(["hn", "cn"], &self.last)?;
        layer.expect_saved(self.saved.as_ref())
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        let layer = &self.layer;
        [
            Operand::input("x", &layer.x),
            Operand::input("lengths", &layer.lengths),
            Operand::input("weight_ih", &layer.weight_ih),
            Operand::input("weight_hh", &layer.weight_hh),
            Operand::input("bias_ih", &self.bias_ih),
            Operand::input("bias_hh", &self.bias_hh),
            Operand::input("h0", &self.initial[0]),
            Operand::input("c0", &self.initial[1]),
            Operand::output("y", &self.y),
            Operand::output("hn", &self.last[0]).may_equal(&["h0"]),
            Operand::output("cn", &self.last[1]).may_equal(&["c0"]),
            Operand::output("saved", &self.saved),
        ]
    }
}

/// Gradients on their way back through a sequence, or with `eps` relevance.
pub struct Flow {
    pub layer: Unrolled,
    pub saved: View,
    /// Zeros where they are absent.
    pub dy: Option<View>,
    pub dlast: [Option<View>; 2],
    pub eps: Option<f64>,
    pub mode: WriteMode,
    pub dinitial: [Option<View>; 2],
}

/// Relevance has no parameters' outputs.
pub struct RecurrentBackward {
    pub flow: Flow,
    pub dx: Option<View>,
    pub dweight_ih: Option<View>,
    pub dweight_hh: Option<View>,
    pub dbias_ih: Option<View>,
    pub dbias_hh: Option<View>,
}

impl RecurrentBackward {
    /// Without any parameter's gradient.
    pub fn of_input(flow: Flow, dx: Option<View>) -> Self {
        let [dweight_ih, dweight_hh, dbias_ih, dbias_hh] = [None; 4];
        Self { flow, dx, dweight_ih, dweight_hh, dbias_ih, dbias_hh }
    }

    pub fn names(is_relevance: bool) -> [&'static str; 6] {
        match is_relevance {
            false => ["dy", "dhn", "dcn", "dx", "dh0", "dc0"],
            true => ["r_y", "r_hn", "r_cn", "r_x", "r_h0", "r_c0"],
        }
    }
}

impl Op for RecurrentBackward {
    fn flops(&self) -> f64 {
        let layer = &self.flow.layer;
        let of_inputs = [self.dx, self.dweight_ih].iter().flatten().count() as f64;
        let of_states = if self.dweight_hh.is_some() { 2.0 } else { 1.0 };
        of_inputs * layer.product_flops(&layer.weight_ih)
            + of_states * layer.product_flops(&layer.weight_hh)
    }

    fn check(&self) -> Result {
        let (flow, [dy, dhn, dcn, dx, dh0, dc0]) =
            (&self.flow, Self::names(self.flow.eps.is_some()));
        let (layer, x) = (&flow.layer, &flow.layer.x);
        layer.check()?;
        layer.expect_saved(Some(&flow.saved))?;
        flow.eps.map_or(Ok(()), check_eps)?;
        expect_beside(dy, &flow.dy, x, &layer.steps_shape(1))?;
        layer.expect_states([dhn, dcn], &flow.dlast)?;
        expect_beside(dx, &self.dx, x, x.shape())?;
        expect_beside("dweight_ih", &self.dweight_ih, x, layer.weight_ih.shape())?;
        expect_beside("dweight_hh", &self.dweight_hh, x, layer.weight_hh.shape())?;
        layer.expect_bias("dbias_ih", &self.dbias_ih)?;
        layer.expect_bias("dbias_hh", &self.dbias_hh)?;
        layer.expect_states([dh0, dc0], &flow.dinitial)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        let (flow, layer, [dy, dhn, dcn, dx, dh0, dc0]) =
            (&self.flow, &self.flow.layer, Self::names(self.flow.eps.is_some()));
        [
            Operand::input("x", &layer.x),
            Operand::input("lengths", &layer.lengths),
            Operand::input("weight_ih", &layer.weight_ih),
            Operand::input("weight_hh", &layer.weight_hh),
            Operand::input("saved", &flow.saved),
            Operand::input(dy, &flow.dy),
            Operand::input(dhn, &flow.dlast[0]),
            Operand::input(dcn, &flow.dlast[1]),
            Operand::output(dx, &self.dx),
            Operand::output("dweight_ih", &self.dweight_ih),
            Operand::output("dweight_hh", &self.dweight_hh),
            Operand::output("dbias_ih", &self.dbias_ih),
            Operand::output("dbias_hh", &self.dbias_hh),
            Operand::output(dh0, &flow.dinitial[0]),
            Operand::output(dc0, &flow.dinitial[1]),
        ]
    }
}

/// Copies each sample's last step to `picked`, or inversely back. It leaves all else as it is, and a
/// sample without steps too.
pub struct LastSteps {
    /// (batch, length, channels).
    pub steps: View,
    pub lengths: Option<View>,
    /// The channels from this one on end at the first step.
    pub forward: usize,
    pub inverse: bool,
    pub picked: View,
}

impl Op for LastSteps {
    fn check(&self) -> Result {
        let shape = self.steps.shape();
        ensure!(
            shape.len() == 3 && self.forward <= shape[2],
            Internal,
            "{shape} has no such steps"
        );
        expect_float("the steps", &self.steps)?;
        expect_dtype("the last steps", &self.picked, self.steps.dtype())?;
        expect_shape("the last steps", &self.picked, &shape.without(1))?;
        expect_lengths(&self.lengths, shape[0])
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        let (from, to) =
            if self.inverse { (&self.picked, &self.steps) } else { (&self.steps, &self.picked) };
        [
            Operand::input("x", from),
            Operand::input("lengths", &self.lengths),
            Operand::output("y", to),
        ]
    }
}
