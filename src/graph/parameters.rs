//! A graph's parameters: their order in the flat vector, and which of them are trained.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Graph, NodeId};
use crate::base::{Context, Dims, Result, ensure, error};
use crate::ops::quantized::Format;

/// A named part of the flat vector.
#[derive(Clone)]
pub struct Parameter {
    pub name: String,
    /// A second name, for an imported weight whose exporter made up the first. It ends in ".weight".
    pub alias: Option<String>,
    pub node: NodeId,
    pub shape: Dims,
    pub range: Range<usize>,
    pub frozen: bool,
    /// It is then always frozen.
    pub is_statistic: bool,
    /// So is a quantized one.
    pub quantized: Option<Format>,
    /// For the weight of a dense layer.
    pub adapter: Option<Adapter>,
    /// Whether it is one of the two matrices of an adapter.
    pub is_factor: bool,
}

/// Checkpoints store it.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct AdapterSettings {
    /// The scale is this over the rank.
    pub alpha: f64,
    /// The rate of dropout on the adapter's input.
    pub dropout: f64,
}

#[derive(Clone, Copy)]
pub struct Adapter {
    /// The indices of the parameters A, of (rank, inputs), and B, of (outputs, rank).
    pub factors: [usize; 2],
    pub rank: usize,
    /// Whether the weight is stored as (inputs, outputs).
    pub is_transposed: bool,
    pub settings: AdapterSettings,
}

impl Adapter {
    pub fn scale(&self) -> f64 {
        self.settings.alpha / self.rank as f64
    }
}

impl Graph {
    pub(super) fn add_parameter(
        &mut self,
        node: NodeId,
        name: &str,
        shape: Dims,
        is_statistic: bool,
    ) -> Result {
        // A checkpoint keeps its other entries under such names.
        let is_free = (1..=255).contains(&name.len())
            && !name.contains(['/', '\0'])
            && name != "__metadata__";
        ensure!(is_free, Argument, "the name is {name:?}, expected 1 to 255 bytes without a slash");
        ensure!(
            !self.names.parameters.contains_key(name),
            Argument,
            "a parameter is already named {name:?}"
        );
        let start = self.parameter_count();
        Dims::from([start + shape.count()])
            .bytes(self.dtype.computed().size())
            .within("the parameters")?;
        self.names.parameters.insert(name.to_owned(), self.parameters.len());
        self.parameters.push(Parameter {
            name: name.to_owned(),
            alias: None,
            node,
            shape,
            range: start..start + shape.count(),
            frozen: is_statistic,
            is_statistic,
            quantized: None,
            adapter: None,
            is_factor: false,
        });
        Ok(())
    }

    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// The length of the flat vector.
    pub fn parameter_count(&self) -> usize {
        self.parameters.last().map_or(0, |parameter| parameter.range.end)
    }

    pub fn parameter_index(&self, name: &str) -> Result<usize> {
        let index = self.names.parameters.get(name).copied();
        index.ok_or_else(|| error!(NotFound, "the model has no parameter {name:?}"))
    }

    pub fn parameter(&self, name: &str) -> Result<&Parameter> {
        self.parameter_index(name).map(|index| &self.parameters[index])
    }

    /// The parameter that a node is, if it is one.
    pub(super) fn parameter_at(&self, node: NodeId) -> Option<&Parameter> {
        let index = self.parameters.binary_search_by_key(&node, |parameter| parameter.node);
        index.ok().map(|index| &self.parameters[index])
    }

    /// The number of elements that a training pass may measure for the running statistics.
    pub fn statistic_count(&self) -> usize {
        let operands = self.nodes.iter().flat_map(|node| &node.inputs);
        let read = operands.filter_map(|&node| self.parameter_at(node));
        read.filter(|own| own.is_statistic).map(|own| own.range.len()).sum()
    }

    pub fn require_trainable(&self) -> Result {
        ensure!(!self.parameters.is_empty(), State, "the model has no parameters to train");
        ensure!(
            self.parameters.iter().any(|parameter| !parameter.frozen),
            State,
            "all of the model's parameters are frozen, so training would change nothing: unfreeze some with px_model_freeze"
        );
        Ok(())
    }

    /// Whether the node reads a parameter that [`Self::freeze`] would select.
    pub(super) fn is_named(&self, node: NodeId, name: Option<&str>) -> bool {
        let selects = |parameter: &Parameter| {
            let rest = name.map_or(Some(""), |name| parameter.name.strip_prefix(name));
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        self.nodes[node].inputs.iter().filter_map(|&input| self.parameter_at(input)).any(selects)
    }

    /// Selects a parameter by its name, a layer's by theirs up to a dot, or with `None` all. Returns
    /// the ranges of the flat vector that it selected.
    pub fn freeze(&mut self, name: Option<&str>, frozen: bool) -> Result<Vec<Range<usize>>> {
        let names = &self.names.parameters;
        let selected: Vec<_> = match name {
            None => (0..self.parameters.len()).collect(),
            Some(name) => {
                // A slash follows the dot in ASCII.
                let within = names.range(format!("{name}.")..format!("{name}/"));
                within.map(|(_, &index)| index).chain(names.get(name).copied()).collect()
            }
        };
        ensure!(
            !selected.is_empty() || name.is_none(),
            NotFound,
            "the model has no parameter or layer {:?}",
            name.unwrap_or_default()
        );
        let is_fixed = |&index: &usize| self.parameters[index].quantized.is_some();
        ensure!(
            frozen || selected.is_empty() || !selected.iter().all(is_fixed),
            State,
            "{:?} is quantized, and so cannot be trained",
            self.parameters[selected[0]].name
        );
        let freeze = |index: usize| {
            let parameter = &mut self.parameters[index];
            parameter.frozen = frozen || parameter.is_statistic || parameter.quantized.is_some();
            parameter.range.clone()
        };
        Ok(selected.into_iter().map(freeze).collect())
    }

    /// Freezes exactly this parameter, and none whose name continues it.
    pub fn freeze_exactly(&mut self, name: &str) -> Result {
        self.parameter_index(name).map(|index| self.parameters[index].frozen = true)
    }

    /// The longest runs of the flat vector that are trained.
    pub fn trained_ranges(&self) -> impl Iterator<Item = Range<usize>> + Clone {
        self.runs_of(|own| !own.frozen).map(range_of)
    }

    /// The longest runs that are running statistics.
    pub fn statistic_ranges(&self) -> impl Iterator<Item = Range<usize>> + Clone {
        self.runs_of(|own| own.is_statistic).map(range_of)
    }

    /// The runs that have a gradient and an optimizer's state. They are the trained ones, with the
    /// few running statistics among them, which would otherwise cut a ResNet into fifty pieces.
    pub fn gradient_ranges(&self) -> impl Iterator<Item = Range<usize>> + Clone {
        let runs = self.runs_of(|own| !own.frozen || own.is_statistic);
        runs.filter(|run| run.iter().any(|own| !own.frozen)).map(range_of)
    }

    fn runs_of(&self, test: fn(&Parameter) -> bool) -> impl Iterator<Item = &[Parameter]> + Clone {
        self.parameters.chunk_by(move |a, b| test(a) == test(b)).filter(move |run| test(&run[0]))
    }
}

fn range_of(run: &[Parameter]) -> Range<usize> {
    run[0].range.start..run[run.len() - 1].range.end
}
