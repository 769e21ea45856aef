//! Writes the layers on images.

use super::Layer;
use super::writer::{Value, float, int, ints, text};
use crate::base::{Dtype, Named, Result, error};
use crate::graph::ops::{Calculation, PYTORCH_CUBIC, Sample};
use crate::graph::stored::{
    Coordinates, Interpolation, Kind, NearestPixel, NewSize, Rule, Sampling,
};
use crate::graph::{Graph, NodeId};
use crate::onnx::proto::Attribute;
use crate::ops::elementwise::BinaryOp;
use crate::ops::pool::{PoolOp, Pooling};
use crate::ops::window::Slide;

fn window(slides: &[Slide], others: impl IntoIterator<Item = Attribute>) -> Vec<Attribute> {
    let each = |field: fn(&Slide) -> usize| slides.iter().map(field);
    let own = [
        ints("kernel_shape", each(|own| own.kernel)),
        ints("strides", each(|own| own.stride)),
        ints("dilations", each(|own| own.dilation)),
        ints("pads", each(|own| own.padding).chain(each(|own| own.padding))),
    ];
    own.into_iter().chain(others).collect()
}

impl Layer<'_> {
    pub(super) fn image_layer(&self, kind: Kind) -> Result<Value> {
        let (w, x, rank) = (self.writer, self.at(0), self.shape(0).len());
        let conv =
            |op, attributes| w.with(op, [Some(x), Some(self.at(1)), self.optional(2)], attributes);
        Ok(match kind {
            Kind::Conv { window: slides, groups } => {
                conv("Conv", window(&slides, [int("group", groups)]))
            }
            Kind::Conv1d { slide, groups } => {
                conv("Conv", window(&[slide], [int("group", groups)]))
            }
            Kind::ConvTransposed { window: slides, output_padding, groups } => conv(
                "ConvTranspose",
                window(&slides, [int("group", groups), ints("output_padding", output_padding)]),
            ),
            Kind::Pool(Pooling { op, window: slides, rounds_up, counts_padding }) => match op {
                PoolOp::GlobalAverage => w.op("GlobalAveragePool", [x]),
                PoolOp::Max => {
                    w.with("MaxPool", [x], window(&slides, [int("ceil_mode", rounds_up)]))
                }
                PoolOp::Average => {
                    let others =
                        [int("ceil_mode", rounds_up), int("count_include_pad", counts_padding)];
                    w.with("AveragePool", [x], window(&slides, others))
                }
            },
            Kind::BatchNorm { eps, momentum } => {
                let attributes = vec![float("epsilon", eps), float("momentum", 1.0 - momentum)];
                w.with(
                    "BatchNormalization",
                    [0, 1, 2, 3, 4].map(|operand| self.at(operand)),
                    attributes,
                )
            }
            // The op of that name changed its meaning in opset 21, so this is the form that PyTorch writes.
            Kind::GroupNorm { groups, eps } => {
                let [ones, zeros] =
                    [1.0, 0.0].map(|own| w.numbers(x.dtype, [groups], vec![own; groups]));
                let rows = w.listed("Reshape", x, &[0, groups as i64, -1]);
                let y = w.with(
                    "InstanceNormalization",
                    [rows, ones, zeros],
                    vec![float("epsilon", eps)],
                );
                let column = [&[-1], &vec![1; rank - 2][..]].concat();
                let [weight, bias] =
                    [1, 2].map(|operand| w.listed("Reshape", self.at(operand), &column));
                w.op(
                    "Add",
                    [w.op("Mul", [w.op("Reshape", [y, w.sizes(x, 0..rank)]), weight]), bias],
                )
            }
            Kind::Resize { size, interpolation, aligns_corners } => {
                let coordinates = match interpolation {
                    Interpolation::Nearest => Coordinates::Asymmetric,
                    _ if aligns_corners => Coordinates::AlignCorners,
                    _ => Coordinates::HalfPixel,
                };
                let (nearest, cubic) = (NearestPixel::Floor, PYTORCH_CUBIC);
                let sampling = Sampling {
                    interpolation,
                    coordinates,
                    nearest,
                    cubic,
                    excludes_outside: false,
                    antialiases: false,
                };
                let (scales, sizes) = match size {
                    NewSize::Scaled(scale) => {
                        (Some(w.numbers(Dtype::F32, [rank - 2], vec![scale; rank - 2])), None)
                    }
                    NewSize::Fixed(sizes) => {
                        (None, Some(w.list(&sizes.map(|own| own as i64)[..rank - 2])))
                    }
                    NewSize::Like => (None, Some(w.sizes(self.raw(1), 2..rank))),
                };
                self.resize(self.at(0), sampling, &Vec::from_iter(2..rank), scales, sizes)
            }
            Kind::Sample { sampling, .. } => self.sample(sampling)?,
            _ => return Err(self.refusal()),
        })
    }

    fn sample(&self, sampling: Sampling) -> Result<Value> {
        let (graph, w) = (self.graph, self.writer);
        let layer_at = |node: NodeId| graph.nodes()[node].operator_as::<Sample>();
        let own = layer_at(self.id).expect("it is this kind of layer");
        if !is_sized_by_scale(graph, own)? {
            return Ok(self.resize(self.at(0), sampling, &[own.axis], None, Some(self.entry(1))));
        }
        // An op that changes no size only copies. So a layer that may keep its size is written as one op
        // with the layers before it, with which it was imported.
        let mut layers = vec![own];
        while let Some(before) = layer_at(layers[layers.len() - 1].x)
            && before.sampling == sampling
            && layers.iter().all(|layer| layer.axis != before.axis)
            && is_sized_by_scale(graph, before)?
        {
            layers.push(before);
        }
        let may_keep_size = |layer: &&Sample| {
            graph
                .number(layer.scale)
                .and_then(|own| own.exact())
                .is_none_or(|own| 1.0 < own && own < 2.0)
        };
        layers.truncate(if layers.iter().any(may_keep_size) { layers.len() } else { 1 });

        let value = |node: NodeId| self.values[node].expect("operands are written first");
        let scale = |layer: &&Sample| match graph.number(layer.scale).and_then(|own| own.exact()) {
            Some(scale) => w.numbers(Dtype::F32, [1], [scale]),
            None => w.listed("Reshape", value(layer.scale).cast(w, Dtype::F32), &[1]),
        };
        let scales = match &Vec::from_iter(layers.iter().map(scale))[..] {
            &[only] => only,
            several => w.concat(several, 0),
        };
        let x = value(layers[layers.len() - 1].x).cast(w, self.dtype());
        let axes = Vec::from_iter(layers.iter().map(|layer| layer.axis));
        Ok(self.resize(x, sampling, &axes, Some(scales), None))
    }

    fn resize(
        &self,
        x: Value,
        sampling: Sampling,
        axes: &[usize],
        scales: Option<Value>,
        sizes: Option<Value>,
    ) -> Value {
        let mode = match sampling.interpolation {
            Interpolation::Nearest => "nearest",
            Interpolation::Bilinear => "linear",
            Interpolation::Bicubic => "cubic",
        };
        // ONNX Runtime has its cubic mode only for images, so a sequence becomes one of a single column.
        let (w, is_sequence) = (self.writer, self.shape(0).len() == 3);
        let x = if is_sequence { w.listed("Unsqueeze", x, &[3]) } else { x };
        let attributes = vec![
            ints("axes", axes.iter().copied()),
            text("mode", mode),
            text("coordinate_transformation_mode", sampling.coordinates.name()),
            text("nearest_mode", sampling.nearest.name()),
            float("cubic_coeff_a", sampling.cubic),
            int("exclude_outside", sampling.excludes_outside),
            int("antialias", sampling.antialiases),
        ];
        let y = w.with("Resize", [Some(x), None, scales, sizes], attributes);
        if is_sequence { w.listed("Squeeze", y, &[3]) } else { y }
    }
}

