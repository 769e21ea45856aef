//! Safetensors: the length of a JSON header, the header, and the tensors' bytes. The `safetensors`
//! crate parses, validates and prints the header.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use once_cell::sync::OnceCell;
use safetensors::tensor::{Dtype as Stored, Metadata, TensorInfo};

use super::file::{self, Input, failure, for_pieces, pieces};
use super::replace::replace;
use super::{json, kinds};
use crate::base::{Dims, Dtype, ErrorKind, Layout, Named, Result, ensure, error};
use crate::device::Device;
use crate::memory::{Region, Tensor, View};
use crate::ops::elementwise::{Binary, BinaryOp, Cast};
use crate::ops::quantized::Quantized;
use crate::ops::reduce::Norm;
use crate::system::read_exact_at;

/// Read or mapped at once, which adds little to the memory in use.
const PIECE_BYTES: usize = 4 << 20;
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

fn stored(dtype: Dtype) -> Stored {
    match dtype {
        Dtype::F32 => Stored::F32,
        Dtype::F64 => Stored::F64,
        Dtype::F16 => Stored::F16,
        Dtype::Bf16 => Stored::BF16,
        Dtype::I8 => Stored::I8,
        Dtype::U8 => Stored::U8,
        Dtype::I32 => Stored::I32,
        Dtype::I64 => Stored::I64,
        Dtype::U64 => Stored::U64,
        Dtype::Bool => Stored::BOOL,
        Dtype::F8E4m3 => Stored::F8_E4M3,
    }
}

/// The dtype for integers that no tensor can have.
fn widened(stored: Stored) -> Option<Dtype> {
    match stored {
        Stored::I16 | Stored::U16 => Some(Dtype::I32),
        Stored::U32 => Some(Dtype::I64),
        _ => None,
    }
}

fn header_len(start: &[u8]) -> Option<u64> {
    let (len, rest) = start.split_first_chunk()?;
    Some(u64::from_le_bytes(*len))
        .filter(|&len| len <= MAX_HEADER_BYTES && rest.first() == Some(&b'{'))
}

/// A header of some lengths begins like IDX or gzip, so the length must fit the file too.
pub(super) fn recognizes(start: &[u8], file_len: u64) -> bool {
    header_len(start).is_some_and(|len| 8 + len <= file_len)
}

