//! Copies and casts, in tiles where the two sides run in different directions.

use super::Cpu;
use super::element::{Element, with_element};
use super::simd::{Simd, TRANSPOSE_BYTES, Vector, dispatch, transpose_square};
use super::strip::{STAGE, Stage, Strip};
use super::walk::{Track, Walk};
use crate::base::{Axis, Dtype, Layout};
use crate::memory::View;

/// The side of a tile whose cache lines, read and written, fit the first-level cache.
const TILE: usize = 32;

impl Cpu {
    /// Fills a view from packed bytes, which need not be aligned.
    pub fn copy_in(&mut self, bytes: &[u8], dst: &View) {
        self.copy(packed_track(bytes.as_ptr() as usize, bytes.len(), dst), dst.into());
    }

    pub fn copy_out(&mut self, src: &View, bytes: &mut [u8]) {
        self.copy(src.into(), packed_track(bytes.as_mut_ptr() as usize, bytes.len(), src));
    }

    pub(super) fn copy(&mut self, src: Track, dst: Track) {
        let (simd, dtypes) = (self.simd, [dst.dtype, src.dtype]);
        let mut walk = Walk::unordered(simd, [dst, src]);
        let count = walk.count();
        let crossing =
            walk.axes().iter().position(|axis| axis.strides[1] == 1).filter(|&index| index > 0);
        let Some(crossing) = crossing.filter(|_| count > 0) else {
            let longest = if src.dtype == dst.dtype { usize::MAX } else { STAGE };
            return self.for_ranges(count.div_ceil(64), 64, &|lines| {
                let positions = lines.start * 64..count.min(lines.end * 64);
                walk.for_each(positions, longest, |_, [dst, src]| convert(dtypes, &src, &dst));
            });
        };

        let down = walk.remove_axis(crossing);
        let across = walk.remove_axis(0);
        let (bands, tiles) = (down.extent.div_ceil(TILE), across.extent.div_ceil(TILE));
        self.for_ranges(walk.count() * bands * tiles, 2 * TILE * TILE, &|tasks| {
            for task in tasks {
                let (row, column) = (task / tiles % bands * TILE, task % tiles * TILE);
                let corner = walk.addresses(task / tiles / bands);
                let addresses = [0, 1].map(|side| {
                    corner[side]
                        + (row * down.strides[side] + column * across.strides[side])
                            * dtypes[side].size()
                });
                let down = Axis { extent: TILE.min(down.extent - row), ..down };
                let across = Axis { extent: TILE.min(across.extent - column), ..across };
                Tile { addresses, dtypes, down, across }.copy(simd);
            }
        });
    }
}

fn packed_track(address: usize, bytes: usize, like: &View) -> Track {
    assert!(bytes == like.bytes());
    Track { address, dtype: like.dtype(), layout: Layout::packed(*like.shape()) }
}

pub fn convert([to, from]: [Dtype; 2], src: &Strip, dst: &Strip) {
    fn through<T: Element>(src: &Strip, dst: &Strip) {
        match dst.direct::<T>() {
            Some(out) => src.load_into(out),
            None => dst.store_from(src.read(Stage::<T>::new().span())),
        }
    }
    match (from, to) {
        _ if from == to => dst.copy_from(src),
        (_, Dtype::F32) => through::<f32>(src, dst),
        _ => with_element!(from, T => through::<T>(src, dst)),
    }
}

/// Pairs hold the destination's value and then the source's.
struct Tile {
    addresses: [usize; 2],
    dtypes: [Dtype; 2],
    down: Axis<2>,
    across: Axis<2>,
}

impl Tile {
    fn copy(&self, simd: Simd) {
        let size = self.dtypes[0].size();
        let whole =
            self.down.extent == TILE && self.across.extent == TILE && self.across.strides[0] == 1;
        let aligned = self.addresses.iter().all(|address| address.is_multiple_of(size));
        match size {
            4 if whole && aligned && self.dtypes[0] == self.dtypes[1] => {
                dispatch!(simd, transpose::<f32>(self))
            }
            8 if whole && aligned && self.dtypes[0] == self.dtypes[1] => {
                dispatch!(simd, transpose::<f64>(self))
            }
            _ => (0..self.down.extent).for_each(|row| {
                convert(self.dtypes, &self.row(simd, 1, row), &self.row(simd, 0, row))
            }),
        }
    }

    fn row(&self, simd: Simd, side: usize, row: usize) -> Strip {
        let address =
            self.addresses[side] + row * self.down.strides[side] * self.dtypes[side].size();
        // SAFETY: the tile lies within both operands.
        unsafe {
            Strip::new(
                simd,
                address,
                self.dtypes[side],
                self.across.strides[side],
                self.across.extent,
            )
        }
    }
}

#[inline(always)]
fn transpose<V: Vector>(tile: &Tile) {
    let (dst, src) = (tile.addresses[0] as *mut V::Lane, tile.addresses[1] as *const V::Lane);
    let (dst_pitch, src_pitch) = (tile.down.strides[0], tile.across.strides[1]);
    let side = TRANSPOSE_BYTES / size_of::<V::Lane>();
    for row in (0..TILE).step_by(side) {
        for column in (0..TILE).step_by(side) {
            // SAFETY: the tile is whole, and its two sides cannot be the same elements in one order.
            unsafe {
                let (from, to) =
                    (src.add(column * src_pitch + row), dst.add(row * dst_pitch + column));
                transpose_square::<V>(from, src_pitch, to, dst_pitch);
            }
        }
    }
}
