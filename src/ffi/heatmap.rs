use std::ffi::c_char;

use super::arguments::*;
use super::guard::guard;
use super::operands::operand;
use super::{px_status, px_tensor};
use crate::base::{Result, filled};
use crate::heatmap::{self, Sheet};

/// A flag of px_heatmap_options: each original image is also shown, to the left of its heat map.
pub const PX_HEATMAP_SHOW_IMAGES: u64 = 1;

/// The options of a heat map. Positive relevance is red, negative relevance is blue, and 0 has no
/// colour.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_heatmap_options {
    pub struct_size: usize,
    /// The magnitude of relevance that gets the full colour. If it is 0, each map uses its own
    /// limit: the largest magnitude for tokens, and for images the magnitude that 1 pixel in 200
    /// exceeds. Default: 0.
    pub limit: f64,
    /// The opacity of the grey image under a map, from 0 to 1. Default: 0.3.
    pub opacity: f64,
    /// The side, in pixels, of the square that is drawn for each element. A value of 0 enlarges
    /// small maps automatically. Default: 0.
    pub zoom: u32,
    /// The number of maps in each row. A value of 0 gives about as many columns as rows. Default: 0.
    pub columns: u32,
    /// Either 0 or PX_HEATMAP_SHOW_IMAGES. Default: 0.
    pub flags: u64,
    /// The title of the page of a token heat map. Default: NULL.
    pub title: *const c_char,
}

growable!(px_heatmap_options: 48);

const DEFAULTS: px_heatmap_options = px_heatmap_options {
    struct_size: 0,
    limit: 0.0,
    opacity: 0.3,
    zoom: 0,
    columns: 0,
    flags: 0,
    title: std::ptr::null(),
};

/// Fills `options` with the default values. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_heatmap_options_init(
    options: *mut px_heatmap_options,
    size: usize,
) -> px_status {
    guard("px_heatmap_options_init", || {
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, DEFAULTS) }
    })
}

/// Writes a PNG file with a heat map for each sample. `relevance` holds finite floats of shape
/// (batch, channels, height, width), (channels, height, width) or (height, width), and is summed
/// over the channels. `images` is NULL, or has the same layout with 1 or 3 channels, in any dtype.
/// Each image's values are rescaled to span black to white. The file is replaced atomically. The
/// call synchronizes the device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_heatmap_write(
    relevance: Option<&px_tensor>,
    images: Option<&px_tensor>,
    options: *const px_heatmap_options,
    path: *const c_char,
) -> px_status {
    guard("px_heatmap_write", || {
        // SAFETY: a string and a struct, as documented.
        let (path, options) = unsafe { (file_path(path)?, read_options(options)?) };
        let relevance = operand("relevance", relevance)?;
        let images = images.map(|images| operand("images", Some(images))).transpose()?;
        let sheet = Sheet {
            limit: options.limit,
            opacity: options.opacity,
            zoom: options.zoom as usize,
            columns: options.columns as usize,
            shows_images: options.flags == PX_HEATMAP_SHOW_IMAGES,
        };
        let images = images.as_ref().map(|images| (&**images.device(), &**images));
        heatmap::write_images(path, (relevance.device(), &relevance), images, &sheet)
    })
}

/// Writes a heat map of tokens as a self-contained HTML page. `tokens` holds the UTF-8 text of each
/// token, which is escaped so that it is always shown as plain text. `relevance` holds finite floats
/// of shape (token_count) or (1, token_count). The file is replaced atomically. The call
/// synchronizes the device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_token_heatmap_write(
    tokens: *const *const c_char,
    token_count: usize,
    relevance: Option<&px_tensor>,
    options: *const px_heatmap_options,
    path: *const c_char,
) -> px_status {
    guard("px_token_heatmap_write", || {
        let relevance = operand("relevance", relevance)?;
        // SAFETY: strings, an array of them with its count, and a struct, as documented.
        let (path, tokens, title, limit) = unsafe {
            let options = read_options(options)?;
            let tokens = array("tokens", tokens, token_count, relevance.count())?;
            let mut texts = filled::<&[u8]>(tokens.len(), &[])?;
            for (text, &token) in texts.iter_mut().zip(tokens) {
                *text = c_string("a token", token)?.to_bytes();
            }
            let title = if options.title.is_null() {
                c"Relevance"
            } else {
                c_string("title", options.title)?
            };
            (file_path(path)?, texts, title.to_bytes(), options.limit)
        };
        heatmap::write_tokens(path, &tokens, (relevance.device(), &relevance), (title, limit))
    })
}

unsafe fn read_options(options: *const px_heatmap_options) -> Result<px_heatmap_options> {
    // SAFETY: the caller passes a struct or NULL.
    let options = unsafe { read_struct("options", options, DEFAULTS) }?;
    known_flags("flags", options.flags, PX_HEATMAP_SHOW_IMAGES).map(|()| options)
}
