//! The parts of an input that occlusion and the score of faithfulness remove: windows over its
//! positions, each with all its channels.

use super::{Explaining, Request};
use crate::base::{Dims, Result, ensure, zeroed};
use crate::graph::{Graph, NodeId};

/// Without a size of its own, an input gets at most this many windows along each of one, two or more axes.
const MOST_WINDOWS: [usize; 3] = [1024, 14, 6];

#[derive(Clone, Copy)]
pub struct Parts {
    /// The input's, with one channel.
    pub mask_shape: Dims,
    /// The axis of the input's channels, if it has one.
    pub channels: Option<usize>,
    /// For each of the other axes after the batch.
    sizes: Dims,
    sides: Dims,
    strides: Dims,
}

impl Parts {
    /// With `overlaps`, the windows follow each other by the request's stride.
    pub fn new(
        graph: &Graph,
        (node, shape): (NodeId, &Dims),
        request: &Request,
        overlaps: bool,
    ) -> Result<Self> {
        ensure!(
            !shape.is_empty() && !shape[1..].contains(&0),
            Shape,
            "{} has shape {shape}, which has no parts to remove",
            graph.label(node)
        );
        let channels = graph.channels_of_parts(node);
        let sizes = channels.map_or(*shape, |axis| shape.without(axis)).without(0);
        let most = MOST_WINDOWS[sizes.len().clamp(1, MOST_WINDOWS.len()) - 1];
        let side =
            |&size: &usize| if request.patch > 0 { request.patch } else { size.div_ceil(most) };
        let sides: Dims = sizes.iter().map(side).collect();
        let stride = Some(request.stride).filter(|&stride| overlaps && stride > 0);
        ensure!(
            sides.iter().all(|&side| stride.is_none_or(|stride| stride <= side)),
            Argument,
            "stride is {}, which would leave gaps between windows of {sides}",
            request.stride
        );
        Ok(Self {
            mask_shape: channels.map_or(*shape, |axis| shape.with(axis, 1)),
            channels,
            sizes,
            sides,
            strides: sides.iter().map(|&side| stride.unwrap_or(side)).collect(),
        })
    }

    /// Of one sample.
    pub fn positions(&self) -> usize {
        self.sizes.count()
    }

    /// The last window along an axis may reach past its end.
    fn along(&self, axis: usize) -> usize {
        self.sizes[axis].saturating_sub(self.sides[axis]).div_ceil(self.strides[axis]) + 1
    }

    pub fn count(&self) -> usize {
        (0..self.sizes.len()).map(|axis| self.along(axis)).product()
    }

    /// Calls with each position of a part. Both are numbered in row-major order.
    pub fn visit(&self, part: usize, visit: &mut dyn FnMut(usize)) {
        self.visit_from(0, part, 0, visit);
    }

    fn visit_from(&self, axis: usize, part: usize, position: usize, visit: &mut dyn FnMut(usize)) {
        let Some(&size) = self.sizes.get(axis) else { return visit(position) };
        let inner: usize = (axis + 1..self.sizes.len()).map(|axis| self.along(axis)).product();
        let start = part / inner * self.strides[axis];
        for at in start..size.min(start.saturating_add(self.sides[axis])) {
            self.visit_from(axis + 1, part % inner, position * size + at, visit);
        }
    }
}

impl Explaining<'_> {
    /// For each position of each sample, whether the attention mask marks it as padding. A sample that
    /// is masked as a whole counts as having none, so that every sample has a part.
    pub(super) fn padding(&self, parts: &Parts) -> Result<Vec<bool>> {
        let mut padding = zeroed(parts.mask_shape.count())?;
        let mask = self.graph.padding_mask().map(|input| &self.inputs[input]);
        if let Some(mask) = mask.filter(|mask| mask.shape()[1..] == parts.sizes[..]) {
            let (marks, length) = (self.read(mask)?, parts.positions());
            for (sample, marks) in padding.chunks_mut(length).zip(marks.chunks(length)) {
                if marks.iter().any(|&mark| mark != 0.0) {
                    sample.iter_mut().zip(marks).for_each(|(slot, &mark)| *slot = mark == 0.0);
                }
            }
        }
        Ok(padding)
    }
}
