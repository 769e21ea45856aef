//! What the builders make: names, layouts, initial weights, and copies of them.

use crate::prelude::*;

#[test]
fn names_and_layouts_are_pytorchs() {
    let device = Device::open();
    let model = Model::new(&device, F32, 0);
    let hidden = model.dense(c"hidden", model.input(&[7, 3]), 5, PX_UNARY_RELU);
    let normed = produced(|out| model.try_layer_norm(Some(c"norm"), hidden, 1e-5, 0, out));
    ok(model.try_dense(None, normed, 2, PX_UNARY_IDENTITY, PX_LAYER_NO_BIAS, None));

    let names = model.names();
    assert_eq!(names[..4], ["hidden.weight", "hidden.bias", "norm.weight", "norm.bias"]);
    assert!(names[4].strip_suffix(".weight").unwrap().parse::<u32>().is_ok(), "{names:?}");
    let summary = model.summary();
    assert_eq!(
        (
            summary.dtype,
            summary.input_count,
            summary.output_count,
            summary.parameter_count,
            summary.weight_count
        ),
        (PX_DTYPE_F32, 1, 1, 5, 40)
    );
    assert_eq!(shape_of(&produced(|out| px_model_input_shape(model.0, 0, out))), [1, 7, 3]);
    assert_eq!(shape_of(&produced(|out| px_model_output_shape(model.0, 0, out))), [1, 7, 2]);
    assert_eq!(read_reals(&model.parameter(c"norm.weight")), [1.0; 5]);
    assert_eq!(read_reals(&model.parameter(c"norm.bias")), [0.0; 5]);
    assert_eq!(shape_of(&model.parameter(c"hidden.weight")), [5, 3]);
    assert_eq!(shape_of(&model.gradient_view(Some(c"hidden.weight"))), [5, 3]);

    write_reals(&model.parameter(c"hidden.bias"), &[9.0; 5]);
    write_reals(&model.gradient_view(Some(c"norm.weight")), &[8.0; 5]);
    assert_eq!(model.weights()[15..20], [9.0; 5]);
    assert_eq!(model.gradient()[20..25], [8.0; 5]);
}

#[test]
fn initial_weights_have_the_stated_distribution() {
    let device = Device::open();
    let model = Model::new(&device, F32, 5);
    let input = model.input(&[64]);
    model.dense(c"relu", input, 48, PX_UNARY_RELU);
    model.dense(c"tanh", input, 48, PX_UNARY_TANH);
    ok(model.try_parameter(c"own", &[48, 64], 3.0, 0.5, None));
    let mut standardized = Vec::new();
    for (name, mean, deviation) in [
        (c"relu.weight", 0.0, 2f64.sqrt() / 8.0),
        (c"tanh.weight", 0.0, 1.0 / 8.0),
        (c"own", 3.0, 0.5),
    ] {
        let values: Vec<_> = read_reals(&model.parameter(name))
            .iter()
            .map(|value| (value - mean) / deviation)
            .collect();
        let (mean, deviation) = mean_and_deviation(&values);
        let within_one = values.iter().filter(|value| value.abs() < 1.0).count() as f64 / 3072.0;
        // Four standard errors each.
        assert!(
            mean.abs() < 0.073 && (deviation - 1.0).abs() < 0.052,
            "{name:?}: {mean}, {deviation}"
        );
        assert!((within_one - 0.6827).abs() < 0.034, "{name:?}: {within_one}");
        standardized.push(values);
    }
    assert!(
        dot(&standardized[0], &standardized[1]).abs() / 3072.0 < 0.073,
        "the layers are correlated"
    );
    assert_eq!(read_reals(&model.parameter(c"relu.bias")), [0.0; 48]);
}

