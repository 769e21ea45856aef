//! The names of a model's classes.

use serde_json::Value;

use super::{Model, State};
use crate::base::{Result, check_free_memory, ensure};
use crate::graph::Graph;
use crate::nn::Json;

const MAX_LABEL_BYTES: usize = 16 << 20;
/// More than a label takes beside its text.
const LABEL_BYTES: usize = 64;

impl Model {
    /// As in transformers, a class without a name is called after its number.
    pub fn label(&self, index: usize) -> Result<String> {
        self.take(|state| {
            let classes = state.graph.classes()?;
            ensure!(
                index < classes,
                Argument,
                "the class is {index}, but the model has {classes} classes"
            );
            check_free_memory(state.label_bytes())?;
            let own = state.labels.get(index).filter(|_| state.labels.len() == classes);
            let stored = || stored_label(&state.origin.as_ref()?.config, index, classes);
            Ok(own
                .map(String::as_str)
                .or_else(stored)
                .map_or_else(|| format!("LABEL_{index}"), str::to_owned))
        })
    }

    pub fn set_labels(&self, labels: &[&str]) -> Result {
        self.take(|state| {
            let (classes, count) = (state.graph.classes()?, labels.len());
            ensure!(
                count == classes || count == 0,
                Argument,
                "there are {count} labels, but the model has {classes} classes"
            );
            let bytes: usize = labels.iter().map(|label| label.len() + LABEL_BYTES).sum();
            ensure!(
                bytes <= MAX_LABEL_BYTES,
                Unsupported,
                "the labels take {bytes} bytes, more than {MAX_LABEL_BYTES}"
            );
            check_free_memory(bytes)?;
            state.labels = labels.iter().map(|&label| label.to_owned()).collect();
            Ok(())
        })
    }
}

impl State {
    pub(super) fn label_bytes(&self) -> usize {
        self.labels.iter().map(|label| label.len() + LABEL_BYTES).sum()
    }
}

impl Graph {
    /// The size of the first output's axis of classes.
    pub fn classes(&self) -> Result<usize> {
        self.require_input()?;
        let output = self.first_output();
        self.size_of(output, if self.node(output)?.result.channels_first { 1 } else { -1 })
    }
}

/// The name that config.json gives a class, unless it describes another head than the model's.
fn stored_label(config: &Json, index: usize, classes: usize) -> Option<&str> {
    match config.get("id2label").or(config.get("label_names"))? {
        Value::Object(names) if names.len() == classes => names.get(&index.to_string())?.as_str(),
        Value::Array(names) if names.len() == classes => names[index].as_str(),
        _ => None,
    }
}

/// Puts the labels, if there are any, into the options of transformers or of timm.
pub(super) fn store(labels: &[String], config: &mut Json, is_transformers: bool) {
    if labels.is_empty() {
        return;
    }
    if !is_transformers {
        config.remove("label_descriptions");
        config.insert("label_names".into(), labels.into());
        return;
    }
    let numbered = || labels.iter().cloned().enumerate();
    config.insert("id2label".into(), numbered().map(|(id, name)| (id.to_string(), name)).collect());
    config.insert("label2id".into(), numbered().map(|(id, name)| (name, id)).collect());
}
