//! A refused call names its cause, writes nothing, and leaves the handles working.

use std::mem::ManuallyDrop;

use crate::prelude::*;

type Call<'a> = &'a dyn Fn() -> px_status;

#[test]
fn faulty_batches() {
    let (device, other, network) = (Device::open(), Device::open(), Network::varied());
    let sound = network.data(&device, F32, 4, PX_LOSS_MSE);
    let (x, y) = (
        || device.random(F32, &[4, 3], Packed),
        |shape: &[usize]| device.random(F32, shape, Packed),
    );
    let mut beyond = x();
    beyond.raw.offset += 1024;
    let faults = [
        (Data::new(vec![], x(), PX_LOSS_MSE), PX_ERROR_ARGUMENT, "input"),
        (Data::new(vec![y(&[4, 2])], x(), PX_LOSS_MSE), PX_ERROR_SHAPE, "an input"),
        (Data::new(vec![y(&[])], x(), PX_LOSS_MSE), PX_ERROR_SHAPE, "an input"),
        (Data::new(vec![beyond], x(), PX_LOSS_MSE), PX_ERROR_BOUNDS, "input"),
        (
            Data::new(vec![other.random(F32, &[4, 3], Packed)], x(), PX_LOSS_MSE),
            PX_ERROR_WRONG_DEVICE,
            "an input",
        ),
        (
            Data::new(vec![x()], other.random(F32, &[4, 3], Packed), PX_LOSS_MSE),
            PX_ERROR_WRONG_DEVICE,
            "targets",
        ),
        (Data::new(vec![x()], y(&[5, 3]), PX_LOSS_MSE), PX_ERROR_SHAPE, "targets"),
        (Data::new(vec![x()], y(&[4]), PX_LOSS_MSE), PX_ERROR_SHAPE, "targets"),
        (Data::new(vec![x()], y(&[]), PX_LOSS_MSE), PX_ERROR_SHAPE, "targets"),
        (Data::new(vec![x()], y(&[4]), PX_LOSS_CROSS_ENTROPY), PX_ERROR_DTYPE, "integer"),
        (Data::new(vec![x()], x(), PX_LOSS_PER_OUTPUT + 1), PX_ERROR_ARGUMENT, "loss"),
    ];
    for method in [PX_OPTIMIZER_ADAM, PX_OPTIMIZER_LBFGS] {
        let [(model, optimizer), (twin, own)] =
            [(); 2].map(|()| (network.build(&device, F32, 0), Optimizer::new(&device, method)));
        assert_eq!(model.step(&optimizer, &sound), twin.step(&own, &sound));
        for (data, status, word) in &faults {
            let calls: [Call; 4] = [
                &|| model.try_evaluate(data, &mut results()),
                &|| model.try_differentiate(data, 0, PX_OVERWRITE, None),
                &|| model.try_step(&optimizer, data, None),
                &|| model.try_fit(&optimizer, data, fit_options(1, 3), &mut |_| PX_OK).0,
            ];
            calls.iter().for_each(|call| refused(call(), *status, &[word]));
            if data.inputs.len() == 1 && data.loss == sound.loss {
                let options = px_fit_options {
                    validation_inputs: data.views().as_ptr(),
                    validation_targets: &raw const data.targets.raw,
                    ..fit_options(1, 3)
                };
                refused(
                    model.try_fit(&optimizer, &sound, options, &mut |_| PX_OK).0,
                    *status,
                    &["validation", word],
                );
            }
        }
        assert_eq!(model.gradient(), twin.gradient());
        assert_eq!(model.step(&optimizer, &sound), twin.step(&own, &sound));
        assert_eq!(model.weights(), twin.weights());
    }
}

#[test]
fn faulty_outputs() {
    let (device, other) = (Device::open(), Device::open());
    let network = Network { outputs: vec![2, 2], ..Network::small() };
    let (model, inputs) = (network.build(&device, F32, 0), network.inputs(&device, F32, 2));
    let first = device.reals(F32, &[2, 4], Packed, &[7.0; 8]);
    let seconds = [
        device.random(F32, &[3, 4], Packed),
        device.random(I32, &[2, 4], Packed),
        other.random(F32, &[2, 4], Packed),
        device.random(F32, &[2, 4], Broadcast),
    ];
    let statuses = [PX_ERROR_SHAPE, PX_ERROR_DTYPE, PX_ERROR_WRONG_DEVICE, PX_ERROR_OVERLAP];
    let cases = seconds.iter().map(|second| vec![first.raw, second.raw]).zip(statuses);
    for (outputs, status) in
        cases.chain([(vec![first.raw], PX_ERROR_ARGUMENT), (vec![first.raw; 2], PX_ERROR_OVERLAP)])
    {
        refused(model.try_predict(&views(&inputs), &outputs), status, &["outputs"]);
        refused(model.try_forward(&views(&inputs), 0, &outputs), status, &["outputs"]);
        assert_eq!(first.reals(), [7.0; 8]);
    }
    expect_close(
        "the prediction",
        &model.predict(&device, &inputs),
        &network.predict(&model.weights(), &joined(&inputs)),
        1e-6,
    );
}

