use parking_lot::Mutex;

use super::columns::{COLUMNS, sum_down};
use super::element::with_real;
use super::elementwise::{combine, store_gradient};
use super::matrix::steps;
use super::rows::Rows;
use super::simd::{Real, Simd, Span, prefetch_bytes, prefetch_for_now, prefetch_for_writing};
use super::strip::{Stage, Strip};
use super::walk::{Track, Walk};
use super::{Cpu, Split, for_rows};
use crate::base::{Dtype, Error, Result, ensure};
use crate::memory::View;
use crate::ops::Checked;
use crate::ops::elementwise::BinaryOp;
use crate::ops::index::*;

/// The bytes by which a gather's prefetches lead its copies.
const GATHER_LEAD: usize = 4096;

impl Kernels for Cpu {
    fn gather_rows(&mut self, op: Checked<GatherRows>) -> Result {
        gather_rows(self, &op)
    }

    fn scatter_rows(&mut self, op: Checked<ScatterRows>) -> Result {
        with_real!(op.rows.dtype(), T => scatter_rows::<T>(self, &op))
    }

    fn encoder(&mut self, op: Checked<Encoder>) -> Result {
        with_real!(op.out.dtype(), T => encoder::<T>(self, &op))
    }
}

fn gather_rows(cpu: &mut Cpu, op: &GatherRows) -> Result {
    let (simd, size, leading) = (cpu.simd, op.table.dtype().size(), op.indices.rank());
    let indices = Indices::new(simd, &op.indices, op.table.shape()[0]);
    let layout = op.out.layout().without_last(op.out.rank() - leading);
    let starts = Walk::ordered(simd, [Track { layout, ..(&op.out).into() }]);
    let row = Walk::unordered(simd, [trailing(&op.out, leading), trailing(&op.table, 1)]);
    let (pitch, bytes) = (op.table.strides()[0].wrapping_mul(size), row.count() * size);
    let is_contiguous = row.count() == 1 || matches!(row.axes(), [axis] if axis.strides == [1, 1]);
    // The index need not be valid.
    let source = |index: usize| op.table.address().wrapping_add(index.wrapping_mul(pitch));

    // Rows are picked at random, so the processor cannot foresee the next ones.
    let ahead = (GATHER_LEAD / bytes.max(256)).max(1);
    let fault = FirstFault::default();
    cpu.for_ranges(op.indices.count(), row.count() + 32, &|positions| {
        let (last, mut row) = (positions.end - 1, row.clone());
        for position in positions {
            let index = match indices.get(position, "gather_rows: index") {
                Ok(index) => index,
                Err(error) => return fault.raise(position, error),
            };
            if bytes == 0 {
                continue;
            }
            let later = last.min(position + ahead);
            let [to, from] = [starts.addresses(position)[0], source(index)];
            let upcoming = [starts.addresses(later)[0], source(indices.raw(later) as usize)];
            // SAFETY: both addresses start a row, which has the layout that the walk was made for.
            unsafe {
                if is_contiguous {
                    copy_and_prefetch(simd, [to, from], bytes, upcoming);
                } else {
                    prefetch_bytes(upcoming[1], bytes.min(GATHER_LEAD));
                    row.move_to([to, from]);
                    row.for_each(0..row.count(), usize::MAX, |_, [to, from]| to.copy_from(&from));
                }
            }
        }
    });
    fault.into_result()
}

/// Copies a row, and asks for a line of a later row and of its destination with each line that it copies.
///
/// # Safety
/// The destination and the source hold so many bytes, and are disjoint.
unsafe fn copy_and_prefetch(simd: Simd, row: [usize; 2], bytes: usize, later: [usize; 2]) {
    let ([to, from], [later_to, later_from]) = (row.map(|at| at as *mut u8), later);
    simd.vectorize(
        #[inline(always)]
        move || {
            let whole = bytes / 64 * 64;
            // SAFETY: the lines and the rest make up the row.
            unsafe {
                for offset in (0..whole).step_by(64) {
                    prefetch_for_now(later_from.wrapping_add(offset) as *const u8);
                    prefetch_for_writing(later_to.wrapping_add(offset) as *const u8);
                    from.add(offset).copy_to_nonoverlapping(to.add(offset), 64);
                }
                prefetch_for_now(later_from.wrapping_add(bytes - 1) as *const u8);
                from.add(whole).copy_to_nonoverlapping(to.add(whole), bytes - whole);
            }
        },
    );
}

