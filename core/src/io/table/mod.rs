//! CSV and TSV as people save them. The start of a file decides its layout; the rest is read in
//! pieces, by all threads, to the same result as by one.

mod classes;
mod collect;
mod dates;
mod fields;
mod header;
mod layout;
mod numbers;
mod piece;
mod sample;
mod store;
mod window;
mod words;

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

pub use dates::Dates;
pub use numbers::Mark;
use serde::{Deserialize, Serialize};

use self::collect::Collector;
use self::layout::Layout;
use self::window::Window;
use super::file::Input;
use super::text::Encoding;
use super::{gzip, json, kinds, text};
use crate::base::{Context, Dtype, ErrorKind, Result, ensure, named_enum};
use crate::device::Device;
use crate::memory::Tensor;

named_enum! {
    pub enum Missing { Refuse = "refuse", Drop = "drop", Mean = "mean", Fill = "fill" }
}

named_enum! {
    pub enum SimilarLabels { Refuse = "refuse", Merge = "merge", Keep = "keep" }
}

#[derive(Clone, Copy)]
pub enum Header {
    Found,
    Line(u64),
    Absent,
}

/// The fields of `px_table_options`, which documents them.
pub struct Options<'a> {
    pub dtype: Dtype,
    pub target: Option<&'a str>,
    pub wants_targets: bool,
    pub columns: Option<Vec<&'a str>>,
    pub ignored: Vec<&'a str>,
    pub class_columns: Vec<&'a str>,
    pub schema: Option<&'a str>,
    pub missing: Missing,
    pub fill: f64,
    pub similar_labels: SimilarLabels,
    pub separator: Option<u8>,
    pub decimal_mark: Option<Mark>,
    pub header: Header,
    pub encoding: Option<&'static Encoding>,
    pub dates: Dates,
    pub allows_unknown_labels: bool,
}

impl Options<'_> {
    fn names(&self) -> impl Iterator<Item = &str> {
        let lists = self.columns.iter().chain([&self.ignored, &self.class_columns]);
        lists.flatten().copied().chain(self.target)
    }

    fn read_schema(&self) -> Result<Option<Schema>> {
        let Some(text) = self.schema else { return Ok(None) };
        ensure!(
            self.names().next().is_none(),
            Argument,
            "schema already selects the columns, so the other options must not name any"
        );
        let schema: Schema =
            json::parse("the schema", text.as_bytes()).map_err(|error| match error.kind() {
                ErrorKind::Format => error.with_kind(ErrorKind::Argument),
                _ => error,
            })?;
        let is_sound = |column: &Column| match (&column.classes, column.typical) {
            (Some(names), Some(class)) => (0.0..names.len() as f64).contains(&class),
            _ => true,
        };
        ensure!(
            schema.all().all(is_sound),
            Argument,
            "the schema refers to a class that is not in its column's classes"
        );
        ensure!(
            !schema.columns.is_empty() || self.wants_targets,
            Argument,
            "the schema has no column to read"
        );
        Ok(Some(schema))
    }
}

/// All that it takes to read another file to the same numbers.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Schema {
    pub columns: Vec<Column>,
    pub target: Option<Column>,
}

impl Schema {
    pub fn all(&self) -> impl Iterator<Item = &Column> {
        self.columns.iter().chain(&self.target)
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    /// `None` for numbers.
    pub classes: Option<Vec<String>>,
    /// Whether a word such as "NA" is a label like any other.
    is_literal: bool,
    /// The mean, or the most frequent class.
    pub typical: Option<f64>,
    /// If its numbers are dates, the order of their day and month, as far as that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dates: Option<Dates>,
    #[serde(skip)]
    pub filled: u64,
    #[serde(skip)]
    pub unknown: u64,
}

impl Column {
    pub fn is_numbers(&self) -> bool {
        self.classes.is_none()
    }
}

pub struct Table {
    pub schema: Schema,
    pub rows: usize,
    pub dropped: u64,
    pub separator: u8,
    pub header_line: Option<u64>,
}

pub struct Loaded {
    pub features: Tensor,
    pub targets: Option<Tensor>,
    pub table: Table,
    pub encoding: &'static Encoding,
}

pub fn load(device: &Arc<Device>, path: &Path, options: &Options) -> Result<Loaded> {
    let dtype = options.dtype;
    ensure!(
        matches!(dtype, Dtype::F32 | Dtype::F64),
        Dtype,
        "dtype is {dtype}, expected f32 or f64"
    );
    let schema = options.read_schema()?;
    let has_target = schema.as_ref().map_or(options.target.is_some(), |own| own.target.is_some());
    ensure!(
        has_target || !options.wants_targets,
        Argument,
        "targets is given, but no target column is named"
    );
    let load = || {
        let mut input = Input::open(path)?;
        let start = input.peek()?;
        let source: &mut dyn Read = match start.starts_with(gzip::MAGIC) {
            true => &mut gzip::Reader::new(input.file),
            false => kinds::refuse_known(&start, "a table saved as CSV or TSV")
                .map(|()| &mut input.file)?,
        };
        let mut window = Window::new(text::Reader::new(source, options.encoding)?)?;
        ensure!(!window.text().is_empty(), Format, "the file is empty");
        let layout = Layout::survey(window.text(), options, schema)?;
        let mut collector = Collector::new(&layout, options)?;
        window.read_rows(device, &layout, options, &mut collector)?;
        collector.finish(device, window.encoding())
    };
    load().within(path.display())
}
