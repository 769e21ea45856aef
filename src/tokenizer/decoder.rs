//! Turns tokens into text as they arrive. The pieces, joined, are the text of all tokens together.

use std::sync::Arc;

use super::Tokenizer;
use crate::base::{Result, check_free_memory, ensure};

/// A character has at most so many bytes, and so tokens.
const CHARACTER_TOKENS: usize = 4;

#[derive(Clone)]
pub struct Decoder {
    tokenizer: Arc<Tokenizer>,
    with_special: bool,
    stop_strings: Arc<[String]>,
    /// The last token whose text was complete, since the next one's spacing may depend on it, and all later ones.
    window: Vec<i32>,
    /// How many bytes of the window's text have been given or are held.
    taken: usize,
    /// The end of the text so far, where it may be the beginning of a stop string.
    held: String,
    has_stopped: bool,
}

impl Decoder {
    pub fn new(
        tokenizer: Arc<Tokenizer>,
        stop_strings: &[&str],
        with_special: bool,
    ) -> Result<Self> {
        for (index, string) in stop_strings.iter().enumerate() {
            ensure!(!string.is_empty(), Argument, "stop_strings[{index}] is empty");
        }
        check_free_memory(
            stop_strings.iter().map(|own| own.len() + 2 * size_of::<String>()).sum(),
        )?;
        Ok(Self {
            tokenizer,
            with_special,
            stop_strings: stop_strings.iter().map(|&own| own.to_owned()).collect(),
            window: Vec::new(),
            taken: 0,
            held: String::new(),
            has_stopped: false,
        })
    }

    /// A copy of a new decoder, for the text that goes on from a prompt. After a control token, a new text begins.
    pub fn after(&self, prompt: &[i32]) -> Result<Self> {
        let is_text = |token: &&i32| !self.tokenizer.control_tokens.contains(&(**token as u32));
        let count = prompt.iter().rev().take(CHARACTER_TOKENS).take_while(is_text).count();
        let mut copy = Self { stop_strings: Arc::new([]), ..self.clone() };
        copy.push(&prompt[prompt.len() - count..])?;
        if copy.window.last().is_some_and(|&token| self.is_byte(token)) {
            copy.keep_unfinished_character();
        }
        Ok(Self { stop_strings: Arc::clone(&self.stop_strings), ..copy })
    }

    /// Of a prompt's last run of byte tokens, only a character that it leaves unfinished is still to be given.
    fn keep_unfinished_character(&mut self) {
        let byte_of = |&token: &i32| self.byte_of(token);
        let mut bytes: Vec<u8> = self.window.iter().rev().map_while(byte_of).collect();
        bytes.reverse();
        let unfinished = bytes.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
        self.window.drain(..self.window.len() - unfinished);
        self.taken = 0;
        // The space that may begin the next token is not the first of a text.
        if let Some(space) = self.tokenizer.inner.token_to_id("▁") {
            self.window.insert(0, space as i32);
            self.taken = self.tokenizer.decode(&self.window[..1], true).map_or(0, |own| own.len());
        }
    }

    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    /// Returns the text that these tokens make certain.
    pub fn push(&mut self, tokens: &[i32]) -> Result<String> {
        super::check_ids(tokens)?;
        check_free_memory(tokens.len().saturating_mul(super::WORKING_BYTES))?;
        let mut text = String::new();
        for &token in tokens {
            let is_left_out = self.tokenizer.inner.id_to_token(token as u32).is_none()
                || !self.with_special && self.tokenizer.control_tokens.contains(&(token as u32));
            if !is_left_out && !self.has_stopped {
                self.window.push(token);
                text += &self.take(false)?;
            }
        }
        Ok(text)
    }

    /// Returns what has been held back. Later tokens begin a new text, unless this one has stopped.
    pub fn finish(&mut self) -> Result<String> {
        let text = if self.has_stopped { String::new() } else { self.take(true)? };
        self.window.clear();
        self.taken = 0;
        Ok(text)
    }

    fn byte_of(&self, token: i32) -> Option<u8> {
        let name = self.tokenizer.inner.id_to_token(token as u32).filter(|own| own.len() == 6)?;
        u8::from_str_radix(name.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
    }

    fn is_byte(&self, token: i32) -> bool {
        self.byte_of(token).is_some()
    }

    fn take(&mut self, is_last: bool) -> Result<String> {
        let whole = self.tokenizer.decode(&self.window, true)?;
        let new = whole.get(self.taken..).unwrap_or("");
        // The replacement character may stand for one whose other bytes are still to come. And one stray
        // byte turns a whole run of byte tokens into such characters, so a run must end first.
        let (certain, is_complete) = match self.window.last() {
            _ if is_last => (new.len(), false),
            Some(&token) if self.is_byte(token) => (0, false),
            _ => match new.strip_suffix(char::REPLACEMENT_CHARACTER) {
                Some(before) => (before.len(), false),
                None => (new.len(), true),
            },
        };

        let (certain, mut text) = (self.held.len() + certain, std::mem::take(&mut self.held) + new);
        let searched =
            &text[..certain.max(text.trim_end_matches(char::REPLACEMENT_CHARACTER).len())];
        if let Some(end) = self.stop_strings.iter().filter_map(|own| searched.find(own)).min() {
            self.has_stopped = true;
            text.truncate(end);
            return Ok(text);
        }
        self.taken = whole.len() - (text.len() - certain);
        text.truncate(certain);
        if is_complete {
            self.window.drain(..self.window.len() - 1);
            self.taken = self.tokenizer.decode(&self.window, true)?.len();
        }
        let may_stop =
            |&start: &usize| self.stop_strings.iter().any(|own| own.starts_with(&text[start..]));
        if let Some(start) =
            text.char_indices().map(|(start, _)| start).find(may_stop).filter(|_| !is_last)
        {
            self.held = text.split_off(start);
        }
        Ok(text)
    }
}