/// Sorts the positions by their index, so that each row of the table is one task's, and is written once.
fn scatter_rows<T: Real>(cpu: &mut Cpu, op: &ScatterRows) -> Result {
    let (simd, indices) = (cpu.simd, Indices::new(cpu.simd, &op.indices, op.table.shape()[0]));
    let count = op.indices.count();
    let pairs = cpu.tables.table::<[usize; 2]>(count)?;
    for (position, pair) in pairs.iter_mut().enumerate() {
        *pair = [indices.get(position, "scatter_add_rows: index")?, position];
    }
    pairs.sort_unstable();
    if op.rows.count() == 0 {
        return Ok(());
    }

    let pairs = &*pairs;
    let [rows, table] = [&op.rows, &op.table].map(|view| {
        if op.table.rank() == 1 { Rows::singles(simd, view) } else { Rows::last(simd, view) }
    });
    let (lines, pieces) = (rows.count() / count, rows.len().div_ceil(COLUMNS));
    let split = Split::new(&cpu.team, count, op.rows.count() / count + 64 * lines * pieces);
    cpu.team.run(split.tasks, &|task, _| {
        let (range, stage) = (split.range(task), Stage::<T>::new());
        let starts = range.filter(|&start| start == 0 || pairs[start - 1][0] != pairs[start][0]);
        for group in starts.filter_map(|start| pairs[start..].chunk_by(|a, b| a[0] == b[0]).next())
        {
            for (line, columns) in (0..lines)
                .flat_map(|line| steps(rows.len(), COLUMNS).map(move |columns| (line, columns)))
            {
                let sums = sum_down::<T>(group.len(), &|member, sums| {
                    let (row, sums) = (
                        rows.row(group[member][1] * lines + line).slice(columns.clone()),
                        &sums[..columns.len()],
                    );
                    combine(simd, BinaryOp::Add, sums, row.read(stage.span()), sums);
                });
                let out = table.row(group[0][0] * lines + line).slice(columns);
                store_gradient(simd, op.mode, &sums[..out.len()], &out, stage.span());
            }
        }
    });
    Ok(())
}

fn encoder<T: Real>(cpu: &mut Cpu, op: &Encoder) -> Result {
    let (simd, shape) = (cpu.simd, op.tokens.shape());
    let tokens = Indices::new(simd, &op.tokens, op.token_table.shape()[0]);
    let positions = op.positions.zip(op.position_table).map(|(positions, table)| {
        Indices::new(simd, &positions.stretched(shape), table.shape()[0])
    });
    let [out, token_table] = [&op.out, &op.token_table].map(|view| Rows::last(simd, view));
    let position_table = op.position_table.map(|table| Rows::last(simd, &table));
    let encode = |number: usize, [first, second]: [Span<T>; 2]| {
        let token = tokens.get(number, "encoder: token id")?;
        let position = positions.as_ref().map_or(Ok(number % shape.width()), |positions| {
            positions.get(number, "encoder: position")
        })?;
        if out.len() > 0 {
            let (out, token) = (out.row(number), token_table.row(token));
            let mut results = token.read(first);
            if let Some(table) = &position_table {
                combine(
                    simd,
                    BinaryOp::Add,
                    results,
                    table.row(position).read(second),
                    out.target(first),
                );
                results = out.target(first);
            }
            out.commit(results);
        }
        Ok(())
    };
    let fault = FirstFault::default();
    for_rows::<T, 2>(
        &mut cpu.team,
        &mut cpu.workspace,
        (op.tokens.count(), out.len(), 1),
        &|mut numbers, buffers| {
            if let Some((number, error)) =
                numbers.find_map(|number| Some((number, encode(number, buffers).err()?)))
            {
                fault.raise(number, error);
            }
        },
    )?;
    fault.into_result()
}

/// Integers that should name rows of a table.
pub struct Indices {
    elements: Rows,
    /// The same elements, if they are contiguous i64.
    packed: Option<Strip>,
    dtype: Dtype,
    rows: usize,
}

impl Indices {
    pub fn new(simd: Simd, view: &View, rows: usize) -> Self {
        // SAFETY: a packed view is so many contiguous elements.
        let packed = (view.is_packed() && view.dtype() == Dtype::I64)
            .then(|| unsafe { Strip::new(simd, view.address(), Dtype::I64, 1, view.count()) });
        Self { elements: Rows::singles(simd, view), packed, dtype: view.dtype(), rows }
    }

    /// The integer at this position, which may be out of range.
    #[inline]
    pub fn raw(&self, position: usize) -> i128 {
        match self.packed.as_ref().and_then(Strip::direct::<i64>) {
            Some(all) => all[position].get().into(),
            None => self.convert(position),
        }
    }

    #[inline(never)]
    fn convert(&self, position: usize) -> i128 {
        read_index(&self.elements.row(position), self.dtype)
    }

    #[inline]
    pub fn get(&self, position: usize, what: &str) -> Result<usize> {
        let (index, rows) = (self.raw(position), self.rows);
        ensure!(
            (0..rows as i128).contains(&index),
            Data,
            "{what} {index} is out of range for {rows} rows"
        );
        Ok(index as usize)
    }
}

fn trailing(view: &View, leading: usize) -> Track {
    Track { layout: view.layout().without_first(leading), ..view.into() }
}

#[inline]
pub fn read_index(element: &Strip, dtype: Dtype) -> i128 {
    if dtype == Dtype::U64 { element.get::<u64>().into() } else { element.get::<i64>().into() }
}

/// The fault at the lowest position, so that the message does not depend on the threads.
#[derive(Default)]
pub struct FirstFault(Mutex<Option<(usize, Error)>>);

impl FirstFault {
    pub fn raise(&self, position: usize, error: Error) {
        let mut first = self.0.lock();
        if first.as_ref().is_none_or(|(earlier, _)| position < *earlier) {
            *first = Some((position, error));
        }
    }

    pub fn into_result(self) -> Result {
        self.0.into_inner().map_or(Ok(()), |(_, error)| Err(error))
    }
}
