//! L-BFGS on functions with known minima, under both line searches.

use crate::prelude::*;

type Function = fn(&[f64]) -> (f64, Vec<f64>);

const SEARCHES: [px_line_search; 2] = [PX_LINE_SEARCH_ARMIJO, PX_LINE_SEARCH_STRONG_WOLFE];
const START: [f64; 2] = [-1.2, 1.0];

fn lbfgs(device: &Device, line_search: px_line_search, history_size: u64) -> Optimizer {
    Optimizer::with(
        device,
        px_optimizer_options { line_search, history_size, ..optimizer_options(PX_OPTIMIZER_LBFGS) },
    )
}

fn rosenbrock(x: &[f64]) -> (f64, Vec<f64>) {
    let (valley, gap) = (x[1] - x[0] * x[0], 1.0 - x[0]);
    (100.0 * valley * valley + gap * gap, vec![-400.0 * x[0] * valley - 2.0 * gap, 200.0 * valley])
}

/// Least where every coordinate is 1, with curvatures 1, 4, 9 and so on.
fn quadratic(x: &[f64]) -> (f64, Vec<f64>) {
    let gaps: Vec<_> = x.iter().map(|x| x - 1.0).collect();
    let gradient: Vec<_> =
        gaps.iter().zip(1..).map(|(gap, axis)| f64::from(axis * axis) * gap).collect();
    (0.5 * dot(&gaps, &gradient), gradient)
}

fn huber(x: &[f64]) -> (f64, Vec<f64>) {
    let slope = x[0].clamp(-1.0, 1.0);
    (slope * (x[0] - 0.5 * slope), vec![slope])
}

fn barrier(x: &[f64]) -> (f64, Vec<f64>) {
    (10.0 * x[0] - x[0].ln(), vec![10.0 - 1.0 / x[0]])
}

/// Also checks that the history never rises, and that it and the result tell the truth.
fn solve(
    optimizer: &Optimizer,
    point: &Tensor,
    options: px_minimize_options,
    function: Function,
) -> px_minimize_result {
    let mut history = vec![
        px_iteration {
            struct_size: size_of::<px_iteration>(),
            loss: f64::NAN,
            gradient_norm: f64::NAN,
            seconds: f64::NAN
        };
        1001
    ];
    let options = px_minimize_options {
        history: history.as_mut_ptr(),
        history_capacity: history.len(),
        ..options
    };
    let (first_loss, mut calls) = (function(&point.reals()).0, 0);
    let result = optimizer.minimize(point, options, |x| {
        assert!(x.iter().all(|x| x.is_finite()), "{x:?}");
        calls += 1;
        function(x)
    });
    history.truncate(result.history_count);
    let (loss, gradient) = function(&point.reals());
    assert_eq!((result.evaluations, result.iterations + 1), (calls, history.len() as u64));
    assert_eq!(
        (history[0].loss, history[history.len() - 1].loss, result.loss),
        (first_loss, loss, loss)
    );
    expect_close(
        "the gradient's norm",
        &[result.gradient_norm],
        &[dot(&gradient, &gradient).sqrt()],
        8.0 * point.dtype.roundoff(),
    );
    assert!(history.is_sorted_by(|a, b| a.loss >= b.loss
        && a.seconds <= b.seconds
        && b.gradient_norm.is_finite()));
    result
}

#[test]
fn rosenbrock_takes_few_evaluations() {
    let device = Device::open();
    for search in SEARCHES {
        for (dtype, tolerance) in [(F64, 1e-6), (F32, 1e-3)] {
            let point = device.vector(dtype, &START);
            let result = solve(&lbfgs(&device, search, 16), &point, minimize_options(), rosenbrock);
            expect_close("the minimum", &point.reals(), &[1.0, 1.0], tolerance);
            assert!(dtype == F32 || result.stop_reason == PX_STOPPED_GRADIENT_TOLERANCE);
            assert!(result.evaluations < 100, "search {search}, {dtype:?}: {}", result.evaluations);
        }
    }
}

