use proptest::prelude::Strategy;
use proptest::sample::select;

use crate::images::*;
use crate::prelude::*;
use crate::reference::pool::*;
use crate::reference::window::Window;

/// The shape of the images, and the window.
type Problem = ([usize; 4], Window);

const UNEVEN: Window =
    Window { kernel: [3, 2], stride: [2, 3], padding: [1, 1], dilation: [1, 2], rounds_up: true };

const PROBLEMS: &[Problem] = &[
    ([2, 3, 5, 4], Window::square(2, 2, 0)),
    ([0, 2, 3, 3], Window::square(2, 1, 0)),
    ([1, 19, 4, 5], Window::square(3, 2, 1)),
    ([2, 19, 4, 6], Window::square(2, 2, 0)),
    // Channels in whole vectors, which the CPU converts from bf16 in registers.
    ([1, 32, 4, 5], Window::square(3, 2, 1)),
    ([2, 2, 6, 5], UNEVEN),
    // The window's taps pass on both sides of the only pixel.
    ([1, 2, 1, 1], Window { dilation: [2; 2], ..Window::square(2, 1, 1) }),
];

const LARGE_PROBLEMS: &[Problem] = &[
    ([1, 5, 59, 61], Window::square(3, 2, 1)),
    ([2, 131, 9, 8], UNEVEN),
    ([131, 3, 6, 7], Window::square(2, 1, 0)),
];

#[derive(Clone, Copy)]
struct Pooling {
    op: px_pool_op,
    window: Window,
    skips_padding: bool,
}

impl Pooling {
    fn max(window: Window) -> Self {
        Self { op: PX_POOL_MAX, window, skips_padding: false }
    }

    fn all(&(shape, window): &Problem) -> [Self; 4] {
        let whole = Window { kernel: [shape[2], shape[3]], ..Window::square(1, 1, 0) };
        [
            Self::max(window),
            Self { op: PX_POOL_AVERAGE, window, skips_padding: false },
            Self { op: PX_POOL_AVERAGE, window, skips_padding: true },
            Self { op: PX_POOL_GLOBAL_AVERAGE, window: whole, skips_padding: false },
        ]
    }

    /// Calls with the window and the flags.
    fn call(&self, call: impl FnOnce(*const px_window_options, u64) -> px_status) -> px_status {
        let options = window_options(&self.window);
        let flags = u64::from(self.window.rounds_up) * PX_POOLING_ROUND_UP
            + u64::from(self.skips_padding) * PX_POOLING_SKIP_PADDING;
        call(if self.op == PX_POOL_GLOBAL_AVERAGE { std::ptr::null() } else { &options }, flags)
    }

    fn forward(&self, device: &Device, x: &Tensor, out: &Tensor) -> px_status {
        // SAFETY: the window is a struct or NULL.
        self.call(|window, flags| unsafe {
            px_pool2d(device.handle, self.op, x.arg(), window, flags, out.arg())
        })
    }

    fn backward(&self, device: &Device, [x, dy, dx]: [&Tensor; 3], mode: px_write_mode) {
        let x = x.arg().filter(|_| self.op == PX_POOL_MAX);
        // SAFETY: the window is a struct or NULL.
        ok(self.call(|window, flags| unsafe {
            px_pool2d_backward(device.handle, self.op, x, window, flags, dy.arg(), mode, dx.arg())
        }));
    }

    fn check(&self, case: &Case, x: &Tensor) {
        let (values, shape) = (x.reals(), self.window.slid(case.shape));
        let out = case.output_of(case.dtype, &shape);
        ok(self.forward(case, x, &out));
        let pooled = if self.op == PX_POOL_MAX {
            let pooled = maxima(case.shape, &self.window, &values);
            let expected: Vec<_> = pooled.iter().map(|pooled| pooled.maximum(&values)).collect();
            expect_same_reals("maximum", &out.reals(), &expected);
            pooled
        } else {
            let pooled = averages(case.shape, &self.window, !self.skips_padding);
            let expected: Vec<_> = pooled.iter().map(|pooled| pooled.average(&values)).collect();
            expect_close(&format!("op {}", self.op), &out, &expected);
            pooled
        };
        let dy = case.random(case.dtype, &shape, case.layouts[1]);
        let expected = input_gradient(&pooled, &exacts(&dy), case.count());
        for mode in MODES {
            let dx = case.gradient(mode, case.dtype, case.shape);
            self.backward(case, [x, &dy, &dx.tensor], mode);
            dx.expect(&format!("dx of op {} in mode {mode}", self.op), &expected);
        }
    }
}

