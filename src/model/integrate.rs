//! Integrated gradients (Sundararajan et al. 2017) by the trapezoid rule. A site gets its gradient times
//! its own change, summed along the path, so any cut through the model sums to the score's change.

use super::Memory;
use super::explain::{Explaining, Explanation, Request, check_relevance, explanations};
use crate::base::{Result, ensure, zeroed};
use crate::graph::ops::Embedding;
use crate::graph::{Batch, Graph, NodeId, Policy};
use crate::memory::{Tensor, View};
use crate::ops::elementwise::Cast;
use crate::ops::expect::expect_shape;
use crate::ops::reduce::{Reduce, ReduceOp};
use crate::ops::relevance::Apportion;
use crate::ops::{Operand, WriteMode, bind};

const MAX_STEPS: usize = 1 << 20;

impl Explaining<'_> {
    pub(super) fn integrate(
        &mut self,
        graph: &Graph,
        mut policy: Policy,
        request: &Request,
        inputs: &[Tensor],
        relevance: &[Tensor],
    ) -> Result<Vec<Explanation>> {
        let (device, steps, dtype) = (self.device, request.steps, graph.dtype().computed());
        ensure!(
            (1..=MAX_STEPS).contains(&steps),
            Argument,
            "steps is {steps}, expected 1 to {MAX_STEPS}"
        );
        let path = Path::new(self, graph, inputs, request.baselines)?;
        let batch = Batch { inputs: &path.points, targets: &[] };

        // Tokens move along the path as their embeddings.
        let wanted = std::mem::take(&mut policy.sites);
        let parts: Vec<_> = wanted.iter().map(|&site| moving_nodes(graph, site)).collect();
        policy.sites = parts.concat();
        self.memory.runner.prepare_explanation(graph, policy, batch)?;
        let shapes: Vec<_> = self.memory.runner.output_shapes().skip(1).collect();
        let all_shapes = graph.shapes_for(self.device, inputs, &wanted)?;
        check_relevance(
            device,
            relevance,
            &wanted.iter().map(|&site| all_shapes[site]).collect::<Vec<_>>(),
        )?;
        let exchange = self.exchange()?;
        let room =
            || shapes.iter().map(|&shape| device.tensor(dtype, shape)).collect::<Result<Vec<_>>>();
        let ([mut values, mut gradients], [mut last_values, mut last_gradients], sums) =
            ([room()?, room()?], [room()?, room()?], room()?);
        let output = match self.target.is_class() {
            true => exchange.output.clone(),
            false => device
                .tensor(dtype, self.memory.runner.output_shapes().next().expect("there is one"))?,
        };

        // From the input back to the baseline, because the input decides the classes.
        let (mut choices, mut seeds, mut scores) = (Vec::new(), Vec::new(), Vec::new());
        let spare = device.tensor(dtype, *output.shape())?;
        for step in 0..=steps {
            path.visit(self, step as f64 / steps as f64)?;
            let outputs =
                [std::slice::from_ref(if step == 0 { &output } else { &spare }), &values].concat();
            let Memory { storage, runner, .. } = &mut *self.memory;
            runner.forward(storage, batch, WriteMode::Overwrite, &outputs)?;
            if step == 0 {
                (choices, seeds) = self.seeds(&exchange)?;
            }
            let results = [&gradients, std::slice::from_ref(&exchange.scores)].concat();
            let Memory { storage, runner, .. } = &mut *self.memory;
            runner.backward(storage, WriteMode::Overwrite, &seeds, &results)?;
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
        scores
            .iter_mut()
            .zip(self.read(&exchange.scores)?)
            .for_each(|(score, base)| *score -= base);

        let (mut sums, mut totals) = (sums.iter(), zeroed::<f64>(scores.len())?);
        for (out, part) in relevance.iter().zip(&parts) {
            let total = device.tensor(dtype, *out.shape())?;
            sums.by_ref().take(part.len()).try_for_each(|sum| self.add_up(sum, &total))?;
            let of_samples = device.tensor(dtype, [scores.len()])?;
            self.add_up(&total, &of_samples)?;
            device.run(Cast { src: of_samples.view(), dst: exchange.totals.view() })?;
            totals.iter_mut().zip(self.read(&exchange.totals)?).for_each(|(all, own)| *all += own);
            device.run(Cast { src: total.view(), dst: out.view() })?;
        }
        explanations(choices, scores, totals)
    }

    /// Adds `x` to `out`, summed over the axes that `out` lacks at the end.
    fn add_up(&self, x: &View, out: &View) -> Result {
        let rows = out.count();
        self.device.run(Reduce {
            op: ReduceOp::Sum,
            x: x.reshaped([rows, x.count() / rows.max(1)].into()),
            axis: Some(1),
            mode: WriteMode::Accumulate,
            out: out.reshaped([rows].into()),
        })
    }
}

fn moving_nodes(graph: &Graph, site: NodeId) -> Vec<NodeId> {
    if graph.holds_floats(site) {
        return vec![site];
    }
    let embeds = |&id: &NodeId| {
        graph.nodes()[id].operator_as::<Embedding>().is_some_and(|own| own.tokens == site)
    };
    (0..graph.nodes().len()).filter(embeds).collect()
}

/// The straight line from the inputs to their baselines.
struct Path {
    /// What the model is given.
    points: Vec<Tensor>,
    /// For each input of floats: its point, and the line's two ends.
    lines: Vec<[Tensor; 3]>,
}

impl Path {
    fn new(
        explaining: &Explaining,
        graph: &Graph,
        inputs: &[Tensor],
        baselines: &[Tensor],
    ) -> Result<Self> {
        let (device, dtype) = (explaining.device, graph.dtype().computed());
        let mut path = Self { points: inputs.to_vec(), lines: Vec::new() };
        for (index, input) in inputs.iter().enumerate() {
            if !graph.holds_floats(graph.inputs()[index]) {
                continue;
            }
            let copy = |source: Option<&Tensor>| {
                let copy = device.tensor(dtype, *input.shape())?;
                source.map_or(Ok(()), |source| {
                    device.run(Cast { src: source.view(), dst: copy.view() })
                })?;
                Ok(copy)
            };
            let baseline = baselines.get(index);
            expect_shape("a baseline", baseline.map(|baseline| &**baseline), input.shape())?;
            bind(
                &[Operand::input("a baseline", baseline.map(|baseline| &**baseline))],
                device.id(),
            )?;
            path.points[index] = copy(None)?;
            path.lines.push([path.points[index].clone(), copy(Some(input))?, copy(baseline)?]);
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
        explaining.memory.runner.set_fading(share)
    }
}
