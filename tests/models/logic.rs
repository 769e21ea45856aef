//! Fuzzy logic as layers.

use crate::prelude::*;
use crate::reference::logic::*;

const NORMS: [px_t_norm; 3] = [PX_T_NORM_PRODUCT, PX_T_NORM_LUKASIEWICZ, PX_T_NORM_GODEL];
const ROWS: usize = 6;
const P: f64 = 3.0;

/// `some ((a and not b) or a)`, on two inputs of three truth values.
fn rule(device: &Device, norm: px_t_norm) -> Model {
    let model = Model::new(device, F32, 0);
    let connect = |op, a, b| produced(|out| px_model_logic(model.0, a, b, op, norm, out));
    let (a, b) = (model.input(&[3]), model.input(&[3]));
    let both = connect(PX_LOGIC_AND, a, connect(PX_LOGIC_NOT, b, PX_NO_NODE));
    ok(px_model_power_mean(model.0, connect(PX_LOGIC_OR, both, a), -1, P, None));
    model
}

/// Each row's truth, and the gradient and the relevance of all of `a` and then of `b`.
fn by_the_reference(norm: px_t_norm, [a, b]: &[Vec<f64>; 2]) -> [Vec<f64>; 3] {
    let (and, or, count) = ((PX_LOGIC_AND, norm), (PX_LOGIC_OR, norm), a.len());
    let both: Vec<_> = (0..count).map(|at| truth(and, a[at], 1.0 - b[at]).value).collect();
    let either: Vec<_> = (0..count).map(|at| truth(or, both[at], a[at]).value).collect();
    let means: Vec<_> = either.chunks(3).map(|row| power_mean(row, P)).collect();
    let (mut gradient, mut relevance) = (vec![0.0; 2 * count], vec![0.0; 2 * count]);
    for at in 0..count {
        let (mean, [slope, share]) = &means[at / 3];
        let (outer, inner) = (slopes(or, both[at], a[at]), slopes(and, a[at], 1.0 - b[at]));
        gradient[at] = (slope[at % 3] * (outer[1] + outer[0] * inner[0])).value;
        gradient[count + at] = -(slope[at % 3] * outer[0] * inner[1]).value;
        let (outer, inner) =
            (fractions(or, both[at], a[at], 1e-6), fractions(and, a[at], 1.0 - b[at], 1e-6));
        relevance[at] = (*mean * share[at % 3] * (outer[1] + outer[0] * inner[0])).value;
        relevance[count + at] = (*mean * share[at % 3] * outer[0] * inner[1]).value;
    }
    [means.iter().map(|(mean, _)| mean.value).collect(), gradient, relevance]
}

#[test]
fn a_formula_has_the_truth_gradient_and_relevance_of_its_parts() {
    let (device, folder) = (Device::open(), tempfile::tempdir().unwrap());
    let path = folder.path().join("rule.safetensors");
    for norm in NORMS {
        ok(rule(&device, norm).save(None, &path));
        let (model, _) = Model::load(&device, &path);
        let inputs = [(); 2].map(|()| device.uniform(F32, &[ROWS, 3], Packed, 0.1, 0.9));
        let [truths, gradient, relevance] =
            by_the_reference(norm, &inputs.each_ref().map(Tensor::reals));
        expect_close("the truths", &model.forward(&device, &inputs, 0), &truths, 1e-6);

        let (ones, found) = (
            device.uniform(F32, &[ROWS, 1], Packed, 1.0, 1.0),
            [(); 2].map(|()| device.poisoned(F32, &[ROWS, 3], Packed)),
        );
        ok(model.backward(&[ones.raw], PX_OVERWRITE, &views(&found)));
        expect_close("the gradient", &joined(&found), &gradient, 1e-6);

        for method in [PX_EXPLAIN_AUTO, PX_EXPLAIN_ATTN_LRP] {
            let explained = model.explain(&device, &inputs, by_method(method));
            expect_close("the relevance", &explained.relevance, &relevance, 1e-4);
            assert!(explained.samples.iter().all(|sample| (sample.conserved - 1.0).abs() < 1e-3));
        }
        let model = model.with_precision(PX_PRECISION_BF16);
        expect_close("the truths in bf16", &model.predict(&device, &inputs), &truths, 2e-2);
    }
}

#[test]
fn a_frozen_predicate_gets_no_gradient_and_the_other_all_of_its_own() {
    let device = Device::open();
    let model = Model::new(&device, F32, 0);
    let x = model.input(&[2]);
    let [a, b] = [c"a", c"b"].map(|name| model.dense(name, x, 1, PX_UNARY_SIGMOID));
    ok(px_model_logic(model.0, a, b, PX_LOGIC_OR, PX_T_NORM_PRODUCT, None));
    let data = Data::new(
        vec![device.random(F32, &[ROWS, 2], Packed)],
        device.random(F32, &[ROWS], Packed),
        PX_LOSS_MSE,
    );
    model.differentiate(&data);
    let whole = model.gradient();
    ok(model.freeze(Some(c"a"), 1));
    model.differentiate(&data);
    assert!(!whole.contains(&0.0));
    assert_eq!(model.gradient(), [&[0.0; 3], &whole[3..]].concat());
}

#[test]
fn builders_refuse_what_does_not_fit() {
    let device = Device::open();
    let (model, wide) = (Model::new(&device, F32, 0), Model::new(&device, F64, 0));
    let (a, b) = (model.input(&[3]), model.input(&[2]));
    refused(px_model_logic(model.0, a, b, PX_LOGIC_AND, 0, None), PX_ERROR_SHAPE, &["b has shape"]);
    refused(
        px_model_logic(model.0, a, PX_NO_NODE, PX_LOGIC_AND, 0, None),
        PX_ERROR_ARGUMENT,
        &["node"],
    );
    refused(px_model_logic(model.0, a, a, PX_LOGIC_NOT, 0, None), PX_ERROR_ARGUMENT, &["negation"]);
    refused(px_model_power_mean(model.0, a, 0, P, None), PX_ERROR_SHAPE, &["axis is 0"]);
    refused(px_model_power_mean(model.0, a, 1, 0.0, None), PX_ERROR_ARGUMENT, &["p is 0"]);
    refused(px_model_power_mean(wide.0, wide.input(&[3]), 1, P, None), PX_ERROR_DTYPE, &["f64"]);
}
