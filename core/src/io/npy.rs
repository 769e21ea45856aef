//! NumPy's NPY: a magic string, a Python dict of dtype, order and shape, and the elements. The
//! `npyz` crate cannot serve: it rejects the dicts that Python 2 wrote, and its parser takes exponential
//! time on nested braces, so a damaged header would hang the host.

use std::io::Read;
use std::path::Path;

use serde_json::Value;

use super::file::{self, Input, Stored, failure, for_pieces};
use super::json;
use super::replace::replace;
use crate::base::{Dims, Dtype, Layout, Result, check_free_memory, ensure, error, zeroed};
use crate::device::Device;
use crate::memory::{Tensor, View};

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// All that version 1 can have. The later ones exist for named fields.
const MAX_HEADER_BYTES: usize = 1 << 16;
/// Where the elements begin is a multiple of this.
const ALIGNMENT: usize = 64;

/// A dtype is saved under the first code that it has. The last three are widened.
const CODES: [(&str, Dtype); 12] = [
    ("f4", Dtype::F32),
    ("f8", Dtype::F64),
    ("f2", Dtype::F16),
    ("i1", Dtype::I8),
    ("u1", Dtype::U8),
    ("i4", Dtype::I32),
    ("i8", Dtype::I64),
    ("u8", Dtype::U64),
    ("b1", Dtype::Bool),
    ("i2", Dtype::I32),
    ("u2", Dtype::I32),
    ("u4", Dtype::I64),
];

struct Header {
    code: &'static str,
    dtype: Dtype,
    stored_size: usize,
    is_swapped: bool,
    is_fortran: bool,
    shape: Dims,
    data_start: u64,
}

impl Header {
    /// Leaves the file at its elements.
    fn read(input: &mut Input) -> Result<Self> {
        let (mut start, mut len) = ([0; 8], [0; 8]);
        input.file.read_exact(&mut start).map_err(failure)?;
        let len_bytes = match start[6] {
            1 => 2,
            2 | 3 => 4,
            version => {
                return Err(error!(Unsupported, "the NPY version is {version}, expected 1 to 3"));
            }
        };
        input.file.read_exact(&mut len[..len_bytes]).map_err(failure)?;
        let len = usize::from_le_bytes(len);
        ensure!(len <= MAX_HEADER_BYTES, Format, "the NPY header is damaged: it has {len} bytes");
        let mut text = zeroed(len)?;
        input.file.read_exact(&mut text).map_err(failure)?;
        let header = Self::parse(&text, (8 + len_bytes + len) as u64)?;

        let (shape, found) = (header.shape, input.len.saturating_sub(header.data_start));
        let expected = shape.bytes(header.stored_size).map_or(u64::MAX, |bytes| bytes as u64);
        ensure!(
            found >= expected,
            Format,
            "the file is truncated: it is too short for the shape {shape} in its header"
        );
        ensure!(
            found == expected,
            Format,
            "the file has more data than the shape {shape} in its header needs"
        );
        Ok(header)
    }

    fn parse(text: &[u8], data_start: u64) -> Result<Self> {
        let damaged = || error!(Format, "the NPY header is damaged");
        check_free_memory(16 * text.len())?;
        let dict: Value = json::parse("the NPY header", as_json(text).as_bytes())?;
        ensure!(
            !dict["descr"].is_array(),
            Unsupported,
            "the array has named fields: save each as an array of its own"
        );
        let descr = dict["descr"].as_str().ok_or_else(damaged)?;
        let own_code = descr.strip_prefix(['<', '>', '|', '=']).unwrap_or(descr);
        let &(code, dtype) = CODES.iter().find(|(code, _)| *code == own_code).ok_or_else(|| {
            error!(Unsupported, "the array has dtype {descr:?}, not a real number or bool")
        })?;
        let extents = dict["shape"].as_array().ok_or_else(damaged)?.iter();
        let extents = extents.map(|extent| extent.as_u64().map(|extent| extent as usize));
        let stored_size = usize::from(code.as_bytes()[1] - b'0');
        Ok(Self {
            code,
            dtype,
            stored_size,
            is_swapped: descr.starts_with('>') && stored_size > 1,
            is_fortran: dict["fortran_order"].as_bool().ok_or_else(damaged)?,
            shape: Dims::new(&extents.collect::<Option<Vec<_>>>().ok_or_else(damaged)?)?,
            data_start,
        })
    }

