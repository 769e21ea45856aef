//! Reads the rows of a stretch of text, knowing nothing of those before it.

use std::collections::HashMap;
use std::ops::Range;

use super::dates;
use super::fields::{BadQuote, Cursor, next_line, trim};
use super::layout::{Layout, Role};
use super::numbers::{Mark, Readings, read_plain};
use super::words::{announces_totals, is_no_label, is_no_number, quote};
use super::{Missing, Options};
use crate::base::{Dtype, Error, Result, error};

/// Short rows are filled up, by which a small file could take any time and memory.
const MAX_CELLS_PER_BYTE: usize = 16;
const FREE_CELLS: usize = 1 << 18;

/// Lines count from 0 at the start of the piece.
#[derive(Default)]
pub struct Piece {
    /// Row by row. A missing value is NaN, and a label is its place in `labels`.
    pub values: Vec<f64>,
    pub labels: Vec<Label>,
    /// Where the next row begins, and the lines up to there.
    pub end: usize,
    pub lines: u64,
    pub dropped: u64,
    /// The start and the line of the last row.
    pub last_row: (usize, u64),
    /// Of the row at `end`.
    pub fault: Option<Fault>,
}

pub struct Label {
    pub text: Range<usize>,
    pub field: usize,
    pub line: u64,
}

pub struct Fault {
    pub field: Option<usize>,
    pub error: Error,
    /// More text may mend it.
    pub is_unclosed: bool,
}

/// Why a cell gave no value.
#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    Missing,
    Unreadable(Mark),
    NoDate,
    TooLarge,
    Surplus,
    OutOfMemory,
}

struct Parser<'a> {
    layout: &'a Layout,
    options: &'a Options<'a>,
    cursor: Cursor<'a>,
    largest: f64,
    known: HashMap<(usize, &'a [u8]), usize>,
    labels: &'a mut Vec<Label>,
}

/// What reading a row has met besides values.
#[derive(Default)]
struct Findings<'a> {
    line: u64,
    empty: usize,
    lacks_value: bool,
    first_flaw: Option<(usize, &'a [u8], Flaw)>,
}

impl Piece {
    /// Takes the rows that begin within `span`.
    pub fn read(&mut self, text: &[u8], span: Range<usize>, layout: &Layout, options: &Options) {
        self.values.clear();
        self.labels.clear();
        (self.end, self.lines, self.dropped, self.fault) = (span.start, 0, 0, None);
        let mut parser = Parser {
            layout,
            options,
            cursor: Cursor::new(text, span.start, layout.separator),
            largest: if options.dtype == Dtype::F32 { f32::MAX.into() } else { f64::MAX },
            known: HashMap::new(),
            labels: &mut self.labels,
        };
        let mut cells = 0;
        while self.end < span.end {
            if text[self.end] <= b' ' && trim(&text[self.end..next_line(text, self.end)]).is_empty()
            {
                (self.end, self.lines) = (next_line(text, self.end), self.lines + 1);
                (parser.cursor.at, parser.cursor.lines) = (self.end, self.lines);
                continue;
            }
            let start = self.values.len();
            let outcome = if cells > FREE_CELLS + MAX_CELLS_PER_BYTE * (self.end - span.start) {
                Err(Fault::of_row(error!(
                    Format,
                    "the rows up to here lack nearly all of the header's {} fields",
                    layout.roles.len()
                )))
            } else if self.values.try_reserve(layout.width).is_ok() {
                cells += layout.roles.len();
                self.values.resize(start + layout.width, f64::NAN);
                parser.row(&mut self.values[start..], &mut self.dropped)
            } else {
                Err(Fault::of_row(error!(
                    OutOfMemory,
                    "there is not enough host memory for the row"
                )))
            };
            match outcome {
                Ok(true) => self.last_row = (self.end, self.lines),
                Ok(false) => self.values.truncate(start),
                Err(fault) => {
                    self.values.truncate(start);
                    self.fault = Some(fault);
                    return;
                }
            }
            (self.end, self.lines) = (parser.cursor.at, parser.cursor.lines);
        }
    }
}

