//! The losses of reinforcement learning on a model, and its target network.

use crate::prelude::*;

const LOSSES: [px_loss; 3] = [PX_LOSS_DQN, PX_LOSS_POLICY_GRADIENT, PX_LOSS_PPO];
const ROWS: usize = 9;

fn network(device: &Device, dtype: Dtype, seed: u64) -> Model {
    let model = Model::new(device, dtype, seed);
    let hidden = model.dense(c"hidden", model.input(&[4]), 5, PX_UNARY_TANH);
    model.dense(c"scores", hidden, 3, PX_UNARY_IDENTITY);
    model
}

fn unusual_options() -> px_rl_loss_options {
    let usual = defaults(px_rl_loss_options_init);
    px_rl_loss_options {
        huber_delta: 0.5,
        clip_upper: 1.1,
        entropy_bonus: 0.2,
        normalize: 1,
        ..usual
    }
}

fn set_options(model: &Model, options: *const px_rl_loss_options) -> px_status {
    // SAFETY: a struct or NULL.
    unsafe { px_model_set_rl_loss_options(model.0, options) }
}

fn experience(device: &Device, loss: px_loss) -> Data {
    let states = vec![device.random(F32, &[ROWS, 4], Packed)];
    let data = Data::new(states, device.uniform(I32, &[ROWS], Packed, 0.0, 3.0), loss)
        .with_targets([device.random(F64, &[ROWS, 1], Packed)]);
    match loss {
        PX_LOSS_PPO => data.with_targets([device.uniform(F32, &[ROWS], Strided, -1.5, -0.7)]),
        _ => data,
    }
}

/// The loss and the gradient, by the op between the model's two passes.
fn by_the_op(
    device: &Device,
    model: &Model,
    data: &Data,
    options: px_rl_loss_options,
) -> (f64, Vec<f64>) {
    let (scores, loss) = (model.outputs(device, ROWS), device.poisoned(F64, &[], Packed));
    ok(model.try_forward(data.views(), 0, &views(&scores)));
    let (on, x, out) = (device.handle, scores[0].arg(), loss.arg());
    let [actions, signals, old] = [0, 1, 2].map(|index| data.target_views().get(index));
    // SAFETY: the options are a struct.
    ok(unsafe {
        match data.loss {
            PX_LOSS_DQN => px_dqn_loss(on, x, actions, signals, None, &options, out, None, x),
            PX_LOSS_PPO => {
                px_ppo_loss(on, x, actions, signals, old, &options, out, None, None, None, None, x)
            }
            _ => px_policy_gradient_loss(on, x, actions, signals, &options, out, None, None, x),
        }
    });
    ok(model.backward(&views(&scores), PX_OVERWRITE, &[]));
    (loss.reals()[0], model.gradient())
}

#[test]
fn a_models_loss_is_the_op_with_the_options_of_the_moment() {
    let device = Device::open();
    for loss in LOSSES {
        let (model, data) = (network(&device, F32, 1), experience(&device, loss));
        for options in [defaults(px_rl_loss_options_init), unusual_options()] {
            ok(set_options(&model, &options));
            let (value, gradient) = by_the_op(&device, &model, &data, options);
            assert_eq!(model.differentiate(&data), value);
            // An evaluation weighs each batch's mean by its rows, which rounds.
            assert_eq!(model.evaluate(&data).loss, value * ROWS as f64 / ROWS as f64);
            expect_close("the gradient", &model.gradient(), &gradient, 1e-6);
        }
        assert_eq!(model.summary().plans_compiled, 3);
    }
}

#[test]
fn half_precisions_give_nearly_the_same_gradient() {
    let device = Device::open();
    for loss in LOSSES {
        let (model, data) = (network(&device, F32, 1), experience(&device, loss));
        let wide = px_rl_loss_options { clip_lower: 0.0, clip_upper: 100.0, ..unusual_options() };
        ok(set_options(&model, &wide));
        model.differentiate(&data);
        let expected = model.gradient();
        for (precision, tolerance) in [(PX_PRECISION_BF16, 3e-2), (PX_PRECISION_F16, 4e-3)] {
            ok(px_model_set_precision(model.0, precision));
            model.differentiate(&data);
            expect_same_map("the gradient", &model.gradient(), &expected, tolerance);
        }
    }
}

/// In one batch of all rows, their order changes nothing but the rounding.
#[test]
fn a_fit_keeps_each_row_with_all_of_its_targets() {
    let device = Device::open();
    let data = experience(&device, PX_LOSS_PPO);
    let [whole, shuffled] = [(ROWS as u64, 1), (3, 3)].map(|(batch_size, accumulation_steps)| {
        let model = network(&device, F32, 1);
        let options = px_optimizer_options {
            accumulation_steps,
            learning_rate: 0.1,
            ..optimizer_options(PX_OPTIMIZER_SGD)
        };
        let validated = px_fit_options {
            validation_inputs: data.views().as_ptr(),
            validation_targets: data.target_views().as_ptr(),
            ..fit_options(2, batch_size)
        };
        let before = model.evaluate(&data).loss;
        let progress = model.fit(&Optimizer::with(&device, options), &data, validated);
        assert!(
            progress.validation_loss == model.evaluate(&data).loss
                && progress.validation_loss < before
        );
        model.weights()
    });
    expect_close("the weights", &shuffled, &whole, 1e-6);
}

