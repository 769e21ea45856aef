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
"""- metal: In a build with the cargo feature `metal`, on Apple systems. It has only copies
within a dtype, fill, Philox and the field. Its buffers have no address, and are of device or
host memory.

- vulkan: The same back end on other systems.
"""

SimdLevel: TypeAlias = Literal["auto", "portable", "avx2", "avx512", "neon"]
"""- auto: The best that the processor runs.

- avx2: With FMA.
"""

MemoryKind: TypeAlias = Literal["device", "host", "pinned", "managed"]
"""- device: The device's own. On a GPU the host cannot touch it.

- host: Pageable. A GPU's ops refuse it; `ops.copy`, `Tensor.__setitem__` and `Tensor.numpy`
take it.

- pinned: Host memory that the GPU reaches too, so `ops.copy` does not wait: synchronize
before touching it.

- managed: Moves to whichever side uses it: synchronize before touching it.
"""

DeviceCriterion: TypeAlias = Literal["compute", "bandwidth"]

Dtype: TypeAlias = Literal[
    "f32", "f64", "f16", "bf16", "i8", "u8", "i32", "i64", "u64", "bool", "f8e4m3"
]
"""- bool: One byte; anything but 0 is true.

- f8e4m3: 4 bits of exponent and 3 of significand, up to 448, with NaN and no infinity. For
storage: it can be copied, filled, gathered and given to `ops.linear`. A cast to it rounds to
nearest and saturates, infinity too.
"""

WriteMode: TypeAlias = Literal["overwrite", "accumulate"]
"""- overwrite: The old values are never read."""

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
"""- identity: Any dtype. As an activation, none.

- neg: Integers too.

- abs: Integers too.

- square: Integers too.

- relu: Integers too.

- leaky_relu: Its slope below 0 is 0.01. `Model.leaky_relu` takes any slope.

- elu: Its alpha is 1. `Model.elu` takes any alpha.

- hard_sigmoid: `x / 6 + 1 / 2`, clipped to the range from 0 to 1.

- hard_swish: `x` times its hard sigmoid.
"""

BinaryOp: TypeAlias = Literal["add", "sub", "mul", "div", "min", "max", "pow"]
"""- div: Integers divide toward zero, and a zero divisor raises `DataError`.

- min: NaN propagates. On bool it is "and".

- max: NaN propagates. On bool it is "or".

- pow: `a` to the power of `b`, with the special cases of C's `pow`.
"""

CompareOp: TypeAlias = Literal["eq", "ne", "lt", "le", "gt", "ge"]

ReduceOp: TypeAlias = Literal["sum", "prod", "min", "max", "mean", "argmin", "argmax"]
"""- mean: Into an integer, the exact mean rounded toward zero."""

MathMode: TypeAlias = Literal["exact", "tf32"]
"""- tf32: Allows a device with tensor cores to round f32 factors to TF32. The CPU stays exact."""

Pairing: TypeAlias = Literal["halves", "neighbours"]
"""- halves: `i` and `i + n / 2`, as in the Llama of transformers.

- neighbours: `2 i` and `2 i + 1`, as in RoFormer and GPT-J.
"""

PoolOp: TypeAlias = Literal["max", "average", "global_average"]
"""- max: It ignores the padding. NaN wins, and a tie goes to the first in row-major order.

- average: The padding counts as zeros.

- global_average: Of each whole image, which gives a height and width of 1. It takes no
options.
"""

Cell: TypeAlias = Literal["rnn_tanh", "rnn_relu", "lstm", "gru"]
"""- rnn_tanh: One gate; see `ops.rnn_cell`.

- lstm: Four gates; see `ops.lstm_cell`.

- gru: Three gates; see `ops.gru_cell`.
"""

LrpGate: TypeAlias = Literal["none", "positive", "negative"]

LrpRule: TypeAlias = Literal["epsilon", "gamma", "alpha_beta", "z_plus", "z_box", "flat"]
"""- epsilon: The terms are `x w`.

- gamma: Those of the output's sign count `1 + gamma` times.

- alpha_beta: The positive ones share `alpha` times the relevance, and the negative ones
`-beta` times.

- z_plus: The positive ones share all of it.

- z_box: For inputs within bounds, such as pixels: `(x - low) max(w, 0) + (x - high) min(w,
0)`, without the bias.

- flat: Every term is 1, without the bias.
"""

Quantization: TypeAlias = Literal[
    "none", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k"
]
"""- q8_0: 8.5 bits for each weight, with next to no loss.

- q4_0: 4.5 bits. It is the quickest, and loses the most.

- q4_1: 5 bits.

- q5_0: 5.5 bits.

- q5_1: 6 bits.

- q4_k: 4.5 bits, and more accurate than Q4_0.

- q5_k: 5.5 bits.

- q6_k: 6.56 bits.
"""

