//! Softmax along an outer axis, whose lines are taken side by side.

use std::cell::Cell;

use crate::base::Result;
use crate::cpu::columns::{COLUMNS, Columns, Lines, sum_down};
use crate::cpu::element::Element;
use crate::cpu::elementwise::{combine, write_gradient};
use crate::cpu::simd::{Real, Simd, Span, Vector, dispatch, each_part, map_vectors, math};
use crate::cpu::strip::{STAGE, Stage, Strip};
use crate::cpu::team::Team;
use crate::cpu::{Cpu, Split};
use crate::ops::WriteMode;
use crate::ops::elementwise::BinaryOp;

/// The rows of a chunk of long lines.
const CHUNK_ROWS: usize = 256;
/// The most elements of a short line, as the channels of a segmentation are.
const SHORT_LINE: usize = 8;

/// Gives the strips of the input and the output in a row of a block.
type Row<'a> = &'a dyn Fn(usize) -> [Strip; 2];

/// Is given the number of a chunk's rows, the rows, and two values for each of its lines.
type VisitChunk<'a, T> = &'a (dyn Fn(usize, Row, [Span<T>; 2]) + Sync);

pub fn softmax<T: Real>(cpu: &mut Cpu, mut columns: Columns<2>) -> Result {
    let (simd, rows) = (cpu.simd, columns.rows());
    if rows >= 4 * CHUNK_ROWS {
        return softmax_in_chunks::<T>(cpu, &columns);
    }
    let is_direct = columns.block(0)(0).iter().all(|strip| strip.direct::<T>().is_some());
    let is_short = rows <= SHORT_LINE && is_direct;
    if is_short {
        columns.widen(STAGE);
    }
    let columns = columns.shared_among(cpu.team.threads());
    cpu.for_ranges(columns.blocks(), 8 * rows * columns.width(), &|blocks| {
        for row in blocks.map(|block| columns.block(block)) {
            if is_short {
                let strips: [_; SHORT_LINE] = std::array::from_fn(|index| row(index.min(rows - 1)));
                let spans =
                    strips.each_ref().map(|both| both.each_ref().map(|own| own.read::<T>(&[])));
                dispatch!(simd, softmax_short::<T>(&spans[..rows]));
            } else {
                softmax_columns::<T>(simd, rows, &row);
            }
        }
    });
    Ok(())
}

/// Each vector of lines is finished before the next one. Each row is its input and its output.
#[inline(always)]
fn softmax_short<V: Vector>(rows: &[[Span<V::Lane>; 2]]) {
    each_part::<V::Wide>(
        rows[0][0].len(),
        #[inline(always)]
        |part| {
            let [zero, masked] = [V::Wide::of(0.0), V::Wide::splat(V::Lane::LOWEST)];
            let mut largest = masked;
            for [x, _] in rows {
                largest = largest.floored(part.load(x));
            }
            let (largest, mut sum) = (V::Wide::select(largest.equal(masked), zero, largest), zero);
            for [x, out] in rows {
                let term = math::exp_of_negative(part.load::<V::Wide>(x) - largest);
                part.store(out, term);
                sum = sum + term;
            }
            let factor = V::Wide::select(sum.equal(zero), zero, V::Wide::of(1.0) / sum);
            for [_, out] in rows {
                part.store(out, part.load::<V::Wide>(out) * factor);
            }
        },
    );
}

/// [`super::Exponentials`] for each line: the largest values, and the sums. With `keeps`, the second operand
/// gets the terms.
pub fn exponentials_down<T: Real>(simd: Simd, rows: usize, row: Row, keeps: bool) -> [Lines<T>; 2] {
    let (stage, tops) = (Stage::<T>::new(), [const { Cell::new(T::LOWEST) }; COLUMNS]);
    let largest = &tops[..row(0)[0].len()];
    (0..rows).for_each(|index| {
        combine(simd, BinaryOp::Max, largest, row(index)[0].read(stage.span()), largest)
    });
    map_lines(simd, largest, |top| if top == T::LOWEST { T::ZERO } else { top });
    let sums = sum_down(rows, &|index, sums| {
        let [x, out] = row(index);
        let terms = if keeps { out.target(stage.span()) } else { stage.span() };
        add_terms(simd, x.read(stage.span()), largest, [terms, sums]);
    });
    [tops, sums]
}

/// Writes `e^(x - largest)` to the terms, and adds it to the sums.
#[inline(never)]
fn add_terms<T: Real>(simd: Simd, x: Span<T>, largest: Span<T>, outputs: [Span<T>; 2]) {
    #[inline(always)]
    fn with<V: Vector>(x: Span<V::Lane>, largest: Span<V::Lane>, outputs: [Span<V::Lane>; 2]) {
        let [largest, terms, sums] = [largest, outputs[0], outputs[1]].map(|span| &span[..x.len()]);
        each_part::<V::Wide>(
            x.len(),
            #[inline(always)]
            |part| {
                let term = math::exp_of_negative(part.load::<V::Wide>(x) - part.load(largest));
                part.store(terms, term);
                part.store(sums, term + part.load(sums));
            },
        );
    }
    dispatch!(simd, with::<T>(x, largest, outputs));
}

#[inline(always)]
fn map_lines<T: Real>(simd: Simd, values: Span<T>, function: impl Fn(T) -> T) {
    simd.vectorize(
        #[inline(always)]
        move || values.iter().for_each(|value| value.set(function(value.get()))),
    );
}

