//! Folds in a binary tree whose form follows from the length alone. The error of a sum then grows
//! with the logarithm of its length, and threads can take whole subtrees without changing a bit.

use std::ops::Range;

use super::{Cpu, TASK_COST};
use crate::base::Result;

/// `outputs` independent folds over `0..len`.
pub struct Folds<'a, A> {
    pub outputs: usize,
    pub len: usize,
    /// The longest range that `leaf` gets.
    pub leaf_len: usize,
    /// The work for one position of one output; see [`TASK_COST`].
    pub cost: usize,
    /// Whether the outputs' terms for one position lie together, as in sums down the columns. A thread
    /// then takes some positions of all outputs, which are the rows that it had in the op before.
    pub is_interleaved: bool,
    /// Takes the output's number and its range.
    pub leaf: &'a (dyn Fn(usize, Range<usize>) -> A + Sync),
    /// The first argument covers the earlier positions.
    pub merge: &'a (dyn Fn(A, A) -> A + Sync),
    pub finish: &'a (dyn Fn(usize, A) + Sync),
}

impl<A: Copy + Send + Sync> Folds<'_, A> {
    pub fn run(&self, cpu: &mut Cpu) -> Result {
        let tasks_wanted = 8 * cpu.team.threads();
        let least_part = (TASK_COST / self.cost.max(1)).max(self.len * self.outputs / tasks_wanted);
        let part_len = least_part.div_ceil(self.leaf_len).next_power_of_two() * self.leaf_len;
        if part_len >= self.len || cpu.team.threads() == 1 {
            cpu.for_ranges(self.outputs, self.len * self.cost + 16, &|outputs| {
                outputs.for_each(|output| (self.finish)(output, self.fold(output, 0..self.len)));
            });
            return Ok(());
        }

        let parts = self.len.div_ceil(part_len);
        let partials = cpu.workspace.slots::<A>(self.outputs * parts, 1)?;
        cpu.team.run(self.outputs * parts, &|task, _| {
            let (output, part) = match self.is_interleaved {
                true => (task % self.outputs, task / self.outputs),
                false => (task / parts, task % parts),
            };
            let range = part * part_len..self.len.min((part + 1) * part_len);
            partials.get(output * parts + part)[0].set(self.fold(output, range));
        });
        for output in 0..self.outputs {
            let partial = |part: Range<usize>| partials.get(output * parts + part.start)[0].get();
            (self.finish)(output, fold_tree(0..parts, 1, &partial, self.merge));
        }
        Ok(())
    }

    fn fold(&self, output: usize, range: Range<usize>) -> A {
        fold_tree(range, self.leaf_len, &|range| (self.leaf)(output, range), self.merge)
    }
}

/// The left subtree takes the largest power of two of leaves, so aligned parts are subtrees.
pub fn fold_tree<A>(
    range: Range<usize>,
    leaf_len: usize,
    leaf: &dyn Fn(Range<usize>) -> A,
    merge: &dyn Fn(A, A) -> A,
) -> A {
    if range.len() <= leaf_len {
        return leaf(range);
    }
    let middle = range.start + range.len().div_ceil(leaf_len).next_power_of_two() / 2 * leaf_len;
    let left = fold_tree(range.start..middle, leaf_len, leaf, merge);
    merge(left, fold_tree(middle..range.end, leaf_len, leaf, merge))
}

/// A single fold, returned.
pub fn fold<A: Copy + Default + Send + Sync>(
    cpu: &mut Cpu,
    (len, leaf_len, cost): (usize, usize, usize),
    leaf: &(dyn Fn(Range<usize>) -> A + Sync),
    merge: &(dyn Fn(A, A) -> A + Sync),
) -> Result<A> {
    let total = parking_lot::Mutex::new(A::default());
    let finish = &|_, value| *total.lock() = value;
    Folds {
        outputs: 1,
        len,
        leaf_len,
        cost,
        is_interleaved: false,
        leaf: &|_, range| leaf(range),
        merge,
        finish,
    }
    .run(cpu)?;
    Ok(total.into_inner())
}
