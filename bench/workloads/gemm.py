"""A times B transposed. Nobody may pack B ahead of the call."""

import os
from dataclasses import replace
from functools import partial

import numpy as np
from cffi import FFI

from bench import onnx_runtime, torch_device, torch_ways
from bench.abi import pulsatrix
from bench.arrays import Floats, empty, normal
from bench.torch_ways import EAGER, ONEDNN, Way
from bench.workload import (
    BF16_TOLERANCE,
    COMPILED,
    Case,
    Contender,
    Settings,
    Trial,
    Workload,
    repeating,
    writing_to,
)

SHAPES = {
    f"{m}x{n}x{k}": (m, n, k)
    for m, n, k in (
        (64, 64, 64),
        (128, 128, 784),
        (256, 2304, 768),
        (256, 768, 3072),
        (1024, 1024, 1024),
        (1, 3072, 768),
        (60000, 128, 784),
    )
}


GPU_SIDE, QUICK_SIDE = 8192, 48


def operands(settings: Settings, case: Case) -> tuple[Floats, Floats, Floats]:
    m, n, k = [gpu_side(settings)] * 3 if settings.on_gpu else SHAPES[case.name]
    return normal(m, k, seed=1), normal(n, k, seed=2), empty(m, n)


def gpu_side(settings: Settings) -> int:
    return QUICK_SIDE if settings.quick else GPU_SIDE


def ours(settings: Settings, case: Case) -> Trial:
    px = pulsatrix(settings)
    a, b, c = operands(settings, case)
    blas = px.create("px_blas *", px.lib.px_blas_create, px.device, px.null)
    dtype = px.lib.PX_DTYPE_BF16 if case.arithmetic == "bf16" else None
    tensors = [px.place(matrix, dtype) for matrix in (a, b, c)]
    px.check(px.lib.px_view_transpose(tensors[1], 0, 1, tensors[1]))

    def run(repeats: int) -> int:
        px.check(px.loops.repeat_gemm(px.lib.px_blas_gemm, blas, *tensors, repeats))
        return repeats

    return px.writing_to(c, tensors[2], run)


def pytorch(settings: Settings, case: Case, way: Way) -> Trial:
    import torch

    dtype = torch.bfloat16 if case.arithmetic == "bf16" else torch.float32
    a, b, c = (torch_device.place(settings, each).to(dtype) for each in operands(settings, case))
    if way.onednn:
        return torch_device.trial(settings, partial(torch_ways.onednn_product, a, b))
    return torch_device.trial(settings, partial(torch.mm, a, b.T, out=c))


def numpy(settings: Settings, case: Case) -> Trial:
    a, b, c = operands(settings, case)
    return writing_to(c, repeating(partial(np.matmul, a, b.T, out=c)))


def onnx(settings: Settings, case: Case) -> Trial:
    a, b, c = operands(settings, case)
    return onnx_runtime.operator_trial(settings, "Gemm", (a, b), c, transB=1)


def crate(function: str, settings: Settings, case: Case) -> Trial:
    ffi = FFI()
    ffi.cdef(f"void {function}(size_t, size_t, size_t, float *, float *, float *, size_t);")
    # Its threads outlive the trial, so it must stay mapped.
    flags = os.RTLD_NOW | os.RTLD_NODELETE
    library = ffi.dlopen(str(COMPILED / "release" / "libpeer_crates.so"), flags)
    a, b, c = operands(settings, case)
    pointers = [ffi.from_buffer("float[]", matrix.data) for matrix in (a, b, c)]

    def run(repeats: int) -> int:
        getattr(library, function)(*SHAPES[case.name], *pointers, repeats)
        return repeats

    return writing_to(c, run)


WORK = f"A times B transposed at {len(SHAPES)} shapes, packing included"
PYTORCH = torch_ways.contenders("PyTorch", pytorch, (EAGER, ONEDNN))

WORKLOAD = Workload(
    name="gemm",
    description=f"{WORK}; f32. We and the Rust crates loop natively, and the other peers in Python",
    cases=tuple(Case(name, flops=2 * m * n * k) for name, (m, n, k) in SHAPES.items()),
    ours=ours,
    peers=(
        *PYTORCH,
        Contender("NumPy", numpy),
        Contender("gemm crate", partial(crate, "repeat_gemm")),
        Contender("matrixmultiply", partial(crate, "repeat_matrixmultiply")),
        Contender("ONNX Runtime", onnx, onnx_runtime.IMPORTS, eager=False),
    ),
    must=1.0,
    must_in_each_case=0.85,
    goal=1.25,
)
BF16_WORKLOAD = replace(
    WORKLOAD,
    name="gemm-bf16",
    description=f"{WORK}; bf16",
    cases=tuple(replace(case, arithmetic="bf16") for case in WORKLOAD.cases),
    peers=PYTORCH,
    goal=1.15,
    tolerance=BF16_TOLERANCE,
    needs_bf16_instructions=True,
)


def on_gpu(settings: Settings) -> Workload:
    side = gpu_side(settings)
    flops = 2 * side**3
    return replace(
        WORKLOAD,
        description=f"{side} cubed, without TF32",
        cases=(
            Case("bf16", flops, tolerance=BF16_TOLERANCE, arithmetic="bf16"),
            Case("f32", flops),
        ),
        peers=WORKLOAD.peers[:1],
        must=0.95,
        must_in_each_case=0.95,
        goal=1.0,
    )
