//! How a scan's work is split, and how a task reaches its part of the operands.

use std::ops::Range;

use super::tile::{self, STEPS, Tile, Total, WIDTH};
use crate::base::{Dtype, Result};
use crate::cpu::Split;
use crate::cpu::elementwise::{combine, store_gradient};
use crate::cpu::matrix::Dense;
use crate::cpu::relevance::divide_stabilized;
use crate::cpu::simd::{Simd, Span, prefetch_bytes};
use crate::cpu::strip::{Stage, Strip};
use crate::cpu::team::Team;
use crate::cpu::workspace::{Slots, Workspace};
use crate::memory::View;
use crate::ops::WriteMode;
use crate::ops::elementwise::BinaryOp;
use crate::ops::scan::Upstream;

/// The tasks of a scan that is not empty.
#[derive(Clone, Copy)]
pub struct Blocks {
    simd: Simd,
    pub batch: usize,
    pub length: usize,
    channels: usize,
}

impl Blocks {
    pub fn of(simd: Simd, x: &View) -> Self {
        Self { simd, batch: x.shape()[0], length: x.shape()[1], channels: x.shape()[2] }
    }

    pub fn per_sample(&self) -> usize {
        self.channels.div_ceil(WIDTH)
    }

    pub fn count(&self) -> usize {
        self.batch * self.per_sample()
    }

    pub fn chunks(&self) -> usize {
        self.length.div_ceil(STEPS)
    }

    pub fn steps(&self, chunk: usize) -> Range<usize> {
        chunk * STEPS..self.length.min((chunk + 1) * STEPS)
    }

    pub fn get(&self, number: usize) -> Block {
        let (sample, first) = (number / self.per_sample(), number % self.per_sample() * WIDTH);
        Block { simd: self.simd, number, sample, first, width: WIDTH.min(self.channels - first) }
    }

    /// Gives each block tiles of so many rows. `cost` is that of one step of one channel.
    pub fn run<const N: usize>(
        &self,
        (team, workspace): (&mut Team, &mut Workspace),
        cost: usize,
        rows: [usize; N],
        visit: &(dyn Fn(Block, [Tile; N]) + Sync),
    ) -> Result {
        let total = rows.iter().fold(0usize, |total, &rows| total.saturating_add(rows));
        self.run_in(team, workspace, [cost, total], &|block, mut memory| {
            visit(block, rows.map(|rows| memory.split_off(..rows).unwrap_or_default()))
        })
    }

    fn run_in(
        &self,
        team: &mut Team,
        workspace: &mut Workspace,
        [cost, rows]: [usize; 2],
        visit: &(dyn Fn(Block, Tile) + Sync),
    ) -> Result {
        let split = Split::new(team, self.count(), (self.length + 1).saturating_mul(WIDTH * cost));
        let memory =
            workspace.slots::<f32>(team.slots_for(split.tasks), rows.saturating_mul(WIDTH))?;
        team.run(split.tasks, &|task, slot| {
            let tiles = memory.get(slot).as_chunks().0;
            split.range(task).for_each(|number| visit(self.get(number), tiles));
        });
        Ok(())
    }
}

/// Each block's part of the parameters' gradients.
pub struct Totals<'a> {
    blocks: Blocks,
    slots: Slots<'a, f64>,
}

impl<'a> Totals<'a> {
    pub fn new(blocks: Blocks, workspace: &'a mut Workspace, rows: usize) -> Result<Self> {
        let slots = workspace.slots(blocks.count(), rows.saturating_mul(WIDTH))?;
        Ok(Self { blocks, slots })
    }

    pub fn cleared(&self, block: Block) -> &[Total] {
        let totals = self.slots.get(block.number);
        totals.iter().for_each(|total| total.set(0.0));
        totals.as_chunks().0
    }

