use std::cell::Cell;

use bytemuck::Pod;

use super::Cpu;
use super::element::with_real;
use super::simd::{Real, Simd, Span, Vector, copy_past_caches, dispatch, each_part, map_vectors};
use super::strip::{Stage, Strip};
use crate::base::{Dtype, Result};
use crate::memory::View;
use crate::ops::Checked;
use crate::ops::update::*;

/// An update of so many weights would push their half copy out of the cache before that is read.
const STREAMED_ELEMENTS: usize = 512 << 10;

impl Kernels for Cpu {
    fn update(&mut self, op: Checked<Update>) -> Result {
        if read::<f64>(self.simd, &op.gate) != 0.0 {
            with_real!(op.weights.dtype(), T => update::<T>(self, &op));
        }
        Ok(())
    }
}

/// Reads a struct of f64.
pub(super) fn read<S: Pod>(simd: Simd, view: &View) -> S {
    let mut numbers = S::zeroed();
    let cells =
        Cell::from_mut(bytemuck::cast_slice_mut::<S, f64>(std::slice::from_mut(&mut numbers)));
    Strip::whole(simd, view).load_into(cells.as_slice_of_cells());
    numbers
}

/// Reads weights that may have a master copy; see [`expect_master`]. The caller must write the
/// weights afterwards, because they serve to round the master values.
pub(super) fn read_weights<'a, T: Real>(
    simd: Simd,
    weights: &'a Strip,
    master: Option<&Strip>,
    stage: &'a Stage<T>,
) -> Span<'a, T> {
    #[inline(always)]
    fn choose<V: Vector>(stored: Span<V::Lane>, exact: Span<V::Lane>, rounded: Span<V::Lane>) {
        map_vectors(
            [stored, exact, rounded],
            stored,
            #[inline(always)]
            |[stored, exact, rounded]: [V; 3]| V::select(rounded.equal(stored), exact, stored),
        );
    }
    let stored = weights.read(stage.span());
    if let Some(master) = master {
        let stages = [Stage::<T>::new(), Stage::new()];
        let exact = master.read(stages[0].span());
        weights.store_from(exact);
        let rounded = weights.read(stages[1].span());
        dispatch!(simd, choose::<T>(stored, exact, rounded));
    }
    stored
}

fn update<T: Real>(cpu: &mut Cpu, op: &Update) {
    let simd = cpu.simd;
    let coefficients: Coefficients = read(simd, &op.coefficients);
    let scale = op.gradient_scale.map_or(1.0, |scale| read(simd, &scale));
    let factor = coefficients.gradient_factor(read(simd, &op.gradient_norm), scale);

    let [master, half_copy, first, second] = [&op.master, &op.half_copy, &op.first, &op.second]
        .map(|view| view.as_ref().unwrap_or(&op.weights));
    let views = [&op.weights, &op.gradient, master, half_copy, first, second];
    cpu.for_strips(views, 4, &|[weights, gradient, master, half_copy, first, second]| {
        let stages = [Stage::<T>::new(), Stage::new(), Stage::new(), Stage::new()];
        let master = op.master.is_some().then_some(&master);
        let results = read_weights(simd, &weights, master, &stages[0]);
        let gradient = gradient.read(stages[1].span());
        let first_values = op.first.is_some().then(|| first.read(stages[2].span()));
        let second_values = op.second.is_some().then(|| second.read(stages[3].span()));
        dispatch!(
            simd,
            step::<T>(coefficients, factor, gradient, results, first_values, second_values)
        );
        weights.commit(results);
        master.inspect(|master| master.commit(results));
        op.half_copy.inspect(|all| match all.count() >= STREAMED_ELEMENTS && all.is_packed() {
            true => stream_halves(simd, results, &half_copy, all.dtype()),
            false => half_copy.store_from(results),
        });
        first_values.iter().for_each(|values| first.commit(values));
        second_values.iter().for_each(|values| second.commit(values));
    });
}

/// Writes a contiguous strip of a half type past the caches, so that its old contents need not be read.
fn stream_halves<T: Real>(simd: Simd, values: Span<T>, out: &Strip, dtype: Dtype) {
    assert!(dtype.is_half());
    let stage = Stage::<f32>::new();
    let (from, to) = (stage.span().as_ptr().cast::<u8>(), out.address() as *mut u8);
    // SAFETY: the stage and the strip both have room for this many halves.
    unsafe {
        Strip::new(simd, from as usize, dtype, 1, out.len()).store_from(values);
        copy_past_caches(from, to, 2 * out.len());
    }
}

#[inline(always)]
fn step<V: Vector>(
    c: Coefficients,
    gradient_factor: f64,
    gradient: Span<V::Lane>,
    weights: Span<V::Lane>,
    first: Option<Span<V::Lane>>,
    second: Option<Span<V::Lane>>,
) {
    let least = V::of(if V::Lane::IS_F32 { f32::MIN_POSITIVE.into() } else { f64::MIN_POSITIVE });
    each_part::<V>(
        weights.len(),
        #[inline(always)]
        |part| {
            let weight = if c.weight_keep == 0.0 { V::of(0.0) } else { part.load(weights) };
            let slope = weight
                .mul_add(V::of(c.coupled_decay), part.load::<V>(gradient) * V::of(gradient_factor));
            let mut direction = slope * V::of(c.first_gain);
            if let Some(first) = first {
                direction = part.load::<V>(first).mul_add(V::of(c.first_decay), direction);
                // Without a gradient it would decay to a subnormal and stay there, slowing every step.
                direction = V::select(direction.abs().less(least), V::of(0.0), direction);
                part.store(first, direction);
            }
            if let Some(second) = second {
                let square = part
                    .load::<V>(second)
                    .mul_add(V::of(c.second_decay), slope * V::of(c.second_gain) * slope);
                part.store(second, square);
                direction =
                    direction / square.sqrt().mul_add(V::of(c.second_scale), V::of(c.epsilon));
            }
            part.store(weights, direction.mul_add(V::of(c.step), weight * V::of(c.weight_keep)));
        },
    );
}
