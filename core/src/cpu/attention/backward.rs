//! A task takes blocks of one key head's keys through the blocks of queries that read them. With
//! few heads, the queries' gradients get tasks of their own, which repeat the scores to the bit.

use std::ops::Range;

use super::rows::{Seen, add_rows, differentiate, dots, hide};
use super::{Heads, Setting};
use crate::base::Result;
use crate::cpu::Cpu;
use crate::cpu::block::Block;
use crate::cpu::elementwise::store_gradient;
use crate::cpu::gemm::{Multiply, Panels, Upcoming};
use crate::cpu::matrix::{Matrix, steps};
use crate::cpu::rows::Rows;
use crate::cpu::simd::{Real, Span};
use crate::cpu::strip::Stage;
use crate::cpu::workspace::{carve, carved_len};
use crate::ops::WriteMode;
use crate::ops::attention::{AttentionBackward, Sizes};

const QUERIES: usize = 96;
const KEYS: usize = 128;
/// No power of two, so that a column of a tile spreads over the sets of the cache.
const SCORE_PITCH: usize = KEYS + 16;

struct Pass {
    setting: Setting,
    y: Heads,
    dy: Heads,
    lse: Rows,
    mode: WriteMode,
    /// Of q, k and v.
    gradients: [Option<Heads>; 3],
}

pub fn run<T: Real + Multiply>(cpu: &mut Cpu, op: &AttentionBackward) -> Result {
    let simd = cpu.simd;
    let setting = Setting::new::<T>(simd, &op.inputs);
    let Sizes { batch, queries, keys, key_heads, channels, .. } = setting.sizes;
    if op.y.count() == 0 && op.inputs.k.count() == 0 {
        return Ok(());
    }
    let (multiplier, group, pitch) =
        (setting.multiplier, setting.group(), Block::<T>::pitch_for(channels));
    let pass = Pass {
        setting,
        y: Heads::new(simd, &op.y),
        dy: Heads::new(simd, &op.dy),
        lse: Rows::singles(simd, &op.lse),
        mode: op.mode,
        gradients: [op.dq, op.dk, op.dv].map(|view| view.map(|view| Heads::new(simd, &view))),
    };

    // Splitting costs seven products where five would do.
    let (units, threads) = (batch * key_heads, cpu.team.threads());
    let splits = 5 * units.div_ceil(threads) * threads > 7 * units;
    let (key_blocks, query_blocks) = (keys.div_ceil(KEYS), queries.div_ceil(QUERIES));
    let per_unit = if splits { key_blocks + query_blocks } else { 1 };
    let dq_rows = if op.dq.is_none() {
        0
    } else if splits {
        queries.min(QUERIES)
    } else {
        queries
    };

    let ([across, across_staging], [along, along_staging]) =
        (multiplier.packed_lens(channels, KEYS), multiplier.packed_lens(KEYS, channels));
    let (key_rows, query_rows, tile) = (KEYS * pitch, QUERIES * pitch, QUERIES * SCORE_PITCH);
    let staging = across_staging.max(along_staging).max(key_rows);
    let lens = [
        across,
        across,
        along,
        staging,
        KEYS,
        KEYS,
        key_rows,
        key_rows,
        query_rows,
        query_rows,
        query_rows,
        tile,
        tile,
        group * dq_rows * pitch,
    ];
    let tasks = units * per_unit;
    let slots = cpu.workspace.slots::<T>(cpu.team.slots_for(tasks), carved_len(&lens))?;
    cpu.team.run(tasks, &|task, slot| {
        let [
            k_across,
            v_across,
            k_along,
            staging,
            present,
            keeps,
            dk,
            dv,
            q,
            dy,
            y,
            weights,
            slopes,
            dq,
        ] = carve(slots.get(slot), lens);
        let [dk, dv, q, dy, dq] = [dk, dv, q, dy, dq].map(|span| Block::new(span, pitch));
        let [weights, slopes] = [weights, slopes].map(|span| Block::new(span, SCORE_PITCH));
        let (unit, part) = (task / per_unit, task % per_unit);
        let block =
            |index: usize, size: usize, len: usize| index * size..len.min((index + 1) * size);
        let (keys, queries, for_keys, for_queries) = match part.checked_sub(key_blocks) {
            _ if !splits => (0..keys, 0..queries, true, true),
            None => (block(part, KEYS, keys), 0..queries, true, false),
            Some(part) => (0..keys, block(part, QUERIES, queries), false, true),
        };
        Task {
            pass: &pass,
            sample: unit / key_heads,
            key_head: unit % key_heads,
            wanted: [
                for_queries && op.dq.is_some(),
                for_keys && op.dk.is_some(),
                for_keys && op.dv.is_some(),
            ],
            packed: [k_across, v_across, k_along],
            staging,
            present,
            keeps,
            q,
            dy,
            y,
            weights,
            slopes,
            dq,
            dk,
            dv,
        }
        .run(keys, queries);
    });
    Ok(())
}

