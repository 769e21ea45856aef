//! Text files, tokenizers and generation.

use std::ffi::c_void;
use std::path::Path;
use std::ptr::null;

use super::*;
use crate::interrupts::STOP;

handle!(Tokenizer, px_tokenizer, px_tokenizer_free);
handle!(State, px_state, px_state_free);

/// A role and a content.
pub type Message = (&'static str, String);

pub fn load_text(path: &Path, encoding: Option<&str>) -> Result<String> {
    let (path, encoding) = (c_string(path)?, Strings::new(encoding)?);
    sized_text(|text, capacity| {
        produce!(px_text_load(path.as_ptr(), encoding.first_or_null(), text, capacity))
    })
}

impl Tokenizer {
    pub fn load(path: &Path) -> Result<Self> {
        produce!(px_tokenizer_load(c_string(path)?.as_ptr())).map(Self)
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        call!(px_tokenizer_save(self.0, c_string(folder)?.as_ptr()))
    }

    pub fn encode(&self, text: &str, flags: u64) -> Result<Vec<i32>> {
        let start = text.as_ptr().cast();
        sized(|ids, capacity| {
            produce!(px_tokenizer_encode(self.0, start, text.len(), flags, ids, capacity))
        })
    }

    pub fn decode(&self, ids: &[i32]) -> Result<String> {
        sized_text(|text, capacity| {
            produce!(px_tokenizer_decode(self.0, ids.as_ptr(), ids.len(), 0, text, capacity))
        })
    }

    /// Some tokenizers give U+FFFD for every token of a run of bytes that ends within a character.
    fn whole_characters(&self, run: &[i32]) -> Result<String> {
        for end in (1..run.len()).rev().take(3) {
            let text = self.decode(&run[..end])?;
            if !text.contains(char::REPLACEMENT_CHARACTER) {
                return Ok(text);
            }
        }
        Ok(String::new())
    }

    /// `None` if the tokenizer has no chat template.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Option<Vec<i32>>> {
        let roles = Strings::new(messages.iter().map(|own| own.0))?;
        let contents = Strings::new(messages.iter().map(|own| &own.1))?;
        let (roles, contents, count) = (roles.as_ptr(), contents.as_ptr(), messages.len());
        let encode = |ids, capacity| {
            produce!(px_tokenizer_encode_chat(
                self.0,
                roles,
                contents,
                count,
                null(),
                ids,
                capacity
            ))
        };
        unless(PX_ERROR_NOT_FOUND, sized(encode))
    }

    /// Gives the ids, the mask and the token types.
    pub fn encode_batch(
        &self,
        device: &Device,
        texts: &[&str],
        options: &px_encode_options,
    ) -> Result<[Tensor; 3]> {
        let [mut ids, mut mask, mut types] = [MaybeUninit::uninit(); 3];
        let strings = Strings::new(texts)?;
        call!(px_tokenizer_encode_batch(
            self.0,
            device.0,
            strings.as_ptr(),
            texts.len(),
            null(),
            0,
            options,
            Some(&mut ids),
            Some(&mut mask),
            Some(&mut types)
        ))?;
        // SAFETY: the call has written all three.
        Ok([ids, mask, types].map(|own| Tensor(unsafe { own.assume_init() })))
    }
}

/// Where the text of a reply goes, and the error that this ended with.
struct Listener<'a> {
    receive: &'a mut dyn FnMut(&str) -> Result<()>,
    tokens: Vec<i32>,
    /// The number of U+FFFD that the reply ended with.
    broken: usize,
    outcome: Result<()>,
}

unsafe extern "C" fn on_event(user: *mut c_void, event: *const px_generation_event) -> px_status {
    // SAFETY: `generate` passes its listener, and the event has a text of that length.
    let (own, token, text) = unsafe {
        let text = std::slice::from_raw_parts((*event).text.cast(), (*event).text_bytes);
        (&mut *user.cast::<Listener>(), (*event).token, text)
    };
    own.tokens.extend((token >= 0).then_some(token));
    if own.outcome.is_ok() {
        // A reply that is cut off within a character ends with U+FFFD, which is not passed on.
        let text = String::from_utf8_lossy(text);
        let whole = text.trim_end_matches(|last| token < 0 && last == char::REPLACEMENT_CHARACTER);
        own.broken = text[whole.len()..].chars().count();
        own.outcome = (own.receive)(whole);
    }
    if own.outcome.is_ok() { PX_OK } else { PX_STOP }
}

impl State {
    pub fn new(device: &Device) -> Result<Self> {
        produce!(px_state_create(device.0, 0)).map(Self)
    }

    /// Continues a prompt until Ctrl-C at the latest, and gives the new tokens. With a tokenizer,
    /// `receive` gets the text as it comes.
    pub fn generate(
        &self,
        (model, tokenizer): (&Model, Option<&Tokenizer>),
        prompt: &[i32],
        most: usize,
        (options, stop_strings): (px_generate_options, &[String]),
        receive: &mut dyn FnMut(&str) -> Result<()>,
    ) -> Result<(Vec<i32>, px_generation)> {
        let mut listener = Listener { receive, tokens: Vec::new(), broken: 0, outcome: Ok(()) };
        let strings = Strings::new(stop_strings)?;
        let options = px_generate_options {
            tokenizer: tokenizer.map_or(null_mut(), |own| own.0),
            stop_strings: strings.as_ptr(),
            stop_string_count: stop_strings.len(),
            on_event: Some(on_event),
            on_event_user: (&raw mut listener).cast(),
            stop: STOP.as_ptr().cast(),
            ..options
        };
        let mut result = blank!(px_generation);
        call!(px_model_continue(
            model.0,
            self.0,
            prompt.as_ptr(),
            prompt.len(),
            most,
            &options,
            null_mut(),
            &mut result
        ))?;
        listener.outcome?;
        if let Some((tokenizer, start)) =
            tokenizer.zip(listener.tokens.len().checked_sub(listener.broken))
        {
            (listener.receive)(&tokenizer.whole_characters(&listener.tokens[start..])?)?;
        }
        Ok((listener.tokens, result))
    }
}
