use super::device::open_device;
use super::guard::guard;
use super::operands::Holder;
use super::{px_device, px_status, px_tensor};
use crate::base::Result;
use crate::base::philox::Stream;
use crate::ops::random::{Distribution, Dropout, Random};

/// Fills the u64 tensor `out` with random bits from the Philox stream (seed, stage, item). The
/// elements, in row-major order, are the draws `first`, `first + 1` and so on. The bits are the same
/// on every device. The library uses the stages from 2^31 up for its own random numbers.
#[unsafe(no_mangle)]
pub extern "C" fn px_philox_fill(
    device: *mut px_device,
    seed: u64,
    stage: u32,
    item: u64,
    first: u64,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_philox_fill", || {
        fill(device, Distribution::Bits, Stream::new(seed, stage, item), first, out)
    })
}

/// Fills the float tensor `out` with uniform random numbers in [0, 1). Each element uses one draw of
/// px_philox_fill, and reads as many of its top bits as the dtype's significand holds (53, 24, 11 or
/// 8) as a binary fraction.
#[unsafe(no_mangle)]
pub extern "C" fn px_random_uniform(
    device: *mut px_device,
    seed: u64,
    stage: u32,
    item: u64,
    first: u64,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_random_uniform", || {
        fill(device, Distribution::Uniform, Stream::new(seed, stage, item), first, out)
    })
}

/// Fills the float tensor `out` with normally distributed random numbers:
/// `mean + deviation * sqrt(-2 ln u) * cos(2 pi v)`. Each element uses one Philox draw, and `u` and
/// `v` are `(word + 0.5) / 2^32` for the draw's high and low 32-bit word.
#[unsafe(no_mangle)]
pub extern "C" fn px_random_normal(
    device: *mut px_device,
    seed: u64,
    stage: u32,
    item: u64,
    first: u64,
    mean: f64,
    deviation: f64,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_random_normal", || {
        fill(
            device,
            Distribution::Normal { mean, deviation },
            Stream::new(seed, stage, item),
            first,
            out,
        )
    })
}

/// Applies dropout to the float tensor `x`. An element is multiplied by 0 if the high 32-bit word of
/// its Philox draw is below `rate * 2^32`, and by `1 / (1 - rate)` otherwise. For the backward pass,
/// make the same call on the gradient. Supports in-place operation.
#[unsafe(no_mangle)]
pub extern "C" fn px_dropout(
    device: *mut px_device,
    seed: u64,
    stage: u32,
    item: u64,
    first: u64,
    x: Option<&px_tensor>,
    rate: f64,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_dropout", || {
        let held = &mut Holder::default();
        let stream = Stream::new(seed, stage, item);
        open_device(device)?.run(Dropout {
            x: held.operand("x", x)?,
            rate,
            stream,
            item_offset: None,
            first,
            out: held.operand("out", out)?,
        })
    })
}

fn fill(
    device: *mut px_device,
    distribution: Distribution,
    stream: Stream,
    first: u64,
    out: Option<&px_tensor>,
) -> Result {
    let held = &mut Holder::default();
    open_device(device)?.run(Random { distribution, stream, first, out: held.operand("out", out)? })
}
