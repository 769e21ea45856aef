//! A convolution of one tap as a plain product, whose rows are the pixels.

use crate::base::Result;
use crate::gpu::Gpu;
use crate::memory::View;
use crate::ops::WriteMode;
use crate::ops::conv::{Conv, ConvBackward};
use crate::ops::elementwise::UnaryOp;
use crate::ops::matmul::{Epilogue, Gemm};
use crate::ops::window::Window;

impl Gpu {
    /// Says whether the product has been taken care of.
    pub(super) fn offer_to_vendor(&mut self, product: Option<Gemm>) -> Result<bool> {
        let product = product.filter(|product| self.vendor_takes_factors(product));
        product.map_or(Ok(false), |product| self.multiply_by_vendor(&product).map(|()| true))
    }
}

pub fn forward(op: &Conv) -> Option<Gemm> {
    let weight = matrix(&op.weight, &op.window, op.groups).filter(|_| op.scale.is_none())?;
    let mode = match op.residual {
        None => WriteMode::Overwrite,
        Some(residual) if is_same(&residual, &op.out) => WriteMode::Accumulate,
        Some(_) => return None,
    };
    let epilogue = match op.activation {
        UnaryOp::Identity => Epilogue::None,
        op => Epilogue::Activate { op, preactivation: None },
    };
    let product = Gemm::product(rows(&op.x)?, weight.transposed(), mode, rows(&op.out)?);
    Some(Gemm { bias: op.bias, epilogue, math: op.math, ..product })
}

pub fn input_gradient(op: &ConvBackward, dx: &View) -> Option<Gemm> {
    let weight = matrix(&op.weight, &op.window, op.groups)?;
    Some(Gemm { math: op.math, ..Gemm::product(rows(&op.dy)?, weight, op.mode, rows(dx)?) })
}

pub fn weight_gradient(op: &ConvBackward, dweight: &View) -> Option<Gemm> {
    let dweight = matrix(dweight, &op.window, op.groups)?;
    let product = Gemm::product(rows(&op.dy)?.transposed(), rows(&op.x)?, op.mode, dweight);
    Some(Gemm { math: op.math, ..product })
}

fn is_same(first: &View, second: &View) -> bool {
    first.address() == second.address() && first.layout() == second.layout()
}

/// (outputs, channels), if the convolution is pointwise.
fn matrix(weight: &View, window: &Window, groups: usize) -> Option<View> {
    let is_pointwise = groups == 1
        && window.iter().all(|slide| (slide.kernel, slide.stride, slide.padding) == (1, 1, 0));
    is_pointwise.then(|| weight.swapped(0, 2).swapped(1, 3).at(0).at(0))
}

/// (pixels, channels), if the strides allow it.
fn rows(images: &View) -> Option<View> {
    images.swapped(1, 2).swapped(2, 3).as_rows()
}
