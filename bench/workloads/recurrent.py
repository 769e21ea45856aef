"""One layer of an LSTM or a GRU, forward and backward."""

import functools
from typing import Any

import numpy as np

from bench import torch_device, torch_ways
from bench.abi import pulsatrix
from bench.arrays import Floats, empty, normal
from bench.torch_ways import EAGER, ONEDNN, Way
from bench.workload import Case, Settings, Trial, Workload, repeating

BATCH, LENGTH, INPUTS, HIDDEN = 32, 128, 128, 256
GATES = {"lstm": 4, "gru": 3}
# Of the forward pass, for each step and unit.
SAVED = {"lstm": 6, "gru": 5}
WAYS = {"lstm": (EAGER,), "gru": (EAGER, ONEDNN)}


def operands(cell: str) -> list[Floats]:
    """The output's gradient, the input, and the parameters in PyTorch's order."""
    rows = GATES[cell] * HIDDEN
    shapes = ((rows, INPUTS), (rows, HIDDEN), (rows,), (rows,))
    return [
        normal(BATCH, LENGTH, HIDDEN, seed=0),
        normal(BATCH, LENGTH, INPUTS, seed=1),
        *(normal(*shape, seed=2 + at, deviation=0.04) for at, shape in enumerate(shapes)),
    ]


def evened(results: list[Floats]) -> Floats:
    """Each at its own scale, so that the parameters' large sums hide no error in the others."""
    return np.concatenate([(each / np.abs(each).max()).ravel() for each in results])


def ours(cell: str, settings: Settings, _: Case) -> Trial:
    px, arrays = pulsatrix(settings), operands(cell)
    lib, null = px.lib, px.null
    dy, x, weight_ih, weight_hh, *biases = (px.place(array) for array in arrays)
    y, *gradients = (px.place(empty(*array.shape)) for array in arrays)
    saved = px.place(empty(BATCH, LENGTH, SAVED[cell] * HIDDEN))
    layer = (px.device, getattr(lib, f"PX_CELL_{cell.upper()}"), 0, x, null, weight_ih, weight_hh)
    no_state = (null, null)

    def both() -> None:
        px.check(lib.px_recurrent_forward(*layer, *biases, *no_state, y, *no_state, saved))
        outputs = (lib.PX_OVERWRITE, *gradients, *no_state)
        px.check(lib.px_recurrent_backward(*layer, saved, dy, *no_state, *outputs))

    def result() -> Floats:
        both()
        return evened([px.read(tensor) for tensor in (y, *gradients)])

    return Trial(repeating(both), result, wait=px.wait)


def written_out_gru(x: Any, weight_ih: Any, weight_hh: Any, bias_ih: Any, bias_hh: Any) -> Any:
    """PyTorch's own GRU, unlike its LSTM, has no path through oneDNN. This one calls `linear`."""
    import torch
    from torch.nn import functional

    hidden, outputs = x.new_zeros(BATCH, HIDDEN), []
    for projected in functional.linear(x, weight_ih, bias_ih).unbind(1):
        gates_x, new_x = projected.split(2 * HIDDEN, 1)
        gates_h, new_h = functional.linear(hidden, weight_hh, bias_hh).split(2 * HIDDEN, 1)
        reset, update = (gates_x + gates_h).sigmoid().chunk(2, 1)
        hidden = torch.lerp(torch.addcmul(new_x, reset, new_h).tanh(), hidden, update)
        outputs.append(hidden)
    return torch.stack(outputs, 1)


def pytorch(cell: str, settings: Settings, _: Case, way: Way) -> Trial:
    import torch

    dy, x, *parameters = (torch_device.place(settings, array) for array in operands(cell))
    layer = getattr(torch.nn, cell.upper())(INPUTS, HIDDEN, batch_first=True, device=x.device)
    for parameter, values in zip(layer.parameters(), parameters, strict=True):
        parameter.data = values
    inputs = [x.requires_grad_(), *layer.parameters()]

    def both() -> tuple[Any, ...]:
        y = written_out_gru(*inputs) if way.onednn else layer(x)[0]
        return y, *torch.autograd.grad(y, inputs, dy)

    def result() -> Any:
        return torch.from_numpy(evened([each.detach().cpu().numpy() for each in both()]))

    return torch_device.trial(settings, both, result)


GRU_IS_UNFUSED = (
    "PyTorch has no fused GRU on the CPU. It runs a product of 32 rows and many small ops for "
    "each step, and half of its time goes to the latter."
)


def workload(cell: str, must: float, goal: float) -> Workload:
    # Each weight meets each step once forward and twice backward.
    flops = 6 * BATCH * LENGTH * GATES[cell] * HIDDEN * (INPUTS + HIDDEN)
    return Workload(
        name=cell,
        description=(
            f"One {cell.upper()} layer of {INPUTS} to {HIDDEN}, batch {BATCH}, length {LENGTH}; "
            "forward and backward"
        ),
        cases=(Case("both passes", flops=flops),),
        ours=functools.partial(ours, cell),
        peers=torch_ways.contenders("PyTorch", functools.partial(pytorch, cell), WAYS[cell]),
        must=must,
        goal=goal,
        slow_peer_reason=GRU_IS_UNFUSED if cell == "gru" else "",
    )


WORKLOADS = (workload("lstm", must=1.1, goal=1.4), workload("gru", must=1.7, goal=2.7))
