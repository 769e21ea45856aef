"""The arguments of one call that point to something."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from pulsatrix._convert import new_options, text
from pulsatrix._device import Device, default_device
from pulsatrix._results import Like
from pulsatrix._tensor import Tensor, operand
from pulsatrix.c import ffi
from pulsatrix.errors import ArgumentError
from pulsatrix.types import Node, Operand, Operands

OptionalTensor: TypeAlias = Tensor | Any
"""A result that is None only if it was not computed. Type checkers do not ask for a test."""


def several(values: Any) -> tuple[Any, ...]:
    return values if isinstance(values, tuple) else (values,)


class Call:
    """Converts arguments, and keeps what they point to for as long as it lives."""

    def __init__(self, device: Device | None, *operands: object) -> None:
        """Without a device, it takes that of the first Tensor, or else the default."""
        each = (value for values in operands for value in several(values))
        found = (value.device for value in each if isinstance(value, Tensor))
        self.device = device or next(found, None) or default_device()
        self._kept: list[object] = []

    def keep(self, value: Any) -> Any:
        self._kept.append(value)
        return value

    def required(self, name: str, value: Operand | None) -> Tensor:
        if value is None:
            raise ArgumentError(f"{name} is None, but the shape of the result depends on it")
        return operand(value, self.device)

    def optional(self, value: Operand | None) -> OptionalTensor:
        return None if value is None else operand(value, self.device)

    def zeros(self, like: Like | None) -> OptionalTensor:
        return None if like is None else Tensor.zeros(*like, device=self.device)

    def tensor(self, value: Operand | None) -> Any:
        return ffi.NULL if value is None else self.keep(operand(value, self.device)).c

    def tensors(self, values: Operands) -> tuple[Any, int]:
        """An array, and its count."""
        views = [self.keep(operand(value, self.device)).c[0] for value in several(values)]
        return self.keep(ffi.new(f"px_tensor[{max(len(views), 1)}]", views)), len(views)

    def as_many(self, name: str, values: Operands, count: int) -> Any:
        """An array whose count the C function takes from another."""
        if (given := len(several(values))) != count:
            raise ArgumentError(f"there are {given} {name}, expected {count}")
        return self.tensors(values)[0]

    def reals(self, values: Sequence[float]) -> tuple[Any, int]:
        return self.keep(ffi.new("double[]", list(values))), len(values)

    def nodes(self, values: Sequence[Node]) -> tuple[Any, int]:
        return self.keep(ffi.new("px_node[]", list(values))), len(values)

    def axes(self, values: Sequence[int]) -> tuple[Any, int]:
        return self.keep(ffi.new("int32_t[]", list(values))), len(values)

    def texts(self, values: Sequence[str | None]) -> tuple[Any, int]:
        if isinstance(values, str):
            raise TypeError(f"expected a list of strings, not the string {values!r}")
        strings = self.keep([text(value) for value in values])
        return self.keep(ffi.new("const char *[]", strings)), len(strings)

    def options(self, struct: str, values: Mapping[str, Any]) -> Any:
        """A null pointer if none is given."""
        return self.struct(struct, values) if values else ffi.NULL

    def struct(self, struct: str, values: Mapping[str, Any]) -> Any:
        return self.keep(new_options(struct, values, point_to=self._point_to))

    def _point_to(self, c_type: str, value: Any) -> Any:
        if c_type == "const double *":
            return self.reals(value)[0]
        return self.keep(text(value)) if c_type == "const char *" else self.tensor(value)
