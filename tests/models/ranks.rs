//! Data-parallel training: the ranks act as one model on all their rows, and fail together.

use std::sync::atomic::Ordering::Relaxed;

use crate::batches::Rows;
use crate::job::on_ranks;
use crate::prelude::*;

const SHARDS: [std::ops::Range<usize>; 3] = [0..5, 5..5, 5..14];

/// The same on every device, for a network of three inputs and four outputs.
fn rows(device: &Device, dtype: Dtype, loss: px_loss, rows: impl Iterator<Item = usize>) -> Data {
    let rows: Vec<_> = rows.collect();
    let table = |width: usize| {
        let cells = rows
            .iter()
            .flat_map(|row| (0..width).map(move |at| ((row * 7 + at * width) as f64).sin()));
        device.reals(dtype, &[rows.len(), width], Packed, &cells.collect::<Vec<_>>())
    };
    let class = |&row: &usize| if row % 3 == 1 { PX_IGNORE_INDEX.into() } else { row as i128 % 4 };
    let targets = match loss {
        PX_LOSS_MSE => table(4),
        _ => {
            device.integers(I64, &[rows.len()], Packed, &rows.iter().map(class).collect::<Vec<_>>())
        }
    };
    Data::new(vec![table(3)], targets, loss)
}

fn shard(rank: &crate::job::Rank, dtype: Dtype) -> Data {
    rows(&rank.device, dtype, PX_LOSS_CROSS_ENTROPY, SHARDS[rank.index].clone())
}

/// Each rank begins with other weights.
fn joined_model(rank: &crate::job::Rank, dtype: Dtype) -> Model {
    let model = Network::small().build(&rank.device, dtype, rank.index as u64);
    rank.join(&model);
    model
}

#[track_caller]
fn common<T: PartialEq + std::fmt::Debug>(mut results: Vec<T>) -> T {
    assert!(results.iter().all(|own| *own == results[0]), "the ranks differ: {results:?}");
    results.remove(0)
}

#[test]
fn uneven_shards_follow_one_model_on_the_same_batches() {
    for (method, loss) in
        METHODS.into_iter().zip([PX_LOSS_CROSS_ENTROPY, PX_LOSS_MSE].into_iter().cycle())
    {
        let found = common(on_ranks(3, |rank| {
            let data = rows(&rank.device, F64, loss, SHARDS[rank.index].clone());
            let options = px_fit_options {
                shuffle: 0,
                validation_inputs: data.views().as_ptr(),
                validation_targets: &raw const data.targets.raw,
                ..fit_options(3, 4)
            };
            let model = joined_model(rank, F64);
            let result = model.fit(&Optimizer::new(&rank.device, method), &data, options);
            [model.weights(), vec![result.validation_loss]].concat()
        }));

        let device = Device::open();
        let (model, optimizer) =
            (Network::small().build(&device, F64, 0), Optimizer::new(&device, method));
        let size = if matches!(method, PX_OPTIMIZER_GD | PX_OPTIMIZER_LBFGS) { 9 } else { 4 };
        for first in (0..3).flat_map(|_| (0..9).step_by(size)) {
            let batch = SHARDS.into_iter().flat_map(|shard| shard.skip(first).take(size));
            model.step(&optimizer, &rows(&device, F64, loss, batch));
        }
        let scored = model.evaluate(&rows(&device, F64, loss, 0..14)).loss;
        expect_close("the weights", &found, &[model.weights(), vec![scored]].concat(), 1e-11);
    }
}

#[test]
fn every_way_to_a_gradient_gives_that_of_all_rows() {
    let gradients = |device: &Device, model: &Model, data: &Data| {
        let loss = model.differentiate(data);
        let once = model.gradient();
        ok(model.try_differentiate(data, 0, PX_ACCUMULATE, None));
        let (twice, count) = (model.gradient(), data.targets.shape[0]);
        let outputs = model.forward(device, &data.inputs, 0);
        let seeds: Vec<_> = outputs.iter().map(|output| output / count as f64).collect();
        ok(model.backward(
            &[device.reals(F64, &[count, 4], Packed, &seeds).raw],
            PX_OVERWRITE,
            &[],
        ));
        [vec![loss], once, twice, model.gradient()].concat()
    };
    let found =
        on_ranks(3, |rank| gradients(&rank.device, &joined_model(rank, F64), &shard(rank, F64)));
    let device = Device::open();
    let all = rows(&device, F64, PX_LOSS_CROSS_ENTROPY, 0..14);
    let expected = gradients(&device, &Network::small().build(&device, F64, 0), &all);
    expect_close("the gradients", &common(found), &expected, 1e-13);
}

