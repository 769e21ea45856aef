//! A tokenizer as the metadata of a GGUF file.

use serde::Deserialize;
use serde_json::Value;
use tokenizers::pre_tokenizers::metaspace::PrependScheme;
use tokenizers::{NormalizerWrapper, PreTokenizerWrapper};

use super::vocabulary::{
    DIGIT, GPT2_WORD, Kind, SPACE, SPLITTERS, TEMPLATE_KEY, TEMPLATE_NAMES_KEY, key,
};
use super::{EncodeOptions, Tokenizer, WORKING_BYTES};
use crate::base::{Result, check_free_memory, ensure, error};
use crate::io::gguf::{Field, Fields};

/// The parts of `tokenizer.json` that the crate does not show.
#[derive(Deserialize)]
struct Description {
    #[serde(default)]
    pre_tokenizer: Value,
    model: Bpe,
}

#[derive(Deserialize)]
struct Bpe {
    merges: Vec<Merge>,
    unk_token: Option<String>,
    #[serde(default)]
    byte_fallback: bool,
    #[serde(default)]
    ignore_merges: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Spaced(String),
    Pair([String; 2]),
}

impl Merge {
    fn joined(&self, separator: &str) -> String {
        match self {
            Self::Spaced(text) => text.replacen(' ', separator, 1),
            Self::Pair(both) => both.join(separator),
        }
    }
}

impl Tokenizer {
    /// For a model with so many ids, of which those in `end_tokens` stop its generation.
    pub fn gguf_metadata(&self, vocabulary: usize, end_tokens: &[i32]) -> Result<Fields> {
        check_free_memory(self.files.text.len() * TEXT_COPIES + vocabulary * WORKING_BYTES)?;
        let description: Description = serde_json::from_slice(self.files.text.as_bytes())
            .map_err(|_| error!(Unsupported, "only a BPE tokenizer can be written to GGUF"))?;
        let count =
            self.inner.get_vocab(true).into_values().max().map_or(0, |last| last as usize + 1);
        ensure!(
            count <= vocabulary,
            Argument,
            "the tokenizer has {count} ids, but the model's vocabulary has only {vocabulary}"
        );

        self.require_gguf_equivalent(description.model.byte_fallback)?;
        let mut fields = match description.model.byte_fallback {
            true => self.sentence_piece(&description, vocabulary)?,
            false => byte_level(&description)?,
        };
        let (texts, kinds) =
            (0..vocabulary as u32).map(|id| self.describe(id, &description.model)).unzip();
        fields.extend([("tokens", Field::List(texts)), ("token_type", Field::List(kinds))]);

        // The special tokens around a text show which ones it adds.
        let [plain, framed] = [false, true].map(|adds_special| {
            self.encode(b"a", EncodeOptions { adds_special, parses_control: false })
        });
        let (plain, framed) = (plain?, framed?);
        let [first, last] = [(framed.first(), plain.first()), (framed.last(), plain.last())]
            .map(|(framed, plain)| framed.filter(|_| framed != plain).map(|&id| id as u32));
        fields.extend([
            ("add_bos_token", Field::Flag(first.is_some())),
            ("add_eos_token", Field::Flag(last.is_some())),
        ]);

        let options: Value = self.files.options()?.unwrap_or_default();
        let named = |name: &str| {
            let token = &options[name];
            self.inner.token_to_id(token.as_str().or(token["content"].as_str())?)
        };
        let mut ends =
            end_tokens.iter().map(|&id| id as u32).filter(|&id| (id as usize) < vocabulary);
        let end = last.or(named("eos_token")).or_else(|| ends.next());
        let mut other_ends = ends.filter(|&id| Some(id) != end);
        let roles = [
            ("bos_token_id", first.or(named("bos_token"))),
            ("eos_token_id", end),
            ("eot_token_id", other_ends.next()),
            ("eom_token_id", other_ends.next()),
            ("unknown_token_id", named("unk_token")),
            ("padding_token_id", named("pad_token")),
        ];
        fields.extend(roles.into_iter().filter_map(|(name, id)| Some((name, Field::Count(id?)))));

        let mut fields: Fields =
            fields.into_iter().map(|(name, field)| (key(name), field)).collect();
        let (default, mut names) = (self.files.chat_template("default")?, Vec::new());
        let listed = options["chat_template"].as_array().into_iter().flatten();
        let listed = listed.filter_map(|own| own["name"].as_str()).filter(|&own| own != "tool_use");
        for name in listed.chain(["tool_use"]) {
            let own = self.files.chat_template(name)?;
            if let Some(text) = own.filter(|text| Some(text) != default.as_ref()) {
                fields.push((format!("{TEMPLATE_KEY}.{name}"), Field::Text(text)));
                names.push(Field::Text(name.into()));
            }
        }
        fields.extend((!names.is_empty()).then(|| (TEMPLATE_NAMES_KEY.into(), Field::List(names))));
        fields.extend(default.map(|text| (TEMPLATE_KEY.into(), Field::Text(text))));
        Ok(fields)
    }

