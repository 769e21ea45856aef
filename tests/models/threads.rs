//! The same bits at any thread count, and one model under several of the host's threads.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::channel;
use std::thread::scope;

use serde_json::json;

use crate::prelude::*;

#[test]
fn training_gives_the_same_bits_at_any_thread_count() {
    if !is_cpu() {
        return note_skipped("thread counts, which only the CPU has");
    }
    if skips_large() {
        return;
    }
    let network = Network::new(&[
        Input(784),
        Dense(0, 128, PX_UNARY_RELU),
        Dropout(1, 0.2),
        Dense(2, 10, PX_UNARY_IDENTITY),
    ]);
    let train = |threads| {
        let device = Device::at(PX_SIMD_AUTO, threads);
        let data = network.data(&device, F32, 700, PX_LOSS_CROSS_ENTROPY);
        METHODS.map(|method| {
            let max_gradient_norm = if method == PX_OPTIMIZER_LBFGS { 0.0 } else { 0.5 };
            let (model, optimizer) = (
                network.build(&device, F32, 1),
                Optimizer::with(
                    &device,
                    px_optimizer_options { max_gradient_norm, ..optimizer_options(method) },
                ),
            );
            let loss = model.fit(&optimizer, &data, fit_options(3, 128)).loss;
            [model.weights(), vec![loss, model.evaluate(&data).loss]].concat()
        })
    };
    let alone = train(1);
    for threads in [2, 7] {
        for (method, (found, expected)) in train(threads).iter().zip(&alone).enumerate() {
            expect_same_reals(&format!("method {method} on {threads} threads"), found, expected);
        }
    }
}

#[test]
fn language_models_give_the_same_bits_at_any_thread_count() {
    if !is_cpu() {
        return note_skipped("thread counts, which only the CPU has");
    }
    if skips_large() {
        return;
    }
    // Large enough that the ops are shared out.
    let gpt2 = json!({"vocab_size": 2000, "n_embd": 128, "n_positions": 128});
    let llama = json!({
        "vocab_size": 2000, "hidden_size": 128, "head_dim": 32, "intermediate_size": 300,
        "attention_dropout": 0.1,
    });
    for folder in [Folder::configured("gpt2", gpt2), Folder::configured("llama", llama)] {
        for precision in [PX_PRECISION_FULL, PX_PRECISION_BF16] {
            let [alone, shared @ ..] = [1, 2, 7].map(|threads| {
                let device = Device::at(PX_SIMD_AUTO, threads);
                let options =
                    px_pretrained_options { precision, ..loading(PX_PRETRAINED_FROM_SCRATCH) };
                let model = Model::pretrained(&device, &folder, options);
                let (optimizer, ids) =
                    (Optimizer::new(&device, PX_OPTIMIZER_ADAMW), random_ids(&device, 376, 2000));
                let data = next_tokens(&device, 3, &ids);
                let losses = [(); 2].map(|()| model.step(&optimizer, &data));
                let tokens = model.generate(&ids[..100], 10, sampled(0));
                [model.weights(), losses.into(), tokens.into_iter().map(f64::from).collect()]
                    .concat()
            });
            shared.iter().for_each(|found| expect_same_reals("the results", found, &alone));
        }
    }
}

/// The fit goes on until the other thread is done, which it can only be if it gets its turns.
#[test]
fn another_thread_predicts_and_saves_during_a_fit() {
    let (device, network, folder) =
        (Device::open(), Network::varied(), tempfile::tempdir().unwrap());
    let (data, path) = (network.data(&device, F32, 10, PX_LOSS_MSE), folder.path().join("model"));
    let (model, optimizer) =
        (network.build(&device, F32, 0), Optimizer::new(&device, PX_OPTIMIZER_ADAM));
    let (began, has_begun) = channel();
    let epochs = scope(|scope| {
        let reader = scope.spawn(|| {
            { has_begun }.recv().unwrap();
            let inputs = network.inputs(&device, F32, 13);
            for _ in 0..5 {
                assert!(model.predict(&device, &inputs).iter().all(|value| value.is_finite()));
                refused(model.freeze(None, 1), PX_ERROR_BUSY, &["a running fit"]);
                ok(model.save(Some(&optimizer), &path));
            }
        });
        let mut began = Some(began);
        let result = model.watch_fit(&optimizer, &data, fit_options(u64::MAX, 4), &mut |_| {
            began.take().iter().for_each(|began| began.send(()).unwrap());
            if reader.is_finished() { PX_STOP } else { PX_OK }
        });
        result.epochs
    });
    let (resumed, stored) = Model::load(&device, &path);
    resumed.fit(&stored, &data, fit_options(epochs - stored.progress().epochs, 4));
    assert_eq!(resumed.weights(), model.weights());
}

#[test]
fn a_prediction_never_sees_half_of_a_copy() {
    let (device, network) = (Device::open(), Network::small());
    let (sources, inputs) = (
        [1, 2].map(|seed| network.build(&Device::open(), F32, seed)),
        network.inputs(&device, F32, 2),
    );
    let (served, is_done) = (network.build(&device, F32, 1), AtomicBool::new(false));
    let expected =
        sources.each_ref().map(|source| source.clone_to(&device).predict(&device, &inputs));
    let seen: Vec<_> = scope(|scope| {
        scope.spawn(|| {
            let served = &served;
            for source in sources.iter().cycle().take_while(|_| !is_done.load(SeqCst)) {
                ok(px_model_copy_parameters(served.0, source.0));
            }
        });
        let seen = std::panic::catch_unwind(|| {
            (0..200).map(|_| served.predict(&device, &inputs)).collect()
        });
        is_done.store(true, SeqCst);
        seen.unwrap()
    });
    assert!(seen.iter().all(|prediction| expected.contains(prediction)));
}

#[test]
fn opposite_copies_do_not_deadlock() {
    let [a, b] = [1, 2].map(|seed| Network::small().build(&Device::open(), F32, seed));
    scope(|scope| {
        for (to, from) in [(&a, &b), (&b, &a)] {
            scope.spawn(move || (0..200).for_each(|_| ok(px_model_copy_parameters(to.0, from.0))));
        }
    });
    assert_eq!(a.weights(), b.weights());
}
