use crate::prelude::*;

fn check_resample(case: &Case) {
    let x = case.first();
    for (axis, &extent) in case.shape.iter().enumerate() {
        let (positions, taps) = (extent * 3 / 2 + 1, 1 + case.random_word() as usize % 4);
        // Some indices are out of range at either end, and so end their position's taps.
        let indices: Vec<_> = (0..positions * taps)
            .map(|_| (case.random_word() % (extent as u64 + 2)) as i128 - 1)
            .collect();
        let table = case.integers(I64, &[positions, taps], case.layouts[1], &indices);
        let weights = case.random(case.dtype.computed(), &[positions, taps], case.layouts[1]);
        let mut shape = case.shape.to_vec();
        shape[axis] = positions;
        let out = case.output_of(case.dtype, &shape);
        ok(px_resample(case.handle, x.arg(), axis as i32, table.arg(), weights.arg(), out.arg()));

        // A layout that broadcasts keeps only some of the indices.
        let indices: Vec<_> = table.reals().into_iter().map(|index| index as i128).collect();
        let (values, weights) = (exacts(&x), exacts(&weights));
        let inner: usize = shape[axis + 1..].iter().product();
        let sum = |at: usize| {
            let (outer, position) = (at / inner / positions, at / inner % positions);
            let taps = (position * taps..(position + 1) * taps)
                .take_while(|&tap| (0..extent as i128).contains(&indices[tap]));
            taps.fold(exact(0.0), |sum, tap| {
                let source = (outer * extent + indices[tap] as usize) * inner + at % inner;
                sum + weights[tap] * values[source]
            })
        };
        expect_close(&format!("axis {axis}"), &out, &(0..out.count()).map(sum).collect::<Vec<_>>());
    }
}

#[test]
fn sums_the_taps_along_each_axis() {
    for_cases(FLOATS, &[&[1], &[37], &[5, 16], &[2, 3, 19], &[2, 3, 4, 8]], &check_resample);
    for_large_cases(&[F32, Bf16], &[&[3, 40, 1100]], &check_resample);
}