    /// The stored elements at the start of `bytes` become all of them.
    fn convert(&self, bytes: &mut [u8]) {
        let (stored, size) = (self.stored_size, self.dtype.size());
        let count = bytes.len() / size;
        if self.is_swapped {
            bytes[..count * stored].chunks_exact_mut(stored).for_each(<[u8]>::reverse);
        }
        file::widen(bytes, stored, size, self.code == "i2");
    }
}

/// Python 2 wrote an L after a long integer.
fn as_json(python: &[u8]) -> String {
    let respell = |&byte: &u8| match byte {
        b'\'' => Some('"'),
        b'(' => Some('['),
        b')' => Some(']'),
        b'L' | 0..=b' ' => None,
        _ => Some(char::from(byte)),
    };
    let text: String = python.iter().filter_map(respell).collect();
    text.replace(",]", "]").replace(",}", "}").replace("True", "true").replace("False", "false")
}

pub fn load(device: &Device, mut input: Input) -> Result<Tensor> {
    let header = Header::read(&mut input)?;
    let tensor = device.tensor(header.dtype, header.shape)?;
    let (mut as_stored, rank) = (tensor.view(), tensor.rank());
    for axis in 0..if header.is_fortran { rank / 2 } else { 0 } {
        as_stored = as_stored.swapped(axis, rank - 1 - axis);
    }
    for_pieces(&as_stored, |piece, bytes| {
        input.file.read_exact(&mut bytes[..piece.count() * header.stored_size]).map_err(failure)?;
        header.convert(bytes);
        device.write(piece, bytes)
    })?;
    Ok(tensor)
}

pub fn locate(input: &mut Input) -> Result<Stored> {
    let Header { code, dtype, stored_size, is_swapped, is_fortran, shape, data_start } =
        Header::read(input)?;
    ensure!(
        !is_swapped && stored_size == dtype.size(),
        Unsupported,
        "the elements are {}{code}, which must be converted: load the file and save it again",
        if is_swapped { "big-endian " } else { "" }
    );
    let reversed = |dims: Dims| dims.iter().rev().copied().collect::<Dims>();
    let layout = match is_fortran {
        true => Layout { shape, strides: reversed(Layout::packed(reversed(shape)).strides) },
        false => Layout::packed(shape),
    };
    Ok(Stored { offset: data_start, dtype, layout })
}

pub fn save(device: &Device, tensor: &View, path: &Path) -> Result {
    let dtype = tensor.dtype();
    let (code, _) = CODES.iter().find(|&&(_, own)| own == dtype).ok_or_else(|| {
        error!(Dtype, "tensor has dtype {dtype}, which NumPy lacks: copy it to f32 first")
    })?;
    let order = if dtype.size() == 1 { '|' } else { '<' };
    let extents: Vec<_> = tensor.shape().iter().map(usize::to_string).collect();
    let shape = extents.join(", ") + if extents.len() == 1 { "," } else { "" };
    let dict =
        format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({shape}), }}");
    let start = MAGIC.len() + 4;
    let len = (start + dict.len() + 1).next_multiple_of(ALIGNMENT) - start;
    let padded = format!("{dict:0$}\n", len - 1);
    let header = [MAGIC, &[1, 0], &(len as u16).to_le_bytes(), padded.as_bytes()].concat();
    replace(path, |out| {
        out.write_all(&header).map_err(failure)?;
        file::write_tensor(device, tensor, out)
    })
}
