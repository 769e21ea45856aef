//! Puts the pieces together in their order, and fills what is missing.

use super::classes::Classes;
use super::layout::Layout;
use super::piece::{Piece, begins_with_totals, totals_fault};
use super::store::Store;
use super::{Column, Encoding, Loaded, Missing, Options, Table};
use crate::base::{Context, Dtype, Error, Result, check_free_memory, error, filled};
use crate::device::Device;

pub struct Collector<'a> {
    layout: &'a Layout,
    options: &'a Options<'a>,
    features: Store,
    targets: Store,
    /// These four are by column.
    classes: Vec<Option<Classes>>,
    sums: Vec<f64>,
    gaps: Vec<u64>,
    unknown: Vec<u64>,
    /// Of the next piece's start.
    line: u64,
    rows: usize,
    dropped: u64,
    /// The line of the last row so far, if that is the sum of the others.
    totals_line: Option<u64>,
}

impl<'a> Collector<'a> {
    pub fn new(layout: &'a Layout, options: &'a Options) -> Result<Self> {
        let (schema, width) = (&layout.schema, layout.width);
        let classes = |column: &Column| match &column.classes {
            Some(names) if options.schema.is_some() => Classes::fixed(names).map(Some),
            own => Ok(own.as_ref().map(|_| Classes::default())),
        };
        let has_classes = schema.target.as_ref().is_some_and(|target| !target.is_numbers());
        Ok(Self {
            layout,
            options,
            features: Store::new(options.dtype, schema.columns.len()),
            targets: Store::new(
                if has_classes { Dtype::I32 } else { options.dtype },
                width - schema.columns.len(),
            ),
            classes: schema.all().take(width).map(classes).collect::<Result<_>>()?,
            sums: vec![0.0; width],
            gaps: vec![0; width],
            unknown: vec![0; width],
            line: layout.first_row.line,
            rows: 0,
            dropped: 0,
            totals_line: None,
        })
    }

    /// Says where a fault lies, by its line in the next piece.
    pub fn locate(&self, error: Error, line: u64, field: Option<usize>) -> Error {
        locate(self.layout, error, self.line + line, field)
    }

    /// Takes the rows before the piece's fault, if it has one.
    pub fn add(&mut self, piece: &mut Piece, text: &[u8]) -> Result {
        let width = self.layout.width;
        self.number_labels(piece, text)?;
        for row in piece.values.chunks_exact(width) {
            for ((&value, sum), gaps) in row.iter().zip(&mut self.sums).zip(&mut self.gaps) {
                *sum += if value.is_nan() { 0.0 } else { value };
                *gaps += u64::from(value.is_nan());
            }
        }
        self.features.append(&piece.values, width, 0)?;
        self.targets.append(&piece.values, width, self.layout.schema.columns.len())?;
        self.rows += piece.values.len() / width;
        if let Some(last) = piece.values.rchunks_exact(width).next() {
            let is_sum = |column: usize| {
                let (own, others) = (last[column], self.sums[column] - last[column]);
                self.classes[column].is_none() && (own - others).abs() < 0.01 * own.abs()
            };
            let (start, line) = piece.last_row;
            let is_totals = begins_with_totals(text, start, self.layout) && (0..width).any(is_sum);
            self.totals_line = is_totals.then_some(self.line + line);
        }
        (self.line, self.dropped) = (self.line + piece.lines, self.dropped + piece.dropped);
        Ok(())
    }