#[test]
fn quadratics_of_any_shape_with_any_history() {
    let device = Device::open();
    for search in SEARCHES {
        for (history, shape, layout) in [
            (1, &[4][..], Strided),
            (3, &[2, 3], Reversed),
            (16, &[2, 2, 2], Packed),
            (2, &[], Packed),
        ] {
            let point = device.random(F64, shape, layout);
            let result =
                solve(&lbfgs(&device, search, history), &point, minimize_options(), quadratic);
            assert_eq!(result.stop_reason, PX_STOPPED_GRADIENT_TOLERANCE);
            assert!(result.iterations < 100, "{}", result.iterations);
            expect_close("the minimum", &point.reals(), &vec![1.0; point.count()], 1e-7);
        }
    }
}

#[test]
fn equal_gradients_and_a_step_out_of_the_domain() {
    let device = Device::open();
    for search in SEARCHES {
        for dtype in [F32, F64] {
            for (function, start, least, loss) in [
                (huber as Function, 10.0, 0.0, 0.0),
                (huber, 1e6, 0.0, 0.0),
                (barrier, 0.5, 0.1, 1.0 + std::f64::consts::LN_10),
            ] {
                let point = device.vector(dtype, &[start]);
                let result =
                    solve(&lbfgs(&device, search, 16), &point, minimize_options(), function);
                expect_within(
                    "the point and its loss",
                    &[point.reals()[0], result.loss],
                    &[least, loss],
                    1e-6,
                );
                assert!(result.evaluations < 100, "{}", result.evaluations);
            }
        }
    }
}

/// The steps double along the slope, and the last whole one ends just short of the domain's edge.
#[test]
fn a_long_flat_slope_does_not_end_the_search_early() {
    let device = Device::open();
    let ramp: Function = |x| if x[0] < -1.0 { (f64::NAN, vec![f64::NAN]) } else { huber(x) };
    let point = device.vector(F64, &[power_of_two(26) + 2.0]);
    let result =
        solve(&lbfgs(&device, PX_LINE_SEARCH_ARMIJO, 16), &point, minimize_options(), ramp);
    assert_eq!(result.stop_reason, PX_STOPPED_GRADIENT_TOLERANCE, "at {:?}", point.reals());
}

#[test]
fn the_first_step_is_no_longer_than_one_or_the_gradient() {
    let device = Device::open();
    for (start, expected) in [(9.0, 8.0), (1.25, 1.0)] {
        let mut trials = Vec::new();
        lbfgs(&device, PX_LINE_SEARCH_ARMIJO, 16).minimize(
            &device.vector(F64, &[start]),
            minimize_options(),
            |x| {
                trials.push(x[0]);
                quadratic(x)
            },
        );
        assert_eq!(trials[..2], [start, expected]);
    }
}

#[test]
fn never_a_worse_point() {
    let device = Device::open();
    let uphill: Function =
        |x| (quadratic(x).0, quadratic(x).1.iter().map(|slope| -slope).collect());
    let lone: Function =
        |x| if x == START { quadratic(x) } else { (f64::NEG_INFINITY, vec![0.0; 2]) };
    let no_gradient: Function =
        |x| if x == START { quadratic(x) } else { (0.0, vec![f64::NAN; 2]) };
    for search in SEARCHES {
        for function in [uphill, lone, no_gradient] {
            let point = device.vector(F64, &START);
            let result = solve(&lbfgs(&device, search, 16), &point, minimize_options(), function);
            assert_eq!(result.stop_reason, PX_STOPPED_NO_PROGRESS);
            expect_close("the point", &point.reals(), &START, 1e-15);
        }
        for dtype in [F16, Bf16] {
            let point = device.vector(dtype, &START);
            assert!(
                solve(&lbfgs(&device, search, 16), &point, minimize_options(), quadratic).loss
                    < 1e-3
            );
        }
    }
}

#[test]
fn a_failed_callback_leaves_the_last_accepted_point() {
    let device = Device::open();
    for search in SEARCHES {
        for good_calls in 0..8 {
            let (optimizer, point, mut seen) =
                (lbfgs(&device, search, 16), device.vector(F64, &START), Vec::new());
            let (status, result) = optimizer.try_minimize(&point, minimize_options(), &mut |x| {
                seen.push(x.to_vec());
                if seen.len() > good_calls { Err(PX_ERROR_IO) } else { Ok(rosenbrock(x)) }
            });
            refused(status, PX_ERROR_CALLBACK, &["objective", "PX_ERROR_IO"]);
            assert_eq!(result.evaluations, 0, "the result was written");
            assert!(seen[..good_calls.max(1)].contains(&point.reals()));
            assert!(rosenbrock(&point.reals()).0 <= rosenbrock(&START).0);
            let options = px_minimize_options { max_iterations: 2, ..minimize_options() };
            assert_eq!(solve(&optimizer, &point, options, rosenbrock).iterations, 2);
        }
    }
}

