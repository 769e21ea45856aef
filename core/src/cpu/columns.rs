//! For work along an outer axis: neighbouring lines of it are taken together, a row at a time, so
//! that vectors run across them and memory is read in the order in which it lies.

use std::cell::Cell;
use std::ops::Range;

use super::matrix::Matrix;
use super::pairwise::fold_tree;
use super::simd::{Real, Simd, Span};
use super::strip::Strip;
use super::walk::{Track, Walk};
use crate::base::{Axis, Dtype};
use crate::memory::View;

/// The most lines in a block, unless it is widened.
pub const COLUMNS: usize = 128;
/// Narrower blocks would spend their time on the calls for each row.
const LEAST_COLUMNS: usize = 32;
/// How many rows are summed in sequence.
pub const LEAF_ROWS: usize = 32;

pub struct Columns<const N: usize> {
    simd: Simd,
    starts: Walk<N>,
    across: Axis<N>,
    dtypes: [Dtype; N],
    /// Between rows, in bytes; 0 for an operand without the axis.
    pitches: [usize; N],
    rows: usize,
    /// The most lines in a block.
    together: usize,
}

impl<const N: usize> Columns<N> {
    /// `None` where the first operand is better read along the axis. The others have its shape, or
    /// that shape reduced along the axis.
    pub fn new(simd: Simd, views: [&View; N], axis: usize) -> Option<Self> {
        let x = views[0];
        let mut starts = Walk::unordered(simd, views.map(|view| Track::reduced(view, x, axis)));
        let across = starts.axes()[0];
        if across.extent < 4 || across.strides[0] >= x.strides()[axis] || x.count() == 0 {
            return None;
        }
        starts.remove_axis(0);
        let pitch = |view: &View| {
            if view.shape() == x.shape() {
                view.strides()[axis].wrapping_mul(view.dtype().size())
            } else {
                0
            }
        };
        Some(Self {
            simd,
            starts,
            across,
            dtypes: views.map(View::dtype),
            pitches: views.map(pitch),
            rows: x.shape()[axis],
            together: COLUMNS,
        })
    }

    pub fn widen(&mut self, lines: usize) {
        self.together = lines;
    }

    /// With narrower blocks where some of so many threads would have none.
    pub fn shared_among(mut self, threads: usize) -> Self {
        let share = self.across.extent.div_ceil(threads.div_ceil(self.starts.count()));
        self.together = self.together.min(share.next_multiple_of(LEAST_COLUMNS));
        self
    }

    pub fn blocks(&self) -> usize {
        self.starts.count() * self.across.extent.div_ceil(self.together)
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Whether a call for each row costs less than gathering each line.
    pub fn is_broad(&self) -> bool {
        self.across.extent >= self.rows.min(24)
    }

    /// Of the widest block.
    pub fn width(&self) -> usize {
        self.across.extent.min(self.together)
    }

    /// Some rows of a block of the first operand.
    pub fn matrix(&self, index: usize, rows: Range<usize>) -> Matrix {
        assert!(rows.end <= self.rows);
        let (first, dtype) = (self.block(index)(rows.start)[0], self.dtypes[0]);
        let strides = [self.pitches[0] / dtype.size(), self.across.strides[0]];
        // SAFETY: each of these rows has a strip like the first.
        unsafe {
            Matrix::new(self.simd, first.address(), dtype, [rows.len(), first.len()], strides)
        }
    }

    /// Gives each operand's strip in a row of the block.
    pub fn block(&self, index: usize) -> impl Fn(usize) -> [Strip; N] {
        let per_start = self.across.extent.div_ceil(self.together);
        let (addresses, first) =
            (self.starts.addresses(index / per_start), index % per_start * self.together);
        move |row| {
            assert!(row < self.rows);
            std::array::from_fn(|operand| {
                let address = addresses[operand] + row * self.pitches[operand];
                // SAFETY: this is the axis that left the walk, in one of the operand's rows.
                let line = unsafe {
                    Strip::new(
                        self.simd,
                        address,
                        self.dtypes[operand],
                        self.across.strides[operand],
                        self.across.extent,
                    )
                };
                line.slice(first..line.len().min(first + self.together))
            })
        }
    }
}

/// One value for each line of a block.
pub type Lines<T> = [Cell<T>; COLUMNS];

/// Each line's sum, in a tree, of what `add_row` adds to the sums that it is given.
pub fn sum_down<T: Real>(rows: usize, add_row: &dyn Fn(usize, Span<T>)) -> Lines<T> {
    let leaf = |rows: Range<usize>| {
        let sums = [const { Cell::new(T::ZERO) }; COLUMNS];
        rows.for_each(|row| add_row(row, &sums));
        sums
    };
    fold_tree(0..rows, LEAF_ROWS, &leaf, &|a: Lines<T>, b| {
        std::array::from_fn(|line| Cell::new(a[line].get() + b[line].get()))
    })
}
