"""Collects the specialized kernels that the library asks for, as kernel_resources.py reads them.

Usage, under the emulator: streaming_programs.py FOLDER DEVICE

Each case gets a folder with the source and the options of its programs. `case.json` names the
kernel to be judged, and the bytes of memory that it must move for each element.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

import pulsatrix as px
from pulsatrix import ops
from pulsatrix.types import Dtype, UnaryOp

# A product with fewer rows would have a kernel of its own.
ROWS, WIDTH = 5, 768
# Odd like GPT-2's, with a padded pitch as a plan gives it.
CLASSES, PITCH = 2049, 2056
ACTIVATIONS: tuple[UnaryOp, ...] = (
    "relu",
    "sigmoid",
    "tanh",
    "silu",
    "softplus",
    "gelu",
    "gelu_tanh",
    "elu",
    "hard_swish",
)
GELUS: tuple[UnaryOp, ...] = ("gelu", "gelu_tanh")


@dataclass(frozen=True)
class Case:
    name: str
    kernel: str
    bytes_per_element: int
    run: Callable[[], object]
    # The packs that each turn of the kernel's loop takes.
    packs: int = 1


def cases(device: px.Device, dtype: Dtype) -> Iterator[Case]:
    size = 4 if dtype == "f32" else 2

    def zeros(*shape: int, dtype: Dtype = dtype) -> px.Tensor:
        return px.Tensor.zeros(shape, dtype, device=device)

    def wide(*shape: int) -> px.Tensor:
        return zeros(*shape, dtype="f32")

    x, y, dy, dx = (zeros(ROWS, WIDTH) for _ in range(4))
    backward: Callable[[], object]
    for op in ACTIVATIONS:
        yield Case(op, "chain", 2 * size, partial(ops.unary, op, x, out=y))
        backward = partial(ops.unary_backward, op, x, None, dy, dx)
        yield Case(f"{op}, backward", "chain", 3 * size, backward)
    yield Case("swiglu", "swiglu", 3 * size, partial(ops.swiglu, x, dy, out=y))
    backward = partial(ops.swiglu_backward, x, y, dy, dx, zeros(ROWS, WIDTH))
    yield Case("swiglu, backward", "swiglu_backward", 5 * size, backward)
    linear = partial(ops.linear, zeros(ROWS, 8), zeros(WIDTH, 8), wide(WIDTH), out=y)
    for op in GELUS:
        fused = partial(linear, preactivation=dx, activation=op)
        yield Case(f"bias and {op}", "finish_product", 4 + 2 * size, fused)

    weight, bias, dweight, dbias = (wide(WIDTH) for _ in range(4))
    mean, rstd = wide(ROWS), wide(ROWS)
    forward = partial(ops.layer_norm, x, weight, bias, 1e-5, mean, rstd, out=y)
    yield Case("layer norm", "layer_norm", 2 * size, forward)
    backward = partial(ops.layer_norm_backward, x, weight, mean, rstd, dy, dx, dweight, dbias)
    yield Case("layer norm, backward", "layer_norm_backward", 3 * size, backward)
    yield Case("layer norm, its parameters", "layer_norm_parameters", 2 * size, backward)
    yield Case("RMS norm", "layer_norm", 2 * size, partial(ops.rms_norm, x, weight, 1e-5, out=y))
    backward = partial(ops.rms_norm_backward, x, weight, rstd, dy, dx)
    yield Case("RMS norm, backward", "layer_norm_backward", 3 * size, backward)

    images, out, gradient = (
        zeros(2, 2, 2, WIDTH).transpose(2, 3).transpose(1, 2) for _ in range(3)
    )
    mean, rstd = wide(WIDTH), wide(WIDTH)
    forward = partial(ops.batch_norm, images, weight, bias, 1e-5, True, 0.1, out=out)
    yield Case("batch norm, its statistics", "channel_moments", size, forward, 16)
    yield Case("batch norm", "channel_apply", 2 * size, forward)
    backward = partial(ops.batch_norm_backward, images, weight, True, mean, rstd, gradient, out)
    yield Case("batch norm, its gradient's sums", "channel_gradient_sums", 2 * size, backward, 4)
    yield Case("batch norm, backward", "channel_apply", 3 * size, backward)

    yield Case("softmax", "softmax", 2 * size, partial(ops.softmax, x, -1, out=y))
    backward = partial(ops.softmax_backward, y, -1, dy, dx)
    yield Case("softmax, backward", "softmax_backward", 3 * size, backward)
    logits, targets = zeros(ROWS, PITCH)[:, :CLASSES], zeros(ROWS, dtype="i32")
    loss = partial(ops.cross_entropy, logits, targets, -100, wide(), gradient=logits)
    yield Case("cross entropy", "cross_entropy", 2 * size, loss)
    column_sums = partial(ops.reduce, "sum", x, 0, out=bias)
    yield Case("bias gradient", "reduce_columns", size, column_sums, 4)

    # Half weights have a master copy. It is read and written, as are they and both moments.
    update = partial(px.Optimizer("adamw", device=device).step, x, dy)
    yield Case("AdamW", "update", 3 * size + 16 + 8 * (dtype != "f32"), update)


def gpt2_step(device: px.Device) -> None:
    model = px.Model.load_pretrained(
        Path(__file__).parent.parent / "tests/data/gpt2", device=device
    )
    model.set_precision("bf16")
    tokens = np.zeros((2, 16), np.int32)
    model.train_step(px.Optimizer("adamw", device=device), "cross_entropy", tokens, tokens)


def collect(folder: Path, run: Callable[[], object]) -> None:
    folder.mkdir(parents=True)
    os.environ["EMULATOR_PROGRAMS"] = str(folder)
    run()
    del os.environ["EMULATOR_PROGRAMS"]


def main(folder: Path, device_name: str) -> None:
    # Neither a cache nor an earlier case on the same device may keep a program from being compiled.
    os.environ["PULSATRIX_CACHE_DIR"] = ""
    dtypes: tuple[Dtype, ...] = ("bf16", "f32")
    for dtype in dtypes:
        for number, _ in enumerate(cases(px.Device(device_name), dtype)):
            case = list(cases(px.Device(device_name), dtype))[number]
            own = folder / "cases" / f"{number:02}-{dtype}"
            collect(own, case.run)
            fields = {"name": case.name, "dtype": dtype, "kernel": case.kernel}
            sizes = {"bytes": case.bytes_per_element, "packs": case.packs}
            (own / "case.json").write_text(json.dumps(fields | sizes))
    collect(folder / "gpt2-step", partial(gpt2_step, px.Device(device_name)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
