//! Grad-CAM (Selvaraju et al. 2017): a feature map's channels, weighted by their mean gradients.

use crate::base::{Context, Dims, Layout, Result, ensure, error};
use crate::graph::NodeId;
use crate::graph::operator::{Explainer, Span};
use crate::graph::program::ValueId;
use crate::ops::elementwise::{BinaryOp, UnaryOp};
use crate::ops::reduce::ReduceOp;

/// The most tokens, such as a class token, that come before the patches of a vision transformer.
const MAX_EXTRA_TOKENS: usize = 8;

impl Explainer<'_> {
    /// The map goes to the first site that the feature map depends on, and the others get zeros.
    pub(super) fn grad_cam(
        &mut self,
        (node, features): (NodeId, ValueId),
        mask: Option<ValueId>,
        sites: &[ValueId],
    ) -> Result<Vec<ValueId>> {
        let (graph, policy) = (self.walk.graph, self.policy);
        let map = self.class_activations(node, features, mask).within(graph.label(node))?;
        let leads_to_map = graph.needed_for([node]);
        let shown = policy.sites.iter().position(|&site| leads_to_map[site]).ok_or_else(|| {
            error!(Argument, "{} depends on none of the nodes to explain", graph.label(node))
        })?;
        let mut maps: Vec<_> = sites.iter().map(|&site| self.walk.zeros_for(site)).collect();
        maps[shown] =
            self.spread(map, policy.sites[shown], sites[shown]).within(graph.label(node))?;
        Ok(maps)
    }

    /// The coarse map, as (batch, 1, positions...). Padding, which `mask` marks, gets zeros.
    fn class_activations(
        &mut self,
        node: NodeId,
        features: ValueId,
        mask: Option<ValueId>,
    ) -> Result<ValueId> {
        let (graph, shape) = (self.walk.graph, self.walk.program.shape(features));
        ensure!(
            shape.len() > 2 && graph.holds_floats(node),
            Shape,
            "Grad-CAM needs a floating-point feature map with channels and positions, but it \
             has shape {shape}"
        );
        let gradient = self.walk.gradients[features.0]
            .ok_or_else(|| error!(Argument, "the output does not depend on the feature map"))?;
        let (program, axis) = (&mut *self.walk.program, graph.channel_axis(node));
        let per_channel: Dims = (0..shape.len())
            .map(|own| if own == 0 || own == axis { shape[own] } else { 1 })
            .collect();
        let positions = shape.without(axis).without(0);
        let sums = program.sum_to(gradient, per_channel);
        let weights =
            match mask.filter(|&mask| axis == 2 && program.shape(mask) == shape.without(2)) {
                None => program.with_number(BinaryOp::Div, sums, positions.count() as f64),
                Some(mask) => {
                    let layout = Layout::packed(program.shape(mask));
                    let mask = program.converted(mask, program[sums].dtype, layout);
                    let mask = program.reshape(mask, shape.with(2, 1));
                    let lengths = program.sum_to(mask, per_channel.with(2, 1));
                    let lengths = program.with_number(BinaryOp::Max, lengths, 1.0);
                    let means = program.binary(BinaryOp::Div, sums, lengths);
                    program.binary(BinaryOp::Mul, means, mask)
                }
            };
        let weighted = program.binary(BinaryOp::Mul, features, weights);
        let map = program.reduce(ReduceOp::Sum, weighted, axis, program[weighted].dtype);
        let map = program.unary(UnaryOp::Relu, map);
        Ok(program.reshape(map, [shape[0], 1].iter().chain(positions.iter()).copied().collect()))
    }

    /// Enlarges the map to a site's positions, and shares it equally among the site's channels.
    fn spread(&mut self, mut map: ValueId, node: NodeId, site: ValueId) -> Result<ValueId> {
        let (graph, shape) = (self.walk.graph, self.walk.program.shape(site));
        let channels = graph.channels_of_parts(node);
        let positions = channels.map_or(shape, |axis| shape.without(axis)).without(0);
        let program = &mut *self.walk.program;
        let coarse = program.shape(map);
        if let (&[batch, _, tokens], &[height, width]) = (&coarse[..], &positions[..]) {
            let [rows, columns] = grid_of(tokens, [height, width])?;
            let patches = Span::run(2, tokens - rows * columns, rows * columns);
            let patches = program.slice(map, patches);
            map = program.reshape(patches, [batch, 1, rows, columns].into());
        }
        ensure!(
            program.shape(map).len() == 2 + positions.len() && !positions.contains(&0),
            Shape,
            "the feature map has the spatial shape {}, which cannot be upsampled to {positions}",
            coarse.without(0).without(0)
        );
        for (axis, &size) in (2..).zip(positions.iter()) {
            map = program.interpolated(map, axis, size)?;
        }
        let count = channels.map_or(1, |axis| shape[axis]);
        let share = program.with_number(BinaryOp::Div, map, count as f64);
        let share = program.reshape(share, channels.map_or(shape, |axis| shape.with(axis, 1)));
        let (whole, dtype) = (program.expand(share, shape), program[share].dtype);
        Ok(program.converted(whole, dtype, Layout::packed(shape)))
    }
}

/// The rows and columns of square patches that a sequence of so many tokens ends with.
fn grid_of(tokens: usize, image: [usize; 2]) -> Result<[usize; 2]> {
    let grids = (1..=image[0].min(image[1])).map(|side| image.map(|size| size / side));
    let mut fitting = grids.filter(|[rows, columns]| rows * columns <= tokens);
    fitting.next().filter(|[rows, columns]| tokens - rows * columns <= MAX_EXTRA_TOKENS).ok_or_else(|| {
        let [height, width] = image;
        error!(Shape, "the feature map's {tokens} positions do not form a grid of patches on {height} x {width} pixels")
    })
}
