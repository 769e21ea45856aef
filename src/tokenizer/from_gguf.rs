//! The tokenizer of a GGUF file, as the `tokenizer.json` and options that a folder would have.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::vocabulary::{Kind, SPACE, SPLITTERS, TEMPLATE_KEY, TEMPLATE_NAMES_KEY, key};
use crate::base::{Result, check_free_memory, ensure, error};
use crate::io::gguf::Metadata;

/// More than the JSON takes for each token and merge, and for each byte of their text.
const ITEM_BYTES: usize = 1024;
const TEXT_COPIES: usize = 16;
/// SentencePiece's merges are found by cutting each token everywhere, so a long one would take very long.
const MAX_PIECE_BYTES: usize = 256;

/// Tokens that end a reply, also in files that do not list them.
const END_TEXTS: [&str; 9] = [
    "</s>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
];

struct Tokens<'a> {
    metadata: &'a Metadata,
    texts: Vec<&'a str>,
    kinds: Vec<i64>,
}

impl<'a> Tokens<'a> {
    fn new(metadata: &'a Metadata) -> Result<Self> {
        let texts = metadata.list(&key("tokens"), Value::as_str)?;
        let mut kinds = metadata.list(&key("token_type"), Value::as_i64)?;
        kinds.resize(texts.len(), Kind::Normal as i64);
        // Some files have the token that ends a reply as ordinary text, with which a user could forge it.
        for (kind, text) in kinds.iter_mut().zip(&texts) {
            // As a normal token, "</s>" is the HTML tag that Qwen's vocabulary has.
            let is_normal = *kind == Kind::Normal as i64 && *text != "</s>";
            if (is_normal || *kind == Kind::UserDefined as i64) && END_TEXTS.contains(text) {
                *kind = Kind::Control as i64;
            }
        }
        Ok(Self { metadata, texts, kinds })
    }

    fn of_kinds(&self, kinds: &[Kind]) -> impl Iterator<Item = (usize, &'a str)> {
        let all = self.texts.iter().copied().enumerate();
        all.filter(|&(id, text)| {
            !text.is_empty() && kinds.iter().any(|&kind| kind as i64 == self.kinds[id])
        })
    }

    /// The id and the text of the token that has a role, such as "bos".
    fn with_role(&self, role: &str) -> Result<Option<(usize, &'a str)>> {
        let id = self.metadata.count(&key(&format!("{role}_token_id")))?;
        Ok(id.and_then(|id| Some((id as usize, *self.texts.get(id as usize)?))))
    }
}

/// The ids at which generation stops.
pub fn end_tokens(metadata: &Metadata) -> Result<Vec<u64>> {
    let (tokens, mut ids) = (Tokens::new(metadata)?, Vec::new());
    for role in ["eos", "eot", "eom"] {
        ids.extend(metadata.count(&key(&format!("{role}_token_id")))?);
    }
    let named = tokens.of_kinds(&[Kind::Control]).filter(|(_, text)| END_TEXTS.contains(text));
    let further: Vec<_> = named.map(|(id, _)| id as u64).filter(|id| !ids.contains(id)).collect();
    Ok([ids, further].concat())
}

/// The texts of `tokenizer.json` and of `tokenizer_config.json`.
pub fn files(metadata: &Metadata) -> Result<[String; 2]> {
    let (tokens, merges) = (Tokens::new(metadata)?, metadata.list(&key("merges"), Value::as_str)?);
    ensure!(!tokens.texts.is_empty(), NotFound, "the file has no tokenizer");
    let sizes =
        tokens.texts.iter().chain(&merges).map(|text| ITEM_BYTES + TEXT_COPIES * text.len());
    check_free_memory(sizes.sum())?;
    let used = [Kind::Normal, Kind::Unknown, Kind::Control, Kind::UserDefined, Kind::Byte];
    let ids: HashMap<_, _> = tokens.of_kinds(&used).map(|(id, text)| (text, id)).collect();

    let (mut whole, adds_first) = match metadata.text(&key("model"))?.unwrap_or_default() {
        "gpt2" => byte_level(metadata, &ids, &merges)?,
        "llama" => (sentence_piece(&tokens, &ids)?, true),
        other => {
            return Err(error!(
                Unsupported,
                "{} is {other:?}, which is not implemented; expected gpt2 or llama",
                key("model")
            ));
        }
    };
    whole["model"]["type"] = "BPE".into();
    whole["model"]["vocab"] = ids.iter().map(|(&text, &id)| (text, id)).collect();
    let added =
        tokens.of_kinds(&[Kind::Unknown, Kind::Control, Kind::UserDefined]).map(|(id, text)| {
            json!({
                "id": id, "content": text, "special": tokens.kinds[id] != Kind::UserDefined as i64,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            })
        });
    whole["added_tokens"] = added.collect();
    let added_as = |role: &str, default: bool| {
        let is_added = metadata.flag(&key(&format!("add_{role}_token")))?.unwrap_or(default);
        tokens.with_role(role).map(|token| token.filter(|_| is_added))
    };
    whole["post_processor"] = frame([added_as("bos", adds_first)?, added_as("eos", false)?]);

    let mut options =
        Map::from_iter([("tokenizer_class".into(), "PreTrainedTokenizerFast".into())]);
    for (role, name) in [("bos", "bos"), ("eos", "eos"), ("unknown", "unk"), ("padding", "pad")] {
        options.extend(
            tokens.with_role(role)?.map(|(_, text)| (format!("{name}_token"), text.into())),
        );
    }
    let mut template = metadata.text(TEMPLATE_KEY)?.map(Value::from);
    let mut named = Vec::new();
    for name in metadata.list(TEMPLATE_NAMES_KEY, Value::as_str)? {
        let text = metadata.text(&format!("{TEMPLATE_KEY}.{name}"))?;
        check_free_memory(ITEM_BYTES + TEXT_COPIES * text.map_or(0, str::len))?;
        named.extend(text.map(|text| json!({"name": name, "template": text})));
    }
    if !named.is_empty() {
        named.extend(template.map(|text| json!({"name": "default", "template": text})));
        template = Some(named.into());
    }
    options.extend(template.map(|own| ("chat_template".into(), own)));
    Ok([whole.to_string(), Value::from(options).to_string()])
}

