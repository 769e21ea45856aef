use super::arguments::*;
use super::device::open_device;
use super::guard::guard;
use super::operands::Holder;
use super::{px_device, px_status, px_tensor};
use crate::base::Result;
use crate::ops::rope::{Rope, Rotation};

/// A PX_PAIRING_ constant: which two of `n` channels turn together as pair `i`.
pub type px_pairing = u32;

/// `i` and `i + n / 2`, as in the Llama of transformers.
pub const PX_PAIRING_HALVES: px_pairing = 0;
/// `2 i` and `2 i + 1`, as in RoFormer and GPT-J.
pub const PX_PAIRING_NEIGHBOURS: px_pairing = 1;

/// A flag of px_rope: it turns the other way, which is also its backward pass.
pub const PX_ROPE_INVERSE: u64 = 1;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_rope_options {
    pub struct_size: usize,
    /// PX_PAIRING_HALVES by default.
    pub pairing: px_pairing,
    /// 0.
    pub reserved: u32,
    /// The even number `n` of a head's first channels that turn; 0, the default, for all.
    pub channels: i64,
    /// Pair `i` turns by `theta^(-2 i / n)` radians per position; 10000.
    pub theta: f64,
    /// Divides those frequencies, for a longer context; 1.
    pub stretch: f64,
    /// Unless both are 0, the default: pairs whose wavelength in positions is below the short one
    /// are not stretched, those above the long one are, and between them the two frequencies mix
    /// linearly in the unstretched one, as in Llama 3.
    pub short_wavelength: f64,
    pub long_wavelength: f64,
    /// Unless both are 0, the default: the pairs up to the start are not stretched, those from the end on are,
    /// and between them the two frequencies mix linearly in the pair's number, as in YaRN.
    pub ramp_start: f64,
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

/// Sets the defaults. `size` is `sizeof *options`.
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

/// Rotary position embedding: turns each pair `(a, b)` to `(a cos - b sin, a sin + b cos)`, by its
/// position times its frequency. `x` and `out` are floats of (batch, length, heads, channels), with up
/// to 256 channels. `positions` are integers that broadcast to (batch, length), or NULL for 0, 1, 2...
/// `flags` is 0 or PX_ROPE_INVERSE. In place.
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
