use super::arguments::*;
use super::device::open_device;
use super::guard::guard;
use super::operands::Holder;
use super::{px_bool, px_device, px_status, px_tensor, px_write_mode};
use crate::base::Result;
use crate::base::philox::Stream;
use crate::ops::WriteMode;
use crate::ops::rl::*;

/// The options of px_dqn_loss, px_policy_gradient_loss and px_ppo_loss. Each function validates all
/// fields, and uses only those that apply to it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_rl_loss_options {
    pub struct_size: usize,
    /// The threshold of DQN's Huber loss. If it is 0, an error `e` costs `e^2`. Otherwise the error
    /// costs `e^2 / 2` up to this magnitude, and `huber_delta * (|e| - huber_delta / 2)` beyond it.
    /// Default: 0.
    pub huber_delta: f64,
    /// The lower bound to which PPO clips the probability ratio, from 0 to 1. Default: 0.8.
    pub clip_lower: f64,
    /// The upper bound to which PPO clips the probability ratio. It must be finite and at least 1.
    /// Default: 1.2.
    pub clip_upper: f64,
    /// The weight of the entropy bonus. This value times the entropy of a row's distribution is
    /// subtracted from that row's policy loss. Default: 0.
    pub entropy_bonus: f64,
    /// Whether to normalize a policy's returns or advantages to `(x - mean) / (deviation + 1e-8)`
    /// over the rows of the call. The deviation comes from the unbiased variance. A single row is
    /// left unchanged. Default: 0.
    pub normalize: px_bool,
    /// Reserved. Must be 0.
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

/// Fills `options` with the default values. `size` is `sizeof *options`.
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

/// Computes the DQN loss: the squared or Huber error between each row's target and its Q-value for
/// the action taken, times the row's weight. `weights` may be NULL, which means ones.
///
/// The following holds for all reinforcement learning losses. `q` or `logits` is f32, f16 or bf16,
/// with the actions along its last axis. `actions` has an integer for each row, and the call fails
/// with PX_ERROR_DATA if one is out of range. Other operands with one number per row may have any
/// float dtype. Each output may be NULL. `loss` is a single element, which receives the mean of
/// `row_losses`, or 0 if there are no rows. `gradient` receives the gradient of `loss`, and may
/// overwrite `q` or `logits`.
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

/// Computes DQN's target for each row of the next states' Q-values:
/// `out = rewards + gamma * q_eval[argmax q_select]`, or just the reward where `done` is nonzero.
/// For double DQN, pass the online network's values as `q_select`, and the target network's as
/// `q_eval`.
///
/// `q_select` has the shape and dtype of `q_eval`, or is NULL to use `q_eval` for both. `done` has
/// any dtype, or is NULL. Set it where an episode terminated, but not where a time limit truncated
/// it. `gamma` is from 0 to 1. Shapes and dtypes follow the rules of px_dqn_loss, and `out` may
/// overwrite `rewards`.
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

/// Computes the policy gradient loss, `-log p(action) * return`, for each row, where `p` is the
/// softmax of the row's logits. A logit of -inf masks an action that was not taken. `entropies`
/// receives the entropy of each row. See px_dqn_loss for the other operands.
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

/// Computes PPO's clipped loss, `-min(ratio * advantage, clip(ratio) * advantage)`, for each row,
/// where the ratio is `exp(log p(action) - old_log_probability)`. `clipped` is a bool tensor that is
/// set to true where the second term is smaller, so that only the entropy has a gradient. A ratio
/// that lies exactly on a bound gets half of its gradient, as in PyTorch 2.16. See
/// px_policy_gradient_loss for the other operands.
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

/// Computes generalized advantage estimates (GAE). All tensors have the same shape, and time runs
/// along `axis`:
///
///     error[t] = rewards[t] + gamma * next_values[t] - values[t]
///     advantages[t] = error[t] + gamma * lambda * advantages[t + 1]
///     returns[t] = advantages[t] + values[t]
///
/// `next_values[t]` is the value of the state that step `t` led to, before any reset. Where
/// `terminated` is nonzero, the terms with `next_values[t]` and `advantages[t + 1]` are both
/// dropped. Where `truncated` is nonzero, and at the last step, only the term with
/// `advantages[t + 1]` is dropped. `gamma` and `lambda` are from 0 to 1.
///
/// `rewards` is f32, f16 or bf16. `terminated` and `truncated` may have any dtype, and the other
/// tensors any float dtype. Every tensor except `rewards` may be NULL, which for an input means
/// zeros. Without values, a `lambda` of 1 gives the discounted returns.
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

/// Computes the soft update `destination = tau * source + (1 - tau) * destination`. The tensors hold
/// floats and have the same shape, and `tau` is from 0 to 1. Elements that are equal in both tensors
/// stay exactly equal. If `tau` is 1, `destination` is not read. A half-precision destination loses
/// small updates to rounding, so keep it in f32, or use px_model_polyak_blend.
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

/// Samples an action from the softmax of each row of `logits`, which is f32, f16 or bf16. Row `i`
/// uses the f32 that px_random_uniform produces for draw `first + i`, and picks the first action
/// whose cumulative probability exceeds that number. An action whose logit is -inf is never sampled.
/// Fails with PX_ERROR_DATA if a row contains only -inf, or contains NaN or +inf. `actions` receives
/// an integer for each row. `log_probabilities` receives the log-probabilities of those actions in
/// any float dtype, and may be NULL.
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

/// Samples from a tanh-squashed Gaussian policy: `actions = tanh(mean + exp(log_std) * noise)`.
/// These tensors have the same shape, and are f32, f16 or bf16. Fill `noise` with px_random_normal,
/// or pass NULL for zeros. `log_probabilities` receives the log-density of each row of the last
/// axis, in any float dtype. The density includes the correction for the slope of tanh, and stays
/// finite where an action rounds to 1. Either output may be NULL.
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

/// Computes the gradients of px_tanh_gaussian for the same `noise`. `dactions` and
/// `dlog_probabilities` are the gradients of its outputs, and either may be NULL, which means zeros.
/// Each of `dmean` and `dlog_std` may be NULL.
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
