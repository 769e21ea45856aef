//! The cross entropy of a frozen dense head, a few rows at a time. With an adapter on a language model the
//! logits would be the largest value of a step, although only the gradient of the head's input is needed.

use super::Linear;
use super::loss_operands::{IGNORE_INDEX, Prediction, open_targets};
use super::loss_terms::{check_classes, indicator, sum_all, with_loss_scale};
use super::prelude::*;
use super::quantized::QuantizedWeight;
use super::rows::rows;
use crate::device::DeviceKind;
use crate::graph::program::slot;
use crate::graph::{Loss, Pass};
use crate::ops::loss::{Classified, CrossEntropy};
use crate::ops::matmul::Gemm;
use crate::ops::quantized::{QuantizedLinear, QuantizedLinearBackward};
use crate::ops::reduce::{Reduce, ReduceOp};

/// The logits of one chunk take at most this, unless that leaves too few rows for a fast product.
const CHUNK_BYTES: usize = 32 << 20;
const LEAST_ROWS: usize = 160;

#[derive(Clone, Copy)]
pub(super) struct ChunkedHead<'a> {
    head: &'a Linear,
    /// All the logits, which are never computed.
    logits: ValueId,
    chunk_rows: usize,
}

impl<'a> ChunkedHead<'a> {
    /// If the first output is such a head, and its logits are large. A GPU needs far more rows at once.
    pub fn of(lowering: &Lowering<'a>) -> Option<Self> {
        let (graph, node) = (lowering.graph, &lowering.graph.nodes[lowering.graph.first_output()]);
        let (head, logits) = (node.operator_as::<Linear>()?, lowering.value(graph.first_output()));
        let is_fixed =
            |node| graph.parameter_at(node).is_some_and(|own| own.frozen && own.adapter.is_none());
        let shape = lowering.program.shape(logits);
        let bytes = shape.count().saturating_mul(lowering.program[logits].dtype.size());
        let rows = shape.without_last(1).count();
        let chunks = bytes.div_ceil(CHUNK_BYTES).min(rows / LEAST_ROWS);
        let applies = chunks > 1
            && matches!(lowering.pass, Pass::Gradient { .. })
            && graph.device_kind == DeviceKind::Cpu
            && graph.dtype != Dtype::F64
            && !node.result.channels_first
            && head.bias.into_iter().chain([head.weight]).all(is_fixed);
        applies.then(|| Self { head, logits, chunk_rows: rows.div_ceil(chunks) })
    }

    /// Appends the loss, and returns the head's input with its gradient.
    pub fn append(self, lowering: &mut Lowering) -> Result<(ValueId, ValueId)> {
        let (Self { head, logits, chunk_rows }, shape) =
            (self, lowering.program.shape(self.logits));
        let (count, dtype) = (shape.without_last(1).count(), lowering.program[logits].dtype);
        let chunks = move || {
            (0..count).step_by(chunk_rows).map(move |start| start..count.min(start + chunk_rows))
        };
        let whole = Prediction { value: logits, images: None, class_axis: shape.len() - 1 };
        let targets = open_targets(lowering, Loss::CrossEntropy, 0, &whole)?;
        lowering.dtype = dtype;
        let (x, bias) =
            (lowering.packed_operand(head.x), head.bias.map(|bias| lowering.factor(bias)));
        let quantized = QuantizedWeight::of(lowering, head.weight);
        let weight = quantized.map_or_else(|| lowering.factor(head.weight), |own| own.blocks);

        // All targets are checked together, so that an error gives the number of a row in the batch.
        let program = &mut lowering.program;
        let targets = program.reshape(targets, [count].into());
        let blank = program.zeros(dtype, Layout::packed([shape.width()].into()));
        let blank = program.expand(blank, [count, shape.width()].into());
        check_classes(program, blank, targets, false);

        // The kernel takes the mean of a chunk, which counts with its share of the targets.
        let pair =
            [program.cast(targets, Dtype::I64), program.number(IGNORE_INDEX as f64, Dtype::I64)];
        let is_counted = indicator(program, CompareOp::Ne, pair, Dtype::F64);
        let counts = program.value(Dtype::F64, [chunks().len()]);
        program.push(instruction!(reads(is_counted), writes(counts), |ops| {
            chunks().enumerate().try_for_each(|(index, chunk)| {
                let (x, out) = (is_counted.slice(chunk), counts.at(index));
                ops.push(Reduce {
                    op: ReduceOp::Sum,
                    x,
                    axis: None,
                    mode: WriteMode::Overwrite,
                    out,
                })
            })
        }));
        let terms = sum_all(program, counts);
        let divisor = program.with_number(BinaryOp::Max, terms, 1.0);
        let shares = program.binary(BinaryOp::Div, counts, divisor);
        let scales = program.cast(shares, Dtype::F32);
        let scales = with_loss_scale(program, scales);

        let (dx, losses) = (program.like(x), program.like(counts));
        let scratch = program.value(dtype, [chunk_rows, shape.width()]);
        program.push(instruction!(
            reads(x, weight, bias, targets, scales),
            writes(dx, losses, scratch),
            |ops| {
                chunks().enumerate().try_for_each(|(index, chunk)| {
                    let (logits, math) = (scratch.slice(0..chunk.len()), ops.math);
                    let [x, dx] = [x, dx].map(|all| rows(all).slice(chunk.clone()));
                    let product =
                        |a, b, c| Gemm { math, ..Gemm::product(a, b, WriteMode::Overwrite, c) };
                    let blocks = quantized.map(|own| own.bound(weight));
                    match blocks {
                        Some(weight) => ops.push(QuantizedLinear {
                            x,
                            weight,
                            forms: ops.packed_forms(quantized.map(|own| own.index)),
                            bias,
                            is_exact: false,
                            out: logits,
                        }),
                        None => ops.push(Gemm { bias, ..product(x, weight.transposed(), logits) }),
                    }?;
                    ops.push(CrossEntropy {
                        rows: Classified {
                            logits,
                            targets: targets.slice(chunk),
                            ignore_index: IGNORE_INDEX,
                        },
                        loss: Some(losses.at(index)),
                        row_losses: None,
                        probabilities: None,
                        gradient: Some(logits),
                        gradient_scale: Some(scales.at(index)),
                        counted: None,
                        correct: None,
                    })?;
                    match blocks {
                        Some(weight) => {
                            let mode = WriteMode::Overwrite;
                            ops.push(QuantizedLinearBackward { dy: logits, weight, math, mode, dx })
                        }
                        None => ops.push(product(logits, weight, dx)),
                    }
                })
            }
        ));
        let weighted = program.binary(BinaryOp::Mul, losses, shares);
        let loss = sum_all(program, weighted);
        program.report(slot::TERMS, terms);
        program.report(slot::LOSS, loss);
        Ok((x, dx))
    }
}
