//! The sources from which a task gets a factor's strips.

use std::ops::Range;

use super::pack::{Form, Side};
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::Span;
use crate::cpu::simd::amx::SIDE;

/// Packs some rows or columns of a factor, and some of its terms, into strips.
pub type PackRows<'a> = &'a dyn Fn(Range<usize>, Range<usize>, Span<f32>);

/// The rows of a left factor, or the columns of a right one.
#[derive(Clone, Copy)]
pub enum Factor<'a> {
    /// The depth runs along its rows.
    Plain(Matrix),
    /// Strips that [`Form::pack`] has written, and their depth.
    Packed(Span<'a, f32>, usize),
    Computed(PackRows<'a>),
}

/// A factor with a row for each term is packed so many columns at a time, so that four cache lines of
/// each row are read together.
pub fn largest_group(form: Form) -> usize {
    if form == Form::Bf16 { 4 * SIDE } else { 2 * SIDE }
}

/// Strips in memory, and the distance between them.
#[derive(Clone, Copy)]
pub struct Strips<'a>(pub Span<'a, f32>, pub usize);

impl<'a> Factor<'a> {
    /// The strips of some rows or columns, where they lie or packed into the buffer.
    pub fn strips(
        &self,
        (range, terms): (Range<usize>, Range<usize>),
        (form, side): (Form, Side),
        (buffer, is_packed): (Span<'a, f32>, bool),
    ) -> Strips<'a> {
        match self {
            Self::Packed(span, depth) => {
                let first = form.packed_len(range.start, *depth) + form.packed_len(1, terms.start);
                return Strips(&span[first..], form.packed_len(1, *depth));
            }
            _ if is_packed => {}
            Self::Plain(matrix) => form.pack(&matrix.block(range, terms.clone()), side, buffer),
            Self::Computed(pack_rows) => pack_rows(range, terms.clone(), buffer),
        }
        Strips(buffer, form.packed_len(1, terms.len()))
    }

    /// The rows or columns that are packed at once while it passes by the other factor.
    pub fn group_len(&self, form: Form, side: Side) -> usize {
        let has_rows_of_terms = match self {
            Self::Plain(matrix) => matrix.runs_down(),
            Self::Packed(..) => false,
            Self::Computed(_) => side == Side::Right,
        };
        if has_rows_of_terms { largest_group(form) } else { SIDE }
    }

    /// What [`Self::strips`] will read, as [`Matrix::lines`] gives it.
    pub fn memory(
        &self,
        form: Form,
        range: Range<usize>,
        terms: Range<usize>,
    ) -> Option<[usize; 4]> {
        match self {
            _ if range.is_empty() => None,
            Self::Plain(matrix) => matrix.block(range, terms).lines(),
            Self::Packed(..) => {
                let (count, bytes) =
                    (range.len().div_ceil(SIDE), 4 * form.packed_len(1, terms.len()));
                let Strips(span, pitch) =
                    self.strips((range, terms), (form, Side::Right), (&[], true));
                Some([span.as_ptr() as usize, count, bytes, 4 * pitch])
            }
            Self::Computed(_) => None,
        }
    }
}
