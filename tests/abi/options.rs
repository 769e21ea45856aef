use crate::prelude::*;

/// The options as a later header might declare them.
#[repr(C)]
struct Later {
    known: px_device_options,
    newer: u64,
}

fn open_later(options: &Later) -> px_status {
    let mut device = MaybeUninit::new(null_mut());
    // SAFETY: the struct has at least its `struct_size`; the handle is NULL or was written.
    unsafe {
        let status = px_device_open(c"cpu".as_ptr(), user(options).cast(), Some(&mut device));
        ok(px_device_free(device.assume_init()));
        status
    }
}

#[test]
fn device_names() {
    let open = |name| open_status(name, &default_options());
    [c"cpu", c"CPU", c"cpu:0", c"Auto"].map(open).into_iter().for_each(ok);
    for name in [c"", c"tpu", c"cuda:", c"cuda:-1", c"hip:x", c"\xff"] {
        refused(open(name), PX_ERROR_ARGUMENT, &["px_device_open"]);
    }
    refused(open(c"cuda:999"), PX_ERROR_UNAVAILABLE, &["cuda"]);
    refused(open(c"HIP:999"), PX_ERROR_UNAVAILABLE, &["hip"]);
    // SAFETY: NULL is refused before it is followed.
    unsafe {
        refused(
            px_device_open(null(), null(), Some(&mut MaybeUninit::uninit())),
            PX_ERROR_ARGUMENT,
            &["name is NULL"],
        );
        refused(px_device_open(c"cpu".as_ptr(), null(), None), PX_ERROR_ARGUMENT, &["out is NULL"]);
    }
}

#[test]
fn device_options_out_of_range() {
    let (defaults, bad) = (default_options(), |options, cause| {
        refused(open_status(c"cpu", &options), PX_ERROR_ARGUMENT, &[cause])
    });
    bad(px_device_options { threads: 1025, ..defaults }, "threads is 1025");
    bad(px_device_options { simd: PX_SIMD_AMX + 1, ..defaults }, "simd is 6");
    for struct_size in [0, 4, 12, usize::MAX] {
        bad(px_device_options { struct_size, ..defaults }, "struct_size");
    }
    let foreign = if cfg!(target_arch = "aarch64") { PX_SIMD_AVX2 } else { PX_SIMD_NEON };
    refused(
        open_status(c"cpu", &px_device_options { simd: foreign, ..defaults }),
        PX_ERROR_UNSUPPORTED,
        &[],
    );
}

#[test]
fn a_shorter_struct_is_neither_read_nor_written_past_its_size() {
    let mut options = px_device_options { threads: 9999, ..default_options() };
    // SAFETY: the struct is larger than the size given.
    ok(unsafe { px_device_options_init(&mut options, 8) });
    assert_eq!((options.struct_size, options.threads), (8, 9999));
    ok(open_status(c"cpu", &options));

    let device = Device::open();
    let mut stats = px_memory_stats {
        struct_size: 16,
        bytes_in_use: 7,
        peak_bytes: 7,
        allocations: 7,
        releases: 7,
    };
    // SAFETY: as above; NULL is refused before it is followed.
    unsafe {
        ok(px_device_memory_stats(device.handle, &mut stats));
        assert_eq!((stats.struct_size, stats.bytes_in_use, stats.peak_bytes), (16, 0, 7));
        stats.struct_size = 0;
        refused(
            px_device_memory_stats(device.handle, &mut stats),
            PX_ERROR_ARGUMENT,
            &["struct_size"],
        );
        refused(px_device_memory_stats(device.handle, null_mut()), PX_ERROR_ARGUMENT, &["NULL"]);
        refused(px_device_options_init(null_mut(), 40), PX_ERROR_ARGUMENT, &["NULL"]);
    }
}

#[test]
fn a_longer_struct_is_accepted_while_its_new_fields_are_zero() {
    let mut options = Later { known: default_options(), newer: 7 };
    // SAFETY: the size is that of the struct.
    ok(unsafe { px_device_options_init((&raw mut options).cast(), size_of::<Later>()) });
    assert_eq!((options.known.struct_size, options.newer), (size_of::<Later>(), 0));
    ok(open_later(&options));
    refused(open_later(&Later { newer: 1, ..options }), PX_ERROR_UNSUPPORTED, &["later version"]);
}

#[test]
fn blas_options() {
    let device = Device::open();
    let mut defaults = px_blas_options { struct_size: 0, math_mode: 7, reserved: 7 };
    // SAFETY: the size is that of the struct.
    ok(unsafe { px_blas_options_init(&mut defaults, size_of::<px_blas_options>()) });
    assert_eq!((defaults.math_mode, defaults.reserved), (PX_MATH_EXACT, 0));
    // SAFETY: the struct has its size set.
    let create = |options: px_blas_options, out: Option<&mut _>| unsafe {
        px_blas_create(device.handle, &options, out)
    };
    let out = &mut MaybeUninit::uninit();
    refused(
        create(px_blas_options { math_mode: 2, ..defaults }, Some(out)),
        PX_ERROR_ARGUMENT,
        &["math_mode is 2"],
    );
    refused(
        create(px_blas_options { reserved: 1, ..defaults }, Some(out)),
        PX_ERROR_ARGUMENT,
        &["reserved"],
    );
    ok(px_blas_free(produced(|out| {
        create(px_blas_options { math_mode: PX_MATH_TF32, ..defaults }, out)
    })));
}

