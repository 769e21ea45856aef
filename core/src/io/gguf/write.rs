//! Writes one GGUF file of version 3.

use std::io::Write;
use std::path::Path;

use super::header::{LIST, STRING};
use super::{DEFAULT_ALIGNMENT, ENCODINGS, Encoding, MAGIC};
use crate::base::{Dims, Result, reserve};
use crate::io::file::failure;
use crate::io::replace::replace;

/// A value of the metadata. llama.cpp expects each key in one exact type.
pub enum Field {
    Count(u32),
    Integer(i32),
    Real(f32),
    Flag(bool),
    Text(String),
    /// Its items are alike.
    List(Vec<Field>),
}

/// The metadata of a file, by key.
pub type Fields = Vec<(String, Field)>;

/// Writes a tensor's bytes.
type Writer<'a> = Box<dyn Fn(&mut dyn Write) -> Result + 'a>;

pub struct Source<'a> {
    pub name: String,
    pub encoding: Encoding,
    pub shape: Dims,
    pub write: Writer<'a>,
}

impl Source<'_> {
    fn bytes(&self) -> usize {
        self.shape.count() / self.shape.width() * self.encoding.row_bytes(self.shape.width())
    }
}

impl Field {
    fn kind(&self) -> u32 {
        match self {
            Self::Count(_) => 4,
            Self::Integer(_) => 5,
            Self::Real(_) => 6,
            Self::Flag(_) => 7,
            Self::Text(_) => STRING,
            Self::List(_) => LIST,
        }
    }
}

#[derive(Default)]
struct Header(Vec<u8>);

impl Header {
    fn put(&mut self, bytes: &[u8]) -> Result {
        let needed = self.0.len() + bytes.len();
        if needed > self.0.capacity() {
            reserve(&mut self.0, needed)?;
        }
        self.0.extend_from_slice(bytes);
        Ok(())
    }

    fn put_size(&mut self, size: usize) -> Result {
        self.put(&(size as u64).to_le_bytes())
    }

    fn put_text(&mut self, text: &str) -> Result {
        self.put_size(text.len()).and_then(|()| self.put(text.as_bytes()))
    }

    fn put_value(&mut self, field: &Field) -> Result {
        match field {
            Field::Count(number) => self.put(&number.to_le_bytes()),
            Field::Integer(number) => self.put(&number.to_le_bytes()),
            Field::Real(number) => self.put(&number.to_le_bytes()),
            Field::Flag(flag) => self.put(&[u8::from(*flag)]),
            Field::Text(text) => self.put_text(text),
            Field::List(items) => {
                self.put(&items.first().map_or(STRING, Field::kind).to_le_bytes())?;
                self.put_size(items.len())?;
                items.iter().try_for_each(|item| self.put_value(item))
            }
        }
    }
}

pub fn save(path: &Path, metadata: &[(String, Field)], tensors: &[Source]) -> Result {
    const ALIGNMENT: usize = DEFAULT_ALIGNMENT as usize;
    let (mut header, mut offset) = (Header::default(), 0);
    header.put(MAGIC)?;
    header.put(&3u32.to_le_bytes())?;
    header.put_size(tensors.len())?;
    header.put_size(metadata.len())?;
    for (key, field) in metadata {
        header.put_text(key)?;
        header.put(&field.kind().to_le_bytes())?;
        header.put_value(field)?;
    }
    for tensor in tensors {
        let found = ENCODINGS.iter().find(|(_, own)| *own == tensor.encoding);
        header.put_text(&tensor.name)?;
        header.put(&(tensor.shape.len() as u32).to_le_bytes())?;
        tensor.shape.iter().rev().try_for_each(|&size| header.put_size(size))?;
        header.put(&found.expect("the format has this encoding").0.to_le_bytes())?;
        header.put_size(offset)?;
        offset += tensor.bytes().next_multiple_of(ALIGNMENT);
    }

    let pad = |out: &mut dyn Write, len: usize| {
        out.write_all(&[0; ALIGNMENT][..len.next_multiple_of(ALIGNMENT) - len]).map_err(failure)
    };
    replace(path, |out| {
        out.write_all(&header.0).map_err(failure).and_then(|()| pad(out, header.0.len()))?;
        tensors.iter().try_for_each(|own| (own.write)(out).and_then(|()| pad(out, own.bytes())))
    })
}
