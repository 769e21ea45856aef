//! Quantizes a model's matrices.

use std::sync::Arc;

use super::{Memory, Model, Needs};
use crate::base::{Context, Result, check_free_memory, ensure};
use crate::device::Device;
use crate::graph::{Graph, Source, Weights};
use crate::memory::View;
use crate::ops::elementwise::Cast;
use crate::ops::quantized::Format;

impl Model {
    /// All weights move to new memory, so that the old is freed, and a failure changes nothing.
    pub fn quantize(&self, format: Format) -> Result {
        self.change(|state| {
            ensure!(state.link.is_none(), State, "the model trains with other ranks, so its weights keep their format until it leaves the collective");
            let (before, memory) = state.ready(&self.device, Needs::Parameters)?;
            let mut graph = check_free_memory(before.bytes()).map(|()| before.clone())?;
            graph.mark_all_quantized(format)?;
            ensure!(
                graph.first_quantized().is_some(),
                Unsupported,
                "the model has no dense layer or embedding whose row length is a multiple of 32"
            );
            memory.requantize(&self.device, [before, &graph])?;
            state.graph = graph;
            Ok(())
        })
    }
}

impl Memory {
    fn requantize(&mut self, device: &Arc<Device>, [before, after]: [&Graph; 2]) -> Result {
        let (old, mut new) = (&self.storage.weights, Weights::default());
        let fill = &|index: usize, out: &View| {
            let (parameter, src) = (&after.parameters()[index], old.values(index).view());
            match parameter
                .quantized_in(out)
                .filter(|_| before.parameters()[index].quantized.is_none())
            {
                Some(out) => {
                    device.quantize_matrix(&src, &out).within(format_args!("{:?}", parameter.name))
                }
                None => device.run(Cast { src, dst: *out }),
            }
        };
        new.extend(device, after, Source { adopt: &|_| Ok(None), fill })?;
        device.synchronize()?;
        self.forget_plans();
        (self.storage.weights, self.storage.gradient) = (new, None);
        (self.earlier_gradient, self.search) = (None, None);
        Ok(())
    }
}
