"""Valid values for the arrays, tensors and handles within options.

By default these fields are NULL or have a count of 0, so the library would not read a bad value in
them. Each group sets some of them, with the other fields that make a call read them.
"""

import re

import numpy as np

import pulsatrix as px
from pulsatrix.c import check, ffi, lib

# As "function.first field", the groups that a function does not take.
UNFIT = re.compile(r"model_explain_reply\.(targets|output_seed|similar_to|nodes)")


def groups_of(call, struct):
    groups = GROUPS[struct](call) if struct in GROUPS else []
    return [own for own in groups if not UNFIT.fullmatch(f"{call.name}.{next(iter(own))}")]


def array(call, element, value):
    """It is longer than any count that the sweep gives truthfully."""
    return call.keep(ffi.new(f"{element}[256]", [value] * 256))


def texts(call, text):
    return array(call, "const char *", call.keep(ffi.new("char[]", text)))


def tensor(call, values, dtype=np.float32):
    """Its buffer is longer than it, so that a misaligned view is not also out of bounds."""
    values = np.array(values, dtype)
    twice = call.keep(px.from_dlpack(np.stack([values, values]), device=call.device))
    return call.keep(twice[0]).c


def like(call, parameter):
    return call.keep(ffi.new("px_tensor *", call.arguments[parameter][0]))


def bounds(call):
    return {"lows": tensor(call, [-1]), "highs": tensor(call, [1])}


def lrp(call):
    return [bounds(call) | {"rule": lib.PX_LRP_RULE_Z_BOX}]


def minimize(call):
    history = array(call, "px_iteration", {"struct_size": ffi.sizeof("px_iteration")})
    return [{"history": history, "history_capacity": 4}]


def loss(call):
    weights = array(call, "double", 0.5)
    return [
        {"class_weights": weights, "class_weight_count": 2},
        {"positive_weights": weights, "positive_weight_count": 2},
    ]


def fit(call):
    data = [tensor(call, np.ones((2, 2))) for _ in range(2)]
    return [{"validation_inputs": data[0], "validation_targets": data[1]}]


def generate(call):
    stopping = {"stop_strings": texts(call, b"owl"), "stop_string_count": 1}
    return [
        {"end_tokens": array(call, "int32_t", 1), "end_token_count": 1},
        stopping | {"tokenizer": call.new_tokenizer()},
        {"seeds": array(call, "uint64_t", 1), "seed_count": 1},
        {"stop": array(call, "px_bool", 0)},
    ]


def explain(call):
    is_language, rows = call.name == "model_explain_reply", call.arguments["inputs"].shape[0]
    layer, node = (b"transformer.h.0.mlp.c_fc" if is_language else b"layer"), ffi.new("px_node *")
    check(lib.px_model_find_node(call.arguments["model"], layer, node))
    rule = call.keep(call.struct("px_lrp_options"))
    return [
        {"targets": tensor(call, [0] * rows, np.int64)},
        {"contrasts": tensor(call, [1] * rows, np.int64)},
        {"output_seed": tensor(call, [[1, 0]] * rows)},
        {"similar_to": tensor(call, [[1, 0]] * rows)},
        {"nodes": array(call, "px_node", 0)},
        bounds(call) | {"method": lib.PX_EXPLAIN_EPSILON_GAMMA_BOX},
        {"baselines": like(call, "inputs"), "method": lib.PX_EXPLAIN_OCCLUSION},
        {
            "layers": texts(call, layer),
            "rules": array(call, "const px_lrp_options *", rule),
            "rule_count": 1,
        },
        {
            "condition_nodes": array(call, "px_node", node[0]),
            "condition_channels": array(call, "int64_t", 0),
            "condition_count": 1,
        },
    ]


def report(call):
    return [
        {"methods": array(call, "px_explain_method", lib.PX_EXPLAIN_GRADIENT), "method_count": 1},
        {"tokenizer": call.new_tokenizer()},
        {"names": texts(call, b"name"), "name_count": 2},
    ]


def table(call):
    names = texts(call, b"service")
    return [
        {"columns": names, "column_count": 1},
        {"ignored": names, "ignored_count": 1},
        {"class_columns": names, "class_column_count": 1},
    ]


GROUPS = {
    f"px_{own.__name__}_options": own
    for own in [lrp, minimize, loss, fit, generate, explain, report, table]
}
