//! GGUF, the format of llama.cpp: a header with metadata and a list of tensors, and then their bytes.
//! A large model may be split over several such files.

mod header;
mod write;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use self::header::Header;
pub use self::write::{Field, Fields, Source, save};
use super::file::{Input, failure};
use crate::base::{Context, Dims, Dtype, Result, ensure, error};
use crate::ops::quantized::Format;
use crate::system::read_exact_at;

const MAGIC: &[u8] = b"GGUF";
const DEFAULT_ALIGNMENT: u64 = 32;
/// Each stays open while the model is read.
const MAX_PARTS: u64 = 256;

/// How a tensor's elements are stored.
#[derive(Clone, Copy, PartialEq)]
pub enum Encoding {
    Floats(Dtype),
    Blocks(Format),
}

/// By their numbers in the format.
const ENCODINGS: [(u32, Encoding); 11] = [
    (0, Encoding::Floats(Dtype::F32)),
    (1, Encoding::Floats(Dtype::F16)),
    (2, Encoding::Blocks(Format::Q4_0)),
    (3, Encoding::Blocks(Format::Q4_1)),
    (6, Encoding::Blocks(Format::Q5_0)),
    (7, Encoding::Blocks(Format::Q5_1)),
    (8, Encoding::Blocks(Format::Q8_0)),
    (12, Encoding::Blocks(Format::Q4K)),
    (13, Encoding::Blocks(Format::Q5K)),
    (14, Encoding::Blocks(Format::Q6K)),
    (30, Encoding::Floats(Dtype::Bf16)),
];

/// The names of the types from 9 on, for messages.
const LATER_TYPES: &str = "Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S \
    IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 Q4_0_4_4 Q4_0_4_8 Q4_0_8_8 TQ1_0 TQ2_0 IQ4_NL_4_4 IQ4_NL_4_8 \
    IQ4_NL_8_8 MXFP4 NVFP4 Q1_0";

impl Encoding {
    fn from_number(number: u32) -> Result<Self> {
        let known = ENCODINGS.iter().find(|(own, _)| *own == number).map(|&(_, encoding)| encoding);
        known.ok_or_else(|| {
            let name = LATER_TYPES.split_whitespace().nth((number as usize).wrapping_sub(9));
            error!(
                Unsupported,
                "its type is {}, which is not implemented; the supported types are F32, F16, \
                 BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K and Q6_K",
                name.map_or_else(|| format!("number {number}"), str::to_owned)
            )
        })
    }

    /// Of a row of that many elements.
    pub fn row_bytes(self, cols: usize) -> usize {
        match self {
            Self::Floats(dtype) => cols * dtype.size(),
            Self::Blocks(format) => format.row_bytes(cols),
        }
    }
}

/// A tensor of a file, which has all of its bytes.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub encoding: Encoding,
    /// In row-major order, which is the reverse of the file's.
    pub shape: Dims,
    input: &'a Input,
    offset: u64,
}

impl Entry<'_> {
    /// Fills the buffer with its bytes, after skipping so many.
    pub fn read_at(&self, skipped: usize, out: &mut [u8]) -> Result {
        read_exact_at(&self.input.file, out, self.offset + skipped as u64).map_err(failure)
    }
}

pub fn recognizes(path: &Path) -> Result<bool> {
    Ok(path.is_file() && Input::open(path)?.peek()?.starts_with(MAGIC))
}

/// The values of a file's metadata, by key.
pub struct Metadata(Map<String, Value>);

impl Metadata {
    /// Of a model's first file, given any of them. The tensors are not looked at.
    pub fn read(path: &Path) -> Result<Self> {
        open_first(path).map(|(_, header, _)| header.metadata)
    }

    pub fn value(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }

