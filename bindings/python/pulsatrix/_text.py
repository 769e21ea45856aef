"""Text files."""

from pulsatrix._convert import fetch_text, file_path
from pulsatrix.c import ffi, lib
from pulsatrix.types import FilePath


def read_text(path: FilePath, *, encoding: str | None = None) -> str:
    """Reads a text file. Without an `encoding`, a byte-order mark decides, or it is detected."""
    label = ffi.NULL if encoding is None else encoding.encode()
    return fetch_text(lib.px_text_load, file_path(path), label)
