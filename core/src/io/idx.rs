//! IDX, the format of MNIST: two zero bytes, a type, a rank, the extents and the elements, all big-endian.

use std::io::{BufReader, Read};

use super::file::{Input, failure, for_pieces};
use super::gzip;
use crate::base::{Dims, Dtype, MAX_RANK, Result, ensure, error};
use crate::device::Device;
use crate::memory::Tensor;

pub fn recognizes(start: &[u8]) -> bool {
    start.starts_with(gzip::MAGIC) || start.starts_with(&[0, 0])
}

pub fn load(device: &Device, mut input: Input) -> Result<Tensor> {
    match input.peek()?.starts_with(gzip::MAGIC) {
        true => read(device, &mut gzip::Reader::new(input.file), gzip::most_bytes(input.len)),
        false => read(device, &mut BufReader::new(input.file), input.len),
    }
}

fn read(device: &Device, source: &mut dyn Read, most_bytes: u64) -> Result<Tensor> {
    let mut word = || {
        let mut bytes = [0; 4];
        source.read_exact(&mut bytes).map(|()| bytes).map_err(failure)
    };
    let [0, 0, code, rank] = word()? else {
        return Err(error!(Format, "the compressed file is not IDX"));
    };
    let (dtype, stored_size) = match code {
        0x08 => (Dtype::U8, 1),
        0x09 => (Dtype::I8, 1),
        0x0B => (Dtype::I32, 2),
        0x0C => (Dtype::I32, 4),
        0x0D => (Dtype::F32, 4),
        0x0E => (Dtype::F64, 8),
        _ => return Err(error!(Format, "the IDX type is {code:#04x}, which is unknown")),
    };
    ensure!(
        usize::from(rank) <= MAX_RANK,
        Format,
        "the IDX rank is {rank}, expected at most {MAX_RANK}"
    );
    let shape: Dims =
        (0..rank).map(|_| Ok(u32::from_be_bytes(word()?) as usize)).collect::<Result<_>>()?;
    let fits = shape.bytes(stored_size).is_ok_and(|bytes| bytes as u64 <= most_bytes);
    ensure!(
        fits,
        Format,
        "the file is truncated, or its compression ratio is too high: it is too short for \
         the shape {shape} in its header"
    );

    let tensor = device.tensor(dtype, shape)?;
    for_pieces(&tensor, |piece, bytes| {
        source.read_exact(&mut bytes[..piece.count() * stored_size]).map_err(failure)?;
        if stored_size == 2 {
            // Widened from the end, so that no element is overwritten before it is read.
            for index in (0..piece.count()).rev() {
                let value = i32::from(i16::from_be_bytes([bytes[2 * index], bytes[2 * index + 1]]));
                bytes[4 * index..][..4].copy_from_slice(&value.to_le_bytes());
            }
        } else if stored_size > 1 {
            bytes.chunks_exact_mut(stored_size).for_each(<[u8]>::reverse);
        }
        device.write(piece, bytes)
    })?;
    // Reading to the end also has gzip verify its checksum.
    ensure!(
        source.read(&mut [0]).map_err(failure)? == 0,
        Format,
        "the file has more data than the shape {shape} in its header needs"
    );
    Ok(tensor)
}