#[test]
fn faulty_calls_on_a_model() {
    let (device, other, network) = (Device::open(), Device::open(), Network::small());
    let (model, data, empty) = (
        network.build(&device, F32, 0),
        network.data(&device, F32, 4, PX_LOSS_MSE),
        network.data(&device, F32, 0, PX_LOSS_MSE),
    );
    let (adam, lbfgs, foreign) = (
        Optimizer::new(&device, PX_OPTIMIZER_ADAM),
        Optimizer::new(&device, PX_OPTIMIZER_LBFGS),
        Optimizer::new(&other, PX_OPTIMIZER_ADAM),
    );
    let (before, defaults) = (model.weights(), fit_options(1, 2));
    let fit = |optimizer, data, options| model.try_fit(optimizer, data, options, &mut |_| PX_OK).0;
    let create = |options| Model::create(&device, &options, Some(&mut MaybeUninit::uninit()));

    refused(px_model_update(model.0, adam.0), PX_ERROR_STATE, &["no gradient"]);
    model.differentiate(&data);
    refused(px_model_update(model.0, lbfgs.0), PX_ERROR_UNSUPPORTED, &["L-BFGS"]);
    refused(px_model_update(model.0, foreign.0), PX_ERROR_WRONG_DEVICE, &["device"]);
    refused(model.try_step(&foreign, &data, None), PX_ERROR_WRONG_DEVICE, &["device"]);
    refused(fit(&foreign, &data, defaults), PX_ERROR_WRONG_DEVICE, &["device"]);
    refused(fit(&adam, &empty, defaults), PX_ERROR_SHAPE, &["no rows"]);
    refused(
        create(px_model_options { dtype: PX_DTYPE_I32, ..model_options() }),
        PX_ERROR_DTYPE,
        &["i32"],
    );
    refused(model.try_parameters(Some(c"layer1"), None, None), PX_ERROR_NOT_FOUND, &["layer1"]);
    refused(model.freeze(Some(c"layer"), 1), PX_ERROR_NOT_FOUND, &["layer"]);
    refused(px_buffer_free(model.parameter(c"layer1.bias").buffer), PX_ERROR_HANDLE, &["buffer"]);
    let calls: [(Call, &str); 18] = [
        (&|| create(px_model_options { dtype: 99, ..model_options() }), "dtype"),
        (&|| create(px_model_options { precision: 4, ..model_options() }), "precision"),
        (&|| create(px_model_options { struct_size: 0, ..model_options() }), "struct_size"),
        (&|| Model::create(&device, &model_options(), None), "out"),
        (&|| px_model_clone(model.0, device.handle, None), "out"),
        (&|| px_model_input_shape(model.0, 1, Some(&mut MaybeUninit::uninit())), "1 inputs"),
        (&|| px_model_output_shape(model.0, 1, Some(&mut MaybeUninit::uninit())), "1 outputs"),
        (&|| px_model_parameter_name(model.0, 4, Some(&mut MaybeUninit::uninit())), "4 parameters"),
        (&|| model.freeze(None, 2), "frozen"),
        (&|| model.try_evaluate(&data, null_mut()), "out"),
        (&|| model.try_differentiate(&data, 2, PX_OVERWRITE, None), "flags"),
        (&|| model.try_differentiate(&data, 0, 2, None), "mode"),
        (&|| model.try_forward(data.views(), 2, &[data.targets.raw]), "flags"),
        (&|| fit(&adam, &data, px_fit_options { shuffle: 2, ..defaults }), "shuffle"),
        (
            &|| fit(&adam, &data, px_fit_options { progress_seconds: f64::NAN, ..defaults }),
            "progress_seconds is NaN",
        ),
        (&|| fit(&adam, &data, px_fit_options { drop_last: 2, ..defaults }), "drop_last"),
        (
            &|| {
                fit(
                    &adam,
                    &data,
                    px_fit_options { validation_inputs: data.views().as_ptr(), ..defaults },
                )
            },
            "targets",
        ),
        (
            &|| {
                fit(
                    &adam,
                    &data,
                    px_fit_options { validation_targets: &raw const data.targets.raw, ..defaults },
                )
            },
            "inputs",
        ),
    ];
    calls.iter().for_each(|(call, word)| refused(call(), PX_ERROR_ARGUMENT, &[word]));

    let null_was = |status, word| refused(status, PX_ERROR_ARGUMENT, &[word, "NULL"]);
    // SAFETY: each pointer is valid or NULL.
    unsafe {
        null_was(px_model_predict(model.0, null(), 1, &data.targets.raw, 1), "inputs");
        null_was(px_model_predict(model.0, data.views().as_ptr(), 1, null(), 1), "outputs");
        null_was(
            px_model_train_step(
                model.0,
                adam.0,
                data.loss,
                data.views().as_ptr(),
                1,
                null(),
                1,
                None,
            ),
            "targets",
        );
        null_was(px_model_summarize(model.0, null_mut()), "out");
        null_was(px_model_save(model.0, null_mut(), null()), "path");
        null_was(px_model_load(device.handle, c"model".as_ptr(), None, None), "model");
        null_was(
            px_tensor_load(device.handle, null(), null(), Some(&mut MaybeUninit::uninit())),
            "path",
        );
        null_was(px_optimizer_summarize(adam.0, null_mut()), "out");
        null_was(
            px_optimizer_minimize(adam.0, None, null_mut(), null(), data.targets.arg(), null_mut()),
            "objective",
        );
    }
    assert_eq!((model.weights(), adam.progress().steps), (before, 0));
    assert_eq!(model.fit(&adam, &data, defaults).evaluations, 2);
}

