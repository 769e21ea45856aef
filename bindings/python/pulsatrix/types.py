# Generated from include/pulsatrix.h; `make header` renews it.
"""The names of constants, the keywords of options, and results."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

from numpy.typing import ArrayLike

from pulsatrix._node import Node as Node


class SupportsDlpack(Protocol):
    """A tensor of this library or of another."""

    @property
    def __dlpack__(self) -> Any: ...


Operand: TypeAlias = SupportsDlpack | ArrayLike
Operands: TypeAlias = Operand | tuple[Operand, ...]
"""A tuple stands for several."""
FilePath: TypeAlias = str | os.PathLike[str]

LogLevel: TypeAlias = Literal["warning", "info"]

DeviceKind: TypeAlias = Literal["cpu", "cuda", "hip", "metal", "vulkan"]
"""- metal: Available on Apple systems, in a build with the cargo feature `metal`. It supports
only copies without a change of dtype, `ops.fill`, `ops.philox_fill` and `ops.field_solve`.
Its buffers have no address, and are in device or host memory.

- vulkan: The Metal back end as it runs on systems other than Apple's, with the same cargo
feature and limits.
"""

SimdLevel: TypeAlias = Literal["auto", "portable", "avx2", "avx512", "neon", "amx"]
"""- auto: The best level that the processor supports.

- avx2: AVX2 with FMA.

- amx: AVX-512, and Intel's AMX for matrix products and convolutions. It needs Linux.
"""

MemoryKind: TypeAlias = Literal["device", "host", "pinned", "managed"]
"""- device: Device memory. The host cannot access a GPU's device memory directly.

- host: Pageable host memory. GPU ops reject it, but `ops.copy`, `Tensor.__setitem__` and
`Tensor.numpy` accept it.

- pinned: Pinned host memory, which the GPU can also access. `ops.copy` is asynchronous for
it, so synchronize before you access it from the host.

- managed: Managed memory, which migrates between host and GPU on demand. Synchronize before
you access it from the host.
"""

DeviceCriterion: TypeAlias = Literal["compute", "bandwidth"]

Dtype: TypeAlias = Literal[
    "f32", "f64", "f16", "bf16", "i8", "u8", "i32", "i64", "u64", "bool", "f8e4m3"
]
"""- bool: One byte, where any nonzero value is true.

- f8e4m3: An 8-bit float with 4 exponent bits and 3 significand bits. Its largest value is
448, and it has NaN but no infinity. It is a storage type, which can be copied, filled,
gathered and passed to `ops.linear`. A cast to it rounds to nearest and saturates, also for
infinity.
"""

WriteMode: TypeAlias = Literal["overwrite", "accumulate"]
"""- overwrite: The results replace the old values, which are never read.

- accumulate: The results are added to the old values.
"""

UnaryOp: TypeAlias = Literal[
    "identity",
    "neg",
    "abs",
    "square",
    "sqrt",
    "exp",
    "ln",
    "relu",
    "sigmoid",
    "tanh",
    "silu",
    "softplus",
    "gelu",
    "gelu_tanh",
    "erf",
    "leaky_relu",
    "elu",
    "hard_sigmoid",
    "hard_swish",
    "sin",
    "cos",
]
"""- identity: Accepts any dtype. As an activation, it means no activation.

- neg: Also accepts integers.

- abs: Also accepts integers.

- square: Also accepts integers.

- relu: Also accepts integers.

- leaky_relu: Leaky ReLU with a negative slope of 0.01. `Model.leaky_relu` accepts any slope.

- elu: ELU with an alpha of 1. `Model.elu` accepts any alpha.

- hard_sigmoid: `x / 6 + 1 / 2`, clipped to the range from 0 to 1.

- hard_swish: `x` times its hard sigmoid.
"""

BinaryOp: TypeAlias = Literal["add", "sub", "mul", "div", "min", "max", "pow"]
"""- div: Integer division rounds toward zero, and raises `DataError` for a zero divisor.

- min: The minimum, which propagates NaN. For bool it is the logical "and".

- max: The maximum, which propagates NaN. For bool it is the logical "or".

- pow: `a` to the power of `b`, with the special cases of C's `pow`.
"""

CompareOp: TypeAlias = Literal["eq", "ne", "lt", "le", "gt", "ge"]

ReduceOp: TypeAlias = Literal["sum", "prod", "min", "max", "mean", "argmin", "argmax"]
"""- mean: With an integer output, the result is the exact mean rounded toward zero."""

MathMode: TypeAlias = Literal["exact", "tf32"]
"""- tf32: Allows a device with tensor cores to round f32 inputs to TF32. The CPU keeps the
precision of f32, but then multiplies as a model does, which rounds differently with AMX, and
on AMD's Zen 3 and Zen 5.
"""

Pairing: TypeAlias = Literal["halves", "neighbours"]
"""- halves: Channels `i` and `i + n / 2`, as in the Llama of transformers.

- neighbours: Channels `2 i` and `2 i + 1`, as in RoFormer and GPT-J.
"""

PoolOp: TypeAlias = Literal["max", "average", "global_average"]
"""- max: Max pooling, which ignores the padding. NaN counts as the largest value, and ties go
to the first element in row-major order.

- average: Average pooling, in which the padding counts as zeros.

- global_average: The average over each whole image, which gives a height and width of 1. It
takes no options.
"""

Cell: TypeAlias = Literal["rnn_tanh", "rnn_relu", "lstm", "gru"]
"""- rnn_tanh: An RNN cell with tanh, which has one gate. See `ops.rnn_cell`.

- rnn_relu: An RNN cell with ReLU, which has one gate. See `ops.rnn_cell`.

- lstm: An LSTM cell, which has four gates. See `ops.lstm_cell`.

- gru: A GRU cell, which has three gates. See `ops.gru_cell`.
"""

LrpGate: TypeAlias = Literal["none", "positive", "negative"]

LrpRule: TypeAlias = Literal["epsilon", "gamma", "alpha_beta", "z_plus", "z_box", "flat"]
"""- epsilon: Each term is the input times its weight, `x w`.

- gamma: Terms that have the sign of the output are weighted by `1 + gamma`.

- alpha_beta: The positive terms share `alpha` times the relevance, and the negative terms
share `-beta` times the relevance.

- z_plus: The positive terms share all of the relevance.

- z_box: The rule for bounded inputs, such as pixels. Each term is `(x - low) max(w, 0) + (x
- high) min(w, 0)`, and the bias is ignored.

