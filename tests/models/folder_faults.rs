//! A folder that cannot be loaded as it stands gets an error that names the cause.

use std::fs;
use std::path::Path;

use safetensors::tensor::{Dtype as Stored, SafeTensors, TensorView};
use serde_json::json;

use crate::prelude::*;

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// A refusal writes no handle and keeps no memory.
#[track_caller]
fn expect_refused(device: &Device, folder: &Path, status: px_status, words: &[&str]) {
    let (before, mut model) = (device.memory_stats().bytes_in_use, MaybeUninit::new(null_mut()));
    refused(Model::try_pretrained(device, folder, loading(0), Some(&mut model)), status, words);
    // SAFETY: it was initialized.
    assert!(unsafe { model.assume_init() }.is_null());
    assert_eq!(device.memory_stats().bytes_in_use, before);
}

type Entries<'a> = std::collections::HashMap<String, TensorView<'a>>;

fn with_weights(name: &str, alter: impl FnOnce(&mut Entries)) -> Folder {
    let folder = Folder::of(name);
    let bytes = fs::read(folder.join(WEIGHTS)).unwrap();
    let mut entries = Entries::from_iter(SafeTensors::deserialize(&bytes).unwrap().tensors());
    alter(&mut entries);
    fs::write(folder.join(WEIGHTS), safetensors::serialize(entries, None).unwrap()).unwrap();
    folder
}

fn zeros(dtype: Stored, shape: &[usize]) -> TensorView<'static> {
    static ZEROS: [u8; 1024] = [0; 1024];
    let bytes = shape.iter().product::<usize>() * dtype.bitsize() / 8;
    TensorView::new(dtype, shape.to_vec(), &ZEROS[..bytes]).unwrap()
}

#[test]
fn missing_misshapen_and_left_over_weights() {
    let (device, up) = (Device::open(), "model.layers.1.mlp.up_proj.weight");
    let folder = with_weights("llama-linear", |entries| drop(entries.remove(up)));
    expect_refused(&device, &folder, PX_ERROR_NOT_FOUND, &[up, "missing"]);
    for (name, tensor, status, word) in [
        (up, zeros(Stored::F32, &[8, 12]), PX_ERROR_FORMAT, "[8, 12]"),
        (up, zeros(Stored::F32, &[96]), PX_ERROR_FORMAT, "[12, 8]"),
        (up, zeros(Stored::I8, &[12, 8]), PX_ERROR_UNSUPPORTED, "quantized"),
        (up, zeros(Stored::F8_E4M3, &[12, 8]), PX_ERROR_UNSUPPORTED, "quantized"),
        (
            "model.layers.1.mlp.up_proj.bias",
            zeros(Stored::F32, &[12]),
            PX_ERROR_FORMAT,
            "not part of",
        ),
    ] {
        let folder =
            with_weights("llama-linear", |entries| drop(entries.insert(name.into(), tensor)));
        expect_refused(&device, &folder, status, &[name, word]);
    }
    for (name, options, status, word) in [
        ("gpt2", json!({"n_layer": 1}), PX_ERROR_FORMAT, "transformer.h.1."),
        ("gpt2", json!({"n_layer": 3}), PX_ERROR_NOT_FOUND, "transformer.h.2."),
        ("gpt2", json!({"n_positions": 25}), PX_ERROR_FORMAT, "transformer.wpe.weight"),
        ("gpt2", json!({"tie_word_embeddings": false}), PX_ERROR_NOT_FOUND, "lm_head.weight"),
    ] {
        expect_refused(&device, &Folder::configured(name, options), status, &[word]);
    }
}

#[test]
fn stored_masks_and_a_tied_table_under_either_name_are_no_fault() {
    let device = Device::open();
    let expected = Model::tiny(&device, "gpt2-headless").weights();
    for keeps_table in [true, false] {
        let folder = with_weights("gpt2-headless", |entries| {
            entries.insert("h.0.attn.bias".into(), zeros(Stored::BOOL, &[1, 1, 16, 16]));
            entries.insert("lm_head.weight".into(), entries["wte.weight"].clone());
            entries.retain(|name, _| keeps_table || name != "wte.weight");
        });
        assert_eq!(Model::pretrained(&device, &folder, loading(0)).weights(), expected);
    }
}