impl Fault {
    fn of_row(error: Error) -> Self {
        Self { field: None, error, is_unclosed: false }
    }

    fn of_quote(field: usize, quote: BadQuote) -> Self {
        let error =
            error!(Format, "the quote that opens here does not close at the end of a field");
        Self { field: Some(field), error, is_unclosed: quote == BadQuote::Unclosed }
    }
}

impl<'a> Parser<'a> {
    /// Says whether the row is kept.
    fn row(&mut self, row: &mut [f64], dropped: &mut u64) -> Result<bool, Fault> {
        let (roles, text, start) = (&self.layout.roles, self.cursor.text, self.cursor.at);
        let mut findings = Findings { line: self.cursor.lines, ..Findings::default() };
        let (mut fields, mut has_more) = (0, true);
        while has_more {
            let (field, cell_start) = (fields, self.cursor.at);
            fields += 1;
            if let Some(&Role::Number { column, mark }) = roles.get(field)
                && let Some((value, len)) = read_plain(&text[cell_start..], mark.byte())
                && value.abs() <= self.largest
                && mark.byte() != self.cursor.separator
            {
                self.cursor.at += len;
                if let Some(more) = self.cursor.end_field() {
                    (row[column], has_more) = (value, more);
                    continue;
                }
                self.cursor.at = cell_start;
            }
            let cell;
            (cell, has_more) = self.cursor.field().map_err(|bad| Fault::of_quote(field, bad))?;
            self.cell(field, cell, row, &mut findings);
        }
        let filled = fields - findings.empty;
        let is_comment = filled == 1 && roles.len() > 1 && text[start..].starts_with(b"# ");
        if filled == 0 || is_comment {
            return Ok(false);
        }
        (fields..roles.len()).for_each(|field| self.cell(field, &[], row, &mut findings));
        if let Some((field, cell, flaw)) = findings.first_flaw {
            return Err(self.describe(start, fields, field, cell, flaw));
        }
        let drops = findings.lacks_value && self.options.missing == Missing::Drop;
        *dropped += u64::from(drops);
        Ok(!drops)
    }

    #[inline(never)]
    fn cell(&mut self, field: usize, cell: &'a [u8], row: &mut [f64], findings: &mut Findings<'a>) {
        findings.empty += usize::from(cell.is_empty());
        let (column, value) = match self.layout.roles.get(field) {
            None if !cell.is_empty() => (0, Err(Flaw::Surplus)),
            None | Some(Role::Skipped) => return,
            Some(&Role::Number { column, mark }) => (column, self.number(cell, mark)),
            Some(&Role::Date { column, order }) => {
                let flaw = if is_no_number(cell) { Flaw::Missing } else { Flaw::NoDate };
                (column, dates::read(cell, order).ok_or(flaw))
            }
            Some(&Role::Label { column, is_literal }) => {
                let is_missing = if is_literal { cell.is_empty() } else { is_no_label(cell) };
                let line = findings.line;
                (
                    column,
                    if is_missing { Err(Flaw::Missing) } else { self.label(field, cell, line) },
                )
            }
        };
        match value {
            Ok(value) => row[column] = value,
            Err(Flaw::Missing) if self.may_lack(column) => findings.lacks_value = true,
            Err(flaw) => _ = findings.first_flaw.get_or_insert((field, cell, flaw)),
        }
    }

    /// A target is never made up.
    fn may_lack(&self, column: usize) -> bool {
        match self.options.missing {
            Missing::Refuse => false,
            Missing::Drop => true,
            Missing::Fill | Missing::Mean => column < self.layout.schema.columns.len(),
        }
    }

