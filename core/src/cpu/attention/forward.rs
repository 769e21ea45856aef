//! A task takes a block of one head's queries through the blocks of keys.

use std::ops::Range;

use super::rows::{Running, Seen, add_rows, dots, hide};
use super::{Heads, Setting, decode};
use crate::base::Result;
use crate::cpu::block::Block;
use crate::cpu::elementwise::combine;
use crate::cpu::gemm::{MAX_BAND_ROWS, Multiply, Upcoming};
use crate::cpu::matrix::{Matrix, steps};
use crate::cpu::rows::Rows;
use crate::cpu::simd::{Real, Span};
use crate::cpu::softmax::scale;
use crate::cpu::strip::Strip;
use crate::cpu::workspace::{carve, carved_len};
use crate::cpu::{Cpu, TASK_COST};
use crate::ops::attention::{Attention, Sizes};
use crate::ops::elementwise::BinaryOp;

const QUERIES: usize = 192;
const KEYS: usize = 256;
/// Up to so many queries read keys and values where they lie: packing would cost more than it saves.
const FEW_QUERIES: usize = 3;

pub fn run<T: Real + Multiply>(cpu: &mut Cpu, op: &Attention) -> Result {
    if op.out.count() == 0 {
        return Ok(());
    }
    let simd = cpu.simd;
    let used_keys = op.used_keys.map(|used| Strip::whole(simd, &used));
    let setting = Setting { used_keys, ..Setting::new::<T>(simd, &op.inputs) };
    if decode::suits(op) {
        return decode::run(cpu, op, &setting);
    }
    let Sizes { batch, queries, heads, channels, .. } = setting.sizes;
    let (multiplier, rows, pitch) =
        (setting.multiplier, queries.min(QUERIES), Block::<T>::pitch_for(channels));
    let ([k_len, k_staging], [v_len, v_staging]) =
        (multiplier.packed_lens(channels, KEYS), multiplier.packed_lens(KEYS, channels));
    let lens = [
        rows * pitch,
        rows * pitch,
        k_len,
        v_len,
        k_staging.max(v_staging).max(KEYS * channels),
        multiplier.band_rows() * SCORE_PITCH,
        KEYS,
        KEYS,
    ];

    let (out, blocks) = (Heads::new(simd, &op.out), queries.div_ceil(QUERIES));
    let lse = op.lse.map(|lse| Rows::singles(simd, &lse));
    let weights =
        op.weights.filter(|weights| weights.count() > 0).map(|weights| Rows::last(simd, &weights));
    let count = batch * heads * blocks;
    // However few the queries, the keys and values have to be read.
    let together = (TASK_COST / ((rows + 3) * (setting.most_keys() + 16) * pitch / 4)).max(1);
    let tasks = count.div_ceil(together);
    let slots = cpu.workspace.slots::<T>(cpu.team.slots_for(tasks), carved_len(&lens))?;
    cpu.team.run(tasks, &|task, slot| {
        let [q, weighted, k_panels, v_panels, staging, scores, present, keeps] =
            carve(slots.get(slot), lens);
        for index in task * together..count.min((task + 1) * together) {
            // Under the causal mask the last block is the longest, and so goes first.
            let start = (blocks - 1 - index % blocks) * QUERIES;
            let sample = index / blocks / heads;
            let (head, group) = (index / blocks % heads, setting.group());
            let [k, v] = [&setting.k, &setting.v].map(|own| {
                own.start_of(sample, head / group, 1).filter(|_| (head + 1) % group == 0)
            });
            let next = [k, v, setting.q.start_of(sample, head, 1)];
            let own = start..queries.min(start + QUERIES);
            let task = Task {
                upcoming: if start == 0 { Upcoming::new(next) } else { Upcoming::default() },
                setting: &setting.of_sample(sample),
                sample,
                head,
                out: out.block(sample, head, own.clone()),
                queries: own,
                q: Block::new(q, pitch),
                weighted: Block::new(weighted, pitch),
                scores: Block::new(scores, SCORE_PITCH),
                k_panels,
                v_panels,
                staging,
                present,
                keeps,
            };
            let softmaxes = task.attend();
            task.store(&softmaxes, lse.as_ref());
            weights.iter().for_each(|weights| task.store_weights(&softmaxes, weights));
        }
    });
    Ok(())
}

