//! Mamba's inner loops. Each takes one state of a column of channels through a chunk, in registers.
//! The decays come from a loop of their own, whose constants then have the registers to themselves.

use std::f64::consts::LOG2_E;

use super::block::Block;
use super::tile::{Row, STEPS, Tile, columns, load, store};
use crate::cpu::simd::{Pair, Span, Vector, dispatch, math};

/// Several chains, which hide the latency of a step.
type Column<V> = Pair<<V as Vector>::Wide>;

/// A vector for each step. On the stack they would otherwise straddle cache lines.
#[repr(align(64))]
struct PerStep<V>([V; STEPS]);

impl<V: Vector> PerStep<V> {
    #[inline(always)]
    fn zeros() -> Self {
        Self([V::of(0.0); STEPS])
    }
}

/// Up to [`STEPS`] steps of a block.
#[derive(Clone, Copy)]
pub struct Steps<'a> {
    pub block: Block,
    /// A row for each state.
    pub a: Tile<'a>,
    pub delta: Tile<'a>,
    /// `delta x`.
    pub u: Tile<'a>,
    /// Both are (steps, states).
    pub b: Span<'a, f32>,
    pub c: Span<'a, f32>,
}

/// What a reverse pass reads and writes.
pub struct Gradients<'a> {
    pub dy: Tile<'a>,
    /// Of the states after the steps, and then of those before them.
    pub dh: Tile<'a>,
    /// These three are added to.
    pub du: Tile<'a>,
    pub ddelta: Tile<'a>,
    pub da: Tile<'a>,
    pub db: Span<'a, f32>,
    pub dc: Span<'a, f32>,
}

impl Steps<'_> {
    /// Moves `h` past the steps, and adds `c.h` of each to `y`.
    #[inline(never)]
    pub fn advance(self, h: Tile, y: Option<Tile>) {
        dispatch!(self.block.simd, advance::<f32>(self, h, y));
    }

    /// `h` has the states before the steps.
    #[inline(never)]
    pub fn reverse(self, h: Tile, gradients: &Gradients) {
        dispatch!(self.block.simd, reverse::<f32>(self, h, gradients));
    }

    /// The part of [`Self::reverse`] that leads to `du`, which needs no states.
    #[inline(never)]
    pub fn reverse_input(self, dy: Tile, dh: Tile, du: Tile) {
        dispatch!(self.block.simd, reverse_input::<f32>(self, dy, dh, du));
    }

    #[inline(always)]
    fn count(&self) -> usize {
        self.delta.len().min(STEPS)
    }

    /// Of `b` or `c`.
    #[inline(always)]
    fn splat<V: Vector<Lane = f32>>(&self, values: Span<f32>, step: usize, state: usize) -> V {
        V::splat(values[step * self.a.len() + state].get())
    }

    #[inline(always)]
    fn fill_decays<V: Vector<Lane = f32>>(&self, a: &Row, column: usize, decays: &mut [Column<V>]) {
        for part in 0..2 {
            let column = column + part * V::Wide::LANES;
            let rate = load::<V::Wide>(a, column) * Vector::of(LOG2_E);
            for (decay, delta) in decays.iter_mut().zip(self.delta) {
                decay.set_half(part, math::exp2_of_negative(rate * load(delta, column)));
            }
        }
    }
}

/// Adds the products of a column's channels to the lanes of one vector.
#[inline(always)]
fn add_across<V: Vector<Lane = f32>>(factors: Column<V>, row: &Row, column: usize, sum: &mut V) {
    let [low, high] = factors.halves();
    let products = low.mul_add(load(row, column), high * load(row, column + V::Wide::LANES));
    for first in (0..V::Wide::LANES).step_by(V::LANES) {
        // SAFETY: a vector is exactly its lanes, and these are some of them.
        *sum = *sum + unsafe { V::load((&raw const products).cast::<f32>().add(first)) };
    }
}