    fn number(&self, cell: &[u8], mark: Mark) -> Result<f64, Flaw> {
        let plain = read_plain(cell, mark.byte()).filter(|&(_, len)| len == cell.len());
        match plain.map(|(value, _)| value).or_else(|| Readings::of(cell).under(mark, cell)) {
            Some(value) if value.abs() <= self.largest => Ok(value),
            Some(_) => Err(Flaw::TooLarge),
            None if is_no_number(cell) => Err(Flaw::Missing),
            None => Err(Flaw::Unreadable(mark)),
        }
    }

    fn label(&mut self, field: usize, cell: &'a [u8], line: u64) -> Result<f64, Flaw> {
        self.known.try_reserve(1).and(self.labels.try_reserve(1)).map_err(|_| Flaw::OutOfMemory)?;
        let start = cell.as_ptr().addr() - self.cursor.text.as_ptr().addr();
        Ok(*self.known.entry((field, cell)).or_insert_with(|| {
            self.labels.push(Label { text: start..start + cell.len(), field, line });
            self.labels.len() - 1
        }) as f64)
    }

    #[cold]
    fn describe(
        &self,
        start: usize,
        fields: usize,
        field: usize,
        cell: &[u8],
        flaw: Flaw,
    ) -> Fault {
        let (shown, expected) = (quote(cell), self.layout.roles.len());
        let remedy = match self.options.missing {
            Missing::Refuse => "set missing to fill such cells or to drop their rows",
            _ => "a target is never filled, but missing can be set to drop its row",
        };
        let error = match flaw {
            Flaw::OutOfMemory => {
                error!(OutOfMemory, "there is not enough host memory for the label")
            }
            _ if begins_with_totals(self.cursor.text, start, self.layout) => {
                return Fault::of_row(totals_fault());
            }
            Flaw::Surplus => {
                return Fault::of_row(error!(
                    Format,
                    "the row has {fields} fields, expected {expected}; a value that holds the separator needs quotes"
                ));
            }
            Flaw::Missing if field >= fields => {
                error!(Data, "the row ends after {fields} of {expected} fields; {remedy}")
            }
            Flaw::Missing if cell.is_empty() => error!(Data, "the value is missing; {remedy}"),
            Flaw::Missing => error!(Data, "{shown} stands for a missing value; {remedy}"),
            Flaw::TooLarge => error!(Data, "{shown} is too large for {}", self.options.dtype),
            Flaw::Unreadable(mark) => unreadable(cell, mark),
            Flaw::NoDate => match dates::readings(cell) {
                [None, None] => {
                    error!(Data, "{shown} is not a date; correct it, or have the column ignored")
                }
                _ => error!(
                    Data,
                    "it is not clear whether {shown} has the day or the month first; set dates"
                ),
            },
        };
        Fault { field: Some(field), error, is_unclosed: false }
    }
}

fn unreadable(cell: &[u8], mark: Mark) -> Error {
    let shown = quote(cell);
    match (Readings::of(cell), mark) {
        (Readings { point: Some(point), comma: Some(comma) }, _) => error!(
            Data,
            "{shown} is {point} with a decimal point and {comma} with a decimal comma; set decimal_mark"
        ),
        (Readings { point: Some(_), .. }, Mark::Comma) => {
            error!(Data, "{shown} has a decimal point, but the column has decimal commas")
        }
        (Readings { comma: Some(_), .. }, Mark::Point) => {
            error!(Data, "{shown} has a decimal comma, but the column has decimal points")
        }
        _ => error!(
            Data,
            "{shown} is not a finite number; correct it, or have the column ignored or read as classes"
        ),
    }
}

pub fn begins_with_totals(text: &[u8], row: usize, layout: &Layout) -> bool {
    Cursor::new(text, row, layout.separator).field().is_ok_and(|(cell, _)| announces_totals(cell))
}

pub fn totals_fault() -> Error {
    error!(Data, "the row holds totals, not a sample; delete it")
}
