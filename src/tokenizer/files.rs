//! The files that make up a tokenizer, kept so that they can be saved again.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{from_gguf, from_vocabulary};
use crate::base::{Context, Result};
use crate::io::file::{self, failure};
use crate::io::gguf::{self, Metadata};
use crate::io::replace::replace;
use crate::io::replace_together::replace_together;
use crate::io::{folder, json, text};

pub const FILE: &str = "tokenizer.json";
const OPTIONS: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const TEMPLATE: &str = "chat_template.jinja";
/// transformers keeps named templates in a folder of their own. This is the one that is used here.
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
/// transformers reads these along with the file.
const COMPANIONS: [&str; 5] =
    [OPTIONS, SPECIAL_TOKENS, "added_tokens.json", TEMPLATE, "chat_template.json"];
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
        if gguf::recognizes(given).within(given.display())? {
            let [text, options] = Metadata::read(given)
                .and_then(|own| from_gguf::files(&own))
                .within(given.display())?;
            return Ok(Self {
                path: given.to_owned(),
                text,
                others: Some(vec![(OPTIONS, options.into_bytes())]),
            });
        }
        let read_others = || {
            let names = COMPANIONS
                .into_iter()
                .chain(VOCABULARIES)
                .chain([TOOL_TEMPLATE])
                .filter(|name| given.join(name).is_file());
            names
                .map(|name| Ok((name, read(&folder::file_in(given, name)?)?)))
                .collect::<Result<_>>()
        };
        if let Some(name) =
            from_vocabulary::file_in(given).filter(|_| given.join(FILE).symlink_metadata().is_err())
        {
            let files =
                Self { path: given.join(name), text: String::new(), others: Some(read_others()?) };
            let text = from_vocabulary::assemble(&files).within(files.path.display())?;
            return Ok(Self { text, ..files });
        }
        let path = if given.is_dir() { folder::file_in(given, FILE)? } else { given.to_owned() };
        let text = text::decode_json(&read(&path)?).within(path.display())?;
        Ok(Self { path, text, others: given.is_dir().then(read_others).transpose()? })
    }

    /// The options of `tokenizer_config.json`, if there is one.
    pub fn options<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        self.json(OPTIONS)
    }

    /// One of the other files, if the folder had it.
    pub fn bytes(&self, name: &str) -> Option<&[u8]> {
        self.others.iter().flatten().find(|(own, _)| *own == name).map(|(_, bytes)| &bytes[..])
    }

    pub fn json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let parse = |bytes: &[u8]| json::parse("the JSON", text::decode_json(bytes)?.as_bytes());
        self.bytes(name).map(parse).transpose().within(self.path.with_file_name(name).display())
    }

    /// The text of a special token such as "pad_token", if the options name one.
    pub fn special_token(&self, role: &str) -> Result<Option<String>> {
        Ok(self.special_tokens()?.remove(role))
    }

    pub fn special_tokens(&self) -> Result<BTreeMap<String, String>> {
        let files = [self.json::<Value>(SPECIAL_TOKENS)?, self.options()?];
        let entries = files.iter().flatten().filter_map(Value::as_object).flatten();
        let tokens =
            entries.filter(|(role, _)| role.ends_with("_token")).filter_map(|(role, token)| {
                Some((role.clone(), token.as_str().or(token["content"].as_str())?.to_owned()))
            });
        Ok(tokens.collect())
    }

    /// As in transformers, a file of its own replaces the option, which may name several templates.
    /// The default stands in for one of that name.
    pub fn chat_template(&self, name: &str) -> Result<Option<String>> {
        let has_own = name == "tool_use" && self.bytes(TOOL_TEMPLATE).is_some();
        let file = if has_own { TOOL_TEMPLATE } else { TEMPLATE };
        if let Some(bytes) = self.bytes(file) {
            return text::decode_json(bytes).map(Some).within(file);
        }
        let options: Value = self.options()?.unwrap_or_default();
        let listed = options["chat_template"].as_array().into_iter().flatten();
        let named = |name: &str| listed.clone().find(|own| own["name"] == name);
        let chosen = named(name).or(named("default")).map(|own| &own["template"]);
        Ok(chosen.unwrap_or(&options["chat_template"]).as_str().map(str::to_owned))
    }

    /// Replaces the folder's tokenizer.
    pub fn save(&self, folder: &Path) -> Result {
        let write = |staging: &Path| {
            let others = self.others.iter().flatten().map(|(name, bytes)| (*name, &bytes[..]));
            let others = others.filter(|(name, _)| *name != TOOL_TEMPLATE);
            others.chain([(FILE, self.text.as_bytes())]).try_for_each(|(name, bytes)| {
                replace(&staging.join(name), |out| out.write_all(bytes).map_err(failure))
                    .within(name)
            })
        };
        // Only files directly in the folder are replaced together, so this one follows them.
        let path = folder.join(TOOL_TEMPLATE);
        let is_stale = path.is_file() && !self.files_of_another(folder)?.is_empty();
        replace_together(folder, FILE, write, || self.files_of_another(folder))?;
        match self.bytes(TOOL_TEMPLATE) {
            Some(bytes) => std::fs::create_dir_all(path.parent().unwrap_or(folder))
                .map_err(failure)
                .and_then(|()| replace(&path, |out| out.write_all(bytes).map_err(failure))),
            None if is_stale => std::fs::remove_file(&path).map_err(failure),
            None => Ok(()),
        }
        .within(path.display())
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