impl Pass {
    fn store<T: Real>(&self, sums: &Block<T>, out: &Matrix) {
        if self.mode == WriteMode::Overwrite {
            return out.copy_from::<T>(&sums.matrix(out.simd, out.rows, out.cols));
        }
        let stage = Stage::new();
        for row in 0..out.rows {
            store_gradient(
                out.simd,
                self.mode,
                sums.row(row, out.cols),
                &out.row(row),
                stage.span(),
            );
        }
    }
}

struct Task<'a, T> {
    pass: &'a Pass,
    sample: usize,
    key_head: usize,
    /// Whether it computes dq, dk and dv.
    wanted: [bool; 3],
    /// For the panels of [`Keys`].
    packed: [Span<'a, T>; 3],
    staging: Span<'a, T>,
    present: Span<'a, T>,
    keeps: Span<'a, T>,
    q: Block<'a, T>,
    dy: Block<'a, T>,
    /// For the output, if it has to be converted, and afterwards for packing the queries.
    y: Span<'a, T>,
    weights: Block<'a, T>,
    /// The gradients of the scores.
    slopes: Block<'a, T>,
    /// The task's queries, head after head.
    dq: Block<'a, T>,
    dk: Block<'a, T>,
    dv: Block<'a, T>,
}

/// A block of keys, ready to be multiplied.
struct Keys<'a, T> {
    range: Range<usize>,
    present: Option<Span<'a, T>>,
    k_transposed: Panels<'a, T>,
    v_transposed: Panels<'a, T>,
    k: Panels<'a, T>,
    rows: Block<'a, T>,
    is_finite: bool,
}

impl<'a, T: Real + Multiply> Task<'a, T> {
    fn run(&self, keys: Range<usize>, queries: Range<usize>) {
        let (Pass { setting, gradients, .. }, sample) = (self.pass, self.sample);
        let [dq, dk, dv] =
            [0, 1, 2].map(|which| gradients[which].as_ref().filter(|_| self.wanted[which]));
        if self.wanted == [false; 3] {
            return;
        }
        let heads = (self.key_head * setting.group()..).zip(0..setting.group());
        let blocks = |range: &Range<usize>, size: usize| {
            let end = range.end;
            range.clone().step_by(size).map(move |start| start..end.min(start + size))
        };
        dq.iter().for_each(|_| self.dq.clear(setting.group() * queries.len()));

        for range in blocks(&keys, KEYS) {
            self.dk.clear(range.len());
            self.dv.clear(range.len());
            let (mut keys, used) = (None, setting.unpadded(sample, range.clone(), self.present));
            for (head, member) in heads.clone() {
                let upcoming =
                    if range.start == 0 { self.upcoming(head) } else { Upcoming::default() };
                for block in blocks(&queries, QUERIES).filter(|block| {
                    setting.reach(block.end - 1, &used) > setting.skipped(block.start, &used)
                }) {
                    let keys = keys.get_or_insert_with(|| self.prepare(used.clone()));
                    self.compute_slopes(keys, head, &block, &upcoming);
                    let dq = dq.map(|_| {
                        self.dq.from(member * queries.len() + block.start - queries.start, 0)
                    });
                    self.accumulate(keys, head, &block, dq.as_ref(), &upcoming);
                }
            }
            for (out, sums) in [(dk, &self.dk), (dv, &self.dv)] {
                out.iter().for_each(|out| {
                    self.pass.store(sums, &out.block(sample, self.key_head, range.clone()))
                });
            }
        }
        for (head, member) in heads {
            dq.iter().for_each(|out| {
                self.pass.store(
                    &self.dq.from(member * queries.len(), 0),
                    &out.block(sample, head, queries.clone()),
                )
            });
        }
    }

