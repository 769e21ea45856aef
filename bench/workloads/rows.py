"""Elementwise and row-wise ops on one matrix."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bench import onnx_runtime, torch_device, torch_ways
from bench.abi import pulsatrix
from bench.arrays import Floats, empty, normal
from bench.torch_ways import COMPILED, EAGER, Way
from bench.workload import BF16_TOLERANCE, Case, Contender, Settings, Trial, Workload, repeating

ROWS, COLUMNS = 1024, 768
GPU_ROWS = 2**30 // (4 * COLUMNS)
QUICK_ROWS = 16
EPS = 1e-5


def row_count(settings: Settings) -> int:
    return (QUICK_ROWS if settings.quick else GPU_ROWS) if settings.on_gpu else ROWS


def op_of(case: Case) -> str:
    return case.name.partition(",")[0]


def operands(settings: Settings, case: Case) -> tuple[Floats, Floats, Floats, Floats]:
    """The input, the weight and bias of the layer norm, and the output."""
    # The matrix has as many bytes in either dtype.
    rows = row_count(settings) * (2 if case.arithmetic == "bf16" else 1)
    out = empty(rows) if op_of(case) == "sum" else empty(rows, COLUMNS)
    x = normal(min(rows, ROWS), COLUMNS, seed=1)
    if rows > ROWS:  # Drawing a gigabyte would take longer than timing it.
        x = np.resize(x, (rows, COLUMNS))
    return x, normal(COLUMNS, seed=2), normal(COLUMNS, seed=3), out


def ours(settings: Settings, case: Case) -> Trial:
    px = pulsatrix(settings)
    lib = px.lib
    arrays = operands(settings, case)
    dtype = lib.PX_DTYPE_BF16 if case.arithmetic == "bf16" else None
    x, weight, bias, out = (px.place(own, dtype) for own in arrays)
    function, *arguments = {
        "exp": (lib.px_unary, lib.PX_UNARY_EXP, x, out),
        "tanh": (lib.px_unary, lib.PX_UNARY_TANH, x, out),
        "gelu_tanh": (lib.px_unary, lib.PX_UNARY_GELU_TANH, x, out),
        "softmax": (lib.px_softmax, x, -1, out),
        "layer_norm": (lib.px_layer_norm, x, weight, bias, EPS, out, px.null, px.null),
        "sum": (lib.px_reduce, lib.PX_REDUCE_SUM, x, -1, out),
    }[op_of(case)]
    run = repeating(lambda: px.check(function(px.device, *arguments)))
    return px.writing_to(arrays[-1], out, run)


def pytorch(settings: Settings, case: Case, way: Way) -> Trial:
    import torch
    from torch.nn import functional

    dtype = torch.bfloat16 if case.arithmetic == "bf16" else torch.float32
    x, weight, bias, out = (
        torch_device.place(settings, own).to(dtype) for own in operands(settings, case)
    )
    # Eager ops are spared an allocation wherever they take `out`; compiled ones would copy into it.
    into = {} if way.compiled else {"out": out}
    calls: dict[str, Callable[[], Any]] = {
        "exp": lambda: torch.exp(x, **into),
        "tanh": lambda: torch.tanh(x, **into),
        "gelu_tanh": lambda: functional.gelu(x, approximate="tanh", **into),
        "softmax": lambda: torch.softmax(x, -1, **into),
        "layer_norm": lambda: torch.layer_norm(x, (COLUMNS,), weight, bias, EPS),
        "sum": lambda: torch.sum(x, -1, **into),
    }
    call = torch.compile(calls[op_of(case)], fullgraph=True) if way.compiled else calls[op_of(case)]
    return torch_device.trial(settings, call)


def onnx(settings: Settings, case: Case) -> Trial:
    x, weight, bias, out = operands(settings, case)
    trial = partial(onnx_runtime.operator_trial, settings)
    trials: dict[str, Callable[[], Trial]] = {
        "exp": lambda: trial("Exp", [x], out),
        "tanh": lambda: trial("Tanh", [x], out),
        "gelu_tanh": lambda: trial("Gelu", [x], out, approximate="tanh"),
        "softmax": lambda: trial("Softmax", [x], out),
        "layer_norm": lambda: trial("LayerNormalization", [x, weight, bias], out, epsilon=EPS),
        "sum": lambda: trial("ReduceSum", [x, np.array([1], np.int64)], out, keepdims=0),
    }
    return trials[op_of(case)]()


def cases(rows: int) -> tuple[Case, ...]:
    matrix_bytes = 4 * rows * COLUMNS
    mapped = ("exp", "tanh", "gelu_tanh", "softmax", "layer_norm")
    return (
        *(Case(name, traffic_bytes=2 * matrix_bytes) for name in mapped),
        Case("sum", traffic_bytes=matrix_bytes),
    )


WORKLOAD = Workload(
    name="rows",
    description=f"exp, tanh, GELU, softmax, layer norm and row sums of {ROWS} x {COLUMNS}",
    cases=cases(ROWS),
    ours=ours,
    peers=(
        *torch_ways.contenders("PyTorch", pytorch, (EAGER, COMPILED)),
        Contender("ONNX Runtime", onnx, onnx_runtime.IMPORTS, eager=False),
    ),
    must=2,
    goal=3.5,
    tolerance=1e-5,
)


def on_gpu(settings: Settings) -> Workload:
    rows = row_count(settings)
    in_bf16 = (
        replace(case, name=f"{case.name}, bf16", tolerance=BF16_TOLERANCE, arithmetic="bf16")
        for case in cases(rows)
    )
    return replace(
        WORKLOAD,
        description=f"{rows}x{COLUMNS} of f32, and twice the rows of bf16; the limit is a copy",
        cases=(*cases(rows), *in_bf16),
        peers=WORKLOAD.peers[:2],
        against_limit=True,
        must=0.7,
        goal=0.9,
    )