fn softmax_columns<T: Real>(simd: Simd, rows: usize, row: Row) {
    let first = row(0)[1];
    let lines = exponentials_down::<T>(simd, rows, row, first.direct::<T>().is_some());
    let [largest, factors] = lines.each_ref().map(|own| &own[..first.len()]);
    map_lines(simd, factors, |sum| if sum == T::ZERO { T::ZERO } else { T::ONE / sum });
    scale_down(simd, rows, row, [largest, factors]);
}

/// Long lines are cut into chunks of rows, which stay in cache, and which different threads can write
/// without sharing cache lines. Each chunk has its own largest values, and a factor makes up for that.
fn softmax_in_chunks<T: Real>(cpu: &mut Cpu, columns: &Columns<2>) -> Result {
    let (simd, chunks) = (cpu.simd, columns.rows().div_ceil(CHUNK_ROWS));
    let slots = cpu.workspace.slots::<T>(columns.blocks() * chunks, 2 * COLUMNS)?;
    let lines_of = |task: usize| slots.get(task).split_at(COLUMNS);
    let split = Split::new(&cpu.team, columns.blocks() * chunks, 4 * CHUNK_ROWS * columns.width());
    let for_chunks = |team: &mut Team, visit: VisitChunk<T>| {
        team.run(split.tasks, &|share, _| {
            for task in split.range(share) {
                let (row, first) = (columns.block(task / chunks), task % chunks * CHUNK_ROWS);
                let lines = <[_; 2]>::from(lines_of(task)).map(|own| &own[..row(0)[0].len()]);
                visit(CHUNK_ROWS.min(columns.rows() - first), &|index| row(first + index), lines);
            }
        });
    };
    for_chunks(&mut cpu.team, &|rows, row, lines| {
        let found = exponentials_down::<T>(simd, rows, row, row(0)[1].direct::<T>().is_some());
        for (slots, found) in lines.into_iter().zip(&found) {
            slots.iter().zip(found).for_each(|(slot, value)| slot.set(value.get()));
        }
    });
    cpu.team.run(columns.blocks(), &|block, _| {
        for line in 0..columns.block(block)(0)[0].len() {
            let all = (block * chunks..(block + 1) * chunks)
                .map(lines_of)
                .map(|(tops, sums)| (tops[line].get().to_f64(), &sums[line]));
            // A chunk that is all masked has the sum 0, and no largest value.
            let is_masked = |sum: &Cell<T>| sum.get() == T::ZERO;
            let parts = all.clone().filter(|(_, sum)| !is_masked(sum));
            let largest = parts.clone().fold(f64::NEG_INFINITY, |most, (top, _)| most.max(top));
            let total: f64 =
                parts.map(|(top, sum)| (top - largest).exp() * sum.get().to_f64()).sum();
            let masked = if total.is_nan() { total } else { 0.0 };
            for (top, sum) in all {
                let factor = if is_masked(sum) { masked } else { (top - largest).exp() / total };
                sum.set(T::from_f64(factor));
            }
        }
    });
    for_chunks(&mut cpu.team, &|rows, row, lines| scale_down(simd, rows, row, lines));
    Ok(())
}

/// Multiplies the exponentials by a factor for each line. Where the output has not kept them, they are
/// computed again.
fn scale_down<T: Real>(simd: Simd, rows: usize, row: Row, [largest, factors]: [Span<T>; 2]) {
    let ([stage, unused], keeps) =
        ([Stage::<T>::new(), Stage::new()], row(0)[1].direct::<T>().is_some());
    unused.span()[..factors.len()].iter().for_each(|slot| slot.set(T::ZERO));
    for [x, out] in (0..rows).map(row) {
        let results = out.target(stage.span());
        if !keeps {
            add_terms(simd, x.read(stage.span()), largest, [results, unused.span()]);
        }
        combine(simd, BinaryOp::Mul, results, factors, results);
        out.commit(results);
    }
}

pub fn backward_columns<T: Real>(
    simd: Simd,
    mode: WriteMode,
    rows: usize,
    row: &dyn Fn(usize) -> [Strip; 3],
) {
    #[inline(always)]
    fn add_products<V: Vector>(y: Span<V::Lane>, dy: Span<V::Lane>, sums: Span<V::Lane>) {
        map_vectors(
            [y, dy, sums],
            sums,
            #[inline(always)]
            |[y, dy, sum]: [V; 3]| y.mul_add(dy, sum),
        );
    }
    #[inline(always)]
    fn centre<V: Vector>(
        y: Span<V::Lane>,
        dy: Span<V::Lane>,
        expected: Span<V::Lane>,
        dx: Span<V::Lane>,
    ) {
        map_vectors(
            [y, dy, expected],
            dx,
            #[inline(always)]
            |[y, dy, expected]: [V; 3]| y * (dy - expected),
        );
    }

    let stages = [Stage::<T>::new(), Stage::new()];
    let [first, second] = stages.each_ref().map(Stage::span);
    let expected = sum_down(rows, &|index, sums| {
        let [y, dy, _] = row(index);
        let (y, dy) = (y.read(first), dy.read(second));
        dispatch!(simd, add_products::<T>(y, dy, &sums[..y.len()]));
    });
    for [y, dy, dx] in (0..rows).map(row) {
        write_gradient(simd, mode, &dx, [first, second], |results| {
            let (y, dy) = (y.read(first), dy.read(second));
            dispatch!(simd, centre::<T>(y, dy, &expected[..y.len()], results));
        });
    }
}