pub struct Reader {
    input: Input,
    header: Metadata,
    data_start: u64,
    /// All of the file, once an entry has been mapped privately.
    mapping: OnceCell<Arc<Region>>,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        Self::new(Input::open(path)?)
    }

    pub(super) fn new(mut input: Input) -> Result<Self> {
        let start = input.peek()?;
        let len = header_len(&start).ok_or_else(|| kinds::wrong_kind(&start, "safetensors"))?;
        let data_start = 8 + len;
        ensure!(data_start <= input.len, Format, "the file is truncated within its header");
        let mut text = Vec::new();
        let header: Metadata =
            json::parse("the safetensors header", input.read_at(8, len as usize, &mut text)?)?;
        let (found, expected) = (input.len - data_start, header.data_len() as u64);
        ensure!(
            found >= expected,
            Format,
            "the file is truncated: it has {found} of {expected} bytes of data"
        );
        ensure!(
            found == expected,
            Format,
            "the file has {found} bytes of data, but its header describes {expected}"
        );
        Ok(Self { input, header, data_start, mapping: OnceCell::new() })
    }

    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.header.metadata().as_ref()?.get(key).map(String::as_str)
    }

    pub fn data_bytes(&self) -> usize {
        self.header.data_len()
    }

    /// Without a name, the file's only entry.
    fn choose(&self, name: Option<&str>) -> Result<String> {
        let mut names = self.header.offset_keys();
        ensure!(
            name.is_some() || names.len() == 1,
            Argument,
            "name is NULL, but the file has {} entries",
            names.len()
        );
        Ok(name.map_or_else(|| names.remove(0), str::to_owned))
    }

    pub(super) fn load(&self, device: &Device, name: Option<&str>) -> Result<Tensor> {
        let name = self.choose(name)?;
        let (dtype, shape) = self.describe(&name)?;
        let tensor = device.tensor(dtype, shape)?;
        self.read_entry(device, self.info(&name)?, &tensor).map(|()| tensor)
    }

    pub(super) fn map(&self, device: &Device, name: Option<&str>) -> Result<Tensor> {
        let name = self.choose(name)?;
        let (dtype, shape) = self.describe(&name)?;
        shape.bytes(dtype.size())?;
        let info = self.info(&name)?;
        ensure!(
            widened(info.dtype).is_none(),
            Unsupported,
            "the elements are {}, which must be converted: load the file and save it again",
            info.dtype
        );
        let offset = self.data_start + info.data_offsets.0 as u64;
        file::Stored { offset, dtype, layout: Layout::packed(shape) }.map(&self.input, device)
    }

    /// The entry where it lies, if it has that dtype and is aligned. What is written to the tensor
    /// stays in this process.
    pub fn map_privately(
        &self,
        device: &Device,
        name: &str,
        dtype: Dtype,
    ) -> Result<Option<Tensor>> {
        let (info, (_, shape)) = (self.info(name)?, self.describe(name)?);
        let offset = self.data_start as usize + info.data_offsets.0;
        if info.dtype != stored(dtype) || !offset.is_multiple_of(dtype.size()) {
            return Ok(None);
        }
        let region =
            self.mapping.get_or_try_init(|| self.input.map_privately(device).map(Arc::new))?;
        Tensor::packed(Arc::clone(region), offset, dtype, shape).map(Some)
    }

    pub fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    pub fn describe(&self, name: &str) -> Result<(Dtype, Dims)> {
        let info = self.info(name)?;
        let dtype = Dtype::ALL.iter().find(|&&dtype| stored(dtype) == info.dtype);
        let dtype = dtype.copied().or(widened(info.dtype)).ok_or_else(|| {
            error!(Unsupported, "{name:?} has dtype {}, which is not supported", info.dtype)
        })?;
        Ok((dtype, Dims::new(&info.shape)?))
    }

    /// Fills a view of the entry's shape, with any strides and dtype, from an entry of floats.
    pub fn convert(&self, device: &Device, name: &str, view: &View, maps: bool) -> Result {
        self.convert_rows(device, name, 0, view, maps)
    }

    /// The same for as many of the entry's rows from `first` on as the view has.
    pub fn convert_rows(
        &self,
        device: &Device,
        name: &str,
        first: usize,
        view: &View,
        maps: bool,
    ) -> Result {
        let (dtype, shape) = self.describe(name)?;
        let skipped = first * shape.iter().skip(1).product::<usize>();
        assert!(skipped + view.count() <= shape.count() && dtype.is_float());
        let start = self.info(name)?.data_offsets.0 + skipped * dtype.size();
        let (mut offset, mut staging) = (self.data_start + start as u64, None);
        let mut buffer = Vec::new();
        for piece in pieces(view, PIECE_BYTES) {
            let len = piece.count() * dtype.size();
            let mut store = |bytes: &[u8]| {
                if dtype == piece.dtype() {
                    return device.write(&piece, bytes);
                }
                // No piece is longer than the first.
                let staging: &Tensor = match &mut staging {
                    Some(staging) => staging,
                    unmade => unmade.insert(device.tensor(dtype, *piece.shape())?),
                };
                let src = staging.slice(0..piece.shape()[0]);
                device.write(&src, bytes).and_then(|()| device.run(Cast { src, dst: piece }))
            };
            match maps {
                true => self.input.with_mapped(offset, len, store),
                false => store(self.input.read_at(offset, len, &mut buffer)?),
            }?;
            offset += len as u64;
        }
        Ok(())
    }

    /// Whether two entries of floats have the same values once both are rounded to `dtype`.
    pub fn equals_as(
        &self,
        host: &Device,
        dtype: Dtype,
        name: &str,
        (other, other_name): (&Self, &str),
    ) -> Result<bool> {
        if self.has_same_bytes(name, other, other_name)? {
            return Ok(true);
        }
        let ((own_dtype, shape), (their_dtype, their_shape)) =
            (self.describe(name)?, other.describe(other_name)?);
        if shape != their_shape || !own_dtype.is_float() || !their_dtype.is_float() {
            return Ok(false);
        }
        let (a, b) = (host.tensor(dtype, shape)?, host.tensor(dtype, shape)?);
        self.convert(host, name, &a, false)?;
        other.convert(host, other_name, &b, false)?;
        // Two floats differ by 0 only if they are equal.
        let norm = host.tensor(Dtype::F64, [])?;
        host.run(Binary { op: BinaryOp::Sub, a: a.view(), b: b.view(), out: a.view() })?;
        host.run(Norm { x: a.view(), out: norm.view() })?;
        host.read_f64(&norm).map(|[norm]| norm == 0.0)
    }

    fn has_same_bytes(&self, name: &str, other: &Self, other_name: &str) -> Result<bool> {
        let (own, theirs) = (self.info(name)?, other.info(other_name)?);
        let mut is_equal = own.dtype == theirs.dtype && own.shape == theirs.shape;
        let (len, mut done) = (own.data_offsets.1 - own.data_offsets.0, 0);
        let (mut first, mut second) = (Vec::new(), Vec::new());
        while is_equal && done < len {
            let start = |file: &Self, info: &TensorInfo| {
                file.data_start + (info.data_offsets.0 + done) as u64
            };
            let piece = PIECE_BYTES.min(len - done);
            is_equal = self.input.read_at(start(self, own), piece, &mut first)?
                == other.input.read_at(start(other, theirs), piece, &mut second)?;
            done += piece;
        }
        Ok(is_equal)
    }

    /// Fills a packed tensor from an entry of the same dtype and shape.
    pub fn read(&self, device: &Device, name: &str, tensor: &View) -> Result {
        self.read_entry(device, self.expect(name, tensor.dtype(), tensor.shape())?, tensor)
    }

    /// Fills a quantized matrix from an entry that [`Entry::of_blocks`] has described.
    pub fn read_blocks(&self, device: &Arc<Device>, name: &str, out: &Quantized) -> Result {
        let row_bytes = out.format.row_bytes(out.shape[1]);
        let start = self.expect(name, Dtype::U8, &[out.shape[0], row_bytes].into())?.data_offsets.0;
        device.write_blocks(out, 1, &mut |rows, bytes| {
            let offset = self.data_start + (start + rows.start * row_bytes) as u64;
            read_exact_at(&self.input.file, bytes, offset).map_err(failure)
        })
    }

    /// The elements of an entry that the file must have, with that dtype and shape.
    pub fn bytes(&self, name: &str, dtype: Dtype, shape: &Dims) -> Result<Vec<u8>> {
        let info =
            self.expect(name, dtype, shape).map_err(|error| error.with_kind(ErrorKind::Format))?;
        let ((start, end), mut bytes) = (info.data_offsets, Vec::new());
        self.input.read_at(self.data_start + start as u64, end - start, &mut bytes)?;
        Ok(bytes)
    }

    fn expect(&self, name: &str, dtype: Dtype, shape: &Dims) -> Result<&TensorInfo> {
        let (info, dtype) = (self.info(name)?, stored(dtype));
        ensure!(
            info.dtype == dtype && info.shape == **shape,
            Format,
            "{name:?} is {} of shape {:?}, expected {dtype} of shape {shape}",
            info.dtype,
            info.shape
        );
        Ok(info)
    }

    fn read_entry(&self, device: &Device, info: &TensorInfo, tensor: &View) -> Result {
        let (mut offset, size) =
            (self.data_start + info.data_offsets.0 as u64, info.dtype.bitsize() / 8);
        for_pieces(tensor, |piece, bytes| {
            let len = piece.count() * size;
            read_exact_at(&self.input.file, &mut bytes[..len], offset).map_err(failure)?;
            offset += len as u64;
            file::widen(bytes, size, piece.dtype().size(), info.dtype == Stored::I16);
            device.write(piece, bytes)
        })
    }

    fn info(&self, name: &str) -> Result<&TensorInfo> {
        self.header.info(name).ok_or_else(|| error!(NotFound, "the file has no entry {name:?}"))
    }
}

