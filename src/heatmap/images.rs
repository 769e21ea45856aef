//! A PNG of heat maps in a grid.

use std::borrow::Cow;
use std::io::Write;
use std::path::Path;

use super::{Colour, WHITE, check_limit, read_finite, tint};
use crate::base::{Context, Dims, Result, check_free_memory, ensure, error, zeroed};
use crate::device::Device;
use crate::io::file::failure;
use crate::io::replace::replace;
use crate::memory::View;
use crate::ops::expect::expect_float;

const MAX_PIXELS: usize = 1 << 28;
/// Between the tiles.
const GAP: usize = 4;
/// Without a zoom, a map is enlarged to about this many pixels.
const LEGIBLE_SIDE: usize = 112;
/// Without a limit, this share of a map's pixels stays within the scale, so that a few peaks do not
/// wash out the rest.
const UNSATURATED: f64 = 0.995;

/// A 0 is chosen to suit the maps.
pub struct Sheet {
    pub limit: f64,
    pub opacity: f64,
    pub zoom: usize,
    pub columns: usize,
    pub shows_images: bool,
}

/// Images or maps as (batch, channels, height, width).
pub(super) struct Stack<'a> {
    pub shape: [usize; 4],
    pub values: Cow<'a, [f32]>,
}

impl Stack<'_> {
    fn read(name: &str, device: &Device, view: &View) -> Result<Self> {
        let own = view.shape();
        ensure!(
            (2..=4).contains(&own.len()) && own.count() > 0,
            Shape,
            "{name} has shape {own}, expected [batch, channels, height, width] or its last \
             two or three axes, with at least one pixel"
        );
        let mut shape = [1; 4];
        shape[4 - own.len()..].copy_from_slice(own);
        Ok(Self { shape, values: read_finite(name, device, view)?.into() })
    }

    fn sample(&self, index: usize) -> &[f32] {
        let len = self.values.len() / self.shape[0];
        &self.values[index * len..][..len]
    }

    /// Summed over the channels, and over the limit.
    fn shares(&self, index: usize, limit: f64) -> Result<Vec<f32>> {
        let pixels = self.shape[2] * self.shape[3];
        let (mut sums, mut sizes) = (zeroed::<f32>(pixels)?, zeroed::<f32>(pixels)?);
        for channel in self.sample(index).chunks(pixels) {
            sums.iter_mut().zip(channel).for_each(|(sum, value)| *sum += value);
        }
        sizes.iter_mut().zip(&sums).for_each(|(size, sum)| *size = sum.abs());
        let rank = ((pixels - 1) as f64 * UNSATURATED).ceil() as usize;
        let (_, &mut usual, peaks) = sizes.select_nth_unstable_by(rank, f32::total_cmp);
        let largest = peaks.iter().fold(usual, |a, &b| a.max(b));
        let limit = [limit as f32, usual, largest].into_iter().find(|&limit| limit > 0.0);
        sums.iter_mut().for_each(|sum| *sum /= limit.unwrap_or(1.0));
        Ok(sums)
    }

    /// The colour of each pixel, with the image's own range stretched from black to white.
    fn colours(&self, index: usize) -> impl Fn(usize) -> Colour {
        let (values, pixels) = (self.sample(index), self.shape[2] * self.shape[3]);
        let [least, most] =
            [f32::min, f32::max].map(|pick| values.iter().copied().fold(values[0], pick));
        let factor = if most > least { 255.0 / (most - least) } else { 0.0 };
        move |pixel| {
            [0, 1, 2].map(|part| (values[(part * pixels + pixel) % values.len()] - least) * factor)
        }
    }

    /// The first image as a file: plain, or with that opacity under a map.
    pub fn png(&self, map: Option<(&Stack, f64)>) -> Result<Vec<u8>> {
        let ([_, _, height, width], image) = (self.shape, self.colours(0));
        let shares = map.map(|(map, opacity)| Ok((map.shares(0, 0.0)?, opacity))).transpose()?;
        let (mut pixels, mut file) = (zeroed::<[u8; 3]>(height * width)?, Vec::new());
        for (pixel, slot) in pixels.iter_mut().enumerate() {
            *slot = match &shares {
                Some((shares, opacity)) => tint(faded(image(pixel), *opacity), shares[pixel]),
                None => tint(image(pixel), 0.0),
            };
        }
        encode(&mut file, [width, height], pixels.as_flattened()).map(|()| file)
    }
}