    /// Adds up the samples, and writes successive rows to the outputs, each of (rows, channels) or
    /// (channels), and given with the row at which it starts.
    pub fn finish(&self, team: &mut Team, mode: WriteMode, outputs: &[(usize, Option<View>)]) {
        let (blocks, simd) = (self.blocks, self.blocks.simd);
        if outputs.iter().all(|(_, out)| out.is_none()) {
            return;
        }
        let split = Split::new(team, blocks.per_sample(), blocks.batch * self.slots.get(0).len());
        team.run(split.tasks, &|task, _| {
            let stage = Stage::<f64>::new();
            for number in split.range(task) {
                let sums = self.slots.get(number);
                for other in (number..blocks.count()).step_by(blocks.per_sample()).skip(1) {
                    combine(simd, BinaryOp::Add, sums, self.slots.get(other), sums);
                }
                for (first, out) in
                    outputs.iter().filter_map(|(first, out)| Some((first, out.as_ref()?)))
                {
                    let out = blocks.get(number).panel(out);
                    for (row, sums) in (0..out.rows).zip(sums.chunks(WIDTH).skip(*first)) {
                        store_gradient(simd, mode, &sums[..out.width], &out.row(row), stage.span());
                    }
                }
            }
        });
    }
}

#[derive(Clone, Copy)]
pub struct Block {
    pub simd: Simd,
    pub number: usize,
    pub sample: usize,
    first: usize,
    pub width: usize,
}

impl Block {
    /// Its channels of (batch, rows, channels), (rows, channels) or (channels).
    pub fn panel(&self, view: &View) -> Panel {
        Panel::of(self.simd, view, self.sample).columns(self.first, self.width)
    }

    /// Rows of an operand that is 0 if it is absent.
    pub fn load<'a>(&self, view: impl Into<Option<&'a View>>, first: usize, tile: Tile) {
        match view.into() {
            Some(view) if !tile.is_empty() => {
                self.panel(view).load(first, tile.as_flattened(), WIDTH)
            }
            _ => tile::clear(tile),
        }
    }

    pub fn store<'a>(
        &self,
        tile: Tile,
        mode: WriteMode,
        view: impl Into<Option<&'a View>>,
        first: usize,
    ) {
        if let Some(view) = view.into().filter(|_| !tile.is_empty()) {
            self.panel(view).store(tile.as_flattened(), WIDTH, mode, first);
        }
    }

    /// Asks for the rows of the chunk that comes next.
    pub fn prefetch<'a>(&self, views: impl IntoIterator<Item = &'a View>, steps: Range<usize>) {
        views.into_iter().for_each(|view| self.panel(view).prefetch(steps.clone()));
    }

    /// The gradient from which a backward pass starts. `spare` is as long as `dy`.
    pub fn load_upstream(&self, upstream: &Upstream, first: usize, dy: Tile, spare: Tile) {
        self.load(&upstream.dy, first, dy);
        let Some(rule) = &upstream.rule else { return };
        self.load(&rule.y, first, spare);
        let dy = dy.as_flattened();
        divide_stabilized(self.simd, [dy, spare.as_flattened()], rule.eps as f32, dy);
    }
}

/// A matrix within an operand.
pub struct Panel {
    simd: Simd,
    dtype: Dtype,
    address: usize,
    /// Between rows and within them, in elements.
    strides: [usize; 2],
    rows: usize,
    width: usize,
}

impl Panel {
    /// The last two axes, of one sample if there is a batch. They are not empty.
    pub fn of(simd: Simd, view: &View, sample: usize) -> Self {
        let (shape, strides, dtype, rank) =
            (view.shape(), view.strides(), view.dtype(), view.rank());
        assert!(view.count() > 0 && (rank < 3 || rank == 3 && sample < shape[0]));
        let (rows, pitch) = if rank == 1 { (1, 0) } else { (shape[rank - 2], strides[rank - 2]) };
        let address =
            view.address() + if rank == 3 { sample * strides[0] * dtype.size() } else { 0 };
        Self { simd, dtype, address, strides: [pitch, strides.width()], rows, width: shape.width() }
    }

