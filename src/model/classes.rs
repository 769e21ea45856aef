//! How well a classifier does on each class.

use super::passes::Slices;
use super::{Model, Needs};
use crate::base::{Dims, Dtype, Result, ensure, zeroed};
use crate::device::Device;
use crate::graph::ops::IGNORE_INDEX;
use crate::graph::{Batch, Pass};
use crate::memory::{Tensor, View};
use crate::ops::WriteMode;
use crate::ops::elementwise::Cast;
use crate::ops::reduce::{Reduce, ReduceOp};

pub struct Confusion {
    classes: usize,
    /// A row for each true class, with a column for each predicted one.
    pub counts: Vec<i64>,
}

impl Confusion {
    /// The precision, the recall and the F1 score of a class. As in scikit-learn, 0 over 0 is 0.
    pub fn scores(&self, class: usize) -> [f64; 3] {
        let row = &self.counts[class * self.classes..][..self.classes];
        let actual: i64 = row.iter().sum();
        let predicted: i64 = self.counts[class..].iter().step_by(self.classes).sum();
        [(1, predicted), (1, actual), (2, predicted + actual)]
            .map(|(factor, total)| (factor * row[class]) as f64 / total.max(1) as f64)
    }
}

impl Model {
    /// `classes` is the number that the caller expects.
    pub fn confusion(&self, data: Batch, classes: usize) -> Result<Confusion> {
        self.take(|state| {
            let (device, (graph, memory)) =
                (&*self.device, state.ready(&self.device, Needs::Parameters)?);
            let (rows, output, width) =
                (data.check(graph, device.id())?, graph.first_output(), graph.classes()?);
            ensure!(
                graph.holds_floats(output),
                Dtype,
                "the first output is not floating-point, expected logits"
            );
            ensure!(
                classes == width.max(2),
                Argument,
                "class_count is {classes}, but the model has {} classes",
                width.max(2)
            );
            let shape = graph.shapes_for(device, data.inputs, &[output])?[output];
            ensure!(
                shape.len() > 1,
                Shape,
                "the first output has shape {shape}, expected an axis of classes"
            );
            let axis =
                if graph.nodes()[output].result.channels_first { 1 } else { shape.len() - 1 };
            check_targets(&data.targets[0], &shape, axis)?;

            let mut confusion =
                Confusion { classes, counts: zeroed(classes.saturating_mul(classes))? };
            let inputs = Batch { inputs: data.inputs, targets: &[] };
            let together = memory.rows_at_once(graph, Pass::Predict, inputs, rows)?;
            for start in (0..rows).step_by(together) {
                let slices = graph
                    .is_batched()
                    .then(|| Slices::new(data, start..rows.min(start + together)));
                let part = slices.as_ref().map_or(data, Slices::batch);
                let inputs = Batch { inputs: part.inputs, targets: &[] };
                memory.runner.prepare(graph, Pass::Predict, inputs)?;
                let shape = memory.runner.output_shapes().next().expect("a model has an output");
                let logits = device.tensor(graph.dtype().computed(), shape)?;
                memory.runner.forward(
                    &memory.storage,
                    inputs,
                    WriteMode::Overwrite,
                    std::slice::from_ref(&logits),
                )?;
                let (predicted, targets) =
                    (predictions(device, &logits, axis)?, numbers(device, &part.targets[0])?);
                let per_row = (targets.len() / part.targets[0].shape()[0].max(1)).max(1);
                for (index, (target, predicted)) in targets.into_iter().zip(predicted).enumerate() {
                    if target == IGNORE_INDEX as f64 {
                        continue;
                    }
                    let row = start + index / per_row;
                    ensure!(
                        (0.0..classes as f64).contains(&target) && target.fract() == 0.0,
                        Data,
                        "the target of row {row} is {target}, out of range for {classes} classes"
                    );
                    ensure!(!predicted.is_nan(), Data, "the output for row {row} is NaN");
                    confusion.counts[target as usize * classes + predicted as usize] += 1;
                }
            }
            Ok(confusion)
        })
    }
}

fn check_targets(targets: &View, output: &Dims, axis: usize) -> Result {
    let (shape, expected) = (targets.shape(), output.without(axis));
    ensure!(
        *shape == expected || *shape == output.with(axis, 1),
        Shape,
        "targets has shape {shape}, expected {expected} for an output of shape {output}"
    );
    Ok(())
}

/// The class with the first largest logit, or NaN. A single logit stands for class 1 if it is positive.
fn predictions(device: &Device, logits: &Tensor, axis: usize) -> Result<Vec<f64>> {
    let reduce = |op: ReduceOp, dtype: Dtype| {
        let out = device.tensor(dtype, logits.shape().without(axis))?;
        let (x, mode) = (logits.view(), WriteMode::Overwrite);
        device.run(Reduce { op, x, axis: Some(axis), mode, out: out.view() })?;
        numbers(device, &out)
    };
    let (mut classes, largest) =
        (reduce(ReduceOp::ArgMax, Dtype::I64)?, reduce(ReduceOp::Max, logits.dtype())?);
    for (class, logit) in classes.iter_mut().zip(largest) {
        if logit.is_nan() {
            *class = logit;
        } else if logits.shape()[axis] == 1 {
            *class = f64::from(logit > 0.0);
        }
    }
    Ok(classes)
}

fn numbers(device: &Device, tensor: &View) -> Result<Vec<f64>> {
    let (wide, mut numbers) =
        (device.tensor(Dtype::F64, *tensor.shape())?, zeroed(tensor.count())?);
    device.run(Cast { src: *tensor, dst: wide.view() })?;
    device.read(&wide, &mut numbers).map(|()| numbers)
}
