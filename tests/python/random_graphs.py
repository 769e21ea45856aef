"""Draws a graph layer by layer, both as a model and as a list of NumPy functions.

A recipe proposes a layer. It is kept if NumPy can compute it for two batches of different sizes,
so the library has no say in which graphs are tried.
"""

import operator
import random
from dataclasses import dataclass
from functools import partial

import numpy as np
import numpy_layers as layers

import pulsatrix as px
from pulsatrix.constants import LAYER_NO_BIAS

# The batch, the length, the height and the width.
SIZES = [(2, 5, 7, 6), (3, 7, 5, 9)]
VOCABULARY, EPS = 6, 0.1


class UnfitError(Exception):
    """The proposed layer does not fit its operands."""


def require(condition):
    if not condition:
        raise UnfitError


@dataclass(eq=False)
class Value:
    node: px.Node
    compute: object
    operands: list
    # What it is for each batch.
    samples: list

    @property
    def shape(self):
        """A variable axis is None."""
        return self.node.shape

    @property
    def kind(self):
        return self.samples[0].dtype.kind


class Graph:
    def __init__(self, model, seed, recipes, size=14):
        """With `CONSERVING` as its recipes, nothing in it is a source or a sink of relevance."""
        self.model, self.draw, self.rng = model, random.Random(seed), np.random.default_rng(seed)
        self.is_conserving = recipes is CONSERVING
        self.values, self.parameters, self.kept, self.is_training = [], {}, [], False
        self.batches = [self._batch(*sizes) for sizes in SIZES]
        shapes = [["batch", "length", 4], ["batch", 2, "height", "width"], ["batch", "length"]]
        for index, shape in enumerate(shapes):
            node = model.typed_input(shape, "i32" if index == 2 else None)
            samples = [batch[index] for batch in self.batches]
            self.values.append(Value(node, None, [], samples))
        recipes = [own for own in recipes if model.summarize().dtype != "f64" or own not in NARROW]
        while len(self.kept) < size:
            # Trying a recipe several times keeps the choosy ones from being rare.
            recipe = self.draw.choice(recipes)
            if any(self._try(recipe) for _ in range(20)):
                self.kept.append(recipe)
        read = {operand for value in self.values for operand in value.operands}
        self.outputs = [own for own in self.values[3:] if own not in read and own.kind == "f"]
        self.outputs = self.outputs or self.values[:1]
        model.set_outputs([own.node for own in self.outputs])
        assert set(model.parameter_names()) == set(self.parameters)
        for name, values in self.parameters.items():
            view = model.parameters(name)
            view[:] = values.reshape(view.shape)

    def _batch(self, batch, length, height, width):
        floats = [self.normal(batch, length, 4), self.normal(batch, 2, height, width)]
        return (*floats, self.rng.integers(VOCABULARY, size=(batch, length)))

    def _try(self, recipe):
        try:
            recipe(self)
        except UnfitError:
            return False
        return True

    def normal(self, *shape):
        """Numbers that f32 holds exactly."""
        return self.rng.normal(size=shape).astype(np.float32).astype(float)

    def parameter(self, name, shape):
        if name not in self.parameters:
            values = self.normal(*shape) / 2
            self.parameters[name] = np.abs(values) + 0.5 if name.endswith("_var") else values
        require(self.parameters[name].size == np.prod(shape))
        return self.parameters[name].reshape(shape)

    @property
    def name(self):
        """For the next layer."""
        return f"layer{len(self.values)}"

    def pick(self, kinds="f", ranks=range(6), fixed=(), like=None):
        """A value, more often a late one, whose axes `fixed` are not variable."""
        fitting = [
            value
            for value in self.values
            if value.kind in kinds
            and len(value.shape) in ranks
            and all(value.shape[axis] for axis in fixed)
            and (like is None or all(map(same_shape, value.samples, like.samples)))
        ]
        require(fitting)
        return self.draw.choices(fitting, range(1, len(fitting) + 1))[0]

    def axis(self, value):
        require(value.shape)
        return self.draw.randrange(-len(value.shape), len(value.shape))

    def add(self, build, compute, *operands):
        """`build` takes the operands' nodes, and `compute` their arrays."""
        known = dict(self.parameters)
        try:
            with np.errstate(all="raise", under="ignore"):
                arrays = zip(*(own.samples for own in operands), strict=True)
                samples = [np.asarray(compute(*own)) for own in (arrays if operands else [(), ()])]
            for sample in samples:
                require(0 < sample.size <= 3000 and sample.ndim <= 5 and np.abs(sample).max() < 30)
        except (ArithmeticError, IndexError, ValueError, UnfitError) as error:
            self.parameters = known
            raise UnfitError from error
        node = build(*(own.node for own in operands))
        for sample in samples:
            pairs = zip(node.shape, sample.shape, strict=True)
            assert all(known in (None, size) for known, size in pairs), self.model.describe()
        self.values.append(Value(node, compute, operands, samples))
        return self.values[-1]

    def evaluate(self, inputs, is_training=False):
        self.is_training, results = is_training, dict(zip(self.values, inputs, strict=False))
        for value in self.values[3:]:
            results[value] = np.asarray(value.compute(*map(results.get, value.operands)))
        return [results[own] for own in self.outputs]

    def layer(self, build, compute, x, **options):
        """For a layer with parameters: `compute` also takes their source and the layer's name."""
        build = partial(build, name=self.name, **options)
        return self.add(build, partial(compute, self.parameter, self.name), x)

    def bias(self):
        """Whether a layer has one, and its flags."""
        has_bias = not self.is_conserving and self.draw.random() < 0.7
        return has_bias, 0 if has_bias else LAYER_NO_BIAS

    def activation(self):
        return self.draw.choice(["identity", "relu", "tanh", "gelu"])


