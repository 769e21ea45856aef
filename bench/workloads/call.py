"""The cost of a call: an addition so small that nothing else counts."""

from functools import partial

import numpy as np

from bench.abi import pulsatrix
from bench.arrays import Floats, empty, normal
from bench.workload import Case, Contender, Settings, Trial, Workload, repeating, writing_to

ELEMENTS = 16


def operands() -> tuple[Floats, Floats, Floats]:
    return normal(ELEMENTS, seed=1), normal(ELEMENTS, seed=2), empty(ELEMENTS)


def ours(settings: Settings, _: Case) -> Trial:
    px = pulsatrix(settings)
    arrays = operands()
    arguments = (px.device, px.lib.PX_BINARY_ADD, *map(px.wrap, arrays))

    def run(repeats: int) -> int:
        px.check(px.loops.repeat_binary(px.lib.px_binary, *arguments, repeats))
        return repeats

    return writing_to(arrays[-1], run)


def pytorch(_settings: Settings, _: Case) -> Trial:
    import torch

    arrays = operands()
    a, b, out = map(torch.from_numpy, arrays)
    return writing_to(arrays[-1], repeating(partial(torch.add, a, b, out=out)))


def numpy(_settings: Settings, _: Case) -> Trial:
    a, b, out = operands()
    return writing_to(out, repeating(partial(np.add, a, b, out)))


WORKLOAD = Workload(
    name="call",
    description=f"an add of {ELEMENTS} elements; we are called from C, the peers from Python",
    cases=(Case("add"),),
    ours=ours,
    peers=(Contender("PyTorch", pytorch, ("torch",)), Contender("NumPy", numpy)),
    must=10,
    goal=25,
    tolerance=0,
)
