//! A transformer's layers: their values against the ops, and their gradients against differences.

use std::ffi::CString;

use crate::prelude::*;

const ROWS: usize = 2;
const NONE: px_node = PX_NO_NODE;

fn floats(device: &Device, length: usize, width: usize) -> Tensor {
    device.uniform(F64, &[ROWS, length, width], Packed, -1.0, 1.0)
}

fn built(device: &Device, build: impl FnOnce(&Model) -> px_node) -> Model {
    let model = Model::new(device, F64, 3);
    ok(model.set_outputs(&[build(&model)]));
    model.set_weights(&device.random_reals(model.summary().weight_count, -1.0, 1.0));
    model
}

fn linear(model: &Model, input: px_node, units: i64) -> px_node {
    produced(|out| model.try_dense(None, input, units, PX_UNARY_IDENTITY, 0, out))
}

fn add(model: &Model, a: px_node, b: px_node) -> px_node {
    produced(|out| px_model_add(model.0, a, b, out))
}

fn layer_norm(model: &Model, input: px_node) -> px_node {
    produced(|out| model.try_layer_norm(None, input, 0.01, 0, out))
}

fn moved(point: &[f64], direction: &[f64], step: f64) -> Vec<f64> {
    point.iter().zip(direction).map(|(at, along)| at + step * along).collect()
}

/// One random direction for each parameter and input keeps the passes few. They run on clones, which
/// all draw the same dropout masks.
fn check(device: &Device, original: &Model, inputs: Vec<Tensor>) {
    let (model, weights) = (original.clone_to(device), original.weights());
    let seed = device.random(F64, &model.output_for(device, &inputs).shape, Packed);
    let seed_values = seed.reals();
    let score = |weights: &[f64]| {
        let clone = original.clone_to(device);
        clone.set_weights(weights);
        dot(&clone.forward_sequences(device, &inputs, 0), &seed_values)
    };

    let input_gradients: Vec<_> =
        inputs.iter().map(|input| device.poisoned(F64, &input.shape, Padded)).collect();
    write_reals(&model.gradient_view(None), &vec![f64::NAN; weights.len()]);
    let output = model.forward_sequences(device, &inputs, 0);
    ok(model.backward(&[seed.raw], PX_OVERWRITE, &views(&input_gradients)));
    let (gradient, mut parts, mut end) = (model.gradient(), Vec::new(), 0);
    for name in model.names() {
        let name = CString::new(name).unwrap();
        let part = end..end + shape_of(&model.parameter(&name)).iter().product::<usize>();
        let mut direction = vec![0.0; weights.len()];
        direction[part.clone()].copy_from_slice(&device.random_reals(part.len(), -1.0, 1.0));
        expect_derivatives(&format!("{name:?}"), &[dot(&gradient, &direction)], &[0.0], |step| {
            score(&moved(&weights, &direction, step[0]))
        });
        end = part.end;
        parts.push((name, part));
    }
    for (input, found) in inputs.iter().zip(&input_gradients) {
        if !input.dtype.is_float() {
            assert_eq!(found.reals(), vec![0.0; input.count()]);
            continue;
        }
        let (values, direction) = (input.reals(), device.random_reals(input.count(), -1.0, 1.0));
        expect_derivatives("an input", &[dot(&found.reals(), &direction)], &[0.0], |step| {
            input.set_reals(&moved(&values, &direction, step[0]));
            score(&weights)
        });
        input.set_reals(&values);
    }

    // With these targets the squared error has the seed as its gradient.
    let targets = moved(&output, &seed_values, -(ROWS as f64));
    let data = Data::new(inputs, device.reals(F64, &seed.shape, Packed, &targets), PX_LOSS_MSE);
    let every = if skips_large() { parts.len() } else { 1 };
    for frozen in parts.iter().step_by(every).map(Some).chain([None]) {
        for (mode, kept) in [(PX_OVERWRITE, 0.0), (PX_ACCUMULATE, 1.0)] {
            let (model, mut expected) = (original.clone_to(device), gradient.clone());
            if let Some((name, part)) = frozen {
                ok(model.freeze(Some(name), 1));
                expected[part.clone()].fill(0.0);
            }
            write_reals(&model.gradient_view(None), &weights);
            ok(model.try_differentiate(&data, 0, mode, None));
            let what = format!("mode {mode}, frozen {frozen:?}");
            expect_close(&what, &model.gradient(), &moved(&expected, &weights, kept), 1e-12);
        }
    }
}

