use crate::prelude::*;
use crate::reference::elementwise::*;

pub fn check_unary(case: &Case) {
    let x = case.first();
    let ops = if case.is_large() {
        vec![PX_UNARY_NEG, PX_UNARY_GELU]
    } else {
        (0..=PX_UNARY_COS).collect()
    };
    for op in ops {
        let takes_integers = integer_unary(op, 0).is_some() && case.dtype != Bool;
        if !(case.dtype.is_float() || takes_integers || op == PX_UNARY_IDENTITY) {
            continue;
        }
        let (what, out, replaced) = (format!("unary {op}"), case.output(), case.writable(&x));
        ok(px_unary(case.handle, op, x.arg(), out.arg()));
        ok(px_unary(case.handle, op, replaced.arg(), replaced.arg()));
        if case.dtype.is_float() {
            let expected: Vec<_> = exacts(&x).into_iter().map(|x| unary(op, x)).collect();
            [out, replaced].iter().for_each(|found| expect_close(&what, found, &expected));
        } else {
            let expected: Vec<_> =
                x.integers().into_iter().filter_map(|x| integer_unary(op, x)).collect();
            [out, replaced].iter().for_each(|found| expect_wrapped(&what, found, &expected));
        }
    }
}

#[test]
fn unary_ops() {
    for_cases(ORDERED, SHAPES, &check_unary);
    for_large_cases(&[F32, F16, F64, I8], LARGE_SHAPES, &check_unary);
}

/// Inputs inside an op's domain, away from its pole.
pub fn in_domain(
    device: &Device,
    op: px_unary_op,
    dtype: Dtype,
    shape: &[usize],
    layout: Layout,
) -> Tensor {
    let least = if matches!(op, PX_UNARY_SQRT | PX_UNARY_LN) { 0.25 } else { -3.0 };
    device.uniform(dtype, shape, layout, least, 3.0)
}

fn check_unary_backward(case: &Case) {
    let dy = case.second();
    let chained = |slopes: Vec<Estimate>| {
        slopes.into_iter().zip(exacts(&dy)).map(|(slope, dy)| slope * dy).collect::<Vec<_>>()
    };
    for op in if case.is_large() { PX_UNARY_TANH..=PX_UNARY_TANH } else { 0..=PX_UNARY_COS } {
        let (what, saved) = (
            format!("backward {op}"),
            in_domain(case, op, case.dtype, case.shape, case.layouts[0]),
        );
        let expected = chained(saved.reals().into_iter().map(|x| slope(op, x)).collect());
        let mut sources = vec![(saved.arg(), None, expected.clone())];
        if slope_from_output(op, 1.0).is_some() {
            let slopes = saved.reals().into_iter().filter_map(|y| slope_from_output(op, y));
            sources.push((None, saved.arg(), chained(slopes.collect())));
        }
        if op <= PX_UNARY_NEG {
            sources.push((None, None, expected.clone()));
        }
        for (x, y, expected) in sources {
            for mode in MODES {
                let dx = case.gradient(mode, case.dtype, case.shape);
                ok(px_unary_backward(case.handle, op, x, y, dy.arg(), mode, dx.arg()));
                dx.expect(&what, &expected);
            }
        }
        let (for_x, for_dy) = (case.writable(&saved), case.writable(&dy));
        ok(px_unary_backward(
            case.handle,
            op,
            for_x.arg(),
            None,
            dy.arg(),
            PX_OVERWRITE,
            for_x.arg(),
        ));
        ok(px_unary_backward(
            case.handle,
            op,
            saved.arg(),
            None,
            for_dy.arg(),
            PX_ACCUMULATE,
            for_dy.arg(),
        ));
        expect_close(&what, &for_x, &expected);
        let totals: Vec<_> =
            expected.iter().zip(exacts(&dy)).map(|(&new, old)| new + old).collect();
        expect_close(&what, &for_dy, &totals);
    }
}

#[test]
fn unary_backward_ops() {
    for_cases(FLOATS, SHAPES, &check_unary_backward);
    for_large_cases(FLOATS, LARGE_SHAPES, &check_unary_backward);
}

#[test]
fn unary_backward_matches_finite_differences() {
    for device in devices() {
        for op in 0..=PX_UNARY_COS {
            let (x, dy) =
                (in_domain(&device, op, F64, &[19], Packed), device.random(F64, &[19], Packed));
            let [y, dx] = [(); 2].map(|_| device.poisoned(F64, &[19], Packed));
            ok(px_unary_backward(
                device.handle,
                op,
                x.arg(),
                None,
                dy.arg(),
                PX_OVERWRITE,
                dx.arg(),
            ));
            expect_finite_differences(&format!("op {op}"), &x, &dx, &|| {
                ok(px_unary(device.handle, op, x.arg(), y.arg()));
                weighted_sum(&y, &dy)
            });
        }
    }
}