#[test]
fn the_seed_decides_the_weights() {
    let (device, mut network) = (Device::open(), Network::small());
    let weights = network.build(&device, F32, 1).weights();
    assert_eq!(network.build(&device, F32, 1).weights(), weights);
    assert_ne!(network.build(&device, F32, 2).weights(), weights);
    network.layers.push(Dense(2, 2, PX_UNARY_RELU));
    assert_eq!(network.build(&device, F32, 1).weights()[..weights.len()], weights);
}

#[test]
fn a_refused_layer_leaves_the_model_as_it_was() {
    let device = Device::open();
    let model = Model::new(&device, F32, 0);
    refused(
        model.try_parameters(None, Some(&mut MaybeUninit::uninit()), None),
        PX_ERROR_STATE,
        &["no input"],
    );
    let (input, scalars) = (model.input(&[3]), model.input(&[]));
    let hidden = model.dense(c"taken", input, 2, PX_UNARY_TANH);
    ok(model.try_parameter(c"half.bias", &[2], 0.0, 1.0, None));
    let mut node = MaybeUninit::new(77);
    let mut expect = |call: &dyn Fn(Out<px_node>) -> px_status, status, word| {
        refused(call(Some(&mut node)), status, &[word]);
        // SAFETY: it was initialized.
        assert_eq!((unsafe { node.assume_init() }, model.summary().weight_count), (77, 10));
    };
    let tanh = PX_UNARY_TANH;
    expect(&|out| model.try_input(&[-1], out), PX_ERROR_SHAPE, "-1");
    expect(&|out| model.try_input(&[2, 0], out), PX_ERROR_SHAPE, "empty");
    expect(&|out| model.try_input(&[1; 8], out), PX_ERROR_SHAPE, "batch");
    expect(&|out| model.try_dense(None, 99, 2, tanh, 0, out), PX_ERROR_ARGUMENT, "node 99");
    expect(&|out| model.try_dense(None, input, 0, tanh, 0, out), PX_ERROR_ARGUMENT, "units");
    expect(&|out| model.try_dense(None, input, i64::MAX, tanh, 0, out), PX_ERROR_SHAPE, "shape");
    expect(&|out| model.try_dense(None, input, 2, 99, 0, out), PX_ERROR_ARGUMENT, "activation");
    expect(&|out| model.try_dense(None, input, 2, tanh, 2, out), PX_ERROR_ARGUMENT, "flags");
    expect(&|out| model.try_dense(None, scalars, 2, tanh, 0, out), PX_ERROR_SHAPE, "features");
    for (name, word) in
        [(c"taken", "taken.weight"), (c"half", "half.bias"), (c"a/b", "slash"), (c"\xFF", "UTF-8")]
    {
        expect(&|out| model.try_dense(Some(name), input, 2, tanh, 0, out), PX_ERROR_ARGUMENT, word);
    }
    expect(&|out| model.try_layer_norm(None, input, f64::NAN, 0, out), PX_ERROR_ARGUMENT, "eps");
    expect(&|out| px_model_activation(model.0, input, 99, out), PX_ERROR_ARGUMENT, "op");
    expect(&|out| px_model_add(model.0, input, hidden, out), PX_ERROR_SHAPE, "shape");
    expect(&|out| px_model_multiply(model.0, input, 99, out), PX_ERROR_ARGUMENT, "node 99");
    expect(&|out| px_model_softmax(model.0, scalars, out), PX_ERROR_SHAPE, "features");
    expect(&|out| px_model_dropout(model.0, input, 1.5, out), PX_ERROR_ARGUMENT, "rate");
    expect(&|out| model.try_parameter(c"p", &[2], 0.0, -1.0, out), PX_ERROR_ARGUMENT, "deviation");
    expect(
        &|out| model.try_parameter(c"__metadata__", &[2], 0.0, 1.0, out),
        PX_ERROR_ARGUMENT,
        "name",
    );
    expect(
        &|out| model.try_custom(c"test.absent", &[input], out),
        PX_ERROR_NOT_FOUND,
        "test.absent",
    );
    expect(&|_| model.set_outputs(&[]), PX_ERROR_ARGUMENT, "0 outputs");
    expect(&|_| model.set_outputs(&[hidden, 99]), PX_ERROR_ARGUMENT, "node 99");

    ok(model.try_dense(Some(c"half"), hidden, 1, tanh, PX_LAYER_NO_BIAS, None));
    assert_eq!(model.names(), ["taken.weight", "taken.bias", "half.bias", "half.weight"]);
    ok(model.set_outputs(&[hidden]));
}

