use super::Cpu;
use super::element::{Element, with_real};
use super::simd::{Real, Span, map_chunks};
use super::strip::{Stage, Strip};
use crate::base::Result;
use crate::ops::Checked;
use crate::ops::resample::*;

impl Kernels for Cpu {
    fn resample(&mut self, op: Checked<Resample>) -> Result {
        if op.out.count() > 0 {
            with_real!(op.x.dtype(), T => resample::<T>(self, &op));
        }
        Ok(())
    }
}

/// Both loops multiply and then add, so an element's bits do not depend on which one it gets.
fn resample<T: Real>(cpu: &mut Cpu, op: &Resample) {
    let (simd, [x, indices, weights]) = (cpu.simd, op.starts());
    cpu.for_strips([&op.out, &x, &indices, &weights], op.taps(), &|[out, x, indices, weights]| {
        let (first, second) = (Stage::<T>::new(), Stage::new());
        let sums: Span<T> = out.target(first.span());
        if indices.is_repeated() && weights.is_repeated() {
            sums.iter().for_each(|sum| sum.set(T::ZERO));
            for (source, weight) in taps::<T>(op, [x, indices, weights]) {
                let values = source.read(second.span());
                simd.vectorize(
                    #[inline(always)]
                    move || map_chunks(sums, values, sums, |sum, value| sum + weight * value),
                );
            }
        } else {
            for (at, sum) in sums.iter().enumerate() {
                let terms = taps::<T>(op, [x, indices, weights].map(|own| own.slice(at..at + 1)));
                sum.set(terms.fold(T::ZERO, |sum, (source, weight)| sum + weight * source.get()));
            }
        }
        out.commit(sums);
    });
}

/// The elements of `x` that one position of the output reads, each with its weight.
#[inline(always)]
fn taps<T: Element>(
    op: &Resample,
    [x, indices, weights]: [Strip; 3],
) -> impl Iterator<Item = (Strip, T)> {
    let (extent, stride) = (op.x.shape()[op.axis], op.x.strides()[op.axis]);
    let (index_step, weight_step) = (op.indices.strides()[1], op.weights.strides()[1]);
    // SAFETY: the strips start at the first tap and at the first position, and both stay in range.
    (0..op.taps()).map_while(move |tap| unsafe {
        let index = indices.shifted(tap * index_step).get::<i64>() as usize;
        (index < extent)
            .then(|| (x.shifted(index * stride), weights.shifted(tap * weight_step).get()))
    })
}