- flat: Every term is 1, and the bias is ignored.
"""

Quantization: TypeAlias = Literal[
    "none", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k"
]
"""- q8_0: 8.5 bits per weight, with almost no loss of accuracy.

- q4_0: 4.5 bits per weight. This is the fastest and least accurate format.

- q4_1: 5 bits per weight.

- q5_0: 5.5 bits per weight.

- q5_1: 6 bits per weight.

- q4_k: 4.5 bits per weight, and more accurate than Q4_0.

- q5_k: 5.5 bits per weight.

- q6_k: 6.56 bits per weight.
"""

LogicOp: TypeAlias = Literal["and", "or", "not"]
"""- not: `1 - a` under every t-norm. It has no second operand, and passes relevance through
unchanged.
"""

TNorm: TypeAlias = Literal["product", "lukasiewicz", "godel"]
"""- product: "And" is `a b`, and distributes relevance by the bilinear rule. "Or" is `a + b - a
b`, and its operands get the shares `a (2 - b) / 2` and `b (2 - a) / 2`, divided by the
stabilized result.

- lukasiewicz: "And" is `max(0, a + b - 1)`, and "or" is `min(1, a + b)`. Their gradients are
0 where `a + b` is 1. The operands get the shares `a` and `b` of the relevance, divided by
their stabilized sum. An "and" that is 0 passes on no relevance.

- godel: "And" is `min(a, b)`, and "or" is `max(a, b)`. In a tie, each operand gets half of
the gradient. The selected operand gets all relevance, and in a tie that is `a`.
"""

Precision: TypeAlias = Literal["full", "tf32", "bf16", "f16"]
"""- full: Computes in the model's dtype.

- tf32: Dense layers and convolutions multiply as in the math mode "tf32".

- bf16: Mixed precision with bf16. The activations are bf16, and so is a working copy of the
parameters, which is refreshed whenever they may have changed. Sums are accumulated in f32,
and custom ops receive f32.

- f16: Mixed precision as for bf16, but with f16 and dynamic loss scaling. The loss is
multiplied by a scale, and the gradients are divided by it. If a gradient overflows, the
update is skipped and the scale is halved. The scale starts at 65536, and doubles after 2000
successful updates.
"""

PadMode: TypeAlias = Literal["constant", "reflect", "replicate", "circular"]
"""- constant: Pads with a constant: `value a b c value`.

- reflect: Mirrors the input: `b a b c b`. The padding must be less than the size of the
axis.

- replicate: Repeats the edge: `a a b c c`.

- circular: Wraps around: `c a b c a`.
"""

ResizeMode: TypeAlias = Literal["nearest", "bilinear", "bicubic"]
"""- bilinear: For an input of shape (batch, channels, length), this is linear interpolation."""

OptimizerMethod: TypeAlias = Literal["gd", "sgd", "adam", "adamw", "lbfgs"]
"""- gd: Full-batch gradient descent: `v = momentum * v - rate * g; w += v`. A fit uses all rows
in each step.

- sgd: Stochastic gradient descent as in PyTorch: `v = momentum * v + g; w -= rate * v`.

- adam: Adam. The bias correction counts the updates of each parameter separately, so a layer
can be unfrozen at any time.

- lbfgs: L-BFGS. A line search finds the step size, so the learning rate is ignored, and
schedules, clipping, weight decay and accumulation are errors. A fit uses all rows in each
step.
"""

LineSearch: TypeAlias = Literal["armijo", "strong_wolfe"]

StopReason: TypeAlias = Literal[
    "not_yet",
    "iterations",
    "evaluations",
    "gradient_tolerance",
    "loss_tolerance",
    "no_progress",
    "callback",
    "end_token",
    "context",
    "patience",
    "string",
    "request",
]
"""- not_yet: The call is still running.

- iterations: The call reached its limit of iterations, epochs or tokens.

- no_progress: L-BFGS found no better point, even along the gradient: usually a minimum, to
within rounding.

- end_token: The model generated an end-of-text token.

- context: The model's context is full.

- patience: The validation loss did not improve for `patience` epochs.

- string: The generated text reached one of the stop strings.

- request: The `stop` flag in the generation's options was set.
"""

Loss: TypeAlias = Literal[
    "mse",
    "cross_entropy",
    "bce_with_logits",
    "dqn",
    "policy_gradient",
    "ppo",
    "l1",
    "huber",
    "per_output",
]
"""- mse: The loss of `ops.mse_loss`: half the sum of each sample's squared errors, averaged
over the batch. PyTorch's mse_loss averages over all elements instead. The targets may have
any dtype. They have the output's shape, but may omit a last axis of size 1.

- cross_entropy: The loss of `ops.cross_entropy`, on logits. The targets are integer classes
or `constants.IGNORE_INDEX`. The classes lie along the output's last axis, unless the output
consists of images, as a convolution's does. In that case the classes are the channels, and
the targets have shape (batch, height, width). Float targets with the output's shape are
class probabilities.

- bce_with_logits: The loss of `ops.bce_with_logits`, with targets as for "mse".

- dqn: The loss of `ops.dqn_loss`. It takes two target tensors: the actions, and the targets
for their Q-values. For this loss, "policy_gradient" and "ppo", each target tensor has one
element per row of the output, and `Model.set_rl_loss_options` sets the options.

- policy_gradient: The loss of `ops.policy_gradient_loss`. It takes two target tensors: the
actions and the returns.

- ppo: The loss of `ops.ppo_loss`. It takes three target tensors: the actions, the advantages
and the old log-probabilities.

- l1: The mean absolute error over all elements, with targets as for "mse".

- huber: PyTorch's huber_loss, averaged over all elements, with targets as for "mse".

- per_output: The weighted sum of the losses set with `Model.set_output_loss`. It takes one
target tensor for each output that has a loss, in the order of the outputs. The reported
accuracy is that of the first such output.
"""

Reduction: TypeAlias = Literal["default", "mean", "sum"]
"""- default: The mean, except that "mse" is half the sum of each sample's squared errors,
averaged over the batch.

- mean: The mean as PyTorch computes it, also for "mse".

