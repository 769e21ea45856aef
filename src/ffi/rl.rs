use super::arguments::*;
use super::device::open_device;
use super::guard::guard;
use super::operands::Holder;
use super::{px_bool, px_device, px_status, px_tensor, px_write_mode};
use crate::base::Result;
use crate::base::philox::Stream;
use crate::ops::WriteMode;
use crate::ops::rl::*;

/// For px_dqn_loss, px_policy_gradient_loss and px_ppo_loss. Each checks all fields, and uses its own.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_rl_loss_options {
    pub struct_size: usize,
    /// Of DQN. With 0, the default, an error `e` costs `e^2`. Otherwise it costs `e^2 / 2` up to this
    /// size, and `huber_delta * (|e| - huber_delta / 2)` beyond.
    pub huber_delta: f64,
    /// The bounds of PPO's ratio: from 0 to 1, and finite from 1 up; 0.8 and 1.2.
    pub clip_lower: f64,
    pub clip_upper: f64,
    /// Each row of a policy's loss is less this times the entropy of its distribution; 0.
    pub entropy_bonus: f64,
    /// With 1, a policy's returns or advantages become `(x - mean) / (deviation + 1e-8)` over the rows
    /// of the call, where the variance divides by the rows less one. A single row stays as it is. 0.
    pub normalize: px_bool,
    /// 0.
    pub reserved: u32,
}

growable!(px_rl_loss_options: 48);

fn defaults() -> px_rl_loss_options {
    let LossSettings { huber_delta, clip_lower, clip_upper, entropy_bonus, normalize } =
        LossSettings::default();
    px_rl_loss_options {
        struct_size: 0,
        huber_delta,
        clip_lower,
        clip_upper,
        entropy_bonus,
        normalize: normalize.into(),
        reserved: 0,
    }
}

/// Sets the defaults. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_rl_loss_options_init(
    options: *mut px_rl_loss_options,
    size: usize,
) -> px_status {
    guard("px_rl_loss_options_init", || {
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, defaults()) }
    })
}

/// The squared or Huber error between each row's target and its value of the action taken, times the
/// row's weight; `weights` may be NULL for ones.
///
/// Here and in the other losses of agents, `q` or `logits` is f32, f16 or bf16 with the actions along
/// its last axis. `actions` has an integer for each row, and one out of range is PX_ERROR_DATA. Other
/// operands with a number for each row have any float dtype. Each output may be NULL. `loss` is a
/// single element: the mean of `row_losses`, or 0 without rows. `gradient` is that of `loss`, and may
/// replace `q` or `logits` in place.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_dqn_loss(
    device: *mut px_device,
    q: Option<&px_tensor>,
    actions: Option<&px_tensor>,
    targets: Option<&px_tensor>,
    weights: Option<&px_tensor>,
    options: *const px_rl_loss_options,
    loss: Option<&px_tensor>,
    row_losses: Option<&px_tensor>,
    gradient: Option<&px_tensor>,
) -> px_status {
    guard("px_dqn_loss", || {
        let optionals = [weights, None, loss, row_losses, None, None, None, gradient];
        // SAFETY: a struct, as documented.
        unsafe { action_loss(device, Objective::Dqn, options, [q, actions, targets], optionals) }
    })
}

/// `out = rewards + gamma * q_eval[argmax q_select]` for each row of the next states' values, or only the
/// reward where `done` is not 0. That is double DQN when the online network selects and the target
/// network evaluates. `q_select` is like `q_eval`, or NULL to stand for it. `done` has any dtype, or is
/// NULL; set it where an episode terminated, not where a time limit cut it. `gamma` is from 0 to 1.
/// Shapes and dtypes are as for px_dqn_loss, and `out` may replace the rewards in place.
#[unsafe(no_mangle)]
pub extern "C" fn px_dqn_target(
    device: *mut px_device,
    rewards: Option<&px_tensor>,
    done: Option<&px_tensor>,
    q_select: Option<&px_tensor>,
    q_eval: Option<&px_tensor>,
    gamma: f64,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_dqn_target", || {
        let (device, mut held) = (open_device(device)?, Holder::default());
        device.launch(&DqnTarget {
            rewards: held.operand("rewards", rewards)?,
            done: held.optional("done", done)?,
            q_select: held.optional("q_select", q_select)?,
            q_eval: held.operand("q_eval", q_eval)?,
            gamma,
            out: held.operand("out", out)?,
        })
    })
}

/// `-log p(action) * return` for each row, where `p` is the softmax of its logits. A logit of -inf
/// masks an action that was not taken. `entropies` gets each row's. See px_dqn_loss for the rest.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_policy_gradient_loss(
    device: *mut px_device,
    logits: Option<&px_tensor>,
    actions: Option<&px_tensor>,
    returns: Option<&px_tensor>,
    options: *const px_rl_loss_options,
    loss: Option<&px_tensor>,
    row_losses: Option<&px_tensor>,
    entropies: Option<&px_tensor>,
    gradient: Option<&px_tensor>,
) -> px_status {
    guard("px_policy_gradient_loss", || {
        let inputs = [logits, actions, returns];
        let optionals = [None, None, loss, row_losses, entropies, None, None, gradient];
        // SAFETY: a struct, as documented.
        unsafe { action_loss(device, Objective::PolicyGradient, options, inputs, optionals) }
    })
}

