//! Decides from the start of a file what each of its fields becomes.

use std::collections::HashMap;

use super::dates::{self, Dates};
use super::header::Body;
use super::numbers::{Mark, Readings};
use super::sample::{self, Position, Record};
use super::words::{begins_like_a_number, clean, is_no_label, is_no_number, name_key, quote};
use super::{Column, Header, Options, Schema};
use crate::base::log::{Level, log};
use crate::base::{Context, Result, check_free_memory, ensure, error};

/// What becomes of a field. `column` counts the features, and then the target.
#[derive(Clone, Copy)]
pub enum Role {
    Skipped,
    Number { column: usize, mark: Mark },
    Date { column: usize, order: Dates },
    Label { column: usize, is_literal: bool },
}

pub struct Layout {
    pub separator: u8,
    pub header_line: Option<u64>,
    pub first_row: Position,
    /// Both for each field of a row.
    pub names: Vec<String>,
    pub roles: Vec<Role>,
    pub schema: Schema,
    /// The columns that are read.
    pub width: usize,
}

impl Layout {
    pub fn survey(text: &[u8], options: &Options, given: Option<Schema>) -> Result<Self> {
        let (mut start, declared) = (Position { at: 0, line: 1 }, sample::declared_separator(text));
        let first_line = if let Header::Line(line) = options.header { line } else { 1 };
        while start.line < first_line.max(1 + u64::from(declared.is_some()))
            && start.at < text.len()
        {
            start = start.next(text);
        }
        let separator = options
            .separator
            .or(declared)
            .map_or_else(|| sample::find_separator(text, start), Ok)?;
        let sample_from = |start| {
            let records = sample::read(text, start, separator)?;
            check_free_memory(records.iter().map(column_bytes).max().unwrap_or(0)).map(|()| records)
        };
        let mut records = sample_from(start)?;
        ensure!(!records.is_empty(), Format, "the file has no text from line {first_line} on");

        let wanted: Vec<_> = match &given {
            Some(schema) => schema.all().map(|column| &*column.name).collect(),
            None => options.names().collect(),
        };
        let header = match options.header {
            Header::Found => Body::of(&records).find_header(&records, &wanted)?,
            Header::Line(_) => Some(0),
            Header::Absent => None,
        };
        // A title has no say in the rest, so a header that was found acts as one that was given.
        if let Some(below_title @ 1..) = header {
            records = sample_from(records[below_title].start)?;
        }
        let (body, header) = (Body::of(&records), header.and(records.first()));
        let comments = records.iter().take_while(|record| record.is_comment()).count();
        let mut rows = &records[if header.is_some() { 1 } else { comments }..];
        let mut first_row = header.or(records[..comments].last()).map_or(start, |above| above.end);
        if let Some(units) = rows.first().filter(|row| header.is_some() && body.is_units(row)) {
            log(Level::Info, format_args!("line {} is taken for units", units.start.line));
            (first_row, rows) = (units.end, &rows[1..]);
        }

        let names = name_fields(header, rows, separator);
        let mut layout = Self {
            separator,
            header_line: header.map(|header| header.start.line),
            first_row,
            roles: vec![Role::Skipped; names.len()],
            names,
            schema: Schema::default(),
            width: 0,
        };
        let index = Index::of(&layout);
        let (fields, schema) = match given {
            Some(schema) => {
                let count = schema.columns.len() + usize::from(options.wants_targets);
                let fields = schema.all().take(count).map(|column| index.find(&column.name));
                (fields.collect::<Result<_>>()?, schema)
            }
            None => index.choose(options, rows)?,
        };
        layout.schema = schema;
        let columns = layout.schema.columns.iter_mut().chain(&mut layout.schema.target);
        for (order, &field) in
            columns.zip(&fields).filter_map(|(own, field)| Some((own.dates.as_mut()?, field)))
        {
            *order = match options.dates {
                Dates::Refuse | Dates::Detect => dates::shown_order(rows, field).unwrap_or(*order),
                given => given,
            };
        }
        layout.assign(&fields, rows, options.decimal_mark).map(|()| layout)
    }

    fn assign(&mut self, fields: &[usize], rows: &[Record], given: Option<Mark>) -> Result {
        let shown: Vec<_> = (0..self.names.len()).map(|field| shown_mark(rows, field)).collect();
        let numbers = || fields.iter().zip(self.schema.all()).filter(|(_, own)| own.is_numbers());
        let is_shown = |mark| numbers().any(|(&field, _)| shown[field] == Some(mark));
        let usual = match (is_shown(Mark::Point), is_shown(Mark::Comma)) {
            (true, false) => Mark::Point,
            (false, true) => Mark::Comma,
            (false, false) if !b";\t".contains(&self.separator) => Mark::LikelyPoint,
            _ => Mark::Unknown,
        };
        for (column, (&field, own)) in fields.iter().zip(self.schema.all()).enumerate() {
            ensure!(
                matches!(self.roles[field], Role::Skipped),
                Argument,
                "the column {:?} is asked for twice",
                self.names[field]
            );
            self.roles[field] = match (own.is_numbers(), own.dates) {
                (true, Some(order)) => Role::Date { column, order },
                (true, None) => {
                    Role::Number { column, mark: given.or(shown[field]).unwrap_or(usual) }
                }
                (false, _) => Role::Label { column, is_literal: own.is_literal },
            };
        }
        self.width = fields.len();
        Ok(())
    }
}

/// More than is kept for the columns, if this record is the header.
fn column_bytes(record: &Record) -> usize {
    1024 * record.fields.len() + 16 * (record.end.at - record.start.at)
}

