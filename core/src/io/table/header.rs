//! Tells a header from the title above it, the units below it, and the rows.

use std::collections::HashSet;

use super::numbers::Readings;
use super::sample::{Record, usual_width};
use super::words::{clean, is_no_number, name_key};
use crate::base::{Result, ensure, error};

/// The records among which a header is looked for.
const SEARCHED: usize = 100;
const ADVICE: &str = "set header_line to the header's line, or to none";

/// What the rows of a table look like, judged by the later half of its first records.
pub struct Body {
    width: usize,
    /// The most fields that a row fills.
    filled: usize,
    numeric: Vec<usize>,
}

impl Body {
    pub fn of(records: &[Record]) -> Self {
        let later = &records[records.len() / 2..];
        let later = &later[..later.len().min(SEARCHED)];
        let width = usual_width(later).0;
        let is_numeric = |&column: &usize| {
            let (numbers, words) = count(later.iter().map(|record| record.field(column)));
            numbers > 0 && numbers >= words
        };
        let filled = later.iter().map(Record::filled).max().unwrap_or(0).min(width);
        Self { width, filled, numeric: (0..width).filter(is_numeric).collect() }
    }

    /// The numbers and the words that a record has where numbers belong.
    fn count(&self, record: &Record) -> (usize, usize) {
        count(self.numeric.iter().map(|&column| record.field(column)))
    }

    fn is_row(&self, record: &Record) -> bool {
        matches!(self.count(record), (1.., 0))
            && record.fields.len() >= self.width
            && 2 * record.filled() > self.filled
            && !record.is_comment()
    }

    /// For the record below the header.
    pub fn is_units(&self, record: &Record) -> bool {
        let (numbers, words) = self.count(record);
        let is_no_label = |(column, &cell): (usize, &&[u8])| {
            is_no_number(cell)
                || is_bracketed(cell)
                || words > 1 && self.numeric.binary_search(&column).is_ok()
        };
        numbers == 0 && words > 0 && record.fields.iter().enumerate().all(is_no_label)
    }

    /// The header's place among the records. Without one, the rows begin at the first that is no comment.
    pub fn find_header(&self, records: &[Record], wanted: &[&str]) -> Result<Option<usize>> {
        let records = &records[..records.len().min(SEARCHED)];
        if let Some(named) = find_by_names(records, wanted) {
            return Ok(Some(named));
        }
        let Some(first_row) = records.iter().position(|record| self.is_row(record)) else {
            return Ok(fullest(records, &|record| !record.is_comment()).first().copied());
        };
        let above = &records[..first_row];
        let fits = |record: &Record| self.count(record).0 == 0 && 2 * names(record) > self.filled;
        match fullest(above, &|record| fits(record) && !record.is_comment())[..] {
            [.., upper, lower] if above[lower].fields.iter().all(|cell| is_bracketed(cell)) => {
                return Ok(Some(upper));
            }
            [.., upper, lower] if above[upper].end.line == above[lower].start.line => {
                let [upper, lower] = [upper, lower].map(|index| above[index].start.line);
                return Err(error!(
                    Format,
                    "lines {upper} and {lower} could each be the header; {ADVICE}"
                ));
            }
            [.., last] => {
                ensure!(
                    !self.lacks_numbers(&above[last]),
                    Format,
                    "line {} could be the header, or a row with missing numbers; {ADVICE}",
                    above[last].start.line
                );
                return Ok(Some(last));
            }
            [] => {}
        }
        // NumPy writes its header as a comment.
        let commented = above.last().filter(|last| last.is_comment() && fits(last));
        if commented
            .is_some_and(|last| (0..2).contains(&last.fields.len().wrapping_sub(self.width)))
        {
            return Ok(Some(first_row - 1));
        }
        if let Some(other) = above.iter().rfind(|record| !record.is_comment()) {
            return Err(error!(
                Format,
                "line {} is neither a header nor a row of the {} columns below it; {ADVICE}, or set separator",
                other.start.line,
                self.width
            ));
        }
        let [first, second] = [first_row, first_row + 1]
            .map(|index| records.get(index).is_none_or(|record| self.counts_up(record)));
        ensure!(
            !first || second,
            Format,
            "line {} could be a row, or a header of numbers; {ADVICE}",
            records[first_row].start.line
        );
        Ok(None)
    }

    /// Whether all of its cells among the numbers say that one is missing. An empty first one is
    /// rather the unnamed column of the rows' own names.
    fn lacks_numbers(&self, record: &Record) -> bool {
        self.count(record) == (0, 0)
            && self.numeric.iter().any(|&column| column > 0 || !record.field(0).is_empty())
    }

    /// As the default names of pandas do, and years.
    fn counts_up(&self, record: &Record) -> bool {
        let values = self.numeric.iter().filter_map(|&at| Readings::of(record.field(at)).point);
        let values: Vec<_> = values.collect();
        values.len() >= 3
            && (values[0] == 0.0 || (1800.0..2200.0).contains(&values[0]))
            && values.windows(2).all(|pair| pair[1] == pair[0] + 1.0)
    }
}

fn is_bracketed(cell: &[u8]) -> bool {
    matches!(cell, [b'(', .., b')'] | [b'[', .., b']'])
}

fn count<'a>(cells: impl Iterator<Item = &'a [u8]>) -> (usize, usize) {
    cells.filter(|cell| !is_no_number(cell)).fold((0, 0), |(numbers, words), cell| {
        if Readings::of(cell).is_number() { (numbers + 1, words) } else { (numbers, words + 1) }
    })
}

/// The column of the rows' own names often has none.
fn names(record: &Record) -> usize {
    record.filled() + usize::from(record.field(0).is_empty())
}

fn fullest(records: &[Record], fits: &dyn Fn(&Record) -> bool) -> Vec<usize> {
    let fitting = || (0..records.len()).filter(|&index| fits(&records[index]));
    let most = fitting().map(|index| names(&records[index])).max();
    fitting().filter(|&index| Some(names(&records[index])) == most).collect()
}

/// The first of the fullest records that have the most of these names. A number proves nothing.
fn find_by_names(records: &[Record], wanted: &[&str]) -> Option<usize> {
    let words = wanted.iter().filter(|name| !Readings::of(name.as_bytes()).is_number());
    let keys: HashSet<_> = words.map(|name| name_key(&clean(name.as_bytes()))).collect();
    let (mut best, mut score) = (None, (0, usize::MAX));
    for (index, record) in records.iter().enumerate().filter(|_| !keys.is_empty()) {
        let found: HashSet<_> = record.fields.iter().map(|cell| name_key(&clean(cell))).collect();
        // A row may repeat its column's name as a label, and be fuller than the header.
        let is_words = count(record.fields.iter().copied()).0 == 0;
        let own = (found.intersection(&keys).count(), if is_words { names(record) } else { 0 });
        if own > score {
            (best, score) = (Some(index), own);
        }
    }
    best
}
