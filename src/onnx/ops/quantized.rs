//! Quantized models. Weights of 8 bits go to the quantized dense layers and embeddings where those can
//! hold them, and otherwise become floats. Quantized activations are rounded as the file says.

use std::collections::HashMap;

use half::f16;

use super::ops;
use super::windows::conv;
use crate::base::reserve;
use crate::onnx::builder::{Parameter, Source, Training};
use crate::onnx::prelude::*;
use crate::onnx::tensor::{Stored, dtype_of};
use crate::ops::quantized::{Format, GROUP};

ops! { |b, call|
    "ConvInteger"(4) => integer_conv(b, call),
    "DequantizeLinear"(3) => dequantize(b, call),
    "DynamicQuantizeLinear"(1) => quantize_dynamically(b, call.input(0)?),
    "MatMulInteger"(4) => integer_product(b, call),
    "QuantizeLinear"(3) => quantize(b, call),
}

/// What earlier ops have left for later ones to know.
#[derive(Default)]
pub struct Notes {
    /// The file's names of the initializers that are constants.
    pub names: HashMap<NodeId, String>,
    /// For integers that were rounded from floats: the same numbers as floats, through which gradients pass.
    twins: HashMap<NodeId, NodeId>,
    /// For integers from DynamicQuantizeLinear: its input, scale and zero point.
    dynamic: HashMap<NodeId, [NodeId; 3]>,
    /// For the product of such integers with a weight, as floats.
    products: HashMap<NodeId, Product>,
}

#[derive(Clone, Copy)]
struct Product {
    x: NodeId,
    scale: NodeId,
    weight: NodeId,
    zero: Option<NodeId>,
}

/// A constant of integers, with a scale and a zero point for all of it or for each position of an axis.
struct Packed {
    name: String,
    integers: Stored,
    axis: usize,
    scales: Vec<f64>,
    zeros: Vec<f64>,
}

impl Packed {
    fn find(
        b: &Builder,
        x: NodeId,
        axis: usize,
        scale: NodeId,
        zero: Option<NodeId>,
    ) -> Option<Self> {
        let (name, integers) = (b.state.borrow().notes.names.get(&x)?.clone(), b.stored(x)?);
        let count = integers.shape.get(axis).copied().unwrap_or(1);
        let vector = |node: NodeId| {
            let own = b
                .stored(node)
                .filter(|own| own.shape.len() <= 1 && [1, count].contains(&own.shape.count()))?;
            Some(own.numbers().ok()?.cycle().take(count).collect())
        };
        let (scales, zeros) = (vector(scale)?, zero.map_or(Some(vec![0.0; count]), vector)?);
        (integers.shape.count() > 0 && !integers.shape.is_empty()).then_some(Self {
            name,
            integers,
            axis,
            scales,
            zeros,
        })
    }

    fn as_floats(&self, b: &Builder) -> Result<NodeId> {
        let shape = self.integers.shape;
        let inner: usize = shape.iter().skip(self.axis + 1).product();
        let numbers = self.integers.numbers()?.enumerate().map(|(at, number)| {
            let position = at / inner % self.scales.len();
            (number - self.zeros[position]) * self.scales[position]
        });
        let stored = Stored::of_numbers(b.floats, shape, numbers)?;
        b.weight(
            Parameter { name: self.name.clone(), stored, state: Training::Frozen },
            shape,
            Start::Normal(0.0, 0.0),
        )
    }

    /// The matrix with its scaled axis first. Blocks of Q8_0 hold the same integers, and a scale of f16.
    fn as_rows(&self, b: &Builder) -> Result<NodeId> {
        let (shape, bytes, dtype) =
            (self.integers.shape, self.integers.bytes()?, self.integers.dtype);
        let (rows, columns) = (shape[self.axis], shape[1 - self.axis]);
        let is_normal = |&scale: &f64| scale == 0.0 || f16::from_f64(scale).is_normal();
        let mut fits = b.floats == Dtype::F32
            && dtype.size() == 1
            && columns.is_multiple_of(GROUP)
            && self.scales.iter().all(is_normal);
        let (mut blocks, strides) =
            (Vec::new(), if self.axis == 0 { [columns, 1] } else { [1, rows] });
        if fits {
            reserve(&mut blocks, rows * Format::Q8_0.row_bytes(columns))?;
            for (row, column) in
                (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column)))
            {
                if column.is_multiple_of(GROUP) {
                    blocks.extend(f16::from_f64(self.scales[row]).to_le_bytes());
                }
                let byte = bytes[row * strides[0] + column * strides[1]];
                let integer = if dtype == Dtype::I8 { i32::from(byte as i8) } else { byte.into() };
                let integer = i8::try_from(integer.saturating_sub(self.zeros[row] as i32));
                fits &= integer.is_ok();
                blocks.push(integer.unwrap_or(0) as u8);
            }
        }
        if !fits {
            return b.move_axis(self.as_floats(b)?, self.axis, 0);
        }
        let stored = Stored::held(Dtype::U8, [blocks.len()].into(), blocks);
        let parameter = Parameter { name: self.name.clone(), stored, state: Training::Quantized };
        b.weight(parameter, [rows, columns].into(), Start::Normal(0.0, 0.0))
    }
}