- sum: The sum over the batch, as in PyTorch. An evaluation returns the sum over all its
rows. A fit reports the mean of its batches' sums. Gradients are still averaged across
accumulation steps and across ranks.
"""

ExplainMethod: TypeAlias = Literal[
    "auto",
    "epsilon",
    "epsilon_plus",
    "epsilon_plus_flat",
    "epsilon_gamma_box",
    "epsilon_alpha2_beta1",
    "attn_lrp",
    "cp_lrp",
    "gradient",
    "input_times_gradient",
    "integrated_gradients",
    "cp_lrp_gamma",
    "grad_cam",
    "smooth_grad",
    "occlusion",
    "most_faithful",
]
"""- auto: Chooses a method from the layers that lead to the output: CP-LRP with gamma if there
is a convolution, or else AttnLRP if there is an embedding, attention or SwiGLU, or else
epsilon. If `avoid_lrp` or a custom op rules out LRP, it chooses Grad-CAM for images,
integrated gradients for other inputs, and occlusion if a custom op has no gradient. If
`rules` contains a box or flat rule, it chooses a composite.

- epsilon: A composite in which convolutions also use the epsilon rule.

- epsilon_plus: A composite in which convolutions use the z-plus rule.

- epsilon_plus_flat: A composite in which convolutions use the z-plus rule, and the first
dense layer or convolution uses the flat rule.

- epsilon_gamma_box: A composite in which the first convolution uses the box rule, and the
other convolutions use the gamma rule.

- epsilon_alpha2_beta1: A composite in which convolutions use the alpha-beta rule, with an
alpha of 2 and a beta of 1.

- attn_lrp: AttnLRP: the input times a modified gradient. An activation's derivative is
replaced by `f(x) / x`, a norm's divisor is treated as a constant, and a product of two
activations gives half of the relevance to each. Attention gives a quarter each to the
queries and the keys, and half to the values.

- cp_lrp: CP-LRP, which works like AttnLRP, except that attention gives all relevance to the
values, and a product gives all relevance to the factor that is gated. The gate is the factor
that comes from a sigmoid, or else the one that is broadcast, or else the one that comes from
an activation, or else the first.

- integrated_gradients: Integrates the gradient along the straight line from the baselines to
the inputs, by the trapezoid rule.

- cp_lrp_gamma: CP-LRP in which convolutions use the gamma rule with `conv_gamma`, and dense
layers use it with `dense_gamma`. The gamma rule is not applied to attention's input and
output projections, or to the layers that work on one vector after images or sequences have
been pooled.

- grad_cam: Grad-CAM: the positive part of the sum of a feature map's channels, each weighted
by its mean gradient. The map is upsampled bilinearly to the input's shape, and split equally
among the input's channels. Only the first input that leads to the feature map receives the
map, and the other inputs receive zeros.

- smooth_grad: SmoothGrad: the mean gradient over `steps` copies of the inputs with Gaussian
noise. For tokens, the noise is added to the embeddings, and the result is the mean gradient
times the embedding.

- occlusion: Occlusion: each window of the input is replaced by the baseline, and each
element gets the mean drop in the score over the windows that cover it. The method needs no
gradient, and costs one prediction per window.

- most_faithful: Explains the batch with each of up to ten methods and gammas that suit the
model, scores their maps as `Model.score_explanation` does, and returns the one with the
largest mean gain.
"""

Missing: TypeAlias = Literal["refuse", "drop", "mean", "fill"]
"""- refuse: Loading raises `DataError`.

- drop: The row is dropped.

- mean: The cell gets its column's `typical` value: the mean, or the most frequent class.

- fill: The cell gets the value of the option `fill`, or -1 in a column of classes.
"""

SimilarLabels: TypeAlias = Literal["refuse", "merge", "keep"]
"""- refuse: Loading raises `DataError`. With a schema, a label still matches the one class that
is similar to it.

- merge: The labels become one class, with the spelling that occurs first.

- keep: The labels are different classes.
"""

Dates: TypeAlias = Literal["refuse", "detect", "day_first", "month_first"]
"""- refuse: Loading raises `DataError`, unless a schema defines the column as dates.

- detect: Dates are read. The first rows, or else the schema, must show whether the day or
the month comes first in a date such as 03/04/2025.

- day_first: Dates are read with the day first, so 03/04/2025 is in April.

- month_first: Dates are read with the month first, so 03/04/2025 is in March.
"""

NameMismatch: TypeAlias = Literal["name_missing", "name_unexpected"]
"""- name_missing: The model has the parameter, but the file does not.

- name_unexpected: The file has the entry, but the model does not.
"""


class DeviceOptions(TypedDict, total=False):
    """The options for opening a device."""

    threads: int
    """The number of CPU threads, including the calling thread, up to 1024. A value of 0 uses
    PULSATRIX_NUM_THREADS if that is set, and otherwise the number of cores available to the
    process. Default: 0.
    """
    simd: SimdLevel
    """The CPU's vector instruction set. Opening the device raises `UnsupportedError` if the
    processor lacks it. Default: "auto".
    """
    flags: int
    """A combination of `constants.OPEN_*` flags. Default: 0."""


class BlasOptions(TypedDict, total=False):
    """The options of a new BLAS handle."""

    math_mode: MathMode
    """The precision of matrix products. Default: "exact"."""


class RopeOptions(TypedDict, total=False):
    """The options of a rotary position embedding."""

    pairing: Pairing
    """Which channels are rotated together. Default: "halves"."""
    channels: int
    """The number `n` of leading channels that are rotated in each head. It must be even, and 0
    means all channels. Default: 0.
    """
    theta: float
    """The base of the frequencies: pair `i` rotates by `theta^(-2 i / n)` radians per position.
    Default: 10000.
    """
    stretch: float
    """A factor by which the frequencies are divided, to extend the context. Default: 1."""
    short_wavelength: float
    """Llama 3's frequency scaling, which is off if both wavelengths are 0. Pairs whose
    wavelength, in positions, is below `short_wavelength` are not stretched. Default: 0.
    """
    long_wavelength: float
    """Pairs whose wavelength is above `long_wavelength` are fully stretched. Between the two
    wavelengths, the stretched and the original frequency are blended, with a weight that is
    linear in the original frequency. Default: 0.
    """
    ramp_start: float
    """YaRN's frequency scaling, which is off if both ends of the ramp are 0. Pairs with an
    index up to `ramp_start` are not stretched. Default: 0.
    """
    ramp_end: float
    """Pairs with an index from `ramp_end` on are fully stretched. Between the two ends, the
    stretched and the original frequency are blended, with a weight that is linear in the
    pair's index. Default: 0.
    """


class AttentionOptions(TypedDict, total=False):
    """The options of scaled dot-product attention."""

    scale: float
    """The factor on the attention scores, where 0 means `1 / sqrt(channels)`. Default: 0."""
    dropout: float
    """The dropout rate of the attention weights. Default: 0."""
    seed: int
    """The seed of the dropout's random stream (seed, stage, item). The mask is the one that
    `ops.dropout` draws for the tensor of attention weights with a `first` of 0. An attention
    layer uses its model's stream instead. Default: 0.
    """
    item: int
    """The item of the dropout's random stream. Default: 0."""
    stage: int
    """The stage of the dropout's random stream. Default: 0."""
    causal: bool
    """Whether to apply a causal mask. Query `t` then attends to the keys up to `t + keys -
    queries`, so the last query attends to all keys. Default: False.
    """
    window: int
    """The size of a sliding window: a causal query attends only to the last `window` of the
    keys that the causal mask allows. A value of 0 means no window. Default: 0.
    """


