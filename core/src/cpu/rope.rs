use std::cell::Cell;

use super::Cpu;
use super::block::Block;
use super::element::with_real;
use super::matrix::{Matrix, steps};
use super::rows::Rows;
use super::simd::{Real, Simd, Span, Vector, dispatch, each_part, math};
use super::strip::{STAGE, Stage};
use crate::base::Result;
use crate::ops::Checked;
use crate::ops::attention::MAX_HEAD_SIZE;
use crate::ops::rope::*;

impl Kernels for Cpu {
    fn rope(&mut self, op: Checked<Rope>) -> Result {
        if op.x.count() > 0 {
            with_real!(op.x.dtype(), T => rope::<T>(self, &op));
        }
        Ok(())
    }
}

fn rope<T: Real>(cpu: &mut Cpu, op: &Rope) {
    let (simd, shape) = (cpu.simd, op.x.shape());
    let (length, heads, channels) = (shape[1], shape[2], shape[3]);
    let pairs = op.rotation.turned(channels) / 2;
    let mut rates = [0.0; MAX_HEAD_SIZE / 2];
    for (pair, rate) in rates[..pairs].iter_mut().enumerate() {
        *rate = op.rotation.turns(pair, channels) * if op.inverse { -1.0 } else { 1.0 };
    }
    let [x, out] = [&op.x, &op.out].map(|view| Rows::last(simd, view));
    let positions =
        op.positions.map(|view| Rows::singles(simd, &view.stretched(&shape.without_last(2))));

    cpu.for_ranges(shape[0] * length, (heads + 4) * (channels + 32), &|tokens| {
        let stages = [Stage::<T>::new(), Stage::new()];
        let (together, all) = (STAGE / 2 / pairs.max(1), stages[0].span().split_at(STAGE / 2));
        let position = |token: usize| {
            positions.as_ref().map_or((token % length) as f64, |rows| rows.row(token).get())
        };
        for (index, token) in tokens.clone().enumerate() {
            // The angles of a single token are too few to keep the processor busy.
            if index.is_multiple_of(together) {
                let positions = (token..tokens.end.min(token + together)).map(position);
                angles(simd, &rates[..pairs], positions, [all.0, all.1]);
            }
            let [cosines, sines] =
                [all.0, all.1].map(|own| &own[index % together * pairs..][..pairs]);
            let rows = token * heads..(token + 1) * heads;
            // The heads of a token are evenly spaced.
            let (x, out) = (x.run(rows.clone()), out.run(rows));
            for own in steps(heads, STAGE / channels) {
                let both = [x, out].map(|all| all.block(own.clone(), 0..channels));
                turn_heads(op.rotation.pairing, both, [cosines, sines], stages[1].span());
            }
        }
    });
}

/// Turns some heads of one token. Those of another type are converted together, in the stage.
fn turn_heads<T: Real>(
    pairing: Pairing,
    [x, out]: [Matrix; 2],
    [cosines, sines]: [Span<T>; 2],
    stage: Span<T>,
) {
    let (simd, staged, turned) = (x.simd, Block::new(stage, x.cols), 2 * cosines.len());
    let [values, results] = [x, out].map(|own| own.direct::<T>().map(|_| Block::of(&own, &[])));
    if values.is_none() {
        staged.load(&x);
    }
    for head in 0..x.rows {
        let [x, out] = [values, results].map(|own| own.unwrap_or(staged).row(head, x.cols));
        match pairing {
            Pairing::Halves => dispatch!(simd, turn_halves::<T>(x, cosines, sines, out)),
            Pairing::Neighbours => turn_neighbours(simd, x, cosines, sines, out),
        }
        out[turned..].iter().zip(&x[turned..]).for_each(|(slot, kept)| slot.set(kept.get()));
    }
    if results.is_none() {
        out.copy_from::<T>(&staged.matrix(simd, x.rows, x.cols));
    }
}

/// In f64, where whole turns drop out exactly, so that a late position is as accurate as an early one.
fn angles<T: Real>(
    simd: Simd,
    rates: &[f64],
    positions: impl ExactSizeIterator<Item = f64>,
    outs: [Span<T>; 2],
) {
    #[inline(always)]
    fn with<V: Vector<Lane = f64>>(turns: Span<f64>, sines: Span<f64>) {
        each_part::<V>(
            turns.len(),
            #[inline(always)]
            |part| {
                let (cosine, sine) = math::cos_and_sin_turns(part.load::<V>(turns));
                part.store(turns, cosine);
                part.store(sines, sine);
            },
        );
    }
    let stage = Stage::<f64>::new();
    let len = positions.len() * rates.len();
    let (cosines, sines) = stage.span()[..2 * len].split_at(len);
    for (turns, position) in cosines.chunks(rates.len().max(1)).zip(positions) {
        turns.iter().zip(rates).for_each(|(slot, rate)| slot.set(rate * position));
    }
    dispatch!(simd, with::<f64>(cosines, sines));
    for (out, values) in outs.into_iter().zip([cosines, sines]) {
        out.iter().zip(values).for_each(|(slot, value)| slot.set(T::from_f64(value.get())));
    }
}

#[inline(always)]
fn turn_halves<V: Vector>(
    x: Span<V::Lane>,
    cosines: Span<V::Lane>,
    sines: Span<V::Lane>,
    out: Span<V::Lane>,
) {
    let pairs = cosines.len();
    each_part::<V>(
        pairs,
        #[inline(always)]
        |part| {
            let (a, b) = (part.load::<V>(x), part.load::<V>(&x[pairs..]));
            let (cosine, sine) = (part.load::<V>(cosines), part.load::<V>(sines));
            part.store(out, a.mul_add(cosine, -(b * sine)));
            part.store(&out[pairs..], a.mul_add(sine, b * cosine));
        },
    );
}

/// Loading a chunk before storing it lets the compiler vectorize this, in place too.
fn turn_neighbours<T: Real>(
    simd: Simd,
    x: Span<T>,
    cosines: Span<T>,
    sines: Span<T>,
    out: Span<T>,
) {
    #[inline(always)]
    fn turn<T: Real, const PAIRS: usize>(
        x: Span<T>,
        cosines: Span<T>,
        sines: Span<T>,
        out: Span<T>,
    ) {
        let ([x, out], [cosines, sines]) = (
            [x, out].map(|span| &span.as_chunks::<2>().0[..PAIRS]),
            [&cosines[..PAIRS], &sines[..PAIRS]],
        );
        let turned: [[T; 2]; PAIRS] = std::array::from_fn(|pair| {
            let ([a, b], cosine, sine) =
                (x[pair].each_ref().map(Cell::get), cosines[pair].get(), sines[pair].get());
            [a * cosine - b * sine, a * sine + b * cosine]
        });
        out.as_flattened()
            .iter()
            .zip(turned.as_flattened())
            .for_each(|(slot, value)| slot.set(*value));
    }
    let (pairs, whole) = (cosines.len(), cosines.len() / 8 * 8);
    simd.vectorize(
        #[inline(always)]
        move || {
            for pair in (0..whole).step_by(8) {
                turn::<T, 8>(&x[2 * pair..], &cosines[pair..], &sines[pair..], &out[2 * pair..]);
            }
            for pair in whole..pairs {
                turn::<T, 1>(&x[2 * pair..], &cosines[pair..], &sines[pair..], &out[2 * pair..]);
            }
        },
    );
}
