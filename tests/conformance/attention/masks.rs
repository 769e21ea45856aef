//! What the masks hide has no effect.

use super::problem::{Padding::*, *};
use super::{check_all, check_large, for_dtypes};
use crate::prelude::*;

#[test]
fn padding() {
    for padding in [Trailing, Leading, Scattered, Total] {
        check_all(&[
            Problem { padding, ..unmasked([2, 5, 19, 2, 1, 8]) },
            Problem { padding, ..causal([2, 18, 18, 1, 1, 5]) },
        ]);
    }
    check_all(&[Problem { padding: Leading, ..unmasked([1, 6, 200, 1, 1, 8]) }]);
    check_large(
        &[Trailing, Leading, Scattered]
            .map(|padding| Problem { padding, ..causal([2, 66, 400, 1, 1, 16]) }),
    );
}

#[test]
fn sliding_windows() {
    check_all(&[
        Problem { window: 1, ..causal([1, 7, 7, 1, 1, 8]) },
        Problem { window: 5, padding: Scattered, dropout: 0.25, ..causal([2, 19, 23, 2, 1, 8]) },
        Problem { window: 4, ..causal([1, 11, 7, 1, 1, 16]) },
        Problem { window: 30, ..causal([1, 3, 70, 2, 1, 32]) },
        Problem { window: 9, ..causal([1, 2, 20, 1, 1, 5]) },
        Problem { window: 1 << 62, ..causal([1, 5, 5, 1, 1, 8]) },
    ]);
    for_dtypes(&|device, dtype| {
        let problem = Problem { window: 4, ..causal([1, 19, 19, 1, 1, 8]) };
        check_spoiled(device, dtype, problem, 9, NAN);
        check_spoiled(device, dtype, Problem { window: 2, ..causal([1, 3, 3, 1, 1, 32]) }, 0, NAN);
        Trial::new(device, dtype, problem).check_variants(&[Some(dtype)], &[]);
    });
    check_large(&[
        Problem { window: 70, ..causal([1, 300, 530, 1, 1, 16]) },
        Problem { window: 300, ..causal([1, 2, 900, 5, 1, 64]) },
    ]);
}

#[test]
fn hidden_keys_and_values_may_hold_anything() {
    let mut problems = vec![
        Problem { padding: Scattered, dropout: 0.25, ..causal([2, 18, 21, 2, 1, 8]) },
        Problem { padding: Trailing, ..unmasked([2, 1, 70, 1, 1, 16]) },
    ];
    if !skips_large() {
        problems.push(Problem { padding: Scattered, ..unmasked([1, 70, 140, 1, 1, 64]) });
    }
    for_dtypes(&|device, dtype| {
        for &problem in &problems {
            let mut trial = Trial::new(device, dtype, problem);
            let (shown, width) = (trial.shown_keys(), problem.sizes[4] * problem.sizes[5]);
            let poisons = [NAN, INFINITY, -INFINITY, dtype.largest(), 1.0];
            trial.edit_qkv(|[_, k, v]| {
                for key in (0..shown.len()).filter(|&key| !shown[key]) {
                    k[key * width..][..width].fill(poisons[key % 5]);
                    v[key * width..][..width].fill(poisons[key / 2 % 5]);
                }
            });
            trial.check_variants(&[Some(dtype), None], &[(PX_OVERWRITE, 7)]);
        }
    });
}

/// Spoils one channel of one position in `q`, `k`, `v` and `dy` in turn. The reference says which
/// results that reaches; the others must be right.
fn check_spoiled(device: &Device, dtype: Dtype, problem: Problem, position: usize, poison: f64) {
    let channels = problem.sizes[5];
    for part in 0..4 {
        let mut trial = Trial::new(device, dtype, problem);
        let heads = problem.shapes()[part % 3][2];
        let index = position * heads * channels + device.random_word() as usize % channels;
        if part < 3 {
            trial.edit_qkv(|values| values[part][index] = poison);
        } else {
            let mut dy = trial.dy.reals();
            dy[index] = poison;
            trial.dy.set_reals(&dy);
        }
        println!("{poison} at position {position} of {}", ["q", "k", "v", "dy"][part]);
        trial.check();
    }
}

#[test]
fn nan_and_infinity_do_not_cross_the_causal_mask() {
    for_dtypes(&|device, dtype| {
        for poison in [NAN, INFINITY] {
            check_spoiled(device, dtype, causal([1, 19, 19, 1, 1, 8]), 9, poison);
            check_spoiled(device, dtype, causal([1, 3, 3, 2, 1, 5]), 1, -poison);
        }
    });
    if !skips_large() {
        for_dtypes(&|device, dtype| {
            check_spoiled(device, dtype, causal([1, 140, 140, 1, 1, 8]), 101, NAN);
            check_spoiled(device, dtype, causal([1, 40, 40, 1, 1, 64]), 21, INFINITY);
        });
    }
}

#[test]
fn nan_and_infinity_do_not_reach_the_gradients_of_hidden_keys() {
    for_dtypes(&|device, dtype| {
        let problem = Problem { padding: Trailing, ..unmasked([2, 6, 12, 1, 1, 8]) };
        [NAN, INFINITY]
            .into_iter()
            .for_each(|poison| check_spoiled(device, dtype, problem, 2, poison));
    });
}

#[test]
fn a_query_that_sees_no_key_may_hold_anything() {
    for_dtypes(&|device, dtype| {
        for poison in [NAN, INFINITY] {
            // The first four queries come before every key.
            let mut trial = Trial::new(device, dtype, causal([1, 11, 7, 1, 1, 8]));
            trial.edit_qkv(|[q, ..]| q[..4 * 8].fill(poison));
            trial
                .dy
                .set_reals(&[vec![poison; 4 * 8], device.random_reals(7 * 8, -2.0, 2.0)].concat());
            trial.check_variants(&[Some(dtype), None], &[(PX_OVERWRITE, 7)]);
        }
    });
}

#[test]
fn one_query_with_both_keys_hidden_gives_zeros() {
    for_dtypes(&|device, dtype| {
        let trial =
            Trial::new(device, dtype, Problem { padding: Total, ..unmasked([1, 1, 2, 1, 1, 3]) });
        trial.forward(trial.lse.arg(), None);
        assert_eq!((trial.out.reals(), trial.lse.reals()), (vec![0.0; 3], vec![-INFINITY]));
        assert_eq!(trial.backward(PX_OVERWRITE, 7).0.reals().concat(), [0.0; 15]);
    });
}

#[test]
fn the_first_query_gets_the_first_value_though_the_second_key_is_nan() {
    for_dtypes(&|device, dtype| {
        let mut trial = Trial::new(device, dtype, causal([1, 2, 2, 1, 1, 2]));
        trial.edit_qkv(|values| {
            *values = [vec![0.0; 4], vec![1.0, 2.0, NAN, NAN], vec![3.0, -5.0, 7.0, 8.0]]
        });
        trial.forward(None, None);
        expect_same_reals("out", &trial.out.reals(), &[3.0, -5.0, NAN, NAN]);
    });
}

#[test]
fn the_causal_mask_aligns_at_the_last_key() {
    for_dtypes(&|device, dtype| {
        let mut trial = Trial::new(device, dtype, causal([1, 1, 3, 1, 1, 1]));
        trial.edit_qkv(|[q, _, v]| (*q, *v) = (vec![0.0], vec![1.0, 2.0, 6.0]));
        trial.forward(None, None);
        expect_close("out", &trial.out, &[sum([1.0, 2.0, 6.0].map(exact)) / exact(3.0)]);
    });
}
