//! Parameters by name, from a state dict that another program saved.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use super::{Model, Needs};
use crate::base::{Context, Result, ensure};
use crate::device::Device;
use crate::graph::{Graph, Parameter};
use crate::io::folder::Weights;
use crate::io::safetensors::Reader;
use crate::memory::View;
use crate::ops::elementwise::Cast;

/// The fields and flags of `px_weights_options`, which documents them.
pub struct WeightsOptions<'a> {
    pub prefix: &'a str,
    pub allows_missing: bool,
    pub allows_unexpected: bool,
    pub report: &'a dyn Fn(&str, Mismatch) -> Result,
}

/// The discriminants are the ABI's constants.
#[derive(Clone, Copy)]
pub enum Mismatch {
    Missing = 0,
    Unexpected = 1,
}

impl Model {
    pub fn load_weights(&self, path: &Path, options: &WeightsOptions) -> Result {
        let weights = Weights::open_file_or_folder(path)?;
        let stored_name = |parameter: &Parameter| format!("{}{}", options.prefix, parameter.name);
        let names = |graph: &Graph| graph.parameters().iter().map(stored_name).collect::<Vec<_>>();
        let expected = self.inspect(|graph| Ok(names(graph)))?;
        compare_names(&expected, &weights, options).within(path.display())?;

        let load = |state: &mut super::State| {
            let (graph, memory) = state.ready(&self.device, Needs::Parameters)?;
            ensure!(
                names(graph) == expected,
                State,
                "layers were added to the model while its weights were being loaded"
            );
            // Drafts, so that a file which fails halfway changes nothing.
            let mut drafts = Vec::new();
            for (index, (parameter, name)) in graph.parameters().iter().zip(&expected).enumerate() {
                let Some(file) = weights.file_of(name) else { continue };
                let ((dtype, shape), own) = (file.describe(name)?, parameter.shape);
                ensure!(shape == own, Shape, "{name:?} has shape {shape}, expected {own}");
                ensure!(
                    dtype.is_float(),
                    Dtype,
                    "{name:?} has dtype {dtype}, expected a floating-point dtype"
                );
                let values = memory.storage.weights.values(index).view();
                let draft = self.device.tensor(values.dtype(), *values.shape())?;
                read_floats(&self.device, (file, name), parameter, &draft, false)?;
                drafts.push((draft, values));
            }
            memory.note_change();
            drafts
                .iter()
                .try_for_each(|(draft, dst)| self.device.run(Cast { src: draft.view(), dst: *dst }))
        };
        self.change(load).within(path.display())
    }
}

/// Fills a parameter's memory from an entry of floats in its shape, which is quantized if the parameter is.
pub(super) fn read_floats(
    device: &Arc<Device>,
    (file, name): (&Reader, &str),
    parameter: &Parameter,
    out: &View,
    maps: bool,
) -> Result {
    let read = match parameter.quantized_in(out) {
        Some(out) => device.quantize(&out, 1, &mut |rows, staged| {
            file.convert_rows(device.host(), name, rows.start, staged, maps)
        }),
        None => file.convert(device, name, out, maps),
    };
    read.within(name)
}

fn compare_names(expected: &[String], weights: &Weights, options: &WeightsOptions) -> Result {
    let known: HashSet<_> = expected.iter().map(String::as_str).collect();
    // PyTorch counts a batch norm's batches, and a checkpoint of ours may hold more than weights.
    let is_weight = |name: &str| {
        !name.ends_with("num_batches_tracked")
            && !name.starts_with("optimizer/")
            && !name.starts_with("constant/")
    };
    let missing: Vec<_> = expected
        .iter()
        .map(String::as_str)
        .filter(|name| weights.file_of(name).is_none())
        .collect();
    let unexpected: Vec<_> =
        weights.names().filter(|name| !known.contains(name) && is_weight(name)).collect();
    missing.iter().try_for_each(|name| (options.report)(name, Mismatch::Missing))?;
    unexpected.iter().try_for_each(|name| (options.report)(name, Mismatch::Unexpected))?;
    // To load nothing at all is never what was meant.
    let is_allowed = (missing.is_empty() || options.allows_missing && missing.len() < known.len())
        && (unexpected.is_empty() || options.allows_unexpected);
    ensure!(
        is_allowed,
        NotFound,
        "the names do not match; missing: {}; unexpected: {}",
        list(&missing),
        list(&unexpected)
    );
    Ok(())
}

fn list(names: &[&str]) -> String {
    const SHOWN: usize = 6;
    let shown: Vec<_> = names.iter().take(SHOWN).map(|name| format!("{name:?}")).collect();
    match names.len() {
        0 => "none".to_owned(),
        1..=SHOWN => shown.join(", "),
        count => format!("{} and {} more", shown.join(", "), count - SHOWN),
    }
}
