use std::cell::Cell;
use std::ops::Range;

use super::block::Block;
use super::columns::{COLUMNS, LEAF_ROWS};
use super::element::with_real;
use super::elementwise::{combine, store_gradient, write_gradient};
use super::matrix::Matrix;
use super::pairwise::Folds;
use super::rows::Rows;
use super::simd::{Part, Real, Simd, Span, Vector, dispatch, each_part, sum_of};
use super::strip::{Stage, Strip};
use super::{Cpu, for_rows};
use crate::base::Result;
use crate::memory::View;
use crate::ops::Checked;
use crate::ops::elementwise::BinaryOp;
use crate::ops::norm::*;

impl Kernels for Cpu {
    fn layer_norm(&mut self, op: Checked<LayerNorm>) -> Result {
        if op.x.count() == 0 {
            return Ok(());
        }
        with_real!(op.x.dtype(), T => layer_norm::<T>(self, &op))
    }

    fn layer_norm_backward(&mut self, op: Checked<LayerNormBackward>) -> Result {
        with_real!(op.x.dtype(), T => backward::<T>(self, &op))
    }
}

#[derive(Clone, Copy)]
struct Statistics {
    mean: f64,
    rstd: f64,
}

impl Statistics {
    #[inline(always)]
    fn normalize<V: Vector>(&self, x: V) -> V {
        (x - V::of(self.mean)) * V::of(self.rstd)
    }
}

fn layer_norm<T: Real>(cpu: &mut Cpu, op: &LayerNorm) -> Result {
    let simd = cpu.simd;
    let [x, out] = [&op.x, &op.out].map(|view| Rows::last(simd, view));
    let [mean, rstd] = [op.mean, op.rstd].map(|view| view.map(|view| Rows::singles(simd, &view)));
    let [weight, bias] =
        [op.weight, op.bias].map(|view| view.map(|view| Strip::whole(simd, &view)));
    let residual = op
        .residual
        .map(|Residual { addend, sum }| [addend, sum].map(|view| Rows::last(simd, &view)));
    for_rows::<T, 4>(
        &mut cpu.team,
        &mut cpu.workspace,
        (x.count(), x.len(), 2),
        &|rows, buffers| {
            let weight = weight.as_ref().map(|weight| weight.read(buffers[1]));
            let bias = bias.as_ref().map(|bias| bias.read(buffers[2]));
            for row in rows {
                let (mut x, out) = (x.row(row), out.row(row));
                if let Some([addend, sum]) = &residual {
                    let (addend, sum) = (addend.row(row), sum.row(row));
                    let results = sum.target(buffers[0]);
                    combine(
                        simd,
                        BinaryOp::Add,
                        x.read(buffers[0]),
                        addend.read(buffers[3]),
                        results,
                    );
                    sum.commit(results);
                    x = sum;
                }
                let (x, results) = (x.read(buffers[0]), out.target(buffers[0]));
                let statistics = dispatch!(simd, normalize_row::<T>(op, x, weight, bias, results));
                out.commit(results);
                mean.iter().for_each(|mean| mean.row(row).set(statistics.mean));
                rstd.iter().for_each(|rstd| rstd.row(row).set(statistics.rstd));
            }
        },
    )
}

#[inline(always)]
fn normalize_row<V: Vector>(
    op: &LayerNorm,
    x: Span<V::Lane>,
    weight: Option<Span<V::Lane>>,
    bias: Option<Span<V::Lane>>,
    out: Span<V::Lane>,
) -> Statistics {
    let len = x.len();
    let mean = sum_of(
        if op.centred { len } else { 0 },
        #[inline(always)]
        |part| part.load::<V>(x),
    ) / len as f64;
    let squares = sum_of(
        len,
        #[inline(always)]
        |part| {
            let deviation = part.load::<V>(x) - V::of(mean);
            deviation * deviation
        },
    );
    let statistics = Statistics { mean, rstd: 1.0 / (squares / len as f64 + op.eps).sqrt() };
    let out = &out[..len];
    each_part::<V>(
        len,
        #[inline(always)]
        |part| {
            let normalized = statistics.normalize(part.load::<V>(x));
            part.store(
                out,
                normalized.mul_add(load_or(part, weight, 1.0), load_or(part, bias, 0.0)),
            );
        },
    );
    statistics
}

#[inline(always)]
fn load_or<V: Vector>(part: Part, span: Option<Span<V::Lane>>, absent: f64) -> V {
    match span {
        Some(span) => part.load(span),
        None => V::of(absent),
    }
}

