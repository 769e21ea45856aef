use super::elementwise::{Derivative, UnaryOp};
use super::expect::*;
use super::{Checked, Op, Operand, WriteMode};
use crate::base::{Dtype, Result, Scalar, ensure, error, named_enum};
use crate::memory::View;

pub trait Kernels {
    fn gemm(&mut self, op: Checked<Gemm>) -> Result;
}

/// The accuracy that a product or a convolution may give up for speed.
#[derive(Clone, Copy, PartialEq)]
pub enum MathMode {
    Exact,
    /// As accurate as `Exact`, except that factors and products of f32 below 1e-33 may lose their last
    /// digits, as on AMX. If the right factor is dense and its rows are alike in size, the errors may also be
    /// relative to the norms of a row and a column, as in Winograd's inner product. Each mode below allows
    /// all that too. In this mode alone, the terms of a long run of zeros may be left out, even if their other
    /// factor is not finite.
    Explanation,
    /// For the layers of a model: a convolution's rounding errors may be relative to the largest input
    /// nearby, as those of Winograd's larger tiles are. The modes below allow that too.
    Layer,
    /// Factors of f32 may be rounded to tf32.
    Tf32,
    /// For the layers of a model that computes in a half type: the sums of half factors may be rounded
    /// to that type before the rest is applied, and GELU may be only as accurate as that type.
    Half,
}

impl MathMode {
    pub fn allows_large_tiles(self) -> bool {
        !matches!(self, Self::Exact | Self::Explanation)
    }
}

named_enum! {
    /// The modes that a caller may choose.
    pub enum ChosenMath { Exact = "exact", Tf32 = "tf32" }
}

impl From<ChosenMath> for MathMode {
    fn from(chosen: ChosenMath) -> Self {
        if chosen == ChosenMath::Tf32 { Self::Tf32 } else { Self::Exact }
    }
}

/// What happens to the product while it is still in cache.
#[derive(Clone, Copy)]
pub enum Epilogue {
    None,
    Activate {
        op: UnaryOp,
        preactivation: Option<View>,
    },
    /// Multiplies by an activation's derivative, as a backward pass does next.
    Derive(Derivative),
}

/// `c = epilogue(alpha * scales * a b + beta * c + bias)`; leading axes are a batch and broadcast.
/// `b` may be f8e4m3, and then `a` too.
pub struct Gemm {
    pub alpha: f64,
    /// Of `a` and of `b` where they are f8e4m3: one f32 each.
    pub scales: [Option<View>; 2],
    pub a: View,
    pub b: View,
    pub beta: f64,
    pub bias: Option<View>,
    pub epilogue: Epilogue,
    pub math: MathMode,
    pub c: View,
}

impl Gemm {
    /// The terms of each sum. As in BLAS, the factors are not read when alpha is 0, so their NaNs do
    /// not spread; and where there are no terms, alpha and the scales are not applied.
    #[inline]
    pub fn depth(&self) -> usize {
        if self.alpha == 0.0 { 0 } else { self.a.shape().width() }
    }

    pub fn product(a: View, b: View, mode: WriteMode, c: View) -> Self {
        let beta = if mode == WriteMode::Accumulate { 1.0 } else { 0.0 };
        Self {
            alpha: 1.0,
            scales: [None; 2],
            a,
            b,
            beta,
            bias: None,
            epilogue: Epilogue::None,
            math: MathMode::Exact,
            c,
        }
    }

    /// The operand of the epilogue that has the shape of `c`.
    pub fn companion(&self) -> Option<&View> {
        match &self.epilogue {
            Epilogue::None => None,
            Epilogue::Activate { preactivation, .. } => preactivation.as_ref(),
            Epilogue::Derive(derivative) => Some(&derivative.saved),
        }
    }
}

impl Op for Gemm {
    fn flops(&self) -> f64 {
        2.0 * self.c.count() as f64 * self.a.shape().width() as f64
    }

    fn check(&self) -> Result {
        let Self { a, b, c, .. } = self;
        check_scales([("the scale of a", a), ("the scale of b", b)], &self.scales)?;
        if !is_scaled_product(a, b, "c", c)? {
            expect_accepted("a", a, "gemm", a.dtype().is_number())?;
            expect_dtype("b", b, a.dtype())?;
        }
        let plain = if a.dtype() == Dtype::F8E4m3 { c } else { a };
        expect_dtype_or_wider("c", c, plain)?;
        Scalar::Real(self.alpha).check_fits("alpha", c.dtype())?;
        Scalar::Real(self.beta).check_fits("beta", c.dtype())?;
        expect_rank_at_least("a", a, 2)?;
        expect_rank_at_least("b", b, 2)?;

        let (a, b) = (a.shape(), b.shape());
        let depth = b[b.len() - 2];
        ensure!(
            a.width() == depth,
            Shape,
            "a has shape {a} and b has shape {b}: the inner sizes {} and {depth} differ",
            a.width()
        );
        let batch = a.without_last(2).broadcast(&b.without_last(2));
        let mut shape = batch.ok_or_else(|| {
            error!(Shape, "a has shape {a} and b has shape {b}, whose batch axes do not broadcast")
        })?;
        shape.push(a[a.len() - 2]);
        shape.push(b.width());
        expect_shape("c", c, &shape)?;

        expect_float("bias", &self.bias)?;
        expect_dtype_or_wider("bias", &self.bias, plain)?;
        expect_shape("bias", &self.bias, &[b.width()].into())?;
        match &self.epilogue {
            Epilogue::None => Ok(()),
            Epilogue::Activate { preactivation, .. } => {
                expect_float("c", c)?;
                expect_like("preactivation", preactivation, c)
            }
            Epilogue::Derive(derivative) => derivative.check(c),
        }
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        let companion = match self.epilogue {
            Epilogue::Derive(_) => Operand::input("the saved activation", self.companion()),
            _ => Operand::output("preactivation", self.companion()),
        };
        [
            Operand::input("a", &self.a),
            Operand::input("b", &self.b),
            Operand::input("the scale of a", &self.scales[0]),
            Operand::input("the scale of b", &self.scales[1]),
            Operand::input("bias", &self.bias),
            companion,
            Operand::output("c", &self.c),
        ]
    }
}