LogicOp: TypeAlias = Literal["and", "or", "not"]
"""- not: `1 - a` under every norm. It has no second operand, and passes relevance on."""

TNorm: TypeAlias = Literal["product", "lukasiewicz", "godel"]
"""- product: `a b` and `a + b - a b`. The first shares relevance by the bilinear rule, and the
second as `a (2 - b) / 2` and `b (2 - a) / 2` over the stabilized result.

- lukasiewicz: `max(0, a + b - 1)` and `min(1, a + b)`, whose gradients are 0 where `a + b`
is 1. Relevance is shared as `a` and `b` over their stabilized sum; a conjunction that is 0
passes on none.

- godel: `min(a, b)` and `max(a, b)`. A tie halves the gradient. The winner gets all
relevance: `a` on a tie.
"""

Precision: TypeAlias = Literal["full", "tf32", "bf16", "f16"]
"""- full: In the model's own dtype.

- tf32: Dense layers and convolutions multiply as in the math mode "tf32".

- bf16: Activations are bf16, and so is a working copy of the parameters, which is renewed
when they may have changed. Sums are f32, and custom ops get f32.

- f16: The same with f16. Gradients are computed for the loss times a scale, and divided by
it again. An update whose gradient overflowed is skipped and halves the scale, which starts
at 65536 and doubles after 2000 good updates.
"""

PadMode: TypeAlias = Literal["constant", "reflect", "replicate", "circular"]
"""- constant: `value a b c value`

- reflect: `b a b c b`. The padding must be less than the size.

- replicate: `a a b c c`

- circular: `c a b c a`
"""

ResizeMode: TypeAlias = Literal["nearest", "bilinear", "bicubic"]
"""- bilinear: On (batch, channels, length) it is linear."""

OptimizerMethod: TypeAlias = Literal["gd", "sgd", "adam", "adamw", "lbfgs"]
"""- gd: `v = momentum * v - rate * g; w += v`. A fit gives it all rows in each step.

- sgd: `v = momentum * v + g; w -= rate * v`, as in PyTorch.

- adam: Its bias correction counts each parameter's own updates, so a layer can be unfrozen
at any time.

- lbfgs: It finds its steps by a line search, so it ignores the rate and refuses schedules,
clipping, decay and accumulation. A fit gives it all rows in each step.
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
"""- not_yet: It is still running.

- iterations: It ran all its iterations or epochs, or made all its tokens.

- no_progress: L-BFGS found no better point, even along the gradient: usually a minimum, to
within rounding.

- end_token: It made one of the tokens that end a text.

- context: The model's context is full.

- patience: The validation loss did not improve for `patience` epochs.

- string: The generated text reached one of the stop strings.

- request: The flag `stop` of the generation's options was set.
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
"""- mse: `ops.mse_loss`: half the sum of each sample's squared errors, averaged over the batch.
PyTorch's mse_loss averages over all elements instead. The targets have the output's shape,
where a last axis of 1 may be left out, and any dtype.

- cross_entropy: `ops.cross_entropy` on logits. The targets are integer classes, or
`constants.IGNORE_INDEX`. The classes lie along the output's last axis, unless the output is
images, as a convolution's is: then they are its channels, and the targets are (batch,
height, width). Targets that are floats of the output's shape are the probabilities of the
classes.

- bce_with_logits: `ops.bce_with_logits`, with targets as for "mse".

- dqn: `ops.dqn_loss`, with two: the actions, and the targets of their values. For this loss
and the next two, each has an element for every row of the output, and
`Model.set_rl_loss_options` gives the options.

- policy_gradient: `ops.policy_gradient_loss`, with two: the actions and the returns.

- ppo: `ops.ppo_loss`, with three: the actions, the advantages and the old log-probabilities.

- l1: The mean absolute error over all elements, with targets as for "mse".

- huber: PyTorch's huber_loss, averaged over all elements, with targets as for "mse".

- per_output: The weighted sum of the losses from `Model.set_output_loss`. It takes one
tensor of targets for each output that has a loss, in the order of the outputs. The accuracy
is that of the first of them.
"""

Reduction: TypeAlias = Literal["default", "mean", "sum"]
"""- default: The mean, except that "mse" is half the sum of each sample's squared errors,
averaged over the batch.

- mean: The mean as PyTorch takes it, also for "mse".

- sum: The sum over the batch, as in PyTorch. An evaluation gives the sum over all its rows.
A fit reports the mean of its batches' sums, and accumulated gradients and those of several
ranks are averaged.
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
"""- auto: Chosen by the layers that lead to the output: CP-LRP with gamma if there is a
convolution, or else AttnLRP if there is an embedding, attention or SwiGLU, or else epsilon.
Without LRP, because of `avoid_lrp` or a custom op, it is Grad-CAM for images, integrated
gradients for other inputs, and occlusion if a custom op has no gradient. A box or flat rule
among `rules` makes it a composite.