#[test]
fn clones_and_checkpoints_keep_the_options() {
    let (device, folder) = (Device::open(), tempfile::tempdir().unwrap());
    let (model, data) = (network(&device, F32, 1), experience(&device, PX_LOSS_PPO));
    let (path, usual) = (folder.path().join("agent.safetensors"), model.evaluate(&data).loss);
    ok(set_options(&model, &unusual_options()));
    ok(model.save(None, &path));
    let expected = model.evaluate(&data).loss;
    assert_ne!(expected, usual);
    for copy in [model.clone_to(&device), Model::load(&device, &path).0] {
        assert_eq!(copy.evaluate(&data).loss, expected);
        ok(set_options(&copy, null()));
        assert_eq!(copy.evaluate(&data).loss, usual);
    }
}

#[test]
fn bad_experience_is_named_and_changes_no_weight() {
    let device = Device::open();
    let (model, adam) = (network(&device, F32, 1), Optimizer::new(&device, PX_OPTIMIZER_ADAM));
    let before = model.weights();
    let step = |model: &Model, actions: Tensor, returns: &[usize]| {
        let data =
            Data::new(vec![device.random(F32, &[2, 4], Packed)], actions, PX_LOSS_POLICY_GRADIENT);
        model.try_step(&adam, &data.with_targets([device.random(F32, returns, Packed)]), None)
    };
    let actions = |dtype, last| device.vector(dtype, &[0.0, last]);
    refused(step(&model, actions(F32, 1.0), &[2]), PX_ERROR_DTYPE, &["actions has dtype f32"]);
    refused(
        step(&model, actions(I64, 1.0), &[2, 3]),
        PX_ERROR_SHAPE,
        &["returns has shape [2, 3]"],
    );
    refused(step(&network(&device, F64, 1), actions(I64, 1.0), &[2]), PX_ERROR_DTYPE, &["f64"]);
    device.expect_data_fault(step(&model, actions(I64, 3.0), &[2]), &["action 3 is out of range"]);
    for (loss, words) in [(PX_LOSS_PPO, "2, expected 3"), (PX_LOSS_MSE, "2, expected 1")] {
        let mut data = experience(&device, PX_LOSS_DQN);
        data.loss = loss;
        refused(model.try_step(&adam, &data, None), PX_ERROR_ARGUMENT, &["target_count", words]);
    }
    let crossed = px_rl_loss_options { clip_lower: 1.2, ..unusual_options() };
    refused(set_options(&model, &crossed), PX_ERROR_ARGUMENT, &["clip_lower is 1.2"]);
    assert_eq!(model.weights(), before);
}

#[test]
fn a_target_network_follows_its_source() {
    let device = Device::open();
    for (dtype, precision) in [(F64, PX_PRECISION_FULL), (F32, PX_PRECISION_BF16)] {
        let [target, source] =
            [1, 2].map(|seed| network(&device, dtype, seed).with_precision(precision));
        let states = [device.random(F32, &[2, 4], Packed)];
        let (old, new) = (target.weights(), source.weights());
        ok(px_model_polyak_blend(target.0, source.0, 0.25));
        ok(px_model_polyak_blend(target.0, target.0, 0.25));
        let expected: Vec<_> =
            old.iter().zip(&new).map(|(old, new)| 0.75 * old + 0.25 * new).collect();
        expect_close("the weights", &target.weights(), &expected, 4.0 * dtype.roundoff());

        // A clone has lent no parameters, so only the blend can renew its working copy.
        let target = target.clone_to(&device);
        assert_ne!(target.predict(&device, &states), source.predict(&device, &states));
        ok(px_model_polyak_blend(target.0, source.0, 1.0));
        assert_eq!(target.predict(&device, &states), source.predict(&device, &states));
        assert_eq!(source.weights(), new);
    }
}

#[test]
fn a_blend_refuses_what_does_not_fit() {
    let (device, other) = (Device::open(), Device::open());
    let (model, foreign, small) =
        (network(&device, F32, 1), network(&other, F32, 2), Model::new(&device, F32, 0));
    small.dense(c"only", small.input(&[4]), 3, PX_UNARY_IDENTITY);
    refused(px_model_polyak_blend(model.0, model.0, 1.5), PX_ERROR_ARGUMENT, &["tau is 1.5"]);
    refused(px_model_polyak_blend(model.0, foreign.0, 0.5), PX_ERROR_WRONG_DEVICE, &["source"]);
    refused(px_model_polyak_blend(model.0, small.0, 0.5), PX_ERROR_SHAPE, &["[[3, 4], [3]]"]);
    refused(px_model_polyak_blend(model.0, null_mut(), 0.5), PX_ERROR_ARGUMENT, &["source"]);
}
