"""Runs an operator or a model in ONNX Runtime."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from bench.arrays import Floats
from bench.workload import Settings, Trial, repeating, writing_to

IMPORTS = ("onnx", "onnxruntime")
OPSET = 20


def operator_trial(
    settings: Settings,
    operator: str,
    inputs: Sequence[NDArray[Any]],
    out: Floats,
    **attributes: object,
) -> Trial:
    from onnx import helper

    def declare(name: str, array: NDArray[Any]) -> object:
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, element, array.shape)

    named = {f"input{index}": array for index, array in enumerate(inputs)}
    node = helper.make_node(operator, list(named), ["out"], **attributes)
    declared = [declare(name, array) for name, array in named.items()]
    graph = helper.make_graph([node], operator, declared, [declare("out", out)])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])
    return model_trial(settings, model.SerializeToString(), named, out)


def model_trial(
    settings: Settings, model: bytes | Path, named: Mapping[str, NDArray[Any]], out: Floats
) -> Trial:
    """Binds the operands once, so that a run neither copies nor allocates them."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings.threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    view = onnxruntime.OrtValue.ortvalue_from_numpy
    for name, array in named.items():
        binding.bind_ortvalue_input(name, view(array))
    binding.bind_ortvalue_output(session.get_outputs()[0].name, view(out))
    binding.borrowed = named  # It holds only their addresses.
    return writing_to(out, repeating(lambda: session.run_with_iobinding(binding)))
