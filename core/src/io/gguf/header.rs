//! Reads a GGUF header. Each count is checked against the limits and the rest of the file before
//! anything is allocated for it.

use std::io::{BufReader, Read};

use serde_json::{Map, Value};

use super::{DEFAULT_ALIGNMENT, Encoding, MAGIC, Metadata};
use crate::base::{Context, Dims, Result, check_free_memory, ensure, error, reserve, zeroed};
use crate::io::file::{Input, failure};
use crate::io::kinds;

const MAX_HEADER_BYTES: u64 = 256 << 20;
/// Of keys, and of tensors.
const MAX_ENTRIES: u64 = 1 << 16;
/// In all lists together.
const MAX_ITEMS: u64 = 1 << 22;
const MAX_RANK: u32 = 4;
/// More than an entry or an item takes besides its text, with the copies that its readers make.
const VALUE_BYTES: usize = 256;

/// The types of metadata that are no numbers.
pub const STRING: u32 = 8;
pub const LIST: u32 = 9;

pub struct Header {
    pub metadata: Metadata,
    pub tensors: Vec<(String, Tensor)>,
}

#[derive(Clone, Copy)]
pub struct Tensor {
    /// Of its type.
    pub number: u32,
    pub shape: Dims,
    /// From the start of the file.
    pub offset: u64,
}

impl Tensor {
    pub fn bytes(&self) -> Result<u64> {
        let (encoding, shape) = (Encoding::from_number(self.number)?, self.shape);
        let is_whole = match encoding {
            Encoding::Floats(_) => true,
            Encoding::Blocks(format) => shape.width().is_multiple_of(format.block_len()),
        };
        ensure!(
            is_whole && shape.bytes(size_of::<f32>()).is_ok() && shape.count() > 0,
            Format,
            "its shape is {shape}, which is empty, too large, or not a whole number of quantization blocks"
        );
        Ok((shape.count() / shape.width() * encoding.row_bytes(shape.width())) as u64)
    }
}

impl Header {
    pub fn read(input: &mut Input) -> Result<Self> {
        let start = input.peek()?;
        if !start.starts_with(MAGIC) {
            return Err(kinds::wrong_kind(&start, "a GGUF file"));
        }
        let mut parser =
            Parser { file: BufReader::new(&input.file), at: 0, len: input.len, items: 0 };
        let (_, version) = (parser.word()?, parser.word()?);
        ensure!(
            version > 0xFFFF || (2..=3).contains(&version),
            Unsupported,
            "the file has version {version} of GGUF, expected 2 or 3"
        );
        ensure!(version <= 3, Unsupported, "the file is big-endian, which is not implemented");
        let (tensor_count, key_count) = (parser.long()?, parser.long()?);
        ensure!(
            tensor_count.max(key_count) <= MAX_ENTRIES,
            Format,
            "the header lists {tensor_count} tensors and {key_count} keys, expected at most {MAX_ENTRIES} of each"
        );
        check_free_memory((tensor_count + key_count) as usize * 4 * VALUE_BYTES)?;

        let mut metadata = Map::new();
        for _ in 0..key_count {
            let key = parser.text()?;
            let value =
                parser.word().and_then(|kind| parser.value(kind)).within(key.escape_debug())?;
            metadata.insert(key, value);
        }
        let metadata = Metadata(metadata);
        let mut tensors = (0..tensor_count).map(|_| parser.tensor()).collect::<Result<Vec<_>>>()?;
        let alignment = metadata.count("general.alignment")?.unwrap_or(DEFAULT_ALIGNMENT);
        ensure!(
            alignment.is_power_of_two(),
            Format,
            "general.alignment is {alignment}, expected a power of two"
        );
        for (_, tensor) in &mut tensors {
            tensor.offset = tensor.offset.saturating_add(parser.at.next_multiple_of(alignment));
        }
        Ok(Self { metadata, tensors })
    }
}

struct Parser<R> {
    file: R,
    at: u64,
    len: u64,
    items: u64,
}

impl<R: Read> Parser<R> {
    fn expect_bytes(&self, count: u64) -> Result {
        let end = self.at.saturating_add(count);
        ensure!(end <= self.len, Format, "the file is truncated or damaged within its header");
        ensure!(
            end <= MAX_HEADER_BYTES,
            Format,
            "the header has more than {MAX_HEADER_BYTES} bytes"
        );
        Ok(())
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result {
        self.expect_bytes(bytes.len() as u64)?;
        self.at += bytes.len() as u64;
        self.file.read_exact(bytes).map_err(failure)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn word(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn long(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn text(&mut self) -> Result<String> {
        let len = self.long()?;
        let mut bytes = self.expect_bytes(len).and_then(|()| zeroed(len as usize))?;
        self.fill(&mut bytes)?;
        String::from_utf8(bytes).map_err(|_| error!(Format, "a string of the header is not UTF-8"))
    }

    fn value(&mut self, kind: u32) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.word()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            // By way of its shortest digits, 1e-5 is still that in f64.
            6 => f32::from_le_bytes(self.bytes()?).to_string().parse::<f64>().ok().into(),
            7 => (self.bytes()? != [0]).into(),
            STRING => self.text()?.into(),
            LIST => self.list()?.into(),
            10 => self.long()?.into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => f64::from_le_bytes(self.bytes()?).into(),
            _ => return Err(error!(Format, "the value has the unknown type {kind}")),
        })
    }

    fn list(&mut self) -> Result<Vec<Value>> {
        let (kind, count, mut items) = (self.word()?, self.long()?, Vec::new());
        ensure!(kind != LIST, Unsupported, "lists of lists are not implemented");
        self.expect_bytes(count)?;
        self.items += count;
        ensure!(
            self.items <= MAX_ITEMS,
            Format,
            "the header's lists have more than {MAX_ITEMS} items"
        );
        check_free_memory(count as usize * VALUE_BYTES)?;
        reserve(&mut items, count as usize)?;
        for _ in 0..count {
            items.push(self.value(kind)?);
        }
        Ok(items)
    }

    fn tensor(&mut self) -> Result<(String, Tensor)> {
        let (name, rank) = (self.text()?, self.word()?);
        ensure!(
            (1..=MAX_RANK).contains(&rank),
            Format,
            "the tensor {name:?} has {rank} axes, expected 1 to {MAX_RANK}"
        );
        let sizes = (0..rank).map(|_| self.long()).collect::<Result<Vec<_>>>()?;
        let shape = sizes.into_iter().rev().map(|size| size as usize).collect();
        Ok((name, Tensor { shape, number: self.word()?, offset: self.long()? }))
    }
}
