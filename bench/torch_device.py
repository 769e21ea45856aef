"""Puts PyTorch on the device that the benchmark measures."""

from collections.abc import Callable, Mapping
from typing import Any

from numpy.typing import NDArray

from bench.arrays import Floats
from bench.workload import BenchError, Settings, Trial, repeating


def name(settings: Settings) -> str:
    """PyTorch calls AMD's cards "cuda" too. It cannot use an emulated one."""
    import torch

    if not settings.on_gpu or (settings.quick and not torch.cuda.is_available()):
        return "cpu"
    if not torch.cuda.is_available():
        raise BenchError(f"PyTorch {torch.__version__} finds no GPU")
    return settings.device.replace("hip", "cuda")


def place(settings: Settings, array: NDArray[Any]) -> Any:
    """On the CPU it shares the array's memory."""
    import torch

    return torch.from_numpy(array).to(name(settings))


def trial(
    settings: Settings,
    call: Callable[[], object],
    result: Callable[[], Any] | None = None,
    outcome: Callable[[], Mapping[str, float]] = dict,
) -> Trial:
    """The tensor to agree on is what `result` returns, or else what `call` does."""
    import torch

    device = name(settings)

    def fetch() -> Floats:
        tensor: Any = (result or call)()
        values: Floats = tensor.detach().float().cpu().numpy()
        return values

    def wait() -> None:
        if device != "cpu":
            torch.cuda.synchronize(device)

    return Trial(repeating(call), fetch, outcome, wait)
