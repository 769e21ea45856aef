//! The passes of dense layers and embeddings that have no kernel of their own.

use super::Device;
use super::compose::Composition;
use crate::base::Result;
use crate::memory::View;
use crate::ops::elementwise::{Cast, UnaryBackward, UnaryOp};
use crate::ops::index::EncoderBackward;
use crate::ops::matmul::{Gemm, Linear, LinearBackward};
use crate::ops::reduce::{Reduce, ReduceOp};
use crate::ops::{Checked, Op, WriteMode};

impl Device {
    pub fn linear(&self, op: &Linear) -> Result {
        self.run(Checked::new(op, self.id())?.lower())
    }

    pub fn linear_backward(&self, op: &LinearBackward) -> Result {
        op.check()?;
        self.compose(op.dy.dtype(), op.operands().as_ref(), |own| own.linear_backward(op))
    }

    pub fn encoder_backward(&self, op: &EncoderBackward) -> Result {
        op.check()?;
        self.compose(op.dy.dtype(), op.operands().as_ref(), |own| op.lower(&mut own.ops))
    }
}

impl Composition<'_> {
    fn linear_backward(&mut self, op: &LinearBackward) -> Result {
        let LinearBackward { derivative, dy, mode, .. } = *op;
        let dz = match derivative.op {
            UnaryOp::Identity => self.with_even_rows(dy)?,
            _ => {
                let dx = self.scratch(dy.shape())?;
                self.ops.push(UnaryBackward { derivative, dy, mode: WriteMode::Overwrite, dx })?;
                dx
            }
        };
        let rows = |view: &View| view.as_rows().expect("its rows were made even");
        if let Some(dx) = op.dx {
            let (a, c) = dx.as_rows().map_or((dz, dx), |dx| (rows(&dz), dx));
            self.ops.push(Gemm::product(a, op.weight, mode, c))?;
        }
        if let Some(dweight) = op.dweight {
            let x = self.with_even_rows(op.x)?;
            self.ops.push(Gemm::product(rows(&dz).transposed(), rows(&x), mode, dweight))?;
        }
        op.dbias.map_or(Ok(()), |out| {
            self.ops.push(Reduce { op: ReduceOp::Sum, x: rows(&dz), axis: Some(0), mode, out })
        })
    }

    /// The view itself if it is a matrix of rows, or else a packed copy.
    fn with_even_rows(&mut self, src: View) -> Result<View> {
        if src.as_rows().is_some() {
            return Ok(src);
        }
        let dst = self.scratch(src.shape())?;
        self.ops.push(Cast { src, dst }).map(|()| dst)
    }
}
