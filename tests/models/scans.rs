//! Mamba and RWKV as layers. The tests of all folders also hold them against transformers.

use std::ffi::CString;

use serde_json::json;

use crate::feeding::State;
use crate::prelude::*;
use crate::reference::exact;
use crate::reference::scan::{self, Sizes, Values};

const CHANNELS: usize = 5;

fn try_mamba(model: &Model, x: px_node, options: px_mamba_options, out: Out<px_node>) -> px_status {
    // SAFETY: a string and a struct.
    unsafe { px_model_mamba_block(model.0, c"m".as_ptr(), x, &options, out) }
}

fn try_rwkv(model: &Model, x: px_node, options: px_rwkv_options, out: Out<px_node>) -> px_status {
    // SAFETY: a string and a struct.
    unsafe { px_model_rwkv_block(model.0, c"r".as_ptr(), x, &options, out) }
}

fn try_conv(model: &Model, x: px_node, kernel: i64, flags: u64, out: Out<px_node>) -> px_status {
    // SAFETY: the name may be NULL.
    unsafe { px_model_causal_conv1d(model.0, null(), x, kernel, flags, out) }
}

fn sequences(model: &Model) -> px_node {
    produced(|out| px_model_sequences(model.0, CHANNELS as i64, out))
}

/// One of each layer, on float sequences.
fn stack(device: &Device) -> Model {
    let model = Model::new(device, F32, 3);
    let x = produced(|out| try_conv(&model, sequences(&model), 3, 0, out));
    let options = px_mamba_options {
        states: 3,
        min_step: 0.1,
        max_step: 1.0,
        ..defaults(px_mamba_options_init)
    };
    let x = produced(|out| try_mamba(&model, x, options, out));
    produced(|out| try_rwkv(&model, x, defaults(px_rwkv_options_init), out));
    model
}

fn parameter(model: &Model, name: &str) -> Vec<f64> {
    read_reals(&model.parameter(&CString::new(name).unwrap()))
}

#[test]
fn a_batch_in_pieces_gives_what_the_whole_does() {
    let device = Device::open();
    let (model, state, length) = (stack(&device), State::new(&device, 0), 21);
    let whole = device.random(F32, &[2, length, CHANNELS], Packed);
    let (values, expected) = (whole.reals(), model.predict_sequences(&device, &[whole]));
    for ends in [&[0, 1, 1, 3, 21][..], &[0, 21]] {
        for steps in ends.windows(2) {
            let cut = |all: &[f64]| -> Vec<f64> {
                all.chunks(length * CHANNELS)
                    .flat_map(|sample| &sample[steps[0] * CHANNELS..steps[1] * CHANNELS])
                    .copied()
                    .collect()
            };
            let piece =
                device.reals(F32, &[2, steps[1] - steps[0], CHANNELS], Packed, &cut(&values));
            expect_close("a piece", &state.feed(&device, &model, piece), &cut(&expected), 1e-5);
        }
        ok(px_state_reset(state.0));
    }
}

/// In f32, along a random direction for each parameter and for the input.
#[test]
fn gradients_match_finite_differences() {
    const STEP: f64 = 8e-3;
    let device = Device::open();
    let (model, shape) = (stack(&device), [1, 6, CHANNELS]);
    let (x, [dy, dx]) = (
        [device.random(F32, &shape, Packed)],
        [(); 2].map(|()| device.random(F32, &shape, Packed)),
    );
    model.forward_sequences(&device, &x, 0);
    ok(model.backward(&[dy.raw], PX_OVERWRITE, &[dx.raw]));
    let mut cases = vec![("x".to_owned(), x[0].raw, dx.reals())];
    for name in model.names() {
        let own = CString::new(&*name).unwrap();
        cases.push((name, model.parameter(&own), read_reals(&model.gradient_view(Some(&own)))));
    }
    for (name, view, gradient) in cases {
        let (centre, direction) =
            (read_reals(&view), device.random_reals(gradient.len(), -1.0, 1.0));
        let [above, below, far_above, far_below, _] = [1.0, -1.0, 2.0, -2.0, 0.0].map(|steps| {
            let step = steps * STEP;
            let moved: Vec<_> =
                centre.iter().zip(&direction).map(|(value, along)| value + step * along).collect();
            write_reals(&view, &moved);
            dot(&model.predict_sequences(&device, &x), &dy.reals())
        });
        // Rounding costs about 1e-6 / STEP. A formula of the fourth order allows so long a step.
        let expected = (8.0 * (above - below) - (far_above - far_below)) / (12.0 * STEP);
        let bound = 5e-4_f64.max(2e-3 * expected.abs());
        expect_within(&name, &[dot(&gradient, &direction)], &[expected], bound);
    }
}

