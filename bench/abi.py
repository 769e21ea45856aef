"""The library through its C ABI, with the declarations that its header gives."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.arrays import Floats, empty
from bench.workload import COMPILED, ROOT, BenchError, Settings, Trial
from tools.codegen.header import HEADER, parse


class Pulsatrix:
    """The library and one device. Handles last as long as the process, unless freed."""

    def __init__(self, settings: Settings) -> None:
        self.ffi = parse(HEADER, ROOT / "bench" / "native" / "loops.h")
        self.lib = self.ffi.dlopen(str(settings.library))
        self.loops = self.ffi.dlopen(str(COMPILED / "libloops.so"))
        self.null = self.ffi.NULL
        self.on_gpu = settings.on_gpu
        name = settings.device.encode()
        options = self.options("px_device_options", threads=settings.threads)
        self.device = self.create("px_device *", self.lib.px_device_open, name, options)

    def check(self, status: int) -> None:
        if status != self.lib.PX_OK:
            raise BenchError(self.text(self.lib.px_last_error()))

    def text(self, pointer: Any) -> str:
        return str(self.ffi.string(pointer), "utf-8")

    def create(self, c_type: str, function: Any, *arguments: object) -> Any:
        """Calls a function whose last parameter receives a handle or a node, and returns that."""
        out = self.ffi.new(f"{c_type} *")
        self.check(function(*arguments, out))
        return out[0]

    def options(self, struct: str, *arguments: object, **fields: object) -> Any:
        """Makes a struct with its `_init` function, and then sets some fields."""
        options = self.ffi.new(f"{struct} *")
        initialize = getattr(self.lib, f"{struct}_init")
        self.check(initialize(options, self.ffi.sizeof(struct), *arguments))
        for name, value in fields.items():
            setattr(options, name, value)
        return options

    def load_pretrained(self, path: Path, **options: int) -> Any:
        loading = self.options("px_pretrained_options", **options)
        load = self.lib.px_model_load_pretrained
        return self.create("px_model *", load, self.device, bytes(path), loading)

    def results(self, struct: str) -> Any:
        return self.ffi.new(f"{struct} *", {"struct_size": self.ffi.sizeof(struct)})

    def wrap(self, array: NDArray[Any]) -> Any:
        """Views an array's memory as a tensor, which keeps the array alive."""
        lib = self.lib
        dtype = getattr(lib, f"PX_DTYPE_{array.dtype.kind.upper()}{8 * array.itemsize}")
        extent = array.itemsize + sum(
            (length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)
        )
        address = self.ffi.cast("void *", array.ctypes.data)
        memory = (lib.PX_MEMORY_HOST, address, extent, 0, self.null, self.null)
        buffer = self.create("px_buffer *", lib.px_buffer_wrap, self.device, *memory)
        fields = {"buffer": buffer, "dtype": dtype, "rank": array.ndim, "shape": array.shape}
        if not array.flags.c_contiguous:
            fields["flags"] = lib.PX_TENSOR_STRIDED
            fields["strides"] = [stride // array.itemsize for stride in array.strides]
        tensor = self.ffi.new("px_tensor *", fields)
        return self.ffi.gc(tensor, lambda _, _owner=array: lib.px_buffer_free(buffer))

    def place(self, array: NDArray[Any], dtype: int | None = None) -> Any:
        """Makes an operand with the array's values. It is a copy on a GPU or in another dtype."""
        lib, host = self.lib, self.wrap(array)
        if not self.on_gpu and dtype is None:
            return host
        tensor = self.ffi.new("px_tensor *")
        dtype = host.dtype if dtype is None else dtype
        self.check(lib.px_tensor_alloc(self.device, dtype, array.ndim, array.shape, tensor))
        self.check(lib.px_copy(host, tensor))
        return self.ffi.gc(tensor, lambda _, buffer=tensor.buffer: lib.px_buffer_free(buffer))

    def wait(self) -> None:
        self.check(self.lib.px_device_synchronize(self.device))

    def writing_to(self, out: Floats, placed: Any, run: Callable[[int], int]) -> Trial:
        """Makes a trial whose result is what one run leaves in the operand placed from `out`."""

        def result() -> Floats:
            self.check(self.lib.px_fill(self.device, self.lib.px_scalar_f64(np.nan), placed))
            run(1)
            self.check(self.lib.px_copy(placed, self.wrap(out)))
            return out

        return Trial(run, result, wait=self.wait)

    def read(self, tensor: Any) -> Floats:
        values = empty(*tensor.shape[0 : tensor.rank])
        self.check(
            self.lib.px_tensor_read(tensor, self.ffi.from_buffer(values.data), values.nbytes)
        )
        return values

    def write(self, tensor: Any, values: Floats) -> None:
        source = self.ffi.from_buffer(np.ascontiguousarray(values).data)
        self.check(self.lib.px_tensor_write(tensor, source, values.nbytes))


@functools.cache
def pulsatrix(settings: Settings) -> Pulsatrix:
    return Pulsatrix(settings)
