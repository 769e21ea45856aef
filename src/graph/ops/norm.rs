//! Layer norm and RMS norm.

use super::Sum;
use super::linear::features;
use super::prelude::*;
use crate::ops::norm::{LayerNorm, LayerNormBackward, Residual, check_eps};

pub struct Norm {
    pub x: NodeId,
    pub weight: NodeId,
    pub bias: Option<NodeId>,
    pub settings: NormSettings,
}

#[derive(Clone, Copy)]
pub struct NormSettings {
    /// If not, it is RMS norm, which has no bias.
    pub centred: bool,
    pub eps: f64,
    pub axis: i32,
}

impl NormSettings {
    pub const fn layer(eps: f64) -> Self {
        Self { centred: true, eps, axis: -1 }
    }

    pub const fn rms(eps: f64) -> Self {
        Self { centred: false, eps, axis: -1 }
    }
}

impl Operator for Norm {
    fn name(&self) -> &'static str {
        if self.settings.centred { "layer_norm" } else { "rms_norm" }
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the input": self.x, "the weight": self.weight, "the bias": self.bias]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        check_eps(self.settings.eps)?;
        let x = features(types, self.x)?;
        let channels = &x.shape[x.shape.axis(self.settings.axis)?];
        types.expect("the weight", self.weight, [channels.clone()])?;
        types.expect("the bias", self.bias, [channels.clone()])?;
        Ok(x)
    }

    fn map_axis(&self, types: &Types, operand: Operand, axis: usize) -> Axis {
        let is_normalized = types.of(self.x).shape.axis(self.settings.axis).ok() == Some(axis);
        Axis::kept_if(operand.name == "the input" && !is_normalized, axis)
    }

    /// The kernel takes the last axis. For the channels of images, moving them there costs no copy.
    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let NormSettings { centred, eps, axis } = self.settings;
        let (axis, last, dtype) =
            (lowering.shape.axis(axis)?, lowering.shape.len() - 1, lowering.dtype);
        let x = lowering.move_axis(lowering.value(self.x), axis, last);
        let shape = lowering.program.shape(x);
        let x = lowering.converted(x, dtype, Layout::packed(shape));
        let (weight, bias) =
            (lowering.vector(self.weight), self.bias.map(|bias| lowering.vector(bias)));
        let y = lowering.program.value(dtype, shape);
        let mut statistic = || lowering.program.value(dtype.computed(), shape.without_last(1));
        let (rstd, mean) = (statistic(), centred.then(statistic));
        lowering.record(Normalized { eps, x, weight, bias, y, rstd, mean });
        Ok(lowering.move_axis(y, last, axis))
    }

    fn stored(&self) -> Kind {
        let NormSettings { centred, eps, axis } = self.settings;
        if centred { Kind::LayerNorm { eps, axis } } else { Kind::RmsNorm { eps } }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Normalized {
    eps: f64,
    x: ValueId,
    weight: ValueId,
    bias: Option<ValueId>,
    y: ValueId,
    rstd: ValueId,
    /// Absent in RMS norm.
    mean: Option<ValueId>,
}

impl Normalized {
    /// The norm that has written `y`, if a norm has.
    pub(super) fn writer_of(program: &Program, y: ValueId) -> Option<Self> {
        let writer = program.forward.iter().rfind(|own| own.written().any(|value| value == y))?;
        writer.form::<Self>().filter(|norm| norm.y == y)
    }

    /// Computes the result once more in the backward pass, which needs the norm's input anyway.
    pub(super) fn recomputed(&self, walk: &mut Walk) -> ValueId {
        let program = &mut *walk.program;
        *walk.recomputed.entry(self.y).or_insert_with(|| {
            let (y, rstd) = (program.like(self.y), program.like(self.rstd));
            let mean = self.mean.map(|mean| program.like(mean));
            program.push(Self { y, rstd, mean, ..*self }.instruction(None));
            y
        })
    }

    /// With `terms`, it first writes their sum to `x`.
    fn instruction(&self, terms: Option<[ValueId; 2]>) -> Instruction {
        let Self { eps, weight, bias, y, rstd, mean, .. } = *self;
        let (x, addend, sum) =
            terms.map_or((self.x, None, None), |[a, b]| (a, Some(b), Some(self.x)));
        let centred = mean.is_some();
        let norm = instruction!(
            reads(x, addend, weight, bias),
            writes(y, sum),
            may_write(rstd, mean),
            |ops| {
                let residual = addend.zip(sum).map(|(addend, sum)| Residual { addend, sum });
                ops.push(LayerNorm {
                    centred,
                    x,
                    residual,
                    weight: Some(weight),
                    bias,
                    eps,
                    out: y,
                    rstd,
                    mean,
                })
            }
        );
        let norm = norm.with_pitch(Pitch::Any);
        // All cores have read the earlier term, so writing over that one would be slow.
        match terms {
            Some([a, b]) => norm.replacing(self.x, a.max(b)),
            None => norm,
        }
    }

    fn backward(&self, dy: ValueId, gradients: [Option<ValueId>; 3]) -> Instruction {
        let backward = Backward { forward: *self, dy, gradients };
        backward.instruction(None).with_form(backward)
    }
}

impl Computation for Normalized {
    fn forward(&self) -> Instruction {
        self.instruction(None).with_form(*self)
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        walk.derive([Some(self.x), Some(self.weight), self.bias], |gradients| {
            self.backward(dy, gradients)
        });
    }

    /// The divisor counts as a constant. The kernel drops its term when it is told that the input was 0.
    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        let (dy, x) = (explainer.gradient(flow, self.y), explainer.zeros_like(self.x));
        let at_zero = Self { x, mean: self.mean.map(|mean| explainer.zeros_like(mean)), ..*self };
        explainer.walk.derive(self.x, |dx| at_zero.backward(dy, [Some(dx), None, None]));
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::Any
    }
}

