//! RNN, LSTM and GRU: single steps, and whole sequences in one direction.

mod compose;
mod sequence;

use std::ops::Range;

pub use sequence::*;

use super::expect::*;
use super::norm::check_eps;
use super::{Checked, Op, Operand, WriteMode};
use crate::base::{Dims, Result, ensure, named_enum};
use crate::memory::View;

pub trait Kernels {
    fn cell(&mut self, op: Checked<CellStep>) -> Result;
    fn cell_backward(&mut self, op: Checked<CellStepBackward>) -> Result;
    fn last_steps(&mut self, op: Checked<LastSteps>) -> Result;
    /// Zeros the steps of (batch, length, channels) that lie past each sample's length.
    fn clear_padding(&mut self, steps: &View, lengths: &View) -> Result;
    /// The part of the op that goes step by step. `projected` is `x weight_ih' + bias_ih`, and may be
    /// the first columns of `saved`.
    fn sweep(&mut self, op: &Recurrent, projected: &View) -> Result;
    /// Writes what reaches the initial state, and in `dsums` what reaches each sum of `saved`. For
    /// relevance that is only the candidate's, divided by its value.
    fn sweep_back(&mut self, flow: &Flow, dsums: &View) -> Result;
}

named_enum! {
    pub enum Cell { RnnTanh = "rnn_tanh", RnnRelu = "rnn_relu", Lstm = "lstm", Gru = "gru" }
}

impl Cell {
    pub fn gates(self) -> usize {
        match self {
            Self::RnnTanh | Self::RnnRelu => 1,
            Self::Lstm => 4,
            Self::Gru => 3,
        }
    }

    /// h, and c for an LSTM.
    pub fn states(self) -> usize {
        1 + usize::from(self == Self::Lstm)
    }

    /// Of the state that the cell reads directly.
    pub fn state_name(self) -> &'static str {
        if self == Self::Lstm { "c" } else { "h" }
    }

    /// A step follows from the state and these: each gate's input and hidden terms together, except
    /// that the hidden term of a GRU's candidate stays apart, as the last.
    pub fn sums(self) -> usize {
        self.gates() + usize::from(self == Self::Gru)
    }

    /// The sum that holds a gate's hidden term.
    pub fn hidden_sum(self, gate: usize) -> usize {
        gate + usize::from(self == Self::Gru && gate == 2)
    }

    /// The gates that a gradient passes; or relevance, which passes the candidate alone.
    pub fn passed_gates(self, is_relevance: bool) -> Range<usize> {
        let candidate = (self.gates() - 1).min(2);
        if is_relevance { candidate..candidate + 1 } else { 0..self.gates() }
    }

    /// Of what a sequence saves for each step and unit: the sums, and the states before them.
    pub fn saved(self) -> usize {
        self.sums() + self.states()
    }
}

/// What both passes of a step take.
#[derive(Clone, Copy)]
pub struct Gates {
    pub cell: Cell,
    /// Both (batch, gates * hidden).
    pub input_gates: View,
    pub hidden_gates: View,
    /// An LSTM's c, or a GRU's h.
    pub state: Option<View>,
}

impl Gates {
    /// (batch, hidden).
    pub fn state_shape(&self) -> Dims {
        let shape = self.input_gates.shape();
        [shape[0], shape[1] / self.cell.gates()].into()
    }

    fn check(&self) -> Result {
        let (shape, gates) = (self.input_gates.shape(), self.cell.gates());
        expect_float("input_gates", &self.input_gates)?;
        ensure!(
            shape.len() == 2 && shape[1].is_multiple_of(gates),
            Shape,
            "input_gates has shape {shape}, expected [batch, {gates} * hidden]"
        );
        expect_like("hidden_gates", &self.hidden_gates, &self.input_gates)?;
        self.expect_state(self.cell.state_name(), &self.state)
    }

    fn expect_state(&self, name: &str, view: &Option<View>) -> Result {
        expect_beside(name, view, &self.input_gates, &self.state_shape())
    }
}

pub struct CellStep {
    pub gates: Gates,
    /// h, and an LSTM's c.
    pub next: [Option<View>; 2],
}

impl Op for CellStep {
    fn check(&self) -> Result {
        self.gates.check()?;
        self.gates.expect_state("next_h", &self.next[0])?;
        self.gates.expect_state("next_c", &self.next[1])
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        let gates = &self.gates;
        [
            Operand::input("input_gates", &gates.input_gates),
            Operand::input("hidden_gates", &gates.hidden_gates),
            Operand::input(gates.cell.state_name(), &gates.state),
            Operand::output("next_h", &self.next[0]).may_equal(&["h"]),
            Operand::output("next_c", &self.next[1]).may_equal(&["c"]),
        ]
    }
}

/// Gradients; or with `eps` relevance, of which only the candidate's two terms have any.
pub struct CellStepBackward {
    pub gates: Gates,
    pub dnext: [Option<View>; 2],
    pub eps: Option<f64>,
    pub mode: WriteMode,
    pub dinput: Option<View>,
    pub dhidden: Option<View>,
    pub dstate: Option<View>,
}

impl CellStepBackward {
    pub fn names(cell: Cell, is_relevance: bool) -> [&'static str; 5] {
        match (is_relevance, cell) {
            (false, Cell::Gru) => ["dnext_h", "", "dinput_gates", "dhidden_gates", "dh"],
            (false, _) => ["dnext_h", "dnext_c", "dgates", "", "dc"],
            (true, Cell::Gru) => ["r_next_h", "", "r_input", "r_hidden", "r_h"],
            (true, _) => ["r_next_h", "r_next_c", "r_input", "r_hidden", "r_c"],
        }
    }
}

impl Op for CellStepBackward {
    fn check(&self) -> Result {
        let (gates, names) = (&self.gates, Self::names(self.gates.cell, self.eps.is_some()));
        gates.check()?;
        self.eps.map_or(Ok(()), check_eps)?;
        gates.expect_state(names[0], &self.dnext[0])?;
        gates.expect_state(names[1], &self.dnext[1])?;
        let shape = self.eps.map_or(*gates.input_gates.shape(), |_| gates.state_shape());
        expect_beside(names[2], &self.dinput, &gates.input_gates, &shape)?;
        expect_beside(names[3], &self.dhidden, &gates.input_gates, &shape)?;
        gates.expect_state(names[4], &self.dstate)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        let (gates, names) = (&self.gates, Self::names(self.gates.cell, self.eps.is_some()));
        [
            Operand::input("input_gates", &gates.input_gates),
            Operand::input("hidden_gates", &gates.hidden_gates),
            Operand::input(gates.cell.state_name(), &gates.state),
            Operand::input(names[0], &self.dnext[0]),
            Operand::input(names[1], &self.dnext[1]),
            Operand::output(names[2], &self.dinput),
            Operand::output(names[3], &self.dhidden),
            Operand::output(names[4], &self.dstate),
        ]
    }
}
