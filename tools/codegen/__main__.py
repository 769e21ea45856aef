"""Renews the Python package's generated modules, and the generated parts of the manual."""

import argparse
import io
import subprocess
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

from tools.codegen import header, onnx_ops, op_table, python_calls, python_types, reference
from tools.codegen.python_text import NOTICE

PACKAGE = header.ROOT / "bindings" / "python" / "pulsatrix"


def compiled_declarations() -> str:
    """cffi's own form of the header, which spares each import the parsing."""
    ffi = header.parse(header.HEADER)
    ffi.set_source("pulsatrix._declarations", None)
    code = io.StringIO()
    with redirect_stdout(io.StringIO()):
        ffi.emit_python_code(code)
    return f"{NOTICE}\n# mypy: ignore-errors\n{code.getvalue()}"


def tidy(path: Path, code: str) -> str:
    for command in (["check", "--select=I,F401", "--fix"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *command, "--quiet", "--stdin-filename", str(path)]
        code = subprocess.check_output(ruff, input=code, text=True, cwd=header.ROOT)
    return code


def files(library: Path) -> Iterator[tuple[Path, str]]:
    declared = header.read()
    yield PACKAGE / "_declarations.py", compiled_declarations()
    for name, write in {
        "constants.py": python_types.constants,
        "errors.py": python_types.errors,
        "types.py": python_types.types,
        "_tables.py": python_types.tables,
        "ops.py": python_calls.ops,
        "_methods.py": python_calls.methods,
    }.items():
        yield PACKAGE / name, tidy(PACKAGE / name, write(declared))
    yield header.ROOT / "docs" / "reference.md", reference.page(declared)
    yield header.ROOT / "docs" / "ops.md", op_table.page(declared, library)
    yield onnx_ops.PAGE, onnx_ops.page(library)


def main() -> None:
    parser = argparse.ArgumentParser(prog="codegen", description=__doc__)
    parser.add_argument("library", type=Path)
    parser.add_argument("--check", action="store_true", help="write nothing; fail if one is stale")
    arguments = parser.parse_args()
    for path, text in files(arguments.library.resolve()):
        if not path.exists() or path.read_text() != text:
            if arguments.check:
                sys.exit(f"{path.relative_to(header.ROOT)} is stale: run `make header`")
            path.write_text(text)


if __name__ == "__main__":
    main()