def same_shape(a, b):
    return a.shape == b.shape


def reshape(g):
    x = g.pick("fib", range(1, 6))
    shape = g.draw.choice([[-1], [0, -1], [0, 2, -1], [-1, 2], [0, 0, -1], [0, 0, -1, 2]])
    own = lambda a: [a.shape[axis] if size == 0 else size for axis, size in enumerate(shape)]  # noqa: E731
    g.add(lambda a: g.model.reshape(a, shape), lambda a: a.reshape(own(a)), x)


def flatten(g):
    g.add(g.model.flatten, lambda a: a.reshape(len(a), -1), g.pick(ranks=range(2, 6)))


def transpose(g):
    x = g.pick("fib", range(2, 6))
    axes = g.draw.sample(range(len(x.shape)), len(x.shape))
    g.add(lambda a: g.model.transpose(a, axes), lambda a: a.transpose(axes), x)


def index(g):
    parts = [0, -1, 1, None, ..., *[slice(None)] * 4, slice(1, None), slice(None, -1), slice(2)]
    parts += [slice(None, None, 2), slice(None, None, -1), slice(-2, None), slice(3, 0, -2)]
    key = tuple(g.draw.choices(parts, k=g.draw.randint(1, 3)))
    x = g.pick("fib")
    require(any(part not in (..., slice(None)) for part in key))
    g.add(lambda a: a[key], lambda a: a[key], x)


def expand(g):
    x = g.pick(ranks=range(4))
    shape = [3, *[-1] * len(x.shape)]
    g.add(lambda a: g.model.expand(a, shape), lambda a: np.broadcast_to(a, (3, *a.shape)), x)


def concat(g):
    x = g.pick(ranks=range(1, 6))
    axis, others = g.axis(x), [g.pick(ranks=[len(x.shape)]) for _ in range(g.draw.randint(1, 2))]
    g.add(lambda *a: g.model.concat(a, axis), lambda *a: np.concatenate(a, axis), x, *others)


def pad(g):
    x = g.pick(ranks=range(2, 6))
    modes = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
    mode, pads = g.draw.choice(list(modes)), g.draw.choices([0, 1, 2], k=4)
    require(all(min(own.shape[-2:]) > max(pads) for own in x.samples))
    value = 0 if g.is_conserving else 0.5
    widths = [(0, 0)] * (len(x.shape) - 2) + [pads[2:], pads[:2]]
    options = {"constant_values": value} if mode == "constant" else {}
    compute = partial(np.pad, pad_width=widths, mode=modes[mode], **options)
    g.add(lambda a: g.model.pad(a, pads, mode=mode, value=value), compute, x)


def gather(g):
    x, listed = g.pick(ranks=range(1, 5)), g.draw.choice([[1, -1, 1], [[0], [1]]])
    axis = g.axis(x)
    if g.draw.random() < 0.5:
        g.add(lambda a: g.model.gather(a, listed, axis), lambda a: a.take(listed, axis), x)
    else:
        g.add(lambda a, b: g.model.gather(a, b, axis), lambda a, b: a.take(b, axis), x, g.pick("i"))


