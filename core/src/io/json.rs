//! JSON from outside. `serde_json` aborts when memory runs out, and takes a hundred times the size
//! of some texts, so each is measured before it is parsed.

use serde::de::DeserializeOwned;

use crate::base::{Result, check_free_memory, ensure, error};

const MAX_DEPTH: usize = 64;
/// Keys count too.
const MAX_VALUES: usize = 1 << 21;
/// More than a value takes, with the copies that its readers make.
const VALUE_BYTES: usize = 1024;
const TEXT_COPIES: usize = 8;

/// `what` names the text in errors.
pub fn parse<T: DeserializeOwned>(what: &str, text: &[u8]) -> Result<T> {
    check_free_memory(VALUE_BYTES * check_limits(what, text)? + TEXT_COPIES * text.len())?;
    serde_json::from_slice(text).map_err(|cause| error!(Format, "{what} is damaged: {cause}"))
}

/// Gives about the number of values, and never too few.
pub fn check_limits(what: &str, text: &[u8]) -> Result<usize> {
    let (mut values, mut depth, mut bytes) = (1, 0usize, text.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => {
                while bytes.find(|&&byte| byte == b'"' || byte == b'\\') == Some(&b'\\') {
                    bytes.next();
                }
            }
            b'[' | b'{' => (values, depth) = (values + 1, depth + 1),
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' | b':' => values += 1,
            _ => {}
        }
        ensure!(depth <= MAX_DEPTH, Format, "{what} is nested more than {MAX_DEPTH} deep");
        ensure!(values <= MAX_VALUES, Format, "{what} has more than {MAX_VALUES} values");
    }
    Ok(values)
}