    /// Refuses the steps that GGUF has no key for, since the written tokenizer would give other ids.
    fn require_gguf_equivalent(&self, is_sentence_piece: bool) -> Result {
        let mut added = self.plain_vocabulary.get_added_tokens_decoder().values();
        let normalizer = self.inner.get_normalizer();
        let cause = match self.inner.get_pre_tokenizer() {
            _ if !normalizer.is_none_or(|own| is_implied(own, is_sentence_piece)) => {
                "normalizes text"
            }
            _ if added.any(|own| own.lstrip || own.rstrip || own.single_word) => {
                "has an added token with lstrip, rstrip or single_word"
            }
            _ if !self.defaults.prompt.is_empty() => "has a default prompt",
            Some(PreTokenizerWrapper::ByteLevel(own)) if own.add_prefix_space => {
                "has add_prefix_space"
            }
            Some(PreTokenizerWrapper::Metaspace(own)) if !own.get_split() => {
                if own.get_prepend_scheme() != PrependScheme::First {
                    return Ok(());
                }
                "lacks the space that llama.cpp puts after a special token; to accept that space, \
                 set \"legacy\" to true in the tokenizer_config.json of a LlamaTokenizer"
            }
            Some(_) if is_sentence_piece => "splits text into words before SentencePiece's merges",
            _ => return Ok(()),
        };
        Err(error!(Unsupported, "the tokenizer cannot be written to GGUF, because it {cause}"))
    }

    /// A token's text and kind.
    fn describe(&self, id: u32, model: &Bpe) -> (Field, Field) {
        let (text, added) =
            (self.inner.id_to_token(id), self.plain_vocabulary.get_added_tokens_decoder());
        let is_byte =
            |text: &str| model.byte_fallback && text.len() == 6 && text.starts_with("<0x");
        let kind = match (&text, added.get(&id)) {
            (None, _) => Kind::Unused,
            _ if model.byte_fallback && text == model.unk_token => Kind::Unknown,
            (_, Some(token)) if token.special => Kind::Control,
            (_, Some(_)) => Kind::UserDefined,
            (Some(text), None) if is_byte(text) => Kind::Byte,
            _ => Kind::Normal,
        };
        (Field::Text(text.unwrap_or_else(|| format!("[PAD{id}]"))), Field::Integer(kind as i32))
    }

    /// A token's score falls with the rank of the first merge that makes it.
    fn sentence_piece(
        &self,
        description: &Description,
        vocabulary: usize,
    ) -> Result<Vec<(&'static str, Field)>> {
        let mut scores = vec![-1e9; vocabulary];
        for (rank, merge) in description.model.merges.iter().enumerate().rev() {
            if let Some(id) = self.inner.token_to_id(&merge.joined("")) {
                scores[id as usize] = -(rank as f32);
            }
        }
        let letter =
            self.encode(b"a", EncodeOptions { adds_special: false, parses_control: false })?;
        let first = letter.first().and_then(|&id| self.inner.id_to_token(id as u32));
        Ok(vec![
            ("model", Field::Text("llama".into())),
            ("scores", Field::List(scores.into_iter().map(Field::Real).collect())),
            ("add_space_prefix", Field::Flag(first.is_some_and(|text| text.starts_with(SPACE)))),
        ])
    }
}

/// More than the parts of the description take, for each byte of its text.
const TEXT_COPIES: usize = 32;

/// llama.cpp only marks the spaces for SentencePiece. It reads Qwen's files all the same, whose tokenizers
/// ask for NFC.
fn is_implied(normalizer: &NormalizerWrapper, is_sentence_piece: bool) -> bool {
    match normalizer {
        NormalizerWrapper::Sequence(steps) => {
            steps.as_ref().iter().all(|step| is_implied(step, is_sentence_piece))
        }
        NormalizerWrapper::Prepend(own) => is_sentence_piece && own.prepend == SPACE,
        NormalizerWrapper::Replace(own) => is_sentence_piece && own.content == SPACE,
        NormalizerWrapper::NFC(_) => !is_sentence_piece,
        _ => false,
    }
}

fn byte_level(description: &Description) -> Result<Vec<(&'static str, Field)>> {
    let Description { pre_tokenizer, model } = description;
    let patterns = patterns_of(pre_tokenizer);
    let found = SPLITTERS.iter().find(|own| {
        patterns.as_deref() == Some(own.patterns) && own.takes_whole_words == model.ignore_merges
    });
    let found = found.ok_or_else(|| {
        error!(Unsupported, "the tokenizer splits text in a way that cannot be written to GGUF")
    })?;
    let merges = model.merges.iter().map(|merge| Field::Text(merge.joined(" ")));
    Ok(vec![
        ("model", Field::Text("gpt2".into())),
        ("pre", Field::Text(found.names[0].into())),
        ("merges", Field::List(merges.collect())),
    ])
}

/// The regular expressions by which a step splits text, if it does nothing else.
fn patterns_of(step: &Value) -> Option<Vec<&str>> {
    Some(match step["type"].as_str()? {
        "Sequence" => step["pretokenizers"]
            .as_array()?
            .iter()
            .map(patterns_of)
            .collect::<Option<Vec<_>>>()?
            .concat(),
        "Split" if step["behavior"] == "Isolated" => vec![step["pattern"]["Regex"].as_str()?],
        "Digits" if step["individual_digits"] == true => vec![DIGIT],
        "ByteLevel" if step["add_prefix_space"] == false => {
            Vec::from_iter((step["use_regex"] != false).then_some(GPT2_WORD))
        }
        _ => return None,
    })
}
