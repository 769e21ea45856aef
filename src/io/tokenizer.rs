//! A `tokenizer.json`, run by the `tokenizers` crate.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use tokenizers::ModelWrapper;

use super::file::{self, failure};
use super::replace::replace;
use super::{folder, text};
use crate::base::{Context, ErrorKind, Result, ensure, error, expect_room, zeroed};

const FILE: &str = "tokenizer.json";
/// Only transformers reads these, but a saved folder should have them again.
const COMPANIONS: [&str; 3] =
    ["tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];
const MAX_FILE_BYTES: u64 = 128 << 20;
/// More than the crate takes for each byte of text, or each token.
const WORKING_BYTES: usize = 512;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    files: Vec<(&'static str, Vec<u8>)>,
}

impl Tokenizer {
    /// From the file, or from a folder that has it.
    pub fn load(path: &Path) -> Result<Self> {
        let read = |path: &Path| file::read_all(path, MAX_FILE_BYTES).within(path.display());
        let own_path = if path.is_dir() { folder::file_in(path, FILE)? } else { path.to_owned() };
        let mut files = vec![(FILE, Vec::new())];
        let own = text::decode_file(&read(&own_path)?).within(own_path.display())?;
        for name in COMPANIONS.into_iter().filter(|name| path.join(name).is_file()) {
            files.push((name, read(&folder::file_in(path, name)?)?));
        }
        let parse = || {
            // Unlike `from_bytes`, this is compiled in the crate, which is built for size.
            let mut inner: tokenizers::Tokenizer = own.parse()?;
            // They are for batches; text that is cut without a word would be lost.
            inner.with_padding(None).with_truncation(None)?;
            keep_from_caching(&mut inner);
            Ok(inner)
        };
        let inner = attempt(ErrorKind::Format, own.len() / 16, parse)
            .within("not a usable tokenizer")
            .within(own_path.display())?;
        files[0].1 = own.into_bytes();
        Ok(Self { inner, files })
    }

    /// Writes the files that it came from.
    pub fn save(&self, folder: &Path) -> Result {
        folder::create(folder)?;
        self.files.iter().try_for_each(|(name, bytes)| {
            let path = folder.join(name);
            replace(&path, |out| out.write_all(bytes).map_err(failure)).within(path.display())
        })
    }

    pub fn encode(&self, text: &[u8], with_special: bool) -> Result<Vec<i32>> {
        let text = str::from_utf8(text).map_err(|cause| {
            error!(Data, "the text is not UTF-8 at byte {}", cause.valid_up_to())
        })?;
        let encoding =
            attempt(ErrorKind::Data, text.len(), || self.inner.encode_fast(text, with_special))?;
        let mut ids = zeroed(encoding.len())?;
        for (narrow, &id) in ids.iter_mut().zip(encoding.get_ids()) {
            *narrow = i32::try_from(id)
                .map_err(|_| error!(Unsupported, "the token id {id} does not fit 31 bits"))?;
        }
        Ok(ids)
    }

    pub fn decode(&self, ids: &[i32], with_special: bool) -> Result<String> {
        for (position, &id) in ids.iter().enumerate() {
            let is_known = u32::try_from(id).is_ok_and(|id| self.inner.id_to_token(id).is_some());
            ensure!(is_known, Data, "token {position} has the id {id}, which the vocabulary lacks");
        }
        attempt(ErrorKind::Data, ids.len(), || {
            self.inner.decode(bytemuck::cast_slice(ids), !with_special)
        })
    }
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
    expect_room(items.saturating_mul(WORKING_BYTES)).within("the tokenizer")?;
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(outcome) => outcome.map_err(|cause| error!(Data, "{cause}").with_kind(kind)),
        Err(_) => Err(error!(Format, "the parts of {FILE} do not fit together")),
    }
}
