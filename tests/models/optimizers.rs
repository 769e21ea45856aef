//! GD, SGD, Adam and AdamW against their formulas.

use crate::prelude::*;

struct Reference {
    options: px_optimizer_options,
    weights: Vec<f64>,
    moments: Vec<(f64, f64)>,
    pending: Vec<Vec<f64>>,
    updates: u64,
    epochs: u64,
}

impl Reference {
    fn new(options: px_optimizer_options, weights: Vec<f64>) -> Self {
        Self {
            options,
            moments: vec![(0.0, 0.0); weights.len()],
            weights,
            pending: Vec::new(),
            updates: 0,
            epochs: 0,
        }
    }

    fn rate(&self) -> f64 {
        let (options, mut rate) = (&self.options, self.options.learning_rate);
        if self.updates < options.warmup_steps {
            rate *= (self.updates + 1) as f64 / options.warmup_steps as f64;
        } else if options.cosine_steps > 0 {
            let done = ((self.updates - options.warmup_steps) as f64 / options.cosine_steps as f64)
                .min(1.0);
            let share = (done * std::f64::consts::FRAC_PI_2).cos().powi(2);
            rate = share * rate + (1.0 - share) * options.min_learning_rate;
        }
        rate * options
            .decay_factor
            .powi(self.epochs.checked_div(options.decay_epochs).unwrap_or(0) as i32)
    }

    fn step(&mut self, gradient: Vec<f64>) {
        let (options, rate) = (self.options, self.rate());
        self.pending.push(gradient);
        if self.pending.len() < options.accumulation_steps as usize {
            return;
        }
        let pending = std::mem::take(&mut self.pending);
        let mean = |at: usize| {
            pending.iter().map(|gradient| gradient[at]).sum::<f64>() / pending.len() as f64
        };
        let gradient: Vec<_> = (0..self.weights.len()).map(mean).collect();
        let limit =
            if options.max_gradient_norm > 0.0 { options.max_gradient_norm } else { f64::INFINITY };
        // PyTorch's clip_grad_norm_ adds as much to the norm.
        let clipping = (limit / (dot(&gradient, &gradient).sqrt() + 1e-6)).min(1.0);
        self.updates += 1;
        let unbiased = |moment: f64, beta: f64| moment / (1.0 - beta.powi(self.updates as i32));

        for ((weight, (first, second)), slope) in
            self.weights.iter_mut().zip(&mut self.moments).zip(gradient)
        {
            let mut slope = slope * clipping;
            match options.method {
                PX_OPTIMIZER_ADAMW => *weight -= rate * options.weight_decay * *weight,
                _ => slope += options.weight_decay * *weight,
            }
            match options.method {
                PX_OPTIMIZER_GD => {
                    *first = options.momentum * *first - rate * slope;
                    *weight += *first;
                }
                PX_OPTIMIZER_SGD => {
                    *first = options.momentum * *first + slope;
                    *weight -= rate * *first;
                }
                _ => {
                    *first = options.beta1 * *first + (1.0 - options.beta1) * slope;
                    *second = options.beta2 * *second + (1.0 - options.beta2) * slope * slope;
                    *weight -= rate * unbiased(*first, options.beta1)
                        / (unbiased(*second, options.beta2).sqrt() + options.eps);
                }
            }
        }
    }
}

fn variants(method: px_optimizer_method) -> [px_optimizer_options; 9] {
    let base = px_optimizer_options { learning_rate: 0.05, ..optimizer_options(method) };
    [
        optimizer_options(method),
        px_optimizer_options { momentum: 0.0, beta1: 0.0, beta2: 0.5, eps: 0.1, ..base },
        px_optimizer_options { weight_decay: 0.3, ..base },
        px_optimizer_options { warmup_steps: 4, ..base },
        px_optimizer_options { warmup_steps: 2, cosine_steps: 5, min_learning_rate: 0.01, ..base },
        px_optimizer_options { decay_epochs: 2, decay_factor: 0.5, ..base },
        // About the norm of the test's gradients, so that only some are clipped.
        px_optimizer_options { max_gradient_norm: 6.8, ..base },
        px_optimizer_options { accumulation_steps: 3, ..base },
        px_optimizer_options {
            accumulation_steps: 2,
            max_gradient_norm: 1.0,
            weight_decay: 0.1,
            cosine_steps: 4,
            decay_epochs: 1,
            ..base
        },
    ]
}