/// `out = activation(x weight' + bias)`, which lowers to one [`Gemm`].
pub struct Linear {
    pub x: View,
    pub weight: View,
    pub bias: Option<View>,
    /// Of `x` and of `weight`.
    pub scales: [Option<View>; 2],
    pub activation: UnaryOp,
    pub out: View,
    pub preactivation: Option<View>,
}

impl Linear {
    /// Leading axes become rows where the strides allow it, and a batch where they do not.
    pub fn lower(&self) -> Gemm {
        let rows = || {
            let preactivation =
                self.preactivation.map_or(Some(None), |view| view.as_rows().map(Some))?;
            Some((self.x.as_rows()?, self.out.as_rows()?, preactivation))
        };
        let (x, out, preactivation) = rows().unwrap_or((self.x, self.out, self.preactivation));
        let epilogue = match (self.activation, preactivation) {
            (UnaryOp::Identity, None) => Epilogue::None,
            (op, preactivation) => Epilogue::Activate { op, preactivation },
        };
        let product = Gemm::product(x, self.weight.transposed(), WriteMode::Overwrite, out);
        Gemm { bias: self.bias, scales: self.scales, epilogue, ..product }
    }
}

impl Op for Linear {
    fn check(&self) -> Result {
        let Self { x, weight, out, .. } = self;
        check_scales([("x_scale", x), ("weight_scale", weight)], &self.scales)?;
        if !is_scaled_product(x, weight, "out", out)? {
            expect_float("x", x)?;
            expect_dtype("weight", weight, x.dtype())?;
        }
        if x.dtype() != Dtype::F8E4m3 {
            expect_dtype("out", out, x.dtype())?;
        }
        check_linear_shapes(x, weight, "out", out)?;
        expect_per_feature("bias", &self.bias, out)?;
        expect_like("preactivation", &self.preactivation, &self.out)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("x", &self.x),
            Operand::input("weight", &self.weight),
            Operand::input("bias", &self.bias),
            Operand::input("x_scale", &self.scales[0]),
            Operand::input("weight_scale", &self.scales[1]),
            Operand::output("out", &self.out),
            Operand::output("preactivation", &self.preactivation),
        ]
    }
}

/// The gradients of [`Linear`]; the device composes it of primitives.
pub struct LinearBackward {
    pub x: View,
    pub weight: View,
    pub derivative: Derivative,
    pub dy: View,
    pub mode: WriteMode,
    pub dx: Option<View>,
    pub dweight: Option<View>,
    pub dbias: Option<View>,
}

impl Op for LinearBackward {
    fn check(&self) -> Result {
        expect_float("x", &self.x)?;
        expect_dtype("weight", &self.weight, self.x.dtype())?;
        expect_dtype("dy", &self.dy, self.x.dtype())?;
        check_linear_shapes(&self.x, &self.weight, "dy", &self.dy)?;
        self.derivative.check(&self.dy)?;
        expect_like("dx", &self.dx, &self.x)?;
        expect_dtype_or_wider("dweight", &self.dweight, &self.weight)?;
        expect_shape("dweight", &self.dweight, self.weight.shape())?;
        expect_per_feature("dbias", &self.dbias, &self.dy)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("x", &self.x),
            Operand::input("weight", &self.weight),
            Operand::input("dy", &self.dy),
            Operand::input(self.derivative.name(), &self.derivative.saved),
            Operand::output("dx", &self.dx),
            Operand::output("dweight", &self.dweight),
            Operand::output("dbias", &self.dbias),
        ]
    }
}

/// Whether the right factor is f8e4m3 beside a left one that allows it.
fn is_scaled_product(left: &View, right: &View, name: &str, result: &View) -> Result<bool> {
    let is_scaled = right.dtype() == Dtype::F8E4m3 && left.dtype().computed() == Dtype::F32;
    let dtype = result.dtype();
    ensure!(
        !is_scaled || dtype.is_float() && dtype != Dtype::F64,
        Dtype,
        "{name} has dtype {dtype}, expected f32, f16 or bf16"
    );
    Ok(is_scaled)
}

fn check_scales(factors: [(&str, &View); 2], scales: &[Option<View>; 2]) -> Result {
    for ((name, factor), scale) in factors.into_iter().zip(scales) {
        let dtype = factor.dtype();
        ensure!(
            scale.is_none() || dtype == Dtype::F8E4m3,
            Argument,
            "{name} is given for an operand of dtype {dtype}, but only f8e4m3 takes a scale"
        );
        expect_dtype(name, scale, Dtype::F32)?;
        expect_single(name, scale)?;
    }
    Ok(())
}

pub fn check_linear_shapes(x: &View, weight: &View, out_name: &str, out: &View) -> Result {
    expect_rank_at_least("x", x, 1)?;
    let (shape, inputs) = (weight.shape(), x.shape().width());
    ensure!(
        shape.len() == 2 && shape[1] == inputs,
        Shape,
        "weight has shape {shape}, expected [outputs, {inputs}] for x of shape {}",
        x.shape()
    );
    expect_shape(out_name, out, &x.shape().with_last(shape[0]))
}

fn expect_per_feature(name: &str, view: &Option<View>, out: &View) -> Result {
    expect_dtype_or_wider(name, view, out)?;
    expect_shape(name, view, &[out.shape().width()].into())
}
