//! Products through the vendor's library. What that does not fuse follows in one pass, and a half
//! result that the pass must not round again goes through an f32 workspace.

use std::ops::Range;

use super::Gpu;
use super::driver::{FAST_ALIGNMENT, Gelu};
use super::matmul::last_two;
use super::vendor_call::{leading_dimension, padded_rows};
use crate::base::{Dtype, Result};
use crate::memory::View;
use crate::ops::WriteMode;
use crate::ops::elementwise::{Derivative, UnaryOp};
use crate::ops::matmul::*;

/// A larger result passes through the workspace in slices, each a multiple of `SLICE_ROWS`.
const STAGED_ELEMENTS: usize = 64 << 20;
const SLICE_ROWS: usize = 128;
/// From this many multiply-adds on, a second launch costs less than a slower kernel would.
const WORTH_A_SPLIT: usize = 1 << 28;
/// The axes of a matrix, counted from the last.
const ROWS: usize = 2;
const COLUMNS: usize = 1;

impl Gpu {
    pub(super) fn vendor_takes_factors(&self, op: &Gemm) -> bool {
        let dtype = op.a.dtype();
        let is_matrix = |view: &View| {
            view.dtype() == dtype
                && leading_dimension(view).or(leading_dimension(&view.transposed())).is_some()
        };
        self.queue.libraries.blas.is_some()
            && (dtype.is_float()
                || dtype == Dtype::F8E4m3 && self.programs.target.is_nvidia_from((8, 9)))
            && is_matrix(&op.a)
            && is_matrix(&op.b)
            && op.a.shape().width() > 0
            && op.alpha != 0.0
    }

    pub(super) fn multiply_by_vendor(&mut self, op: &Gemm) -> Result {
        if let Some(parts) = without_ragged_end(op) {
            return parts.iter().try_for_each(|part| self.multiply_by_vendor(part));
        }
        let gelu = fused_gelu(op);
        if gelu != Gelu::None && self.call_vendor(op, gelu)? {
            return Ok(());
        }
        let may_round_sums = may_round_sums(op);
        let rest = Gemm { alpha: 1.0, beta: 0.0, scales: [None; 2], ..*op };
        if (may_round_sums || commutes_with_rounding(&op.epilogue))
            && self.call_vendor(op, Gelu::None)?
        {
            return match op.epilogue {
                Epilogue::None => Ok(()),
                _ => self.finish_product(&Gemm { bias: None, ..rest }, &op.c),
            };
        }
        let unbiased = Gemm { bias: None, ..*op };
        if may_round_sums && op.bias.is_some() && self.call_vendor(&unbiased, Gelu::None)? {
            return self.finish_product(&rest, &op.c);
        }
        if op.a.dtype() == op.a.dtype().computed() {
            return self.multiply_by_own_kernel(op);
        }
        let (rows, _) = last_two(op.c.shape());
        let step = (STAGED_ELEMENTS / (op.c.count() / rows) / SLICE_ROWS).max(1) * SLICE_ROWS;
        (0..rows).step_by(step).try_for_each(|first| {
            self.multiply_through_workspace(&slice_result(op, ROWS, first..rows.min(first + step)))
        })
    }

    fn multiply_through_workspace(&mut self, op: &Gemm) -> Result {
        let layout = padded_rows(op.c.layout(), Dtype::F32);
        let sums =
            self.temporary(Dtype::F32, [layout.span().unwrap_or(usize::MAX)])?.laid_out(layout)?;
        let product = Gemm::product(op.a, op.b, WriteMode::Overwrite, sums.view());
        match self.call_vendor(&product, Gelu::None)? {
            true => self.finish_product(op, &sums),
            false => self.multiply_by_own_kernel(op),
        }
    }
}