#[inline(always)]
fn advance<V: Vector<Lane = f32>>(steps: Steps, h: Tile, y: Option<Tile>) {
    let PerStep(decays) = &mut PerStep::<Column<V>>::zeros();
    let (u, y) = (&steps.u[..steps.count()], y.unwrap_or_default());
    for column in columns::<Column<V>>(steps.block.width) {
        for (n, (a, h)) in steps.a.iter().zip(h).enumerate() {
            steps.fill_decays::<V>(a, column, decays);
            let mut state = load::<Column<V>>(h, column);
            for (t, (decay, u)) in decays.iter().zip(u).enumerate() {
                state =
                    decay.mul_add(state, steps.splat::<Column<V>>(steps.b, t, n) * load(u, column));
                if let Some(y) = y.get(t) {
                    store(y, column, state.mul_add(steps.splat(steps.c, t, n), load(y, column)));
                }
            }
            store(h, column, state);
        }
    }
}

#[inline(always)]
fn reverse<V: Vector<Lane = f32>>(steps: Steps, h: Tile, gradients: &Gradients) {
    let (Gradients { dy, dh, du, ddelta, da, db, dc }, count) = (gradients, steps.count());
    let (u, dy, du, ddelta) = (&steps.u[..count], &dy[..count], &du[..count], &ddelta[..count]);
    let [PerStep(decays), PerStep(before)] = &mut [PerStep::<Column<V>>::zeros(), PerStep::zeros()];
    for (n, (a, h)) in steps.a.iter().zip(h).enumerate() {
        let [PerStep(db_lanes), PerStep(dc_lanes)] = &mut [PerStep::<V>::zeros(), PerStep::zeros()];
        for column in columns::<Column<V>>(steps.block.width) {
            steps.fill_decays::<V>(a, column, decays);
            let mut state = load::<Column<V>>(h, column);
            for t in 0..count {
                before[t] = state;
                let input = steps.splat::<Column<V>>(steps.b, t, n) * load(&u[t], column);
                state = decays[t].mul_add(state, input);
                add_across(state, &dy[t], column, &mut dc_lanes[t]);
            }
            let (a, mut dstate, mut drate) =
                (load(a, column), load::<Column<V>>(&dh[n], column), Column::<V>::of(0.0));
            for t in (0..count).rev() {
                dstate =
                    load::<Column<V>>(&dy[t], column).mul_add(steps.splat(steps.c, t, n), dstate);
                add_across(dstate, &u[t], column, &mut db_lanes[t]);
                store(
                    &du[t],
                    column,
                    dstate.mul_add(steps.splat(steps.b, t, n), load(&du[t], column)),
                );
                dstate = dstate * decays[t];
                let dexponent = dstate * before[t];
                drate = dexponent.mul_add(load(&steps.delta[t], column), drate);
                store(&ddelta[t], column, dexponent.mul_add(a, load(&ddelta[t], column)));
            }
            store(&dh[n], column, dstate);
            store(&da[n], column, drate + load(&da[n], column));
        }
        for t in 0..count {
            db[t * steps.a.len() + n].set(db_lanes[t].sum());
            dc[t * steps.a.len() + n].set(dc_lanes[t].sum());
        }
    }
}

#[inline(always)]
fn reverse_input<V: Vector<Lane = f32>>(steps: Steps, dy: Tile, dh: Tile, du: Tile) {
    let PerStep(decays) = &mut PerStep::<Column<V>>::zeros();
    let (dy, du) = (&dy[..steps.count()], &du[..steps.count()]);
    for column in columns::<Column<V>>(steps.block.width) {
        for (n, (a, dh)) in steps.a.iter().zip(dh).enumerate() {
            steps.fill_decays::<V>(a, column, decays);
            let mut dstate = load::<Column<V>>(dh, column);
            for t in (0..steps.count()).rev() {
                dstate =
                    load::<Column<V>>(&dy[t], column).mul_add(steps.splat(steps.c, t, n), dstate);
                store(
                    &du[t],
                    column,
                    dstate.mul_add(steps.splat(steps.b, t, n), load(&du[t], column)),
                );
                dstate = dstate * decays[t];
            }
            store(dh, column, dstate);
        }
    }
}
