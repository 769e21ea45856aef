//! Convolution over images, and over sequences as images of one row.

use super::layer_rules::Layer;
use super::prelude::*;
use super::{Activated, Derived, Folding, NormalizedChannels, Sum};
use crate::graph::program::Emitter;
use crate::ops::conv::{self as kernels, ConvBackward, conv_shape};
use crate::ops::elementwise::Cast;
use crate::ops::relevance::LinearMap;
use crate::ops::window::{Slide, Window};

pub struct Conv {
    pub x: NodeId,
    /// Of (outputs, channels / groups) and the kernel.
    pub weight: NodeId,
    pub bias: Option<NodeId>,
    pub extent: Sliding,
    pub groups: usize,
}

#[derive(Clone, Copy)]
pub enum Sliding {
    /// Over (batch, channels, length).
    Line(Slide),
    /// Over (batch, channels, height, width).
    Plane(Window),
}

impl Sliding {
    /// Checks the settings, and gives the last axes of the weight.
    pub fn kernel(&self) -> Result<Vec<usize>> {
        let axes: &[_] = if let Self::Line(_) = self { &["length"] } else { &["height", "width"] };
        self.slides()
            .iter()
            .zip(axes)
            .map(|(slide, axis)| slide.check(axis).map(|()| slide.kernel))
            .collect()
    }

    fn slides(&self) -> &[Slide] {
        match self {
            Self::Line(slide) => std::slice::from_ref(slide),
            Self::Plane(window) => window,
        }
    }

    fn window(self) -> Window {
        match self {
            Self::Line(slide) => [Slide::POINT, slide],
            Self::Plane(window) => window,
        }
    }
}

/// The operand of a layer that slides a window over so many axes after the batch and the channels.
pub(super) fn images(types: &Types, x: NodeId, axes: usize) -> Result<Type> {
    let x = types.layer_input("the input", x)?;
    let expected = if axes == 1 { "length" } else { "height, width" };
    ensure!(
        x.shape.len() == 2 + axes,
        Shape,
        "the input has shape {}, expected [batch, channels, {expected}]",
        x.shape
    );
    Ok(Type { channels_first: true, ..x })
}

/// A size at which to check a window: the axis's own, or for one that is not known, one that fits.
pub(super) fn trial_size(dim: &Dim, slide: &Slide) -> usize {
    dim.given().unwrap_or(slide.kernel.saturating_mul(slide.dilation).clamp(1, 1 << 28))
}

/// The positions of a checked window along an axis, of which there are `trial` at [`trial_size`].
pub(super) fn slid(dim: &Dim, slide: &Slide, trial: usize) -> Dim {
    if dim.fixed().is_some() {
        return trial.into();
    }
    let growth = (2 * slide.padding + slide.stride) as i128 - slide.reach() as i128;
    let positions = dim.offset(growth).over(&slide.stride.into());
    if dim.given().is_some() { positions.with_usual(trial) } else { positions }
}

