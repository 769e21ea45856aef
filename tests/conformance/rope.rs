use crate::prelude::*;
use crate::reference::elementwise::broadcast;
use crate::reference::reduce::pick;

const HEADS: Shapes = &[
    &[0, 3, 2, 4],
    &[2, 0, 2, 4],
    &[2, 3, 0, 4],
    &[1, 1, 1, 2],
    &[2, 3, 2, 6],
    &[3, 5, 1, 7],
    &[1, 4, 3, 40],
    &[2, 1, 2, 128],
    &[1, 2, 1, 256],
];

pub fn rope(
    device: &Device,
    x: &Tensor,
    positions: Option<&px_tensor>,
    options: &px_rope_options,
    flags: u64,
    out: &Tensor,
) {
    // SAFETY: the options have their size set.
    ok(unsafe { px_rope(device.handle, x.arg(), positions, options, flags, out.arg()) });
}

/// The defaults, a part of the head, a stretch, the bands of Llama 3, and the ramp of YaRN.
fn variants(channels: usize) -> [px_rope_options; 5] {
    let whole = if channels.is_multiple_of(2) { 0 } else { channels as i64 - 1 };
    let plain = px_rope_options { channels: whole, ..defaults(px_rope_options_init) };
    [
        plain,
        px_rope_options { channels: 2 * channels.div_ceil(5) as i64, theta: 50.0, ..plain },
        px_rope_options { stretch: 2.5, ..plain },
        px_rope_options {
            theta: 500_000.0,
            stretch: 8.0,
            short_wavelength: 100.0,
            long_wavelength: 8192.0,
            ..plain
        },
        px_rope_options { stretch: 4.0, ramp_start: 0.5, ramp_end: 9.0, ..plain },
    ]
}

/// Absent, or of any integer dtype and any shape that broadcasts. They reach so far that an angle
/// in f32 would be off by hundredths.
fn random_positions(case: &Case) -> Option<Tensor> {
    let (batch, length) = (case.shape[0], case.shape[1]);
    let shapes: [&[usize]; 4] = [&[batch, length], &[length], &[batch, 1], &[]];
    let shape = shapes.get(case.random_word() as usize % 6)?;
    let dtype = INTEGERS[case.random_word() as usize % INTEGERS.len()];
    let (least, most) = dtype.range();
    Some(case.uniform(
        dtype,
        shape,
        case.layouts[1],
        least.max(-1000) as f64,
        most.min(1 << 20) as f64,
    ))
}

fn check_rope(case: &Case) {
    let x = case.first();
    for &options in &variants(case.width())[..if case.is_large() { 1 } else { 5 }] {
        let options = px_rope_options { pairing: case.random_word() as u32 % 2, ..options };
        let (positions, inverse) = (random_positions(case), case.random_word().is_multiple_of(2));
        let places: Vec<_> = match &positions {
            Some(given) => pick(&given.reals(), &broadcast(&given.shape, &case.shape[..2])),
            None => (0..case.shape[0] * case.shape[1])
                .map(|index| (index % case.shape[1]) as f64)
                .collect(),
        };
        let expected = reference::rope::rope(
            case.dtype,
            &exacts(&x),
            &case.shape[2..],
            &places,
            &options,
            inverse,
        );
        let (out, replaced) = (case.output(), case.writable(&x));
        for (x, out) in [(&x, &out), (&replaced, &replaced)] {
            rope(
                case,
                x,
                optional(&positions),
                &options,
                if inverse { PX_ROPE_INVERSE } else { 0 },
                out,
            );
            expect_close(
                &format!("pairing {}, theta {}", options.pairing, options.theta),
                out,
                &expected,
            );
        }
    }
}

#[test]
fn every_variant_in_both_directions() {
    for_cases(FLOATS, HEADS, &check_rope);
    for_large_cases(FLOATS, &[&[2, 301, 3, 64], &[1, 1, 901, 128]], &check_rope);
}

/// With two pairs the default frequencies are 1 and 1/100.
#[test]
fn known_angles_with_the_default_options() {
    for device in devices() {
        let x = device.reals(F64, &[1, 1, 1, 4], Packed, &[1.0, 0.0, 0.0, 1.0]);
        let position = device.vector(I32, &[100.0]);
        // SAFETY: options may be NULL.
        ok(unsafe {
            px_rope(device.handle, x.arg(), position.arg(), std::ptr::null(), 0, x.arg())
        });
        let expected = [libm::cos(100.0), -libm::sin(1.0), libm::sin(100.0), libm::cos(1.0)];
        // A few roundings of an angle of 100.
        expect_close("out", &x, &expected.map(|value| Estimate { value, error: 400.0 }));
    }
}

#[test]
fn the_inverse_matches_finite_differences() {
    for device in devices() {
        for pairing in [PX_PAIRING_HALVES, PX_PAIRING_NEIGHBOURS] {
            let options = px_rope_options { pairing, ..variants(6)[1] };
            let [x, y, dy, dx] = [(); 4].map(|_| device.random(F64, &[1, 3, 1, 6], Packed));
            rope(&device, &dy, None, &options, PX_ROPE_INVERSE, &dx);
            expect_finite_differences("dx", &x, &dx, &|| {
                rope(&device, &x, None, &options, 0, &y);
                weighted_sum(&y, &dy)
            });
        }
    }
}
