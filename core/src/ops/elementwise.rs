use super::expect::*;
use super::{Checked, Op, Operand, WriteMode};
use crate::base::{Dtype, Result, Scalar, ensure, error, named_enum};
use crate::memory::View;

pub trait Kernels {
    fn cast(&mut self, op: Checked<Cast>) -> Result;
    fn fill(&mut self, op: Checked<Fill>) -> Result;
    fn unary(&mut self, op: Checked<Unary>) -> Result;
    fn unary_backward(&mut self, op: Checked<UnaryBackward>) -> Result;
    fn binary(&mut self, op: Checked<Binary>) -> Result;
    fn binary_scalar(&mut self, op: Checked<BinaryScalar>) -> Result;
    fn compare(&mut self, op: Checked<Compare>) -> Result;
    fn choose(&mut self, op: Checked<Where>) -> Result;
    fn axpy(&mut self, op: Checked<Axpy>) -> Result;
}

named_enum! {
    pub enum UnaryOp {
        Identity = "identity",
        Neg = "neg",
        Abs = "abs",
        Square = "square",
        Sqrt = "sqrt",
        Exp = "exp",
        Ln = "ln",
        Relu = "relu",
        Sigmoid = "sigmoid",
        Tanh = "tanh",
        Silu = "silu",
        Softplus = "softplus",
        Gelu = "gelu",
        GeluTanh = "gelu_tanh",
        Erf = "erf",
        LeakyRelu = "leaky_relu",
        Elu = "elu",
        HardSigmoid = "hard_sigmoid",
        HardSwish = "hard_swish",
        Sin = "sin",
        Cos = "cos",
    }
}

impl UnaryOp {
    /// The slope of [`Self::LeakyRelu`] below 0.
    pub const LEAK: f64 = 0.01;

    pub fn accepts(self, dtype: Dtype) -> bool {
        match self {
            Self::Identity => true,
            Self::Neg | Self::Abs | Self::Square | Self::Relu => dtype.is_number(),
            _ => dtype.is_float(),
        }
    }

    pub fn has_constant_derivative(self) -> bool {
        matches!(self, Self::Identity | Self::Neg)
    }

    pub fn derives_from_output(self) -> bool {
        self.has_constant_derivative()
            || matches!(self, Self::Sqrt | Self::Exp | Self::Relu | Self::Sigmoid | Self::Tanh)
    }
}

named_enum! {
    pub enum BinaryOp { Add = "add", Sub = "sub", Mul = "mul", Div = "div", Min = "min", Max = "max", Pow = "pow" }
}

impl BinaryOp {
    pub fn accepts(self, dtype: Dtype) -> bool {
        match self {
            Self::Add | Self::Sub | Self::Mul | Self::Div => dtype.is_number(),
            Self::Min | Self::Max => dtype.is_ordered(),
            Self::Pow => dtype.is_float(),
        }
    }
}

named_enum! {
    pub enum CompareOp { Eq = "eq", Ne = "ne", Lt = "lt", Le = "le", Gt = "gt", Ge = "ge" }
}

/// A copy between any strides and dtypes.
pub struct Cast {
    pub src: View,
    pub dst: View,
}

impl Op for Cast {
    fn check(&self) -> Result {
        expect_shape("dst", &self.dst, self.src.shape())
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [Operand::input("src", &self.src), Operand::output("dst", &self.dst).may_equal(&["src"])]
    }
}

pub struct Fill {
    pub value: Scalar,
    pub out: View,
}

impl Fill {
    /// The type in which the value travels. On the way to a short float it keeps its own, so that it
    /// is rounded only once.
    pub fn carrier(&self) -> Dtype {
        match self.value {
            _ if self.out.dtype().size() != 2 && self.out.dtype() != Dtype::F8E4m3 => {
                self.out.dtype()
            }
            Scalar::Real(_) => Dtype::F64,
            Scalar::Integer(..0) => Dtype::I64,
            Scalar::Integer(_) => Dtype::U64,
        }
    }

    pub fn zeros(out: View) -> Self {
        Self { value: Scalar::Integer(0), out }
    }
}

impl Op for Fill {
    fn check(&self) -> Result {
        self.value.check_fits("value", self.out.dtype())
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [Operand::output("out", &self.out)]
    }
}

pub struct Unary {
    pub op: UnaryOp,
    pub x: View,
    pub out: View,
}

impl Op for Unary {
    fn variant(&self) -> Option<&'static str> {
        Some(crate::base::Named::name(self.op))
    }

    fn check(&self) -> Result {
        expect_accepted("x", &self.x, self.op, self.op.accepts(self.x.dtype()))?;
        expect_like("out", &self.out, &self.x)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [Operand::input("x", &self.x), Operand::output("out", &self.out).may_equal(&["x"])]
    }
}

/// A unary op's derivative, and the value of the forward pass from which to compute it.
#[derive(Clone, Copy)]
pub struct Derivative {
    pub op: UnaryOp,
    pub saved: View,
    pub from_output: bool,
}

impl Derivative {
    /// Prefers the input, which is the more accurate where the op saturates.
    pub fn choose(
        op: UnaryOp,
        input: Option<View>,
        output: Option<View>,
        dy: &View,
    ) -> Result<Self> {
        let saved = input.or(output).or(op.has_constant_derivative().then_some(*dy));
        let saved = saved.ok_or_else(|| {
            error!(Argument, "the derivative of {op} needs its input or output, but both are NULL")
        })?;
        Ok(Self { op, saved, from_output: input.is_none() })
    }

