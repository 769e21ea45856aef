use super::expect::*;
use super::{Checked, Op, Operand, WriteMode};
use crate::base::{Result, ensure};
use crate::memory::View;

pub trait Kernels {
    fn layer_norm(&mut self, op: Checked<LayerNorm>) -> Result;
    fn layer_norm_backward(&mut self, op: Checked<LayerNormBackward>) -> Result;
}

/// Layer norm, or without `centred` RMS norm, whose mean counts as 0.
#[derive(Clone, Copy)]
pub struct LayerNorm {
    pub centred: bool,
    pub x: View,
    pub residual: Option<Residual>,
    pub weight: Option<View>,
    pub bias: Option<View>,
    pub eps: f64,
    pub out: View,
    pub mean: Option<View>,
    pub rstd: Option<View>,
}

/// `sum = x + addend`, rounded to its dtype, is then what is normalized.
#[derive(Clone, Copy)]
pub struct Residual {
    pub addend: View,
    pub sum: View,
}

impl LayerNorm {
    pub fn addend(&self) -> Option<&View> {
        self.residual.as_ref().map(|residual| &residual.addend)
    }

    pub fn sum(&self) -> Option<&View> {
        self.residual.as_ref().map(|residual| &residual.sum)
    }
}

impl Op for LayerNorm {
    fn check(&self) -> Result {
        check_rows(&self.x)?;
        check_eps(self.eps)?;
        expect_like("residual", self.addend(), &self.x)?;
        expect_like("sum", self.sum(), &self.x)?;
        expect_per_column("weight", &self.weight, &self.x)?;
        expect_per_column("bias", &self.bias, &self.x)?;
        expect_like("out", &self.out, &self.x)?;
        expect_per_row("mean", &self.mean, &self.x)?;
        expect_per_row("rstd", &self.rstd, &self.x)?;
        let has_statistics = self.x.shape().width() > 0 || self.mean.or(self.rstd).is_none();
        ensure!(has_statistics, Shape, "x has shape {}: empty rows have no mean", self.x.shape());
        Ok(())
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("x", &self.x),
            Operand::input("weight", &self.weight),
            Operand::input("bias", &self.bias),
            Operand::input("residual", self.addend()),
            Operand::output("sum", self.sum()).may_equal(&["x", "residual"]),
            Operand::output("out", &self.out).may_equal(&["x", "residual"]),
            Operand::output("mean", &self.mean),
            Operand::output("rstd", &self.rstd),
        ]
    }
}

pub struct LayerNormBackward {
    pub x: View,
    pub weight: Option<View>,
    /// Absent for RMS norm.
    pub mean: Option<View>,
    pub rstd: View,
    pub dy: View,
    /// Is added to `dx`: the gradient that reaches `x` past the norm.
    pub bypass: Option<View>,
    pub mode: WriteMode,
    pub dx: Option<View>,
    pub dweight: Option<View>,
    pub dbias: Option<View>,
}

impl Op for LayerNormBackward {
    fn check(&self) -> Result {
        check_rows(&self.x)?;
        expect_per_column("weight", &self.weight, &self.x)?;
        expect_per_row("mean", &self.mean, &self.x)?;
        expect_per_row("rstd", &self.rstd, &self.x)?;
        expect_like("dy", &self.dy, &self.x)?;
        expect_like("bypass", &self.bypass, &self.x)?;
        expect_like("dx", &self.dx, &self.x)?;
        expect_per_column("dweight", &self.dweight, &self.x)?;
        expect_per_column("dbias", &self.dbias, &self.x)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("x", &self.x),
            Operand::input("weight", &self.weight),
            Operand::input("mean", &self.mean),
            Operand::input("rstd", &self.rstd),
            Operand::input("dy", &self.dy),
            Operand::input("bypass", &self.bypass),
            Operand::output("dx", &self.dx).may_equal(&["x", "dy"]),
            Operand::output("dweight", &self.dweight),
            Operand::output("dbias", &self.dbias),
        ]
    }
}

pub fn check_eps(eps: f64) -> Result {
    ensure!(
        eps >= 0.0 && eps.is_finite(),
        Argument,
        "eps is {eps}, expected a finite value of at least 0"
    );
    Ok(())
}

fn check_rows(x: &View) -> Result {
    expect_float("x", x)?;
    expect_rank_at_least("x", x, 1)
}

fn expect_per_column(name: &str, view: &Option<View>, x: &View) -> Result {
    expect_dtype_or_wider(name, view, x)?;
    expect_shape(name, view, &[x.shape().width()].into())
}
