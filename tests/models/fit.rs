//! Whole epochs: the order of the rows, progress, stopping, and faults in the data.

use crate::prelude::*;

const ROWS: usize = 11;

/// The rows of each batch, from a model in which a row moves only the weight of its own number.
fn visits(seed: u64, shuffle: u32) -> Vec<Vec<usize>> {
    let device = Device::open();
    let model = Network::new(&[Input(ROWS), DenseWithoutBias(0, 1, PX_UNARY_IDENTITY)])
        .build(&device, F64, seed);
    let identity: Vec<_> = (0..ROWS * ROWS).map(|at| f64::from(at % (ROWS + 1) == 0)).collect();
    let targets: Vec<_> = (0..ROWS).map(|row| 10.0 + row as f64).collect();
    let data = Data::new(
        vec![device.reals(U8, &[ROWS, ROWS], Padded, &identity)],
        device.reals(F32, &[ROWS], Strided, &targets),
        PX_LOSS_MSE,
    );
    let optimizer = Optimizer::with(
        &device,
        px_optimizer_options {
            momentum: 0.0,
            learning_rate: 1.0,
            ..optimizer_options(PX_OPTIMIZER_SGD)
        },
    );
    let (mut before, mut batches) = (model.weights(), Vec::new());
    model.watch_fit(
        &optimizer,
        &data,
        px_fit_options { shuffle, progress_batches: 1, ..fit_options(2, 4) },
        &mut |_| {
            let after = model.weights();
            let rows: Vec<_> = (0..ROWS).filter(|&row| after[row] != before[row]).collect();
            for &row in &rows {
                let expected = before[row] + (targets[row] - before[row]) / rows.len() as f64;
                expect_close("a weight", &[after[row]], &[expected], 1e-14);
            }
            batches.push(rows);
            before = after;
            PX_OK
        },
    );
    batches
}

#[test]
fn each_epoch_visits_each_row_once() {
    let shuffled = visits(1, 1);
    assert_eq!(shuffled.iter().map(Vec::len).collect::<Vec<_>>(), [4, 4, 3, 4, 4, 3]);
    for epoch in shuffled.chunks(3) {
        let mut rows = epoch.concat();
        rows.sort();
        assert!(rows.into_iter().eq(0..ROWS));
    }
    assert_ne!(shuffled[..3], shuffled[3..]);
    assert_eq!(visits(1, 1), shuffled);
    assert_ne!(visits(2, 1), shuffled);
    assert!(visits(1, 0).concat().into_iter().eq((0..ROWS).chain(0..ROWS)));
}

#[test]
fn a_fit_is_its_steps_and_reports_them() {
    let (device, network) = (Device::open(), Network::varied());
    let [data, validation] =
        [ROWS, 5].map(|rows| network.data(&device, F64, rows, PX_LOSS_CROSS_ENTROPY));
    let settings = px_optimizer_options {
        decay_epochs: 1,
        decay_factor: 0.5,
        ..optimizer_options(PX_OPTIMIZER_SGD)
    };
    let [(fitted, own), (stepped, other)] =
        [(); 2].map(|()| (network.build(&device, F64, 4), Optimizer::with(&device, settings)));
    let options = px_fit_options {
        shuffle: 0,
        progress_batches: 1,
        validation_inputs: validation.views().as_ptr(),
        validation_targets: &raw const validation.targets.raw,
        ..fit_options(2, 4)
    };
    let mut reports = Vec::new();
    let result = fitted.watch_fit(&own, &data, options, &mut |progress| {
        reports.push(*progress);
        PX_OK
    });
    assert_eq!(
        (result.stop_reason, result.epochs, result.evaluations, reports.len()),
        (PX_STOPPED_ITERATIONS, 2, 6, 6)
    );
    assert!(
        reports.is_sorted_by(|a, b| a.seconds <= b.seconds && a.stop_reason == PX_STOPPED_NOT_YET)
    );

    let (inputs, classes, mut scores) =
        (joined(&data.inputs), data.targets.integers(), [f64::NAN; 2]);
    for (epoch, reports) in reports.chunks(3).enumerate() {
        let mut loss_sum = 0.0;
        for (report, rows) in reports.iter().zip([0..4, 4..8, 8..ROWS]) {
            let batch = Data::new(
                vec![device.reals(
                    F64,
                    &[rows.len(), 3],
                    Packed,
                    &inputs[3 * rows.start..3 * rows.end],
                )],
                device.integers(I64, &[rows.len()], Packed, &classes[rows.clone()]),
                data.loss,
            );
            loss_sum += stepped.step(&other, &batch) * rows.len() as f64;
            if rows.end == ROWS {
                ok(px_optimizer_end_epoch(other.0));
                let evaluation = stepped.evaluate(&validation);
                scores = [evaluation.loss, evaluation.accuracy];
            }
            assert_eq!(
                [report.epochs, report.rows_done, report.rows].map(|count| count as usize),
                [epoch + rows.end / ROWS, rows.end, ROWS]
            );
            expect_close(
                "the loss and rate",
                &[report.loss, report.learning_rate],
                &[loss_sum / rows.end as f64, [0.01, 0.005][epoch]],
                1e-14,
            );
            expect_same_reals(
                "the validation",
                &[report.validation_loss, report.validation_accuracy],
                &scores,
            );
        }
    }
    assert_eq!(fitted.weights(), stepped.weights());
}

