"""The Python package's ops and methods: a typed function for each C function that fits the rules.

The others are written by hand, or are left to `pulsatrix.c`.
"""

import re
from dataclasses import dataclass

from tools.codegen import python_results
from tools.codegen.header import Header, Item, Variable
from tools.codegen.python_docs import in_python
from tools.codegen.python_text import class_name, docstring, indented, module, variable_name
from tools.codegen.python_types import NUMBERS, option_structs, result_structs

OWNERS = ("px_blas", "px_model", "px_optimizer", "px_state", "px_tokenizer")
TENSOR = "const px_tensor *"
_FREE = r"Free\s+`out->buffer`"
# They fit, but have a better form by hand.
_BY_HAND = (
    r"px_\w+_free|px_tensor_alloc|px_model_(predict|forward|feed|save|fit|explain|load_weights"
    r"|read_parameter|typed_input|reshape|expand|concat|pad|gather|binary|compare|where|matmul"
    r"|explain_reply|score_explanation|write_report"
    r"|reduce|node_shape|save_gguf|evaluate_classes)|px_tokenizer_encode_batch"
)
_KEYWORDS = {"flags": "0", "mode": '"overwrite"', "activation": '"identity"', "frozen": "True"}
_LAYER_KEYWORDS = {
    **dict.fromkeys(("name", "position_name", "key_mask", "lengths"), "None"),
    "eps": "1e-5",
    "momentum": "0.1",
    "bidirectional": "False",
}
# By the type of the array: its annotation, and the method of `Call` that gives it with its count.
_ARRAYS = {
    TENSOR: ("Operands", "tensors"),
    "const px_node *": ("Sequence[Node]", "nodes"),
    "const char *const *": ("Sequence[str]", "texts"),
    "const int32_t *": ("Sequence[int]", "axes"),
    "const double *": ("Sequence[float]", "reals"),
}


class _UnfitError(Exception):
    """No rule covers a parameter."""


@dataclass
class _Parameter:
    name: str
    annotation: str
    # What the C function gets.
    argument: str
    # Applies only if all later ones have one, unless it is a keyword.
    default: str | None = None
    is_keyword: bool = False

    def declare(self, with_default: bool) -> str:
        return f"{self.name}: {self.annotation}" + f" = {self.default}" * with_default


