"""Operands that have the same values and the same alignment for every contender."""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

CACHE_LINE = 64


def empty(*shape: int) -> Floats:
    size = 4 * math.prod(shape)
    memory = np.empty(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size].view(np.float32).reshape(shape)


def normal(*shape: int, seed: int, deviation: float = 1) -> Floats:
    values = empty(*shape)
    np.random.default_rng(seed).standard_normal(dtype=np.float32, out=values)
    values *= np.float32(deviation)
    return values
