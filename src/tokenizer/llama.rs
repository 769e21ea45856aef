//! For the SentencePiece vocabulary of Llama 1 and 2, transformers takes the handling of spaces from
//! `tokenizer_config.json`, whatever `tokenizer.json` says.

use serde::Deserialize;
use tokenizers::decoders::byte_fallback::ByteFallback;
use tokenizers::decoders::fuse::Fuse;
use tokenizers::decoders::sequence::Sequence;
use tokenizers::decoders::strip::Strip;
use tokenizers::normalizers::Replace;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

use super::any_step;

const SPACE: char = '▁';

#[derive(Deserialize)]
pub struct Options {
    tokenizer_class: Option<String>,
    legacy: Option<bool>,
    add_prefix_space: Option<bool>,
}

impl Options {
    pub fn is_llama(&self) -> bool {
        matches!(self.tokenizer_class.as_deref(), Some("LlamaTokenizer" | "LlamaTokenizerFast"))
    }

    pub fn apply(&self, tokenizer: &mut Tokenizer) -> tokenizers::Result<()> {
        let is_byte_level =
            |step: &PreTokenizerWrapper| matches!(step, PreTokenizerWrapper::ByteLevel(_));
        if tokenizer.get_pre_tokenizer().is_some_and(|splitter| any_step(splitter, is_byte_level)) {
            return Ok(());
        }
        let adds_space = self.add_prefix_space.unwrap_or(true);
        let scheme = match (adds_space, self.legacy.unwrap_or(false)) {
            (false, _) => PrependScheme::Never,
            (true, false) => PrependScheme::First,
            // The text after a control token gets a space too.
            (true, true) => PrependScheme::Always,
        };
        let mut decoders: Vec<DecoderWrapper> = vec![
            Replace::new(SPACE.to_string(), " ")?.into(),
            ByteFallback::new().into(),
            Fuse::new().into(),
        ];
        decoders.extend(adds_space.then(|| Strip::new(' ', 1, 0).into()));
        tokenizer
            .with_normalizer(None::<NormalizerWrapper>)?
            .with_pre_tokenizer(Some(Metaspace::new(SPACE, scheme, false)))
            .with_decoder(Some(Sequence::new(decoders)));
        Ok(())
    }
}