impl Operator for Conv {
    fn name(&self) -> &'static str {
        if let Sliding::Line(_) = self.extent { "conv1d" } else { "conv2d" }
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the input": self.x, "the weight": self.weight, "the bias": self.bias]
    }

    fn role(&self) -> Role {
        Role::Convolution
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let slides = self.extent.slides();
        let (x, weight) =
            (images(types, self.x, slides.len())?, types.floats("the weight", self.weight)?.shape);
        ensure!(
            weight.len() == x.shape.len() && weight.iter().all(|dim| dim.fixed().is_some()),
            Shape,
            "the weight has shape {weight}, expected a fixed shape [outputs, channels / \
             groups, kernel sizes...]"
        );
        let as_plane = |mut dims: Vec<usize>| {
            dims.splice(2..2, (slides.len() == 1).then_some(1));
            Dims::new(&dims)
        };
        let channels = x.shape[1].given().unwrap_or(weight[1].usual().saturating_mul(self.groups));
        let sizes = x.shape[2..].iter().zip(slides).map(|(dim, slide)| trial_size(dim, slide));
        let trial = as_plane([1, channels].into_iter().chain(sizes).collect())?;
        let trial = conv_shape(
            &trial,
            &as_plane(weight.usual().to_vec())?,
            &self.extent.window(),
            self.groups,
        )?;
        types.expect("the bias", self.bias, [trial[1]])?;
        let mut shape = x.shape.with(1, trial[1]);
        for ((dim, slide), &size) in
            shape[2..].iter_mut().zip(slides).zip(&trial[4 - slides.len()..])
        {
            *dim = slid(dim, slide, size);
        }
        Ok(x.resized(shape))
    }

    fn map_axis(&self, _: &Types, operand: Operand, axis: usize) -> Axis {
        Axis::kept_if(operand.name == "the input" && axis == 0, axis)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let (mut x, mut weight) = (lowering.operand(self.x), lowering.factor(self.weight));
        let bias = self.bias.map(|bias| lowering.factor(bias));
        let (is_line, mut shape) = (matches!(self.extent, Sliding::Line(_)), lowering.shape);
        if is_line {
            (x, weight) = (lowering.unsqueeze(x, 2), lowering.unsqueeze(weight, 2));
            shape = [shape[0], shape[1], 1, shape[2]].into();
        }
        let y = lowering.program.dense(lowering.dtype, Layout::channels_last(shape));
        let steady = lowering.steady_weight(weight);
        let (window, groups) = (self.extent.window(), self.groups);
        lowering.record(Convolved { x, weight, steady, bias, window, groups, is_line, y });
        Ok(if is_line { lowering.reshape(y, lowering.shape) } else { y })
    }

    fn stored(&self) -> Kind {
        match self.extent {
            Sliding::Line(slide) => Kind::Conv1d { slide, groups: self.groups },
            Sliding::Plane(window) => Kind::Conv { window, groups: self.groups },
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Convolved {
    x: ValueId,
    weight: ValueId,
    steady: SteadyWeight,
    bias: Option<ValueId>,
    window: Window,
    groups: usize,
    is_line: bool,
    y: ValueId,
}

impl Convolved {
    /// The backward op, as yet without any result.
    fn backward(&self, ops: &Emitter, [dy, x, weight]: [View; 3]) -> ConvBackward {
        let Self { steady, window, groups, .. } = *self;
        ConvBackward {
            x,
            weight,
            forms: ops.packed_forms(steady),
            window,
            groups,
            dy,
            mode: ops.mode,
            math: ops.math,
            dx: None,
            through_relu: false,
            dweight: None,
            dbias: None,
        }
    }
}

impl Computation for Convolved {
    fn forward(&self) -> Instruction {
        Fused { conv: *self, norm: None, residual: None, activation: UnaryOp::Identity }
            .instruction()
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        let conv @ Self { x, weight, .. } = *self;
        match self.bias {
            Some(bias) => walk.derive([weight, bias], |[dweight, dbias]| {
                instruction!(reads(dy, x, weight), writes(), may_write(dweight, dbias), |ops| {
                    ops.push(ConvBackward { dweight, dbias, ..conv.backward(ops, [dy, x, weight]) })
                })
            }),
            // A single result can be written straight to the parameter's gradient.
            None => walk.derive(weight, |dweight| {
                let backward = instruction!(reads(dy, x, weight), writes(dweight), |ops| {
                    ops.push(ConvBackward {
                        dweight: Some(dweight),
                        ..conv.backward(ops, [dy, x, weight])
                    })
                });
                backward.accumulating()
            }),
        }
        walk.derive(x, |dx| {
            InputGradient { conv, dy, earlier: None, through_relu: false, dx }.instruction()
        });
    }

    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        let Self { x, weight, bias, window, groups, is_line, y, .. } = *self;
        let map = LinearMap::Conv { window, groups };
        explainer.by_rule(self, Layer { map, x, weight, bias, y, has_extra_axis: is_line }, flow)
    }

    fn sign(&self) -> Sign {
        Sign::Any
    }
}

/// A convolution, and what its kernel does afterwards, in this order.
#[derive(Clone, Copy)]
struct Fused {
    conv: Convolved,
    norm: Option<Folding>,
    residual: Option<ValueId>,
    activation: UnaryOp,
}

impl Fused {
    fn instruction(self) -> Instruction {
        let Self {
            conv: Convolved { x, weight, steady, bias, window, groups, y, .. },
            residual,
            activation,
            ..
        } = self;
        let Folding { eps, vectors, results } = self.norm.unwrap_or(Folding::NONE);
        let fused =
            instruction!(reads(x, weight, bias, vectors, residual), writes(y, results), |ops| {
                let ([scale, bias], math) =
                    (Folding::emit(eps, ops, vectors, results, bias)?, ops.math);
                ops.push(kernels::Conv {
                    x,
                    weight,
                    forms: ops.packed_forms(steady),
                    window,
                    groups,
                    scale,
                    bias,
                    residual,
                    activation,
                    math,
                    out: y,
                })
            });
        fused.with_form(self)
    }
}

pub(super) fn fuse_epilogue(pair: &Pair) -> Option<Instruction> {
    let is_open = |fused: &Fused| pair.is_only_reader && fused.activation == UnaryOp::Identity;
    let mut fused = pair.producer.form::<Fused>().filter(is_open)?;
    if let Some(Activated { op, y, .. }) = pair.reader.form() {
        (fused.activation, fused.conv.y) = (op, y);
    } else if fused.residual.is_some() {
        return None;
    } else if let Some(sum) = pair.reader.form::<Sum>() {
        (fused.residual, fused.conv.y) = (Some(sum.other_than(pair.value)), sum.y);
    } else {
        let fits = |norm: &NormalizedChannels| {
            norm.is_constant() && norm.x == pair.value && fused.norm.is_none()
        };
        let norm = pair.reader.form::<NormalizedChannels>().filter(fits)?;
        (fused.norm, fused.conv.y) = (Some(norm.folding()), norm.y);
    }
    Some(fused.instruction())
}

/// The backward pass that gives the gradient of the input, and what its kernel does afterwards, in this
/// order.
#[derive(Clone, Copy)]
struct InputGradient {
    conv: Convolved,
    dy: ValueId,
    /// The gradient that the input's other readers have brought. It is added, usually in place.
    earlier: Option<ValueId>,
    through_relu: bool,
    dx: ValueId,
}

impl InputGradient {
    fn instruction(self) -> Instruction {
        let Self { conv: conv @ Convolved { x, weight, .. }, dy, earlier, through_relu, dx } = self;
        let backward = instruction!(reads(dy, x, weight, earlier), writes(dx), |ops| {
            let plain = conv.backward(ops, [dy, x, weight]);
            let mode = if earlier.is_some() { WriteMode::Accumulate } else { plain.mode };
            if let Some(src) = earlier.filter(|earlier| earlier.address() != dx.address()) {
                ops.push(Cast { src, dst: dx })?;
            }
            ops.push(ConvBackward { mode, dx: Some(dx), through_relu, ..plain })
        });
        earlier
            .into_iter()
            .fold(backward.with_form(self), |own, earlier| own.replacing(dx, earlier))
    }
}

pub(super) fn fuse_sum(pair: &Pair) -> Option<Instruction> {
    let (own, sum) = (pair.producer.form::<InputGradient>()?, pair.reader.form::<Sum>()?);
    let is_open = pair.is_only_reader && own.earlier.is_none() && !own.through_relu;
    let earlier = Some(sum.other_than(pair.value));
    is_open.then(|| InputGradient { earlier, dx: sum.y, ..own }.instruction())
}

pub(super) fn fuse_relu(pair: &Pair) -> Option<Instruction> {
    let (own, relu) = (pair.producer.form::<InputGradient>()?, pair.reader.form::<Derived>()?);
    let fits = relu.op == UnaryOp::Relu && relu.saved == own.conv.x && relu.dy == pair.value;
    (fits && pair.is_only_reader)
        .then(|| InputGradient { through_relu: true, dx: relu.dx, ..own }.instruction())
}
