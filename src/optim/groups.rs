//! Groups of parameters with their own learning rate and weight decay, chosen by patterns on their names.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Method, State};
use crate::base::{Result, ensure, error};

const MAX_GROUPS: usize = 1024;
const MAX_PATTERN_BYTES: usize = 255;

/// The arguments of `px_optimizer_set_group`, which documents them. Checkpoints store them by name.
#[derive(Clone, Serialize, Deserialize)]
pub struct Group {
    pub pattern: String,
    pub rate_factor: f64,
    pub weight_decay: f64,
}

impl Group {
    pub fn new(pattern: &str, rate_factor: f64, weight_decay: f64) -> Result<Self> {
        ensure!(
            (1..=MAX_PATTERN_BYTES).contains(&pattern.len()),
            Argument,
            "the pattern has {} bytes, expected 1 to {MAX_PATTERN_BYTES}",
            pattern.len()
        );
        for (name, value) in [("rate_factor", rate_factor), ("weight_decay", weight_decay)] {
            ensure!(
                value >= 0.0 && value.is_finite(),
                Argument,
                "{name} is {value}, expected a finite value of at least 0"
            );
        }
        Ok(Self { pattern: pattern.to_owned(), rate_factor, weight_decay })
    }

    /// With a dot before and after both, the pattern's pieces between its stars must occur in the name in
    /// their order.
    fn matches(&self, name: &str) -> bool {
        let (name, pattern) =
            (format!(".{name}."), format!(".{}.", self.pattern.trim_matches('.')));
        let after = |rest: &'_ str, piece: &str| rest.find(piece).map(|start| start + piece.len());
        pattern
            .split('*')
            .try_fold(0, |done, piece| Some(done + after(&name[done..], piece)?))
            .is_some()
    }
}

/// Group 0 has the parameters that no pattern names, and the others follow in the order of the list.
#[derive(Default)]
pub struct Groups {
    list: Vec<Group>,
    /// Consecutive ranges of the flat vector, each with its group. Empty until a model has given its names.
    spans: Vec<(Range<usize>, usize)>,
}

impl Groups {
    pub fn list(&self) -> &[Group] {
        &self.list
    }

    pub fn count(&self) -> usize {
        1 + self.list.len()
    }

    pub fn forget_parameters(&mut self) {
        self.spans.clear();
    }

    pub fn require_none(&self) -> Result {
        self.list.first().map_or(Ok(()), |group| {
            Err(error!(
                State,
                "the optimizer has the group {:?}, but only the parameters of a model have names",
                group.pattern
            ))
        })
    }

    /// The factor on the rate and the weight decay of each group.
    pub fn settings(&self, weight_decay: f64) -> impl Iterator<Item = (f64, f64)> {
        let named = self.list.iter().map(|group| (group.rate_factor, group.weight_decay));
        std::iter::once((1.0, weight_decay)).chain(named)
    }

    /// Cuts a range where its group changes.
    pub fn split(&self, range: Range<usize>) -> impl Iterator<Item = (Range<usize>, usize)> {
        let whole = self.spans.is_empty().then(|| (range.clone(), 0));
        let from_first =
            &self.spans[self.spans.partition_point(|(own, _)| own.end <= range.start)..];
        let parts = from_first.iter().map_while(move |(own, group)| {
            (own.start < range.end)
                .then(|| (own.start.max(range.start)..own.end.min(range.end), *group))
        });
        whole.into_iter().chain(parts)
    }
}

impl State {
    pub fn groups(&self) -> &[Group] {
        self.groups.list()
    }

    pub fn set_group(&mut self, group: Group) -> Result {
        let group = Group::new(&group.pattern, group.rate_factor, group.weight_decay)?;
        ensure!(
            self.settings.method != Method::Lbfgs,
            Unsupported,
            "L-BFGS uses a line search, so it does not support parameter groups"
        );
        let Groups { list, spans } = &mut self.groups;
        list.retain(|own| own.pattern != group.pattern);
        ensure!(
            list.len() < MAX_GROUPS,
            Unsupported,
            "an optimizer has at most {MAX_GROUPS} groups"
        );
        list.push(group);
        spans.clear();
        Ok(())
    }

    pub fn clear_groups(&mut self) {
        self.groups = Groups::default();
    }

    /// Assigns the parameters, which are in the order of the flat vector, to their groups. That is done once.
    pub fn resolve_groups<'a>(
        &mut self,
        parameters: impl DoubleEndedIterator<Item = (&'a str, Range<usize>)> + Clone,
    ) -> Result {
        let Groups { list, spans } = &mut self.groups;
        let end = parameters.clone().next_back().map(|(_, range)| range.end);
        if list.is_empty() || spans.last().map(|(range, _)| range.end) == end {
            return Ok(());
        }
        for group in list.iter() {
            ensure!(
                parameters.clone().any(|(name, _)| group.matches(name)),
                NotFound,
                "the optimizer's group {:?} matches no parameter of the model",
                group.pattern
            );
        }
        spans.clear();
        for (name, range) in parameters {
            let group =
                list.iter().rposition(|group| group.matches(name)).map_or(0, |index| index + 1);
            match spans.last_mut() {
                Some((last, own)) if *own == group => last.end = range.end,
                _ => spans.push((range, group)),
            }
        }
        Ok(())
    }
}