#[test]
fn faulty_optimizer_options() {
    let device = Device::open();
    let (adam, lbfgs) =
        (optimizer_options(PX_OPTIMIZER_ADAM), optimizer_options(PX_OPTIMIZER_LBFGS));
    macro_rules! expect_refused {
        ($base:ident: $($field:ident = $value:expr),+) => {$(
            let options = px_optimizer_options { $field: $value, ..$base };
            refused(Optimizer::create(&device, &options, Some(&mut MaybeUninit::uninit())), PX_ERROR_ARGUMENT, &[stringify!($field)]);
        )+};
    }
    expect_refused!(adam: method = 5, line_search = 2, learning_rate = -1.0, learning_rate = f64::INFINITY);
    expect_refused!(adam: momentum = 1.0, beta1 = -0.1, beta2 = f64::NAN, eps = 0.0, weight_decay = -1.0);
    expect_refused!(adam: max_gradient_norm = f64::NAN, accumulation_steps = 0, min_learning_rate = -1.0);
    expect_refused!(adam: decay_factor = -1.0, struct_size = 3);
    expect_refused!(lbfgs: history_size = 0, history_size = 1025, weight_decay = 0.1, max_gradient_norm = 1.0);
    expect_refused!(lbfgs: accumulation_steps = 2, warmup_steps = 1, cosine_steps = 1, decay_epochs = 1);
}

