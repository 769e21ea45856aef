//! Several texts, or pairs of texts, as rows of one length.

use std::path::Path;

use serde_json::Value;
use tokenizers::{Encoding, PostProcessor, TruncationDirection};

use super::files::Files;
use super::{EncodeOptions, Tokenizer, attempt};
use crate::base::{Context, ErrorKind, Result, ensure, error, reserve, zeroed};
use crate::io::folder;

pub const SENTENCE_CONFIGS: [&str; 2] =
    ["sentence_bert_config.json", "config_sentence_transformers.json"];
/// transformers writes a huge number for a model without a limit.
const NO_LIMIT: u64 = 1 << 31;

/// The fields of `px_encode_options`, which documents them.
pub struct BatchOptions {
    pub encode: EncodeOptions,
    pub max_length: Option<usize>,
    pub truncates: bool,
    pub pads_to_max_length: bool,
    pub pads_left: bool,
}

/// Each has `length` entries for every text.
pub struct Padded {
    pub length: usize,
    /// The ids, the attention mask and the token types.
    pub columns: [Vec<i32>; 3],
}

/// What a tokenizer's folder says about batches.
pub struct Defaults {
    padding: u32,
    context: Option<usize>,
    /// The length to which sentence-transformers truncates.
    sentence_length: Option<usize>,
    /// Where a text that is too long is cut.
    side: TruncationDirection,
    /// What sentence-transformers puts before every text.
    pub prompt: String,
}

/// The id that tokenizer.json pads with, and the side on which it truncates.
#[derive(Default)]
pub struct Batching {
    pub padding: Option<u32>,
    pub side: Option<TruncationDirection>,
}

impl Defaults {
    /// The last argument has the contents of [`SENTENCE_CONFIGS`].
    pub fn read(
        path: &Path,
        files: &Files,
        inner: &tokenizers::Tokenizer,
        Batching { padding, side }: Batching,
        [transformer, general]: &[Value; 2],
    ) -> Result<Self> {
        let limit = |file: &Value, name: &str| {
            file[name]
                .as_u64()
                .filter(|length| (1..NO_LIMIT).contains(length))
                .map(|length| length as usize)
        };
        let id_of = |role: &str| {
            Result::Ok(files.special_token(role)?.and_then(|token| inner.token_to_id(&token)))
        };
        let usual = ["[PAD]", "<pad>"].into_iter().find_map(|token| inner.token_to_id(token));
        let options: Value = files.options()?.unwrap_or_default();
        let prompt = general["default_prompt_name"].as_str().map(|name| &general["prompts"][name]);
        Ok(Self {
            padding: id_of("pad_token")?.or(padding).or(usual).or(id_of("eos_token")?).unwrap_or(0),
            context: limit(&options, "model_max_length")
                .or(limit(&options, "max_len"))
                .or_else(|| positions_in(path)),
            sentence_length: limit(transformer, "max_seq_length"),
            side: match options["truncation_side"].as_str() {
                Some("left") => TruncationDirection::Left,
                Some(_) => TruncationDirection::Right,
                None => side.unwrap_or_default(),
            },
            prompt: prompt.and_then(Value::as_str).unwrap_or_default().to_owned(),
        })
    }
}

/// The context of the model in the folder. A config.json that cannot be read is no fault of the tokenizer.
fn positions_in(folder: &Path) -> Option<usize> {
    let config: Value = folder::read_json(folder, "config.json").ok()?;
    let positions = config["max_position_embeddings"].as_u64().or(config["n_positions"].as_u64())?;
    // RoBERTa's positions start after its padding token.
    let is_roberta = config["model_type"].as_str().is_some_and(|name| name.ends_with("roberta"));
    let unused =
        if is_roberta { config["pad_token_id"].as_u64().unwrap_or(1).saturating_add(1) } else { 0 };
    positions
        .checked_sub(unused)
        .filter(|length| (1..NO_LIMIT).contains(length))
        .map(|length| length as usize)
}

