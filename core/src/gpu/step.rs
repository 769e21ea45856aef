use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::arguments::address_of;
use super::programs::{SINGLE, family};
use crate::base::{Dtype, Result};
use crate::ops::Checked;
use crate::ops::step::*;

family!(
    "step", variants: SINGLE, headers: ["coefficients.cuh"],
    AdvanceArguments: advance, SumArguments: require_finite_sum
);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct AdvanceArguments {
    loss: usize,
    terms: usize,
    gradient_norm: usize,
    scaling: usize,
    factors: usize,
    has_overflowed: u64,
    exponents: [f64; 2],
    steps_before_growth: f64,
    schedule: usize,
    groups: usize,
    position: usize,
    weighing: usize,
    coefficients: usize,
    fault: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct SumArguments {
    gradient_norm: usize,
    position: usize,
    fault: usize,
}

impl Kernels for Gpu {
    fn advance(&mut self, op: Checked<Advance>) -> Result {
        let arguments = AdvanceArguments {
            loss: address_of(op.loss),
            terms: address_of(op.terms),
            gradient_norm: op.gradient_norm.address(),
            scaling: address_of(op.scaled.map(|own| own.scaling)),
            factors: address_of(op.scaled.map(|own| own.factors)),
            has_overflowed: op.scaled.is_some_and(|own| own.has_overflowed).into(),
            exponents: Scaling::EXPONENTS,
            steps_before_growth: Scaling::STEPS_BEFORE_GROWTH,
            schedule: op.schedule.address(),
            groups: op.groups(),
            position: op.position.address(),
            weighing: address_of(op.weighing),
            coefficients: op.coefficients.address(),
            fault: self.fault.address(),
        };
        self.launch(&FAMILY, "advance", Dtype::F32, 1, &arguments)
    }

    fn require_finite_sum(&mut self, op: Checked<RequireFiniteSum>) -> Result {
        let arguments = SumArguments {
            gradient_norm: op.gradient_norm.address(),
            position: op.position.address(),
            fault: self.fault.address(),
        };
        self.launch(&FAMILY, "require_finite_sum", Dtype::F32, 1, &arguments)
    }
}
