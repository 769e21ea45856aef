//! The dense layer.

use std::ops::RangeInclusive;

use super::layer_rules::Layer;
use super::prelude::*;
use super::quantized::{QuantizedDense, QuantizedWeight};
use super::rows::{bias_gradient, rows};
use super::{Activated, Derived, Sum};
use crate::device::DeviceKind;
use crate::graph::Pass;
use crate::ops::conv::Conv;
use crate::ops::elementwise::{Cast, Derivative};
use crate::ops::matmul::{self, Epilogue, Gemm};
use crate::ops::relevance::LinearMap;
use crate::ops::window::Slide;

/// `x weight' + bias` over the last axis.
pub struct Linear {
    pub x: NodeId,
    pub weight: NodeId,
    pub bias: Option<NodeId>,
}

/// For the layers that work on the last axis.
pub(super) fn features(types: &Types, x: NodeId) -> Result<Type> {
    let x = types.layer_input("the input", x)?;
    ensure!(
        x.shape.len() >= 2,
        Shape,
        "the input has shape {}, expected [batch, ..., features]",
        x.shape
    );
    Ok(x)
}

impl Operator for Linear {
    fn name(&self) -> &'static str {
        "dense"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the input": self.x, "the weight": self.weight, "the bias": self.bias]
    }

    fn role(&self) -> Role {
        Role::Dense
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let x = features(types, self.x)?;
        let outputs = types.of(self.weight).shape.first().cloned().unwrap_or(0.into());
        types.expect("the weight", self.weight, [outputs.clone(), x.shape.width()])?;
        types.expect("the bias", self.bias, [outputs.clone()])?;
        Ok(Type::new(x.dtype, x.shape.with_last(outputs)))
    }

    fn map_axis(&self, types: &Types, operand: Operand, axis: usize) -> Axis {
        Axis::kept_if(operand.name == "the input" && axis + 1 < types.of(self.x).shape.len(), axis)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let x = lowering.packed_operand(self.x);
        let bias = self.bias.map(|bias| lowering.factor(bias));
        // The logits that decide a token are not rounded.
        let dtype =
            if lowering.decides_token() { lowering.dtype.computed() } else { lowering.dtype };
        let y = lowering.program.value(dtype, lowering.shape);
        let adapter = lowering.graph.adapter_at(self.weight);
        let is_exact = lowering.pass == Pass::Explain;
        if let Some(adapter) = adapter.filter(|_| is_exact) {
            let weight = lowering.factor(self.weight);
            let weight = lowering.merged(adapter, weight);
            return Ok(lowering.record(Dense { x, weight, packed: None, bias, y }));
        }
        let base = match QuantizedWeight::of(lowering, self.weight) {
            Some(weight) => lowering.record(QuantizedDense { x, weight, bias, is_exact, y }),
            None => {
                let weight = lowering.factor(self.weight);
                let packed = worth_packing(lowering, x, weight, y);
                lowering.record(Dense { x, weight, packed, bias, y })
            }
        };
        Ok(adapter.map_or(base, |adapter| lowering.adapted(adapter, x, base)))
    }

    fn stored(&self) -> Kind {
        Kind::Linear
    }
}

/// So few rows cannot hide the packing of a weight that lies as (inputs, outputs), as those from ONNX
/// do. A small model can afford to keep the packed copy.
fn worth_packing(lowering: &Lowering, x: ValueId, weight: ValueId, y: ValueId) -> SteadyWeight {
    const ROWS: RangeInclusive<usize> = 7..=256;
    const MOST_PARAMETERS: usize = 32 << 20;
    let (program, graph) = (&lowering.program, lowering.graph);
    let pays = graph.device_kind == DeviceKind::Cpu
        && graph.parameter_count() <= MOST_PARAMETERS
        && ROWS.contains(&program.shape(x).without_last(1).count())
        && !program[weight].layout.is_packed()
        && program[x].dtype == program[y].dtype;
    lowering.steady_weight(weight).filter(|_| pays)
}

/// The rows of a matrix as the pixels of an image, or as the filters of a convolution.
fn as_images(matrix: View, axis: usize) -> View {
    let Layout { shape, strides } = *matrix.layout();
    let (mut sizes, mut steps) = ([1, shape[1], 1, 1], [0, strides[1], 0, 0]);
    (sizes[axis], steps[axis]) = (shape[0], strides[0]);
    matrix.part(0, Layout { shape: sizes.into(), strides: steps.into() })
}

#[derive(Clone, Copy)]
pub(super) struct Dense {
    x: ValueId,
    weight: ValueId,
    /// If the product runs as a convolution of 1 x 1, which keeps its weight packed.
    packed: SteadyWeight,
    bias: Option<ValueId>,
    y: ValueId,
}

