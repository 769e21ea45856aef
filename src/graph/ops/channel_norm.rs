//! Batch norm and group norm.

use super::prelude::*;
use super::{Activated, Convolved, Dense, Sum};
use crate::base::Scalar;
use crate::graph::Phase;
use crate::graph::operator::Survey;
use crate::graph::program::{Emitter, Measured};
use crate::ops::channel_norm::{self as kernels, ChannelNormBackward, Statistics, check_momentum};
use crate::ops::elementwise::{Binary, BinaryScalar, Cast, Unary};
use crate::ops::norm::check_eps;

pub struct ChannelNorm {
    pub x: NodeId,
    pub weight: NodeId,
    pub bias: NodeId,
    pub eps: f64,
    pub over: Over,
}

/// What the mean and the variance are taken over.
#[derive(Clone, Copy)]
pub enum Over {
    Batch { running_mean: NodeId, running_variance: NodeId, momentum: f64 },
    Groups(usize),
}

impl Operator for ChannelNorm {
    fn name(&self) -> &'static str {
        if let Over::Groups(_) = self.over { "group_norm" } else { "batch_norm" }
    }

    fn operands(&self) -> Vec<Operand> {
        let mut all =
            operands!["the input": self.x, "the weight": self.weight, "the bias": self.bias];
        if let Over::Batch { running_mean, running_variance, .. } = self.over {
            let running = operands!["the running mean": running_mean, "the running variance": running_variance];
            all.extend(running.into_iter().map(|own| Operand { is_statistic: true, ..own }));
        }
        all
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        check_eps(self.eps)?;
        let x = types.layer_input("the input", self.x)?;
        let shape = &x.shape;
        ensure!(
            (2..=4).contains(&shape.len()) && !shape[1..].iter().any(|dim| dim.is(0)),
            Shape,
            "the input has shape {shape}, expected [batch, channels] and up to two further axes, none of them empty"
        );
        match (self.over, shape[1].given()) {
            (Over::Batch { momentum, .. }, _) => check_momentum(momentum)?,
            (Over::Groups(groups), Some(channels)) => {
                Statistics::Groups(groups).shape(&[1, channels].into()).map(drop)?
            }
            (Over::Groups(_), None) => {}
        }
        for vector in &self.operands()[1..] {
            types.expect(vector.name, vector.node, [shape[1].clone()])?;
        }
        Ok(Type { channels_first: x.channels_first || shape.len() == 4, ..x })
    }

    /// Only a pass that trains takes the batch's statistics, and none of those asks.
    fn map_axis(&self, _: &Types, operand: Operand, axis: usize) -> Axis {
        let is_alone = axis == 0 || axis > 1 && matches!(self.over, Over::Batch { .. });
        Axis::kept_if(operand.name == "the input" && is_alone, axis)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let is_frozen = lowering.graph.parameter_at(self.weight).is_some_and(|own| own.frozen);
        let learns = lowering.pass.phase() != Phase::Inference && !is_frozen;
        let (statistics, running) = match self.over {
            Over::Groups(groups) => (Statistics::Groups(groups), [None; 2]),
            Over::Batch { running_mean, running_variance, momentum } => {
                let running = [running_mean, running_variance].map(|node| match learns {
                    true => Some(measure(lowering, node, momentum)),
                    false => Some(lowering.vector(node)),
                });
                (if learns { Statistics::Batch } else { Statistics::Running }, running)
            }
        };
        let (x, weight, bias) =
            (lowering.operand(self.x), lowering.vector(self.weight), lowering.vector(self.bias));
        let y = match lowering.shape.len() {
            3 => lowering.program.like(x),
            _ => lowering.image_result(),
        };
        let (dtype, shape) = (lowering.dtype.computed(), statistics.shape(&lowering.shape)?);
        let [mean, rstd, spare] = [(); 3].map(|()| lowering.program.value(dtype, shape));
        let eps = self.eps;
        Ok(lowering.record(NormalizedChannels {
            statistics,
            eps,
            x,
            weight,
            bias,
            running,
            y,
            mean,
            rstd,
            spare,
        }))
    }

    fn stored(&self) -> Kind {
        match self.over {
            Over::Batch { momentum, .. } => Kind::BatchNorm { eps: self.eps, momentum },
            Over::Groups(groups) => Kind::GroupNorm { groups, eps: self.eps },
        }
    }
}

