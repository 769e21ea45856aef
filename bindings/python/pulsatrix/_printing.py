"""The text of a tensor."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pulsatrix.errors import Error

if TYPE_CHECKING:
    from pulsatrix._tensor import Tensor


def tensor_text(tensor: Tensor) -> str:
    """Follows NumPy's print options. Of a large tensor, only the elements that show are read."""
    options, shape = np.get_printoptions(), f"shape={tensor.shape}"
    is_cut = tensor.size > options["threshold"]
    details = [shape] if is_cut or not tensor.size else []
    details.append(f"dtype={tensor.dtype!r}")
    if tensor.device.kind != "cpu":
        details.append(f"device={tensor.device!r}")
    try:
        array = _edges(tensor, options["edgeitems"], 0) if is_cut else tensor.numpy()
    except Error as error:
        return f"<Tensor of {shape}, dtype={tensor.dtype!r} that cannot be read: {error}>"
    values = np.array2string(
        array, separator=", ", prefix="Tensor(", threshold=0 if is_cut else None
    )
    return f"Tensor({values}, {', '.join(details)})"


def _edges(tensor: Tensor, count: int, axis: int) -> NDArray[Any]:
    """Both ends of each axis, with one more position between them for NumPy to leave out."""
    if axis == tensor.ndim:
        return tensor.numpy()
    extent, before = tensor.shape[axis], (slice(None),) * axis
    if extent <= 2 * count + 1:
        return _edges(tensor, count, axis + 1)
    ends = slice(count + 1), slice(extent - count, None)
    return np.concatenate([_edges(tensor[(*before, end)], count, axis + 1) for end in ends], axis)
