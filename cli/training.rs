//! What `finetune` and `table train` share: holding rows out, weighing classes, progress and scores.

use anyhow::Result;
use indicatif::ProgressBar;
use pulsatrix::px_fit_progress;
use serde::Serialize;

use crate::interrupts::is_interrupted;
use crate::library::{Device, Examples, Model};
use crate::terminal::{progress_bar, say};

/// Classes are weighted once the most common one has so many times the rows of the rarest.
const IMBALANCE: f64 = 3.0;

/// Shuffles the rows, and gives each with the number of rows of its class that came before it.
pub fn deal(device: &Device, classes: &[usize], seed: u64) -> Result<Vec<(usize, usize)>> {
    let mut seen = vec![0; classes.iter().max().map_or(0, |last| last + 1)];
    let count = |row: usize| {
        seen[classes[row]] += 1;
        (row, seen[classes[row]] - 1)
    };
    Ok(device.permutation(classes.len(), seed)?.into_iter().map(count).collect())
}

/// Weights with which each class counts as much as any other, if some class is rare.
pub fn class_weights(classes: &[usize], count: usize) -> Option<Vec<f64>> {
    let mut rows = vec![0.0_f64; count];
    classes.iter().for_each(|&class| rows[class] += 1.0);
    let most = rows.iter().copied().fold(0.0, f64::max);
    let is_imbalanced = rows.iter().any(|&own| own > 0.0 && most >= IMBALANCE * own);
    is_imbalanced.then(|| rows.iter().map(|own| most / own.max(1.0)).collect())
}

/// Shows the present epoch on a terminal.
pub struct Monitor {
    bar: ProgressBar,
    epochs: u64,
}

impl Monitor {
    pub fn new(label: &str) -> Self {
        Self { bar: progress_bar(label, 0), epochs: 0 }
    }

    /// Returns whether an epoch has just ended.
    pub fn show(&mut self, progress: &px_fit_progress) -> bool {
        let has_ended = progress.epochs > self.epochs;
        self.epochs = progress.epochs;
        self.bar.set_length(progress.rows);
        self.bar.set_position(progress.rows_done);
        self.bar.set_message(format!(
            "in epoch {}, loss {:.4}",
            progress.epochs + u64::from(!has_ended),
            progress.loss
        ));
        if has_ended {
            self.bar.reset_eta();
        }
        has_ended
    }

    /// Shows the progress, and returns whether the fit should go on.
    pub fn watch(&mut self, progress: &px_fit_progress) -> Result<bool> {
        self.show(progress);
        Ok(!is_interrupted())
    }

    pub fn suspend(&self, print: impl FnOnce()) {
        self.bar.suspend(print);
    }
}

#[derive(Serialize)]
pub struct ClassScore {
    label: String,
    rows: i64,
    /// These two are NaN, or in JSON null, where they would be 0 over 0.
    recall: f64,
    precision: f64,
}

#[derive(Serialize)]
pub struct Scores {
    pub accuracy: f64,
    /// The accuracy of always naming the most common class.
    pub baseline: f64,
    pub classes: Vec<ClassScore>,
}

impl Scores {
    pub fn measure(model: &Model, data: &Examples, labels: &[String]) -> Result<Self> {
        let count = labels.len();
        let confusion = model.confusion(data, count)?;
        let right = |class: usize| confusion[class * count + class] as f64;
        let score = |(class, label): (usize, &String)| {
            let rows: i64 = confusion[class * count..][..count].iter().sum();
            let named: i64 = confusion[class..].iter().step_by(count).sum();
            let (recall, precision) = (right(class) / rows as f64, right(class) / named as f64);
            ClassScore { label: label.clone(), rows, recall, precision }
        };
        let classes: Vec<_> = labels.iter().enumerate().map(score).collect();
        let total = confusion.iter().sum::<i64>() as f64;
        let baseline = classes.iter().map(|own| own.rows).max().unwrap_or(0) as f64 / total;
        Ok(Self { accuracy: (0..count).map(right).sum::<f64>() / total, baseline, classes })
    }

    pub fn print(&self) -> Result<()> {
        let shown = |value: f64| if value.is_nan() { "-".into() } else { format!("{value:.3}") };
        say!("baseline: always naming the most common class has accuracy {:.4}", self.baseline);
        say!("   rows  recall  precision  class");
        for own in &self.classes {
            say!(
                "{:7} {:>7} {:>10}  {}",
                own.rows,
                shown(own.recall),
                shown(own.precision),
                own.label
            );
        }
        Ok(())
    }
}
