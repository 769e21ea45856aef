use super::elementwise::{Derivative, UnaryOp};
use super::expect::*;
use super::{Checked, Op, Operand, WriteMode};
use crate::base::{Result, Scalar, ensure, error, named_enum};
use crate::memory::View;

pub trait Kernels {
    fn gemm(&mut self, op: Checked<Gemm>) -> Result;
}

named_enum! {
    /// How f32 operands may be rounded before they are multiplied.
    pub enum MathMode { Exact = "exact", Tf32 = "tf32" }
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

/// `c = epilogue(alpha * a b + beta * c + bias)`; leading axes are a batch and broadcast.
pub struct Gemm {
    pub alpha: f64,
    pub a: View,
    pub b: View,
    pub beta: f64,
    pub bias: Option<View>,
    pub epilogue: Epilogue,
    pub math: MathMode,
    pub c: View,
}

impl Gemm {
    pub fn product(a: View, b: View, mode: WriteMode, c: View) -> Self {
        let beta = if mode == WriteMode::Accumulate { 1.0 } else { 0.0 };
        Self {
            alpha: 1.0,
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
    fn check(&self) -> Result {
        let Self { a, b, c, .. } = self;
        expect_accepted("a", a, "gemm", a.dtype().is_number())?;
        expect_dtype("b", b, a.dtype())?;
        expect_dtype_or_wider("c", c, a)?;
        Scalar::Real(self.alpha).check_fits("alpha", c.dtype())?;
        Scalar::Real(self.beta).check_fits("beta", c.dtype())?;
        expect_rank_at_least("a", a, 2)?;
        expect_rank_at_least("b", b, 2)?;

        let (a, b) = (a.shape(), b.shape());
        let depth = b[b.len() - 2];
        ensure!(
            a.width() == depth,
            Shape,
            "a has shape {a} and b {b}: {} columns meet {depth} rows",
            a.width()
        );
        let batch = a.without_last(2).broadcast(&b.without_last(2));
        let mut shape = batch.ok_or_else(|| {
            error!(Shape, "a has shape {a} and b {b}, whose batches do not broadcast")
        })?;
        shape.push(a[a.len() - 2]);
        shape.push(b.width());
        expect_shape("c", c, &shape)?;

        expect_float("bias", &self.bias)?;
        expect_dtype_or_wider("bias", &self.bias, &self.a)?;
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
        Gemm { bias: self.bias, epilogue, ..product }
    }
}

impl Op for Linear {
    fn check(&self) -> Result {
        check_linear(&self.x, &self.weight, "out", &self.out)?;
        expect_per_feature("bias", &self.bias, &self.weight)?;
        expect_like("preactivation", &self.preactivation, &self.out)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("x", &self.x),
            Operand::input("weight", &self.weight),
            Operand::input("bias", &self.bias),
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
        check_linear(&self.x, &self.weight, "dy", &self.dy)?;
        self.derivative.check(&self.dy)?;
        expect_like("dx", &self.dx, &self.x)?;
        expect_dtype_or_wider("dweight", &self.dweight, &self.weight)?;
        expect_shape("dweight", &self.dweight, self.weight.shape())?;
        expect_per_feature("dbias", &self.dbias, &self.weight)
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

fn check_linear(x: &View, weight: &View, out_name: &str, out: &View) -> Result {
    expect_float("x", x)?;
    expect_rank_at_least("x", x, 1)?;
    expect_dtype("weight", weight, x.dtype())?;
    let (shape, inputs) = (weight.shape(), x.shape().width());
    ensure!(
        shape.len() == 2 && shape[1] == inputs,
        Shape,
        "weight has shape {shape}, expected [outputs, {inputs}] for x of shape {}",
        x.shape()
    );
    expect_dtype(out_name, out, x.dtype())?;
    expect_shape(out_name, out, &x.shape().with_last(shape[0]))
}

fn expect_per_feature(name: &str, view: &Option<View>, weight: &View) -> Result {
    expect_dtype_or_wider(name, view, weight)?;
    expect_shape(name, view, &[weight.shape()[0]].into())
}
