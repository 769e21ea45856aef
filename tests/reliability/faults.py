"""Drives faults.c, which `make test-reliability` preloads."""

import contextlib
import gc
import itertools
from pathlib import Path

import pulsatrix as px
from tools.codegen import header

_ffi = header.parse(Path(__file__).with_suffix(".h"))
kinds = _ffi.dlopen(None)

# Whatever is smaller counts as bookkeeping.
LEAST_BYTES = 64 << 10


def watch():
    """Counts the library's memory from here on."""
    assert kinds.faults_watch()
    return kinds.faults


def struck():
    return _ffi.string(kinds.faults.struck).decode() if kinds.faults.struck else None


@contextlib.contextmanager
def armed(kind, countdown, path=""):
    state, text = watch(), _ffi.new("char[]", str(path).encode())
    state.countdown, state.struck, state.path = countdown, _ffi.NULL, text
    state.least_bytes, state.peak_bytes, state.kind = LEAST_BYTES, state.live_bytes, kind
    try:
        yield
    finally:
        state.kind = kinds.NO_FAULT


def resources():
    gc.collect()
    return watch().live_bytes, len(list(Path("/proc/self/fd").iterdir()))


def fail_in_turn(kind, prepare, error, path="", inspect=lambda has_failed: None):
    """`prepare` gives an action. Under the first fault, the second and so on, that raises `error`
    and then works again, or else gives its usual result. It leaks nothing either way. Returns
    the names of the calls that were struck."""
    watch()
    gc.freeze()
    expected, failures, calls = prepare()(), 0, set()
    # The table of handles grows, and never shrinks.
    spare = [px.Blas(device=device) for device in [px.Device("cpu")] for _ in range(100)]
    del spare
    before = resources()
    for countdown in itertools.count(1):
        action, has_failed = prepare(), False
        try:
            with armed(kind, countdown, path):
                assert action() == expected, f"fault {countdown} changed the result"
        except error:
            assert struck()
            has_failed, failures = True, failures + 1
        try:
            inspect(has_failed)
        except AssertionError as failure:
            failure.add_note(f"after fault {countdown}, of {struck()}")
            raise
        if has_failed and not path:
            action()
        del action
        assert (now := resources()) == before, f"fault {countdown}, of {struck()}: {now}, {before}"
        if not struck():
            break
        calls.add(struck())
    assert failures > 0
    return calls
