//! Copies, casts, transposes, and moving data to and from the host.

use crate::prelude::*;
use crate::reference::elementwise::{integer_to_real, real_to_integer};

#[track_caller]
fn expect_cast(src: &Tensor, dst: &Tensor) {
    let (what, to) = (format!("{:?} as {:?}", src.dtype, dst.dtype), dst.dtype);
    match (src.dtype.is_float(), to.is_float()) {
        (true, true) => expect_same_reals(
            &what,
            &dst.reals(),
            &src.reals().into_iter().map(|x| to.round(x)).collect::<Vec<_>>(),
        ),
        (false, true) => expect_same_reals(
            &what,
            &dst.reals(),
            &src.integers().into_iter().map(|x| integer_to_real(to, x)).collect::<Vec<_>>(),
        ),
        (true, false) => expect_wrapped(
            &what,
            dst,
            &src.reals().into_iter().map(|x| real_to_integer(to, x)).collect::<Vec<_>>(),
        ),
        (false, false) => expect_wrapped(&what, dst, &src.integers()),
    }
}

fn check_casts_of(case: &Case, src: &Tensor) {
    for &dtype in
        DTYPES.iter().filter(|&&dtype| !case.is_large() || dtype == F16 || dtype == case.dtype)
    {
        let dst = case.output_of(dtype, case.shape);
        ok(px_copy(src.arg(), dst.arg()));
        expect_cast(src, &dst);
        if dtype.size() == src.dtype.size() {
            let mut replaced = case.writable(src);
            let before = replaced.raw;
            (replaced.dtype, replaced.raw.dtype) = (dtype, dtype.code());
            ok(px_copy(Some(&before), replaced.arg()));
            expect_cast(src, &replaced);
        }
    }
}

pub fn check_casts(case: &Case) {
    check_casts_of(case, &case.first());
}

#[test]
fn casts_between_all_dtypes() {
    for_cases(DTYPES, SHAPES, &check_casts);
    for_large_cases(&[F64, F32, I8, Bf16], LARGE_SHAPES, &check_casts);
}

#[test]
fn casts_between_f32_and_bf16_reach_every_element_of_any_length() {
    for device in devices() {
        for len in 1..=70 {
            for [from, to] in [[F32, Bf16], [Bf16, F32]] {
                let src = device.random(from, &[len], Packed);
                let dst = device.poisoned(to, &[len], Packed);
                ok(px_copy(src.arg(), dst.arg()));
                expect_cast(&src, &dst);
            }
        }
    }
}

#[test]
fn casts_round_once_and_saturate() {
    // Each power of two, the ties of each format above it, and what lies just beside those.
    let mut values = Vec::new();
    for exponent in (-150..-120).chain(-27..66).chain(126..129) {
        for tie in [
            0.0,
            power_of_two(-8),
            3.0 * power_of_two(-8),
            power_of_two(-11),
            3.0 * power_of_two(-11),
            power_of_two(-24),
            0.5,
            1.0 - power_of_two(-11),
            1.0 - power_of_two(-8),
        ] {
            for nudge in
                [0.0, power_of_two(-52), -power_of_two(-52), power_of_two(-29), -power_of_two(-23)]
            {
                let value = (1.0 + tie + nudge) * power_of_two(exponent);
                values.extend([value, -value]);
            }
        }
    }
    for device in devices() {
        for &dtype in NUMBERS {
            let src = if dtype.is_float() {
                device.vector(dtype, &[&values[..], &special_values(dtype)].concat())
            } else {
                let near: Vec<_> = values
                    .iter()
                    .flat_map(|&value| [value as i64 as i128 + 1, value as u64 as i128 - 1])
                    .collect();
                device.integers(dtype, &[near.len()], Packed, &near)
            };
            for &to in DTYPES {
                for layout in [Packed, Strided] {
                    let dst = device.poisoned(to, &src.shape, layout);
                    ok(px_copy(src.arg(), dst.arg()));
                    expect_cast(&src, &dst);
                }
            }
        }
    }
}

#[test]
fn every_f8_code_casts_exactly_and_back() {
    let codes: Vec<_> = (0..256).collect();
    let known = [0x01, 0x08, 0x38, 0x7E, 0x7F, 0x80, 0xC4].map(|code| F8.decode(code));
    let expected = [1.0 / 512.0, 1.0 / 64.0, 1.0, 448.0, NAN, -0.0, -3.0];
    expect_same_reals("the reference", &known, &expected);
    for device in devices() {
        for (&dtype, layout) in DTYPES.iter().flat_map(|dtype| [(dtype, Packed), (dtype, Strided)])
        {
            let src = device.bits(F8, &[256], layout, &codes);
            let [wide, back] = [dtype, F8].map(|dtype| device.poisoned(dtype, &[256], layout));
            ok(px_copy(src.arg(), wide.arg()));
            expect_cast(&src, &wide);
            ok(px_copy(wide.arg(), back.arg()));
            expect_cast(&wide, &back);
        }
    }
}