#[test]
fn embeddings_with_positions_and_tied_weights() {
    let device = Device::open();
    for (positions, heads) in [(None, 0), (Some(c"positions"), 1), (Some(c"positions"), 2)] {
        let model = built(&device, |model| {
            let x = model.embedding(positions, model.tokens(5), [4, 4]);
            (0..heads).fold(x, |x, _| model.tied_head(x))
        });
        check(&device, &model, vec![token_rows(&device, ROWS, &[3, 0, 3, 1, 3, 0])]);
    }
}

#[test]
fn norms_alone_and_fused_with_a_residual_sum() {
    let device = Device::open();
    let norms: [fn(&Model, px_node) -> px_node; 2] =
        [|model, x| model.rms_norm(x, 0.01), layer_norm];
    for norm in norms {
        let blocks = built(&device, |model| {
            let stream = (0..2).fold(model.input(&[3, 4]), |stream, _| {
                add(model, stream, linear(model, norm(model, stream), 4))
            });
            norm(model, stream)
        });
        let shared_sum = built(&device, |model| {
            let x = model.input(&[3, 4]);
            let sum = add(model, x, x);
            let both = add(model, norm(model, sum), norm(model, sum));
            add(model, norm(model, both), sum)
        });
        for model in [blocks, shared_sum] {
            check(&device, &model, vec![floats(&device, 3, 4)]);
        }
    }
}

fn rotations() -> [px_rope_options; 2] {
    let plain = defaults(px_rope_options_init);
    let other = px_rope_options { channels: 4, theta: 9.0, stretch: 2.0, ..plain };
    [plain, px_rope_options { pairing: PX_PAIRING_NEIGHBOURS, ..other }]
}

#[test]
fn rope_swiglu_and_logsumexp() {
    let device = Device::open();
    for options in rotations() {
        let model = built(&device, |model| {
            let x = model.input(&[3, 4]);
            let turned = produced(|out| model.try_rope(linear(model, x, 12), 2, options, out));
            let gated = produced(|out| px_model_swiglu(model.0, turned, linear(model, x, 12), out));
            let twice = produced(|out| px_model_swiglu(model.0, gated, gated, out));
            produced(|out| px_model_logsumexp(model.0, twice, out))
        });
        check(&device, &model, vec![floats(&device, 3, 4)]);
    }
}

/// The second row hides its first key, so that a causal query there sees none.
fn key_mask(device: &Device) -> Tensor {
    device.integers(Bool, &[ROWS, 4], Strided, &[1, 1, 0, 1, 0, 1, 1, 0])
}

#[test]
fn packed_attention() {
    let device = Device::open();
    for (causal, dropout) in [(1, 0.0), (0, 0.3)] {
        let model = built(&device, |model| {
            let qkv = linear(model, model.input(&[4, 3]), 16);
            let options = px_attention_options { dropout, ..attending(causal) };
            model.attention([qkv, NONE, NONE, model.tokens(4)], [4, 2], options)
        });
        check(&device, &model, vec![floats(&device, 4, 3), key_mask(&device)]);
    }
}

#[test]
fn a_key_mask_of_another_length_is_refused_when_it_is_given() {
    let device = Device::open();
    let model = built(&device, |model| {
        let x = model.input(&[3, 2]);
        model.attention([x, x, x, model.tokens(4)], [1, 1], attending(0))
    });
    let (x, mask, y) = (floats(&device, 3, 2), key_mask(&device), floats(&device, 3, 2));
    refused(model.try_predict(&[x.raw, mask.raw], &[y.raw]), PX_ERROR_SHAPE, &["key_mask"]);
}