/// `rows` times the weight, or times its transpose.
fn multiply(
    rows: &[f64],
    weight: &[f64],
    [outputs, inputs]: [usize; 2],
    transposed: bool,
) -> Vec<f64> {
    let times = |row: &[f64]| -> Vec<f64> {
        match transposed {
            true => weight.chunks(inputs).map(|own| dot(own, row)).collect(),
            false => (0..inputs)
                .map(|input| {
                    (0..outputs).map(|output| row[output] * weight[output * inputs + input]).sum()
                })
                .collect(),
        }
    };
    rows.chunks(if transposed { inputs } else { outputs }).flat_map(times).collect()
}

fn zip_with(a: &[f64], b: &[f64], combine: fn(f64, f64) -> f64) -> Vec<f64> {
    a.iter().zip(b.iter().cycle()).map(|(&a, &b)| combine(a, b)).collect()
}

fn estimates(values: &[f64]) -> Values {
    values.iter().copied().map(exact).collect()
}

fn reals(values: &Values) -> Vec<f64> {
    values.iter().map(|each| each.value).collect()
}

/// MambaLRP on a block of 5 channels, 10 inner ones and 3 states, in f64.
fn mamba_relevance(model: &Model, x: &[f64], seed: &[f64]) -> Vec<f64> {
    let own = |part: &str| parameter(model, &format!("m.mixer.{part}"));
    let (times, sigmoid_of) = (|a, b| a * b, |a: f64, b: f64| a / (1.0 + (-b).exp()));
    let columns = |rows: &[f64], width: usize, range: std::ops::Range<usize>| -> Vec<f64> {
        rows.chunks(width).flat_map(|row| &row[range.clone()]).copied().collect()
    };
    let sizes = Sizes { batch: 1, length: x.len() / 5, channels: 10, inner: 3 };
    let scales: Vec<_> =
        x.chunks(5).flat_map(|row| [(dot(row, row) / 5.0 + 1e-5).sqrt().recip(); 5]).collect();
    let scales = zip_with(&scales, &parameter(model, "m.norm.weight"), times);
    let both = multiply(&zip_with(x, &scales, times), &own("in_proj.weight"), [20, 5], true);
    let (inner, gate) = (columns(&both, 20, 0..10), columns(&both, 20, 10..20));
    let conv_inputs =
        [inner, own("conv1d.weight"), own("conv1d.bias"), vec![]].map(|each| estimates(&each));
    let conv = |dy: &[f64]| {
        scan::causal_conv(Sizes { inner: 4, ..sizes }, &conv_inputs, &estimates(dy), &[])
    };
    let filtered = reals(&conv(&[]).y);
    let activated = zip_with(&filtered, &filtered, sigmoid_of);
    let selected = multiply(&activated, &own("x_proj.weight"), [7, 10], true);
    let z = multiply(&columns(&selected, 7, 0..1), &own("dt_proj.weight"), [10, 1], true);
    let (z, a) = (
        zip_with(&z, &own("dt_proj.bias"), |a, b| a + b),
        own("A_log").iter().map(|log| -log.exp()).collect(),
    );
    let scan_inputs = [
        activated,
        z,
        a,
        columns(&selected, 7, 1..4),
        columns(&selected, 7, 4..7),
        own("D"),
        vec![],
    ]
    .map(|each| estimates(&each));
    let scan = |dy: &[f64]| scan::mamba(sizes, &scan_inputs, &estimates(dy), &[]);

    let half = zip_with(&multiply(seed, &own("out_proj.weight"), [5, 10], false), &gate, |a, b| {
        a / (2.0 + 2.0 * (-b).exp())
    });
    let dgate = zip_with(&half, &reals(&scan(&[]).y), times);
    let dactivated = reals(&scan(&zip_with(&half, &gate, times)).gradients[0]);
    let dinner = reals(&conv(&zip_with(&dactivated, &filtered, sigmoid_of)).gradients[0]);
    let dboth: Vec<_> =
        dinner.chunks(10).zip(dgate.chunks(10)).flat_map(|(a, b)| [a, b].concat()).collect();
    let dx = zip_with(&multiply(&dboth, &own("in_proj.weight"), [20, 5], false), &scales, times);
    zip_with(&zip_with(&dx, seed, |a, b| a + b), x, times)
}