#[test]
fn buckets_hold_what_is_not_frozen_in_f32() {
    for (dtype, precision) in
        [(F32, PX_PRECISION_FULL), (F32, PX_PRECISION_F16), (Bf16, PX_PRECISION_FULL)]
    {
        let (buckets, _) = common(on_ranks(3, |rank| {
            let (model, optimizer) =
                (joined_model(rank, dtype), Optimizer::new(&rank.device, PX_OPTIMIZER_SGD));
            ok(px_model_set_precision(model.0, precision));
            ok(model.freeze(Some(c"layer1.bias"), 1));
            model.step(&optimizer, &shard(rank, dtype));
            let weights = model.weights();
            assert_eq!(rank.releases.load(Relaxed), 0);
            drop(model);
            assert_eq!(rank.releases.load(Relaxed), 1);
            (rank.buckets.lock().unwrap().clone(), weights)
        }));
        assert_eq!(buckets, [15 * 4, 80, 4 * 4]);
    }
}

#[test]
fn ranks_draw_their_own_masks_and_share_their_statistics() {
    let results = on_ranks(2, |rank| {
        let (device, optimizer) = (&rank.device, Optimizer::new(&rank.device, PX_OPTIMIZER_SGD));
        let model = Model::new(device, F64, 0);
        let hidden = model.dense(c"hidden", model.input(&[3]), 4, PX_UNARY_IDENTITY);
        // SAFETY: a string.
        let normed = produced(|out| unsafe {
            px_model_batch_norm(model.0, c"norm".as_ptr(), hidden, 1e-5, 0.1, out)
        });
        produced(|out| px_model_dropout(model.0, normed, 0.5, out));
        rank.join(&model);
        let kept = model.forward(device, &rows(device, F64, PX_LOSS_MSE, 0..9).inputs, 0);
        model.step(&optimizer, &rows(device, F64, PX_LOSS_MSE, SHARDS[2 * rank.index].clone()));
        assert_ne!(read_reals(&model.parameter(c"norm.running_mean")), [0.0; 4]);
        (kept, model.weights())
    });
    assert_ne!(results[0].0, results[1].0);
    assert_eq!(results[0].1, results[1].1);
}

#[test]
fn one_rank_stops_all_and_its_checkpoint_resumes_all() {
    let file = tempfile::NamedTempFile::new().unwrap();
    common(on_ranks(3, |rank| {
        let (device, data) = (&rank.device, shard(rank, F64));
        let [(whole, first), (stopped, second)] = [(); 2].map(|()| {
            let model = Network::small().build(device, F64, 0);
            rank.join(&model);
            (model, Optimizer::new(device, PX_OPTIMIZER_ADAM))
        });
        ok(Rows::of(&data).fit(&whole, &first, fit_options(2, 2), &mut |_| PX_OK).0);
        let options =
            px_fit_options { progress_batches: (rank.index == 0).into(), ..fit_options(2, 2) };
        let result = stopped.watch_fit(&second, &data, options, &mut |progress| {
            if (progress.epochs, progress.rows_done) != (1, 4) {
                return PX_OK;
            }
            ok(stopped.save(Some(&second), file.path()));
            PX_STOP
        });
        assert_eq!(
            (result.stop_reason, result.evaluations, result.rows),
            (PX_STOPPED_CALLBACK, 7, 9)
        );
        let (resumed, third) = Model::load(device, file.path());
        rank.join(&resumed);
        resumed.fit(&third, &data, fit_options(1, 2));
        assert_eq!(resumed.weights(), whole.weights());
        (result.loss, whole.weights())
    }));
}

#[test]
fn a_fault_on_one_rank_fails_all_and_changes_none() {
    for method in [PX_OPTIMIZER_ADAM, PX_OPTIMIZER_LBFGS] {
        common(on_ranks(3, |rank| {
            let (device, good) = (&rank.device, shard(rank, F64));
            let (model, optimizer) = (joined_model(rank, F64), Optimizer::new(device, method));
            let (before, is_guilty) = (model.weights(), rank.index == 2);
            let expect = |status, own, cause: &str| {
                let (expected, cause) =
                    if is_guilty { (own, cause) } else { (PX_ERROR_STATE, "rank 2 failed") };
                refused(status, expected, &[cause]);
                assert_eq!(model.weights(), before);
            };
            let one_row = |inputs: &[f64], class| {
                let inputs = vec![device.reals(F64, &[1, inputs.len()], Packed, inputs)];
                Data::new(inputs, device.integers(I64, &[1], Packed, &[class]), good.loss)
            };
            for (bad, status, cause) in [
                (one_row(&[0.0; 2], 0), PX_ERROR_SHAPE, "[1, 2]"),
                (one_row(&[0.0; 3], 4), PX_ERROR_DATA, "out of range"),
            ] {
                let data = if is_guilty { &bad } else { &good };
                expect(model.try_step(&optimizer, data, None), status, cause);
                expect(
                    model.try_fit(&optimizer, data, fit_options(1, 4), &mut |_| PX_OK).0,
                    status,
                    cause,
                );
            }
            let answer = if is_guilty { PX_ERROR_IO } else { PX_OK };
            let unread =
                Rows::of(&good).fit(&model, &optimizer, fit_options(1, 4), &mut |_| answer);
            expect(unread.0, PX_ERROR_CALLBACK, "PX_ERROR_IO");

            let poisoned = one_row(&[if is_guilty { f64::NAN } else { 0.0 }; 3], 0);
            device.expect_data_fault(model.try_step(&optimizer, &poisoned, None), &["not finite"]);
            assert_eq!(model.weights(), before);
            model.step(&optimizer, &good);
            assert_ne!(model.weights(), before);
            model.weights()
        }));
    }
}