- epsilon: Convolutions take the epsilon rule too.

- epsilon_plus: They take z-plus.

- epsilon_plus_flat: The same, but the first dense layer or convolution is flat.

- epsilon_gamma_box: They take gamma, and the first of them the box.

- epsilon_alpha2_beta1: They take alpha-beta with 2 and 1.

- attn_lrp: Input times a gradient in which an activation's derivative is `f(x) / x`, a
norm's divisor is a constant, a product of two activations gives each half, and attention
gives the queries and the keys a quarter each and the values half.

- cp_lrp: The same, but the values get all, and so does what a product gates. The gate is the
factor that comes from a sigmoid, or else is broadcast, or else comes from an activation, or
else is the first.

- integrated_gradients: Along the straight line from the baselines to the inputs, by the
trapezoid rule.

- cp_lrp_gamma: CP-LRP in which convolutions take the gamma rule with `conv_gamma`, and dense
layers with `dense_gamma`. Left out are the projections into attention and out of it, and the
layers that work on one vector after images or sequences have been pooled.

- grad_cam: The positive part of the sum of a feature map's channels, each weighted by its
mean gradient. It is enlarged bilinearly to the input's shape, and shared equally among the
input's channels. Only the first input that leads to the feature map gets it, and the others
get zeros.

- smooth_grad: The mean gradient over `steps` copies of the inputs with normal noise. Tokens
get the noise on their embeddings, and their result is that gradient times the embedding.

- occlusion: Each element gets the mean fall of the score over the windows that cover it,
when a window is replaced by the baseline. It needs no gradient, and costs a prediction for
each window.

- most_faithful: Explains the batch with each of up to ten methods and gammas that suit the
model, scores their maps as `Model.score_explanation` does, and returns the one with the
largest mean gain.
"""

Missing: TypeAlias = Literal["refuse", "drop", "mean", "fill"]
"""- refuse: It raises `DataError`.

- drop: Its row is left out.

- mean: It gets its column's `typical` value.

- fill: It gets `fill`, or among classes -1.
"""

SimilarLabels: TypeAlias = Literal["refuse", "merge", "keep"]
"""- refuse: They raise `DataError`. A label still finds the one class of a schema that is like
it.

- merge: They are one class, spelled as it first was.

- keep: They are different classes.
"""

Dates: TypeAlias = Literal["refuse", "detect", "day_first", "month_first"]
"""- refuse: They raise `DataError`, unless a schema has the column as dates.

- detect: They are read. The first rows, or else the schema, must show whether 03/04/2025 has
the day or the month first.

- day_first: They are read, and 03/04/2025 is in April.

- month_first: They are read, and 03/04/2025 is in March.
"""

NameMismatch: TypeAlias = Literal["name_missing", "name_unexpected"]


class DeviceOptions(TypedDict, total=False):
    threads: int
    """The calling thread counts. 0, the default, means PULSATRIX_NUM_THREADS if that is set, or
    else the cores that the process may use. At most 1024.
    """
    simd: SimdLevel
    """A level that the processor lacks raises `UnsupportedError`."""
    flags: int
    """`constants.OPEN_*` flags; none by default."""


class BlasOptions(TypedDict, total=False):
    math_mode: MathMode
    """Default: "exact"."""


class RopeOptions(TypedDict, total=False):
    pairing: Pairing
    """Default: "halves"."""
    channels: int
    """The even number `n` of a head's first channels that turn; 0, the default, for all."""
    theta: float
    """Pair `i` turns by `theta^(-2 i / n)` radians per position. Default: 10000."""
    stretch: float
    """Divides those frequencies, for a longer context. Default: 1."""
    short_wavelength: float
    """Unless both are 0, the default: pairs whose wavelength in positions is below the short
    one are not stretched, those above the long one are, and between them the two frequencies
    mix linearly in the unstretched one, as in Llama 3.
    """
    long_wavelength: float
    ramp_start: float
    """Unless both are 0, the default: the pairs up to the start are not stretched, those from
    the end on are, and between them the two frequencies mix linearly in the pair's number,
    as in YaRN.
    """
    ramp_end: float


class AttentionOptions(TypedDict, total=False):
    scale: float
    """On the scores; 0, the default, for `1 / sqrt(channels)`."""
    dropout: float
    """The rate at which weights are dropped. Default: 0."""
    seed: int
    """The stream of the dropout. The mask is the one that `ops.dropout` draws for the tensor of
    the weights with `first` 0. A layer takes its model's stream instead.
    """
    item: int
    stage: int
    causal: bool
    """With True, query `t` sees the keys up to `t + keys - queries`: the last query sees all.
    False by default.
    """
    window: int
    """Unless 0, the default, a causal query sees only the last so many of those keys."""