#[test]
fn kinks_have_slope_zero() {
    for device in devices() {
        for op in [PX_UNARY_ABS, PX_UNARY_RELU] {
            let (x, dy) = (device.vector(F32, &[0.0, -0.0]), device.vector(F32, &[1.0; 2]));
            ok(px_unary_backward(
                device.handle,
                op,
                x.arg(),
                None,
                dy.arg(),
                PX_OVERWRITE,
                dy.arg(),
            ));
            assert_eq!(dy.reals(), [0.0; 2]);
        }
    }
}

fn binary_ops(dtype: Dtype) -> std::ops::RangeInclusive<px_binary_op> {
    (if dtype == Bool { PX_BINARY_MIN } else { PX_BINARY_ADD })..=PX_BINARY_MAX
}

/// The elements of two inputs that meet at each element of `out`.
fn pairs<T: Copy>(
    a: &Tensor,
    b: &Tensor,
    out: &Tensor,
    read: fn(&Tensor) -> Vec<T>,
) -> Vec<(T, T)> {
    let stretched = |input: &Tensor| {
        reference::reduce::pick(&read(input), &broadcast(&input.shape, &out.shape))
    };
    stretched(a).into_iter().zip(stretched(b)).collect()
}

/// Arithmetic is correctly rounded: f64 has enough bits that rounding it again gives the same.
#[track_caller]
fn expect_binary(op: px_binary_op, a: &Tensor, b: &Tensor, out: &Tensor) {
    let (what, dtype) = (format!("binary {op}"), out.dtype);
    if dtype.is_float() {
        let result = |(a, b)| exact(dtype.computed().round(binary(op, a, b)));
        expect_close(
            &what,
            out,
            &pairs(a, b, out, Tensor::reals).into_iter().map(result).collect::<Vec<_>>(),
        );
    } else {
        let result = |(a, b)| integer_binary(op, a, b);
        expect_wrapped(
            &what,
            out,
            &pairs(a, b, out, Tensor::integers).into_iter().map(result).collect::<Vec<_>>(),
        );
    }
}

fn replace_zeros(divisors: &Tensor) {
    divisors.set_bits(&divisors.bits().into_iter().map(|bits| bits.max(1)).collect::<Vec<_>>());
}

fn check_binary_of(case: &Case, a: &Tensor, b: &Tensor) {
    for op in PX_COMPARE_EQ..=if case.is_large() { PX_COMPARE_EQ } else { PX_COMPARE_GE } {
        let out = case.output_of(Bool, case.shape);
        ok(px_compare(case.handle, op, a.arg(), b.arg(), out.arg()));
        let orders: Vec<_> = match case.dtype.is_float() {
            true => {
                pairs(a, b, &out, Tensor::reals).iter().map(|(a, b)| a.partial_cmp(b)).collect()
            }
            false => {
                pairs(a, b, &out, Tensor::integers).iter().map(|(a, b)| a.partial_cmp(b)).collect()
            }
        };
        let expected = orders.into_iter().map(|order| u64::from(compare(op, order)));
        assert!(out.bits().into_iter().eq(expected), "compare {op}");
    }
    for op in binary_ops(case.dtype).filter(|&op| !case.is_large() || op == PX_BINARY_DIV) {
        if op == PX_BINARY_DIV && !case.dtype.is_float() {
            replace_zeros(b);
        }
        let out = case.output();
        ok(px_binary(case.handle, op, a.arg(), b.arg(), out.arg()));
        expect_binary(op, a, b, &out);
        if a.shape == case.shape {
            let out = case.writable(a);
            ok(px_binary(case.handle, op, out.arg(), b.arg(), out.arg()));
            expect_binary(op, a, b, &out);
        }
        if b.shape == case.shape {
            let out = case.writable(b);
            ok(px_binary(case.handle, op, a.arg(), out.arg(), out.arg()));
            expect_binary(op, a, b, &out);
        }
    }
}

pub fn check_binary(case: &Case) {
    check_binary_of(case, &case.first(), &case.second());
}

#[test]
fn binary_ops_and_comparisons() {
    for_cases(ORDERED, SHAPES, &check_binary);
    for_large_cases(&[F32, Bf16, I64, U8], LARGE_SHAPES, &check_binary);
}

