"""The ways to run PyTorch on a CPU. None is the fastest everywhere, so workloads time several."""

import ctypes
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from bench import files
from bench.workload import Contender, Trial

# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class Way:
    compiled: bool = False
    channels_last: bool = False
    # By default f32 products go through MKL, which uses no AVX-512 on AMD's processors.
    onednn: bool = False

    def __str__(self) -> str:
        words = ["compiled"] * self.compiled + ["channels last"] * self.channels_last
        return ", ".join(words + ["oneDNN"] * self.onednn) or "eager"


EAGER, ONEDNN, COMPILED = Way(), Way(onednn=True), Way(compiled=True)
FOR_TRANSFORMERS = EAGER, COMPILED, Way(compiled=True, onednn=True)
FOR_IMAGES = Way(channels_last=True), Way(compiled=True, channels_last=True)


def contenders(
    library: str, prepare: Callable[..., Trial], ways: Iterable[Way], imports: tuple[str, ...] = ()
) -> tuple[Contender, ...]:
    """Makes a contender for each way. `prepare` receives it as the argument `way`."""
    return tuple(
        Contender(
            f"{library}, {way}",
            partial(prepare, way=way),
            ("torch", *imports),
            eager=not way.compiled,
            setup=partial(set_up, way),
        )
        for way in ways
    )


def contender(
    library: str, prepare: Callable[..., Trial], imports: tuple[str, ...] = ()
) -> Contender:
    """Makes the contender of a workload that PyTorch can run in only one way."""
    return Contender(library, prepare, ("torch", *imports), setup=set_up)


def set_up(way: Way = EAGER) -> None:
    """Prepares a process that will run PyTorch."""
    import torch

    # Adam's moments of a dead unit decay into subnormal numbers, which are slow on many processors.
    # The threads that PyTorch starts later inherit this mode.
    torch.set_flush_denormal(True)
    # By default glibc returns each large tensor's pages to the system, and the next step faults
    # them in again. PyTorch's tuning guide advises an allocator that keeps them.
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(files.COMPILER_CACHE)
    if way.onednn:
        _route_linear_layers_through_onednn(way)


def onednn_product(x: Any, weight: Any, bias: Any = None) -> Any:
    """Computes `x @ weight.T + bias`."""
    import torch

    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _opaque_product() -> Callable[..., Any]:
    """The compiler takes oneDNN's op only with a constant weight, so it must not see it."""
    import torch

    schema = "(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor"
    torch.library.define("bench::product", schema)
    torch.library.impl("bench::product", "cpu", onednn_product)
    torch.library.register_fake(
        "bench::product", lambda x, weight, bias=None: x.new_empty((*x.shape[:-1], len(weight)))
    )
    return cast("Callable[..., Any]", torch.ops.bench.product)


def _route_linear_layers_through_onednn(way: Way) -> None:
    import torch

    product = _opaque_product() if way.compiled else onednn_product

    class Linear(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, x: Any, weight: Any, bias: Any) -> Any:
            context.save_for_backward(x, weight)
            return product(x, weight, bias)

        @staticmethod
        def backward(context: Any, dy: Any) -> tuple[Any, Any, Any]:
            (x, weight), wanted = context.saved_tensors, context.needs_input_grad
            rows = dy.reshape(-1, dy.shape[-1])
            return (
                product(dy, weight.T) if wanted[0] else None,
                product(rows.T, x.reshape(len(rows), -1).T) if wanted[1] else None,
                rows.sum(0) if wanted[2] else None,
            )

    def linear(x: Any, weight: Any, bias: Any = None) -> Any:
        return Linear.apply(x, weight, bias)

    torch.nn.functional.linear = linear
