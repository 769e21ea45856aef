"""The Python package. `make test-python` runs these on the library in target/release."""

import ctypes
import os
from pathlib import Path

import numpy as np
import pytest

import pulsatrix as px

# For the tests that start another Python.
os.environ["PYTHONPATH"] = str(Path(px.__file__).parent.parent)


@pytest.fixture
def device():
    """A new one, so that its counts start at 0."""
    return px.Device(os.environ.get("PULSATRIX_TEST_DEVICE", "cpu"))


@pytest.fixture
def counted(device):
    """Gives by how much some work raises the emulator's counters. Elsewhere the test is skipped."""
    try:
        counter = ctypes.CDLL("libemulator.so").emulator_counter
    except OSError:
        pytest.skip("needs the emulator: `make test-emulated`")
    counter.restype = ctypes.c_long

    def count(work, *names):
        before = [counter(name.encode()) for name in names]
        work()
        return [counter(name.encode()) - old for name, old in zip(names, before, strict=True)]

    return count


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def data():
    return Path(__file__).parent.parent / "data"


@pytest.fixture
def classifier(device):
    model = px.Model(device=device, seed=1)
    hidden = model.dense(model.input([2]), 16, activation="tanh", name="hidden")
    model.dense(hidden, 2, name="output")
    return model


@pytest.fixture
def quadrants(rng):
    """Points, and whether their coordinates differ in sign."""
    points = rng.uniform(-1, 1, (64, 2))
    return points, (points[:, 0] * points[:, 1] < 0).astype(np.int64)
