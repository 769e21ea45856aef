//! How a row becomes the model's input: a number is standardized, and a label is a one-hot vector less its
//! mean. So the average row is all zeros. Checkpoints depend on the order and meaning of these inputs.

use std::f64::consts::TAU;
use std::ops::Range;

use anyhow::{Context, Result, ensure};

use crate::library::{Column, Device, Examples, Table, Tensor};

/// A date gives its days since 1970, a point on the circle of the year, one on that of the day, and its weekday.
const DATE_INPUTS: usize = 1 + 2 + 2 + 7;
const DAYS_IN_YEAR: f64 = 365.2425;

pub struct Coding {
    pub width: usize,
    /// The inputs of each column. They lie in the order of the columns' names.
    pub places: Vec<Range<usize>>,
    /// These two have an entry for each input, and then one for a target of numbers.
    mean: Vec<f64>,
    deviation: Vec<f64>,
}

fn input_count(column: &Column) -> usize {
    if column.is_date { DATE_INPUTS } else { column.labels.len().max(1) }
}

/// A name's letters and digits, so that "Bill Length" has the place of "bill_length".
fn sort_key(name: &str) -> Vec<u8> {
    let is_kept = |byte: &u8| !byte.is_ascii_punctuation() && !matches!(byte, b'\t'..=b'\r' | b' ');
    name.bytes().filter(is_kept).map(|byte| byte.to_ascii_lowercase()).collect()
}

impl Coding {
    /// The order of the file's columns then makes no difference to the model.
    fn lay_out(table: &Table) -> Self {
        let mut order: Vec<usize> = (0..table.columns.len()).collect();
        order.sort_by_cached_key(|&column| sort_key(&table.columns[column].name));
        let (mut places, mut width) = (vec![0..0; order.len()], 0);
        for column in order {
            places[column] = width..width + input_count(&table.columns[column]);
            width = places[column].end;
        }
        Self { width, places, mean: vec![0.0; width + 1], deviation: vec![0.0; width + 1] }
    }

    /// Writes a row before its scaling, and with the target last.
    fn spread(&self, table: &Table, row: usize, out: &mut [f64]) {
        for (column, (own, place)) in table.columns.iter().zip(&self.places).enumerate() {
            let (value, inputs) = (table.cell(row, column), &mut out[place.clone()]);
            inputs.fill(0.0);
            if own.is_date {
                let [year, day] = [value / DAYS_IN_YEAR, value]
                    .map(|turns| (TAU * turns.rem_euclid(1.0)).sin_cos());
                inputs[..5].copy_from_slice(&[value, year.0, year.1, day.0, day.1]);
                inputs[5 + value.floor().rem_euclid(7.0) as usize] = 1.0;
            } else if own.labels.is_empty() {
                inputs[0] = value;
            } else if value < 0.0 {
                // A label that training never saw counts as the average one.
                inputs.copy_from_slice(&self.mean[place.clone()]);
            } else {
                inputs[value as usize] = 1.0;
            }
        }
        out[self.width] = table.targets.get(row).copied().unwrap_or(0.0);
    }

    pub fn measure(table: &Table, rows: &[usize]) -> Result<Self> {
        let mut coding = Self::lay_out(table);
        let mut values = vec![0.0; coding.width + 1];
        // Welford's running mean and sum of squares.
        for (seen, &row) in (1..).zip(rows) {
            coding.spread(table, row, &mut values);
            for ((value, mean), squares) in
                values.iter().zip(&mut coding.mean).zip(&mut coding.deviation)
            {
                let gap = value - *mean;
                *mean += gap / f64::from(seen);
                *squares += gap * (value - *mean);
            }
        }
        ensure!(
            coding.deviation.iter().all(|own| own.is_finite()),
            "a column's values are too large to scale"
        );
        let squares = coding.deviation.clone();
        coding.deviation = squares
            .iter()
            .map(|&own| if own > 0.0 { (own / rows.len() as f64).sqrt() } else { 1.0 })
            .collect();
        for (own, place) in table.columns.iter().zip(&coding.places) {
            if own.is_date {
                // What never varied in training, such as the time of day, is ignored later too.
                for at in place.clone().skip(1) {
                    coding.deviation[at] = if squares[at] > 0.0 { 1.0 } else { f64::INFINITY };
                }
            } else if !own.labels.is_empty() {
                // Standardized, a rare label would be a huge input.
                coding.deviation[place.clone()].fill(1.0);
            }
        }
        Ok(coding)
    }

    pub fn to_text(&self) -> String {
        self.mean
            .iter()
            .zip(&self.deviation)
            .map(|(mean, deviation)| format!("{mean:?} {deviation:?} "))
            .collect()
    }

    pub fn from_text(table: &Table, text: &str) -> Result<Self> {
        let coding = Self::lay_out(table);
        let numbers: Option<Vec<f64>> =
            text.split_whitespace().map(|own| own.parse().ok()).collect();
        let fits = |own: &Vec<f64>| {
            own.len() == 2 * coding.mean.len() && own.chunks(2).all(|pair| pair[1] > 0.0)
        };
        let numbers =
            numbers.filter(fits).context("the checkpoint's scaling does not match its columns")?;
        let (mean, deviation) = numbers.chunks(2).map(|pair| (pair[0], pair[1])).unzip();
        Ok(Self { mean, deviation, ..coding })
    }

    /// The mean and the deviation of a target of numbers.
    pub fn target_scale(&self) -> (f64, f64) {
        (self.mean[self.width], self.deviation[self.width])
    }

    pub fn inputs(&self, device: &Device, table: &Table, rows: &[usize]) -> Result<Tensor> {
        let (mut values, mut out) =
            (vec![0.0; self.width + 1], Vec::with_capacity(rows.len() * self.width));
        for &row in rows {
            self.spread(table, row, &mut values);
            out.extend(
                (0..self.width)
                    .map(|at| ((values[at] - self.mean[at]) / self.deviation[at]) as f32),
            );
        }
        device.tensor(&out, &[rows.len(), self.width])
    }

    pub fn examples(&self, device: &Device, table: &Table, rows: &[usize]) -> Result<Examples> {
        let (values, (mean, deviation)) =
            (rows.iter().map(|&row| table.targets[row]), self.target_scale());
        let targets = match table.target.labels.is_empty() {
            true => device.tensor(
                &values.map(|own| ((own - mean) / deviation) as f32).collect::<Vec<_>>(),
                &[rows.len()],
            ),
            false => {
                device.tensor(&values.map(|own| own as i32).collect::<Vec<_>>(), &[rows.len()])
            }
        };
        Ok(Examples { inputs: vec![self.inputs(device, table, rows)?], targets: targets? })
    }
}