def cast(g):
    dtype = g.model.summarize().dtype
    g.add(lambda a: g.model.cast(a, dtype), lambda a: a.astype(float), g.pick("fib"))


def weight(g):
    """A parameter or a constant in the shape of some value's last axes."""
    shape, name = [size or 1 for size in g.pick().shape[-g.draw.randint(1, 2) :]], g.name
    require(shape)
    if g.draw.random() < 0.3:
        values = g.normal(*shape)
        return g.add(lambda: g.model.constant(values), lambda: values)
    build = partial(g.model.custom_parameter, shape, 0, 1, name=name)
    return g.add(build, partial(g.parameter, name, shape))


def binary(g):
    choices = [operator.add, operator.sub, operator.mul]
    op, a, b = g.draw.choice(choices), g.pick(), g.pick("f" if g.is_conserving else "fi")
    g.add(op, op, a, b)


def strict_binary(g):
    build, compute = g.draw.choice([(g.model.add, np.add), (g.model.multiply, np.multiply)])
    g.add(build, compute, a := g.pick(), g.pick(like=a))


def with_number(g):
    choices = [lambda a: a * 3, lambda a: -0.5 * a, lambda a: a / 4, lambda a: a**2, lambda a: a**3]
    choices += [] if g.is_conserving else [lambda a: 1 - a, lambda a: a + 0.25, lambda a: 1.5**a]
    op = g.draw.choice(choices)
    g.add(op, op, g.pick())


def quotient_or_power(g):
    op = g.draw.choice([lambda a, b: a / (b * b + 1), lambda a, b: (a * a + 0.5) ** b])
    g.add(op, op, g.pick(), g.pick())


def expect_no_ties(a, b):
    require(all(np.abs(x - y).min() > 1e-3 for x, y in zip(a.samples, b.samples, strict=True)))


def choice(g):
    a, b = g.pick(), g.pick()
    try:
        expect_no_ties(a, b)
    except ValueError as error:
        raise UnfitError from error
    name, compute = g.draw.choice([("min", np.minimum), ("max", np.maximum)])
    if g.draw.random() < 0.5:
        g.add(partial(g.model.binary, op=name), compute, a, b)
    else:
        op = g.draw.choice([operator.lt, operator.ge])
        g.add(g.model.where, np.where, g.add(op, op, a, b), g.pick(), a)


def matmul(g):
    a = g.pick(ranks=range(1, 5))
    if a.shape[-1] and g.draw.random() < 0.4:
        shape, name = [a.shape[-1], *g.draw.choice([[], [3]])], g.name

        def build(node):
            return node @ g.model.custom_parameter(shape, 0, 1, name=name)

        g.add(build, lambda x: x @ g.parameter(name, shape), a)
    else:
        g.add(operator.matmul, operator.matmul, a, g.pick(ranks=range(1, 5)))


def reduce(g):
    x, keep = g.pick(ranks=range(1, 6)), g.draw.random() < 0.5
    axes = tuple(g.draw.sample(range(len(x.shape)), g.draw.randint(1, min(2, len(x.shape)))))
    op = g.draw.choice(["sum", "mean", "max", "min", "prod"])
    compute = partial(getattr(np, op), axis=axes, keepdims=keep)
    g.add(lambda a: g.model.reduce(a, op, axes, keep_axes=keep), compute, x)


def activation(g):
    x, op = g.pick(), g.draw.choice(list(layers.ACTIVATIONS))
    if op in ("sqrt", "ln"):
        require(all(own.min() > 0.05 for own in x.samples))
    require(not g.is_conserving or (op != "ln" and layers.ACTIVATIONS[op](np.zeros(1)) == 0))
    g.add(lambda a: g.model.activation(a, op), layers.ACTIVATIONS[op], x)


def activation_with_setting(g):
    choices = [
        (lambda a: g.model.leaky_relu(a, 0.2), lambda a: np.where(a > 0, a, 0.2 * a)),
        (lambda a: g.model.elu(a, 0.7), lambda a: np.where(a > 0, a, 0.7 * np.expm1(a))),
        (lambda a: g.model.clip(a, -0.7, 1.3), lambda a: a.clip(-0.7, 1.3)),
        (lambda a: g.model.dropout(a, 0), lambda a: a),
    ]
    g.add(*g.draw.choice(choices), g.pick())


