"""The Python package's constants, exceptions, and types of options and results."""

import re

from tools.codegen.header import Header, Item, Variable
from tools.codegen.python_docs import field_in_python, in_python
from tools.codegen.python_text import class_name, docstring, indented, module

NUMBERS = dict.fromkeys(("int32_t", "int64_t", "uint32_t", "uint64_t", "size_t"), "int") | {
    "double": "float",
    "px_bool": "bool",
}
_FIELD_TYPES = NUMBERS | {
    "px_node": "Node",
    "int64_t[2]": "int | tuple[int, int]",
    "const char *": "str",
    "const double *": "Sequence[float]",
    "const px_tensor *": "Operand",
}
_RESULT_TYPES = _FIELD_TYPES | {"px_node": "Node | None"}
# The methods that take these set them: lengths, arrays that look like one tensor, and characters.
_NOT_OPTIONS = (
    r"struct_size|reserved\w*|\w+_(count|capacity)|validation_\w+|baselines|separator|decimal_mark"
)
# `Table` gives what these hold in another form.
_NOT_RESULTS = ("px_table_summary", "px_column")
_BUILT_IN_ERRORS = {
    **dict.fromkeys(
        ("ARGUMENT", "SHAPE", "WRONG_DEVICE", "BOUNDS", "OVERLAP", "DATA", "FORMAT"), "ValueError"
    ),
    "DTYPE": "TypeError",
    "OUT_OF_MEMORY": "MemoryError",
    "UNSUPPORTED": "NotImplementedError",
    "IO": "OSError",
    "NOT_FOUND": "LookupError",
}


def option_structs(header: Header) -> dict[str, list[Variable]]:
    """With the fields that are keywords in Python."""
    structs = {}
    for name, struct in header.structs.items():
        if initializer := header.functions.get(f"{name}_init"):
            taken = {parameter.name for parameter in initializer.variables[2:]}
            structs[name] = [
                field
                for field in struct.variables
                if (field.type in _FIELD_TYPES or field.type in header.enums)
                and not (field.name in taken or re.fullmatch(_NOT_OPTIONS, field.name))
            ]
    return structs


def result_structs(header: Header) -> dict[str, list[Variable]]:
    """Those that begin with their size, have no initializer, and hold only numbers and text."""
    return {
        name: [field for field in struct.variables[1:] if not field.name.startswith("reserved")]
        for name, struct in header.structs.items()
        if struct.variables[0].name == "struct_size"
        and f"{name}_init" not in header.functions
        and name not in _NOT_RESULTS
        and all("*" not in field.type or field.type == "const char *" for field in struct.variables)
    }


def constants(header: Header) -> str:
    lines = []
    for constant in header.constants:
        if not re.fullmatch(r"PX_(OK|STOP|ERROR_\w+)", constant.name):
            lines += [f"{constant.name.removeprefix('PX_')}: Final = {constant.value}"]
            lines += docstring(in_python(header, constant.doc), 0)
    return module("Flags and limits.", ["from typing import Final"], lines)


def errors(header: Header) -> str:
    classes = [
        ["class Error(Exception):", '    """The base of all errors that the library reports."""']
    ]
    by_status = []
    for status in header.constants:
        if status.name.startswith("PX_ERROR_"):
            kind = status.name.removeprefix("PX_ERROR_")
            name = class_name(f"px_{kind}_error")
            bases = ", ".join(filter(None, ["Error", _BUILT_IN_ERRORS.get(kind)]))
            body = docstring(in_python(header, status.doc), 1)
            classes += [[f"class {name}({bases}):", *indented(body)]]
            by_status += [f"{status.value}: {name},"]
    table = ["BY_STATUS: dict[int, type[Error]] = {", *by_status, "}"]
    return module("An exception for each status.", *classes, table)


def types(header: Header) -> str:
    parts = [_TYPES_PROLOGUE.splitlines()]
    for name, constants in header.enums.items():
        notes = [f"- {key}: {own.doc}" for key, own in constants.items() if own.doc]
        alias = f"{class_name(name)}: TypeAlias = Literal{list(constants)}"
        parts += [[alias, *docstring(in_python(header, "\n\n".join(notes)), 0)]]
    for name, fields in option_structs(header).items():
        head = f"class {class_name(name)}(TypedDict, total=False):"
        parts += [[head, *_body(header, header.structs[name], fields, _FIELD_TYPES)]]
    for name, fields in result_structs(header).items():
        head = f"@dataclass(frozen=True, kw_only=True)\nclass {class_name(name)}:"
        parts += [[head, *_body(header, header.structs[name], fields, _RESULT_TYPES)]]
    return module("The names of constants, the keywords of options, and results.", *parts)


def tables(header: Header) -> str:
    enums = {
        name: {key: constant.value for key, constant in constants.items()}
        for name, constants in header.enums.items()
    }
    fields = {
        name: {field.name: field.type for field in own}
        for name, own in (option_structs(header) | result_structs(header)).items()
    }
    return module(
        "What the conversions need to know, and cffi does not keep.",
        [f"ENUMS: dict[str, dict[str, int]] = {enums}"],
        [f"FIELDS: dict[str, dict[str, str]] = {fields}"],
    )


def _body(header: Header, struct: Item, fields: list[Variable], known: dict[str, str]) -> list[str]:
    lines = docstring(in_python(header, struct.doc), 1)
    for field in fields:
        if field.type in header.enums:
            annotation = class_name(field.type)
        else:
            annotation = "str" if field.type.startswith("char[") else known[field.type]
        lines += [f"{field.name}: {annotation}", *docstring(field_in_python(header, field), 1)]
    return indented(lines)


_TYPES_PROLOGUE = '''\
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

from numpy.typing import ArrayLike

from pulsatrix._node import Node as Node

class SupportsDlpack(Protocol):
    """A tensor of this library or of another."""

    @property
    def __dlpack__(self) -> Any: ...

Operand: TypeAlias = SupportsDlpack | ArrayLike
Operands: TypeAlias = Operand | tuple[Operand, ...]
"""A tuple stands for several."""
FilePath: TypeAlias = str | os.PathLike[str]
'''
