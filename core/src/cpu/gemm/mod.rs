//! Matrix products. The path and the blocks of the depth never follow from the number of threads, and
//! every element of a block takes the same steps, so sharing out rows and columns changes no bit.

pub mod amx;
mod blocked;
mod choice;
mod epilogue;
mod factors;
mod first_band;
mod gathered;
mod grid;
mod left;
mod lookahead;
mod multiplier;
mod narrow;
mod pack;
mod panels;
mod row;
mod skinny;
mod tile;
mod tiny;
mod winograd;
mod worker;

use self::choice::{Path, SKINNY_DEPTH, choose};
pub use self::factors::{Factors, PairStep, PlainStep, Step, as_f32};
pub use self::gathered::{Finishing, Gathered, Target};
pub use self::lookahead::Upcoming;
pub use self::multiplier::{Multiplier, Panels};
pub use self::panels::{PackedPanels, Right};
pub use self::tile::{MAX_BAND_ROWS, Multiply};
use super::Cpu;
use super::conv::dense_weight_gradient;
use super::element::{with_element, with_real};
use super::matrix::Matrix;
use super::simd::Simd;
use super::strip::Strip;
use super::walk::{Track, Walk};
use crate::base::Result;
use crate::memory::View;
use crate::ops::Checked;
use crate::ops::matmul::*;

impl Kernels for Cpu {
    fn gemm(&mut self, op: Checked<Gemm>) -> Result {
        self.multiply(&op)
    }
}

impl Cpu {
    /// The operands must be as a checked op's are.
    pub(super) fn multiply(&mut self, op: &Gemm) -> Result {
        if op.c.count() == 0 {
            return Ok(());
        }
        // Setting up a batch, and the stack of the other paths, would take as long as a tiny product.
        if op.c.rank() == 2 && op.c.shape().contains(&1) {
            let (product, _) = Product::first(self.simd, op);
            if tiny::suits(&product.a, &product.b) {
                tiny::multiply(&product);
                return Ok(());
            }
        }
        if self.simd.has_bf16() && dense_weight_gradient(self, op)? {
            return Ok(());
        }
        self.multiply_batch(op)
    }

    #[inline(never)]
    fn multiply_batch(&mut self, op: &Gemm) -> Result {
        let (simd, batch) = (self.simd, Batch::new(self.simd, op));
        let (Product { a, b, .. }, dtype) = (&batch.first, op.a.dtype());
        let tiling = || with_element!(dtype, T => T::tiling(simd));
        let mut path = choose([a, b], op.math, batch.starts.is_none(), tiling);
        if path == Path::Winograd && (batch.swapped || !winograd::takes(&batch.first)) {
            path = choose([a, b], MathMode::Exact, true, tiling);
        }
        match path {
            Path::Skinny => with_real!(dtype, T => skinny::multiply::<T>(self, &batch)),
            Path::Amx(form) => amx::multiply_batch(self, &batch, form),
            Path::Winograd => winograd::multiply(self, &batch.first),
            Path::Blocked { is_transposed, depth } => {
                with_element!(dtype, T => blocked::multiply::<T>(self, &batch, is_transposed, depth))
            }
        }
    }
}

/// One product of a batch.
#[derive(Clone, Copy)]
struct Product<'a> {
    op: &'a Gemm,
    /// With the scales.
    alpha: f64,
    a: Matrix,
    b: Matrix,
    bias: Option<Strip>,
    c: Matrix,
    /// The epilogue's operand, or `c` again if it has none.
    companion: Matrix,
}

struct Batch<'a> {
    first: Product<'a>,
    /// `None` for a single product.
    starts: Option<Walk<4>>,
    /// Whether this computes `c' = b' a'`, which writes a column-major `c` along its columns.
    swapped: bool,
}

fn views(op: &Gemm) -> [&View; 4] {
    [&op.a, &op.b, &op.c, op.companion().unwrap_or(&op.c)]
}

impl<'a> Product<'a> {
    /// And whether it is swapped, as a batch says.
    #[inline(always)]
    fn first(simd: Simd, op: &'a Gemm) -> (Self, bool) {
        let (mut a, mut b) = (Matrix::of_inlined(simd, &op.a), Matrix::of_inlined(simd, &op.b));
        let c = Matrix::of_inlined(simd, &op.c);
        let companion = op.companion().map_or(c, |view| Matrix::of(simd, view));
        if op.depth() == 0 {
            (a, b) = (a.block(0..a.rows, 0..0), b.block(0..0, 0..b.cols));
        }
        // A single column is quicker as a row, unless `a` would have to be packed for that.
        let is_column = c.cols == 1 && (a.runs_down() || a.rows > 1 && a.cols >= SKINNY_DEPTH);
        let runs_down = is_column || c.cols != 1 && c.runs_down();
        let bias = op.bias.map(|bias| Strip::whole(simd, &bias));
        let scales = op.scales.iter().flatten().map(|scale| Strip::whole(simd, scale).get::<f64>());
        let alpha = if a.cols == 0 { 1.0 } else { op.alpha * scales.product::<f64>() };
        let swapped = runs_down && bias.is_none();
        let first = match swapped {
            true => Product {
                op,
                alpha,
                bias,
                a: b.transposed(),
                b: a.transposed(),
                c: c.transposed(),
                companion: companion.transposed(),
            },
            false => Product { op, alpha, a, b, bias, c, companion },
        };
        (first, swapped)
    }
}

impl<'a> Batch<'a> {
    #[inline(always)]
    fn new(simd: Simd, op: &'a Gemm) -> Self {
        let track = |view: &View| Track {
            layout: view.layout().without_last(2).stretched(&op.c.shape().without_last(2)),
            ..view.into()
        };
        let (first, swapped) = Product::first(simd, op);
        let starts = (op.c.rank() > 2).then(|| Walk::ordered(simd, views(op).map(track)));
        Self { first, starts, swapped }
    }

    fn count(&self) -> usize {
        self.starts.as_ref().map_or(1, Walk::count)
    }

    fn product(&self, index: usize) -> Product<'a> {
        let Some(mut starts) = self.starts.as_ref().map(|walk| walk.addresses(index)) else {
            return self.first;
        };
        if self.swapped {
            starts.swap(0, 1);
        }
        let Product { a, b, c, companion, .. } = self.first;
        // SAFETY: each address starts a matrix of the operand whose layout it is given.
        let [a, b, c, companion] = unsafe {
            [a.moved(starts[0]), b.moved(starts[1]), c.moved(starts[2]), companion.moved(starts[3])]
        };
        Product { a, b, c, companion, ..self.first }
    }
}
