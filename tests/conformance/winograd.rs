//! The products of f32 by Winograd's inner product, which models take on AMD's Zen 3 and Zen 5.

use crate::matmul::{Gemm, LAYOUTS, multiplying_as_models};
use crate::prelude::*;

/// The last band has 5 rows, 16 terms follow the last chunk, and the last panel is narrow.
const ROWS: usize = 191;
const DEPTH: usize = 304;
const COLS: usize = 330;

struct Factors {
    a: Vec<f64>,
    b: Vec<f64>,
}

impl Factors {
    /// Uniform numbers from `least` to 1.
    fn uniform(device: &Device, least: f64) -> Self {
        let [a, b] =
            [ROWS, COLS].map(|len| device.uniform(F32, &[len * DEPTH], Packed, least, 1.0));
        Self { a: a.reals(), b: b.reals() }
    }

    /// Multiplies each element by a power of two that follows from its row and column.
    fn scaled(mut self, exponents: [&dyn Fn(usize, usize) -> i32; 2]) -> Self {
        for ((values, cols), exponent) in
            [(&mut self.a, DEPTH), (&mut self.b, COLS)].into_iter().zip(exponents)
        {
            for (index, value) in values.iter_mut().enumerate() {
                *value *= 2f64.powi(exponent(index / cols, index % cols));
            }
        }
        self
    }

    fn product(&self, device: &Device, layouts: [Layout; 3]) -> Vec<f64> {
        let a = device.reals(F32, &[ROWS, DEPTH], layouts[0], &self.a);
        let b = device.reals(F32, &[DEPTH, COLS], layouts[1], &self.b);
        let c = device.poisoned(F32, &[ROWS, COLS], layouts[2]);
        ok(px_blas_gemm(device.blas, 1.0, a.arg(), b.arg(), 0.0, c.arg()));
        c.reals()
    }

    /// For each result, the sum of a function of its terms.
    fn sums(&self, function: impl Fn(f64) -> f64) -> Vec<f64> {
        let mut sums = vec![0.0; ROWS * COLS];
        for (sums, row) in sums.chunks_mut(COLS).zip(self.a.chunks(DEPTH)) {
            for (factor, others) in row.iter().zip(self.b.chunks(COLS)) {
                sums.iter_mut()
                    .zip(others)
                    .for_each(|(sum, other)| *sum += function(factor * other));
            }
        }
        sums
    }

    /// Checks that the errors, each relative to its own terms, are near those of the ordinary tiles.
    fn expect_usual_errors(&self, what: &str, device: &Device, level: px_simd_level) {
        let (expected, sizes) = (self.sums(|term| term), self.sums(f64::abs));
        let error = |device: &Device, layouts| {
            let results = self.product(device, layouts).into_iter().zip(&expected).zip(&sizes);
            let squares = results.map(|((found, expected), size)| {
                ((found - expected) / size.max(f64::MIN_POSITIVE)).powi(2)
            });
            squares.sum::<f64>().sqrt()
        };
        // With this layout, the ordinary tiles also take the whole depth as one block.
        let usual = error(&Device::at(level, 2), LAYOUTS[0]);
        for found in [LAYOUTS[0], LAYOUTS[3]].map(|layouts| error(device, layouts)) {
            assert!(found <= 2.0 * usual, "{what}: the error is {found}, and usually {usual}");
        }
    }
}

/// Runs a check at each level that takes this path, which shows in the last bits of a product.
fn on_winograd(check: &dyn Fn(&Device, px_simd_level)) {
    for (level, name) in [(PX_SIMD_AVX2, "AVX2"), (PX_SIMD_AVX512, "AVX-512")] {
        if simd_levels().contains(&level) {
            let device = multiplying_as_models(level, 2);
            let factors = Factors::uniform(&device, -1.0);
            let [found, usual] =
                [&device, &Device::at(level, 2)].map(|own| factors.product(own, LAYOUTS[0]));
            if found != usual {
                check(&device, level);
                continue;
            }
            if cfg!(feature = "avx512-twin") {
                panic!("the build with the twins must take this path with {name} on any processor");
            }
        }
        note_skipped(&format!(
            "Winograd's inner product with {name}, which this processor does not take"
        ));
    }
}

#[test]
fn every_edge_of_a_tile_and_a_chunk() {
    on_winograd(&|device, _| {
        for turn in 0..48 {
            let sizes = [
                ROWS + turn % 6,
                [288, 289, 297, 304, 305, 320, 335, 769][turn % 8],
                [320, 321, 337][turn % 3],
            ];
            let (alpha, beta) = [(1.0, 0.0), (2.0, 3.0), (1.0, 1.0)][turn / 16];
            Gemm {
                alpha,
                beta,
                ..Gemm::new(F32, sizes, LAYOUTS[[0, 1, 2, 3, 9, 10, 4][turn % 7]])
            }
            .check_by_a_vector(device);
        }
    });
}

