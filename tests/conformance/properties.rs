//! Seeded properties over random shapes and strides.

use std::collections::HashSet;

use proptest::collection::vec;
use proptest::prelude::Strategy;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::matmul::Gemm;
use crate::prelude::*;

fn for_all<S: Strategy>(cases: u32, strategy: S, check: impl Fn(S::Value)) {
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 50,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&strategy, |value| {
        check(value);
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

fn layouts() -> impl Strategy<Value = [Layout; 3]> {
    const ALL: &[Layout] = &[Packed, Offset, Padded, Strided, Reversed, ColumnMajor, Broadcast];
    [select(ALL), select(ALL), select(&ALL[..6])]
}

#[test]
fn ops_hold_for_any_shape_and_layout() {
    for device in devices() {
        for_all(
            150,
            (select(DTYPES), vec(0..9usize, 0..5), layouts()),
            |(dtype, shape, layouts)| {
                let case = Case { device: &device, dtype, shape: &shape, layouts };
                crate::copy::check_casts(&case);
                crate::elementwise::check_unary(&case);
                crate::elementwise::check_binary(&case);
                crate::reduce::check_reduce(&case);
                if dtype.is_float() {
                    crate::softmax::check_softmax(&case);
                }
            },
        );
    }
}

#[test]
fn gemm_holds_for_any_size_and_layout() {
    for device in devices() {
        for_all(
            300,
            (select(NUMBERS), [0..60usize, 0..90, 0..80], layouts(), 0..3u8),
            |(dtype, sizes, layouts, beta)| {
                Gemm { alpha: 2.0, beta: beta.into(), ..Gemm::new(dtype, sizes, layouts) }
                    .check_exactly(&device);
            },
        );
    }
}

/// The library may refuse an unusual interleaving too, so only what it accepts is judged.
#[test]
fn real_overlap_is_always_refused() {
    let device = Device::open();
    let arena = device.poisoned(U8, &[2048], Packed);
    let placement = || (select(&[U8, F16, I32][..]), 0..24usize, vec(0..14usize, 3));
    for_all(4000, (vec(1..4usize, 0..4), placement(), placement()), |(shape, from, to)| {
        let [(src, read), (dst, written)] = [from, to].map(|(dtype, start, strides)| {
            let (size, strides) = (dtype.size(), &strides[..shape.len()]);
            let offset = arena.raw.offset as usize + start * size;
            let bytes = positions(&shape, strides)
                .into_iter()
                .flat_map(|position| (0..size).map(move |byte| offset + position * size + byte));
            (
                strided(view(arena.raw.buffer, dtype, &shape), offset, strides),
                bytes.collect::<Vec<_>>(),
            )
        });
        let distinct: HashSet<_> = written.iter().collect();
        let overlaps = distinct.len() < written.len()
            || read != written && read.iter().any(|byte| distinct.contains(byte));
        match px_copy(Some(&src), Some(&dst)) {
            PX_OK => assert!(!overlaps),
            status => refused(status, PX_ERROR_OVERLAP, &["dst overlaps"]),
        }
    });
}

#[test]
fn disjoint_columns_of_one_pitch_do_not_overlap() {
    let device = Device::open();
    for_all(
        300,
        (1..4usize, 1..5usize, 1..7usize, [0..4usize, 0..4, 0..4], 0..3usize),
        |(batch, rows, width, gaps, turn)| {
            let pitch = 3 * width + gaps.iter().sum::<usize>();
            let packed = device.random(I32, &[batch, rows, pitch], Packed);
            let [a, b, out] = [0, 1, 2].map(|part| {
                let part = (part + turn) % 3;
                let column = part * width + gaps[..=part].iter().sum::<usize>();
                strided(
                    view(packed.raw.buffer, I32, &[batch, rows, width]),
                    packed.raw.offset as usize + 4 * column,
                    &[rows * pitch, pitch, 1],
                )
            });
            let expected: Vec<_> =
                read_reals(&a).into_iter().zip(read_reals(&b)).map(|(a, b)| a.max(b)).collect();
            ok(px_binary(device.handle, PX_BINARY_MAX, Some(&a), Some(&b), Some(&out)));
            assert_eq!(read_reals(&out), expected);
        },
    );
}