class WindowOptions(TypedDict, total=False):
    """A window that slides over images of shape (batch, channels, height, width). Each field
    has an entry for the height and then one for the width. Along each axis, the output has
    `(size + 2 * padding - dilation * (kernel - 1) - 1) / stride + 1` positions.
    """

    kernel: int | tuple[int, int]
    """The size of the window. In a call that takes a weight, 0 means the weight's kernel size.
    Default: 0.
    """
    stride: int | tuple[int, int]
    """The step between windows. A value of 0 means 1, or in pooling the kernel size. Default:
    0.
    """
    padding: int | tuple[int, int]
    """The padding on each of the two sides. Default: 0."""
    dilation: int | tuple[int, int]
    """The spacing between the kernel's elements. Default: 1."""


class ChatOptions(TypedDict, total=False):
    """The options of `Tokenizer.encode_chat`."""

    add_generation_prompt: bool
    """Whether to end the tokens with the start of the model's reply. Set it to False for a
    finished conversation, as in training. Default: True.
    """
    continue_final_message: bool
    """Whether to leave the last message open, so that the model continues it. This overrides
    `add_generation_prompt`. Default: False.
    """
    chat_template: str
    """A Jinja template to use in place of the tokenizer's own. Default: None."""
    variables: str
    """A JSON object with more variables for the template, such as "tools" or "enable_thinking".
    Default: None.
    """


class LrpOptions(TypedDict, total=False):
    """An LRP rule and its settings."""

    rule: LrpRule
    """The rule to apply. Default: "epsilon"."""
    ignore_bias: bool
    """Whether to leave the bias out of the sums, so that it absorbs no relevance. Default:
    False.
    """
    eps: float
    """The stabilizer of the divisions. Default: 1e-6."""
    gamma: float
    """The gamma of the gamma rule, which must be at least 0. Default: 0.25."""
    alpha: float
    """The alpha of the alpha-beta rule. `alpha - beta` must be 1. Default: 2."""
    beta: float
    """The beta of the alpha-beta rule, which must be at least 0. Default: 1."""
    low: float
    """The lower bound of the input. The box rule rejects NaN, so it requires both bounds to be
    set. Default: NaN.
    """
    high: float
    """The upper bound of the input. Default: NaN."""
    lows: Operand
    """A float tensor of lower bounds that broadcasts to the input, and replaces `low`. Default:
    None.
    """
    highs: Operand
    """A float tensor of upper bounds that broadcasts to the input, and replaces `high`.
    Default: None.
    """


class RlLossOptions(TypedDict, total=False):
    """The options of `ops.dqn_loss`, `ops.policy_gradient_loss` and `ops.ppo_loss`. Each
    function validates all fields, and uses only those that apply to it.
    """

    huber_delta: float
    """The threshold of DQN's Huber loss. If it is 0, an error `e` costs `e^2`. Otherwise the
    error costs `e^2 / 2` up to this magnitude, and `huber_delta * (|e| - huber_delta / 2)`
    beyond it. Default: 0.
    """
    clip_lower: float
    """The lower bound to which PPO clips the probability ratio, from 0 to 1. Default: 0.8."""
    clip_upper: float
    """The upper bound to which PPO clips the probability ratio. It must be finite and at least
    1. Default: 1.2.
    """
    entropy_bonus: float
    """The weight of the entropy bonus. This value times the entropy of a row's distribution is
    subtracted from that row's policy loss. Default: 0.
    """
    normalize: bool
    """Whether to normalize a policy's returns or advantages to `(x - mean) / (deviation +
    1e-8)` over the rows of the call. The deviation comes from the unbiased variance. A
    single row is left unchanged. Default: False.
    """


class ModelOptions(TypedDict, total=False):
    """The options of a new model."""

    seed: int
    """The seed for the initial weights, the shuffling and the dropout masks. Default: 0."""
    dtype: Dtype
    """The float dtype of the parameters. The activations have this dtype too, unless
    `precision` says otherwise. Default: "f32".
    """
    precision: Precision
    """The precision in which the model computes. Default: "full"."""
    flags: int
    """Either 0 or `constants.MODEL_NO_FUSION`. Default: 0."""


class ResizeOptions(TypedDict, total=False):
    """The options of `Model.resize`. Set at most one of `size`, `scale` and `like`. If none is
    set, the size is doubled.
    """

    size: int | tuple[int, int]
    """The new height and width. For a 1D input, the first entry is the new length. Default: 0."""
    scale: float
    """A factor by which the size is multiplied. The product is rounded down. Default: 0."""
    like: Node
    """A node whose height and width the result gets, such as a U-Net's skip connection.
    Default: None.
    """
    align_corners: bool
    """Whether to align the centres of the corner pixels, instead of their outer corners. It
    cannot be used with "nearest". Default: False.
    """


class RecurrentOptions(TypedDict, total=False):
    """The options of `Model.recurrent`."""

    layers: int
    """The number of stacked layers. Default: 1."""
    bidirectional: bool
    """Whether each layer also runs in reverse, and concatenates the results of both directions.
    Default: False.
    """
    lengths: Node
    """A node from `Model.lengths`, or None if every sample has the full length. Default: None."""
    dropout: float
    """The dropout rate between the layers, in training. Default: 0."""
    flags: int
    """Either 0 or `constants.LAYER_NO_BIAS`. Default: 0."""


