//! `table`: learns one column of a CSV or TSV file from the others.

mod answers;
mod coding;
mod columns;
mod train;

use std::path::Path;

use anyhow::{Result, anyhow};
use clap::{Args, Subcommand, ValueEnum};
use pulsatrix::*;

use crate::Context;
use crate::library::{Device, Selection, Table, defaults};

/// The keys of a checkpoint's metadata.
const SCHEMA_KEY: &str = "table.schema";
const SCALING_KEY: &str = "table.scaling";
const MISSING_KEY: &str = "table.missing";

/// Learn one column of a CSV or TSV file from the others, predict it, and explain the predictions
#[derive(Subcommand)]
pub enum Command {
    Train(train::Arguments),
    /// Print CSV with the prediction for each row, and for classes their probabilities
    Predict(answers::Question),
    /// Print CSV with what each column adds to each row's prediction
    Explain {
        #[command(flatten)]
        question: answers::Question,
        #[arg(long, value_enum, default_value = "integrated-gradients")]
        method: answers::Method,
    },
}

impl Command {
    pub fn run(&self, context: &Context) -> Result<()> {
        match self {
            Self::Train(own) => own.run(context),
            Self::Predict(question) => question.answer(context, None),
            Self::Explain { question, method } => question.answer(context, Some(*method)),
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Reading the file")]
struct Reading {
    #[arg(long, value_enum, default_value = "auto")]
    separator: Separator,
    /// Such as windows-1251 [default: detected]
    #[arg(long, value_name = "NAME")]
    encoding: Option<String>,
    #[arg(long, value_enum, default_value = "auto", value_name = "MARK")]
    decimal_mark: DecimalMark,
    /// The line with the names of the columns, from 1, or 0 for none [default: found]
    #[arg(long, value_name = "N")]
    header_line: Option<u32>,
    /// What to do about labels such as Red and red
    #[arg(long, value_enum, default_value = "refuse", value_name = "CHOICE")]
    similar_labels: SimilarLabels,
    /// What to do about empty cells; only training can drop rows [default: refuse, or mean if training allowed them]
    #[arg(long, value_enum, value_name = "CHOICE")]
    missing: Option<Missing>,
    /// How to read a date such as 03/04/2025
    #[arg(long, value_enum, default_value = "auto", value_name = "ORDER")]
    dates: Dates,
}

#[derive(Clone, Copy, ValueEnum)]
#[repr(u8)]
enum Separator {
    Auto = 0,
    #[value(name = ",")]
    Comma = b',',
    #[value(name = ";")]
    Semicolon = b';',
    Tab = b'\t',
    Bar = b'|',
    Space = b' ',
}

#[derive(Clone, Copy, ValueEnum)]
#[repr(u8)]
enum DecimalMark {
    Auto = 0,
    #[value(name = ".")]
    Point = b'.',
    #[value(name = ",")]
    Comma = b',',
}

#[derive(Clone, Copy, ValueEnum)]
#[repr(u32)]
enum SimilarLabels {
    Refuse = PX_SIMILAR_REFUSE,
    Merge = PX_SIMILAR_MERGE,
    Keep = PX_SIMILAR_KEEP,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[repr(u32)]
enum Missing {
    Refuse = PX_MISSING_REFUSE,
    Drop = PX_MISSING_DROP,
    Mean = PX_MISSING_MEAN,
}

#[derive(Clone, Copy, ValueEnum)]
#[repr(u32)]
enum Dates {
    Auto = PX_DATES_DETECT,
    DayFirst = PX_DATES_DAY_FIRST,
    MonthFirst = PX_DATES_MONTH_FIRST,
}

/// The library's advice names its options, which here are flags.
const HINTS: [(&str, &str); 7] = [
    ("missing", "--missing drop or --missing mean"),
    ("ignored", "--ignore COLUMN or --classes COLUMN"),
    ("decimal_mark", "--decimal-mark . or --decimal-mark ,"),
    ("header_line", "--header-line N, where 0 means none"),
    ("similar_labels", "--similar-labels merge or keep"),
    ("dates", "--dates day-first or --dates month-first"),
    ("encoding", "--encoding NAME"),
];

impl Reading {
    fn load(
        &self,
        device: &Device,
        path: &Path,
        names: &Selection,
        missing: Missing,
    ) -> Result<Table> {
        let options = px_table_options {
            separator: self.separator as u32,
            decimal_mark: self.decimal_mark as u32,
            header_line: self
                .header_line
                .map_or(0, |line| if line == 0 { PX_TABLE_NO_HEADER } else { line.into() }),
            similar_labels: self.similar_labels as px_similar_labels,
            missing: missing as px_missing,
            dates: self.dates as px_dates,
            allow_unknown_labels: 1,
            ..defaults(px_table_options_init)?
        };
        let names = Selection { encoding: self.encoding.clone(), ..names.clone() };
        Table::load(device, path, options, &names).map_err(|error| {
            let message = error.to_string();
            let advice = message.rsplit_once(';').map_or("", |(_, advice)| advice);
            let hint = HINTS.iter().find(|(option, _)| {
                advice.contains(option) || message.contains(&format!("`{option}`"))
            });
            hint.map_or(error, |(_, flags)| anyhow!("{message} ({flags})"))
        })
    }
}
