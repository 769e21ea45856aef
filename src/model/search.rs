//! An iteration of L-BFGS on a model.

use smallvec::SmallVec;

use super::ranks::{Pooling, Share, Topic, agree};
use super::{Memory, Model, Needs, State};
use crate::base::{Result, ensure};
use crate::device::Device;
use crate::graph::{Batch, Gradient, Loss, Phase, Weights};
use crate::memory::{Packing, Tensor, View, parts_in};
use crate::ops::WriteMode;
use crate::ops::elementwise::{Cast, Fill};
use crate::optim::{self, Point, Problem};

pub(super) struct LbfgsStep {
    pub from: Point,
    /// `None` if no better point was found.
    pub to: Option<Point>,
    pub evaluations: u64,
}

/// The solver takes one vector of the parameters that it holds, and one of their gradient. As a rule
/// the model's own serve. If some are frozen, or lie in other blocks, it works on copies.
struct Vectors<'a> {
    device: &'a Device,
    weights: &'a Weights,
    own_gradient: &'a Gradient,
    held: &'a Packing,
    point: View,
    gradient: View,
}

#[derive(Clone, Copy, PartialEq)]
enum Toward {
    Solver,
    Model,
}

impl Vectors<'_> {
    fn copy(&self, model: View, solver: View, toward: Toward) -> Result {
        let (src, dst) = if toward == Toward::Solver { (model, solver) } else { (solver, model) };
        if src.address() == dst.address() { Ok(()) } else { self.device.run(Cast { src, dst }) }
    }

    fn copy_point(&self, toward: Toward) -> Result {
        let mut parts = self.held.ranges().flat_map(|range| parts_in(self.weights.blocks(), range));
        parts.try_for_each(|(range, own)| {
            self.copy(own, self.point.slice(self.held.locate(range)), toward)
        })
    }

    fn copy_gradient(&self, toward: Toward) -> Result {
        let Gradient { tensor, packing, .. } = self.own_gradient;
        packing.shared_with(self.held).try_for_each(|(own, held)| {
            self.copy(tensor.slice(own), self.gradient.slice(held), toward)
        })
    }
}

impl Memory {
    /// The point and the gradient of [`Vectors`].
    fn search_vectors(&mut self, device: &Device, held: &Packing) -> Result<[View; 2]> {
        let (gradient, len) = (self.gradient().tensor.view(), held.len());
        if let [only] = self.storage.weights.blocks()
            && [only.view.count(), gradient.count()] == [len; 2]
        {
            return Ok([only.view, gradient]);
        }
        let copies = match &mut self.search {
            Some(copies) if copies[0].count() == len => copies,
            other => other.insert([
                device.tensor(gradient.dtype(), [len])?,
                device.tensor(gradient.dtype(), [len])?,
            ]),
        };
        device.run(Fill::zeros(copies[1].view())).map(|()| copies.each_ref().map(Tensor::view))
    }
}

impl Model {
    /// `known` spares the evaluation of the starting point.
    pub(super) fn lbfgs_step(
        &self,
        state: &mut State,
        optimizer: &mut optim::State,
        (loss, batch): (Loss, Batch),
        checked: Result,
        known: Option<Point>,
    ) -> Result<LbfgsStep> {
        ensure!(
            !state.graph.precision().scales_loss(),
            Unsupported,
            "L-BFGS cannot skip a step after an overflow, so it does not support the precision f16"
        );
        let (link, pass) = (state.link.clone(), state.gradient_pass(loss, Phase::Search));
        let topic = Topic::new("search").with(&[loss as u64]).with_optimizer(optimizer);
        let checked = checked.and_then(|()| self.check_step(state, optimizer, pass, batch));
        let (device, held) = (&*self.device, &optimizer.held().clone());
        let vectors = checked.and_then(|()| {
            state.ready(&self.device, Needs::Gradient)?.1.search_vectors(device, held)
        });
        let [point, gradient] = *vectors.as_ref().unwrap_or(&[View::NOWHERE; 2]);
        agree(link.as_deref(), topic, vectors.map(drop))?;

        let has_rows = !self.sits_out(state, batch)?;
        let (graph, memory) = state.ready(&self.device, Needs::Gradient)?;
        let Memory { storage, runner, awaits_backward, .. } = memory;
        *awaits_backward = false;
        let (weights, own_gradient) =
            (&storage.weights, storage.gradient.as_ref().expect("it was made"));
        let vectors = Vectors { device, weights, own_gradient, held, point, gradient };
        vectors.copy_point(Toward::Solver)?;
        own_gradient.clear_frozen(device, graph)?;
        let pooling = link.as_deref().map(|link| Pooling {
            model: self,
            link,
            graph,
            gradient: own_gradient,
        });
        let trained = Packing::in_place(graph.trained_ranges().map(|range| held.locate(range)));
        let frozen: SmallVec<[_; 8]> = trained.gaps_in(0..held.len()).collect();
        let mut problem = Problem {
            point,
            gradient,
            frozen: &frozen,
            evaluate: &mut || {
                weights.note_training(graph);
                let outcome = vectors.copy_point(Toward::Model).and_then(|()| match has_rows {
                    true => runner.forward(storage, batch, WriteMode::Overwrite, &[]),
                    false => device.run(Fill::zeros(own_gradient.tensor.view())),
                });
                let loss = match &pooling {
                    None => outcome.and_then(|()| self.read(&runner.loss()))?,
                    Some(pooling) => {
                        let own = outcome.and_then(|()| runner.read_results());
                        pooling
                            .average(
                                topic,
                                own.map(|results| Share::of(results, has_rows)),
                                Vec::new(),
                            )?
                            .loss
                    }
                };
                vectors.copy_gradient(Toward::Solver).map(|()| loss)
            },
            evaluations: 0,
            max_evaluations: u64::MAX,
        };
        let from = known.map_or_else(|| optimizer.lbfgs_start(&mut problem), Ok)?;
        let to = optimizer.lbfgs_iterate(&mut problem, from);
        // The search may have moved on, or back, since its last trial.
        weights.note_training(graph);
        let restored =
            vectors.copy_point(Toward::Model).and_then(|()| vectors.copy_gradient(Toward::Model));
        let to = to.and_then(|to| restored.map(|()| to))?;
        if to.is_none() && storage.batch_statistics.count() > 0 {
            // The batch's statistics are those of a trial that was rejected.
            problem.evaluations += 1;
            (problem.evaluate)()?;
        }
        let evaluations = problem.evaluations;
        drop((frozen, trained));
        self.update_statistics(state, has_rows, None).map(|()| LbfgsStep { from, to, evaluations })
    }
}
