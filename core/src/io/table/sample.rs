//! The first records of a file, and the separator that they show.

use super::fields::{Cursor, next_line, trim};
use super::numbers::Readings;
use crate::base::{Result, ensure};

/// A tie goes to the earlier: a comma in every line is as likely to be a decimal one.
const SEPARATORS: [u8; 4] = *b"\t;|,";
const RECORDS: usize = 1000;
const RECORDS_FOR_SEPARATOR: usize = 100;
/// Of a wide table fewer records are taken, but no fewer than a long title needs.
const ENOUGH_FIELDS: usize = 100_000;
const LEAST_RECORDS: usize = 20;
const MAX_FIELDS: usize = 1 << 20;

/// The start of a line.
#[derive(Clone, Copy)]
pub struct Position {
    pub at: usize,
    /// From 1.
    pub line: u64,
}

impl Position {
    pub fn next(self, text: &[u8]) -> Self {
        Self { at: next_line(text, self.at), line: self.line + 1 }
    }
}

/// One that is not blank.
pub struct Record<'a> {
    pub start: Position,
    pub end: Position,
    pub fields: Vec<&'a [u8]>,
}

impl Record<'_> {
    pub fn field(&self, index: usize) -> &[u8] {
        self.fields.get(index).copied().unwrap_or_default()
    }

    pub fn filled(&self) -> usize {
        self.fields.iter().filter(|field| !field.is_empty()).count()
    }

    pub fn is_comment(&self) -> bool {
        match self.field(0) {
            [b'#'] | [b'#', b' ', ..] => true,
            first => first.starts_with(b"#") && self.filled() == 1,
        }
    }
}

pub fn read(text: &[u8], start: Position, separator: u8) -> Result<Vec<Record<'_>>> {
    read_at_most(text, start, separator, RECORDS)
}

fn read_at_most(
    text: &[u8],
    mut start: Position,
    separator: u8,
    most: usize,
) -> Result<Vec<Record<'_>>> {
    let (mut records, mut field_count) = (Vec::new(), 0);
    while start.at < text.len()
        && records.len() < if field_count < ENOUGH_FIELDS { most } else { LEAST_RECORDS }
    {
        let record = read_one(text, start, separator)?.unwrap_or_else(|| {
            // If that line is a row, reading it will say what is wrong with its quotes.
            let end = start.next(text);
            Record { start, end, fields: vec![trim(&text[start.at..end.at])] }
        });
        start = record.end;
        if record.filled() > 0 {
            field_count += record.fields.len();
            records.push(record);
        }
    }
    Ok(records)
}

fn read_one(text: &[u8], start: Position, separator: u8) -> Result<Option<Record<'_>>> {
    let (mut cursor, mut fields) = (Cursor::new(text, start.at, separator), Vec::new());
    loop {
        let Ok((field, has_more)) = cursor.field() else { return Ok(None) };
        let line = start.line;
        ensure!(fields.len() < MAX_FIELDS, Format, "line {line} has more than {MAX_FIELDS} fields");
        ensure!(
            fields.try_reserve(1).is_ok(),
            OutOfMemory,
            "there is not enough host memory for line {line}"
        );
        fields.push(field);
        if !has_more {
            let end = Position { at: cursor.at, line: start.line + cursor.lines };
            return Ok(Some(Record { start, end, fields }));
        }
    }
}

/// The most common number of fields, or of two the larger, and how many records have it.
pub fn usual_width(records: &[Record]) -> (usize, usize) {
    let widths =
        || records.iter().filter(|record| !record.is_comment()).map(|record| record.fields.len());
    let counted = widths().map(|width| (widths().filter(|&other| other == width).count(), width));
    counted.max().map_or((0, 0), |(count, width)| (width, count))
}

/// The one that gives the most records the same number of fields. Spaces only separate numbers.
pub fn find_separator(text: &[u8], start: Position) -> Result<u8> {
    let split = |separator| read_at_most(text, start, separator, RECORDS_FOR_SEPARATOR);
    let (mut best, mut most) = (b',', 0);
    for separator in SEPARATORS {
        let records = split(separator)?;
        let is_split = |record: &Record| record.fields.len() > 1;
        // Under a long title, most records have one field with any separator.
        let first = records.iter().position(is_split).unwrap_or(0);
        let (width, count) = usual_width(&records[first..]);
        if width > 1 && count > most {
            (best, most) = (separator, count);
        }
    }
    let is_numbers = |record: &Record| {
        record.fields.len() > 1 && record.fields.iter().all(|field| Readings::of(field).is_number())
    };
    Ok(if most == 0 && split(b' ')?.last().is_some_and(is_numbers) { b' ' } else { best })
}

/// From a first line such as "sep=;", which Excel heeds.
pub fn declared_separator(text: &[u8]) -> Option<u8> {
    let line = &text[..next_line(text, 0)];
    match line.strip_prefix(b"\"").unwrap_or(line) {
        [b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', separator, ..] => {
            SEPARATORS.contains(separator).then_some(*separator)
        }
        _ => None,
    }
}
