"""Rewrites the header's comments for docstrings, with Python's names and values in place of C's."""

import re
from collections.abc import Iterable

from tools.codegen.header import Header, Variable
from tools.codegen.python_text import class_name, variable_name

# The classes whose methods have the names of the C functions.
_CLASSES = "blas|decoder|device|model|optimizer|state|tokenizer"
# The names that follow no rule.
_NAMES = {
    "px_device_open": "Device",
    "px_model_continue": "Model.generate",
    "px_model_parameter_name": "Model.parameter_names",
    "px_table_load": "Table",
    "px_tensor_read": "Tensor.numpy",
    "px_tensor_write": "Tensor.__setitem__",
    "px_view_transpose": "Tensor.transpose",
}
_ONLY_IN_C = (
    "px_buffer_wrap",
    "px_device_has_free_memory",
    "px_model_infer_shapes",
    "px_op_supported",
    "px_quantized_bytes",
)
# Passages about arguments that Python does not have, or has in another form.
_PASSAGES = {
    r" Free `out->buffer` with px_buffer_free\.": "",
    r"`loss_value` receives the loss, and may be NULL[^.]*": "Returns the loss",
    r"`loss_value`, which may be NULL, receives the loss": "Returns the loss",
    r"`rounds`, which may be NULL, receives the": "If `out` is given, the result is the",
    r"\(token_count\) or \(1, token_count\)": "(tokens) or (1, tokens)",
    r"Passing NULL restores the defaults": "A call without options restores the defaults",
    r"`window` must be NULL": "It takes no options",
    r"`window` must specify the kernel size": "The option `kernel` is required",
    r"`window` and `flags` have": "The options and `flags` have",
    r"in PX_MEMORY_HOST": "in host memory",
    r"as with PX_MATH_TF32": "as in the math mode PX_MATH_TF32",
    r"for display, may differ between versions, and are valid as long as the profile is": (
        "for display, and may differ between versions"
    ),
    r"^An argument is NULL, an unknown": "An argument is missing, or is an unknown",
    r"A flag of px_tensor:": "A flag of the C struct in `Tensor.c`:",
    r"is a host array with a value": "has a value",
    r"A `value` from px_scalar_f64": "A float",
    r", which px_optimizer_options_init sets": "",
    r"INT64_MAX": "`sys.maxsize`",
    r"INT64_MIN": "`-sys.maxsize`",
    r"INT32_MAX / 4": "`(2**31 - 1) // 4`",
    r"\b([Aa]) NULL (`\w+`)": r"\1 \2 of None",
    r"\bFails with (?=PX_ERROR_)": "Raises ",
    r"\bfail(s?) with (?=PX_ERROR_)": r"raise\1 ",
    r"\band with (?=PX_ERROR_)": "and ",
}


def in_python(header: Header, doc: str, variables: Iterable[Variable] = ()) -> str:
    """`variables` are the parameters or fields that the comment may mention."""
    # Indented paragraphs are formulas, and keep their lines.
    doc = "\n\n".join(
        part if part.startswith(" ") else " ".join(part.split()) for part in doc.split("\n\n")
    )
    for pattern, replacement in _PASSAGES.items():
        doc = re.sub(pattern, replacement, doc)
    for variable in variables:
        name = variable_name(variable.name)
        doc = doc.replace(f"`{variable.name}`", f"`{name}`")
        if variable.type == "px_bool":
            doc = re.sub(rf"(`{name}` is )([01])\b", _truth, doc)
    doc = re.sub(r"`?\b((?:px|PX)_\w+)`?", lambda found: _spelling(header, found[1]), doc)
    return re.sub(r"\bNULL\b", "None", doc)


def field_in_python(header: Header, field: Variable) -> str:
    doc = in_python(header, field.doc)
    if field.type == "px_bool":
        doc = re.sub(r"(Default: |Set it to )([01])\b", _truth, doc)
    return doc


def _truth(found: re.Match[str]) -> str:
    return f"{found[1]}{found[2] == '1'}"


def _spelling(header: Header, name: str) -> str:
    if name == "PX_NO_NODE":
        return "None"
    if name.startswith("PX_ERROR_"):
        return f"`{class_name(f'px_{name[9:]}_error')}`"
    for constants in header.enums.values():
        for key, constant in constants.items():
            if constant.name == name:
                return f'"{key}"'
    if name.startswith("PX_"):
        return f"`constants.{name[3:]}{'*' * name.endswith('_')}`"
    if name in header.structs or name in header.enums:
        return f"`{class_name(name)}`"
    if name in _ONLY_IN_C:
        return f"`c.lib.{name}`"
    if method := re.fullmatch(rf"px_({_CLASSES})_(\w+)", name):
        return f"`{_NAMES.get(name, f'{method[1].capitalize()}.{method[2]}')}`"
    return f"`{_NAMES.get(name, f'ops.{name[3:]}')}{'*' * name.endswith('_')}`"
