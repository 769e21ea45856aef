//! The products on Intel's AMX, at sizes that reach them. Most cases of the other files are too small.

use crate::conv::{SPARSE, UNEVEN, check_backward, check_forward, conv};
use crate::images::IMAGE_LAYOUTS;
use crate::linear::{check_linear, check_linear_backward};
use crate::matmul::{Gemm, LAYOUTS, multiplying_as_models};
use crate::prelude::*;
use crate::reference::window::Window;

/// Runs a check on a device whose BLAS handle may split f32, if the processor has AMX.
fn on_amx(check: &dyn Fn(&Device)) {
    if simd_levels().contains(&PX_SIMD_AMX) {
        check(&splitting(2));
    }
}

fn splitting(threads: u32) -> Device {
    multiplying_as_models(PX_SIMD_AMX, threads)
}

#[test]
fn every_edge_of_a_block() {
    on_amx(&|device| {
        let mut layouts = LAYOUTS.into_iter().cycle();
        for (dtype, [rows, depth, cols]) in [(Bf16, [32, 32, 32]), (F32, [160, 192, 192])] {
            for turn in 0..if dtype == Bf16 { 264 } else { 33 } {
                let extra = |of: usize| [0, 1, 15, 16, 17, 31][(turn / of + of) % 6];
                let sizes = [rows + extra(1), depth + extra(6), cols + extra(5)];
                let dtypes = [dtype, [dtype, F32][turn % 2]];
                let (alpha, beta) = [(1.0, 0.0), (2.0, 3.0), (1.0, 1.0)][turn % 3];
                Gemm { dtypes, alpha, beta, ..Gemm::new(dtype, sizes, layouts.next().unwrap()) }
                    .check_exactly(device);
            }
        }
        let batches: [&[usize]; 3] = [&[3, 1], &[2], &[3, 2]];
        for sizes in [[40, 70, 50], [9, 3100, 20]] {
            Gemm { batches, beta: 1.0, ..Gemm::new(Bf16, sizes, LAYOUTS[1]) }.check_exactly(device);
        }
    });
}

/// As m, k and n: either factor resident, in several parts, in blocks of the depth, and in parts of it.
const LARGE_SIZES: [[usize; 3]; 6] = [
    [170, 130, 4300],
    [4300, 130, 170],
    [1100, 290, 1130],
    [330, 3100, 610],
    [610, 3100, 200],
    [170, 6500, 200],
];

#[test]
fn large_products_are_exact_and_alike_at_any_thread_count() {
    on_amx(&|device| {
        let mut layouts = LAYOUTS[..5].iter().cycle();
        for (sizes, dtype) in LARGE_SIZES.into_iter().flat_map(|own| [(own, Bf16), (own, F32)]) {
            let plain = Gemm::new(dtype, sizes, *layouts.next().unwrap());
            let gemm = Gemm { dtypes: [dtype, F32], alpha: 2.0, beta: 3.0, ..plain };
            gemm.check_by_a_vector(device);
            let [first, second] = [1, 7].map(|threads| {
                let device = splitting(threads);
                let [.., c] =
                    gemm.run(&device, &|dtype, shape, layout| device.random(dtype, shape, layout));
                c.bits()
            });
            assert!(first == second, "the bits depend on the threads: {gemm:?}");
        }
    });
}

const SIDE: usize = 200;

/// The product of two square matrices of f32.
fn product(device: &Device, [a, b]: [&[f64]; 2], layouts: [Layout; 3]) -> Vec<f64> {
    let shape = [SIDE, SIDE];
    let (a, b) =
        (device.reals(F32, &shape, layouts[0], a), device.reals(F32, &shape, layouts[1], b));
    let c = device.poisoned(F32, &shape, layouts[2]);
    ok(px_blas_gemm(device.blas, 1.0, a.arg(), b.arg(), 0.0, c.arg()));
    c.reals()
}

fn product_in_f64([a, b]: [&[f64]; 2]) -> Vec<f64> {
    let sum =
        |row: usize, col: usize| (0..SIDE).map(|k| a[row * SIDE + k] * b[k * SIDE + col]).sum();
    (0..SIDE * SIDE).map(|index| sum(index / SIDE, index % SIDE)).collect()
}

/// Numbers with so many significant bits, either sign, and magnitudes from 2^-20 to 2^20.
fn numbers(device: &Device, bits: u32) -> Vec<f64> {
    let number = |word: u64| {
        let significand = (word >> 16 & ((1 << bits) - 1) | 1 << (bits - 1)) as f64;
        let sign = if word & 1 == 0 { 1.0 } else { -1.0 };
        sign * significand * 2f64.powi((word >> 1 & 0xFF) as i32 % 40 - 19 - bits as i32)
    };
    (0..SIDE * SIDE).map(|_| number(device.random_word())).collect()
}

