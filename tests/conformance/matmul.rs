use crate::prelude::*;
use crate::reference::matmul::batched;
use crate::reference::reduce::{dot, integer_dot};

#[derive(Clone, Copy, Debug)]
pub struct Gemm<'a> {
    pub dtypes: [Dtype; 2],
    /// m, k and n.
    pub sizes: [usize; 3],
    pub batches: [&'a [usize]; 3],
    pub layouts: [Layout; 3],
    pub alpha: f64,
    pub beta: f64,
}

impl Gemm<'_> {
    pub fn new(dtype: Dtype, sizes: [usize; 3], layouts: [Layout; 3]) -> Self {
        Self { dtypes: [dtype; 2], sizes, batches: [&[]; 3], layouts, alpha: 1.0, beta: 0.0 }
    }

    /// Runs on operands from `make`; gives the factors, the old `c` unless that is poisoned, and the new.
    pub fn run(
        &self,
        device: &Device,
        make: &dyn Fn(Dtype, &[usize], Layout) -> Tensor,
    ) -> [Tensor; 4] {
        let [m, k, n] = self.sizes;
        let shape = [self.batches[2], &[m, n]].concat();
        let a = make(self.dtypes[0], &[self.batches[0], &[m, k]].concat(), self.layouts[0]);
        let b = make(self.dtypes[0], &[self.batches[1], &[k, n]].concat(), self.layouts[1]);
        let (old, c) = (
            make(self.dtypes[1], &shape, Packed),
            device.poisoned(self.dtypes[1], &shape, self.layouts[2]),
        );
        if self.beta != 0.0 {
            c.set_bits(&old.bits());
        }
        ok(px_blas_gemm(device.blas, self.alpha, a.arg(), b.arg(), self.beta, c.arg()));
        [a, b, old, c]
    }

    /// Floats get small whole numbers, whose sums are exact in any order, so a single missing
    /// term shows at any depth.
    fn run_on_whole_numbers(&self, device: &Device) -> [Tensor; 4] {
        self.run(device, &|dtype, shape, layout| match dtype.is_float() {
            true => {
                let values: Vec<_> = (0..shape.iter().product())
                    .map(|_: usize| (device.random_word() % 7) as f64 - 3.0)
                    .collect();
                device.reals(dtype, shape, layout, &values)
            }
            false => device.random(dtype, shape, layout),
        })
    }

    /// Freivalds' check, for sizes at which the reference would take long: both sides are multiplied by
    /// a random vector.
    pub fn check_by_a_vector(&self, device: &Device) {
        let [a, b, old, c] = self.run_on_whole_numbers(device).map(|tensor| tensor.reals());
        let times = |matrix: &[f64], vector: &[f64]| -> Vec<f64> {
            let rows = matrix.chunks(vector.len());
            rows.map(|row| row.iter().zip(vector).map(|(x, y)| x * y).sum()).collect()
        };
        let vector: Vec<_> =
            (0..self.sizes[2]).map(|_| (device.random_word() % 1000 + 1) as f64).collect();
        let terms = times(&a, &times(&b, &vector)).into_iter().zip(times(&old, &vector));
        let expected: Vec<_> =
            terms.map(|(product, old)| self.alpha * product + self.beta * old).collect();
        assert!(times(&c, &vector) == expected, "{self:?}");
    }

    pub fn check_exactly(&self, device: &Device) {
        let [a, b, old, c] = self.run_on_whole_numbers(device);
        let what = format!("{self:?}");
        if c.dtype.is_float() {
            let dot = |x: &[f64], y: &[f64]| x.iter().zip(y).map(|(x, y)| x * y).sum();
            let products = batched(&a.reals(), &b.reals(), self.batches, self.sizes, dot);
            let results = products
                .into_iter()
                .zip(old.reals())
                .map(|(product, old)| exact(self.alpha * product + self.beta * old));
            expect_close(&what, &c, &results.collect::<Vec<_>>());
        } else {
            let products =
                batched(&a.integers(), &b.integers(), self.batches, self.sizes, integer_dot);
            let factors = [self.alpha as i128, self.beta as i128];
            let results = products
                .into_iter()
                .zip(old.integers())
                .map(|(product, old)| integer_dot(&factors, &[product, old]));
            expect_wrapped(&what, &c, &results.collect::<Vec<_>>());
        }
    }

    pub fn check_rounding(&self, device: &Device) {
        let [a, b, old, c] =
            self.run(device, &|dtype, shape, layout| device.random(dtype, shape, layout));
        let products = batched(&exacts(&a), &exacts(&b), self.batches, self.sizes, dot);
        let [alpha, beta] = [self.alpha, self.beta].map(Estimate::rounded);
        let results = products
            .into_iter()
            .zip(exacts(&old))
            .map(|(product, old)| alpha * product + beta * old);
        expect_close(&format!("{self:?}"), &c, &results.collect::<Vec<_>>());
    }
}

