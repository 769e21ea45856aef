//! The loops of a task on AMX. It packs its part of the smaller factor, which then stays in the
//! second-level cache. It packs the other one a strip at a time, and runs each strip along the first.
//!
//! The tile unit works beside the vector units. So between its products a task splits the next strip of
//! f32 and prefetches the one after that. Before it waits for a block of sums, it finishes the previous one.

use std::cmp::Ordering;
use std::ops::Range;

use super::driver::Operands;
use super::factor::{Factor, Strips};
use super::output::Sums;
use super::pack::{BLOCK, Form};
use super::plan::Plan;
use super::split::{self, Splitter};
use crate::cpu::elementwise::combine;
use crate::cpu::gemm::lookahead::{Cursor, Lookahead};
use crate::cpu::simd::Span;
use crate::cpu::simd::amx::{SIDE, TilePair, Tiles};
use crate::cpu::strip::Stage;
use crate::ops::elementwise::BinaryOp;

/// A longer strip does not stay in the first-level cache.
const CACHED_WORDS: usize = 10 << 10;
/// The processor would stall on more prefetches than this in a row.
const MAX_REQUESTS: usize = 32;
/// When prefetching runs just ahead of the splitter, it leads by a strip's products divided by this.
const LEAD_SHARE: usize = 10;

/// Some rows or columns of a factor, and some of its terms.
type Part = (Range<usize>, Range<usize>);

pub struct Task<'a> {
    pub plan: &'a Plan,
    pub operands: &'a Operands<'a>,
    /// The task's rows or columns of the resident factor, which stays in cache, and of the passing one.
    pub ranges: [Range<usize>; 2],
    /// The passing range of the task that this thread takes next, or an empty one.
    pub next_passing: Range<usize>,
    pub is_resident_packed: bool,
    /// The passing buffer into which the task before has already packed this one's first strip.
    pub first_strip: Option<usize>,
    pub resident: Span<'a, f32>,
    /// Two buffers for the passing factor. One is multiplied while the other is filled.
    pub passing: [Span<'a, f32>; 2],
    /// The sums between two blocks of the depth.
    pub unfinished: Span<'a, f32>,
    pub sums: Span<'a, f32>,
    pub affine: [Span<'a, f32>; 2],
}

/// What a task carries from one block of sums to the next.
struct Pipeline<'a> {
    tiles: Tiles,
    /// The previous block. It is finished while the tile unit works on the next one.
    waiting: Option<Sums<'a>>,
    splitter: Option<Splitter<'a>>,
    upcoming: Cursor,
    /// The rates at which cache lines are prefetched and the splitter's portions are done.
    paces: [Pace; 2],
}

/// Spreads some items of work evenly over some products of tiles. It counts in 256ths of an item.
#[derive(Clone, Copy, Default)]
struct Pace {
    rate: isize,
    due: isize,
}

impl Pace {
    fn new(items: usize, products: Range<usize>) -> Self {
        let rate = (items << 8).div_ceil(products.len()) as isize;
        Self { rate, due: -rate * products.start as isize }
    }

    /// Does the items that are due after one more product.
    #[inline(always)]
    fn run(&mut self, mut item: impl FnMut()) {
        self.due += self.rate;
        while self.due >= 1 << 8 {
            self.due -= 1 << 8;
            item();
        }
    }
}

