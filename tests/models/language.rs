//! The calls of language models, and the tiny ones in tests/data.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::fs;
use std::path::{Path, PathBuf};

use pulsatrix::*;
use serde_json::Value;

use crate::calls::*;
use crate::support::{Layout::Packed, *};

pub const ARCHITECTURES: [&str; 2] = ["gpt2", "llama"];
/// Those without attention.
pub const SCANNING: [&str; 2] = ["mamba", "rwkv"];
pub const TINY_MODELS: [&str; 13] = [
    "gpt2",
    "llama",
    "gpt2-options",
    "gpt2-headless",
    "llama-options",
    "llama-linear",
    "mistral",
    "qwen2",
    "qwen3",
    "mamba",
    "rwkv",
    "mamba-options",
    "rwkv-options",
];

pub fn tiny(name: &str) -> PathBuf {
    Path::new("tests/data").join(name)
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// What transformers gave; tests/data/README.md describes it.
#[derive(serde::Deserialize)]
pub struct Expected {
    pub ids: Vec<i32>,
    pub prompt: Vec<i32>,
    pub tokens: Vec<i32>,
    pub losses: Vec<f64>,
    pub bf16_error: f64,
    pub f16_error: f64,
    pub encodings: BTreeMap<String, Vec<i32>>,
}

impl Expected {
    pub fn of(name: &str) -> Self {
        serde_json::from_value(read_json(&tiny(name).join("expected.json"))).unwrap()
    }

    pub fn batch(&self, device: &Device, step: usize) -> Data {
        next_tokens(device, 2, &self.ids[12 * step..][..13])
    }
}

pub fn token_rows(device: &Device, rows: usize, ids: &[i32]) -> Tensor {
    let values: Vec<_> = ids.iter().map(|&id| id.into()).collect();
    device.integers(I32, &[rows, ids.len() / rows], Packed, &values)
}

/// Each id but the last is an input, whose target is the next.
pub fn next_tokens(device: &Device, rows: usize, ids: &[i32]) -> Data {
    let [inputs, targets] =
        [&ids[..ids.len() - 1], &ids[1..]].map(|ids| token_rows(device, rows, ids));
    Data::new(vec![inputs], targets, PX_LOSS_CROSS_ENTROPY)
}

pub fn random_ids(device: &Device, count: usize, vocabulary: u64) -> Vec<i32> {
    (0..count).map(|_| (device.random_word() % vocabulary) as i32).collect()
}

/// A copy of a tiny model's folder, to alter.
pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn of(name: &str) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        for entry in fs::read_dir(tiny(name)).unwrap().map(Result::unwrap) {
            fs::write(folder.join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
        }
        folder
    }

    /// Sets some entries of a JSON file.
    pub fn with(self, file: &str, entries: Value) -> Self {
        let mut all = read_json(&self.join(file));
        all.as_object_mut().unwrap().extend(entries.as_object().unwrap().clone());
        fs::write(self.join(file), all.to_string()).unwrap();
        self
    }

    pub fn configured(name: &str, options: Value) -> Self {
        Self::of(name).with("config.json", options)
    }
}

impl std::ops::Deref for Folder {
    type Target = Path;

    fn deref(&self) -> &Path {
        self.0.path()
    }
}

pub fn loading(flags: u64) -> px_pretrained_options {
    px_pretrained_options { flags, ..defaults(px_pretrained_options_init) }
}

/// Without end tokens.
pub fn greedy() -> px_generate_options {
    px_generate_options { flags: PX_GENERATE_IGNORE_END, ..defaults(px_generate_options_init) }
}

pub fn sampled(seed: u64) -> px_generate_options {
    px_generate_options { temperature: 1.0, seed, ..greedy() }
}

pub fn attending(causal: u32) -> px_attention_options {
    px_attention_options { causal, ..defaults(px_attention_options_init) }
}

pub type Listener<'a> = &'a mut dyn FnMut(i32) -> px_status;

pub struct Generated {
    pub status: px_status,
    /// All that were written, even by a call that failed.
    pub tokens: Vec<i32>,
    pub result: px_generation,
}

impl Model {
    pub fn try_pretrained(
        device: &Device,
        folder: &Path,
        options: px_pretrained_options,
        out: Out<*mut px_model>,
    ) -> px_status {
        // SAFETY: a string and a struct.
        unsafe { px_model_load_pretrained(device.handle, c_path(folder).as_ptr(), &options, out) }
    }

    #[track_caller]
    pub fn pretrained(device: &Device, folder: &Path, options: px_pretrained_options) -> Self {
        Self(produced(|out| Self::try_pretrained(device, folder, options, out)))
    }

    /// Without dropout.
    pub fn tiny(device: &Device, name: &str) -> Self {
        Self::pretrained(device, &tiny(name), loading(PX_PRETRAINED_NO_DROPOUT))
    }

