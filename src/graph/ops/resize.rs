//! Resizes images and sequences as PyTorch's `interpolate` does, one axis after the other.

use super::prelude::*;
use crate::base::zeroed;
use crate::graph::Pass;
use crate::graph::stored::{Interpolation, NewSize};
use crate::ops::resample::Resample;

const MAX_SIZE: usize = i32::MAX as usize;
pub const PYTORCH_CUBIC: f64 = -0.75;

/// It resizes the axes after the batch and the channels, of which there are one or two.
pub struct Resize {
    pub x: NodeId,
    /// The node whose sizes [`NewSize::Like`] takes.
    pub like: Option<NodeId>,
    pub size: NewSize,
    pub interpolation: Interpolation,
    pub aligns_corners: bool,
}

impl Operator for Resize {
    fn name(&self) -> &'static str {
        "resize"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the input": self.x, "like": self.like]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let x = types.floats("the input", self.x)?;
        let (mut shape, like) = (x.shape.clone(), self.like.map(|like| types.of(like).shape));
        ensure!(
            matches!(shape.len(), 3 | 4) && !shape[2..].iter().any(|dim| dim.is(0)),
            Shape,
            "the input has shape {shape}, expected [batch, channels, height, width] or [batch, channels, length]"
        );
        ensure!(
            !self.aligns_corners || self.interpolation != Interpolation::Nearest,
            Argument,
            "align_corners is 1, which only the bilinear and bicubic modes take"
        );
        for axis in 2..shape.len() {
            shape[axis] = match (self.size, &like) {
                (NewSize::Like, Some(like)) if like.len() == shape.len() => like[axis].clone(),
                (NewSize::Like, Some(like)) => {
                    return Err(error!(
                        Shape,
                        "like has shape {like}, expected the same rank as the input's shape {}",
                        x.shape
                    ));
                }
                (NewSize::Fixed(sizes), None) => sizes[axis - 2].into(),
                (NewSize::Scaled(scale), None) => scaled(&shape[axis], scale)?,
                _ => {
                    return Err(error!(
                        Argument,
                        "the new size must be given either by a node or by numbers"
                    ));
                }
            };
            ensure!(
                shape[axis].fixed().is_none_or(|size| (1..=MAX_SIZE).contains(&size)),
                Shape,
                "the input of shape {} would get a size of {}, expected 1 to {MAX_SIZE}",
                x.shape,
                shape[axis]
            );
        }
        Ok(Type { shape, channels_first: true, ..x })
    }

    fn map_axis(&self, _: &Types, operand: Operand, axis: usize) -> Axis {
        Axis::kept_if(operand.name == "the input" && axis < 2, axis)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let mut x = lowering.operand(self.x);
        let (from, to) = (lowering.program.shape(x), lowering.shape);
        // The pass over the rows moves long runs, so it is the one that gets the larger image.
        let mut axes: Vec<_> = (2..to.len()).collect();
        if to[2] > from[2] {
            axes.reverse();
        }
        for axis in axes {
            let taps = self.taps(from[axis], to[axis])?;
            x = lowering.resample(x, axis, &taps, self.interpolation)?;
        }
        Ok(x)
    }

    fn stored(&self) -> Kind {
        let Self { size, interpolation, aligns_corners, .. } = *self;
        Kind::Resize { size, interpolation, aligns_corners }
    }
}

impl Lowering<'_> {
    pub(super) fn resample(
        &mut self,
        x: ValueId,
        axis: usize,
        taps: &Taps,
        interpolation: Interpolation,
    ) -> Result<ValueId> {
        let (program, dtype) = (&mut self.program, self.dtype);
        let shape = program.shape(x);
        let reverses = matches!(self.pass, Pass::Gradient { .. }) || self.pass.has_halves();
        let transposed = match reverses {
            true => Some(taps.transposed(shape[axis])?.tables(program, dtype)?),
            false => None,
        };
        let tables = taps.tables(program, dtype)?;
        let y = program.resized_like(x, dtype, shape.with(axis, program.shape(tables[0])[0]));
        Ok(self.record(Resampled { x, axis, tables, transposed, interpolation, y }))
    }
}

impl Program {
    /// Resizes one axis linearly. It records nothing, so it serves the backward half.
    pub fn interpolated(&mut self, x: ValueId, axis: usize, size: usize) -> Result<ValueId> {
        let (dtype, shape) = (self[x].dtype, self.shape(x));
        let (interpolation, aligns_corners) = (Interpolation::Bilinear, false);
        let layer = Resize { x: 0, like: None, size: NewSize::Like, interpolation, aligns_corners };
        let tables = layer.taps(shape[axis], size)?.tables(self, dtype)?;
        let y = self.value(dtype, shape.with(axis, size));
        self.push(resample(x, axis, tables, y));
        Ok(y)
    }
}

fn scaled(dim: &Dim, scale: f64) -> Result<Dim> {
    ensure!(
        scale > 0.0 && scale <= MAX_SIZE as f64,
        Argument,
        "scale is {scale}, expected more than 0 and at most {MAX_SIZE}"
    );
    Ok(match scale.fract() == 0.0 {
        true => dim.times(&(scale as usize).into()),
        false => dim.mapped(
            |size| (size as f64 * scale) as usize,
            format_args!("floor({scale} * ({dim}))"),
        ),
    })
}