#[test]
fn a_subnormal_momentum_counts_as_zero() {
    let device = Device::open();
    let options = px_optimizer_options {
        learning_rate: 1.0,
        momentum: 0.9,
        ..optimizer_options(PX_OPTIMIZER_GD)
    };
    let (optimizer, least) = (Optimizer::with(&device, options), f64::from(f32::MIN_POSITIVE));
    let [weights, gradient] =
        [[0.0; 2], [least, least / 2.0]].map(|values| device.reals(F32, &[2], Packed, &values));
    ok(px_optimizer_step(optimizer.0, gradient.arg(), weights.arg()));
    assert_eq!(weights.reals(), [-least, 0.0]);
}

#[test]
fn steps_follow_the_formulas() {
    let device = Device::open();
    for (dtype, layout) in [(F64, Packed), (F32, Padded)] {
        for (index, options) in FIRST_ORDER.into_iter().flat_map(variants).enumerate() {
            let (optimizer, weights) =
                (Optimizer::with(&device, options), device.random(dtype, &[5, 7], layout));
            let (mut reference, what) =
                (Reference::new(options, weights.reals()), format!("case {index}, {dtype:?}"));
            for call in 1..=10 {
                let gradient = device.random(dtype, &[5, 7], layout);
                let rate = optimizer.progress().learning_rate;
                expect_within(&what, &[rate], &[reference.rate()], 1e-15 * options.learning_rate);
                ok(px_optimizer_step(optimizer.0, gradient.arg(), weights.arg()));
                reference.step(gradient.reals());
                expect_close(&what, &weights.reals(), &reference.weights, 16.0 * dtype.roundoff());
                if call % 2 == 0 {
                    ok(px_optimizer_end_epoch(optimizer.0));
                    reference.epochs += 1;
                }
            }
            assert_eq!(
                (optimizer.progress().steps, optimizer.progress().epochs),
                (reference.updates, 5)
            );
        }
    }
}

#[test]
fn half_weights_keep_wide_state() {
    let device = Device::open();
    for dtype in [F16, Bf16] {
        let options =
            px_optimizer_options { learning_rate: 0.125, ..optimizer_options(PX_OPTIMIZER_ADAM) };
        // The square of the second gradient, and epsilon, are 0 in f16.
        let (weights, gradient) =
            (device.vector(dtype, &[1.0, 1.0]), device.vector(dtype, &[0.0, 1e-4]));
        ok(px_optimizer_step(Optimizer::with(&device, options).0, gradient.arg(), weights.arg()));
        assert_eq!(weights.reals(), [1.0, 0.875], "{dtype:?}");
    }
}

#[test]
fn a_model_steps_as_its_flat_vector_would() {
    let (device, network) = (Device::open(), Network::small());
    let data = network.data(&device, F64, 4, PX_LOSS_CROSS_ENTROPY);
    for method in FIRST_ORDER {
        let options = variants(method)[8];
        let [(stepped, own), (updated, other)] =
            [(); 2].map(|()| (network.build(&device, F64, 1), Optimizer::with(&device, options)));
        let mut reference = Reference::new(options, stepped.weights());
        for _ in 0..6 {
            assert_eq!(stepped.step(&own, &data), updated.differentiate(&data));
            reference.step(updated.gradient());
            ok(px_model_update(updated.0, other.0));
        }
        assert_eq!(stepped.weights(), updated.weights());
        expect_close("the weights", &stepped.weights(), &reference.weights, 1e-14);
    }
}

/// Neither decay nor the momentum of earlier steps may move them.
#[test]
fn frozen_parameters_stay_under_every_method() {
    let (device, network) = (Device::open(), Network::small());
    let data = network.data(&device, F32, 6, PX_LOSS_MSE);
    for method in METHODS {
        let weight_decay = if method == PX_OPTIMIZER_LBFGS { 0.0 } else { 0.1 };
        let (model, optimizer) = (
            network.randomized(&device, F32),
            Optimizer::with(
                &device,
                px_optimizer_options { weight_decay, ..optimizer_options(method) },
            ),
        );
        let moved_by_training = || {
            let before = model.weights();
            model.fit(&optimizer, &data, fit_options(2, 4));
            before
                .iter()
                .zip(model.weights())
                .map(|(before, after)| *before != after)
                .collect::<Vec<_>>()
        };
        assert_eq!(moved_by_training(), [true; 44]);
        ok(model.freeze(Some(c"layer1.weight"), 1));
        ok(model.freeze(Some(c"layer2"), 1));
        assert_eq!(
            moved_by_training(),
            (0..44).map(|at| (15..20).contains(&at)).collect::<Vec<_>>(),
            "method {method}"
        );
        ok(model.freeze(None, 1));
        refused(model.try_step(&optimizer, &data, None), PX_ERROR_STATE, &["frozen"]);
        ok(model.freeze(None, 0));
        assert_eq!(moved_by_training(), [true; 44]);
    }
}

