//! Splits text into fields and records. Unlike `csv-core`, it takes spaces around quotes, notices
//! a quote that never closes, and lets a number be read where it stands.

#[derive(Clone, Copy, PartialEq)]
pub enum BadQuote {
    Unclosed,
    /// It closes on a later line, in the middle of a field.
    Stray,
}

#[derive(Clone)]
pub struct Cursor<'a> {
    pub text: &'a [u8],
    pub at: usize,
    /// The line ends that it has passed.
    pub lines: u64,
    /// A space stands for any number of them.
    pub separator: u8,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a [u8], at: usize, separator: u8) -> Self {
        Self { text, at, lines: 0, separator }
    }

    /// A field without its quotes and spaces, and whether its record has another.
    pub fn field(&mut self) -> Result<(&'a [u8], bool), BadQuote> {
        self.skip_spaces();
        if self.text.get(self.at) == Some(&b'"') {
            let mut inside = self.clone();
            let content = inside.quoted()?;
            if let Some(has_more) = inside.end_field() {
                *self = inside;
                return Ok((trim(content), has_more));
            }
            // On one line, it is a text that happens to begin with a quotation.
            if inside.lines > self.lines {
                return Err(BadQuote::Stray);
            }
        }
        let rest = &self.text[self.at..];
        let ends = |&byte: &u8| byte == self.separator || is_line_end(byte);
        let len = rest.iter().position(ends).unwrap_or(rest.len());
        self.at += len;
        Ok((trim(&rest[..len]), self.end_field() == Some(true)))
    }

    /// Passes the end of a field, if this is one, and says whether the record has another.
    #[inline(always)]
    pub fn end_field(&mut self) -> Option<bool> {
        if self.text.get(self.at) == Some(&self.separator) && self.separator != b' ' {
            self.at += 1;
            return Some(true);
        }
        self.end_padded_field()
    }

    fn end_padded_field(&mut self) -> Option<bool> {
        let start = self.at;
        self.skip_spaces();
        match self.text.get(self.at) {
            None => Some(false),
            Some(&byte) if is_line_end(byte) => {
                (self.at, self.lines) = (next_line(self.text, self.at), self.lines + 1);
                Some(false)
            }
            Some(&byte) if byte == self.separator => {
                self.at += 1;
                Some(true)
            }
            Some(_) => (self.separator == b' ' && self.at > start).then_some(true),
        }
    }

    fn skip_spaces(&mut self) {
        while self.text.get(self.at) == Some(&b' ') {
            self.at += 1;
        }
    }

    /// Quotes inside stay doubled.
    fn quoted(&mut self) -> Result<&'a [u8], BadQuote> {
        let start = self.at + 1;
        self.at = start;
        loop {
            match self.text[self.at..] {
                [] => return Err(BadQuote::Unclosed),
                [b'"', b'"', ..] => self.at += 2,
                [b'"', ..] => break,
                [b'\r', b'\n', ..] => self.at += 1,
                [byte, ..] => {
                    self.lines += u64::from(is_line_end(byte));
                    self.at += 1;
                }
            }
        }
        self.at += 1;
        Ok(&self.text[start..self.at - 1])
    }
}

pub fn is_line_end(byte: u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

/// Where the line after that of `at` begins.
pub fn next_line(text: &[u8], at: usize) -> usize {
    let end = text[at..].iter().position(|&byte| is_line_end(byte));
    end.map_or(text.len(), |len| at + len + 1 + usize::from(text[at + len..].starts_with(b"\r\n")))
}

/// Of spaces and control characters, such as the NUL that pads fixed-width exports.
pub fn trim(mut bytes: &[u8]) -> &[u8] {
    while let [0..=b' ', rest @ ..] | [rest @ .., 0..=b' '] = bytes {
        bytes = rest;
    }
    bytes
}
