//! Asks for a block's memory a little at a time, so that it arrives during other work. Requests
//! that come in bursts are mostly dropped.

use std::cell::Cell;

use crate::cpu::matrix::Matrix;
use crate::cpu::simd::prefetch;

const LINE_BYTES: usize = 64;

/// A place in a block, which a tile moves on between its multiplications.
#[derive(Clone, Copy, Default)]
pub struct Cursor {
    pub next: usize,
    /// 0 once the block is through.
    pub step: usize,
    pub row_end: usize,
    /// From a row's end to the next one's start, and to its end.
    pub gap: usize,
    pub pitch: usize,
    block_end: usize,
}

impl Cursor {
    /// Along one row without an end.
    #[inline(always)]
    pub fn along<T>(first: *const T, step: usize) -> Self {
        Self { next: first as usize, step, row_end: usize::MAX, ..Self::default() }
    }

    #[inline(always)]
    pub fn request(&mut self) {
        prefetch(self.next as *const u8);
        self.next = self.next.wrapping_add(self.step);
        if self.next >= self.row_end {
            if self.row_end == self.block_end {
                (self.next, self.step) = (self.row_end.wrapping_sub(LINE_BYTES), 0);
            } else {
                self.next = self.next.wrapping_add(self.gap);
                self.row_end = self.row_end.wrapping_add(self.pitch);
            }
        }
    }
}

/// A cursor that passes from tile to tile.
#[derive(Default)]
pub struct Lookahead(Cell<Cursor>);

impl Lookahead {
    /// Over so many requests, or as far as they reach. A block with no contiguous lines is left alone.
    pub fn new(block: &Matrix, requests: usize) -> Self {
        block.lines().map_or_else(Self::default, |lines| Self::over_lines(lines, requests))
    }

    /// The same for what [`Matrix::lines`] gives.
    #[inline]
    pub fn over_lines([first, rows, bytes, pitch]: [usize; 4], requests: usize) -> Self {
        if requests == 0 {
            return Self::default();
        }
        let (rows, bytes) =
            if pitch <= bytes { (1, (rows - 1) * pitch + bytes) } else { (rows, bytes) };
        // A row may then end in one more line.
        let is_askew = !(first | pitch).is_multiple_of(LINE_BYTES);
        let bytes = bytes.next_multiple_of(LINE_BYTES) + if is_askew { LINE_BYTES } else { 0 };
        Self(Cell::new(Cursor {
            next: first,
            step: (rows * bytes).div_ceil(requests).min(LINE_BYTES),
            row_end: first + bytes,
            gap: pitch.wrapping_sub(bytes),
            pitch,
            block_end: first + (rows - 1) * pitch + bytes,
        }))
    }

    /// For a kernel that keeps the cursor in registers, and hands it back with [`Self::resume_at`].
    #[inline(always)]
    pub fn cursor(&self) -> Cursor {
        self.0.get()
    }

    #[inline(always)]
    pub fn resume_at(&self, cursor: Cursor) {
        self.0.set(cursor);
    }

    /// The same for a kernel that does not look for the end of the block.
    pub fn resume_after(&self, cursor: Cursor) {
        let is_through = cursor.row_end > cursor.block_end;
        self.0.set(if is_through { Cursor::along(std::ptr::from_ref(self), 0) } else { cursor });
    }

    /// One whose requests all go to an address that is in cache.
    pub fn idle<T>(cached: *const T) -> Self {
        Self(Cell::new(Cursor::along(cached, 0)))
    }

    /// Whether there is more to ask for.
    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        self.0.get().step > 0
    }

    /// Itself, or `idle` once there is nothing more to ask for.
    #[inline(always)]
    pub fn or<'a>(&'a self, idle: &'a Cell<Cursor>) -> &'a Cell<Cursor> {
        if self.is_busy() { &self.0 } else { idle }
    }
}

/// A queue of blocks that the tiles prefetch, one after another.
#[derive(Default)]
pub struct Upcoming {
    blocks: [Lookahead; 5],
    current: Cell<usize>,
}

impl Upcoming {
    pub fn new<const N: usize>(blocks: [Option<Matrix>; N]) -> Self {
        let mut upcoming = Self::default();
        for (slot, block) in upcoming.blocks[..N].iter_mut().zip(blocks.iter().flatten()) {
            *slot = Lookahead::new(block, 1);
        }
        upcoming
    }

    /// The block that the next band prefetches. The queue moves on once a block has been fetched.
    #[inline]
    pub fn current(&self) -> &Lookahead {
        let index = self.current.get();
        if index + 1 < self.blocks.len() && self.blocks[index].0.get().step == 0 {
            self.current.set(index + 1);
        }
        &self.blocks[self.current.get()]
    }
}