/// Also says whether a text begins with a special token, unless the file says otherwise.
fn byte_level(
    metadata: &Metadata,
    ids: &HashMap<&str, usize>,
    merges: &[&str],
) -> Result<(Value, bool)> {
    let name = metadata.text(&key("pre"))?.unwrap_or("default");
    let splitter = SPLITTERS.iter().find(|own| own.names.contains(&name)).ok_or_else(|| {
        let known: Vec<_> = SPLITTERS.iter().flat_map(|own| own.names).copied().collect();
        error!(
            Unsupported,
            "{} is {name:?}, which is not implemented; expected one of {}",
            key("pre"),
            known.join(", ")
        )
    })?;
    let split = |pattern: &&str| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let steps: Value = splitter.patterns.iter().map(split).chain([bytes.clone()]).collect();
    // A merge that involves no token could never be part of a result.
    let pairs = merges.iter().filter_map(|merge| merge.split_once(' ')).filter(|&(left, right)| {
        [left, right, &[left, right].concat()].iter().all(|text| ids.contains_key(text))
    });
    let pairs: Value = pairs.map(|(left, right)| json!([left, right])).collect();
    let whole = json!({
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"merges": pairs, "ignore_merges": splitter.takes_whole_words},
        "decoder": bytes,
    });
    Ok((whole, splitter.takes_whole_words))
}

/// SentencePiece joins the neighbours whose union has the best score, so each way to cut a token in two
/// is a merge with that token's rank.
fn sentence_piece(tokens: &Tokens, ids: &HashMap<&str, usize>) -> Result<Value> {
    let mut scores = tokens.metadata.list(&key("scores"), Value::as_f64)?;
    scores.resize(tokens.texts.len(), 0.0);
    let mut pieces: Vec<_> = tokens
        .of_kinds(&[Kind::Normal])
        .filter(|(_, text)| text.len() <= MAX_PIECE_BYTES)
        .collect();
    pieces.sort_by(|a, b| scores[b.0].total_cmp(&scores[a.0]));
    let cuts = pieces
        .iter()
        .flat_map(|(_, text)| text.char_indices().skip(1).map(|(at, _)| text.split_at(at)));
    let cuts = cuts.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right));
    check_free_memory(cuts.clone().count() * ITEM_BYTES)?;
    let merges: Value = cuts.map(|(left, right)| json!([left, right])).collect();

    let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let mut normalizers = vec![replace(" ", SPACE)];
    let mut decoders =
        vec![replace(SPACE, " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    if tokens.metadata.flag(&key("add_space_prefix"))?.unwrap_or(true) {
        normalizers.insert(0, json!({"type": "Prepend", "prepend": SPACE}));
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    let unknown = tokens.of_kinds(&[Kind::Unknown]).next().map(|(_, text)| text);
    Ok(json!({
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": {"merges": merges, "byte_fallback": true, "unk_token": unknown, "fuse_unk": true},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }))
}

/// The step that puts these tokens before and after a text.
fn frame(ends: [Option<(usize, &str)>; 2]) -> Value {
    let around = |sequence: &str| {
        let [before, after] = ends
            .map(|end| end.map(|(_, text)| json!({"SpecialToken": {"id": text, "type_id": 0}})));
        [before, Some(json!({"Sequence": {"id": sequence, "type_id": 0}})), after]
            .into_iter()
            .flatten()
    };
    let described = ends
        .iter()
        .flatten()
        .map(|&(id, text)| (text, json!({"id": text, "ids": [id], "tokens": [text]})));
    json!({
        "type": "TemplateProcessing",
        "single": around("A").collect::<Value>(),
        "pair": around("A").chain(around("B")).collect::<Value>(),
        "special_tokens": described.collect::<Value>(),
    })
}