/// The operands that both halves of the backward pass read.
struct Saved {
    x: Rows,
    dy: Rows,
    mean: Option<Rows>,
    rstd: Rows,
}

impl Saved {
    fn new(cpu: &Cpu, op: &LayerNormBackward) -> Self {
        let [x, dy] = [&op.x, &op.dy].map(|view| Rows::last(cpu.simd, view));
        let singles = |view: &View| Rows::singles(cpu.simd, view);
        let (mean, rstd) = (op.mean.as_ref().map(singles), singles(&op.rstd));
        Self { x, dy, mean, rstd }
    }

    fn statistics(&self, row: usize) -> Statistics {
        let mean = self.mean.as_ref().map_or(0.0, |mean| mean.row(row).get());
        Statistics { mean, rstd: self.rstd.row(row).get() }
    }

    /// A [`Leaf`] of some rows.
    fn sum_leaf<T: Real>(
        &self,
        simd: Simd,
        cols: Range<usize>,
        rows: Range<usize>,
    ) -> [[T; COLUMNS]; 2] {
        let (first, second, mut sums) = (Stage::new(), Stage::new(), [[T::ZERO; COLUMNS]; 2]);
        let cells = sums.each_mut().map(|sums| Cell::from_mut(&mut sums[..]).as_slice_of_cells());
        for row in rows {
            let pieces =
                |row: usize| [&self.x, &self.dy].map(|rows| rows.row(row).slice(cols.clone()));
            // The pieces are too short for the processor to fetch the next ones by itself.
            pieces((row + 6).min(self.x.count() - 1)).iter().for_each(Strip::prefetch);
            let [x, dy] = pieces(row);
            add_row(
                simd,
                [x.read(first.span()), dy.read(second.span())],
                self.statistics(row),
                cells,
            );
        }
        sums
    }
}

fn backward<T: Real>(cpu: &mut Cpu, op: &LayerNormBackward) -> Result {
    let (saved, has_parameters) = (Saved::new(cpu, op), op.dweight.or(op.dbias).is_some());
    let (simd, rows, width) = (cpu.simd, saved.x.count(), op.x.shape().width());
    let (dx, leaves) = (op.dx.filter(|dx| dx.count() > 0), rows.div_ceil(LEAF_ROWS));
    // With enough leaves for all threads, the pass for `dx` also sums them, which gives the same bits.
    let Some(dx) = dx.filter(|_| has_parameters && leaves >= 4 * cpu.team.threads()) else {
        // This comes first, because `dx` may replace what it reads.
        if has_parameters {
            sum_parameters::<T>(cpu, op, [rows, LEAF_ROWS], &|cols, rows| {
                saved.sum_leaf(simd, cols, rows)
            })?;
        }
        return dx.map_or(Ok(()), |dx| input_gradient::<T>(cpu, op, &dx, None));
    };
    let region = cpu.shared_workspace.slots::<T>(1, 2 * leaves * width)?.get(0).as_ptr() as usize;
    // SAFETY: the shared workspace holds these elements, and nothing below uses it.
    let partials = unsafe { Matrix::new(simd, region, T::DTYPE, [2 * leaves, width], [width, 1]) };
    input_gradient::<T>(cpu, op, &dx, Some(partials))?;
    sum_parameters::<T>(cpu, op, [leaves, 1], &|cols, leaf| {
        let mut sums = [[T::ZERO; COLUMNS]; 2];
        for (which, sums) in sums.iter_mut().enumerate() {
            let out = Cell::from_mut(&mut sums[..cols.len()]).as_slice_of_cells();
            partials.row(2 * leaf.start + which).slice(cols.clone()).load_into(out);
        }
        sums
    })
}

