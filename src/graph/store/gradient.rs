//! The gradient of the parameters. Frozen ones have no memory here, until the host asks for a view:
//! from then on the gradient is as long as the flat vector, so that no later change moves it.

use std::ops::Range;

use crate::base::{Context, Result};
use crate::device::Device;
use crate::graph::Graph;
use crate::memory::{Packing, Tensor};
use crate::ops::elementwise::{Cast, Fill};

pub struct Gradient {
    pub tensor: Tensor,
    /// Where [`Graph::gradient_ranges`] lie in the tensor. All else in it is 0.
    pub packing: Packing,
    /// For each parameter, whether the host has a view of its gradient. Empty if it has none.
    viewed: Vec<bool>,
}

impl Gradient {
    /// Makes the gradient, or lays it out anew for the parameters that are trained now. With
    /// `for_host` it gets room for all of them. What they had is kept.
    pub fn arrange(
        slot: &mut Option<Self>,
        device: &Device,
        graph: &Graph,
        for_host: bool,
    ) -> Result {
        let (ranges, count) = (graph.gradient_ranges(), graph.parameter_count());
        let is_viewed = slot.as_ref().is_some_and(|own| own.viewed.len() == graph.parameters.len());
        let is_whole = for_host || is_viewed && count > 0;
        if let Some(own) = slot.as_mut()
            && own.packing.ranges().eq(ranges.clone())
            && (!is_whole || own.tensor.count() == count && own.packing.is_in_place())
        {
            return Ok(());
        }
        let packing = if is_whole { Packing::in_place(ranges) } else { Packing::compact(ranges) };
        if let Some(own) = slot.as_mut().filter(|_| is_viewed) {
            own.packing = packing;
            return Ok(());
        }
        let len = if is_whole { count } else { packing.len() };
        let tensor = device.tensor(graph.dtype, [len]).within("the gradient")?;
        if let Some(old) = slot {
            old.packing.shared_with(&packing).try_for_each(|(from, to)| {
                device.run(Cast { src: old.tensor.slice(from), dst: tensor.slice(to) })
            })?;
        }
        *slot = Some(Self { tensor, packing, viewed: Vec::new() });
        Ok(())
    }

    /// Gives the host a view of one parameter's gradient or of all, once it is arranged for the host.
    pub fn lend(&mut self, graph: &Graph, index: Option<usize>) -> Tensor {
        self.viewed.resize(graph.parameters.len(), false);
        let Some(index) = index else {
            self.viewed.fill(true);
            return self.tensor.clone();
        };
        self.viewed[index] = true;
        let own = &graph.parameters[index];
        self.tensor.map(|all| all.slice(own.range.clone()).reshaped(own.shape))
    }

    /// Sets what it holds of a range of the flat vector to 0.
    pub fn clear(&self, device: &Device, range: Range<usize>) -> Result {
        self.packing
            .parts_of(range)
            .try_for_each(|part| device.run(Fill::zeros(self.tensor.slice(part))))
    }

    /// Undoes what the host may have written into the gradients of frozen parameters.
    pub fn clear_frozen(&self, device: &Device, graph: &Graph) -> Result {
        let viewed = graph.parameters.iter().zip(&self.viewed);
        let mut frozen = viewed.filter(|(own, is_viewed)| own.frozen && **is_viewed);
        frozen
            .try_for_each(|(own, _)| device.run(Fill::zeros(self.tensor.slice(own.range.clone()))))
    }
}
