//! PNG, JPEG, WebP and BMP. The `image` crate decodes the last two. It would decode JPEG leniently, and
//! fill in what a truncated file lacks, so the first two go to the crates that it wraps.

use std::io::Cursor;
use std::path::Path;

use image::ImageDecoder;
use image::codecs::bmp::BmpDecoder;
use image::codecs::webp::WebPDecoder;
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::file::{read_all, resized};
use super::{jpeg, kinds};
use crate::base::{Context, Dtype, Error, Result, check_free_memory, ensure, error};
use crate::device::Device;
use crate::memory::Tensor;

const MAX_FILE_BYTES: u64 = 256 << 20;
/// All that fits a segment of a JPEG.
const MAX_EXIF_BYTES: usize = 1 << 16;
const MAX_PIXELS: usize = 1 << 26;
/// What a decoder takes for a picture of any size.
const DECODER_BYTES: usize = 1 << 20;

/// The pixels as they are stored.
struct Decoded {
    /// The height and the width.
    size: [usize; 2],
    pixels: Vec<u8>,
    exif: Option<Vec<u8>>,
}

/// Bytes of red, green and blue, as (height, width, 3), turned as a viewer shows them.
pub fn load(device: &Device, path: &Path) -> Result<Tensor> {
    let load = || {
        let mut file = read_all(path, MAX_FILE_BYTES)?;
        let decoded = match file[..] {
            [0x89, b'P', b'N', b'G', ..] => decode_png(&file)?,
            [0xFF, 0xD8, ..] => jpeg::tidy(&mut file).and_then(|()| decode_jpeg(&file))?,
            [b'R', b'I', b'F', b'F', a, b, c, d, b'W', b'E', b'B', b'P', ..] => {
                // The decoder would take zeros for the last bytes. The very last may be padding.
                let stated = u32::from_le_bytes([a, b, c, d]) as usize + 8;
                ensure!(
                    file.len() + 1 >= stated,
                    Format,
                    "the WebP is truncated: it has {} of {stated} bytes",
                    file.len()
                );
                decode_other("WebP", &file, WebPDecoder::new(Cursor::new(&file)))?
            }
            [b'B', b'M', _, _, _, _, _, _, _, _, _, _, _, _, _, 0, 0, 0, ..] => {
                decode_other("BMP", &file, BmpDecoder::new(Cursor::new(&file)))?
            }
            _ => return Err(kinds::wrong_kind(&file, "a PNG, JPEG, WebP or BMP picture")),
        };
        decoded.upright(device)
    };
    load().within(path.display())
}

impl Decoded {
    /// An EXIF orientation from 1 to 8 says at which sides the first row and the first column belong.
    /// Like a viewer, this takes a damaged tag for none.
    fn upright(self, device: &Device) -> Result<Tensor> {
        let Self { size: [height, width], mut pixels, exif } = self;
        let orientation = exif.and_then(orientation).unwrap_or(1);
        let (colours, _) = pixels.as_chunks_mut::<3>();
        // Reversing all pixels reverses both the order of the rows and each row.
        let (reverses_rows, mirrors) =
            (matches!(orientation, 3 | 4 | 6 | 7), matches!(orientation, 2 | 3 | 7 | 8));
        if reverses_rows {
            colours.reverse();
        }
        if reverses_rows != mirrors {
            colours.chunks_exact_mut(width.max(1)).for_each(<[_]>::reverse);
        }
        let transposes = matches!(orientation, 5..=8);
        let shape = if transposes { [width, height, 3] } else { [height, width, 3] };
        let tensor = device.tensor(Dtype::U8, shape)?;
        let as_stored = if transposes { tensor.swapped(0, 1) } else { tensor.view() };
        device.write(&as_stored, &pixels).map(|()| tensor)
    }
}

fn orientation(exif: Vec<u8>) -> Option<u32> {
    // Cameras write odd fields, which must not hide the one that is wanted.
    let read = exif::Reader::new().continue_on_error(true).read_raw(exif);
    let fields = read.or_else(|error| error.distill_partial_result(drop)).ok()?;
    fields.get_field(exif::Tag::Orientation, exif::In::PRIMARY)?.value.get_uint(0)
}

fn check_size([height, width]: [usize; 2]) -> Result {
    ensure!(
        height.saturating_mul(width) <= MAX_PIXELS,
        Unsupported,
        "the picture has {width} x {height} pixels, more than the limit of {MAX_PIXELS}"
    );
    Ok(())
}