    fn typed<'a, T>(
        &'a self,
        key: &str,
        expected: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let read = |value| read(value).ok_or_else(|| error!(Format, "{key} is not {expected}"));
        self.value(key).map(read).transpose()
    }

    pub fn count(&self, key: &str) -> Result<Option<u64>> {
        self.typed(key, "an integer of at least 0", Value::as_u64)
    }

    pub fn real(&self, key: &str) -> Result<Option<f64>> {
        self.typed(key, "a number", Value::as_f64)
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", Value::as_bool)
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.typed(key, "a string", Value::as_str)
    }

    /// Empty if the key is absent.
    pub fn list<'a, T>(&'a self, key: &str, item: fn(&'a Value) -> Option<T>) -> Result<Vec<T>> {
        let read = |value: &'a Value| value.as_array()?.iter().map(item).collect();
        self.typed(key, "a list with the expected element type", read)
            .map(Option::unwrap_or_default)
    }
}

/// The tensors of all of a model's files.
pub struct Tensors {
    parts: Vec<Input>,
    /// Each with the number of its part.
    entries: BTreeMap<String, (usize, header::Tensor)>,
}

impl Tensors {
    /// Given any of the files. Each tensor is checked against its file's length.
    pub fn open(path: &Path) -> Result<(Self, Metadata)> {
        let (input, Header { metadata, tensors }, others) = open_first(path)?;
        let mut all = Self { parts: Vec::new(), entries: BTreeMap::new() };
        all.add_part(input, tensors)?;
        for path in others {
            let added = open_part(&path).and_then(|(input, own)| all.add_part(input, own.tensors));
            added.within(format_args!("its part {}", path.display()))?;
        }
        Ok((all, metadata))
    }

    fn add_part(&mut self, input: Input, tensors: Vec<(String, header::Tensor)>) -> Result {
        let mut claimed = 0u64;
        for (name, tensor) in tensors {
            let bytes = tensor.bytes().within(format_args!("the tensor {name:?}"))?;
            let end = tensor.offset.saturating_add(bytes);
            ensure!(
                end <= input.len,
                Format,
                "the file is truncated: it has {} bytes, and the tensor {name:?} ends at {end}",
                input.len
            );
            claimed += bytes;
            ensure!(claimed <= input.len, Format, "the file is damaged: its tensors overlap");
            ensure!(!self.entries.contains_key(&name), Format, "two tensors are named {name:?}");
            self.entries.insert(name, (self.parts.len(), tensor));
        }
        self.parts.push(input);
        Ok(())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    pub fn find(&self, name: &str) -> Option<Entry<'_>> {
        let &(part, header::Tensor { number, shape, offset }) = self.entries.get(name)?;
        let encoding = Encoding::from_number(number).expect("the tensors have been checked");
        Some(Entry { encoding, shape, input: &self.parts[part], offset })
    }

    pub fn get(&self, name: &str) -> Result<Entry<'_>> {
        self.find(name).ok_or_else(|| error!(NotFound, "the tensor {name:?} is missing"))
    }
}

fn open_part(path: &Path) -> Result<(Input, Header)> {
    let mut input = Input::open(path)?;
    Header::read(&mut input).map(|header| (input, header))
}

/// Also gives the paths of the other parts.
fn open_first(path: &Path) -> Result<(Input, Header, Vec<PathBuf>)> {
    let (input, header) = open_part(path)?;
    let count = header.metadata.count("split.count")?.unwrap_or(1);
    if count <= 1 {
        return Ok((input, header, Vec::new()));
    }
    ensure!(count <= MAX_PARTS, Unsupported, "the model has {count} parts, more than {MAX_PARTS}");
    let own = header.metadata.count("split.no")?.unwrap_or(0);
    let ending = |index: u64| format!("-{:05}-of-{count:05}.gguf", index.saturating_add(1));
    let stem = path.file_name().and_then(|name| name.to_str()?.strip_suffix(&ending(own)));
    let stem = stem.ok_or_else(|| {
        error!(Format, "the file is one of {count} parts, so its name must end in {}", ending(own))
    })?;
    let path_of = |index: u64| path.with_file_name(format!("{stem}{}", ending(index)));
    let (input, header) = match own {
        0 => (input, header),
        _ => open_part(&path_of(0)).within(format_args!("its part {}", path_of(0).display()))?,
    };
    Ok((input, header, (1..count).map(path_of).collect()))
}
