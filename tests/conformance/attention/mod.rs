//! A problem's sizes are batch, queries, keys, heads, key heads and channels.

mod masks;
pub mod problem;

use self::problem::{Padding::*, *};
use crate::prelude::*;

/// At every SIMD level, in every dtype.
fn for_dtypes(check: &dyn Fn(&Device, Dtype)) {
    devices().for_each(|device| FLOATS.iter().for_each(|&dtype| check(&device, dtype)));
}

fn check_all(problems: &[Problem]) {
    for_dtypes(&|device, dtype| problems.iter().for_each(|problem| problem.check(device, dtype)));
}

/// Large problems, each in every dtype while the SIMD levels take turns.
fn check_large(problems: &[Problem]) {
    if skips_large() {
        return;
    }
    let devices: Vec<_> = devices().collect();
    for (turn, problem) in problems.iter().enumerate() {
        for (index, &dtype) in FLOATS.iter().enumerate() {
            problem.check(&devices[(turn + index) % devices.len()], dtype);
        }
    }
}

#[test]
fn head_sizes() {
    check_all(&[1, 5, 16, 40, 64, 128, 256].map(|channels| causal([1, 18, 21, 1, 1, channels])));
    check_large(
        &[8, 32, 33, 72, 80, 96, 129, 192, 255]
            .map(|channels| unmasked([1, 35, 37, 2, 1, channels])),
    );
}

#[test]
fn lengths_that_cross_tiles() {
    check_all(&[
        causal([1, 131, 131, 1, 1, 8]),
        unmasked([1, 17, 67, 1, 1, 16]),
        unmasked([1, 67, 17, 1, 1, 16]),
    ]);
    let lengths = [15, 16, 17, 63, 64, 65, 95, 96, 97, 127, 128, 129, 255, 256, 257];
    check_large(&lengths.map(|length| causal([1, length, length, 1, 1, 8])));
    check_large(&lengths.map(|length| unmasked([1, length, 272 - length, 1, 1, 8])));
    check_large(&[
        causal([1, 257, 257, 1, 1, 64]),
        unmasked([1, 128, 128, 1, 1, 64]),
        causal([1, 130, 133, 1, 1, 128]),
        causal([1, 67, 97, 1, 1, 256]),
        causal([1, 100, 530, 1, 1, 16]),
    ]);
}

#[test]
fn few_queries_against_many_keys() {
    check_all(&[
        causal([1, 1, 1, 1, 1, 16]),
        causal([1, 1, 131, 2, 1, 64]),
        Problem { padding: Leading, ..causal([2, 2, 70, 1, 1, 5]) },
        Problem { dropout: 0.3, ..unmasked([1, 3, 37, 2, 2, 40]) },
        causal([1, 4, 258, 1, 1, 16]),
        causal([2, 3, 2, 3, 1, 32]),
        unmasked([1, 2, 259, 4, 1, 32]),
    ]);
    check_large(&[
        causal([1, 1, 4099, 2, 1, 16]),
        Problem { padding: Leading, ..causal([2, 1, 1025, 6, 2, 16]) },
        Problem { padding: Trailing, layouts: [HeadsFirst; 3], ..causal([2, 2, 257, 2, 2, 64]) },
        causal([1, 3, 97, 9, 1, 256]),
        Problem { layouts: LAYOUTS[1], ..causal([1, 4, 514, 2, 2, 40]) },
    ]);
}

#[test]
fn more_queries_than_keys_under_the_causal_mask() {
    check_all(&[
        causal([2, 3, 1, 1, 1, 5]),
        causal([1, 37, 18, 2, 1, 16]),
        causal([1, 135, 5, 1, 1, 8]),
    ]);
    check_large(&[causal([1, 300, 130, 1, 1, 16]), causal([1, 257, 64, 1, 1, 64])]);
}

#[test]
fn grouped_heads() {
    check_all(
        &[(3, 3), (4, 2), (6, 2), (5, 1)]
            .map(|(heads, key_heads)| causal([2, 6, 7, heads, key_heads, 8])),
    );
    check_large(&[causal([2, 70, 70, 6, 2, 16]), unmasked([1, 33, 130, 8, 1, 16])]);
}

#[test]
fn layouts() {
    let problem = Problem { padding: Scattered, ..causal([2, 7, 7, 4, 2, 8]) };
    for &layouts in LAYOUTS.iter().chain(&[[HeadsFirst; 3], [Packed, HeadsFirst, Packed]]) {
        check_all(&[Problem { layouts, ..problem }]);
    }
    check_all(&[
        Problem { is_packed: true, ..problem },
        Problem { is_packed: true, ..unmasked([1, 19, 19, 2, 2, 5]) },
    ]);
    check_large(&[
        Problem { is_packed: true, ..causal([2, 130, 130, 2, 2, 32]) },
        Problem { layouts: [HeadsFirst; 3], ..causal([2, 70, 130, 2, 1, 32]) },
        Problem { layouts: LAYOUTS[1], ..unmasked([1, 130, 99, 2, 1, 16]) },
    ]);
}

#[test]
fn dropout() {
    check_all(&[
        Problem { dropout: 0.25, ..causal([2, 19, 23, 2, 1, 8]) },
        Problem { dropout: 0.9, padding: Scattered, ..unmasked([1, 9, 70, 1, 1, 16]) },
        Problem { dropout: 1.0, ..unmasked([1, 5, 6, 1, 1, 5]) },
    ]);
    check_large(&[Problem { dropout: 0.1, ..causal([1, 131, 259, 2, 1, 16]) }]);
}

