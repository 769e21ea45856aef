use proptest::prelude::Strategy;
use proptest::sample::select;

use crate::images::*;
use crate::prelude::*;
use crate::reference::channel_norm::channel_of;
use crate::reference::conv::Convolution;
use crate::reference::elementwise::unary;
use crate::reference::window::Window;

pub const fn conv(x: [usize; 4], outputs: usize, groups: usize, window: Window) -> Convolution {
    Convolution { x, outputs, groups, window }
}

pub const UNEVEN: Window =
    Window { kernel: [2, 3], stride: [2, 1], padding: [1, 2], dilation: [3, 2], rounds_up: false };

pub const SPARSE: Window =
    Window { kernel: [3, 2], stride: [2, 5], padding: [5, 3], dilation: [7, 2], rounds_up: false };

const PROBLEMS: &[Convolution] = &[
    conv([2, 3, 5, 4], 5, 1, Window::square(3, 1, 1)),
    conv([0, 2, 3, 3], 3, 1, Window::square(2, 1, 0)),
    conv([2, 5, 2, 3], 18, 1, Window::square(1, 1, 0)),
    // Channels in whole vectors, which are read and written where they lie.
    conv([2, 16, 3, 2], 32, 1, Window::square(2, 1, 1)),
    conv([2, 4, 5, 4], 6, 2, UNEVEN),
    conv([1, 18, 9, 3], 20, 2, UNEVEN),
    // Depthwise, and then with two outputs for each channel.
    conv([1, 19, 4, 5], 19, 19, Window::square(3, 2, 1)),
    conv([1, 3, 4, 4], 6, 3, Window::square(2, 1, 0)),
    // Some pixels are in no window, and some windows hold only padding.
    conv([1, 2, 4, 6], 3, 1, Window::square(1, 3, 2)),
    // The taps skip most rows by their dilation, and most columns by their stride.
    conv([2, 3, 8, 11], 4, 1, SPARSE),
];

const LARGE_PROBLEMS: &[Convolution] = &[
    conv([1, 5, 31, 29], 19, 1, Window::square(3, 1, 1)),
    conv([1, 131, 4, 3], 70, 1, Window::square(3, 1, 1)),
    conv([2, 133, 5, 4], 137, 1, Window::square(1, 1, 0)),
    conv([3, 1, 30, 29], 16, 1, Window::square(3, 1, 1)),
    conv([67, 6, 7, 6], 10, 2, UNEVEN),
    conv([2, 131, 15, 13], 131, 131, Window::square(3, 1, 1)),
    conv([1, 3, 59, 61], 6, 1, Window::square(7, 2, 3)),
    // The CPU scatters these inputs' gradients: in bands of rows, and in blocks of channels.
    conv([1, 3, 130, 171], 12, 1, Window::square(5, 2, 3)),
    conv([9, 66, 7, 6], 136, 1, Window::square(2, 1, 0)),
    // Whole panels of 32 channels, whose weight's gradient has its own kernel.
    conv([2, 32, 13, 11], 64, 1, Window::square(3, 2, 1)),
    // Rows that the CPU cuts into several units.
    conv([2, 2, 2, 1703], 3, 1, Window::square(3, 1, 1)),
    // Winograd on the CPU, with half tiles at both edges.
    conv([1, 65, 21, 21], 67, 1, Window::square(3, 1, 1)),
];

/// The CPU may multiply pairs of bf16.
const PAIRED_PROBLEMS: &[Convolution] = &[
    // The last panel of columns is narrow.
    conv([2, 70, 5, 4], 82, 1, Window::square(3, 2, 1)),
    conv([1, 36, 9, 3], 44, 2, UNEVEN),
    // Whole panels of 32 channels have their own kernels.
    conv([2, 32, 5, 4], 64, 1, Window::square(3, 2, 1)),
    conv([1, 32, 8, 11], 32, 1, SPARSE),
    conv([3, 64, 3, 5], 32, 1, Window::square(1, 2, 0)),
    // Each phase of the input's gradient has one tap, or none.
    conv([1, 32, 4, 4], 32, 1, Window::square(2, 3, 0)),
    // Channels that are paired as they are staged, and a weight's gradient over pairs of outputs.
    conv([2, 3, 9, 12], 18, 1, Window::square(5, 2, 2)),
];

fn for_problems(check: fn(&Case, &Convolution)) {
    let is_small = skips_large();
    for (turn, problem) in PROBLEMS.iter().enumerate() {
        for_images(turn, &problem.x, is_small, &|case| check(case, problem));
    }
    for (turn, problem) in LARGE_PROBLEMS.iter().enumerate().filter(|_| !is_small) {
        for_large_images(turn, &problem.x, &|case| check(case, problem));
    }
    for problem in PAIRED_PROBLEMS.iter().filter(|_| !is_small) {
        for_large_bf16_images(&problem.x, &|case| check(case, problem));
    }
}