#[test]
fn a_model_too_large_for_memory_is_an_error() {
    let device = Device::open();
    let model = Model::new(&device, F32, 0);
    model.dense(c"vast", model.input(&[1 << 28]), 1 << 28, PX_UNARY_RELU);
    refused(
        model.try_parameters(None, Some(&mut MaybeUninit::uninit()), None),
        PX_ERROR_OUT_OF_MEMORY,
        &["parameters"],
    );
}

#[test]
fn a_clone_is_independent_and_trains_alike() {
    let (device, other, network) = (Device::open(), Device::open(), Network::varied());
    // Devices draw the same data.
    let [data, other_data] =
        [&device, &other].map(|device| network.data(device, F32, 5, PX_LOSS_MSE));
    let model = network.build(&device, F32, 3);
    ok(model.freeze(Some(c"layer3"), 1));
    model.differentiate(&data);
    let (clone, before) = (model.clone_to(&other), model.weights());
    let loss = model.step(&Optimizer::new(&device, PX_OPTIMIZER_ADAM), &data);
    assert_eq!(clone.weights(), before);
    assert_eq!(clone.step(&Optimizer::new(&other, PX_OPTIMIZER_ADAM), &other_data), loss);
    assert_eq!(clone.weights(), model.weights());
}

#[test]
fn parameters_are_copied_across_devices_and_dtypes() {
    let (device, other, network) = (Device::open(), Device::cpu(), Network::small());
    let source = network.randomized(&device, F64);
    for &dtype in FLOATS {
        let model = network.build(&other, dtype, 9);
        ok(px_model_copy_parameters(model.0, source.0));
        ok(px_model_copy_parameters(model.0, model.0));
        let rounded: Vec<_> = source.weights().iter().map(|&weight| dtype.round(weight)).collect();
        assert_eq!(model.weights(), rounded, "{dtype:?}");
    }
    let unlike = Network::varied().build(&device, F64, 0);
    let before = unlike.weights();
    refused(px_model_copy_parameters(unlike.0, source.0), PX_ERROR_SHAPE, &["shapes"]);
    assert_eq!(unlike.weights(), before);
}

#[test]
fn all_memory_goes_back_with_the_handles() {
    let (device, network) = (Device::open(), Network::varied());
    let data = network.data(&device, F32, 6, PX_LOSS_MSE);
    let train = || {
        for method in METHODS {
            let model = network.build(&device, F32, 0);
            model.fit(&Optimizer::new(&device, method), &data, fit_options(1, 4));
            model.forward(&device, &data.inputs, 0);
            model.gradient();
        }
        ok(px_device_synchronize(device.handle));
        device.memory_stats().bytes_in_use
    };
    // The first round leaves the device's workspace.
    assert_eq!(train(), train());
}

#[test]
fn a_refused_first_use_does_not_fix_the_graph() {
    let device = Device::open();
    let model = Model::new(&device, F32, 0);
    let first = model.dense(c"first", model.input(&[3]), 2, PX_UNARY_TANH);
    refused(model.try_predict(&[], &[]), PX_ERROR_ARGUMENT, &["input_count"]);
    model.dense(c"second", first, 5, PX_UNARY_TANH);
    let input = device.uniform(F32, &[1, 3], Packed, -1.0, 1.0);
    assert_eq!(model.predict(&device, &[input]).len(), 5);
}