#[test]
fn a_mamba_block_is_explained_by_mambalrp() {
    let device = Device::open();
    let model = Model::new(&device, F32, 0);
    let options = px_mamba_options { states: 3, ..defaults(px_mamba_options_init) };
    produced(|out| try_mamba(&model, sequences(&model), options, out));
    model.set_weights(&device.random_reals(model.weights().len(), -1.0, 1.0));
    let [x, seed] = [(); 2].map(|()| device.random(F32, &[1, 7, CHANNELS], Packed));
    let (expected, x) = (mamba_relevance(&model, &x.reals(), &seed.reals()), [x]);
    for method in [PX_EXPLAIN_AUTO, PX_EXPLAIN_EPSILON] {
        let options = px_explain_options {
            output_seed: &seed.raw,
            eps: 0.0,
            stabilizer: 0.0,
            ..by_method(method)
        };
        expect_same_map(
            "relevance",
            &model.explain(&device, &x, options).relevance,
            &expected,
            1e-4,
        );
    }
}

/// Relevance that went to a key, a step or a gate of a scan as well would be counted twice.
#[test]
fn relevance_is_conserved_without_biases() {
    let device = Device::open();
    for name in SCANNING {
        let model = Model::tiny(&device, name);
        for bias in model
            .names()
            .into_iter()
            .filter(|own| own.ends_with(".bias") && !own.contains("dt_proj"))
        {
            let view = model.parameter(&CString::new(bias).unwrap());
            write_reals(&view, &vec![0.0; read_reals(&view).len()]);
        }
        let tokens = [token_rows(&device, 2, &Expected::of(name).ids[..12])];
        for method in [PX_EXPLAIN_EPSILON, PX_EXPLAIN_ATTN_LRP, PX_EXPLAIN_CP_LRP] {
            let found = model.explain(
                &device,
                &tokens,
                px_explain_options { eps: 0.0, stabilizer: 0.0, ..by_method(method) },
            );
            assert!(
                found.relevance.iter().all(|&relevance| relevance != 0.0),
                "{name}: {:?}",
                found.relevance
            );
            expect_close(
                name,
                &[found.samples[0].conserved, found.samples[1].conserved],
                &[1.0; 2],
                1e-4,
            );
        }
    }
}

#[test]
fn generating_takes_no_more_memory_for_more_tokens() {
    for name in SCANNING {
        let peak = |count: usize| {
            let device = Device::open();
            assert_eq!(Model::tiny(&device, name).generate(&[1, 2], count, greedy()).len(), count);
            device.memory_stats().peak_bytes
        };
        assert_eq!(peak(if skips_large() { 5 } else { 2000 }), peak(3), "{name}");
    }
}

