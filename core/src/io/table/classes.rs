//! Turns the labels of a column into numbered classes.

use std::collections::HashMap;

use super::SimilarLabels;
use super::numbers::Readings;
use super::words::{clean_whole, label_key, quote};
use crate::base::{Context, Result, check_free_memory, ensure, error};

const MAX_CLASSES: usize = 1 << 20;
/// A label may be a whole document, as when a table holds the texts for a classifier.
const MAX_BYTES: usize = 1 << 20;
/// Normalizing a label takes up to so many times its size, which is only checked for a long one.
const NORMALIZING_COPIES: usize = 256;
const LONG_BYTES: usize = 256;
/// More than a class takes, here and in the table's description.
const CLASS_BYTES: usize = 512;
const NAME_COPIES: usize = 12;

#[derive(Default)]
pub struct Classes {
    names: Vec<String>,
    first_lines: Vec<u64>,
    pub counts: Vec<u64>,
    exact: HashMap<String, usize>,
    /// By [`label_key`]; `None` where several classes share one.
    alike: HashMap<String, Option<usize>>,
    /// Those of a schema, which keep their numbers and take no others.
    is_fixed: bool,
    /// What the classes will take, and what there was room for.
    bytes: usize,
    room: usize,
}

impl Classes {
    pub fn fixed(names: &[String]) -> Result<Self> {
        let mut classes = Self { is_fixed: true, ..Self::default() };
        names.iter().try_for_each(|name| classes.add(name.clone(), 0).map(drop))?;
        Ok(classes)
    }

    /// `None` for a label that a schema lacks, if it `may_be_unknown`.
    pub fn find(
        &mut self,
        cell: &[u8],
        line: u64,
        similar: SimilarLabels,
        may_be_unknown: bool,
    ) -> Result<Option<usize>> {
        ensure!(
            cell.len() <= MAX_BYTES,
            Data,
            "a label has at most {MAX_BYTES} bytes; have the column ignored"
        );
        if cell.len() > LONG_BYTES {
            check_free_memory(NORMALIZING_COPIES * cell.len()).within("the label")?;
        }
        let name = without_zero_fraction(clean_whole(cell));
        if let Some(&class) = self.exact.get(&name) {
            return Ok(Some(class));
        }
        match (self.alike.get(&label_key(&name)), similar) {
            (Some(&Some(class)), SimilarLabels::Merge) => Ok(Some(class)),
            (Some(&Some(class)), SimilarLabels::Refuse) if self.is_fixed => Ok(Some(class)),
            (Some(&Some(class)), SimilarLabels::Refuse) => Err(error!(
                Data,
                "{} is nearly the same as {} on line {}; spell them alike, or set similar_labels",
                quote(cell),
                quote(self.names[class].as_bytes()),
                self.first_lines[class]
            )),
            _ if self.is_fixed && may_be_unknown => Ok(None),
            _ if self.is_fixed => {
                let known = self.names.iter().take(12).map(|name| quote(name.as_bytes()));
                Err(error!(
                    Data,
                    "{} is not among the {} known classes: {}",
                    quote(cell),
                    self.names.len(),
                    known.collect::<Vec<_>>().join(", ")
                ))
            }
            _ => self.add(name, line).map(Some),
        }
    }

    fn add(&mut self, name: String, line: u64) -> Result<usize> {
        let class = self.names.len();
        ensure!(
            class < MAX_CLASSES,
            Data,
            "the column has more than {MAX_CLASSES} different labels; have it ignored"
        );
        // The tables double, and so does what is asked for ahead.
        self.bytes += CLASS_BYTES + NAME_COPIES * name.len();
        if self.bytes > self.room {
            self.room = 2 * self.bytes;
            check_free_memory(self.room).within("the labels")?;
        }
        self.alike.entry(label_key(&name)).and_modify(|own| *own = None).or_insert(Some(class));
        self.exact.insert(name.clone(), class);
        self.names.push(name);
        self.first_lines.push(line);
        self.counts.push(0);
        Ok(class)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The names in their final order, and the final number of each class. They are sorted, numbers
    /// by their values, so that the order of the rows does not matter.
    pub fn finish(&self) -> (Vec<String>, Vec<usize>) {
        let mut order: Vec<_> = (0..self.names.len()).collect();
        if !self.is_fixed {
            let value =
                |name: &String| Readings::of(name.as_bytes()).point.unwrap_or(f64::INFINITY);
            let keys: Vec<_> =
                self.names.iter().map(|name| (value(name), label_key(name), name)).collect();
            order.sort_unstable_by(|&a, &b| keys[a].partial_cmp(&keys[b]).expect("none is NaN"));
        }
        let mut numbers = vec![0; order.len()];
        order.iter().enumerate().for_each(|(number, &class)| numbers[class] = number);
        (order.iter().map(|&class| self.names[class].clone()).collect(), numbers)
    }
}

/// A column of whole numbers that has been through floats says "1.0" for "1".
fn without_zero_fraction(mut name: String) -> String {
    let digits = name.strip_prefix('-').unwrap_or(&name);
    if let Some((whole, zeros @ ("0" | "00"))) = digits.split_once(['.', ','])
        && !whole.is_empty()
        && whole.bytes().all(|byte| byte.is_ascii_digit())
    {
        name.truncate(name.len() - zeros.len() - 1);
    }
    name
}
