"""Small ONNX models, spelled as exporters spell them. Each takes `x` of (batch, length, 4)."""

import re

import numpy as np
import onnx

HEADER = '<ir_version: 9, opset_import: ["": {}, "local": 1, "ai.onnx.ml": 1]>'


def parse(text, opset=20, **arrays):
    """The arrays become initializers."""
    model = onnx.parser.parse_model(HEADER.format(opset) + text)
    for name, array in arrays.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def on_sequences(body, opset=20, functions="", **shapes):
    """An operand may be a literal: `[0, -1]`, `0.5f` or `1i`. A shape makes a random weight."""
    rng, arrays = np.random.default_rng(0), {}

    def store(match):
        name, own = f"val_{len(arrays)}", match[0]
        if own.endswith("f"):
            arrays[name] = np.float32(own[:-1])
        elif own.endswith("i"):
            arrays[name] = np.int64(own[:-1])
        else:
            arrays[name] = np.array(re.findall(r"-?\d+", own), np.int64)
        return name

    body = re.sub(r"(?<=[( ])(?<!= )(\[[-\d, ]*\]|-?\d[\d.e-]*[fi])(?=[,)])", store, body)
    for name, own in shapes.items():
        arrays[name] = rng.normal(0, 0.5, own).astype(np.float32) if type(own) is tuple else own
    signature = "model (float[batch, length, 4] x) => (float[] y)"
    return parse(f"{signature} {{ {body} }} {functions}", opset, **arrays)


