//! The forward pass for a few queries, which is bound by reading the keys and values. A task takes a
//! stretch of them where they lie, for all heads that share them, and the stretches are then merged.

use half::{bf16, f16};

use super::rows::{Running, Seen};
use super::{Heads, Setting};
use crate::base::{Dtype, Result};
use crate::cpu::block::Block;
use crate::cpu::matrix::{Dense, Matrix, steps};
use crate::cpu::rows::Rows;
use crate::cpu::simd::{Simd, Span, Vector, Widen, dispatch, map_chunks, prefetch_bytes};
use crate::cpu::softmax::scale;
use crate::cpu::strip::Stage;
use crate::cpu::{Cpu, Split};
use crate::ops::attention::{Attention, MAX_HEAD_SIZE, Sizes};

const MAX_QUERIES: usize = 3;
const STRETCH: usize = 256;
/// The heads whose sums are in registers together.
const HEADS: usize = 4;
/// The channels of a pair of the widest vectors.
const CHANNELS: usize = 32;
/// How many keys ahead memory is asked for.
const LOOKAHEAD: usize = 16;

pub fn suits(op: &Attention) -> bool {
    let (inputs, Sizes { queries, channels, .. }) = (&op.inputs, op.inputs.sizes());
    let is_plain = inputs.key_mask.or(op.weights).is_none() && inputs.dropout == 0.0;
    is_plain
        && queries <= MAX_QUERIES
        && channels.is_multiple_of(CHANNELS)
        && inputs.q.dtype() != Dtype::F64
        && [inputs.k, inputs.v].iter().all(|view| view.strides()[3] == 1)
}

pub fn run(cpu: &mut Cpu, op: &Attention, setting: &Setting) -> Result {
    let (simd, group) = (cpu.simd, setting.group());
    let Sizes { batch, queries, heads, key_heads, channels, .. } = setting.sizes;
    let most_keys = setting.most_keys();
    let (stretches, rows) = (most_keys.div_ceil(STRETCH).max(1), batch * heads * queries);
    let totals = cpu.shared_workspace.slots::<f32>(rows, stretches * channels)?;
    let softmaxes = cpu.tables.slots::<Running<f32>>(rows, stretches)?;

    let cost = most_keys.min(STRETCH) * (group + 1) * (channels + 8);
    let split = Split::new(&cpu.team, batch * key_heads * stretches * queries, cost);
    cpu.team.run(split.tasks, &|task, _| {
        const { assert!(HEADS * MAX_HEAD_SIZE <= 1024 && HEADS * STRETCH <= 1024) };
        let stages = [Stage::new(), Stage::new(), Stage::new()];
        let [q, weighted] = [0, 1].map(|index| Block::new(stages[index].span(), channels));
        let scores = Block::new(stages[2].span(), STRETCH);
        for index in split.range(task) {
            let (query, stretch, unit) =
                (index % queries, index / queries % stretches, index / queries / stretches);
            let (sample, key_head) = (unit / key_heads, unit % key_heads);
            let setting = setting.of_sample(sample);
            let keys = setting.sizes.keys;
            let start = keys.min(setting.skipped(0, &(0..keys)) + stretch * STRETCH);
            let all = start..keys.min(start + STRETCH);
            let seen = start + setting.skipped(query, &all)..start + setting.reach(query, &all);
            let [k, v] =
                [&setting.k, &setting.v].map(|own| own.block(sample, key_head, seen.clone()));
            for members in steps(group, group.div_ceil(group.div_ceil(HEADS))) {
                let heads = key_head * group + members.start..key_head * group + members.end;
                for (row, head) in heads.clone().enumerate() {
                    q.from(row, 0).load(&setting.q.block(sample, head, query..query + 1));
                }
                let mut running = [Running::EMPTY; HEADS];
                let running = &mut running[..heads.len()];
                let work = Work { scale: setting.scale as f32, q, scores, weighted };
                match k.dtype() {
                    Dtype::F16 => work.attend::<f16>(simd, [&k, &v], running),
                    Dtype::Bf16 => work.attend::<bf16>(simd, [&k, &v], running),
                    _ => work.attend::<f32>(simd, [&k, &v], running),
                }
                for (row, head) in heads.enumerate() {
                    let (number, sums) =
                        (setting.row_number(sample, head, query), weighted.row(row, channels));
                    softmaxes.get(number)[stretch].set(running[row]);
                    map_chunks(
                        sums,
                        sums,
                        &totals.get(number)[stretch * channels..][..channels],
                        |sum, _| sum,
                    );
                }
            }
        }
    });

    let (out, lse) = (Heads::new(simd, &op.out), op.lse.map(|lse| Rows::singles(simd, &lse)));
    let split = Split::new(&cpu.team, rows, stretches * (channels + 64));
    cpu.team.run(split.tasks, &|task, _| {
        for number in split.range(task) {
            let (parts, query) = (softmaxes.get(number), number % queries);
            let whole = Running::merged(parts.iter().map(|part| part.get()));
            let (sums, rest) = totals.get(number).split_at(channels);
            scale(simd, sums, parts[0].get().share_of(&whole), sums);
            for (part, terms) in parts[1..].iter().zip(rest.chunks(channels)) {
                let share = part.get().share_of(&whole) as f32;
                map_chunks(sums, terms, sums, |sum, term| sum + share * term);
            }
            let (sample, head) = (number / queries / heads, number / queries % heads);
            out.block(sample, head, query..query + 1).row(0).store_from(sums);
            lse.iter().for_each(|lse| lse.row(number).set(whole.log_sum()));
        }
    });
    Ok(())
}