#[test]
fn a_gradient_that_is_not_finite_changes_nothing() {
    let device = Device::open();
    for method in FIRST_ORDER {
        for accumulation_steps in [1, 2] {
            let options = px_optimizer_options { accumulation_steps, ..optimizer_options(method) };
            let (optimizer, weights) =
                (Optimizer::with(&device, options), device.random(F64, &[35], Packed));
            let mut reference = Reference::new(options, weights.reals());
            for (at, fault) in
                [(0, f64::NAN), (17, f64::INFINITY), (34, f64::NEG_INFINITY), (34, f64::NAN)]
            {
                let mut values = device.random_reals(35, -1.0, 1.0);
                ok(px_optimizer_step(
                    optimizer.0,
                    device.vector(F64, &values).arg(),
                    weights.arg(),
                ));
                reference.step(values.clone());
                values[at] = fault;
                device.expect_data_fault(
                    px_optimizer_step(
                        optimizer.0,
                        device.vector(F64, &values).arg(),
                        weights.arg(),
                    ),
                    &["not finite"],
                );
                expect_close("the weights", &weights.reals(), &reference.weights, 1e-14);
            }
        }
    }
}

#[test]
fn the_rate_can_be_replaced_and_the_state_reset() {
    let device = Device::open();
    let (optimizer, weights, gradient) = (
        Optimizer::new(&device, PX_OPTIMIZER_SGD),
        device.vector(F64, &[1.0]),
        device.vector(F64, &[2.0]),
    );
    ok(px_optimizer_set_learning_rate(optimizer.0, 0.25));
    refused(
        px_optimizer_set_learning_rate(optimizer.0, f64::NAN),
        PX_ERROR_ARGUMENT,
        &["learning_rate"],
    );
    ok(px_optimizer_step(optimizer.0, gradient.arg(), weights.arg()));
    assert_eq!(weights.reals(), [0.5]);
    let (longer, slopes) = (device.vector(F64, &[1.0, 2.0]), device.vector(F64, &[4.0, 4.0]));
    refused(
        px_optimizer_step(optimizer.0, slopes.arg(), longer.arg()),
        PX_ERROR_STATE,
        &["2 parameters"],
    );
    ok(px_optimizer_reset(optimizer.0));
    ok(px_optimizer_step(optimizer.0, slopes.arg(), longer.arg()));
    assert_eq!((longer.reals(), optimizer.progress().steps), (vec![0.0, 1.0], 1));
}

#[test]
fn first_order_methods_minimize_a_callback() {
    let device = Device::open();
    let bowl = |x: &[f64]| (0.5 * dot(x, x), x.to_vec());
    for method in FIRST_ORDER {
        let options = variants(method)[5];
        let (optimizer, point) =
            (Optimizer::with(&device, options), device.vector(F64, &[1.0, -2.0]));
        let result = optimizer.minimize(
            &point,
            px_minimize_options { max_iterations: 6, ..minimize_options() },
            bowl,
        );
        let mut reference = Reference::new(options, vec![1.0, -2.0]);
        for _ in 0..6 {
            reference.step(reference.weights.clone());
            reference.epochs += 1;
        }
        expect_close("the point", &point.reals(), &reference.weights, 1e-14);
        assert_eq!(
            (result.stop_reason, result.iterations, result.evaluations, result.loss),
            (PX_STOPPED_ITERATIONS, 6, 7, bowl(&point.reals()).0)
        );
        let (status, _) =
            optimizer.try_minimize(&point, minimize_options(), &mut |x| Ok((f64::NAN, x.to_vec())));
        device.expect_data_fault(status, &["loss", "not finite"]);
        expect_close("the point", &point.reals(), &reference.weights, 1e-14);
    }
}
