"""The latency of an agent: one observation through a small network."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from bench import files, onnx_runtime
from bench.abi import pulsatrix
from bench.arrays import Floats, empty, normal
from bench.workload import BenchError, Case, Contender, Settings, Trial, Workload, writing_to

SIZES = (4, 64, 64, 2)
LAYERS = list(itertools.pairwise(SIZES))


def observation() -> Floats:
    return normal(1, SIZES[0], seed=1)


def weights() -> Floats:
    """All parameters end to end, in the order that both libraries list them."""
    return normal(sum((inputs + 1) * units for inputs, units in LAYERS), seed=2, deviation=0.2)


def ours(settings: Settings, _: Case) -> Trial:
    px = pulsatrix(settings)
    lib, null = px.lib, px.null
    model = px.create("px_model *", lib.px_model_create, px.device, null)
    node = px.create("px_node", lib.px_model_input, model, 1, SIZES[:1])
    activations = (lib.PX_UNARY_TANH, lib.PX_UNARY_TANH, lib.PX_UNARY_IDENTITY)
    for units, activation in zip(SIZES[1:], activations, strict=True):
        node = px.create("px_node", lib.px_model_dense, model, null, node, units, activation, 0)
    parameters = px.ffi.new("px_tensor *")
    px.check(lib.px_model_parameters(model, null, parameters, null))
    px.write(parameters, weights())

    out, stats = empty(1, SIZES[-1]), px.results("px_memory_stats")
    arguments = (lib.px_model_predict, model, px.wrap(observation()), px.wrap(out))

    def allocations_after(repeats: int) -> int:
        px.check(px.loops.repeat_predict(*arguments, repeats))
        px.check(lib.px_device_memory_stats(px.device, stats))
        return int(stats.allocations)

    warm = allocations_after(1)

    def run(repeats: int) -> int:
        if allocations_after(repeats) != warm:
            raise BenchError("a warm prediction allocated")
        return repeats

    return writing_to(out, run)


def network() -> Any:
    import torch
    from torch import nn

    first, second, last = (nn.Linear(*sizes) for sizes in LAYERS)
    model = nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), last).requires_grad_(False)
    nn.utils.vector_to_parameters(torch.from_numpy(weights()), model.parameters())
    return model


def pytorch(_settings: Settings, _: Case) -> Trial:
    import torch

    model, x = network(), torch.from_numpy(observation())

    def run(repeats: int) -> int:
        with torch.inference_mode():
            for _ in range(repeats):
                model(x)
        return repeats

    return Trial(run, lambda: np.asarray(model(x)))


def onnx_file() -> Path:
    def write(path: Path) -> None:
        import torch

        names = {"input_names": ["input0"], "output_names": ["out"]}
        torch.onnx.export(
            network(), (torch.from_numpy(observation()),), path, dynamo=False, **names
        )

    return files.generated("act.onnx", write)


def onnx(settings: Settings, _: Case) -> Trial:
    named, out = {"input0": observation()}, empty(1, SIZES[-1])
    return onnx_runtime.model_trial(settings, onnx_file(), named, out)


WORKLOAD = Workload(
    name="act",
    description="One observation through dense layers of 4-64-64-2",
    cases=(Case("an observation"),),
    ours=ours,
    peers=(
        Contender("PyTorch", pytorch, ("torch",)),
        Contender("ONNX Runtime", onnx, ("onnxruntime",), eager=False),
    ),
    must=10,
    goal=10,
    write_files=onnx_file,
    is_vectorized=False,
    caveat="We are called from C, and the peers from Python, whose overhead is most of their time.",
)
