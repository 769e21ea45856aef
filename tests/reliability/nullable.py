"""The pointer parameters that accept NULL in the sweep's calls. All others must be refused.

Run, it renews their list. `make abi-baseline` does so too.
"""

import contextlib
import functools
import tempfile
from pathlib import Path

from valid_calls import HEADER, Call

import pulsatrix as px
from pulsatrix.c import ffi, lib

LIST = Path(__file__).with_suffix(".txt")


def is_pointer(variable):
    return variable.type.endswith(("*", "_callback"))


@functools.cache
def recorded():
    lines = (line.split(": ") for line in LIST.read_text().splitlines())
    return {function: names.split() for function, names in lines}


def accepting(function, device):
    return [
        own.name
        for own in filter(is_pointer, function.variables)
        if Call(function, device).run(**{own.name: ffi.NULL}) == lib.PX_OK
    ]


def renew():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        found = {
            name: accepting(function, px.Device("cpu", threads=1))
            for name, function in sorted(HEADER.functions.items())
            if function.text.startswith("px_status")
        }
    LIST.write_text("".join(f"{name}: {' '.join(own)}\n" for name, own in found.items() if own))


if __name__ == "__main__":
    renew()
