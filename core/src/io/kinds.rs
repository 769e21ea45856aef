//! Names the format of a file that was given to the wrong reader.

use super::{npy, safetensors};
use crate::base::{Error, Result, error};

/// How many of a file's first bytes it takes to tell.
pub const PEEKED_BYTES: usize = 64;

/// Only signatures that no table or text begins with.
fn identify(start: &[u8]) -> Option<&'static str> {
    let has = |at: usize, magic: &[u8]| start.get(at..).is_some_and(|rest| rest.starts_with(magic));
    let is_markup = |tag: &[u8]| {
        start.trim_ascii_start().get(..tag.len()).is_some_and(|own| own.eq_ignore_ascii_case(tag))
    };
    Some(match start {
        _ if safetensors::recognizes(start, u64::MAX) => "safetensors",
        _ if has(0, npy::MAGIC) => "an NPY array",
        // The protobuf field ir_version, and the tag of another field of ModelProto.
        [0x08, 1..=31, 0x12 | 0x1A | 0x22 | 0x28 | 0x32 | 0x3A | 0x42, ..] => "an ONNX model",
        [b'G', b'G', b'U', b'F', 1..=9, 0, ..] => "a GGUF model",
        [_, _, 0, 0, b'T', b'F', b'L', b'3', ..] => "a TensorFlow Lite model",
        // The first piece of its vocabulary.
        [0x0A, _, 0x0A, _, b'<', b'u', b'n', b'k', ..]
        | [0x0A, _, 0x0A, _, b'<', b'p', b'a', b'd', ..] => "a SentencePiece model",
        [b'P', b'K', 3, 4, ..] if start.windows(8).any(|name| name == b"data.pkl") => PICKLE,
        [0x80, 2..=5, ..] => PICKLE,
        [b'P', b'K', 3, 4, ..] => {
            "a ZIP archive (an Excel workbook, an NPZ, or a pickle from torch.save)"
        }
        _ if has(0, b"\xD0\xCF\x11\xE0") => "an Excel workbook or another Office document",
        _ if has(0, b"\x89HDF") => "HDF5",
        _ if has(0, b"PAR1\x15") => "Parquet",
        _ if has(0, b"ARROW1\0") => "Arrow or Feather",
        _ if has(0, b"SQLite format 3\0") => "an SQLite database",
        _ if has(0, b"%PDF-") => "a PDF",
        _ if has(0, b"\x89PNG") => "a PNG picture",
        _ if has(0, b"\xFF\xD8\xFF") => "a JPEG picture",
        _ if has(0, b"GIF87a") || has(0, b"GIF89a") => "a GIF picture",
        _ if has(0, b"RIFF") && has(8, b"WEBP") => "a WebP picture",
        _ if has(0, b"II*\0") || has(0, b"MM\0*") => "a TIFF picture",
        _ if has(0, b"BM") && has(6, &[0; 4]) => "a BMP picture",
        _ if has(4, b"ftypavif") => "an AVIF picture",
        _ if has(4, b"ftyphei") || has(4, b"ftypmif1") => "a HEIC picture",
        _ if has(0, b"\x1F\x8B") => "compressed with gzip",
        _ if has(0, b"BZh") && has(4, b"1AY&SY") => "compressed with bzip2",
        _ if has(0, b"\xFD7zXZ\0") => "compressed with xz",
        _ if has(0, b"\x28\xB5\x2F\xFD") => "compressed with Zstandard",
        _ if has(0, b"7z\xBC\xAF") => "a 7-Zip archive",
        _ if has(0, b"version https://git-lfs") => {
            "a Git LFS pointer (git lfs pull fetches its content)"
        }
        _ if is_markup(b"<!doctype html") || is_markup(b"<html") => "a web page",
        _ => return None,
    })
}

const PICKLE: &str = "a pickle, as torch.save writes (use safetensors.torch.save_file instead)";

/// For a reader of text, which takes whatever is not known to be something else.
pub fn refuse_known(start: &[u8], accepted: &str) -> Result {
    match identify(&start[..start.len().min(PEEKED_BYTES)]) {
        Some(kind) => Err(error!(Format, "the file is {kind}, expected {accepted}")),
        None => Ok(()),
    }
}

/// The error for a file that begins like none of the accepted formats.
pub fn wrong_kind(start: &[u8], accepted: &str) -> Error {
    let start = &start[..start.len().min(PEEKED_BYTES)];
    let is_text = start.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace());
    let kind = identify(start).unwrap_or(match start.trim_ascii_start() {
        _ if start.is_empty() => "empty or truncated",
        _ if start.len() < 9 => "truncated",
        [b'{', ..] if is_text => "JSON",
        _ if is_text => "text",
        _ => "damaged, or of an unknown format",
    });
    error!(Format, "the file is {kind}, expected {accepted}")
}
