//! Formulas on a piece of a row that stays in the first-level cache. Each operation is a loop that
//! the elementwise ops have anyway, so a cell adds almost no code.

use std::cell::Cell;
use std::ops::{Add, Mul, Sub};

use crate::cpu::activation::{activate, derive};
use crate::cpu::elementwise::{combine, store_gradient};
use crate::cpu::relevance::divide_stabilized;
use crate::cpu::rows::Rows;
use crate::cpu::simd::{Real, Simd, Span, map_chunks};
use crate::cpu::strip::Strip;
use crate::memory::View;
use crate::ops::WriteMode;
use crate::ops::elementwise::{BinaryOp, Derivative, UnaryOp};

/// The most units of a piece.
pub const PIECE: usize = 256;
/// Enough for the intermediates of the longest formula.
pub const PAD_LEN: usize = 56 * PIECE;

/// Hands out memory for rows of one length.
pub struct Pad<'a, T> {
    simd: Simd,
    len: usize,
    free: Cell<Span<'a, T>>,
}

#[derive(Clone, Copy)]
pub struct Row<'a, T> {
    pub span: Span<'a, T>,
    pad: &'a Pad<'a, T>,
}

impl<'a, T: Real> Pad<'a, T> {
    pub fn new(simd: Simd, memory: Span<'a, T>, len: usize) -> Self {
        Self { simd, len, free: Cell::new(memory) }
    }

    #[inline]
    pub fn row(&'a self, span: Span<'a, T>) -> Row<'a, T> {
        Row { span: &span[..self.len], pad: self }
    }

    #[inline]
    fn fresh(&'a self) -> Row<'a, T> {
        let (taken, rest) = self.free.get().split_at(self.len.next_multiple_of(16));
        self.free.set(rest);
        self.row(taken)
    }

    pub fn zeros(&'a self) -> Row<'a, T> {
        let row = self.fresh();
        row.span.iter().for_each(|slot| slot.set(T::ZERO));
        row
    }

    /// The piece that starts at `first`.
    #[inline(never)]
    pub fn read(&'a self, strip: &'a Strip, first: usize) -> Row<'a, T> {
        strip.direct().map(|span| self.row(&span[first..])).unwrap_or_else(|| {
            let row = self.fresh();
            strip.slice(first..first + self.len).load_into(row.span);
            row
        })
    }
}

/// A step's row of a large operand, and the row that its thread takes next. A sample's steps lie together,
/// so that row is far away, and each piece of it is prefetched with the same piece of this one.
pub struct Streamed {
    own: Strip,
    next: Strip,
}

impl Streamed {
    #[inline(never)]
    pub fn new(rows: &Rows, [own, next]: [usize; 2]) -> Self {
        Self { own: rows.row(own), next: rows.row(next) }
    }

    #[inline(never)]
    pub fn read<'a, T: Real>(&'a self, pad: &'a Pad<'a, T>, first: usize) -> Row<'a, T> {
        self.next.slice(first..first + pad.len).prefetch();
        pad.read(&self.own, first)
    }

    #[inline(never)]
    pub fn write<T: Real>(&self, row: Row<T>, first: usize) {
        self.next.slice(first..first + row.span.len()).prefetch();
        row.write(WriteMode::Overwrite, &self.own, first);
    }
}

impl<T: Real> Row<'_, T> {
    #[inline(never)]
    pub fn write(self, mode: WriteMode, strip: &Strip, first: usize) {
        let Pad { simd, len, free } = self.pad;
        store_gradient(*simd, mode, self.span, &strip.slice(first..first + len), free.get());
    }

    pub fn copy_to(self, span: Span<T>) {
        self.pad.simd.vectorize(
            #[inline(always)]
            move || map_chunks(self.span, self.span, &span[..self.span.len()], |value, _| value),
        );
    }

    #[inline(never)]
    pub fn activated(self, op: UnaryOp) -> Self {
        let out = self.pad.fresh();
        activate(self.pad.simd, op, self.span, out.span);
        out
    }

    /// Times the derivative of the activation that gave `output`.
    #[inline(never)]
    pub fn derived(self, op: UnaryOp, output: Self) -> Self {
        let (out, saved) = (self.pad.fresh(), View::NOWHERE);
        let derivative = Derivative { op, saved, from_output: true };
        derive(self.pad.simd, &derivative, output.span, self.span, out.span);
        out
    }

    /// `self / stab(sum)`, and 0 where that divisor is 0.
    #[inline(never)]
    pub fn over(self, sum: Self, eps: T) -> Self {
        let out = self.pad.fresh();
        divide_stabilized(self.pad.simd, [self.span, sum.span], eps, out.span);
        out
    }

    #[inline(never)]
    fn combined(self, op: BinaryOp, other: Self) -> Self {
        let out = self.pad.fresh();
        combine(self.pad.simd, op, self.span, other.span, out.span);
        out
    }
}

macro_rules! operators {
    ($($trait:ident::$method:ident),+) => {$(
        impl<T: Real> $trait for Row<'_, T> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.combined(BinaryOp::$trait, other)
            }
        }
    )+};
}
operators!(Add::add, Sub::sub, Mul::mul);
