//! Scores a batch many times, each time with other positions of one input removed. Small batches are
//! repeated, so that one pass serves several of these probes.

use super::parts::Parts;
use super::target::Choice;
use super::{Explaining, Request};
use crate::base::{Dtype, Result, ensure, zeroed};
use crate::graph::{Batch, Method};
use crate::memory::{Tensor, View};
use crate::ops::elementwise::{Binary, BinaryOp, Cast, Fill, Where};

/// A pass takes copies of the batch until it has about this many tokens, or elements of other inputs.
const TOKENS_IN_A_PASS: usize = 256;
const ELEMENTS_IN_A_PASS: usize = 1 << 16;

/// What a batch gives with nothing removed, and then with each probe's positions removed.
pub struct Probed {
    pub choices: Vec<Choice>,
    /// Of the batch as it is: what is explained, such as the classes' scores.
    pub output: Tensor,
    /// A row for the batch as it is and then for each probe, with an entry for each sample.
    pub scores: Vec<f64>,
}

impl Explaining<'_> {
    /// Whether anything can be removed from the input at that position. A mask has no such parts.
    pub(super) fn has_parts(&self, input: usize) -> bool {
        let node = self.graph.inputs()[input];
        self.graph.holds_floats(node) || !self.graph.lookups_of(node).is_empty()
    }

    pub(super) fn parts_of(
        &self,
        input: usize,
        request: &Request,
        overlaps: bool,
    ) -> Result<Parts> {
        let node = self.graph.inputs()[input];
        Parts::new(self.graph, (node, self.inputs[input].shape()), request, overlaps)
    }

    /// `mark` gets the number of a probe and zeros for the positions of all samples, and sets those to
    /// remove to 1. They become the baseline's. Without one, floats and the embeddings of tokens become 0.
    pub(super) fn probe(
        &mut self,
        request: &Request,
        (input, parts): (usize, &Parts),
        count: usize,
        mark: &mut dyn FnMut(usize, &mut [u8]),
    ) -> Result<Probed> {
        let (device, graph, rows) = (self.device, self.graph, self.rows);
        let (node, original) = (graph.inputs()[input], &self.inputs[input]);
        let baseline = self.baseline(request, input)?;
        let fades = baseline.is_none() && !graph.holds_floats(node);
        ensure!(
            !fades || self.has_parts(input),
            Unsupported,
            "{} holds integers that do not feed an embedding, so removing them needs baselines",
            graph.label(node)
        );
        let is_tokens = !graph.holds_floats(node) && !graph.holds_bytes(node);
        let budget = if is_tokens { TOKENS_IN_A_PASS } else { ELEMENTS_IN_A_PASS };
        let most = if graph.is_batched() { (budget / original.count().max(1)).max(1) } else { 1 };
        // As few as leave the number of passes the same.
        let copies = (count + 1).div_ceil((count + 1).div_ceil(most));
        let repeated = |tensor: &View, dtype: Dtype| {
            let shape = *tensor.shape();
            let all = device
                .tensor(dtype, if copies > 1 { shape.with(0, copies * rows) } else { shape })?;
            for copy in 0..copies {
                let dst =
                    if copies > 1 { all.slice(copy * rows..(copy + 1) * rows) } else { all.view() };
                device.run(Cast { src: *tensor, dst })?;
            }
            Ok(all)
        };

        let mut inputs =
            self.inputs.iter().map(|own| repeated(own, own.dtype())).collect::<Result<Vec<_>>>()?;
        let mask =
            device.tensor(Dtype::Bool, parts.mask_shape.with(0, copies * original.shape()[0]))?;
        let plain = Request {
            method: Method::Occlusion,
            overrides: Vec::new(),
            conditions: Vec::new(),
            sites: Some(vec![node]),
            ..request.clone()
        };
        let (mut task, mut ports, mut ends) = (self.task(&plain)?, Vec::new(), None);
        if fades {
            task.policy.perturbed = graph.lookups_of(node);
            ports.resize(
                task.policy.perturbed.len(),
                mask.map(|mask| mask.stretched(inputs[input].shape())),
            );
        } else {
            let dtype =
                if graph.holds_floats(node) { graph.dtype().computed() } else { original.dtype() };
            inputs[input] = repeated(original, dtype)?;
            let removed =
                baseline.map_or_else(|| device.tensor(dtype, []), |own| repeated(own, dtype))?;
            ends = Some([removed, repeated(original, dtype)?]);
        }
        for port in plain.target.ports(device, rows)? {
            ports.push(repeated(&port, port.dtype())?);
        }
        let batch = Batch { inputs: &inputs, targets: &ports };
        let exchange = self.prepare(&task, batch)?;
        let shape = self.explained_shape();
        let (output, sums) = (self.floats(shape)?, self.floats([copies * rows])?);

        let (mut marks, mut scores) =
            (zeroed::<u8>(mask.count())?, zeroed((count + 1).saturating_mul(rows))?);
        let (mut decided, per_copy) = (None, mask.count() / copies);
        for first in (0..=count).step_by(copies) {
            marks.fill(0);
            for probe in first.max(1)..(first + copies).min(count + 1) {
                mark(probe - 1, &mut marks[(probe - first) * per_copy..][..per_copy]);
            }
            device.write(&mask, &marks)?;
            if let Some([removed, kept]) = &ends {
                let (condition, out) = (mask.view(), inputs[input].view());
                device.run(Where { condition, a: removed.view(), b: kept.view(), out })?;
            }
            self.forward(batch, std::slice::from_ref(&output))?;
            let (_, _, seed) = match &mut decided {
                Some(decided) => decided,
                undecided => {
                    let whole = self.copy_as_floats(&output.slice(0..rows))?;
                    if !plain.target.has_seed() {
                        device.run(Cast { src: whole.view(), dst: exchange.output.view() })?;
                    }
                    let (choices, seeds) = self.seeds(&task, &exchange)?;
                    undecided.insert((choices, whole, repeated(&seeds[0], output.dtype())?))
                }
            };
            let out = output.view();
            device.run(Binary { op: BinaryOp::Mul, a: out, b: seed.view(), out })?;
            device.run(Fill::zeros(sums.view()))?;
            self.add_up(&output, &sums)?;
            scores[first * rows..]
                .iter_mut()
                .zip(self.read(&sums)?)
                .for_each(|(slot, sum)| *slot = sum);
        }
        let (choices, output, _) = decided.expect("there is a first pass");
        Ok(Probed { choices, output, scores })
    }
}
