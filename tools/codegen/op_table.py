"""docs/ops.md: what the library's registry answers."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tools.codegen.header import HEADER, ROOT, Header, parse
from tools.codegen.pytorch_names import pytorch_name

REGISTRY = ROOT / "core" / "src" / "device" / "built_in.rs"
INTRODUCTION = """\
# Ops

Generated from the registry by `make header`. A program gets the same from `px_op_name` and
`px_op_supported`. An op's function is `px_` and its name up to the dot, and the rest names a
constant.

The PyTorch name is the nearest one: `F` is `torch.nn.functional`, and the [reference](reference.md)
has the exact formula. What PyTorch leaves to autograd is a `_backward` op here.

| Op | PyTorch | Dtypes | Back ends |
| --- | --- | --- | --- |
"""


def page(header: Header, library: Path) -> str:
    # Only an open device can be asked, which tests/abi/registry.rs does for each back end.
    (portable,) = re.findall(r"const PORTABLE:[^=]*=([^;]*);", REGISTRY.read_text())
    rows = []
    for name, dtypes in sorted(_registry(header, library)):
        function, peer = f"px_{name.partition('.')[0]}", pytorch_name(name)
        link = f"[`{name}`](reference.md#{function})"
        backends = "CPU CUDA HIP" + " Metal Vulkan" * (f'"{name}"' in portable)
        rows.append(f"| {link} | {f'`{peer}`' if peer else ''} | {dtypes} | {backends} |\n")
    return INTRODUCTION + "".join(rows)


def _registry(header: Header, library: Path) -> Iterator[tuple[str, str]]:
    ffi = parse(HEADER)
    lib = ffi.dlopen(str(library))

    def ask(kind: str, function: Any, *arguments: object) -> Any:
        out = ffi.new(f"{kind} *")
        if function(*arguments, out) != lib.PX_OK:
            raise SystemExit(ffi.string(lib.px_last_error()).decode())
        return out[0]

    device = ask("px_device *", lib.px_device_open, b"cpu", ffi.NULL)
    for index in range(ask("size_t", lib.px_op_count)):
        name = ask("const char *", lib.px_op_name, index)
        dtypes = [
            dtype
            for dtype, constant in header.enums["px_dtype"].items()
            if ask("uint32_t", lib.px_op_supported, device, name, constant.value)
        ]
        yield ffi.string(name).decode(), " ".join(dtypes)
