use std::sync::Arc;

use super::elementwise::{Cast, Derivative, UnaryBackward, UnaryOp};
use super::expect::*;
use super::matmul::MathMode;
use super::window::{Window, slid_shape};
use super::{Checked, Op, Operand, Sequence, WriteMode};
use crate::base::{Dims, Layout, Result, ensure};
use crate::memory::{PackedForms, View};

pub trait Kernels {
    fn conv(&mut self, op: Checked<Conv>) -> Result;
    fn conv_backward(&mut self, op: Checked<ConvBackward>) -> Result;
    fn im2col(&mut self, op: Checked<Im2Col>) -> Result;
    fn col2im(&mut self, op: Checked<Col2Im>) -> Result;
}

/// Checks the geometry. `weight` is (outputs, channels / groups, kernel height, kernel width).
pub fn conv_shape(x: &Dims, weight: &Dims, window: &Window, groups: usize) -> Result<Dims> {
    ensure!(
        weight.len() == 4 && !weight.contains(&0),
        Shape,
        "weight has shape {weight}, expected [outputs, channels / groups, height, width] with none of them 0"
    );
    let kernel = window.map(|slide| slide.kernel);
    ensure!(
        weight[2..] == kernel,
        Shape,
        "weight has shape {weight}, but the kernel is {kernel:?}"
    );
    let shape = slid_shape("x", x, window, false)?;
    ensure!(
        groups > 0 && weight[0].is_multiple_of(groups),
        Shape,
        "groups is {}, which does not divide the {} outputs",
        groups as isize,
        weight[0]
    );
    ensure!(
        x[1] == weight[1] * groups,
        Shape,
        "x has {} channels, but a weight of shape {weight} with groups {groups} takes {}",
        x[1],
        weight[1] * groups
    );
    Ok(shape.with(1, weight[0]))
}

/// `out = activation(scale * (x correlated with weight) + bias + residual)`, rounded once. Padding is 0.
pub struct Conv {
    pub x: View,
    pub weight: View,
    /// Where forms of the weight may be kept between calls.
    pub forms: Option<Arc<PackedForms>>,
    pub window: Window,
    pub groups: usize,
    /// One for each output channel, as the bias.
    pub scale: Option<View>,
    pub bias: Option<View>,
    pub residual: Option<View>,
    pub activation: UnaryOp,
    pub math: MathMode,
    pub out: View,
}

fn conv_flops(weight: &View, out: &View) -> f64 {
    2.0 * out.count() as f64 * (weight.count() / weight.shape()[0]) as f64
}

impl Op for Conv {
    fn flops(&self) -> f64 {
        conv_flops(&self.weight, &self.out)
    }

    fn check(&self) -> Result {
        let Self { x, weight, out, .. } = self;
        expect_float("x", x)?;
        expect_dtype("weight", weight, x.dtype())?;
        expect_dtype("out", out, x.dtype())?;
        expect_shape(
            "out",
            out,
            &conv_shape(x.shape(), weight.shape(), &self.window, self.groups)?,
        )?;
        expect_per_channel("scale", &self.scale, out)?;
        expect_per_channel("bias", &self.bias, out)?;
        expect_like("residual", &self.residual, out)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("x", &self.x),
            Operand::input("weight", &self.weight),
            Operand::input("scale", &self.scale),
            Operand::input("bias", &self.bias),
            Operand::input("residual", &self.residual),
            Operand::output("out", &self.out).may_equal(&["residual"]),
        ]
    }
}

pub struct ConvBackward {
    pub x: View,
    pub weight: View,
    /// Where forms of the weight may be kept between calls.
    pub forms: Option<Arc<PackedForms>>,
    pub window: Window,
    pub groups: usize,
    pub dy: View,
    pub mode: WriteMode,
    pub math: MathMode,
    pub dx: Option<View>,
    /// Whether `x` is the output of ReLU, through which `dx` goes on after it has been written or added to.
    pub through_relu: bool,
    pub dweight: Option<View>,
    pub dbias: Option<View>,
}

