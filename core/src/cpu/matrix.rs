use std::ops::Range;

use super::bf16_rows;
use super::copy::convert;
use super::element::Element;
use super::pixel_rows::PixelRows;
use super::simd::{
    LINE_WORDS, Real, Simd, Span, TRANSPOSE_BYTES, Vector, dispatch, prefetch_for_writing,
    transpose_lines, transpose_square,
};
use super::strip::{STAGE, Strip};
use crate::base::Dtype;
use crate::memory::View;

/// Shorter rows are quicker to convert column by column, although those are strided.
const FEW_COLS: usize = 8;

/// A block of an operand of the op that is running, or of its workspace.
#[derive(Clone, Copy)]
pub struct Matrix {
    pub simd: Simd,
    pub rows: usize,
    pub cols: usize,
    address: usize,
    dtype: Dtype,
    row_stride: usize,
    col_stride: usize,
}

/// Rows of `T` that a kernel can work on where they are.
#[derive(Clone, Copy)]
pub struct Dense<T> {
    pub first: *mut T,
    pub pitch: usize,
}

impl<T> Dense<T> {
    /// The part that begins at this row and column.
    #[inline(always)]
    pub fn from(self, row: usize, col: usize) -> Self {
        Self { first: self.first.wrapping_add(row * self.pitch + col), ..self }
    }

    #[inline(always)]
    pub fn cast<U>(self) -> Dense<U> {
        Dense { first: self.first.cast(), pitch: self.pitch }
    }
}

impl Matrix {
    /// The first matrix of a view.
    pub fn of(simd: Simd, view: &View) -> Self {
        Self::of_inlined(simd, view)
    }

    /// The same, where returning a matrix through memory would take a noticeable share of the time.
    #[inline(always)]
    pub fn of_inlined(simd: Simd, view: &View) -> Self {
        let last = view.rank() - 1;
        let (rows, cols) = (view.shape()[last - 1], view.shape()[last]);
        let stride = |axis: usize| {
            if view.shape()[axis] > 1 && view.count() > 0 { view.strides()[axis] } else { 1 }
        };
        Self {
            simd,
            rows,
            cols,
            address: view.address(),
            dtype: view.dtype(),
            row_stride: stride(last - 1),
            col_stride: stride(last),
        }
    }

    pub fn packed<T: Element>(simd: Simd, buffer: Span<T>, rows: usize, cols: usize) -> Self {
        let address = buffer[..rows * cols].as_ptr() as usize;
        Self { simd, rows, cols, address, dtype: T::DTYPE, row_stride: cols, col_stride: 1 }
    }

    /// # Safety
    /// The address starts valid elements with these sizes and strides.
    pub unsafe fn new(
        simd: Simd,
        address: usize,
        dtype: Dtype,
        [rows, cols]: [usize; 2],
        strides: [usize; 2],
    ) -> Self {
        let stride = |len: usize, stride: usize| if len > 1 { stride } else { 1 };
        Self {
            simd,
            rows,
            cols,
            address,
            dtype,
            row_stride: stride(rows, strides[0]),
            col_stride: stride(cols, strides[1]),
        }
    }

    /// # Safety
    /// The address starts valid elements in this layout.
    pub unsafe fn moved(self, address: usize) -> Self {
        Self { address, ..self }
    }

    pub fn transposed(self) -> Self {
        Self {
            rows: self.cols,
            cols: self.rows,
            row_stride: self.col_stride,
            col_stride: self.row_stride,
            ..self
        }
    }

    pub fn has_contiguous_rows(&self) -> bool {
        self.col_stride == 1
    }

    /// Whether columns, and not rows, lie together in memory.
    pub fn runs_down(&self) -> bool {
        self.rows > 1 && self.col_stride > 1 && self.row_stride < self.col_stride
    }

