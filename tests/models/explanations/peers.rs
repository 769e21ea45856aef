//! Against what Zennit, zennit-crp, Captum and LXT gave for tiny models.

use std::ffi::CString;

use crate::prelude::*;

const TOLERANCE: f64 = 1e-4;
const RULES: [&str; 6] = ["epsilon", "gamma", "alpha_beta", "z_plus", "z_box", "flat"];

fn stored(device: &Device, name: &str) -> Vec<f64> {
    let (path, name) = (tiny("explanations.safetensors"), CString::new(name).unwrap());
    let tensor = produced(|out| load_tensor(device, &path, Some(&name), out));
    let values = read_reals(&tensor);
    ok(px_buffer_free(tensor.buffer));
    values
}

fn batch_norm(model: &Model, name: &CStr, x: px_node) -> px_node {
    // SAFETY: a string.
    produced(|out| unsafe { px_model_batch_norm(model.0, name.as_ptr(), x, 1e-5, 0.1, out) })
}

fn dense(model: &Model) -> &'static [usize] {
    let x = batch_norm(model, c"bn", model.dense(c"fc1", model.input(&[6]), 8, PX_UNARY_IDENTITY));
    let x = produced(|out| px_model_activation(model.0, x, PX_UNARY_RELU, out));
    model.dense(c"fc3", model.dense(c"fc2", x, 7, PX_UNARY_TANH), 3, PX_UNARY_IDENTITY);
    &[2, 6]
}

fn convolutional(model: &Model) -> &'static [usize] {
    let (m, plain) = (model.0, defaults(px_window_options_init));
    let conv = |name: &CStr, x, outputs, groups, op, flags| {
        let window = px_window_options { kernel: [3; 2], padding: [1; 2], ..plain };
        // SAFETY: a string and a struct.
        produced(|out| unsafe {
            px_model_conv2d(m, name.as_ptr(), x, outputs, &window, groups, op, flags, out)
        })
    };
    // SAFETY: a struct or NULL.
    let pool = |x, op, window| produced(|out| unsafe { px_model_pool2d(m, x, op, window, 0, out) });
    let activate = |x, op| produced(|out| px_model_activation(m, x, op, out));

    let x = batch_norm(
        model,
        c"bn1",
        conv(c"conv1", model.input(&[2, 6, 6]), 4, 1, PX_UNARY_IDENTITY, 0),
    );
    let x = pool(
        activate(x, PX_UNARY_RELU),
        PX_POOL_MAX,
        &px_window_options { kernel: [2; 2], ..plain },
    );
    let branch =
        batch_norm(model, c"bn2", conv(c"conv2", x, 4, 1, PX_UNARY_IDENTITY, PX_LAYER_NO_BIAS));
    let x = activate(produced(|out| px_model_add(m, branch, x, out)), PX_UNARY_TANH);
    let x = pool(conv(c"conv3", x, 6, 2, PX_UNARY_RELU, 0), PX_POOL_GLOBAL_AVERAGE, null());
    model.dense(c"fc", produced(|out| px_model_flatten(m, x, out)), 3, PX_UNARY_IDENTITY);
    &[2, 2, 6, 6]
}

pub fn network(device: &Device, name: &str, dtype: Dtype) -> (Model, [Tensor; 1]) {
    let model = Model::new(device, dtype, 0);
    let shape = if name == "dense" { dense(&model) } else { convolutional(&model) };
    for parameter in model.names() {
        let values = stored(device, &format!("{name}/{parameter}"));
        write_reals(&model.parameter(&CString::new(parameter).unwrap()), &values);
    }
    (model, [device.reals(F32, shape, Packed, &stored(device, &format!("{name}/x")))])
}

