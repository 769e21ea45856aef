use super::element::Element;
use super::matrix::{Dense, Matrix};
use super::simd::{Real, Simd, Span, Vector, dispatch, each_part};

/// The most lanes of a vector. Rows that are padded to a multiple need no ragged tile.
pub const LANES: usize = 16;

/// A matrix within a span.
#[derive(Clone, Copy)]
pub struct Block<'a, T> {
    pub span: Span<'a, T>,
    pub strides: [usize; 2],
}

impl<'a, T: Element> Block<'a, T> {
    pub fn new(span: Span<'a, T>, pitch: usize) -> Self {
        Self { span, strides: [pitch, 1] }
    }

    /// The pitch of rows of `len` that products may read and write.
    pub fn pitch_for(len: usize) -> usize {
        len.next_multiple_of(LANES)
    }

    /// The matrix where it lies, or else its copy in `buffer`. It is not empty.
    pub fn of(matrix: &Matrix, buffer: Span<'a, T>) -> Self {
        let Dense { first, pitch } = matrix.read(buffer);
        let len = (matrix.rows - 1) * pitch + matrix.cols;
        // SAFETY: this spans the rows, of an operand of the running op or in the buffer.
        Self::new(
            unsafe {
                std::slice::from_raw_parts(first.cast_const().cast::<std::cell::Cell<T>>(), len)
            },
            pitch,
        )
    }

    /// Its first rows and columns, for as long as its span lasts.
    pub fn matrix(&self, simd: Simd, rows: usize, cols: usize) -> Matrix {
        assert!(rows == 0 || cols == 0 || self.holds(rows, cols));
        // SAFETY: the span holds these elements.
        unsafe {
            Matrix::new(simd, self.span.as_ptr() as usize, T::DTYPE, [rows, cols], self.strides)
        }
    }

    pub fn pitch(&self) -> usize {
        self.strides[0]
    }

    /// Whole rows, with their padding, as one span.
    #[inline(always)]
    pub fn whole(&self, rows: usize) -> Span<'a, T> {
        &self.span[..rows * self.strides[0]]
    }

    /// The part that begins at this row and column.
    #[inline(always)]
    pub fn from(&self, row: usize, col: usize) -> Self {
        Self { span: &self.span[row * self.strides[0] + col * self.strides[1]..], ..*self }
    }

    #[inline(always)]
    pub fn row(&self, row: usize, len: usize) -> Span<'a, T> {
        debug_assert!(self.strides[1] == 1);
        &self.span[row * self.strides[0]..][..len]
    }

    /// One row, as every row.
    pub fn repeating(&self, row: usize) -> Self {
        Self::new(self.from(row, 0).span, 0)
    }

    pub fn transposed(&self) -> Self {
        Self { strides: [self.strides[1], self.strides[0]], ..*self }
    }

    /// Whole rows, with their padding.
    pub fn clear(&self, rows: usize) {
        self.whole(rows).iter().for_each(|slot| slot.set(T::ZERO));
    }

    pub fn holds(&self, rows: usize, cols: usize) -> bool {
        (rows - 1) * self.strides[0] + (cols - 1) * self.strides[1] < self.span.len()
    }
}

impl<T: Real> Block<'_, T> {
    /// Copies the matrix into the first rows.
    pub fn load(&self, matrix: &Matrix) {
        self.matrix(matrix.simd, matrix.rows, matrix.cols).copy_from::<T>(matrix);
    }

    pub fn is_finite(&self, simd: Simd, rows: usize, len: usize) -> bool {
        #[inline(always)]
        fn with<V: Vector>(block: &Block<V::Lane>, rows: usize, len: usize) -> bool {
            let mut spoilt = V::of(0.0);
            for row in 0..rows {
                let row = block.row(row, len);
                each_part::<V>(
                    len,
                    #[inline(always)]
                    |part| spoilt = spoilt.or(part.load::<V>(row) * V::of(0.0)),
                );
            }
            !spoilt.sum().is_nan()
        }
        let (rows, len) = if self.pitch() == len { (1, rows * len) } else { (rows, len) };
        dispatch!(simd, with::<T>(self, rows, len))
    }
}
