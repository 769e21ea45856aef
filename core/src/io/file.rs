use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::path::Path;
use std::sync::Arc;

use super::kinds::PEEKED_BYTES;
use crate::base::{Dtype, Error, Layout, Result, ensure, error, reserve};
use crate::device::Device;
use crate::memory::{Region, Tensor, View};
use crate::system::read_exact_at;

const PIECE_BYTES: usize = 256 << 10;

pub fn failure(error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::UnexpectedEof => error!(Format, "the file is truncated"),
        ErrorKind::InvalidData | ErrorKind::InvalidInput if error.raw_os_error().is_none() => {
            error!(Format, "the file is damaged: {error}")
        }
        ErrorKind::FileTooLarge if error.raw_os_error().is_none() => error!(Format, "{error}"),
        ErrorKind::OutOfMemory => error!(OutOfMemory, "{error}"),
        _ => error!(Io, "{error}"),
    }
}

pub struct Input {
    pub file: File,
    pub len: u64,
}

impl Input {
    pub fn open(path: &Path) -> Result<Self> {
        let metadata = fs::metadata(path).map_err(failure)?;
        ensure!(!metadata.is_dir(), Io, "this is a folder, not a regular file");
        // Opening a pipe would wait for a writer.
        ensure!(metadata.is_file(), Io, "not a regular file");
        let file = File::open(path).map_err(failure)?;
        Ok(Self { len: file.metadata().map_err(failure)?.len(), file })
    }

    pub fn read_at<'a>(
        &self,
        offset: u64,
        len: usize,
        buffer: &'a mut Vec<u8>,
    ) -> Result<&'a [u8]> {
        self.read_into(offset, resized(buffer, len)?)?;
        Ok(buffer)
    }

    pub fn read_into(&self, offset: u64, out: &mut [u8]) -> Result {
        read_exact_at(&self.file, out, offset).map_err(failure)
    }

    /// All of the file, which may have at most so many bytes.
    pub fn read_all(&self, most: u64) -> Result<Vec<u8>> {
        let (len, mut bytes) = (self.len, Vec::new());
        ensure!(
            len <= most,
            Unsupported,
            "the file has {len} bytes, more than the limit of {most}"
        );
        self.read_at(0, len as usize, &mut bytes)?;
        Ok(bytes)
    }

    /// Some of the bytes, mapped for as long as `work` takes.
    pub fn with_mapped(
        &self,
        offset: u64,
        len: usize,
        work: impl FnOnce(&[u8]) -> Result,
    ) -> Result {
        ensure!(
            self.file.metadata().map_err(failure)?.len() >= offset + len as u64,
            Format,
            "the file is truncated"
        );
        #[allow(unsafe_code)]
        // SAFETY: the file has these bytes, and the C function that asks for a mapping tells its
        // caller that nothing may shorten the file meanwhile. They are only copied.
        let mapping = unsafe {
            memmap2::MmapOptions::new().offset(offset).len(len).populate().map(&self.file)
        };
        work(&mapping.map_err(failure)?)
    }

    /// All of the file, with each page copied when it is first written.
    pub fn map_privately(&self, device: &Device) -> Result<Region> {
        #[allow(unsafe_code)]
        // SAFETY: the C function tells its caller that nothing may change the file while it is mapped.
        let mapping = unsafe { memmap2::MmapOptions::new().map_copy(&self.file) };
        Ok(Region::of_private_file(mapping.map_err(failure)?, device.id()))
    }

    /// The first few bytes, which stay unread.
    pub fn peek(&mut self) -> Result<Vec<u8>> {
        let mut start = Vec::new();
        (&self.file)
            .take(PEEKED_BYTES as u64)
            .read_to_end(&mut start)
            .and_then(|_| self.file.rewind())
            .map_err(failure)?;
        Ok(start)
    }
}

/// Where a file holds a tensor that needs no conversion.
pub struct Stored {
    pub offset: u64,
    pub dtype: Dtype,
    pub layout: Layout,
}

impl Stored {
    pub fn map(self, input: &Input, device: &Device) -> Result<Tensor> {
        let Self { offset, dtype, layout } = self;
        ensure!(
            offset.is_multiple_of(dtype.size() as u64),
            Unsupported,
            "the elements are not aligned in the file: load them, and save them as NPY"
        );
        #[allow(unsafe_code)]
        // SAFETY: the C function tells its caller that nothing may change the file while it is mapped.
        let mapping = unsafe { memmap2::Mmap::map(&input.file) }.map_err(failure)?;
        let region = Arc::new(Region::of_file(mapping, device.id()));
        let view = View::new(&region, offset as usize, dtype, layout)?;
        Ok(Tensor::new(region, view.read_only()))
    }
}

/// A tensor in row-major order, in pieces of about so many bytes, or of whole rows if it is strided.
pub fn pieces(tensor: &View, bytes: usize) -> impl Iterator<Item = View> + use<> {
    let whole = if tensor.is_packed() { tensor.reshaped([tensor.count()].into()) } else { *tensor };
    let len = whole.shape()[0];
    let step = (bytes / (whole.bytes() / len.max(1)).max(1)).max(1);
    (0..len).step_by(step).map(move |start| whole.slice(start..len.min(start + step)))
}

/// Visits a tensor in pieces, each with a host buffer of its size.
pub fn for_pieces(tensor: &View, mut visit: impl FnMut(&View, &mut [u8]) -> Result) -> Result {
    let mut buffer = Vec::new();
    pieces(tensor, PIECE_BYTES)
        .try_for_each(|piece| visit(&piece, resized(&mut buffer, piece.bytes())?))
}

pub fn resized(buffer: &mut Vec<u8>, len: usize) -> Result<&mut [u8]> {
    reserve(buffer, len.saturating_sub(buffer.len()))?;
    buffer.resize(len, 0);
    Ok(buffer)
}

/// Widens the little-endian integers of `stored` bytes at the start of `bytes` to all of it, at `size`
/// bytes each.
pub fn widen(bytes: &mut [u8], stored: usize, size: usize, is_signed: bool) {
    // From the end, so that no element is overwritten before it is read.
    for index in (0..if stored < size { bytes.len() / size } else { 0 }).rev() {
        let is_negative = is_signed && bytes[(index + 1) * stored - 1] >= 0x80;
        bytes.copy_within(index * stored..(index + 1) * stored, index * size);
        bytes[index * size + stored..(index + 1) * size].fill(0xFF * u8::from(is_negative));
    }
}

pub fn write_tensor(device: &Device, tensor: &View, out: &mut dyn Write) -> Result {
    for_pieces(tensor, |piece, bytes| {
        device.read(piece, bytes).and_then(|()| out.write_all(bytes).map_err(failure))
    })
}

/// A whole file of at most so many bytes.
pub fn read_all(path: &Path, most: u64) -> Result<Vec<u8>> {
    Input::open(path)?.read_all(most)
}