class _Wrapper:
    def __init__(self, header: Header, function: Item, owner: str | None) -> None:
        self.header, self.function, self.owner = header, function, owner
        self.options, self.parameters = option_structs(header), list[_Parameter]()
        self.rest = list(function.variables)
        self.first = self._take_handle()
        self.returns, self.out, self.result = self._take_result()
        self.is_layer = self.returns == "Node" and function.name != "px_model_find_node"
        while self.rest:
            self.parameters.append(self._take_parameter())

    def _take_handle(self) -> list[str]:
        if not self.owner and self.rest[0].type != "px_device *":
            return []
        del self.rest[0]
        return ["self.c" if self.owner else "call.device.c"]

    def _take_result(self) -> tuple[str, str, str]:
        """The annotation, the place for the result, and what is made of that."""
        last = self.rest[-1].type if self.rest else ""
        kind = last.removesuffix(" *") if last.endswith(" *") else ""
        if kind == "px_node":
            found = "Node", 'ffi.new("px_node *")', "Node(result[0], self)"
        elif kind in NUMBERS:
            found = NUMBERS[kind], f'ffi.new("{last}")', f"{NUMBERS[kind]}(result[0])"
        elif kind in result_structs(self.header):
            found = class_name(kind), f'new_result("{kind}")', f"read({class_name(kind)}, result)"
        elif kind == "px_tensor" and re.search(_FREE, self.function.doc):
            found = "Tensor", f'ffi.new("{last}")', "adopt(result, call.device)"
        else:
            return "None", "", ""
        del self.rest[-1]
        return found

    def _take_parameter(self) -> _Parameter:
        variable = self.rest.pop(0)
        following = self.rest[0] if self.rest else Variable("", "")
        name = variable_name(variable.name)
        if variable.type in _ARRAYS and following.name.endswith("count"):
            del self.rest[0]
            annotation, method = _ARRAYS[variable.type]
            default = "()" if name in ("input_gradients", "decays") else None
            is_keyword = name == "decays"
            return _Parameter(name, annotation, f"*call.{method}({name})", default, is_keyword)
        if variable.name == "rank" and following.type == "const int64_t *":
            name = self.rest.pop(0).name
            return _Parameter(name, "Sequence[int]", f"len({name}), list({name})")
        parameter = self._convert(name, variable.type)
        if variable.type == "px_resize_mode":
            parameter.default = '"nearest"'
            return parameter
        keywords = _KEYWORDS | (_LAYER_KEYWORDS if self.is_layer else {})
        if any(each.name == "window" for each in self.function.variables):
            keywords |= {"groups": "1", "output_padding": "0"}
        # The activation of a cell is no afterthought.
        if name in keywords and not (name == "activation" and "_cell" in self.function.name):
            parameter.default, parameter.is_keyword = keywords[name], True
        elif name == "out":
            parameter.annotation, parameter.default, parameter.is_keyword = "Operand", None, True
        if name in python_results.RULES.get(self.function.name, {}):
            parameter.annotation, parameter.default = "Operand | None", "None"
        return parameter

    def _convert(self, name: str, kind: str) -> _Parameter:
        target = kind.removeprefix("const ").removesuffix(" *")
        if kind in NUMBERS:
            return _Parameter(name, NUMBERS[kind], name)
        if kind in self.header.enums:
            return _Parameter(name, class_name(kind), f'constant("{kind}", {name})')
        if kind == "px_scalar":
            return _Parameter(name, "float", f"scalar({name})")
        if kind == "px_node":
            has_node = any(each.annotation == "Node" for each in self.parameters)
            may_be_absent = has_node and "PX_NO_NODE" in self.function.doc
            return _Parameter(
                name, "Node | None" if may_be_absent else "Node", f"node_number({name})"
            )
        # A comment that speaks of no NULL may still defer to that of another function.
        if kind == TENSOR and not re.search(r"NULL|px_", self.function.doc):
            return _Parameter(name, "Operand", f"call.tensor({name})")
        if kind == TENSOR:
            return _Parameter(name, "Operand | None", f"call.tensor({name})", "None")
        if kind == "const char *" and name == "path":
            return _Parameter(name, "FilePath", f"file_path({name})")
        if kind == "const char *":
            may_be_null = self.is_layer or "NULL" in self.function.doc
            if may_be_null and name.endswith("name"):
                return _Parameter(name, "str | None", f"text({name})", "None")
            may_be_none = f"NULL `{name}`" in self.function.doc
            return _Parameter(name, "str | None" if may_be_none else "str", f"text({name})")
        if target in OWNERS and kind == f"{target} *":
            return _Parameter(name, class_name(target), f"{name}.c")
        if target in self.options and kind == f"const {target} *":
            return _Parameter(name, class_name(target), f'call.options("{target}", {name})')
        raise _UnfitError

    def _signature(self) -> list[str]:
        """The last struct of options becomes keywords."""
        structs = [each for each in self.parameters if each.argument.startswith("call.options")]
        others = [each for each in self.parameters if each not in structs[-1:]]
        positional = [each for each in others if not each.is_keyword]
        words: list[str] = []
        has_default = True
        for each in reversed(positional):
            is_first = each is positional[0] and each.annotation.startswith("Operand")
            has_default = has_default and each.default is not None and not is_first
            words.insert(0, each.declare(has_default))
        keywords = [each.declare(each.default is not None) for each in others if each.is_keyword]
        keywords.sort(key=lambda word: "=" in word)
        if not self.owner:
            keywords.append("device: Device | None = None")
        words += ["*", *keywords] if keywords else []
        return words + [f"**{each.name}: Unpack[{each.annotation}]" for each in structs[-1:]]

    def lines(self) -> list[str]:
        name = self.function.name.removeprefix(f"{self.owner or 'px'}_")
        arguments = self.first + [each.argument for each in self.parameters]
        arguments += ["result"] if self.out else []
        rules = python_results.RULES.get(self.function.name, {})
        doc = in_python(self.header, self.function.doc, self.function.variables)
        if rules and not self.out:
            doc += f"\n\n{python_results.description(self.function.name)}"
        body = docstring(doc, 2 if self.owner else 1)
        names = [each.name for each in self.parameters if "call.tensor" in each.argument]
        if not self.owner:
            body.append(f"call = Call({', '.join(['device', *names])})")
        elif any("call." in code for code in (*arguments, self.result)):
            body.append("call = Call(self.device)")
        returns, result = self.returns, self.result
        if rules and self.out:
            # An op with a number for its result returns that only to a caller who has the output.
            body.append("is_given = out is not None")
            returns, result = f"Tensor | {returns}", f"{result} if is_given else out"
        elif rules:
            returns, result = python_results.annotation(self.function.name), ", ".join(rules)
        body += python_results.allocation(self.function.name, names) if rules else []
        body += [f"result = {self.out}"] if self.out else []
        body.append(f"check(lib.{self.function.name}({', '.join(arguments)}))")
        body += [f"return {result}"] if result else []
        signature = ", ".join(["self"] * bool(self.owner) + self._signature())
        return [f"def {name}({signature}) -> {returns}:", *indented(body), ""]


