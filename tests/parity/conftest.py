"""Compares the release library with live PyTorch. Run it from the top of the repository."""

import os
import subprocess

import pytest
import torch

from bench.abi import Pulsatrix
from bench.workload import ROOT, Settings

LIBRARY = ROOT / "target" / "release" / "libpulsatrix.so"
# For the tests that use the Python package.
os.environ["PULSATRIX_LIBRARY"] = str(LIBRARY)


@pytest.fixture(scope="session")
def px():
    # The benchmarks' loader also opens their native loops.
    subprocess.run(["make", "--silent", "target/bench/libloops.so"], cwd=ROOT, check=True)
    return Pulsatrix(Settings(LIBRARY, data=ROOT, threads=2, rounds=1))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