class WindowOptions(TypedDict, total=False):
    """A window that slides over images of (batch, channels, height, width). Each field is for
    the height and then the width. Along an axis it has `(size + 2 * padding - dilation *
    (kernel - 1) - 1) / stride + 1` positions.
    """

    kernel: int | tuple[int, int]
    """0, the default, stands for the weight's where there is one."""
    stride: int | tuple[int, int]
    """0, the default, stands for 1, and in pooling for the kernel."""
    padding: int | tuple[int, int]
    """On both sides. Default: 0."""
    dilation: int | tuple[int, int]
    """The distance between the kernel's taps. Default: 1."""


class ChatOptions(TypedDict, total=False):
    add_generation_prompt: bool
    """Whether the tokens end with the opening of the model's reply. Set it to False for a
    finished conversation, as in training. Default: True.
    """
    continue_final_message: bool
    """Whether the tokens end within the last message instead, so that the model goes on with
    it. Default: False.
    """
    chat_template: str
    """A Jinja template to use in place of the tokenizer's own. Default: None."""
    variables: str
    """A JSON object of further variables for the template, such as "tools" or
    "enable_thinking". Default: None.
    """


class LrpOptions(TypedDict, total=False):
    rule: LrpRule
    """Default: "epsilon"."""
    ignore_bias: bool
    """True leaves the bias out of the sums, so that it absorbs no relevance. Default: False."""
    eps: float
    """The stabilizer. Default: 1e-6."""
    gamma: float
    """At least 0. Default: 0.25."""
    alpha: float
    """`alpha - beta` is 1, and beta at least 0; 2 and 1."""
    beta: float
    low: float
    """The bounds of the input. They are NaN by default, which the box rule refuses."""
    high: float
    lows: Operand
    """Where not None, they replace `low` and `high`: floats that broadcast to the input."""
    highs: Operand


class RlLossOptions(TypedDict, total=False):
    """For `ops.dqn_loss`, `ops.policy_gradient_loss` and `ops.ppo_loss`. Each checks all
    fields, and uses its own.
    """

    huber_delta: float
    """Of DQN. With 0, the default, an error `e` costs `e^2`. Otherwise it costs `e^2 / 2` up to
    this size, and `huber_delta * (|e| - huber_delta / 2)` beyond.
    """
    clip_lower: float
    """The bounds of PPO's ratio: from 0 to 1, and finite from 1 up; 0.8 and 1.2."""
    clip_upper: float
    entropy_bonus: float
    """Each row of a policy's loss is less this times the entropy of its distribution. Default:
    0.
    """
    normalize: bool
    """With True, a policy's returns or advantages become `(x - mean) / (deviation + 1e-8)` over
    the rows of the call, where the variance divides by the rows less one. A single row stays
    as it is. Default: False.
    """


class ModelOptions(TypedDict, total=False):
    seed: int
    """Of the initial weights, the shuffling and the dropout masks. 0 by default."""
    dtype: Dtype
    """The float dtype of the parameters, and of the activations unless `precision` says
    otherwise; f32 by default.
    """
    precision: Precision
    """Default: "full"."""
    flags: int
    """0, the default, or `constants.MODEL_NO_FUSION`."""


class ResizeOptions(TypedDict, total=False):
    """The size that `Model.resize` gives. Set at most one of `size`, `scale` and `like`; with
    none of them, the size is doubled.
    """

    size: int | tuple[int, int]
    """The new height and width, or in the first entry the new length. Default: 0."""
    scale: float
    """A factor on the size, whose product is rounded down. Default: 0."""
    like: Node
    """A node whose height and width to take, such as a U-Net's skip connection. Default: None."""
    align_corners: bool
    """Whether the centres of the corner pixels stay where they are, instead of their outer
    corners. It is not for "nearest". Default: False.
    """


class RecurrentOptions(TypedDict, total=False):
    layers: int
    """How many are stacked. Default: 1."""
    bidirectional: bool
    """With True, each layer also runs backward, and gives both results side by side. Default:
    False.
    """
    lengths: Node
    """From `Model.lengths`; None, the default, if every sample has all steps."""
    dropout: float
    """The rate between the layers, in training. Default: 0."""
    flags: int
    """0, the default, or `constants.LAYER_NO_BIAS`."""


class MambaOptions(TypedDict, total=False):
    inner_channels: int
    """The channels of the scan; 0, the default, for twice the input's."""
    states: int
    """Of each of those channels, up to 256. Default: 16."""
    kernel: int
    """The taps of the convolution, up to 256. Default: 4."""
    step_rank: int
    """The width from which the steps are projected; 0, the default, for a sixteenth of the
    input's channels, rounded up.
    """
    min_step: float
    """The channels' steps start evenly spaced in their logarithms between these two, 0.001 and
    0.1. A channel remembers about the reciprocal of its step.
    """
    max_step: float
    eps: float
    """Of the norm. Default: 1e-5."""