/// The vendor's GELU uses an approximate tanh, which only serves a half type.
fn fused_gelu(op: &Gemm) -> Gelu {
    if op.math != MathMode::Half || !op.c.dtype().is_half() || op.a.dtype() != op.c.dtype() {
        return Gelu::None;
    }
    match op.epilogue {
        Epilogue::Activate { op: UnaryOp::GeluTanh, preactivation: None } => Gelu::Forward,
        Epilogue::Activate { op: UnaryOp::GeluTanh, .. } => Gelu::KeepingInput,
        Epilogue::Derive(Derivative { op: UnaryOp::GeluTanh, .. }) if op.bias.is_none() => {
            Gelu::Backward
        }
        _ => Gelu::None,
    }
}

/// These only keep a value or make it 0.
fn commutes_with_rounding(epilogue: &Epilogue) -> bool {
    match *epilogue {
        Epilogue::None => true,
        Epilogue::Activate { op, .. } | Epilogue::Derive(Derivative { op, .. }) => {
            matches!(op, UnaryOp::Identity | UnaryOp::Relu)
        }
    }
}

/// The fastest kernels need each operand's contiguous axis to hold a multiple of 16 bytes, which padding
/// its pitch does not achieve. With GPT-2's 50,257 classes, an H100 ran at an eighth of its speed. So a
/// large product is cut into one that has such sizes, and one for the few elements after them.
fn without_ragged_end(op: &Gemm) -> Option<[Gemm; 2]> {
    let ((rows, cols), depth) = (last_two(op.c.shape()), op.depth());
    let uses_tensor_cores = op.a.dtype().is_half() || op.math == MathMode::Tf32;
    if !uses_tensor_cores || op.c.count().saturating_mul(depth) < WORTH_A_SPLIT {
        return None;
    }
    let halves = |size: usize, operands: [(&View, usize); 2]| {
        let whole = size - size % (FAST_ALIGNMENT / op.a.dtype().size());
        let matters = operands.iter().any(|(view, axis)| view.strides()[view.rank() - axis] == 1);
        (matters && (1..size).contains(&whole)).then_some([0..whole, whole..size])
    };
    if let Some(halves) = halves(cols, [(&op.b, COLUMNS), (&op.c, COLUMNS)]) {
        return Some(halves.map(|half| slice_result(op, COLUMNS, half)));
    }
    if let Some(halves) = halves(rows, [(&op.a, ROWS), (&op.c, ROWS)]) {
        return Some(halves.map(|half| slice_result(op, ROWS, half)));
    }
    // The few terms come first, so that only their small sum is rounded twice.
    let halves = halves(depth, [(&op.a, COLUMNS), (&op.b, ROWS)]).filter(|_| may_round_sums(op))?;
    let [most, few] = halves.map(|half| Gemm {
        a: slice(op.a, COLUMNS, half.clone()),
        b: slice(op.b, ROWS, half),
        ..*op
    });
    Some([Gemm { bias: None, epilogue: Epilogue::None, ..few }, Gemm { beta: 1.0, ..most }])
}

fn may_round_sums(op: &Gemm) -> bool {
    op.c.dtype() == op.c.dtype().computed() || op.math == MathMode::Half
}

fn slice(view: View, axis: usize, range: Range<usize>) -> View {
    view.narrowed(view.rank() - axis, range)
}

/// The product that computes some rows or some columns of the result.
fn slice_result(op: &Gemm, axis: usize, range: Range<usize>) -> Gemm {
    let part = |view: View| slice(view, axis, range.clone());
    let epilogue = match op.epilogue {
        Epilogue::None => Epilogue::None,
        Epilogue::Activate { op, preactivation } => {
            Epilogue::Activate { op, preactivation: preactivation.map(part) }
        }
        Epilogue::Derive(derivative) => {
            Epilogue::Derive(Derivative { saved: part(derivative.saved), ..derivative })
        }
    };
    let whole = Gemm { c: part(op.c), epilogue, ..*op };
    match axis {
        ROWS => Gemm { a: part(op.a), ..whole },
        _ => Gemm { b: part(op.b), bias: op.bias.map(part), ..whole },
    }
}