/// For each position of a result, the positions that it reads with their weights. A row ends at -1.
pub(super) struct Taps {
    width: usize,
    pub indices: Vec<i64>,
    pub weights: Vec<f64>,
}

impl Resize {
    fn taps(&self, from: usize, to: usize) -> Result<Taps> {
        let ratio = match self.size {
            _ if self.aligns_corners => (from - 1) as f64 / (to - 1).max(1) as f64,
            NewSize::Scaled(scale) => 1.0 / scale,
            _ => from as f64 / to as f64,
        };
        let width = match self.interpolation {
            Interpolation::Nearest => 1,
            Interpolation::Bilinear => 2,
            Interpolation::Bicubic => 4,
        };
        let mut taps = Taps::new(to, width)?;
        for position in 0..to {
            let centre = match self.aligns_corners {
                true => ratio * position as f64,
                false => ratio * (position as f64 + 0.5) - 0.5,
            };
            let (first, t) = (centre.floor(), centre - centre.floor());
            let (first, weights) = match self.interpolation {
                // PyTorch picks the pixel in f32, and so decides the ties.
                Interpolation::Nearest => {
                    (f64::from(position as f32 * ratio as f32), [1.0, 0.0, 0.0, 0.0])
                }
                Interpolation::Bilinear => (first, [1.0 - t, t, 0.0, 0.0]),
                Interpolation::Bicubic => {
                    (first - 1.0, [1.0 + t, t, 1.0 - t, 2.0 - t].map(|at| cubic(at, PYTORCH_CUBIC)))
                }
            };
            let used = (first as i64..).zip(weights).filter(|&(_, weight)| weight != 0.0);
            for (slot, (index, weight)) in (position * width..).zip(used) {
                (taps.indices[slot], taps.weights[slot]) =
                    (index.clamp(0, from as i64 - 1), weight);
            }
        }
        Ok(taps)
    }
}

/// The cubic convolution kernel of Keys (1981) at a distance from 0 to 2, with the coefficient `a`.
pub(super) fn cubic(distance: f64, a: f64) -> f64 {
    match distance <= 1.0 {
        true => ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0,
        false => a * (((distance - 5.0) * distance + 8.0) * distance - 4.0),
    }
}

impl Taps {
    pub fn new(positions: usize, width: usize) -> Result<Self> {
        let len = positions.saturating_mul(width);
        let mut indices = zeroed(len)?;
        indices.fill(-1);
        Ok(Self { width, indices, weights: zeroed(len)? })
    }

    /// The taps of the gradient: for each of the input's positions, those of the result that read it.
    fn transposed(&self, positions: usize) -> Result<Self> {
        let used = || self.indices.iter().enumerate().filter(|&(_, &index)| index >= 0);
        let mut counts = zeroed::<usize>(positions)?;
        used().for_each(|(_, &index)| counts[index as usize] += 1);
        let mut taps = Self::new(positions, counts.iter().copied().max().unwrap_or(0).max(1))?;
        counts.fill(0);
        for (slot, &index) in used() {
            let own = index as usize * taps.width + counts[index as usize];
            (taps.indices[own], taps.weights[own]) =
                ((slot / self.width) as i64, self.weights[slot]);
            counts[index as usize] += 1;
        }
        Ok(taps)
    }

    /// The indices and the weights, for images of that dtype.
    fn tables(&self, program: &mut Program, dtype: Dtype) -> Result<[ValueId; 2]> {
        let shape = [self.indices.len() / self.width, self.width].into();
        let weights = if dtype == Dtype::F64 {
            program.table(Dtype::F64, shape, &self.weights)?
        } else {
            let mut narrow = zeroed::<f32>(self.weights.len())?;
            narrow.iter_mut().zip(&self.weights).for_each(|(slot, &weight)| *slot = weight as f32);
            program.table(Dtype::F32, shape, &narrow)?
        };
        Ok([program.table(Dtype::I64, shape, &self.indices)?, weights])
    }
}

struct Resampled {
    x: ValueId,
    axis: usize,
    tables: [ValueId; 2],
    /// If the pass has a reverse walk.
    transposed: Option<[ValueId; 2]>,
    interpolation: Interpolation,
    y: ValueId,
}

fn resample(
    x: ValueId,
    axis: usize,
    [indices, weights]: [ValueId; 2],
    out: ValueId,
) -> Instruction {
    instruction!(reads(x, indices, weights), writes(out), |ops| ops.push(Resample {
        x,
        axis,
        indices,
        weights,
        out
    }))
}

impl Computation for Resampled {
    fn forward(&self) -> Instruction {
        resample(self.x, self.axis, self.tables, self.y)
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        let tables = self.transposed.expect("the pass has a reverse walk");
        walk.derive(self.x, |dx| resample(dy, self.axis, tables, dx));
    }

    /// Copies hand their relevance back, and weighted sums take the epsilon rule.
    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        match self.interpolation {
            Interpolation::Nearest => self.gradient(&mut explainer.walk, flow),
            Interpolation::Bilinear | Interpolation::Bicubic => {
                explainer.by_gradient(self, flow, self.y)
            }
        }
        Ok(())
    }

    fn sign(&self) -> Sign {
        if self.interpolation == Interpolation::Bicubic { Sign::Any } else { Sign::AsOperands }
    }
}
