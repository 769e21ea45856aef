//! The caller's ops as layers. The op is `x * scale`, with one scale for each feature.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::prelude::*;

/// Registered for as long as it lives. Each test has its own name, since the registry is the process's.
struct Scale {
    name: &'static CStr,
    fails: &'static AtomicBool,
}

fn device_kind() -> px_device_kind {
    match device_name().to_bytes().to_ascii_lowercase() {
        name if name.starts_with(b"cuda") => PX_DEVICE_CUDA,
        name if name.starts_with(b"hip") => PX_DEVICE_HIP,
        _ => PX_DEVICE_CPU,
    }
}

unsafe extern "C" fn forward(fails: *mut c_void, operands: *const px_op_operands) -> px_status {
    // SAFETY: the op has two inputs and one output, and `user` is a static flag.
    let (fails, device, [x, scale], y) = unsafe {
        (
            &*fails.cast::<AtomicBool>(),
            (*operands).device,
            &*(*operands).inputs.cast::<[px_tensor; 2]>(),
            (*operands).outputs.as_ref(),
        )
    };
    if fails.load(SeqCst) {
        PX_ERROR_IO
    } else {
        px_binary(device, PX_BINARY_MUL, Some(x), Some(scale), y)
    }
}

unsafe extern "C" fn backward(_: *mut c_void, operands: *const px_op_operands) -> px_status {
    // SAFETY: the op has two inputs and one output.
    let (device, [x, scale], dy, [dx, dscale]) = unsafe {
        let operands = &*operands;
        (
            operands.device,
            &*operands.inputs.cast::<[px_tensor; 2]>(),
            &*operands.output_gradients,
            &*operands.input_gradients.cast::<[px_tensor; 2]>(),
        )
    };
    caught(|| {
        if !dx.buffer.is_null() {
            ok(px_binary(device, PX_BINARY_MUL, Some(dy), Some(scale), Some(dx)));
        }
        if !dscale.buffer.is_null() {
            let mut sums = vec![0.0; shape_of(scale)[0]];
            for (at, (x, dy)) in
                (0..sums.len()).cycle().zip(read_reals(x).iter().zip(read_reals(dy)))
            {
                sums[at] += x * dy;
            }
            write_reals(dscale, &sums);
        }
        PX_OK
    })
}

impl Scale {
    fn register(name: &'static CStr, backward: px_op_callback) -> Self {
        Self::with_relevance(name, backward, None)
    }

    fn with_relevance(
        name: &'static CStr,
        backward: px_op_callback,
        relevance: px_op_callback,
    ) -> Self {
        let fails: &AtomicBool = Box::leak(Box::default());
        let definition = px_op_definition {
            struct_size: size_of::<px_op_definition>(),
            input_count: 2,
            output_count: 1,
            shape: None,
            forward: Some(forward),
            backward,
            relevance,
            release: None,
            user: fails.as_ptr().cast(),
        };
        // SAFETY: a string and a struct.
        ok(unsafe {
            px_op_register(name.as_ptr(), device_kind(), PX_DTYPE_F64, &raw const definition)
        });
        Self { name, fails }
    }

    /// Scales, applies a dense layer, and scales again by the same parameter.
    fn model(&self, device: &Device) -> (Model, Data) {
        let model = Model::new(device, F64, 3);
        let (input, scale) =
            (model.input(&[3]), produced(|out| model.try_parameter(c"scale", &[3], 1.0, 0.5, out)));
        let hidden = model.dense(
            c"dense",
            produced(|out| model.try_custom(self.name, &[input, scale], out)),
            3,
            PX_UNARY_TANH,
        );
        ok(model.try_custom(self.name, &[hidden, scale], None));
        (model, Network::new(&[Input(3)]).data(device, F64, 4, PX_LOSS_MSE))
    }
}

impl Drop for Scale {
    fn drop(&mut self) {
        // SAFETY: a string.
        ok(unsafe { px_op_unregister(self.name.as_ptr(), device_kind(), PX_DTYPE_F64) });
    }
}

fn reference(weights: &[f64], inputs: &[f64]) -> Vec<f64> {
    let scaled = |values: &[f64]| {
        values
            .iter()
            .zip(weights[..3].iter().cycle())
            .map(|(x, scale)| x * scale)
            .collect::<Vec<_>>()
    };
    scaled(
        &Network::new(&[Input(3), Dense(0, 3, PX_UNARY_TANH)])
            .predict(&weights[3..], &scaled(inputs)),
    )
}

#[test]
fn a_shared_parameter_sums_its_gradients() {
    let (device, op) = (Device::open(), Scale::register(c"test.shared", Some(backward)));
    let (model, data) = op.model(&device);
    let (weights, inputs, targets) = (model.weights(), joined(&data.inputs), data.targets.reals());
    expect_close(
        "the prediction",
        &model.predict(&device, &data.inputs),
        &reference(&weights, &inputs),
        1e-13,
    );
    model.differentiate(&data);
    ok(model.try_differentiate(&data, 0, PX_ACCUMULATE, None));
    expect_derivatives("twice the gradient", &model.gradient(), &weights, |weights| {
        reference(weights, &inputs)
            .iter()
            .zip(&targets)
            .map(|(y, target)| (y - target).powi(2))
            .sum::<f64>()
            / 4.0
    });

    let dx = device.poisoned(F64, &[4, 3], Packed);
    model.forward(&device, &data.inputs, 0);
    ok(model.backward(&[data.targets.raw], PX_OVERWRITE, &[dx.raw]));
    expect_derivatives("the gradient", &model.gradient(), &weights, |weights| {
        dot(&reference(weights, &inputs), &targets)
    });
    expect_derivatives("the input gradient", &dx.reals(), &inputs, |inputs| {
        dot(&reference(&weights, inputs), &targets)
    });
}

