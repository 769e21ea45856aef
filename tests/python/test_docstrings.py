"""Docstrings use Python's names, and the names that they use exist."""

import ast
import functools
import inspect
import re
from pathlib import Path

import pytest

import pulsatrix as px
from tools.codegen import header

PACKAGE = Path(px.__file__).parent
# `c` is the way down to C, and cffi writes the declarations.
MODULES = sorted({own.name for own in PACKAGE.glob("*.py")} - {"c.py", "_declarations.py"})
OF_C = r"(?<!c\.lib\.)\bpx_\w+|\bPX_\w*|\bNULL\b|struct_size|sizeof|\w->\w|\bU?INT\d+_M\w+|\w+_t\b"


def docstrings(node, is_public):
    """Those of attributes too. Of a private module, only the public classes' and functions'."""
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef):
            if not re.fullmatch(r"_[a-z_]*[a-z]", child.name):
                yield from docstrings(child, is_public or child.name in public_names())
        elif is_public and isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant):
            yield str(child.value.value)


@functools.cache
def public_names():
    classes = [own for own in map(vars(px).get, px.__all__) if isinstance(own, type)]
    bases = {base.__name__ for own in classes for base in own.__mro__}
    return {*px.__all__, *bases, "Options", "ReplyOptions"}


def docstrings_of(module):
    return list(docstrings(ast.parse((PACKAGE / module).read_text()), module[0] != "_"))


@pytest.mark.parametrize("module", MODULES)
def test_no_docstring_speaks_c(module):
    assert re.findall(OF_C, "\n".join(docstrings_of(module))) == []


def test_the_names_in_docstrings_exist():
    text = "\n".join(doc for module in MODULES for doc in docstrings_of(module))
    pattern = r"`((?:ops|constants|c\.lib)\.[\w*]+|[A-Z][a-z]\w+(?:\.\w+)?)`"
    names, scope = set(re.findall(pattern, text)), vars(px.types) | vars(px.errors) | vars(px)
    assert len(names) > 100

    def exists(name):
        first, *rest = name.split(".")
        if not rest or first not in scope:
            return first in scope
        owner = functools.reduce(getattr, rest[:-1], scope[first])
        members = [*dir(owner), *getattr(owner, "__annotations__", ())]
        return any(re.fullmatch(rest[-1].replace("*", ".*"), member) for member in members)

    assert [name for name in sorted(names) if not exists(name)] == []


def test_no_docstring_mentions_a_parameter_that_only_c_has():
    checked, strays = 0, []
    for name, declared in header.read().functions.items():
        family, _, method = name.removeprefix("px_").partition("_")
        owner = vars(px).get(family.capitalize())
        function = vars(px.ops).get(name[3:]) or getattr(owner, method, None)
        if inspect.isfunction(function) and function.__doc__:
            parameters = inspect.signature(function).parameters
            only_c = {own.name for own in declared.variables} - set(parameters)
            strays += [(name, own) for own in only_c if f"`{own}`" in function.__doc__]
            checked += 1
    assert (checked > 200, strays) == (True, [])
