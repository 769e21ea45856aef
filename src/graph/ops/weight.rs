//! The nodes whose values lie in the weight store: parameters, running statistics and constants.

use super::prelude::*;
use super::quantized::QuantizedWeight;
use crate::base::philox::{Stream, stage};
use crate::device::Device;
use crate::graph::Graph;
use crate::graph::stored::Ramp;
use crate::ops::random::{Distribution, Random};

pub struct Weight {
    pub name: String,
    pub shape: Dims,
    pub start: Start,
}

/// A weight's first values.
#[derive(Clone, Copy)]
pub enum Start {
    /// The mean and the deviation.
    Normal(f64, f64),
    Ramp(Ramp),
    /// That number, for a vector that its layer changes and no optimizer does.
    Statistic(f64),
}

impl Weight {
    pub fn is_statistic(&self) -> bool {
        matches!(self.start, Start::Statistic(_))
    }

    /// Each parameter has the stream of its index, so adding a layer does not change those before it.
    pub fn initialize(&self, device: &Device, seed: u64, index: usize, out: &View) -> Result {
        let (mean, deviation) = match self.start {
            Start::Normal(mean, deviation) => (mean, deviation),
            Start::Ramp(ramp) => return ramp.fill(device, out),
            Start::Statistic(start) => (start, 0.0),
        };
        device.run(Random {
            distribution: Distribution::Normal { mean, deviation },
            stream: Stream::new(seed, stage::INITIALIZATION, index as u64),
            first: 0,
            out: *out,
        })
    }
}

impl Operator for Weight {
    fn name(&self) -> &'static str {
        "parameter"
    }

    fn operands(&self) -> Vec<Operand> {
        Vec::new()
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let shape = self.shape;
        match self.start {
            Start::Normal(mean, deviation) => Distribution::Normal { mean, deviation }.check()?,
            Start::Statistic(start) => {
                ensure!(
                    start.is_finite(),
                    Argument,
                    "a running statistic's initial value is {start}, expected a finite value"
                )
            }
            Start::Ramp(_) => {}
        }
        ensure!(!shape.contains(&0), Shape, "the parameter has shape {shape}, which is empty");
        Ok(Type::new(types.dtype, shape))
    }

    fn map_axis(&self, _: &Types, _: Operand, _: usize) -> Axis {
        Axis::Mixed
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        if let Some(weight) = QuantizedWeight::of(lowering, lowering.node) {
            return Ok(weight.dequantized(&mut lowering.program, lowering.dtype));
        }
        let place = Place::Weight(lowering.graph.parameter_index(&self.name)?);
        Ok(lowering.program.placed(lowering.graph.dtype(), Layout::packed(self.shape), place))
    }

    fn stored(&self) -> Kind {
        let (name, shape) = (self.name.clone(), self.shape);
        match self.start {
            Start::Normal(mean, deviation) => {
                Kind::Parameter { name, shape, mean, deviation, ramp: None }
            }
            Start::Ramp(ramp) => {
                Kind::Parameter { name, shape, mean: 0.0, deviation: 0.0, ramp: Some(ramp) }
            }
            Start::Statistic(start) => Kind::Statistic { name, channels: shape.count(), start },
        }
    }
}

/// As a node, floats have the model's dtype.
pub struct Constant {
    /// Of the bytes, which are in row-major order.
    pub dtype: Dtype,
    pub shape: Dims,
    pub bytes: Vec<u8>,
}

impl Constant {
    /// The dtype in which a model keeps elements of the `given` one. A single float is kept exactly,
    /// because an op takes it as a number and does not round it to a half type.
    pub fn kept_dtype(model: Dtype, given: Dtype, shape: &Dims) -> Dtype {
        match given.computed().is_float() {
            true if shape.is_empty() => Dtype::F64,
            true => model.computed(),
            false => given,
        }
    }

    pub fn literal(&self) -> Option<f64> {
        let is_number = self.dtype == Dtype::F64 && self.shape.is_empty();
        is_number.then(|| bytemuck::pod_read_unaligned(&self.bytes))
    }
}

impl Operator for Constant {
    fn name(&self) -> &'static str {
        "constant"
    }

    fn operands(&self) -> Vec<Operand> {
        Vec::new()
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let Self { dtype, shape, .. } = *self;
        let kept = Self::kept_dtype(types.dtype, dtype, &shape);
        ensure!(dtype == kept, Dtype, "the constant has dtype {dtype}, expected {kept}");
        Ok(Type::new(if dtype.is_float() { types.dtype } else { dtype }, shape))
    }

    fn map_axis(&self, _: &Types, _: Operand, _: usize) -> Axis {
        Axis::Mixed
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        if let Some(number) = self.literal() {
            return Ok(lowering.program.number(number, lowering.dtype));
        }
        let index = lowering.graph.constants.partition_point(|&node| node < lowering.node);
        Ok(lowering.program.placed(self.dtype, Layout::packed(self.shape), Place::Constant(index)))
    }

    fn stored(&self) -> Kind {
        Kind::Constant { dtype: self.dtype, shape: self.shape }
    }
}

impl Graph {
    /// Gives a parameter the values that it starts with.
    pub fn initialize(&self, device: &Device, seed: u64, index: usize, out: &View) -> Result {
        let weight = self.nodes[self.parameters[index].node].operator_as::<Weight>();
        weight.expect("a parameter is such a node").initialize(device, seed, index, out)
    }
}
