use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::driver::BLOCK;
use super::indexed::Indexed;
use super::programs::{FLOATS, family};
use crate::base::Result;
use crate::memory::View;
use crate::ops::Checked;
use crate::ops::elementwise::{Cast, Kernels as _};
use crate::ops::recurrent::*;

family!(
    "recurrent", variants: FLOATS, headers: ["activation.cuh", "indexed.cuh", "cells.cuh"],
    Step: cell cell_backward, Sweep: sweep sweep_back, Pick: last_steps clear_padding
);

/// Of a block's tile.
const UNITS: usize = 32;
const SAMPLES: usize = BLOCK / UNITS;
/// Up to so many units, a block takes them all: a launch for each step would cost more.
const FEW_UNITS: usize = 2 * UNITS;

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Formulas {
    kind: u32,
    is_relevance: u32,
    eps: f64,
}

impl Formulas {
    fn new(cell: Cell, eps: Option<f64>) -> Self {
        Self { kind: cell as u32, is_relevance: eps.is_some().into(), eps: eps.unwrap_or(0.0) }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Step {
    cell: Formulas,
    sizes: [usize; 2],
    gates: [Indexed; 3],
    next: [Indexed; 2],
    gradients: [Indexed; 3],
    accumulates: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Sweep {
    cell: Formulas,
    sizes: [usize; 3],
    reverse: u64,
    phases: [usize; 2],
    units_per_block: usize,
    /// The weights, the boards and the states.
    memory: [usize; 3],
    lengths: Indexed,
    bias: Indexed,
    saved: Indexed,
    input: Indexed,
    output: Indexed,
    start: [Indexed; 2],
    end: [Indexed; 2],
    accumulates: u64,
    fault: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Pick {
    sizes: [usize; 3],
    forward: usize,
    inverse: u64,
    /// The steps, the lengths, and the last steps.
    operands: [Indexed; 3],
    fault: usize,
}

impl Kernels for Gpu {
    fn cell(&mut self, op: Checked<CellStep>) -> Result {
        let cell = Formulas::new(op.gates.cell, None);
        self.step(
            "cell",
            &op.gates,
            Step { cell, next: Indexed::each(&op.next), ..Step::default() },
        )
    }

    fn cell_backward(&mut self, op: Checked<CellStepBackward>) -> Result {
        let arguments = Step {
            cell: Formulas::new(op.gates.cell, op.eps),
            next: Indexed::each(&op.dnext),
            gradients: Indexed::each(&[op.dinput, op.dhidden, op.dstate]),
            accumulates: op.mode as u64,
            ..Step::default()
        };
        self.step("cell_backward", &op.gates, arguments)
    }

    fn last_steps(&mut self, op: Checked<LastSteps>) -> Result {
        let arguments = Pick {
            sizes: std::array::from_fn(|axis| op.steps.shape()[axis]),
            forward: op.forward,
            inverse: op.inverse.into(),
            operands: Indexed::each(&[Some(op.steps), op.lengths, Some(op.picked)]),
            fault: self.fault.address(),
        };
        let blocks = op.picked.count().div_ceil(BLOCK);
        self.launch(&FAMILY, "last_steps", op.steps.dtype(), blocks, &arguments)
    }

    fn clear_padding(&mut self, steps: &View, lengths: &View) -> Result {
        let arguments = Pick {
            sizes: std::array::from_fn(|axis| steps.shape()[axis]),
            forward: 0,
            inverse: 0,
            operands: Indexed::each(&[Some(*steps), Some(*lengths), None]),
            fault: self.fault.address(),
        };
        let blocks = steps.count().div_ceil(BLOCK);
        self.launch(&FAMILY, "clear_padding", steps.dtype(), blocks, &arguments)
    }

    fn sweep(&mut self, op: &Recurrent, projected: &View) -> Result {
        let arguments = Sweep {
            cell: Formulas::new(op.layer.cell, None),
            bias: Indexed::of(op.bias_hh.as_ref()),
            saved: Indexed::of(op.saved.as_ref()),
            input: projected.into(),
            output: Indexed::of(op.y.as_ref()),
            start: Indexed::each(&op.initial),
            end: Indexed::each(&op.last),
            ..Sweep::default()
        };
        self.run_phases("sweep", &op.layer, &op.layer.weight_hh.transposed(), arguments)
    }

    fn sweep_back(&mut self, flow: &Flow, dsums: &View) -> Result {
        let (layer, hidden) = (&flow.layer, flow.layer.hidden());
        let arguments = Sweep {
            cell: Formulas::new(layer.cell, flow.eps),
            saved: (&flow.saved).into(),
            input: Indexed::of(flow.dy.as_ref()),
            output: dsums.into(),
            start: Indexed::each(&flow.dlast),
            end: Indexed::each(&flow.dinitial),
            accumulates: flow.mode as u64,
            ..Sweep::default()
        };
        let gates = layer.cell.passed_gates(flow.eps.is_some());
        let weights = layer.weight_hh.slice(gates.start * hidden..gates.end * hidden);
        self.run_phases("sweep_back", layer, &weights, arguments)
    }
}

impl Gpu {
    fn step(&mut self, kernel: &'static str, gates: &Gates, mut arguments: Step) -> Result {
        let shape = gates.state_shape();
        arguments.sizes = [shape[0], shape[1]];
        arguments.gates =
            Indexed::each(&[Some(gates.input_gates), Some(gates.hidden_gates), gates.state]);
        let blocks = shape.count().div_ceil(BLOCK);
        self.launch(&FAMILY, kernel, gates.input_gates.dtype(), blocks, &arguments)
    }

    /// `weights` have the depth of the product as their rows.
    fn run_phases(
        &mut self,
        kernel: &'static str,
        layer: &Unrolled,
        weights: &View,
        mut arguments: Sweep,
    ) -> Result {
        let (batch, length, hidden) = (layer.batch(), layer.length(), layer.hidden());
        let (dtype, tiles) = (weights.dtype().computed(), batch.div_ceil(SAMPLES));
        let boards = (2 * tiles * SAMPLES).saturating_mul(weights.shape()[0]);
        let shapes = [*weights.shape(), [boards].into(), [2, batch, hidden].into()];
        let memory = self.temporaries(shapes.map(|shape| (dtype, shape)))?;
        let dst = memory[0].view();
        self.cast(Checked::new(&Cast { src: *weights, dst }, dst.device())?)?;

        let (units, phases) = if hidden <= FEW_UNITS { (hidden, length + 1) } else { (UNITS, 1) };
        arguments.sizes = [batch, length, hidden];
        arguments.reverse = layer.reverse.into();
        arguments.units_per_block = units;
        arguments.memory = memory.each_ref().map(|tensor| tensor.address());
        arguments.lengths = Indexed::of(layer.lengths.as_ref());
        arguments.fault = self.fault.address();
        (0..=length).step_by(phases).try_for_each(|first| {
            arguments.phases = [first, first + phases];
            self.launch(&FAMILY, kernel, dtype, tiles * hidden.div_ceil(units), &arguments)
        })
    }
}
