//! Generation: the cache, the reasons to stop, callbacks and threads.

use std::fs;
use std::sync::mpsc::channel;

use serde_json::json;

use crate::prelude::*;

/// One prediction of the whole text has no cache, and the logits of every step.
fn expect_most_likely(device: &Device, model: &Model, prompt: &[i32], tokens: &[i32]) {
    let text = [prompt, &tokens[..tokens.len() - 1]].concat();
    let logits = model.predict_sequences(device, &[token_rows(device, 1, &text)]);
    let rows = logits.chunks(logits.len() / text.len()).skip(prompt.len() - 1);
    let best = |row: &[f64]| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap();
    assert_eq!(tokens, rows.map(|row| best(row) as i32).collect::<Vec<_>>());
}

#[test]
fn decoding_with_the_cache_equals_decoding_without() {
    let (device, lengths) = (Device::open(), if skips_large() { &[5][..] } else { &[1, 2, 9] });
    for name in TINY_MODELS {
        let model = Model::tiny(&device, name);
        for &length in lengths {
            let prompt = random_ids(&device, length, 23);
            expect_most_likely(&device, &model, &prompt, &model.generate(&prompt, 6, greedy()));
        }
    }
}

/// A prompt goes through the model in pieces of 256.
#[test]
fn prompts_of_more_than_one_piece() {
    if skips_large() {
        return;
    }
    let (device, folder) =
        (Device::open(), Folder::configured("llama", json!({"max_position_embeddings": 600})));
    let model = Model::pretrained(&device, &folder, loading(0));
    let text = [vec![1], model.generate(&[1], 599, sampled(3))].concat();
    for length in [255, 256, 257, 258, 512, 550] {
        let (prompt, rest) = text.split_at(length);
        assert_eq!(model.generate(prompt, 40, sampled(3)), rest[..40], "after {length}");
        expect_most_likely(&device, &model, prompt, &model.generate(prompt, 8, greedy()));
    }
}

#[test]
fn a_model_of_the_callers_own_layers() {
    let device = Device::open();
    let model = Model::new(&device, F64, 0);
    let x = model.embedding(Some(c"positions"), model.tokens(9), [11, 4]);
    let qkv = model.dense(c"qkv", x, 12, PX_UNARY_IDENTITY);
    let x = model.attention([qkv, PX_NO_NODE, PX_NO_NODE, PX_NO_NODE], [4, 1], attending(1));
    let logits = model.dense(c"head", x, 11, PX_UNARY_TANH);
    ok(model.set_outputs(&[logits, model.rms_norm(x, 0.1)]));
    model.set_weights(&device.random_reals(model.summary().weight_count, -1.0, 1.0));
    let tokens = model.generate(&[3, 1, 4], 7, defaults(px_generate_options_init));
    let text = [&[3, 1, 4], &tokens[..6]].concat();
    let outputs = model.predict(&device, &[token_rows(&device, 1, &text)]);
    for (row, token) in outputs.chunks(11).skip(2).zip(tokens) {
        assert!(row.iter().all(|&logit| logit <= row[token as usize]));
    }
}

#[test]
fn no_plan_is_compiled_for_a_token_and_no_memory_is_kept() {
    let device = Device::open();
    for name in ["gpt2-options", "llama-linear"] {
        let model = Model::tiny(&device, name);
        model.generate(&[1, 2, 3], 12, greedy());
        assert_eq!(model.summary().plans_compiled, 2);
        let held = device.memory_stats().bytes_in_use;
        model.generate(&[3, 2, 1], 5, greedy());
        assert_eq!((model.summary().plans_compiled, device.memory_stats().bytes_in_use), (2, held));
    }
}

#[track_caller]
fn expect_stop(generated: Generated, reason: px_stop_reason, tokens: &[i32]) {
    ok(generated.status);
    assert_eq!((generated.result.stop_reason, &generated.tokens[..]), (reason, tokens));
}