#[test]
fn attention_to_one_node_and_across_two() {
    let device = Device::open();
    let to_itself = built(&device, |model| {
        let x = linear(model, model.input(&[3, 2]), 4);
        model.attention([x, x, x, NONE], [2, 2], attending(1))
    });
    check(&device, &to_itself, vec![floats(&device, 3, 2)]);
    let across = built(&device, |model| {
        let (x, memory, mask) = (model.input(&[3, 2]), model.input(&[4, 5]), model.tokens(4));
        let [q, k, v] = [(x, 6), (memory, 3), (memory, 3)].map(|(x, n)| linear(model, x, n));
        model.attention(
            [q, k, v, mask],
            [2, 1],
            px_attention_options { scale: 0.7, ..attending(0) },
        )
    });
    check(&device, &across, vec![floats(&device, 3, 2), floats(&device, 4, 5), key_mask(&device)]);
}

/// Differences would agree with a layer that passed the wrong options on in both directions.
#[test]
fn layers_give_what_their_ops_give() {
    let device = Device::open();
    let in_heads = |tensor: &Tensor, heads: usize| px_tensor {
        offset: tensor.raw.offset,
        ..view(tensor.raw.buffer, F64, &[ROWS, tensor.shape[1], heads, tensor.shape[2] / heads])
    };
    let expect_like = |what, model: Model, inputs: &[Tensor], out: &Tensor| {
        expect_close(what, &model.predict_sequences(&device, inputs), &out.reals(), 1e-14);
    };
    let (handle, out) = (device.handle, floats(&device, 3, 12));
    let heads_out = in_heads(&out, 2);

    let [q, k, v] = [(3, 12), (4, 6), (4, 6)].map(|(length, width)| floats(&device, length, width));
    let [qs, ks, vs] = [in_heads(&q, 2), in_heads(&k, 1), in_heads(&v, 1)];
    let inputs = [q, k, v, key_mask(&device)];
    for options in [attending(1), px_attention_options { scale: 0.7, ..attending(0) }] {
        let [q, k, v, mask, y] = [&qs, &ks, &vs, &inputs[3].raw, &heads_out].map(Some);
        // SAFETY: a struct.
        ok(unsafe { px_attention(handle, q, k, v, mask, &options, y, None, None) });
        let model = built(&device, |model| {
            let [q, k, v] = [[3, 12], [4, 6], [4, 6]].map(|shape| model.input(&shape));
            let dropping = px_attention_options { dropout: 0.5, ..options };
            model.attention([q, k, v, model.tokens(4)], [2, 1], dropping)
        });
        expect_like("attention", model, &inputs, &out);
    }
    for options in rotations() {
        // SAFETY: a struct.
        ok(unsafe { px_rope(handle, Some(&qs), None, &options, 0, Some(&heads_out)) });
        let model = built(&device, |model| {
            produced(|out| model.try_rope(model.input(&[3, 12]), 2, options, out))
        });
        expect_like("rope", model, &inputs[..1], &out);
    }

    let (x, sums) = (inputs[0].reals(), |row: &[f64]| row.iter().map(|x| x.exp()).sum::<f64>());
    let model = built(&device, |model| {
        produced(|out| px_model_logsumexp(model.0, model.input(&[3, 12]), out))
    });
    let expected: Vec<_> = x.chunks(12).map(|row| sums(row).ln()).collect();
    expect_close("logsumexp", &model.predict_sequences(&device, &inputs[..1]), &expected, 1e-14);
}

