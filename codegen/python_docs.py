"""Rewrites the header's comments for docstrings, with Python's names and values in place of C's."""

import re
from collections.abc import Iterable

from codegen.header import Header, Variable
from codegen.python_text import class_name, variable_name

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
    r" `loss_value` may be NULL, which spares a synchronization\.": " Returns the loss.",
    r"`loss_value`, which may be NULL, gets the loss": "Returns the loss",
    r"`rounds`, which may be NULL, gets the number": "If `out` is given, the result is the number",
    r"Unless `input_count` is 0, it also overwrites the gradient of each input": (
        "If `input_gradients` are given, it overwrites them with the gradient of each input"
    ),
    r"\(token_count\) or \(1, token_count\)": "(tokens) or (1, tokens)",
    r"; NULL restores the defaults": ". A call without options restores the defaults",
    r", or with a NULL `value` forgets it": ", or forgets it if `value` is None",
    r"`window` is NULL": "It takes no options",
    r"`window` must give the kernel": "The option `kernel` is required",
    r"with its `window` and `flags`": "with its options and `flags`",
    r"Gives `model` the": "Gives this model the",
    r"of PX_MEMORY_HOST": "in host memory",
    r"as with PX_MATH_TF32": "as in the math mode PX_MATH_TF32",
    r", and last as long as the profile": "",
    r"^NULL, an unknown": "A missing argument, an unknown",
    r"A flag of px_tensor:": "A flag of the C struct in `Tensor.c`:",
    r"for a NULL `x`": "for a missing `x`",
    r"is host memory with a value": "has a value",
    r"One from px_scalar_f64 has": "One from a float has",
    r"INT64_MAX": "`sys.maxsize`",
    r"INT64_MIN": "`-sys.maxsize`",
    r"INT32_MAX / 4": "`(2**31 - 1) // 4`",
    r"\ba NULL (`?\w+`?)": r"a \1 of None",
    r"\bA NULL (`?\w+`?)": r"A \1 of None",
    r"\b(is|are) (?:a )?(PX_ERROR_)": lambda found: f"raise{'s' * (found[1] == 'is')} {found[2]}",
    r"(?<=\. )(PX_ERROR_\w+ if)": r"Raises \1",
}


def in_python(header: Header, doc: str, variables: Iterable[Variable] = ()) -> str:
    """`variables` are the parameters or fields that the comment may mention."""
    # Indented paragraphs are formulas, and keep their lines.
    doc = "\n\n".join(
        part if part.startswith(" ") else " ".join(part.split()) for part in doc.split("\n\n")
    )
    for pattern, replacement in _PASSAGES.items():
        doc = re.sub(pattern, replacement, doc)  # type: ignore[call-overload]
    for variable in variables:
        name = variable_name(variable.name)
        doc = doc.replace(f"`{variable.name}`", f"`{name}`")
        if variable.type == "px_bool" and (f"`{name}` " in doc or doc.startswith("Sets whether")):
            doc = re.sub(rf"((?:`{name}`|With|;|Default:) )([01])\b(?! to| of)", _truth, doc)
    doc = re.sub(r"`?\b((?:px|PX)_\w+)`?", lambda found: _spelling(header, found[1]), doc)
    return re.sub(r"\bNULL\b", "None", doc)


def field_in_python(header: Header, field: Variable) -> str:
    doc = in_python(header, field.doc)
    if field.type == "px_bool":
        before = r"^|[Ww]ith |; |\. |Default: |default, |Set it to "
        doc = re.sub(rf"({before})([01])(?=[,.;]| [a-z])", _truth, doc)
    # The header ends a comment with the bare default.
    value = r'"\w+"|`constants\.\w+`|True|False|None|-?\d[\d.e-]*'
    doc = re.sub(rf"^({value})(?: by default)?\.$", r"Default: \1.", doc)
    return re.sub(rf"[;.] ({value})\.$", r". Default: \1.", doc)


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
