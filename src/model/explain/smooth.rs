//! SmoothGrad (Smilkov et al. 2017): the mean of the gradients at noisy copies of the inputs.

use super::request::check_steps;
use super::{Explaining, Outcome, Task};
use crate::base::philox::{Stream, stage};
use crate::base::{Dims, Result, ensure};
use crate::graph::Batch;
use crate::memory::Tensor;
use crate::ops::WriteMode;
use crate::ops::elementwise::{Axpy, Binary, BinaryOp};
use crate::ops::random::{Distribution, Random};
use crate::ops::reduce::{Reduce, ReduceOp};

/// A tensor that is drawn anew for each copy.
struct Noisy {
    /// An input of floats, or the port of a lookup, whose noise the plan scales and adds.
    point: Tensor,
    /// Of an input: its own values, and the range of each sample's.
    original: Option<[Tensor; 2]>,
}

impl Explaining<'_> {
    pub(super) fn smooth(&mut self, mut task: Task, relevance: &[Tensor]) -> Result<Outcome> {
        let (device, graph, request) = (self.device, self.graph, task.request);
        let (copies, deviation) = (check_steps("steps", request.steps)?, request.noise);
        ensure!(
            deviation >= 0.0 && deviation.is_finite(),
            Argument,
            "noise is {deviation}, expected a finite value of at least 0"
        );
        let (mut points, mut ports, mut noisy) = (self.inputs.to_vec(), Vec::new(), Vec::new());
        for (point, &node) in points.iter_mut().zip(graph.inputs()) {
            if graph.holds_floats(node) {
                let values = self.copy_as_floats(point)?;
                *point = self.copy_as_floats(point)?;
                let range = self.range_of(&values)?;
                noisy.push(Noisy { point: point.clone(), original: Some([values, range]) });
                continue;
            }
            let lookups = graph.lookups_of(node);
            for shape in self.shapes_of(&lookups)? {
                let point = self.floats(shape)?;
                ports.push(point.clone());
                noisy.push(Noisy { point, original: None });
            }
            task.policy.perturbed.extend(lookups);
        }
        ports.extend(request.target.ports(device, self.rows)?);
        let batch = Batch { inputs: &points, targets: &ports };
        let exchange = self.prepare(&task, batch)?;
        let shapes: Vec<_> =
            self.memory.runner.result_shapes().take(task.policy.sites.len()).collect();
        self.check_relevance(relevance, &shapes)?;
        let room = || shapes.iter().map(|&shape| self.floats(shape)).collect::<Result<Vec<_>>>();
        let (gradients, means) = (room()?, room()?);

        // The inputs themselves decide the classes and the score.
        let (choices, seeds) = self.choose(&task, batch, &exchange)?;
        self.backward(&seeds, &[&gradients, std::slice::from_ref(&exchange.scores)].concat())?;
        let scores = self.read(&exchange.scores)?;
        for copy in 0..copies {
            let (stream, mut first) =
                (Stream::new(request.seed, stage::SMOOTH_GRAD, copy as u64), 0);
            for Noisy { point, original } in &noisy {
                let (distribution, out) =
                    (Distribution::Normal { mean: 0.0, deviation }, point.view());
                device.run(Random { distribution, stream, first, out })?;
                first += out.count() as u64;
                if let Some([values, range]) = original {
                    device.run(Binary { op: BinaryOp::Mul, a: out, b: range.view(), out })?;
                    device.run(Binary { op: BinaryOp::Add, a: out, b: values.view(), out })?;
                }
            }
            self.forward(batch, &[])?;
            self.backward(&seeds, &gradients)?;
            for (gradient, mean) in gradients.iter().zip(&means) {
                let alpha = 1.0 / copies as f64;
                device.run(Axpy { alpha, factor: None, x: gradient.view(), y: mean.view() })?;
            }
        }
        Ok(Outcome { choices, scores, totals: self.deliver(&means, relevance)? })
    }

    /// Each sample's largest value less its smallest, in a shape that broadcasts to the values.
    fn range_of(&self, values: &Tensor) -> Result<Tensor> {
        let shape = values.shape();
        let kept: Dims =
            (0..shape.len()).map(|axis| if axis == 0 { shape[0] } else { 1 }).collect();
        let (rows, [least, most]) = (kept.count(), [self.floats(kept)?, self.floats(kept)?]);
        if values.count() == 0 {
            return Ok(most);
        }
        for (op, out) in [(ReduceOp::Min, &least), (ReduceOp::Max, &most)] {
            let (x, out) = (
                values.reshaped([rows, values.count() / rows].into()),
                out.reshaped([rows].into()),
            );
            self.device.run(Reduce { op, x, axis: Some(1), mode: WriteMode::Overwrite, out })?;
        }
        let out = most.view();
        self.device.run(Binary { op: BinaryOp::Sub, a: out, b: least.view(), out }).map(|()| most)
    }
}
