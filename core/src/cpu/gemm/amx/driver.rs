//! The loops of a product on AMX. A task packs its part of the smaller factor, which then stays in the
//! second-level cache. It packs the other one a strip at a time, into the first-level cache, and runs
//! each strip along the first factor.
//!
//! The tile unit works beside the vector units. So between its steps a task prefetches the next strip,
//! and before it waits for a block of sums it finishes the previous one.

use std::ops::Range;

use super::output::{Output, Sums};
use super::pack::{BLOCK, Form, Side};
use super::plan::Plan;
use super::split;
use crate::base::Result;
use crate::cpu::elementwise::combine;
use crate::cpu::gemm::lookahead::{Cursor, Lookahead};
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::Span;
use crate::cpu::simd::amx::{SIDE, TilePair, Tiles};
use crate::cpu::team::Team;
use crate::cpu::workspace::{Workspace, carve, carved_len};
use crate::ops::elementwise::BinaryOp;

/// A longer strip does not stay in the first-level cache.
const CACHED_WORDS: usize = 10 << 10;
/// The processor would stall on more prefetches than this in a row.
const MAX_REQUESTS: usize = 32;

/// A passing factor with a row for each term is packed so many columns at a time, so that several cache
/// lines of each row are read together.
fn group_len(form: Form) -> usize {
    if form == Form::Bf16 { 4 * SIDE } else { 2 * SIDE }
}

/// Packs some rows or columns of a factor, and some of its terms, into strips.
pub type PackRows<'a> = &'a dyn Fn(Range<usize>, Range<usize>, Span<f32>);

/// The rows of a left factor, or the columns of a right one.
#[derive(Clone, Copy)]
pub enum Factor<'a> {
    /// The depth runs along its rows.
    Plain(Matrix),
    /// Strips that [`Form::pack`] has written, and their depth.
    Packed(Span<'a, f32>, usize),
    Computed(PackRows<'a>),
}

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
    let lens = [
        1,
        form.packed_len(resident, plan.block),
        form.packed_len(passing.min(group_len(form)), plan.block),
        if is_deep { resident * passing } else { 0 },
        BLOCK,
        cols,
        cols,
    ];
    let tasks = count * plan.tasks();
    let threads = if plan.is_threaded { team.slots_for(tasks) } else { 1 };
    let slots = workspace.slots::<f32>(threads, carved_len(&lens))?;
    (0..threads).for_each(|slot| slots.get(slot)[0].set(f32::from_bits(0)));

    let run = |task: usize, slot: usize| {
        let [label, resident, passing, unfinished, sums, scales, biases] =
            carve(slots.get(slot), lens);
        // The label says which part of the resident factor this thread has packed last.
        let part = u32::try_from(task / plan.parts[1] + 1).ok().filter(|_| !is_deep);
        let is_packed = part == Some(label[0].replace(f32::from_bits(part.unwrap_or(0))).to_bits());
        let own = task % plan.tasks();
        with_operands(task / plan.tasks(), &|operands| {
            let has_next = !(own + 1).is_multiple_of(plan.parts[1]);
            Task {
                plan: &plan,
                operands,
                ranges: plan.ranges(own),
                next_passing: if has_next { plan.ranges(own + 1)[1].clone() } else { 0..0 },
                is_packed,
                buffers: [resident, passing],
                unfinished,
                sums,
                affine: [scales, biases],
            }
            .run();
        });
    };
    match plan.is_threaded {
        true => team.run(tasks, &run),
        false => (0..tasks).for_each(|task| run(task, 0)),
    }
    Ok(())
}

/// Strips in memory, and the distance between them.
#[derive(Clone, Copy)]
struct Strips<'a>(Span<'a, f32>, usize);

impl<'a> Factor<'a> {
    /// The strips of some rows or columns, where they lie or packed into the buffer.
    fn strips(
        &self,
        (range, terms): (Range<usize>, Range<usize>),
        (form, side): (Form, Side),
        (buffer, is_packed): (Span<'a, f32>, bool),
    ) -> Strips<'a> {
        match self {
            Self::Packed(span, depth) => {
                let first = form.packed_len(range.start, *depth) + form.packed_len(1, terms.start);
                return Strips(&span[first..], form.packed_len(1, *depth));
            }
            _ if is_packed => {}
            Self::Plain(matrix) => form.pack(&matrix.block(range, terms.clone()), side, buffer),
            Self::Computed(pack_rows) => pack_rows(range, terms.clone(), buffer),
        }
        Strips(buffer, form.packed_len(1, terms.len()))
    }

    /// Whether the elements of one term lie together in what it is packed from.
    fn has_rows_of_terms(&self, side: Side) -> bool {
        match self {
            Self::Plain(matrix) => matrix.runs_down(),
            Self::Packed(..) => false,
            Self::Computed(_) => side == Side::Right,
        }
    }

    /// What [`Self::strips`] will read, as [`Matrix::lines`] gives it.
    fn memory(&self, form: Form, range: Range<usize>, terms: Range<usize>) -> Option<[usize; 4]> {
        match self {
            _ if range.is_empty() => None,
            Self::Plain(matrix) => matrix.block(range, terms).lines(),
            Self::Packed(..) => {
                let (count, bytes) =
                    (range.len().div_ceil(SIDE), 4 * form.packed_len(1, terms.len()));
                let Strips(span, pitch) =
                    self.strips((range, terms), (form, Side::Right), (&[], true));
                Some([span.as_ptr() as usize, count, bytes, 4 * pitch])
            }
            Self::Computed(_) => None,
        }
    }
}

