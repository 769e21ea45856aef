//! Writes the layers that take values of any rank.

use super::Layer;
use super::writer::{Value, float, int, text};
use crate::base::{Dtype, Result};
use crate::graph::Number;
use crate::graph::stored::{Fuzzy, Kind, PadMode, Rounding, Rule, Size};
use crate::ops::elementwise::{BinaryOp, CompareOp, UnaryOp};
use crate::ops::logic::{Connective, Formula, TNorm};
use crate::ops::reduce::ReduceOp;

/// A bound beyond any axis, which a cast from f64 does not overflow.
const FAR: f64 = (1u64 << 62) as f64;

impl Layer<'_> {
    pub(super) fn general_layer(&self, kind: Kind) -> Result<Value> {
        let (w, rank) = (self.writer, self.graph.nodes()[self.id].result.shape.len());
        Ok(match kind {
            Kind::Reshape { shape } => w.op("Reshape", [self.at(0), self.new_shape(&shape, 0)]),
            Kind::Expand { shape } => w.op("Expand", [self.at(0), self.new_shape(&shape, 1)]),
            Kind::Unsqueeze { axis } => w.listed("Unsqueeze", self.at(0), &[axis.into()]),
            Kind::Transpose { axes } => {
                w.transpose(self.at(0), axes.iter().map(|own| own.rem_euclid(rank as i32) as usize))
            }
            Kind::Slice { axis, start, end, step } => {
                w.slice(self.at(0), axis.into(), [start, end, step])
            }
            Kind::Crop { axis } => {
                let [start, end, step] = [1, 2, 3].map(|operand| self.entry(operand));
                w.op("Slice", [self.at(0), start, end, w.list(&[axis.into()]), step])
            }
            Kind::Select { axis, index } => w.select(self.at(0), axis.into(), index),
            Kind::Concat { axis } => w.concat(
                &(0..self.count()).map(|own| self.at(own)).collect::<Vec<_>>(),
                axis.into(),
            ),
            Kind::Pad { pads, mode, value } => {
                pads.iter().zip((0..rank).rev()).fold(self.at(0), |x, (pads, axis)| {
                    self.pad(x, axis, w.list(&pads.map(|own| own as i64)), mode, value.0)
                })
            }
            Kind::Extend { axis, mode, value } => self.pad(
                self.at(0),
                axis,
                w.concat(&[self.entry(1), self.entry(2)], 0),
                mode,
                value.0,
            ),
            Kind::Gather { axis } => w.with(
                "Gather",
                [self.at(0), self.raw(1).cast(w, Dtype::I64)],
                vec![int("axis", axis)],
            ),
            Kind::Cast { .. } | Kind::Dropout { .. } => self.at(0),
            Kind::Add => self.binary(BinaryOp::Add),
            Kind::Multiply => self.binary(BinaryOp::Mul),
            Kind::Binary { op } => self.binary(op),
            Kind::Compare { op } => self.compare(op),
            Kind::Where if self.dtype().size() == 1 => w.choose(
                self.raw(0),
                self.raw(1).cast(w, Dtype::I32),
                self.raw(2).cast(w, Dtype::I32),
            ),
            Kind::Where => w.choose(self.raw(0), self.at(1), self.at(2)),
            Kind::Matmul => w.op("MatMul", [self.at(0), self.at(1)]),
            Kind::Reduce { op, axes, keeps_axes } => self.reduce(op, &axes, keeps_axes),
            Kind::Unary { op } => self.unary(op, self.at(0)),
            Kind::LeakyRelu { slope } => {
                w.with("LeakyRelu", [self.at(0)], vec![float("alpha", slope)])
            }
            Kind::Elu { alpha } => w.with("Elu", [self.at(0)], vec![float("alpha", alpha)]),
            Kind::Clip { low, high } => w.op(
                "Clip",
                [self.at(0), w.scalar(self.dtype(), low.0), w.scalar(self.dtype(), high.0)],
            ),
            Kind::Softmax { axis } => w.with("Softmax", [self.at(0)], vec![int("axis", axis)]),
            Kind::LogSoftmax { axis } => {
                w.with("LogSoftmax", [self.at(0)], vec![int("axis", axis)])
            }
            Kind::LogSumExp => w.reduce("ReduceLogSumExp", self.at(0), -1),
            Kind::Swiglu => w.op("Mul", [self.unary(UnaryOp::Silu, self.at(0)), self.at(1)]),
            Kind::Linear if rank == 2 => w.with(
                "Gemm",
                [Some(self.at(0)), Some(self.at(1)), self.optional(2)],
                vec![int("transB", 1)],
            ),
            Kind::Linear => {
                let y = w.op("MatMul", [self.at(0), w.transpose(self.at(1), [1, 0])]);
                self.optional(2).map_or(y, |bias| w.op("Add", [y, bias]))
            }
            Kind::LayerNorm { eps, axis } => {
                let mut order: Vec<_> = (0..rank).collect();
                order.swap(axis.rem_euclid(rank as i32) as usize, rank - 1);
                let swapped = |x| if order.is_sorted() { x } else { w.transpose(x, order.clone()) };
                let inputs = [Some(swapped(self.at(0))), Some(self.at(1)), self.optional(2)];
                swapped(w.with("LayerNormalization", inputs, vec![float("epsilon", eps)]))
            }
            Kind::RmsNorm { eps } => {
                let x = self.at(0);
                let variance = w.by("Add", w.reduce("ReduceMean", w.op("Mul", [x, x]), -1), eps);
                w.op("Mul", [w.op("Div", [x, w.op("Sqrt", [variance])]), self.at(1)])
            }
            Kind::Calculation { rule } => self.calculate(rule),
            Kind::Arange => w.range(self.raw(0).cast(w, Dtype::I64)),
            Kind::Round { rounding, .. } => self.round(rounding),
            Kind::CumulativeSum { axis, reverse } => w.with(
                "CumSum",
                [self.at(0), w.scalar(Dtype::I64, axis.into())],
                vec![int("reverse", reverse)],
            ),
            Kind::TopIndices { axis } => {
                let inputs = [Some(self.raw(0)), Some(self.entry(1))];
                w.node("TopK", &inputs, vec![int("axis", axis)], &[self.raw(0).dtype, Dtype::I64])
                    [1]
            }
            Kind::ScatterSum => {
                let zeros = w.op(
                    "Expand",
                    [
                        w.scalar(self.dtype(), 0.0),
                        w.concat(&[self.entry(2), w.sizes(self.at(0), 1..2)], 0),
                    ],
                );
                let indices = w.listed("Unsqueeze", self.raw(1).cast(w, Dtype::I64), &[1]);
                w.with("ScatterND", [zeros, indices, self.at(0)], vec![text("reduction", "add")])
            }
            Kind::Fuzzy(Fuzzy::Logic(formula)) => self.logic(formula),
            Kind::Fuzzy(Fuzzy::PowerMean { axis, p }) => {
                // With the element that counts most as the unit, no power overflows.
                let unit = w.reduce(
                    if p > 0.0 { "ReduceMax" } else { "ReduceMin" },
                    self.at(0),
                    axis as i64,
                );
                let mean = w.reduce(
                    "ReduceMean",
                    w.by("Pow", w.op("Div", [self.at(0), unit]), p),
                    axis as i64,
                );
                let y = w.op("Mul", [w.by("Pow", mean, 1.0 / p), unit]);
                w.choose(w.test("Equal", unit, w.scalar(unit.dtype, 0.0)), unit, y)
            }
            _ => return Err(self.refusal()),
        })
    }

    /// A calculation as a vector of one integer.
    pub(super) fn entry(&self, operand: usize) -> Value {
        let (w, own) = (self.writer, self.raw(operand));
        let bounded = match self.graph.number(self.node(operand)) {
            Some(&Number::Exact(number)) => return w.list(&[number as i64]),
            Some(Number::Size(_)) => own,
            _ => w.by("Max", w.by("Min", own, FAR), -FAR),
        };
        w.listed("Unsqueeze", bounded.cast(w, Dtype::I64), &[0])
    }

    /// `same` is the number with which the op keeps a size.
    fn new_shape(&self, shape: &[Size], same: i64) -> Value {
        let (w, mut operand) = (self.writer, 0);
        let mut entry = |size: &Size| match size {
            &Size::Number(size) => w.list(&[size as i64]),
            Size::Same => w.list(&[same]),
            Size::Rest => w.list(&[-1]),
            Size::Named(name) => {
                let mut inputs = self.graph.inputs().iter().zip(self.graph.input_operators());
                let found = inputs.find_map(|(&node, input)| {
                    Some((
                        self.values[node]?,
                        input.shape.iter().position(|own| own.name.as_ref() == Some(name))?,
                    ))
                });
                found
                    .map(|(input, axis)| w.sizes(input, axis..axis + 1))
                    .expect("an input has the axis")
            }
            Size::Calculated(_) => {
                operand += 1;
                self.entry(operand)
            }
        };
        if shape.is_empty() {
            w.list(&[])
        } else {
            w.concat(&shape.iter().map(&mut entry).collect::<Vec<_>>(), 0)
        }
    }

    fn pad(&self, x: Value, axis: usize, pads: Value, mode: PadMode, value: f64) -> Value {
        let mode = match mode {
            PadMode::Constant => "constant",
            PadMode::Reflect => "reflect",
            PadMode::Replicate => "edge",
            PadMode::Circular => "wrap",
        };
        let w = self.writer;
        w.with(
            "Pad",
            [x, pads, w.scalar(x.dtype, value), w.list(&[axis as i64])],
            vec![text("mode", mode)],
        )
    }

    fn binary(&self, op: BinaryOp) -> Value {
        let name = match op {
            BinaryOp::Min if self.dtype() == Dtype::Bool => "And",
            BinaryOp::Max if self.dtype() == Dtype::Bool => "Or",
            BinaryOp::Add => "Add",
            BinaryOp::Sub => "Sub",
            BinaryOp::Mul => "Mul",
            BinaryOp::Div => "Div",
            BinaryOp::Min => "Min",
            BinaryOp::Max => "Max",
            BinaryOp::Pow => "Pow",
        };
        self.writer.op(name, [self.at(0), self.at(1)])
    }

    fn compare(&self, op: CompareOp) -> Value {
        let (w, dtypes) = (self.writer, [self.raw(0).dtype, self.raw(1).dtype]);
        let common = match dtypes {
            [Dtype::F32, Dtype::F32] => Dtype::F32,
            _ if dtypes.iter().any(|own| own.is_float()) => Dtype::F64,
            _ => Dtype::I64,
        };
        let test = |name| w.test(name, self.raw(0).cast(w, common), self.raw(1).cast(w, common));
        match op {
            CompareOp::Eq => test("Equal"),
            CompareOp::Ne => w.op("Not", [test("Equal")]),
            CompareOp::Lt => test("Less"),
            CompareOp::Le => test("LessOrEqual"),
            CompareOp::Gt => test("Greater"),
            CompareOp::Ge => test("GreaterOrEqual"),
        }
    }

    fn reduce(&self, op: ReduceOp, axes: &[i32], keeps_axes: bool) -> Value {
        let (w, rank) = (self.writer, self.shape(0).len());
        let is_reduced = |axis: &usize| {
            axes.is_empty() || axes.iter().any(|own| own.rem_euclid(rank as i32) as usize == *axis)
        };
        let (reduced, kept): (Vec<_>, Vec<_>) = (0..rank).partition(is_reduced);
        let listed: Vec<_> = reduced.iter().map(|&axis| axis as i64).collect();
        let name = match op {
            ReduceOp::Sum => "ReduceSum",
            ReduceOp::Prod => "ReduceProd",
            ReduceOp::Min => "ReduceMin",
            ReduceOp::Max => "ReduceMax",
            ReduceOp::Mean => "ReduceMean",
            ReduceOp::ArgMin | ReduceOp::ArgMax => {
                let x = self
                    .raw(0)
                    .cast(w, if self.raw(0).dtype == Dtype::F32 { Dtype::F32 } else { Dtype::F64 });
                let x =
                    if rank > 1 { w.transpose(x, kept.iter().chain(&reduced).copied()) } else { x };
                let rows = w.listed("Reshape", x, &[vec![0; kept.len()], vec![-1]].concat());
                let name = if op == ReduceOp::ArgMin { "ArgMin" } else { "ArgMax" };
                let y = w.node(
                    name,
                    &[Some(rows)],
                    vec![int("axis", kept.len()), int("keepdims", 0)],
                    &[Dtype::I64],
                )[0];
                return if keeps_axes && rank > 0 { w.listed("Unsqueeze", y, &listed) } else { y };
            }
        };
        w.with(name, [self.at(0), w.list(&listed)], vec![int("keepdims", keeps_axes)])
    }

    pub(super) fn unary(&self, op: UnaryOp, x: Value) -> Value {
        let w = self.writer;
        let name = match op {
            UnaryOp::Identity => return x,
            UnaryOp::Square => return w.op("Mul", [x, x]),
            UnaryOp::Silu => return w.op("Mul", [x, w.op("Sigmoid", [x])]),
            UnaryOp::GeluTanh => return w.with("Gelu", [x], vec![text("approximate", "tanh")]),
            UnaryOp::HardSigmoid => {
                return w.with("HardSigmoid", [x], vec![float("alpha", 1.0 / 6.0)]);
            }
            UnaryOp::Neg => "Neg",
            UnaryOp::Abs => "Abs",
            UnaryOp::Sqrt => "Sqrt",
            UnaryOp::Exp => "Exp",
            UnaryOp::Ln => "Log",
            UnaryOp::Relu => "Relu",
            UnaryOp::Sigmoid => "Sigmoid",
            UnaryOp::Tanh => "Tanh",
            UnaryOp::Softplus => "Softplus",
            UnaryOp::Gelu => "Gelu",
            UnaryOp::Erf => "Erf",
            UnaryOp::LeakyRelu => "LeakyRelu",
            UnaryOp::Elu => "Elu",
            UnaryOp::HardSwish => "HardSwish",
            UnaryOp::Sin => "Sin",
            UnaryOp::Cos => "Cos",
        };
        w.op(name, [x])
    }

    fn round(&self, rounding: Rounding) -> Value {
        let (w, x) = (self.writer, self.at(0));
        match rounding {
            Rounding::Nearest => w.op("Round", [x]),
            Rounding::Down => w.op("Floor", [x]),
            Rounding::Up => w.op("Ceil", [x]),
            Rounding::TowardZero => w.choose(
                w.test("Less", x, w.scalar(x.dtype, 0.0)),
                self.round(Rounding::Up),
                self.round(Rounding::Down),
            ),
        }
    }

    fn calculate(&self, rule: Rule) -> Value {
        let w = self.writer;
        match rule {
            Rule::Literal(number) => w.scalar(Dtype::F64, number.0),
            Rule::AxisSize(axis) => w.op("Squeeze", [w.sizes(self.raw(0), axis..axis + 1)]),
            Rule::InputElement(index) => {
                w.select(w.listed("Reshape", self.raw(0), &[-1]), 0, index as i64)
            }
            Rule::Binary(op) => self.binary(op),
            Rule::Compare(op) => self.compare(op),
            Rule::Quotient => {
                w.op("Div", [0, 1].map(|operand| self.raw(operand).cast(w, Dtype::I64)))
            }
            Rule::Choose => w.choose(self.raw(0), self.at(1), self.at(2)),
            Rule::Round(rounding) => self.round(rounding),
            Rule::Single => self.raw(0).cast(w, Dtype::F32),
        }
    }

    fn logic(&self, Formula { connective, norm }: Formula) -> Value {
        let (w, a) = (self.writer, self.at(0));
        let Some(b) = self.optional(1) else { return w.op("Sub", [w.scalar(a.dtype, 1.0), a]) };
        let both = |op| w.op(op, [a, b]);
        match (norm, connective == Connective::And) {
            (TNorm::Product, true) => both("Mul"),
            (TNorm::Product, false) => w.op("Sub", [both("Add"), both("Mul")]),
            (TNorm::Lukasiewicz, true) => w.op("Relu", [w.by("Sub", both("Add"), 1.0)]),
            (TNorm::Lukasiewicz, false) => w.by("Min", both("Add"), 1.0),
            (TNorm::Godel, true) => both("Min"),
            (TNorm::Godel, false) => both("Max"),
        }
    }
}