fn convolve(device: &Device, problem: &Convolution, operands: [Option<&px_tensor>; 4]) {
    let ([x, weight, bias, out], window) = (operands, window_options(&problem.window));
    // SAFETY: the window is a struct.
    ok(unsafe { px_conv2d(device.handle, x, weight, bias, &window, problem.groups as i64, out) });
}

fn convolve_backward(
    device: &Device,
    problem: &Convolution,
    inputs: [&Tensor; 3],
    mode: px_write_mode,
    [dx, dweight, dbias]: [Option<&px_tensor>; 3],
) {
    let [x, weight, dy] = inputs.map(Tensor::arg);
    let (window, groups) = (window_options(&problem.window), problem.groups as i64);
    // SAFETY: the window is a struct.
    ok(unsafe {
        px_conv2d_backward(device.handle, x, weight, &window, groups, dy, mode, dx, dweight, dbias)
    });
}

/// Small enough to keep the sums where the activations bend.
fn weight_of(case: &Case, problem: &Convolution) -> Tensor {
    let shape = problem.weight_shape();
    let most = 1.0 / ((shape[1] * problem.window.area()) as f64).sqrt();
    case.uniform(case.dtype, &shape, case.layouts[1], -most, most)
}

pub fn check_forward(case: &Case, problem: &Convolution) {
    let (x, weight, shape) = (case.first(), weight_of(case, problem), problem.out_shape());
    let sums = problem.forward(&exacts(&x), &exacts(&weight));
    let each = |formula: &dyn Fn(usize, usize) -> Estimate| -> Vec<_> {
        (0..sums.len()).map(|index| formula(index, channel_of(&shape, index))).collect()
    };
    let (bias, biases) = case.per_channel(case.random_word() & 1 != 0, problem.outputs, 0.0);
    let out = case.output_of(case.dtype, &shape);
    convolve(case, problem, [x.arg(), weight.arg(), optional(&bias), out.arg()]);
    expect_close("out", &out, &each(&|index, channel| sums[index] + biases[channel]));

    for (subset, _) in case.all_and_some() {
        let (scale, scales) = case.per_channel(subset & 1 != 0, problem.outputs, 1.0);
        let (bias, biases) = case.per_channel(subset & 2 != 0, problem.outputs, 0.0);
        let in_place = subset & 4 != 0 && case.random_word() & 1 != 0;
        let layout = case.layouts[if in_place { 2 } else { 1 }];
        let residual = (subset & 4 != 0).then(|| case.random(case.dtype, &shape, layout));
        let residuals = residual.as_ref().map_or(vec![exact(0.0); sums.len()], exacts);
        let apart = case.output_of(case.dtype, &shape);
        let out = residual.as_ref().filter(|_| in_place).unwrap_or(&apart);
        let op = [PX_UNARY_IDENTITY, PX_UNARY_RELU, PX_UNARY_TANH, PX_UNARY_GELU_TANH]
            [case.random_word() as usize % 4];
        // SAFETY: the window is a struct.
        ok(unsafe {
            px_conv2d_fused(
                case.handle,
                x.arg(),
                weight.arg(),
                optional(&bias),
                &window_options(&problem.window),
                problem.groups as i64,
                optional(&scale),
                optional(&residual),
                op,
                out.arg(),
            )
        });
        let expected = each(&|index, channel| {
            unary(op, sum([sums[index] * scales[channel], biases[channel], residuals[index]]))
        });
        expect_close(&format!("activation {op}, operands {:03b}", subset & 7), out, &expected);
    }
}

#[test]
fn forward() {
    for_problems(check_forward);
}

pub fn check_backward(case: &Case, problem: &Convolution) {
    let (x, weight) = (case.first(), weight_of(case, problem));
    let dy = case.random(case.dtype, &problem.out_shape(), case.layouts[1]);
    let expected = problem.gradients(&exacts(&x), &exacts(&weight), &exacts(&dy));
    for variant @ (_, mode) in case.all_and_some() {
        let shapes = [case.shape, &weight.shape, &[problem.outputs]];
        case.check_gradients(variant, shapes, &expected, |outputs| {
            convolve_backward(case, problem, [&x, &weight, &dy], mode, outputs)
        });
    }
}

#[test]
fn backward() {
    for_problems(check_backward);
}

/// The columns of `x`, and `total` after `y` was added to it.
fn unfold_and_fold(device: &Device, problem: &Convolution, [x, columns, y, total]: [&Tensor; 4]) {
    let window = window_options(&problem.window);
    // SAFETY: the window is a struct.
    unsafe {
        ok(px_im2col(device.handle, x.arg(), &window, columns.arg()));
        ok(px_col2im_add(device.handle, y.arg(), &window, total.arg()));
    }
}

