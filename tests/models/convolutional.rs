use crate::prelude::*;

/// A residual block with a batch norm, then a group norm, a pooling and a dense layer.
fn network(device: &Device, dtype: Dtype) -> (Model, Data) {
    let model = Model::new(device, dtype, 0);
    let (m, plain) = (model.0, defaults(px_window_options_init));
    let window = px_window_options { kernel: [3; 2], padding: [1; 2], ..plain };
    let images = produced(|out| px_model_images(m, 2, 4, 4, out));
    // SAFETY: strings and a struct.
    let x = unsafe {
        let x = produced(|out| {
            px_model_conv2d(m, c"conv".as_ptr(), images, 2, &window, 1, PX_UNARY_IDENTITY, 0, out)
        });
        let x = produced(|out| px_model_batch_norm(m, c"bn".as_ptr(), x, 1e-5, 0.1, out));
        let x = produced(|out| px_model_add(m, x, images, out));
        let x = produced(|out| px_model_activation(m, x, PX_UNARY_TANH, out));
        let x = produced(|out| px_model_group_norm(m, c"gn".as_ptr(), x, 1, 1e-5, out));
        produced(|out| px_model_pool2d(m, x, PX_POOL_MAX, &window, 0, out))
    };
    model.dense(c"fc", produced(|out| px_model_flatten(m, x, out)), 2, PX_UNARY_IDENTITY);
    let inputs = vec![device.random(dtype, &[2, 2, 4, 4], Packed)];
    (model, Data::new(inputs, device.random(dtype, &[2, 2], Packed), PX_LOSS_MSE))
}

#[test]
fn gradients_match_finite_differences() {
    let device = Device::open();
    for flags in [0, PX_PASS_INFERENCE] {
        let (model, data) = network(&device, F64);
        let (x, seeds) = (&data.inputs[0], data.targets.reals());
        let score = || dot(&model.forward(&device, &data.inputs, flags), &seeds);
        let dx = device.poisoned(F64, &x.shape, Packed);
        score();
        ok(model.backward(&[data.targets.raw], PX_OVERWRITE, &[dx.raw]));
        let names =
            [c"conv.weight", c"conv.bias", c"bn.weight", c"bn.bias", c"gn.weight", c"gn.bias"];
        let parameters =
            names.map(|name| (model.parameter(name), read_reals(&model.gradient_view(Some(name)))));
        for (index, (view, gradient)) in
            parameters.into_iter().chain([(x.raw, dx.reals())]).enumerate()
        {
            let point = read_reals(&view);
            expect_derivatives(
                &format!("operand {index}, flags {flags}"),
                &gradient,
                &point,
                |moved| {
                    write_reals(&view, moved);
                    score()
                },
            );
            write_reals(&view, &point);
        }
    }
}

#[test]
fn running_statistics_move_only_in_training_and_are_saved() {
    let (device, folder) = (Device::open(), tempfile::tempdir().unwrap());
    let (model, data) = network(&device, F64);
    let running = |model: &Model| {
        [c"bn.running_mean", c"bn.running_var"].map(|name| read_reals(&model.parameter(name)))
    };
    let (start, twin) = (running(&model), model.clone_to(&device));
    model.predict(&device, &data.inputs);
    model.evaluate(&data);
    assert_eq!(running(&model), start);

    // A step moves them as a pass without an optimizer does.
    model.step(&Optimizer::new(&device, PX_OPTIMIZER_ADAMW), &data);
    twin.differentiate(&data);
    let moved = running(&model);
    assert!(moved[0] != start[0] && moved[1] != start[1]);
    assert_eq!(running(&twin), moved);

    let path = folder.path().join("model.safetensors");
    ok(model.save(None, &path));
    assert_eq!(running(&Model::load(&device, &path).0), moved);
    ok(model.freeze(Some(c"bn.weight"), 1));
    model.differentiate(&data);
    assert_eq!(running(&model), moved);

    // A pass that keeps what the backward pass needs cannot fuse the norm into the convolution.
    let unfused = model.forward(&device, &data.inputs, PX_PASS_INFERENCE);
    expect_close("the prediction", &model.predict(&device, &data.inputs), &unfused, 1e-12);
}

/// The unfused pass rounds four values more, each by at most a unit in the last place of numbers
/// up to about 4, and the group norm and the dense layer pass that on.
#[test]
fn a_fused_prediction_equals_the_single_ops_in_every_precision() {
    let device = Device::open();
    for (dtype, precision, bits) in
        [(F32, PX_PRECISION_FULL, 24), (Bf16, PX_PRECISION_FULL, 8), (F32, PX_PRECISION_BF16, 8)]
    {
        let (model, data) = network(&device, dtype);
        ok(px_model_set_precision(model.0, precision));
        model.differentiate(&data);
        let unfused = model.forward(&device, &data.inputs, PX_PASS_INFERENCE);
        expect_close(
            "the prediction",
            &model.predict(&device, &data.inputs),
            &unfused,
            16.0 * 0.5f64.powi(bits),
        );
    }
}

#[test]
fn dropout_between_image_layers_has_one_mask_for_both_passes() {
    let device = Device::open();
    let model = Model::new(&device, F32, 0);
    let window = px_window_options { kernel: [1; 2], ..defaults(px_window_options_init) };
    let images = produced(|out| px_model_images(model.0, 3, 4, 5, out));
    // SAFETY: a struct.
    let pooled =
        produced(|out| unsafe { px_model_pool2d(model.0, images, PX_POOL_MAX, &window, 0, out) });
    produced(|out| px_model_dropout(model.0, pooled, 0.5, out));
    let [inputs, dx] = [(); 2].map(|()| [device.random(F32, &[2, 3, 4, 5], Packed)]);
    let dropped = model.forward(&device, &inputs, 0);
    ok(model.backward(&[inputs[0].raw], PX_OVERWRITE, &[dx[0].raw]));
    assert_eq!(dx[0].reals(), dropped);
    assert!(dropped.iter().zip(inputs[0].reals()).all(|(&y, x)| y == 0.0 || y == 2.0 * x));
    assert!((30..90).contains(&dropped.iter().filter(|&&y| y == 0.0).count()));
}
