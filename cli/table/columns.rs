//! Decides what to learn from a table, and from which of its columns.

use anyhow::{Result, ensure};

use super::train::{Arguments, Task};
use crate::library::{Device, Selection, Table};
use crate::terminal::{counted, note};

const MOST_NUMBERED_CLASSES: usize = 10;
const MOST_LABELS: usize = 1000;
const FEW_LABELS: usize = 10;
/// In fewer rows, a count that never repeats is no sign of an id.
const LEAST_NUMBERED_ROWS: usize = 20;
/// A column with such a name may count the rows and still say something about new ones.
const TIMES: [&str; 7] = ["year", "month", "week", "day", "hour", "time", "age"];

enum Use {
    AsRead,
    AsLabels,
    LeftOut(&'static str),
}

fn distinct(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values.dedup();
    values
}

fn are_whole(values: &[f64]) -> bool {
    values.iter().all(|value| value.fract() == 0.0)
}

fn are_too_many(labels: usize, rows: usize) -> bool {
    labels > MOST_LABELS || (labels > FEW_LABELS && 2 * labels > rows)
}

/// The words of a name such as "customer_id" or "PassengerId", in lower case.
fn words(name: &str) -> Vec<String> {
    let (mut spaced, mut after_lower) = (String::new(), false);
    for own in name.chars() {
        spaced.extend((after_lower && own.is_uppercase()).then_some(' '));
        spaced.push(if own.is_alphanumeric() { own } else { ' ' });
        after_lower = own.is_lowercase();
    }
    spaced.split_whitespace().map(str::to_lowercase).collect()
}

/// An id says nothing about new rows, but in a file that is sorted by its target it gives the target away.
fn judge(table: &Table, column: usize, is_kept: bool) -> Use {
    let (own, values) =
        (&table.columns[column], distinct((0..table.rows).map(|row| table.cell(row, column))));
    if values.len() == 1 {
        return Use::LeftOut("never changes, and is left out");
    }
    if is_kept || !own.labels.is_empty() || own.is_date || !are_whole(&values) {
        return Use::AsRead;
    }
    let words = words(&own.name);
    let last = words.last().map_or("", String::as_str);
    let is_named_id = last == "id" || words.first().is_some_and(|first| first == "id");
    let is_unique = values.len() == table.rows && table.rows >= LEAST_NUMBERED_ROWS;
    let counts_rows =
        values[values.len() - 1] - values[0] < 1.25 * table.rows as f64 && table.columns.len() > 1;
    let is_time = words.iter().any(|own| TIMES.contains(&&**own));
    let is_numbering = is_unique
        && !is_time
        && (counts_rows || ["no", "nr", "number", "key", "code", "index"].contains(&last));
    match is_named_id {
        true if !are_too_many(values.len(), table.rows) => Use::AsLabels,
        _ if is_named_id || is_numbering => {
            Use::LeftOut("looks like an id, and is left out (--keep COLUMN keeps it)")
        }
        _ => Use::AsRead,
    }
}

/// Leaves out the columns that never change or that number the rows, and refuses those that name each row.
pub fn load(device: &Device, given: &Arguments) -> Result<Table> {
    let target = &given.target;
    let mut names = Selection {
        target: Some(target.clone()),
        ignored: given.ignored.clone(),
        class_columns: given.classes.clone(),
        ..Selection::default()
    };
    names.class_columns.extend((given.task == Task::Classify).then(|| target.clone()));
    let read = |names: &Selection| given.reading.load(device, &given.file, names, given.missing());
    let (mut table, before) = (read(&names)?, names.ignored.len() + names.class_columns.len());

    let (has_numbers, values) =
        (table.target.labels.is_empty(), distinct(table.targets.iter().copied()));
    ensure!(!table.target.is_date, "{target:?} holds dates, which cannot be predicted");
    ensure!(has_numbers || given.task != Task::Regress, "{target:?} holds no numbers");
    ensure!(values.len() > 1, "{target:?} has only one value");
    if given.task == Task::Auto
        && has_numbers
        && values.len() <= MOST_NUMBERED_CLASSES
        && are_whole(&values)
    {
        names.class_columns.push(target.clone());
    }
    let is_named = |column: &str, name: &str| words(column).concat() == words(name).concat();
    for name in &given.kept {
        ensure!(
            table.columns.iter().any(|own| is_named(&own.name, name)),
            "there is no column {name:?} to keep"
        );
    }
    let mut notes = Vec::new();
    for (column, own) in table.columns.iter().enumerate() {
        let (list, reason) =
            match judge(&table, column, given.kept.iter().any(|name| is_named(&own.name, name))) {
                Use::AsRead => continue,
                Use::AsLabels => (
                    &mut names.class_columns,
                    "looks like an id, so its numbers are taken for labels",
                ),
                Use::LeftOut(reason) => (&mut names.ignored, reason),
            };
        list.push(own.name.clone());
        notes.push(format!("{:?} {reason}", own.name));
    }
    ensure!(
        names.ignored.len() - given.ignored.len() < table.columns.len(),
        "no column is left to learn from: {}",
        notes.join("; ")
    );
    if names.ignored.len() + names.class_columns.len() > before {
        table = read(&names)?;
    }

    let advice = table.columns.iter().map(|own| (own, "leave it out with --ignore"));
    for (own, advice) in advice.chain([(&table.target, "choose another target")]) {
        let (name, labels, rows) = (&own.name, own.labels.len(), table.rows);
        ensure!(
            !are_too_many(labels, rows),
            "{name:?} has {labels} different labels in {rows} rows, too many to learn; {advice}"
        );
        notes.extend(
            (own.filled > 0).then(|| format!("filled {} of {name:?}", counted(own.filled, "cell"))),
        );
    }
    notes.extend(
        (table.dropped_rows > 0)
            .then(|| format!("dropped {} rows that lack a value", table.dropped_rows)),
    );
    notes.iter().for_each(|line| note!("{line}"));
    Ok(table)
}