class MambaOptions(TypedDict, total=False):
    """The options of `Model.mamba_block`."""

    inner_channels: int
    """The number of channels in the scan, where 0 means twice the input's channels. Default: 0."""
    states: int
    """The number of states for each channel of the scan, up to 256. Default: 16."""
    kernel: int
    """The kernel size of the convolution, up to 256. Default: 4."""
    step_rank: int
    """The rank of the projection that computes the step sizes, where 0 means a sixteenth of the
    input's channels, rounded up. Default: 0.
    """
    min_step: float
    """The smallest initial step size. The channels' initial step sizes are spaced evenly on a
    log scale from `min_step` to `max_step`. A channel remembers about `1 / step` positions.
    Default: 0.001.
    """
    max_step: float
    """The largest initial step size. Default: 0.1."""
    eps: float
    """The epsilon of the RMS norm. Default: 1e-5."""


class RwkvOptions(TypedDict, total=False):
    """The options of `Model.rwkv_block`."""

    attention_channels: int
    """The number of channels in the time mixing, where 0 means the input's channels. Default:
    0.
    """
    hidden_channels: int
    """The number of channels in the channel mixing, where 0 means four times the input's
    channels. Default: 0.
    """
    eps: float
    """The epsilon of the layer norms. Default: 1e-5."""
    block: int
    """The index of this block in its stack, which determines the initial decays and mixes.
    Default: 0.
    """
    blocks: int
    """The number of blocks in the stack. Default: 1."""


class OptimizerOptions(TypedDict, total=False):
    """The options of a new optimizer."""

    line_search: LineSearch
    """The line search of L-BFGS. Default: "armijo"."""
    learning_rate: float
    """The learning rate, before any schedule. Default: 0.001 for Adam and AdamW, and 0.01
    otherwise.
    """
    momentum: float
    """The momentum of GD and SGD. Default: 0.9."""
    beta1: float
    """The decay rate of the first moment in Adam and AdamW. Default: 0.9."""
    beta2: float
    """The decay rate of the second moment in Adam and AdamW. Default: 0.999."""
    eps: float
    """The term that Adam and AdamW add to the denominator. Default: 1e-8."""
    weight_decay: float
    """The weight decay. AdamW shrinks the weights by the fraction `rate * weight_decay`, and
    the other methods add `weight_decay * w` to the gradient. Default: 0.01 for AdamW, and 0
    otherwise.
    """
    max_gradient_norm: float
    """A gradient with a larger norm is scaled down to this norm. A value of 0 turns clipping
    off. Default: 0.
    """
    accumulation_steps: int
    """The number of gradients that are averaged for each update. A model's gradients are
    weighted by their number of rows, or of targets that are not ignored, so the update
    equals that of one large batch. Default: 1.
    """
    warmup_steps: int
    """The number of updates in the linear warm-up. Update `t`, counted from 1, uses the
    fraction `t / warmup_steps` of the learning rate, until that fraction reaches 1. Default:
    0.
    """
    cosine_steps: int
    """The number of updates, after the warm-up, over which the learning rate falls along a
    cosine to `min_learning_rate`, where it then stays. A value of 0 turns this schedule off.
    Once a schedule has brought the rate to 0, any further fit, minimization or training step
    of a model raises `StateError`. Default: 0.
    """
    min_learning_rate: float
    """The learning rate at the end of the cosine schedule. Default: 0."""
    decay_epochs: int
    """The number of epochs between multiplications of the learning rate by `decay_factor`. A
    value of 0 turns this schedule off. Default: 0.
    """
    decay_factor: float
    """The factor by which the learning rate is multiplied every `decay_epochs` epochs. Default:
    0.1.
    """
    history_size: int
    """The number of correction pairs that L-BFGS keeps, from 1 to 1024. Default: 16."""


class MinimizeOptions(TypedDict, total=False):
    """The options of `Optimizer.minimize`."""

    max_iterations: int
    """The maximum number of iterations. Default: 1000."""
    max_evaluations: int
    """The maximum number of evaluations of the objective, where 0 means no limit. Default: 0."""
    gradient_tolerance: float
    """The minimization stops when the gradient's norm is at most this value. Default: 1e-7."""
    loss_tolerance: float
    """The minimization stops when an iteration changes the loss by less than this fraction of
    the loss. Default: 0.
    """


class LossOptions(TypedDict, total=False):
    """The options of a loss. Setting an option that does not apply to the loss is an error when
    the loss is used.
    """

    reduction: Reduction
    """How the terms of the loss are reduced to one number. Default: "default"."""
    class_weights: Sequence[float]
    """A weight for each class, like PyTorch's `weight`. The mean of a cross entropy with
    integer targets is then divided by the sum of the targets' weights. For
    "bce_with_logits", there is a weight for each label. Default: none.
    """
    label_smoothing: float
    """The fraction of each cross entropy target that is spread evenly over all classes.
    Default: 0.
    """
    positive_weight: float
    """The weight of the positive examples in "bce_with_logits", like PyTorch's `pos_weight`.
    Default: 1.
    """
    positive_weights: Sequence[float]
    """A weight of the positive examples for each label, which is multiplied by
    `positive_weight`. Default: none.
    """
    huber_delta: float
    """The error at which "huber" changes from quadratic to linear. Default: 1."""


class FitOptions(TypedDict, total=False):
    """The options of `Model.fit` and `Model.fit_batches`."""

    epochs: int
    """The number of epochs to finish. If an earlier fit on the same data left an epoch
    unfinished, that epoch is resumed and counts as one. Default: 1.
    """
    batch_size: int
    """The number of rows in a batch, where 0 means all rows. GD and L-BFGS always use all rows.
    The last batch may be smaller. If it would have one row while batch norm needs two, it
    takes over half of the previous batch. Default: 128.
    """
    shuffle: bool
    """Whether to shuffle the rows before each epoch. Default: True."""
    drop_last: bool
    """Whether to skip an incomplete last batch, in an epoch that has several batches. Default:
    False.
    """
    progress_batches: int
    """If nonzero, `progress` also runs after every `progress_batches` batches. Default: 0."""
    progress_seconds: float
    """If nonzero, `progress` also runs after a batch once this many seconds have passed since
    it last ran. Default: 0.
    """
    patience: int
    """Early stopping: if nonzero, the fit stops once the validation loss has not improved for
    this many epochs. When it stops early, and also after its last epoch, the fit restores
    the weights that had the lowest validation loss. The optimizer keeps the count and a copy
    of the latest weights. A further fit with patience on the same validation data therefore
    continues from the latest weights, as if the first fit had not ended. Default: 0.
    """
    min_improvement: float
    """The amount by which the validation loss must fall to count as an improvement. Default: 0."""
    group_by_length: bool
    """Whether to shuffle rows of similar length into the same batch, and to trim the trailing
    padding that all rows of a batch share. A row ends at the last token of its attention
    mask or, in a causal model without a mask, at its last target that is not ignored.
    `Model.fit_batches` does not support this option. Default: False.
    """
    recompute: bool
    """Whether this fit recomputes activations to save memory, as `Model.set_recompute`
    describes. Default: False.
    """


