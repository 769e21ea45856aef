//! Resizes one axis by any of the conventions that ONNX's Resize names.

use super::prelude::*;
use super::resize::{Taps, cubic};
use crate::graph::stored::{Coordinates, Interpolation, NearestPixel, Sampling};

pub struct Sample {
    pub x: NodeId,
    pub axis: usize,
    /// Calculations: the new size, and the factor by which coordinates grow.
    pub size: NodeId,
    pub scale: NodeId,
    pub sampling: Sampling,
}

impl Operator for Sample {
    fn name(&self) -> &'static str {
        "resize"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the input": self.x, "the size": self.size, "the scale": self.scale]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let (x, axis) = (types.floats("the input", self.x)?, self.axis);
        ensure!(axis < x.shape.len(), Shape, "axis {axis} is out of range for shape {}", x.shape);
        types.require_number(self.scale)?;
        let (size, scale) = (types.size(self.size)?, types.number(self.scale).exact());
        if let Some(scale) = scale.filter(|_| !size.is(0)) {
            let is_usable = (1e-9..=1e9).contains(&scale);
            ensure!(is_usable, Argument, "the scale is {scale}, expected 1e-9 to 1e9");
        }
        let (shape, is_finite) = (&x.shape, self.sampling.cubic.is_finite());
        ensure!(is_finite, Argument, "the cubic coefficient is not finite");
        ensure!(size.is(0) || !shape[axis].is(0), Shape, "axis {axis} of {shape} is empty");
        Ok(x.resized(shape.with(axis, size)))
    }

    fn map_axis(&self, _: &Types, _: Operand, axis: usize) -> Axis {
        Axis::kept_if(axis != self.axis, axis)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let (x, axis, scale) = (lowering.operand(self.x), self.axis, lowering.number(self.scale));
        let (from, to) = (lowering.program.shape(x)[axis], lowering.shape[axis]);
        if from == to && (scale == 1.0 || to == 0) {
            return Ok(lowering.reshape(x, lowering.shape));
        }
        let taps = self.sampling.taps(from, to, scale)?;
        lowering.resample(x, axis, &taps, self.sampling.interpolation)
    }

    fn stored(&self) -> Kind {
        Kind::Sample { axis: self.axis, sampling: self.sampling }
    }
}

impl Sampling {
    /// Where a position of the result lies in the input.
    fn centre(&self, position: f64, [from, to]: [f64; 2], scale: f64) -> f64 {
        let half_pixel = (position + 0.5) / scale - 0.5;
        match self.coordinates {
            Coordinates::PytorchHalfPixel | Coordinates::AlignCorners if to == 1.0 => 0.0,
            Coordinates::HalfPixel | Coordinates::PytorchHalfPixel => half_pixel,
            Coordinates::HalfPixelSymmetric => half_pixel + (from - to / scale) / 2.0,
            Coordinates::AlignCorners => position * (from - 1.0) / (to - 1.0),
            Coordinates::Asymmetric => position / scale,
            Coordinates::TensorFlowHalfPixel => half_pixel + 0.5,
        }
    }

    fn taps(&self, from: usize, to: usize, scale: f64) -> Result<Taps> {
        // A filter that is to remove aliases widens as the image shrinks.
        let stretch = if self.antialiases { (1.0 / scale).max(1.0) } else { 1.0 };
        ensure!(
            stretch <= 2.0 * from as f64,
            Argument,
            "the scale {scale} shrinks the image to less than one pixel"
        );
        let reach = match self.interpolation {
            Interpolation::Nearest => 0.5,
            Interpolation::Bilinear => stretch,
            Interpolation::Bicubic => 2.0 * stretch,
        };
        let (width, last) = ((2.0 * reach).ceil() as usize, from as i64 - 1);
        let mut taps = Taps::new(to, width)?;
        let rows = taps.indices.chunks_mut(width).zip(taps.weights.chunks_mut(width));
        for (position, (indices, weights)) in rows.enumerate() {
            let centre = self.centre(position as f64, [from as f64, to as f64], scale);
            if self.interpolation == Interpolation::Nearest {
                // Runtimes pick the pixel in f32, and so decide the ties.
                let centre = centre as f32;
                let pixel = match self.nearest {
                    NearestPixel::RoundPreferFloor => (centre - 0.5).ceil(),
                    NearestPixel::RoundPreferCeil => (centre + 0.5).floor(),
                    NearestPixel::Floor => centre.floor(),
                    NearestPixel::Ceil => centre.ceil(),
                };
                (indices[0], weights[0]) = ((pixel as i64).clamp(0, last), 1.0);
                continue;
            }
            let first = (centre - reach).floor() as i64 + 1;
            let weighted = (first..first + width as i64).map(|index| {
                let distance = (index as f64 - centre).abs() / stretch;
                let weight = match self.interpolation {
                    _ if self.excludes_outside && !(0..=last).contains(&index) => 0.0,
                    Interpolation::Bicubic => cubic(distance.min(2.0), self.cubic),
                    _ => (1.0 - distance).max(0.0),
                };
                (index.clamp(0, last), weight)
            });
            let total: f64 = weighted.clone().map(|(_, weight)| weight).sum();
            for (slot, (index, weight)) in weighted.filter(|tap| tap.1 != 0.0).enumerate() {
                (indices[slot], weights[slot]) = (index, weight / total);
            }
        }
        Ok(taps)
    }
}
