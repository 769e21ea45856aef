//! Moves through a file a few megabytes at a time, and shares each stretch among the threads.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Options;
use super::collect::Collector;
use super::fields::{is_line_end, next_line};
use super::layout::Layout;
use super::piece::Piece;
use crate::base::{Result, ensure};
use crate::device::Device;
use crate::io::text::{Encoding, Reader};

const PIECE_BYTES: usize = 128 << 10;
const WINDOW_BYTES: usize = 32 * PIECE_BYTES;
/// Beyond this, a quote is not going to close.
const MAX_RECORD_BYTES: usize = 64 << 20;

pub struct Window<'a> {
    reader: Reader<'a>,
    bytes: Vec<u8>,
    /// The end of the last whole line.
    end: usize,
    is_last: bool,
}

impl<'a> Window<'a> {
    pub fn new(reader: Reader<'a>) -> Result<Self> {
        let mut window = Self { reader, bytes: Vec::new(), end: 0, is_last: false };
        window.advance(0).map(|()| window)
    }

    pub fn encoding(&self) -> &'static Encoding {
        self.reader.encoding()
    }

    pub fn text(&self) -> &[u8] {
        &self.bytes[..self.end]
    }

    fn advance(&mut self, used: usize) -> Result {
        self.bytes.drain(..used);
        loop {
            self.is_last = self.reader.append_to(&mut self.bytes, WINDOW_BYTES)?;
            // A line feed may yet follow the last byte.
            let settled = &self.bytes[..self.bytes.len().saturating_sub(1)];
            let last_end = settled.iter().rposition(|&byte| is_line_end(byte));
            self.end = match last_end {
                _ if self.is_last => self.bytes.len(),
                Some(at) => next_line(&self.bytes, at),
                None => {
                    ensure!(
                        self.bytes.len() <= MAX_RECORD_BYTES,
                        Format,
                        "a line has more than {MAX_RECORD_BYTES} bytes"
                    );
                    continue;
                }
            };
            return Ok(());
        }
    }

    /// Each piece begins at a line, in the hope that this is not within quotes. Where the piece
    /// before shows that it was, it is read again.
    pub fn read_rows(
        &mut self,
        device: &Arc<Device>,
        layout: &Layout,
        options: &Options,
        collector: &mut Collector,
    ) -> Result {
        let (mut pieces, mut at) = (Vec::<Mutex<Piece>>::new(), layout.first_row.at);
        loop {
            let (text, mut starts) = (self.text(), vec![at]);
            while let Some(&start) = starts.last().filter(|&&start| start < text.len()) {
                starts.push(next_line(text, text.len().min(start + PIECE_BYTES)));
            }
            let count = starts.len() - 1;
            pieces.resize_with(count.max(pieces.len()), Mutex::default);
            device.share_on_host(count, &|index| {
                pieces[index].lock().read(text, starts[index]..starts[index + 1], layout, options);
            })?;

            for (piece, span) in pieces.iter_mut().map(Mutex::get_mut).zip(starts.windows(2)) {
                if span[0] != at {
                    piece.read(text, at..span[1], layout, options);
                }
                collector.add(piece, text)?;
                at = piece.end;
                let Some(fault) = piece.fault.take() else { continue };
                if fault.is_unclosed && !self.is_last && text.len() - at <= MAX_RECORD_BYTES {
                    break;
                }
                return Err(collector.locate(fault.error, 0, fault.field));
            }
            if self.is_last {
                return Ok(());
            }
            self.advance(std::mem::take(&mut at))?;
        }
    }
}
