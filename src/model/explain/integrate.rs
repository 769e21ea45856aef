//! Integrated gradients (Sundararajan et al. 2017) by the trapezoid rule. A site gets its gradient times
//! its own change, summed along the path, so any cut through the model sums to the score's change.

use super::request::{Request, check_steps};
use super::{Explaining, Outcome, Task};
use crate::base::{Dtype, Result};
use crate::graph::{Batch, NodeId};
use crate::memory::Tensor;
use crate::ops::WriteMode;
use crate::ops::relevance::Apportion;

impl Explaining<'_> {
    pub(super) fn integrate(&mut self, mut task: Task, relevance: &[Tensor]) -> Result<Outcome> {
        let (device, graph) = (self.device, self.graph);
        let steps = check_steps("steps", task.request.steps)?;
        let path = Path::new(self, task.request)?;
        let ports = [&path.fadings[..], &task.request.target.ports(device, self.rows)?].concat();
        let batch = Batch { inputs: &path.points, targets: &ports };

        // Tokens move along the path as their embeddings.
        let wanted = std::mem::take(&mut task.policy.sites);
        let moving = |&site: &NodeId| {
            if graph.holds_floats(site) { vec![site] } else { graph.lookups_of(site) }
        };
        let parts: Vec<_> = wanted.iter().map(moving).collect();
        (task.policy.sites, task.policy.perturbed) = (parts.concat(), path.lookups.clone());
        let exchange = self.prepare(&task, batch)?;
        self.check_relevance(relevance, &self.shapes_of(&wanted)?)?;
        let shapes: Vec<_> = self.memory.runner.output_shapes().skip(1).collect();
        let room = || shapes.iter().map(|&shape| self.floats(shape)).collect::<Result<Vec<_>>>();
        let ([mut values, mut gradients], [mut last_values, mut last_gradients], sums) =
            ([room()?, room()?], [room()?, room()?], room()?);
        let spare = self.floats(self.explained_shape())?;

        // From the input back to the baseline, because the input decides the classes.
        let (mut choices, mut seeds, mut scores) = (Vec::new(), Vec::new(), Vec::new());
        for step in 0..=steps {
            path.visit(self, step as f64 / steps as f64)?;
            let decides = step == 0 && !task.request.target.has_seed();
            let output = std::slice::from_ref(if decides { &exchange.output } else { &spare });
            self.forward(batch, &[output, &values].concat())?;
            if step == 0 {
                (choices, seeds) = self.seeds(&task, &exchange)?;
            }
            self.backward(&seeds, &[&gradients, std::slice::from_ref(&exchange.scores)].concat())?;
            if step == 0 {
                scores = self.read(&exchange.scores)?;
            }
            for (index, sum) in sums.iter().enumerate().filter(|_| step > 0) {
                for gradient in [&gradients[index], &last_gradients[index]] {
                    device.run(Apportion {
                        offset: Some(values[index].view()),
                        slopes: [0.5; 2],
                        mode: WriteMode::Accumulate,
                        ..Apportion::of(last_values[index].view(), sum.view())
                            .times(gradient.view())
                    })?;
                }
            }
            std::mem::swap(&mut values, &mut last_values);
            std::mem::swap(&mut gradients, &mut last_gradients);
        }
        let at_baseline = self.read(&exchange.scores)?;
        scores.iter_mut().zip(at_baseline).for_each(|(score, base)| *score -= base);

        let (mut sums, mut maps) = (sums.iter(), Vec::new());
        for (out, part) in relevance.iter().zip(&parts) {
            let map = self.floats(*out.shape())?;
            sums.by_ref().take(part.len()).try_for_each(|sum| self.add_up(sum, &map))?;
            maps.push(map);
        }
        Ok(Outcome { choices, scores, totals: self.deliver(&maps, relevance)? })
    }
}

/// The straight line from the inputs to their baselines.
struct Path {
    /// What the model is given.
    points: Vec<Tensor>,
    /// For each input of floats: its point, and the line's two ends.
    lines: Vec<[Tensor; 3]>,
    /// The nodes that turn the other inputs into floats. They fade to 0.
    lookups: Vec<NodeId>,
    /// One f64, and for each lookup a view that repeats it for all integers.
    share: Tensor,
    fadings: Vec<Tensor>,
}

impl Path {
    fn new(explaining: &Explaining, request: &Request) -> Result<Self> {
        let Explaining { device, graph, inputs, .. } = *explaining;
        let (points, share) = (inputs.to_vec(), device.tensor(Dtype::F64, [])?);
        let mut path =
            Self { points, lines: Vec::new(), lookups: Vec::new(), share, fadings: Vec::new() };
        for (index, (input, &node)) in inputs.iter().zip(graph.inputs()).enumerate() {
            if !graph.holds_floats(node) {
                path.lookups.extend(graph.lookups_of(node));
                let fading = path.share.map(|share| share.stretched(input.shape()));
                path.fadings.resize(path.lookups.len(), fading);
                continue;
            }
            let baseline = match explaining.baseline(request, index)? {
                Some(baseline) => explaining.copy_as_floats(baseline)?,
                None => explaining.floats(*input.shape())?,
            };
            path.points[index] = explaining.floats(*input.shape())?;
            path.lines.push([
                path.points[index].clone(),
                explaining.copy_as_floats(input)?,
                baseline,
            ]);
        }
        Ok(path)
    }

    /// Goes that share of the way to the baselines.
    fn visit(&self, explaining: &Explaining, share: f64) -> Result {
        for [point, input, baseline] in &self.lines {
            for (end, weight, mode) in [
                (input, 1.0 - share, WriteMode::Overwrite),
                (baseline, share, WriteMode::Accumulate),
            ] {
                let part = Apportion::of(end.view(), point.view());
                explaining.device.run(Apportion { slopes: [weight; 2], mode, ..part })?;
            }
        }
        explaining.device.write(&self.share, &[share])
    }
}