    fn columns(self, first: usize, width: usize) -> Self {
        assert!(first + width <= self.width);
        Self { address: self.address + first * self.strides[1] * self.dtype.size(), width, ..self }
    }

    #[inline(always)]
    fn start_of(&self, row: usize) -> usize {
        assert!(row < self.rows);
        self.address + row * self.strides[0] * self.dtype.size()
    }

    #[inline(always)]
    fn row(&self, index: usize) -> Strip {
        // SAFETY: these are elements of the operand, which lives while its op runs.
        unsafe {
            Strip::new(self.simd, self.start_of(index), self.dtype, self.strides[1], self.width)
        }
    }

    /// The rows from `first` on, if they are contiguous f32 and correspond to the full rows of a tile.
    fn whole_rows(&self, first: usize, tile: Span<f32>, pitch: usize) -> Option<Dense<f32>> {
        let suits = [self.width, pitch, self.strides[1]] == [WIDTH, WIDTH, 1]
            && self.dtype == Dtype::F32
            && first + tile.len() / WIDTH <= self.rows;
        suits.then(|| {
            Dense { first: self.address as *mut f32, pitch: self.strides[0] }.from(first, 0)
        })
    }

    /// Fills `out` with the rows from `first` on, each padded with zeros to `pitch` elements.
    pub fn load(&self, first: usize, out: Span<f32>, pitch: usize) {
        if let Some(rows) = self.whole_rows(first, out, pitch) {
            // SAFETY: the panel has these rows, and `out` is scratch memory.
            return unsafe { copy_rows(self.simd, [rows, packed(out)], out.len() / WIDTH) };
        }
        for (index, out) in out.chunks_exact(pitch).enumerate() {
            let (row, (out, padding)) = (self.row(first + index), out.split_at(self.width));
            match row.direct() {
                Some(values) => copy_row(values, out),
                None => row.load_into(out),
            }
            padding.iter().for_each(|slot| slot.set(0.0));
        }
    }

    pub fn store(&self, values: Span<f32>, pitch: usize, mode: WriteMode, first: usize) {
        let rows = self.whole_rows(first, values, pitch).filter(|_| mode == WriteMode::Overwrite);
        if let Some(rows) = rows {
            // SAFETY: the panel has these rows, and `values` is scratch memory.
            return unsafe { copy_rows(self.simd, [packed(values), rows], values.len() / WIDTH) };
        }
        let stage = Stage::new();
        for (index, values) in values.chunks_exact(pitch).enumerate() {
            let (row, values) = (self.row(first + index), &values[..self.width]);
            match row.direct().filter(|_| mode == WriteMode::Overwrite) {
                Some(out) => copy_row(values, out),
                None => store_gradient(self.simd, mode, values, &row, stage.span()),
            }
        }
    }

    fn prefetch(&self, rows: Range<usize>) {
        if self.strides[1] == 1 {
            let bytes = self.width * self.dtype.size();
            rows.for_each(|row| prefetch_bytes(self.start_of(row), bytes));
        }
    }
}

fn packed(tile: Span<f32>) -> Dense<f32> {
    Dense { first: tile.as_ptr() as *mut f32, pitch: WIDTH }
}

/// # Safety
/// Both have so many rows of [`WIDTH`], and lie apart.
unsafe fn copy_rows(simd: Simd, [from, to]: [Dense<f32>; 2], rows: usize) {
    simd.vectorize(
        #[inline(always)]
        move || {
            for row in 0..rows {
                // SAFETY: the caller vouches for the rows.
                unsafe {
                    from.from(row, 0).first.copy_to_nonoverlapping(to.from(row, 0).first, WIDTH)
                };
            }
        },
    );
}

#[inline(always)]
fn copy_row(from: Span<f32>, to: Span<f32>) {
    assert!(from.len() == to.len());
    // SAFETY: both have that length, one is scratch memory, and cells may be written through a
    // shared reference.
    unsafe { from.as_ptr().copy_to_nonoverlapping(to.as_ptr().cast_mut(), to.len()) }
}
