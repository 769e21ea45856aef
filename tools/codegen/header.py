"""Reads the header, which cbindgen writes in a few regular forms."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cffi import FFI

ROOT = Path(__file__).resolve().parents[2]
HEADER = ROOT / "include" / "pulsatrix.h"

_COMMENT = r"((?:^ *//.*\n)*)"
_STATEMENT = r"^(#define .*|typedef struct \w+ \{(?s:.*?)^\} \w+;|[a-z][^;]*;)"


def parse(*headers: Path) -> Any:
    """An FFI that knows them."""
    ffi = FFI()
    ffi.cdef(_declarations(*headers))
    return ffi


def _declarations(*headers: Path) -> str:
    """The part of some headers that cffi parses: declarations and integer constants."""
    source = "".join(header.read_text() for header in headers)
    source = re.sub(r"(?s)#ifdef __cplusplus.*?#endif[^\n]*", "", source)
    return re.sub(r"(?m)^#(?!define PX_).*$", "", source)


@dataclass(frozen=True)
class Variable:
    """A parameter or a field. Its type lacks the word struct, and ends in an array's length."""

    name: str
    type: str
    doc: str = ""


@dataclass(frozen=True)
class Item:
    name: str
    doc: str
    # As the header has it.
    text: str
    # A function's parameters, or a struct's fields.
    variables: tuple[Variable, ...] = ()

    @property
    def value(self) -> int:
        """Of a constant."""
        return int(self.text.split()[-1])


@dataclass
class Header:
    preamble: str
    # In the header's order.
    items: list[Item] = field(default_factory=list)
    functions: dict[str, Item] = field(default_factory=dict)
    structs: dict[str, Item] = field(default_factory=dict)
    # The constants of each type that has some, by the rest of their names in lower case.
    enums: dict[str, dict[str, Item]] = field(default_factory=dict)
    # Those that belong to no such type.
    constants: list[Item] = field(default_factory=list)


def read(path: Path = HEADER) -> Header:
    source = _declarations(path)
    preamble, _, source = source.partition("*/")
    header = Header(re.sub(r"(?m)^ \* ?", "", preamble.partition("\n *\n")[2]).strip())
    # Which constants the types so far lay claim to.
    prefixes: dict[str, str] = {}
    for comment, text in re.findall(f"(?m){_COMMENT}{_STATEMENT}", source):
        doc = _uncomment(comment)
        if match := re.fullmatch(r"#define (\w+) .*", text):
            item = Item(match[1], doc, text)
            _file_constant(header, item, prefixes)
        elif match := re.fullmatch(r"(?s)typedef struct (\w+) \{\n(.*)\} \w+;", text):
            fields = re.findall(rf"(?m){_COMMENT} +([^;]+);", match[2])
            item = Item(match[1], doc, text, tuple(_variable(own, note) for note, own in fields))
            header.structs[item.name] = item
        elif match := re.fullmatch(r"(?s)typedef .*\(\*(\w+)\).*", text):
            item = Item(match[1], doc, text)
        elif match := re.fullmatch(r"(?s)[^(]*?(\w+)\((.*)\);", text):
            parameters = [] if match[2] == "void" else match[2].split(",")
            item = Item(match[1], doc, text, tuple(map(_variable, parameters)))
            header.functions[item.name] = item
        else:
            item = Item(re.findall(r"\w+", text)[-1], doc, text)
            if text.startswith("typedef uint32_t"):
                prefixes |= dict.fromkeys(re.findall(r"\bPX_\w+", doc), item.name)
        header.items.append(item)
    return header


def _file_constant(header: Header, constant: Item, prefixes: dict[str, str]) -> None:
    """A type's comment gives its constants' prefix, or else names them all."""
    claims = [prefix for prefix in prefixes if constant.name.startswith(prefix)]
    if not claims:
        header.constants.append(constant)
        return
    prefix = max(claims, key=len)
    name = constant.name.removeprefix(prefix if prefix.endswith("_") else "PX_")
    header.enums.setdefault(prefixes[prefix], {})[name.lower()] = constant


def _variable(text: str, comment: str = "") -> Variable:
    ((kind, name, length),) = re.findall(r"^(.*?)(\w+)(\[\d+\])?$", text.strip())
    return Variable(name, kind.replace("struct ", "").strip() + length, _uncomment(comment))


def _uncomment(comment: str) -> str:
    return re.sub(r"(?m)^ *// ?", "", comment).rstrip()
