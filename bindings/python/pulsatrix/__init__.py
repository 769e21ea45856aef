"""Trains, runs and explains neural networks, through the library that C calls.

Every call releases the GIL. `ops` has the functions on tensors, and `c` all of the C API.
"""

from pulsatrix import c, constants, errors, ops, types
from pulsatrix._batches import Batch, Spec
from pulsatrix._callbacks import STOP
from pulsatrix._device import Device, backend_info, default_device, devices
from pulsatrix._explaining import Explained
from pulsatrix._fitting import FitResult
from pulsatrix._generation import Continuation, StopFlag
from pulsatrix._model import ClassScores, Mismatches, Model
from pulsatrix._node import Node
from pulsatrix._objects import Blas, State
from pulsatrix._optimizer import Optimizer
from pulsatrix._profile import Profile
from pulsatrix._table import Column, Table
from pulsatrix._tensor import Tensor, from_dlpack
from pulsatrix._text import read_text
from pulsatrix._tokenizer import Decoder, TextBatch, Tokenizer
from pulsatrix.errors import Error

__version__: str = c.ffi.string(c.lib.px_version()).decode()

__all__ = [
    "STOP",
    "Batch",
    "Blas",
    "ClassScores",
    "Column",
    "Continuation",
    "Decoder",
    "Device",
    "Error",
    "Explained",
    "FitResult",
    "Mismatches",
    "Model",
    "Node",
    "Optimizer",
    "Profile",
    "Spec",
    "State",
    "StopFlag",
    "Table",
    "Tensor",
    "TextBatch",
    "Tokenizer",
    "backend_info",
    "c",
    "constants",
    "default_device",
    "devices",
    "errors",
    "from_dlpack",
    "ops",
    "read_text",
    "types",
]