/// A CPU whose BLAS handle takes the quicker paths for f32 that a model takes.
pub fn multiplying_as_models(level: px_simd_level, threads: u32) -> Device {
    let mut device = Device::at(level, threads);
    let options = px_blas_options {
        struct_size: size_of::<px_blas_options>(),
        math_mode: PX_MATH_TF32,
        reserved: 0,
    };
    ok(px_blas_free(device.blas));
    // SAFETY: the options are a struct.
    device.blas = produced(|out| unsafe { px_blas_create(device.handle, &options, out) });
    device
}

/// The four transposes, each with a row-major and a column-major `c`, and then odd strides.
pub const LAYOUTS: [[Layout; 3]; 11] = [
    [Packed, Packed, Packed],
    [Padded, ColumnMajor, Padded],
    [ColumnMajor, Offset, Offset],
    [Reversed, Reversed, Packed],
    [Offset, Padded, ColumnMajor],
    [Packed, Reversed, Reversed],
    [ColumnMajor, Packed, ColumnMajor],
    [ColumnMajor, ColumnMajor, Reversed],
    [Strided, Strided, Strided],
    [Broadcast, Packed, Strided],
    [Packed, Broadcast, Padded],
];

#[test]
fn every_edge_of_a_tile() {
    let widest = if skips_large() { 9 } else { 66 };
    for device in devices() {
        for dtype in [F32, F64, I32] {
            for (m, n) in (1..=13).flat_map(|m| (1..=widest).map(move |n| (m, n))) {
                for layouts in &LAYOUTS[..4] {
                    let (k, beta) =
                        (1 + device.random_word() as usize % 19, (device.random_word() % 3) as f64);
                    Gemm { beta, ..Gemm::new(dtype, [m, k, n], *layouts) }.check_exactly(&device);
                }
            }
        }
    }
}

#[test]
fn every_dtype_layout_and_scale() {
    let sizes = [
        [0, 3, 4],
        [3, 4, 0],
        [5, 0, 7],
        [1, 0, 1],
        [1, 1, 1],
        [1, 67, 1],
        [1, 37, 21],
        [23, 41, 1],
        [3, 70, 35],
        [35, 33, 4],
        [19, 9, 37],
    ];
    for device in devices() {
        for &dtype in NUMBERS {
            for (sizes, layouts) in
                sizes.into_iter().flat_map(|sizes| LAYOUTS.map(|layouts| (sizes, layouts)))
            {
                for (alpha, beta, total) in [
                    (1.0, 0.0, dtype),
                    (2.0, 3.0, dtype),
                    (3.0, 0.0, dtype.computed()),
                    (1.0, 1.0, dtype.computed()),
                ] {
                    Gemm {
                        dtypes: [dtype, total],
                        alpha,
                        beta,
                        ..Gemm::new(dtype, sizes, layouts)
                    }
                    .check_exactly(&device);
                }
                if dtype.is_float() {
                    Gemm { alpha: -0.7, beta: 0.3, ..Gemm::new(dtype, sizes, layouts) }
                        .check_rounding(&device);
                }
            }
        }
    }
}

#[test]
fn batches_broadcast() {
    let batches: [[&[usize]; 3]; 6] = [
        [&[3], &[3], &[3]],
        [&[3], &[], &[3]],
        [&[], &[2, 2], &[2, 2]],
        [&[2, 1], &[3], &[2, 3]],
        [&[0], &[1], &[0]],
        [&[1], &[], &[1]],
    ];
    for device in devices() {
        for (batches, layouts) in
            batches.into_iter().flat_map(|batches| LAYOUTS.map(|layouts| (batches, layouts)))
        {
            for dtype in [F32, F64, Bf16, I8] {
                for sizes in [[7, 5, 18], [1, 33, 9], [9, 33, 2]] {
                    Gemm { batches, beta: 2.0, ..Gemm::new(dtype, sizes, layouts) }
                        .check_exactly(&device);
                }
            }
        }
    }
}