/// One factor is diagonal, so each result is a single product, and that fits an f32.
#[test]
fn splitting_keeps_all_24_bits() {
    on_amx(&|device| {
        for (bits, layouts) in
            [[24, 1], [1, 24], [12, 12], [16, 8], [8, 16]].into_iter().zip(LAYOUTS)
        {
            let [a, mut b] = bits.map(|bits| numbers(device, bits));
            for (_, value) in b.iter_mut().enumerate().filter(|(index, _)| index % (SIDE + 1) != 0)
            {
                *value = 0.0;
            }
            assert!(product(device, [&a, &b], layouts) == product_in_f64([&a, &b]), "{bits:?}");
        }
    });
}

#[test]
fn splitting_is_no_less_accurate_than_the_vector_units() {
    on_amx(&|device| {
        for least in [-1.0, 0.0] {
            let [a, b] =
                [0, 1].map(|_| device.uniform(F32, &[SIDE * SIDE], Packed, least, 1.0).reals());
            let expected = product_in_f64([&a, &b]);
            let [split, plain] = [device, &Device::at(PX_SIMD_AVX512, 2)].map(|device| {
                let found = product(device, [&a, &b], LAYOUTS[0]);
                found.iter().zip(&expected).map(|(x, y)| (x - y).powi(2)).sum::<f64>().sqrt()
            });
            assert!(split < plain, "the errors are {split} on AMX and {plain} without it");
        }
    });
}

/// An infinity times a piece that is 0, or that has the other sign, would be NaN.
#[test]
fn splitting_keeps_infinities_and_the_largest_floats() {
    on_amx(&|device| {
        let (mut a, mut b) = (vec![0.0; SIDE * SIDE], vec![0.0; SIDE * SIDE]);
        for index in 0..SIDE * SIDE {
            (a[index], b[index]) =
                ((index % 3 + 1) as f64, [0.25, -0.5, 1.0 - 2f64.powi(-10)][index % 3]);
        }
        (a[3 * SIDE + 40], a[50 * SIDE + 199], b[17 * SIDE + 60]) = (INFINITY, NAN, -INFINITY);
        a[90 * SIDE..91 * SIDE].fill(0.0);
        a[90 * SIDE + 5] = f32::MAX.into();
        let expected = product_in_f64([&a, &b]);
        for layouts in &LAYOUTS[..4] {
            for (index, found) in product(device, [&a, &b], *layouts).into_iter().enumerate() {
                let (found, expected) = (found as f32, expected[index] as f32);
                let is_near = found == expected || (found / expected - 1.0).abs() <= f32::EPSILON;
                assert!(
                    is_near || found.is_nan() && expected.is_nan(),
                    "{found} for {expected} at {index}"
                );
            }
        }
    });
}

#[test]
fn dense_layers_of_bf16() {
    on_amx(&|device| {
        let shapes: Shapes = &[&[37, 40, 6], &[12, 21, 35], &[70, 600, 37], &[40, 3300, 33]];
        for (shape, layouts) in
            shapes.iter().flat_map(|shape| [0, 1, 4].map(|index| (shape, LAYOUTS[index])))
        {
            let case = Case { device, dtype: Bf16, shape, layouts };
            check_linear(&case);
            check_linear_backward(&case);
        }
    });
}

#[test]
fn convolutions_of_bf16() {
    let problems = [
        // A tap is whole lines, part of one, and a few halves of a kernel row that is one run.
        conv([2, 64, 7, 6], 40, 1, Window::square(3, 1, 1)),
        conv([2, 19, 9, 8], 33, 1, Window::square(3, 2, 1)),
        conv([1, 3, 23, 21], 17, 1, Window::square(7, 2, 3)),
        conv([3, 40, 5, 4], 48, 1, Window::square(1, 1, 0)),
        conv([2, 35, 7, 8], 37, 1, Window::square(1, 3, 2)),
        conv([3, 36, 9, 5], 44, 2, UNEVEN),
        conv([2, 17, 14, 23], 18, 1, SPARSE),
        // The weight's gradient is summed in parts.
        conv([2, 5, 41, 40], 16, 1, Window::square(2, 1, 1)),
    ];
    on_amx(&|device| {
        for (turn, problem) in problems.iter().enumerate() {
            for layouts in [IMAGE_LAYOUTS[1], IMAGE_LAYOUTS[[0, 2, 3, 4, 5][turn % 5]]] {
                let case = Case { device, dtype: Bf16, shape: &problem.x, layouts };
                check_forward(&case, problem);
                check_backward(&case, problem);
            }
        }
    });
}
