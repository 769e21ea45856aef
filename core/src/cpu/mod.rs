//! The CPU back end.

mod activation;
mod attention;
mod bf16_rows;
mod block;
mod channel_norm;
mod columns;
mod conv;
mod copy;
mod element;
mod elementwise;
mod field;
mod float_mode;
mod gate;
mod gemm;
mod images;
mod index;
mod logic;
mod loss;
mod matrix;
mod norm;
mod pairwise;
mod pixel_rows;
mod pixels;
mod pool;
mod power;
mod quantized;
mod random;
mod recurrent;
mod reduce;
mod reducer;
mod relevance;
mod relu_mask;
mod resample;
mod retention;
mod rl;
mod rope;
mod row_blocks;
mod rows;
mod scan;
mod select;
mod simd;
mod softmax;
mod step;
mod strip;
mod team;
mod update;
mod walk;
mod workspace;

use std::ops::Range;
use std::sync::Arc;

pub use float_mode::FloatMode;
pub use quantized::quantize_panel;
pub use simd::{Simd, SimdLevel};
pub use team::{Team, is_helper_thread, note_fork};

use self::element::Element;
use self::simd::Span;
use self::strip::{STAGE, Strip};
use self::walk::{Track, Walk};
use self::workspace::Workspace;
use crate::base::Result;
use crate::memory::{Ledger, Region, View};
use crate::ops::{Kernels, Scratch};

/// The least work that is worth handing to another thread, where adding two floats costs 1.
const TASK_COST: usize = 16 << 10;

pub struct Cpu {
    simd: Simd,
    team: Team,
    workspace: Workspace,
    /// For results that tasks share, while each also has a slot in `workspace`.
    shared_workspace: Workspace,
    /// For tables that tasks only read.
    tables: Workspace,
    /// For what outlasts an op's use of the others, such as the packed form of a weight that keeps none.
    outer_workspace: Workspace,
    scratch: Workspace,
}

impl Kernels for Cpu {}

impl Scratch for Cpu {
    fn scratch(&mut self, bytes: usize) -> Result<&Region> {
        self.scratch.region(bytes)
    }
}

impl Cpu {
    pub fn new(simd: Simd, threads: usize, ledger: &Arc<Ledger>) -> Self {
        let workspace = || Workspace::new(Arc::clone(ledger));
        Self {
            simd,
            team: Team::for_cores(threads),
            workspace: workspace(),
            shared_workspace: workspace(),
            tables: workspace(),
            outer_workspace: workspace(),
            scratch: workspace(),
        }
    }

    /// Runs tasks `0..count` that are no op's.
    pub fn share(&mut self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        self.team.run(count, &|index, _| task(index));
    }

    /// Splits `0..count`, whose items cost `cost` each and do not affect one another.
    fn for_ranges(&mut self, count: usize, cost: usize, visit: &(dyn Fn(Range<usize>) + Sync)) {
        let split = Split::new(&self.team, count, cost);
        self.team.run(split.tasks, &|task, _| visit(split.range(task)));
    }

    /// Visits operands of one shape in strips that fit a stage. Inputs broadcast to the first operand.
    #[inline]
    fn for_strips<const N: usize>(
        &mut self,
        views: [&View; N],
        cost: usize,
        visit: &(dyn Fn([Strip; N]) + Sync),
    ) {
        let count = views[0].count();
        if count == 0 {
            return;
        }
        if count <= STAGE && views.iter().all(|view| view.count() == count && view.is_packed()) {
            // SAFETY: each view is `count` contiguous elements.
            return visit(views.map(|view| unsafe {
                Strip::new(self.simd, view.address(), view.dtype(), 1, count)
            }));
        }
        let walk = Walk::unordered(
            self.simd,
            views.map(|view| Track::from(&view.stretched(views[0].shape()))),
        );
        // Whole cache lines, so that two threads never write to the same one.
        self.for_ranges(count.div_ceil(64), 64 * cost, &|lines| {
            walk.for_each(lines.start * 64..count.min(lines.end * 64), STAGE, |_, strips| {
                visit(strips)
            });
        });
    }
}

type VisitRows<'a, T, const N: usize> = &'a (dyn Fn(Range<usize>, [Span<T>; N]) + Sync);

/// [`Cpu::for_ranges`] over rows of `len`, with `N` buffers of that length for staging them.
fn for_rows<T: Element, const N: usize>(
    team: &mut Team,
    workspace: &mut Workspace,
    (count, len, cost): (usize, usize, usize),
    visit: VisitRows<T, N>,
) -> Result {
    let split = Split::new(team, count, len * cost + 64);
    let buffers = workspace.slots::<T>(team.slots_for(split.tasks) * N, len)?;
    team.run(split.tasks, &|task, slot| {
        visit(split.range(task), std::array::from_fn(|index| buffers.get(slot * N + index)));
    });
    Ok(())
}

/// Even shares of a range, a few for each thread so that a slow one is made up for.
struct Split {
    count: usize,
    tasks: usize,
}

impl Split {
    fn new(team: &Team, count: usize, cost: usize) -> Self {
        let threads = team.threads();
        let affordable = count.saturating_mul(cost) / TASK_COST;
        let tasks = match affordable / threads {
            _ if threads == 1 => 1,
            0 => affordable.max(1),
            rounds => rounds.min(8) * threads,
        };
        Self { count, tasks: tasks.min(count) }
    }

    fn range(&self, task: usize) -> Range<usize> {
        let start =
            |task: usize| task * (self.count / self.tasks) + task.min(self.count % self.tasks);
        start(task)..start(task + 1)
    }
}