/// `partials` gets two rows for each leaf: its sums for the weight's gradient, and for the bias's.
fn input_gradient<T: Real>(
    cpu: &mut Cpu,
    op: &LayerNormBackward,
    dx: &View,
    partials: Option<Matrix>,
) -> Result {
    let (simd, saved) = (cpu.simd, Saved::new(cpu, op));
    let (dx, weight) = (Rows::last(simd, dx), op.weight.map(|view| Strip::whole(simd, &view)));
    let together = if partials.is_some() { LEAF_ROWS } else { 1 };
    let bypass = op.bypass.map(|view| Rows::last(simd, &view));
    let sizes = (dx.count().div_ceil(together), dx.len(), 3 * together);
    for_rows::<T, 3>(&mut cpu.team, &mut cpu.workspace, sizes, &|own, [first, second, third]| {
        let weight = weight.as_ref().map(|weight| weight.read(third));
        for row in own.start * together..dx.count().min(own.end * together) {
            let (x, dy, statistics) = (saved.x.row(row), saved.dy.row(row), saved.statistics(row));
            write_gradient(simd, op.mode, &dx.row(row), [first, second], |results| {
                let (x, dy) = (x.read(first), dy.read(second));
                if let Some(partials) = &partials {
                    let sums = Block::<T>::of(partials, &[]).from(row / LEAF_ROWS * 2, 0);
                    if row.is_multiple_of(LEAF_ROWS) {
                        sums.clear(2);
                    }
                    add_row(
                        simd,
                        [x, dy],
                        statistics,
                        [sums.row(0, x.len()), sums.row(1, x.len())],
                    );
                }
                dispatch!(
                    simd,
                    row_backward::<T>(op.mean.is_some(), x, weight, statistics, dy, results)
                );
                if let Some(bypass) = &bypass {
                    combine(simd, BinaryOp::Add, bypass.row(row).read(second), results, results);
                }
            });
        }
    })
}

#[inline(always)]
fn row_backward<V: Vector>(
    centred: bool,
    x: Span<V::Lane>,
    weight: Option<Span<V::Lane>>,
    statistics: Statistics,
    dy: Span<V::Lane>,
    dx: Span<V::Lane>,
) {
    #[inline(always)]
    fn weighted<V: Vector>(part: Part, dy: Span<V::Lane>, weight: Option<Span<V::Lane>>) -> V {
        part.load::<V>(dy) * load_or(part, weight, 1.0)
    }
    let len = x.len();
    let shift = sum_of(
        if centred { len } else { 0 },
        #[inline(always)]
        |part| weighted::<V>(part, dy, weight),
    ) / len as f64;
    let tilt = sum_of(
        len,
        #[inline(always)]
        |part| weighted::<V>(part, dy, weight) * statistics.normalize(part.load(x)),
    ) / len as f64;
    each_part::<V>(
        len,
        #[inline(always)]
        |part| {
            let shifted = weighted::<V>(part, dy, weight) - V::of(shift);
            let normalized = statistics.normalize(part.load::<V>(x));
            part.store(dx, normalized.mul_add(V::of(-tilt), shifted) * V::of(statistics.rstd));
        },
    );
}

/// Gives the sums of a leaf for the weight's gradient and for the bias's, in some columns.
type Leaf<'a, T> = &'a (dyn Fn(Range<usize>, Range<usize>) -> [[T; COLUMNS]; 2] + Sync);

/// Sums `len` terms in a tree whose leaves have `leaf_len` terms each, and writes both gradients.
fn sum_parameters<T: Real>(
    cpu: &mut Cpu,
    op: &LayerNormBackward,
    [len, leaf_len]: [usize; 2],
    leaf: Leaf<T>,
) -> Result {
    let (simd, width) = (cpu.simd, op.x.shape().width());
    let columns = |block: usize| block * COLUMNS..width.min((block + 1) * COLUMNS);
    Folds {
        outputs: width.div_ceil(COLUMNS),
        len,
        leaf_len,
        cost: 2 * COLUMNS,
        is_interleaved: true,
        leaf: &|block, terms| leaf(columns(block), terms),
        merge: &|a, b| {
            [0, 1].map(|which| std::array::from_fn(|column| a[which][column] + b[which][column]))
        },
        finish: &|block, sums| {
            for (gradient, sums) in [op.dweight, op.dbias].iter().zip(sums) {
                let Some(gradient) = gradient else { continue };
                let out = Strip::whole(simd, gradient).slice(columns(block));
                store_gradient(
                    simd,
                    op.mode,
                    &sums.map(Cell::new)[..out.len()],
                    &out,
                    Stage::new().span(),
                );
            }
        },
    }
    .run(cpu)
}

#[inline(never)]
fn add_row<T: Real>(simd: Simd, row: [Span<T>; 2], statistics: Statistics, sums: [Span<T>; 2]) {
    #[inline(always)]
    fn with<V: Vector>(
        [x, dy]: [Span<V::Lane>; 2],
        statistics: Statistics,
        [dweight, dbias]: [Span<V::Lane>; 2],
    ) {
        each_part::<V>(
            x.len(),
            #[inline(always)]
            |part| {
                let dy = part.load::<V>(dy);
                part.store(
                    dweight,
                    dy.mul_add(statistics.normalize(part.load(x)), part.load(dweight)),
                );
                part.store(dbias, dy + part.load(dbias));
            },
        );
    }
    dispatch!(simd, with::<T>(row, statistics, sums));
}
