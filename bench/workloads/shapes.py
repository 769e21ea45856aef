"""Shapes that no other workload has, to find where speed falls off a cliff."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import torch_ways
from bench.abi import pulsatrix
from bench.arrays import empty, normal
from bench.torch_ways import EAGER, ONEDNN, Way
from bench.workload import Case, Contender, Settings, Trial, Workload, repeating, writing_to

CLIFF = 0.85

# m x n x k, each with A and B plain (N) and transposed (T).
PRODUCTS = (
    "7x5x3",
    "37x41x43",
    "251x257x263",
    "1009x1013x509",
    "20011x13x97",
    "13x20011x97",
    "17x19x50021",
    "2003x2011x5",
    "1x1531x1021",
    "1531x1x1021",
    "3x1531x1021",
    "9x1531x1021",
    "1531x6x1021",
    "40x1531x1021",
)
DOUBLE_PRODUCTS = ("251x257x263", "1009x1013x509", "20011x13x97", "1x1531x1021", "9x1531x1021")
MATRICES = ("100003x7", "10007x61", "509x1021", "3x200003")
ROW_OPS = ("softmax -1", "softmax 0", "layer_norm -1", "sum -1", "sum 0")
EPS = 1e-5


def aligned(dtype: str, rows: int, cols: int, seed: int) -> NDArray[Any]:
    values: NDArray[Any] = empty(rows, cols * (2 if dtype == "f64" else 1))
    values = values.view(np.float64) if dtype == "f64" else values
    values[:] = normal(rows, cols, seed=seed)
    return values


def sizes(text: str) -> list[int]:
    return [int(size) for size in text.split("x")]


def factors(case: Case) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    shape, turns, dtype = case.name.split()
    m, n, k = sizes(shape)
    a = aligned(dtype, k, m, 1).T if turns[0] == "T" else aligned(dtype, m, k, 1)
    b = aligned(dtype, n, k, 2).T if turns[1] == "T" else aligned(dtype, k, n, 2)
    return a, b, aligned(dtype, m, n, 3)


def our_product(settings: Settings, case: Case) -> Trial:
    px, arrays = pulsatrix(settings), factors(case)
    blas = px.create("px_blas *", px.lib.px_blas_create, px.device, px.null)
    tensors = [px.wrap(array) for array in arrays]

    def run(repeats: int) -> int:
        px.check(px.loops.repeat_gemm(px.lib.px_blas_gemm, blas, *tensors, repeats))
        return repeats

    return writing_to(arrays[-1], run)


def pytorch_product(_: Settings, case: Case, way: Way) -> Trial:
    import torch

    arrays = factors(case)
    a, b, c = map(torch.from_numpy, arrays)
    if way.onednn and a.dtype == torch.float32:  # oneDNN has no f64.
        product = partial(torch_ways.onednn_product, a, b.T)
        return Trial(repeating(product), lambda: product().numpy())
    return writing_to(arrays[-1], repeating(partial(torch.mm, a, b, out=c)))


def numpy_product(_: Settings, case: Case) -> Trial:
    a, b, c = factors(case)
    return writing_to(c, repeating(partial(np.matmul, a, b, out=c)))


def row_operands(case: Case) -> tuple[str, int, NDArray[Any], NDArray[Any]]:
    shape, op, axis, dtype = case.name.split()
    rows, cols = sizes(shape)
    x = aligned(dtype, rows, cols, 1)
    out = aligned(dtype, 1, x.shape[1 + int(axis)], 2)[0] if op == "sum" else x.copy()
    return op, int(axis), x, out


def our_rows(settings: Settings, case: Case) -> Trial:
    px, (op, axis, *arrays) = pulsatrix(settings), row_operands(case)
    lib, null = px.lib, px.null
    x, out = map(px.wrap, arrays)
    calls: dict[str, tuple[Any, ...]] = {
        "softmax": (lib.px_softmax, x, axis, out),
        "layer_norm": (lib.px_layer_norm, x, null, null, EPS, out, null, null),
        "sum": (lib.px_reduce, lib.PX_REDUCE_SUM, x, axis, out),
    }
    function, *arguments = calls[op]
    return writing_to(arrays[-1], repeating(lambda: px.check(function(px.device, *arguments))))


def pytorch_rows(_: Settings, case: Case) -> Trial:
    import torch

    op, axis, *arrays = row_operands(case)
    x, out = map(torch.from_numpy, arrays)
    calls: dict[str, Callable[[], Any]] = {
        "softmax": lambda: torch.softmax(x, axis, out=out),
        "layer_norm": lambda: torch.layer_norm(x, x.shape[1:], None, None, EPS),
        "sum": lambda: torch.sum(x, axis, out=out),
    }
    return Trial(repeating(calls[op]), lambda: calls[op]().numpy())


GEMM_WORKLOAD = Workload(
    name="gemm-shapes",
    description="76 other products: prime sizes, tall, wide, tiny, one row, all transposes, f64",
    cases=tuple(
        Case(f"{shape} {turns} {dtype}", flops=2 * float(np.prod(sizes(shape))))
        for dtype, shapes in (("f32", PRODUCTS), ("f64", DOUBLE_PRODUCTS))
        for shape in shapes
        for turns in ("NN", "NT", "TN", "TT")
    ),
    ours=our_product,
    peers=(
        *torch_ways.contenders("PyTorch", pytorch_product, (EAGER, ONEDNN)),
        Contender("NumPy", numpy_product),
    ),
    must=CLIFF,
    must_in_each_case=CLIFF,
    goal=1,
    slow_peer_reason="Most of these shapes are too small or too thin to reach the peak rate, and a "
    "quarter of them are in f64, for which the limit is that of f32.",
)

ROWS_WORKLOAD = Workload(
    name="rows-shapes",
    description="40 cases of softmax, layer norm and sums along both axes, in f32 and f64",
    cases=tuple(
        Case(f"{shape} {op} {dtype}")
        for dtype in ("f32", "f64")
        for shape in MATRICES
        for op in ROW_OPS
    ),
    ours=our_rows,
    peers=(torch_ways.contender("PyTorch", pytorch_rows),),
    must=CLIFF,
    must_in_each_case=CLIFF,
    goal=1,
)
