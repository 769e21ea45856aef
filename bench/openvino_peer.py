"""Runs an ONNX file in OpenVINO."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from bench.arrays import Floats
from bench.workload import Arithmetic, BenchError, Settings, Trial, repeating, writing_to

IMPORTS = ("openvino",)


def model_trial(
    settings: Settings,
    path: Path,
    arithmetic: Arithmetic,
    named: Mapping[str, NDArray[Any]],
    out: Floats,
) -> Trial:
    """Binds the operands once, so that a run neither copies nor allocates them."""
    import openvino

    options = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": settings.threads,
        # By default it takes bf16 wherever the processor has it.
        "INFERENCE_PRECISION_HINT": arithmetic,
    }
    model = openvino.Core().compile_model(path, "CPU", options)
    chosen = model.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    if chosen != arithmetic:
        raise BenchError(f"OpenVINO computes in {chosen}, not in {arithmetic}")
    request = model.create_infer_request()
    for name, array in named.items():
        request.set_tensor(name, openvino.Tensor(array, shared_memory=True))
    request.set_output_tensor(openvino.Tensor(out, shared_memory=True))

    # The request only borrows the inputs' memory, so the call must keep the arrays alive.
    def infer(_inputs: object = named) -> None:
        request.infer(share_outputs=True)

    return writing_to(out, repeating(infer))
