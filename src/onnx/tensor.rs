//! The tensors that a file stores, within itself or in files beside it.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use prost::bytes::Bytes;

use super::proto;
use crate::base::{Context, Dims, Dtype, Result, ensure, error, reserve};
use crate::device::Device;
use crate::io::file::{Input, for_pieces};
use crate::io::folder::file_in;
use crate::memory::View;

/// Copying a smaller tensor is quicker than reading it again.
const LEAST_REREAD_BYTES: usize = 4096;

/// With their numbers in the standard.
const DTYPES: [(i32, Dtype); 10] = [
    (1, Dtype::F32),
    (2, Dtype::U8),
    (3, Dtype::I8),
    (6, Dtype::I32),
    (7, Dtype::I64),
    (9, Dtype::Bool),
    (10, Dtype::F16),
    (11, Dtype::F64),
    (13, Dtype::U64),
    (16, Dtype::Bf16),
];

pub fn dtype_of(code: impl Into<i64>) -> Result<Dtype> {
    let code = code.into();
    let found = DTYPES.iter().find(|own| i64::from(own.0) == code);
    found.map(|own| own.1).ok_or_else(|| {
        let name = match code {
            4 => "uint16",
            5 => "int16",
            8 => "string",
            12 => "uint32",
            14 | 15 => "complex",
            17..=20 | 24 => "float8",
            21 | 22 => "4-bit integer",
            _ => return error!(Unsupported, "the element type {code} is not supported"),
        };
        error!(Unsupported, "the element type {name} is not supported")
    })
}

pub fn code_of(dtype: Dtype) -> i32 {
    DTYPES.iter().find(|own| own.1 == dtype).map_or(0, |own| own.0)
}

#[derive(Clone)]
pub struct Stored {
    pub dtype: Dtype,
    pub shape: Dims,
    data: Data,
}

#[derive(Clone)]
enum Data {
    Held(Bytes),
    /// At an offset of the model's own file, which is kept open.
    Own {
        file: Arc<Input>,
        offset: u64,
    },
    External {
        path: PathBuf,
        offset: u64,
    },
}

impl Stored {
    pub fn held(dtype: Dtype, shape: Dims, bytes: impl Into<Bytes>) -> Self {
        Self { dtype, shape, data: Data::Held(bytes.into()) }
    }

    pub fn of_numbers(
        dtype: Dtype,
        shape: Dims,
        numbers: impl IntoIterator<Item = f64>,
    ) -> Result<Self> {
        let mut bytes = Vec::new();
        reserve(&mut bytes, shape.bytes(dtype.size())?)?;
        numbers.into_iter().for_each(|number| dtype.encode(number, &mut bytes));
        Ok(Self::held(dtype, shape, bytes))
    }

    /// `folder` is that of the model's file, if it has one.
    pub fn read(tensor: &proto::Tensor, folder: Option<&Path>) -> Result<Self> {
        let (dtype, dims) = (dtype_of(tensor.data_type)?, &tensor.dims);
        ensure!(dims.iter().all(|&size| size >= 0), Format, "a size is negative");
        let shape = Dims::new(&dims.iter().map(|&size| size as usize).collect::<Vec<_>>())?;
        let len = shape.bytes(dtype.size())?;
        if tensor.data_location == 1 {
            return Ok(Self { dtype, shape, data: external(tensor, folder, len as u64)? });
        }
        let bytes = match dtype {
            _ if !tensor.raw_data.is_empty() => tensor.raw_data.clone(),
            Dtype::F32 => low_bytes(&tensor.float_data, 4)?,
            Dtype::F64 => low_bytes(&tensor.double_data, 8)?,
            Dtype::I64 => low_bytes(&tensor.int64_data, 8)?,
            Dtype::U64 => low_bytes(&tensor.uint64_data, 8)?,
            _ => low_bytes(&tensor.int32_data, dtype.size())?,
        };
        let found = bytes.len();
        ensure!(found == len, Format, "it has {found} bytes, but {dtype} {shape} takes {len}");
        Ok(Self::held(dtype, shape, bytes))
    }