/// `-min(ratio * advantage, clip(ratio) * advantage)` for each row, where the ratio is
/// `exp(log p(action) - old_log_probability)`. `clipped` is bool, and true where the second term is the
/// smaller, so that only the entropy has a gradient. A ratio exactly on a bound has half of its
/// gradient, as in PyTorch 2.16. See px_policy_gradient_loss for the rest.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_ppo_loss(
    device: *mut px_device,
    logits: Option<&px_tensor>,
    actions: Option<&px_tensor>,
    advantages: Option<&px_tensor>,
    old_log_probabilities: Option<&px_tensor>,
    options: *const px_rl_loss_options,
    loss: Option<&px_tensor>,
    row_losses: Option<&px_tensor>,
    entropies: Option<&px_tensor>,
    ratios: Option<&px_tensor>,
    clipped: Option<&px_tensor>,
    gradient: Option<&px_tensor>,
) -> px_status {
    guard("px_ppo_loss", || {
        let old = Some(required("old_log_probabilities", old_log_probabilities)?);
        let optionals = [None, old, loss, row_losses, entropies, ratios, clipped, gradient];
        // SAFETY: a struct, as documented.
        unsafe {
            action_loss(device, Objective::Ppo, options, [logits, actions, advantages], optionals)
        }
    })
}

/// Generalized advantages, for tensors of one shape in which time runs along `axis`:
///
///     error[t] = rewards[t] + gamma * next_values[t] - values[t]
///     advantages[t] = error[t] + gamma * lambda * advantages[t + 1]
///     returns[t] = advantages[t] + values[t]
///
/// `next_values[t]` is the value of the state that step `t` led to, before any reset. Where
/// `terminated` is not 0, it drops out, and so does `advantages[t + 1]`. Where `truncated` is not 0,
/// and at the last step, only the latter does. `gamma` and `lambda` are from 0 to 1.
///
/// `rewards` is f32, f16 or bf16, the two flags have any dtype, and the others any float dtype. All but
/// the rewards may be NULL, and an input is then zeros: without values, a `lambda` of 1 gives the
/// discounted returns.
#[unsafe(no_mangle)]
pub extern "C" fn px_gae(
    device: *mut px_device,
    rewards: Option<&px_tensor>,
    values: Option<&px_tensor>,
    next_values: Option<&px_tensor>,
    terminated: Option<&px_tensor>,
    truncated: Option<&px_tensor>,
    axis: i32,
    gamma: f64,
    lambda: f64,
    advantages: Option<&px_tensor>,
    returns: Option<&px_tensor>,
) -> px_status {
    guard("px_gae", || {
        let (device, mut held) = (open_device(device)?, Holder::default());
        let rewards = held.operand("rewards", rewards)?;
        device.launch(&Gae {
            rewards,
            values: held.optional("values", values)?,
            next_values: held.optional("next_values", next_values)?,
            terminated: held.optional("terminated", terminated)?,
            truncated: held.optional("truncated", truncated)?,
            axis: rewards.shape().axis(axis)?,
            gamma,
            lambda,
            advantages: held.optional("advantages", advantages)?,
            returns: held.optional("returns", returns)?,
        })
    })
}

/// `destination = tau * source + (1 - tau) * destination`, for floats of one shape and `tau` from 0
/// to 1. Elements that are equal stay exactly so, and a `tau` of 1 never reads the destination.
/// Small steps are lost in a destination of a half type, so keep it in f32, or use px_model_polyak_blend.
#[unsafe(no_mangle)]
pub extern "C" fn px_polyak_blend(
    device: *mut px_device,
    source: Option<&px_tensor>,
    tau: f64,
    destination: Option<&px_tensor>,
) -> px_status {
    guard("px_polyak_blend", || {
        let (device, mut held) = (open_device(device)?, Holder::default());
        let source = held.operand("source", source)?;
        device.launch(&PolyakBlend {
            source,
            tau,
            destination: held.operand("destination", destination)?,
            master: None,
            is_update: false,
            gate: None,
        })
    })
}

