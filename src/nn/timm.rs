//! The `config.json` of a timm folder, which has had several layouts.

use serde_json::Value;

use super::{Config, Json};
use crate::base::Result;

const NESTED: &str = "pretrained_cfg";
const ARGUMENTS: &str = "model_args";

/// The options that describe the weights and their input. Older folders have them at the top level.
pub fn pretrained_options(config: &mut Config) -> Result<Config> {
    if config.has(NESTED) {
        return config.nested(NESTED);
    }
    let flat = config.clone();
    config.skip(
        "input_size test_input_size min_input_size fixed_input_size interpolation crop_pct test_crop_pct \
        crop_mode mean std pool_size test_pool_size first_conv classifier labels url tag custom_load",
    );
    Ok(flat)
}

/// Gives every place that states the number of classes the new one, and drops the old classes' names.
pub fn set_classes(config: &mut Json, classes: usize) {
    let set = |options: &mut Json| {
        options.retain(|name, _| !name.starts_with("label"));
        options.insert("num_classes".into(), classes.into());
    };
    set(config);
    for name in [NESTED, ARGUMENTS] {
        config.get_mut(name).and_then(Value::as_object_mut).map(set);
    }
}