class CollectiveOptions(TypedDict, total=False):
    """The options of a new collective."""

    rank: int
    """The rank of this process, which must be less than `rank_count`. Default: 0."""
    bucket_bytes: int
    """The maximum number of gradient bytes in one transfer, from 8 to 2^30. It must be the same
    on all ranks. Default: 16 MiB.
    """
    timeout_seconds: float
    """How long an NCCL transfer waits for the other ranks. Default: 600."""


class GenerateOptions(TypedDict, total=False):
    """The options of text generation."""

    temperature: float
    """The logits are divided by this value before a token is sampled. A value of 0 always picks
    the most likely token. Default: 0.
    """
    top_k: int
    """Limits sampling to this many of the most likely tokens, where 0 means no limit. Default:
    0.
    """
    top_p: float
    """After `top_k`, limits sampling to the smallest set of most likely tokens that holds this
    fraction of the remaining probability. Default: 1.
    """
    seed: int
    """The seed for sampling. The seed and a token's position together determine its random
    draw. Default: 0.
    """
    flags: int
    """A combination of `constants.GENERATE_*` flags. Default: 0."""
    repetition_penalty: float
    """A penalty on the tokens that occur in the prompt or the reply. Their positive logits are
    divided by this value, and their negative logits are multiplied by it. It is applied
    before all other options. Default: 1.
    """
    min_p: float
    """After `top_p`, drops the tokens whose probability is less than this fraction of the most
    likely token's. Default: 0.
    """
    log_probabilities: bool
    """Whether to compute log-probabilities. They refer to the distribution that the token is
    sampled from, after all options are applied. For greedy decoding, they use a temperature
    of 1 and no filtering. Default: False.
    """
    top_log_probabilities: int
    """The number of most likely tokens that each event reports with their log-probabilities. A
    value above 0 implies `log_probabilities`. Default: 0.
    """
    batch_size: int
    """The maximum number of sequences that `Model.generate_batch` runs at once, if it is called
    without a state. Default: 32.
    """


class ExplainOptions(TypedDict, total=False):
    """The options of an explanation. The score that is explained is the target class's output
    minus the contrast class's. If `output_seed` is given, the score is instead the sum of
    the output times `output_seed`. If `similar_to` is given, it is the cosine similarity
    between the output and `similar_to`.
    """

    method: ExplainMethod
    """The explanation method. Default: "auto"."""
    output: Node
    """The node to explain, or None for the first output that holds floats. To explain a class,
    the node must have shape (batch, classes) or (batch, length, classes), or consist of
    images if `pixel` is set. Default: None.
    """
    target: int
    """The class to explain. Default: `constants.CLASS_TOP`."""
    contrast: int
    """The class whose output is subtracted from the target's. Default: `constants.CLASS_NONE`."""
    targets: Operand
    """An integer tensor with a class for each sample, which replaces `target`. Default: None."""
    contrasts: Operand
    """An integer tensor with a class for each sample, which replaces `contrast`. Default: None."""
    position: int
    """The position to explain in a sequence of outputs, where -1 means the last. Default: -1."""
    output_seed: Operand
    """A float tensor of the output's shape, which weights the output in the score. Default:
    None.
    """
    eps: float
    """The stabilizer of a composite's epsilon rule. Default: 1e-6."""
    stabilizer: float
    """The stabilizer of every other division. Default: 1e-6."""
    gamma: float
    """The gamma of a composite's gamma rule, as in `LrpOptions`. Default: 0.25."""
    low: float
    """The input's lower bound for a composite's box rule, as in `LrpOptions`. Default: NaN."""
    high: float
    """The input's upper bound for a composite's box rule. Default: NaN."""
    lows: Operand
    """A tensor of lower bounds that replaces `low`, as in `LrpOptions`. Default: None."""
    highs: Operand
    """A tensor of upper bounds that replaces `high`. Default: None."""
    ignore_bias: bool
    """Whether a composite leaves the bias out of its sums, as in `LrpOptions`. Default: False."""
    steps: int
    """The number of intervals for integrated gradients, and of noisy copies for SmoothGrad.
    Default: 32.
    """
    conv_gamma: float
    """The gamma of convolutions under "cp_lrp_gamma". Default: 1."""
    dense_gamma: float
    """The gamma of dense layers under "cp_lrp_gamma". Default: 0.05."""
    avoid_lrp: bool
    """Whether "auto" and "most_faithful" use only methods other than layer-wise relevance
    propagation. Requesting an LRP method is then an error. Default: False.
    """
    feature_map: Node
    """The node that Grad-CAM uses as its feature map. None selects the last images that a layer
    with weights reads, or the sequence that the last attention reads, whichever comes later.
    Default: None.
    """
    pixel: int | tuple[int, int]
    """The row and the column whose classes are explained, in an output of images. A value of -1
    for both means no pixel. Default: -1.
    """
    similar_to: Operand
    """The embeddings to compare the output with: a float tensor of the output's shape, or with
    one row for all samples. Default: None.
    """
    noise: float
    """The standard deviation of SmoothGrad's noise, as a fraction of the range of a sample's
    values. Default: 0.15.
    """
    seed: int
    """The seed of SmoothGrad's noise. Copy `i` uses the Philox stream (seed, 0x80000010, i),
    whose draws go to the inputs in order. Default: 0.
    """
    patch: int
    """The side, in positions, of the windows that occlusion and `Model.score_explanation`
    remove. A window includes all channels. If it is 0, an image has up to 14 windows along
    each side, and a row or a sequence has up to 1024. Default: 0.
    """
    stride: int
    """The step between the windows of occlusion, which is at most their side. A value of 0
    means their side. Default: 0.
    """
    removal_steps: int
    """The number of steps in which `Model.score_explanation` removes all windows. Default: 16."""