def _owner(function: Item) -> str | None:
    first = function.variables[0].type
    owners = (own for own in OWNERS if first == f"{own} *" and function.name.startswith(f"{own}_"))
    return next(owners, None)


def _wrap(header: Header, owner: str | None) -> list[str]:
    lines = []
    for function in header.functions.values():
        if not function.variables or re.fullmatch(_BY_HAND, function.name):
            continue
        is_on_tensors = any("px_tensor" in each.type for each in function.variables)
        if _owner(function) == owner and (owner or is_on_tensors):
            try:
                lines += _Wrapper(header, function, owner).lines()
            except _UnfitError:
                continue
    return lines


def _imports(header: Header) -> list[str]:
    """All that could be needed; the linter takes out the rest."""
    c_names = [*header.enums, *option_structs(header), *result_structs(header)]
    names = ["FilePath", "Node", "Operand", "Operands", *map(class_name, c_names)]
    return [
        "from __future__ import annotations",
        "from collections.abc import Sequence",
        "from typing import TYPE_CHECKING, Unpack",
        "from pulsatrix import _results",
        "from pulsatrix._call import Call, OptionalTensor",
        "from pulsatrix._convert import constant, file_path, new_result, node_number",
        "from pulsatrix._convert import read, scalar, text",
        "from pulsatrix._device import Child, Device",
        "from pulsatrix._handle import Handle",
        "from pulsatrix._tensor import Tensor, adopt",
        "from pulsatrix.c import check, ffi, lib",
        f"from pulsatrix.types import {', '.join(names)}",
    ]


def ops(header: Header) -> str:
    summary = (
        "The functions on tensors.\n\n"
        "An op returns new tensors, or writes its results to the outputs that it is given.\n"
        "Without `device`, a call runs on that of its first Tensor, or else on the CPU.\n"
    )
    functions = _wrap(header, None)
    names = sorted(re.findall(r"^def (\w+)", "\n".join(functions), re.MULTILINE))
    return module(summary, _imports(header), [f"__all__ = {names}"], functions)


def methods(header: Header) -> str:
    owners = f"if TYPE_CHECKING:\n    from pulsatrix import {', '.join(map(class_name, OWNERS))}"
    classes = []
    for owner in OWNERS:
        base = "Handle" if owner == "px_tokenizer" else "Child"
        classes += [[f"class {class_name(owner)}Methods({base}):", *indented(_wrap(header, owner))]]
    return module("The methods that follow C closely.", _imports(header), [owners], *classes)