impl<'a> Task<'a> {
    /// Returns the buffer into which it has packed the first strip of the next task, if it has.
    pub fn run(&self) -> Option<usize> {
        let Self { plan, operands: Operands { factors, terms: all_terms, output }, .. } = *self;
        let ([resident, passing], sides) = (plan.as_left_and_right(*factors), plan.sides());
        let ([held, passed], form) = (self.ranges.clone(), plan.form);
        output.load_affine(plan.as_left_and_right(self.ranges.clone())[1].clone(), self.affine);
        assert!(output.out.simd.has_amx());
        let stages = [Stage::new(), Stage::new()];
        let mut pipeline = Pipeline {
            // SAFETY: the processor has AMX, and nothing that a task calls uses it.
            tiles: unsafe { Tiles::new() },
            waiting: None,
            splitter: None,
            upcoming: Cursor::default(),
            paces: Default::default(),
        };

        let together = passing.group_len(form, sides[1]);
        let to_split = match passing {
            Factor::Plain(matrix) if form == Form::Split => Some(matrix),
            _ => None,
        };
        let (mut turn, mut is_packed) = (self.first_strip.unwrap_or(0), self.first_strip.is_some());
        for terms in all_terms.clone().step_by(plan.block).map(|start| self.terms_at(start)) {
            let buffer = (self.resident, self.is_resident_packed);
            let held_strips =
                resident.strips((held.clone(), terms.clone()), (form, sides[0]), buffer);
            for start in passed.clone().step_by(together) {
                let part = (start..passed.end.min(start + together), terms.clone());
                let strips =
                    passing.strips(part.clone(), (form, sides[1]), (self.passing[turn], is_packed));
                let (mut next, mut has_lead) = (self.part_after(&part, together), false);
                if let Some(matrix) = to_split.filter(|_| !next.0.is_empty()) {
                    turn ^= 1;
                    let source = matrix.block(next.0.clone(), next.1.clone());
                    pipeline.splitter =
                        Some(Splitter::new(&source, sides[1], self.passing[turn], &stages));
                    // Rows that lie far apart share a few sets of the cache, and would not last for a whole
                    // strip. So they are prefetched just ahead of the splitter.
                    has_lead = matrix.runs_down();
                    if !has_lead {
                        next = self.part_after(&next, together);
                    }
                }
                let steps = [&held, &part.0, &terms].map(|own| own.len().div_ceil(SIDE));
                let products = steps.iter().product::<usize>() * form.products();
                let lead = if has_lead { products / LEAD_SHARE } else { 0 };
                pipeline.spread(passing.memory(form, next.0, next.1), products, lead);
                let both = plan.as_left_and_right([(held_strips, held.clone()), (strips, part.0)]);
                self.multiply_strips(&mut pipeline, both, &terms);
                is_packed = pipeline.splitter.is_some();
                pipeline.splitter.take().into_iter().for_each(Splitter::finish);
            }
        }
        pipeline
            .waiting
            .iter()
            .for_each(|last| output.finish(last, [last.rows.start, last.cols.start]));
        is_packed.then_some(turn)
    }

    fn terms_at(&self, start: usize) -> Range<usize> {
        start..self.operands.terms.end.min(start + self.plan.block)
    }

    /// The part of the passing factor that follows, in this task or in the next one. It is empty at the end.
    fn part_after(&self, (group, terms): &Part, together: usize) -> Part {
        let (own, all_terms) = (&self.ranges[1], &self.operands.terms);
        let (rest, first_term) = match group.end.cmp(&own.end) {
            Ordering::Less => (group.end..own.end, terms.start),
            Ordering::Equal if terms.end < all_terms.end => (own.clone(), terms.end),
            Ordering::Equal => (self.next_passing.clone(), all_terms.start),
            Ordering::Greater => (group.end..self.next_passing.end, terms.start),
        };
        (rest.start..rest.end.min(rest.start + together), self.terms_at(first_term))
    }