#[test]
fn end_tokens() {
    let (device, Expected { prompt, tokens, .. }) = (Device::open(), Expected::of("llama-linear"));
    assert_eq!(tokens[..5], [2, 2, 2, 14, 13]);
    let folder = Folder::configured("llama-linear", json!({"eos_token_id": 14}))
        .with("generation_config.json", json!({"eos_token_id": [22, 13]}));
    let run = |options| {
        let model = Model::pretrained(&device, &folder, loading(0));
        model.try_generate(&prompt, 6, options, &mut |_| PX_OK)
    };
    let (own, ends) = (defaults(px_generate_options_init), [9, 2]);
    expect_stop(run(own), PX_STOPPED_END_TOKEN, &tokens[..5]);
    expect_stop(run(greedy()), PX_STOPPED_ITERATIONS, &tokens[..6]);
    let given = px_generate_options { end_tokens: ends.as_ptr(), end_token_count: 2, ..own };
    expect_stop(run(given), PX_STOPPED_END_TOKEN, &tokens[..1]);
    expect_stop(
        run(px_generate_options { end_token_count: 0, ..given }),
        PX_STOPPED_END_TOKEN,
        &tokens[..5],
    );
    expect_stop(
        run(px_generate_options { flags: PX_GENERATE_IGNORE_END, ..given }),
        PX_STOPPED_ITERATIONS,
        &tokens[..6],
    );
    fs::remove_file(folder.join("generation_config.json")).unwrap();
    expect_stop(run(own), PX_STOPPED_END_TOKEN, &tokens[..4]);
}

/// The last token is only given out, so it needs no place in the context.
#[test]
fn a_full_context_and_no_tokens_at_all() {
    let device = Device::open();
    let (model, prompt) = (Model::tiny(&device, "gpt2-options"), random_ids(&device, 16, 23));
    for (length, most, reason, count) in [
        (14, 100, PX_STOPPED_CONTEXT, 3),
        (14, 3, PX_STOPPED_ITERATIONS, 3),
        (16, 2, PX_STOPPED_CONTEXT, 1),
    ] {
        let Generated { status, tokens, result } =
            model.try_generate(&prompt[..length], most, greedy(), &mut |_| PX_OK);
        assert_eq!((status, result.stop_reason, tokens.len()), (PX_OK, reason, count));
        assert!(0.0 < result.prompt_seconds && result.prompt_seconds <= result.seconds);
        expect_most_likely(&device, &model, &prompt[..length], &tokens);
    }
    let none = model.try_generate(&prompt, 0, greedy(), &mut |_| PX_ERROR_IO);
    expect_stop(none, PX_STOPPED_ITERATIONS, &[]);
    // SAFETY: an array with its count; the rest may be NULL.
    ok(unsafe {
        px_model_generate(model.0, prompt.as_ptr(), 15, usize::MAX, null(), null_mut(), null_mut())
    });
}

#[test]
fn callbacks_that_stop_or_fail() {
    let (device, Expected { prompt, tokens, .. }) = (Device::open(), Expected::of("gpt2-options"));
    let model = Model::tiny(&device, "gpt2-options");
    let answer_third = |status| {
        let mut heard = Vec::new();
        let generated = model.try_generate(&prompt, 8, greedy(), &mut |token| {
            heard.push(token);
            if heard.len() == 3 { status } else { PX_OK }
        });
        assert_eq!(heard, tokens[..3]);
        generated
    };
    refused(answer_third(PX_ERROR_IO).status, PX_ERROR_CALLBACK, &["on_token"]);
    expect_stop(answer_third(PX_STOP), PX_STOPPED_CALLBACK, &tokens[..3]);
}

#[test]
fn callbacks_that_use_the_model() {
    let (device, expected) = (Device::open(), Expected::of("gpt2-options"));
    let (model, data) = (Model::tiny(&device, "gpt2-options"), expected.batch(&device, 0));
    let (inner, prompt) = (model.generate(&[7], 2, greedy()), &expected.prompt);
    let generated = model.try_generate(prompt, 4, greedy(), &mut |_| {
        assert_eq!(model.generate(&[7], 2, greedy()), inner);
        model.try_differentiate(&data, 0, PX_OVERWRITE, None)
    });
    expect_stop(generated, PX_STOPPED_ITERATIONS, &expected.tokens[..4]);

    let generated = model.try_generate(prompt, 4, greedy(), &mut |_| {
        px_model_set_precision(model.0, PX_PRECISION_BF16)
    });
    refused(generated.status, PX_ERROR_STATE, &["precision"]);

    let doomed = std::mem::ManuallyDrop::new(Model::tiny(&device, "gpt2-options"));
    let mut handle = doomed.0;
    let generated = doomed.try_generate(prompt, 4, greedy(), &mut |_| {
        px_model_free(std::mem::replace(&mut handle, null_mut()))
    });
    expect_stop(generated, PX_STOPPED_ITERATIONS, &expected.tokens[..4]);
}

