//! The rules of dense layers and convolutions.

use super::EPS;
use crate::images::*;
use crate::prelude::*;
use crate::reference::conv::Convolution;
use crate::reference::relevance::{Layer, Rule};
use crate::reference::window::Window;

const RULES: [Rule; 7] = [
    Rule::Epsilon,
    Rule::Gamma(0.75),
    Rule::AlphaBeta(3.0, 2.0),
    Rule::AlphaBeta(1.0, 0.0),
    Rule::ZPlus,
    Rule::ZBox,
    Rule::Flat,
];

fn options_of(rule: Rule) -> px_lrp_options {
    let plain = px_lrp_options { low: -2.0, high: 3.0, ..defaults(px_lrp_options_init) };
    match rule {
        Rule::Epsilon => plain,
        Rule::Gamma(gamma) => px_lrp_options { rule: PX_LRP_RULE_GAMMA, gamma, ..plain },
        Rule::AlphaBeta(alpha, beta) => {
            px_lrp_options { rule: PX_LRP_RULE_ALPHA_BETA, alpha, beta, ..plain }
        }
        Rule::ZPlus => px_lrp_options { rule: PX_LRP_RULE_Z_PLUS, ..plain },
        Rule::ZBox => px_lrp_options { rule: PX_LRP_RULE_Z_BOX, ..plain },
        Rule::Flat => px_lrp_options { rule: PX_LRP_RULE_FLAT, ..plain },
    }
}

type Operands<'a> = [Option<&'a px_tensor>; 5];

fn linear(
    device: &Device,
    options: &px_lrp_options,
    [x, weight, bias, relevance, out]: Operands,
) -> px_status {
    // SAFETY: the options are a struct.
    unsafe { px_lrp_linear(device.handle, x, weight, bias, options, relevance, out) }
}

/// `shapes` are those of the weight and of the output, as the call takes them.
fn check(
    case: &Case,
    geometry: Convolution,
    shapes: [&[usize]; 2],
    call: &dyn Fn(&px_lrp_options, Operands) -> px_status,
) {
    let (x, weight) = (case.first(), case.random(case.dtype, shapes[0], case.layouts[1]));
    let highs = case.uniform(F32, &case.shape[case.shape.len() - 1..], Strided, 2.0, 4.0);
    let first = case.random_word() as usize;
    let count = if skips_large() || case.is_large() { 2 } else { RULES.len() };
    for &rule in RULES.iter().cycle().skip(first % RULES.len()).take(count) {
        let [has_bias, counts_bias, is_wide, has_highs] =
            [(); 4].map(|()| !case.random_word().is_multiple_of(3));
        let carried = if is_wide { case.dtype.computed() } else { case.dtype };
        let bias = has_bias.then(|| case.random(carried, &[geometry.outputs], Strided));
        let (relevance, out) =
            (case.random(carried, shapes[1], case.layouts[1]), case.output_of(carried, case.shape));
        let options = px_lrp_options {
            eps: EPS,
            ignore_bias: u32::from(!counts_bias),
            highs: if has_highs { &highs.raw } else { std::ptr::null() },
            ..options_of(rule)
        };
        ok(call(&options, [x.arg(), weight.arg(), optional(&bias), relevance.arg(), out.arg()]));

        let upper = if has_highs { highs.reals() } else { vec![options.high] };
        let layer = Layer {
            geometry,
            x: &x.reals(),
            weight: &weight.reals(),
            bias: &bias.map_or(vec![0.0; geometry.outputs], |bias| bias.reals()),
            counts_bias,
            bounds: [&vec![options.low; x.count()], &upper.repeat(x.count() / upper.len())],
        };
        expect_close(&format!("{rule:?}"), &out, &layer.relevance(rule, EPS, &relevance.reals()));
    }
}

fn check_dense(case: &Case) {
    let (rows, inputs, outputs) = (case.rows().iter().product(), case.width(), 9);
    let geometry = Convolution {
        x: [rows, inputs, 1, 1],
        outputs,
        groups: 1,
        window: Window::square(1, 1, 0),
    };
    let shapes = [&[outputs, inputs][..], &[case.rows(), &[outputs]].concat()];
    check(case, geometry, shapes, &|options, operands| linear(case, options, operands));
}

#[test]
fn dense() {
    let shapes: Shapes = &[&[2, 3, 17], &[0, 5], &[7], &[5, 35]];
    for (turn, shape) in shapes.iter().enumerate() {
        for_images(turn, shape, skips_large(), &check_dense);
    }
    for_large_cases(FLOATS, &[&[301, 67]], &check_dense);
}