#[test]
fn large_products_are_exact_and_alike_at_any_thread_count() {
    on_winograd(&|device, level| {
        // Many tasks along the columns, several parts of the rows, and several slabs of the depth. In the
        // last, the final block is shorter than a chunk.
        let shapes = [[90, 200, 4300], [2100, 770, 200], [500, 4000, 192], [80, 11_530, 192]];
        for (sizes, layouts) in shapes.into_iter().zip(LAYOUTS) {
            let gemm = Gemm { alpha: 2.0, beta: 3.0, ..Gemm::new(F32, sizes, layouts) };
            gemm.check_by_a_vector(device);
            let [first, second] = [1, 7].map(|threads| {
                let device = multiplying_as_models(level, threads);
                let [.., c] =
                    gemm.run(&device, &|dtype, shape, layout| device.random(dtype, shape, layout));
                c.bits()
            });
            assert!(first == second, "the bits depend on the threads: {gemm:?}");
        }
    });
}

#[test]
fn errors_stay_near_those_of_the_ordinary_tiles() {
    type Exponent<'a> = &'a dyn Fn(usize, usize) -> i32;
    let none: Exponent = &|_, _| 0;
    let cases: [(&str, [Exponent; 2]); 7] = [
        ("even factors", [none, none]),
        (
            "uneven rows and columns",
            [&|row, _| row as i32 % 90 - 45, &|_, col| col as i32 % 60 - 30],
        ),
        ("tiny and huge rows", [&|row, _| [-100, 100][row % 2], none]),
        ("tiny and huge columns", [none, &|_, col| [-100, 0, 100][col / 64 % 3]]),
        (
            "inputs in other units",
            [&|_, term| term as i32 % 7 * 5, &|term, _| term as i32 % 7 * -5],
        ),
        (
            "one input in other units",
            [&|_, term| 20 * i32::from(term == 99), &|term, _| -20 * i32::from(term == 99)],
        ),
        ("columns that start small", [none, &|term, _| if term < 48 { -3 } else { 0 }]),
    ];
    on_winograd(&|device, level| {
        for ((what, exponents), least) in
            cases.into_iter().flat_map(|own| [(own, -1.0), (own, 0.0)])
        {
            Factors::uniform(device, least)
                .scaled(exponents)
                .expect_usual_errors(what, device, level);
        }
    });
}

/// This is where the path gives something up: a result to which the outlier adds little is less accurate
/// than usual for its own size. The errors are still the usual ones for the size of the row's results.
#[test]
fn an_outlier_among_the_inputs_gives_errors_of_the_usual_size() {
    on_winograd(&|device, level| {
        let outlier = |_, term| if term == 70 { 12 } else { 0 };
        let factors = Factors::uniform(device, -1.0).scaled([&outlier, &|_, _| 0]);
        let expected = factors.sums(|term| term);
        let [found, usual] = [device, &Device::at(level, 2)].map(|device| {
            let results = factors.product(device, LAYOUTS[0]).into_iter().zip(&expected);
            results.map(|(found, expected)| (found - expected).powi(2)).sum::<f64>().sqrt()
        });
        assert!(found <= 2.0 * usual, "the error is {found}, and usually {usual}");
    });
}

/// Adam would turn the noise of a gradient that should be zero into a whole step.
#[test]
fn zeros_stay_exact() {
    on_winograd(&|device, level| {
        let mut factors = Factors::uniform(device, -1.0);
        factors.a[7 * DEPTH..8 * DEPTH].fill(0.0);
        factors.a[9 * DEPTH..][..DEPTH / 2].fill(0.0);
        for term in 0..DEPTH {
            factors.b[term * COLS + 5] = 0.0;
            factors.b[term * COLS + 70] *= f64::from(term < DEPTH / 2);
        }
        let c = factors.product(device, LAYOUTS[0]);
        assert!(c[7 * COLS..8 * COLS].iter().all(|&value| value == 0.0));
        assert!(c.chunks(COLS).all(|row| row[5] == 0.0));
        assert_eq!(c[9 * COLS + 70], 0.0);
        factors.expect_usual_errors("zeros", device, level);
    });
}

#[test]
fn a_row_depends_on_no_other_row_and_infinities_stay() {
    on_winograd(&|device, _| {
        let mut factors = Factors::uniform(device, -1.0);
        factors.b[17 * COLS + 130] = -INFINITY;
        factors.b[300 * COLS + 200] = NAN;
        let before = LAYOUTS[..4].iter().map(|layouts| factors.product(device, *layouts));
        let before: Vec<_> = before.collect();
        let changes = [
            (3, 40, INFINITY),
            (50, 199, NAN),
            (52, 0, INFINITY),
            (52, 303, -INFINITY),
            (90, 5, 1e38),
        ];
        for (row, term, value) in changes {
            factors.a[row * DEPTH + term] = value;
        }
        let expected = factors.sums(|term| term);
        for (layouts, before) in LAYOUTS.into_iter().zip(before) {
            for (index, found) in factors.product(device, layouts).into_iter().enumerate() {
                let is_changed = changes.iter().any(|(row, ..)| *row == index / COLS);
                let is_right = match expected[index] {
                    expected if expected.is_nan() => found.is_nan(),
                    expected if expected.is_infinite() => found == expected,
                    expected if is_changed => (found - expected).abs() <= 1e-5 * 1e38,
                    _ => found == before[index],
                };
                assert!(is_right, "{found} for {} at {index}", expected[index]);
            }
        }
    });
}