/// Returns the value in which a batch norm leaves the batch's statistic. It starts as a copy of the
/// running one, because a channel that is not finite is left as it is.
fn measure(lowering: &mut Lowering, node: NodeId, momentum: f64) -> ValueId {
    let src = lowering.value(node);
    let own = lowering.program[src];
    let Place::Weight(running) = own.place else {
        unreachable!("a statistic is among the parameters")
    };
    let dst = lowering.program.placed(
        own.dtype.computed(),
        own.layout,
        Place::BatchStatistic(lowering.measured_len),
    );
    lowering.measured_len += own.layout.shape.count();
    lowering.program.push(instruction!(reads(src), writes(dst), |ops| ops.push(Cast { src, dst })));
    lowering.program.measured.push(Measured { running, value: dst, momentum });
    dst
}

#[derive(Clone, Copy)]
pub struct NormalizedChannels {
    statistics: Statistics,
    eps: f64,
    pub x: ValueId,
    weight: ValueId,
    bias: ValueId,
    /// The mean and the variance that a batch norm uses, or replaces with the batch's.
    running: [Option<ValueId>; 2],
    pub y: ValueId,
    mean: ValueId,
    rstd: ValueId,
    /// A third vector like those two, for folding.
    spare: ValueId,
}

/// A batch norm with running statistics as a factor and a shift for each channel. Folding them in each
/// run, and not into the weight before it, costs next to nothing and keeps no copy that could go stale.
#[derive(Clone, Copy)]
pub(super) struct Folding {
    pub eps: f64,
    /// The norm's weight, bias, running mean and running variance.
    pub vectors: [Option<ValueId>; 4],
    /// The factor, the shift, and a third vector to work in.
    pub results: [Option<ValueId>; 3],
}

impl Folding {
    pub const NONE: Self = Self { eps: 0.0, vectors: [None; 4], results: [None; 3] };

    /// Takes the views of its values and of the bias before the norm. Returns the factor and the shift.
    pub fn emit(
        eps: f64,
        ops: &mut Emitter,
        vectors: [Option<View>; 4],
        results: [Option<View>; 3],
        earlier_bias: Option<View>,
    ) -> Result<[Option<View>; 2]> {
        let (
            [Some(weight), Some(bias), Some(mean), Some(variance)],
            [Some(factor), Some(shift), Some(spare)],
        ) = (vectors, results)
        else {
            return Ok([None, earlier_bias]);
        };
        let combine = |ops: &mut Emitter, op: BinaryOp, out: View, mut b: View| {
            if b.dtype() != out.dtype() {
                ops.push(Cast { src: std::mem::replace(&mut b, spare), dst: spare })?;
            }
            ops.push(Binary { op, a: out, b, out })
        };
        ops.push(Cast { src: variance, dst: shift })?;
        ops.push(BinaryScalar { op: BinaryOp::Add, a: shift, b: Scalar::Real(eps), out: shift })?;
        ops.push(Unary { op: UnaryOp::Sqrt, x: shift, out: shift })?;
        ops.push(Cast { src: weight, dst: factor })?;
        combine(ops, BinaryOp::Div, factor, shift)?;

        ops.push(Cast { src: mean, dst: shift })?;
        ops.push(Unary { op: UnaryOp::Neg, x: shift, out: shift })?;
        earlier_bias.map_or(Ok(()), |earlier| combine(ops, BinaryOp::Add, shift, earlier))?;
        combine(ops, BinaryOp::Mul, shift, factor)?;
        combine(ops, BinaryOp::Add, shift, bias)?;
        Ok([Some(factor), Some(shift)])
    }
}

