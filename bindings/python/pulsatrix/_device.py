"""Devices, and how to find them."""

import threading
from typing import Any, Self, Unpack

from pulsatrix._convert import constant, new_options, new_result, read, text
from pulsatrix._handle import Handle
from pulsatrix._tables import ENUMS
from pulsatrix.c import check, ffi, lib
from pulsatrix.types import (
    BackendProperties,
    DeviceKind,
    DeviceOptions,
    DeviceProperties,
    MemoryStats,
)


class Device(Handle):
    """One ordered queue, with threads or a stream of its own."""

    _c_type = "px_device"

    def __init__(
        self, name: str = "auto", *, stream: int | None = None, **options: Unpack[DeviceOptions]
    ) -> None:
        """Opens "cpu", "cuda:N", "hip:N" or "auto". A GPU can adopt the address of a `stream`."""
        settings = new_options("px_device_options", options)
        if stream is not None:
            settings.flags |= lib.PX_OPEN_ADOPT_STREAM
            settings.stream = ffi.cast("void *", stream)
        self._create(lib.px_device_open, text(name), settings)
        properties = self.describe()
        self.name: str = properties.id
        self.kind: DeviceKind = properties.kind

    def __repr__(self) -> str:
        return f"Device({self.name!r})"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the name is kept, so that all that is unpickled for one device works together."""
        return _shared_device, (self.name,)

    def close(self) -> None:
        """Its tensors stay valid, but its models take no more arrays. A shared one stays open."""
        if _shared.get(self.name) is not self:
            super().close()

    def describe(self) -> DeviceProperties:
        out = new_result("px_device_properties")
        check(lib.px_device_describe(self.c, out))
        return read(DeviceProperties, out)

    def memory_stats(self) -> MemoryStats:
        out = new_result("px_memory_stats")
        check(lib.px_device_memory_stats(self.c, out))
        return read(MemoryStats, out)

    def synchronize(self) -> None:
        """Waits for all queued work, and raises DataError for a fault that it met."""
        check(lib.px_device_synchronize(self.c))

    @property
    def stream(self) -> int:
        """The address of a GPU's stream, or 0."""
        out = ffi.new("void **")
        check(lib.px_device_stream(self.c, out))
        return int(ffi.cast("uintptr_t", out[0]))


class Child(Handle):
    """A handle that belongs to a device."""

    device: Device

    @classmethod
    def _on(cls, device: Device | None) -> Self:
        """One that still lacks its handle."""
        child = cls.__new__(cls)
        child.device = device or default_device()
        return child


_shared: dict[str, Device] = {}
_opening = threading.Lock()


def default_device() -> Device:
    """The CPU, opened once, for all that is given no device."""
    return _shared_device("cpu")


def _shared_device(name: str) -> Device:
    if name not in _shared:
        with _opening:
            _shared[name] = _shared.get(name) or Device(name)
    return _shared[name]


def devices() -> list[DeviceProperties]:
    """The CPU, and each GPU whose driver loads."""
    found, count, out = [], ffi.new("uint32_t *"), new_result("px_device_properties")
    for kind in ENUMS["px_device_kind"].values():
        check(lib.px_device_count(kind, count))
        for index in range(count[0]):
            check(lib.px_device_info(kind, index, out))
            found.append(read(DeviceProperties, out))
    return found


def backend_info(kind: DeviceKind) -> BackendProperties:
    """Whether a back end loads, and if not, what to install."""
    out = new_result("px_backend_properties")
    check(lib.px_backend_info(constant("px_device_kind", kind), out))
    return read(BackendProperties, out)
