//! The options of a `config.json`. Each is taken out as it is read, so that none can be overlooked.

use serde_json::{Map, Value};

use super::{Head, Surroundings};
use crate::base::log::{Level, log};
use crate::base::{Error, Result, ensure, error};
use crate::graph::MAX_NODES;
use crate::ops::elementwise::UnaryOp;

pub type Json = Map<String, Value>;

/// They describe the file, another task's head, or how transformers runs or generates by default.
const NO_EFFECT: &str = "transformers_version transformers.js_config torch_dtype dtype use_cache \
    bos_token_id eos_token_id pad_token_id sep_token_id id2label label2id num_labels problem_type finetuning_task \
    tokenizer_class task_specific_params gradient_checkpointing attn_implementation return_dict output_past \
    output_attentions output_hidden_states chunk_size_feed_forward torchscript use_bfloat16 tf_legacy_loss \
    max_length min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature \
    top_k top_p typical_p repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size \
    num_return_sequences";

/// transformers reads these for any model, and they would change what it computes.
const NOT_IMPLEMENTED: &str = "quantization_config add_cross_attention is_encoder_decoder pruned_heads \
    sliding_window attention_chunk_size per_layer_config kv_sharing_modes transformers_weights";

#[derive(Clone)]
pub struct Config {
    left: Json,
    /// With a dot, for the options inside another one.
    path: String,
    pub has_dropout: bool,
    /// Whether to go on without an option that has an effect, but is not implemented.
    pub ignores_unknown: bool,
    /// Of an encoder.
    pub head: Head,
    pub surroundings: Surroundings,
}

impl Config {
    pub fn new(options: Json) -> Self {
        Self {
            left: options,
            path: String::new(),
            has_dropout: true,
            ignores_unknown: false,
            head: Head::None,
            surroundings: Surroundings::default(),
        }
    }

    /// The first of the names that is there and not null; the others are its aliases.
    fn take<T>(
        &mut self,
        names: &str,
        expected: &str,
        read: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let present = names.split(' ').filter_map(|name| {
            Some((name, self.left.remove(name).filter(|value| !value.is_null())?))
        });
        let present: Vec<_> = present.collect();
        let (path, Some((name, value))) = (&self.path, present.first()) else { return Ok(None) };
        if let Some((other, _)) = present.iter().find(|(_, other)| other != value) {
            return Err(error!(
                Format,
                "{path}{name} and {path}{other} are aliases, but their values differ"
            ));
        }
        read(value)
            .map(Some)
            .ok_or_else(|| error!(Format, "{path}{name} is {value}, expected {expected}"))
    }

    /// A negative one counts from the end.
    pub fn index(&mut self, names: &str, count: usize) -> Result<Option<usize>> {
        let count = count as i64;
        let read = |value: &Value| value.as_i64().filter(|index| (-count..count).contains(index));
        let index = self.take(names, &format!("an index into a list of {count}"), read)?;
        Ok(index.map(|index| index.rem_euclid(count) as usize))
    }

    pub fn size(&mut self, names: &str, default: usize) -> Result<usize> {
        let read = |value: &Value| value.as_u64().filter(|size| (1..1 << 31).contains(size));
        Ok(self
            .take(names, "an integer from 1 to 2^31 - 1", read)?
            .map_or(default, |size| size as usize))
    }

    /// A size that may be 0.
    pub fn count(&mut self, name: &str, default: usize) -> Result<usize> {
        match self.left.get(name).and_then(Value::as_u64) {
            Some(0) => Ok(self.left.remove(name).map_or(default, |_| 0)),
            _ => self.size(name, default),
        }
    }

    pub fn sizes<const N: usize>(&mut self, name: &str, default: [usize; N]) -> Result<[usize; N]> {
        let read = |value: &Value| sizes_in(value)?.try_into().ok();
        Ok(self.take(name, &format!("{N} positive integers"), read)?.unwrap_or(default))
    }

    pub fn size_list(&mut self, name: &str, default: &[usize]) -> Result<Vec<usize>> {
        let sizes = self.take(name, "a list of positive integers", sizes_in)?;
        Ok(sizes.unwrap_or_else(|| default.to_vec()))
    }

    /// A height and a width, or one number for both.
    pub fn sides(&mut self, name: &str, default: usize) -> Result<[usize; 2]> {
        match self.peek(name).is_some_and(Value::is_array) {
            true => self.sizes(name, [default; 2]),
            false => self.size(name, default).map(|side| [side; 2]),
        }
    }

