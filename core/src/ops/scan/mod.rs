//! Linear recurrences along (batch, length, channels), in which channels do not mix. They compute
//! in f32, which is also the dtype of their states.

mod conv;
mod mamba;
mod rwkv;

pub use conv::*;
pub use mamba::*;
pub use rwkv::*;

use super::compose::Composer;
use super::elementwise::{Axpy, Cast, Fill};
use super::expect::*;
use super::norm::check_eps;
use super::{Checked, Operand, WriteMode};
use crate::base::{Dims, Dtype, Error, Result, ensure, error};
use crate::memory::View;

pub trait Kernels {
    fn causal_conv(&mut self, op: Checked<CausalConv>) -> Result;
    fn causal_conv_backward(&mut self, op: Checked<CausalConvBackward>) -> Result;
    fn mamba(&mut self, op: Checked<Mamba>) -> Result;
    fn mamba_backward(&mut self, op: Checked<MambaBackward>) -> Result;
    fn rwkv(&mut self, op: Checked<Rwkv>) -> Result;
    fn rwkv_backward(&mut self, op: Checked<RwkvBackward>) -> Result;
}

/// What a backward op starts from. Each scan is linear in the input that gets its relevance, so the
/// epsilon rule is the backward pass of `dy / stab(y)`, times that input.
#[derive(Clone, Copy)]
pub struct Upstream {
    pub dy: View,
    /// With it, `dy` is relevance.
    pub rule: Option<EpsilonRule>,
}

#[derive(Clone, Copy)]
pub struct EpsilonRule {
    pub y: View,
    pub eps: f64,
}

impl Upstream {
    pub fn gradient(dy: View) -> Self {
        Self { dy, rule: None }
    }

    pub fn y(&self) -> Option<&View> {
        self.rule.as_ref().map(|rule| &rule.y)
    }

    /// `shape` is that of the output, and `result` is what goes on to the input `x`.
    fn check(
        &self,
        shape: &Dims,
        x: &View,
        (name, result): (&'static str, Option<&View>),
    ) -> Result {
        for (name, view) in
            [(self.name("dy", "relevance"), Some(&self.dy)), (self.name(name, "out"), result)]
        {
            match self.rule {
                Some(_) => expect_dtype_or_wider(name, view, x)?,
                None => expect_dtype(name, view, x.dtype())?,
            }
        }
        self.rule.iter().try_for_each(|rule| check_eps(rule.eps))?;
        expect_dtype("y", self.y(), x.dtype())?;
        expect_shape("y", self.y(), shape)?;
        expect_shape(self.name("dy", "relevance"), &self.dy, shape)?;
        expect_shape(self.name(name, "out"), result, x.shape())
    }

    fn operands<'a>(&'a self, name: &'static str, result: &'a Option<View>) -> [Operand<'a>; 3] {
        [
            Operand::input("y", self.y()),
            Operand::input(self.name("dy", "relevance"), &self.dy),
            Operand::output(self.name(name, "out"), result),
        ]
    }

    fn name(&self, of_gradient: &'static str, of_relevance: &'static str) -> &'static str {
        if self.rule.is_some() { of_relevance } else { of_gradient }
    }
}

pub fn growing_mamba_fault() -> Error {
    error!(Data, "mamba: a has a positive element, expected a decay exp(delta a) of at most 1")
}

pub fn growing_rwkv_fault() -> Error {
    error!(Data, "rwkv: w has a negative element, expected a decay exp(-w) of at most 1")
}

/// The forward pass of no steps, given the initial and the final state.
pub fn keep_state(kernels: &mut dyn crate::ops::Kernels, states: [Option<View>; 2]) -> Result {
    skip_steps(kernels, WriteMode::Overwrite, states, &[])
}

/// The state, or its gradient, passes from one end to the other, and `others` are zero.
fn skip_steps(
    kernels: &mut dyn crate::ops::Kernels,
    mode: WriteMode,
    [from, to]: [Option<View>; 2],
    others: &[Option<View>],
) -> Result {
    let Some(written) = others.iter().flatten().chain(&to).next() else { return Ok(()) };
    let mut composer = Composer { kernels, device: written.device() };
    match (from, to, mode) {
        (Some(src), Some(dst), WriteMode::Overwrite) => composer.run(Cast { src, dst })?,
        (Some(x), Some(y), WriteMode::Accumulate) => {
            composer.run(Axpy { alpha: 1.0, factor: None, x, y })?
        }
        _ => {}
    }
    let unreached = to.filter(|_| from.is_none());
    let zeros = others.iter().flatten().chain(&unreached).filter(|_| mode == WriteMode::Overwrite);
    zeros.into_iter().try_for_each(|&out| composer.run(Fill::zeros(out)))
}

fn expect_sequence(name: &str, view: &View) -> Result {
    let shape = view.shape();
    expect_narrow_float(name, view)?;
    ensure!(
        shape.len() == 3,
        Shape,
        "{name} has shape {shape}, expected [batch, length, channels]"
    );
    Ok(())
}

/// It may be f32 beside a half `x`.
fn expect_parameter(name: &str, view: Option<&View>, x: &View, shape: &[usize]) -> Result {
    expect_dtype_or_wider(name, view, x)?;
    expect_shape(name, view, &Dims::new(shape)?)
}

fn expect_state(name: &str, view: &Option<View>, shape: [usize; 3]) -> Result {
    expect_dtype(name, view, Dtype::F32)?;
    expect_shape(name, view, &shape.into())
}

fn final_state_operand(view: &Option<View>) -> Operand<'_> {
    Operand::output("final_state", view).may_equal(&["initial_state"])
}

/// Joins lists of operands on the stack.
fn joined<'a>(lists: &[&[Operand<'a>]]) -> smallvec::SmallVec<[Operand<'a>; 20]> {
    lists.iter().copied().flatten().copied().collect()
}