#[test]
fn inputs_broadcast() {
    let shapes: [[&[usize]; 3]; 6] = [
        [&[5, 19], &[19], &[5, 19]],
        [&[5, 1], &[5, 19], &[5, 19]],
        [&[], &[37], &[37]],
        [&[37], &[1], &[37]],
        [&[3, 1, 9], &[4, 1], &[3, 4, 9]],
        [&[1, 3], &[0, 1], &[0, 3]],
    ];
    for [a, b, out] in shapes {
        for_cases(ORDERED, &[out], &|case| {
            check_binary_of(
                case,
                &case.random(case.dtype, a, case.layouts[0]),
                &case.random(case.dtype, b, case.layouts[1]),
            );
        });
    }
}

#[test]
fn every_pair_of_special_values() {
    for device in devices() {
        for &dtype in NUMBERS {
            let [a, b] = [[19, 1], [1, 19]].map(|shape| match dtype.is_float() {
                true => device.reals(dtype, &shape, Packed, &special_values(dtype)),
                false => {
                    let (least, most) = dtype.range();
                    let values: Vec<_> =
                        (-7..=7).chain([least, least + 1, most - 1, most]).collect();
                    device.integers(dtype, &shape, Packed, &values)
                }
            });
            check_binary_of(
                &Case { device: &device, dtype, shape: &[19, 19], layouts: [Packed; 3] },
                &a,
                &b,
            );
        }
    }
}

fn powers(a: &Tensor, b: &Tensor, out: &Tensor) -> Vec<Estimate> {
    let power = |(a, b): (f64, f64)| match out.dtype.computed().round(a.powf(b)) {
        value if value.is_finite() => Estimate::elementary(value),
        value => exact(value),
    };
    pairs(a, b, out, Tensor::reals).into_iter().map(power).collect()
}

#[test]
fn powers_of_tensors_and_scalars() {
    let check = |case: &Case| {
        let a = case.uniform(case.dtype, case.shape, case.layouts[0], 0.1, 4.0);
        let (b, out) = (case.second(), case.writable(&a));
        ok(px_binary(case.handle, PX_BINARY_POW, out.arg(), b.arg(), out.arg()));
        expect_close("pow", &out, &powers(&a, &b, &out));
        let (a, b) = (case.first(), case.vector(case.dtype, &[3.0]));
        ok(px_binary_scalar(case.handle, PX_BINARY_POW, a.arg(), scalar_of(&b), out.arg()));
        let cubes: Vec<_> = exacts(&a).into_iter().map(|a| a * a * a).collect();
        expect_close("cube", &out, &cubes);
    };
    for_cases(FLOATS, SHAPES, &check);
    for_large_cases(&[F32], LARGE_SHAPES, &check);
}

#[test]
fn powers_have_the_special_cases_of_c() {
    let positive = [0.0, 0.5, 1.0, 2.0, 2.5, 3.0, 1e30, INFINITY];
    let values = [&positive[..], &positive.map(|value| -value), &[NAN]].concat();
    for device in devices() {
        for dtype in [F32, F64] {
            let [a, b] =
                [[17, 1], [1, 17]].map(|shape| device.reals(dtype, &shape, Packed, &values));
            let out = device.poisoned(dtype, &[17, 17], Packed);
            ok(px_binary(device.handle, PX_BINARY_POW, a.arg(), b.arg(), out.arg()));
            expect_close("pow", &out, &powers(&a, &b, &out));
        }
    }
}

#[test]
fn where_chooses_between_its_inputs() {
    let check = |case: &Case| {
        let last = &case.shape[case.shape.len().saturating_sub(1)..];
        for shapes in [[case.shape; 2], [last, &[]]] {
            let condition = case.random(Bool, shapes[0], case.layouts[1]);
            let (a, b) = (case.first(), case.random(case.dtype, shapes[1], Packed));
            let [flags, yes, no] = [&condition, &a, &b].map(|input| {
                reference::reduce::pick(&input.bits(), &broadcast(&input.shape, case.shape))
            });
            let chosen = (0..flags.len()).map(|at| if flags[at] != 0 { yes[at] } else { no[at] });
            let normal = |bits: u64| if case.dtype == Bool { bits.min(1) } else { bits };
            let expected: Vec<_> = chosen.map(normal).collect();
            let (out, replaced) = (case.output(), case.writable(&a));
            ok(px_where(case.handle, condition.arg(), a.arg(), b.arg(), out.arg()));
            ok(px_where(case.handle, condition.arg(), replaced.arg(), b.arg(), replaced.arg()));
            assert!(out.bits() == expected && replaced.bits() == expected);
        }
    };
    for_cases(ORDERED, SHAPES, &check);
    for_large_cases(&[F32, Bf16], LARGE_SHAPES, &check);
}

