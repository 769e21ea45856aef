use super::Emitter;
use crate::base::{Result, Scalar};
use crate::graph::action::Convolving;
use crate::memory::View;
use crate::ops::conv::{Conv, ConvBackward};
use crate::ops::elementwise::{Binary, BinaryOp, BinaryScalar, Cast, Unary, UnaryOp};

impl Emitter<'_> {
    pub(super) fn conv(&mut self, convolving: &Convolving, out: View) -> Result {
        let Convolving { window, groups, has_bias, norm, has_residual, activation } = *convolving;
        let (inputs, mut scale) = (self.inputs, None);
        let mut bias = has_bias.then(|| inputs[2]);
        if let Some(eps) = norm {
            let [_, factor, shift, spare] = self.required_outputs();
            self.fold_norm(
                eps,
                bias,
                &inputs[2 + usize::from(has_bias)..],
                [factor, shift, spare],
            )?;
            (scale, bias) = (Some(factor), Some(shift));
        }
        let residual = inputs.last().copied().filter(|_| has_residual);
        self.push(Conv {
            x: inputs[0],
            weight: inputs[1],
            window,
            groups,
            scale,
            bias,
            residual,
            activation,
            math: self.bindings.math,
            out,
        })
    }

    /// A factor and a shift for each channel. Folding them in each run, and not into the weight,
    /// costs next to nothing and keeps no copy that could go stale.
    pub(super) fn fold_norm(
        &mut self,
        eps: f64,
        conv_bias: Option<View>,
        vectors: &[View],
        [factor, shift, spare]: [View; 3],
    ) -> Result {
        let combine = |emitter: &mut Self, op: BinaryOp, out: View, mut b: View| {
            if b.dtype() != out.dtype() {
                emitter.push(Cast { src: std::mem::replace(&mut b, spare), dst: spare })?;
            }
            emitter.push(Binary { op, a: out, b, out })
        };
        let [weight, bias, mean, variance] = [0, 1, 2, 3].map(|index| vectors[index]);
        self.push(Cast { src: variance, dst: shift })?;
        self.push(BinaryScalar { op: BinaryOp::Add, a: shift, b: Scalar::Real(eps), out: shift })?;
        self.push(Unary { op: UnaryOp::Sqrt, x: shift, out: shift })?;
        self.push(Cast { src: weight, dst: factor })?;
        combine(self, BinaryOp::Div, factor, shift)?;

        self.push(Cast { src: mean, dst: shift })?;
        self.push(Unary { op: UnaryOp::Neg, x: shift, out: shift })?;
        conv_bias.map_or(Ok(()), |conv_bias| combine(self, BinaryOp::Add, shift, conv_bias))?;
        combine(self, BinaryOp::Mul, shift, factor)?;
        combine(self, BinaryOp::Add, shift, bias)
    }

    pub(super) fn conv_backward(
        &mut self,
        convolving: &Convolving,
        [dx, dweight, dbias]: [Option<View>; 3],
    ) -> Result {
        let (Convolving { window, groups, .. }, [dy, x, weight]) =
            (*convolving, [0, 1, 2].map(|index| self.inputs[index]));
        self.push(ConvBackward {
            x,
            weight,
            window,
            groups,
            dy,
            mode: self.mode,
            math: self.bindings.math,
            dx,
            dweight,
            dbias,
        })
    }
}
