"""docs/onnx.md: its list of ops is the library's own."""

import re
import textwrap
from pathlib import Path

from tools.codegen.header import HEADER, ROOT, parse

PAGE = ROOT / "docs" / "onnx.md"
_LIST = re.compile(r"(<!-- ops -->\n).*?(<!-- end -->)", re.DOTALL)


def page(library: Path) -> str:
    ffi = parse(HEADER)
    lib = ffi.dlopen(str(library))
    text, length = ffi.new("char[]", 1 << 16), ffi.new("size_t *")
    if lib.px_onnx_supported_ops(text, len(text), length) != lib.PX_OK:
        raise SystemExit(ffi.string(lib.px_last_error()).decode())
    names = textwrap.fill(", ".join(ffi.string(text).decode().split()) + ".", 100)
    return _LIST.sub(rf"\g<1>{names}\n\g<2>", PAGE.read_text())