#[test]
fn casts_to_f8_round_ties_to_even_and_saturate() {
    for device in devices() {
        for &dtype in FLOATS {
            let mut cases = vec![(NAN, NAN)];
            cases.extend([464.0, 480.0, 512.0, dtype.largest(), INFINITY].map(|x| (x, 448.0)));
            for code in 0..0x7E {
                let [below, above, even] =
                    [code, code + 1, code + code % 2].map(|code| F8.decode(code));
                let tie = 0.5 * (below + above);
                let step = dtype.ulp(tie);
                cases.extend([(tie - step, below), (tie, even), (tie + step, above)]);
            }
            let (values, expected): (Vec<_>, Vec<_>) =
                cases.into_iter().flat_map(|(x, y)| [(x, y), (-x, -y)]).unzip();
            let (src, dst) =
                (device.vector(dtype, &values), device.vector(F8, &vec![1.0; values.len()]));
            ok(px_copy(src.arg(), dst.arg()));
            expect_same_reals(&format!("{dtype:?} as F8"), &dst.reals(), &expected);
        }
    }
}

#[test]
fn fill_rounds_once() {
    for device in devices() {
        for &dtype in FLOATS.iter().chain(&[F8]) {
            let out = device.poisoned(dtype, &[3], Packed);
            for value in [1.0 + dtype.roundoff() + power_of_two(-50), -0.0, 1e300, NAN] {
                ok(px_fill(device.handle, px_scalar_f64(value), out.arg()));
                expect_same_reals("fill", &out.reals(), &[dtype.round(value); 3]);
            }
            let value = (1 << 62) + (1 << (62 - dtype.format().0)) + 1;
            ok(px_fill(device.handle, px_scalar_i64(value), out.arg()));
            expect_same_reals("fill", &out.reals(), &[integer_to_real(dtype, value.into()); 3]);
        }
    }
}

#[test]
fn copies_between_devices() {
    let host = Device::cpu();
    for_cases(&[F32, I64], SHAPES, &|case| {
        let (src, back) = (case.first(), case.output());
        let there = host.poisoned(F64, case.shape, case.layouts[2]);
        ok(px_copy(src.arg(), there.arg()));
        expect_cast(&src, &there);
        ok(px_copy(there.arg(), back.arg()));
        expect_cast(&there, &back);
    });
}

fn check_transpose(case: &Case) {
    let (x, rank) = (case.first(), case.shape.len());
    for first in 0..rank {
        let mut shape = case.shape.to_vec();
        let mut strides: Vec<usize> =
            (0..rank).map(|axis| shape[axis + 1..].iter().product()).collect();
        shape.swap(first, rank - 1);
        strides.swap(first, rank - 1);
        let out = case.output_of(case.dtype, &shape);
        ok(px_transpose(case.handle, x.arg(), first as i32, -1, out.arg()));
        expect_same_elements(
            &out,
            &reference::reduce::pick(&x.bits(), &positions(&shape, &strides)),
        );
    }
}

/// A copy may turn any true into 1.
#[track_caller]
pub fn expect_same_elements(found: &Tensor, bits: &[u64]) {
    let canonical = |bits: &u64| if found.dtype == Bool { *bits.min(&1) } else { *bits };
    assert!(found.bits().iter().map(canonical).eq(bits.iter().map(canonical)));
}

#[test]
fn transposes() {
    for_cases(DTYPES, &[SHAPES, &[&[67, 41], &[32, 64]]].concat(), &check_transpose);
    for_large_cases(&[F32, F64, F16, U8], LARGE_SHAPES, &check_transpose);
}

fn check_write_and_read(case: &Case) {
    let (x, out, size) = (case.first(), case.output(), case.dtype.size());
    // The extra byte misaligns the host's side.
    let mut bytes = vec![0; 1 + case.count() * size];
    ok(read_bytes(&x.raw, &mut bytes[1..]));
    let expected: Vec<_> =
        x.bits().iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(size)).collect();
    assert!(bytes[1..] == expected);
    ok(write_bytes(&out.raw, &bytes[1..]));
    assert!(out.bits() == x.bits());
}

#[test]
fn strided_writes_and_reads() {
    for_cases(DTYPES, SHAPES, &check_write_and_read);
    for_large_cases(DTYPES, LARGE_SHAPES, &check_write_and_read);
}

/// The system commits only the pages that are touched.
#[test]
fn offsets_and_strides_reach_beyond_32_bits() {
    const PITCH: usize = (1 << 32) + 64;
    if skips_large() {
        return;
    }
    let (device, mut buffer) = (Device::open(), std::mem::MaybeUninit::uninit());
    if px_buffer_alloc(device.handle, PX_MEMORY_DEVICE, PITCH + 64, Some(&mut buffer))
        == PX_ERROR_OUT_OF_MEMORY
    {
        return note_skipped("64-bit offsets, for lack of 4 GiB of memory");
    }
    // SAFETY: the only other outcome is success, which writes the handle.
    let buffer = unsafe { buffer.assume_init() };
    let far = strided(view(buffer, U8, &[2, 2]), 0, &[PITCH, 1]);
    let out = device.poisoned(U8, &[2, 2], Packed);
    ok(write_bytes(&far, &[1, 2, 3, 4]));
    assert_eq!(read_reals(&strided(view(buffer, U8, &[2]), PITCH, &[1])), [3.0, 4.0]);
    ok(px_unary(device.handle, PX_UNARY_SQUARE, Some(&far), out.arg()));
    assert_eq!(out.integers(), [1, 4, 9, 16]);
    ok(px_blas_gemm(device.blas, 1.0, Some(&far), Some(&far), 0.0, out.arg()));
    assert_eq!(out.integers(), [7, 10, 15, 22]);
    ok(px_buffer_free(buffer));
}