/// Writes an entry's bytes.
type Writer<'a> = Box<dyn Fn(&mut dyn Write) -> Result + 'a>;

/// A tensor that is to be saved.
pub struct Entry<'a> {
    name: String,
    dtype: Dtype,
    shape: Dims,
    write: Writer<'a>,
}

impl<'a> Entry<'a> {
    pub fn of(device: &'a Device, name: String, tensor: Tensor) -> Self {
        Self::made_by(device, name, (tensor.dtype(), *tensor.shape()), move || Ok(tensor.clone()))
    }

    /// For a tensor that need only exist while it is written.
    pub fn made_by(
        device: &'a Device,
        name: String,
        (dtype, shape): (Dtype, Dims),
        make: impl Fn() -> Result<Tensor> + 'a,
    ) -> Self {
        Self {
            name,
            dtype,
            shape,
            write: Box::new(move |out| file::write_tensor(device, &*make()?, out)),
        }
    }

    /// Bytes, with a row of blocks for each of the matrix's, as in GGUF.
    pub fn of_blocks(device: &'a Device, name: String, weight: Quantized) -> Self {
        let shape = [weight.shape[0], weight.format.row_bytes(weight.shape[1])].into();
        let write = move |out: &mut dyn Write| {
            device.read_blocks(&weight, 1, &mut |_, bytes| out.write_all(bytes).map_err(failure))
        };
        Self { name, dtype: Dtype::U8, shape, write: Box::new(write) }
    }
}

/// Writes tensors, each aligned to its dtype, with one entry of metadata.
pub fn save(path: &Path, metadata: (&str, String), mut tensors: Vec<Entry>) -> Result {
    tensors.sort_by_key(|tensor| Reverse(tensor.dtype.size()));
    let mut end = 0;
    let entries = tensors.iter().map(|Entry { name, dtype, shape, .. }| {
        let start = end;
        end += shape.count() * dtype.size();
        (
            name.clone(),
            TensorInfo { dtype: stored(*dtype), shape: shape.to_vec(), data_offsets: (start, end) },
        )
    });
    let header = Metadata::new(
        Some(HashMap::from([(metadata.0.to_owned(), metadata.1)])),
        entries.collect(),
    );
    let header = header.map_err(|cause| error!(Internal, "{cause}"))?;
    let mut text = serde_json::to_vec(&header).map_err(|cause| error!(Internal, "{cause}"))?;
    text.resize(text.len().next_multiple_of(8), b' ');
    ensure!(
        text.len() as u64 <= MAX_HEADER_BYTES,
        Unsupported,
        "the header would have {} bytes, more than safetensors allows",
        text.len()
    );

    replace(path, |out| {
        out.write_all(&(text.len() as u64).to_le_bytes())
            .and_then(|()| out.write_all(&text))
            .map_err(failure)?;
        tensors.iter().try_for_each(|tensor| (tensor.write)(out))
    })
}