#[test]
fn options_that_are_not_implemented() {
    let device = Device::open();
    for (name, options, word) in [
        ("gpt2", json!({"model_type": "t5"}), "t5"),
        ("gpt2", json!({"architectures": ["GPT2DoubleHeadsModel"]}), "GPT2DoubleHeadsModel"),
        ("gpt2", json!({"add_cross_attention": true}), "add_cross_attention"),
        ("gpt2", json!({"activation_function": "mish"}), "activation_function"),
        ("gpt2", json!({"pruned_heads": {"0": [1]}}), "pruned_heads"),
        ("gpt2", json!({"is_causal": false}), "is_causal"),
        ("llama", json!({"is_causal": false}), "is_causal"),
        ("llama", json!({"sliding_window": 4}), "sliding_window"),
        ("llama", json!({"quantization_config": {"bits": 4}}), "quantization_config"),
        ("llama", json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        ("llama", json!({"rope_parameters": {"rope_type": "longrope"}}), "longrope"),
        ("mamba", json!({"rms_norm": false}), "rms_norm"),
        ("mamba", json!({"time_step_init_scheme": "other"}), "time_step_init_scheme"),
        ("mamba", json!({"architectures": ["FalconMambaForCausalLM"]}), "FalconMamba"),
    ] {
        expect_refused(&device, &Folder::configured(name, options), PX_ERROR_UNSUPPORTED, &[word]);
    }
}

#[test]
fn options_that_make_no_sense() {
    let device = Device::open();
    for (name, options, word) in [
        ("gpt2", json!({"model_type": null}), "model_type"),
        ("gpt2", json!({"n_head": 3}), "n_head"),
        ("gpt2", json!({"n_head": 0}), "n_head"),
        ("gpt2", json!({"n_embd": 1024}), "n_head"),
        ("gpt2", json!({"n_layer": "2"}), "n_layer"),
        ("gpt2", json!({"hidden_size": 32}), "hidden_size"),
        ("gpt2", json!({"attn_pdrop": 1.5}), "attn_pdrop"),
        ("gpt2", json!({"layer_norm_epsilon": -1}), "layer_norm_epsilon"),
        ("llama", json!({"num_key_value_heads": 3}), "num_key_value_heads"),
        ("llama", json!({"pad_token_id": 300}), "pad_token_id"),
        ("llama", json!({"pad_token_id": -301}), "pad_token_id is -301"),
        ("llama", json!({"head_dim": 3}), "head_dim"),
        ("llama", json!({"head_dim": null, "num_attention_heads": 32}), "head_dim"),
        ("llama", json!({"rope_parameters": {"rope_theta": 0}}), "rope_theta"),
        ("llama", json!({"rope_parameters": {"rope_type": "linear"}}), "factor"),
        ("llama", json!({"rope_parameters": {"rope_type": "linear", "factor": 0}}), "factor"),
        ("mamba", json!({"state_size": 257}), "state_size"),
        ("mamba", json!({"conv_kernel": 257}), "conv_kernel"),
        ("mamba", json!({"time_step_rank": "some"}), "time_step_rank"),
        ("mamba", json!({"time_step_min": 0.5}), "min_step is 0.5"),
        ("rwkv", json!({"attention_hidden_size": 0}), "attention_hidden_size"),
    ] {
        let folder = Folder::configured(name, options);
        expect_refused(&device, &folder, PX_ERROR_FORMAT, &["config.json", word]);
    }
    let folder = Folder::of("gpt2").with("generation_config.json", json!({"eos_token_id": "x"}));
    expect_refused(&device, &folder, PX_ERROR_FORMAT, &["eos_token_id"]);
}

#[test]
fn damaged_and_absent_files() {
    let (device, shard) = (Device::open(), "model-00002-of-00003.safetensors");
    for file in ["config.json", "generation_config.json", INDEX, shard] {
        let folder = Folder::of("gpt2-options");
        let bytes = fs::read(folder.join(file)).unwrap();
        for damaged in [&bytes[..bytes.len() / 2], b"", b"[]", b"\xff\xfe"] {
            fs::write(folder.join(file), damaged).unwrap();
            expect_refused(&device, &folder, PX_ERROR_FORMAT, &[file]);
        }
    }
    for (file, status) in
        [("config.json", PX_ERROR_IO), (shard, PX_ERROR_IO), (INDEX, PX_ERROR_NOT_FOUND)]
    {
        let folder = Folder::of("gpt2-options");
        fs::remove_file(folder.join(file)).unwrap();
        expect_refused(&device, &folder, status, &[file]);
    }
    let folder = Folder::of("gpt2");
    fs::rename(folder.join(WEIGHTS), folder.join("pytorch_model.bin")).unwrap();
    expect_refused(&device, &folder, PX_ERROR_NOT_FOUND, &["pickle"]);
}

/// The file outside is a sound one, so only the check keeps it from being loaded.
#[test]
fn shards_outside_the_folder_or_with_the_same_weight() {
    let (device, outside) = (Device::open(), Folder::of("gpt2-headless"));
    let indexed = |files| {
        let folder = Folder::of("gpt2-headless");
        fs::copy(folder.join(WEIGHTS), folder.join("first")).unwrap();
        fs::rename(folder.join(WEIGHTS), folder.join("second")).unwrap();
        fs::write(folder.join(INDEX), json!({"weight_map": files}).to_string()).unwrap();
        folder
    };
    let sibling = Path::new("..").join(outside.file_name().unwrap());
    for file in [outside.join(WEIGHTS), sibling.join(WEIGHTS)] {
        let folder = indexed(json!({"wte.weight": file}));
        expect_refused(&device, &folder, PX_ERROR_FORMAT, &[file.to_str().unwrap(), "outside"]);
    }
    let folder = indexed(json!({"wte.weight": "first", "wpe.weight": "second"}));
    expect_refused(&device, &folder, PX_ERROR_FORMAT, &["second", "another shard"]);
}