#[test]
fn batch_sizes_and_the_number_of_reports() {
    let (device, network) = (Device::open(), Network::small());
    let data = network.data(&device, F32, ROWS, PX_LOSS_MSE);
    for (method, epochs, batch_size, progress_batches, steps, reports) in [
        (PX_OPTIMIZER_ADAM, 2, 3, 0, 8, 2),
        (PX_OPTIMIZER_ADAM, 2, 3, 3, 8, 4),
        (PX_OPTIMIZER_ADAM, 2, 0, 0, 2, 2),
        (PX_OPTIMIZER_ADAM, 2, u64::MAX, 1, 2, 2),
        (PX_OPTIMIZER_ADAM, 0, 3, 1, 0, 0),
        (PX_OPTIMIZER_GD, 3, 2, 0, 3, 3),
        (PX_OPTIMIZER_LBFGS, 3, 2, 0, 3, 3),
    ] {
        let (model, optimizer, mut count) =
            (network.build(&device, F32, 0), Optimizer::new(&device, method), 0);
        let result = model.watch_fit(
            &optimizer,
            &data,
            px_fit_options { progress_batches, ..fit_options(epochs, batch_size) },
            &mut |_| {
                count += 1;
                PX_OK
            },
        );
        assert_eq!(
            (result.stop_reason, result.epochs, optimizer.progress().steps, count),
            (PX_STOPPED_ITERATIONS, epochs, steps, reports)
        );
    }
}

#[test]
fn time_alone_brings_reports_and_changes_no_weight() {
    let (device, network) = (Device::open(), Network::small());
    let data = network.data(&device, F32, ROWS, PX_LOSS_MSE);
    let [never, always] = [1e9, 1e-12].map(|progress_seconds| {
        let (model, mut count) = (network.build(&device, F32, 0), 0);
        let options = px_fit_options { progress_seconds, ..fit_options(2, 3) };
        model.watch_fit(&Optimizer::new(&device, PX_OPTIMIZER_ADAM), &data, options, &mut |_| {
            count += 1;
            PX_OK
        });
        (count, model.weights())
    });
    assert_eq!((never.0, always.0), (2, 8));
    assert_eq!(never.1, always.1);
}

#[test]
fn options_and_result_may_be_null() {
    let (device, network) = (Device::open(), Network::small());
    let (model, data) =
        (network.build(&device, F32, 0), network.data(&device, F32, 130, PX_LOSS_MSE));
    // SAFETY: options may be NULL.
    let optimizer =
        Optimizer(produced(|out| unsafe { px_optimizer_create(device.handle, null(), out) }));
    // SAFETY: an array with its count.
    ok(unsafe {
        px_model_fit(
            model.0,
            optimizer.0,
            data.loss,
            data.views().as_ptr(),
            1,
            &data.targets.raw,
            1,
            null(),
            null_mut(),
        )
    });
    let progress = optimizer.progress();
    assert_eq!((progress.steps, progress.epochs, progress.learning_rate), (2, 1, 0.001));
}

#[test]
fn a_callback_stops_or_fails_the_fit() {
    let (device, network) = (Device::open(), Network::small());
    let (model, optimizer, data) = (
        network.build(&device, F32, 0),
        Optimizer::new(&device, PX_OPTIMIZER_ADAM),
        network.data(&device, F32, ROWS, PX_LOSS_MSE),
    );
    let options = px_fit_options { progress_batches: 1, ..fit_options(5, 4) };
    let result = model.watch_fit(&optimizer, &data, options, &mut |_| PX_STOP);
    assert_eq!((result.stop_reason, result.epochs, result.rows_done), (PX_STOPPED_CALLBACK, 0, 4));
    refused(
        model.try_fit(&optimizer, &data, options, &mut |_| PX_ERROR_IO).0,
        PX_ERROR_CALLBACK,
        &["progress", "PX_ERROR_IO"],
    );
    let result = model.fit(&optimizer, &data, fit_options(1, 4));
    assert_eq!((result.epochs, result.evaluations, optimizer.progress().steps), (1, 1, 3));
}

