"""Compares the release library with live PyTorch. Run it from the top of the repository."""

import subprocess

import pytest
import torch

from bench.abi import Pulsatrix
from bench.workload import ROOT, Settings


@pytest.fixture(scope="session")
def px():
    # The benchmarks' loader also opens their native loops.
    subprocess.run(["make", "--silent", "target/bench/libloops.so"], cwd=ROOT, check=True)
    library = ROOT / "target" / "release" / "libpulsatrix.so"
    return Pulsatrix(Settings(library, data=ROOT, threads=2, rounds=1))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