#[test]
fn each_limit_has_its_stop_reason() {
    let (device, defaults) = (Device::open(), minimize_options());
    for search in SEARCHES {
        let run = |options| {
            solve(&lbfgs(&device, search, 16), &device.vector(F64, &START), options, rosenbrock)
        };
        for max_iterations in [0, 3] {
            let result = run(px_minimize_options { max_iterations, ..defaults });
            assert_eq!(
                (result.stop_reason, result.iterations),
                (PX_STOPPED_ITERATIONS, max_iterations)
            );
        }
        for max_evaluations in 1..9 {
            let result = run(px_minimize_options { max_evaluations, ..defaults });
            assert_eq!(
                (result.stop_reason, result.evaluations),
                (PX_STOPPED_EVALUATIONS, max_evaluations)
            );
        }
        let result = run(px_minimize_options { gradient_tolerance: 10.0, ..defaults });
        assert!(
            result.stop_reason == PX_STOPPED_GRADIENT_TOLERANCE && result.gradient_norm <= 10.0
        );
        assert_eq!(
            run(px_minimize_options { loss_tolerance: 0.1, ..defaults }).stop_reason,
            PX_STOPPED_LOSS_TOLERANCE
        );
    }
}

#[test]
fn a_short_history_is_not_overrun() {
    let device = Device::open();
    let mut history = [px_iteration {
        struct_size: size_of::<px_iteration>(),
        loss: -1.0,
        gradient_norm: 0.0,
        seconds: 0.0,
    }; 4];
    let options = px_minimize_options {
        max_iterations: 6,
        history: history.as_mut_ptr(),
        history_capacity: 3,
        ..minimize_options()
    };
    let result = lbfgs(&device, PX_LINE_SEARCH_ARMIJO, 16).minimize(
        &device.vector(F64, &START),
        options,
        rosenbrock,
    );
    assert_eq!((result.iterations, result.history_count), (6, 3));
    assert!(history[2].loss > 0.0 && history[3].loss == -1.0);
}

#[test]
fn a_later_call_goes_on_where_the_last_ended() {
    let device = Device::open();
    for search in SEARCHES {
        let run = |calls: &[u64]| {
            let (optimizer, point) = (lbfgs(&device, search, 3), device.vector(F64, &START));
            for &max_iterations in calls {
                solve(
                    &optimizer,
                    &point,
                    px_minimize_options { max_iterations, ..minimize_options() },
                    rosenbrock,
                );
            }
            point.bits()
        };
        assert_eq!(run(&[2, 5, 3]), run(&[10]));
    }
}

#[test]
fn a_start_outside_the_domain_is_an_error() {
    let device = Device::open();
    let (optimizer, point) =
        (lbfgs(&device, PX_LINE_SEARCH_ARMIJO, 16), device.vector(F64, &[-1.0]));
    let (status, _) = optimizer.try_minimize(&point, minimize_options(), &mut |x| Ok(barrier(x)));
    device.expect_data_fault(status, &["not finite"]);
    assert_eq!(point.reals(), [-1.0]);
}

#[test]
fn a_model_is_fitted_until_no_step_helps() {
    let (device, network) =
        (Device::open(), Network::new(&[Input(2), Dense(0, 1, PX_UNARY_IDENTITY)]));
    let inputs = network.inputs(&device, F32, 8);
    let targets = device.vector(F32, &network.predict(&[2.0, -3.0, 0.5], &joined(&inputs)));
    let data = Data::new(inputs, targets, PX_LOSS_MSE);
    for search in SEARCHES {
        let (model, mut losses) = (network.build(&device, F32, 0), Vec::new());
        let result = model.watch_fit(
            &lbfgs(&device, search, 16),
            &data,
            fit_options(500, 2),
            &mut |progress| {
                losses.push(progress.loss);
                PX_OK
            },
        );
        assert_eq!(result.stop_reason, PX_STOPPED_NO_PROGRESS);
        assert!(losses.is_sorted_by(|a, b| a >= b) && result.evaluations > result.epochs);
        assert_eq!(result.loss, model.evaluate(&data).loss);
        expect_close("the weights", &model.weights(), &[2.0, -3.0, 0.5], 1e-5);
    }
}
