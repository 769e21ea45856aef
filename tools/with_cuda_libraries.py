"""Runs a command so that it finds NVRTC, cuBLASLt and cuDNN: in this Python's packages, where
PyTorch's wheels put them, or else in the CUDA toolkit. What is on LD_LIBRARY_PATH comes first.

Usage: with_cuda_libraries.py COMMAND...
"""

import os
import sys
from pathlib import Path


def folder_with(library: str) -> list[str]:
    """The first one, if there is any."""
    wheels = [folder for root in sys.path for folder in sorted(Path(root).glob("nvidia/*/lib"))]
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "lib64"
    return [str(folder) for folder in [*wheels, toolkit] if any(folder.glob(f"{library}.so*"))][:1]


def main(command: list[str]) -> None:
    folders = [os.environ.get("LD_LIBRARY_PATH", "")]
    folders += folder_with("libnvrtc") + folder_with("libcublasLt") + folder_with("libcudnn_graph")
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    os.execvp(command[0], command)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(sys.argv[1:])
