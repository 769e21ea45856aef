//! Turns a file's bytes into UTF-8. `encoding_rs` decodes, and `chardetng` names the encoding of a
//! file that has no byte-order mark.

use std::io::Read;
use std::path::Path;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
pub use encoding_rs::Encoding;
use encoding_rs::{Decoder, DecoderResult, UTF_8};

use super::file::{Input, failure};
use super::kinds;
use crate::base::{Context, Error, Result, ensure, error, reserve};

/// How much the detector sees, from the first line that is not ASCII. It is slow, and needs little.
const DETECTED_BYTES: usize = 64 << 10;
const PIECE_BYTES: usize = 4 << 20;

/// Looks up a label of the WHATWG Encoding Standard, such as "utf-16le" or "cp1251".
pub fn encoding_named(label: &str) -> Result<&'static Encoding> {
    Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| {
        error!(
            Argument,
            "encoding is {label:?}, expected a name such as utf-8, utf-16le, windows-1251, shift_jis or gbk"
        )
    })
}

pub struct Reader<'a> {
    source: &'a mut dyn Read,
    /// `None` while the encoding is open, because all bytes so far were ASCII.
    decoder: Option<Decoder>,
    /// Bytes that have been read, but not yet decoded.
    held: Vec<u8>,
    /// The number of bytes of the file before those.
    offset: usize,
    /// What to tell the user about text that cannot be decoded.
    advice: &'static str,
}

impl<'a> Reader<'a> {
    /// A given encoding goes before a byte-order mark, and that before detection.
    pub fn new(source: &'a mut dyn Read, given: Option<&'static Encoding>) -> Result<Self> {
        Self::open(source, given, "save it as UTF-8, or name its encoding in the option `encoding`")
    }

    fn open(
        source: &'a mut dyn Read,
        given: Option<&'static Encoding>,
        advice: &'static str,
    ) -> Result<Self> {
        let mut held = Vec::new();
        read_more(source, &mut held, 64)?;
        let is_utf32 = matches!(held[..], [0xFF, 0xFE, 0, 0, ..] | [0, 0, 0xFE, 0xFF, ..]);
        ensure!(!is_utf32, Format, "the text is UTF-32: save it as UTF-8");
        let encoding = given.or(Encoding::for_bom(&held).map(|(encoding, _)| encoding));
        let has_zeros = held.iter().take_while(|&&byte| byte != b'\n').any(|&byte| byte == 0);
        ensure!(
            encoding.is_some() || !has_zeros,
            Format,
            "the file begins with zero bytes, as UTF-16 without a byte-order mark does: {advice}"
        );
        let mark = Encoding::for_bom(&held).filter(|&(marked, _)| Some(marked) == encoding);
        let offset = mark.map_or(0, |(_, len)| len);
        held.drain(..offset);
        let decoder = encoding.map(Encoding::new_decoder_without_bom_handling);
        Ok(Self { source, decoder, held, offset, advice })
    }

