"""Optimizers, for models and for any objective."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, SupportsFloat, Unpack

from numpy.typing import NDArray

from pulsatrix._call import Call
from pulsatrix._callbacks import calling_back
from pulsatrix._convert import constant, file_path, new_options, new_result, read
from pulsatrix._device import Device, default_device
from pulsatrix._methods import OptimizerMethods
from pulsatrix._pickling import Picklable
from pulsatrix._tensor import borrow, view_of
from pulsatrix.c import check, ffi, lib
from pulsatrix.types import (
    FilePath,
    MinimizeOptions,
    MinimizeResult,
    Operand,
    OptimizerMethod,
    OptimizerOptions,
)


class Optimizer(Picklable, OptimizerMethods):
    """A method and its state, for the one set of parameters that it is first used with."""

    _c_type = "px_optimizer"

    def __init__(
        self,
        method: OptimizerMethod = "adam",
        *,
        device: Device | None = None,
        **options: Unpack[OptimizerOptions],
    ) -> None:
        self.device = device or default_device()
        code = constant("px_optimizer_method", method)
        settings = new_options("px_optimizer_options", options, code)
        self._create(lib.px_optimizer_create, self.device.c, settings)

    @classmethod
    def load(cls, path: FilePath, *, device: Device | None = None) -> Self:
        """Reads a file that `save` wrote, or the optimizer of a checkpoint."""
        optimizer = cls._on(device)
        optimizer._create(lib.px_optimizer_load, optimizer.device.c, file_path(path))
        return optimizer

    def _save_handle(self, folder: Path) -> None:
        self.save(folder / "optimizer")

    def _load_handle(self, folder: Path) -> None:
        self._create(lib.px_optimizer_load, self.device.c, file_path(folder / "optimizer"))

    def minimize(
        self,
        objective: Callable[[NDArray[Any]], tuple[SupportsFloat, Operand]],
        parameters: Operand,
        **options: Unpack[MinimizeOptions],
    ) -> MinimizeResult:
        """Updates `parameters` in place. The objective returns its loss and gradient at a point."""

        def evaluate(point: Any, loss: Any, gradient: Any) -> int:
            value, slope = objective(borrow(point, self.device, None).numpy())
            loss[0], source = float(value), view_of(slope, self.device)
            check(lib.px_copy(source.c, gradient))
            return 0

        call, result = Call(self.device), new_result("px_minimize_result")
        settings, start = call.options("px_minimize_options", options), call.tensor(parameters)
        with calling_back("px_objective_callback", evaluate) as function:
            check(lib.px_optimizer_minimize(self.c, function, ffi.NULL, settings, start, result))
        return read(MinimizeResult, result)
