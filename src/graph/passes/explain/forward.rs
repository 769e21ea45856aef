//! What an explanation adds to the forward pass: changes to the embeddings of tokens, and the step
//! from a node to the scores that can be explained.

use crate::base::{Dims, Layout, Result, ensure, error};
use crate::graph::NodeId;
use crate::graph::operator::{Lowering, Span};
use crate::graph::policy::{Focus, Method, Policy};
use crate::graph::program::{Share, ValueId};
use crate::ops::elementwise::{BinaryOp, UnaryOp};
use crate::ops::reduce::ReduceOp;

/// Keeps the cosine of a vector of zeros finite.
const LEAST_SQUARED_NORM: f64 = 1e-24;

impl Lowering<'_> {
    /// A value for each port after the inputs: see [`Policy::perturbed`] and [`Focus::Similarity`].
    /// None counts as depending on the inputs, so none gets relevance.
    pub(in crate::graph::passes) fn open_extra_ports(&mut self) {
        for port in &self.signature.ports[self.graph.inputs.len()..] {
            let value = self.program.dense(self.activations, Layout::packed(port.shape));
            self.extra_ports.push(value);
        }
    }

    /// Changes the part of a lookup's result that the integers account for, if the policy says so.
    pub(in crate::graph::passes) fn perturbed(&mut self, node: NodeId, y: ValueId) -> ValueId {
        let Some(policy) = &self.signature.policy else { return y };
        let index = policy.perturbed.iter().position(|&own| own == node);
        let Some((index, &lookup)) = index.zip(self.lookups.get(&y)) else { return y };
        let (port, own) = (self.extra_ports[index], lookup.share.unwrap_or(y));
        let (program, shape) = (&mut self.program, self.shape);
        let with_rank = |first: &[usize]| -> Dims {
            (0..shape.len()).map(|axis| first.get(axis).copied().unwrap_or(1)).collect()
        };
        if policy.method != Method::SmoothGrad {
            let fading = program.reshape(port, with_rank(&program.shape(port)));
            let lost = program.share(Share::of(own).scaled(-1.0).times(fading));
            return program.binary(BinaryOp::Add, y, lost);
        }
        let rows = program.reshape(own, [shape[0], shape.without(0).count()].into());
        let [least, most] =
            [ReduceOp::Min, ReduceOp::Max].map(|op| program.reduce(op, rows, 1, self.dtype));
        let range = program.binary(BinaryOp::Sub, most, least);
        let range = program.reshape(range, with_rank(&shape[..1]));
        let noise = program.binary(BinaryOp::Mul, port, range);
        let noisy = self.combine(BinaryOp::Add, y, noise);
        self.note_lookup(noisy, lookup.integers, Some(own));
        noisy
    }

    /// What an explanation starts from: for classes, one row for each sample.
    pub(super) fn explained(&mut self, policy: &Policy) -> Result<ValueId> {
        let node = policy.output;
        let value = self.cast(self.value(node), self.activations);
        let shape = self.program.shape(value);
        match (policy.focus, shape.len()) {
            (Focus::All, _) | (Focus::Position(-1), 2) => Ok(value),
            (Focus::Similarity, _) => self.cosine(value),
            (Focus::Pixel(pixel), 4) => self.pixel(node, value, pixel),
            (Focus::Pixel(_), _) => Err(error!(
                Shape,
                "pixel is set, but the output has shape {shape}, which is not a batch of images"
            )),
            (Focus::Position(_), 3) if self.narrowing.ends_at(node) => Ok(value),
            (Focus::Position(position), 3) => self.position(value, position),
            (Focus::Position(position), 2) => {
                Err(error!(Argument, "position is {position}, but the output is not a sequence"))
            }
            (Focus::Position(-1), 4) if shape[2..] == [1, 1] => {
                Ok(self.reshape(value, shape.without_last(2)))
            }
            _ => Err(error!(
                Shape,
                "the output has shape {shape}, expected class scores; set pixel or output_seed"
            )),
        }
    }

    /// The channels of one pixel of each image.
    fn pixel(&mut self, node: NodeId, mut images: ValueId, pixel: [i64; 2]) -> Result<ValueId> {
        let (shape, channels) = (self.program.shape(images), self.graph.channel_axis(node));
        let sides = shape.without(channels).without(0);
        ensure!(
            pixel.iter().zip(sides.iter()).all(|(&at, &side)| (0..side as i64).contains(&at)),
            Argument,
            "pixel is {pixel:?}, out of range for images of {sides}"
        );
        for (axis, at) in (1..4).filter(|&axis| axis != channels).zip(pixel) {
            images = self.slice(images, Span::run(axis, at as usize, 1));
        }
        Ok(self.reshape(images, [shape[0], shape[channels]].into()))
    }

    /// Of each sample's elements and those of the last port, as (batch, 1).
    fn cosine(&mut self, value: ValueId) -> Result<ValueId> {
        let other = *self.extra_ports.last().expect("a similarity has its port");
        let (shape, given) = (self.program.shape(value), self.program.shape(other));
        ensure!(
            shape == given && shape.len() >= 2,
            Shape,
            "similar_to has samples of shape {}, but the output has shape {shape}",
            given.without(0)
        );
        let rows = [shape[0], shape.without(0).count()].into();
        let [a, b] = [value, other].map(|vector| {
            let vector = self.reshape(vector, rows);
            let squares = self.activate(UnaryOp::Square, vector);
            let sum = self.sum_along(squares, 1);
            let least = self.program.number(LEAST_SQUARED_NORM, self.activations);
            let sum = self.combine(BinaryOp::Max, sum, least);
            let norm = self.activate(UnaryOp::Sqrt, sum);
            self.combine(BinaryOp::Div, vector, norm)
        });
        let products = self.combine(BinaryOp::Mul, a, b);
        Ok(self.sum_along(products, 1))
    }
}