impl Builder {
    pub fn unrounded_twin(&self, integers: NodeId) -> Option<NodeId> {
        self.state.borrow().notes.twins.get(&integers).copied()
    }

    /// A product of integers times the scales of both factors is a dense layer on the floats from
    /// before. Its kernel quantizes those itself, with a scale for every 32.
    pub fn quantized_dense(&self, sums: NodeId, scales: NodeId) -> Result<Option<NodeId>> {
        let find = || {
            let product = *self.state.borrow().notes.products.get(&sums)?;
            let [a, b] = self
                .operands_of(scales, BinaryOp::Mul)
                .filter(|both| both.contains(&product.scale))?;
            Some((
                product.x,
                Packed::find(
                    self,
                    product.weight,
                    1,
                    if a == product.scale { b } else { a },
                    product.zero,
                )?,
            ))
        };
        find().map(|(x, weight)| self.dense(x, weight.as_rows(self)?)).transpose()
    }

    fn quantized(
        &self,
        x: NodeId,
        scale: NodeId,
        zero: Option<NodeId>,
        dtype: Dtype,
    ) -> Result<NodeId> {
        let (least, most) = dtype
            .integer_range()
            .ok_or_else(|| error!(Unsupported, "quantizing to {dtype} is not supported"))?;
        let x = self.over(self.as_floats(x)?, scale)?;
        let whole =
            self.add(Round { x, rounding: Rounding::Nearest, is_straight_through: true })?;
        let shifted = zero.map_or(Ok(whole), |zero| self.plus(whole, self.as_floats(zero)?))?;
        let twin = self.clip(shifted, least as f64, most as f64)?;
        let integers = self.cast(twin, dtype)?;
        self.state.borrow_mut().notes.twins.insert(integers, twin);
        Ok(integers)
    }

    fn without_zero(&self, integers: NodeId, zero: Option<NodeId>, dtype: Dtype) -> Result<NodeId> {
        let x = self.cast(integers, dtype)?;
        zero.map_or(Ok(x), |zero| self.minus(x, self.cast(zero, dtype)?))
    }
}

/// The scale or the zero point, in a shape that broadcasts against the first input.
fn setting(b: &Builder, call: &Call, input: usize) -> Result<Option<NodeId>> {
    let (x, block, axis) = (call.input(0)?, call.int("block_size", 0)?, call.int("axis", 1)?);
    let shaped = |own: NodeId| {
        if b.fixed_shape(own).is_some_and(|shape| shape.count() == 1) {
            return b.reshape(own, &[]);
        }
        let axis = crate::onnx::call::axis_in(axis, b.rank(x))?;
        match block {
            0 => b.along(own, axis, b.rank(x)),
            _ => b.part(
                b.repeat(own, axis, (block as f64).into(), false)?,
                axis,
                0.0,
                b.size(x, axis)?,
            ),
        }
    };
    call.optional(input).map(shaped).transpose()
}

fn quantize(b: &Builder, call: &Call) -> Result<NodeId> {
    // They concern the 8-bit floats, and the precision of the division.
    call.allow(&["saturate", "precision"]);
    let dtype = match call.int("output_dtype", 0)? {
        0 => call.optional(2).map_or(Dtype::U8, |zero| b.dtype(zero)),
        code => dtype_of(code)?,
    };
    b.quantized(
        call.input(0)?,
        setting(b, call, 1)?.unwrap_or(call.input(1)?),
        setting(b, call, 2)?,
        dtype,
    )
}

