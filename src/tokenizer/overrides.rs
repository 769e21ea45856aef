//! The options in a folder's other files that transformers and sentence-transformers prefer to what
//! `tokenizer.json` says.

use serde_json::Value;
use tokenizers::normalizers::{Lowercase, Sequence};
use tokenizers::{NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

/// The classes that build their normalizer from their options alone.
const BERT_CLASSES: [&str; 3] = ["BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer"];
/// The classes that take `tokenizer.json` as it is.
const GENERIC_CLASSES: [&str; 2] = ["PreTrainedTokenizer", "TokenizersBackend"];

/// `options` are those of `tokenizer_config.json`.
pub fn apply(options: &Value, tokenizer: &mut Tokenizer) -> tokenizers::Result<()> {
    let class = options["tokenizer_class"].as_str().unwrap_or_default().trim_end_matches("Fast");
    if GENERIC_CLASSES.contains(&class) {
        return Ok(());
    }
    let flag = |name: &str| options[name].as_bool();
    if let Some(&NormalizerWrapper::BertNormalizer(mut own)) = tokenizer.get_normalizer() {
        if BERT_CLASSES.contains(&class) {
            own = Default::default();
        }
        own.lowercase = flag("do_lower_case").unwrap_or(own.lowercase);
        own.strip_accents = flag("strip_accents").or(own.strip_accents);
        own.handle_chinese_chars =
            flag("tokenize_chinese_chars").unwrap_or(own.handle_chinese_chars);
        tokenizer.with_normalizer(Some(NormalizerWrapper::from(own)))?;
    }
    if let Some(&PreTokenizerWrapper::ByteLevel(own)) = tokenizer.get_pre_tokenizer()
        && let Some(adds_space) = flag("add_prefix_space")
    {
        tokenizer.with_pre_tokenizer(Some(own.add_prefix_space(adds_space)));
    }
    Ok(())
}

/// For `do_lower_case` of sentence-transformers.
pub fn lower_case(tokenizer: &mut Tokenizer) -> tokenizers::Result<()> {
    let mut steps = vec![Lowercase.into()];
    steps.extend(tokenizer.get_normalizer().cloned());
    tokenizer.with_normalizer(Some(NormalizerWrapper::from(Sequence::new(steps)))).map(drop)
}
