//! A `tokenizer.json`, or one made from a GGUF file, run by the `tokenizers` crate.

mod batch;
mod chat;
mod decoder;
mod files;
mod from_gguf;
mod from_vocabulary;
mod llama;
mod overrides;
mod template;
mod to_gguf;
mod vocabulary;

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use serde_json::Value;
use tokenizers::{
    AddedVocabulary, Encoding, Model, ModelWrapper, OffsetReferential, OffsetType,
    PreTokenizedString, PreTokenizer, PreTokenizerWrapper, Token,
};

pub use self::batch::{BatchOptions, Padded};
use self::batch::{Batching, Defaults, SENTENCE_CONFIGS};
pub use self::chat::{ChatOptions, Ending};
pub use self::decoder::Decoder;
use self::files::{FILE, Files};
pub use self::from_gguf::end_tokens;
use crate::base::{Context, ErrorKind, Result, check_free_memory, ensure, error, zeroed};
use crate::io::folder;

/// More than the crate takes for each byte of text, or each token.
const WORKING_BYTES: usize = 512;
/// The regular expressions give up on a run of a million characters, and the crate then takes all the
/// rest of the text for one word. A word of this length is therefore not trusted.
const MAX_WORD_BYTES: usize = 900_000;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// The added tokens, of which only those that are not special are looked for in a text.
    plain_vocabulary: AddedVocabulary,
    control_tokens: HashSet<u32>,
    defaults: Defaults,
    files: Files,
}

#[derive(Clone, Copy)]
pub struct EncodeOptions {
    /// Whether to add the tokens that the model expects around a text.
    pub adds_special: bool,
    /// Whether text that spells a control token becomes that token.
    pub parses_control: bool,
}

impl Tokenizer {
    /// From the file, from a folder that has it, or from a GGUF file.
    pub fn load(path: &Path) -> Result<Self> {
        let files = Files::read(path)?;
        let llama_options = files.options()?.filter(llama::Options::is_llama);
        let options: Value = files.options()?.unwrap_or_default();
        let [transformer, general] = SENTENCE_CONFIGS.map(|name| match path.join(name).is_file() {
            true => folder::read_json(path, name),
            false => Ok(Value::Null),
        });
        let (sentences, mut batching) = ([transformer?, general?], Batching::default());
        let parse = || {
            // Unlike `from_bytes`, this is compiled in `tokenizers`, which is built for speed.
            let mut inner: tokenizers::Tokenizer = files.text.parse()?;
            batching.padding = inner.get_padding().map(|own| own.pad_id);
            batching.side = inner.get_truncation().map(|own| own.direction);
            // They are for batches; text that is cut without a word would be lost.
            inner.with_padding(None).with_truncation(None)?;
            keep_from_caching(&mut inner);
            llama_options.map_or(Ok(()), |options| options.apply(&mut inner))?;
            overrides::apply(&options, &mut inner)?;
            if sentences[0]["do_lower_case"] == true {
                overrides::lower_case(&mut inner)?;
            }
            Ok(inner)
        };
        let inner = attempt(ErrorKind::Format, files.text.len() / 16, parse)
            .within("not a usable tokenizer.json")
            .within(files.path.display())?;
        let mut plain_vocabulary = inner.get_added_vocabulary().clone();
        plain_vocabulary.set_encode_special_tokens(true);
        let added = plain_vocabulary.get_added_tokens_decoder().iter();
        let control_tokens = added.filter(|(_, token)| token.special).map(|(&id, _)| id).collect();
        let defaults = Defaults::read(path, &files, &inner, batching, &sentences)?;
        Ok(Self { inner, plain_vocabulary, control_tokens, defaults, files })
    }

    /// Writes the files that it came from.
    pub fn save(&self, folder: &Path) -> Result {
        self.files.save(folder)
    }

    pub fn encode(&self, text: &[u8], options: EncodeOptions) -> Result<Vec<i32>> {
        let text = str::from_utf8(text).map_err(|cause| {
            error!(Data, "the text is not UTF-8 at byte {}", cause.valid_up_to())
        })?;
        let encoding = attempt(ErrorKind::Data, text.len(), || {
            self.inner.post_process(self.split(text, 0, options)?, None, options.adds_special)
        })?;
        narrow_ids(&encoding)
    }

    /// The tokens of a text, without the special ones around it. The crate's own `encode` takes these steps
    /// too, but fixes the choice about control tokens for all threads.
    fn split(
        &self,
        text: &str,
        token_type: u32,
        options: EncodeOptions,
    ) -> tokenizers::Result<Encoding> {
        let inner = &self.inner;
        let added = if options.parses_control {
            inner.get_added_vocabulary()
        } else {
            &self.plain_vocabulary
        };
        let words = added.extract_and_normalize(inner.get_normalizer(), text);
        self.tokenize(text, words, token_type, options.parses_control)
    }