/// A row for each of the heads at hand.
struct Work<'a> {
    scale: f32,
    q: Block<'a, f32>,
    scores: Block<'a, f32>,
    /// The values, weighted by the terms of the softmax.
    weighted: Block<'a, f32>,
}

impl Work<'_> {
    /// The keys and values are stored as `S`.
    fn attend<S: Widen<f32>>(
        &self,
        simd: Simd,
        [k, v]: [&Matrix; 2],
        running: &mut [Running<f32>],
    ) {
        let (heads, count) = (running.len(), k.rows);
        let [k, v] =
            [k, v].map(|own| own.stored_as::<S>(own.dtype()).expect("channels are contiguous"));
        // SAFETY: there are so many keys and values, whose channels are whole pairs of vectors.
        unsafe { dispatch!(simd, score_keys::<f32>(self, heads, [k, v], count)) };
        Running::extend(simd, running, (&self.scores, &[Seen { count, end: count }; HEADS]), None);
        // SAFETY: as above.
        unsafe { dispatch!(simd, add_values::<f32>(self, heads, v, count)) };
    }
}

macro_rules! for_heads {
    ($heads:expr, $kernel:ident::<$vector:ty>($($argument:expr),+)) => {
        match $heads {
            1 => $kernel::<$vector, _, 1>($($argument),+),
            2 => $kernel::<$vector, _, 2>($($argument),+),
            3 => $kernel::<$vector, _, 3>($($argument),+),
            _ => $kernel::<$vector, _, HEADS>($($argument),+),
        }
    };
}

fn first_of(span: Span<f32>) -> *mut f32 {
    span.as_ptr() as *mut f32
}

/// The values are fetched meanwhile.
#[inline(always)]
unsafe fn score_keys<V: Vector<Lane = f32>>(
    work: &Work,
    heads: usize,
    rows: [Dense<impl Widen<f32>>; 2],
    count: usize,
) {
    #[inline(always)]
    unsafe fn with<V: Vector<Lane = f32>, S: Widen<f32>, const ROWS: usize>(
        work: &Work,
        [k, v]: [Dense<S>; 2],
        count: usize,
    ) {
        let (channels, q, scores) =
            (work.q.pitch(), first_of(work.q.span), first_of(work.scores.span));
        for first in (0..count).step_by(2) {
            // An odd last key is taken twice.
            let (keys, mut sums) = ([first, (first + 1).min(count - 1)], [[V::of(0.0); ROWS]; 2]);
            for key in keys {
                prefetch_bytes(
                    k.from(key + LOOKAHEAD, 0).first as usize,
                    channels * size_of::<S>(),
                );
                prefetch_bytes(v.from(key, 0).first as usize, channels * size_of::<S>());
            }
            // SAFETY: the caller vouches for the keys, and the blocks have these rows.
            unsafe {
                for channel in (0..channels).step_by(V::LANES) {
                    let both: [V; 2] = [
                        S::load(k.from(keys[0], channel).first),
                        S::load(k.from(keys[1], channel).first),
                    ];
                    for row in 0..ROWS {
                        let q = V::load(q.add(row * channels + channel));
                        for (sums, k) in sums.iter_mut().zip(both) {
                            sums[row] = q.mul_add(k, sums[row]);
                        }
                    }
                }
                for (key, sums) in keys.into_iter().zip(sums) {
                    for (row, sum) in sums.into_iter().enumerate() {
                        *scores.add(row * STRETCH + key) = work.scale * sum.sum();
                    }
                }
            }
        }
    }
    // SAFETY: the caller vouches for the keys.
    unsafe { for_heads!(heads, with::<V>(work, rows, count)) }
}

#[inline(always)]
unsafe fn add_values<V: Vector<Lane = f32>>(
    work: &Work,
    heads: usize,
    v: Dense<impl Widen<f32>>,
    count: usize,
) {
    #[inline(always)]
    unsafe fn with<V: Vector<Lane = f32>, S: Widen<f32>, const ROWS: usize>(
        work: &Work,
        v: Dense<S>,
        count: usize,
    ) {
        let (channels, terms, out) =
            (work.q.pitch(), first_of(work.scores.span), first_of(work.weighted.span));
        for channel in (0..channels).step_by(V::LANES) {
            let mut sums = [V::of(0.0); ROWS];
            // SAFETY: the caller vouches for the values, and the blocks have these rows.
            unsafe {
                for key in 0..count {
                    let value: V = S::load(v.from(key, channel).first);
                    for (row, sum) in sums.iter_mut().enumerate() {
                        *sum = V::splat(*terms.add(row * STRETCH + key)).mul_add(value, *sum);
                    }
                }
                for (row, sum) in sums.into_iter().enumerate() {
                    sum.store(out.add(row * channels + channel));
                }
            }
        }
    }
    // SAFETY: the caller vouches for the values.
    unsafe { for_heads!(heads, with::<V::Wide>(work, v, count)) }
}