    /// The inputs of the next head.
    fn upcoming(&self, head: usize) -> Upcoming {
        let Pass { setting, y, dy, .. } = self.pass;
        let ends_group = (head + 1).is_multiple_of(setting.group());
        let [k, v] = [&setting.k, &setting.v]
            .map(|heads| heads.start_of(self.sample, self.key_head, 1).filter(|_| ends_group));
        let [q, dy, y] = [&setting.q, dy, y].map(|heads| heads.start_of(self.sample, head, 1));
        Upcoming::new([k, v, q, dy, y])
    }

    /// Asks for some rows of the gradient of q, k or v, which will be stored.
    fn claim(&self, which: usize, head: usize, rows: Range<usize>) {
        if let Some(gradient) = &self.pass.gradients[which] {
            gradient.block(self.sample, head, rows).prefetch_for_writing();
        }
    }

    fn prepare(&self, range: Range<usize>) -> Keys<'a, T> {
        let setting = &self.pass.setting;
        let [k, v] = [&setting.k, &setting.v]
            .map(|heads| heads.block(self.sample, self.key_head, range.clone()));
        let pack = |matrix: Matrix, which: usize| {
            setting.multiplier.pack(&matrix, self.staging, self.packed[which])
        };
        let (k_transposed, v_transposed, panels) =
            (pack(k.transposed(), 0), pack(v.transposed(), 1), pack(k, 2));
        let rows = Block::of(&k, self.staging);
        Keys {
            present: setting.presence(self.sample, &range, self.present),
            k_transposed,
            v_transposed,
            k: panels,
            rows,
            is_finite: rows.is_finite(setting.simd, k.rows, k.cols),
            range,
        }
    }

    /// Fills `weights` and `slopes`, with zeros for what is hidden but lies within a band's reach.
    fn compute_slopes(
        &self,
        keys: &Keys<T>,
        head: usize,
        queries: &Range<usize>,
        upcoming: &Upcoming,
    ) {
        let Pass { setting, y, dy, lse, .. } = self.pass;
        let (simd, multiplier, factor) =
            (setting.simd, setting.multiplier, T::from_f64(setting.scale));
        self.q.load(&setting.q.block(self.sample, head, queries.clone()));
        self.dy.load(&dy.block(self.sample, head, queries.clone()));
        let y = Block::of(&y.block(self.sample, head, queries.clone()), self.y);
        let stage = Stage::new();
        let expected = &stage.span()[..queries.len()];
        dots(simd, T::ONE, [&self.dy, &y], setting.sizes.channels, expected);
        for band in steps(queries.len(), multiplier.band_rows()) {
            let sizes = [
                band.len(),
                setting.reach(queries.start + band.end - 1, &keys.range),
                setting.sizes.channels,
            ];
            let (q, weights) = (self.q.from(band.start, 0), self.weights.from(band.start, 0));
            let (dy, slopes) = (self.dy.from(band.start, 0), self.slopes.from(band.start, 0));
            multiplier.multiply_fetching(
                sizes,
                (factor, &q, &keys.k_transposed),
                (T::ZERO, &weights),
                upcoming.current(),
            );
            multiplier.multiply_fetching(
                sizes,
                (T::ONE, &dy, &keys.v_transposed),
                (T::ZERO, &slopes),
                upcoming.current(),
            );
            for row in band {
                let (query, len) = (queries.start + row, keys.range.len());
                let (reach, number) = (
                    setting.reach(query, &keys.range),
                    setting.row_number(self.sample, head, query),
                );
                let rows = [self.weights.row(row, KEYS), self.slopes.row(row, KEYS)];
                let keeps = setting.keeps(number, keys.range.start, &self.keeps[..reach]);
                let seen = Seen { count: reach, end: len.min(reach + multiplier.band_rows() - 1) };
                differentiate(
                    simd,
                    [lse.row(number).get(), expected[row].get()],
                    keeps,
                    rows,
                    seen,
                );
                let hidden = (setting.skipped(query, &keys.range), keys.present);
                rows.iter().for_each(|row| hide(simd, &row[..reach], hidden, 0.0));
            }
        }
    }

    fn accumulate(
        &self,
        keys: &Keys<T>,
        head: usize,
        queries: &Range<usize>,
        dq: Option<&Block<T>>,
        upcoming: &Upcoming,
    ) {
        let setting = &self.pass.setting;
        let (simd, multiplier, channels) =
            (setting.simd, setting.multiplier, setting.sizes.channels);
        let (factor, rows) = (T::from_f64(setting.scale), queries.len());
        let reach = |row: usize| setting.reach(queries.start + row, &keys.range);
        let skipped = |row: usize| setting.skipped(queries.start + row, &keys.range);
        let for_keys = [
            (1, factor, self.slopes, self.q, self.dk),
            (2, T::ONE, self.weights, self.dy, self.dv),
        ];
        let for_keys = for_keys.iter().filter(|(which, ..)| self.wanted[*which]);

        // The zeros of what is hidden would not stop a NaN in a product of tiles.
        let hides = keys.present.is_some() || reach(0) < keys.range.len() || skipped(rows - 1) > 0;
        if hides
            && !(keys.is_finite
                && [self.q, self.dy].iter().all(|block| block.is_finite(simd, rows, channels)))
        {
            for row in 0..rows {
                let slopes = self.slopes.row(row, reach(row));
                dq.iter().for_each(|dq| {
                    add_rows(
                        simd,
                        (factor, slopes),
                        (skipped(row), keys.present),
                        [&keys.rows, &dq.repeating(row)],
                        channels,
                    )
                });
                for (_, factor, tile, from, to) in for_keys.clone() {
                    add_rows(
                        simd,
                        (*factor, tile.row(row, reach(row))),
                        (skipped(row), keys.present),
                        [&from.repeating(row), to],
                        channels,
                    );
                }
            }
            return;
        }

        for band in steps(rows, multiplier.band_rows()) {
            let (sizes, slopes) =
                ([band.len(), channels, reach(band.end - 1)], self.slopes.from(band.start, 0));
            dq.iter().for_each(|dq| {
                if keys.range.start == 0 {
                    self.claim(0, head, queries.start + band.start..queries.start + band.end);
                }
                multiplier.multiply_fetching(
                    sizes,
                    (factor, &slopes, &keys.k),
                    (T::ONE, &dq.from(band.start, 0)),
                    upcoming.current(),
                )
            });
        }
        let is_last =
            queries.end == setting.sizes.queries && (head + 1).is_multiple_of(setting.group());
        for (which, factor, tile, from, to) in for_keys {
            let mut first = 0;
            for band in steps(reach(rows - 1), multiplier.band_rows()) {
                if is_last {
                    let start = keys.range.start;
                    self.claim(*which, self.key_head, start + band.start..start + band.end);
                }
                first += (first..rows).take_while(|&row| reach(row) <= band.start).count();
                let (tile, from) = (
                    tile.from(first, band.start).transposed(),
                    multiplier.for_one_use(&from.from(first, 0), [rows - first, channels], self.y),
                );
                multiplier.multiply_fetching(
                    [band.len(), channels, rows - first],
                    (*factor, &tile, &from),
                    (T::ONE, &to.from(band.start, 0)),
                    upcoming.current(),
                );
            }
        }
    }
}