class RwkvOptions(TypedDict, total=False):
    attention_channels: int
    """The channels of the time mixing; 0, the default, for the input's."""
    hidden_channels: int
    """Those of the channel mixing; 0, the default, for four times the input's."""
    eps: float
    """Of the norms. Default: 1e-5."""
    block: int
    """Its place in a stack, which sets how its decays and mixes start; 0 of 1."""
    blocks: int


class OptimizerOptions(TypedDict, total=False):
    line_search: LineSearch
    """Of L-BFGS; Armijo by default."""
    learning_rate: float
    """0.001 for Adam and AdamW, and otherwise 0.01."""
    momentum: float
    """Of GD and SGD. Default: 0.9."""
    beta1: float
    """Of Adam and AdamW; 0.9, 0.999 and 1e-8."""
    beta2: float
    eps: float
    weight_decay: float
    """AdamW shrinks the weights by `rate * weight_decay`, 0.01 by default. The others add
    `weight_decay * w` to the gradient, 0 by default.
    """
    max_gradient_norm: float
    """A longer gradient is scaled down to this norm. 0, the default, never clips."""
    accumulation_steps: int
    """The number of gradients that are averaged for each update. Default: 1. A model's
    gradients are weighted by their rows, or by their targets that are not ignored, so the
    update is that of one large batch.
    """
    warmup_steps: int
    """Update `t`, from 1, has `t / warmup_steps` of the rate until that is all of it. Default:
    0.
    """
    cosine_steps: int
    """After the warm-up, the rate falls along a cosine to `min_learning_rate` in so many
    updates, and stays there. 0, the default, keeps it. Once a schedule has brought the rate
    to 0, a further fit, minimization or step of a model raises `StateError`.
    """
    min_learning_rate: float
    decay_epochs: int
    """After every so many epochs the rate is multiplied by `decay_factor`; 0 (never) and 0.1."""
    decay_factor: float
    history_size: int
    """The pairs that L-BFGS keeps, 1 to 1024. Default: 16."""


class MinimizeOptions(TypedDict, total=False):
    max_iterations: int
    """Default: 1000."""
    max_evaluations: int
    """0, the default, sets no limit."""
    gradient_tolerance: float
    """Stops at a gradient whose norm is at most this. Default: 1e-7."""
    loss_tolerance: float
    """Stops when an iteration changes the loss by less than this fraction of it. Default: 0."""


class LossOptions(TypedDict, total=False):
    """An option that is set, but does not apply to the loss, is an error when the loss is used."""

    reduction: Reduction
    class_weights: Sequence[float]
    """A weight for each class, as PyTorch's `weight`, or none. The mean of a cross entropy over
    integer targets is then divided by the sum of their weights. For "bce_with_logits" they
    weigh the labels.
    """
    label_smoothing: float
    """The share of each target of the cross entropy that is spread evenly over all classes.
    Default: 0.
    """
    positive_weight: float
    """The factor on the positive examples of "bce_with_logits", as PyTorch's `pos_weight`.
    Default: 1.
    """
    positive_weights: Sequence[float]
    """A further such factor for each label, or none."""
    huber_delta: float
    """The error at which "huber" turns from quadratic to linear. Default: 1."""


class FitOptions(TypedDict, total=False):
    epochs: int
    """The number of epochs to finish. Default: 1. If an earlier fit on the same data left an
    epoch unfinished, that epoch is resumed, and counts.
    """
    batch_size: int
    """128; 0 means all rows, which GD and L-BFGS always take. The last batch may be short. If
    it would have one row and batch norm needs two, it takes half of the batch before it.
    """
    shuffle: bool
    """True, the default, draws a new order of the rows for each epoch; False keeps theirs."""
    drop_last: bool
    """With True, an epoch of several batches leaves out a short last one. Default: False."""
    progress_batches: int
    progress_seconds: float
    """Unless 0, the default, it also runs after a batch once so many seconds have passed
    without it.
    """
    patience: int
    """Unless 0, the default, the fit stops once the validation loss has not improved for so
    many epochs. Then, and after its last epoch, the model gets the weights with the lowest
    validation loss. The optimizer keeps the count and a copy of the trained weights, so a
    further fit with patience on the same validation data goes on as if the first had not
    ended, from the latest weights.
    """
    min_improvement: float
    """By how much the validation loss must fall to count as an improvement. Default: 0."""
    group_by_length: bool
    """Whether to shuffle rows of similar length into the same batch, and to cut off the padding
    that all rows of a batch end with. A row ends with the last token of its attention mask
    or, in a causal model without one, with its last target that is not ignored.
    `Model.fit_batches` refuses it. Default: False.
    """
    recompute_activations: bool
    """Whether this fit saves memory as `Model.set_recomputation` describes. Default: False."""


