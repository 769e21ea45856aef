//! A convolution is a product of the vendor's where it is one, or else goes to cuDNN if that brings
//! tensor cores. Otherwise it is an implicit product in tiles, or a direct sum if its groups are tiny.

pub mod columns;
pub mod correlate;
mod pointwise;
mod tiles;
mod vendor;
pub mod weight;

use super::Gpu;
use super::driver::cudnn::Computes;
use crate::base::Result;
use crate::ops::conv::*;
use crate::ops::{Checked, elementwise};

impl Kernels for Gpu {
    fn conv(&mut self, op: Checked<Conv>) -> Result {
        if op.out.count() == 0
            || self.offer_to_vendor(pointwise::forward(&op))?
            || self.convolve_by_vendor(&op)?
        {
            return Ok(());
        }
        self.correlate_forward(&op)
    }

    fn conv_backward(&mut self, op: Checked<ConvBackward>) -> Result {
        if let Some(dx) = op.dx.filter(|dx| dx.count() > 0)
            && !self.offer_to_vendor(pointwise::input_gradient(&op, &dx))?
            && !self.differentiate_by_cudnn(&op, Computes::Input, &dx)?
        {
            self.correlate_backward(&op, &dx)?;
        }
        if let Some(relu) = op.relu_backward() {
            elementwise::Kernels::unary_backward(self, Checked::new(&relu, op.x.device())?)?;
        }
        if let Some(dweight) = op.dweight
            && !self.offer_to_vendor(pointwise::weight_gradient(&op, &dweight))?
            && !self.differentiate_by_cudnn(&op, Computes::Weight, &dweight)?
        {
            self.weight_gradient(&op, &dweight)?;
        }
        op.dbias.map_or(Ok(()), |dbias| self.sum_channels(&op.dy, op.mode, &dbias))
    }

    fn im2col(&mut self, op: Checked<Im2Col>) -> Result {
        self.gather_columns(&op)
    }

    fn col2im(&mut self, op: Checked<Col2Im>) -> Result {
        self.gather_images(&op)
    }
}