def softmax(g):
    x = g.pick(ranks=range(2, 6))
    if g.draw.random() < 0.3:
        g.add(g.model.logsumexp, lambda a: np.log(np.exp(a).sum(-1, keepdims=True)), x)
    else:
        axis = g.axis(x)
        g.add(lambda a: g.model.softmax_along(a, axis), partial(layers.softmax, axis=axis), x)


def dense(g):
    x, units = g.pick(ranks=range(2, 6), fixed=[-1]), g.draw.choice([2, 4, 9])
    (bias, flags), op = g.bias(), g.activation()

    def compute(p, name, a):
        return layers.ACTIVATIONS[op](layers.dense(p, name, a, units, bias))

    g.layer(g.model.dense, compute, x, units=units, activation=op, flags=flags)


def tied_dense(g):
    x = g.pick(ranks=range(2, 6), fixed=[-1])
    names = [name for name, own in g.parameters.items() if own.shape[1:] == x.shape[-1:]]
    names = [name for name in names if len(g.model.find_node(name).shape) == 2]
    require(names)
    name = g.draw.choice(names)
    g.add(lambda a: g.model.tied_dense(a, name), lambda a: a @ g.parameters[name].T, x)


def embedding(g):
    name = g.name

    def build(tokens):
        return g.model.embedding(tokens, VOCABULARY, 4, name=name)

    g.add(build, lambda a: g.parameter(f"{name}.weight", (VOCABULARY, 4))[a], g.values[2])


def norm(g):
    x = g.pick(ranks=range(2, 6))
    axis = g.axis(x)
    require(x.shape[axis])
    if axis == -1 and g.draw.random() < 0.5:
        g.layer(g.model.rms_norm, partial(layers.rms_norm, eps=EPS), x, eps=EPS)
    else:
        compute = partial(layers.layer_norm, axis=axis, eps=EPS)
        g.layer(g.model.layer_norm_along, compute, x, axis=axis, eps=EPS)


def channel_norm(g):
    x, groups = g.pick(ranks=[2, 3, 4], fixed=[1]), g.draw.choice([0, 0, 1, 2])
    if groups:
        require(x.shape[1] % groups == 0)
        compute = partial(layers.group_norm, groups=groups, eps=EPS)
        g.layer(g.model.group_norm, compute, x, groups=groups, eps=EPS)
    else:
        require(all(own[:, 0].size > 1 for own in x.samples))

        def normalize(p, name, a):
            return layers.batch_norm(p, name, a, EPS, g.is_training)

        g.layer(g.model.batch_norm, normalize, x, eps=EPS)


def convolution(g):
    x, (bias, flags), groups = g.pick(ranks=[3, 4], fixed=[1]), g.bias(), g.draw.choice([1, 1, 2])
    require(x.shape[1] % groups == 0)
    choices = {"kernel": [1, 2, 3], "stride": [1, 1, 2], "padding": [0, 1], "dilation": [1, 1, 2]}
    window = {name: g.draw.choices(own, k=2) for name, own in choices.items()}
    op, shared = g.activation(), {"outputs": g.draw.choice([2, 4]), "groups": groups}
    options = shared | window | {"activation": op, "flags": flags}
    if len(x.shape) == 3:
        row = {name: [int(name != "padding"), own[0]] for name, own in window.items()}

        def along_row(p, name, a):
            return layers.conv2d(p, name, a[:, :, None], bias=bias, **shared, **row)[:, :, 0]

        build, linear = g.model.conv1d, along_row
    elif g.draw.random() < 0.6:
        build, linear = g.model.conv2d, partial(layers.conv2d, bias=bias, **shared, **window)
    else:
        options["output_padding"] = extra = g.draw.randrange(min(window["stride"]))
        linear = partial(layers.conv_transpose2d, bias=bias, extra=extra, **shared, **window)
        build = g.model.conv_transpose2d
    g.layer(build, lambda *a: layers.ACTIVATIONS[op](linear(*a)), x, **options)


def pool(g):
    x, op = g.pick(ranks=[4]), g.draw.choice(["max", "average"])
    window = {"kernel": [2, 3], "stride": g.draw.choices([1, 2], k=2), "padding": [1, 0]}
    fill, reduction = (-np.inf, np.max) if op == "max" else (0, np.mean)

    def compute(a):
        return reduction(layers.windows(a, fill=fill, **window), (4, 5))

    g.add(lambda a: g.model.pool2d(a, op, **window), compute, x)


