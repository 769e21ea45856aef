//! Makes the tokenizer.json that transformers would make for a folder without one: WordPiece from
//! vocab.txt, or byte-level BPE from vocab.json and merges.txt.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use super::files::Files;
use crate::base::{Context, Result, check_free_memory, ensure, error};
use crate::io::text;

const WORDS: &str = "vocab.txt";
const PIECES: &str = "vocab.json";
const MERGES: &str = "merges.txt";
/// More than a line of a file takes as JSON values.
const LINE_BYTES: usize = 512;

/// The special tokens of each kind of tokenizer, by their roles.
const BERT_TOKENS: &[(&str, &str)] = &[
    ("cls_token", "[CLS]"),
    ("sep_token", "[SEP]"),
    ("unk_token", "[UNK]"),
    ("pad_token", "[PAD]"),
    ("mask_token", "[MASK]"),
];
const ROBERTA_TOKENS: &[(&str, &str)] = &[
    ("cls_token", "<s>"),
    ("sep_token", "</s>"),
    ("unk_token", "<unk>"),
    ("pad_token", "<pad>"),
    ("mask_token", "<mask>"),
];
const GPT2_TOKENS: &[(&str, &str)] = &[
    ("bos_token", "<|endoftext|>"),
    ("eos_token", "<|endoftext|>"),
    ("unk_token", "<|endoftext|>"),
];

type Vocabulary = BTreeMap<String, u32>;

/// The name of the folder's vocabulary, if it has one.
pub fn file_in(folder: &Path) -> Option<&'static str> {
    let has = |name: &str| folder.join(name).is_file();
    if has(PIECES) && has(MERGES) { Some(PIECES) } else { has(WORDS).then_some(WORDS) }
}

pub fn assemble(files: &Files) -> Result<String> {
    let options: Value = files.options()?.unwrap_or_default();
    let is_words = files.path.ends_with(WORDS);
    let vocabulary: Vocabulary = match is_words {
        true => read_text(files, WORDS)?.lines().map(str::to_owned).zip(0..).collect(),
        false => files.json(PIECES)?.unwrap_or_default(),
    };
    check_free_memory(LINE_BYTES * vocabulary.len())?;
    let class = options["tokenizer_class"].as_str().map(|class| class.trim_end_matches("Fast"));
    let roles = match (class, is_words) {
        (None | Some("BertTokenizer" | "DistilBertTokenizer" | "ElectraTokenizer"), true) => {
            BERT_TOKENS
        }
        (Some("RobertaTokenizer" | "BartTokenizer"), false) => ROBERTA_TOKENS,
        (None, false) if ROBERTA_TOKENS.iter().all(|(_, own)| vocabulary.contains_key(*own)) => {
            ROBERTA_TOKENS
        }
        (None | Some("GPT2Tokenizer"), false) => GPT2_TOKENS,
        (Some(class), _) => {
            return Err(error!(
                Unsupported,
                "tokenizer_class is {class:?}, which needs a tokenizer.json"
            ));
        }
    };
    let special = roles
        .iter()
        .map(|(role, usual)| Ok(files.special_token(role)?.unwrap_or_else(|| (*usual).to_owned())));
    let special = special.collect::<Result<Vec<_>>>()?;
    let with_id = |role: usize| {
        let (token, missing) = (&special[role], || {
            error!(Format, "the vocabulary lacks the token {:?}", special[role])
        });
        vocabulary.get(token).map(|id| json!([token, id])).ok_or_else(missing)
    };
    let added = added_tokens(files, &options, &vocabulary, &special)?;

    let mut tokenizer = if is_words {
        with_id(2)?;
        json!({
            "normalizer": {
                "type": "BertNormalizer",
                "clean_text": true,
                "handle_chinese_chars": options["tokenize_chinese_chars"].as_bool().unwrap_or(true),
                "strip_accents": options["strip_accents"].as_bool(),
                "lowercase": options["do_lower_case"].as_bool().unwrap_or(true),
            },
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "post_processor": {"type": "BertProcessing", "cls": with_id(0)?, "sep": with_id(1)?},
            "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
            "model": {
                "type": "WordPiece",
                "unk_token": special[2],
                "continuing_subword_prefix": "##",
                "max_input_chars_per_word": 100,
            },
        })
    } else {
        let adds_space = options["add_prefix_space"].as_bool().unwrap_or(false);
        let bytes =
            json!({"type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": true});
        let mut processor = bytes.clone();
        if roles == ROBERTA_TOKENS {
            processor["type"] = "RobertaProcessing".into();
            (processor["cls"], processor["sep"]) = (with_id(0)?, with_id(1)?);
        }
        let model =
            json!({"type": "BPE", "merges": merges(&read_text(files, MERGES)?).within(MERGES)?});
        json!({"pre_tokenizer": bytes, "post_processor": processor, "decoder": bytes, "model": model})
    };
    tokenizer["model"]["vocab"] = vocabulary.into_iter().collect();
    (tokenizer["version"], tokenizer["added_tokens"]) = ("1.0".into(), added);
    Ok(tokenizer.to_string())
}

fn read_text(files: &Files, name: &str) -> Result<String> {
    let text = text::decode_json(files.bytes(name).unwrap_or_default()).within(name)?;
    check_free_memory(LINE_BYTES * text.lines().count() + 4 * text.len()).map(|()| text)
}

fn merges(text: &str) -> Result<Value> {
    let lines = text
        .lines()
        .enumerate()
        .filter(|(_, line)| !line.is_empty() && !line.starts_with("#version"));
    let merge = |(index, line): (usize, &str)| {
        let parts: Vec<_> = line.split(' ').collect();
        ensure!(
            parts.len() == 2,
            Format,
            "line {} is not two tokens with a space between them",
            index + 1
        );
        Ok(Value::from(parts))
    };
    lines.map(merge).collect()
}

/// The special tokens that the vocabulary has, and those that the folder adds, in the order of their ids.
fn added_tokens(
    files: &Files,
    options: &Value,
    vocabulary: &Vocabulary,
    special: &[String],
) -> Result<Value> {
    let listed: Vocabulary = files.json("added_tokens.json")?.unwrap_or_default();
    let known = special.iter().filter_map(|token| vocabulary.get_key_value(token));
    let entry = |id: u32, content: &str, stated: &Value| {
        let flag = |name: &str, usual: bool| stated[name].as_bool().unwrap_or(usual);
        let is_special = flag("special", special.iter().any(|own| own == content));
        let entry = json!({
            "id": id,
            "content": content,
            "single_word": flag("single_word", false),
            // RoBERTa's mask takes the space before it.
            "lstrip": flag("lstrip", content == "<mask>"),
            "rstrip": flag("rstrip", false),
            "normalized": flag("normalized", !is_special),
            "special": is_special,
        });
        (id, entry)
    };
    let plain = known.chain(&listed).map(|(content, &id)| entry(id, content, &Value::Null));
    let stated = options["added_tokens_decoder"].as_object().into_iter().flatten();
    let stated =
        stated.filter_map(|(id, own)| Some(entry(id.parse().ok()?, own["content"].as_str()?, own)));
    Ok(plain.chain(stated).collect::<BTreeMap<_, _>>().into_values().collect())
}
