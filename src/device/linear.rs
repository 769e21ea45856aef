//! The dense layer's two passes, composed of primitives so that every back end has them.

use super::Device;
use crate::base::Result;
use crate::memory::{Tensor, View};
use crate::ops::elementwise::{Cast, UnaryBackward, UnaryOp};
use crate::ops::matmul::{Gemm, Linear, LinearBackward};
use crate::ops::reduce::{Reduce, ReduceOp};
use crate::ops::{Checked, WriteMode};

impl Device {
    pub fn linear(&self, op: &Linear) -> Result {
        self.run(Checked::new(op, self.id())?.lower())
    }

    pub fn linear_backward(&self, op: &LinearBackward) -> Result {
        Checked::new(op, self.id())?;
        let mut temporaries = Vec::new();
        let dz = match op.derivative.op {
            UnaryOp::Identity => self.with_even_rows(&op.dy, &mut temporaries)?,
            _ => {
                let dx = self.temporary(&op.dy, &mut temporaries)?;
                self.run(UnaryBackward {
                    derivative: op.derivative,
                    dy: op.dy,
                    mode: WriteMode::Overwrite,
                    dx,
                })?;
                dx
            }
        };
        let x = op.dweight.map(|_| self.with_even_rows(&op.x, &mut temporaries)).transpose()?;
        let rows = |view: &View| view.as_rows().expect("its rows were made even");

        if let Some(dx) = op.dx {
            let (a, c) = dx.as_rows().map_or((dz, dx), |dx| (rows(&dz), dx));
            self.run(Gemm::product(a, op.weight, op.mode, c))?;
        }
        if let Some((x, dweight)) = x.zip(op.dweight) {
            self.run(Gemm::product(rows(&dz).transposed(), rows(&x), op.mode, dweight))?;
        }
        op.dbias.map_or(Ok(()), |out| {
            self.run(Reduce { op: ReduceOp::Sum, x: rows(&dz), axis: Some(0), mode: op.mode, out })
        })
    }

    /// The view itself if it is a matrix of rows, or else a packed copy.
    fn with_even_rows(&self, view: &View, temporaries: &mut Vec<Tensor>) -> Result<View> {
        if view.as_rows().is_some() {
            return Ok(*view);
        }
        let dst = self.temporary(view, temporaries)?;
        self.run(Cast { src: *view, dst })?;
        Ok(dst)
    }

    fn temporary(&self, like: &View, temporaries: &mut Vec<Tensor>) -> Result<View> {
        let tensor = self.tensor(like.dtype(), *like.shape())?;
        let view = tensor.view();
        temporaries.push(tensor);
        Ok(view)
    }
}