    pub(super) fn check(&self, gradient: &View) -> Result {
        let op = self.op;
        ensure!(
            !self.from_output || op.derives_from_output(),
            Argument,
            "the derivative of {op} needs its input, which is NULL; the output does not suffice"
        );
        expect_float("dy", gradient)?;
        expect_like(self.name(), &self.saved, gradient)
    }

    pub(super) fn name(&self) -> &'static str {
        if self.from_output { "the saved output" } else { "the saved input" }
    }
}

pub struct UnaryBackward {
    pub derivative: Derivative,
    pub dy: View,
    pub mode: WriteMode,
    pub dx: View,
}

impl Op for UnaryBackward {
    fn check(&self) -> Result {
        self.derivative.check(&self.dy)?;
        expect_like("dx", &self.dx, &self.dy)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("dy", &self.dy),
            Operand::input(self.derivative.name(), &self.derivative.saved),
            Operand::output("dx", &self.dx).may_equal(&[
                "dy",
                "the saved input",
                "the saved output",
            ]),
        ]
    }
}

pub struct Binary {
    pub op: BinaryOp,
    pub a: View,
    pub b: View,
    pub out: View,
}

impl Op for Binary {
    fn variant(&self) -> Option<&'static str> {
        Some(crate::base::Named::name(self.op))
    }

    #[inline]
    fn check(&self) -> Result {
        expect_accepted("a", &self.a, self.op, self.op.accepts(self.a.dtype()))?;
        expect_dtype("out", &self.out, self.a.dtype())?;
        check_broadcast(&self.a, &self.b, &self.out)
    }

    #[inline]
    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        two_to_one(&self.a, &self.b, &self.out)
    }
}

pub struct BinaryScalar {
    pub op: BinaryOp,
    pub a: View,
    pub b: Scalar,
    pub out: View,
}

impl Op for BinaryScalar {
    fn variant(&self) -> Option<&'static str> {
        Some(crate::base::Named::name(self.op))
    }

    fn check(&self) -> Result {
        let dtype = self.a.dtype();
        expect_accepted("a", &self.a, self.op, self.op.accepts(dtype))?;
        self.b.check_fits("the scalar", dtype)?;
        let by_zero = self.op == BinaryOp::Div && dtype.is_integer() && self.b.integer() == 0;
        ensure!(!by_zero, Data, "div: the integer divisor is zero");
        expect_like("out", &self.out, &self.a)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [Operand::input("a", &self.a), Operand::output("out", &self.out).may_equal(&["a"])]
    }
}

pub struct Compare {
    pub op: CompareOp,
    pub a: View,
    pub b: View,
    pub out: View,
}

impl Op for Compare {
    fn check(&self) -> Result {
        expect_accepted("a", &self.a, self.op, self.a.dtype().is_ordered())?;
        expect_dtype("out", &self.out, Dtype::Bool)?;
        check_broadcast(&self.a, &self.b, &self.out)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        two_to_one(&self.a, &self.b, &self.out)
    }
}

/// `out = if condition { a } else { b }`. The three inputs broadcast.
pub struct Where {
    pub condition: View,
    pub a: View,
    pub b: View,
    pub out: View,
}

impl Op for Where {
    fn variant(&self) -> Option<&'static str> {
        Some("where")
    }

    fn check(&self) -> Result {
        let Self { condition, a, b, out } = self;
        expect_dtype("condition", condition, Dtype::Bool)?;
        expect_accepted("a", a, "where", a.dtype().is_ordered())?;
        expect_dtype("b", b, a.dtype())?;
        expect_dtype("out", out, a.dtype())?;
        let [condition, a, b] = [condition, a, b].map(View::shape);
        let shape = a.broadcast(b).and_then(|both| both.broadcast(condition)).ok_or_else(|| {
            error!(
                Shape,
                "condition, a and b have shapes {condition}, {a} and {b}, which do not broadcast"
            )
        })?;
        expect_shape("out", out, &shape)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("condition", &self.condition),
            Operand::input("a", &self.a),
            Operand::input("b", &self.b),
            Operand::output("out", &self.out).may_equal(&["a", "b"]),
        ]
    }
}

/// `y += alpha * factor * x`. The factor is on the device, so a chain of dots and updates needs no
/// synchronization.
pub struct Axpy {
    pub alpha: f64,
    pub factor: Option<View>,
    pub x: View,
    pub y: View,
}

impl Op for Axpy {
    fn check(&self) -> Result {
        expect_accepted("x", &self.x, "axpy", self.x.dtype().is_number())?;
        Scalar::Real(self.alpha).check_fits("alpha", self.y.dtype())?;
        expect_single("factor", &self.factor)?;
        expect_dtype("factor", &self.factor, Dtype::F64)?;
        expect_float("y", self.factor.and(Some(&self.y)))?;
        expect_dtype_or_wider("y", &self.y, &self.x)?;
        expect_shape("y", &self.y, self.x.shape())
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("factor", &self.factor),
            Operand::input("x", &self.x),
            Operand::output("y", &self.y).may_equal(&["x"]),
        ]
    }
}

#[inline]
fn check_broadcast(a: &View, b: &View, out: &View) -> Result {
    expect_dtype("b", b, a.dtype())?;
    let (a, b) = (a.shape(), b.shape());
    if a == b {
        return expect_shape("out", out, a);
    }
    let shape = a.broadcast(b);
    let shape = shape.ok_or_else(|| {
        error!(Shape, "a has shape {a} and b has shape {b}, which do not broadcast")
    })?;
    expect_shape("out", out, &shape)
}

#[inline]
fn two_to_one<'a>(a: &'a View, b: &'a View, out: &'a View) -> [Operand<'a>; 3] {
    [
        Operand::input("a", a),
        Operand::input("b", b),
        Operand::output("out", out).may_equal(&["a", "b"]),
    ]
}
