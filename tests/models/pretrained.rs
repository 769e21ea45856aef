//! The tiny folders compute what transformers computed, and survive being saved.

use std::fs;

use safetensors::SafeTensors;
use serde_json::json;

use crate::prelude::*;

fn expected_logits(name: &str) -> Vec<f64> {
    let path = tiny(name).join("logits.safetensors");
    let tensor = produced(|out| load_tensor(&Device::cpu(), &path, None, out));
    let logits = read_reals(&tensor);
    ok(px_buffer_free(tensor.buffer));
    logits
}

fn logits(device: &Device, model: &Model, name: &str) -> Vec<f64> {
    model.predict_sequences(device, &Expected::of(name).batch(device, 0).inputs)
}

#[test]
fn logits_and_greedy_continuations() {
    for device in devices() {
        for name in TINY_MODELS {
            let (model, expected) =
                (Model::pretrained(&device, &tiny(name), loading(0)), Expected::of(name));
            expect_close(name, &logits(&device, &model, name), &expected_logits(name), 1e-5);
            let tokens = model.generate(&expected.prompt, expected.tokens.len(), greedy());
            assert_eq!(tokens, expected.tokens, "{name}");
        }
    }
}

#[test]
fn losses_over_ten_steps_of_adamw() {
    let (device, steps) = (Device::open(), if skips_large() { 3 } else { 10 });
    let options =
        px_optimizer_options { learning_rate: 0.01, ..optimizer_options(PX_OPTIMIZER_ADAMW) };
    for name in TINY_MODELS {
        let (model, optimizer, expected) =
            (Model::tiny(&device, name), Optimizer::with(&device, options), Expected::of(name));
        let losses: Vec<_> =
            (0..steps).map(|step| model.step(&optimizer, &expected.batch(&device, step))).collect();
        expect_close(name, &losses, &expected.losses[..steps], 1e-5);
    }
}

#[test]
fn half_types_err_at_most_twice_as_much_as_in_pytorch() {
    let device = Device::open();
    for name in if skips_large() { &ARCHITECTURES[..] } else { &TINY_MODELS } {
        let (expected, exact) = (Expected::of(name), expected_logits(name));
        for (dtype, precision, theirs) in [
            (Bf16, PX_PRECISION_FULL, expected.bf16_error),
            (F32, PX_PRECISION_BF16, expected.bf16_error),
            (F16, PX_PRECISION_FULL, expected.f16_error),
            (F32, PX_PRECISION_F16, expected.f16_error),
        ] {
            let options = px_pretrained_options { dtype: dtype.code(), precision, ..loading(0) };
            let found = logits(&device, &Model::pretrained(&device, &tiny(name), options), name);
            let error = distance(&found, &exact) / (exact.len() as f64).sqrt();
            // Far less would mean that it computes in f32.
            assert!(
                (theirs / 10.0..=2.0 * theirs).contains(&error),
                "{name}, {dtype:?}, precision {precision}: {error} beside {theirs}"
            );
        }
    }
}

#[test]
fn other_ways_to_load_the_same_model() {
    let device = Device::open();
    let check = |name, folder: &Folder, options| {
        let model = Model::pretrained(&device, folder, options);
        expect_close(name, &logits(&device, &model, name), &expected_logits(name), 1e-5);
    };
    for name in ["llama-options", "llama-linear"] {
        let folder = Folder::of(name);
        fs::rename(folder.join("older_config.json"), folder.join("config.json")).unwrap();
        check(name, &folder, loading(PX_PRETRAINED_MAP_WEIGHTS));
    }
    let name = "gpt2-headless";
    check(name, &Folder::of(name), px_pretrained_options { dtype: F64.code(), ..loading(0) });
    let harmless = json!({"n_embd": null, "hidden_size": 8, "_note": 1, "is_causal": true});
    check(name, &Folder::configured(name, harmless), loading(0));
    let unknown = Folder::configured(name, json!({"flavour": 3}));
    check(name, &unknown, loading(PX_PRETRAINED_IGNORE_UNKNOWN));
}

#[test]
fn the_padding_token_learns_nothing() {
    let device = Device::open();
    let (model, data) =
        (Model::tiny(&device, "llama-linear"), next_tokens(&device, 1, &[4, 5, 6, 5, 7]));
    for mode in [PX_OVERWRITE, PX_ACCUMULATE] {
        ok(model.try_differentiate(&data, 0, mode, None));
        let table = read_reals(&model.gradient_view(Some(c"model.embed_tokens.weight")));
        let learning = (0..23).filter(|row| table[8 * row..][..8] != [0.0; 8]);
        assert_eq!(learning.collect::<Vec<_>>(), [4, 6]);
    }
}