fn check_columns(case: &Case, problem: &Convolution) {
    let (x, shape, sources) = (case.first(), problem.columns_shape(), problem.column_sources());
    let (columns, y) =
        (case.output_of(case.dtype, &shape), case.random(case.dtype, &shape, case.layouts[1]));
    let (total, values) = (case.writable(&x), x.reals());
    unfold_and_fold(case, problem, [&x, &columns, &y, &total]);
    let copies: Vec<_> = sources.iter().map(|source| source.map_or(0.0, |at| values[at])).collect();
    expect_same_reals("columns", &columns.reals(), &copies);
    let mut terms: Vec<_> = values.into_iter().map(|old| vec![exact(old)]).collect();
    for (source, y) in sources.into_iter().zip(exacts(&y)) {
        source.into_iter().for_each(|at| terms[at].push(y));
    }
    expect_close("x", &total, &terms.into_iter().map(sum).collect::<Vec<_>>());
}

#[test]
fn columns() {
    for_problems(check_columns);
}

fn any_problem() -> impl Strategy<Value = Convolution> {
    // Groups, and the channels and outputs of each.
    const CHANNELS: &[[usize; 3]] = &[
        [1, 1, 1],
        [1, 3, 7],
        [1, 17, 2],
        [1, 2, 33],
        [2, 3, 2],
        [3, 2, 1],
        [2, 1, 3],
        [5, 1, 1],
        [18, 1, 1],
    ];
    (1..3usize, select(CHANNELS), any_window(false)).prop_map(
        |(batch, [groups, channels, outputs], (window, [height, width]))| {
            conv([batch, groups * channels, height, width], groups * outputs, groups, window)
        },
    )
}

#[test]
fn any_geometry_matches_the_reference() {
    for_any_images(
        any_problem(),
        |problem| problem.x,
        |case, problem| {
            check_forward(case, problem);
            check_backward(case, problem);
            check_columns(case, problem);
        },
    );
}

/// Small integers make every sum exact in f32, so the inner products must be equal.
fn check_adjoints(case: &Case, problem: &Convolution) {
    let whole = |shape: &[usize]| {
        let values = case.random_reals(shape.iter().product(), -3.5, 3.5);
        let values: Vec<_> = values.into_iter().map(f64::round).collect();
        case.reals(F32, shape, case.layouts[2], &values)
    };
    let [x, weight, dy] =
        [problem.x, problem.weight_shape(), problem.out_shape()].map(|shape| whole(&shape));
    let [dx, dweight, out] = [&x, &weight, &dy].map(|like| case.output_of(F32, &like.shape));
    convolve(case, problem, [x.arg(), weight.arg(), None, out.arg()]);
    let outputs = [dx.arg(), dweight.arg(), None];
    convolve_backward(case, problem, [&x, &weight, &dy], PX_OVERWRITE, outputs);
    assert_eq!(
        [weighted_sum(&x, &dx), weighted_sum(&weight, &dweight)],
        [weighted_sum(&out, &dy); 2]
    );

    let y = whole(&problem.columns_shape());
    let columns = case.output_of(F32, &y.shape);
    dx.set_reals(&vec![0.0; dx.count()]);
    unfold_and_fold(case, problem, [&x, &columns, &y, &dx]);
    assert_eq!(weighted_sum(&x, &dx), weighted_sum(&columns, &y));
}

#[test]
fn backward_and_col2im_are_the_adjoints() {
    for_any_images(any_problem(), |problem| problem.x, check_adjoints);
}

#[test]
fn a_pixel_in_no_window_has_no_gradient() {
    let window = Window { kernel: [1, 3], ..Window::square(1, 2, 0) };
    let problem = conv([1, 1, 1, 4], 1, 1, window);
    for_images(0, &problem.x, true, &|case| {
        let [weight, dy] = [3, 1]
            .map(|width| case.reals(case.dtype, &[1, 1, 1, width], Packed, &vec![1.0; width]));
        let (x, dx) = (case.first(), case.output());
        convolve_backward(case, &problem, [&x, &weight, &dy], PX_OVERWRITE, [dx.arg(), None, None]);
        assert_eq!(dx.reals(), [1.0, 1.0, 1.0, 0.0]);
    });
}

#[test]
fn the_default_window_is_the_weights_with_stride_1() {
    let problem = conv([1, 2, 4, 5], 3, 1, Window { kernel: [3, 2], ..Window::square(1, 1, 0) });
    for_images(0, &problem.x, true, &|case| {
        let (x, weight) = (case.first(), weight_of(case, &problem));
        let out = case.output_of(case.dtype, &[1, 3, 2, 4]);
        // SAFETY: options may be NULL.
        ok(unsafe {
            px_conv2d(case.handle, x.arg(), weight.arg(), None, std::ptr::null(), 1, out.arg())
        });
        expect_close("out", &out, &problem.forward(&exacts(&x), &exacts(&weight)));
    });
}
