//! The precision policies, and the scaling of the loss in f16.

use std::ffi::CString;

use crate::prelude::*;

const HALVES: [(px_precision, Dtype); 2] = [(PX_PRECISION_BF16, Bf16), (PX_PRECISION_F16, F16)];

/// Lets the scale fall until this batch's gradient fits. Skipped updates change no weight.
fn differentiate_within_range(device: &Device, model: &Model, data: &Data) {
    let optimizer = Optimizer::new(device, PX_OPTIMIZER_SGD);
    model.differentiate(data);
    while !model.gradient().iter().all(|slope| slope.is_finite()) {
        ok(px_model_update(model.0, optimizer.0));
        model.differentiate(data);
    }
}

/// Each parameter by itself, or a small one could hide behind the rest.
#[test]
fn gradients_are_near_those_of_f32() {
    let device = Device::open();
    for name in ARCHITECTURES.into_iter().chain(SCANNING) {
        let (exact, data) = (Model::tiny(&device, name), Expected::of(name).batch(&device, 0));
        exact.differentiate(&data);
        // TF32 has the significand of f16.
        for (precision, dtype) in HALVES.into_iter().chain([(PX_PRECISION_TF32, F16)]) {
            let model = Model::tiny(&device, name).with_precision(precision);
            differentiate_within_range(&device, &model, &data);
            assert_eq!(model.gradient_view(None).dtype, PX_DTYPE_F32);
            assert_eq!(model.weights(), exact.weights());
            assert!(precision == PX_PRECISION_TF32 || model.gradient() != exact.gradient());
            for name in model.names().into_iter().map(|name| CString::new(name).unwrap()) {
                let [found, expected] =
                    [&model, &exact].map(|own| read_reals(&own.gradient_view(Some(&name))));
                let error = distance(&found, &expected) / dot(&expected, &expected).sqrt();
                assert!(error <= 16.0 * dtype.roundoff(), "{name:?} at {precision}: {error}");
            }
        }
    }
}

#[test]
fn every_change_of_the_parameters_reaches_the_working_copy() {
    let (device, name) = (Device::open(), "llama-linear");
    let (expected, untrained) = (Expected::of(name), Model::tiny(&device, name));
    let data = expected.batch(&device, 0);
    for (precision, _) in HALVES {
        let model = Model::tiny(&device, name).with_precision(precision);
        let mut last = model.predict_sequences(&device, &data.inputs);
        // A clone makes its working copy afresh.
        let mut expect_seen = |what: &str| {
            let clone = model.clone_to(&device);
            let [tokens, expected_tokens] =
                [&model, &clone].map(|own| own.generate(&expected.prompt, 3, sampled(1)));
            let [found, expected] =
                [&model, &clone].map(|own| own.predict_sequences(&device, &data.inputs));
            expect_same_reals(what, &found, &expected);
            assert!(tokens == expected_tokens && found != last, "{what}");
            last = found;
        };
        let optimizer = Optimizer::new(&device, PX_OPTIMIZER_ADAM);
        while optimizer.progress().steps == 0 {
            model.step(&optimizer, &data);
        }
        expect_seen("a step");
        if precision == PX_PRECISION_BF16 {
            model.step(&Optimizer::new(&device, PX_OPTIMIZER_LBFGS), &data);
            expect_seen("L-BFGS");
        }
        ok(px_model_copy_parameters(model.0, untrained.0));
        expect_seen("a copy");
        let head = model.parameter(c"lm_head.weight");
        for _ in 0..2 {
            write_reals(&head, &device.random_reals(23 * 8, -1.0, 1.0));
            expect_seen("the host's write");
        }
    }
}

#[test]
fn the_precision_changes_and_changes_back() {
    let (device, name) = (Device::open(), "gpt2-options");
    let (model, inputs) = (Model::tiny(&device, name), Expected::of(name).batch(&device, 0).inputs);
    let output = model.output_for(&device, &inputs);
    for precision in [PX_PRECISION_BF16, PX_PRECISION_F16, PX_PRECISION_FULL] {
        ok(model.try_forward(&views(&inputs), 0, &[output.raw]));
        ok(px_model_set_precision(model.0, precision));
        refused(model.backward(&[output.raw], PX_OVERWRITE, &[]), PX_ERROR_STATE, &[]);
        let fresh = Model::tiny(&device, name).with_precision(precision);
        let [found, expected] = [&model, &fresh].map(|own| own.predict_sequences(&device, &inputs));
        assert_eq!((found, model.summary().precision), (expected, precision));
    }
    refused(px_model_set_precision(model.0, 4), PX_ERROR_ARGUMENT, &["precision is 4"]);
    let wide = Model::new(&device, F64, 0);
    refused(px_model_set_precision(wide.0, PX_PRECISION_BF16), PX_ERROR_DTYPE, &["bf16", "f64"]);
}

/// `y = w x + b`, from zeros. With `x` 1 the gradient of both is `y - target`.
fn line(device: &Device, precision: px_precision) -> Model {
    let model = Model::new(device, F32, 0).with_precision(precision);
    model.dense(c"line", model.input(&[1]), 1, PX_UNARY_IDENTITY);
    model.set_weights(&[0.0; 2]);
    model
}

fn number(device: &Device, value: f64) -> Tensor {
    device.reals(F32, &[1, 1], Packed, &[value])
}

fn aim_at(device: &Device, target: f64) -> Data {
    Data::new(vec![number(device, 1.0)], number(device, target), PX_LOSS_MSE)
}

fn scale_and_skips(model: &Model) -> (f64, u64) {
    (model.summary().loss_scale, model.summary().skipped_steps)
}

