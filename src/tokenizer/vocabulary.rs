//! How GGUF describes a vocabulary.

/// SentencePiece's sign for a space.
pub const SPACE: &str = "▁";

/// The discriminants are those of the format.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

pub fn key(name: &str) -> String {
    format!("tokenizer.ggml.{name}")
}

/// A way to split text into words, which a file only names.
pub struct Splitter {
    /// The first is the one that is written.
    pub names: &'static [&'static str],
    /// Each splits the pieces that the one before has left.
    pub patterns: &'static [&'static str],
    /// Whether a word that is a token is not merged from its bytes. Such a model's texts also begin with
    /// a special token.
    pub takes_whole_words: bool,
}

pub const DIGIT: &str = r"\p{N}";
pub const GPT2_WORD: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

macro_rules! word_with_numbers {
    ($number:literal) => {
        concat!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|",
            $number,
            r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )
    };
}

pub const SPLITTERS: [Splitter; 6] = [
    Splitter {
        names: &["gpt-2", "phi-2", "olmo", "mpt"],
        patterns: &[GPT2_WORD],
        takes_whole_words: false,
    },
    Splitter {
        names: &["smollm", "starcoder", "refact", "command-r", "minerva-7b"],
        patterns: &[DIGIT, GPT2_WORD],
        takes_whole_words: false,
    },
    Splitter {
        names: &["llama-bpe", "llama3", "llama-v3", "falcon3"],
        patterns: &[word_with_numbers!(r"\p{N}{1,3}")],
        takes_whole_words: true,
    },
    Splitter {
        names: &["smaug-bpe", "dbrx"],
        patterns: &[word_with_numbers!(r"\p{N}{1,3}")],
        takes_whole_words: false,
    },
    Splitter {
        names: &["qwen2", "deepseek-r1-qwen", "stablelm2"],
        patterns: &[word_with_numbers!(r"\p{N}")],
        takes_whole_words: false,
    },
    Splitter {
        names: &["tekken", "pixtral"],
        patterns: &[concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
            r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )],
        takes_whole_words: true,
    },
];

/// The key of the default chat template. That of a named one has a dot and the name after it.
pub const TEMPLATE_KEY: &str = "tokenizer.chat_template";
pub const TEMPLATE_NAMES_KEY: &str = "tokenizer.chat_templates";