fn damaged(format: &str, bytes: usize, cause: impl std::fmt::Display) -> Error {
    error!(
        Format,
        "the {format} of {bytes} bytes is damaged or truncated: {}",
        cause.to_string().trim()
    )
}

fn decode_png(file: &[u8]) -> Result<Decoded> {
    let damaged = |cause: png::DecodingError| damaged("PNG", file.len(), cause);
    let mut decoder = png::Decoder::new(Cursor::new(file));
    decoder.set_transformations(png::Transformations::normalize_to_color8());
    decoder.set_ignore_text_chunk(true);
    decoder.set_ignore_iccp_chunk(true);
    let size = decoder
        .read_header_info()
        .map(|info| [info.height as usize, info.width as usize])
        .map_err(damaged)?;
    check_size(size)?;
    let mut reader = decoder.read_info().map_err(damaged)?;
    let (count, samples, mut pixels) =
        (size[0] * size[1], reader.output_color_type().0.samples(), Vec::new());
    resized(&mut pixels, count * samples.max(3))?;
    // The decoder's own rows, of up to 8 bytes a pixel.
    check_free_memory(64 * size[1] + DECODER_BYTES)?;
    let frame = reader.next_frame(&mut pixels).map_err(damaged)?;
    ensure!(
        [frame.height as usize, frame.width as usize] == size,
        Format,
        "the PNG's first frame has {} x {} pixels, less than the picture",
        frame.width,
        frame.height
    );
    keep_colours(&mut pixels, count, samples);
    let exif = reader.info().exif_metadata.as_deref().filter(|exif| exif.len() <= MAX_EXIF_BYTES);
    Ok(Decoded { size, pixels, exif: exif.map(<[u8]>::to_vec) })
}

fn decode_jpeg(file: &[u8]) -> Result<Decoded> {
    let damaged = |cause| damaged("JPEG", file.len(), cause);
    // Unless it is strict, the decoder fills in what a truncated file lacks.
    let options = DecoderOptions::default()
        .set_strict_mode(true)
        .set_max_width(1 << 16)
        .set_max_height(1 << 16)
        .jpeg_set_out_colorspace(ColorSpace::RGB);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(file), options);
    decoder.decode_headers().map_err(damaged)?;
    let size = decoder.dimensions().map_or([0; 2], |(width, height)| [height, width]);
    check_size(size)?;
    let mut pixels = Vec::new();
    resized(&mut pixels, 3 * size[0] * size[1])?;
    // Of a progressive picture the decoder keeps up to four planes of 16 bits, in whole blocks.
    check_free_memory(8 * (size[0] + 256) * (size[1] + 32) + DECODER_BYTES)?;
    decoder.decode_into(&mut pixels).map_err(damaged)?;
    Ok(Decoded { size, pixels, exif: decoder.exif().cloned() })
}

/// Of an animation it takes the first frame.
fn decode_other(
    format: &str,
    file: &[u8],
    decoder: image::ImageResult<impl ImageDecoder>,
) -> Result<Decoded> {
    let damaged = |cause| damaged(format, file.len(), cause);
    let mut decoder = decoder.map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    let size = [height as usize, width as usize];
    check_size(size)?;
    let (count, samples) = (size[0] * size[1], decoder.color_type().bytes_per_pixel().into());
    let mut pixels = Vec::new();
    resized(&mut pixels, count * usize::max(samples, 3))?;
    // WebP's decoder keeps a canvas, a frame and its planes.
    check_free_memory(12 * count + file.len() + DECODER_BYTES)?;
    let exif = decoder.exif_metadata().ok().flatten();
    decoder.read_image(&mut pixels[..count * samples]).map_err(damaged)?;
    keep_colours(&mut pixels, count, samples);
    // Some writers keep the prefix that the tag has in a JPEG.
    let exif = exif.filter(|own| own.len() <= MAX_EXIF_BYTES);
    let exif = exif.map(|own| own.strip_prefix(b"Exif\0\0").unwrap_or(&own).to_vec());
    Ok(Decoded { size, pixels, exif })
}

/// Turns pixels of so many bytes into three each. Grey is repeated, and transparency is dropped.
fn keep_colours(pixels: &mut Vec<u8>, count: usize, samples: usize) {
    match samples {
        4 => (0..count).for_each(|pixel| pixels.copy_within(4 * pixel..4 * pixel + 3, 3 * pixel)),
        3 => {}
        _ => (0..count).rev().for_each(|pixel| {
            let grey = pixels[pixel * samples];
            pixels[3 * pixel..][..3].fill(grey);
        }),
    }
    pixels.truncate(3 * count);
}
