//! Loads a pretrained model from a folder or from a GGUF file.

use std::path::Path;
use std::sync::Arc;

use super::pretrained::{PretrainedOptions, read_folder};
use super::{Model, Needs, State, peft};
use crate::base::{Context, Result};
use crate::device::Device;
use crate::graph::Graph;
use crate::io::gguf;

impl Model {
    pub fn load_pretrained(
        device: &Arc<Device>,
        path: &Path,
        options: &PretrainedOptions,
    ) -> Result<Self> {
        let mut empty = Graph::new(options.dtype, device.kind())?;
        empty.set_precision(options.precision)?;
        let (graph, mut origin, memory) = match gguf::recognizes(path).within(path.display())? {
            true => super::gguf::read(device, empty, path, options).within(path.display())?,
            false => read_folder(device, empty, path, options)?,
        };
        origin.parameters = Some(graph.parameters().len());
        let mut state =
            State { origin: Some(Arc::new(origin)), memory, ..State::new(graph, options.seed) };
        state.ready(device, Needs::Parameters)?;
        let model = Self::with_state(Arc::clone(device), state);
        // transformers also applies an adapter that lies beside the weights.
        if options.has_weights && path.join(peft::CONFIG).is_file() {
            model.load_adapter(path)?;
        }
        // Stored weights were quantized as they were read.
        let pending = options.quantization.filter(|_| !options.has_weights);
        pending.map_or(Ok(()), |format| model.quantize(format)).map(|()| model)
    }
}
