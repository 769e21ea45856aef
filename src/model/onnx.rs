//! Models from ONNX files, and to them.

use std::path::Path;
use std::sync::Arc;

use super::{Memory, Model, Needs, State};
use crate::base::{Context, Result, check_free_memory, zeroed};
use crate::device::Device;
use crate::io::failure;
use crate::io::replace::{replace, target_of};
use crate::onnx::{self, Imported};
use crate::ops::elementwise::Cast;

impl Model {
    pub fn load_onnx(device: &Arc<Device>, path: &Path) -> Result<Self> {
        let imported = onnx::import_file(path, device.kind());
        imported.and_then(|own| Self::imported(device, own)).within(path.display())
    }

    pub fn load_onnx_bytes(device: &Arc<Device>, bytes: &[u8]) -> Result<Self> {
        Self::imported(device, onnx::import_bytes(bytes, device.kind())?)
    }

    pub fn save_onnx(&self, path: &Path) -> Result {
        let file = self.take(|state| {
            state.require_no_adapter()?;
            check_free_memory(state.description_bytes())?;
            let texts = state
                .metadata
                .iter()
                .filter_map(|(key, value)| Some((key.clone(), value.as_str()?.to_owned())));
            let metadata = texts.collect();
            let (graph, memory) = state.ready(&self.device, Needs::Parameters)?;
            onnx::export(graph, metadata, &|index, dtype| {
                let mut values = memory.storage.weights.floats(&self.device, graph, index)?;
                if values.dtype() != dtype {
                    let narrow = std::mem::replace(
                        &mut values,
                        self.device.tensor(dtype, graph.parameters()[index].shape)?,
                    );
                    self.device.run(Cast { src: narrow.view(), dst: values.view() })?;
                }
                let mut bytes = zeroed(values.bytes())?;
                self.device.read(&values, &mut bytes).map(|()| bytes)
            })
        })?;
        replace(&target_of(path), |out| out.write_all(&file).map_err(failure))
            .within(path.display())
    }

    fn imported(
        device: &Arc<Device>,
        Imported { graph, metadata, weights }: Imported,
    ) -> Result<Self> {
        let memory = Memory::filled(device, &graph, 0, &|index, out| {
            weights.fill(device, &graph, index, out)
        })?;
        let model = Self::with_state(
            Arc::clone(device),
            State { memory: Some(memory), ..State::new(graph, 0) },
        );
        for (key, value) in &metadata {
            model.set_metadata(key, Some(value)).within("the file's metadata")?;
        }
        Ok(model)
    }
}