/// Whether the new size follows from the scale. Otherwise the scale is the ratio of the two sizes.
fn is_sized_by_scale(graph: &Graph, layer: &Sample) -> Result<bool> {
    let exact = |node: NodeId| graph.number(node).and_then(|own| own.exact());
    let from = graph.nodes()[layer.x].result.shape[layer.axis].fixed().map(|size| size as f64);
    let rule = graph.nodes()[layer.scale].operator_as::<Calculation>().map(|own| &own.rule);
    let is_single = |scale: f64| f64::from(scale as f32) == scale;
    let answer = match (exact(layer.scale), from.zip(exact(layer.size))) {
        (Some(scale), Some((from, to))) => {
            let follows = is_single(scale) && f64::from((from * scale) as f32).floor() == to;
            (follows || to == 0.0 || scale == to / from).then_some(follows)
        }
        (Some(scale), None) => Some(is_single(scale)),
        (None, _) => match rule {
            Some(Rule::Binary(BinaryOp::Min | BinaryOp::Max)) => None,
            Some(Rule::Choose) => Some(true),
            _ => Some(graph.needed_for([layer.size])[layer.scale]),
        },
    };
    answer.ok_or_else(|| {
        error!(Unsupported, "a resize layer that keeps the aspect ratio cannot be exported to ONNX")
    })
}