#[test]
fn from_scratch_starts_with_a_range_of_time_scales() {
    let device = Device::open();
    let new = |name, options| {
        Model::pretrained(
            &device,
            &Folder::configured(name, options),
            loading(PX_PRETRAINED_FROM_SCRATCH),
        )
    };
    let published = json!({"d_model": 8, "rms_norm": true, "ssm_cfg": {}, "time_step_rank": "auto", "state_size": 3});
    let (mamba, rwkv) = (new("mamba", published), new("rwkv", json!({})));
    let rates = parameter(&mamba, "backbone.layers.1.mixer.A_log");
    expect_close("A_log", &rates, &[1f64, 2.0, 3.0].map(f64::ln).repeat(16), 1e-6);
    let steps = parameter(&mamba, "backbone.layers.1.mixer.dt_proj.bias");
    let steps: Vec<_> = steps.iter().map(|bias| bias.exp().ln_1p().log10()).collect();
    expect_close(
        "steps",
        &steps,
        &(0..16).map(|at| -3.0 + f64::from(at) / 7.5).collect::<Vec<_>>(),
        1e-6,
    );
    let ramp = |from: f64, to: f64, power: f64| -> Vec<f64> {
        (0..8).map(|at| from + (to - from) * (f64::from(at) / 7.0).powf(power)).collect()
    };
    for (name, expected) in [
        ("0.attention.time_decay", ramp(-5.0, 3.0, 0.7)),
        ("1.attention.time_decay", ramp(-5.0, 3.0, 2.0)),
        ("1.attention.time_mix_value", ramp(0.3, 1.3, 0.5)),
        ("0.feed_forward.time_mix_key", ramp(0.0, 1.0, 1.0)),
    ] {
        expect_close(name, &parameter(&rwkv, &format!("rwkv.blocks.{name}")), &expected, 1e-6);
    }
}

#[test]
fn a_refused_block_leaves_the_model_as_it_was() {
    let device = Device::open();
    let (model, wide) = (Model::new(&device, F32, 0), Model::new(&device, F64, 0));
    let (x, flat, wide_x) = (sequences(&model), model.input(&[3]), sequences(&wide));
    let (mamba, rwkv) = (defaults(px_mamba_options_init), defaults(px_rwkv_options_init));
    for (options, status, word) in [
        (px_mamba_options { states: 0, ..mamba }, PX_ERROR_ARGUMENT, "states is 0"),
        (px_mamba_options { states: 257, ..mamba }, PX_ERROR_SHAPE, "state size is 257"),
        (px_mamba_options { kernel: 257, ..mamba }, PX_ERROR_SHAPE, "kernel size is 257"),
        (px_mamba_options { step_rank: -1, ..mamba }, PX_ERROR_ARGUMENT, "step_rank is -1"),
        (px_mamba_options { inner_channels: i64::MAX, ..mamba }, PX_ERROR_SHAPE, "overflow"),
        (px_mamba_options { min_step: 0.0, ..mamba }, PX_ERROR_ARGUMENT, "min_step is 0"),
        (px_mamba_options { max_step: f64::NAN, ..mamba }, PX_ERROR_ARGUMENT, "max_step is NaN"),
        (px_mamba_options { eps: -1.0, ..mamba }, PX_ERROR_ARGUMENT, "eps"),
    ] {
        refused(try_mamba(&model, x, options, None), status, &[word]);
    }
    for (options, status, word) in [
        (
            px_rwkv_options { hidden_channels: -2, ..rwkv },
            PX_ERROR_ARGUMENT,
            "hidden_channels is -2",
        ),
        (px_rwkv_options { block: 1, ..rwkv }, PX_ERROR_ARGUMENT, "block is 1"),
        (px_rwkv_options { blocks: 0, ..rwkv }, PX_ERROR_ARGUMENT, "blocks, 0"),
    ] {
        refused(try_rwkv(&model, x, options, None), status, &[word]);
    }
    for (model, x, status, word) in
        [(&model, flat, PX_ERROR_SHAPE, "length"), (&wide, wide_x, PX_ERROR_DTYPE, "f64")]
    {
        refused(try_mamba(model, x, mamba, None), status, &[word]);
        refused(try_rwkv(model, x, rwkv, None), status, &[word]);
        refused(try_conv(model, x, 2, 0, None), status, &[word]);
        assert!(model.names().is_empty());
    }
}
