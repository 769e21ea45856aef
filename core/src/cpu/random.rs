use super::Cpu;
use super::element::with_real;
use super::elementwise::combine;
use super::simd::{Real, Simd, Span, Vector, dispatch, map_vectors, math};
use super::strip::{STAGE, Stage, Strip};
use super::walk::{Track, Walk};
use crate::base::Result;
use crate::base::philox::Stream;
use crate::memory::View;
use crate::ops::Checked;
use crate::ops::elementwise::BinaryOp;
use crate::ops::random::*;

impl Kernels for Cpu {
    fn random(&mut self, op: Checked<Random>) -> Result {
        let (simd, dtype) = (self.simd, op.out.dtype());
        for_draws(self, op.stream, op.first, [&op.out], &|draws, [out]| match op.distribution {
            Distribution::Bits => out.store_from(draws),
            Distribution::Uniform => {
                with_real!(dtype, T => uniform::<T>(simd, draws, dtype.precision(), &out))
            }
            Distribution::Normal { mean, deviation } => normal(simd, draws, mean, deviation, &out),
        });
        Ok(())
    }

    fn dropout(&mut self, op: Checked<Dropout>) -> Result {
        let simd = self.simd;
        let offset = op.item_offset.map_or(0, |offset| Strip::whole(simd, &offset).get());
        let stream = Stream { item: op.stream.item.wrapping_add(offset), ..op.stream };
        for_draws(self, stream, op.first, [&op.x, &op.out], &|draws, [x, out]| {
            with_real!(op.x.dtype(), T => dropout::<T>(simd, &op, draws, &x, &out));
        });
        Ok(())
    }
}

/// Visits the operands in row-major order, with the draw of each element.
fn for_draws<const N: usize>(
    cpu: &mut Cpu,
    stream: Stream,
    first: u64,
    views: [&View; N],
    visit: &(dyn Fn(Span<u64>, [Strip; N]) + Sync),
) {
    let simd = cpu.simd;
    let walk = Walk::ordered(simd, views.map(Track::from));
    cpu.for_ranges(walk.count(), 16, &|positions| {
        let stage = Stage::new();
        walk.for_each(positions, STAGE, |position, strips| {
            let draws = &stage.span()[..strips[0].len()];
            draw(simd, stream, first.wrapping_add(position as u64), draws);
            visit(draws, strips);
        });
    });
}

#[inline(never)]
pub fn draw(simd: Simd, stream: Stream, first: u64, draws: Span<u64>) {
    simd.vectorize(
        #[inline(always)]
        move || {
            for (index, slot) in draws.iter().enumerate() {
                slot.set(stream.draw(first.wrapping_add(index as u64)));
            }
        },
    );
}

/// Takes only as many bits as the dtype holds, so no rounding can reach 1.
fn uniform<T: Real>(simd: Simd, draws: Span<u64>, bits: u32, out: &Strip) {
    let (stage, unit) = (Stage::new(), T::from_f64(0.5f64.powi(bits as i32)));
    let results = out.target(stage.span());
    simd.vectorize(
        #[inline(always)]
        move || {
            for (slot, draw) in results.iter().zip(draws) {
                let top = draw.get() >> (64 - bits);
                slot.set(
                    unit * if T::IS_F32 {
                        T::from_stored(top as i32)
                    } else {
                        T::from_stored(top as i64)
                    },
                );
            }
        },
    );
    out.commit(results);
}

/// Box-Muller in f64, from the centres of 2^32 intervals, so the logarithm never sees 0.
fn normal(simd: Simd, draws: Span<u64>, mean: f64, deviation: f64, out: &Strip) {
    #[inline(always)]
    fn transform<V: Vector<Lane = f64>>(
        draws: Span<u64>,
        mean: f64,
        deviation: f64,
        radii: Span<f64>,
        turns: Span<f64>,
    ) {
        let unit = |word: u32| (f64::from(word) + 0.5) / 4_294_967_296.0;
        for ((draw, radius), turn) in draws.iter().zip(radii).zip(turns) {
            radius.set(unit((draw.get() >> 32) as u32));
            turn.set(unit(draw.get() as u32));
        }
        map_vectors(
            [radii, turns],
            radii,
            #[inline(always)]
            |[radius, turn]: [V; 2]| {
                let standard = (math::ln(radius) * V::of(-2.0)).sqrt() * math::cos_turns(turn);
                standard.mul_add(V::of(deviation), V::of(mean))
            },
        );
    }
    let (first, second) = (Stage::new(), Stage::new());
    let (results, turns) = (out.target(first.span()), &second.span()[..draws.len()]);
    dispatch!(simd, transform::<f64>(draws, mean, deviation, results, turns));
    out.commit(results);
}

fn dropout<T: Real>(simd: Simd, op: &Dropout, draws: Span<u64>, x: &Strip, out: &Strip) {
    let (first, second) = (Stage::<T>::new(), Stage::new());
    let (factors, results) = (&second.span()[..draws.len()], out.target(first.span()));
    factors_from(simd, draws, op.rate, factors);
    combine(simd, BinaryOp::Mul, x.read(first.span()), factors, results);
    out.commit(results);
}

/// What dropout multiplies by, for at most a stage of draws from `first` on.
pub fn keep_factors<T: Real>(simd: Simd, stream: Stream, first: u64, rate: f64, factors: Span<T>) {
    let stage = Stage::new();
    let draws = &stage.span()[..factors.len()];
    draw(simd, stream, first, draws);
    factors_from(simd, draws, rate, factors);
}

fn factors_from<T: Real>(simd: Simd, draws: Span<u64>, rate: f64, factors: Span<T>) {
    let (threshold, scale) = (keep_threshold(rate), T::from_f64(keep_scale(rate)));
    simd.vectorize(
        #[inline(always)]
        move || {
            for (factor, draw) in factors.iter().zip(draws) {
                factor.set(if draw.get() >> 32 >= threshold { scale } else { T::ZERO });
            }
        },
    );
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::base::{Dtype, Named};
    use crate::cpu::SimdLevel;

    /// No seed is known to give these words, so the ABI's tests cannot reach them.
    #[test]
    fn extreme_draws_give_uniforms_below_one_and_finite_normals() {
        let draws = [0, u64::MAX, u64::MAX << 32, u64::MAX >> 32].map(Cell::new);
        for simd in SimdLevel::ALL.iter().filter_map(|&level| Simd::new(level).ok()) {
            for dtype in [Dtype::F32, Dtype::F64, Dtype::F16, Dtype::Bf16] {
                let storage = [0u64; 4].map(Cell::new);
                // SAFETY: the cells have room for four elements of any dtype, and outlive the strip.
                let out = unsafe { Strip::new(simd, storage.as_ptr() as usize, dtype, 1, 4) };
                let results = || [0, 1, 2, 3].map(|index| out.slice(index..4).get::<f64>());

                with_real!(dtype, T => uniform::<T>(simd, &draws, dtype.precision(), &out));
                assert_eq!(results()[..2], [0.0, 1.0 - 0.5f64.powi(dtype.precision() as i32)]);

                // No radius is larger than sqrt(-2 ln 2^-33).
                normal(simd, &draws, 0.0, 1.0, &out);
                assert!(results().iter().all(|value| value.abs() < 6.8), "{:?}", results());
            }
        }
    }
}
