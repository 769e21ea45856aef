//! Elementwise ops. Those that follow each other in a sequence fuse into one kernel, which reads
//! each operand once and keeps the results between them in registers.

use bytemuck::{Pod, Zeroable};
use smallvec::SmallVec;

use super::Gpu;
use super::arguments::{Frame, Operand, Shape, address_of, scalar_bits, whole};
use super::constants::{Collector, Streaming};
use super::programs::{NUMBERS, family};
use crate::base::{Dtype, Result, Scalar};
use crate::memory::{View, overlaps, same_elements};
use crate::ops::WriteMode;
use crate::ops::elementwise::{BinaryOp, Derivative, UnaryOp};

family!("chain", variants: NUMBERS, streaming: true, headers: ["activation.cuh"], Arguments: chain);

const MAX_OPERANDS: usize = 8;
const MAX_STEPS: usize = 8;
const NO_OPERAND: u8 = 0xFF;
/// The last of `Step::Kind` in `kernels/chain.cu`.
const BINARY: u8 = 3;

/// What an op makes of its first operand.
#[derive(Clone, Copy)]
pub enum Formula<'a> {
    Unary(UnaryOp),
    /// The first operand is the saved activation, and this is its gradient.
    Derive(&'a Derivative, &'a View),
    Binary(BinaryOp, &'a View),
    /// The scalar may have a factor, which is one f64 on the device.
    WithScalar(BinaryOp, Scalar, Option<&'a View>),
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Step {
    kind: u8,
    op: u8,
    accumulates: u8,
    /// The positions of the output and the two inputs among the operands.
    operands: [u8; 3],
    has_factor: u8,
    unused: u8,
    scalar: u64,
    factor: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    shape: Shape,
    operands: [Operand; MAX_OPERANDS],
    steps: [Step; MAX_STEPS],
    length: u8,
    loaded: u8,
    stored: u8,
    unused: [u8; 5],
    fault: usize,
}

impl Streaming for Arguments {
    fn name_constants(&self, constants: &mut Collector) {
        constants.frame(&self.shape, &self.operands);
        constants.word(&self.length);
        for step in &self.steps[..usize::from(self.length)] {
            constants.word(&step.kind);
            if step.kind != BINARY {
                constants.uses_op(step.op.into());
            }
        }
    }
}

#[derive(Default)]
pub struct Chain {
    /// Distinct views of one shape. The first is the first step's output.
    operands: SmallVec<[View; MAX_OPERANDS]>,
    steps: SmallVec<[Step; MAX_STEPS]>,
    factors: SmallVec<[View; MAX_STEPS]>,
    /// A bit for each operand that is read before it is written, that is written, and that is needed
    /// in memory afterwards.
    loaded: u8,
    written: u8,
    stored: u8,
}

fn is_same(a: &View, b: &View) -> bool {
    a.dtype() == b.dtype() && same_elements(a, b)
}

impl Chain {
    fn position(&self, view: &View) -> Option<usize> {
        self.operands.iter().position(|own| is_same(own, view))
    }

    /// Whether one thread can take an element through the chain and then through an op. Every
    /// element that the op shares with the chain must belong to the same thread in both.
    fn admits(&self, out: &View, inputs: &[View], factor: Option<View>) -> bool {
        let Some(first) = self.operands.first() else { return true };
        let views = || inputs.iter().chain([out]);
        let written =
            self.operands.iter().enumerate().filter(|(at, _)| self.written >> at & 1 == 1);
        let clashes = |a: &View, b: &View| !is_same(a, b) && overlaps(a, b);
        first.dtype().is_float()
            && out.dtype().is_float()
            && first.dtype().computed() == out.dtype().computed()
            && first.shape() == out.shape()
            && first.layout().axes().eq(out.layout().axes())
            && self.steps.len() < MAX_STEPS
            && self.operands.len() + views().filter(|view| self.position(view).is_none()).count()
                <= MAX_OPERANDS
            && !self.operands.iter().chain(inputs).any(|own| clashes(own, out))
            && !self.factors.iter().any(|own| overlaps(own, out))
            && !written.into_iter().any(|(_, own)| {
                inputs.iter().any(|input| clashes(own, input))
                    || factor.is_some_and(|factor| overlaps(own, &factor))
            })
    }

    fn place(&mut self, view: &View) -> u8 {
        let position = self.position(view).unwrap_or_else(|| {
            self.operands.push(*view);
            self.operands.len() - 1
        });
        position as u8
    }

    fn push(&mut self, mut step: Step, out: &View, inputs: &[View]) {
        step.operands = [self.place(out), NO_OPERAND, NO_OPERAND];
        let mut read = step.accumulates << step.operands[0];
        for (position, input) in step.operands[1..].iter_mut().zip(inputs) {
            *position = self.place(input);
            read |= 1 << *position;
        }
        self.loaded |= read & !self.written;
        self.written |= 1 << step.operands[0];
        self.stored |= 1 << step.operands[0];
        self.steps.push(step);
    }
}

impl Gpu {
    /// Queues `out = formula(x)`, or adds that to `out`. The inputs broadcast.
    pub(super) fn chain_op(
        &mut self,
        formula: Formula,
        x: &View,
        mode: WriteMode,
        out: &View,
    ) -> Result {
        if out.count() == 0 {
            return Ok(());
        }
        let (kind, op, y, scalar, factor) = match formula {
            Formula::Unary(op) => (0, op as u8, None, 0, None),
            Formula::Derive(&Derivative { op, from_output, .. }, dy) => {
                (1 + u8::from(from_output), op as u8, Some(dy), 0, None)
            }
            Formula::Binary(op, y) => (BINARY, op as u8, Some(y), 0, None),
            Formula::WithScalar(op, scalar, factor) => {
                (BINARY, op as u8, None, scalar_bits(scalar, x.dtype()), factor.copied())
            }
        };
        let inputs: SmallVec<[_; 2]> =
            [x].into_iter().chain(y).map(|input| input.stretched(out.shape())).collect();
        if self.gathered.is_some() || !self.chain.admits(out, &inputs, factor) {
            self.close_fusions()?;
        }
        let step = Step {
            kind,
            op,
            accumulates: mode as u8,
            has_factor: factor.is_some().into(),
            scalar,
            factor: address_of(factor),
            ..Step::default()
        };
        self.chain.factors.extend(factor);
        self.chain.push(step, out, &inputs);
        if self.queue.is_in_sequence() { Ok(()) } else { self.close_chain() }
    }

    /// Nothing reads these elements again before it writes them, so a fused kernel need not store them.
    pub fn discard(&mut self, view: &View) {
        self.gathered.iter_mut().for_each(|gathered| gathered.discard(view));
        if let Some(position) = self.chain.position(view) {
            self.chain.stored &= !(1 << position);
        }
    }

    /// If all that waits is ReLU's backward pass into `dx`, the caller takes that over, and gets the saved
    /// activation and the gradient. `x` is what else the caller reads as it writes `dx`.
    pub(super) fn take_relu_backward(&mut self, dx: &View, x: &View) -> Option<[View; 2]> {
        let (Chain { operands, stored, .. }, [step]) = (&self.chain, &self.chain.steps[..]) else {
            return None;
        };
        let is_derivative = matches!(step.kind, 1 | 2) && step.accumulates == 0;
        (is_derivative && step.op == UnaryOp::Relu as u8 && *stored == 1).then_some(())?;
        let [out, saved, dy] = step.operands.map(|position| operands[usize::from(position)]);
        let suits = is_same(&out, dx)
            && !overlaps(dx, x)
            && [saved, dy].iter().all(|input| input.dtype() == dx.dtype());
        suits.then(|| self.chain = Chain::default()).map(|()| [saved, dy])
    }

    pub(super) fn close_chain(&mut self) -> Result {
        if self.chain.steps.is_empty() {
            return Ok(());
        }
        let Chain { operands, steps, loaded, stored, .. } = std::mem::take(&mut self.chain);
        let dtype = operands[usize::from(steps[0].operands[1])].dtype();
        let placed = std::array::from_fn(|position| whole(operands.get(position)));
        let Frame { shape, operands } = Frame::unordered(placed).streaming(dtype);
        let arguments = Arguments {
            shape,
            operands,
            steps: std::array::from_fn(|position| steps.get(position).copied().unwrap_or_default()),
            length: steps.len() as u8,
            loaded,
            stored,
            unused: [0; 5],
            fault: self.fault.address(),
        };
        self.stream(&FAMILY, "chain", dtype, shape.blocks(), &arguments)
    }
}

/// Whether a cast between these dtypes can be a step. A copy of a half type keeps every bit of a
/// NaN, which a conversion would not.
pub fn takes_cast(from: Dtype, to: Dtype) -> bool {
    from.is_float()
        && to.is_float()
        && from.computed() == to.computed()
        && !(from == to && from.is_half())
}
