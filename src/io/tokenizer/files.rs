//! The files that make up a tokenizer, kept so that they can be saved again.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::from_gguf;
use crate::base::{Context, Result};
use crate::io::file::{self, failure};
use crate::io::gguf::{self, Metadata};
use crate::io::replace::replace;
use crate::io::replace_together::replace_together;
use crate::io::{folder, json, text};

pub const FILE: &str = "tokenizer.json";
const OPTIONS: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";
/// transformers reads these along with the file.
const COMPANIONS: [&str; 5] =
    [OPTIONS, "special_tokens_map.json", "added_tokens.json", TEMPLATE, "chat_template.json"];
/// The vocabulary in the forms that other programs read.
const VOCABULARIES: [&str; 7] = [
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
];
const MAX_FILE_BYTES: u64 = 128 << 20;

pub struct Files {
    /// The path and the text of `tokenizer.json`.
    pub path: PathBuf,
    pub text: String,
    /// `None` if the file was loaded without its folder.
    others: Option<Vec<(&'static str, Vec<u8>)>>,
}

fn read(path: &Path) -> Result<Vec<u8>> {
    file::read_all(path, MAX_FILE_BYTES).within(path.display())
}

impl Files {
    pub fn read(given: &Path) -> Result<Self> {
        if gguf::recognizes(given) {
            let [text, options] = Metadata::read(given)
                .and_then(|own| from_gguf::files(&own))
                .within(given.display())?;
            return Ok(Self {
                path: given.to_owned(),
                text,
                others: Some(vec![(OPTIONS, options.into_bytes())]),
            });
        }
        let path = if given.is_dir() { folder::file_in(given, FILE)? } else { given.to_owned() };
        let text = text::decode_json(&read(&path)?).within(path.display())?;
        let names =
            COMPANIONS.into_iter().chain(VOCABULARIES).filter(|name| given.join(name).is_file());
        let others = names.map(|name| Ok((name, read(&folder::file_in(given, name)?)?)));
        Ok(Self { path, text, others: given.is_dir().then(|| others.collect()).transpose()? })
    }

    /// The options of `tokenizer_config.json`, if there is one.
    pub fn options<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let found = self.others.iter().flatten().find(|(name, _)| *name == OPTIONS);
        let parse = |bytes: &[u8]| json::parse("the JSON", text::decode_json(bytes)?.as_bytes());
        found
            .map(|(_, bytes)| parse(bytes))
            .transpose()
            .within(self.path.with_file_name(OPTIONS).display())
    }

    /// As in transformers, a file of its own replaces the option, which may name several templates.
    pub fn chat_template(&self) -> Result<Option<String>> {
        if let Some((_, bytes)) = self.others.iter().flatten().find(|(name, _)| *name == TEMPLATE) {
            return text::decode_json(bytes).map(Some).within(TEMPLATE);
        }
        let options: Value = self.options()?.unwrap_or_default();
        let listed = options["chat_template"].as_array().into_iter().flatten();
        let default =
            listed.filter(|own| own["name"] == "default").map(|own| &own["template"]).next();
        Ok(default.unwrap_or(&options["chat_template"]).as_str().map(str::to_owned))
    }

    /// Replaces the folder's tokenizer.
    pub fn save(&self, folder: &Path) -> Result {
        let write = |staging: &Path| {
            let others = self.others.iter().flatten().map(|(name, bytes)| (*name, &bytes[..]));
            others.chain([(FILE, self.text.as_bytes())]).try_for_each(|(name, bytes)| {
                replace(&staging.join(name), |out| out.write_all(bytes).map_err(failure))
                    .within(name)
            })
        };
        replace_together(folder, FILE, write, || self.files_of_another(folder))
    }

    fn files_of_another(&self, folder: &Path) -> Result<Vec<OsString>> {
        let path = folder.join(FILE);
        // Beside the very file that was loaded alone, the others belong to this tokenizer.
        let is_same =
            |bytes: Vec<u8>| text::decode_json(&bytes).is_ok_and(|text| text == self.text);
        if self.others.is_none() && path.is_file() && is_same(read(&path)?) {
            return Ok(Vec::new());
        }
        // Without a tokenizer around it, a file such as vocab.txt is the user's own.
        let has_tokenizer = path.is_file() || folder.join(OPTIONS).is_file();
        let vocabularies = VOCABULARIES.into_iter().filter(|_| has_tokenizer);
        Ok(COMPANIONS.into_iter().chain(vocabularies).map(OsString::from).collect())
    }
}