fn dequantize(b: &Builder, call: &Call) -> Result<NodeId> {
    // All floats are the model's.
    call.allow(&["output_dtype"]);
    let (x, scale, zero) = (call.input(0)?, call.input(1)?, call.optional(2));
    let (spread, shift) = (setting(b, call, 1)?.unwrap_or(scale), setting(b, call, 2)?);
    if let Some(weight) = Packed::find(b, x, call.axis(1, b.rank(x)).unwrap_or(0), scale, zero) {
        return weight.as_floats(b);
    }
    if let Some((table, tokens, 0)) = b.view(x, |own: &Gather| (own.x, own.indices, own.axis))
        && b.rank(spread) == 0
        && b.rank(table) == 2
        && b.source(tokens) > Source::Constants
        && let Some(table) = Packed::find(b, table, 0, scale, zero)
    {
        return b.look_up(table.as_rows(b)?, tokens, 0);
    }
    b.times(b.without_zero(x, shift, b.floats)?, spread)
}

fn quantize_dynamically(b: &Builder, x: NodeId) -> Result<Vec<NodeId>> {
    let extreme = |op| b.add(Reduction { op, x, axes: Vec::new(), keeps_axes: false });
    let (least, most) =
        (b.least(extreme(ReduceOp::Min)?, 0.0)?, b.most(extreme(ReduceOp::Max)?, 0.0)?);
    let scale = b.choose(
        b.compare(CompareOp::Eq, least, most)?,
        1.0,
        b.over(b.minus(most, least)?, 255.0)?,
    )?;
    let zero = b.quantized(b.unary(UnaryOp::Neg, least)?, scale, None, Dtype::U8)?;
    let integers = b.quantized(x, scale, Some(zero), Dtype::U8)?;
    b.state.borrow_mut().notes.dynamic.insert(integers, [x, scale, zero]);
    Ok(vec![integers, scale, zero])
}

fn as_integers(b: &Builder, sums: NodeId) -> Result<NodeId> {
    b.cast(b.round(sums, Rounding::Nearest)?, Dtype::I32)
}

fn integer_product(b: &Builder, call: &Call) -> Result<NodeId> {
    let (x, weight, zero) = (call.input(0)?, call.input(1)?, call.optional(3));
    let for_rows = |zero: NodeId| {
        if b.rank(zero) == 1 && b.rank(x) > 1 { b.unsqueeze(zero, 1) } else { Ok(zero) }
    };
    let left = b.without_zero(x, call.optional(2).map(for_rows).transpose()?, Dtype::F64)?;
    let sums = b.add(Matmul { a: left, b: b.without_zero(weight, zero, Dtype::F64)? })?;
    let dynamic = b.state.borrow().notes.dynamic.get(&x).copied();
    let fits = |own: &[NodeId; 3]| {
        Some(own[2]) == call.optional(2) && b.rank(weight) == 2 && b.rank(x) >= 2
    };
    let integers = as_integers(b, sums)?;
    b.state.borrow_mut().notes.twins.insert(integers, sums);
    if let Some([x, scale, _]) = dynamic.filter(fits) {
        let floats = b.cast(integers, b.floats)?;
        b.state.borrow_mut().notes.products.insert(floats, Product { x, scale, weight, zero });
    }
    Ok(integers)
}

fn integer_conv(b: &Builder, call: &Call) -> Result<NodeId> {
    let (x, weight) = (b.without_zero(call.input(0)?, call.optional(2), b.floats)?, call.input(1)?);
    let zero = call.optional(3).map(|zero| b.along(zero, 0, b.rank(weight))).transpose()?;
    let mut rest = b.without_zero(weight, zero, b.floats)?;
    let sums = conv(b, call, x, rest, None)?;
    // f32 holds integers up to 2^24, so large kernels are applied digit by digit. A file that casts the
    // result to floats uses only the sums above, and these layers are then dropped.
    let terms = b.fixed_shape(rest).map_or(1, |shape| shape.iter().skip(1).product::<usize>());
    let base = 1 << ((1usize << 16) / terms.max(1)).clamp(2, 256).ilog2();
    let (mut place, mut integers) = (1, b.scalar(Dtype::I32, 0.0)?);
    while place < 256 {
        let higher = b.round(b.over(rest, f64::from(base))?, Rounding::TowardZero)?;
        let digit = b.minus(rest, b.times(higher, f64::from(base))?)?;
        let part = as_integers(b, conv(b, call, x, digit, None)?)?;
        integers = b.plus(integers, b.times(part, f64::from(place))?)?;
        (rest, place) = (higher, place * base);
    }
    b.state.borrow_mut().notes.twins.insert(integers, sums);
    Ok(integers)
}