    /// Looks at an option that is there and not null, without taking it.
    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.left.get(name).filter(|value| !value.is_null())
    }

    /// A number of blocks. One that cannot fit is refused before any is built.
    pub fn blocks(&mut self, names: &str, default: usize) -> Result<usize> {
        let count = self.size(names, default)?;
        ensure!(
            count < MAX_NODES / 4,
            Unsupported,
            "{count} blocks are too many: a model has at most {MAX_NODES} nodes"
        );
        Ok(count)
    }

    pub fn real(&mut self, name: &str, default: f64) -> Result<f64> {
        let read = |value: &Value| value.as_f64().filter(|&real| real >= 0.0);
        self.take(name, "a number of at least 0", read).map(|real| real.unwrap_or(default))
    }

    /// Without a default it must be there.
    pub fn positive(&mut self, name: &str, default: Option<f64>) -> Result<f64> {
        let read = |value: &Value| value.as_f64().filter(|real| (1e-30..=1e30).contains(real));
        let found = self.take(name, "a number from 1e-30 to 1e30", read)?;
        found.or(default).ok_or_else(|| error!(Format, "{}{name} is missing", self.path))
    }

    pub fn dropout(&mut self, name: &str, default: f64) -> Result<f64> {
        let rate = self.take(name, "a rate from 0 to 1", |value| {
            value.as_f64().filter(|rate| (0.0..=1.0).contains(rate))
        })?;
        Ok(if self.has_dropout { rate.unwrap_or(default) } else { 0.0 })
    }

    /// For a kind of dropout that is not implemented.
    pub fn refuse_training_rate(&mut self, name: &str) -> Result {
        let advice = "it only acts in training, so load with PX_PRETRAINED_NO_DROPOUT";
        match self.dropout(name, 0.0)? {
            0.0 => Ok(()),
            rate => Err(self.not_implemented(name, rate).advising(advice)),
        }
    }

    pub fn flag(&mut self, name: &str, default: bool) -> Result<bool> {
        self.take(name, "true or false", Value::as_bool).map(|flag| flag.unwrap_or(default))
    }

    pub fn text(&mut self, names: &str) -> Result<Option<String>> {
        self.take(names, "a string", |value| value.as_str().map(str::to_owned))
    }

    pub fn texts(&mut self, name: &str) -> Result<Vec<String>> {
        let read = |value: &Value| {
            value.as_array()?.iter().map(|text| text.as_str().map(str::to_owned)).collect()
        };
        self.take(name, "a list of strings", read).map(Option::unwrap_or_default)
    }

    pub fn reals(&mut self, name: &str, default: &[f64]) -> Result<Vec<f64>> {
        let read = |value: &Value| value.as_array()?.iter().map(Value::as_f64).collect();
        Ok(self.take(name, "a list of numbers", read)?.unwrap_or_else(|| default.to_vec()))
    }

    /// The options inside one.
    pub fn nested(&mut self, names: &str) -> Result<Self> {
        let name = names
            .split(' ')
            .find(|name| self.left.get(*name).is_some_and(|value| !value.is_null()));
        let left =
            self.take(names, "an object", |value| value.as_object().cloned())?.unwrap_or_default();
        Ok(Self { left, path: format!("{}{}.", self.path, name.unwrap_or_default()), ..*self })
    }

    pub fn activation(&mut self, name: &str, default: &str) -> Result<UnaryOp> {
        Ok(match self.text(name)?.as_deref().unwrap_or(default) {
            "gelu" | "gelu_python" => UnaryOp::Gelu,
            "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" | "gelu_python_tanh"
            | "gelu_accurate" => UnaryOp::GeluTanh,
            "silu" | "swish" => UnaryOp::Silu,
            "relu" => UnaryOp::Relu,
            "sigmoid" => UnaryOp::Sigmoid,
            "tanh" => UnaryOp::Tanh,
            "linear" => UnaryOp::Identity,
            other => return Err(self.not_implemented(name, format_args!("{other:?}"))),
        })
    }

    pub fn not_implemented(&self, name: &str, value: impl std::fmt::Display) -> Error {
        error!(Unsupported, "{}{name} is {value}, which is not implemented", self.path)
    }

    /// For options that change nothing in what the model computes.
    pub fn skip(&mut self, names: &str) {
        names.split(' ').for_each(|name| drop(self.left.remove(name)));
    }

    /// For a value that stands for an option's default.
    pub fn skip_if(&mut self, name: &str, default: impl Into<Value>) {
        if self.left.get(name) == Some(&default.into()) {
            self.left.remove(name);
        }
    }

    pub fn skip_if_at_least(&mut self, name: &str, least: usize) {
        if self.left.get(name).and_then(Value::as_u64).is_some_and(|value| value >= least as u64) {
            self.left.remove(name);
        }
    }

    /// For an option whose null does not stand for its default.
    pub fn is_null(&self, name: &str) -> bool {
        self.left.get(name).is_some_and(Value::is_null)
    }

    /// Whether the option is there and switched on.
    pub fn has(&self, name: &str) -> bool {
        self.left.get(name).is_some_and(|value| !is_off(value))
    }

    /// Ends the reading. The options left are those that the model's own library never reads either.
    pub fn finish(mut self) -> Result {
        self.skip(NO_EFFECT);
        self.refuse(|name| NOT_IMPLEMENTED.split_whitespace().any(|known| known == name))?;
        for (name, _) in self.switched_on() {
            log(
                Level::Warning,
                format_args!("config.json: the option {}{name} is ignored", self.path),
            );
        }
        Ok(())
    }

    /// Refuses the options that are selected and have not been read, unless they are switched off.
    pub fn refuse(&self, selects: impl Fn(&str) -> bool) -> Result {
        let found = self.switched_on().find(|(name, _)| !self.ignores_unknown && selects(name));
        found.map_or(Ok(()), |(name, value)| Err(self.not_implemented(name, value)))
    }

    fn switched_on(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.left.iter().filter(|(name, value)| !name.starts_with('_') && !is_off(value))
    }
}

fn sizes_in(value: &Value) -> Option<Vec<usize>> {
    let size = |value: &Value| value.as_u64().filter(|size| (1..1 << 31).contains(size));
    value.as_array()?.iter().map(|value| Some(size(value)? as usize)).collect()
}

fn is_off(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::Array(list) => list.is_empty(),
        Value::Object(options) => options.is_empty(),
        _ => false,
    }
}

pub fn expect_multiple((name, value): (&str, usize), (of_name, of): (&str, usize)) -> Result {
    ensure!(
        value.is_multiple_of(of),
        Format,
        "{name} is {value}, expected a multiple of {of_name} ({of})"
    );
    Ok(())
}
