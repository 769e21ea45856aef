//! How a product on AMX is cut into tasks and blocks. The blocks of the depth follow from the sizes
//! alone, so the number of threads changes no bit.

use std::ops::Range;

use super::pack::{Form, Side};
use crate::cpu::gemm::grid::share;
use crate::cpu::simd::amx::SIDE;

/// The words of the resident factor that are packed at once: about half of the second-level cache.
const RESIDENT_WORDS: usize = 288 << 10;
/// The most strips that a task takes of the resident and of the passing factor.
const MOST_STRIPS: [usize; 2] = [32, 128];
/// If fewer resident strips than this fit at their whole depth, the depth is cut into blocks.
const LEAST_RESIDENT: usize = 6;
/// A task then takes fewer strips, because its unfinished sums also have to stay in cache.
const MOST_DEEP_STRIPS: [usize; 2] = [9, 18];
/// The rounding errors of a sum of f32 grow with the terms that are added one after the other.
const LONGEST_SPLIT: usize = 1024;
/// Finishing a block of sums takes as long as so many products of tiles.
const FINISHING_PRODUCTS: usize = 3;
/// Fewer of those products than this are not worth a task.
const TASK_PRODUCTS: usize = 64;
/// With up to so many tasks for each thread, a slow core holds up the others only briefly.
const THREAD_TASKS: usize = 6;
/// A thread that takes over another's task may first have to pack its resident factor. That pays
/// from so many passing strips on.
const LEAST_TAKEN_STRIPS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Plan {
    pub form: Form,
    /// The factor that a task packs whole, and keeps in the second-level cache. The strips of the other
    /// one pass by it. It is the smaller of the two.
    pub is_left_resident: bool,
    /// The rows or columns of the resident and of the passing factor, and the parts of each.
    sizes: [usize; 2],
    pub parts: [usize; 2],
    /// The terms of a block of the depth, in whole steps.
    pub block: usize,
    pub is_threaded: bool,
}

impl Plan {
    /// Plans `count` products of these sizes, none of which is 0.
    pub fn new(form: Form, [rows, cols, depth]: [usize; 3], count: usize, threads: usize) -> Self {
        let [bands, panels, steps] = [rows, cols, depth].map(|len| len.div_ceil(SIDE));
        let products =
            (form.products() * steps + FINISHING_PRODUCTS).saturating_mul(bands * panels * count);
        let tasks = (products / TASK_PRODUCTS).max(1);
        // The threads that share each product.
        let sharers = threads.min(tasks).div_ceil(count);
        let is_left_resident = rows <= cols;
        let sizes = if is_left_resident { [rows, cols] } else { [cols, rows] };
        let [resident, passing] = sizes.map(|len| len.div_ceil(SIDE));

        let fitting = RESIDENT_WORDS / form.packed_len(1, depth);
        let is_deep =
            fitting < resident.min(LEAST_RESIDENT) || form == Form::Split && depth > LONGEST_SPLIT;
        let (most, longest) = match (is_deep, form) {
            (false, _) => ([fitting.min(MOST_STRIPS[0]), MOST_STRIPS[1]], steps),
            (true, Form::Bf16) => (MOST_DEEP_STRIPS, 32),
            (true, Form::Split) => (MOST_DEEP_STRIPS, 16),
        };

        // A thread packs the fewest elements if its share of the result is a square.
        let square = ((sharers * resident) as f64 / passing as f64).sqrt().round() as usize;
        let mut resident_parts = resident.div_ceil(most[0]).max(square);
        if resident_parts > sharers {
            resident_parts = resident_parts.next_multiple_of(sharers);
        }
        resident_parts = resident_parts.min(resident);
        let mut least = passing.div_ceil(most[1]).max(sharers.div_ceil(resident_parts));
        if !is_deep && sharers > 1 {
            let strips = if resident_parts * count == 1 { 1 } else { LEAST_TAKEN_STRIPS };
            least = least
                .max(((THREAD_TASKS * sharers).min(tasks) / resident_parts).min(passing / strips));
        }
        let is_even = |parts: &usize| (parts * resident_parts).is_multiple_of(sharers);
        let passing_parts = (least..=2 * least).find(is_even).unwrap_or(least).min(passing);
        Self {
            form,
            is_left_resident,
            sizes,
            parts: [resident_parts, passing_parts],
            block: steps.div_ceil(steps.div_ceil(longest)) * SIDE,
            is_threaded: tasks > 1,
        }
    }

    /// The sides of the resident and of the passing factor.
    pub fn sides(&self) -> [Side; 2] {
        self.as_left_and_right([Side::Left, Side::Right])
    }

    /// Reorders what belongs to the resident and the passing factor, or the other way round.
    #[inline(always)]
    pub fn as_left_and_right<T>(&self, [first, second]: [T; 2]) -> [T; 2] {
        if self.is_left_resident { [first, second] } else { [second, first] }
    }

    /// The tasks of one product. Neighbours have the same part of the resident factor.
    pub fn tasks(&self) -> usize {
        self.parts[0] * self.parts[1]
    }

    /// A task's rows or columns of the resident and of the passing factor.
    pub fn ranges(&self, task: usize) -> [Range<usize>; 2] {
        let indices = [task / self.parts[1], task % self.parts[1]];
        [0, 1].map(|which| share(self.sizes[which], SIDE, self.parts[which], indices[which]))
    }

    /// The most that [`Self::ranges`] gives, in whole strips.
    pub fn largest(&self) -> [usize; 2] {
        [0, 1].map(|which| self.sizes[which].div_ceil(SIDE).div_ceil(self.parts[which]) * SIDE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tasks_cover_a_product_once_and_fit_the_cache_and_threads_change_no_block() {
        let sizes = [5, 33, 196, 577, 2048, 50_257];
        for form in [Form::Bf16, Form::Split] {
            for index in 0..sizes.len().pow(3) {
                let sizes = [36, 6, 1].map(|stride| sizes[index / stride % sizes.len()]);
                for threads in [1, 2, 7, 64] {
                    let plan = Plan::new(form, sizes, 1, threads);
                    assert_eq!(plan.block, Plan::new(form, sizes, 3, 1).block);
                    assert!(form.packed_len(plan.largest()[0], plan.block) <= RESIDENT_WORDS);
                    let mut covered = 0;
                    for [resident, passing] in (0..plan.tasks()).map(|task| plan.ranges(task)) {
                        assert!((1..=plan.largest()[0]).contains(&resident.len()), "{plan:?}");
                        assert!((1..=plan.largest()[1]).contains(&passing.len()), "{plan:?}");
                        covered += resident.len() * passing.len();
                    }
                    assert_eq!(covered, sizes[0] * sizes[1], "{plan:?}");
                }
            }
        }
    }
}
