//! Concept relevance propagation (Achtibat et al. 2023): only what passes through given channels of
//! given layers reaches the layers before them.

use crate::base::{Context, Dims, Dtype, Result, ensure, error, zeroed};
use crate::graph::NodeId;
use crate::graph::operator::{Explainer, Lowering};
use crate::graph::policy::Condition;
use crate::graph::program::ValueId;

/// A condition on a value. The mask broadcasts to the value.
#[derive(Clone, Copy)]
pub struct Filter {
    node: NodeId,
    pub value: ValueId,
    mask: ValueId,
}

impl Condition {
    pub(super) fn lower(&self, lowering: &mut Lowering) -> Result<Filter> {
        let (node, graph) = (self.node, lowering.graph);
        let value = lowering.value(node);
        let (own, axis) = (lowering.program[value], graph.channel_axis(node));
        let shape = own.layout.shape;
        let mut mask = || {
            ensure!(
                own.varies && own.dtype.is_float() && shape.len() >= 2,
                Argument,
                "a condition needs a floating-point node that has a channel axis and depends on the inputs"
            );
            let mut passes = zeroed::<u8>(shape[axis])?;
            for &channel in &self.channels {
                let slot = usize::try_from(channel).ok().and_then(|own| passes.get_mut(own));
                *slot.ok_or_else(|| {
                    error!(
                        Argument,
                        "a condition's channel is {channel}, out of range for {} channels",
                        shape[axis]
                    )
                })? = 1;
            }
            let along_axis = shape.iter().map(|_| 1).collect::<Dims>().with(axis, shape[axis]);
            lowering.program.table(Dtype::Bool, along_axis, &passes)
        };
        Ok(Filter { node, value, mask: mask().within(graph.label(node))? })
    }
}

impl Explainer<'_> {
    /// Applies the conditions on a value, once the walk has come back to that position of the tape.
    /// What has flowed around the value waits at earlier ones, and is dropped.
    pub(super) fn filter(
        &mut self,
        filters: &mut Vec<Filter>,
        value: ValueId,
        position: usize,
    ) -> Result {
        while let Some(index) = filters.iter().position(|own| own.value == value) {
            let Filter { node, mask, .. } = filters.swap_remove(index);
            let flow = self.walk.gradients[value.0].ok_or_else(|| {
                error!(
                    Argument,
                    "{} has a condition, but lies on no path to the output through the other conditions",
                    self.walk.graph.label(node)
                )
            })?;
            for other in (0..self.walk.gradients.len()).map(ValueId) {
                if self.survey.precedes(other, position) {
                    self.walk.gradients[other.0] = None;
                }
            }
            let kept = self.walk.program.keep_where(mask, flow);
            self.walk.gradients[value.0] = None;
            self.walk.contribute(value, kept);
        }
        Ok(())
    }
}
