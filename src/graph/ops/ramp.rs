//! Starting values that are not random, but differ from channel to channel.

use crate::base::{Dtype, Result};
use crate::device::Device;
use crate::graph::stored::{Curve, Ramp};
use crate::memory::View;
use crate::ops::elementwise::Cast;

impl Ramp {
    pub fn fill(&self, device: &Device, out: &View) -> Result {
        const PIECE: usize = 1024;
        let count = out.shape().width();
        let row = device.tensor(Dtype::F32, [count])?;
        for first in (0..count).step_by(PIECE) {
            let piece = first..count.min(first + PIECE);
            let values: Vec<_> = piece.clone().map(|index| self.at(index, count) as f32).collect();
            device.write(&row.slice(piece), &values)?;
        }
        device.run(Cast { src: row.stretched(out.shape()), dst: *out })
    }

    fn at(&self, index: usize, count: usize) -> f64 {
        let x = index as f64 / (count - 1).max(1) as f64;
        let value = self.from + (self.to - self.from) * x.powf(self.power);
        match self.curve {
            Curve::Plain => value,
            Curve::Log => value.ln(),
            Curve::Step => value.exp() + (-(-value.exp()).exp_m1()).ln(),
        }
    }
}