    /// The encoding of the text so far.
    pub fn encoding(&self) -> &'static Encoding {
        self.decoder.as_ref().map_or(UTF_8, Decoder::encoding)
    }

    /// Appends the text of about so many bytes. Says whether that was the last.
    pub fn append_to(&mut self, text: &mut Vec<u8>, bytes: usize) -> Result<bool> {
        if self.encoding() != UTF_8 {
            let is_last = read_more(self.source, &mut self.held, bytes)?;
            return self.decode(text, is_last).map(|()| is_last);
        }
        // UTF-8 needs no copy. Nor does ASCII, which is the same in every encoding that is detected.
        let start = text.len();
        text.append(&mut self.held);
        let mut is_last = read_more(self.source, text, bytes)?;
        if self.decoder.is_some() {
            return self.validate(text, start, is_last).map(|()| is_last);
        }
        let ascii = &text[start..][..Encoding::ascii_valid_up_to(&text[start..])];
        if start + ascii.len() == text.len() {
            self.offset += ascii.len();
            return Ok(is_last);
        }
        let line = ascii.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        let line = line.max(ascii.len().saturating_sub(DETECTED_BYTES / 2));
        self.offset += line;
        reserve(&mut self.held, text.len() - start - line)?;
        self.held.extend(text.drain(start + line..));
        if !is_last && self.held.len() < DETECTED_BYTES {
            is_last = read_more(self.source, &mut self.held, DETECTED_BYTES)?;
        }
        self.decoder = Some(detect(&self.held, is_last).new_decoder_without_bom_handling());
        if self.encoding() != UTF_8 {
            return self.decode(text, is_last).map(|()| is_last);
        }
        text.append(&mut self.held);
        self.validate(text, start + line, is_last).map(|()| is_last)
    }

    /// Checks the UTF-8 from `start` on, and holds back a character that the piece has cut in two.
    fn validate(&mut self, text: &mut Vec<u8>, start: usize, is_last: bool) -> Result {
        let end = start + Encoding::utf8_valid_up_to(&text[start..]);
        self.offset += end - start;
        let longest_cut = if is_last { 0 } else { 3 };
        if text.len() - end > longest_cut {
            return Err(self.malformed(&text[..end], 0));
        }
        self.held.extend(text.drain(end..));
        Ok(())
    }

    fn decode(&mut self, text: &mut Vec<u8>, is_last: bool) -> Result {
        let decoder = self.decoder.as_mut().expect("the encoding is known");
        let most = decoder.max_utf8_buffer_length_without_replacement(self.held.len());
        let (start, most) = (text.len(), most.expect("a piece is short"));
        reserve(text, most)?;
        text.resize(start + most, 0);
        let (outcome, read, written) =
            decoder.decode_to_utf8_without_replacement(&self.held, &mut text[start..], is_last);
        text.truncate(start + written);
        self.offset += read;
        self.held.clear();
        match outcome {
            DecoderResult::Malformed(bad, after) => {
                Err(self.malformed(text, usize::from(bad + after)))
            }
            _ => Ok(()),
        }
    }

    fn malformed(&self, text: &[u8], bytes_past_fault: usize) -> Error {
        let line = text.rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
        let before = String::from_utf8_lossy(&line[line.len().saturating_sub(40)..]);
        error!(
            Format,
            "the text is not valid {} at byte {}, after {before:?}: {}",
            self.encoding().name(),
            self.offset - bytes_past_fault,
            self.advice
        )
    }

    /// `len` is the length of the file.
    fn read_to_string(mut self, len: usize) -> Result<String> {
        let mut text = Vec::new();
        while !self.append_to(&mut text, PIECE_BYTES.min(len + 1))? {}
        Ok(String::from_utf8(text).expect("a decoder writes UTF-8"))
    }
}

fn detect(bytes: &[u8], is_last: bool) -> &'static Encoding {
    let sample = &bytes[..bytes.len().min(DETECTED_BYTES)];
    // One stray byte rules out UTF-8 for the detector, and every other character would then be misread
    // without a word. Decoding such text as UTF-8 gives an error at that byte instead.
    let (mut valid, mut invalid) = (0, 0);
    for chunk in sample.utf8_chunks() {
        valid += chunk.valid().chars().filter(|character| !character.is_ascii()).count();
        invalid += usize::from(!chunk.invalid().is_empty());
    }
    if valid >= invalid {
        return UTF_8;
    }
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(sample, is_last && sample.len() == bytes.len());
    detector.guess(None, Utf8Detection::Allow)
}

/// A whole text file, in which every line ends with a line feed alone.
pub fn load(path: &Path, encoding: Option<&'static Encoding>) -> Result<String> {
    let load = || {
        let mut input = Input::open(path)?;
        kinds::refuse_known(&input.peek()?, "plain text")?;
        let mut bytes = Reader::new(&mut input.file, encoding)?
            .read_to_string(input.len as usize)?
            .into_bytes();
        let mut follows_return = false;
        bytes.retain_mut(|byte| {
            let is_kept = !(follows_return && *byte == b'\n');
            follows_return = *byte == b'\r';
            *byte = if follows_return { b'\n' } else { *byte };
            is_kept
        });
        Ok(String::from_utf8(bytes).expect("only line ends have changed"))
    };
    load().within(path.display())
}

/// The text of a JSON file, which is UTF-8 unless it has a byte-order mark.
pub fn decode_json(mut bytes: &[u8]) -> Result<String> {
    kinds::refuse_known(bytes, "JSON")?;
    let len = bytes.len();
    let mut reader = Reader::open(&mut bytes, None, "save it as UTF-8")?;
    reader.decoder.get_or_insert_with(|| UTF_8.new_decoder_without_bom_handling());
    let text = reader.read_to_string(len)?;
    ensure!(!text.is_empty(), Format, "the file is empty");
    Ok(text)
}

fn read_more(source: &mut dyn Read, buffer: &mut Vec<u8>, bytes: usize) -> Result<bool> {
    reserve(buffer, bytes)?;
    Ok(source.take(bytes as u64).read_to_end(buffer).map_err(failure)? < bytes)
}