def resize(g):
    x, mode = g.pick(ranks=[3, 4]), g.draw.choice(["nearest", "bilinear", "bicubic"])
    aligned, like = mode != "nearest" and g.draw.random() < 0.5, g.pick(ranks=[len(x.shape)])
    build = partial(g.model.resize, mode=mode, align_corners=aligned)
    compute = partial(layers.resize, mode=mode, aligned=aligned)
    way = g.draw.randrange(3)
    if way == 0:
        g.add(build, lambda a: compute(a, [2 * size for size in a.shape[2:]]), x)
    elif way == 1:
        g.add(partial(build, size=(4, 11)), lambda a: compute(a, (4, 11)[: a.ndim - 2]), x)
    else:
        g.add(lambda a, b: build(a, like=b), lambda a, b: compute(a, b.shape[2:]), x, like)


def swiglu(g):
    gate = g.pick(ranks=range(2, 6))
    g.add(g.model.swiglu, lambda a, b: layers.silu(a) * b, gate, g.pick(like=gate))


def attention(g):
    q, causal, heads = g.pick(ranks=[3], fixed=[2]), g.draw.random() < 0.5, g.draw.choice([1, 2])
    require(q.shape[2] % (2 * heads) == 0 and q.shape[2] <= 16)
    if g.draw.random() < 0.5:
        q = g.add(lambda a: g.model.rope(a, heads), partial(layers.rope, heads=heads), q)
    build = partial(g.model.attention, heads=heads, key_heads=heads, causal=causal)
    compute = partial(layers.attention, heads=heads, causal=causal)
    g.add(build, compute, q, g.pick(like=q), g.pick(like=q))


def retention(g):
    q = g.pick(ranks=[3], fixed=[2])
    require(q.shape[2] <= 16)
    build = partial(g.model.retention, heads=1, decays=[0.75])
    g.add(build, partial(layers.retention, decay=0.75), q, g.pick(like=q), g.pick(like=q))


def recurrent(g):
    x, cell = g.pick(ranks=[3], fixed=[2]), g.draw.choice(["rnn_tanh", "lstm", "gru"])
    both = g.draw.random() < 0.4

    def compute(p, name, a):
        y = layers.recurrent(p, name, a, cell, 2)
        if not both:
            return y
        return np.dstack([y, layers.recurrent(p, name, a[:, ::-1], cell, 2, "_reverse")[:, ::-1]])

    y = g.layer(g.model.recurrent, compute, x, cell=cell, hidden=2, bidirectional=both)
    if g.draw.random() < 0.3:
        g.add(g.model.last_step, lambda a: a[:, -1], y)


def scan(g):
    x, way = g.pick(ranks=[3], fixed=[2]), g.draw.randrange(3)
    require(2 < x.shape[2] <= 16 and all(own.std(2).min() > 0.1 for own in x.samples))
    if way == 0:
        g.layer(g.model.causal_conv1d, partial(layers.causal_conv1d, kernel=3), x, kernel=3)
    elif way == 1:
        compute = partial(layers.mamba_block, inner=3, states=2)
        g.layer(g.model.mamba_block, compute, x, inner_channels=3, states=2)
    else:
        g.layer(g.model.rwkv_block, partial(layers.rwkv_block, hidden=3), x, hidden_channels=3)


def logic(g):
    x = g.pick(ranks=range(2, 6))
    truth = g.add(lambda a: g.model.activation(a, "sigmoid"), layers.sigmoid, x)
    if g.draw.random() < 0.5:
        g.add(
            lambda a: g.model.power_mean(a, -1, 3),
            lambda a: np.cbrt((a**3).mean(-1, keepdims=True)),
            truth,
        )
    else:
        either = partial(g.model.logic, op="or", norm="product")
        g.add(either, lambda a, b: a + b - a * b, truth, g.pick(like=x))


CONSERVING = [
    reshape,
    flatten,
    transpose,
    index,
    expand,
    concat,
    pad,
    gather,
    binary,
    strict_binary,
]
CONSERVING += [with_number, choice, matmul, reduce, activation, activation_with_setting, dense]
CONSERVING += [tied_dense, convolution, pool, resize, swiglu]
# Their kernels take no f64.
NARROW = [attention, retention, recurrent, scan, logic]
ALL = [
    *CONSERVING,
    *NARROW,
    cast,
    weight,
    quotient_or_power,
    softmax,
    embedding,
    norm,
    channel_norm,
]
