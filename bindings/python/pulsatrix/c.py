"""The whole C API, through cffi. The `c` of a device, tensor or other object is what it takes.

check(lib.px_softmax(device.c, x.c, -1, x.c))
"""

import importlib.machinery
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pulsatrix import _declarations
from pulsatrix.constants import VERSION_MAJOR, VERSION_MINOR
from pulsatrix.errors import BY_STATUS, Error

__all__ = ["callback", "check", "ffi", "lib"]

ffi: Any = _declarations.ffi
# What a callback raised, until the call that ran it returns on this thread.
_raised = threading.local()


def _nvidia_folders() -> list[Path]:
    """Where NVIDIA's wheels put NVRTC, cuBLASLt, cuDNN and NCCL. Nothing is imported or loaded."""
    package = importlib.machinery.PathFinder.find_spec("nvidia")
    roots = (package.submodule_search_locations or []) if package else []
    return [folder for root in roots for folder in sorted(Path(root).glob("*/lib"))]


def _load() -> Any:
    name = {"win32": "pulsatrix.dll", "darwin": "libpulsatrix.dylib"}.get(sys.platform)
    bundled = Path(__file__).with_name(name or "libpulsatrix.so")
    fallback = str(bundled) if bundled.exists() else name or f"libpulsatrix.so.{VERSION_MAJOR}"
    path = os.environ.get("PULSATRIX_LIBRARY") or fallback
    try:
        library = ffi.dlopen(path)
        status = library.px_version_check(VERSION_MAJOR, VERSION_MINOR)
    except (OSError, ffi.error) as error:
        raise ImportError(f"cannot load {path} as the Pulsatrix library: {error}") from None
    if status != library.PX_OK:
        raise ImportError(f"{path}: {ffi.string(library.px_last_error()).decode()}")
    for folder in _nvidia_folders():
        library.px_backend_add_library_folder(bytes(folder))
    return library


lib: Any = _load()


def check(status: int) -> None:
    """Raises a status's exception, or the one with which a `callback` failed the call."""
    if status == 0:
        return
    if status == lib.PX_ERROR_CALLBACK and vars(_raised):
        raise vars(_raised).pop("exception")
    raise BY_STATUS.get(status, Error)(ffi.string(lib.px_last_error()).decode())


def callback(c_type: str, function: Callable[..., int]) -> Any:
    """Makes a C function of a type that returns a status, such as "px_op_callback".

    It lasts as long as the result is kept. An exception does not pass through the library: it
    fails the call, and `check` raises it again.
    """

    def keep(_type: object, exception: BaseException, traceback: Any) -> None:
        _raised.exception = exception.with_traceback(traceback)

    return ffi.callback(c_type, function, lib.PX_ERROR_CALLBACK, keep)
