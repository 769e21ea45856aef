//! Adds low-rank adapters to a model, and merges them into its weights.

use std::collections::BTreeSet;

use super::peft::Naming;
use super::peft::ends_with_parts;
use super::{Model, Needs, State};
use crate::base::{Result, check_free_memory, ensure, error};
use crate::graph::ops::Linear;
use crate::graph::{AdapterSettings, Graph, Parameter, Source, Weights};
use crate::memory::View;
use crate::ops::WriteMode;
use crate::ops::elementwise::Cast;
use crate::ops::matmul::Gemm;

/// The target that selects every dense layer but the model's head, as in peft.
const ALL_LINEAR: &str = "all-linear";

impl Model {
    pub fn add_lora(&self, targets: &[&str], rank: usize, settings: AdapterSettings) -> Result {
        ensure!(
            !targets.is_empty(),
            Argument,
            "no target is given, expected the names of dense layers"
        );
        self.change(|state| {
            let mut graph = state.graph_for_adapters()?;
            for index in state.select_layers(targets)? {
                graph.add_adapter(index, rank, settings)?;
            }
            graph.train_only_adapters(&state.adapter_layers())?;
            // Drawn now, so that a rank for which there is no memory leaves the model as it was.
            let (seed, device) = (state.seed, &*self.device);
            let fill = &|index: usize, out: &View| graph.initialize(device, seed, index, out);
            let memory = state.ready(&self.device, Needs::Parameters)?.1;
            memory.extend(device, &graph, Source { adopt: &|_| Ok(None), fill })?;
            state.replace_graph(graph);
            Ok(())
        })
    }

    /// All weights move to new memory, so that a failure changes nothing.
    pub fn merge_adapter(&self) -> Result {
        self.change(|state| {
            state.require_adapter()?;
            let merged = state.graph_for_adapters()?.without_adapters()?;
            let (graph, memory) = state.ready(&self.device, Needs::Parameters)?;
            let (device, old, mut new) =
                (&*self.device, &memory.storage.weights, Weights::default());
            let fill = &|index: usize, &dst: &View| {
                let index = graph.parameter_index(&merged.parameters()[index].name)?;
                let Some(adapter) = graph.parameters()[index].adapter else {
                    return device.run(Cast { src: old.values(index).view(), dst });
                };
                // Half types are rounded once, after the sum.
                let widened = |index: usize| {
                    let values = old.floats(device, graph, index)?;
                    let wide = device.tensor(graph.dtype().computed(), *values.shape())?;
                    device.run(Cast { src: values.view(), dst: wide.view() }).map(|()| wide)
                };
                let (sum, [a, b]) = (widened(index)?, adapter.factors);
                let (a, b) = (widened(a)?, widened(b)?);
                let matrix = if adapter.is_transposed { sum.transposed() } else { sum.view() };
                let product = Gemm::product(b.view(), a.view(), WriteMode::Accumulate, matrix);
                device.run(Gemm { alpha: adapter.scale(), ..product })?;
                device.run(Cast { src: sum.view(), dst })
            };
            new.extend(device, &merged, Source { adopt: &|_| Ok(None), fill })?;
            device.synchronize()?;
            memory.storage.weights = new;
            state.replace_graph(merged);
            state.base_values.clear();
            Ok(())
        })
    }
}

impl Graph {
    /// Freezes all parameters but the adapters and those of these names.
    pub(super) fn train_only_adapters(&mut self, others: &[String]) -> Result {
        let is_frozen = |own: &&Parameter| !own.is_factor && !others.contains(&own.name);
        let frozen: Vec<_> =
            self.parameters().iter().filter(is_frozen).map(|own| own.name.clone()).collect();
        self.freeze(None, false)?;
        frozen.iter().try_for_each(|name| self.freeze_exactly(name))
    }
}

impl State {
    /// The parameters of a head that the model's folder did not have. An adapter trains and stores them.
    pub(super) fn new_head(&self) -> &[String] {
        self.origin.as_ref().map_or(&[], |origin| &origin.replaced)
    }

    /// The parameters that belong to the adapter in full: a new head, and those that its file has set.
    pub(super) fn adapter_layers(&self) -> Vec<String> {
        self.new_head().iter().chain(self.base_values.keys()).cloned().collect()
    }

    pub(super) fn require_adapter(&self) -> Result {
        ensure!(self.graph.adapters().next().is_some(), State, "the model has no adapter");
        Ok(())
    }

    /// For the formats that have no place for one.
    pub(super) fn require_no_adapter(&self) -> Result {
        ensure!(
            self.graph.adapters().next().is_none(),
            State,
            "the model has an adapter: merge it with px_model_merge_adapter first, or save it alone with px_model_save_adapter"
        );
        Ok(())
    }

    /// A copy of the graph, to be changed and then given to [`Self::replace_graph`].
    pub(super) fn graph_for_adapters(&self) -> Result<Graph> {
        self.require_no_link()?;
        self.graph.require_input()?;
        check_free_memory(2 * self.graph.bytes()).map(|()| self.graph.clone())
    }

    /// The store must already hold the new graph's weights. The gradient of the old ones is dropped.
    pub(super) fn replace_graph(&mut self, graph: Graph) {
        let is_same_length = graph.parameter_count() == self.graph.parameter_count();
        self.graph = graph;
        let Some(memory) = &mut self.memory else { return };
        memory.forget_plans();
        if !is_same_length {
            (memory.storage.gradient, memory.earlier_gradient, memory.search) = (None, None, None);
        }
    }

    /// The weights of the dense layers that the targets name.
    fn select_layers(&self, targets: &[&str]) -> Result<BTreeSet<usize>> {
        let (graph, mut selected) = (&self.graph, BTreeSet::new());
        let (naming, mut weights) = (Naming::of(self)?, graph.dense_weights());
        let whole = self.adapter_layers();
        weights.retain(|&index| !whole.contains(&graph.parameters()[index].name));
        let last = graph.nodes()[graph.first_output()].operator_as::<Linear>();
        let head = last.and_then(|own| graph.matrix_at(own.weight)).map(|(index, _)| index);
        for target in targets {
            let matches = |index: &&usize| {
                let weight = &graph.parameters()[**index];
                ends_with_parts(weight.layer(), target)
                    || ends_with_parts(&naming.module(weight.layer()), target)
                    || *target == ALL_LINEAR && head != Some(**index)
            };
            let mut found = weights.iter().filter(matches).peekable();
            if found.peek().is_none() {
                let last_part =
                    |&index: &usize| graph.parameters()[index].layer().rsplit('.').next();
                let endings: BTreeSet<_> = weights.iter().filter_map(last_part).collect();
                let shown: Vec<_> = endings.into_iter().take(16).collect();
                return Err(error!(
                    NotFound,
                    "the target {target:?} matches no dense layer that can be adapted; their names end in {shown:?}"
                ));
            }
            selected.extend(found);
        }
        Ok(selected)
    }
}
