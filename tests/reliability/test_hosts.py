"""Runs the hosts that are written in C."""

import os
import platform
import subprocess
from pathlib import Path

import pytest

from tools.codegen.header import ROOT

HABITS = "odd-floats german one-core crowded-core small-stack signalled fork-at-work"


def run(program, *arguments, launcher=()):
    library = Path(os.environ["PULSATRIX_LIBRARY"])
    settings = {"LD_LIBRARY_PATH": library.parent, "LD_PRELOAD": "", "PULSATRIX_NUM_THREADS": "3"}
    command = [*launcher, ROOT / "target" / "reliability" / program, *arguments]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, timeout=300)
    if done.returncode == 77 and "CI" not in os.environ:
        pytest.skip("the locale de_DE.UTF-8 is not installed")
    assert (done.returncode, done.stderr) == (0, b""), done
    return done.stdout


@pytest.mark.parametrize("habit", [*HABITS.split(), "exit-at-work", "call-in-exit"])
def test_the_hosts_habits_change_no_bit(habit):
    assert run("host", habit, ROOT) == run("host", "plain", ROOT) != b""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator needs x86-64")
@pytest.mark.parametrize("device", ["cuda:0", "hip:0"])
@pytest.mark.parametrize("habit", ["exit-with-work-queued", "odd-floats"])
def test_on_an_emulated_gpu(habit, device):
    settings = [f"PULSATRIX_TEST_DEVICE={device}", f"LD_PRELOAD={os.environ['PULSATRIX_LIBRARY']}"]
    launcher = [ROOT / "tools" / "emulated.sh", *settings]
    found, expected = (run("host", own, ROOT, launcher=launcher) for own in [habit, "plain"])
    assert found == expected != b""


def test_threads_share_and_free_handles_at_random():
    run("churn", "20000")


def test_loading_and_unloading_leaves_no_threads_or_memory():
    run("unload")
