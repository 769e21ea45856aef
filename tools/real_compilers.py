"""NVRTC and hipRTC on the programs that streaming_programs.py collected.

Usage: real_compilers.py FOLDER compiles all of the GPT-2 step's specialized kernels with hipRTC.
"""

import ctypes
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class Program:
    source: str
    options: tuple[str, ...]

    @classmethod
    def all_in(cls, folder: Path) -> list[Self]:
        return [
            cls(path.read_text(), tuple(path.with_suffix(".options").read_text().split()))
            for path in sorted(folder.glob("*.cu"))
        ]

    def definition(self, name: str) -> int | None:
        """The value of a macro, from the options or the first lines of the source."""
        lines = [line.replace("#define ", "-D").replace(" ", "=") for line in self.head()]
        found = [text for text in (*lines, *self.options) if text.startswith(f"-D{name}=")]
        return int(found[0].partition("=")[2], 0) if found else None

    def head(self) -> list[str]:
        return self.source.partition("#line")[0].splitlines()

    def is_specialized(self) -> bool:
        return bool(self.head())

    def is_specialized_for(self, kernel: str) -> bool:
        number = self.definition(f"PX_NUMBER_{kernel}")
        return number is not None and self.definition("PX_FIXED_KERNELS") == 1 << number


@dataclass(frozen=True)
class Compiler:
    library: str
    prefix: str
    # The word for an image in the names of its functions.
    image: str

    def compile(self, program: Program) -> bytes:
        library, handle = ctypes.CDLL(self.library), ctypes.c_void_p()

        def call(name: str, *arguments: object) -> int:
            return int(getattr(library, self.prefix + name)(*arguments))

        def output(name: str) -> bytes:
            size = ctypes.c_size_t()
            call(f"Get{name}Size", handle, ctypes.byref(size))
            buffer = ctypes.create_string_buffer(size.value)
            call(f"Get{name}", handle, buffer)
            return buffer.raw

        source = program.source.encode()
        call("CreateProgram", ctypes.byref(handle), source, b"kernels.cu", 0, None, None)
        options = (ctypes.c_char_p * len(program.options))(*map(str.encode, program.options))
        if call("CompileProgram", handle, len(options), options) != 0:
            raise RuntimeError(output("ProgramLog").decode())
        image = output(self.image)
        call("DestroyProgram", ctypes.byref(handle))
        return image


NVRTC = Compiler("libnvrtc.so.12", "nvrtc", "CUBIN")
HIPRTC = Compiler("libhiprtc.so", "hiprtc", "Code")

if __name__ == "__main__":
    step = [own for own in Program.all_in(Path(sys.argv[1]) / "gpt2-step") if own.is_specialized()]
    if not step or not all(map(HIPRTC.compile, step)):
        sys.exit("there is no specialized kernel, or one has no code")
    print(f"hipRTC compiled {len(step)} specialized kernels.")