#[derive(Clone, Copy)]
struct Backward {
    forward: Normalized,
    dy: ValueId,
    /// Of the input, the weight and the bias.
    gradients: [Option<ValueId>; 3],
}

impl Backward {
    fn instruction(&self, bypass: Option<ValueId>) -> Instruction {
        let Self { forward: Normalized { x, weight, rstd, mean, .. }, dy, gradients } = *self;
        let backward = instruction!(
            reads(x, weight, dy, rstd, mean, bypass),
            writes(),
            may_write(gradients),
            |ops| {
                let ([dx, dweight, dbias], weight, mode) = (gradients, Some(weight), ops.mode);
                ops.push(LayerNormBackward {
                    x,
                    weight,
                    dy,
                    rstd,
                    mean,
                    bypass,
                    mode,
                    dx,
                    dweight,
                    dbias,
                })
            }
        );
        let backward = backward.with_pitch(Pitch::Any);
        match gradients[0] {
            Some(dx) => backward.replacing(dx, x).replacing(dx, dy),
            None => backward,
        }
    }
}

/// The norm adds up the residual connection before it.
pub(super) fn fuse_residual(pair: &Pair) -> Option<Instruction> {
    let (sum, norm) = (pair.producer.form::<Sum>()?, pair.reader.form::<Normalized>()?);
    (norm.x == sum.y).then(|| norm.instruction(Some(sum.terms)))
}

/// Its backward pass adds the gradient that the residual connection brings.
pub(super) fn fuse_bypass(pair: &Pair) -> Option<Instruction> {
    let (mut backward, sum) = (pair.producer.form::<Backward>()?, pair.reader.form::<Sum>()?);
    let dx = backward.gradients[0].replace(sum.y);
    (pair.is_only_reader && dx == Some(pair.value))
        .then(|| backward.instruction(Some(sum.other_than(pair.value))))
}
