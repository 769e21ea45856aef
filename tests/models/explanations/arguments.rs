use super::peers::network;
use crate::prelude::*;

#[test]
fn faults_name_their_layer_and_write_nothing() {
    let device = Device::open();
    let (model, x) = network(&device, "cnn", F32);
    let relevance = [device.random(F32, &x[0].shape, Packed)];
    let (before, plain) = (relevance[0].bits(), by_method(PX_EXPLAIN_EPSILON_GAMMA_BOX));
    let expect = |options, status, words: &[&str]| {
        refused(model.try_explain(&x, &options, &relevance, &mut []), status, words)
    };
    let (classes, floats) =
        (device.integers(I64, &[2], Packed, &[0, 7]), device.random(F32, &[5], Packed));
    let (parameter, absent, bad) = (1, 999, PX_ERROR_ARGUMENT);

    expect(px_explain_options { target: 3, ..plain }, bad, &["\"fc\"", "target is 3", "3 classes"]);
    expect(px_explain_options { contrast: -3, ..plain }, bad, &["\"fc\"", "contrast is -3"]);
    expect(px_explain_options { targets: &classes.raw, ..plain }, bad, &["target is 7"]);
    expect(px_explain_options { targets: &floats.raw, ..plain }, PX_ERROR_DTYPE, &["targets"]);
    expect(px_explain_options { position: 0, ..plain }, bad, &["\"fc\"", "not a sequence"]);
    expect(
        px_explain_options { output_seed: &floats.raw, ..plain },
        PX_ERROR_SHAPE,
        &["output_seed", "[2, 3]"],
    );
    expect(
        px_explain_options { output_seed: &floats.raw, target: 0, ..plain },
        bad,
        &["combined with a target"],
    );
    expect(
        px_explain_options { output: 3, ..plain },
        PX_ERROR_SHAPE,
        &["\"conv1\"", "set pixel or output_seed"],
    );
    expect(px_explain_options { nodes: &absent, ..plain }, bad, &["node 999"]);
    expect(
        px_explain_options { nodes: &parameter, ..plain },
        bad,
        &["node 1 is a parameter or has no batch axis"],
    );
    expect(px_explain_options { method: 16, ..plain }, bad, &["method is 16"]);
    expect(px_explain_options { stabilizer: -1.0, ..plain }, bad, &["stabilizer"]);
    expect(px_explain_options { gamma: -1.0, ..plain }, bad, &["\"conv2\"", "gamma is -1"]);
    expect(px_explain_options { high: f64::NAN, ..plain }, bad, &["\"conv1\"", "high is NaN"]);
    expect(
        px_explain_options { lows: &floats.raw, ..plain },
        PX_ERROR_SHAPE,
        &["\"conv1\"", "[5]"],
    );
    expect(px_explain_options { rule_count: 1, ..plain }, bad, &["layers is NULL"]);
    let integrating = by_method(PX_EXPLAIN_INTEGRATED_GRADIENTS);
    expect(px_explain_options { steps: 0, ..integrating }, bad, &["steps is 0"]);
    expect(
        px_explain_options { baselines: &floats.raw, ..integrating },
        PX_ERROR_SHAPE,
        &["baseline"],
    );
    for (method, layer, rule, status, words) in [
        (PX_EXPLAIN_EPSILON, c"bn1", PX_LRP_RULE_GAMMA, bad, ["gamma does not apply", "\"bn1\""]),
        (
            PX_EXPLAIN_EPSILON,
            c"conv",
            PX_LRP_RULE_GAMMA,
            PX_ERROR_NOT_FOUND,
            ["no layer", "\"conv\""],
        ),
        (
            PX_EXPLAIN_ATTN_LRP,
            c"conv1",
            PX_LRP_RULE_FLAT,
            bad,
            ["flat cannot be used", "\"conv1\""],
        ),
        (
            PX_EXPLAIN_GRADIENT,
            c"fc",
            PX_LRP_RULE_EPSILON,
            bad,
            ["epsilon cannot be used", "\"fc\""],
        ),
    ] {
        with_rule(by_method(method), Some(layer), by_rule(rule), |options| {
            expect(options, status, &words)
        });
    }
    refused(
        model.try_explain(&x, &plain, &relevance, &mut [results(); 3]),
        bad,
        &["explanation_count is 3"],
    );
    refused(model.try_explain(&x, &plain, &[], &mut []), bad, &["relevance has 0 entries"]);
    refused(model.try_explain(&x, &plain, &[floats], &mut []), PX_ERROR_SHAPE, &["relevance"]);
    assert_eq!(relevance[0].bits(), before);

    // The model still works, and tensors of bounds do what numbers do.
    let lows = device.reals(Bf16, &[2, 1, 1], Packed, &[plain.low; 2]);
    let found =
        model.explain(&device, &x, px_explain_options { low: 0.0, lows: &lows.raw, ..plain });
    assert_eq!(found.relevance, model.explain(&device, &x, plain).relevance);
}

#[test]
fn a_named_rule_changes_only_its_layer() {
    let device = Device::open();
    let (model, x) = network(&device, "cnn", F32);
    let flat = with_rule(
        by_method(PX_EXPLAIN_EPSILON_PLUS),
        Some(c"conv1"),
        by_rule(PX_LRP_RULE_FLAT),
        |options| model.explain(&device, &x, options),
    );
    assert_eq!(
        flat.relevance,
        model.explain(&device, &x, by_method(PX_EXPLAIN_EPSILON_PLUS_FLAT)).relevance
    );
}

#[test]
fn tokens_have_no_gradient_and_a_limited_number_of_positions() {
    let device = Device::open();
    let (model, tokens) = (Model::tiny(&device, "gpt2"), [token_rows(&device, 1, &[1, 2, 3])]);
    let explain = |options| {
        model.try_explain(&tokens, &options, &[device.poisoned(F32, &[1, 3], Packed)], &mut [])
    };
    refused(
        explain(by_method(PX_EXPLAIN_GRADIENT)),
        PX_ERROR_ARGUMENT,
        &["tokens have no gradient"],
    );
    for position in [3, -4, i64::MIN] {
        refused(
            explain(px_explain_options { position, ..by_method(0) }),
            PX_ERROR_ARGUMENT,
            &["position", "length of 3"],
        );
    }
}

#[test]
fn an_empty_batch_has_no_relevance() {
    let device = Device::open();
    let (model, _) = network(&device, "cnn", F32);
    for method in [PX_EXPLAIN_EPSILON_PLUS_FLAT, PX_EXPLAIN_INTEGRATED_GRADIENTS] {
        let found =
            model.explain(&device, &[device.random(F32, &[0, 2, 6, 6], Packed)], by_method(method));
        assert!(found.relevance.is_empty());
    }
}
