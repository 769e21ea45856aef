//! Products through the vendor's library. What that does not fuse follows in one pass, and a half
//! result that the pass must not round again goes through an f32 workspace.

use std::ops::Range;

use super::Gpu;
use super::driver::Gelu;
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
        let gelu = fused_gelu(op);
        if gelu != Gelu::None && self.call_vendor(op, gelu)? {
            return Ok(());
        }
        let may_round_sums = op.c.dtype() == op.c.dtype().computed() || op.math == MathMode::Half;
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
            self.multiply_through_workspace(&slice_rows(op, first..rows.min(first + step)))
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

fn slice_rows(op: &Gemm, rows: Range<usize>) -> Gemm {
    let slice = |view: View| {
        let axis = view.rank() - 2;
        view.swapped(0, axis).slice(rows.clone()).swapped(0, axis)
    };
    let epilogue = match op.epilogue {
        Epilogue::None => Epilogue::None,
        Epilogue::Activate { op, preactivation } => {
            Epilogue::Activate { op, preactivation: preactivation.map(slice) }
        }
        Epilogue::Derive(derivative) => {
            Epilogue::Derive(Derivative { saved: slice(derivative.saved), ..derivative })
        }
    };
    Gemm { a: slice(op.a), c: slice(op.c), epilogue, ..*op }
}