class CollectiveOptions(TypedDict, total=False):
    rank: int
    """This process's number, below `rank_count`; 0 of 1."""
    bucket_bytes: int
    """The most of a gradient that one transfer takes, 8 to 2^30, and the same on all ranks; 16
    MiB.
    """
    timeout_seconds: float
    """How long NCCL's transfers wait for the other ranks. Default: 600."""


class GenerateOptions(TypedDict, total=False):
    temperature: float
    """Divides the logits before a token is drawn. 0, the default, takes the most likely token."""
    top_k: int
    """Only so many of the most likely tokens can be drawn; 0, the default, for all."""
    top_p: float
    """Of those, only the fewest most likely ones that hold this share of their probability.
    Default: 1.
    """
    seed: int
    """With a token's position, it decides the draw. Default: 0."""
    flags: int
    """`constants.GENERATE_*` flags. Default: 0."""
    repetition_penalty: float
    """Divides the positive logits, and multiplies the negative ones, of the tokens that the
    prompt or the reply has. It is applied first. Default: 1.
    """
    min_p: float
    """After `top_p`, drops the tokens that are less than this many times as likely as the best.
    Default: 0.
    """
    log_probabilities: bool
    """Whether to compute log-probabilities. They are those of the distribution that the token
    is drawn from, after all options; a greedy choice counts as a temperature of 1 without
    any cut. Default: False.
    """
    top_log_probabilities: int
    """For how many of the most likely tokens each event has them. Above 0 it implies the
    former. Default: 0.
    """
    batch_size: int
    """The most sequences that `Model.generate_batch` runs at once, if it has no state. Default:
    32.
    """


class ExplainOptions(TypedDict, total=False):
    """The score that is explained is the target's output less the contrast's, or else the sum
    of the output times `output_seed`, or else the output's cosine with `similar_to`.
    """

    method: ExplainMethod
    """Default: "auto"."""
    output: Node
    """The node to explain; None, the default, for the first output of floats. For classes it is
    (batch, classes) or (batch, length, classes), or with a `pixel` it is images.
    """
    target: int
    """Default: `constants.CLASS_TOP`."""
    contrast: int
    """Default: `constants.CLASS_NONE`."""
    targets: Operand
    """Where not None, they replace those two: an integer for each sample."""
    contrasts: Operand
    position: int
    """In a sequence of outputs; -1, for the last."""
    output_seed: Operand
    """Floats of the output's shape, or None."""
    eps: float
    """Of a composite's epsilon rule. Default: 1e-6."""
    stabilizer: float
    """The eps of every other division. Default: 1e-6."""
    gamma: float
    """For a composite, as in `LrpOptions`."""
    low: float
    high: float
    lows: Operand
    highs: Operand
    ignore_bias: bool
    steps: int
    """The intervals of integrated gradients, and the noisy copies of SmoothGrad. Default: 32."""
    conv_gamma: float
    """The gamma of convolutions under "cp_lrp_gamma". Default: 1."""
    dense_gamma: float
    """That of dense layers. Default: 0.05."""
    avoid_lrp: bool
    """Whether "auto" and "most_faithful" keep to the methods that are not layer-wise relevance
    propagation. Any other method of that kind is then an error. Default: False.
    """
    feature_map: Node
    """The node at which Grad-CAM looks. With None, the default, it is the last images that a
    layer with weights reads, or the sequence that the last attention reads, whichever comes
    later.
    """
    pixel: int | tuple[int, int]
    """The row and the column whose classes are explained, in an output of images. Default: -1
    for both, which is none.
    """
    similar_to: Operand
    """Embeddings to compare the output with: floats of its shape, or with one row for all
    samples; or None.
    """
    noise: float
    """The deviation of SmoothGrad's noise, as a share of the range of a sample's values.
    Default: 0.15.
    """
    seed: int
    """Of that noise; 0. Copy `i` takes the stream (seed, 0x80000010, i), whose draws go to the
    inputs in turn.
    """
    patch: int
    """The side of the windows that occlusion and `Model.score_explanation` remove, in
    positions, each with all its channels. With 0, the default, an image has up to 14 windows
    along each side, and a row or a sequence has up to 1024.
    """
    stride: int
    """The step between the windows of occlusion, at most their side. With 0, the default, it is
    their side.
    """
    removal_steps: int
    """The steps in which `Model.score_explanation` removes all windows. Default: 16."""


class ReportOptions(TypedDict, total=False):
    title: str
    """The page's heading in UTF-8, or None."""
    prompt_length: int
    """If it is above 0, each token after so many is explained, as in `Model.explain_reply`.
    Default: 0.
    """