#[test]
fn two_threads_take_turns_by_the_token() {
    let device = Device::open();
    let model = &Model::tiny(&device, "llama-linear");
    let (prompts, (left, right)) = ([&[1, 2, 3][..], &[9]], (channel(), channel()));
    let expected = prompts.map(|prompt| model.generate(prompt, 8, sampled(5)));
    // Neither gets past a token before the other has one too.
    let found = std::thread::scope(|scope| {
        let sides = [(prompts[0], left.0, right.1), (prompts[1], right.0, left.1)];
        let threads = sides.map(|(prompt, tell, hear)| {
            scope.spawn(move || {
                let listen = &mut |_| match tell.send(()).is_ok() && hear.recv().is_ok() {
                    true => PX_OK,
                    false => PX_STOP,
                };
                model.try_generate(prompt, 8, sampled(5), listen).tokens
            })
        });
        threads.map(|thread| thread.join().unwrap())
    });
    assert_eq!(found, expected);
}

#[test]
fn faulty_prompts_and_options() {
    let device = Device::open();
    let model = Model::tiny(&device, "gpt2-options");
    let bad = |prompt: &[i32], options, status, words: &[&str]| {
        let generated = model.try_generate(prompt, 2, options, &mut |_| PX_OK);
        refused(generated.status, status, words);
        assert_eq!(generated.tokens, [0; 0]);
    };
    bad(&[], greedy(), PX_ERROR_ARGUMENT, &["empty"]);
    bad(&[1; 17], greedy(), PX_ERROR_SHAPE, &["17 tokens", "context of 16"]);
    bad(&[1, 23], greedy(), PX_ERROR_DATA, &["token 1", "id 23"]);
    bad(&[-1], greedy(), PX_ERROR_DATA, &["token 0", "id -1"]);
    for temperature in [-1.0, f64::NAN, f64::INFINITY] {
        let options = px_generate_options { temperature, ..greedy() };
        bad(&[1], options, PX_ERROR_ARGUMENT, &["temperature"]);
    }
    for top_p in [0.0, 1.5, f64::NAN] {
        bad(&[1], px_generate_options { top_p, ..greedy() }, PX_ERROR_ARGUMENT, &["top_p"]);
    }
    let options = px_generate_options { end_tokens: null(), end_token_count: 1, ..greedy() };
    bad(&[1], options, PX_ERROR_ARGUMENT, &["end_tokens is NULL"]);
    bad(&[1], px_generate_options { flags: 4, ..greedy() }, PX_ERROR_ARGUMENT, &["flags"]);
    bad(&[1], px_generate_options { top_k: -1, ..greedy() }, PX_ERROR_ARGUMENT, &["top_k is -1"]);
}

#[test]
fn models_that_cannot_generate() {
    let device = Device::open();
    let bad = |model: &Model, word| {
        let status = model.try_generate(&[0], 1, greedy(), &mut |_| PX_OK).status;
        refused(status, PX_ERROR_UNSUPPORTED, &[word]);
    };
    bad(&Network::small().build(&device, F32, 0), "only input is tokens");
    for (causal, is_masked) in [(0, false), (1, true)] {
        let model = Model::new(&device, F32, 0);
        let tokens = model.tokens(4);
        bad(&model, "vocabulary");
        let x = model.embedding(None, tokens, [2, 2]);
        let mask = if is_masked { tokens } else { PX_NO_NODE };
        model.attention([x, x, x, mask], [1, 1], attending(causal));
        bad(&model, "is masked, or is not causal");
    }
}
