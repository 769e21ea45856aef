//! Gzip, which can grow a thousandfold. Data that grows far more than any usual file does is refused
//! as soon as that shows.

use std::fs::File;
use std::io::{self, BufReader, Read, Take};

use flate2::bufread::MultiGzDecoder;

pub const MAGIC: &[u8] = &[0x1F, 0x8B];
const MAX_GROWTH: u64 = 200;
/// So much may come of any file.
const FREE_BYTES: u64 = 16 << 20;

pub struct Reader(MultiGzDecoder<BufReader<Take<File>>>, u64);

/// What a file of that length may unpack to.
pub fn most_bytes(packed: u64) -> u64 {
    packed.saturating_mul(MAX_GROWTH).saturating_add(FREE_BYTES)
}

impl Reader {
    pub fn new(file: File) -> Self {
        Self(MultiGzDecoder::new(BufReader::new(file.take(u64::MAX))), 0)
    }
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(decoder, unpacked) = self;
        let len = decoder.read(buffer)?;
        *unpacked += len as u64;
        let packed = u64::MAX - decoder.get_ref().get_ref().limit();
        if *unpacked > most_bytes(packed) {
            let cause =
                format!("the gzip data grows more than {MAX_GROWTH} times: unpack it first");
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, cause));
        }
        Ok(len)
    }
}