#[test]
fn convolutions() {
    let uneven = Window {
        kernel: [2, 3],
        stride: [2, 1],
        padding: [1, 2],
        dilation: [1, 2],
        rounds_up: false,
    };
    let problems = [
        ([2, 3, 5, 4], 5, 1, Window::square(3, 1, 1)),
        ([1, 4, 5, 4], 6, 2, uneven),
        ([1, 3, 4, 5], 3, 3, Window::square(3, 2, 1)),
        ([0, 2, 3, 3], 3, 1, Window::square(2, 1, 0)),
    ];
    for (turn, (x, outputs, groups, window)) in problems.into_iter().enumerate() {
        let geometry = Convolution { x, outputs, groups, window };
        for_images(turn, &x, skips_large(), &|case| {
            let (window, shapes) =
                (window_options(&window), [geometry.weight_shape(), geometry.out_shape()]);
            // SAFETY: two structs.
            check(case, geometry, [&shapes[0], &shapes[1]], &|options,
                                                              [
                x,
                weight,
                bias,
                relevance,
                out,
            ]| unsafe {
                px_lrp_conv2d(
                    case.handle,
                    x,
                    weight,
                    bias,
                    &window,
                    groups as i64,
                    options,
                    relevance,
                    out,
                )
            });
        });
    }
}

#[test]
fn signed_inputs_biases_and_zeros() {
    let cases = [
        (Rule::AlphaBeta(1.0, 0.0), [1.0, 1.0], [2.0, -2.0], Some(-2.0), 1.0, [1.0, 0.0]),
        (Rule::AlphaBeta(2.0, 1.0), [1.0, 1.0], [2.0, -2.0], Some(-2.0), 1.0, [2.0, -0.5]),
        (Rule::ZPlus, [1.0, -1.0], [1.0, -3.0], None, 1.0, [0.25, 0.75]),
        (Rule::AlphaBeta(2.0, 1.0), [0.0, 0.0], [2.0, -2.0], None, 0.0, [0.0, 0.0]),
        (Rule::Epsilon, [0.0, 0.0], [2.0, -2.0], None, 1.0, [0.0, 0.0]),
        (Rule::Gamma(0.25), [0.0, 0.0], [2.0, -2.0], None, 1.0, [0.0, 0.0]),
    ];
    for device in devices() {
        for ((rule, x, weight, bias, relevance, expected), eps) in
            cases.into_iter().flat_map(|case| [(case, 0.0), (case, 1e-9)])
        {
            let rows =
                |values: &[f64]| device.reals(F32, &[35, values.len()], Packed, &values.repeat(35));
            let (x, relevance, out) = (rows(&x), rows(&[relevance]), rows(&[NAN; 2]));
            let (weight, bias) = (
                device.reals(F32, &[1, 2], Packed, &weight),
                bias.map(|bias| device.vector(F32, &[bias])),
            );
            let operands = [x.arg(), weight.arg(), optional(&bias), relevance.arg(), out.arg()];
            ok(linear(&device, &px_lrp_options { eps, ..options_of(rule) }, operands));
            assert_eq!(out.reals(), expected.repeat(35), "{rule:?}");
        }
    }
}

#[test]
fn bad_rules_are_refused_and_write_nothing() {
    let device = Device::open();
    let [x, out] = [(); 2].map(|()| device.random(F32, &[2, 2], Packed));
    let (before, plain, misfit) =
        (out.bits(), options_of(Rule::ZBox), device.random(F32, &[3], Packed));
    for (options, status, words) in [
        (px_lrp_options { rule: 6, ..plain }, PX_ERROR_ARGUMENT, "rule is 6"),
        (px_lrp_options { eps: -1.0, ..plain }, PX_ERROR_ARGUMENT, "eps is -1"),
        (px_lrp_options { ignore_bias: 2, ..plain }, PX_ERROR_ARGUMENT, "ignore_bias is 2"),
        (px_lrp_options { low: NAN, ..plain }, PX_ERROR_ARGUMENT, "low is NaN"),
        (px_lrp_options { low: 4.0, ..plain }, PX_ERROR_ARGUMENT, "low is 4"),
        (px_lrp_options { lows: &misfit.raw, ..plain }, PX_ERROR_SHAPE, "lows has shape [3]"),
        (px_lrp_options { highs: &out.raw, ..plain }, PX_ERROR_OVERLAP, "highs"),
        (options_of(Rule::Gamma(-0.5)), PX_ERROR_ARGUMENT, "gamma is -0.5"),
        (options_of(Rule::AlphaBeta(2.0, 2.0)), PX_ERROR_ARGUMENT, "alpha is 2 and beta is 2"),
        (options_of(Rule::AlphaBeta(0.5, -0.5)), PX_ERROR_ARGUMENT, "beta is -0.5"),
    ] {
        refused(
            linear(&device, &options, [x.arg(), x.arg(), None, x.arg(), out.arg()]),
            status,
            &[words],
        );
    }
    assert_eq!(out.bits(), before);
}