/// Wherever it has two of a kind, the first is of the resident factor and the second of the passing one.
struct Task<'a> {
    plan: &'a Plan,
    operands: &'a Operands<'a>,
    ranges: [Range<usize>; 2],
    /// The passing range of the task that this thread will probably take next.
    next_passing: Range<usize>,
    /// Whether the resident factor's buffer already holds it.
    is_packed: bool,
    buffers: [Span<'a, f32>; 2],
    /// The sums between two blocks of the depth.
    unfinished: Span<'a, f32>,
    sums: Span<'a, f32>,
    affine: [Span<'a, f32>; 2],
}

/// What a task carries from one block of sums to the next.
struct Pipeline<'a> {
    tiles: Tiles,
    /// The previous block. It is finished while the tile unit works on the next one.
    waiting: Option<Sums<'a>>,
    upcoming: Cursor,
    /// The cache lines that are prefetched after each product of tiles.
    requests: usize,
}

impl<'a> Task<'a> {
    fn run(&self) {
        let Self { plan, operands: Operands { factors, terms: all_terms, output }, .. } = *self;
        let ([resident, passing], sides) = (plan.as_left_and_right(*factors), plan.sides());
        let ([held, passed], form) = (self.ranges.clone(), plan.form);
        output.load_affine(plan.as_left_and_right(self.ranges.clone())[1].clone(), self.affine);
        assert!(output.out.simd.has_amx());
        // SAFETY: the processor has AMX, and nothing that a task calls uses it.
        let tiles = unsafe { Tiles::new() };
        let mut pipeline =
            Pipeline { tiles, waiting: None, upcoming: Cursor::default(), requests: 0 };

        let terms_at = |start: usize| start..all_terms.end.min(start + plan.block);
        let together = if passing.has_rows_of_terms(sides[1]) { group_len(form) } else { SIDE };
        let group_at = |start: usize, all: &Range<usize>| start..all.end.min(start + together);
        for terms in all_terms.clone().step_by(plan.block).map(terms_at) {
            let buffer = (self.buffers[0], self.is_packed);
            let held_strips =
                resident.strips((held.clone(), terms.clone()), (form, sides[0]), buffer);
            for group in passed.clone().step_by(together).map(|start| group_at(start, &passed)) {
                let buffer = (self.buffers[1], false);
                let strips =
                    passing.strips((group.clone(), terms.clone()), (form, sides[1]), buffer);
                let (next_group, next_terms) = if group.end < passed.end {
                    (group_at(group.end, &passed), terms.clone())
                } else if terms.end < all_terms.end {
                    (group_at(passed.start, &passed), terms_at(terms.end))
                } else {
                    (
                        group_at(self.next_passing.start, &self.next_passing),
                        terms_at(all_terms.start),
                    )
                };
                let steps = [&held, &group, &terms].map(|own| own.len().div_ceil(SIDE));
                let products = steps.iter().product::<usize>() * form.products();
                pipeline.prefetch(passing.memory(form, next_group, next_terms), products);
                let both = plan.as_left_and_right([(held_strips, held.clone()), (strips, group)]);
                self.multiply_strips(&mut pipeline, both, &terms);
            }
        }
        pipeline
            .waiting
            .iter()
            .for_each(|last| output.finish(last, [last.rows.start, last.cols.start]));
    }

    /// Multiplies each strip of the left factor by each strip of the right one.
    fn multiply_strips(
        &self,
        pipeline: &mut Pipeline<'a>,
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
    /// Spreads the requests for some memory over the next so many products of tiles.
    fn prefetch(&mut self, memory: Option<[usize; 4]>, products: usize) {
        let lines = memory.map_or(0, |[_, rows, bytes, _]| rows * (bytes / 64 + 1));
        self.requests = lines.div_ceil(products).min(MAX_REQUESTS);
        self.upcoming =
            memory.map_or_else(Cursor::default, |own| Lookahead::over_lines(own, 1).cursor());
    }

    /// Leaves the product of two strips in the tiles.
    ///
    /// # Safety
    /// Both strips have so many steps.
    #[inline(always)]
    unsafe fn sum(&mut self, form: Form, mut pairs: [TilePair; 2], steps: usize, rows: usize) {
        let (mut upcoming, requests, step_len) =
            (self.upcoming, self.requests, form.packed_len(1, SIDE));
        self.tiles.clear();
        for _ in 0..steps {
            let mut request = || (0..requests).for_each(|_| upcoming.request());
            // SAFETY: the caller vouches for the step.
            unsafe {
                match form {
                    Form::Bf16 => {
                        self.tiles.add_products(pairs[0], pairs[1], rows);
                        request();
                    }
                    Form::Split => self.tiles.add_split_products(pairs, rows, request),
                }
            }
            pairs.iter_mut().for_each(|pair| pair.first = pair.first.wrapping_add(step_len));
        }
        self.upcoming = upcoming;
    }
}
