use super::arguments::*;
use super::device::open_device;
use super::guard::guard;
use super::operands::Holder;
use super::{px_device, px_status, px_tensor};
use crate::base::Result;
use crate::ops::rope::{Rope, Rotation};

/// Which two of the `n` rotated channels form pair `i` of a rotary embedding: a PX_PAIRING_
/// constant.
pub type px_pairing = u32;

/// Channels `i` and `i + n / 2`, as in the Llama of transformers.
pub const PX_PAIRING_HALVES: px_pairing = 0;
/// Channels `2 i` and `2 i + 1`, as in RoFormer and GPT-J.
pub const PX_PAIRING_NEIGHBOURS: px_pairing = 1;

/// A flag of px_rope: rotates in the opposite direction, which also computes the backward pass.
pub const PX_ROPE_INVERSE: u64 = 1;

/// The options of a rotary position embedding.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_rope_options {
    pub struct_size: usize,
    /// Which channels are rotated together. Default: PX_PAIRING_HALVES.
    pub pairing: px_pairing,
    /// Reserved. Must be 0.
    pub reserved: u32,
    /// The number `n` of leading channels that are rotated in each head. It must be even, and 0
    /// means all channels. Default: 0.
    pub channels: i64,
    /// The base of the frequencies: pair `i` rotates by `theta^(-2 i / n)` radians per position.
    /// Default: 10000.
    pub theta: f64,
    /// A factor by which the frequencies are divided, to extend the context. Default: 1.
    pub stretch: f64,
    /// Llama 3's frequency scaling, which is off if both wavelengths are 0. Pairs whose wavelength,
    /// in positions, is below `short_wavelength` are not stretched. Default: 0.
    pub short_wavelength: f64,
    /// Pairs whose wavelength is above `long_wavelength` are fully stretched. Between the two
    /// wavelengths, the stretched and the original frequency are blended, with a weight that is
    /// linear in the original frequency. Default: 0.
    pub long_wavelength: f64,
    /// YaRN's frequency scaling, which is off if both ends of the ramp are 0. Pairs with an index up
    /// to `ramp_start` are not stretched. Default: 0.
    pub ramp_start: f64,
    /// Pairs with an index from `ramp_end` on are fully stretched. Between the two ends, the
    /// stretched and the original frequency are blended, with a weight that is linear in the pair's
    /// index. Default: 0.
    pub ramp_end: f64,
}

growable!(px_rope_options: 72);

const DEFAULTS: px_rope_options = px_rope_options {
    struct_size: 0,
    pairing: PX_PAIRING_HALVES,
    reserved: 0,
    channels: 0,
    theta: 10_000.0,
    stretch: 1.0,
    short_wavelength: 0.0,
    long_wavelength: 0.0,
    ramp_start: 0.0,
    ramp_end: 0.0,
};

/// Fills `options` with the default values. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_rope_options_init(
    options: *mut px_rope_options,
    size: usize,
) -> px_status {
    guard("px_rope_options_init", || {
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, DEFAULTS) }
    })
}

/// Applies a rotary position embedding. Each pair of channels `(a, b)` becomes
/// `(a cos - b sin, a sin + b cos)`, where the angle is the position times the pair's frequency.
///
/// `x` and `out` are float tensors of shape (batch, length, heads, channels), with up to 256
/// channels. `positions` is an integer tensor that broadcasts to (batch, length), or NULL for 0, 1,
/// 2 and so on. `flags` is 0 or PX_ROPE_INVERSE. Supports in-place operation.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_rope(
    device: *mut px_device,
    x: Option<&px_tensor>,
    positions: Option<&px_tensor>,
    options: *const px_rope_options,
    flags: u64,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_rope", || {
        let held = &mut Holder::default();
        known_flags("flags", flags, PX_ROPE_INVERSE)?;
        // SAFETY: a struct, as documented.
        let rotation = unsafe { read_rotation(options) }?;
        open_device(device)?.run(Rope {
            x: held.operand("x", x)?,
            positions: held.optional("positions", positions)?,
            rotation,
            inverse: flags == PX_ROPE_INVERSE,
            out: held.operand("out", out)?,
        })
    })
}

pub(super) unsafe fn read_rotation(options: *const px_rope_options) -> Result<Rotation> {
    // SAFETY: the caller passes a struct or NULL.
    let options = unsafe { read_struct("options", options, DEFAULTS) }?;
    known_flags("reserved", options.reserved.into(), 0)?;
    Ok(Rotation {
        pairing: decode("pairing", options.pairing)?,
        theta: options.theta,
        channels: extent("channels", options.channels)?,
        stretch: options.stretch,
        short_wavelength: options.short_wavelength,
        long_wavelength: options.long_wavelength,
        ramp: [options.ramp_start, options.ramp_end],
    })
}
