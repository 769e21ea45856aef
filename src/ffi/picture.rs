use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::*;
use super::device::open_device;
use super::guard::guard;
use super::model::open_model;
use super::operands::operand;
use super::tensor::give;
use super::{px_device, px_model, px_status, px_tensor};
use crate::io::picture;

/// Decodes a PNG, JPEG, WebP or BMP of up to 2^26 pixels into u8 of (height, width, 3): red, green and blue. Grey
/// is repeated, and the picture is turned upright as its EXIF orientation says. Transparency and
/// colour profiles are ignored. Free
/// `out->buffer` with px_buffer_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_picture_load(
    device: *mut px_device,
    path: *const c_char,
    out: Option<&mut MaybeUninit<px_tensor>>,
) -> px_status {
    guard("px_picture_load", || {
        // SAFETY: a string, as documented.
        let (device, path) = (open_device(device)?, unsafe { file_path(path) }?);
        produce("out", out, || give(&device, &picture::load(&device, path)?))
    })
}

/// Resizes, crops and normalizes a picture as the model's folder says: its
/// preprocessor_config.json, or for a model from timm its config.json. `picture` is as px_picture_load
/// gives it, and `out` is floats of px_model_input_shape, with or without the batch of one.
/// Both are on the model's device. It synchronizes.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_prepare_picture(
    model: *mut px_model,
    picture: Option<&px_tensor>,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_model_prepare_picture", || {
        open_model(model)?.prepare_picture(&*operand("picture", picture)?, &*operand("out", out)?)
    })
}