/// The twin never gets the batches that overflow, and goes on to the same bits.
#[test]
fn an_overflow_halves_the_scale_and_leaves_no_other_trace() {
    let device = Device::open();
    for accumulation_steps in [1, 2] {
        let options = px_optimizer_options {
            learning_rate: 0.01,
            warmup_steps: 3,
            accumulation_steps,
            ..optimizer_options(PX_OPTIMIZER_ADAMW)
        };
        let [(model, optimizer), (twin, own)] =
            [(); 2].map(|()| (line(&device, PX_PRECISION_F16), Optimizer::with(&device, options)));
        let (near, far) = (aim_at(&device, 0.25), aim_at(&device, 1000.0));
        for skips in 1..=4 {
            if skips % 2 == 0 {
                assert!((model.step(&optimizer, &far) / 500_000.0 - 1.0).abs() < 1e-3);
            } else {
                model.differentiate(&far);
                ok(px_model_update(model.0, optimizer.0));
            }
            assert_eq!(scale_and_skips(&model), (65536.0 / f64::from(1 << skips), skips));
            assert_eq!(model.weights(), twin.weights());
            assert_eq!(model.step(&optimizer, &near), twin.step(&own, &near));
            assert_eq!(optimizer.progress().steps, skips / accumulation_steps);
        }
        assert!(model.weights() == twin.weights() && model.weights()[0] > 0.0);
        assert_eq!(scale_and_skips(&twin), (65536.0, 0));
    }
}

#[test]
fn faults_are_not_taken_for_overflows() {
    let (device, other) = (Device::open(), Device::open());
    let (model, optimizer) =
        (line(&device, PX_PRECISION_F16), Optimizer::new(&device, PX_OPTIMIZER_ADAM));
    let status = model.try_step(&optimizer, &aim_at(&device, f64::NAN), None);
    device.expect_data_fault(status, &["loss"]);

    let (far, lbfgs) = (aim_at(&device, 1000.0), Optimizer::new(&device, PX_OPTIMIZER_LBFGS));
    refused(model.try_step(&lbfgs, &far, None), PX_ERROR_UNSUPPORTED, &["L-BFGS", "f16"]);
    model.differentiate(&far);
    refused(px_model_update(model.0, lbfgs.0), PX_ERROR_UNSUPPORTED, &["L-BFGS"]);
    let foreign = Optimizer::new(&other, PX_OPTIMIZER_ADAM);
    refused(px_model_update(model.0, foreign.0), PX_ERROR_WRONG_DEVICE, &[]);
    assert_eq!((scale_and_skips(&model), model.weights()), ((65536.0, 0), vec![0.0; 2]));
}

#[test]
fn the_scale_doubles_after_2000_good_steps() {
    if skips_large() {
        return;
    }
    let device = Device::open();
    let (model, optimizer, data) = (
        line(&device, PX_PRECISION_F16),
        Optimizer::new(&device, PX_OPTIMIZER_SGD),
        aim_at(&device, 0.125),
    );
    for (steps, scale) in [(1999, 65536.0), (1, 131_072.0)] {
        (0..steps).for_each(|_| ok(model.try_step(&optimizer, &data, None)));
        assert_eq!(scale_and_skips(&model), (scale, 0));
    }
}

/// Unscaled, the tiny gradient would be 0 in f16.
#[test]
fn the_host_sees_true_gradients_which_add_up_across_scales() {
    let (device, tiny) = (Device::open(), power_of_two(-28));
    let (model, optimizer) =
        (line(&device, PX_PRECISION_F16), Optimizer::new(&device, PX_OPTIMIZER_SGD));
    model.set_weights(&[2.0, -2.0]);
    let (data, seed, dx) = (aim_at(&device, -tiny), number(&device, tiny), number(&device, 7.0));
    for _ in 0..2 {
        model.differentiate(&data);
        assert_eq!(model.gradient(), [tiny; 2]);
        ok(model.try_differentiate(&data, 0, PX_ACCUMULATE, None));
        assert_eq!(model.gradient(), [2.0 * tiny; 2]);
        for (mode, sum) in [(PX_ACCUMULATE, 3.0), (PX_OVERWRITE, 1.0)] {
            assert_eq!(model.forward(&device, &data.inputs, 0), [0.0]);
            ok(model.backward(&[seed.raw], mode, &[dx.raw]));
            assert_eq!((model.gradient(), dx.reals()), (vec![sum * tiny; 2], vec![2.0 * tiny]));
        }
        model.step(&optimizer, &aim_at(&device, 1000.0));
    }
    assert_eq!(scale_and_skips(&model), (16384.0, 2));
}

/// With dropout. One token alone has so large a gradient that f16 overflows.
#[test]
fn resuming_gives_the_same_bits() {
    let (device, folder, name) = (Device::open(), tempfile::tempdir().unwrap(), "gpt2-options");
    let (path, expected) = (folder.path().join("state"), Expected::of(name));
    let batches = [next_tokens(&device, 1, &[1, 2]), expected.batch(&device, 0)];
    for (precision, _) in HALVES {
        let options = px_pretrained_options { precision, ..loading(0) };
        let start = (
            Model::pretrained(&device, &tiny(name), options),
            Optimizer::new(&device, PX_OPTIMIZER_ADAMW),
        );
        let train = |(model, optimizer): &(Model, Optimizer)| {
            let losses = batches.each_ref().map(|data| model.step(optimizer, data));
            ok(model.save(Some(optimizer), &path));
            (losses, scale_and_skips(model), std::fs::read(&path).unwrap())
        };
        assert_eq!(train(&start).1.1 > 0, precision == PX_PRECISION_F16);
        let resumed = Model::load(&device, &path);
        assert!(train(&resumed) == train(&start), "precision {precision}");
        assert!(resumed.1.progress().steps > 0);
    }
}