#[test]
fn a_refused_layer_leaves_the_model_as_it_was() {
    let device = Device::open();
    let model = Model::new(&device, F32, 0);
    let tokens = model.tokens(4);
    let deep = produced(|out| px_model_unsqueeze(model.0, tokens, 1, out));
    let (x, y) = (model.input(&[5, 6]), model.input(&[5, 4]));
    let attend = |inputs, heads| model.try_attention(inputs, heads, attending(0), None);
    let rope = |heads| model.try_rope(x, heads, defaults(px_rope_options_init), None);
    refused(px_model_tokens(model.0, 0, None), PX_ERROR_ARGUMENT, &["max_length is 0"]);
    refused(
        model.try_embedding(None, x, [3, 2], None),
        PX_ERROR_DTYPE,
        &["expected an integer dtype"],
    );
    refused(model.try_embedding(None, tokens, [-1, 2], None), PX_ERROR_ARGUMENT, &["vocabulary"]);
    let same_name = model.try_embedding(Some(c"table"), tokens, [3, 2], None);
    refused(same_name, PX_ERROR_ARGUMENT, &["table.weight"]);
    refused(model.try_tied(x, c"table.weight", None), PX_ERROR_NOT_FOUND, &["table.weight"]);
    refused(
        px_model_logsumexp(model.0, tokens, None),
        PX_ERROR_DTYPE,
        &["expected a floating-point dtype"],
    );
    refused(px_model_swiglu(model.0, x, y, None), PX_ERROR_SHAPE, &["[batch, 5, 4]"]);
    refused(rope(4), PX_ERROR_SHAPE, &["4 heads"]);
    refused(rope(2), PX_ERROR_SHAPE, &["3 channels"]);
    refused(attend([y, NONE, NONE, NONE], [1, 1]), PX_ERROR_SHAPE, &["qkv"]);
    refused(attend([x, y, y, NONE], [1, 1]), PX_ERROR_SHAPE, &["k has shape"]);
    refused(attend([x, x, NONE, NONE], [1, 1]), PX_ERROR_ARGUMENT, &["does not exist"]);
    refused(attend([x, x, x, deep], [1, 1]), PX_ERROR_SHAPE, &["key_mask"]);
    refused(attend([x, x, x, y], [1, 1]), PX_ERROR_DTYPE, &["expected an integer dtype"]);
    assert_eq!(model.embedding(None, tokens, [3, 2]), y + 2);
    refused(model.try_tied(x, c"table.weight", None), PX_ERROR_SHAPE, &["[3, 2]"]);
    assert_eq!(model.names(), ["table.weight"]);
}

#[test]
fn tokens_out_of_range_or_past_the_context_reach_no_weight() {
    let device = Device::open();
    let (model, optimizer) =
        (Model::tiny(&device, "gpt2-options"), Optimizer::new(&device, PX_OPTIMIZER_ADAMW));
    let (weights, step) = (model.weights(), |data| model.try_step(&optimizer, &data, None));
    for id in [23, -1] {
        let (data, word) = (next_tokens(&device, 1, &[1, id, 2]), id.to_string());
        let logits = model.output_for(&device, &data.inputs);
        let status = model.try_predict(data.views(), &[logits.raw]);
        device.expect_data_fault(status, &["token id", &word, "out of range"]);
        for ids in [[id, 1, 2], [1, 2, id]] {
            device.expect_data_fault(step(next_tokens(&device, 1, &ids)), &[&word, "out of range"]);
        }
    }
    refused(step(next_tokens(&device, 1, &[1; 18])), PX_ERROR_SHAPE, &["17", "context of 16"]);
    let reals = vec![device.reals(F32, &[1, 1], Packed, &[1.0])];
    let data = Data::new(reals, token_rows(&device, 1, &[1]), PX_LOSS_CROSS_ENTROPY);
    refused(step(data), PX_ERROR_DTYPE, &["f32", "tokens"]);
    assert_eq!((model.weights(), optimizer.progress().steps), (weights.clone(), 0));
    ok(step(next_tokens(&device, 1, &[1; 17])));
    assert_ne!(model.weights(), weights);
}

#[test]
fn the_classifier_holds_no_second_copy_of_the_logits() {
    // Small logits would be lost among the workspaces.
    if skips_large() {
        return;
    }
    let (length, vocabulary) = (512, 8192);
    for (precision, size) in [(PX_PRECISION_FULL, 4), (PX_PRECISION_BF16, 2)] {
        let device = Device::at(PX_SIMD_AUTO, 1);
        let model = Model::new(&device, F32, 0).with_precision(precision);
        model.tied_head(model.embedding(None, model.tokens(length as i64), [vocabulary as i64, 2]));
        let [short, long] = [8, length]
            .map(|length| next_tokens(&device, 1, &random_ids(&device, length + 1, vocabulary)));
        // The gradient and the back end's own memory come first.
        model.differentiate(&short);
        let before = device.memory_stats().peak_bytes;
        model.differentiate(&long);
        let copies = (device.memory_stats().peak_bytes - before) as f64
            / (size * length as u64 * vocabulary) as f64;
        assert!((0.8..1.5).contains(&copies), "{copies} copies at precision {precision}");
    }
}