    /// Multiplies each strip of the left factor by each strip of the right one.
    fn multiply_strips<'b>(
        &'b self,
        pipeline: &mut Pipeline<'b>,
        [(left, all_rows), (right, all_cols)]: [(Strips, Range<usize>); 2],
        terms: &Range<usize>,
    ) {
        let (Operands { terms: all_terms, output, .. }, form) = (self.operands, self.plan.form);
        let [task_rows, task_cols] = self.plan.as_left_and_right(self.ranges.clone());
        let (is_first, is_last) = (terms.start == all_terms.start, terms.end == all_terms.end);
        let (steps, len) = (terms.len().div_ceil(SIDE), form.packed_len(1, terms.len()));
        // The strip that consecutive blocks share is kept in the first-level cache if it fits.
        let (is_long, shares_right) = (len > CACHED_WORDS, all_cols.len() <= SIDE);
        let pair = |Strips(span, pitch): Strips, index: usize, is_shared: bool| TilePair {
            first: span[index * pitch..][..len].as_ptr().cast(),
            is_streamed: is_long || !is_shared,
        };
        for (band, first_row) in all_rows.clone().step_by(SIDE).enumerate() {
            for (panel, first_col) in all_cols.clone().step_by(SIDE).enumerate() {
                let rows = first_row..all_rows.end.min(first_row + SIDE);
                let cols = first_col..all_cols.end.min(first_col + SIDE);
                let pairs = [pair(left, band, !shares_right), pair(right, panel, shares_right)];
                // SAFETY: both strips have so many steps.
                unsafe { pipeline.sum(form, pairs, steps, rows.len()) };
                if let Some(previous) = pipeline.waiting.take() {
                    output.finish(&previous, [first_row, first_col]);
                }

                let number = (first_row - task_rows.start) / SIDE * task_cols.len().div_ceil(SIDE)
                    + (first_col - task_cols.start) / SIDE;
                let kept = || &self.unfinished[number * BLOCK..][..BLOCK];
                let values = if is_first && !is_last { kept() } else { &self.sums[..BLOCK] };
                // SAFETY: that is a whole block, and the strips are those that it was made of.
                unsafe {
                    pipeline.tiles.store(values.as_ptr() as *mut f32);
                    if form == Form::Split {
                        split::mend(values, rows.len(), pairs, steps);
                    }
                }
                if !is_first {
                    let total = if is_last { values } else { kept() };
                    combine(output.out.simd, BinaryOp::Add, kept(), values, total);
                }
                if is_last {
                    let affine = self.affine.map(|own| &own[first_col - task_cols.start..]);
                    pipeline.waiting = Some(Sums { rows, cols, values, affine });
                }
            }
        }
    }
}

impl Pipeline<'_> {
    /// Spreads the splitter's work, and the requests for some memory, over so many products of tiles.
    /// The requests are `lead` products ahead.
    fn spread(&mut self, memory: Option<[usize; 4]>, products: usize, lead: usize) {
        let lines = memory.map_or(0, |[first, rows, bytes, pitch]| {
            rows * (bytes.div_ceil(64) + usize::from(!(first | pitch).is_multiple_of(64)))
        });
        let portions = self.splitter.as_ref().map_or(0, Splitter::portions);
        let lines = lines.min(MAX_REQUESTS * products);
        self.paces = [Pace::new(lines, 0..products - lead), Pace::new(portions, lead..products)];
        self.upcoming =
            memory.map_or_else(Cursor::default, |own| Lookahead::over_lines(own, 1).cursor());
    }

    /// Leaves the product of two strips in the tiles.
    ///
    /// # Safety
    /// Both strips have so many steps.
    #[inline(never)]
    unsafe fn sum(&mut self, form: Form, mut pairs: [TilePair; 2], steps: usize, rows: usize) {
        let Self { tiles, splitter, upcoming, paces, .. } = self;
        let (mut cursor, [mut lines, mut portions]) = (*upcoming, *paces);
        let step_len = form.packed_len(1, SIDE);
        tiles.clear();
        for _ in 0..steps {
            let mut between = {
                #[inline(always)]
                || {
                    lines.run(|| cursor.request());
                    portions.run(
                        #[inline(always)]
                        || _ = splitter.as_mut().map(Splitter::advance),
                    );
                }
            };
            // SAFETY: the caller vouches for the step.
            unsafe {
                match form {
                    Form::Bf16 => {
                        tiles.add_products(pairs[0], pairs[1], rows);
                        between();
                    }
                    Form::Split => {
                        tiles.add_split_products(pairs.map(|pair| pair.first), rows, between)
                    }
                }
            }
            pairs.iter_mut().for_each(|pair| pair.first = pair.first.wrapping_add(step_len));
        }
        (*upcoming, *paces) = (cursor, [lines, portions]);
    }
}