#[test]
fn ranks_that_disagree_are_told() {
    on_ranks(2, |rank| {
        let (device, data) = (&rank.device, shard(rank, F64));
        let disagree = |status| refused(status, PX_ERROR_STATE, &["the ranks disagree"]);
        let own = [Network::small(), Network::varied()][rank.index].build(device, F64, 0);
        disagree(rank.try_join(&own, 80));
        let (model, adam) = (joined_model(rank, F64), Optimizer::new(device, PX_OPTIMIZER_ADAM));
        disagree(
            model.try_fit(&adam, &data, fit_options(1, 2 + rank.index as u64), &mut |_| PX_OK).0,
        );
        disagree(model.try_step(&Optimizer::new(device, METHODS[rank.index]), &data, None));
        disagree(match rank.index {
            0 => model.try_step(&adam, &data, None),
            _ => model.try_differentiate(&data, 0, PX_OVERWRITE, None),
        });
    });
}

#[test]
fn every_setting_of_the_optimizer_must_agree() {
    let changes: [fn(&mut px_optimizer_options); 10] = [
        |own| own.learning_rate *= 2.0,
        |own| own.momentum = 0.5,
        |own| own.beta1 = 0.5,
        |own| own.beta2 = 0.5,
        |own| own.eps *= 2.0,
        |own| own.weight_decay = 0.5,
        |own| own.max_gradient_norm = 0.5,
        |own| own.accumulation_steps = 2,
        |own| own.cosine_steps = 9,
        |own| own.decay_epochs = 9,
    ];
    on_ranks(2, |rank| {
        let (model, data) = (joined_model(rank, F64), shard(rank, F64));
        for change in changes {
            let mut options = optimizer_options(PX_OPTIMIZER_ADAM);
            if rank.index == 1 {
                change(&mut options);
            }
            let status = model.try_step(&Optimizer::with(&rank.device, options), &data, None);
            refused(status, PX_ERROR_STATE, &["the ranks disagree"]);
        }
    });
}

#[test]
fn a_rank_that_cannot_join_tells_the_others() {
    common(on_ranks(2, |rank| {
        let (model, cause) = match rank.index {
            0 => (Network::small().build(&rank.device, F64, 0), "rank 1 failed"),
            _ => (Model::new(&rank.device, F64, 0), "no input"),
        };
        refused(rank.try_join(&model, 80), PX_ERROR_STATE, &[cause]);
        joined_model(rank, F64).weights()
    }));
}

#[test]
fn a_failed_transfer_applies_nothing_and_is_final() {
    for method in [PX_OPTIMIZER_ADAM, PX_OPTIMIZER_LBFGS] {
        on_ranks(3, |rank| {
            let (device, data) = (&rank.device, shard(rank, F32));
            let (model, optimizer) = (joined_model(rank, F32), Optimizer::new(device, method));
            let file = tempfile::NamedTempFile::new().unwrap();
            let (status, _) = model.try_fit(&optimizer, &data, fit_options(2, 4), &mut |_| {
                rank.is_cut_off.store(true, Relaxed);
                model.save(Some(&optimizer), file.path())
            });
            refused(status, PX_ERROR_CALLBACK, &["epoch 2", "all_reduce", "PX_ERROR_IO"]);
            refused(
                model.try_step(&optimizer, &data, None),
                PX_ERROR_STATE,
                &["out of sync", "PX_ERROR_IO"],
            );
            let (saved, its_optimizer) = Model::load(device, file.path());
            assert_eq!(saved.weights(), model.weights());
            assert_eq!(its_optimizer.progress().steps, optimizer.progress().steps);

            ok(px_model_set_collective(model.0, null_mut()));
            assert_eq!(rank.releases.load(Relaxed), 1);
            let all = rows(device, F32, data.loss, 0..14);
            assert_eq!(model.step(&optimizer, &all), saved.step(&its_optimizer, &all));
        });
    }
}
