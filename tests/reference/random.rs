use std::f64::consts::TAU;

use super::estimate::ELEMENTARY;
use super::{Estimate, exact};
use crate::support::{Dtype, split_mix};

/// Philox4x32-10.
pub fn philox(mut counter: [u32; 4], mut key: [u32; 2]) -> [u32; 4] {
    for _ in 0..10 {
        let first = u64::from(counter[0]) * 0xD251_1F53;
        let second = u64::from(counter[2]) * 0xCD9E_8D57;
        counter = [
            (second >> 32) as u32 ^ counter[1] ^ key[0],
            second as u32,
            (first >> 32) as u32 ^ counter[3] ^ key[1],
            first as u32,
        ];
        key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
    }
    counter
}

pub fn draw(seed: u64, stage: u32, item: u64, index: u64) -> u64 {
    let stage = u64::from(stage);
    let key =
        [split_mix(seed ^ stage << 32) as u32, (split_mix(seed.wrapping_add(stage)) >> 32) as u32];
    let words = philox([index as u32, (index >> 32) as u32, item as u32, (item >> 32) as u32], key);
    u64::from(words[0]) << 32 | u64::from(words[1])
}

pub fn uniform(dtype: Dtype, draw: u64) -> f64 {
    (draw >> (64 - dtype.format().0)) as f64 * dtype.roundoff()
}

pub fn normal(draw: u64) -> Estimate {
    let [u, v] =
        [(draw >> 32) as u32, draw as u32].map(|word| (f64::from(word) + 0.5) / 2f64.powi(32));
    // Rounding the angle costs up to two roundoffs of 2 pi.
    let cosine = Estimate { value: libm::cos(TAU * v), error: 2.0 * TAU + ELEMENTARY };
    (exact(-2.0) * exact(u).ln()).sqrt() * cosine
}

pub fn dropout_factor(draw: u64, rate: f64) -> Estimate {
    let is_dropped = ((draw >> 32) as f64) < rate * 2f64.powi(32);
    Estimate::rounded(if is_dropped { 0.0 } else { 1.0 / (1.0 - rate) })
}