#[test]
fn a_callback_can_read_the_model_but_not_change_it() {
    let (device, network, folder) =
        (Device::open(), Network::varied(), tempfile::tempdir().unwrap());
    let [data, larger] = [ROWS, 20].map(|rows| network.data(&device, F32, rows, PX_LOSS_MSE));
    let options = px_fit_options { progress_batches: 1, ..fit_options(2, 6) };
    for method in [PX_OPTIMIZER_ADAM, PX_OPTIMIZER_LBFGS] {
        let [(model, optimizer), (quiet, idle)] =
            [(); 2].map(|()| (network.build(&device, F32, 0), Optimizer::new(&device, method)));
        model.watch_fit(&optimizer, &data, options, &mut |_| {
            let clone = model.clone_to(&device);
            assert_eq!(
                model.predict(&device, &larger.inputs),
                clone.predict(&device, &larger.inputs)
            );
            assert_eq!(model.evaluate(&larger).loss, clone.evaluate(&larger).loss);
            ok(px_model_copy_parameters(clone.0, model.0));
            ok(model.save(Some(&optimizer), &folder.path().join("model")));
            ok(px_optimizer_set_learning_rate(optimizer.0, optimizer.progress().learning_rate));
            let changes: [&dyn Fn() -> px_status; 11] = [
                &|| model.try_step(&idle, &data, None),
                &|| model.try_differentiate(&data, 0, PX_OVERWRITE, None),
                &|| model.try_forward(data.views(), 0, &[data.targets.raw]),
                &|| model.backward(&[data.targets.raw], PX_OVERWRITE, &[]),
                &|| model.try_fit(&idle, &data, options, &mut |_| PX_OK).0,
                &|| model.freeze(None, 1),
                &|| px_model_update(model.0, idle.0),
                &|| px_model_copy_parameters(model.0, clone.0),
                &|| clone.try_step(&optimizer, &data, None),
                &|| px_optimizer_reset(optimizer.0),
                &|| px_optimizer_end_epoch(optimizer.0),
            ];
            changes.iter().for_each(|change| refused(change(), PX_ERROR_BUSY, &["a running fit"]));
            PX_OK
        });
        quiet.fit(&idle, &data, options);
        assert_eq!(model.weights(), quiet.weights());
    }
}

#[test]
fn a_callback_may_free_the_handles_of_its_fit() {
    let (device, network) = (Device::open(), Network::small());
    let (model, optimizer, data) = (
        network.build(&device, F32, 0),
        Optimizer::new(&device, PX_OPTIMIZER_ADAM),
        network.data(&device, F32, ROWS, PX_LOSS_MSE),
    );
    let result = model.watch_fit(&optimizer, &data, fit_options(2, 4), &mut |progress| {
        if progress.epochs == 1 {
            [px_model_free(model.0), px_optimizer_free(optimizer.0)].into_iter().for_each(ok);
        }
        PX_OK
    });
    std::mem::forget((model, optimizer));
    assert_eq!(result.epochs, 2);
}

#[test]
fn a_fault_in_the_data_stops_before_the_weights() {
    let (device, network) = (Device::open(), Network::small());
    let options = px_fit_options { shuffle: 0, progress_batches: 1, ..fit_options(2, 4) };
    for method in METHODS {
        // With the last target only the loss overflows, and with the infinite input only the gradient is NaN.
        for (loss, in_input, fault, word) in [
            (PX_LOSS_MSE, true, f64::NAN, "not finite"),
            (PX_LOSS_MSE, true, f64::INFINITY, "gradient is not finite"),
            (PX_LOSS_CROSS_ENTROPY, false, 4.0, "4"),
            (PX_LOSS_MSE, false, 1e160, "loss is inf"),
        ] {
            let (model, optimizer, data) = (
                network.build(&device, F64, 0),
                Optimizer::new(&device, method),
                network.data(&device, F64, ROWS, loss),
            );
            let faulty = if in_input { &data.inputs[0] } else { &data.targets };
            let sound = faulty.reals();
            faulty.set_reals(&[&sound[1..], &[fault]].concat());
            let mut last_sound = model.weights();
            let (status, _) = model.try_fit(&optimizer, &data, options, &mut |_| {
                last_sound = model.weights();
                PX_OK
            });
            device.expect_data_fault(status, &[word]);
            device.expect_data_fault(model.try_step(&optimizer, &data, None), &[word]);
            assert_eq!(model.weights(), last_sound);

            faulty.set_reals(&sound);
            assert!(model.fit(&optimizer, &data, options).loss.is_finite());
        }
    }
}

#[test]
fn divergence_ends_with_finite_weights() {
    let (device, network) =
        (Device::open(), Network::new(&[Input(3), Dense(0, 2, PX_UNARY_IDENTITY)]));
    let optimizer = Optimizer::with(
        &device,
        px_optimizer_options { learning_rate: 1e3, ..optimizer_options(PX_OPTIMIZER_SGD) },
    );
    let (model, data) =
        (network.build(&device, F32, 0), network.data(&device, F32, ROWS, PX_LOSS_MSE));
    device.expect_data_fault(
        model.try_fit(&optimizer, &data, fit_options(50, 4), &mut |_| PX_OK).0,
        &["not finite"],
    );
    assert!(model.weights().iter().all(|weight| weight.is_finite()));
}