/// No power of two, so that the rows of a band fall into different sets of the cache.
const SCORE_PITCH: usize = KEYS + 16;

/// Rows count from the task's first query.
struct Task<'a, T> {
    setting: &'a Setting,
    /// The next task's inputs.
    upcoming: Upcoming,
    sample: usize,
    head: usize,
    queries: Range<usize>,
    out: Matrix,
    q: Block<'a, T>,
    /// The values, weighted by the terms of the softmax so far.
    weighted: Block<'a, T>,
    /// Of one band of rows.
    scores: Block<'a, T>,
    k_panels: Span<'a, T>,
    v_panels: Span<'a, T>,
    staging: Span<'a, T>,
    present: Span<'a, T>,
    keeps: Span<'a, T>,
}

impl<T: Real + Multiply> Task<'_, T> {
    fn attend(&self) -> [Running<T>; QUERIES] {
        let Setting { simd, multiplier, sizes: Sizes { channels, .. }, .. } = *self.setting;
        self.q.load(&self.setting.q.block(self.sample, self.head, self.queries.clone()));
        self.weighted.clear(self.queries.len());
        let mut softmaxes = [Running::EMPTY; QUERIES];
        let mut seen = [Seen { count: 0, end: 0 }; MAX_BAND_ROWS];
        for keys in self.key_blocks() {
            let present = self.setting.presence(self.sample, &keys, self.present);
            let v =
                self.setting.v.block(self.sample, self.head / self.setting.group(), keys.clone());
            let hides = present.is_some()
                || self.reach(0, &keys) < keys.len()
                || self.skipped(self.queries.len() - 1, &keys) > 0;
            // A hidden weight is 0, which in a product of tiles would not stop a NaN.
            let is_tiled = !self.has_few_queries()
                && (!hides || Block::of(&v, self.staging).is_finite(simd, keys.len(), channels));
            let panels = is_tiled.then(|| multiplier.pack(&v, self.staging, self.v_panels));
            let values = (!is_tiled).then(|| Block::of(&v, self.v_panels));

            self.for_scores(&keys, present, &mut |band, reach| {
                if keys.start == 0 {
                    self.out.block(band.clone(), 0..channels).prefetch_for_writing();
                }
                for (seen, row) in seen.iter_mut().zip(band.clone()) {
                    *seen = Seen { count: self.reach(row, &keys), end: reach };
                }
                let weighted = self.weighted.from(band.start, 0);
                let scores = (&self.scores, &seen[..]);
                Running::extend(simd, &mut softmaxes[band.clone()], scores, Some(&weighted));
                for row in band.clone() {
                    let scores = self.scores.row(row - band.start, seen[row - band.start].count);
                    self.drop_out(row, &keys, scores);
                    if let Some(values) = &values {
                        // Added one by one to a large total, small terms would round away.
                        let sums = &self.staging[..channels];
                        sums.iter().for_each(|sum| sum.set(T::ZERO));
                        let rows = [values, &Block::new(sums, 0)];
                        add_rows(
                            simd,
                            (T::ONE, scores),
                            (self.skipped(row, &keys), present),
                            rows,
                            channels,
                        );
                        let weighted = self.weighted.row(row, channels);
                        combine(simd, BinaryOp::Add, weighted, sums, weighted);
                    }
                }
                if let Some(panels) = &panels {
                    multiplier.multiply_fetching(
                        [band.len(), channels, reach],
                        (T::ONE, &self.scores, panels),
                        (T::ONE, &weighted),
                        self.upcoming.current(),
                    );
                }
            });
        }
        softmaxes
    }

    /// Visits each band of rows that reaches any of the keys, with how many its last row does.
    fn for_scores(
        &self,
        keys: &Range<usize>,
        present: Option<Span<T>>,
        visit: &mut dyn FnMut(Range<usize>, usize),
    ) {
        let Setting { simd, multiplier, sizes: Sizes { channels, .. }, .. } = *self.setting;
        let (k, factor) = (
            self.setting.k.block(self.sample, self.head / self.setting.group(), keys.clone()),
            T::from_f64(self.setting.scale),
        );
        let panels = (!self.has_few_queries())
            .then(|| multiplier.pack(&k.transposed(), self.staging, self.k_panels));
        for band in steps(self.queries.len(), multiplier.band_rows()) {
            let reach = self.reach(band.end - 1, keys);
            if reach == self.skipped(band.start, keys) {
                continue;
            }
            let scores = |row: usize| self.scores.row(row - band.start, reach);
            match &panels {
                Some(panels) => multiplier.multiply_fetching(
                    [band.len(), reach, channels],
                    (factor, &self.q.from(band.start, 0), panels),
                    (T::ZERO, &self.scores),
                    self.upcoming.current(),
                ),
                None => {
                    let k = Block::of(&k, self.k_panels);
                    band.clone().for_each(|row| {
                        dots(simd, factor, [&self.q.repeating(row), &k], channels, scores(row))
                    });
                }
            }
            band.clone().for_each(|row| {
                hide(simd, scores(row), (self.skipped(row, keys), present), f64::NEG_INFINITY)
            });
            visit(band, reach);
        }
    }

    fn store(&self, softmaxes: &[Running<T>], lse: Option<&Rows>) {
        for (row, softmax) in softmaxes[..self.queries.len()].iter().enumerate() {
            let (weighted, out) = (self.weighted.row(row, self.out.cols), self.out.row(row));
            scale(self.setting.simd, weighted, softmax.normalizer(), out.target(weighted));
            out.commit(out.target(weighted));
            lse.iter().for_each(|lse| lse.row(self.row_number(row)).set(softmax.log_sum()));
        }
    }

    /// The scores are computed again, now that their sums are known.
    fn store_weights(&self, softmaxes: &[Running<T>], weights: &Rows) {
        let simd = self.setting.simd;
        self.scores.clear(1);
        for row in 0..self.queries.len() {
            let out = weights.row(self.row_number(row));
            steps(out.len(), KEYS).for_each(|keys| {
                out.slice(keys.clone()).store_from(self.scores.row(0, keys.len()))
            });
        }
        for keys in self.key_blocks() {
            let present = self.setting.presence(self.sample, &keys, self.present);
            self.for_scores(&keys, present, &mut |band, _| {
                for row in band.clone() {
                    let (whole, count) =
                        (self.scores.row(row - band.start, KEYS), self.reach(row, &keys));
                    softmaxes[row].repeat(simd, whole, Seen { count, end: count });
                    let scores = &whole[..count];
                    scale(simd, scores, softmaxes[row].normalizer(), scores);
                    self.drop_out(row, &keys, scores);
                    hide(simd, scores, (self.skipped(row, &keys), present), 0.0);
                    weights
                        .row(self.row_number(row))
                        .slice(keys.start..keys.start + scores.len())
                        .store_from(scores);
                }
            });
        }
    }

    fn drop_out(&self, row: usize, keys: &Range<usize>, weights: Span<T>) {
        if let Some(keeps) =
            self.setting.keeps(self.row_number(row), keys.start, &self.keeps[..weights.len()])
        {
            combine(self.setting.simd, BinaryOp::Mul, weights, keeps, weights);
        }
    }

    /// From the first row's window, as far as the last row reaches, and without padding.
    fn key_blocks(&self) -> impl Iterator<Item = Range<usize>> {
        let blocks = steps(self.reach(self.queries.len() - 1, &(0..self.setting.sizes.keys)), KEYS);
        let blocks = blocks.map(|keys| self.setting.unpadded(self.sample, keys, self.present));
        blocks.filter(|keys| self.skipped(0, keys) < keys.len())
    }

    fn skipped(&self, row: usize, keys: &Range<usize>) -> usize {
        self.setting.skipped(self.queries.start + row, keys)
    }

    fn reach(&self, row: usize, keys: &Range<usize>) -> usize {
        self.setting.reach(self.queries.start + row, keys)
    }

    fn row_number(&self, row: usize) -> usize {
        self.setting.row_number(self.sample, self.head, self.queries.start + row)
    }

    fn has_few_queries(&self) -> bool {
        self.queries.len() <= FEW_QUERIES
    }
}
