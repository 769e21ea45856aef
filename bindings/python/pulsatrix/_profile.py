"""Where a device's time goes."""

from typing import Any, Self

from pulsatrix._convert import file_path, new_result, read, string
from pulsatrix._device import Device, default_device
from pulsatrix._pickling import Unpicklable
from pulsatrix.c import check, ffi, lib
from pulsatrix.errors import StateError
from pulsatrix.types import FilePath, ProfileRow


class Profile(Unpicklable):
    """Times every op that a device runs within a `with` block. Afterwards it prints as a table."""

    def __init__(self, device: Device | None = None) -> None:
        self.device = device or default_device()
        self._handle: Any = None

    def __enter__(self) -> Self:
        check(lib.px_profile_start(self.device.c))
        self._handle = None
        return self

    def __exit__(self, *_: object) -> None:
        out = ffi.new("px_profile **")
        check(lib.px_profile_stop(self.device.c, out))
        self._handle = ffi.gc(out[0], lib.px_profile_free)

    @property
    def c(self) -> Any:
        """The handle, for `pulsatrix.c`."""
        if self._handle is None:
            raise StateError("a profile has no results until its `with` block ends")
        return self._handle

    def rows(self) -> list[ProfileRow]:
        """The one that took longest is the first."""
        rows, count, out = [], ffi.new("size_t *"), new_result("px_profile_row")
        check(lib.px_profile_row_count(self.c, count))
        for index in range(count[0]):
            check(lib.px_profile_describe_row(self.c, index, out))
            rows.append(read(ProfileRow, out))
        return rows

    def __str__(self) -> str:
        out = ffi.new("const char **")
        check(lib.px_profile_text(self.c, out))
        return string(out[0])

    def write_trace(self, path: FilePath) -> None:
        """Writes the calls as JSON that Perfetto opens."""
        check(lib.px_profile_write_trace(self.c, file_path(path)))
