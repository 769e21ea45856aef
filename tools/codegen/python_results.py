"""The outputs that an op allocates and returns in Python when the caller does not give them.

A rule is an expression in the op's parameters and the functions of `pulsatrix._results`. A bare
name stands for that operand's shape and dtype. An operand that is marked with `?` may be None, and
`same` of it is then no output. Outputs without a rule are only written if the caller gives them.
"""

import re

_RELEVANCE = {"out": "same(x, relevance)"}
_NORM_GRADIENTS = {"dx": "x", "dweight": "along(x, -1, weight?)", "dbias": "along(x, -1, weight?)"}
_CHANNEL_GRADIENTS = {"dx": "x", "dweight": "along(x, 1, weight?)", "dbias": "along(x, 1, weight?)"}
_LAYER_GRADIENTS = {"dx": "x", "dweight": "weight", "dbias": "along(weight, 0)"}
_STATE_GRADIENT = {"dinitial_state": "initial_state?"}

# By the names of the functions, without px_.
_RULES = {
    "unary softmax layer_norm rms_norm rope batch_norm group_norm dropout": {"out": "x"},
    "binary_scalar logic": {"out": "a"},
    "transpose": {"out": "transposed(x, first_axis, second_axis)"},
    "unary_backward softmax_backward": {"dx": "dy"},
    "binary": {"out": "broadcast(a.dtype, a, b)"},
    "compare": {"out": "broadcast('bool', a, b)"},
    "where": {"out": "broadcast(a.dtype, condition, a, b)"},
    "reduce": {"out": "reduced(op, x, axis)"},
    "logsumexp power_mean": {"out": "without(x, axis)"},
    "top_k": {"values": "top(x, k, axis, x.dtype)", "indices": "top(x, k, axis, 'i64')"},
    "gather_rows": {"out": "Like((*indices.shape, *table.shape[1:]), table.dtype)"},
    "encoder": {"out": "Like((*tokens.shape, size(token_table, -1)), token_table.dtype)"},
    "resample": {"out": "resized(x, axis, size(indices, 0))"},
    "linear": {"out": "projected(x, size(weight, 0))"},
    "linear_backward conv2d_backward": _LAYER_GRADIENTS,
    "layer_norm_backward": _NORM_GRADIENTS,
    "rms_norm_backward": {"dx": "x", "dweight": "along(x, -1, weight?)"},
    "batch_norm_backward group_norm_backward": _CHANNEL_GRADIENTS,
    "add_layer_norm add_rms_norm": {"sum": "x", "out": "x"},
    "swiglu": {"out": "gate"},
    "swiglu_backward": {"dgate": "gate", "dup": "up"},
    "attention": {"out": "q"},
    "attention_backward": {"dq": "q", "dk": "k", "dv": "v"},
    "conv2d conv2d_fused": {"out": "convolved(x, weight, window)"},
    "im2col": {"columns": "patches(x, window)"},
    "pool2d": {"out": "pooled(op, x, window, flags)"},
    "pool2d_backward power_mean_backward": {"dx": "x"},
    "rnn_cell": {"next_h": "input_gates"},
    "rnn_cell_backward": {"dgates": "same(input_gates, dnext_h)"},
    "lstm_cell": {"next_h": "c", "next_c": "c"},
    "lstm_cell_backward": {"dgates": "same(input_gates, c)", "dc": "c"},
    "lstm_cell_lrp": dict.fromkeys(("r_input", "r_hidden", "r_c"), "same(c, r_next_h?)"),
    "gru_cell": {"next_h": "h"},
    "gru_cell_backward": {
        "dinput_gates": "same(input_gates, dnext_h)",
        "dhidden_gates": "same(hidden_gates, dnext_h)",
        "dh": "dnext_h",
    },
    "gru_cell_lrp": dict.fromkeys(("r_input", "r_hidden", "r_h"), "r_next_h"),
    "recurrent_forward": {
        "y": "projected(x, size(weight_hh, -1))",
        "hn": "state(x, weight_hh, h0?)",
        "cn": "state(x, weight_hh, c0?) if cell == 'lstm' else None",
    },
    "recurrent_backward": {
        "dx": "x",
        "dweight_ih": "weight_ih",
        "dweight_hh": "weight_hh",
        "dbias_ih": "along(weight_ih, 0)",
        "dbias_hh": "along(weight_hh, 0)",
        "dh0": "state(x, weight_hh, dhn?)",
        "dc0": "state(x, weight_hh, dcn?) if cell == 'lstm' else None",
    },
    "recurrent_lrp": {
        "r_x": "same(x, r_y?)",
        "r_h0": "state(x, weight_hh, r_hn?)",
        "r_c0": "state(x, weight_hh, r_cn?) if cell == 'lstm' else None",
    },
    "retnet_forward retnet_readout rwkv_forward": {"y": "v"},
    "retnet_backward": {"dq": "q", "dk": "k", "dv": "v", **_STATE_GRADIENT},
    "retnet_lrp": {"r_q": "same(q, r_y)", "r_k": "same(k, r_y)", "r_v": "same(v, r_y)"},
    "retnet_scores": {"scores": "Like((size(q, 0), size(q, 2), size(q, 1), size(q, 1)), q.dtype)"},
    "mamba_forward causal_conv1d": {"y": "x"},
    "mamba_backward": {**{f"d{name}": name for name in "xzabc"}, "dd": "d?", **_STATE_GRADIENT},
    "causal_conv1d_backward": _LAYER_GRADIENTS | _STATE_GRADIENT,
    "rwkv_token_shift": {"y": "Like((size(mu, 0), *x.shape), x.dtype)"},
    "rwkv_token_shift_backward": {"dx": "x", "dmu": "mu", **_STATE_GRADIENT},
    "rwkv_backward": {
        "dr": "r?",
        **{f"d{name}": name for name in "kvwu"},
        "dinitial_state": "None if initial_state? is None else resized(initial_state?, 1, 2)",
    },
    "mse_loss bce_with_logits": {"loss": "loss_of(prediction)"},
    "cross_entropy policy_gradient_loss ppo_loss": {"loss": "loss_of(logits)"},
    "dqn_loss": {"loss": "loss_of(q)"},
    "cross_entropy_backward": {"dlogits": "logits"},
    "lrp_stabilized_divide lrp_residual rwkv_lrp": {"out": "relevance"},
    "lrp_linear lrp_conv2d lrp_softmax lrp_pool2d power_mean_lrp": _RELEVANCE,
    "mamba_lrp rwkv_token_shift_lrp": _RELEVANCE,
    "lrp_bilinear": {"out_a": "same(a, relevance)", "out_b": "same(b, relevance)"},
    "quantize": {"blocks": "quantized(quantization, x)"},
    "quantized_linear": {"out": "projected(x, block_rows(bias?))"},
    "quantized_linear_backward": {
        "dx": "projected(dy, block_columns(quantization, blocks, size(dy, -1)))"
    },
    "field_solve": {"out": "Like(pass_.shape, 'i32')"},
    "dqn_target": {"out": "rewards"},
    "gae": {"advantages": "rewards", "returns": "rewards"},
    "sample_categorical": {
        "actions": "Like(logits.shape[:-1], 'i64')",
        "log_probabilities": "without(logits, -1)",
    },
    "tanh_gaussian": {"actions": "mean", "log_probabilities": "without(mean, -1)"},
    "tanh_gaussian_backward": {"dmean": "mean", "dlog_std": "log_std"},
    "logic_backward": {"da": "a", "db": "b?"},
    "logic_lrp": {"out_a": "relevance", "out_b": "same(b?, relevance)"},
    "blas_dot blas_nrm2": {"out": "Like((), x.dtype)"},
    "model_prepare_picture": {"out": "model_input(self.c)"},
}
RULES = {f"px_{name}": rules for names, rules in _RULES.items() for name in names.split()}
# These ops need all their outputs. Any other leaves out the rest if the caller gives one.
_NEED_ALL = ("px_add_layer_norm", "px_add_rms_norm", "px_lstm_cell")


