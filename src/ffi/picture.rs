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

/// Loads a PNG, JPEG, WebP or BMP image of up to 2^26 pixels, as an RGB tensor of u8 with shape
/// (height, width, 3). A greyscale image is repeated in all three channels, and the image is rotated
/// upright according to its EXIF orientation. Transparency and colour profiles are ignored. Free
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

/// Resizes, crops and normalizes `picture` as the model's folder specifies in
/// preprocessor_config.json, or for a timm model in config.json. `picture` is an image as
/// px_picture_load returns it. `out` is a float tensor with the shape from px_model_input_shape,
/// with or without the batch axis of size 1. Both are on the model's device. The call synchronizes
/// the device.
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