class HeatmapOptions(TypedDict, total=False):
    """Relevance is red, its negative blue, and 0 has no colour."""

    limit: float
    """The magnitude that has the full colour. With 0, the default, each map has its own: the
    largest for tokens, and for pixels one that 1 in 200 exceeds.
    """
    opacity: float
    """Of the grey image under a map, from 0 to 1. Default: 0.3."""
    zoom: int
    """The side of the square that an element becomes; 0, the default, enlarges small maps."""
    columns: int
    """The maps in a row; 0, the default, makes about as many as there are rows."""
    flags: int
    title: str
    """Of a page of tokens. Default: None."""


class TableOptions(TypedDict, total=False):
    """A name finds the column that has just that name, or else the one that differs from it
    only in case, spaces, brackets or the signs _ - . #.
    """

    dtype: Dtype
    """f32, the default, or f64."""
    missing: Missing
    """Default: "refuse"."""
    fill: float
    """NaN."""
    target: str
    """The column for `targets`, or None."""
    schema: str
    """None, or that of an earlier table in place of all those names. It gives the same columns,
    classes and typical values, and its target is only looked for if `targets` is wanted.
    """
    header_line: int
    """0 to find out; or a line from 1, or `constants.TABLE_NO_HEADER`."""
    similar_labels: SimilarLabels
    """Default: "refuse"."""
    encoding: str
    """The file's encoding, as a label of the WHATWG Encoding Standard such as "windows-1251" or
    "utf-16le". With None, the default, a byte-order mark decides, or else it is detected.
    """
    dates: Dates
    """Default: "refuse"."""
    allow_unknown_labels: bool
    """Whether a feature's label that the schema lacks becomes -1, and is no error. Default:
    False.
    """


class WeightsOptions(TypedDict, total=False):
    flags: int
    """`constants.WEIGHTS_*` flags. Default: 0."""
    prefix: str
    """None, or what the file has before each name, such as "module."."""


class PretrainedOptions(TypedDict, total=False):
    seed: int
    """These three are as in `ModelOptions`. The weights are cast to `dtype`, f32 by default: a
    half type halves a model that only generates, and a half precision suits one that trains.
    """
    dtype: Dtype
    precision: Precision
    flags: int
    """`constants.PRETRAINED_*` flags. Default: 0."""
    classes: int
    """Unless 0, the default, a text encoder or an image model gets a new random head with so
    many outputs, for fine-tuning. It is called "classifier", or "fc" in a model from timm.
    """
    quantization: Quantization
    """Unless "none", the default, matrices of floats are quantized as they are read, with the
    result of `Model.quantize`. A new head is left in floats, so that it can be trained.
    """


class LoraOptions(TypedDict, total=False):
    rank: int
    """The rank of each adapter. Default: 8."""
    alpha: float
    """The adapter's product is scaled by `alpha / rank`. Default: 8, as in peft."""
    dropout: float
    """The rate of dropout on the adapter's input in training. Default: 0."""


class EncodeOptions(TypedDict, total=False):
    flags: int
    """`constants.TOKENIZER_*` flags, as for `Tokenizer.encode`. Default: 0."""
    max_length: int
    """The most tokens of a row, special ones included. The default, 0, stands for the model's
    context as the tokenizer's folder gives it or, with `truncate`, for the length that
    sentence-transformers cuts to.
    """
    truncate: bool
    """Whether to cut the end off a longer text. Of a pair, the longer text is cut first. With
    the default, False, such a text raises `DataError`.
    """
    pad_to_max_length: bool
    """Whether to pad to `max_length`, and not to the longest row. Default: False."""
    pad_left: bool
    """Whether the padding comes before the tokens. Default: False."""


@dataclass(frozen=True, kw_only=True)
class MemoryStats:
    """All that a device has allocated, workspace included; wrapped memory does not count."""

    bytes_in_use: int
    peak_bytes: int
    allocations: int
    releases: int


@dataclass(frozen=True, kw_only=True)
class BackendProperties:
    compiled: bool
    """True if it is in this build."""
    loads: bool
    """True if its driver, compiler and BLAS library load."""
    driver_version: int
    """In the vendor's encoding, such as 12040 for CUDA 12.4; 0 for other back ends than CUDA
    and HIP, or unless it loads.
    """
    runtime_version: int
    reason: str
    """Unless it loads: why not, and what to install."""


@dataclass(frozen=True, kw_only=True)
class DeviceProperties:
    kind: DeviceKind
    index: int
    id: str
    """For `Device`, such as "cuda:0"."""
    name: str
    uuid: str
    """"GPU-" and 32 hexadecimal digits in five groups; empty except on CUDA and HIP."""
    total_memory: int
    """In bytes; 0 where the system does not say."""
    free_memory: int
    dtypes: int
    """Bit `1 << dtype` for each dtype that it stores. `c.lib.px_op_supported` tells what it
    computes on.
    """
    threads_per_block: int
    """0 for the CPU."""
    compute_major: int
    compute_minor: int
    threads: int
    """0 for a GPU."""
    simd: SimdLevel