    /// Lets go of `contents`, which are all of `file`. A large tensor is read from there again later.
    pub fn detach(&mut self, contents: &[u8], file: &Arc<Input>) -> Result {
        let Data::Held(bytes) = &self.data else { return Ok(()) };
        if !contents.as_ptr_range().contains(&bytes.as_ptr()) {
            return Ok(());
        }
        self.data = if bytes.len() < LEAST_REREAD_BYTES {
            let mut copy = Vec::new();
            reserve(&mut copy, bytes.len())?;
            copy.extend_from_slice(bytes);
            Data::Held(copy.into())
        } else {
            let offset = (bytes.as_ptr().addr() - contents.as_ptr().addr()) as u64;
            Data::Own { file: Arc::clone(file), offset }
        };
        Ok(())
    }

    /// Writes the elements in the dtype of `out`.
    pub fn write_to(&self, device: &Device, out: &View) -> Result {
        match &self.data {
            Data::Own { file, offset }
                if out.dtype() == self.dtype && self.dtype != Dtype::Bool =>
            {
                let mut offset = *offset;
                for_pieces(out, |piece, bytes| {
                    file.read_into(offset, bytes)?;
                    offset += bytes.len() as u64;
                    device.write(piece, bytes)
                })
            }
            _ => device.write(out, &self.bytes_as(out.dtype())?),
        }
    }

    pub fn bytes(&self) -> Result<Bytes> {
        let (len, mut bytes) = (self.shape.count() * self.dtype.size(), Vec::new());
        match &self.data {
            Data::Held(bytes) => Ok(bytes.clone()),
            Data::Own { file, offset } => {
                file.read_at(*offset, len, &mut bytes)?;
                Ok(bytes.into())
            }
            Data::External { path, offset } => {
                let read = Input::open(path)
                    .and_then(|input| input.read_at(*offset, len, &mut bytes).map(drop));
                read.within(path.display()).map(|()| bytes.into())
            }
        }
    }

    pub fn numbers(&self) -> Result<impl ExactSizeIterator<Item = f64> + Clone + use<>> {
        let (bytes, dtype, size) = (self.bytes()?, self.dtype, self.dtype.size());
        Ok((0..self.shape.count()).map(move |at| dtype.decode(&bytes[at * size..][..size])))
    }

    /// A bool of a file may be any byte, so that dtype is always converted.
    pub fn bytes_as(&self, dtype: Dtype) -> Result<Bytes> {
        match dtype == self.dtype && dtype != Dtype::Bool {
            true => self.bytes(),
            false => Self::of_numbers(dtype, self.shape, self.numbers()?)?.bytes(),
        }
    }

    /// The number that all elements are, if there is one.
    pub fn uniform(&self) -> Option<f64> {
        let mut numbers = self.numbers().ok()?;
        numbers.next().filter(|&first| numbers.all(|number| number == first))
    }
}

/// A typed field holds each element in the lowest bytes of its own type.
fn low_bytes<T: bytemuck::Pod>(values: &[T], size: usize) -> Result<Bytes> {
    let mut bytes = Vec::new();
    reserve(&mut bytes, values.len() * size)?;
    values.iter().for_each(|value| bytes.extend(&bytemuck::bytes_of(value)[..size]));
    Ok(bytes.into())
}

fn external(tensor: &proto::Tensor, folder: Option<&Path>, len: u64) -> Result<Data> {
    let entry = |key: &str| tensor.external_data.iter().find(|own| own.key == key);
    let number = |key: &str, default: u64| {
        let parsed = entry(key).map_or(Ok(default), |own| own.value.parse());
        parsed.map_err(|_| error!(Format, "the {key} of its external data is not a number"))
    };
    let location = entry("location").map_or("", |own| &own.value);
    let folder = folder.ok_or_else(|| {
        error!(Unsupported, "its data is in the file {location:?}, so load the model from its path")
    })?;
    let name = Path::new(location).components().filter(|part| *part != Component::CurDir);
    let (path, offset) = (file_in(folder, name.collect::<PathBuf>())?, number("offset", 0)?);
    let (stated, file) = (number("length", len)?, Input::open(&path).within(path.display())?);
    ensure!(stated == len, Format, "its external data has {stated} bytes, expected {len}");
    let fits = offset.checked_add(len).is_some_and(|end| end <= file.len);
    ensure!(fits, Format, "{}: the file is truncated", path.display());
    Ok(Data::External { path, offset })
}
