//! One node of a file, as the function of its op sees it. It notes which attributes are read, so
//! that none is ignored.

use std::cell::Cell;
use std::path::Path;

use super::prelude::*;
use super::proto::{Attribute, Graph, kind};
use super::tensor::Stored;
use crate::base::Named;

pub struct Call<'a> {
    pub opset: i64,
    /// An optional one may be absent.
    pub inputs: Vec<Option<NodeId>>,
    /// Whether anything reads each output.
    pub is_read: Vec<bool>,
    pub folder: Option<&'a Path>,
    /// Each with its name, and whether it has been read.
    pub attributes: Vec<(&'a str, &'a Attribute, Cell<bool>)>,
}

impl<'a> Call<'a> {
    pub fn optional(&self, index: usize) -> Option<NodeId> {
        self.inputs.get(index).copied().flatten()
    }

    pub fn input(&self, index: usize) -> Result<NodeId> {
        self.optional(index).ok_or_else(|| error!(Format, "input {index} is missing"))
    }

    pub fn all_inputs(&self) -> Result<Vec<NodeId>> {
        (0..self.inputs.len().max(1)).map(|index| self.input(index)).collect()
    }

    pub fn wants(&self, output: usize) -> bool {
        self.is_read.get(output) == Some(&true)
    }

    fn find(&self, name: &str, kind: i32) -> Result<Option<&'a Attribute>> {
        let Some((_, attribute, is_read)) = self.attributes.iter().find(|own| own.0 == name) else {
            return Ok(None);
        };
        ensure!(attribute.kind == kind, Format, "the attribute {name:?} has the wrong type");
        is_read.set(true);
        Ok(Some(attribute))
    }

    /// For the attributes that cannot change the result here, such as the precision of a step that
    /// is computed in f32 or wider anyway.
    pub fn allow(&self, names: &[&str]) {
        self.attributes.iter().filter(|own| names.contains(&own.0)).for_each(|own| own.2.set(true));
    }

    pub fn require_all_read(&self) -> Result {
        match self.attributes.iter().find(|own| !own.2.get()) {
            Some((name, ..)) => Err(error!(Unsupported, "the attribute {name:?} is not supported")),
            None => Ok(()),
        }
    }

    pub fn optional_int(&self, name: &str) -> Result<Option<i64>> {
        Ok(self.find(name, kind::INT)?.map(|own| own.i.unwrap_or(0)))
    }

    pub fn int(&self, name: &str, default: i64) -> Result<i64> {
        self.optional_int(name).map(|value| value.unwrap_or(default))
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        self.int(name, default.into()).map(|value| value != 0)
    }

    /// A count from 1 on. With a default of 0 it is required.
    pub fn positive(&self, name: &str, default: usize) -> Result<usize> {
        let value = self.int(name, default as i64)?;
        let is_count = (1..=i32::MAX.into()).contains(&value);
        ensure!(is_count, Format, "{name} is {value}, expected 1 to {}", i32::MAX);
        Ok(value as usize)
    }

    /// For an attribute of which one value is implemented.
    pub fn require_int(&self, name: &str, default: i64, supported: i64) -> Result {
        let value = self.int(name, default)?;
        ensure!(value == supported, Unsupported, "{name} is {value}, which is not supported");
        Ok(())
    }

    /// The attribute `axis`, which may count from the end.
    pub fn axis(&self, default: i64, rank: usize) -> Result<usize> {
        axis_in(self.int("axis", default)?, rank)
    }

    pub fn optional_float(&self, name: &str) -> Result<Option<f64>> {
        Ok(self.find(name, kind::FLOAT)?.map(|own| own.f.unwrap_or(0.0).into()))
    }

    pub fn float(&self, name: &str, default: f64) -> Result<f64> {
        self.optional_float(name).map(|value| value.unwrap_or(default))
    }

    pub fn ints(&self, name: &str) -> Result<Option<&'a [i64]>> {
        Ok(self.find(name, kind::INTS)?.map(|own| &own.ints[..]))
    }

    pub fn floats(&self, name: &str) -> Result<Option<&'a [f32]>> {
        Ok(self.find(name, kind::FLOATS)?.map(|own| &own.floats[..]))
    }

    pub fn text(&self, name: &str, default: &'a str) -> Result<&'a str> {
        let text = self.find(name, kind::STRING)?.map_or(Ok(default), |own| str::from_utf8(&own.s));
        text.map_err(|_| error!(Format, "the attribute {name:?} is not UTF-8"))
    }

    pub fn texts(&self, name: &str) -> Result<Option<Vec<String>>> {
        let text = |bytes: &prost::bytes::Bytes| String::from_utf8_lossy(bytes).into_owned();
        Ok(self.find(name, kind::STRINGS)?.map(|own| own.strings.iter().map(text).collect()))
    }

    /// What a text stands for. The first entry is the default.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&'static str, T)]) -> Result<T> {
        let text = self.text(name, choices[0].0)?;
        let found = choices.iter().find(|own| own.0 == text).map(|own| own.1);
        found.ok_or_else(|| error!(Unsupported, "{name} is {text:?}, which is not supported"))
    }

    /// The same for an enum with the standard's names, whose first variant is the default.
    pub fn named<E: Named>(&self, name: &str) -> Result<E> {
        self.choice(name, &E::ALL.iter().map(|&own| (own.name(), own)).collect::<Vec<_>>())
    }

    pub fn tensor(&self, name: &str) -> Result<Option<Stored>> {
        let tensor = self.find(name, kind::TENSOR)?.and_then(|own| own.t.as_deref());
        tensor.map(|tensor| Stored::read(tensor, self.folder)).transpose()
    }

    pub fn graph(&self, name: &str) -> Result<&'a Graph> {
        let graph = self.find(name, kind::GRAPH)?.and_then(|own| own.g.as_deref());
        graph.ok_or_else(|| error!(Format, "the attribute {name:?} is missing"))
    }

    /// A list of integers that older opsets give as an attribute, and newer ones as an input.
    pub fn list(&self, b: &Builder, name: &str, input: usize) -> Result<Option<Vec<Count>>> {
        match self.ints(name)? {
            Some(list) => Ok(Some(list.iter().map(|&value| Count::Fixed(value as f64)).collect())),
            None => self.optional(input).map(|node| b.deciding(name, node)).transpose(),
        }
    }

    pub fn required_list(&self, b: &Builder, name: &str, input: usize) -> Result<Vec<Count>> {
        self.list(b, name, input)?.ok_or_else(|| error!(Format, "{name} is missing"))
    }

    /// An input of one element that decides a shape.
    pub fn number(&self, b: &Builder, name: &str, input: usize) -> Result<Count> {
        match b.deciding(name, self.input(input)?)?[..] {
            [number] => Ok(number),
            ref all => Err(error!(Format, "{name} has {} elements, expected 1", all.len())),
        }
    }
}

pub fn axis_in(axis: i64, rank: usize) -> Result<usize> {
    let fits = (-(rank as i64)..rank as i64).contains(&axis);
    ensure!(fits, Format, "axis {axis} is out of range for a rank of {rank}");
    Ok(axis.rem_euclid(rank as i64) as usize)
}
