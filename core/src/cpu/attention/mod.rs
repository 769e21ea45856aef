//! Attention in blocks of queries and keys that fit the cache (Dao 2023). The blocks follow from the
//! shapes alone, so sharing them out changes no bit.

mod backward;
mod decode;
mod forward;
mod rows;

use std::ops::Range;

use super::Cpu;
use super::element::with_real;
use super::gemm::{Multiplier, Multiply};
use super::matrix::Matrix;
use super::random::keep_factors;
use super::rows::Rows;
use super::simd::{Real, Simd, Span};
use super::strip::Strip;
use crate::base::Result;
use crate::base::philox::Stream;
use crate::memory::View;
use crate::ops::Checked;
use crate::ops::attention::*;

impl Kernels for Cpu {
    fn attention(&mut self, op: Checked<Attention>) -> Result {
        with_real!(op.out.dtype(), T => forward::run::<T>(self, &op))
    }

    fn attention_backward(&mut self, op: Checked<AttentionBackward>) -> Result {
        with_real!(op.y.dtype(), T => backward::run::<T>(self, &op))
    }
}

/// A longer head has enough arithmetic for each row that waiting for memory matters little.
const FETCHED_ROWS: usize = 256;

/// An operand of (batch, length, heads, channels).
#[derive(Clone)]
struct Heads {
    first: Matrix,
    address: usize,
    counts: [usize; 2],
    steps: [usize; 2],
}

impl Heads {
    fn new(simd: Simd, view: &View) -> Self {
        let bytes = |axis: usize| {
            if view.count() > 0 {
                view.strides()[axis].wrapping_mul(view.dtype().size())
            } else {
                0
            }
        };
        Self {
            first: Matrix::of(simd, &view.swapped(1, 2)),
            address: view.address(),
            counts: [view.shape()[0], view.shape()[2]],
            steps: [bytes(0), bytes(2)],
        }
    }

    /// Some positions of one head.
    fn block(&self, sample: usize, head: usize, positions: Range<usize>) -> Matrix {
        assert!(sample < self.counts[0] && head < self.counts[1]);
        // SAFETY: that is where this head's matrix starts.
        let whole = unsafe {
            self.first.moved(self.address + sample * self.steps[0] + head * self.steps[1])
        };
        whole.block(positions, 0..whole.cols)
    }

    /// The first positions of the head that lies `distance` heads further on, in this or a later sample.
    /// A head's rows lie too far apart for the processor to fetch them in time by itself.
    fn start_of(&self, sample: usize, head: usize, distance: usize) -> Option<Matrix> {
        let (sample, head) =
            (sample + (head + distance) / self.counts[1], (head + distance) % self.counts[1]);
        (sample < self.counts[0])
            .then(|| self.block(sample, head, 0..self.first.rows.min(FETCHED_ROWS)))
    }
}

/// What every task of either pass knows.
#[derive(Clone)]
struct Setting {
    simd: Simd,
    multiplier: Multiplier,
    sizes: Sizes,
    q: Heads,
    k: Heads,
    v: Heads,
    key_mask: Option<Rows>,
    used_keys: Option<Strip>,
    causal: bool,
    window: usize,
    scale: f64,
    dropout: f64,
    stream: Stream,
}

impl Setting {
    fn new<T: Multiply>(simd: Simd, inputs: &Attended) -> Self {
        let offset = inputs.item_offset.map_or(0, |offset| Strip::whole(simd, &offset).get());
        let [q, k, v] = [&inputs.q, &inputs.k, &inputs.v].map(|view| Heads::new(simd, view));
        Self {
            simd,
            multiplier: Multiplier::new::<T>(simd, inputs.k.dtype()),
            sizes: inputs.sizes(),
            q,
            k,
            v,
            key_mask: inputs.key_mask.map(|mask| Rows::last(simd, &mask)),
            used_keys: None,
            causal: inputs.causal,
            window: inputs.window,
            scale: inputs.score_scale(),
            dropout: inputs.dropout,
            stream: Stream { item: inputs.stream.item.wrapping_add(offset), ..inputs.stream },
        }
    }

    /// The same, with only the keys that a cache holds for this sample.
    fn of_sample(&self, sample: usize) -> Self {
        let keys = self.used_keys.map_or(self.sizes.keys, |used| {
            let used: i64 = used.slice(sample..sample + 1).get();
            used.clamp(0, self.sizes.keys as i64) as usize
        });
        Self { sizes: Sizes { keys, ..self.sizes }, ..self.clone() }
    }

    /// The most keys that the queries of one sample see.
    fn most_keys(&self) -> usize {
        let seen = |own: Self| own.sizes.keys - own.skipped(0, &(0..own.sizes.keys));
        let samples = if self.used_keys.is_some() { self.sizes.batch } else { 1 };
        (0..samples).map(|sample| seen(self.of_sample(sample))).max().unwrap_or(0)
    }

    /// The query heads that share a key head.
    fn group(&self) -> usize {
        self.sizes.heads / self.sizes.key_heads
    }

    /// How many of the keys, from their first, the causal mask lets a query see.
    fn reach(&self, query: usize, keys: &Range<usize>) -> usize {
        match self.causal {
            true => (query + 1 + self.sizes.keys)
                .saturating_sub(self.sizes.queries + keys.start)
                .min(keys.len()),
            false => keys.len(),
        }
    }

    /// How many of the keys, from their first, lie before a query's window.
    fn skipped(&self, query: usize, keys: &Range<usize>) -> usize {
        let behind = self.window.saturating_add(self.sizes.queries + keys.start);
        let skipped = (query + 1 + self.sizes.keys).saturating_sub(behind).min(keys.len());
        if self.window == 0 { 0 } else { skipped }
    }

    /// A block of keys without the padding at its end, which is never read. It is empty if the mask
    /// hides all of them.
    fn unpadded<T: Real>(
        &self,
        sample: usize,
        keys: Range<usize>,
        buffer: Span<T>,
    ) -> Range<usize> {
        let Some(present) = self.presence(sample, &keys, buffer) else { return keys };
        let len = present.iter().rposition(|flag| flag.get() != T::ZERO).map_or(0, |last| last + 1);
        keys.start..keys.start + len
    }

    /// The key mask as floats, if it hides any of these keys.
    fn presence<'a, T: Real>(
        &self,
        sample: usize,
        keys: &Range<usize>,
        buffer: Span<'a, T>,
    ) -> Option<Span<'a, T>> {
        let present = &buffer[..keys.len()];
        self.key_mask.as_ref()?.row(sample).slice(keys.clone()).load_into(present);
        present.iter().any(|flag| flag.get() == T::ZERO).then_some(present)
    }

    /// Of a query among those of all samples and heads.
    fn row_number(&self, sample: usize, head: usize, query: usize) -> usize {
        (sample * self.sizes.heads + head) * self.sizes.queries + query
    }

    /// The dropout's factors for a row's weights from `first_key` on, if there is dropout.
    fn keeps<'a, T: Real>(
        &self,
        row_number: usize,
        first_key: usize,
        factors: Span<'a, T>,
    ) -> Option<Span<'a, T>> {
        (self.dropout > 0.0).then(|| {
            let first = (row_number as u64)
                .wrapping_mul(self.sizes.keys as u64)
                .wrapping_add(first_key as u64);
            keep_factors(self.simd, self.stream, first, self.dropout, factors);
            factors
        })
    }
}
