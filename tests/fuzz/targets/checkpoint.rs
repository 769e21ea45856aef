//! The input is a checkpoint's description. It gets the tensors that it asks for.
#![no_main]

use libfuzzer_sys::{fuzz_crossover, fuzz_mutator, fuzz_target};
use pulsatrix::*;
use pulsatrix_fuzz::calls::{accepted, required};
use pulsatrix_fuzz::{host, json, model};
use serde_json::{Value, json};

const MAX_ENTRY_BYTES: u64 = 1 << 16;

/// Each with its name, its shape and its dtype.
fn entries(description: &Value) -> Vec<(String, Value, &str)> {
    let own = description["dtype"].as_str().unwrap_or("f32");
    let nodes = description["nodes"].as_array().into_iter().flatten().enumerate();
    let weights = nodes.filter_map(|(position, node)| {
        let shape = node.get("shape").cloned().unwrap_or_else(|| json!([node["channels"]]));
        match node["kind"].as_str()? {
            "constant" => Some((format!("constant/{position}"), shape, node["dtype"].as_str()?)),
            "typed_input" => None,
            _ => Some((node["name"].as_str()?.to_owned(), shape, own)),
        }
    });
    let pairs = (0..4).flat_map(|slot| [format!("step.{slot}"), format!("change.{slot}")]);
    let moments = ["first_moment", "second_moment", "accumulated_gradient"].map(String::from);
    let flat = json!([description["optimizer"]["extent"]["count"]]);
    let wide = if own == "f64" { own } else { "f32" };
    let vectors =
        pairs.chain(moments).map(|name| (format!("optimizer/{name}"), flat.clone(), wide));
    weights.chain(vectors).collect()
}

fn checkpoint(text: &str) -> Vec<u8> {
    let description: Value = serde_json::from_str(text).unwrap_or_default();
    let (mut header, mut end) = (json!({"__metadata__": {"pulsatrix": text}}), 0);
    for (name, shape, dtype) in entries(&description) {
        let bits = dtype.trim_start_matches(char::is_alphabetic).parse::<u64>().unwrap_or(8);
        let (dtype, size) = (dtype.to_uppercase(), bits / 8);
        let mut extents = shape.as_array().into_iter().flatten();
        let bytes = extents.try_fold(size, |bytes, extent| bytes.checked_mul(extent.as_u64()?));
        if let Some(bytes @ ..=MAX_ENTRY_BYTES) = bytes.filter(|_| header.get(&name).is_none()) {
            header[name] =
                json!({"dtype": dtype, "shape": shape, "data_offsets": [end, end + bytes]});
            end += bytes;
        }
    }
    let header = header.to_string();
    // In every dtype, these bytes make a number between 0 and 2.
    [&header.len().to_le_bytes(), header.as_bytes(), &vec![0x3F; end as usize]].concat()
}

fuzz_target!(|data: &[u8]| host::run(|host| {
    host.write("checkpoint", &checkpoint(str::from_utf8(data).ok()?));
    let (model, optimizer) = model::load(host, "checkpoint", accepted)?;
    // SAFETY: a string.
    let save = || unsafe { px_model_save(model.0, optimizer.0, host.path("saved").as_ptr()) };
    accepted(save())?;
    model::load(host, "saved", required)?;
    model::exercise(host, model.0, optimizer.0)
}));

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    json::mutate(data, size, max_size, seed)
});

fuzz_crossover!(|own: &[u8], donor: &[u8], out: &mut [u8], seed: u32| {
    json::cross(own, donor, out, seed)
});