@dataclass(frozen=True, kw_only=True)
class ProfileRow:
    """The sums over all calls of one op on operands of the same dtypes and shapes. The strings
    are for people, may differ between versions.
    """

    op: str
    operands: str
    calls: int
    seconds: float
    flops: float
    """The multiplications and additions that define a product, convolution, attention or
    recurrent layer; 0 for other ops.
    """
    bytes: float
    """Of the operands, each counted once in a call."""


@dataclass(frozen=True, kw_only=True)
class ModelSummary:
    dtype: Dtype
    precision: Precision
    input_count: int
    output_count: int
    parameter_count: int
    """The named tensors, which `Model.parameter_names` lists."""
    weight_count: int
    """Their elements: the length of the flat vector."""
    plans_compiled: int
    """One for each new kind of pass and set of shapes, and again for one that was dropped."""
    loss_scale: float
    """The present scale of "f16", or else 1; and the updates that it has skipped."""
    skipped_steps: int


@dataclass(frozen=True, kw_only=True)
class OptimizerSummary:
    steps: int
    """Updates applied."""
    epochs: int
    learning_rate: float
    """Of the next update, with the schedules applied."""


@dataclass(frozen=True, kw_only=True)
class Iteration:
    """One entry of a history."""

    loss: float
    gradient_norm: float
    seconds: float
    """Since the call began."""


@dataclass(frozen=True, kw_only=True)
class MinimizeResult:
    stop_reason: StopReason
    iterations: int
    evaluations: int
    history_count: int
    """The entries of the history that were written."""
    loss: float
    """At the parameters as they are left."""
    gradient_norm: float
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    loss: float
    accuracy: float
    """For the cross entropy, the share of the rows that count whose largest logit is the
    target's; otherwise NaN.
    """


@dataclass(frozen=True, kw_only=True)
class FitProgress:
    """Where a fit stands. Counts and times are of this call."""

    stop_reason: StopReason
    epochs: int
    """Those finished."""
    rows_done: int
    """Of the present epoch, which ends when this is `rows`."""
    rows: int
    evaluations: int
    """Of loss and gradient: one for each batch, and for each trial of L-BFGS."""
    loss: float
    """The mean over the epoch's rows so far, or over their targets that are not ignored. Each
    batch counts with its loss before the update. For L-BFGS it is the loss now.
    """
    validation_loss: float
    """As `Model.evaluate` gave them after the last epoch that ended; until then, NaN."""
    validation_accuracy: float
    learning_rate: float
    """Of the last batch."""
    seconds: float
    best_validation_loss: float
    """With `patience`: the lowest validation loss so far, and how many epochs the optimizer had
    finished then, counting those of earlier fits. Otherwise infinity and 0.
    """
    best_epoch: int


@dataclass(frozen=True, kw_only=True)
class Generation:
    stop_reason: StopReason
    token_count: int
    """The new ones, an end token included."""
    prompt_seconds: float
    """Until the first token, and in all."""
    seconds: float
    reused_token_count: int
    """The tokens of the prompt that did not have to be computed, because the cache had them."""
    log_probability: float
    """The sum over the new tokens, if the options ask for log-probabilities."""


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """Of one sample."""

    target: int
    """The classes that were explained, or `constants.CLASS_NONE`."""
    contrast: int
    score: float
    """For integrated gradients, less the baseline's."""
    relevance: float
    """Summed over all tensors of relevance."""
    conserved: float
    """`relevance / score`, or 0 if the score is 0."""
    method: ExplainMethod
    """The method that was used, which is never "auto" or "most_faithful"."""
    feature_map: Node | None
    """The node at which Grad-CAM looked, or None."""
    conv_gamma: float
    """The gammas of "cp_lrp_gamma", and otherwise 0. As options, these and the method give the
    same map again.
    """
    dense_gamma: float
    gain: float
    """After "most_faithful", this sample's symmetric relevance gain; otherwise 0."""


@dataclass(frozen=True, kw_only=True)
class Faithfulness:
    """How faithful one sample's map is. All are in the units of the score that is explained."""

    score: float
    """With nothing removed."""
    baseline_score: float
    """With all of the input removed."""
    most_relevant_first: float
    """The area under the curve of the score over the share that is removed, if the most
    relevant parts are removed first. It is low for a faithful map.
    """
    least_relevant_first: float
    """The same if the least relevant parts are removed first. It is high for a faithful map."""
    gain: float
    """The second area less the first: the symmetric relevance gain. A random map has 0 on
    average.
    """