def transformer(mask, scores="product = MatMul(q, k)  scores = Div(product, 1.4142135f)"):
    """A block of BERT, with the lines that make `mask` of `length` and `keep`."""
    heads = "".join(
        f"""{name}0 = MatMul(n, w{name})  {name}1 = Add(b, {name}0)
        {name}2 = Reshape({name}1, split)  {name} = Transpose <perm = {order}> ({name}2) """
        for name, order in [("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3])]
    )
    body = f"""
        shape = Shape(x)  outer = Slice(shape, [0], [2])  length = Gather(shape, 1i)
        split = Concat <axis = 0> (outer, [-1, 2])
        first = Gather <axis = 2> (x, 0i)  keep = Less(first, 0.9f)  {mask}
        mean = ReduceMean(x, [-1])  centred = Sub(x, mean)  squares = Pow(centred, 2f)
        variance = ReduceMean(squares, [-1])  raised = Add(variance, 1e-5f)  root = Sqrt(raised)
        unit = Div(centred, root)  scaled = Mul(unit, gain)  n = Add(scaled, shift)
        {heads}
        {scores}  masked = Add(scores, mask)
        weights = Softmax(masked)  mixed = MatMul(weights, v)
        turned = Transpose <perm = [0, 2, 1, 3]> (mixed)  h = Reshape(turned, shape)
        a = Div(h, 1.4142135f)  curve = Erf(a)  gate = Add(curve, 1f)  g = Mul(h, gate)
        y = Mul(g, 0.5f)"""
    return on_sequences(body, wq=(4, 4), wk=(4, 4), wv=(4, 4), b=(4,), gain=(4,), shift=(4,))


PADDING = """wide = Unsqueeze(keep, [1, 2])  ones = Cast <to = 1> (wide)  zeros = Sub(1f, ones)
    mask = Mul(zeros, -3e38f)"""
_POSITIONS = "keys = Range(0i, length, 1i)  queries = Unsqueeze(keys, [1])"
CAUSAL = f"{_POSITIONS} seen = LessOrEqual(keys, queries)  mask = Where(seen, 0f, -3e38f)"
# These two are no masks that the kernel has.
NEXT_KEY_TOO = f"""{_POSITIONS} later = Add(queries, 1i)  seen = LessOrEqual(keys, later)
    mask = Where(seen, 0f, -3e38f)"""
SOFT = f"{_POSITIONS} seen = LessOrEqual(keys, queries)  mask = Where(seen, 0f, -2f)"

FACTORS = "less = Mul(q, 0.8f)  more = Mul(k, 1.7f)  scores = MatMul(less, more)"

# Each formula with the layer that it becomes, and edits after which it is another function.
FORMULAS = {
    "layer_norm": (
        """mean = ReduceMean(x, [-1])  centred = Sub(x, mean)  squares = Pow(centred, 2f)
        variance = ReduceMean(squares, [2])  raised = Add(variance, 1e-2f)  root = Sqrt(raised)
        unit = Div(centred, root)  y = Mul(unit, gain)""",
        [
            ("(x, [-1])", "(x, [1])"),
            ("(squares, [2])", "(squares, [1])"),
            ("Pow(centred, 2f)", "Pow(x, 2f)"),
            ("Pow(centred, 2f)", "Pow(centred, 4f)"),
            ("Sub(x, mean)", "Sub(mean, x)"),
            ("Div(centred, root)", "Div(x, root)"),
            ("ReduceMean(squares", "ReduceSum(squares"),
        ],
    ),
    "rms_norm": (
        """squares = Mul(x, x)  mean = ReduceMean(squares, [-1])  raised = Add(mean, 1e-2f)
        root = Sqrt(raised)  factor = Div(1f, root)  unit = Mul(x, factor)  y = Mul(gain, unit)""",
        [
            ("Div(1f, root)", "Div(2f, root)"),
            ("Div(1f, root)", "Pow(raised, -0.25f)"),
            ("[-1]", "[1, 2]"),
            ("Add(mean, 1e-2f)", "Mul(mean, 1e-2f)"),
        ],
    ),
    "gelu": (
        """h = Add(x, gain)  a = Div(h, 1.4142135f)  curve = Erf(a)  gate = Add(curve, 1f)
        g = Mul(h, gate)  y = Mul(g, 0.5f)""",
        [("1.4142135f", "1.4f"), ("1f)", "1.1f)"), ("0.5f", "0.51f"), ("(h, gate)", "(x, gate)")],
    ),
    "gelu_tanh": (
        """h = Add(x, gain)  cube = Pow(h, 3f)  small = Mul(cube, 0.044715f)  sum = Add(h, small)
        a = Mul(sum, 0.7978846f)  curve = Tanh(a)  gate = Add(curve, 1f)  half = Mul(h, 0.5f)
        y = Mul(half, gate)""",
        [
            ("3f", "2f"),
            ("0.044715f", "0.05f"),
            ("0.7978846f", "0.79f"),
            ("Add(h, small)", "Add(x, small)"),
            ("Pow(h", "Pow(x"),
        ],
    ),
}

SAMPLES = {
    "factor on the keys": lambda: transformer(CAUSAL, FACTORS),
    "rms norm": lambda: on_sequences(FORMULAS["rms_norm"][0], gain=(4,)),
    "tanh gelu": lambda: on_sequences(FORMULAS["gelu_tanh"][0], gain=(4,)),
    "padding": lambda: transformer(PADDING),
    "causal": lambda: transformer(CAUSAL),
    "next key too": lambda: transformer(NEXT_KEY_TOO),
    "soft mask": lambda: transformer(SOFT),
    "images": lambda: on_sequences(
        """images = Unsqueeze(x, [1])
        c = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (images, filters, bias)
        n = BatchNormalization(c, gain, bias, mean, variance)
        gate = Sigmoid(n)  a = Mul(n, gate)
        t = ConvTranspose <strides = [2, 2], pads = [0, 1, 0, 0]> (a, spread)
        size = Shape(images)  larger = Mul(size, [1, 1, 2, 1])
        r = Resize <mode = "cubic", antialias = 1> (t, , , larger)
        p = AveragePool <kernel_shape = [2, 3], pads = [1, 0, 0, 2]> (r)
        y = Squeeze(p, [1])""",
        filters=(3, 1, 3, 3),
        spread=(3, 1, 2, 2),
        **dict.fromkeys(["bias", "gain", "mean"], (3,)),
        variance=np.float32([0.5, 1, 2]),
    ),
    "indices": lambda: on_sequences(
        """w = Mul(x, gain)  sums = CumSum <reverse = 1> (w, 1i)
        top, at = TopK(sums, [2])  placed = ScatterElements <axis = 2> (w, at, top)
        whole = Floor(x)  both = Add(placed, whole)  y = LogSoftmax(both)""",
        gain=(4,),
    ),
    "state": lambda: on_sequences(
        """steps = Transpose <perm = [1, 0, 2]> (x)  start = Slice(steps, [0], [1])
        all, h, c = LSTM <hidden_size = 4> (steps, w, r, b, , start, start)
        last = Mul(h, c)  sum = Add(all, last)  flat = Squeeze(sum, [1])
        y = Transpose <perm = [1, 0, 2]> (flat)""",
        w=(1, 16, 4),
        r=(1, 16, 4),
        b=(1, 32),
    ),
    # The first branch does not fit an odd length.
    "branch": lambda: on_sequences(
        """w = Mul(x, gain)  shape = Shape(x)  length = Gather(shape, 1i)  rest = Mod(length, 2i)
        is_even = Equal(rest, 0i)
        y = If <then_branch = even () => (float[] a) { a = Reshape(w, [0, -1, 8]) },
            else_branch = odd () => (float[] b) { b = local.Twice <slope = 0.5> (w) }> (is_even)""",
        functions="""<domain: "local", opset_import: ["": 20]>
        Twice <slope> (a) => (c) {
            b = LeakyRelu <alpha: float = @slope> (a)  c = Concat <axis = 2> (b, b)
        }""",
        gain=(4,),
    ),
}
