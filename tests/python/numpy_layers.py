"""Every layer in NumPy and f64, written from its formula. `p(name, shape)` gives a parameter."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

erf = np.vectorize(math.erf, otypes=[float])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


ACTIVATIONS = {
    "identity": lambda x: x,
    "neg": np.negative,
    "abs": np.abs,
    "square": np.square,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "ln": np.log,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "silu": lambda x: x * sigmoid(x),
    "softplus": lambda x: np.logaddexp(x, 0),
    "gelu": lambda x: x * (1 + erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "erf": erf,
    "leaky_relu": lambda x: np.where(x > 0, x, 0.01 * x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "hard_sigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hard_swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "sin": np.sin,
    "cos": np.cos,
}
silu = ACTIVATIONS["silu"]


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def dense(p, name, x, units, bias=True):
    y = x @ p(f"{name}.weight", (units, x.shape[-1])).T
    return y + p(f"{name}.bias", (units,)) if bias else y


def along(vector, x, axis):
    """The vector in a shape that broadcasts along that axis of x."""
    return vector.reshape([-1 if own == axis % x.ndim else 1 for own in range(x.ndim)])


def affine(p, name, x, axis):
    weight, bias = (p(f"{name}.{part}", (x.shape[axis],)) for part in ("weight", "bias"))
    return x * along(weight, x, axis) + along(bias, x, axis)


def standardized(x, axes, eps):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def layer_norm(p, name, x, axis, eps):
    return affine(p, name, standardized(x, axis, eps), axis)


def rms_norm(p, name, x, eps):
    scale = p(f"{name}.weight", x.shape[-1:])
    return scale * x / np.sqrt(np.square(x).mean(-1, keepdims=True) + eps)


def group_norm(p, name, x, groups, eps):
    return affine(p, name, standardized(x.reshape(len(x), groups, -1), 2, eps).reshape(x.shape), 1)


def batch_norm(p, name, x, eps, training):
    mean, variance = (p(f"{name}.running_{part}", x.shape[1:2]) for part in ("mean", "var"))
    if training:
        return affine(p, name, standardized(x, (0, *range(2, x.ndim)), eps), 1)
    return affine(p, name, (x - along(mean, x, 1)) / np.sqrt(along(variance, x, 1) + eps), 1)


def windows(x, kernel, stride, padding, dilation=(1, 1), fill=0.0):
    """Of (batch, channels, rows, columns, kernel height, kernel width)."""
    padded = np.pad(x, [(0, 0), (0, 0), *((own, own) for own in padding)], constant_values=fill)
    reach = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilation, strict=True)]
    every = sliding_window_view(padded, reach, (2, 3))
    return every[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def conv2d(p, name, x, outputs, groups, bias, kernel, **window):
    weight = p(f"{name}.weight", (groups, outputs // groups, x.shape[1] // groups, *kernel))
    taps = windows(x, kernel, **window)
    y = np.einsum("ngcyxij,gocij->ngoyx", taps.reshape(len(x), groups, -1, *taps.shape[2:]), weight)
    y = y.reshape(len(x), outputs, *y.shape[3:])
    return y + along(p(f"{name}.bias", (outputs,)), y, 1) if bias else y


def conv_transpose2d(p, name, x, outputs, groups, bias, extra, kernel, stride, padding, dilation):
    weight = p(f"{name}.weight", (groups, x.shape[1] // groups, outputs // groups, *kernel))
    spans = [(size - 1) * step + 1 for size, step in zip(x.shape[2:], stride, strict=True)]
    sizes = [spans[axis] + dilation[axis] * (kernel[axis] - 1) + extra for axis in (0, 1)]
    y, grouped = np.zeros((len(x), outputs, *sizes)), x.reshape(len(x), groups, -1, *x.shape[2:])
    for i, j in np.ndindex(*kernel):
        tap = np.einsum("ngcyx,gco->ngoyx", grouped, weight[..., i, j])
        part = y[:, :, i * dilation[0] :, j * dilation[1] :][:, :, : spans[0], : spans[1]]
        part[:, :, :: stride[0], :: stride[1]] += tap.reshape(len(x), outputs, *x.shape[2:])
    y = y[:, :, padding[0] : sizes[0] - padding[0], padding[1] : sizes[1] - padding[1]]
    return y + along(p(f"{name}.bias", (outputs,)), y, 1) if bias else y


def cubic(distance):
    near = 1.25 * distance**3 - 2.25 * distance**2 + 1
    far = -0.75 * (distance**3 - 5 * distance**2 + 8 * distance - 4)
    return np.where(distance <= 1, near, far)


def resize(x, sizes, mode, aligned):
    for axis, new in enumerate(sizes, 2):
        old, at = x.shape[axis], np.arange(new)
        centres = at * (old - 1) / max(new - 1, 1) if aligned else (at + 0.5) * old / new - 0.5
        matrix, first = np.zeros((new, old)), np.floor(centres).astype(int)
        if mode == "nearest":
            matrix[at, (at.astype(np.float32) * np.float32(old / new)).astype(int)] = 1
        for tap in {"nearest": [], "bilinear": [0, 1], "bicubic": [-1, 0, 1, 2]}[mode]:
            distance = np.abs(first + tap - centres)
            weights = cubic(distance) if mode == "bicubic" else 1 - distance
            np.add.at(matrix, (at, np.clip(first + tap, 0, old - 1)), weights)
        x = np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
    return x


def split_heads(x, heads):
    return x.reshape(*x.shape[:2], heads, -1)


def rope(x, heads):
    a, b = np.split(split_heads(x, heads), 2, -1)
    frequencies = 10_000.0 ** (-np.arange(a.shape[-1]) / a.shape[-1])
    angles = np.arange(x.shape[1])[:, None, None] * frequencies
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([a * cos - b * sin, a * sin + b * cos], -1).reshape(x.shape)


def attention(q, k, v, heads, causal):
    q, k, v = (split_heads(own, heads) for own in (q, k, v))
    scores = np.einsum("nqhc,nkhc->nhqk", q, k) / q.shape[-1] ** 0.5
    if causal:
        scores = np.where(np.tri(q.shape[1], dtype=bool), scores, -np.inf)
    return np.einsum("nhqk,nkhc->nqhc", softmax(scores), v).reshape(*q.shape[:2], -1)


def retention(q, k, v, decay):
    steps = np.arange(q.shape[1])
    return (q @ k.swapaxes(1, 2) * np.tril(decay ** np.abs(steps[:, None] - steps))) @ v


def recurrent(p, name, x, cell, hidden, suffix=""):
    rows = hidden * {"lstm": 4, "gru": 3}.get(cell, 1)
    sizes = {"weight_ih": (rows, x.shape[2]), "weight_hh": (rows, hidden)}
    sizes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
    w_x, w_h, b_x, b_h = (p(f"{name}.{part}_l0{suffix}", size) for part, size in sizes.items())
    h, c, steps = np.zeros((len(x), hidden)), 0, []
    for step in x.swapaxes(0, 1):
        given, own = step @ w_x.T + b_x, h @ w_h.T + b_h
        if cell == "lstm":
            i, f, g, o = np.split(given + own, 4, 1)
            c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
            h = sigmoid(o) * np.tanh(c)
        elif cell == "gru":
            r, z = np.split(sigmoid(given + own)[:, : 2 * hidden], 2, 1)
            h = (1 - z) * np.tanh(given[:, 2 * hidden :] + r * own[:, 2 * hidden :]) + z * h
        else:
            h = np.tanh(given + own)
        steps.append(h)
    return np.stack(steps, 1)


def delayed(x, steps):
    return np.pad(x, [(0, 0), (steps, 0), (0, 0)])[:, : x.shape[1]]


def causal_conv1d(p, name, x, kernel):
    weight, bias = p(f"{name}.weight", (x.shape[2], kernel)), p(f"{name}.bias", x.shape[2:])
    return bias + sum(weight[:, tap] * delayed(x, kernel - 1 - tap) for tap in range(kernel))


def mamba_block(p, name, stream, inner, states):
    own, x = f"{name}.mixer", rms_norm(p, f"{name}.norm", stream, 1e-5)
    x, gate = np.split(dense(p, f"{own}.in_proj", x, 2 * inner, bias=False), 2, 2)
    x = silu(causal_conv1d(p, f"{own}.conv1d", x, 4))
    selected = dense(p, f"{own}.x_proj", x, 1 + 2 * states, bias=False)
    z, b, c = np.split(selected, [1, 1 + states], 2)
    delta = np.logaddexp(dense(p, f"{own}.dt_proj", z, inner), 0)[..., None]
    a, h, y = -np.exp(p(f"{own}.A_log", (inner, states))), 0, p(f"{own}.D", (inner,)) * x
    for t in range(x.shape[1]):
        h = np.exp(delta[:, t] * a) * h + delta[:, t] * b[:, t, None] * x[:, t, :, None]
        y[:, t] += (h * c[:, t, None]).sum(-1)
    return stream + dense(p, f"{own}.out_proj", y * silu(gate), stream.shape[2], bias=False)


def rwkv_block(p, name, stream, hidden):
    width = stream.shape[2]

    def shifted(layer, part, x, units=width):
        mix = p(f"{name}.{layer}.time_mix_{part}", (width,))
        mixed = mix * x + (1 - mix) * delayed(x, 1)
        return dense(p, f"{name}.{layer}.{part}", mixed, units, bias=False)

    x = layer_norm(p, f"{name}.ln1", stream, -1, 1e-5)
    r, k, v = (shifted("attention", part, x) for part in ("receptance", "key", "value"))
    w, u = (p(f"{name}.attention.time_{part}", (width,)) for part in ("decay", "first"))
    a, b, y = 0, 0, np.empty_like(v)
    for t in range(x.shape[1]):
        now, kept = np.exp(k[:, t]), np.exp(-np.exp(w))
        y[:, t] = (a + np.exp(u) * now * v[:, t]) / (b + np.exp(u) * now)
        a, b = kept * a + now * v[:, t], kept * b + now
    stream = stream + dense(p, f"{name}.attention.output", sigmoid(r) * y, width, bias=False)
    x = layer_norm(p, f"{name}.ln2", stream, -1, 1e-5)
    key = np.maximum(shifted("feed_forward", "key", x, hidden), 0) ** 2
    value = dense(p, f"{name}.feed_forward.value", key, width, bias=False)
    return stream + sigmoid(shifted("feed_forward", "receptance", x)) * value