    /// The rest of [`Self::split`], once the added tokens have been found.
    fn tokenize(
        &self,
        text: &str,
        mut words: PreTokenizedString,
        token_type: u32,
        parses_control: bool,
    ) -> tokenizers::Result<Encoding> {
        let inner = &self.inner;
        if let Some(splitter) = inner.get_pre_tokenizer() {
            splitter.pre_tokenize(&mut words)?;
            if text.len() > MAX_WORD_BYTES && uses_regex(splitter) {
                check_word_lengths(text, &words)?;
            }
        }
        words.tokenize(|word| {
            let tokens = inner.get_model().tokenize(word.get())?;
            if parses_control { Ok(tokens) } else { self.spell_out(word.get(), tokens) }
        })?;
        words.into_encoding(None, token_type, OffsetType::None)
    }

    /// A model may have control tokens among its ordinary pieces, as Unigram does. Where a word spells
    /// one, its characters are encoded one by one.
    fn spell_out(&self, word: &str, tokens: Vec<Token>) -> tokenizers::Result<Vec<Token>> {
        let is_spelled = |Token { id, offsets: (start, end), .. }: &Token| {
            self.control_tokens.contains(id)
                && self.inner.id_to_token(*id).as_deref() == word.get(*start..*end)
        };
        if !tokens.iter().any(is_spelled) {
            return Ok(tokens);
        }
        let mut plain = Vec::new();
        for token in tokens {
            if !is_spelled(&token) {
                plain.push(token);
                continue;
            }
            for character in word[token.offsets.0..token.offsets.1].split_inclusive(|_| true) {
                let parts = self.inner.get_model().tokenize(character)?;
                plain
                    .extend(parts.into_iter().map(|part| Token { offsets: token.offsets, ..part }));
            }
        }
        Ok(plain)
    }

    /// An id past the vocabulary has no text. A model whose table is padded can emit one.
    pub fn decode(&self, ids: &[i32], with_special: bool) -> Result<String> {
        check_ids(ids)?;
        attempt(ErrorKind::Data, ids.len(), || {
            self.inner.decode(bytemuck::cast_slice(ids), !with_special)
        })
    }
}

fn check_ids(ids: &[i32]) -> Result {
    for (position, &id) in ids.iter().enumerate() {
        ensure!(id >= 0, Data, "token {position} has the id {id}, expected at least 0");
    }
    Ok(())
}

fn narrow_ids(encoding: &Encoding) -> Result<Vec<i32>> {
    let mut ids = zeroed(encoding.len())?;
    for (narrow, &id) in ids.iter_mut().zip(encoding.get_ids()) {
        *narrow = i32::try_from(id)
            .map_err(|_| error!(Unsupported, "the token id {id} does not fit in 31 bits"))?;
    }
    Ok(ids)
}

fn any_step(splitter: &PreTokenizerWrapper, test: fn(&PreTokenizerWrapper) -> bool) -> bool {
    match splitter {
        PreTokenizerWrapper::Sequence(steps) => {
            steps.as_ref().iter().any(|step| any_step(step, test))
        }
        step => test(step),
    }
}

fn uses_regex(splitter: &PreTokenizerWrapper) -> bool {
    any_step(splitter, |step| {
        matches!(step, PreTokenizerWrapper::ByteLevel(_) | PreTokenizerWrapper::Split(_))
    })
}

/// See [`MAX_WORD_BYTES`]. A run of letters is matched without backtracking, at any length.
fn check_word_lengths(text: &str, words: &PreTokenizedString) -> tokenizers::Result<()> {
    for (_, (start, end), _) in words.get_splits(OffsetReferential::Original, OffsetType::Byte) {
        if end - start > MAX_WORD_BYTES
            && !text.get(start + 1..end).is_some_and(|rest| rest.chars().all(char::is_alphanumeric))
        {
            let cause = format!(
                "the text has a run of more than {MAX_WORD_BYTES} bytes of white space or other like characters at byte {start}, which cannot be split into words: encode it in pieces"
            );
            return Err(cause.into());
        }
    }
    Ok(())
}

/// BPE caches words in each thread that encodes, and never frees them, not even with the tokenizer.
/// It caches none with dropout, and at a negative rate that drops nothing. But dropout also turns off
/// `ignore_merges`, so there the cache gets no room, and only its empty table stays behind.
fn keep_from_caching(tokenizer: &mut tokenizers::Tokenizer) {
    if let ModelWrapper::BPE(bpe) = tokenizer.get_model()
        && bpe.dropout.is_none_or(|rate| rate == 0.0)
    {
        let mut uncached = bpe.clone();
        match bpe.ignore_merges {
            true => uncached.resize_cache(0),
            false => uncached.dropout = Some(-1.0),
        }
        tokenizer.with_model(uncached);
    }
}

/// The crate aborts when memory runs out, so room for its items is asked for first. It panics on
/// some files that contradict themselves, which is their fault and no bug.
fn attempt<R>(
    kind: ErrorKind,
    items: usize,
    work: impl FnOnce() -> tokenizers::Result<R>,
) -> Result<R> {
    check_free_memory(items.saturating_mul(WORKING_BYTES)).within("the tokenizer")?;
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(outcome) => outcome.map_err(|cause| error!(Data, "{cause}").with_kind(kind)),
        Err(_) => Err(error!(Format, "the parts of {FILE} are inconsistent")),
    }
}