fn check_all(case: &Case, problem: &Problem) {
    let x = case.first();
    Pooling::all(problem).iter().for_each(|pooling| pooling.check(case, &x));
}

#[test]
fn forward_and_backward() {
    let is_small = skips_large();
    for (turn, problem) in PROBLEMS.iter().enumerate() {
        for_images(turn, &problem.0, is_small, &|case| check_all(case, problem));
    }
    for (turn, problem) in LARGE_PROBLEMS.iter().enumerate().filter(|_| !is_small) {
        for_large_images(turn, &problem.0, &|case| check_all(case, problem));
    }
    if !is_small {
        let problem = ([3, 96, 23, 24], UNEVEN);
        for_large_bf16_images(&problem.0, &|case| check_all(case, &problem));
    }
}

#[test]
fn any_geometry_matches_the_reference() {
    let problems = (1..3usize, select(&[1, 3, 17usize][..]), any_window(true)).prop_map(
        |(batch, channels, (window, [height, width]))| ([batch, channels, height, width], window),
    );
    for_any_images(problems, |problem| problem.0, check_all);
}

#[test]
fn the_first_nan_or_else_the_first_of_a_tie_wins() {
    PROBLEMS[2..5].iter().for_each(check_ties);
}

fn check_ties(&(shape, window): &Problem) {
    for_images(0, &shape, skips_large(), &|case| {
        for choices in
            [&[NAN, INFINITY, 1.0, 1.0, -2.0, -2.0][..], &[0.0, -0.0, -1.0], &[-INFINITY]]
        {
            let values: Vec<_> = (0..case.count())
                .map(|_| choices[case.random_word() as usize % choices.len()])
                .collect();
            let x = case.reals(case.dtype, case.shape, case.layouts[0], &values);
            Pooling::max(window).check(case, &x);
        }
    });
}

#[test]
fn padding_never_wins_and_is_less_than_the_kernel() {
    let padded = |padding| {
        Pooling::max(Window { kernel: [1, 3], padding: [0, padding], ..Window::square(1, 1, 0) })
    };
    for_images(0, &[1, 1, 1, 3], true, &|case| {
        let (x, out) =
            (case.reals(case.dtype, case.shape, Packed, &[-3.0, -1.0, -2.0]), case.output());
        ok(padded(1).forward(case, &x, &out));
        assert_eq!(out.reals(), [-1.0; 3]);
        let status = padded(3).forward(case, &x, &case.output_of(case.dtype, &[1, 1, 1, 7]));
        refused(status, PX_ERROR_ARGUMENT, &["padding is 3", "kernel size of 3"]);
    });
}

/// Pooling is linear once the winners are chosen, so `out . dy` is `x . dx`.
#[test]
fn backward_is_the_adjoint() {
    let problem @ (shape, _) = PROBLEMS[3];
    for device in devices() {
        for pooling in Pooling::all(&problem) {
            let [x, dx] = [(); 2].map(|_| device.random(F64, &shape, Packed));
            let [out, dy] =
                [(); 2].map(|_| device.random(F64, &pooling.window.slid(&shape), Packed));
            ok(pooling.forward(&device, &x, &out));
            pooling.backward(&device, [&x, &dy, &dx], PX_OVERWRITE);
            // On either side, an output's share is at most 4, after a rounding for each of at most
            // 30 taps and two more.
            let tolerance = 2.0 * out.count() as f64 * 4.0 * 32.0 * F64.roundoff();
            let gap = weighted_sum(&out, &dy) - weighted_sum(&x, &dx);
            assert!(gap.abs() <= tolerance, "op {} is off by {gap:e}", pooling.op);
        }
    }
}
