//! The rules of relevance as single calls. They work on temporaries of f32 or wider.

use super::Device;
use super::compose::Composition;
use crate::base::{Dims, Result, Scalar, ensure, error};
use crate::memory::{Tensor, View};
use crate::ops::conv::conv_shape;
use crate::ops::elementwise::{Cast, Fill};
use crate::ops::expect::*;
use crate::ops::matmul::{Gemm, MathMode, check_linear_shapes};
use crate::ops::norm::check_eps;
use crate::ops::pool::{Pool, PoolBackward, PoolOp, Pooling};
use crate::ops::relevance::*;
use crate::ops::{Operand, WriteMode, bind};

/// A bound of the box rule.
#[derive(Clone)]
pub enum Bound {
    Number(f64),
    /// It broadcasts to the layer's input.
    Tensor(Tensor),
}

impl Bound {
    pub fn shape(&self) -> Dims {
        match self {
            Self::Number(_) => Dims::SCALAR,
            Self::Tensor(tensor) => *tensor.shape(),
        }
    }

    /// Of the lower and the upper one.
    pub fn check(bounds: &[Self; 2]) -> Result {
        for (bound, name) in bounds.iter().zip(["low", "high"]) {
            match bound {
                Self::Number(value) => ensure!(
                    value.is_finite(),
                    Argument,
                    "{name} is {value}, but the box rule needs the bounds of its input"
                ),
                Self::Tensor(tensor) => expect_float(&format!("{name}s"), &**tensor)?,
            }
        }
        if let [Self::Number(low), Self::Number(high)] = bounds {
            ensure!(low <= high, Argument, "low is {low}, expected at most high ({high})");
        }
        Ok(())
    }
}

/// A dense layer or a convolution, with what it was applied to.
pub struct Applied {
    pub map: LinearMap,
    pub x: View,
    pub weight: View,
    pub bias: Option<View>,
}

impl Composition<'_> {
    /// The view, or a copy that has the dtype and is packed.
    fn wide(&mut self, src: View) -> Result<View> {
        if src.dtype() == self.dtype && src.is_packed() {
            return Ok(src);
        }
        let dst = self.scratch(src.shape())?;
        self.ops.push(Cast { src, dst }).map(|()| dst)
    }

    fn bound(&mut self, bound: &Bound) -> Result<View> {
        match *bound {
            Bound::Tensor(ref tensor) => Ok(tensor.view()),
            Bound::Number(value) => {
                let out = self.scratch(&Dims::SCALAR)?;
                self.ops.push(Fill { value: Scalar::Real(value), out }).map(|()| out)
            }
        }
    }
}

impl Device {
    pub fn stabilized_divide(
        &self,
        [relevance, z]: [View; 2],
        eps: f64,
        (gate, gating): (Gate, Option<View>),
        out: View,
    ) -> Result {
        expect_float("z", &z)?;
        expect_like("gating", &gating, &z)?;
        expect_relevance("relevance", &relevance, &z, z.shape())?;
        expect_relevance("out", &out, &z, z.shape())?;
        bind(
            &[Operand::input("z", &z), Operand::output("out", &out).may_equal(&["z"])],
            self.id(),
        )?;
        self.run(Apportion { gate, gating, ..Apportion::of(relevance, out).over(z, eps) })
    }

    pub fn residual_relevance(
        &self,
        [summand, sum, relevance]: [View; 3],
        eps: f64,
        out: View,
    ) -> Result {
        expect_float("summand", &summand)?;
        expect_like("sum", &sum, &summand)?;
        expect_relevance("relevance", &relevance, &sum, sum.shape())?;
        expect_relevance("out", &out, &sum, sum.shape())?;
        let operands = [
            Operand::input("summand", &summand),
            Operand::input("sum", &sum),
            Operand::output("out", &out).may_equal(&["summand", "sum"]),
        ];
        bind(&operands, self.id())?;
        self.run(Apportion::of(relevance, out).over(sum, eps).times(summand))
    }

    pub fn layer_relevance(
        &self,
        Applied { map, x, weight, bias }: Applied,
        (rule, bounds): (Rule, [Bound; 2]),
        relevance: View,
        out: View,
    ) -> Result {
        rule.check()?;
        expect_float("x", &x)?;
        expect_dtype("weight", &weight, x.dtype())?;
        let shape = match map {
            LinearMap::Dense => {
                check_linear_shapes(&x, &weight, "relevance", &relevance)?;
                *relevance.shape()
            }
            LinearMap::Conv { window, groups } => {
                conv_shape(x.shape(), weight.shape(), &window, groups)?
            }
            LinearMap::ConvTransposed { .. } => {
                return Err(error!(
                    Unsupported,
                    "the relevance of a transposed convolution can only be computed in a model"
                ));
            }
        };
        let outputs = Dims::from([weight.shape()[0]]);
        expect_relevance("bias", &bias, &x, &outputs)?;
        expect_relevance("relevance", &relevance, &x, &shape)?;
        expect_relevance("out", &out, &x, x.shape())?;
        let bounds = (rule.kind == RuleKind::ZBox).then_some(&bounds);
        let mut operands = vec![
            Operand::input("x", &x),
            Operand::input("weight", &weight),
            Operand::input("bias", &bias),
            Operand::input("relevance", &relevance),
            Operand::output("out", &out),
        ];
        bounds.map_or(Ok(()), Bound::check)?;
        for (bound, name) in bounds.into_iter().flatten().zip(["lows", "highs"]) {
            if let Bound::Tensor(tensor) = bound {
                expect_broadcast(name, &**tensor, x.shape())?;
                operands.push(Operand::input(name, &**tensor));
            }
        }

        self.compose(x.dtype().computed(), &operands, |own| {
            let (x, weight) = (own.wide(x)?, own.wide(weight)?);
            let bias = bias.map(|bias| own.wide(bias)).transpose()?;
            let output = rule.reads_output().then(|| own.scratch(&shape)).transpose()?;
            if let Some(output) = output {
                map.forward(
                    (&mut own.ops, MathMode::Exact),
                    [x, weight],
                    bias,
                    WriteMode::Overwrite,
                    output,
                )?;
            }
            let is_direct = out.dtype() == own.dtype && out.is_packed();
            let op = LayerRelevance {
                map,
                math: MathMode::Exact,
                rule,
                x,
                is_nonnegative: false,
                weight,
                scale: None,
                bias,
                output,
                bounds: bounds
                    .map(|[low, high]| Ok([own.bound(low)?, own.bound(high)?]))
                    .transpose()?,
                relevance,
                scratch: Scratch {
                    like_input: own.scratch(x.shape())?,
                    like_weight: Scratch::holds_weight(&rule, false)
                        .then(|| own.scratch(weight.shape()))
                        .transpose()?,
                    like_bias: own.scratch(&outputs)?,
                    like_output: own.scratch(&shape)?,
                },
                out: if is_direct { out } else { own.scratch(x.shape())? },
            };
            op.lower(&mut own.ops)?;
            if is_direct { Ok(()) } else { own.ops.push(Cast { src: op.out, dst: out }) }
        })
    }

