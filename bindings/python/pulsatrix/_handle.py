"""Ownership of the library's handles."""

from typing import Any, ClassVar, Self

from pulsatrix._pickling import Unpicklable
from pulsatrix.c import check, ffi, lib


class Handle(Unpicklable):
    """Is freed when it is collected or closed. A call on a closed one raises HandleError."""

    _c_type: ClassVar[str]
    c: Any
    """The handle, for `pulsatrix.c`."""

    def _create(self, function: Any, *arguments: object) -> None:
        """Calls a function whose last parameter receives the handle."""
        out = ffi.new(f"{self._c_type} **")
        check(function(*arguments, out))
        self._own(out[0])

    def _own(self, handle: Any) -> None:
        self.c = ffi.gc(handle, getattr(lib, f"{self._c_type}_free"))

    def close(self) -> None:
        ffi.release(self.c)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
