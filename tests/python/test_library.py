"""Loading, errors, devices, and the way down to C."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pulsatrix as px
from pulsatrix import errors
from pulsatrix.c import callback, check, ffi, lib
from tools.codegen.header import HEADER


def test_every_function_of_the_header_is_reachable():
    names = set(re.findall(r"\bpx_\w+(?=\()", re.sub(r"//.*", "", HEADER.read_text())))
    assert len(names) > 200
    assert all(callable(getattr(lib, name)) for name in names)


def test_every_op_of_the_registry_has_a_typed_function():
    owners = {"blas": px.Blas, "optimizer": px.Optimizer}
    count, name = ffi.new("size_t *"), ffi.new("const char **")
    check(lib.px_op_count(count))
    for index in range(count[0]):
        check(lib.px_op_name(index, name))
        function = ffi.string(name[0]).decode().partition(".")[0]
        family, _, method = function.partition("_")
        if function != "test":
            found = getattr(owners[family], method) if family in owners else vars(px.ops)[function]
            assert f"px_{function}" in found.__code__.co_names


def test_errors_have_a_class_a_built_in_base_and_the_message():
    with pytest.raises(errors.ShapeError, match=r"px_unary: .*\[3\]") as caught:
        px.ops.unary("neg", np.ones(2), out=np.ones(3))
    assert isinstance(caught.value, px.Error)
    assert isinstance(caught.value, ValueError)
    with pytest.raises(MemoryError):
        px.Tensor.zeros([2**58])
    with pytest.raises(errors.UnavailableError, match="cuda:999"):
        px.Device("cuda:999")


def test_a_closed_handle_is_an_error():
    with px.Device("cpu", threads=3) as device:
        assert device.describe().threads == 3
    device.close()
    with pytest.raises(errors.HandleError, match="freed"):
        device.synchronize()


def test_discovery():
    assert px.devices()[0].id == px.default_device().name == "cpu"
    assert px.backend_info("cpu").loads
    assert px.backend_info("metal").reason


def test_a_custom_op_through_c_raises_its_own_exception():
    def forward(_user, operands):
        if operands.inputs[0].shape[0] == 1:
            raise KeyError("mine")
        return lib.px_unary(operands.device, lib.PX_UNARY_NEG, operands.inputs, operands.outputs)

    kept = callback("px_op_callback", forward)
    size, key = (
        ffi.sizeof("px_op_definition"),
        (b"test.negate", lib.PX_DEVICE_CPU, lib.PX_DTYPE_F64),
    )
    fields = {"struct_size": size, "input_count": 1, "output_count": 1, "forward": kept}
    check(lib.px_op_register(*key, ffi.new("px_op_definition *", fields)))
    out = np.zeros(2)
    px.ops.op_call("test.negate", [1.0, 2.0], out)
    assert out.tolist() == [-1, -2]
    with pytest.raises(KeyError, match="mine"):
        px.ops.op_call("test.negate", [1.0], out[:1])
    check(lib.px_op_unregister(*key))


def test_recomputing_never_repeats_a_custom_op():
    calls, key = [], (b"test.counted", lib.PX_DEVICE_CPU, lib.PX_DTYPE_F64)

    def forward(_user, own):
        calls.append("forward")
        return lib.px_unary(own.device, lib.PX_UNARY_NEG, own.inputs, own.outputs)

    def backward(_user, own):
        calls.append("backward")
        return lib.px_unary(own.device, lib.PX_UNARY_NEG, own.output_gradients, own.input_gradients)

    fields = {"struct_size": ffi.sizeof("px_op_definition"), "input_count": 1, "output_count": 1}
    fields |= {own.__name__: callback("px_op_callback", own) for own in (forward, backward)}
    check(lib.px_op_register(*key, ffi.new("px_op_definition *", fields)))
    model = px.Model(device=px.Device("cpu"), dtype="f64")
    x = model.input([4])
    for _ in range(9):
        x = model.custom("test.counted", [model.dense(model.dense(x, 4, activation="tanh"), 4)])
    model.set_recompute(True)
    model.loss_and_gradient("mse", np.ones((64, 4)), np.ones((64, 4)))
    check(lib.px_op_unregister(*key))
    assert calls == 9 * ["forward"] + 9 * ["backward"]


def test_a_custom_op_gets_contiguous_rows_where_products_would_pad_them():
    pitches, key = [], (b"test.packed", lib.PX_DEVICE_CPU, lib.PX_DTYPE_F32)

    def forward(_user, own):
        for tensor in (own.inputs, own.outputs):
            pitches.append(tensor.strides[0] if tensor.flags & lib.PX_TENSOR_STRIDED else 1024)
        return lib.px_unary(own.device, lib.PX_UNARY_NEG, own.inputs, own.outputs)

    fields = {"struct_size": ffi.sizeof("px_op_definition"), "input_count": 1, "output_count": 1}
    fields["forward"] = callback("px_op_callback", forward)
    check(lib.px_op_register(*key, ffi.new("px_op_definition *", fields)))
    model = px.Model(device=px.Device("cpu"))
    model.dense(model.custom("test.packed", [model.dense(model.input([2]), 1024)]), 2)
    model.predict(np.ones((16, 2)))
    check(lib.px_op_unregister(*key))
    assert pitches == [1024, 1024]


def test_a_shape_callback_is_told_each_inputs_dtype():
    seen, key = [], (b"test.pick", lib.PX_DEVICE_CPU, lib.PX_DTYPE_F64)

    def shape(_user, inputs, _outputs):
        seen.extend(inputs[index].dtype for index in range(2))
        return lib.PX_OK

    fields = {
        "struct_size": ffi.sizeof("px_op_definition"),
        "input_count": 2,
        "output_count": 1,
        "shape": callback("px_op_shape_callback", shape),
        "forward": callback("px_op_callback", lambda *_: lib.PX_OK),
    }
    check(lib.px_op_register(*key, ffi.new("px_op_definition *", fields)))
    px.ops.op_call("test.pick", (np.ones(2), np.ones(2, np.int64)), np.zeros(2))
    assert seen == [lib.PX_DTYPE_F64, lib.PX_DTYPE_I64]
    assert [lib.px_op_unregister(*key) for _ in range(2)] == [lib.PX_OK, lib.PX_ERROR_NOT_FOUND]


def test_a_bad_thread_count_in_the_environment_only_stops_the_default(monkeypatch):
    monkeypatch.setenv("PULSATRIX_NUM_THREADS", "many")
    available = ffi.new("px_bool *", 1)
    check(lib.px_device_is_available(b"cpu", available))
    assert (available[0], px.Device("cpu", threads=3).describe().threads) == (0, 3)


def complaints(package, code="import pulsatrix", **variables):
    """What a new process prints as errors, and its status unless that is 0."""
    environment = {**os.environ, "PYTHONPATH": str(package.parent), **variables}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    return f"{done.stderr.decode()}{done.returncode or ''}"


def test_python_exits_cleanly_in_the_middle_of_a_fit_and_with_memory_shared():
    code = """if True:
        import threading, numpy as np, pulsatrix as px
        model, started = px.Model(), threading.Event()
        model.dense(model.input([1]), 1)
        kept = [np.from_dlpack(px.from_dlpack(np.ones(3))), model.parameters().__dlpack__()]
        kept.append(kept)
        options = {"epochs": 2**62, "progress": lambda _: started.set()}
        data = px.Optimizer(), "mse", [[1]], [1]
        threading.Thread(target=model.fit, args=data, kwargs=options, daemon=True).start()
        started.wait()
    """
    assert complaints(Path(px.__file__).parent, code) == ""


def test_a_library_that_does_not_fit_is_an_import_error(tmp_path):
    package = shutil.copytree(Path(px.__file__).parent, tmp_path / "pulsatrix")
    assert complaints(package) == ""
    message = complaints(package, PULSATRIX_LIBRARY="libm.so.6")
    assert "ImportError: cannot load libm.so.6" in message
    with (package / "constants.py").open("a") as constants:
        constants.write("VERSION_MINOR = 999\n")
    assert re.search(
        rf"ImportError: .*\.999, but the library is {px.__version__}", complaints(package)
    )
