"""Every function that the header declares, with each argument in turn spoiled in every way."""

import re
from pathlib import Path

import nullable
import pytest
from option_groups import GROUPS
from spoils import ERROR, is_documented_as_nullable, of_argument
from valid_calls import HEADER, UNAVAILABLE, Call

import pulsatrix as px
from pulsatrix.c import ffi, lib

# A call that fails so was refused for its arguments.
REFUSALS = set(range(lib.PX_ERROR_ARGUMENT, lib.PX_ERROR_OVERLAP + 1))
# They tell how much room they need.
SIZING = re.compile(
    r"px_(tokenizer_(\w+code|encode_chat)|decoder_push|text_load|onnx_supported_ops"
    r"|model_(get_metadata|describe|label|\w+put_name))"
)


def last_error():
    return ffi.string(lib.px_last_error()).decode()


def outputs(call):
    """All that the call could write."""
    is_output = [
        own.type.endswith("*") and "const" not in own.type for own in call.function.variables
    ]
    pointers = [
        value for value, keeps in zip(call.arguments.values(), is_output, strict=True) if keeps
    ]
    owned = [own for own in pointers if "owning" in repr(own)]
    return [call.memory.tobytes(), *(ffi.buffer(own)[:] for own in owned)]


def faults_of(function, parameter, devices, log):
    """A call that was refused is used again, which shows that nothing of it has changed."""
    first, foreign = (Call(function, device) for device in devices)
    call, is_reachable = first, not UNAVAILABLE.fullmatch(function.name)
    # The header's macro for px_device_open leads to this function, which a program never names.
    is_versioned = function.name == "px_device_open_versioned"
    speakers = ("px_device_open", "px_version_check") if is_versioned else function.name
    for label, value, expected in of_argument(first, parameter, foreign):
        case = f"{parameter.name} = {label}"
        print(function.name, case, file=log, flush=True)
        before = outputs(call)
        status = call.run(**{parameter.name: value})
        if not function.text.startswith("px_status"):
            continue
        if status not in (expected if is_reachable else ERROR):
            yield f"{case} gave {status}, not {sorted(expected)[:3]}: {status and last_error()}"
        elif status and not last_error().startswith(speakers):
            yield f"{case} gave the message {last_error()}"
        if status not in REFUSALS:
            call = Call(function, devices[0])
        elif outputs(call) != before and not SIZING.fullmatch(function.name):
            yield f"{case} was refused, but wrote"
    if is_reachable and function.text.startswith("px_status") and call.run() != lib.PX_OK:
        yield f"after the refusals of {parameter.name}: {last_error()}"


@pytest.mark.parametrize("name", HEADER.functions)
def test_bad_arguments(name):
    """After a crash, the test's folder has the case at the end of sweep.log."""
    function, devices = HEADER.functions[name], [px.Device("cpu", threads=1) for _ in range(2)]
    result = Call(function, devices[0]).run()
    if function.text.startswith("px_status") and not UNAVAILABLE.fullmatch(name):
        assert result == lib.PX_OK, f"valid_calls.py needs a hint: {last_error()}"
    elif function.text.startswith("const char"):
        assert result != ffi.NULL
    with Path("sweep.log").open("w") as log:
        found = [
            own for each in function.variables for own in faults_of(function, each, devices, log)
        ]
    assert not found, "\n".join(found)


def test_the_header_speaks_of_null_wherever_it_is_accepted():
    for name, accepting in nullable.recorded().items():
        function = HEADER.functions[name]
        parameters = {own.name: own for own in function.variables}
        assert parameters.keys() >= set(accepting), f"{name} has changed: run `make abi-baseline`"
        for own in accepting:
            assert is_documented_as_nullable(function, parameters[own]), f"{name}: {own}"


def test_every_array_and_handle_within_options_has_a_valid_value():
    call = Call(HEADER.functions["px_model_explain"], px.Device("cpu", threads=1))
    for name in (own for own in HEADER.structs if own.endswith("_options")):
        pointers = {
            field.name
            for field in HEADER.structs[name].variables
            if field.type.endswith("*") and field.type not in ("void *", "const char *")
        }
        groups = GROUPS[name](call) if name in GROUPS else []
        assert not pointers.difference(*groups), f"option_groups.py lacks fields of {name}"
