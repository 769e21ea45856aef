//! What dense layers and embeddings become when their weight is quantized. Any other reader of such
//! a weight gets its values from the parameter's own node.

use super::layer_rules::Layer;
use super::prelude::*;
use super::rows::{bias_gradient, rows};
use crate::base::reserve;
use crate::ops::quantized::{
    Dequantize, Format, Quantized, QuantizedLinear, QuantizedLinearBackward,
};
use crate::ops::relevance::LinearMap;

#[derive(Clone, Copy)]
pub(super) struct QuantizedWeight {
    /// Among the parameters.
    pub index: usize,
    format: Format,
    shape: [usize; 2],
    pub blocks: ValueId,
}

impl QuantizedWeight {
    /// If the node is a quantized parameter.
    pub fn of(lowering: &mut Lowering, node: NodeId) -> Option<Self> {
        let parameter = lowering.graph.parameter_at(node)?;
        let (format, shape) = parameter.quantized_matrix()?;
        let index = lowering.graph.parameter_index(&parameter.name).ok()?;
        let layout = Layout::packed([format.bytes(shape).ok()?].into());
        let blocks = lowering.program.placed(Dtype::U8, layout, Place::Weight(index));
        Some(Self { index, format, shape, blocks })
    }

    pub fn bound(&self, blocks: View) -> Quantized {
        Quantized { format: self.format, shape: self.shape, blocks }
    }

    /// All of its values. They are only computed if something reads them.
    pub fn dequantized(self, program: &mut Program, dtype: Dtype) -> ValueId {
        let (blocks, out) = (self.blocks, program.value(dtype, self.shape));
        program.push(instruction!(reads(blocks), writes(out), |ops| {
            ops.push(Dequantize { weight: self.bound(blocks), indices: None, out })
        }));
        out
    }

    /// A table of just the tokens' rows, and the tokens that name those.
    pub fn rows_for(self, lowering: &mut Lowering, tokens: ValueId) -> Result<(ValueId, ValueId)> {
        let (program, blocks) = (&mut lowering.program, self.blocks);
        // A single row costs as much as its whole panel.
        if self.shape[0] <= program.shape(tokens).count() {
            return Ok((tokens, self.dequantized(program, lowering.dtype)));
        }
        let (shape, mut numbers) = (program.shape(tokens), Vec::new());
        let tokens = program.converted(tokens, program[tokens].dtype, Layout::packed(shape));
        let out = program.value(lowering.dtype, [shape.count(), self.shape[1]]);
        program.push(instruction!(reads(blocks, tokens), writes(out), |ops| {
            let indices = Some(tokens.reshaped([shape.count()].into()));
            ops.push(Dequantize { weight: self.bound(blocks), indices, out })
        }));
        reserve(&mut numbers, shape.count())?;
        numbers.extend(0..shape.count() as i64);
        Ok((program.table(Dtype::I64, shape, &numbers)?, out))
    }
}

#[derive(Clone, Copy)]
pub(super) struct QuantizedDense {
    pub x: ValueId,
    pub weight: QuantizedWeight,
    pub bias: Option<ValueId>,
    /// Relevance is only conserved if the output is the exact product.
    pub is_exact: bool,
    pub y: ValueId,
}

impl Computation for QuantizedDense {
    fn forward(&self) -> Instruction {
        let Self { x, weight, bias, is_exact, y } = *self;
        let (blocks, index) = (weight.blocks, weight.index);
        let product = instruction!(reads(x, blocks, bias), writes(y), |ops| {
            let weight = weight.bound(blocks);
            let forms = ops.packed_forms(Some(index));
            ops.push(QuantizedLinear { x: rows(x), weight, forms, bias, is_exact, out: rows(y) })
        });
        product.with_pitch(Pitch::Aligned)
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        let (weight, blocks) = (self.weight, self.weight.blocks);
        self.bias.iter().for_each(|&bias| bias_gradient(walk, bias, dy));
        walk.derive(self.x, |dx| {
            let product = instruction!(reads(dy, blocks), writes(dx), |ops| {
                let (weight, math, mode) = (weight.bound(blocks), ops.math, ops.mode);
                ops.push(QuantizedLinearBackward { dy: rows(dy), weight, math, mode, dx: rows(dx) })
            });
            product.with_pitch(Pitch::Aligned)
        });
    }

    /// Only a rule that changes the weights reads their values.
    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        let (Self { x, bias, y, .. }, program) = (*self, &mut *explainer.walk.program);
        let weight = self.weight.dequantized(program, program[x].dtype);
        let layer = Layer { map: LinearMap::Dense, x, weight, bias, y, has_extra_axis: false };
        explainer.by_rule(self, layer, flow)
    }

    fn sign(&self) -> Sign {
        Sign::Any
    }
}
