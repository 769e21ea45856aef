//! The filter `tojson`, as transformers defines it.

use std::io;

use minijinja::value::Kwargs;
use minijinja::{Error, State, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

use super::bounds::BYTES_PER_FUEL;
use super::invalid;

const MAX_INDENT: usize = 64;

/// Python's `json.dumps`. Jinja's own filter would escape the characters of HTML.
pub fn to_json(state: &State, value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|own| " ".repeat(own.min(MAX_INDENT)));
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let is_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;
    let mut out = Metered { state, bytes: Vec::new() };
    let written = match (indent, separators.as_deref()) {
        (Some(indent), _) => {
            let formatter = PrettyFormatter::with_indent(indent.as_bytes());
            value.serialize(&mut Serializer::with_formatter(&mut out, formatter))
        }
        (None, given) => {
            let separators =
                if let Some([item, key]) = given { [&item[..], key] } else { [", ", ": "] };
            value.serialize(&mut Serializer::with_formatter(&mut out, OneLine { separators }))
        }
    };
    written.map_err(|cause| invalid(cause.to_string()))?;
    let text = String::from_utf8_lossy(&out.bytes);
    let escaped = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7F) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    Ok(if is_ascii { text.encode_utf16().map(escaped).collect() } else { text.into_owned() })
}

/// Pays for each write, since indents and separators may be long.
struct Metered<'a, 'b, 'c> {
    state: &'a State<'b, 'c>,
    bytes: Vec<u8>,
}

impl io::Write for Metered<'_, '_, '_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.state
            .consume_fuel(bytes.len().div_ceil(BYTES_PER_FUEL) as u64)
            .map_err(io::Error::other)?;
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// With what stands between items, and between a key and its value.
struct OneLine<'a> {
    separators: [&'a str; 2],
}

impl Formatter for OneLine<'_> {
    fn begin_array_value<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        if first { Ok(()) } else { out.write_all(self.separators[0].as_bytes()) }
    }

    fn begin_object_key<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(self.separators[1].as_bytes())
    }
}