/// Draws an action from the softmax of each row of `logits`, which is f32, f16 or bf16. Row `i` takes
/// the f32 that px_random_uniform makes of draw `first + i`, and the first action at which the
/// cumulative probability exceeds it. An action whose logit is -inf is never drawn; a row with no other,
/// or with NaN or +inf, is PX_ERROR_DATA. `actions` has an integer for each row. `log_probabilities`,
/// which may be NULL, gets theirs in any float dtype.
#[unsafe(no_mangle)]
pub extern "C" fn px_sample_categorical(
    device: *mut px_device,
    seed: u64,
    stage: u32,
    item: u64,
    first: u64,
    logits: Option<&px_tensor>,
    actions: Option<&px_tensor>,
    log_probabilities: Option<&px_tensor>,
) -> px_status {
    guard("px_sample_categorical", || {
        let (device, mut held) = (open_device(device)?, Holder::default());
        device.launch(&SampleCategorical {
            stream: Stream::new(seed, stage, item),
            first,
            logits: held.operand("logits", logits)?,
            actions: held.operand("actions", actions)?,
            log_probabilities: held.optional("log_probabilities", log_probabilities)?,
        })
    })
}

/// `actions = tanh(mean + exp(log_std) * noise)`, for f32, f16 or bf16 of one shape. Fill `noise` with
/// px_random_normal, or pass NULL for zeros. `log_probabilities` gets the log-density of each row of the
/// last axis, in any float dtype; it includes the slope of tanh, and stays finite where an action has
/// rounded to 1. Either output may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn px_tanh_gaussian(
    device: *mut px_device,
    mean: Option<&px_tensor>,
    log_std: Option<&px_tensor>,
    noise: Option<&px_tensor>,
    actions: Option<&px_tensor>,
    log_probabilities: Option<&px_tensor>,
) -> px_status {
    guard("px_tanh_gaussian", || {
        tanh_gaussian(device, None, [mean, log_std, noise, actions, log_probabilities, None, None])
    })
}

/// The gradients of px_tanh_gaussian at the same noise, from those of its outputs, of which either may
/// be NULL for zeros. Each result may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn px_tanh_gaussian_backward(
    device: *mut px_device,
    mean: Option<&px_tensor>,
    log_std: Option<&px_tensor>,
    noise: Option<&px_tensor>,
    dactions: Option<&px_tensor>,
    dlog_probabilities: Option<&px_tensor>,
    mode: px_write_mode,
    dmean: Option<&px_tensor>,
    dlog_std: Option<&px_tensor>,
) -> px_status {
    guard("px_tanh_gaussian_backward", || {
        let tensors = [mean, log_std, noise, dactions, dlog_probabilities, dmean, dlog_std];
        tanh_gaussian(device, Some(decode("mode", mode)?), tensors)
    })
}

pub(super) unsafe fn read_loss_settings(
    options: *const px_rl_loss_options,
) -> Result<LossSettings> {
    // SAFETY: the caller passes a struct or NULL.
    let options = unsafe { read_struct("options", options, defaults()) }?;
    let px_rl_loss_options { huber_delta, clip_lower, clip_upper, entropy_bonus, .. } = options;
    known_flags("reserved", options.reserved.into(), 0)?;
    let normalize = boolean("normalize", options.normalize)?;
    Ok(LossSettings { huber_delta, clip_lower, clip_upper, entropy_bonus, normalize })
}

/// The operands are in the order of the op's fields.
#[inline(never)]
unsafe fn action_loss(
    device: *mut px_device,
    objective: Objective,
    options: *const px_rl_loss_options,
    [scores, actions, signals]: [Option<&px_tensor>; 3],
    [weights, old, loss, row_losses, entropies, ratios, clipped, gradient]: [Option<&px_tensor>; 8],
) -> Result {
    let (device, mut held, names) = (open_device(device)?, Holder::default(), objective.names());
    device.launch(&ActionLoss {
        objective,
        // SAFETY: the caller passes a struct or NULL.
        settings: unsafe { read_loss_settings(options) }?,
        scores: held.operand(names[0], scores)?,
        actions: held.operand("actions", actions)?,
        signals: held.operand(names[1], signals)?,
        weights: held.optional("weights", weights)?,
        old_log_probabilities: held.optional("old_log_probabilities", old)?,
        loss: held.optional("loss", loss)?,
        row_losses: held.optional("row_losses", row_losses)?,
        entropies: held.optional("entropies", entropies)?,
        ratios: held.optional("ratios", ratios)?,
        clipped: held.optional("clipped", clipped)?,
        gradient: held.optional("gradient", gradient)?,
        gradient_scale: None,
    })
}

#[inline(never)]
fn tanh_gaussian(
    device: *mut px_device,
    backward: Option<WriteMode>,
    [mean, log_std, noise, actions, log_probabilities, dmean, dlog_std]: [Option<&px_tensor>; 7],
) -> Result {
    let (device, mut held) = (open_device(device)?, Holder::default());
    let names = TanhGaussian::names(backward);
    device.launch(&TanhGaussian {
        mean: held.operand("mean", mean)?,
        log_std: held.operand("log_std", log_std)?,
        noise: held.optional("noise", noise)?,
        backward,
        actions: held.optional(names[0], actions)?,
        log_probabilities: held.optional(names[1], log_probabilities)?,
        dmean: held.optional("dmean", dmean)?,
        dlog_std: held.optional("dlog_std", dlog_std)?,
    })
}