class ReportOptions(TypedDict, total=False):
    """The options of `Model.write_report`."""

    title: str
    """The page's heading in UTF-8. Default: None."""
    prompt_length: int
    """If above 0, each token after the first `prompt_length` is explained, as in
    `Model.explain_reply`. Default: 0.
    """


class HeatmapOptions(TypedDict, total=False):
    """The options of a heat map. Positive relevance is red, negative relevance is blue, and 0
    has no colour.
    """

    limit: float
    """The magnitude of relevance that gets the full colour. If it is 0, each map uses its own
    limit: the largest magnitude for tokens, and for images the magnitude that 1 pixel in 200
    exceeds. Default: 0.
    """
    opacity: float
    """The opacity of the grey image under a map, from 0 to 1. Default: 0.3."""
    zoom: int
    """The side, in pixels, of the square that is drawn for each element. A value of 0 enlarges
    small maps automatically. Default: 0.
    """
    columns: int
    """The number of maps in each row. A value of 0 gives about as many columns as rows.
    Default: 0.
    """
    flags: int
    """Either 0 or `constants.HEATMAP_SHOW_IMAGES`. Default: 0."""
    title: str
    """The title of the page of a token heat map. Default: None."""


class TableOptions(TypedDict, total=False):
    """The options of `Table`. A column name in these options matches the column with exactly
    that name, or else the column whose name differs only in letter case, spaces, brackets or
    the characters _ - . #.
    """

    dtype: Dtype
    """The dtype of the numbers, which is f32 or f64. Default: "f32"."""
    missing: Missing
    """How to handle missing values. Default: "refuse"."""
    fill: float
    """The value that "fill" puts in a missing cell. Default: NaN."""
    target: str
    """The name of the column to load into `targets`. Default: None."""
    schema: str
    """The schema of an earlier table, used instead of the column names above. It gives the same
    columns, classes and typical values as that table had. The schema's target column is
    looked up only if `targets` is requested. Default: None.
    """
    header_line: int
    """The line number of the header, counted from 1, or `constants.TABLE_NO_HEADER`. A value of
    0 detects it. Default: 0.
    """
    similar_labels: SimilarLabels
    """How to handle labels that are nearly equal. Default: "refuse"."""
    encoding: str
    """The file's encoding, as a label of the WHATWG Encoding Standard such as "windows-1251" or
    "utf-16le". If it is None, a byte-order mark decides, and without one the encoding is
    detected. Default: None.
    """
    dates: Dates
    """How to handle columns of dates. Default: "refuse"."""
    allow_unknown_labels: bool
    """Whether a feature's label that is not in the schema becomes -1, instead of being an
    error. Default: False.
    """


class WeightsOptions(TypedDict, total=False):
    """The options of `Model.load_weights`."""

    flags: int
    """A combination of `constants.WEIGHTS_*` flags. Default: 0."""
    prefix: str
    """A prefix that every name in the file has, such as "module.". Default: None."""


class PretrainedOptions(TypedDict, total=False):
    """The options of `Model.load_pretrained`."""

    seed: int
    """The model's seed, as in `ModelOptions`. Default: 0."""
    dtype: Dtype
    """The dtype to which the weights are cast, as in `ModelOptions`. A half-precision dtype
    halves the memory of a model that only generates. Default: "f32".
    """
    precision: Precision
    """The precision in which the model computes, as in `ModelOptions`. For training, prefer
    mixed precision to a half-precision dtype. Default: "full".
    """
    flags: int
    """A combination of `constants.PRETRAINED_*` flags. Default: 0."""
    classes: int
    """If nonzero, a text encoder or an image model gets a new, randomly initialized head with
    this many outputs, for fine-tuning. The head is named "classifier", or "fc" in a model
    from timm. Default: 0.
    """
    quantization: Quantization
    """The format to which float matrices are quantized as they are read, with the same result
    as `Model.quantize`. A new head stays in floats, so that it can be trained. Default:
    "none".
    """


class LoraOptions(TypedDict, total=False):
    """The options of `Model.add_lora`."""

    rank: int
    """The rank of each adapter. Default: 8."""
    alpha: float
    """The adapter's output is scaled by `alpha / rank`. Default: 8, as in peft."""
    dropout: float
    """The dropout rate on the adapter's input, in training. Default: 0."""


class EncodeOptions(TypedDict, total=False):
    """The options of `Tokenizer.encode_batch`."""

    flags: int
    """A combination of `constants.TOKENIZER_*` flags, as for `Tokenizer.encode`. Default: 0."""
    max_length: int
    """The maximum number of tokens in a row, including special tokens. A value of 0 means the
    model's context length from the tokenizer's folder or, with `truncate`, the length to
    which sentence-transformers truncates. Default: 0.
    """
    truncate: bool
    """Whether to cut off the end of a text that is too long, or its start if the folder sets
    `truncation_side` to "left". In a pair, the longer text is truncated first. Without
    truncation, encoding such a text raises `DataError`. Default: False.
    """
    pad_to_max_length: bool
    """Whether to pad to `max_length` instead of to the longest row. Default: False."""
    pad_left: bool
    """Whether the padding comes before the tokens. Default: False."""


@dataclass(frozen=True, kw_only=True)
class MemoryStats:
    """Statistics on all memory that a device has allocated, including workspace. Wrapped memory
    is not counted.
    """

    bytes_in_use: int
    peak_bytes: int
    allocations: int
    releases: int


@dataclass(frozen=True, kw_only=True)
class BackendProperties:
    """The state of a back end on this machine."""

    compiled: bool
    """Whether this build of the library includes the back end."""
    loads: bool
    """Whether the back end's driver, compiler and BLAS library can be loaded."""
    driver_version: int
    """The driver's version in the vendor's encoding, such as 12040 for CUDA 12.4. It is 0 for
    back ends other than CUDA and HIP, and for a back end that does not load.
    """
    runtime_version: int
    """The runtime's version, encoded like `driver_version`."""
    reason: str
    """If the back end does not load, the reason and what to install."""