    #[inline]
    pub fn block(&self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && cols.end <= self.cols);
        let offset = rows.start * self.row_stride + cols.start * self.col_stride;
        Self {
            address: self.address + offset * self.dtype.size(),
            rows: rows.len(),
            cols: cols.len(),
            ..*self
        }
    }

    /// The first row, and from there every so many.
    #[inline]
    pub fn every(&self, step: usize) -> Self {
        Self {
            rows: self.rows.div_ceil(step),
            row_stride: self.row_stride.wrapping_mul(step),
            ..*self
        }
    }

    #[inline]
    pub fn row(&self, index: usize) -> Strip {
        let row = self.block(index..index + 1, 0..self.cols);
        // SAFETY: this is a row of the matrix.
        unsafe { Strip::new(self.simd, row.address, self.dtype, self.col_stride, self.cols) }
    }

    /// The first address, and the number, bytes and distance of the lines that lie together.
    pub fn lines(&self) -> Option<[usize; 4]> {
        let (lines, size) =
            (if self.runs_down() { self.transposed() } else { *self }, self.dtype.size());
        (lines.col_stride == 1 && lines.rows > 0 && lines.cols > 0).then(|| {
            [lines.address, lines.rows, lines.cols * size, lines.row_stride.wrapping_mul(size)]
        })
    }

    /// Asks for the memory of a few rows that are about to be written, if their elements lie together.
    pub fn prefetch_for_writing(&self) {
        let Some([first, rows, bytes, pitch]) = self.lines() else { return };
        for start in (0..rows).map(|row| first + row * pitch) {
            let mut line = start & !63;
            while line < start + bytes {
                prefetch_for_writing(line as *const u8);
                line += 64;
            }
        }
    }

    #[inline]
    pub fn direct<T: Element>(&self) -> Option<Dense<T>> {
        self.stored_as(T::DTYPE)
    }

    /// The rows, if they are contiguous and of the dtype that `S` stands for.
    #[inline]
    pub fn stored_as<S>(&self, dtype: Dtype) -> Option<Dense<S>> {
        (self.dtype == dtype && self.col_stride == 1)
            .then_some(Dense { first: self.address as *mut S, pitch: self.row_stride })
    }

    /// Rows of bf16 with each two neighbours as one element of f32, if they are whole and aligned pairs.
    #[inline]
    pub fn as_pairs(&self) -> Option<Self> {
        let pitch = if self.rows > 1 { self.row_stride } else { 2 };
        let is_even = (self.cols | pitch).is_multiple_of(2) && self.address.is_multiple_of(4);
        (self.dtype == Dtype::Bf16 && self.col_stride == 1 && is_even).then_some(Self {
            cols: self.cols / 2,
            dtype: Dtype::F32,
            row_stride: pitch / 2,
            ..*self
        })
    }

    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Copies and casts a matrix of the same sizes, which lies elsewhere.
    pub fn copy_from<T: Real>(&self, source: &Self) {
        assert!(self.rows == source.rows && self.cols == source.cols);
        let along_rows =
            |matrix: &Self| matrix.col_stride == 1 && (matrix.cols > 1 || matrix.rows == 1);
        let (mut to, mut from) = if along_rows(self) {
            (*self, *source)
        } else {
            (self.transposed(), source.transposed())
        };
        if [to, from]
            .iter()
            .all(|matrix| matrix.col_stride == 1 && matrix.row_stride == matrix.cols)
        {
            [to, from] = [to, from].map(|matrix| Self {
                rows: 1,
                cols: matrix.rows * matrix.cols,
                ..matrix
            });
        }
        if let Some((out, turned)) =
            to.direct::<T>().zip(from.transposed().direct::<T>()).filter(|_| from.runs_down())
        {
            // SAFETY: both are these matrices, the second by its columns.
            return unsafe {
                dispatch!(self.simd, transpose::<T>(turned, out, [to.rows, to.cols]))
            };
        }
        if let Some((out, source)) = to.direct::<T>().zip(from.direct::<T>()) {
            for row in 0..to.rows {
                // SAFETY: this is a row of each, and they lie apart.
                unsafe {
                    source
                        .from(row, 0)
                        .first
                        .copy_to_nonoverlapping(out.from(row, 0).first, to.cols)
                };
            }
            return;
        }
        let sizes = [to.rows, to.cols];
        // SAFETY: these are both matrices, and they lie apart.
        unsafe {
            if let Some((source, out)) = from.stored_as(Dtype::Bf16).zip(to.direct()) {
                return bf16_rows::widen(self.simd, source, out, sizes);
            }
            if let Some((source, out)) = from.direct().zip(to.stored_as(Dtype::Bf16)) {
                return bf16_rows::round(self.simd, source, out, sizes);
            }
        }
        if to.cols < FEW_COLS && to.rows > to.cols {
            [to, from] = [to, from].map(Self::transposed);
        }
        let longest = if to.dtype == from.dtype { to.cols.max(1) } else { STAGE };
        for row in 0..to.rows {
            for cols in steps(to.cols, longest) {
                convert(
                    [to.dtype, from.dtype],
                    &from.row(row).slice(cols.clone()),
                    &to.row(row).slice(cols),
                );
            }
        }
    }

    /// The matrix itself, or its copy in `buffer`.
    #[inline]
    pub fn read<T: Element>(&self, buffer: Span<T>) -> Dense<T> {
        self.direct().unwrap_or_else(|| {
            for row in 0..self.rows {
                self.row(row).load_into(&buffer[row * self.cols..][..self.cols]);
            }
            Dense { first: buffer.as_ptr() as *mut T, pitch: self.cols }
        })
    }
}