    /// A label that only dropped rows had becomes no class.
    fn number_labels(&mut self, piece: &mut Piece, text: &[u8]) -> Result {
        let mut numbers = filled(piece.labels.len(), None)?;
        for (column, classes) in self.classes.iter_mut().enumerate() {
            let Some(classes) = classes else { continue };
            let may_be_unknown =
                self.options.allows_unknown_labels && column < self.layout.schema.columns.len();
            let cells = piece.values.iter_mut().skip(column).step_by(self.layout.width);
            for cell in cells.filter(|cell| !cell.is_nan()) {
                let class = match &mut numbers[*cell as usize] {
                    Some(class) => *class,
                    unknown => {
                        let label = &piece.labels[*cell as usize];
                        let (line, similar) = (self.line + label.line, self.options.similar_labels);
                        let class = classes
                            .find(&text[label.text.clone()], line, similar, may_be_unknown)
                            .map_err(|error| locate(self.layout, error, line, Some(label.field)))?;
                        *unknown.insert(class)
                    }
                };
                *class.map_or(&mut self.unknown[column], |class| &mut classes.counts[class]) += 1;
                *cell = class.map_or(-1.0, |class| class as f64);
            }
        }
        Ok(())
    }

    pub fn finish(mut self, device: &Device, encoding: &'static Encoding) -> Result<Loaded> {
        if let Some(line) = self.totals_line {
            return Err(locate(self.layout, totals_fault(), line, None));
        }
        match (self.rows, self.dropped) {
            (0, 0) => return Err(error!(Data, "the table has no rows")),
            (0, dropped) => {
                return Err(error!(
                    Data,
                    "all {dropped} rows were dropped, because each lacks a value"
                ));
            }
            _ => {}
        }
        check_free_memory(self.classes.iter().flatten().map(Classes::bytes).sum())
            .within("the labels")?;
        let (layout, mut schema) = (self.layout, self.layout.schema.clone());
        let columns = schema.columns.iter_mut().chain(&mut schema.target);
        for (index, column) in columns.take(layout.width).enumerate() {
            self.finish_column(index, column).within(format_args!("column {:?}", column.name))?;
        }
        let Self { rows, dropped, features, targets, options, .. } = self;
        let features = features.into_tensor(device, [rows, schema.columns.len()].into())?;
        let targets = options.wants_targets.then(|| targets.into_tensor(device, [rows].into()));
        let Layout { separator, header_line, .. } = *layout;
        let table = Table { schema, rows, dropped, separator, header_line };
        Ok(Loaded { features, targets: targets.transpose()?, table, encoding })
    }

    fn finish_column(&mut self, index: usize, column: &mut Column) -> Result {
        let (is_new, gaps) = (self.options.schema.is_none(), self.gaps[index]);
        let mut numbers = None;
        match &self.classes[index] {
            Some(classes) if is_new => {
                let (names, own) = classes.finish();
                let by_count = |&class: &usize| (classes.counts[class], usize::MAX - own[class]);
                column.typical = (0..own.len()).max_by_key(by_count).map(|class| own[class] as f64);
                (column.classes, numbers) = (Some(names), Some(own));
            }
            None if is_new => {
                let mean = self.sums[index] / (self.rows as u64 - gaps) as f64;
                column.typical = mean.is_finite().then_some(mean);
            }
            _ => {}
        }
        (column.filled, column.unknown) = (gaps, self.unknown[index]);
        let fill = match self.options.missing {
            Missing::Mean if gaps > 0 => column.typical.ok_or_else(|| {
                error!(Data, "the column has no mean to fill its gaps with; have it ignored")
            })?,
            _ if column.is_numbers() => self.options.fill,
            _ => -1.0,
        };
        if gaps > 0 || numbers.is_some() {
            let (store, place) = match index < self.layout.schema.columns.len() {
                true => (&mut self.features, index),
                false => (&mut self.targets, 0),
            };
            store.change_column(place, &|value| match &numbers {
                _ if value.is_nan() => fill,
                Some(numbers) => numbers[value as usize] as f64,
                None => value,
            });
        }
        Ok(())
    }
}

fn locate(layout: &Layout, error: Error, line: u64, field: Option<usize>) -> Error {
    match field.map(|field| (field + 1, layout.names.get(field))) {
        Some((number, Some(name))) if layout.header_line.is_some() => {
            error.within(format_args!("line {line}, column {number} ({name:?})"))
        }
        Some((number, _)) => error.within(format_args!("line {line}, column {number}")),
        None => error.within(format_args!("line {line}")),
    }
}