#[test]
fn optional_outputs_in_both_modes() {
    let backward: Vec<_> = (0..8).flat_map(|subset| MODES.map(|mode| (mode, subset))).collect();
    let problem = Problem { padding: Trailing, dropout: 0.25, ..causal([2, 5, 5, 2, 1, 8]) };
    for_dtypes(&|device, dtype| {
        let trial = Trial::new(device, dtype, Problem { is_packed: true, ..problem });
        trial.check_variants(&[None], &backward);
        let with_lse = trial.out.bits();
        trial.forward(None, None);
        assert_eq!(trial.out.bits(), with_lse, "out depends on whether lse is asked for");
    });
}

#[test]
fn weights() {
    let mut problems = vec![
        unmasked([2, 3, 5, 2, 2, 5]),
        Problem { padding: Scattered, layouts: LAYOUTS[1], ..causal([2, 9, 7, 2, 1, 8]) },
        Problem { dropout: 0.25, ..causal([1, 18, 67, 1, 1, 16]) },
    ];
    if !skips_large() {
        problems.push(Problem { dropout: 0.1, padding: Leading, ..causal([1, 130, 261, 1, 1, 8]) });
    }
    for_dtypes(&|device, dtype| {
        for &problem in &problems {
            let trial = Trial::new(device, dtype, problem);
            trial.check_variants(&[Some(dtype), Some(dtype.computed())], &[]);
            let [with, without] = [trial.lse.arg(), None].map(|lse| {
                let weights = device.poisoned(dtype, &problem.weights_shape(), Packed);
                trial.forward(lse, weights.arg());
                weights.bits()
            });
            assert!(with == without, "the weights depend on whether lse is asked for");
        }
    });
}

/// Without keys the output and `dq` are 0, and without queries `dk` and `dv` are.
#[test]
fn empty_axes() {
    for_dtypes(&|device, dtype| {
        for sizes in
            [[0, 3, 3, 2, 1, 4], [2, 0, 3, 2, 1, 4], [2, 3, 0, 2, 1, 4], [1, 0, 0, 1, 1, 4]]
        {
            for problem in [unmasked(sizes), Problem { padding: Scattered, ..causal(sizes) }] {
                let trial = Trial::new(device, dtype, problem);
                trial.check_variants(&[None, Some(dtype)], &MODES.map(|mode| (mode, 7)));
            }
        }
    });
}

/// The exponentials of these scores overflow or vanish, and each tile of keys moves the largest.
#[test]
fn scores_far_from_zero() {
    for_dtypes(&|device, dtype| {
        for slope in [8.0, -8.0] {
            for queries in [2, 9] {
                let problem = Problem { scale: 0.5, ..causal([1, queries, 140, 1, 1, 4]) };
                let mut trial = Trial::new(device, dtype, problem);
                trial.edit_qkv(|[q, k, _]| {
                    q.iter_mut().step_by(4).for_each(|q| *q = slope);
                    k.iter_mut().step_by(4).zip(200..).for_each(|(k, height)| *k = height.into());
                });
                trial.check();
            }
        }
    });
}

#[test]
fn the_same_bits_at_any_thread_count() {
    if skips_large() {
        return;
    }
    let problems = [
        (F32, causal([1, 520, 520, 1, 1, 16])),
        (Bf16, Problem { dropout: 0.1, is_packed: true, ..causal([2, 150, 150, 4, 1, 16]) }),
        (F64, Problem { padding: Trailing, ..unmasked([3, 70, 110, 4, 2, 16]) }),
        (F32, causal([1, 1, 4100, 2, 1, 64])),
        (F16, causal([2, 3, 700, 4, 2, 32])),
    ];
    for (&(dtype, problem), &simd) in problems.iter().zip(simd_levels().iter().cycle()) {
        expect_same_bits_at_any_thread_count(simd, &|device| problem.check(device, dtype));
    }
}

#[test]
fn backward_matches_finite_differences() {
    let problems = [
        Problem { scale: 0.7, ..unmasked([1, 2, 3, 1, 1, 3]) },
        Problem { padding: Trailing, dropout: 0.3, ..causal([1, 5, 6, 2, 1, 2]) },
    ];
    for device in devices() {
        for problem in problems {
            let trial = Trial::new(&device, F64, problem);
            let objective = || {
                trial.forward(trial.lse.arg(), None);
                weighted_sum(&trial.out, &trial.dy)
            };
            objective();
            let (gradients, _) = trial.backward(PX_OVERWRITE, 7);
            for (part, name) in ["dq", "dk", "dv"].into_iter().enumerate() {
                expect_finite_differences(
                    name,
                    &trial.qkv.tensors[part],
                    &gradients.tensors[part],
                    &objective,
                );
            }
        }
    }
}

#[test]
fn memory_is_linear_in_the_length() {
    const LENGTH: usize = 8192;
    const CHANNELS: usize = 16;
    if skips_large() {
        return;
    }
    for dtype in [F32, Bf16] {
        let device = Device::at(PX_SIMD_AUTO, 2);
        let mut trial = Trial::new(&device, dtype, causal([1, LENGTH, LENGTH, 1, 1, CHANNELS]));
        trial.edit_qkv(|[q, ..]| q.fill(0.0));
        trial.forward(trial.lse.arg(), None);
        let (gradients, _) = trial.backward(PX_OVERWRITE, 7);
        // Zero scores count the keys, and zero queries leave the keys no gradient.
        let counts: Vec<_> = (1..=LENGTH).map(|keys| Estimate::rounded(keys as f64).ln()).collect();
        expect_close("lse", &trial.lse, &counts);
        assert!(gradients.reals()[1].iter().all(|&dk| dk == 0.0));
        let stats = device.memory_stats();
        let operands = 8 * LENGTH * CHANNELS * dtype.size();
        let beyond = stats.peak_bytes as usize - operands;
        assert!(beyond < LENGTH * LENGTH / 8, "{beyond} bytes are more than a bit for each score");
    }
}
