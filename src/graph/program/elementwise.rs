//! The results of elementwise ops, and the one such op that rules of relevance are made of.

use super::{Program, ValueId, instruction};
use crate::base::{Dims, Dtype, Layout};
use crate::ops::relevance::Apportion;

impl Program {
    /// Row-major, unless an operand of the whole shape lies in another order, as images do.
    pub fn elementwise_layout(&self, operands: &[ValueId]) -> Layout {
        let layouts = operands.iter().map(|&operand| self[operand].layout);
        let shape = layouts.clone().try_fold(Dims::SCALAR, |all, own| all.broadcast(&own.shape));
        let packed = Layout::packed(shape.expect("the operands broadcast"));
        let mut others = layouts.filter(|own| own.shape == packed.shape && *own != packed);
        others.find(Layout::is_dense).unwrap_or(packed)
    }

    /// A new value for the result of an elementwise op.
    pub fn elementwise(&mut self, dtype: Dtype, operands: &[ValueId]) -> ValueId {
        self.dense(dtype, self.elementwise_layout(operands))
    }

    pub fn share(&mut self, share: Share) -> ValueId {
        let Share { x, scale, divisor, eps, at_zero, times } = share;
        let operands: Vec<_> = [Some(x), divisor, times].into_iter().flatten().collect();
        let out = self.elementwise(self[x].dtype, &operands);
        let share = instruction!(reads(x, divisor, times), writes(out), |ops| {
            ops.push(Apportion {
                slopes: [scale; 2],
                divisor,
                eps,
                at_zero,
                times,
                ..Apportion::of(x, out)
            })
        });
        self.push(share.replacing(out, x));
        out
    }
}

/// `scale * x / stabilized(divisor) * times`, of which most rules of relevance are made.
#[derive(Clone, Copy)]
pub struct Share {
    x: ValueId,
    scale: f64,
    divisor: Option<ValueId>,
    eps: f64,
    at_zero: f64,
    times: Option<ValueId>,
}

impl Share {
    pub fn of(x: ValueId) -> Self {
        Self { x, scale: 1.0, divisor: None, eps: 0.0, at_zero: 0.0, times: None }
    }

    pub fn scaled(self, scale: f64) -> Self {
        Self { scale, ..self }
    }

    pub fn over(self, divisor: ValueId, eps: f64) -> Self {
        Self { divisor: Some(divisor), eps, ..self }
    }

    /// Without a stabilizer, and with that quotient where the divisor is 0.
    pub fn over_or(self, divisor: ValueId, at_zero: f64) -> Self {
        Self { at_zero, ..self.over(divisor, 0.0) }
    }

    pub fn times(self, times: ValueId) -> Self {
        Self { times: Some(times), ..self }
    }
}
