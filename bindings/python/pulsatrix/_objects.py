"""The handles that need little more than a constructor."""

from typing import NoReturn, Self, Unpack

from pulsatrix._convert import new_options
from pulsatrix._device import Device, default_device
from pulsatrix._methods import BlasMethods, StateMethods
from pulsatrix._pickling import Copyable
from pulsatrix.c import check, ffi, lib
from pulsatrix.types import BlasOptions


class Blas(BlasMethods):
    """Matrix and vector products on one device, in one math mode."""

    _c_type = "px_blas"

    def __init__(self, *, device: Device | None = None, **options: Unpack[BlasOptions]) -> None:
        self.device = device or default_device()
        self._create(lib.px_blas_create, self.device.c, new_options("px_blas_options", options))


class State(Copyable, StateMethods):
    """What a model remembers of sequences between calls of `Model.generate` or `Model.feed`."""

    _c_type = "px_state"

    def __init__(self, max_length: int = 0, *, device: Device | None = None) -> None:
        """Attention gets room for `max_length` positions, or with 0 for as many as it needs."""
        self.device = device or default_device()
        self._create(lib.px_state_create, self.device.c, max_length)

    def clone(self) -> Self:
        """Returns an independent copy, from which the sequences can go on in another way."""
        return self.__copy__()

    def _copy_handle(self, source: Self) -> None:
        self._create(lib.px_state_clone, source.c)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a State cannot be pickled: keep its tokens, and feed them to a new one")

    def lengths(self) -> list[int]:
        """Returns the length of each sequence."""
        count = ffi.new("size_t *")
        check(lib.px_state_lengths(self.c, ffi.NULL, 0, count))
        lengths = ffi.new("int64_t[]", count[0])
        check(lib.px_state_lengths(self.c, lengths, len(lengths), count))
        return list(lengths[0 : count[0]])
