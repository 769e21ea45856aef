use std::cell::Cell;

use crate::cpu::Cpu;
use crate::cpu::columns::{COLUMNS, Columns};
use crate::cpu::elementwise::combine;
use crate::cpu::rows::Rows;
use crate::cpu::simd::{Simd, Span};
use crate::cpu::strip::{STAGE, Stage, Strip};
use crate::ops::elementwise::BinaryOp;
use crate::ops::rl::Gae;

const ZEROS: [f32; STAGE] = [0.0; STAGE];

/// Environments that lie side by side take their steps together; any other runs along its own.
pub fn estimate(cpu: &mut Cpu, op: &Gae) {
    let Gae { rewards, values, next_values, terminated, truncated, advantages, returns, .. } = op;
    let [a, b, c, d, e, f] = [values, next_values, terminated, truncated, advantages, returns]
        .map(|view| view.as_ref().unwrap_or(rewards));
    let (simd, views, steps) = (cpu.simd, [rewards, a, b, c, d, e, f], rewards.shape()[op.axis]);
    if rewards.count() == 0 {
        return;
    }
    if let Some(columns) = Columns::new(simd, views, op.axis) {
        return cpu.for_ranges(columns.blocks(), 4 * steps * columns.width(), &|blocks| {
            for block in blocks.map(|index| columns.block(index)) {
                let (later, zeros) = ([0.0; COLUMNS].map(Cell::new), ZEROS.map(Cell::new));
                (0..steps).rev().for_each(|step| advance(simd, op, block(step), &later, &zeros));
            }
        });
    }
    let lines = views.map(|view| Rows::new(simd, view, op.axis));
    cpu.for_ranges(lines[0].count(), 8 * steps + 64, &|numbers| {
        let zeros = ZEROS.map(Cell::new);
        for number in numbers {
            let (strips, later) =
                (lines.each_ref().map(|lines| lines.row(number)), [Cell::new(0.0)]);
            for start in (0..steps).step_by(STAGE).rev() {
                let pieces = strips.map(|strip| strip.slice(start..steps.min(start + STAGE)));
                advance(simd, op, pieces, &later, &zeros);
            }
        }
    });
}

/// `later` holds the advantages of the step after these: one if the strips run along time.
#[inline(never)]
fn advance(simd: Simd, op: &Gae, strips: [Strip; 7], later: Span<f32>, zeros: Span<f32>) {
    let (stages, len) = (std::array::from_fn::<_, 7, _>(|_| Stage::new()), strips[0].len());
    let given = [&op.values, &op.next_values, &op.terminated, &op.truncated].map(Option::is_some);
    let [rewards, values, next_values, terminated, truncated] = std::array::from_fn(|at| {
        &(if at == 0 || given[at - 1] { strips[at].read(stages[at].span()) } else { zeros })[..len]
    });
    let [estimates, decays] = [5, 6].map(|at| &stages[at].span()[..len]);
    let (gamma, decay) = (op.gamma as f32, (op.gamma * op.lambda) as f32);
    // Selections, not products: what lies past the end of an episode may be anything.
    let follow = |decay: f32, later: f32| if decay == 0.0 { 0.0 } else { decay * later };
    simd.vectorize(
        #[inline(always)]
        move || {
            for at in 0..len {
                let (goes_on, future) =
                    (terminated[at].get() == 0.0, gamma * next_values[at].get());
                let future = if goes_on { future } else { 0.0 };
                estimates[at].set(rewards[at].get() + future - values[at].get());
                decays[at].set(if goes_on & (truncated[at].get() == 0.0) { decay } else { 0.0 });
            }
        },
    );
    if let [later] = later {
        let mut sum = later.get();
        for (estimate, decay) in estimates.iter().zip(decays).rev() {
            sum = estimate.get() + follow(decay.get(), sum);
            estimate.set(sum);
        }
        later.set(sum);
    } else {
        for ((estimate, decay), later) in estimates.iter().zip(decays).zip(later) {
            later.set(estimate.get() + follow(decay.get(), later.get()));
            estimate.set(later.get());
        }
    }
    op.advantages.iter().for_each(|_| strips[5].store_from(estimates));
    if op.returns.is_some() {
        combine(simd, BinaryOp::Add, estimates, values, estimates);
        strips[6].store_from(estimates);
    }
}