@dataclass(frozen=True, kw_only=True)
class DeviceProperties:
    """The description of a device."""

    kind: DeviceKind
    index: int
    id: str
    """The name to pass to `Device`, such as "cuda:0"."""
    name: str
    uuid: str
    """The device's UUID: "GPU-" and 32 hexadecimal digits in five groups. It is empty except on
    CUDA and HIP.
    """
    total_memory: int
    """The total memory in bytes, or 0 if the system does not report it."""
    free_memory: int
    """The free memory in bytes, or 0 if the system does not report it."""
    dtypes: int
    """A bit mask with the bit `1 << dtype` set for each dtype that the device can store.
    `c.lib.px_op_supported` tells which dtypes an op can compute on.
    """
    threads_per_block: int
    """The maximum number of threads in a GPU block, or 0 for the CPU."""
    compute_major: int
    """The major number of a CUDA or HIP GPU's compute capability, or 0 for other devices."""
    compute_minor: int
    """The minor number of a CUDA or HIP GPU's compute capability, or 0 for other devices."""
    threads: int
    """The number of CPU threads, or 0 for a GPU."""
    simd: SimdLevel
    """The CPU's vector instruction set. For a GPU it is "auto"."""


@dataclass(frozen=True, kw_only=True)
class ProfileRow:
    """The totals over all calls of one op with the same operand dtypes and shapes. The strings
    are meant for display, and may differ between versions.
    """

    op: str
    operands: str
    calls: int
    seconds: float
    flops: float
    """The nominal number of multiplications and additions of a matrix product, convolution,
    attention or recurrent layer. It is 0 for other ops.
    """
    bytes: float
    """The size of the operands in bytes, with each operand counted once per call."""


@dataclass(frozen=True, kw_only=True)
class ModelSummary:
    """The sizes and counters of a model."""

    dtype: Dtype
    precision: Precision
    input_count: int
    output_count: int
    parameter_count: int
    """The number of named parameter tensors, which `Model.parameter_names` lists."""
    weight_count: int
    """The total number of elements in all parameters, which is the length of the flat parameter
    vector.
    """
    plans_compiled: int
    """The number of execution plans compiled so far. A plan is compiled for each new
    combination of pass and shapes, and again if it was evicted from the cache.
    """
    loss_scale: float
    """The current loss scale with "f16", and 1 otherwise."""
    skipped_steps: int
    """The number of updates that loss scaling has skipped."""


@dataclass(frozen=True, kw_only=True)
class OptimizerSummary:
    """The progress of an optimizer."""

    steps: int
    """The number of updates applied."""
    epochs: int
    """The number of epochs finished."""
    learning_rate: float
    """The learning rate of the next update, with the schedules applied."""


@dataclass(frozen=True, kw_only=True)
class Iteration:
    """One entry in the history of a minimization."""

    loss: float
    gradient_norm: float
    seconds: float
    """The time since the call began."""


@dataclass(frozen=True, kw_only=True)
class MinimizeResult:
    """The result of `Optimizer.minimize`."""

    stop_reason: StopReason
    iterations: int
    evaluations: int
    history_count: int
    """The number of history entries that were written."""
    loss: float
    """The loss at the final parameters."""
    gradient_norm: float
    """The norm of the gradient at the final parameters."""
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The result of `Model.evaluate`."""

    loss: float
    accuracy: float
    """For the cross entropy, the fraction of rows whose largest logit is the target class, not
    counting ignored rows. It is NaN for other losses.
    """


@dataclass(frozen=True, kw_only=True)
class FitProgress:
    """The progress of a fit. Counts and times cover only the current call."""

    stop_reason: StopReason
    epochs: int
    """The number of epochs finished."""
    rows_done: int
    """The number of rows processed in the current epoch, which ends when this reaches `rows`."""
    rows: int
    evaluations: int
    """The number of evaluations of the loss and gradient: one for each batch, and one for each
    trial point of L-BFGS.
    """
    loss: float
    """The mean loss over the epoch's rows so far, or over their targets that are not ignored.
    Each batch contributes its loss from before the update. For L-BFGS, this is the current
    loss.
    """
    validation_loss: float
    """The loss from `Model.evaluate` after the last finished epoch. It is NaN until then."""
    validation_accuracy: float
    """The accuracy from `Model.evaluate` after the last finished epoch. It is NaN until then."""
    learning_rate: float
    """The learning rate of the last batch."""
    seconds: float
    best_validation_loss: float
    """With `patience`, the lowest validation loss so far. Without it, infinity."""
    best_epoch: int
    """With `patience`, the number of epochs that the optimizer had finished at the lowest
    validation loss, including the epochs of earlier fits. Without it, 0.
    """


@dataclass(frozen=True, kw_only=True)
class Generation:
    """The result of generating one reply."""

    stop_reason: StopReason
    token_count: int
    """The number of new tokens, including an end token."""
    prompt_seconds: float
    """The time until the first token."""
    seconds: float
    """The total time."""
    reused_token_count: int
    """The number of prompt tokens that were found in the cache, and did not have to be
    computed.
    """
    log_probability: float
    """The sum of the new tokens' log-probabilities, if the options ask for log-probabilities."""


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """The summary of one sample's explanation."""

    target: int
    """The class that was explained, or `constants.CLASS_NONE`."""
    contrast: int
    """The contrast class, or `constants.CLASS_NONE`."""
    score: float
    """The score that was explained. For integrated gradients, the baseline's score is
    subtracted.
    """
    relevance: float
    """The total relevance, summed over all relevance tensors."""
    conserved: float
    """`relevance / score`, or 0 if the score is 0."""
    method: ExplainMethod
    """The method that was used, which is never "auto" or "most_faithful"."""
    feature_map: Node | None
    """The node that Grad-CAM used as its feature map, or None."""
    conv_gamma: float
    """The gamma of convolutions under "cp_lrp_gamma", and 0 for other methods. Passing the
    method and both gammas as options reproduces the map.
    """
    dense_gamma: float
    """The gamma of dense layers under "cp_lrp_gamma", and 0 for other methods."""
    gain: float
    """After "most_faithful", this sample's symmetric relevance gain; otherwise 0."""


@dataclass(frozen=True, kw_only=True)
class Faithfulness:
    """How faithful one sample's map is. All values are in the units of the score that is
    explained.
    """

    score: float
    """The score with nothing removed."""
    baseline_score: float
    """The score with the whole input removed."""
    most_relevant_first: float
    """The area under the curve of the score against the fraction removed, when the most
    relevant parts are removed first. It is low for a faithful map.
    """
    least_relevant_first: float
    """The area under that curve when the least relevant parts are removed first. It is high for
    a faithful map.
    """
    gain: float
    """The symmetric relevance gain: `least_relevant_first - most_relevant_first`. A random map
    has a gain of 0 on average.
    """