    /// For `a b`, a product of matrices or of elements. Either output may be absent.
    pub fn bilinear_relevance(
        &self,
        of_matrices: bool,
        [a, b, relevance]: [View; 3],
        eps: f64,
        outs: [Option<View>; 2],
    ) -> Result {
        check_eps(eps)?;
        expect_float("a", &a)?;
        expect_dtype("b", &b, a.dtype())?;
        let mut shape = *a.shape();
        if of_matrices {
            expect_rank_at_least("a", &a, 2)?;
            shape = shape.with_last(b.shape().width());
            expect_shape("b", &b, &shape.with(a.rank() - 2, a.shape().width()))?;
        } else {
            expect_shape("b", &b, &shape)?;
        }
        expect_relevance("relevance", &relevance, &a, &shape)?;
        expect_relevance("out_a", &outs[0], &a, a.shape())?;
        expect_relevance("out_b", &outs[1], &a, b.shape())?;
        let operands = [
            Operand::input("a", &a),
            Operand::input("b", &b),
            Operand::input("relevance", &relevance),
            Operand::output("out_a", &outs[0]),
            Operand::output("out_b", &outs[1]),
        ];

        self.compose(a.dtype().computed(), &operands, |own| {
            let (product, mode) = (own.scratch(&shape)?, WriteMode::Overwrite);
            if !of_matrices {
                own.ops.push(Apportion::of(a, product).times(b))?;
                return outs.into_iter().flatten().try_for_each(|out| {
                    own.ops
                        .push(Apportion::of(relevance, out).over_twice(product, eps).times(product))
                });
            }
            let (a, b) = (own.wide(a)?, own.wide(b)?);
            own.ops.push(Gemm::product(a, b, mode, product))?;
            own.ops.push(Apportion::of(relevance, product).over_twice(product, eps))?;
            let factors = [(a, [product, b.transposed()]), (b, [a.transposed(), product])];
            for ((factor, [left, right]), out) in factors.into_iter().zip(outs) {
                let Some(out) = out else { continue };
                let gradient = own.scratch(factor.shape())?;
                own.ops.push(Gemm::product(left, right, mode, gradient))?;
                own.ops.push(Apportion::of(gradient, out).times(factor))?;
            }
            Ok(())
        })
    }

    pub fn softmax_relevance(
        &self,
        [x, y, relevance]: [View; 3],
        axis: usize,
        out: View,
    ) -> Result {
        expect_float("x", &x)?;
        expect_like("y", &y, &x)?;
        expect_relevance("relevance", &relevance, &x, x.shape())?;
        expect_relevance("out", &out, &x, x.shape())?;
        let operands = [
            Operand::input("x", &x),
            Operand::input("y", &y),
            Operand::input("relevance", &relevance),
            Operand::output("out", &out).may_equal(&["x", "y", "relevance"]),
        ];
        self.compose(x.dtype().computed(), &operands, |own| {
            let sums = own.scratch(&x.shape().with(axis, 1))?;
            SoftmaxRelevance { x, y, relevance, axis, sums, out }.lower(&mut own.ops)
        })
    }

    pub fn pool_relevance(
        &self,
        pooling: Pooling,
        [x, relevance]: [View; 2],
        eps: f64,
        out: View,
    ) -> Result {
        check_eps(eps)?;
        expect_float("x", &x)?;
        let shape = pooling.output_shape(x.shape())?;
        expect_relevance("relevance", &relevance, &x, &shape)?;
        expect_relevance("out", &out, &x, x.shape())?;
        let operands = [
            Operand::input("x", &x),
            Operand::input("relevance", &relevance),
            Operand::output("out", &out),
        ];
        self.compose(x.dtype().computed(), &operands, |own| {
            let (x, dx, mode) = (own.wide(x)?, own.scratch(x.shape())?, WriteMode::Overwrite);
            if pooling.op == PoolOp::Max {
                let dy = own.wide(relevance)?;
                own.ops.push(PoolBackward { pooling, x: Some(x), dy, mode, dx })?;
                return own.ops.push(Cast { src: dx, dst: out });
            }
            let dy = own.scratch(&shape)?;
            own.ops.push(Pool { pooling, x, out: dy })?;
            own.ops.push(Apportion::of(relevance, dy).over(dy, eps))?;
            own.ops.push(PoolBackward { pooling, x: None, dy, mode, dx })?;
            own.ops.push(Apportion::of(dx, out).times(x))
        })
    }
}