impl Tokenizer {
    /// `pairs` is empty, or has the second text of each row.
    pub fn encode_batch(
        &self,
        texts: &[&str],
        pairs: &[&str],
        options: &BatchOptions,
    ) -> Result<Padded> {
        ensure!(
            pairs.is_empty() || pairs.len() == texts.len(),
            Argument,
            "there are {} texts and {} pairs, expected a pair for each text or none",
            texts.len(),
            pairs.len()
        );
        let Defaults { padding, context, sentence_length, .. } = self.defaults;
        let limit =
            options.max_length.or(sentence_length.filter(|_| options.truncates)).or(context);
        ensure!(
            limit.is_some() || !(options.truncates || options.pads_to_max_length),
            Argument,
            "max_length is 0, and the tokenizer's folder does not give the model's context length"
        );
        let mut rows = Vec::new();
        reserve(&mut rows, texts.len())?;
        for (index, text) in texts.iter().enumerate() {
            let row = self.encode_row(text, pairs.get(index).copied(), limit, options);
            rows.push(row.within(format_args!("text {index}"))?);
        }

        let longest = rows.iter().map(Vec::len).max().unwrap_or(0);
        let length = limit.filter(|_| options.pads_to_max_length).unwrap_or(longest);
        let count = length
            .checked_mul(rows.len())
            .ok_or_else(|| error!(OutOfMemory, "the batch overflows the address space"))?;
        let [mut ids, mut mask, mut types] =
            [zeroed::<i32>(count)?, zeroed(count)?, zeroed(count)?];
        ids.fill(narrow(padding)?);
        for (index, row) in rows.iter().enumerate() {
            let start = index * length + if options.pads_left { length - row.len() } else { 0 };
            for (position, &[id, token_type]) in (start..).zip(row) {
                (ids[position], mask[position], types[position]) =
                    (narrow(id)?, 1, narrow(token_type)?);
            }
        }
        Ok(Padded { length, columns: [ids, mask, types] })
    }

    /// The id and the type of each token.
    fn encode_row(
        &self,
        text: &str,
        pair: Option<&str>,
        limit: Option<usize>,
        &BatchOptions { encode, truncates, .. }: &BatchOptions,
    ) -> Result<Vec<[u32; 2]>> {
        let Defaults { prompt, side, .. } = &self.defaults;
        let bytes = prompt.len() + text.len() + pair.map_or(0, str::len) + 1;
        let (mut first, mut second) = attempt(ErrorKind::Data, bytes, || {
            Ok((
                self.split(&[prompt, text].concat(), 0, encode)?,
                pair.map(|pair| self.split(pair, 1, encode)).transpose()?,
            ))
        })?;
        let processor = self.inner.get_post_processor().filter(|_| encode.adds_special);
        let special = processor.map_or(0, |own| own.added_tokens(pair.is_some()));
        let lengths = [first.len(), second.as_ref().map_or(0, Encoding::len)];
        let total = special + lengths[0] + lengths[1];
        if let Some(limit) = limit.filter(|&limit| total > limit) {
            ensure!(
                truncates,
                Data,
                "{:?} has {total} tokens, more than the context of {limit}: set truncate, or shorten it",
                opening(text)
            );
            ensure!(
                limit > special,
                Argument,
                "max_length is {limit}, which leaves no room beside {special} special tokens"
            );
            let kept = longest_first(lengths, limit - special);
            for (encoding, len) in [&mut first].into_iter().chain(&mut second).zip(kept) {
                encoding.truncate(len, 0, *side);
                encoding.take_overflowing();
            }
        }
        let whole = attempt(ErrorKind::Data, total, || {
            self.inner.post_process(first, second, encode.adds_special)
        })?;
        Ok(whole
            .get_ids()
            .iter()
            .zip(whole.get_type_ids())
            .map(|(&id, &token_type)| [id, token_type])
            .collect())
    }
}

/// The lengths to which transformers cuts two texts that exceed `room`. The shorter keeps up to half of it.
fn longest_first([first, second]: [usize; 2], room: usize) -> [usize; 2] {
    let shorter = first.min(second).min(room / 2);
    if first > second { [room - shorter, shorter] } else { [shorter, room - shorter] }
}

fn opening(text: &str) -> String {
    let shown: String = text.chars().take(40).collect();
    if shown.len() < text.len() { shown + "..." } else { shown }
}

fn narrow(id: u32) -> Result<i32> {
    i32::try_from(id).map_err(|_| error!(Unsupported, "the token id {id} does not fit in 31 bits"))
}