impl From<Matrix> for PixelRows {
    fn from(Matrix { simd, rows, cols, address, dtype, row_stride, col_stride }: Matrix) -> Self {
        // SAFETY: these are the same elements, as one line of pixels.
        unsafe {
            Self::new((simd, dtype), address, [1, cols, 1, rows], [0, col_stride, 0, row_stride])
        }
    }
}

/// `out` has these rows and columns, and `source` the same the other way round.
#[inline(always)]
unsafe fn transpose<V: Vector>(
    source: Dense<V::Lane>,
    out: Dense<V::Lane>,
    [rows, cols]: [usize; 2],
) {
    let side = TRANSPOSE_BYTES / size_of::<V::Lane>();
    if cols < side {
        for col in 0..cols {
            // SAFETY: this is a row of the source and a column of `out`.
            unsafe { scatter(source.from(col, 0).first, out.from(0, col), rows) };
        }
        return;
    }
    // Where a vector is a cache line, the whole squares of those go first.
    let has_lines = V::LANES == LINE_WORDS && size_of::<V::Lane>() == 4;
    let [line_rows, line_cols] =
        [rows, cols].map(|len| if has_lines { len / LINE_WORDS * LINE_WORDS } else { 0 });
    for col in (0..line_cols).step_by(LINE_WORDS) {
        for row in (0..line_rows).step_by(LINE_WORDS) {
            let (from, to) = (source.from(col, row).first, out.from(row, col).first);
            // SAFETY: these rows and columns lie within both.
            unsafe { transpose_lines::<V>(from.cast(), 4 * source.pitch, to.cast(), out.pitch) };
        }
    }
    let rest_of = |rows: Range<usize>| {
        let first = if rows.start < line_rows { line_cols } else { 0 };
        (first..cols).step_by(side).map(move |col| (rows.clone(), col..cols.min(col + side)))
    };
    for (rows, cols) in steps(rows, side).flat_map(rest_of) {
        let (from, to) = (source.from(cols.start, rows.start), out.from(rows.start, cols.start));
        // SAFETY: these rows and columns lie within both.
        unsafe {
            if rows.len() == side && cols.len() == side {
                transpose_square::<V>(from.first, from.pitch, to.first, to.pitch);
                continue;
            }
            for row in 0..rows.len() {
                (0..cols.len())
                    .for_each(|col| *to.from(row, col).first = *from.from(col, row).first);
            }
        }
    }
}

/// Copies so many contiguous elements down the first column of `out`.
#[inline(never)]
unsafe fn scatter<T: Copy>(source: *const T, out: Dense<T>, len: usize) {
    // SAFETY: the caller vouches for the elements.
    (0..len).for_each(|row| unsafe { out.from(row, 0).first.write(source.add(row).read()) });
}

/// Consecutive ranges of at most `step` that cover `0..len`.
pub fn steps(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(step).map(move |start| start..len.min(start + step))
}