impl Dense {
    fn with_activation(&self, activation: UnaryOp, out: ValueId) -> Instruction {
        let Self { x, weight, packed, bias, y } = *self;
        let preactivation = Some(y).filter(|_| y != out);
        let product =
            instruction!(reads(x, weight, bias), writes(out), may_write(preactivation), |ops| {
                if let (forms @ Some(_), None) = (ops.packed_forms(packed), preactivation) {
                    let [x, out] = [x, out].map(|view| as_images(rows(view), 3));
                    let (weight, window, math) =
                        (as_images(weight, 0), [Slide::POINT; 2], ops.math);
                    let (groups, scale, residual) = (1, None, None);
                    return ops.push(Conv {
                        x,
                        weight,
                        forms,
                        window,
                        groups,
                        scale,
                        bias,
                        residual,
                        activation,
                        math,
                        out,
                    });
                }
                let scales = [None; 2];
                let linear =
                    matmul::Linear { x, weight, bias, scales, activation, out, preactivation };
                ops.push(Gemm { math: ops.math, ..linear.lower() })
            });
        product.with_pitch(Pitch::Aligned)
    }
}

impl Computation for Dense {
    fn forward(&self) -> Instruction {
        self.with_activation(UnaryOp::Identity, self.y).with_form(*self)
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        let Self { x, weight, .. } = *self;
        self.bias.iter().for_each(|&bias| bias_gradient(walk, bias, dy));
        walk.derive(weight, |dweight| {
            let product = instruction!(reads(dy, x), writes(dweight), |ops| {
                let product = Gemm::product(rows(dy).transposed(), rows(x), ops.mode, dweight);
                ops.push(Gemm { math: ops.math, ..product })
            });
            product.with_pitch(Pitch::Aligned).accumulating()
        });
        input_gradient(walk, x, dy, weight);
    }

    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        let Self { x, weight, bias, y, .. } = *self;
        let layer = Layer { map: LinearMap::Dense, x, weight, bias, y, has_extra_axis: false };
        explainer.by_rule(self, layer, flow)
    }

    fn sign(&self) -> Sign {
        Sign::Any
    }
}

/// Adds `dy weight` to the gradient of `x`.
pub(super) fn input_gradient(walk: &mut Walk, x: ValueId, dy: ValueId, weight: ValueId) {
    walk.derive(x, |dx| {
        let plain = InputGradient { dy, weight, dx };
        plain.instruction(None).with_form(plain)
    });
}

#[derive(Clone, Copy)]
struct InputGradient {
    dy: ValueId,
    weight: ValueId,
    dx: ValueId,
}

impl InputGradient {
    /// `next` is the backward pass of the activation that made the layer's input.
    fn instruction(&self, next: Option<Derived>) -> Instruction {
        let Self { dy, weight, .. } = *self;
        let (op, saved) = next.map(|next| (next.op, next.saved)).unzip();
        let dx = next.map_or(self.dx, |next| next.dx);
        let product = instruction!(reads(dy, weight, saved), writes(dx), |ops| {
            let epilogue = op.zip(saved).map_or(Epilogue::None, |(op, saved)| {
                Epilogue::Derive(Derivative {
                    op,
                    saved: rows(saved),
                    from_output: op.derives_from_output(),
                })
            });
            let product = Gemm::product(rows(dy), weight, ops.mode, rows(dx));
            ops.push(Gemm { epilogue, math: ops.math, ..product })
        });
        product.with_pitch(Pitch::Aligned)
    }
}

/// The product applies the activation while its rows are in cache, and keeps its own result if that is read.
pub(super) fn fuse_activation(pair: &Pair) -> Option<Instruction> {
    let (dense, activated) = (pair.producer.form::<Dense>()?, pair.reader.form::<Activated>()?);
    Some(dense.with_activation(activated.op, activated.y))
}

pub(super) fn fuse_derivative(pair: &Pair) -> Option<Instruction> {
    let (product, derived) =
        (pair.producer.form::<InputGradient>()?, pair.reader.form::<Derived>()?);
    (pair.is_only_reader && derived.has_rows && derived.dy == pair.value)
        .then(|| product.instruction(Some(derived)))
}

/// The product adds to the gradient that the input's other readers have brought, usually in place.
pub(super) fn fuse_sum(pair: &Pair) -> Option<Instruction> {
    let (InputGradient { dy, weight, .. }, sum) =
        (pair.producer.form()?, pair.reader.form::<Sum>()?);
    let (earlier, total) = (sum.other_than(pair.value), sum.y);
    let product = instruction!(reads(dy, weight, earlier), writes(total), |ops| {
        if earlier.address() != total.address() {
            ops.push(Cast { src: earlier, dst: total })?;
        }
        let product = Gemm::product(rows(dy), weight, WriteMode::Accumulate, rows(total));
        ops.push(Gemm { math: ops.math, ..product })
    });
    pair.is_only_reader.then_some(product.with_pitch(Pitch::Aligned).replacing(total, earlier))
}