#[test]
fn a_failed_op_fails_the_step_and_spares_the_weights() {
    let (device, op) = (Device::open(), Scale::register(c"test.failing", Some(backward)));
    let ((model, data), optimizer) =
        (op.model(&device), Optimizer::new(&device, PX_OPTIMIZER_ADAM));
    let before = model.weights();
    op.fails.store(true, SeqCst);
    refused(
        model.try_step(&optimizer, &data, None),
        PX_ERROR_CALLBACK,
        &["test.failing", "PX_ERROR_IO"],
    );
    assert_eq!(model.weights(), before);
    op.fails.store(false, SeqCst);
    assert!(model.step(&optimizer, &data) > model.evaluate(&data).loss);
}

#[test]
fn an_op_without_a_backward_serves_where_no_gradient_passes() {
    let (device, op) = (Device::open(), Scale::register(c"test.forward_only", None));
    let (model, data) =
        (Model::new(&device, F64, 0), Network::new(&[Input(3)]).data(&device, F64, 4, PX_LOSS_MSE));
    let (input, scale) =
        (model.input(&[3]), produced(|out| model.try_parameter(c"scale", &[3], 2.0, 0.0, out)));
    refused(model.try_custom(op.name, &[input], None), PX_ERROR_ARGUMENT, &["takes 2 inputs"]);
    model.dense(
        c"dense",
        produced(|out| model.try_custom(op.name, &[input, scale], out)),
        3,
        PX_UNARY_TANH,
    );
    refused(
        model.try_differentiate(&data, 0, PX_OVERWRITE, None),
        PX_ERROR_UNSUPPORTED,
        &["no backward"],
    );
    ok(model.freeze(Some(c"scale"), 1));
    assert_eq!(model.differentiate(&data), model.evaluate(&data).loss);
    model.forward(&device, &data.inputs, 0);
    refused(
        model.backward(&[data.targets.raw], PX_OVERWRITE, data.views()),
        PX_ERROR_UNSUPPORTED,
        &["no backward"],
    );
    ok(model.backward(&[data.targets.raw], PX_OVERWRITE, &[]));
}

#[test]
fn a_model_keeps_its_op_but_a_checkpoint_needs_it_registered() {
    let (device, op, folder) = (
        Device::open(),
        Scale::register(c"test.stored", Some(backward)),
        tempfile::tempdir().unwrap(),
    );
    let ((model, data), path) = (op.model(&device), folder.path().join("model"));
    ok(model.save(None, &path));
    let (loaded, _) = Model::load(&device, &path);
    drop(op);
    assert_eq!(
        loaded.predict(&device, &data.inputs),
        model.clone_to(&device).predict(&device, &data.inputs)
    );
    refused(
        Model::try_load(&device, &path, Some(&mut MaybeUninit::uninit()), None),
        PX_ERROR_UNSUPPORTED,
        &["test.stored", "not registered"],
    );
}

/// Scaling leaves each element's relevance where it is.
unsafe extern "C" fn pass_on(_: *mut c_void, operands: *const px_op_operands) -> px_status {
    // SAFETY: the op has two inputs and one output.
    let (relevance, [of_x, of_scale]) = unsafe {
        (
            (*operands).output_gradients.as_ref(),
            &*(*operands).input_gradients.cast::<[px_tensor; 2]>(),
        )
    };
    if of_scale.buffer.is_null() { px_copy(relevance, Some(of_x)) } else { PX_ERROR_ARGUMENT }
}

#[test]
fn relevance_goes_through_the_callback() {
    let device = Device::open();
    let (model, data) =
        Scale::with_relevance(c"explained scale", Some(backward), Some(pass_on)).model(&device);
    let explain = |method| {
        model.explain(
            &device,
            &data.inputs,
            px_explain_options { eps: 0.0, stabilizer: 0.0, ..by_method(method) },
        )
    };
    let [passed, converted] = [PX_EXPLAIN_EPSILON, PX_EXPLAIN_ATTN_LRP].map(explain);
    expect_same_map("relevance", &passed.relevance, &converted.relevance, 1e-12);

    let (model, data) = Scale::register(c"unexplained scale", Some(backward)).model(&device);
    let relevance = [device.poisoned(F64, &data.inputs[0].shape, Packed)];
    let explain = |method| model.try_explain(&data.inputs, &by_method(method), &relevance, &mut []);
    refused(
        explain(PX_EXPLAIN_EPSILON),
        PX_ERROR_UNSUPPORTED,
        &["\"unexplained scale\"", "no relevance callback"],
    );
    ok(explain(PX_EXPLAIN_GRADIENT));

    // The default takes a method for which the op has what it needs.
    let (opaque, _) = Scale::register(c"opaque scale", None).model(&device);
    for (model, method) in
        [(&model, PX_EXPLAIN_INTEGRATED_GRADIENTS), (&opaque, PX_EXPLAIN_OCCLUSION)]
    {
        let found = model.explain(&device, &data.inputs, by_method(PX_EXPLAIN_AUTO));
        assert_eq!(found.samples[0].method, method);
    }
}