    pub fn with_precision(self, precision: px_precision) -> Self {
        ok(px_model_set_precision(self.0, precision));
        self
    }

    pub fn save_pretrained(&self, folder: &Path) -> px_status {
        // SAFETY: a string.
        unsafe { px_model_save_pretrained(self.0, c_path(folder).as_ptr()) }
    }

    pub fn tokens(&self, max_length: i64) -> px_node {
        produced(|out| px_model_tokens(self.0, max_length, out))
    }

    /// Its table is "table.weight".
    pub fn try_embedding(
        &self,
        positions: Option<&CStr>,
        tokens: px_node,
        [rows, channels]: [i64; 2],
        out: Out<px_node>,
    ) -> px_status {
        let (name, positions) = (c"table".as_ptr(), pointer(positions));
        // SAFETY: a string, and a string or NULL.
        unsafe { px_model_embedding(self.0, name, positions, tokens, rows, channels, out) }
    }

    pub fn embedding(&self, positions: Option<&CStr>, tokens: px_node, shape: [i64; 2]) -> px_node {
        produced(|out| self.try_embedding(positions, tokens, shape, out))
    }

    pub fn try_tied(&self, input: px_node, weight: &CStr, out: Out<px_node>) -> px_status {
        // SAFETY: a string.
        unsafe { px_model_tied_dense(self.0, input, weight.as_ptr(), out) }
    }

    pub fn tied_head(&self, input: px_node) -> px_node {
        produced(|out| self.try_tied(input, c"table.weight", out))
    }

    pub fn rms_norm(&self, input: px_node, eps: f64) -> px_node {
        // SAFETY: the name may be NULL.
        produced(|out| unsafe { px_model_rms_norm(self.0, pointer(None), input, eps, out) })
    }

    pub fn try_rope(
        &self,
        input: px_node,
        heads: i64,
        options: px_rope_options,
        out: Out<px_node>,
    ) -> px_status {
        // SAFETY: a struct.
        unsafe { px_model_rope(self.0, input, heads, &options, out) }
    }

    pub fn try_attention(
        &self,
        [q, k, v, mask]: [px_node; 4],
        [heads, key_heads]: [i64; 2],
        options: px_attention_options,
        out: Out<px_node>,
    ) -> px_status {
        // SAFETY: a struct.
        unsafe { px_model_attention(self.0, q, k, v, mask, heads, key_heads, &options, out) }
    }

    pub fn attention(
        &self,
        inputs: [px_node; 4],
        heads: [i64; 2],
        options: px_attention_options,
    ) -> px_node {
        produced(|out| self.try_attention(inputs, heads, options, out))
    }

    /// A poisoned output for as many rows and positions as the first input has.
    pub fn output_for(&self, device: &Device, inputs: &[Tensor]) -> Tensor {
        let longest = produced(|out| px_model_output_shape(self.0, 0, out));
        let shape = [inputs[0].shape[0], inputs[0].shape[1], longest.shape[2] as usize];
        device.poisoned(DTYPES[longest.dtype as usize], &shape, Packed)
    }

    pub fn predict_sequences(&self, device: &Device, inputs: &[Tensor]) -> Vec<f64> {
        let output = self.output_for(device, inputs);
        ok(self.try_predict(&views(inputs), &[output.raw]));
        output.reals()
    }

    pub fn forward_sequences(&self, device: &Device, inputs: &[Tensor], flags: u64) -> Vec<f64> {
        let output = self.output_for(device, inputs);
        ok(self.try_forward(&views(inputs), flags, &[output.raw]));
        output.reals()
    }

    pub fn try_generate(
        &self,
        prompt: &[i32],
        max_tokens: usize,
        options: px_generate_options,
        mut listen: Listener,
    ) -> Generated {
        const UNWRITTEN: i32 = -7;
        unsafe extern "C" fn relay(user: *mut c_void, token: i32) -> px_status {
            // SAFETY: `user` is the listener below.
            caught(|| unsafe { (*user.cast::<Listener>())(token) })
        }
        let options = px_generate_options {
            on_token: Some(relay),
            on_token_user: (&raw mut listen).cast(),
            ..options
        };
        let (mut tokens, mut result) = (vec![UNWRITTEN; max_tokens + 1], results());
        // SAFETY: arrays with their counts, and two structs.
        let status = unsafe {
            let (first, count, out) = (prompt.as_ptr(), prompt.len(), tokens.as_mut_ptr());
            px_model_generate(self.0, first, count, max_tokens, &options, out, &raw mut result)
        };
        tokens.retain(|&token| token != UNWRITTEN);
        assert!(status != PX_OK || result.token_count == tokens.len());
        Generated { status, tokens, result }
    }

    #[track_caller]
    pub fn generate(&self, prompt: &[i32], count: usize, options: px_generate_options) -> Vec<i32> {
        let generated = self.try_generate(prompt, count, options, &mut |_| PX_OK);
        ok(generated.status);
        generated.tokens
    }
}
