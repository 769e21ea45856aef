use crate::prelude::*;
use crate::reference::reduce::{lines, pick};
use crate::reference::select::ranking;

fn check_top_k(case: &Case, x: &Tensor, axis: usize, ks: &[usize]) {
    let elements = x.reals();
    let sources: Vec<_> =
        lines(case.shape, axis).iter().map(|line| pick(&elements, line)).collect();
    let rankings: Vec<_> = sources.iter().map(|line| ranking(line)).collect();
    for &k in ks {
        let mut shape = case.shape.to_vec();
        shape[axis] = k;
        let mut expected = vec![(0.0, 0); shape.iter().product()];
        for (line, places) in lines(&shape, axis).into_iter().enumerate() {
            for (place, &index) in places.into_iter().zip(&rankings[line]) {
                expected[place] = (sources[line][index], index as i128);
            }
        }
        let (best, positions): (Vec<_>, Vec<_>) = expected.into_iter().unzip();
        let subset =
            if case.is_large() { 3 } else { [0, 1, 2, 3, 3, 3][case.random_word() as usize % 6] };
        let [values, indices] = [(1, case.dtype), (2, I64)]
            .map(|(bit, dtype)| (subset & bit != 0).then(|| case.output_of(dtype, &shape)));
        let axis = axis as i32 - if k % 2 == 0 { case.shape.len() as i32 } else { 0 };
        ok(px_top_k(case.handle, x.arg(), k as i64, axis, optional(&values), optional(&indices)));
        values
            .iter()
            .for_each(|found| expect_same_reals(&format!("the top {k}"), &found.reals(), &best));
        indices.iter().for_each(|found| {
            expect_wrapped(&format!("indices of the top {k}"), found, &positions)
        });
    }
}

#[test]
fn top_k_along_each_axis() {
    for_cases(FLOATS, &SHAPES[1..], &|case| {
        let x = case.first();
        for (axis, &len) in case.shape.iter().enumerate().take(3) {
            let most = len.min(40);
            check_top_k(case, &x, axis, &[most, case.random_word() as usize % (most + 1)]);
        }
    });
}

#[test]
fn top_k_of_long_and_of_many_lines() {
    for_large_cases(FLOATS, &[&[50_257], &[9, 14_001], &[1801, 67]], &|case| {
        let len = case.width();
        check_top_k(case, &case.first(), case.shape.len() - 1, &[1, 50, len.min(2100)]);
    });
}

#[test]
fn nan_ranks_highest_and_ties_go_to_the_first_index() {
    for_cases(FLOATS, &[&[2, 45], &[300], &[1030]], &|case| {
        // A NaN may have either sign.
        let choices = [&special_values(case.dtype)[..], &[-NAN]].concat();
        let draw = |_| choices[case.random_word() as usize % choices.len()];
        let values: Vec<_> = (0..case.count()).map(draw).collect();
        let (x, len) = (case.reals(case.dtype, case.shape, case.layouts[0], &values), case.width());
        check_top_k(case, &x, case.shape.len() - 1, &[1, 7, len.min(170)]);
    });
}

#[test]
fn lines_that_rise_fall_or_stay() {
    for device in devices() {
        let case = Case { device: &device, dtype: F32, shape: &[4, 700], layouts: [Packed; 3] };
        let shapes: [fn(f64) -> f64; 4] = [|at| at, |at| -at, |_| 1.0, |_| -INFINITY];
        let values: Vec<_> =
            shapes.iter().flat_map(|of| (0..700).map(|at| of(at.into()))).collect();
        check_top_k(&case, &case.reals(F32, case.shape, Packed, &values), 1, &[1, 2, 33]);
    }
}
