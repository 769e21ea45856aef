"""Runs an ONNX file in OpenVINO."""

from pathlib import Path

from bench.arrays import Floats
from bench.workload import Arithmetic, BenchError, Settings, Trial, repeating, writing_to

IMPORTS = ("openvino",)


def model_trial(
    settings: Settings, path: Path, arithmetic: Arithmetic, x: Floats, out: Floats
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
    request.set_input_tensor(openvino.Tensor(x, shared_memory=True))
    request.set_output_tensor(openvino.Tensor(out, shared_memory=True))

    # The request only borrows the input's memory, so the call must keep the array alive.
    def infer(_input: Floats = x) -> None:
        request.infer(share_outputs=True)

    return writing_to(out, repeating(infer))
