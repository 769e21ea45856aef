"""Elementwise and row-wise ops on one matrix."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from bench import onnx_runtime
from bench.abi import pulsatrix
from bench.arrays import Floats, empty, normal
from bench.workload import Case, Contender, Settings, Trial, Workload, repeating, writing_to

ROWS, COLUMNS = 1024, 768
MATRIX_BYTES = 4 * ROWS * COLUMNS
EPS = 1e-5


def operands(case: Case) -> tuple[Floats, Floats, Floats, Floats]:
    """The input, the weight and bias of the layer norm, and the output."""
    out = empty(ROWS) if case.name == "sum" else empty(ROWS, COLUMNS)
    return normal(ROWS, COLUMNS, seed=1), normal(COLUMNS, seed=2), normal(COLUMNS, seed=3), out


def ours(settings: Settings, case: Case) -> Trial:
    px = pulsatrix(settings)
    lib = px.lib
    arrays = operands(case)
    x, weight, bias, out = map(px.wrap, arrays)
    function, *arguments = {
        "exp": (lib.px_unary, lib.PX_UNARY_EXP, x, out),
        "tanh": (lib.px_unary, lib.PX_UNARY_TANH, x, out),
        "gelu_tanh": (lib.px_unary, lib.PX_UNARY_GELU_TANH, x, out),
        "softmax": (lib.px_softmax, x, -1, out),
        "layer_norm": (lib.px_layer_norm, x, weight, bias, EPS, out, px.null, px.null),
        "sum": (lib.px_reduce, lib.PX_REDUCE_SUM, x, -1, out),
    }[case.name]
    return writing_to(arrays[-1], repeating(lambda: px.check(function(px.device, *arguments))))


def pytorch(_: Settings, case: Case, *, compiled: bool = False) -> Trial:
    import torch
    from torch.nn import functional

    x, weight, bias, out = map(torch.from_numpy, operands(case))
    # Eager ops are spared an allocation wherever they take `out`; compiled ones would copy into it.
    into = {} if compiled else {"out": out}
    calls: dict[str, Callable[[], Any]] = {
        "exp": lambda: torch.exp(x, **into),
        "tanh": lambda: torch.tanh(x, **into),
        "gelu_tanh": lambda: functional.gelu(x, approximate="tanh", **into),
        "softmax": lambda: torch.softmax(x, -1, **into),
        "layer_norm": lambda: torch.layer_norm(x, (COLUMNS,), weight, bias, EPS),
        "sum": lambda: torch.sum(x, -1, **into),
    }
    call = torch.compile(calls[case.name], fullgraph=True) if compiled else calls[case.name]
    return Trial(repeating(call), lambda: call().numpy())


def onnx(settings: Settings, case: Case) -> Trial:
    x, weight, bias, out = operands(case)
    trial = partial(onnx_runtime.operator_trial, settings)
    trials: dict[str, Callable[[], Trial]] = {
        "exp": lambda: trial("Exp", [x], out),
        "tanh": lambda: trial("Tanh", [x], out),
        "gelu_tanh": lambda: trial("Gelu", [x], out, approximate="tanh"),
        "softmax": lambda: trial("Softmax", [x], out),
        "layer_norm": lambda: trial("LayerNormalization", [x, weight, bias], out, epsilon=EPS),
        "sum": lambda: trial("ReduceSum", [x, np.array([1], np.int64)], out, keepdims=0),
    }
    return trials[case.name]()


WORKLOAD = Workload(
    name="rows",
    description=f"{ROWS}x{COLUMNS}; the limit is traffic at memory's speed, which a cache can beat",
    cases=(
        *(
            Case(name, traffic_bytes=2 * MATRIX_BYTES)
            for name in ("exp", "tanh", "gelu_tanh", "softmax", "layer_norm")
        ),
        Case("sum", traffic_bytes=MATRIX_BYTES),
    ),
    ours=ours,
    peers=(
        Contender("PyTorch", pytorch, ("torch",)),
        Contender("torch.compile", partial(pytorch, compiled=True), ("torch",), eager=False),
        Contender("ONNX Runtime", onnx, onnx_runtime.IMPORTS, eager=False),
    ),
    must=2,
    goal=3.5,
    tolerance=1e-5,
)
