use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::arguments::{Frame, Operand, Shape, group_width, per_row, whole};
use super::driver::BLOCK;
use super::programs::{SINGLE, family};
use super::random::Draws;
use crate::base::{Dtype, Result};
use crate::memory::View;
use crate::ops::rl::*;
use crate::ops::{Checked, WriteMode};

family!(
    "rl", variants: SINGLE,
    headers: ["activation.cuh", "exponentials.cuh", "indexed.cuh", "philox.cuh"],
    LossArguments: signal_moments dqn_loss policy_loss, TargetArguments: dqn_target,
    GaeArguments: gae, SampleArguments: sample_categorical,
    GaussianArguments: tanh_gaussian tanh_gaussian_backward
);

/// Each leaves two partial sums.
const MOMENT_BLOCKS: usize = 1024;
/// The neighbouring environments that a block takes, so that a warp reads one step of them at once.
const GAE_LINES: usize = 32;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct LossArguments {
    shape: Shape,
    /// In the order of the op's fields, without the loss.
    operands: [Operand; 10],
    objective: u64,
    /// Huber's delta, both bounds, the entropy's bonus and the deviation's floor.
    settings: [f64; 5],
    row_share: f64,
    gradient_scale: usize,
    width: usize,
    moments: usize,
    partials: usize,
    fault: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct TargetArguments {
    shape: Shape,
    /// q_select, q_eval, the rewards, done and the output.
    operands: [Operand; 5],
    gamma: f64,
    width: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct GaeArguments {
    shape: Shape,
    /// In the order of the op's fields, as in the next two.
    operands: [Operand; 7],
    gamma: f64,
    decay: f64,
    lines: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct SampleArguments {
    shape: Shape,
    operands: [Operand; 3],
    stream: Draws,
    first: u64,
    width: usize,
    fault: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct GaussianArguments {
    shape: Shape,
    operands: [Operand; 7],
    accumulates: u64,
    width: usize,
}

/// Strips along the last axis of the first operand. The others have its shape, or an element for each row.
fn rows_of<const N: usize>(views: [Option<&View>; N]) -> Frame<N> {
    let x = views[0].expect("the first operand is there");
    let axis = x.rank() - 1;
    let place = |view: Option<_>| match view.is_some_and(|view: &View| view.shape() == x.shape()) {
        true => whole(view),
        false => per_row(view, x, axis),
    };
    Frame::rows(axis, views.map(place))
}

impl Kernels for Gpu {
    fn action_loss(&mut self, op: Checked<ActionLoss>) -> Result {
        let Frame { shape, operands } = rows_of([
            Some(&op.scores),
            Some(&op.actions),
            Some(&op.signals),
            op.weights.as_ref(),
            op.old_log_probabilities.as_ref(),
            op.row_losses.as_ref(),
            op.entropies.as_ref(),
            op.ratios.as_ref(),
            op.clipped.as_ref(),
            op.gradient.as_ref(),
        ]);
        let (rows, mode) = (op.rows(), WriteMode::Overwrite);
        let [moments, partials] =
            self.temporaries([2, rows].map(|len| (Dtype::F64, [len].into())))?;
        let LossSettings { huber_delta, clip_lower, clip_upper, entropy_bonus, .. } = op.settings;
        let arguments = LossArguments {
            shape,
            operands,
            objective: op.objective as u64,
            settings: [huber_delta, clip_lower, clip_upper, entropy_bonus, DEVIATION_FLOOR],
            row_share: 1.0 / rows as f64,
            gradient_scale: super::arguments::address_of(op.gradient_scale),
            width: shape.width(),
            moments: if op.normalizes() { moments.address() } else { 0 },
            partials: partials.address(),
            fault: self.fault.address(),
        };
        if op.normalizes() {
            let blocks = rows.div_ceil(BLOCK).min(MOMENT_BLOCKS);
            self.launch(&FAMILY, "signal_moments", Dtype::F32, blocks, &arguments)?;
            let sums = partials.slice(0..2 * blocks).reshaped([2, blocks].into());
            self.add_up(&sums, Some(1), mode, &moments)?;
        }
        let (kernel, blocks) = match op.objective {
            Objective::Dqn => ("dqn_loss", shape.blocks()),
            _ => ("policy_loss", shape.group_blocks()),
        };
        self.launch(&FAMILY, kernel, Dtype::F32, blocks, &arguments)?;
        op.loss.iter().try_for_each(|loss| self.add_up(&partials, None, mode, loss))
    }

    fn dqn_target(&mut self, op: Checked<DqnTarget>) -> Result {
        let q_eval = Some(&op.q_eval);
        let Frame { shape, operands } = rows_of([
            op.q_select.as_ref().or(q_eval),
            q_eval,
            Some(&op.rewards),
            op.done.as_ref(),
            Some(&op.out),
        ]);
        let arguments = TargetArguments { shape, operands, gamma: op.gamma, width: shape.width() };
        self.launch(&FAMILY, "dqn_target", Dtype::F32, shape.group_blocks(), &arguments)
    }

    fn gae(&mut self, op: Checked<Gae>) -> Result {
        let placed = [
            whole(&op.rewards),
            whole(&op.values),
            whole(&op.next_values),
            whole(&op.terminated),
            whole(&op.truncated),
            whole(&op.advantages),
            whole(&op.returns),
        ];
        let Frame { shape, operands } = Frame::rows(op.axis, placed);
        // A stretch of fewer than eight steps is not worth a thread.
        let lines =
            group_width(shape.strips.min(GAE_LINES)).max(BLOCK / group_width(shape.length() / 8));
        let blocks = if shape.length() == 0 { 0 } else { shape.strips.div_ceil(lines) };
        let (gamma, decay) = (op.gamma, op.gamma * op.lambda);
        self.launch(
            &FAMILY,
            "gae",
            Dtype::F32,
            blocks,
            &GaeArguments { shape, operands, gamma, decay, lines },
        )
    }

    fn polyak_blend(&mut self, op: Checked<PolyakBlend>) -> Result {
        self.blend(&op)
    }

    fn sample_categorical(&mut self, op: Checked<SampleCategorical>) -> Result {
        let Frame { shape, operands } =
            rows_of([Some(&op.logits), Some(&op.actions), op.log_probabilities.as_ref()]);
        let arguments = SampleArguments {
            shape,
            operands,
            stream: Draws::new(op.stream, None),
            first: op.first,
            width: shape.width(),
            fault: self.fault.address(),
        };
        self.launch(&FAMILY, "sample_categorical", Dtype::F32, shape.group_blocks(), &arguments)
    }

    fn tanh_gaussian(&mut self, op: Checked<TanhGaussian>) -> Result {
        let Frame { shape, operands } = rows_of([
            Some(&op.mean),
            Some(&op.log_std),
            op.noise.as_ref(),
            op.actions.as_ref(),
            op.log_probabilities.as_ref(),
            op.dmean.as_ref(),
            op.dlog_std.as_ref(),
        ]);
        let accumulates = (op.backward == Some(WriteMode::Accumulate)).into();
        let arguments = GaussianArguments { shape, operands, accumulates, width: shape.width() };
        let (kernel, blocks) = match op.backward {
            Some(_) => ("tanh_gaussian_backward", shape.blocks()),
            None => ("tanh_gaussian", shape.group_blocks()),
        };
        self.launch(&FAMILY, kernel, Dtype::F32, blocks, &arguments)
    }
}
