//! The geometry of a window that slides over images of (batch, channels, height, width).

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::base::{Dims, Result, ensure};

/// Keeps all products of sizes far from overflow.
const MAX_SIZE: usize = i32::MAX as usize;

/// Along the height, and along the width. Checkpoints store it.
pub type Window = [Slide; 2];

/// Tap `t` of output `o` lies at `o * stride + t * dilation - padding`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Slide {
    pub kernel: usize,
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
}

impl Slide {
    /// One tap for each position.
    pub const POINT: Self = Self { kernel: 1, stride: 1, padding: 0, dilation: 1 };

    /// From the first tap to the last.
    pub fn reach(&self) -> usize {
        (self.kernel - 1) * self.dilation + 1
    }

    /// The taps of an output that lie in `0..size`.
    pub fn taps_within(&self, output: usize, size: usize) -> Range<usize> {
        let (start, taps_before) = (output * self.stride, |end: usize, start: usize| {
            end.saturating_sub(start).div_ceil(self.dilation).min(self.kernel)
        });
        taps_before(self.padding, start)..taps_before(self.padding + size, start)
    }

    /// Of a tap that lies within the image.
    pub fn position(&self, output: usize, tap: usize) -> usize {
        output * self.stride + tap * self.dilation - self.padding
    }

    pub fn check(&self, axis: &str) -> Result {
        let Self { kernel, stride, padding, dilation } = *self;
        for (name, value, least) in [
            ("kernel", kernel, 1),
            ("stride", stride, 1),
            ("padding", padding, 0),
            ("dilation", dilation, 1),
        ] {
            ensure!(
                (least..=MAX_SIZE).contains(&value),
                Argument,
                "the {name} along the {axis} is {}, expected {least} to {MAX_SIZE}",
                value as isize
            );
        }
        Ok(())
    }

    /// With `rounds_up`, a last window may reach past the padding, if it starts before that.
    fn outputs(&self, axis: &str, size: usize, rounds_up: bool) -> Result<usize> {
        self.check(axis)?;
        let Self { kernel, stride, padding, dilation } = *self;
        let (padded, reach) = (size + 2 * padding, self.reach());
        let slack = if rounds_up { stride - 1 } else { 0 };
        ensure!(
            size > 0 && reach <= padded + slack,
            Shape,
            "a kernel of {kernel} with dilation {dilation} spans {reach}, which does not fit a {axis} of {size} with padding {padding}"
        );
        let last = (padded + slack - reach) / stride;
        Ok(last + usize::from(!rounds_up || last * stride < size + padding))
    }
}

/// The images' shape, with a height and width that count the window's positions.
pub fn slid_shape(name: &str, shape: &Dims, window: &Window, rounds_up: bool) -> Result<Dims> {
    expect_images(name, shape)?;
    let (height, width) = (
        window[0].outputs("height", shape[2], rounds_up)?,
        window[1].outputs("width", shape[3], rounds_up)?,
    );
    let slid = Dims::from([shape[0], shape[1], height, width]);
    slid.bytes(1).map(|_| slid)
}

pub fn expect_images(name: &str, shape: &Dims) -> Result {
    ensure!(
        shape.len() == 4,
        Shape,
        "{name} has shape {shape}, expected [batch, channels, height, width]"
    );
    Ok(())
}