impl NormalizedChannels {
    /// The value's only reader, if that is a batch norm with running statistics.
    pub(super) fn after<'a>(survey: &Survey<'a>, value: ValueId) -> Option<&'a Self> {
        survey.only_reader::<Self>(value).filter(|norm| norm.is_constant())
    }

    /// Whether its statistics are constants, so that it can be folded into the layer before it.
    pub fn is_constant(&self) -> bool {
        self.statistics == Statistics::Running
    }

    pub(super) fn folding(&self) -> Folding {
        let vectors = [Some(self.weight), Some(self.bias), self.running[0], self.running[1]];
        Folding { eps: self.eps, vectors, results: [self.mean, self.rstd, self.spare].map(Some) }
    }

    /// The factor and the shift, given the bias of the layer before it.
    pub fn folded(&self, program: &mut Program, earlier_bias: Option<ValueId>) -> [ValueId; 2] {
        let Folding { eps, vectors, .. } = self.folding();
        let results = [(); 3].map(|()| program.like(self.mean));
        program.push(instruction!(reads(vectors, earlier_bias), writes(results), |ops| {
            Folding::emit(eps, ops, vectors, results.map(Some), earlier_bias).map(drop)
        }));
        [results[0], results[1]]
    }

    fn backward(&self, dy: ValueId, gradients: [Option<ValueId>; 3]) -> Instruction {
        let Self { statistics, x, weight, mean, rstd, .. } = *self;
        let backward =
            instruction!(reads(x, weight, dy, mean, rstd), writes(), may_write(gradients), |ops| {
                let ([dx, dweight, dbias], weight, mode) = (gradients, Some(weight), ops.mode);
                ops.push(ChannelNormBackward {
                    statistics,
                    x,
                    weight,
                    dy,
                    mean,
                    rstd,
                    mode,
                    dx,
                    dweight,
                    dbias,
                })
            });
        match gradients[0] {
            Some(dx) => backward.replacing(dx, x).replacing(dx, dy),
            None => backward,
        }
    }

    /// Whether the rule of the layer before it will fold it in.
    fn is_folded(&self, explainer: &Explainer) -> bool {
        let Some(layer) = explainer.survey.producer(self.x) else { return false };
        let has_its_channels = layer.computation_as::<Convolved>().is_some()
            || layer.computation_as::<Dense>().is_some()
                && explainer.walk.program.shape(self.x).len() == 2;
        has_its_channels
            && Self::after(&explainer.survey, self.x).is_some()
            && explainer.policy.rules[layer.node].is_some()
    }
}

impl Computation for NormalizedChannels {
    fn forward(&self) -> Instruction {
        Fused { norm: *self, residual: None, rectifies: false }.instruction().with_form(*self)
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        walk.derive([self.x, self.weight, self.bias], |gradients| {
            self.backward(dy, gradients.map(Some))
        });
    }

    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        if !self.is_constant() {
            // The divisor counts as a constant. The kernel drops its term when it is told that the input was 0.
            let (dy, x) = (explainer.gradient(flow, self.y), explainer.zeros_like(self.x));
            let at_zero = Self { x, mean: explainer.zeros_like(self.mean), ..*self };
            explainer.walk.derive(self.x, |dx| at_zero.backward(dy, [Some(dx), None, None]));
        } else if explainer.holds_relevance() || self.is_folded(explainer) {
            let relevance = explainer.relevance(flow, self.y);
            explainer.walk.contribute(self.x, relevance);
        } else {
            explainer.by_gradient(self, flow, self.y);
        }
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::Any
    }
}

/// A norm, and what its kernel does afterwards, in this order.
#[derive(Clone, Copy)]
struct Fused {
    norm: NormalizedChannels,
    residual: Option<ValueId>,
    rectifies: bool,
}

impl Fused {
    fn instruction(self) -> Instruction {
        let Self { norm, residual, rectifies } = self;
        let NormalizedChannels { statistics, eps, x, weight, bias, running, y, mean, rstd, .. } =
            norm;
        instruction!(reads(x, weight, bias, running, residual), writes(y, mean, rstd), |ops| {
            ops.push(kernels::ChannelNorm {
                statistics,
                x,
                weight: Some(weight),
                bias: Some(bias),
                eps,
                running_mean: running[0],
                running_variance: running[1],
                momentum: 1.0,
                residual,
                rectifies,
                out: y,
                mean: Some(mean),
                rstd: Some(rstd),
            })
        })
    }
}

pub(super) fn fuse_epilogue(pair: &Pair) -> Option<Instruction> {
    let plain = pair.producer.form().map(|norm| Fused { norm, residual: None, rectifies: false });
    let is_open = |fused: &Fused| pair.is_only_reader && !fused.rectifies;
    let mut fused = plain.or(pair.producer.form()).filter(is_open)?;
    if let Some(Activated { op: UnaryOp::Relu, y, .. }) = pair.reader.form() {
        (fused.rectifies, fused.norm.y) = (true, y);
    } else {
        let sum = pair.reader.form::<Sum>().filter(|_| fused.residual.is_none())?;
        (fused.residual, fused.norm.y) = (Some(sum.other_than(pair.value)), sum.y);
    }
    Some(fused.instruction().with_form(fused))
}