#[test]
fn attention_options() {
    let (device, plain) = (Device::open(), defaults(px_attention_options_init));
    let px_attention_options { struct_size, scale, dropout, seed, item, stage, causal, window } =
        plain;
    assert_eq!((struct_size, scale, dropout), (size_of_val(&plain), 0.0, 0.0));
    assert_eq!((seed, item, stage, causal, window), (0, 0, 0, 0, 0));
    let tensors = [(); 2].map(|_| device.random(F32, &[1, 2, 1, 2], Packed));
    let ([x, out], lse) =
        (tensors.each_ref().map(Tensor::arg), device.random(F32, &[1, 1, 2], Packed));
    // SAFETY: the struct has at least its `struct_size`.
    let forward =
        |options| unsafe { px_attention(device.handle, x, x, x, None, &options, out, None, None) };
    // SAFETY: as above.
    let backward = |options, mode| unsafe {
        px_attention_backward(
            device.handle,
            x,
            x,
            x,
            None,
            &options,
            x,
            lse.arg(),
            x,
            mode,
            out,
            None,
            None,
        )
    };
    let bad = |options, cause: &str| {
        refused(forward(options), PX_ERROR_ARGUMENT, &["px_attention:", cause]);
        refused(backward(options, 0), PX_ERROR_ARGUMENT, &["px_attention_backward:", cause]);
    };
    for value in [-1.0, f64::NAN, f64::INFINITY] {
        bad(px_attention_options { scale: value, ..plain }, &format!("scale is {value}"));
        bad(px_attention_options { dropout: value, ..plain }, &format!("is {value}"));
    }
    bad(px_attention_options { dropout: 1.5, ..plain }, "is 1.5");
    bad(px_attention_options { causal: 2, ..plain }, "causal is 2");
    bad(px_attention_options { struct_size: 0, ..plain }, "struct_size");
    refused(backward(plain, 2), PX_ERROR_ARGUMENT, &["mode is 2"]);
    ok(forward(px_attention_options { struct_size: 24, causal: 2, ..plain }));
    // SAFETY: NULL is refused before it is followed.
    refused(unsafe { px_attention_options_init(null_mut(), 48) }, PX_ERROR_ARGUMENT, &["NULL"]);
}

#[test]
fn rope_options() {
    let (device, plain) = (Device::open(), defaults(px_rope_options_init));
    assert_eq!(
        (plain.struct_size, plain.pairing, plain.channels),
        (size_of_val(&plain), PX_PAIRING_HALVES, 0)
    );
    assert_eq!(
        [plain.theta, plain.stretch, plain.short_wavelength, plain.long_wavelength],
        [10_000.0, 1.0, 0.0, 0.0]
    );
    let x = device.random(F32, &[1, 2, 1, 4], Packed);
    // SAFETY: the struct has at least its `struct_size`.
    let rope =
        |options, flags| unsafe { px_rope(device.handle, x.arg(), None, &options, flags, x.arg()) };
    let bad = |options, cause: &str| refused(rope(options, 0), PX_ERROR_ARGUMENT, &[cause]);
    for value in [0.0, -1.0, f64::NAN, f64::INFINITY] {
        bad(px_rope_options { theta: value, ..plain }, &format!("theta is {value}"));
        bad(px_rope_options { stretch: value, ..plain }, &format!("stretch is {value}"));
    }
    for (short_wavelength, long_wavelength) in [
        (0.0, 8.0),
        (8.0, 0.0),
        (8.0, 8.0),
        (9.0, 8.0),
        (-1.0, 8.0),
        (f64::NAN, 8.0),
        (8.0, f64::INFINITY),
    ] {
        bad(px_rope_options { short_wavelength, long_wavelength, ..plain }, "short_wavelength");
    }
    bad(px_rope_options { pairing: 2, ..plain }, "pairing is 2");
    bad(px_rope_options { struct_size: 0, ..plain }, "struct_size");
    for channels in [3, 6] {
        refused(
            rope(px_rope_options { channels, ..plain }, 0),
            PX_ERROR_SHAPE,
            &[&format!("{channels} channels")],
        );
    }
    refused(rope(plain, 2), PX_ERROR_ARGUMENT, &["flags"]);
    ok(rope(px_rope_options { struct_size: 16, theta: -1.0, ..plain }, 0));
    // SAFETY: NULL is refused before it is followed.
    refused(unsafe { px_rope_options_init(null_mut(), 48) }, PX_ERROR_ARGUMENT, &["NULL"]);
}

#[test]
fn window_options_and_impossible_geometry() {
    let (device, plain) = (Device::open(), defaults(px_window_options_init));
    let px_window_options { struct_size, kernel, stride, padding, dilation } = plain;
    assert_eq!(struct_size, size_of_val(&plain));
    assert_eq!([kernel, stride, padding, dilation], [[0; 2], [0; 2], [0; 2], [1; 2]]);
    let [x, weight, out] =
        [[1, 2, 4, 5], [4, 2, 3, 3], [1, 4, 2, 3]].map(|shape| device.random(F32, &shape, Packed));
    // SAFETY: the window is a struct.
    let run = |window: px_window_options, groups| unsafe {
        px_conv2d(device.handle, x.arg(), weight.arg(), None, &window, groups, out.arg())
    };
    ok(run(plain, 1));
    refused(run(plain, 2), PX_ERROR_SHAPE, &["x has 2 channels", "takes 4"]);
    refused(run(plain, 3), PX_ERROR_SHAPE, &["groups is 3", "4 outputs"]);
    for (window, status, cause) in [
        (px_window_options { stride: [1, -1], ..plain }, PX_ERROR_ARGUMENT, "width is -1"),
        (px_window_options { dilation: [0, 1], ..plain }, PX_ERROR_ARGUMENT, "height is 0"),
        (px_window_options { dilation: [2, 1], ..plain }, PX_ERROR_SHAPE, "spans 5"),
        (px_window_options { kernel: [2, 3], ..plain }, PX_ERROR_SHAPE, "kernel is [2, 3]"),
    ] {
        refused(run(window, 1), status, &[cause]);
    }
}