#[test]
fn faulty_calls_on_an_optimizer() {
    let (device, other) = (Device::open(), Device::open());
    let (point, whole, elsewhere) = (
        device.vector(F32, &[1.0, 2.0]),
        device.vector(I32, &[1.0, 2.0]),
        other.vector(F32, &[1.0, 2.0]),
    );
    for method in [PX_OPTIMIZER_ADAM, PX_OPTIMIZER_LBFGS] {
        let (optimizer, defaults) = (Optimizer::new(&device, method), minimize_options());
        let minimize = |point, options| {
            optimizer.try_minimize(point, options, &mut |_| Err(px_optimizer_reset(optimizer.0))).0
        };
        refused(minimize(&whole, defaults), PX_ERROR_DTYPE, &["parameters"]);
        refused(minimize(&elsewhere, defaults), PX_ERROR_WRONG_DEVICE, &["parameters"]);
        refused(
            minimize(&point, px_minimize_options { gradient_tolerance: f64::NAN, ..defaults }),
            PX_ERROR_ARGUMENT,
            &["gradient_tolerance"],
        );
        refused(
            minimize(&point, px_minimize_options { loss_tolerance: -1.0, ..defaults }),
            PX_ERROR_ARGUMENT,
            &["loss_tolerance"],
        );
        refused(
            minimize(&point, px_minimize_options { history_capacity: 1, ..defaults }),
            PX_ERROR_ARGUMENT,
            &["history"],
        );
        refused(minimize(&point, defaults), PX_ERROR_CALLBACK, &["PX_ERROR_BUSY"]);
    }
    let optimizer = Optimizer::new(&device, PX_OPTIMIZER_ADAM);
    let step = |gradient: &Tensor, parameters: &Tensor| {
        px_optimizer_step(optimizer.0, gradient.arg(), parameters.arg())
    };
    refused(px_optimizer_step(optimizer.0, None, point.arg()), PX_ERROR_ARGUMENT, &["gradient"]);
    refused(step(&device.vector(F32, &[1.0]), &point), PX_ERROR_SHAPE, &["gradient"]);
    refused(step(&whole, &point), PX_ERROR_DTYPE, &["gradient"]);
    refused(step(&device.vector(I32, &[1.0, 2.0]), &whole), PX_ERROR_DTYPE, &["parameters"]);
    refused(step(&elsewhere, &point), PX_ERROR_WRONG_DEVICE, &["gradient"]);
    refused(step(&point, &point), PX_ERROR_OVERLAP, &["parameters"]);
    assert_eq!(point.reals(), [1.0, 2.0]);
    // No refused call has bound it to parameters.
    ok(step(&device.vector(F64, &[1.0]), &device.vector(F64, &[1.0])));
}

#[test]
fn freed_and_mistaken_handles() {
    let (device, network, folder) =
        (Device::open(), Network::small(), tempfile::tempdir().unwrap());
    let (live, adam, data) = (
        network.build(&device, F32, 0),
        Optimizer::new(&device, PX_OPTIMIZER_ADAM),
        network.data(&device, F32, 2, PX_LOSS_MSE),
    );
    let (freed, parameter) = {
        let (model, optimizer) =
            (live.clone_to(&device), Optimizer::new(&device, PX_OPTIMIZER_ADAM));
        ((model.0, optimizer.0), model.parameter(c"layer1.bias"))
    };
    refused(read_bytes(&parameter, &mut [0; 20]), PX_ERROR_HANDLE, &[]);
    for (model, optimizer) in [freed, (adam.0.cast(), live.0.cast())] {
        let (model, optimizer, y) = (
            ManuallyDrop::new(Model(model)),
            ManuallyDrop::new(Optimizer(optimizer)),
            [data.targets.raw],
        );
        let calls: [(Call, &str); 22] = [
            (&|| px_model_free(model.0), "model"),
            (&|| model.try_input(&[1], None), "model"),
            (&|| px_model_clone(model.0, device.handle, Some(&mut MaybeUninit::uninit())), "model"),
            (&|| px_model_copy_parameters(live.0, model.0), "source"),
            (&|| model.try_parameters(None, None, None), "model"),
            (&|| model.freeze(None, 1), "model"),
            (&|| model.try_predict(data.views(), &y), "model"),
            (&|| model.try_evaluate(&data, &mut results()), "model"),
            (&|| model.try_differentiate(&data, 0, PX_OVERWRITE, None), "model"),
            (&|| model.try_forward(data.views(), 0, &y), "model"),
            (&|| model.backward(&y, PX_OVERWRITE, &[]), "model"),
            (&|| model.try_step(&adam, &data, None), "model"),
            (&|| model.save(None, &folder.path().join("model")), "model"),
            (&|| live.save(Some(&optimizer), &folder.path().join("model")), "optimizer"),
            (&|| live.try_step(&optimizer, &data, None), "optimizer"),
            (&|| live.try_fit(&optimizer, &data, fit_options(1, 1), &mut |_| PX_OK).0, "optimizer"),
            (&|| px_model_update(live.0, optimizer.0), "optimizer"),
            (&|| px_optimizer_free(optimizer.0), "optimizer"),
            (&|| px_optimizer_reset(optimizer.0), "optimizer"),
            (&|| px_optimizer_end_epoch(optimizer.0), "optimizer"),
            (&|| px_optimizer_set_learning_rate(optimizer.0, 0.1), "optimizer"),
            (
                &|| px_optimizer_step(optimizer.0, data.targets.arg(), data.targets.arg()),
                "optimizer",
            ),
        ];
        calls
            .iter()
            .for_each(|(call, word)| refused(call(), PX_ERROR_HANDLE, &[&format!(": {word}")]));
    }
    assert!(live.step(&adam, &data).is_finite());
}
