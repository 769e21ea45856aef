use parking_lot::Mutex;

use super::columns::{COLUMNS, sum_down};
use super::element::with_real;
use super::elementwise::{combine, store_gradient};
use super::matrix::steps;
use super::rows::Rows;
use super::simd::{Real, Simd, Span, prefetch_bytes};
use super::strip::{Stage, Strip};
use super::walk::{Track, Walk};
use super::{Cpu, Split, for_rows};
use crate::base::{Dtype, Error, Result, ensure};
use crate::memory::View;
use crate::ops::Checked;
use crate::ops::elementwise::BinaryOp;
use crate::ops::index::*;

impl Kernels for Cpu {
    fn gather_rows(&mut self, op: Checked<GatherRows>) -> Result {
        let (simd, dtype) = (self.simd, op.table.dtype());
        let (leading, indices) =
            (op.indices.rank(), Indices::new(simd, &op.indices, op.table.shape()[0]));
        let starts = Walk::ordered(
            simd,
            [Track {
                layout: op.out.layout().without_last(op.out.rank() - leading),
                ..(&op.out).into()
            }],
        );
        let row = Walk::unordered(simd, [trailing(&op.out, leading), trailing(&op.table, 1)]);
        let pitch = op.table.strides()[0].wrapping_mul(dtype.size());

        // Rows are picked at random, so the processor cannot foresee the next ones.
        let fetched_bytes = (row.count() * dtype.size()).min(4096);
        let ahead = (2048 / fetched_bytes.max(128)).max(1);
        let fetch = |position: usize| {
            let index = read_index(&indices.elements.row(position), indices.dtype) as usize;
            prefetch_bytes(
                op.table.address().wrapping_add(index.wrapping_mul(pitch)),
                fetched_bytes,
            );
        };
        let fault = FirstFault::default();
        self.for_ranges(op.indices.count(), row.count() + 32, &|positions| {
            let (end, mut row) = (positions.end, row.clone());
            positions.clone().take(ahead).for_each(fetch);
            for position in positions {
                let index = match indices.get(position, "gather_rows: index") {
                    Ok(index) => index,
                    Err(error) => return fault.raise(position, error),
                };
                if position + ahead < end {
                    fetch(position + ahead);
                }
                if row.count() > 0 {
                    // SAFETY: both addresses start a row, which has the layout that the walk was made for.
                    unsafe {
                        row.move_to([
                            starts.addresses(position)[0],
                            op.table.address() + index * pitch,
                        ])
                    };
                    row.for_each(0..row.count(), usize::MAX, |_, [dst, src]| dst.copy_from(&src));
                }
            }
        });
        fault.into_result()
    }

    fn scatter_rows(&mut self, op: Checked<ScatterRows>) -> Result {
        with_real!(op.rows.dtype(), T => scatter_rows::<T>(self, &op))
    }

    fn encoder(&mut self, op: Checked<Encoder>) -> Result {
        with_real!(op.out.dtype(), T => encoder::<T>(self, &op))
    }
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
    dtype: Dtype,
    rows: usize,
}

impl Indices {
    pub fn new(simd: Simd, view: &View, rows: usize) -> Self {
        Self { elements: Rows::singles(simd, view), dtype: view.dtype(), rows }
    }

    #[inline]
    pub fn get(&self, position: usize, what: &str) -> Result<usize> {
        let (index, rows) = (read_index(&self.elements.row(position), self.dtype), self.rows);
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