#[test]
fn alpha_zero_never_reads_the_factors() {
    for_cases(FLOATS, &[&[1, 9], &[9, 1], &[13, 21]], &|case| {
        let [a, b] = [[case.shape[0], 40], [40, case.shape[1]]]
            .map(|shape| case.poisoned(case.dtype, &shape, case.layouts[0]));
        let (old, zeroed) = (case.first(), case.output());
        let c = case.writable(&old);
        ok(px_blas_gemm(case.blas, 0.0, a.arg(), b.arg(), 2.0, c.arg()));
        expect_close("c", &c, &old.reals().iter().map(|old| exact(2.0 * old)).collect::<Vec<_>>());
        ok(px_blas_gemm(case.blas, 0.0, a.arg(), b.arg(), 0.0, zeroed.arg()));
        assert_eq!(zeroed.reals(), vec![0.0; case.count()]);
    });
}

#[test]
fn nan_and_infinity_reach_only_their_row_and_column() {
    for_cases(FLOATS, &[&[2, 9], &[9, 2], &[13, 21]], &|case| {
        let sizes @ [m, k, n] = [case.shape[0], 35, case.shape[1]];
        let (mut a, mut b) = (vec![1.0; m * k], vec![1.0; k * n]);
        (a[m * k - 1], b[k * n - 1], b[0]) = (INFINITY, 0.0, NAN);
        let (a, b, c) = (
            case.reals(case.dtype, &[m, k], case.layouts[0], &a),
            case.reals(case.dtype, &[k, n], case.layouts[1], &b),
            case.output(),
        );
        ok(px_blas_gemm(case.blas, 1.0, a.arg(), b.arg(), 0.0, c.arg()));
        expect_close("c", &c, &batched(&exacts(&a), &exacts(&b), [&[]; 3], sizes, dot));
    });
}

/// With AVX-512, whole panels of a `b` whose rows start cache lines are read where they lie.
#[test]
fn a_right_factor_of_whole_cache_lines() {
    for device in devices() {
        for dtype in [F32, F64] {
            for sizes in [[6, 131, 192], [29, 131, 192], [13, 810, 64]] {
                for left in [Packed, ColumnMajor] {
                    Gemm { beta: 1.0, ..Gemm::new(dtype, sizes, [left, Packed, Packed]) }
                        .check_exactly(&device);
                }
            }
        }
    }
}

/// Deep and small, several blocks deep, wide, tall, and skinny in each direction.
const LARGE_SIZES: [[usize; 3]; 24] = [
    [7, 8200, 9],
    [1, 20_011, 1],
    [2, 9001, 19],
    [17, 16_500, 3],
    [50, 1100, 70],
    [13, 40, 2100],
    [1100, 30, 37],
    [1, 300, 1301],
    [1301, 300, 2],
    [6, 530, 1030],
    // A few rows whose depth is cut into parts, the second wider than a task.
    [1, 1021, 421],
    [3, 131, 4133],
    [131, 97, 151],
    // Wide enough for all tasks to share a packed `a`: ragged bands and panels.
    [23, 301, 421],
    [283, 270, 389],
    // Turned, where `b` runs down: two blocks deep, and several groups of columns.
    [17, 1100, 481],
    [63, 170, 811],
    // Turned, and its depth cut into parts.
    [13, 8210, 67],
    // Turned, where `a` runs down and so is streamed: in one part and in several.
    [2711, 99, 5],
    [301, 900, 6],
    // With AVX-512: taller tiles for one and for two vectors of columns, and three bands that stream `b`.
    [1201, 97, 13],
    [17, 8300, 19],
    [13, 131, 1031],
    [16, 97, 1400],
];

/// The CPU's tiles round such rows to bf16 themselves. The deepest product has two blocks.
#[test]
fn products_of_bf16_with_whole_vectors_of_columns_are_exact() {
    let sizes = [[7, 9, 16], [20, 40, 112], [13, 1701, 80]];
    for device in devices() {
        for &sizes in &sizes[..if skips_large() { 1 } else { sizes.len() }] {
            for (beta, layout) in [(0.0, Packed), (1.0, Padded)] {
                Gemm { beta, ..Gemm::new(Bf16, sizes, [Packed, Packed, layout]) }
                    .check_exactly(&device);
            }
        }
    }
}