fn scalar_of(tensor: &Tensor) -> px_scalar {
    match tensor.dtype {
        U64 => px_scalar_u64(tensor.integers()[0] as u64),
        dtype if dtype.is_float() => px_scalar_f64(tensor.reals()[0]),
        _ => px_scalar_i64(tensor.integers()[0] as i64),
    }
}

fn check_binary_scalar(case: &Case) {
    let a = case.first();
    for op in binary_ops(case.dtype).filter(|&op| !case.is_large() || op == PX_BINARY_MUL) {
        let b = case.random(
            if case.dtype.is_float() { case.dtype.computed() } else { case.dtype },
            &[],
            Packed,
        );
        if op == PX_BINARY_DIV {
            replace_zeros(&b);
        }
        let (out, replaced) = (case.output(), case.writable(&a));
        ok(px_binary_scalar(case.handle, op, a.arg(), scalar_of(&b), out.arg()));
        ok(px_binary_scalar(case.handle, op, replaced.arg(), scalar_of(&b), replaced.arg()));
        [out, replaced].iter().for_each(|found| expect_binary(op, &a, &b, found));
    }
}

#[test]
fn binary_ops_with_a_scalar() {
    for_cases(ORDERED, SHAPES, &check_binary_scalar);
    for_large_cases(&[F32, F16, I32], LARGE_SHAPES, &check_binary_scalar);
}

#[test]
fn an_integer_zero_divisor_is_a_data_fault() {
    for_cases(INTEGERS, &[&[3], &[5, 333]], &|case| {
        let (a, out, mut divisors) = (case.first(), case.output(), vec![1; case.count()]);
        divisors[case.count() - 1] = 0;
        let b = case.integers(case.dtype, case.shape, case.layouts[1], &divisors);
        case.expect_data_fault(
            px_binary(case.handle, PX_BINARY_DIV, a.arg(), b.arg(), out.arg()),
            &["div", "zero"],
        );
        case.expect_data_fault(
            px_binary_scalar(case.handle, PX_BINARY_DIV, a.arg(), px_scalar_i64(0), out.arg()),
            &["div", "zero"],
        );
        ok(px_binary(case.handle, PX_BINARY_ADD, a.arg(), b.arg(), out.arg()));
        expect_binary(PX_BINARY_ADD, &a, &b, &out);
    });
}

fn check_fill(case: &Case) {
    let (value, out) = (case.random(case.dtype, &[], Packed), case.output());
    ok(px_fill(case.handle, scalar_of(&value), out.arg()));
    let bits = if case.dtype == Bool { value.bits()[0].min(1) } else { value.bits()[0] };
    assert!(out.bits() == vec![bits; case.count()]);
}

#[test]
fn fill() {
    for_cases(DTYPES, SHAPES, &check_fill);
    for_large_cases(DTYPES, LARGE_SHAPES, &check_fill);
}

fn check_axpy_and_scal(case: &Case) {
    let (x, alpha) = (case.first(), if case.dtype.is_float() { -0.3 } else { 3.0 });
    let expect = |what, found: &Tensor, old: Option<&Tensor>| {
        if case.dtype.is_float() {
            let old = old.map_or(vec![exact(0.0); x.count()], exacts);
            let expected =
                exacts(&x).into_iter().zip(old).map(|(x, y)| Estimate::rounded(alpha) * x + y);
            expect_close(what, found, &expected.collect::<Vec<_>>());
        } else {
            let old = old.map_or(vec![0; x.count()], Tensor::integers);
            let expected = x.integers().into_iter().zip(old).map(|(x, y)| alpha as i128 * x + y);
            expect_wrapped(what, found, &expected.collect::<Vec<_>>());
        }
    };
    for dtype in [case.dtype, case.dtype.computed()] {
        let old = case.random(dtype, case.shape, Packed);
        let y = case.writable(&old);
        ok(px_blas_axpy(case.blas, alpha, x.arg(), y.arg()));
        expect("axpy", &y, Some(&old));
    }
    let (both, scaled) = (case.writable(&x), case.writable(&x));
    ok(px_blas_axpy(case.blas, alpha, both.arg(), both.arg()));
    expect("axpy in place", &both, Some(&x));
    ok(px_blas_scal(case.blas, alpha, scaled.arg()));
    expect("scal", &scaled, None);
}

#[test]
fn axpy_and_scal() {
    for_cases(NUMBERS, SHAPES, &check_axpy_and_scal);
    for_large_cases(NUMBERS, LARGE_SHAPES, &check_axpy_and_scal);
}