/// A field with an empty name is not read: it is empty, or holds the rows' own names.
fn name_fields(header: Option<&Record>, rows: &[Record], separator: u8) -> Vec<String> {
    let mut names: Vec<_> = match header {
        Some(header) => header.fields.iter().map(|cell| clean(cell)).collect(),
        None => vec![String::new(); sample::usual_width(rows).0],
    };
    if separator == b' ' && names.first().is_some_and(|first| first == "#") {
        names.remove(0);
    }
    if let Some(first) = names.first_mut().filter(|first| first.starts_with("# ")) {
        first.drain(..2);
    }
    for (field, name) in names.iter_mut().enumerate().skip(header.is_some().into()) {
        if name.is_empty() && rows.iter().any(|row| !row.field(field).is_empty()) {
            *name = format!("column{}", field + 1);
        }
    }
    while names.pop_if(|last| last.is_empty()).is_some() {}
    names
}

/// By the majority of the cells that can be read in one way only.
fn shown_mark(rows: &[Record], field: usize) -> Option<Mark> {
    let vote = |row: &Record| {
        let Readings { point, comma } = Readings::of(row.field(field));
        i32::from(point.is_some()) - i32::from(comma.is_some())
    };
    let first = rows.iter().map(vote).find(|&vote| vote != 0)?;
    Some(if 2 * rows.iter().map(vote).sum::<i32>() + first > 0 { Mark::Point } else { Mark::Comma })
}

/// A doubtful column is taken for numbers, so that it is refused and not silently made classes.
fn holds_labels(rows: &[Record], field: usize) -> bool {
    let cells = || rows.iter().map(|row| row.field(field)).filter(|cell| !is_no_label(cell));
    let words = cells().filter(|cell| !begins_like_a_number(cell)).count();
    2 * words > cells().count()
        && !cells().all(is_no_number)
        && !cells().any(|cell| Readings::of(cell).is_number())
}

/// Finds fields by their names.
struct Index<'a> {
    layout: &'a Layout,
    by_key: HashMap<String, Vec<usize>>,
}

impl<'a> Index<'a> {
    fn of(layout: &'a Layout) -> Self {
        let mut by_key = HashMap::<_, Vec<_>>::new();
        for (field, name) in layout.names.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            by_key.entry(name_key(name)).or_default().push(field);
        }
        Self { layout, by_key }
    }

    /// Those with just this name, or else those with one like it.
    fn find_all(&self, name: &str) -> Result<Vec<usize>> {
        let names = &self.layout.names;
        // One that came from a header is clean, and cleaning it again could change it.
        let is_own = |alike: &Vec<usize>| alike.iter().any(|&field| names[field] == name);
        let name = match self.by_key.get(&name_key(name)).is_some_and(is_own) {
            true => name.to_owned(),
            false => clean(name.as_bytes()),
        };
        let Some(alike) = self.by_key.get(&name_key(&name)) else {
            let listed: Vec<_> = names.iter().take(12).map(|own| quote(own.as_bytes())).collect();
            let listed = listed.join(", ") + if names.len() > 12 { ", ..." } else { "" };
            let known = match self.layout.header_line {
                Some(line) => format!("the header on line {line} has {listed}"),
                None => format!("without a header the columns are {listed}"),
            };
            return Err(error!(NotFound, "there is no column {name:?}: {known}"));
        };
        let exact: Vec<_> = alike.iter().copied().filter(|&field| names[field] == name).collect();
        Ok(if exact.is_empty() { alike.clone() } else { exact })
    }

    fn find(&self, name: &str) -> Result<usize> {
        match self.find_all(name)?[..] {
            [first, second, ..] => Err(error!(
                Format,
                "columns {} and {} are both named {name:?}",
                first + 1,
                second + 1
            )),
            ref only => Ok(only[0]),
        }
    }

    fn mark(&self, list: &str, names: &[&str]) -> Result<Vec<bool>> {
        let mut marks = vec![false; self.layout.names.len()];
        for name in names {
            self.find_all(name).within(list)?.into_iter().for_each(|field| marks[field] = true);
        }
        Ok(marks)
    }

    /// The fields to read, and what they hold.
    fn choose(&self, options: &Options, rows: &[Record]) -> Result<(Vec<usize>, Schema)> {
        let names = &self.layout.names;
        let target = options.target.map(|name| self.find(name)).transpose()?;
        let is_ignored = self.mark("ignored", &options.ignored)?;
        let is_literal = self.mark("classes", &options.class_columns)?;
        let chosen = match &options.columns {
            Some(columns) => columns.clone(),
            None => (0..names.len())
                .filter(|&at| !names[at].is_empty() && !is_ignored[at] && Some(at) != target)
                .map(|field| &*names[field])
                .collect(),
        };
        let mut fields = chosen.iter().map(|name| self.find(name)).collect::<Result<Vec<_>>>()?;
        fields.retain(|&field| !is_ignored[field]);
        let describe = |&field: &usize| {
            let is_dates = options.dates != Dates::Refuse
                && !is_literal[field]
                && dates::holds_dates(rows, field);
            Column {
                name: names[field].clone(),
                classes: (is_literal[field] || !is_dates && holds_labels(rows, field))
                    .then(Vec::new),
                is_literal: is_literal[field],
                dates: is_dates.then_some(Dates::Detect),
                ..Column::default()
            }
        };
        let schema = Schema {
            columns: fields.iter().map(describe).collect(),
            target: target.as_ref().map(describe),
        };
        fields.extend(target);
        ensure!(!fields.is_empty(), Argument, "no column is left to read");
        Ok((fields, schema))
    }
}