impl ConvBackward {
    /// The op that does [`Self::through_relu`] afterwards, for a kernel that does not.
    pub fn relu_backward(&self) -> Option<UnaryBackward> {
        let derivative = Derivative { op: UnaryOp::Relu, saved: self.x, from_output: true };
        let dx = self.dx.filter(|_| self.through_relu)?;
        Some(UnaryBackward { derivative, dy: dx, mode: WriteMode::Overwrite, dx })
    }
}

impl Op for ConvBackward {
    fn flops(&self) -> f64 {
        conv_flops(&self.weight, &self.dy) * [self.dx, self.dweight].iter().flatten().count() as f64
    }

    fn check(&self) -> Result {
        let Self { x, weight, dy, .. } = self;
        expect_float("x", x)?;
        expect_dtype("weight", weight, x.dtype())?;
        expect_dtype("dy", dy, x.dtype())?;
        expect_shape("dy", dy, &conv_shape(x.shape(), weight.shape(), &self.window, self.groups)?)?;
        expect_like("dx", &self.dx, x)?;
        expect_dtype_or_wider("dweight", &self.dweight, weight)?;
        expect_shape("dweight", &self.dweight, weight.shape())?;
        expect_per_channel("dbias", &self.dbias, dy)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("x", &self.x),
            Operand::input("weight", &self.weight),
            Operand::input("dy", &self.dy),
            Operand::output("dx", &self.dx),
            Operand::output("dweight", &self.dweight),
            Operand::output("dbias", &self.dbias),
        ]
    }
}

/// The transposed convolution: the gradient of a [`Conv`]'s input, and a bias. `weight` is (channels,
/// outputs / groups, kernel height, kernel width).
pub struct ConvTransposed {
    pub x: View,
    pub weight: View,
    /// Where forms of the weight may be kept between calls.
    pub forms: Option<Arc<PackedForms>>,
    pub bias: Option<View>,
    pub window: Window,
    pub groups: usize,
    pub mode: WriteMode,
    pub math: MathMode,
    pub out: View,
}

impl ConvTransposed {
    /// It takes no bias when it accumulates.
    pub fn lower(self, ops: &mut Sequence) -> Result {
        let Self { x, weight, forms, bias, window, groups, mut mode, math, out } = self;
        if let Some(bias) = bias {
            let strides = [0, bias.strides()[0], 0, 0].into();
            ops.push(Cast {
                src: bias.part(0, Layout { shape: *out.shape(), strides }),
                dst: out,
            })?;
            mode = WriteMode::Accumulate;
        }
        // The input's gradient needs only the shape of the input.
        let shaped = weight.part(0, Layout { shape: *out.shape(), strides: Dims::zeros(4) });
        let (dx, dweight, dbias) = (Some(out), None, None);
        ops.push(ConvBackward {
            through_relu: false,
            x: shaped,
            weight,
            forms,
            window,
            groups,
            dy: x,
            mode,
            math,
            dx,
            dweight,
            dbias,
        })
    }
}

/// `columns[n, (c, tap down, tap across), (window down, window across)]` is that tap of `x[n, c]`, or 0.
pub struct Im2Col {
    pub x: View,
    pub window: Window,
    pub columns: View,
}

impl Op for Im2Col {
    fn check(&self) -> Result {
        check_columns(&self.x, &self.window, &self.columns)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [Operand::input("x", &self.x), Operand::output("columns", &self.columns)]
    }
}

/// Adds to each element of `x` those that [`Im2Col`] would copy from it, rounding once.
pub struct Col2Im {
    pub columns: View,
    pub window: Window,
    pub x: View,
}

impl Op for Col2Im {
    fn check(&self) -> Result {
        check_columns(&self.x, &self.window, &self.columns)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [Operand::input("columns", &self.columns), Operand::output("x", &self.x)]
    }
}

fn check_columns(x: &View, window: &Window, columns: &View) -> Result {
    expect_float("x", x)?;
    expect_dtype("columns", columns, x.dtype())?;
    let slid = slid_shape("x", x.shape(), window, false)?;
    let patch = slid[1].saturating_mul(window[0].kernel * window[1].kernel);
    expect_shape("columns", columns, &[slid[0], patch, slid[2] * slid[3]].into())
}