#[test]
fn each_dropout_rate_acts_in_training_only() {
    let device = Device::open();
    let cases = ["attn_pdrop", "embd_pdrop", "resid_pdrop"].map(|rate| ("gpt2-options", rate));
    for (name, rate) in cases.into_iter().chain([("llama-linear", "attention_dropout")]) {
        let mut rates = match name {
            "gpt2-options" => json!({"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}),
            _ => json!({}),
        };
        rates[rate] = json!(0.5);
        let (folder, data) =
            (Folder::configured(name, rates), Expected::of(name).batch(&device, 0));
        let [model, without] = [0, PX_PRETRAINED_NO_DROPOUT]
            .map(|flags| Model::pretrained(&device, &folder, loading(flags)));
        let [first, second] = [(); 2].map(|()| model.differentiate(&data));
        let plain = [
            without.differentiate(&data),
            model.evaluate(&data).loss,
            produced(|out| model.try_differentiate(&data, PX_PASS_INFERENCE, PX_OVERWRITE, out)),
        ];
        expect_close(rate, &plain, &[Expected::of(name).losses[0]; 3], 1e-5);
        assert!((first - plain[0]).abs() > 1e-4 && first != second, "{rate}");
        expect_close(rate, &logits(&device, &model, name), &expected_logits(name), 1e-5);
    }
}

#[test]
fn from_scratch_needs_no_weights_and_follows_the_seed() {
    let (device, folder) =
        (Device::open(), Folder::configured("gpt2", json!({"initializer_range": 0.1})));
    fs::remove_file(folder.join("model.safetensors")).unwrap();
    let [model, twin, other] = [1, 1, 2].map(|seed| {
        let options = px_pretrained_options { seed, ..loading(PX_PRETRAINED_FROM_SCRATCH) };
        Model::pretrained(&device, &folder, options)
    });
    assert!(model.weights() == twin.weights() && model.weights() != other.weights());
    for (name, mean, deviation) in [
        (c"transformer.wte.weight", 0.0, 0.1),
        (c"transformer.h.1.mlp.c_proj.weight", 0.0, 0.05),
        (c"transformer.h.1.mlp.c_proj.bias", 0.0, 0.0),
        (c"transformer.ln_f.weight", 1.0, 0.0),
    ] {
        let found = mean_and_deviation(&read_reals(&model.parameter(name)));
        let error = (found.0 - mean).abs().max((found.1 - deviation).abs());
        assert!(error <= 0.15 * deviation, "{name:?} has {found:?}");
    }
}

#[test]
fn a_saved_folder_has_the_tensors_that_transformers_wrote() {
    let (device, folder) = (Device::open(), tempfile::tempdir().unwrap());
    for name in ARCHITECTURES.into_iter().chain(SCANNING) {
        let saved = folder.path().join("not/yet").join(name);
        ok(Model::tiny(&device, name).save_pretrained(&saved));
        let files = [&saved, &tiny(name)].map(|own| fs::read(own.join("model.safetensors")));
        let [ours, theirs] = files.each_ref().map(|bytes| {
            let mut tensors = SafeTensors::deserialize(bytes.as_ref().unwrap()).unwrap().tensors();
            tensors.sort_by(|a, b| a.0.cmp(&b.0));
            tensors
        });
        assert!(ours == theirs, "{name}");
        let mut config = read_json(&tiny(name).join("config.json"));
        config["torch_dtype"] = json!("float32");
        assert_eq!(read_json(&saved.join("config.json")), config);
        let file = "generation_config.json";
        assert_eq!(read_json(&saved.join(file)), read_json(&tiny(name).join(file)));
    }
}

/// It is saved over its own folder, where its old shards remain.
#[test]
fn a_changed_model_comes_back_by_way_of_a_clone_a_checkpoint_and_a_folder() {
    let device = Device::open();
    for (name, &dtype) in
        TINY_MODELS.into_iter().zip(FLOATS.iter().chain(&[F32, F64, F16, Bf16, F32, F32]))
    {
        let options = px_pretrained_options { dtype: dtype.code(), ..loading(0) };
        let folder = Folder::of(name);
        let (model, path) = (Model::pretrained(&device, &folder, options), folder.join("state"));
        model.set_weights(&device.random_reals(model.summary().weight_count, -0.5, 0.5));
        ok(model.clone_to(&Device::cpu()).save(None, &path));
        let restored = Model::load(&device, &path).0;
        ok(restored.save_pretrained(&folder));
        let expected = logits(&device, &model, name);
        for copy in [restored, Model::pretrained(&device, &folder, options)] {
            assert_eq!((copy.names(), copy.weights()), (model.names(), model.weights()), "{name}");
            expect_same_reals(name, &logits(&device, &copy, name), &expected);
        }
    }
}

#[test]
fn a_folder_does_not_keep_the_end_tokens_of_the_model_before() {
    let (device, expected) = (Device::open(), Expected::of("gpt2-headless"));
    let source = Folder::configured("gpt2-headless", json!({"eos_token_id": expected.tokens[1]}));
    let used = Folder::of("llama")
        .with("generation_config.json", json!({"eos_token_id": expected.tokens[0]}));
    ok(Model::pretrained(&device, &source, loading(0)).save_pretrained(&used));
    let model = Model::pretrained(&device, &used, loading(0));
    let tokens = model.generate(&expected.prompt, 4, defaults(px_generate_options_init));
    assert_eq!(tokens, expected.tokens[..2]);
}

#[test]
fn saving_needs_a_folder_to_have_come_from_and_one_to_go_to() {
    let (device, folder) = (Device::open(), Folder::of("llama-linear"));
    let built = Network::small().build(&device, F32, 0);
    refused(built.save_pretrained(&folder.join("new")), PX_ERROR_STATE, &["config.json"]);
    assert!(!folder.join("new").exists());
    let status = Model::tiny(&device, "llama-linear").save_pretrained(&folder.join("config.json"));
    refused(status, PX_ERROR_IO, &["config.json"]);
}

/// A download cache's folders are links to files that they share.
#[test]
fn saving_replaces_a_link_and_not_the_file_behind_it() {
    let (device, folder) = (Device::open(), tempfile::tempdir().unwrap());
    let (shared, link) = (folder.path().join("shared"), folder.path().join("model.safetensors"));
    fs::write(&shared, "another model's").unwrap();
    std::os::unix::fs::symlink(&shared, &link).unwrap();
    ok(Model::tiny(&device, "llama-linear").save_pretrained(folder.path()));
    assert_eq!(fs::read(&shared).unwrap(), b"another model's");
    assert!(SafeTensors::deserialize(&fs::read(&link).unwrap()).is_ok());
}
