"""A process must ask Linux before it uses AMX, and that changes what its signal stacks may be."""

import subprocess
import sys

import pytest

import pulsatrix as px
from pulsatrix import errors

HOST = """
import ctypes, sys
import numpy as np
import pulsatrix as px

libc = ctypes.CDLL(None)

def is_permitted():
    features = ctypes.c_uint64()
    arch_prctl, get_permissions, tile_data = 158, 0x1022, 18
    assert libc.syscall(arch_prctl, get_permissions, ctypes.byref(features)) == 0
    return bool(features.value >> tile_data & 1)

stack = ctypes.create_string_buffer(int(sys.argv[1]))
assert libc.sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack)), None) == 0
for rows in (1, 256):
    model = px.Model(device=px.Device("cpu", simd=sys.argv[2]))
    model.dense(model.input([256]), 256, name="dense")
    model.parameters()[:] = 1
    assert (model.predict(np.ones((rows, 256), np.float32)) == 257).all()
    print(is_permitted())
"""


@pytest.mark.parametrize(
    ("stack_bytes", "simd", "is_used"),
    [(1 << 16, "auto", True), (1 << 16, "avx512", False), (1 << 13, "auto", False)],
)
def test_only_a_large_product_asks_for_amx_and_a_refusal_does_no_harm(stack_bytes, simd, is_used):
    try:
        px.Device("cpu", simd="amx")
    except errors.UnsupportedError:
        pytest.skip("this processor lacks AMX")
    command = [sys.executable, "-c", HOST, str(stack_bytes), simd]
    assert subprocess.check_output(command, text=True).split() == ["False", str(is_used)]
