use crate::prelude::*;
use crate::reference::random::*;

#[test]
fn known_answers() {
    assert_eq!(philox([0; 4], [0; 2]), [0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8]);
    for device in devices() {
        let out = device.poisoned(U64, &[3], Packed);
        ok(px_philox_fill(device.handle, 42, 7, 3, 0, out.arg()));
        assert_eq!(out.bits(), [0xe5dfad308e396689, 0xd26c23e86d5b8e1a, 0x7867a58583d742f4]);
    }
}

fn check_draws(case: &Case) {
    let (seed, stage, item) = (case.random_word(), case.random_word() as u32, case.random_word());
    // The counter carries into its high word, or wraps, after three draws.
    let first = [0, (1 << 32) - 3, u64::MAX - 2][case.random_word() as usize % 3];
    let draws: Vec<_> = (0..case.count() as u64)
        .map(|index| draw(seed, stage, item, first.wrapping_add(index)))
        .collect();

    let words = case.output_of(U64, case.shape);
    ok(px_philox_fill(case.handle, seed, stage, item, first, words.arg()));
    assert!(words.bits() == draws);

    let out = case.output();
    ok(px_random_uniform(case.handle, seed, stage, item, first, out.arg()));
    expect_same_reals(
        "uniform",
        &out.reals(),
        &draws.iter().map(|&draw| uniform(case.dtype, draw)).collect::<Vec<_>>(),
    );

    let out = case.output();
    ok(px_random_normal(case.handle, seed, stage, item, first, 1.5, 0.25, out.arg()));
    expect_close(
        "normal",
        &out,
        &draws.iter().map(|&draw| exact(1.5) + exact(0.25) * normal(draw)).collect::<Vec<_>>(),
    );

    let x = case.first();
    for &rate in if case.is_large() { &[0.3][..] } else { &[0.0, 0.3, 1.0] } {
        let (out, replaced) = (case.output(), case.writable(&x));
        ok(px_dropout(case.handle, seed, stage, item, first, x.arg(), rate, out.arg()));
        ok(px_dropout(case.handle, seed, stage, item, first, replaced.arg(), rate, replaced.arg()));
        let expected: Vec<_> = exacts(&x)
            .into_iter()
            .zip(&draws)
            .map(|(x, &draw)| x * dropout_factor(draw, rate))
            .collect();
        [out, replaced].iter().for_each(|found| expect_close("dropout", found, &expected));
    }
}

#[test]
fn every_distribution_follows_the_stream() {
    for_cases(FLOATS, SHAPES, &check_draws);
    for_large_cases(FLOATS, LARGE_SHAPES, &check_draws);
}

#[test]
fn narrow_uniforms_never_round_up_to_one() {
    let count = if skips_large() { 3_000 } else { 100_000 };
    for device in devices() {
        for dtype in [Bf16, F16] {
            let out = device.poisoned(dtype, &[count], Packed);
            ok(px_random_uniform(device.handle, 1, 0, 0, 0, out.arg()));
            assert!(out.reals().iter().all(|value| (0.0..1.0).contains(value)));
        }
    }
}