/// A dense layer's weight gets its gradient from such a product, which has its own kernel for pairs of bf16.
#[test]
fn transposed_products_of_bf16_in_whole_panels_are_exact_at_any_thread_count() {
    let sizes = [[32, 65, 64], [96, 301, 160], [672, 130, 288], [32, 6201, 32]];
    for &simd in simd_levels().iter().filter(|_| !skips_large()) {
        for (sizes, beta) in sizes.into_iter().zip([0.0, 1.0, 1.0, 0.0]) {
            let layouts = [ColumnMajor, Packed, Packed];
            let gemm = Gemm { dtypes: [Bf16, F32], beta, ..Gemm::new(Bf16, sizes, layouts) };
            expect_same_bits_at_any_thread_count(simd, &|device| {
                gemm.check_by_a_vector(device);
                let [.., c] =
                    gemm.run(device, &|dtype, shape, layout| device.random(dtype, shape, layout));
                assert!(c.reals().iter().all(|value| value.is_finite()), "{gemm:?}");
            });
        }
    }
}

/// Infinity times zero gives a negative NaN on x86, which here meets a positive one in `c`.
#[test]
fn the_sign_of_a_nan_is_the_same_at_any_thread_count() {
    if skips_large() {
        return;
    }
    for &simd in simd_levels() {
        for (dtype, cols) in [(Bf16, 200), (Bf16, 208), (F32, 200)] {
            let bits = [1, 2, 7].map(|threads| {
                let device = Device::at(simd, threads);
                let filled = |shape: [usize; 2], value: f64| {
                    device.reals(dtype, &shape, Packed, &vec![value; shape[0] * shape[1]])
                };
                let (a, b) = (filled([64, 256], f64::INFINITY), filled([256, cols], 0.0));
                let c = filled([64, cols], f64::NAN);
                ok(px_blas_gemm(device.blas, 1.0, a.arg(), b.arg(), 1.0, c.arg()));
                c.bits()
            });
            assert!(
                bits.iter().all(|own| *own == bits[0]),
                "{dtype:?}, {cols} columns, level {simd}"
            );
        }
    }
}

#[test]
fn large_products_are_exact() {
    if skips_large() {
        return;
    }
    for device in devices() {
        let mut dtypes = [F32, F64, F16, F32, I8, Bf16, I64].into_iter().cycle();
        for sizes in LARGE_SIZES {
            for layouts in &LAYOUTS[..9] {
                let (dtype, beta) = (dtypes.next().unwrap(), (device.random_word() % 2 * 3) as f64);
                Gemm { alpha: 2.0, beta, ..Gemm::new(dtype, sizes, *layouts) }
                    .check_exactly(&device);
            }
        }
        for sizes in [[5, 8300, 7], [40, 50, 60]] {
            Gemm {
                batches: [&[3, 1], &[2], &[3, 2]],
                beta: 1.0,
                ..Gemm::new(F32, sizes, LAYOUTS[0])
            }
            .check_exactly(&device);
        }
    }
}

#[test]
fn products_that_exceed_the_caches_are_exact() {
    if skips_large() {
        return;
    }
    let cases = [
        // A shared `a` of two slabs, each two blocks deep.
        (F32, [1451, 1101, 389], [ColumnMajor, Packed, Padded]),
        // A shared `a` that is converted, or made into pairs.
        (Bf16, [53, 1701, 401], [Packed, ColumnMajor, Packed]),
        (Bf16, [53, 1701, 401], [ColumnMajor, Packed, Packed]),
        // A tall `a`, which is read once.
        (F32, [6203, 70, 41], [Packed, Packed, Packed]),
        // A task for each group of columns, and several groups in a task.
        (F32, [301, 803, 211], [Padded, ColumnMajor, Packed]),
        (F32, [1040, 3101, 101], [Packed, Packed, Packed]),
    ];
    for device in devices() {
        for (dtype, sizes, layouts) in cases {
            let gemm = Gemm {
                dtypes: [dtype, F32],
                alpha: 2.0,
                beta: 3.0,
                ..Gemm::new(dtype, sizes, layouts)
            };
            gemm.check_by_a_vector(&device);
        }
    }
}

#[test]
fn large_products_have_the_same_bits_at_any_thread_count() {
    if skips_large() {
        return;
    }
    for &simd in simd_levels() {
        for sizes in LARGE_SIZES {
            expect_same_bits_at_any_thread_count(simd, &|device| {
                for (dtype, layouts) in [F32, F32, F64, Bf16, F32].into_iter().zip(LAYOUTS) {
                    let gemm = Gemm { alpha: 0.7, beta: 0.3, ..Gemm::new(dtype, sizes, layouts) };
                    let [.., c] = gemm
                        .run(device, &|dtype, shape, layout| device.random(dtype, shape, layout));
                    assert!(c.reals().iter().all(|value| value.is_finite()), "{gemm:?}");
                }
            });
        }
    }
}
