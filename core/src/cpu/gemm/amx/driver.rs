//! Runs the tasks of products on AMX.

use std::ops::Range;

use super::factor::{Factor, largest_group};
use super::output::Output;
use super::pack::{BLOCK, Form};
use super::plan::Plan;
use super::task::Task;
use crate::base::Result;
use crate::cpu::simd::Span;
use crate::cpu::team::Team;
use crate::cpu::workspace::{Workspace, carve, carved_len};

/// One product of several with the same sizes.
pub struct Operands<'a> {
    /// The left and the right one.
    pub factors: [Factor<'a>; 2],
    /// The factors' terms that are summed. They start a step, and are at most the planned depth.
    pub terms: Range<usize>,
    pub output: Output<'a>,
}

/// Hands the operands of the product with that number to a task.
pub type WithOperands<'a> = &'a (dyn Fn(usize, &dyn Fn(&Operands)) + Sync);

/// Computes `count` products with so many rows, columns and terms, none of which is 0.
pub fn multiply(
    (team, workspace): (&mut Team, &mut Workspace),
    form: Form,
    sizes: [usize; 3],
    count: usize,
    with_operands: WithOperands,
) -> Result {
    let plan = Plan::new(form, sizes, count, team.threads());
    let ([resident, passing], is_deep) = (plan.largest(), plan.block < sizes[2]);
    let [_, cols] = plan.as_left_and_right([resident, passing]);
    let group_len = form.packed_len(passing.min(largest_group(form)), plan.block);
    let lens = [
        LABELS,
        form.packed_len(resident, plan.block),
        group_len,
        if form == Form::Split { group_len } else { 0 },
        if is_deep { resident * passing } else { 0 },
        BLOCK,
        cols,
        cols,
    ];
    let tasks = count * plan.tasks();
    let threads = if plan.is_threaded { team.slots_for(tasks) } else { 1 };
    let shares = team.shares(tasks);
    let slots = workspace.slots::<f32>(threads, carved_len(&lens))?;
    (0..threads).for_each(|slot| write_labels(slots.get(slot), [0; LABELS]));

    let run = |task: usize, slot: usize| {
        let [labels, resident, first, second, unfinished, sums, scales, biases] =
            carve(slots.get(slot), lens);
        let [previous, holder] = [0, 1].map(|index| labels[index].get().to_bits() as usize);
        let (own, part) = (task % plan.tasks(), task / plan.parts[1]);
        let ends_share = plan.is_threaded && shares.after(task).is_none();
        let has_next = !ends_share && !(own + 1).is_multiple_of(plan.parts[1]);
        with_operands(task / plan.tasks(), &|operands| {
            let holder = Task {
                plan: &plan,
                operands,
                ranges: plan.ranges(own),
                next_passing: if has_next { plan.ranges(own + 1)[1].clone() } else { 0..0 },
                is_resident_packed: !is_deep
                    && previous > 0
                    && (previous - 1) / plan.parts[1] == part,
                first_strip: holder.checked_sub(1).filter(|_| previous == task),
                resident,
                passing: [first, second],
                unfinished,
                sums,
                affine: [scales, biases],
            }
            .run();
            let after = u32::try_from(task + 1).unwrap_or(0);
            write_labels(
                labels,
                [after, holder.filter(|_| after > 0).map_or(0, |index| index as u32 + 1)],
            );
        });
    };
    match plan.is_threaded {
        true => team.run(tasks, &run),
        false => (0..tasks).for_each(|task| run(task, 0)),
    }
    Ok(())
}

/// A thread's memory starts with two numbers that say what its buffers hold. One is the number of its
/// previous task. The other is the buffer with the first strip of the task after that one. Both are
/// stored plus 1, so that 0 stands for none.
const LABELS: usize = 2;

fn write_labels(memory: Span<f32>, labels: [u32; LABELS]) {
    memory.iter().zip(labels).for_each(|(slot, label)| slot.set(f32::from_bits(label)));
}
