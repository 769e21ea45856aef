use serde::{Deserialize, Serialize};

use super::expect::*;
use super::window::{Slide, Window, expect_images, slid_shape};
use super::{Checked, Op, Operand, WriteMode};
use crate::base::{Dims, Result, ensure, named_enum};
use crate::memory::View;

pub trait Kernels {
    fn pool(&mut self, op: Checked<Pool>) -> Result;
    fn pool_backward(&mut self, op: Checked<PoolBackward>) -> Result;
}

named_enum! {
    pub enum PoolOp { Max = "max", Average = "average", GlobalAverage = "global_average" }
}

/// Checkpoints store it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Pooling {
    pub op: PoolOp,
    /// A global average has its own: see [`Self::window_on`].
    pub window: Window,
    pub rounds_up: bool,
    pub counts_padding: bool,
}

impl Pooling {
    pub fn window_on(&self, x: &Dims) -> Window {
        match self.op {
            PoolOp::GlobalAverage => {
                [x[2], x[3]].map(|kernel| Slide { kernel, stride: 1, padding: 0, dilation: 1 })
            }
            _ => self.window,
        }
    }

    /// Checks the geometry.
    pub fn output_shape(&self, x: &Dims) -> Result<Dims> {
        expect_images("x", x)?;
        ensure!(
            x[2] > 0 && x[3] > 0,
            Shape,
            "x has shape {x}, expected a height and width of at least 1"
        );
        let window = self.window_on(x);
        let shape = slid_shape("x", x, &window, self.rounds_up)?;
        for Slide { kernel, padding, .. } in window {
            ensure!(
                padding < kernel,
                Argument,
                "the padding is {padding}, expected less than the kernel size of {kernel}"
            );
        }
        Ok(shape)
    }

    /// One axis's factor of what an average is divided by.
    pub fn counted_taps(&self, slide: &Slide, output: usize, size: usize) -> usize {
        let (padding, size) =
            if self.counts_padding { (0, size + 2 * slide.padding) } else { (slide.padding, size) };
        Slide { padding, ..*slide }.taps_within(output, size).len().max(1)
    }
}

/// A maximum ignores the padding, and is the window's first NaN or else its first largest element,
/// in row-major order; -inf if a dilated window meets no element.
pub struct Pool {
    pub pooling: Pooling,
    pub x: View,
    pub out: View,
}

impl Op for Pool {
    fn check(&self) -> Result {
        expect_float("x", &self.x)?;
        expect_dtype("out", &self.out, self.x.dtype())?;
        expect_shape("out", &self.out, &self.pooling.output_shape(self.x.shape())?)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [Operand::input("x", &self.x), Operand::output("out", &self.out)]
    }
}

pub struct PoolBackward {
    pub pooling: Pooling,
    /// Only a maximum needs it.
    pub x: Option<View>,
    pub dy: View,
    pub mode: WriteMode,
    pub dx: View,
}

impl Op for PoolBackward {
    fn check(&self) -> Result {
        expect_float("dx", &self.dx)?;
        ensure!(
            self.x.is_some() || self.pooling.op != PoolOp::Max,
            Argument,
            "x is NULL, but the gradient of max pooling needs it"
        );
        expect_like("x", &self.x, &self.dx)?;
        expect_dtype("dy", &self.dy, self.dx.dtype())?;
        expect_shape("dy", &self.dy, &self.pooling.output_shape(self.dx.shape())?)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("x", &self.x),
            Operand::input("dy", &self.dy),
            Operand::output("dx", &self.dx),
        ]
    }
}