/// The grey that lies under a map.
fn faded(colour: Colour, opacity: f64) -> Colour {
    let grey = colour.iter().sum::<f32>() / 3.0;
    WHITE.map(|white| white + opacity as f32 * (grey - white))
}

pub fn write_images(
    path: &Path,
    relevance: (&Device, &View),
    images: Option<(&Device, &View)>,
    sheet: &Sheet,
) -> Result {
    check_limit(sheet.limit)?;
    ensure!(
        (0.0..=1.0).contains(&sheet.opacity),
        Argument,
        "opacity is {}, expected 0 to 1",
        sheet.opacity
    );
    ensure!(
        images.is_some() || !sheet.shows_images,
        Argument,
        "images is NULL, but the options ask to show the images"
    );
    expect_float("relevance", relevance.1)?;
    let maps = Stack::read("relevance", relevance.0, relevance.1)?;
    let images = images.map(|(device, view)| Stack::read("images", device, view)).transpose()?;
    let [count, _, height, width] = maps.shape;
    if let Some(&Stack { shape, .. }) = images.as_ref() {
        ensure!(
            [1, 3].iter().any(|&channels| shape == [count, channels, height, width]),
            Shape,
            "images has shape {}, expected [{count}, 1 or 3, {height}, {width}]",
            Dims::from(shape)
        );
    }

    let zoom = if sheet.zoom > 0 { sheet.zoom } else { (LEGIBLE_SIDE / height.max(width)).max(1) };
    let tiles = 1 + usize::from(sheet.shows_images);
    let columns = if sheet.columns > 0 { sheet.columns } else { count.isqrt() }.min(count);
    let side = |tiles: usize, size: usize| {
        size.saturating_mul(zoom).saturating_add(GAP).saturating_mul(tiles) - GAP
    };
    let (sheet_height, sheet_width) =
        (side(count.div_ceil(columns), height), side(columns * tiles, width));
    ensure!(
        sheet_height.saturating_mul(sheet_width) <= MAX_PIXELS,
        Unsupported,
        "the picture would have {sheet_width} x {sheet_height} pixels, more than {MAX_PIXELS}"
    );
    let mut pixels = zeroed::<[u8; 3]>(sheet_height * sheet_width)?;
    pixels.fill([255; 3]);
    for index in 0..count {
        let mut paint = |tile: usize, colour: &dyn Fn(usize) -> [u8; 3]| {
            let top = index / columns * (height * zoom + GAP);
            let left = (index % columns * tiles + tile) * (width * zoom + GAP);
            for row in 0..height * zoom {
                let line = &mut pixels[(top + row) * sheet_width + left..][..width * zoom];
                for (column, run) in line.chunks_mut(zoom).enumerate() {
                    run.fill(colour(row / zoom * width + column));
                }
            }
        };
        let (shares, image) =
            (maps.shares(index, sheet.limit)?, images.as_ref().map(|images| images.colours(index)));
        let ground =
            |pixel| image.as_ref().map_or(WHITE, |image| faded(image(pixel), sheet.opacity));
        paint(tiles - 1, &|pixel| tint(ground(pixel), shares[pixel]));
        if let Some(image) = image.as_ref().filter(|_| sheet.shows_images) {
            paint(0, &|pixel| tint(image(pixel), 0.0));
        }
    }
    replace(path, |file| encode(file, [sheet_width, sheet_height], pixels.as_flattened()))
        .within(path.display())
}

fn encode(file: &mut dyn Write, [width, height]: [usize; 2], pixels: &[u8]) -> Result {
    // The crate keeps all that it has compressed, in a buffer that grows by doubling.
    check_free_memory(4 * pixels.len() + (1 << 20))?;
    let mut encoder = png::Encoder::new(file, width as u32, height as u32);
    encoder.set_color(png::ColorType::Rgb);
    let written = encoder.write_header().and_then(|mut writer| {
        writer.write_image_data(pixels)?;
        writer.finish()
    });
    written.map_err(|cause| match cause {
        png::EncodingError::IoError(cause) => failure(cause),
        cause => error!(Internal, "cannot encode the PNG: {cause}"),
    })
}