def allocation(function: str, tensors: list[str]) -> list[str]:
    """The statements that allocate the outputs. `tensors` names the op's tensor parameters."""
    rules = RULES[function]
    groups = [{name: rule} for name, rule in rules.items()] if function in _NEED_ALL else [rules]
    lines = []
    for group in groups:
        lines.append(f"if {' and '.join(f'{name} is None' for name in group)}:")
        for name, mark in dict(re.findall(r"(\w+)(\??)", " ".join(group.values()))).items():
            if name in tensors:
                view = f"call.optional({name})" if mark else f'call.required("{name}", {name})'
                lines.append(f"    {name} = {view}")
        lines += [f"    {name} = call.zeros({_expression(rule)})" for name, rule in group.items()]
    if len(rules) == 1 or function in _NEED_ALL:
        return lines + [f'{name} = call.required("{name}", {name})' for name in rules]
    return lines + [f"{name} = call.optional({name})" for name in rules]


def _expression(rule: str) -> str:
    call = f"same({rule})" if re.fullmatch(r"\w+\??", rule) else rule
    return re.sub(r"\b(\w+)\(", r"_results.\1(", call).replace("?", "")


def annotation(function: str) -> str:
    count = len(RULES[function])
    each = "Tensor" if function in _NEED_ALL else "OptionalTensor"
    return "Tensor" if count == 1 else f"tuple[{', '.join([each] * count)}]"


def description(function: str) -> str:
    """The paragraph of the docstring that says what is returned."""
    names = list(RULES[function])
    if function == "px_quantized_linear":
        return "Returns `out`, which is allocated if it is not given and `bias` tells its size."
    if len(names) == 1:
        return f"Returns `{names[0]}`, which is allocated if it is not given."
    returns = f"Returns `({', '.join(names)})`."
    if function in _NEED_ALL:
        return f"{returns} Each is allocated if it is not given."
    return (
        f"{returns} If none of them is given, all that apply are allocated. Otherwise only the "
        "given ones are computed. The others are None."
    )