#[test]
fn composites_and_rules_match_zennit() {
    let device = Device::open();
    for name in ["dense", "cnn"] {
        let (model, x) = network(&device, name, F32);
        let check = |entry: String, options| {
            let (entry, found) = (format!("{name}/{entry}"), model.explain(&device, &x, options));
            expect_same_map(&entry, &found.relevance, &stored(&device, &entry), TOLERANCE);
        };
        COMPOSITES.into_iter().for_each(|(entry, method)| check(entry.into(), by_method(method)));
        if name == "dense" {
            check("epsilon".into(), by_method(PX_EXPLAIN_AUTO));
        }
        for (rule, entry) in (0..).zip(RULES) {
            for (ignore_bias, kind) in [(0, "rule"), (1, "unbiased")] {
                let rule = px_lrp_options { ignore_bias, ..by_rule(rule) };
                with_rule(by_method(PX_EXPLAIN_EPSILON), None, rule, |options| {
                    check(format!("{kind}.{entry}"), options)
                });
            }
        }
        check(
            "unbiased.epsilon".into(),
            px_explain_options { ignore_bias: 1, ..by_method(PX_EXPLAIN_EPSILON) },
        );
    }
}

#[test]
fn attention_rules_match_lxt() {
    let device = Device::open();
    for name in ARCHITECTURES {
        let (model, tokens) =
            (Model::tiny(&device, name), [token_rows(&device, 2, &Expected::of(name).ids[..12])]);
        for (entry, method) in [
            ("attnlrp", PX_EXPLAIN_ATTN_LRP),
            ("cp-lrp", PX_EXPLAIN_CP_LRP),
            ("attnlrp", PX_EXPLAIN_AUTO),
        ] {
            let (entry, found) =
                (format!("{name}/{entry}"), model.explain(&device, &tokens, by_method(method)));
            expect_same_map(&entry, &found.relevance, &stored(&device, &entry), TOLERANCE);
        }
    }
}

fn node(model: &Model, name: &CStr) -> px_node {
    // SAFETY: a string.
    produced(|out| unsafe { px_model_find_node(model.0, name.as_ptr(), out) })
}

#[test]
fn the_other_methods_match_captum_and_conditions_match_zennit_crp() {
    let device = Device::open();
    let (model, x) = network(&device, "cnn", F32);
    let nodes = [c"conv3", c"bn2", c"conv3", c"conv3", c"bn2"].map(|name| node(&model, name));
    // The first name stands for the convolution's activation, which passes relevance unchanged.
    let channels = [1, 0, 2, 4, 3];
    let conditioned = px_explain_options {
        condition_nodes: nodes.as_ptr(),
        condition_channels: channels.as_ptr(),
        condition_count: nodes.len(),
        ..by_method(PX_EXPLAIN_EPSILON_PLUS)
    };
    for (entry, options) in [
        ("grad_cam", by_method(PX_EXPLAIN_GRAD_CAM)),
        (
            "occlusion",
            px_explain_options { patch: 3, stride: 2, ..by_method(PX_EXPLAIN_OCCLUSION) },
        ),
        (
            "integrated_gradients",
            px_explain_options { steps: 5, ..by_method(PX_EXPLAIN_INTEGRATED_GRADIENTS) },
        ),
        ("conditions", conditioned),
    ] {
        let (entry, found) = (format!("cnn/{entry}"), model.explain(&device, &x, options));
        expect_same_map(&entry, &found.relevance, &stored(&device, &entry), TOLERANCE);
    }
}

#[test]
fn the_defaults_for_encoders_match_lxt() {
    let device = Device::open();
    let [ids, mask] = ["bert/ids", "bert/mask"].map(|name| stored(&device, name));
    let text =
        [&ids[..], &mask, &[0.0; 18]].map(|values| device.reals(I32, &[2, 9], Packed, values));
    let images = [device.reals(F32, &[2, 3, 12, 12], Packed, &stored(&device, "vit/x"))];
    for (name, inputs, entry, method) in [
        ("encoders/bert", &text[..], "bert/attnlrp", PX_EXPLAIN_ATTN_LRP),
        ("encoders/vit", &images[..], "vit/cp-lrp-gamma", PX_EXPLAIN_CP_LRP_GAMMA),
    ] {
        let found = Model::tiny(&device, name).explain(&device, inputs, by_method(PX_EXPLAIN_AUTO));
        let expected = stored(&device, entry);
        expect_same_map(entry, &found.relevance[..expected.len()], &expected, TOLERANCE);
        assert_eq!(found.samples[0].method, method);
    }
}
