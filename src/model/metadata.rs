//! The host's own texts, which a model's checkpoints and clones keep.

use super::{Model, State};
use crate::base::{Result, check_free_memory, ensure, error};

/// Escaped, it still fits a checkpoint's header, unless it is mostly control characters.
const MAX_METADATA_BYTES: usize = 16 << 20;
const MAX_METADATA_KEYS: usize = 4096;

impl Model {
    pub fn set_metadata(&self, key: &str, value: Option<&str>) -> Result {
        self.take(|state| {
            let old = state.metadata.get(key);
            let replaced = old.map_or(0, |old| entry_bytes(key, old.as_str()));
            let bytes = state.metadata_bytes() - replaced + entry_bytes(key, value);
            ensure!(
                value.is_none() || bytes <= MAX_METADATA_BYTES,
                Unsupported,
                "the metadata would have {bytes} bytes, more than {MAX_METADATA_BYTES}"
            );
            ensure!(
                value.is_none() || old.is_some() || state.metadata.len() < MAX_METADATA_KEYS,
                Unsupported,
                "the metadata would have more than {MAX_METADATA_KEYS} keys"
            );
            check_free_memory(entry_bytes(key, value))?;
            match value {
                Some(value) => state.metadata.insert(key.to_owned(), value.into()),
                None => state.metadata.remove(key),
            };
            Ok(())
        })
    }

    pub fn metadata(&self, key: &str) -> Result<String> {
        self.take(|state| {
            let value = state.metadata.get(key).and_then(|value| value.as_str());
            check_free_memory(entry_bytes(key, value))?;
            value
                .map(str::to_owned)
                .ok_or_else(|| error!(NotFound, "the model has no metadata {key:?}"))
        })
    }
}

impl State {
    pub(super) fn metadata_bytes(&self) -> usize {
        self.metadata.iter().map(|(key, value)| entry_bytes(key, value.as_str())).sum()
    }

    /// More than a copy of the graph and the metadata takes.
    pub(super) fn description_bytes(&self) -> usize {
        const KEY_BYTES: usize = 256;
        self.graph.bytes()
            + self.graph.losses.bytes()
            + self.metadata_bytes()
            + KEY_BYTES * self.metadata.len()
            + self.label_bytes()
    }
}

fn entry_bytes(key: &str, value: Option<&str>) -> usize {
    key.len() + value.map_or(0, str::len)
}
